//! The state file: its format, who may use it, and what an erasure leaves in it.

use std::{fs, os::unix::fs::PermissionsExt};

use reqwest::Method;
use scrollgate_harness::{Call, Process, assert_mentions, scrollgate, wait_until};
use serde_json::json;

use super::{Receiver, assert_refused, put, refill, remove, stop};
use crate::acme::Acme;

#[test]
fn the_stored_format_is_stable() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    acme.write(put("a", 1));
    let first = acme.replica().cursor;
    let mut relay = receiver.start(&acme, "users", "");
    receiver.wait_for_queue(&mut relay, 0);
    receiver.answer(503);
    acme.write(json!([put("a", 2), remove("a")]));
    let id = receiver.handler.request(1).header("webhook-id").to_owned();
    stop(relay);

    let query = |sql: &str| receiver.state.query(sql);
    let settings =
        "SELECT concat_ws(' ', format, feed, is_skipping, is_rebuilding, verified_through,
                    queued_bytes), first_cursor FROM _relay";
    assert_eq!(query(settings), [["1 users 0 0 3 528", &first]]);
    assert_eq!(
        query("SELECT * FROM _scrollgate_cursors"),
        [["users", "relay", &acme.replica().cursor]]
    );
    assert_eq!(query("SELECT * FROM _relay_delivered"), [["users", "a", r#"{"id":"a","v":1}"#]]);
    let events = "SELECT concat_ws(' ', number, collection, id, is_first, is_started, object) FROM _relay_events";
    assert_eq!(query(events), [[r#"2 users a 1 1 {"id":"a","v":2}"#], ["3 users a 0 0"]]);
    assert_eq!(query("SELECT webhook_id FROM _relay_events WHERE number = 2"), [[id]]);
    assert_eq!(receiver.state_path().metadata().unwrap().permissions().mode() & 0o777, 0o600);

    query("UPDATE _relay SET format = 2");
    assert_refused(&mut receiver.command(&acme, "users", ""), "upgrade");
}

#[test]
fn a_state_file_belongs_to_one_relay_of_one_feed() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    // A mistake in the first command does not bind the file to the wrong feed.
    assert_refused(&mut receiver.command(&acme, "usres", ""), "404");
    receiver.answer(503);
    acme.write(put("a", 1));
    let relay = receiver.start(&acme, "users", "");
    assert_refused(&mut receiver.command(&acme, "users", ""), "another relay is already running");
    stop(relay);

    receiver.answer(200);
    let requests = receiver.handler.count();
    assert_refused(&mut receiver.command(&acme, "_all", ""), "another feed, users");
    let mut other_tenant = receiver.command(&acme, "users", "--rebuild");
    assert_refused(other_tenant.env("SCROLLGATE_KEY", acme.new_key("globex")), "another feed");
    let mirror = |into: &Receiver| {
        let mut command = scrollgate();
        command.args([
            "mirror",
            &(acme.public_url() + "/feed/users"),
            "--into",
            &into.state.target(),
        ]);
        command.env("SCROLLGATE_KEY", &acme.key);
        command
    };
    assert_refused(&mut mirror(&receiver), "a relay's state");
    assert_eq!(receiver.handler.count(), requests);

    let mirrored = Receiver::new();
    Process::run(&mut mirror(&mirrored)).success();
    assert_refused(&mut mirrored.command(&acme, "users", ""), "no relay has created");

    // A new key of the same tenant continues where the old one stopped.
    let mut rotated = receiver.command(&acme, "users", "");
    let mut relay = Process::start(rotated.env("SCROLLGATE_KEY", acme.new_key("acme")));
    receiver.expect(&mut relay, 0, &["users.created a null>1"]);
    fs::remove_file(receiver.state_path()).unwrap();
    assert_mentions(&relay.wait().stderr, "was deleted or replaced");
}

/// Returns whether the state file or its journal has these bytes anywhere.
fn is_on_disk(receiver: &Receiver, text: &str) -> bool {
    let files = fs::read_dir(receiver.state_path().parent().unwrap()).unwrap();
    let mut contents = files.filter_map(|file| fs::read(file.unwrap().path()).ok());
    contents.any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
}

#[test]
fn erased_versions_leave_the_queue_and_the_disk() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let erase = |id| json!({ "operation": "delete", "object_id": id, "erase": true });
    acme.write(put("a", "secret-sent"));
    let mut relay = receiver.start(&acme, "users", "");
    receiver.wait_for_queue(&mut relay, 0);
    stop(relay);
    // A rebuild must not keep a copy for a rollback.
    refill(&acme, put("a", "secret-sent"));
    let mut relay = receiver.start(&acme, "users", "");

    receiver.answer(503);
    acme.write(json!([
        put("b", "secret-started"),
        put("a", "secret-queued"),
        put("c", "secret-queued")
    ]));
    receiver.handler.request(1);
    assert!(is_on_disk(&receiver, "secret-queued"));
    acme.write(json!([erase("a"), erase("b"), erase("c")]));
    relay.until("the queued versions to go", |_| {
        (!is_on_disk(&receiver, "secret-queued")).then_some(())
    });

    // The handler gets a delete for whatever it may have, and nothing else.
    receiver.answer(200);
    let expected = [
        r#"users.created b null>"secret-started""#,
        r#"users.deleted a "secret-sent">"secret-sent""#,
        r#"users.deleted b "secret-started">"secret-started""#,
    ];
    receiver.expect(&mut relay, 1, &expected);
    relay.until("all versions to go", |_| (!is_on_disk(&receiver, "secret-")).then_some(()));

    // Later changes of an erased id are ordinary ones.
    acme.write(json!([put("a", 1), put("a", 2)]));
    receiver.expect(&mut relay, 4, &["users.created a null>1", "users.updated a 1>2"]);
}

#[test]
fn an_erasure_that_was_superseded_still_drops_the_queued_versions() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    receiver.answer(503);
    acme.write(json!([put("first", 1), put("a", "secret")]));
    let relay = receiver.start(&acme, "users", "");
    receiver.handler.request(0);
    stop(relay);

    let settings = json!({ "history": "0s" });
    acme.admin(Method::PUT, "/collections/users?confirm=true").json(&settings).expect(200);
    acme.write(json!([{ "operation": "delete", "object_id": "a", "erase": true }, put("a", 1)]));
    let cursor = &receiver.state.query("SELECT cursor FROM _scrollgate_cursors")[0][0];
    let unread = || acme.users(&format!("?cursor={cursor}")).expect(200).lines();
    wait_until("the pruning", || unread().iter().all(|line| line["erase"] != true));
    let mut relay = receiver.start(&acme, "users", "");
    receiver.answer(200);
    receiver.expect(&mut relay, 1, &["users.created a null>1"]);
    relay.until("the version to go", |_| (!is_on_disk(&receiver, "secret")).then_some(()));
}
