//! Kills, expired cursors, failed checksums and removed collections.

use std::{collections::BTreeMap, time::Duration};

use reqwest::Method;
use scrollgate_harness::{Call, Mock, MockResponse, Process, assert_mentions, checksum};
use serde_json::{Value, json};

use super::{Receiver, assert_refused, put, refill, remove, stop};
use crate::{
    acme::{Acme, delete, upserts},
    mirror_fixture::start_following,
};

#[test]
fn a_kill_repeats_at_most_the_event_in_flight() {
    const KILLS: usize = 8;
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    for round in 0..KILLS {
        let changes = (0..20).map(|n| put(&(n % 7).to_string(), 20 * round + n));
        acme.write(changes.chain([remove("3")]).collect());
        let _killed = Process::start(&mut receiver.command(&acme, "users", ""));
        receiver.handler.request(receiver.handler.count() + rand::random_range(0..10));
        std::thread::sleep(Duration::from_micros(rand::random_range(0..3_000)));
    }
    let mut relay = receiver.start(&acme, "users", "");
    receiver.wait_for_queue(&mut relay, 0);
    assert_eq!((receiver.ids().len(), receiver.replay()), (21 * KILLS, acme.replica().objects));
    let requests = receiver.handler.received();
    let runs = requests.chunk_by(|a, b| a.header("webhook-id") == b.header("webhook-id"));
    assert_eq!(runs.count(), 21 * KILLS, "an event other than the last was repeated");
    assert!(requests.len() <= 22 * KILLS);
}

#[test]
fn after_a_410_only_the_differences_are_sent() {
    for feed in ["users", "_all"] {
        let (acme, receiver) = (Acme::embedded(), Receiver::new());
        acme.write(["same", "changed", "gone", "x", "y"].map(|id| put(id, 1)).into());
        let mut relay = receiver.start(&acme, feed, "");
        receiver.wait_for_queue(&mut relay, 0);
        receiver.answer(503);
        acme.write(json!([put("queued", 1), remove("x")]));
        receiver.handler.request(5);
        stop(relay);

        // The queued events stay, and the rebuild compares with what they will leave.
        let changes = json!([put("z", 1), put("changed", 1), put("changed", 2), put("brief", 1)]);
        let reordered = r#"{"object":{"v":1,"id":"same"}}"#;
        let lines = changes.as_array().unwrap().iter().map(Value::to_string);
        let rest = [remove("brief").to_string(), put("queued", 1).to_string(), reordered.into()];
        refill(&acme, Vec::from_iter(lines.chain(rest)).join("\n"));
        let mut relay = receiver.start(&acme, feed, "");
        receiver.answer(200);
        let expected = [
            "users.created queued null>1",
            "users.deleted x 1>1",
            "users.created z null>1",
            "users.updated changed 1>2",
            "users.deleted gone 1>1",
            "users.deleted y 1>1",
        ];
        receiver.expect(&mut relay, 5, &expected);

        // A running relay does the same, even if few objects remain.
        refill(&acme, put("same", 2));
        let expected = [
            "users.updated same 1>2",
            "users.deleted changed 2>2",
            "users.deleted queued 1>1",
            "users.deleted z 1>1",
        ];
        receiver.expect(&mut relay, 11, &expected);
        assert_eq!(receiver.replay(), acme.replica().objects);
    }
}

#[test]
fn a_removed_collection_is_deleted_but_a_narrower_key_needs_confirmation() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    for name in ["teams", "roles"] {
        acme.put_collection(name, json!({}));
        acme.write(json!({ "collection": name, "object": { "id": "a", "v": 1 } }));
    }
    let mut relay = receiver.start(&acme, "_all", "");
    receiver.wait_for_queue(&mut relay, 0);
    stop(relay);
    acme.write(json!({ "collection": "teams", "operation": "delete", "object_id": "a" }));
    acme.admin(Method::DELETE, "/collections/teams").expect(204);
    let mut relay = receiver.start(&acme, "_all", "");
    receiver.expect(&mut relay, 2, &["teams.deleted a 1>1"]);
    stop(relay);

    // The refusal also holds for the next run, which resumes the rebuild.
    for _ in 0..2 {
        let mut narrower = receiver.command(&acme, "_all?collections=users", "");
        assert_refused(&mut narrower, "does not read roles");
    }
    acme.write(put("b", 1));
    let mut relay = receiver.start(&acme, "_all", "");
    receiver.expect(&mut relay, 3, &["users.created b null>1"]);
    stop(relay);
    let mut relay = receiver.start(&acme, "_all?collections=users", "--rebuild");
    receiver.expect(&mut relay, 4, &["roles.deleted a 1>1"]);
}

