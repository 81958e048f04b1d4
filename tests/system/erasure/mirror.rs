//! A mirror removes an erased object from the tables that it keeps for rebuilds and rollbacks.

use reqwest::Method;
use scrollgate_harness::{Call, Process, wait_until};
use serde_json::json;

use super::{SECRET, assert_refused, erase, history, personal};
use crate::mirror_fixture::{MirrorFixture, on_both_databases, start_following};

on_both_databases!(
    an_erased_object_leaves_every_table,
    saved_rows_expire_because_a_narrowed_projection_hides_their_erasures
);

/// Returns the ids that have [`SECRET`] in any table of the database, with repeats.
fn ids_with_secret(fixture: &MirrorFixture) -> Vec<String> {
    let database = &fixture.database;
    let tables = database.query("SELECT name FROM _scrollgate_cursors");
    let select = |table: &Vec<String>| {
        let sql = format!("SELECT id FROM {} WHERE object LIKE '%{SECRET}%'", table[0]);
        // An account's own row names no table.
        if table[0].contains("_all") { Vec::new() } else { database.query(&sql) }
    };
    let mut ids: Vec<_> = tables.iter().flat_map(select).flatten().collect();
    ids.sort();
    ids
}

fn an_erased_object_leaves_every_table(fixture: MirrorFixture) {
    check_feed(&fixture, "users");
}

#[test]
fn an_erased_object_leaves_every_table_of_an_account() {
    check_feed(&MirrorFixture::new(scrollgate_harness::Database::sqlite()), "_all");
}

fn check_feed(fixture: &MirrorFixture, feed: &str) {
    let acme = &fixture.acme;
    let run = |arguments| Process::run(&mut fixture.command_for(feed, arguments)).success();
    acme.write(json!(["a", "b", "c", "d"].map(|id| personal(id, 1))));
    run("mirror");
    run("mirror --rebuild");

    // An ordinary delete leaves the row for a rollback.
    acme.write(json!([erase("a"), { "operation": "delete", "object_id": "b" }]));
    run("mirror");
    assert_eq!(ids_with_secret(fixture), ["b", "c", "c", "d", "d"]);

    // The mirror never receives this erasure, because a later change supersedes it.
    let settings = json!({ "history": "0s" });
    acme.admin(Method::PUT, "/collections/users?confirm=true").json(&settings).expect(200);
    acme.write(json!([erase("b"), erase("c"), { "object": { "id": "c" } }]));
    wait_until("the pruning", || history(acme, "c").len() == 1);
    run("mirror");
    assert_eq!(ids_with_secret(fixture), ["d", "d"]);

    // Only the rebuild reads this erasure, and its switch saves the live rows.
    acme.write(erase("d"));
    run("mirror --rebuild");
    assert_eq!(ids_with_secret(fixture), [""; 0]);

    // The saved rows have the new `c`, which is later than its erasure. They can still catch up.
    run("mirror --rollback");
    run("mirror");
    assert!(fixture.equals_feed());
}

#[test]
fn an_erased_object_leaves_the_table_of_an_unfinished_rebuild() {
    let fixture = MirrorFixture::new(scrollgate_harness::Database::sqlite());
    let database = &fixture.database;
    fixture.acme.write(personal("a", 1));
    fixture.run("mirror").success();
    // This makes the switch fail, so the rebuilt rows stay where they are.
    database.query(
        "CREATE TRIGGER no_switch BEFORE UPDATE ON _scrollgate_cursors WHEN new.name = 'users'
         BEGIN SELECT RAISE(ABORT, 'no switch'); END",
    );
    assert_refused(fixture.run("mirror --rebuild"), "no switch");
    database.query("DROP TRIGGER no_switch");
    assert_eq!(ids_with_secret(&fixture), ["a", "a"]);

    fixture.acme.write(erase("a"));
    fixture.run("mirror").success();
    assert_eq!(ids_with_secret(&fixture), [""; 0]);
    fixture.run("mirror --rebuild").success();
    assert!(fixture.equals_feed());
}

