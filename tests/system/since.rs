//! Reading a feed or an account from a time, with `?since=`.
//!
//! The expected lines come from a full read, filtered by the `time` of each line.

use chrono::{DateTime, FixedOffset, SecondsFormat, TimeDelta, Utc};
use reqwest::Method;
use scrollgate_client::{Feed, Lines};
use scrollgate_harness::{
    Call, Mock, MockResponse, Process, assert_mentions, scrollgate, wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, delete, field_values, upserts},
    retention::shorten_retention,
};

on_both_logs!(a_read_starts_at_the_first_change_at_or_after_the_time);

const LONG_AGO: &str = "1901-01-01T00:00:00Z";
const FAR_AHEAD: &str = "9999-12-31T23:59:59.9999Z";

fn time_of(line: &Value) -> DateTime<Utc> {
    line["time"].as_str().unwrap().parse().unwrap()
}

fn text(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

/// Writes `changes` in a later millisecond than every earlier change. Returns their time.
fn write_later(acme: &Acme, changes: Value) -> DateTime<Utc> {
    let now = Utc::now().timestamp_millis();
    wait_until("the next millisecond", || Utc::now().timestamp_millis() > now);
    let end = acme.feed(&acme.key, "/_all?cursor=now").expect(200).lines().remove(0);
    acme.write(changes);
    let path = format!("/_all?cursor={}", end["cursor"].as_str().unwrap());
    time_of(&acme.feed(&acme.key, &path).expect(200).lines()[0])
}

fn upsert(collection: &str, id: u32, round: u32) -> Value {
    json!({ "collection": collection, "object": { "id": id, "round": round } })
}

/// Reads pages of one change by following their links, and checks that the cursors ascend. Returns
/// the changes, and calls `between_pages` before each request but the first.
#[track_caller]
fn read_slowly(
    acme: &Acme,
    feed: &str,
    since: &str,
    mut between_pages: impl FnMut(),
) -> Vec<Value> {
    let mut query = format!("?limit=1&since={since}");
    let mut lines = Vec::new();
    loop {
        let page = acme.feed(&acme.key, &format!("/{feed}{query}")).expect(200);
        lines.extend(page.lines());
        let Some(next) = page.next_page() else { break };
        query = next.into();
        between_pages();
    }
    let checkpoint = lines.pop().unwrap();
    assert_eq!(checkpoint["operation"], "checkpoint");
    assert!(lines.is_sorted_by(|a, b| a["cursor"].as_str() < b["cursor"].as_str()), "{lines:?}");
    assert!(lines.iter().all(|line| line["cursor"].as_str() <= checkpoint["cursor"].as_str()));
    lines
}

/// Returns the collection and sequence of each change of the account since a time.
#[track_caller]
fn account_since(acme: &Acme, since: &str) -> Vec<String> {
    let name =
        |line: &Value| format!("{} {}", line["collection"].as_str().unwrap(), line["sequence"]);
    read_slowly(acme, "_all", since, || {}).iter().map(name).collect()
}

fn a_read_starts_at_the_first_change_at_or_after_the_time(acme: &Acme) {
    acme.put_collection("teams", json!({}));
    acme.put_collection("unused", json!({}));
    // An account's bootstrap would skip superseded changes, so the full read uses a cursor.
    acme.write(upsert("unused", 0, 0));
    let start = acme.feed(&acme.key, "/_all?cursor=now").expect(200).lines().remove(0);
    let times = Vec::from_iter((0..3).flat_map(|round| {
        let both = json!([upsert("teams", 1, round), upsert("users", 1, round), delete(round + 5)]);
        [write_later(acme, upsert("users", 0, round)), write_later(acme, both)]
    }));
    let account = format!("/_all?cursor={}", start["cursor"].as_str().unwrap());
    for (feed, full_read) in [("users", "/users"), ("teams", "/teams"), ("_all", &account)] {
        let mut all = acme.feed(&acme.key, full_read).expect(200).lines();
        all.pop();
        for since in times.iter().flat_map(|&time| [time, time + TimeDelta::nanoseconds(1)]) {
            let expected =
                Vec::from_iter(all.iter().filter(|line| time_of(line) >= since).cloned());
            assert_eq!(read_slowly(acme, feed, &text(since), || {}), expected, "{feed} {since}");
        }
    }
}

#[test]
fn every_mode_starts_at_the_time_and_an_event_source_resumes_from_its_last_event() {
    let acme = Acme::embedded();
    acme.write(upserts(0..1, 0));
    let since = text(write_later(&acme, upserts(1..3, 0)));
    for feed in ["users", "_all"] {
        let request = |query: &str| acme.feed(&acme.key, &format!("/{feed}?since={since}{query}"));
        let page = request("").expect(200).lines();
        assert_eq!(field_values(&page, "object_id"), json!(["1", "2", null]));
        assert_eq!(request("&cursor=").expect(200).lines(), page);
        assert_eq!(request("").header("prefer", "wait=30").expect(200).lines(), page);
        assert_eq!(request("").header("prefer", "stream").open().until_checkpoint(), page);
        assert_eq!(request("&format=json").expect(200).json()["changes"], json!(page[..2]));
        let on_behalf =
            acme.admin(Method::GET, &format!("/tenants/acme/feed/{feed}?since={since}"));
        assert_eq!(on_behalf.expect(200).lines(), page);

        let event_id = |index: usize| page[index]["cursor"].as_str().unwrap();
        for (last_event, next_event) in [("", event_id(0)), (event_id(0), event_id(1))] {
            let events = request("").header("accept", "text/event-stream");
            let first_line = events.header("last-event-id", last_event).open().next_line();
            assert_eq!(first_line.unwrap(), format!("id: {next_event}"));
        }
    }
}

#[test]
fn any_rfc_3339_time_is_accepted_and_anything_else_or_a_cursor_is_refused() {
    let acme = Acme::embedded();
    acme.write(upserts(0..1, 0));
    let time = write_later(&acme, upserts(1..2, 0));
    let at_offset = |minutes: i32| {
        time.with_timezone(&FixedOffset::east_opt(minutes * 60).unwrap()).to_rfc3339()
    };
    let millis = time.format("%FT%T%.3f");
    for (since, ids) in [
        (at_offset(330), json!(["1", null])),
        (at_offset(330).replace('+', "%2B"), json!(["1", null])),
        (at_offset(330).replace('T', "%20"), json!(["1", null])),
        (at_offset(-480), json!(["1", null])),
        (format!("{millis}000000000z"), json!(["1", null])),
        (format!("{millis}000000001Z"), json!([null])),
        (LONG_AGO.into(), json!(["0", "1", null])),
        (FAR_AHEAD.into(), json!([null])),
    ] {
        let lines = acme.users(&format!("?since={since}")).expect(200).lines();
        assert_eq!(field_values(&lines, "object_id"), ids, "{since}");
    }
    for since in ["", "now", "1772357400", "2026-03-01", "2026-03-01T09:30:00", "é%20éé1"] {
        acme.users(&format!("?since={since}")).expect_problem(400, "invalid_request", "RFC 3339");
    }
    for cursor in ["now", &acme.replica().cursor] {
        let both = acme.users(&format!("?since={LONG_AGO}&cursor={cursor}"));
        both.expect_problem(400, "invalid_request", "cannot be combined");
    }
}

#[test]
fn a_time_after_the_last_change_waits_for_the_next_one_even_in_an_empty_feed() {
    let acme = Acme::embedded();
    for id in 0..2 {
        let path = |feed| format!("/{feed}?since={FAR_AHEAD}");
        let mut streams = ["users", "_all"]
            .map(|feed| acme.feed(&acme.key, &path(feed)).header("prefer", "stream").open());
        for stream in &mut streams {
            assert_eq!(stream.until_checkpoint().len(), 1);
        }
        acme.write(upserts(id..id + 1, 0));
        for stream in &mut streams {
            assert_eq!(field_values(&stream.next_changes(), "sequence"), json!([id + 1, null]));
        }
    }
}

fn empty_teams(acme: &Acme) {
    acme.admin(Method::DELETE, "/tenants/acme/feed/teams").expect(202);
    let state = acme.admin(Method::PUT, "/tenants/acme/feed/teams/state");
    state.json(&json!({ "loading": false })).expect(202);
    wait_until("the feed to be emptied", || {
        let end = acme.feed(&acme.key, "/teams?cursor=now").reply();
        end.status == 200 && end.lines()[0]["count"] == 0
    });
}

#[test]
fn emptying_or_removing_one_collection_hides_none_of_the_accounts_other_changes() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    for round in 0..3 {
        acme.write(json!([upsert("users", 0, round), upsert("teams", 0, round)]));
    }
    empty_teams(&acme);
    acme.write(json!([upsert("teams", 1, 0), upsert("users", 0, 3)]));
    let expected = ["users 1", "users 2", "users 3", "teams 4", "users 4"];
    assert_eq!(account_since(&acme, LONG_AGO), expected);
    assert_eq!(field_values(&read_slowly(&acme, "teams", LONG_AGO, || {}), "sequence"), json!([4]));
    // A bootstrap still has only the latest changes.
    assert_eq!(acme.feed(&acme.key, "/_all").expect(200).lines().len(), 3);

    // The read's cursors do expire if a feed is emptied after it has started.
    let first = acme.feed(&acme.key, &format!("/_all?since={LONG_AGO}&limit=1")).expect(200);
    empty_teams(&acme);
    let second = acme.feed(&acme.key, &format!("/_all{}", first.next_page().unwrap()));
    second.expect_problem(410, "cursor_expired", "emptied");

    acme.admin(Method::DELETE, "/collections/teams").expect(204);
    assert_eq!(account_since(&acme, LONG_AGO), ["users 1", "users 2", "users 3", "users 4"]);
}

