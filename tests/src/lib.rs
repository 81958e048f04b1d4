//! The test harness. It runs the `scrollgate` binary and the servers around it as real processes on
//! loopback, and drives them over HTTP, Kafka and the command line, as a user would.
//!
//! The system tests (`tests/system`), the fault campaign (`tests/campaign`), the benchmark
//! (`tests/benchmark`) and `tests/samples.rs` all use this crate.
//!
//! # Writing a system test
//!
//! Add the test to the file in `tests/system` that covers its subject, or add a file and list it in
//! `tests/system/main.rs`. Name the test after the behaviour that it checks.
//!
//! ```ignore
//! use scrollgate_harness::{Call, Node, Replica};
//! use serde_json::json;
//!
//! #[test]
//! fn a_written_object_appears_in_its_tenants_feed() {
//!     // Start a node with its own directory and ports. Dropping it kills the process.
//!     let node = Node::embedded();
//!     node.put_collection("users", json!({}));
//!     let key = node.new_key("acme");
//!
//!     // `expect` sends the request, and asserts the status of the response.
//!     let change = json!({ "object": { "id": 1, "name": "Ada" } });
//!     node.ingest("tenant=acme&collection=users", change.to_string()).expect(200);
//!
//!     // A replica reads the feed as a tenant does, and verifies its cursors and checksum.
//!     let replica = Replica::bootstrap(&node, &key, "users");
//!     assert_eq!(replica.objects["1"]["name"], "Ada");
//!
//!     // For an error, assert the status, the code and a fragment of the detail.
//!     node.feed(&key, "/teams").expect_problem(404, "not_found", "no such collection");
//! }
//! ```
//!
//! Most tests replace the first three statements with the `Acme` fixture in `tests/system/acme.rs`.
//!
//! - To change a setting, pass a closure to [`Node::start`], as in
//!   `Node::start(|serve| _ = serve.env("SCROLLGATE_LANES", "1")).ready()`. The `_ =` discards the
//!   `&mut Command` that `env` returns.
//! - To run on Kafka, start nodes with `Kafka::shared().node("ingest,gateway")`. To run one test on
//!   both the embedded log and Kafka, list it in the `on_both_logs!` macro of `tests/system`.
//! - To wait for something that happens in the background, use [`wait_until`] or [`eventually`]
//!   instead of sleeping.
//! - If the test needs a server or a program that `tests/run` provides, mark it with an attribute
//!   such as `#[ignore = "needs Kafka; use tests/run"]`, so that a plain `cargo test` still passes.
//!
//! Both of these commands run the tests whose names contain `NAME`:
//!
//! ```sh
//! cargo test -p scrollgate --test system NAME   # skips the ignored tests
//! tests/run NAME                                # starts Kafka and PostgreSQL, and skips nothing
//! ```
//!
//! When a test panics, the harness prints the standard error of each [`Process`] that it drops,
//! which includes the logs of the nodes.
//!
//! # Main types
//!
//! | to do this | use |
//! | --- | --- |
//! | start, stop and call one `scrollgate serve` | [`Node`] |
//! | run any other command | [`scrollgate()`], [`Process`], [`ProcessOutput`] |
//! | run the first release's binary | [`Release`] |
//! | send a request and check the response | [`Call`], [`Reply`], [`LineStream`] |
//! | read a feed and verify it | [`Replica`] |
//! | inspect or tamper with topics | [`Kafka`] |
//! | run a broker that belongs to one test | [`Broker`], [`SecuredBroker`] |
//! | inject network faults between a node and Kafka | [`Proxy`], [`NetworkFault`] |
//! | cut, delay or split the responses between a node and a client | [`HttpProxy`], [`HttpFault`] |
//! | stand in for a hint receiver or a third-party API | [`Mock`] |
//! | query the database that `scrollgate mirror` writes | [`Database`] |
//! | restart PostgreSQL, or put a pooler in front of it | [`PostgresServer`], [`PgBouncer`] |
//! | keep snapshots in a real S3 server | [`S3Server`] |
//! | run Chromium, Firefox, nginx or a Kubernetes API server | [`Browser`], [`ExternalServer`], [`Kubernetes`] |
//!
//! # Threads and invariants
//!
//! - The API is blocking. [`Mock`] and [`Proxy`] each run a private tokio runtime.
//! - Tests run in parallel, so each one gets its own ports, directories and topic prefix.
//! - Dropping a handle stops the process or server that it started.
//! - Anything unexpected panics, because every caller is a test or a benchmark.
//! - This crate depends on none of the product's crates, so that expected values never come from
//!   the code under test.

mod broker;
mod browser;
mod database;
pub mod debezium;
mod external_server;
mod http;
mod http_proxy;
mod kafka;
mod kubernetes;
mod mock;
mod node;
mod postgres_server;
mod process;
mod proxy;
mod release;
mod replica;
mod s3_server;
mod secured_broker;

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub use broker::{Broker, free_ports};
pub use browser::Browser;
pub use database::Database;
pub use external_server::ExternalServer;
pub use http::{Call, LineStream, Reply, client};
pub use http_proxy::{HttpFault, HttpProxy};
pub use kafka::{Kafka, RawRecord};
pub use kubernetes::Kubernetes;
pub use mock::{Mock, MockRequest, MockResponse};
pub use nix::sys::signal::Signal;
pub use node::{ADMIN_TOKEN, INGEST_TOKEN, Node, serve};
pub use postgres_server::{PgBouncer, PostgresServer};
pub use process::{Process, ProcessOutput, heap, peak_heap, scrollgate, send_signal};
pub use proxy::{NetworkFault, Proxy};
pub use release::Release;
pub use replica::{Replica, checksum, digest};
pub use s3_server::{S3Server, remove_cloud_variables, use_s3_endpoint};
pub use secured_broker::{PASSWORD, SecuredBroker};

/// The timeout for requests and waits. It is long enough for a heavily loaded machine, and no test
/// relies on anything being faster.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(90);

/// Returns the root directory of the checkout.
pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Polls `check` until it returns a value. Panics after [`TEST_TIMEOUT`], with a message in which
/// `what` names the thing that was awaited.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(started.elapsed() < TEST_TIMEOUT, "gave up waiting for {what}");
        // Poll often at first, and less often as the wait gets longer.
        thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), TEST_TIMEOUT / 500));
    }
}

/// Polls `condition` until it is true. Panics after [`TEST_TIMEOUT`], as [`eventually`] does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// Asserts that `text` contains `fragment`, and prints both if it does not.
#[track_caller]
pub fn assert_mentions(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "{fragment:?} is not in {text:?}");
}