#[test]
fn a_partners_mirror_erases_only_the_one_tenants_row() {
    let mut fixture = MirrorFixture::new(scrollgate_harness::Database::sqlite());
    let partner = json!({ "tenants": ["acme", "other"] });
    let key = fixture.acme.admin(Method::POST, "/keys").json(&partner).expect(201).json();
    fixture.acme.key = key["key"].as_str().unwrap().into();
    let acme = &fixture.acme;
    let changes = json!([personal("a", 1), personal("b", 1)]);
    for query in ["tenant=acme&collection=users", "tenant=other&collection=users"] {
        acme.ingest(query, changes.to_string()).expect(200);
    }
    fixture.run("mirror --all-tenants").success();
    fixture.run("mirror --all-tenants --rebuild").success();

    // Each of the other tenant's objects keeps a live row and a saved one.
    acme.write(erase("a"));
    fixture.run("mirror --all-tenants").success();
    assert_eq!(ids_with_secret(&fixture), ["a", "a", "b", "b", "b", "b"]);
    acme.write(erase("b"));
    fixture.run("mirror --all-tenants --rebuild").success();
    assert_eq!(ids_with_secret(&fixture), ["a", "a", "b", "b"]);
    fixture.run("mirror --all-tenants --keep-old 0s").success();
    assert_eq!(ids_with_secret(&fixture), ["a", "b"]);
}

fn saved_rows_expire_because_a_narrowed_projection_hides_their_erasures(
    mut fixture: MirrorFixture,
) {
    fixture.acme.key = fixture.acme.create_key(json!({ "projection": "v1" })).1;
    let acme = &fixture.acme;
    let keep_only = |values| {
        let request = acme.admin(Method::PUT, "/collections/users/projections/v1");
        request.json(&json!({ "where": { "/n": values } })).expect(200);
        fixture.run("mirror").success();
    };
    acme.write(json!([personal("a", 1), personal("b", 2)]));
    keep_only(json!([1, 2]));
    keep_only(json!([2]));
    acme.write(erase("a"));
    fixture.run("mirror").success();
    assert_eq!(ids_with_secret(&fixture), ["a", "b", "b"]);

    fixture.run("mirror --keep-old 1ms").success();
    assert_eq!(ids_with_secret(&fixture), ["b"]);
    assert_refused(fixture.run("mirror --rollback"), "--keep-old");
}

#[test]
fn saved_rows_of_any_age_are_kept_unless_keep_old_is_set() {
    let fixture = MirrorFixture::new(scrollgate_harness::Database::sqlite());
    let database = &fixture.database;
    fixture.acme.write(personal("a", 1));
    fixture.run("mirror").success();
    fixture.run("mirror --rebuild").success();
    let times = database.query(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE '_scrollgate_saved_%'",
    );
    database.query(&format!("UPDATE {} SET saved_at = '2001-01-01T00:00:00.000Z'", times[0][0]));

    fixture.run("mirror").success();
    assert_eq!(ids_with_secret(&fixture), ["a", "a"]);
    fixture.run("mirror --keep-old 14d").success();
    assert_eq!(ids_with_secret(&fixture), ["a"]);
}

#[test]
fn a_following_mirror_deletes_saved_rows_whose_erasure_was_lost_by_emptying_the_feed() {
    let fixture = MirrorFixture::new(scrollgate_harness::Database::sqlite());
    let acme = &fixture.acme;
    acme.write(personal("a", 1));
    fixture.run("mirror").success();
    acme.write(erase("a"));
    crate::loading_and_deletion::empty_feed(acme);
    acme.write(json!({ "object": { "id": "b" } }));
    crate::loading_and_deletion::finish_loading(acme);
    let _mirror = start_following(&mut fixture.command("mirror --rebuild --follow --keep-old 2s"));
    let sql = "SELECT name FROM sqlite_schema WHERE name LIKE '_scrollgate_old_%'";
    wait_until("the saved rows to expire", || fixture.database.query(sql).is_empty());
    assert_eq!(ids_with_secret(&fixture), [""; 0]);
}