#[test]
fn a_collection_that_purges_deletes_keeps_the_history_of_its_live_objects_in_the_account() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    shorten_retention(&acme, json!({ "history": "1h", "tombstone_retention": "1d" }));
    for round in 0..2 {
        acme.write(json!([upsert("users", 0, round), upsert("users", 1, round)]));
    }
    acme.write(json!([delete(1), upsert("teams", 0, 0)]));
    empty_teams(&acme);
    assert_eq!(account_since(&acme, LONG_AGO), ["users 1", "users 3", "users 5"]);
}

#[test]
fn purges_before_or_during_a_read_from_long_ago_do_not_expire_it() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.write(json!([upsert("teams", 0, 0), upsert("teams", 0, 1)]));
    acme.write(upserts(0..4, 0));
    let before_delete = acme.replica().cursor;
    let deleted_at = write_later(&acme, delete(0));
    shorten_retention(&acme, json!({ "history": "1s", "tombstone_retention": "1h" }));
    wait_until("the history to end", || Utc::now() > deleted_at + TimeDelta::seconds(2));

    let mut purge = Some(|| {
        shorten_retention(&acme, json!({ "tombstone_retention": "2s" }));
        let resume = || acme.users(&format!("?cursor={before_delete}")).reply().status;
        wait_until("the purge", || resume() == 410);
    });
    let account_page = acme.feed(&acme.key, &format!("/_all?since={LONG_AGO}&limit=1")).expect(200);
    let during = read_slowly(&acme, "users", LONG_AGO, || purge.take().map_or((), |purge| purge()));
    assert_eq!(field_values(&during, "object_id"), json!(["1", "2", "3"]));
    let rest = account_page.next_page().unwrap().replace("limit=1", "limit=9");
    let rest = acme.feed(&acme.key, &format!("/_all{rest}")).expect(200).lines();
    assert_eq!(field_values(&rest, "sequence"), json!([2, 2, 3, 4, null]));

    let after = read_slowly(&acme, "users", LONG_AGO, || {});
    assert_eq!(field_values(&after, "object_id"), json!(["1", "2", "3"]));
    let expected = ["teams 1", "teams 2", "users 2", "users 3", "users 4"];
    assert_eq!(account_since(&acme, LONG_AGO), expected);
}

