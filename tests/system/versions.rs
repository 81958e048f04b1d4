//! How changes are decided: the version table, and the two modes that replace it.

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{ADMIN_TOKEN, Call, Reply, eventually};
use serde_json::{Value, json};

use crate::acme::{Acme, each, upserts};

on_both_logs!(
    the_version_table_holds,
    a_rejection_spares_the_other_changes_and_is_kept,
    an_async_write_is_decided_later,
    a_repair_leaves_alone_what_changed_since,
);

/// Each case is what is sent first, one more change, and its outcome. A change is an object's
/// members or `delete`, with `@version` and `#revision`.
const TABLE: &[(&[&str], &str, &str)] = &[
    (&[], "a", "applied"),
    (&[], "delete", "applied"),
    (&["a"], "a", "unchanged"),
    (&["delete"], "delete", "unchanged"),
    (&["a"], "b", "applied"),
    (&["a,b"], "b,a", "applied"),
    (&["a"], "a @1", "applied"),
    (&["delete"], "a", "applied"),
    (&["a @5"], "delete", "applied"),
    (&["delete @5"], "delete", "unchanged"),
    (&["a @5", "delete"], "a @5", "stale"),
    (&["a @5"], "a", "version_mismatch"),
    (&["a @5"], r#"delete @"2026-03-01T09:30:00Z""#, "version_mismatch"),
    (&[r#"a @"2026-03-01T09:30:00Z""#], "a @5", "version_mismatch"),
    (&["a @9"], "a @10", "applied"),
    (&["a @18446744073709551614"], "b @18446744073709551615", "applied"),
    (&["a @5"], "delete @4", "stale"),
    (&["delete @5"], "a @4", "stale"),
    (&["delete @5"], "a @6", "applied"),
    (&["a @5"], "delete @5", "applied"),
    (&["delete @5"], "a @5 #1", "stale"),
    (&["delete @5"], "delete @5", "unchanged"),
    (&["a @5"], "b @5 #1", "applied"),
    (&["a @5 #2"], "b @5 #1", "stale"),
    (&["a @5 #2", "b @6"], "c @6 #1", "applied"),
    (&["a,b @5"], "b,a @5", "unchanged"),
    (&["a @5"], "b @5", "version_conflict"),
    (&[r#"a @"2026-03-01T10:30:00+01:00""#], r#"a @"2026-03-01T09:30:00.0Z""#, "unchanged"),
    (&[r#"a @"2026-03-01T10:30:00+02:00""#], r#"b @"2026-03-01T09:30:00Z""#, "applied"),
];

fn spell(id: &str, change: &str) -> String {
    let members = change.split(' ').map(|word| match word.split_at(1) {
        ("@", version) => format!(r#""version":{version}"#),
        ("#", revision) => format!(r#""revision":{revision}"#),
        _ if word == "delete" => r#""operation":"delete""#.into(),
        _ => format!(r#""object":{{"{}":1}}"#, word.replace(',', r#"":1,""#)),
    });
    format!(r#"{{"object_id":"{id}",{}}}"#, members.collect::<Vec<_>>().join(","))
}

/// The outcome of a request's last change, when its `earlier` ones were applied.
fn outcome(reply: &Reply, earlier: usize) -> String {
    let counts = reply.json();
    let others = ["unchanged", "stale"].into_iter().find(|name| counts[name] == 1);
    let refusal = counts["rejected"][0]["code"].as_str();
    assert_eq!(reply.status, if refusal.is_some() { 409 } else { 200 }, "{counts}");
    assert_eq!(counts["applied"], earlier + usize::from(others.or(refusal).is_none()));
    others.or(refusal).unwrap_or("applied").into()
}

fn the_version_table_holds(acme: &Acme) {
    let mut applied = 0;
    for (case, &(earlier, change, expected)) in TABLE.iter().enumerate() {
        let all = |id: String| earlier.iter().chain([&change]).map(move |one| spell(&id, one));
        let apart = all(format!("apart {case}")).map(|one| acme.post("", one).reply());
        let apart = outcome(apart.collect::<Vec<_>>().last().unwrap(), 0);
        let together = acme.post("", all(format!("together {case}")).collect::<String>()).reply();
        assert_eq!([apart, outcome(&together, earlier.len())], [expected; 2], "{:?}", TABLE[case]);
        applied += 2 * (earlier.len() + usize::from(expected == "applied"));
    }
    assert_eq!(acme.replica().changes_read, applied as u64);
}

fn a_rejection_spares_the_other_changes_and_is_kept(acme: &Acme) {
    let changes = [("x", "a @5"), ("x", "b @5"), ("y", "a"), ("x", "c")];
    let body = changes.map(|(id, change)| spell(id, change)).concat();
    let answer = acme.post("", body.clone()).problem(409, "rejected", "2 of the changes").json();
    assert_eq!(answer["applied"], 2);
    assert_eq!(each(answer["rejected"].as_array().unwrap(), "index"), json!([1, 3]));
    assert_eq!(json!(acme.replica().objects), json!({ "x": { "a": 1 }, "y": { "a": 1 } }));

    acme.ingest("tenant=other&collection=users", body).expect(409);
    let rejects = |query: &str| acme.admin(Method::GET, &format!("/rejects{query}")).expect(200);
    let members = |page: &Reply, name| each(page.json()["rejects"].as_array().unwrap(), name);
    assert_eq!(members(&rejects(""), "tenant"), json!(["other", "other", "acme", "acme"]));
    let newest = rejects("?tenant=acme&limit=1");
    assert_eq!(members(&newest, "code"), json!(["version_mismatch"]));
    let oldest = rejects(newest.next().unwrap());
    assert_eq!(members(&oldest, "code"), json!(["version_conflict"]));
    assert_eq!((members(&oldest, "object_id"), oldest.next()), (json!(["x"]), None));
    assert_eq!(acme.metric(r#"scrollgate_decided_changes_total{outcome="rejected"}"#), 4.0);
}

fn an_async_write_is_decided_later(acme: &Acme) {
    let request = acme.post("", upserts(0..2, 0).to_string()).header("prefer", "respond-async");
    assert_eq!(request.expect(202).json(), json!({ "accepted": 2 }));
    assert_eq!(eventually("the changes", || acme.replica().objects.pop_last()).0, "1");
}

fn repair(acme: &Acme, query: &str, changes: &[(&str, &str)]) -> RequestBuilder {
    let path = format!("/ingest?tenant=acme&collection=users&mode=repair{query}");
    let body: String = changes.iter().map(|(id, change)| spell(id, change)).collect();
    acme.private(Method::POST, &path).bearer_auth(ADMIN_TOKEN).body(body)
}

fn counts(applied: u32, stale: u32) -> Value {
    json!({ "applied": applied, "unchanged": 0, "stale": stale, "rejected": [] })
}

fn a_repair_leaves_alone_what_changed_since(acme: &Acme) {
    acme.post("", spell("old", "wrong @9") + &spell("moved", "a @1")).expect(200);
    let since = format!("&since={}", acme.replica().cursor);
    acme.post("", spell("moved", "newer @2")).expect(200);

    let export = [("old", "right @3"), ("moved", "a @1")];
    assert_eq!(repair(acme, &since, &export).expect(200).json(), counts(1, 1));
    let expected = json!({ "old": { "right": 1 }, "moved": { "newer": 1 } });
    assert_eq!(json!(acme.replica().objects), expected);
    assert_eq!(acme.users("").expect(200).lines()[3]["origin"], "repair");
    // The repair's version has replaced the higher one.
    assert_eq!(acme.post("", spell("old", "next @4")).expect(200).json(), counts(1, 0));
}

#[test]
fn a_repair_needs_the_admin_token_and_a_cursor_of_its_feed() {
    let [acme, elsewhere] = [(); 2].map(|()| Acme::embedded());
    elsewhere.write(upserts(0..1, 0));
    acme.post("&mode=repair", spell("x", "a")).problem(401, "unauthorized", "admin token");
    acme.post("&since=now", spell("x", "a")).problem(400, "invalid_request", "mode=repair");

    let since = format!("&since={}", elsewhere.replica().cursor);
    repair(&acme, &since, &[("x", "a")]).problem(410, "cursor_expired", "since");
    let other_feed = json!({ "tenant": "other", "object": { "id": 1 } });
    repair(&acme, &since, &[]).json(&other_feed).problem(400, "invalid_cursor", "another feed");
    assert_eq!(acme.replica().changes_read, 0);
}

#[test]
fn a_backfill_only_fills_gaps() {
    let acme = Acme::embedded();
    acme.post("", spell("live", "new @1") + &spell("gone", "delete")).expect(200);
    let export = ["live", "gone", "missing"].map(|id| spell(id, "old @9")).concat();
    assert_eq!(acme.post("&mode=backfill", export).expect(200).json(), counts(1, 2));
    let lines = acme.users("").expect(200).lines();
    assert_eq!(each(&lines, "object_id"), json!(["live", "gone", "missing", null]));
    assert_eq!(each(&lines, "origin"), json!([null, null, "backfill", null]));
}

#[test]
fn the_query_gives_the_revision_of_changes_without_one() {
    let acme = Acme::embedded();
    acme.post("", spell("x", "a @1") + &spell("y", "a @1 #3")).expect(200);
    let again = spell("x", "b @1") + &spell("y", "b @1");
    assert_eq!(acme.post("&revision=2", again).expect(200).json(), counts(1, 1));
}
