//! The reports with which consumers show that their copies are correct.

use reqwest::Method;
use scrollgate_harness::{Call, Replica, Signal, checksum, wait_until};
use serde_json::{Value, json};

use super::{admin_list, post_report, read, report_of, wait_for, wait_for_list, wrong_report_of};
use crate::acme::{Acme, upserts};

fn wait_for_wrong_copies(acme: &Acme, count: f64) {
    wait_until("the metric", || acme.metric("scrollgate_consumers_wrong") == count);
}

#[test]
fn a_report_makes_a_copy_wrong_or_verified_and_being_late_changes_neither() {
    let acme = Acme::embedded();
    let send = |report: &Value| post_report(&acme, &acme.key, "users", report).expect(204);
    acme.write(upserts(0..3, 0));
    let copy = acme.replica();
    let correct = json!({ "count": 3, "checksum": checksum(&copy.objects) });

    // While the feed is unchanged, the gateway relies on its own numbers and not on `expected`.
    let mut wrong = wrong_report_of(&copy);
    wrong["expected"] = json!({ "count": wrong["count"], "checksum": wrong["checksum"] });
    send(&wrong);
    wait_for_list(
        || admin_list(&acme, "?copy=wrong"),
        "changes_behind copy",
        json!([[0, "wrong"]]),
    );
    wait_for_wrong_copies(&acme, 1.0);
    send(&report_of(&copy));
    wait_for(&acme, "copy", json!([["verified"]]));
    wait_for_wrong_copies(&acme, 0.0);

    // A late report without `expected` cannot be checked. The read shows when it has been saved.
    acme.write(upserts(3..5, 0));
    send(&report_of(&copy));
    read(&acme, &acme.key, "/users?cursor=now");
    wait_for(&acme, "changes_behind copy", json!([[0, "verified"]]));

    // With `expected` it can be checked, and it does not move the position back.
    for (mut report, verdict) in [(wrong_report_of(&copy), "wrong"), (report_of(&copy), "verified")]
    {
        report["expected"] = correct.clone();
        send(&report);
        wait_for(&acme, "changes_behind copy", json!([[0, verdict]]));
    }
}

#[test]
fn an_accounts_report_has_a_verdict_for_each_collection_that_the_key_can_see() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.put_collection("secrets", json!({ "private": true }));
    acme.write(upserts(0..2, 0));
    let users = checksum(&acme.replica().objects);
    let entry =
        |name, count, checksum| json!({ "collection": name, "count": count, "checksum": checksum });
    let fields = "collection changes_behind copy";

    let cursor = read(&acme, &acme.key, "/_all");
    let feeds = ["users", "teams", "secrets", "missing"].map(|name| entry(name, 2, &users));
    post_report(&acme, &acme.key, "_all", &json!({ "cursor": cursor, "feeds": feeds })).expect(204);
    wait_for(&acme, fields, json!([["teams", 0, "wrong"], ["users", 0, "verified"]]));

    // A change to another collection does not keep `teams` from being checked.
    let named = "_all?collections=teams,users";
    let cursor = read(&acme, &acme.key, &format!("/{named}"));
    acme.write(upserts(2..3, 0));
    let empty = "0".repeat(32);
    let feeds = [entry("teams", 0, &empty), entry("users", 2, &users)];
    post_report(&acme, &acme.key, named, &json!({ "cursor": cursor, "feeds": feeds })).expect(204);
    wait_for(&acme, fields, json!([["teams", 0, "verified"], ["users", 1, "verified"]]));
}

#[test]
fn an_invalid_report_is_refused() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.write(upserts(0..1, 0));
    let valid = report_of(&acme.replica());
    for (feed, field, value, code, detail) in [
        ("users", "cursor", json!("now"), "invalid_cursor", "not a cursor"),
        ("teams", "count", json!(1), "invalid_cursor", "another feed"),
        ("users", "checksum", json!("abc"), "invalid_request", "32 hexadecimal"),
        ("users", "count", json!(-1), "invalid_request", "count"),
        ("users", "count", Value::Null, "invalid_request", "`count` and `checksum`"),
        ("users", "feeds", json!([]), "invalid_request", "for _all"),
        ("users?collections=users", "count", json!(1), "invalid_request", "only for"),
    ] {
        let mut report = valid.clone();
        report[field] = value;
        post_report(&acme, &acme.key, feed, &report).expect_problem(400, code, detail);
    }
    post_report(&acme, &acme.key, "missing", &valid).expect(404);
    post_report(&acme, &acme.new_key("other"), "users", &valid).expect(400);
}

#[test]
fn a_graceful_shutdown_saves_the_last_report() {
    let acme = Acme::embedded();
    acme.write(upserts(0..3, 0));
    post_report(&acme, &acme.key, "users", &wrong_report_of(&acme.replica())).expect(204);
    acme.stop(Signal::SIGTERM).success();
    acme.resume();
    let before = wait_for(&acme, "changes_behind copy", json!([[0, "wrong"]]));
    acme.restart();
    assert_eq!(wait_for(&acme, "copy", json!([["wrong"]])), before);
    wait_for_wrong_copies(&acme, 1.0);
}

#[test]
fn revoking_a_key_or_removing_a_collection_ends_its_wrong_copies() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.write(upserts(0..1, 0));
    let (id, key) = acme.create_key(json!({}));
    post_report(&acme, &key, "users", &wrong_report_of(&acme.replica())).expect(204);
    let mut report = report_of(&Replica::bootstrap(&acme, &acme.key, "teams"));
    report["count"] = 1.into();
    post_report(&acme, &acme.key, "teams", &report).expect(204);
    let expected = json!([["teams", "wrong"], ["users", "unknown"], ["users", "wrong"]]);
    wait_for(&acme, "collection copy", expected);
    wait_for_wrong_copies(&acme, 2.0);

    acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{id}")).expect(204);
    acme.admin(Method::DELETE, "/collections/teams").expect(204);
    acme.put_collection("teams", json!({}));
    wait_for(&acme, "collection copy", json!([["users", "unknown"]]));
    wait_for_wrong_copies(&acme, 0.0);
}
