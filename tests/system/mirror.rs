//! `mirror`, with its rebuilds.

use std::{thread, time::Instant};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_harness::{
    Answer, Call, Database, Mock, Process, Signal, assert_mentions, scrollgate,
};
use serde_json::json;

use crate::{
    acme::upserts,
    copy::{Copy, USERS, ids, on_both_databases, under_live_writes},
};

on_both_databases!(
    it_keeps_every_object_exactly,
    it_follows_through_a_gateways_restart,
    a_table_has_one_mirror_and_one_feed,
    a_rebuild_reports_and_a_rollback_undoes_it,
    an_expired_cursor_rebuilds_unless_most_rows_would_go,
    kill_9_at_any_point_loses_nothing,
    the_stored_format_stays_as_it_is,
);

fn it_keeps_every_object_exactly(copy: Copy) {
    let objects = [
        ("'; DROP TABLE users; --", r#"{"z":1.10,"a":820982911946154508,"e":1E+2,"n":-0}"#.into()),
        ("007", r#"{"nul":"\u0000","text":"é😀\\ \"","\u2028":[]}"#.into()),
        (
            "serde",
            r#"{"$serde_json::private::RawValue":{"$serde_json::private::RawValue":1}}"#.into(),
        ),
        ("deep", format!("{}1{}", r#"{"a":"#.repeat(100), "}".repeat(100))),
        (&"é".repeat(256), format!(r#"{{"a":"{}"}}"#, "x".repeat((1 << 20) - 8))),
    ];
    for (id, object) in &objects {
        copy.acme.post("", format!(r#"{{"object_id":"{id}","object":{object}}}"#)).expect(200);
    }
    copy.run("mirror").success();
    let rows = copy.database.query("SELECT id, object FROM users");
    for (id, object) in objects {
        assert!(rows.contains(&vec![id.into(), object]), "{id}");
    }
    copy.run("verify").success();
}

fn it_follows_through_a_gateways_restart(copy: Copy) {
    let (mut mirror, address) = (copy.follow(), copy.acme.public_url().replace("http://", ""));
    copy.acme.stop(Signal::SIGKILL);
    copy.acme.reconfigure(|serve| _ = serve.env("SCROLLGATE_LISTEN", address));
    copy.acme.resume();
    copy.acme.write(json!([{ "operation": "delete", "object_id": 1 }, { "object": { "id": 2 } }]));
    mirror.until("the changes", |_| copy.equals_feed().then_some(()));
}

#[track_caller]
fn is_refused(command: &mut std::process::Command, cause: &str) {
    let ended = Process::run(command);
    assert_eq!(ended.code, Some(2), "{ended:?}");
    assert_mentions(&ended.stderr, cause);
}

fn a_table_has_one_mirror_and_one_feed(copy: Copy) {
    copy.database.query("CREATE TABLE users (id TEXT, object TEXT)");
    is_refused(&mut copy.command("mirror"), "not made by a mirror");
    copy.database.query("DROP TABLE users");

    let first = copy.follow();
    is_refused(&mut copy.command("mirror"), "another mirror");
    drop(first);
    let other = copy.acme.new_key("other");
    for words in ["mirror", "mirror --rebuild", "verify --repair"] {
        is_refused(copy.command(words).env("SCROLLGATE_KEY", &other), "another feed");
    }
    assert!(copy.equals_feed());
}

fn a_rebuild_reports_and_a_rollback_undoes_it(copy: Copy) {
    let Copy { acme, database } = &copy;
    copy.run("mirror").success();
    is_refused(&mut copy.command("mirror --rollback"), "no rebuild");
    database.query("CREATE VIEW people AS SELECT * FROM users");
    database.query("CREATE UNIQUE INDEX by_object ON users (object)");
    database.query("UPDATE users SET id = 'seven' WHERE id = '7'");
    database.query("UPDATE users SET object = '{}' WHERE id = '8'");
    let cursor = || database.query("SELECT cursor FROM _scrollgate_cursors WHERE name = 'users'");
    let old = (database.objects("users"), cursor());

    let rebuilt = under_live_writes(acme, || copy.run("mirror --rebuild"));
    assert_eq!(ids(rebuilt, 0), json!([["7"], ["seven"], ["8"]]));
    copy.run("mirror").success();
    assert_eq!(database.objects("people"), acme.replica().objects);
    let twin = "INSERT INTO users SELECT 'twin', object FROM users WHERE id = '7'";
    assert!(database.try_query(twin).is_err(), "the index is gone");

    copy.run("mirror --rollback").success();
    assert_eq!((database.objects("people"), cursor()), old);
}

/// A log that is lost, and a provider that sends so many objects again.
fn start_afresh(copy: &mut Copy, objects: u32) {
    copy.acme.wipe();
    copy.acme.put_collection("users", json!({}));
    copy.acme.key = copy.acme.new_key("acme");
    copy.acme.write(upserts(0..objects, 0));
}

fn an_expired_cursor_rebuilds_unless_most_rows_would_go(mut copy: Copy) {
    copy.run("mirror").success();
    start_afresh(&mut copy, USERS - 1);
    assert_eq!(ids(copy.run("mirror"), 0), json!([[], ["599"], []]));
    assert!(copy.equals_feed());

    start_afresh(&mut copy, USERS / 2 - 1);
    for _ in 0..2 {
        copy.run("mirror").failure("--rebuild confirms");
        assert_eq!(copy.database.objects("users").len(), USERS as usize - 1);
    }
    copy.run("mirror --rebuild").success();
    assert!(copy.equals_feed());
}

fn kill_9_at_any_point_loses_nothing(copy: Copy) {
    const OBJECTS: u32 = 12_000;
    let mut random = StdRng::seed_from_u64(14);
    copy.acme.write(upserts(0..OBJECTS, 0));
    for words in ["mirror", "mirror --rebuild", "mirror --rollback"] {
        // A twin shows how long the command takes, so that the kills fall all over it.
        let started = Instant::now();
        copy.run(if words == "mirror" { "mirror --rebuild" } else { words }).success();
        let whole = started.elapsed();
        for round in 0..6 {
            if words == "mirror" {
                copy.acme.write(upserts(0..OBJECTS, round + 1));
            } else {
                copy.acme.write(upserts(0..50, round + 10));
            }
            let process = Process::start(&mut copy.command(words));
            let (started, life) = (Instant::now(), whole.mul_f64(random.random_range(0.1..1.1)));
            while started.elapsed() < life {
                let count = copy.database.query("SELECT CAST(count(*) AS TEXT) FROM users");
                assert_eq!(count[0][0], OBJECTS.to_string(), "a reader saw part of the table");
                thread::sleep(life / 20);
            }
            drop(process);
        }
        copy.run("verify").success();
        copy.run("mirror").success();
        assert!(copy.equals_feed());
    }
}

fn the_stored_format_stays_as_it_is(copy: Copy) {
    let Copy { acme, database } = &copy;
    copy.run("mirror").success();
    copy.run("mirror --rebuild").success();
    let (cursor, old) = (acme.replica().cursor, "_scrollgate_old_users_7dfb4cf6");
    let mut cursors = database.query("SELECT * FROM _scrollgate_cursors");
    cursors.sort();
    assert_eq!(cursors, [[old, "1", &cursor], ["users", "1", &cursor]]);
    for table in ["users", old] {
        let rows = database.query(&format!("SELECT * FROM {table} WHERE id = '1'"));
        assert_eq!(rows, [["1", r#"{"id":1,"padding":""}"#]]);
    }
    database.query("UPDATE _scrollgate_cursors SET format = '99'");
    is_refused(&mut copy.command("mirror"), "upgrade");
}

#[test]
fn a_cursor_that_keeps_expiring_ends_the_rebuilds() {
    let gateway = Mock::start(|request| match request.uri.query() {
        Some("cursor=") => Answer::ok("{\"cursor\":\"1\",\"operation\":\"new\"}\n")
            .with("content-type", "application/x-ndjson"),
        _ => Answer { status: 410, ..Answer::ok(json!({ "code": "cursor_expired" })) },
    });
    let (database, mut mirror) = (Database::sqlite(), scrollgate());
    mirror.args(["mirror", &gateway.url("/feed/users"), "--into", &database.target()]);
    is_refused(mirror.env("SCROLLGATE_KEY", "k"), "giving up after 3 rebuilds");
}
