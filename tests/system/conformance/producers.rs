//! Writing changes with a producer.

use std::{ops::Range, time::Duration};

use scrollgate_harness::{Call, HttpFault::*, HttpProxy, INGEST_TOKEN, assert_mentions};
use serde_json::{Value, json};

use super::{Driver, Library};
use crate::acme::{Acme, field_values};

/// An `acme` node, a proxy in front of its private listener, and a producer that uses the proxy.
struct Fixture {
    driver: Driver,
    proxy: HttpProxy,
    acme: Acme,
}

impl Fixture {
    fn start(library: Library, mut options: Value) -> Self {
        let acme = Acme::embedded();
        let proxy = HttpProxy::start(acme.private_url());
        let driver = Driver::start(library);
        options["url"] = proxy.url().into();
        options["token"] = INGEST_TOKEN.into();
        driver.call("producer", options);
        Self { driver, proxy, acme }
    }

    fn upsert(&self, ids: Range<u32>, version: Option<u64>) {
        let objects = ids.map(|id| json!({ "id": id, "text": "x".repeat(100) }).to_string());
        self.upsert_texts("users", objects.collect(), version);
    }

    fn upsert_texts(&self, collection: &str, objects: Value, version: Option<u64>) {
        let mut command = json!({ "tenant": "acme", "collection": collection, "objects": objects });
        if let Some(version) = version {
            command["version"] = version.into();
        }
        self.driver.call("upsert", command);
    }

    fn ids(&self) -> Vec<String> {
        self.acme.replica().objects.into_keys().collect()
    }
}

pub fn changes_are_batched_compressed_and_flushed(library: Library) {
    let fixture = Fixture::start(library, json!({ "batch_size": 100 }));
    let Fixture { driver, proxy, acme } = &fixture;
    fixture.upsert(0..250, Some(2));
    fixture.upsert(0..1, Some(2));
    fixture.upsert(1..3, Some(1));
    let delete = json!({ "tenant": "acme", "collection": "users", "object_id": "9", "version": 3 });
    driver.call("delete", delete);
    let outcomes = json!({ "applied": 251, "unchanged": 1, "stale": 2, "accepted": 0 });
    assert_eq!(driver.run("flush"), outcomes);
    assert_eq!(fixture.ids().len(), 249);
    assert_eq!(proxy.requests().len(), 3);
    assert!(proxy.requests().iter().all(|request| request.header("content-encoding") == "gzip"));

    proxy.inject([Answer(202, "content-type: application/json", r#"{"accepted":1}"#)]);
    fixture.upsert(0..1, None);
    assert_eq!(driver.run("flush")["accepted"], 1);
    assert_eq!(proxy.requests().len(), 4);

    fixture.upsert_texts("users", json!([r#"{"id":820982911946154508,"s":"é😀"}"#]), None);
    driver.run("close_producer");
    let page = acme.users("").expect(200);
    assert_mentions(page.text(), r#""object":{"id":820982911946154508,"s":"é😀"}"#);
}

pub fn only_safe_requests_are_retried(library: Library) {
    let fixture = Fixture::start(library, json!({}));
    let Fixture { driver, proxy, .. } = &fixture;

    // With versions, a repeated change has no effect.
    fixture.upsert(0..2, Some(1));
    proxy.inject([Answer(503, "", ""), LoseResponse, CutAfterBytes(5)]);
    assert_eq!(driver.run("flush")["unchanged"], 2);
    assert_eq!(proxy.requests().len(), 4);

    // After a 429, nothing was written.
    fixture.upsert(2..3, None);
    proxy.inject([Answer(429, "retry-after: 1", "")]);
    assert_eq!(driver.run("flush")["applied"], 1);
    let requests = proxy.requests();
    assert!(requests[5].at - requests[4].at > Duration::from_millis(980));

    // One change without a version makes its whole batch unsafe to repeat.
    for fault in [Answer(503, "", ""), LoseResponse, CutAfterBytes(5)] {
        let before = proxy.requests().len();
        fixture.upsert(3..4, Some(1));
        fixture.upsert(4..5, None);
        proxy.inject([fault]);
        assert_eq!(driver.run_failing("flush", "OutcomeUnknownError")["changes"], 2);
        driver.run("flush");
        assert_eq!(proxy.requests().len(), before + 1);
    }

    // A batch that is safe to repeat stays queued when the producer gives up.
    fixture.upsert(5..6, None);
    proxy.inject([Answer(429, "retry-after: 600", "")]);
    driver.run_failing("flush", "RateLimitedError");
    driver.run("close_producer");
    assert_eq!(fixture.ids(), ["0", "1", "2", "3", "4", "5"]);
}

pub fn rejected_changes_raise_and_the_others_are_written(library: Library) {
    let fixture = Fixture::start(library, json!({}));
    let Fixture { driver, proxy, .. } = &fixture;
    let rejected_codes = |command| {
        let error = driver.run_failing(command, "RejectedError");
        field_values(error["rejected"].as_array().unwrap(), "code")
    };
    let conflict = || fixture.upsert_texts("users", json!([r#"{"id":0}"#]), Some(1));
    fixture.upsert(0..1, Some(1));
    conflict();
    fixture.upsert(1..2, Some(1));
    assert_eq!(rejected_codes("flush"), json!(["version_conflict"]));

    // The rejections are in the body, so a 409 that was cut is asked for again.
    conflict();
    proxy.inject([CutAfterBytes(5)]);
    assert_eq!(rejected_codes("flush"), json!(["version_conflict"]));

    // The node refuses the whole request if one change is invalid, and names at most 100 of those.
    fixture.upsert(2..3, None);
    fixture.upsert_texts("unknown", json!(vec![r#"{"id":1}"#; 120]), None);
    fixture.upsert(3..4, None);
    assert_eq!(rejected_codes("flush"), json!(vec!["invalid_request"; 120]));

    let too_large = json!({ "id": "large", "text": "x".repeat(1 << 20) }).to_string();
    let upsert = json!({ "tenant": "acme", "collection": "users", "objects": [too_large] });
    driver.call_failing("upsert", upsert, "InvalidChangeError");

    conflict();
    fixture.upsert(4..5, None);
    assert_eq!(rejected_codes("close_producer"), json!(["version_conflict"]));
    assert_eq!(fixture.ids(), ["0", "1", "2", "3", "4"]);
}
