//! Replicas in memory: verification, rebuilds, credentials and reports.

use std::time::{Duration, Instant};

use reqwest::Method;
use scrollgate_harness::{Call, HttpFault::*, checksum, wait_until};
use serde_json::{Value, json};

use super::{Fixture, Library};
use crate::{
    acme::{delete, upserts},
    loading_and_deletion::{empty_feed, finish_loading},
};

const EXPIRED: &str = r#"{"status":410,"code":"cursor_expired","detail":"the cursor has expired"}"#;

fn synced_replica(library: Library) -> Fixture {
    let fixture = Fixture::start(library);
    fixture.acme.write(upserts(0..5, 0));
    fixture.call("replica", json!({ "feed": "users" }));
    fixture.run("sync");
    fixture
}

/// Takes checkpoints from `replica.follow()` until the replica has the feed's current cursor.
fn watch_until_up_to_date(fixture: &Fixture) {
    let cursor = fixture.acme.replica().cursor;
    wait_until("the replica to catch up", || fixture.run("watch") == cursor);
    fixture.assert_up_to_date();
}

/// Waits until the node shows this verdict for each consumer.
fn wait_for_verdict(fixture: &Fixture, verdict: &str) {
    wait_until(verdict, || {
        let list = fixture.acme.admin(Method::GET, "/consumers").reply().json();
        list["consumers"].as_array().is_some_and(|all| all.iter().any(|it| it["copy"] == verdict))
    });
}

fn reports(fixture: &Fixture) -> Vec<Value> {
    let reports = fixture.proxy.reports();
    reports.iter().map(|report| serde_json::from_slice(&report.body).unwrap()).collect()
}