#[test]
fn queued_events_are_sent_even_if_the_feed_is_gone() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    receiver.answer(503);
    acme.write(json!([put("a", 1), remove("a")]));
    let mut relay = receiver.start(&acme, "users", "");
    acme.admin(Method::DELETE, "/collections/users").expect(204);
    assert_eq!(relay.wait().code, Some(2));
    receiver.answer(200);
    assert_refused(&mut receiver.command(&acme, "users", ""), "404");
    assert_eq!((receiver.ids().len(), receiver.replay()), (2, BTreeMap::new()));
}

/// Starts a gateway that forwards to `acme` in pages. `tamper` gets each request's cursor and the page,
/// and returns the response.
fn start_gateway(
    acme: &Acme,
    tamper: impl Fn(&str, String) -> MockResponse + Send + Sync + 'static,
) -> Mock {
    let (url, key) = (acme.public_url(), acme.key.clone());
    Mock::start(move |request| {
        let Some(cursor) = request.uri.query().and_then(|it| it.strip_prefix("cursor=")) else {
            return MockResponse::status(404);
        };
        let url = format!("{url}{}&limit=10000", request.uri);
        let page = scrollgate_harness::client().get(url).bearer_auth(&key).reply();
        match page.status {
            200 => tamper(cursor, page.text().into()),
            status => MockResponse { status, ..MockResponse::ok(page.text()) },
        }
    })
}

fn serve(page: impl ToString) -> MockResponse {
    MockResponse::ok(page).with_header("content-type", "application/x-ndjson")
}

/// Withholds every checkpoint, except that of `now`.
fn withhold_checkpoint(cursor: &str, page: String) -> MockResponse {
    let is_served = |line: &&str| cursor == "now" || !line.contains(r#""checkpoint""#);
    let page = String::from_iter(page.split_inclusive('\n').filter(is_served));
    if page.is_empty() { MockResponse::status(503) } else { serve(page) }
}

/// Writes more bytes than the relay applies in one transaction.
fn write_more_than_a_batch(acme: &Acme) {
    acme.write(upserts(0..10, 850_000));
}

/// Runs a relay until it has stored some rows of `table`, and kills it.
fn kill_after_a_batch(receiver: &Receiver, command: &mut std::process::Command, table: &str) {
    Process::start(command).until("a batch", |_| {
        receiver.state.try_query(&format!("SELECT id FROM {table}")).ok()?.pop()
    });
}

#[test]
fn skip_existing_survives_a_kill_and_sends_every_later_change() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    acme.write(json!([put("read", 1), put("kept", 1), put("gone", 1)]));
    write_more_than_a_batch(&acme);
    acme.write(json!([put("unread", 1), put("late", 1)]));
    let gateway = start_gateway(&acme, withhold_checkpoint);
    let mut first = receiver.command_for(&gateway.url("/feed/_all"), &acme.key, "--skip-existing");
    kill_after_a_batch(&receiver, &mut first, "users");

    acme.write(json!([put("read", 2), remove("gone"), remove("unread"), put("new", 1)]));
    let mut relay = receiver.start(&acme, "_all", "");
    let expected = [
        "users.updated read 1>2",
        "users.deleted gone 1>1",
        "users.deleted unread null>null",
        "users.created new null>1",
    ];
    receiver.expect(&mut relay, 0, &expected);
    stop(relay);

    // The flag has no effect on an existing state file.
    acme.write(json!([put("late", 2), remove("unknown")]));
    let mut relay = receiver.start(&acme, "_all", "--skip-existing");
    receiver.expect(&mut relay, 4, &["users.updated late 1>2"]);
}

