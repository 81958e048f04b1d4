//! The conformance suite: one set of scenarios for all client libraries. README.md in this directory
//! describes how a scenario controls a library.

pub mod driver;
mod hints;
mod producers;
mod reading;
mod replicas;
mod rust_driver;
mod stores;

use std::{collections::BTreeMap, ops::Deref};

use driver::{Driver, Library};
use scrollgate_harness::HttpProxy;
use serde_json::{Value, json};

use crate::acme::Acme;

/// Turns each `file::scenario` into a test of one library.
macro_rules! tests {
    ($library:ident, $(#[$attribute:meta])? [$($file:ident::$scenario:ident),* $(,)?]) => {
        tests!(@each $library, ($(#[$attribute])?), $($file::$scenario),*);
    };
    (@each $library:ident, $attributes:tt, $($file:ident::$scenario:ident),*) => {
        $(tests!(@one $library, $attributes, $file::$scenario);)*
    };
    (@one $library:ident, ($(#[$attribute:meta])?), $file:ident::$scenario:ident) => {
        #[test]
        $(#[$attribute])?
        fn $scenario() {
            super::$file::$scenario(super::Library::$library);
        }
    };
}

/// The scenarios that every library passes.
macro_rules! reading_tests {
    ($library:ident $(, #[$attribute:meta])?) => {
        tests!($library, $(#[$attribute])? [
            reading::a_stream_delivers_each_change_once_through_faults,
            reading::pages_reach_a_verified_checkpoint_through_faults,
            reading::retry_after_is_honoured,
            reading::objects_and_digests_are_exact,
            reading::a_rounded_integer_fails_the_checkpoint,
            reading::errors_have_types,
            reading::a_partner_reads_each_tenants_account,
            reading::since_starts_at_a_time_and_resumes_by_cursor,
        ]);
    };
}

/// All scenarios, for a library that also has replicas, hint verification and a producer.
macro_rules! all_tests {
    ($library:ident) => {
        reading_tests!($library, #[ignore = "needs Python and Node packages; use tests/run"]);
        tests!($library, #[ignore = "needs Python and Node packages; use tests/run"] [
            replicas::a_mismatch_keeps_the_last_verified_copy_and_is_reported,
            replicas::an_expired_cursor_rebuilds_the_copy,
            replicas::an_account_drops_a_collection_that_is_no_longer_listed,
            replicas::a_refused_credential_is_refreshed,
            replicas::reports_are_rate_limited_and_never_affect_reading,
            stores::a_postgres_store_survives_kills_and_detects_foreign_writes,
            hints::only_a_signed_hint_verifies,
            producers::changes_are_batched_compressed_and_flushed,
            producers::only_safe_requests_are_retried,
            producers::rejected_changes_raise_and_the_others_are_written,
        ]);
    };
}

mod rust {
    reading_tests!(Rust);
}

mod python {
    all_tests!(Python);
    tests!(
        Python,
        #[ignore = "needs Python packages; use tests/run"]
        [stores::a_sqlite_store_survives_kills_and_detects_foreign_writes,]
    );
}

mod python_asyncio {
    all_tests!(PythonAsyncio);
    tests!(
        PythonAsyncio,
        #[ignore = "needs Python packages; use tests/run"]
        [stores::a_sqlite_store_survives_kills_and_detects_foreign_writes,]
    );
}

mod typescript {
    all_tests!(TypeScript);
}

/// An `acme` node, a proxy in front of its public listener, and a library whose client uses that
/// proxy with acme's key.
struct Fixture {
    driver: Driver,
    proxy: HttpProxy,
    acme: Acme,
}

impl Fixture {
    fn start(library: Library) -> Self {
        let acme = Acme::embedded();
        let proxy = HttpProxy::start(acme.public_url());
        let fixture = Self { driver: Driver::start(library), proxy, acme };
        fixture.connect(json!({}));
        fixture
    }

    /// Replaces the client. `options` are added to the `client` command.
    fn connect(&self, mut options: Value) {
        options["url"] = self.proxy.url().into();
        if options["key"].is_null() && options["keys"].is_null() {
            options["key"] = self.acme.key.as_str().into();
        }
        self.call("client", options);
    }

    /// Returns the replica's objects in one collection.
    #[track_caller]
    fn objects(&self, collection: &str) -> BTreeMap<String, Value> {
        let objects = self.run("objects")[collection].take();
        let objects = objects.as_object().into_iter().flatten();
        objects.map(|(id, text)| (id.clone(), parse(text))).collect()
    }

    /// Asserts that the replica's `users` equal those that the harness reads from the node.
    #[track_caller]
    fn assert_up_to_date(&self) {
        assert_eq!(self.objects("users"), self.acme.replica().objects);
    }
}

impl Deref for Fixture {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

/// Parses the JSON text inside a string.
#[track_caller]
fn parse(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}