pub fn a_mismatch_keeps_the_last_verified_copy_and_is_reported(library: Library) {
    let fixture = synced_replica(library);
    wait_for_verdict(&fixture, "verified");
    let before = fixture.objects("users");

    fixture.acme.write(json!([delete(0), { "object": { "id": 1, "plan": "pro" } }]));
    fixture.proxy.inject([Replace(r#""pro""#, r#""free""#)]);
    fixture.run_failing("sync", "ChecksumMismatchError");
    assert_eq!(fixture.objects("users"), before);
    wait_for_verdict(&fixture, "wrong");

    fixture.run("sync");
    fixture.assert_up_to_date();
    wait_for_verdict(&fixture, "verified");

    // A rebuild that fails its checkpoint leaves the copy alone too.
    fixture.proxy.inject([Replace(r#""pro""#, r#""free""#)]);
    fixture.run_failing("rebuild", "ChecksumMismatchError");
    fixture.assert_up_to_date();
}

pub fn an_expired_cursor_rebuilds_the_copy(library: Library) {
    let fixture = Fixture::start(library);
    fixture.acme.write(upserts(0..5, 0));
    fixture.connect(json!({ "retry_for": 0 }));
    fixture.call("replica", json!({ "feed": "users" }));
    fixture.run("sync");
    let before = fixture.objects("users");

    // Neither a loading feed, nor a rebuild that breaks off, costs the replica its rows.
    empty_feed(&fixture.acme);
    fixture.acme.write(upserts(3..8, 1));
    fixture.run_failing("sync", "FeedLoadingError");
    finish_loading(&fixture.acme);
    fixture.proxy.inject([Split, ShortPage(2), LoseResponse]);
    fixture.run_failing("sync", "ConnectionFailedError");
    assert_eq!(fixture.objects("users"), before);

    fixture.run("sync");
    fixture.assert_up_to_date();

    // A replica that follows waits for the feed, and then rebuilds itself.
    fixture.connect(json!({}));
    fixture.call("replica", json!({ "feed": "users" }));
    watch_until_up_to_date(&fixture);
    fixture.acme.write(delete(3));
    watch_until_up_to_date(&fixture);
    empty_feed(&fixture.acme);
    fixture.acme.write(upserts(7..9, 2));
    finish_loading(&fixture.acme);
    watch_until_up_to_date(&fixture);

    // A replica does not rebuild for ever.
    fixture.call("replica", json!({ "feed": "users" }));
    fixture.proxy.inject(vec![Answer(410, "content-type: application/problem+json", EXPIRED); 10]);
    fixture.run_failing("sync", "CursorExpiredError");
}

pub fn an_account_drops_a_collection_that_is_no_longer_listed(library: Library) {
    let fixture = Fixture::start(library);
    let team = |name: &str| {
        fixture.acme.put_collection(name, json!({}));
        fixture.acme.write(json!({ "collection": name, "object": { "id": 1 } }));
    };
    fixture.acme.write(upserts(0..3, 0));
    team("teams");
    fixture.call("replica", json!({ "feed": "_all" }));
    fixture.run("sync");
    team("roles");
    fixture.run("sync");
    assert_eq!([fixture.objects("teams").len(), fixture.objects("roles").len()], [1, 1]);

    // The node expires the cursor when a collection becomes private.
    fixture.acme.put_collection("roles", json!({ "private": true }));
    fixture.run("sync");
    assert!(fixture.objects("roles").is_empty());

    // A checkpoint may also just leave a collection out.
    fixture.proxy.inject([Answer(200, "content-type: application/x-ndjson", NO_FEEDS)]);
    fixture.run("sync");
    assert_eq!([fixture.objects("teams").len(), fixture.objects("users").len()], [0, 0]);
    fixture.run("rebuild");
    fixture.assert_up_to_date();
}

const NO_FEEDS: &str = "{\"cursor\":\"Z\",\"operation\":\"checkpoint\",\"feeds\":[]}\n";

pub fn a_refused_credential_is_refreshed(library: Library) {
    let fixture = Fixture::start(library);
    let [(first_id, first), (second_id, second)] =
        [(); 2].map(|()| fixture.acme.create_key(json!({})));
    let revoke = |id| fixture.acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{id}"));
    fixture.connect(json!({ "keys": [first, second] }));
    fixture.call("replica", json!({ "feed": "users" }));
    fixture.run("sync");
    watch_until_up_to_date(&fixture);
    let sent = fixture.proxy.requests();
    assert!(sent.iter().all(|request| request.header("authorization").ends_with(&first)));

    // Revoking the key ends the stream. The replica continues with the next key.
    revoke(first_id).expect(204);
    wait_until("the revocation", || fixture.acme.feed(&first, "").reply().status == 401);
    fixture.acme.write(upserts(0..2, 0));
    watch_until_up_to_date(&fixture);

    revoke(second_id).expect(204);
    wait_until("the revocation", || fixture.acme.feed(&second, "").reply().status == 401);
    fixture.run_failing("sync", "UnauthorizedError");
}

pub fn reports_are_rate_limited_and_never_affect_reading(library: Library) {
    let started = Instant::now();
    let mut fixture = synced_replica(library);
    for id in 5..15 {
        fixture.acme.write(upserts(id..id + 1, 0));
        fixture.run("sync");
    }
    let allowed = 1 + started.elapsed().as_secs() as usize / 10;
    assert!(reports(&fixture).len() <= allowed, "{:?}", reports(&fixture));

    let last_report = |fixture: &Fixture| {
        let replica = fixture.acme.replica();
        let (count, checksum) = (replica.objects.len(), checksum(&replica.objects));
        let expected = json!({ "count": count, "checksum": checksum });
        json!({ "cursor": replica.cursor, "count": count, "checksum": checksum, "expected": expected })
    };
    fixture.run("close");
    assert_eq!(reports(&fixture).pop(), Some(last_report(&fixture)));

    let silence = Delay(Duration::from_secs(600));
    for fault in [Answer(404, "", ""), Answer(503, "retry-after: 600", ""), LoseResponse, silence] {
        let before = reports(&fixture).len();
        fixture.proxy.fail_reports(fault);
        fixture.connect(json!({}));
        fixture.call("replica", json!({ "feed": "users" }));
        fixture.run("sync");
        fixture.assert_up_to_date();
        wait_until("a report", || reports(&fixture).len() > before);
    }

    // A program that never closes its client still reports when it exits.
    fixture.proxy.fail_reports(Answer(204, "", ""));
    fixture.acme.write(delete(0));
    fixture.run("sync");
    fixture.driver.exit();
    assert!(reports(&fixture).contains(&last_report(&fixture)), "{:?}", reports(&fixture));
}