#[test]
fn a_410_within_a_bootstrap_or_a_rebuild_sends_nothing_from_the_unfinished_read() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let gateway = start_gateway(&acme, withhold_checkpoint);
    let mut interrupted = receiver.command_for(&gateway.url("/feed/users"), &acme.key, "");
    for table in ["users", "_scrollgate_next_users_7dfb4cf6"] {
        refill(&acme, put(table, 1));
        write_more_than_a_batch(&acme);
        kill_after_a_batch(&receiver, &mut interrupted, table);
    }
    refill(&acme, put("final", 1));
    let mut relay = receiver.start(&acme, "users", "");
    receiver.expect(&mut relay, 0, &["users.created final null>1"]);
}

#[test]
fn changes_that_fail_the_checksum_are_never_sent() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    acme.write(put("a", 1));
    let mut relay = receiver.start(&acme, "users", "");
    receiver.expect(&mut relay, 0, &["users.created a null>1"]);
    stop(relay);

    // The corrupted line is committed in an earlier transaction than the checkpoint that exposes it.
    acme.write(put("a", "right"));
    write_more_than_a_batch(&acme);
    acme.write((0..10).map(delete).collect());
    let gateway = start_gateway(&acme, |cursor, page| {
        serve(if cursor.is_empty() { page } else { page.replace("right", "wrong") })
    });
    let mut relay =
        start_following(&mut receiver.command_for(&gateway.url("/feed/users"), &acme.key, ""));
    receiver.expect(&mut relay, 1, &[r#"users.updated a 1>"right""#]);
    assert_mentions(&relay.stderr(), "but the feed's checkpoint has");
}

#[test]
fn a_relay_slows_down_but_keeps_running_while_every_download_fails_the_checksum() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    acme.write(put("a", "right"));
    let gateway = start_gateway(&acme, |_, page| serve(page.replace("right", "wrong")));
    let mut relay =
        Process::start(&mut receiver.command_for(&gateway.url("/feed/users"), &acme.key, ""));
    relay.until("a pause", |relay| relay.stderr().contains("many rebuilds").then_some(()));
    stop(relay);
    assert_eq!(receiver.handler.count(), 0);

    let mut relay = receiver.start(&acme, "users", "");
    receiver.expect(&mut relay, 0, &[r#"users.created a null>"right""#]);
}

#[test]
fn a_dropped_table_is_restored_without_repeating_events() {
    for feed in ["users", "_all"] {
        let (acme, receiver) = (Acme::embedded(), Receiver::new());
        acme.write(json!([put("a", 1), put("b", 1)]));
        let mut relay = receiver.start(&acme, feed, "");
        receiver.wait_for_queue(&mut relay, 0);
        receiver.state.query("DROP TABLE users");
        acme.write(put("b", 2));
        receiver.expect(&mut relay, 2, &["users.updated b 1>2"]);
        stop(relay);

        receiver.state.query("DROP TABLE users");
        acme.write(put("b", 3));
        let mut relay = receiver.start(&acme, feed, "");
        receiver.expect(&mut relay, 3, &["users.updated b 2>3"]);
    }
}

#[test]
fn a_relay_outlasts_repeated_410s_and_deletes_a_collection_that_is_no_longer_listed() {
    let object = json!({ "id": "a", "v": 1 });
    let sum = checksum(&[("a".to_owned(), object.clone())].into());
    let upsert = json!({
        "cursor": "1", "operation": "upsert", "collection": "users", "object_id": "a", "sequence": 1,
        "time": "", "object": object,
    });
    let checkpoint =
        |cursor, feeds| json!({ "cursor": cursor, "operation": "checkpoint", "feeds": feeds });
    let full = checkpoint("1", json!([{ "collection": "users", "count": 1, "checksum": sum }]));
    let (bootstrap, empty) =
        (format!("{upsert}\n{full}\n"), format!("{}\n", checkpoint("2", json!([]))));
    let expired = MockResponse::ok(json!({ "code": "cursor_expired" })).body;
    let gateway = Mock::start(move |request| match request.uri.query() {
        Some("cursor=" | "cursor=now") => serve(&bootstrap),
        _ => MockResponse { status: 410, ..MockResponse::ok(&expired) },
    });
    let receiver = Receiver::new();
    let mut relay =
        start_following(&mut receiver.command_for(&gateway.url("/feed/_all"), "key", ""));
    relay.until("four rebuilds", |relay| relay.stdout().lines().nth(4).map(drop));
    gateway.set_handler(move |_| serve(&empty));
    receiver.expect(&mut relay, 0, &["users.created a null>1", "users.deleted a 1>1"]);
}