#[test]
fn a_read_from_a_time_shows_only_what_the_key_may_see() {
    let acme = Acme::embedded();
    let projection = acme.admin(Method::PUT, "/collections/users/projections/ids");
    projection.json(&json!({ "include": ["/id"] })).expect(200);
    let (_, projected) = acme.create_key(json!({ "projection": "ids" }));
    wait_until("the projection", || acme.feed(&projected, "/users").reply().status == 200);
    acme.write(upsert("users", 0, 0));
    let since = text(write_later(&acme, upsert("users", 1, 0)));
    let latest = text(write_later(&acme, upsert("users", 1, 1)));
    let (_, recent) = acme.create_key(json!({ "history_from": latest }));
    for feed in ["users", "_all"] {
        let objects = |key| {
            let page = acme.feed(key, &format!("/{feed}?since={since}")).expect(200);
            field_values(&page.lines(), "object")
        };
        assert_eq!(objects(&projected), json!([{ "id": 1 }, null]));
        assert_eq!(objects(&recent), json!([{ "id": 1, "round": 1 }, null]));
    }
}

#[test]
fn the_rust_client_and_tail_start_at_a_time() {
    let acme = Acme::embedded();
    acme.write(upserts(0..1, 0));
    let since = text(write_later(&acme, upserts(1..4, 0)));
    let expected = acme.users(&format!("?since={since}")).expect(200);
    let url = acme.public_url() + "/feed/users";

    let read_all = async |mut lines: Lines| {
        let mut text = String::new();
        while let Some(line) = lines.next().await {
            text.extend([&line.unwrap().text, "\n"]);
        }
        text
    };
    let feed = Feed::new(&format!("{url}?limit=1"), &acme.key).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    assert_eq!(runtime.block_on(read_all(feed.catch_up_since(&since))), expected.text());

    let command = |arguments: &[&str]| {
        let mut command = scrollgate();
        command.args(arguments).env("SCROLLGATE_KEY", &acme.key);
        command
    };
    let url_with_since = format!("{url}?since={since}");
    for arguments in [&["tail", &url, "--since", &since][..], &["tail", &url_with_since]] {
        let mut tail = Process::start(&mut command(arguments));
        tail.until("the changes", |tail| tail.stdout().starts_with(expected.text()).then_some(()));
    }
    for (arguments, message) in [
        (["tail", &url, "--since", "yesterday"], "RFC 3339"),
        (["tail", &url_with_since, "--cursor", "now"], "cannot be combined"),
        (["mirror", &url_with_since, "--into", "sqlite::memory:"], "remove `since`"),
    ] {
        let ended = Process::run(&mut command(&arguments));
        assert_ne!(ended.code, Some(0));
        assert_mentions(&ended.stderr, message);
    }
}

#[test]
fn tail_reconnects_with_its_cursor_instead_of_the_time() {
    let line = r#"{"cursor":"C","operation":"delete","object_id":"a","sequence":1,"time":""}"#;
    let gateway = Mock::start(move |_| {
        MockResponse::ok(format!("{line}\n")).with_header("content-type", "application/x-ndjson")
    });
    let mut tail = scrollgate();
    tail.args(["tail", &gateway.url("/feed/users"), "--since", "2026-03-01T09:30:00+02:00"]);
    let _tail = Process::start(tail.env("SCROLLGATE_KEY", "k"));
    assert_eq!(gateway.request(0).uri.query(), Some("since=2026-03-01T09%3A30%3A00%2B02%3A00"));
    assert_eq!(gateway.request(1).uri.query(), Some("cursor=C"));
}
