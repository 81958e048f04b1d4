//! How far behind a consumer is, for each way of reading.

use std::time::SystemTime;

use reqwest::Method;
use scrollgate_harness::{Call, Node, Process, assert_mentions, eventually, wait_until};
use serde_json::json;

use super::{
    admin_list, many_consumers, parse_time, read, try_list, wait_for, wait_for_list, wait_for_many,
};
use crate::acme::{Acme, field_values, upserts};

#[test]
fn the_position_is_the_last_cursor_that_was_sent() {
    let acme = Acme::embedded();
    let (id, key) = acme.create_key(json!({}));
    acme.write(upserts(0..5, 0));
    let after_two = read(&acme, &key, "/users?limit=2");
    let fields = "tenant key_id collection changes_behind copy";
    wait_for(&acme, fields, json!([["acme", id, "users", 5, "unknown"]]));

    let end = read(&acme, &key, &format!("/users?cursor={after_two}"));
    wait_for(&acme, "changes_behind", json!([[3]]));
    read(&acme, &key, &format!("/users?cursor={end}"));
    let first = wait_for(&acme, "changes_behind seconds_behind", json!([[0, 0]])).remove(0);
    assert_eq!(first.as_object().unwrap().len(), 7);

    // A poll that does not move still counts as a read.
    read(&acme, &key, &format!("/users?cursor={end}"));
    wait_until("a later read", || {
        let latest = wait_for(&acme, "changes_behind seconds_behind", json!([[0, 0]])).remove(0);
        parse_time(&latest["last_read"]) > parse_time(&first["last_read"])
    });

    for (cursor, behind) in [(&*after_two, 3), ("now", 0), ("", 5)] {
        read(&acme, &key, &format!("/users?cursor={cursor}"));
        wait_for(&acme, "changes_behind", json!([[behind]]));
    }
}

#[test]
fn a_stopped_consumer_falls_behind_even_when_its_unread_changes_leave_the_history() {
    let acme = Acme::embedded();
    let shorten = acme.admin(Method::PUT, "/collections/users?confirm=true");
    shorten.json(&json!({ "history": "1s" })).expect(200);
    acme.write(upserts(0..1, 0));
    let end = read(&acme, &acme.key, "/users?cursor=now");
    let last_read = wait_for(&acme, "changes_behind", json!([[0]])).remove(0)["last_read"].take();
    let unread = || {
        let page = acme.admin(Method::GET, &format!("/tenants/acme/feed/users?cursor={end}"));
        page.expect(200).lines()
    };

    acme.write(upserts(0..1, 1));
    let oldest = parse_time(&unread()[0]["time"]);
    wait_for_list(|| admin_list(&acme, "?behind=3s"), "changes_behind", json!([[1]]));
    acme.write(upserts(0..1, 2));
    wait_until("the oldest change to be dropped", || unread().len() == 2);

    let at_least = oldest.elapsed().unwrap().as_secs();
    let listed = wait_for(&acme, "changes_behind last_read", json!([[2, last_read]])).remove(0);
    let at_most = parse_time(&last_read).elapsed().unwrap().as_secs();
    let seconds = listed["seconds_behind"].as_u64().unwrap();
    assert!((at_least..=at_most).contains(&seconds), "{at_least} {seconds} {at_most}");
    assert_eq!(try_list(admin_list(&acme, "?behind=1h")), Some(Vec::new()));
    assert_eq!(acme.metric("scrollgate_consumers_behind"), 0.0);
    wait_until("the metric", || acme.metric("scrollgate_consumers{") == 1.0);
}

#[test]
fn a_stream_is_at_the_last_cursor_that_it_was_sent() {
    let acme = Acme::embedded();
    acme.write(upserts(0..2, 0));
    let mut stream = acme.stream("").open();
    stream.until_checkpoint();
    wait_for(&acme, "changes_behind", json!([[0]]));
    acme.write(upserts(2..5, 0));
    stream.next_changes();
    wait_for(&acme, "changes_behind seconds_behind", json!([[0, 0]]));
}

#[test]
fn a_long_poll_is_at_the_cursor_that_it_sent_and_a_read_from_a_time_at_the_end_of_its_page() {
    let acme = Acme::embedded();
    acme.write(upserts(0..5, 0));
    let cursor = read(&acme, &acme.key, "/users?since=2000-01-01T00:00:00Z&limit=2");
    wait_for(&acme, "changes_behind", json!([[3]]));

    let end = read(&acme, &acme.key, &format!("/users?cursor={cursor}"));
    let poll = acme.users(&format!("?cursor={end}")).header("prefer", "wait=60");
    let poll = std::thread::spawn(|| poll.expect(200).lines());
    wait_for(&acme, "changes_behind", json!([[0]]));
    acme.write(upserts(5..6, 0));
    poll.join().unwrap();
    wait_for(&acme, "changes_behind", json!([[1]]));
}

#[test]
fn a_burst_of_polls_that_do_not_move_updates_every_last_read() {
    let acme = Acme::embedded();
    let poll_all = many_consumers(&acme);
    for _ in 0..2 {
        let started = SystemTime::now();
        poll_all();
        wait_for_many(&acme, started);
    }
}

#[test]
fn a_consumer_with_an_expired_cursor_is_behind_by_the_whole_feed() {
    let acme = Acme::embedded();
    acme.write(upserts(0..5, 0));
    let end = read(&acme, &acme.key, "/users?cursor=now");
    wait_for(&acme, "changes_behind", json!([[0]]));
    acme.admin(Method::DELETE, "/tenants/acme/feed/users").expect(202);
    wait_for(&acme, "changes_behind", json!([[1]]));

    let state = acme.admin(Method::PUT, "/tenants/acme/feed/users/state");
    state.json(&json!({ "loading": false })).expect(202);
    acme.write(upserts(0..3, 1));
    wait_for(&acme, "changes_behind", json!([[3]]));
    // Another key's first request is refused, and is listed all the same.
    acme.feed(&acme.new_key("acme"), &format!("/users?cursor={end}")).expect(410);
    wait_for(&acme, "changes_behind", json!([[3], [3]]));
}

#[test]
fn an_account_read_is_listed_for_each_collection_that_it_covers() {
    let acme = Acme::embedded();
    for name in ["empty", "teams"] {
        acme.put_collection(name, json!({}));
    }
    acme.put_collection("secrets", json!({ "private": true }));
    let write_teams = |ids| {
        acme.ingest("tenant=acme&collection=teams", upserts(ids, 0).to_string()).expect(200);
    };
    acme.write(upserts(0..2, 0));
    write_teams(0..3);
    let after_three = read(&acme, &acme.key, "/_all?limit=3");
    read(&acme, &acme.key, &format!("/_all?cursor={after_three}"));
    let fields = "collection changes_behind";
    wait_for(&acme, fields, json!([["empty", 0], ["teams", 2], ["users", 0]]));

    let named = "/_all?collections=empty,teams";
    let end = read(&acme, &acme.key, named);
    read(&acme, &acme.key, &format!("{named}&cursor={end}"));
    acme.write(upserts(2..6, 0));
    wait_for(&acme, fields, json!([["empty", 0], ["teams", 0], ["users", 4]]));
    write_teams(3..4);
    acme.admin(Method::DELETE, "/collections/empty").expect(204);
    wait_for(&acme, fields, json!([["teams", 1], ["users", 4]]));
}

#[test]
fn the_list_has_pages_filters_and_a_command() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.write(upserts(0..1, 0));
    for tenant in ["a b", "a", "acme"] {
        read(&acme, &acme.new_key(tenant), "/_all");
    }
    let all = eventually("six consumers", || {
        try_list(admin_list(&acme, "")).filter(|all| all.len() == 6)
    });
    assert_eq!(field_values(&all, "tenant"), json!(["a", "a", "a b", "a b", "acme", "acme"]));
    for limit in [1, 3, 6] {
        let (mut query, mut pages) = (Some(format!("?limit={limit}")), Vec::new());
        while let Some(current) = query {
            let page = admin_list(&acme, &current).expect(200);
            query = page.next_page().map(String::from);
            pages.push(page.json()["consumers"].as_array().unwrap().clone());
        }
        assert_eq!(pages.len(), 6 / limit);
        for field in ["key_id", "collection"] {
            assert_eq!(field_values(&pages.concat(), field), field_values(&all, field));
        }
    }
    wait_for_list(|| admin_list(&acme, "?tenant=a"), "tenant", json!([["a"], ["a"]]));
    wait_for_list(
        || admin_list(&acme, "?behind=0s"),
        "tenant collection",
        json!([["acme", "users"]]),
    );
    admin_list(&acme, "?behind=soon").expect_problem(400, "invalid_request", "a duration");
    admin_list(&acme, "?copy=good").expect_problem(400, "invalid_request", "verified");
    admin_list(&acme, "?cursor=x").expect_problem(400, "invalid_cursor", "Link header");

    let arguments = ["consumers", "--tenant", "acme", "--behind", "0s", "--copy", "unknown"];
    let printed = Process::run(&mut acme.command(&arguments)).success();
    assert_eq!(printed.lines().count(), 1);
    assert_mentions(&printed, r#"collection="users"  changes_behind=1"#);
}

#[test]
fn polls_share_records_and_an_unused_position_expires() {
    let node = Node::start(|serve| _ = serve.env("SCROLLGATE_CONSUMER_RETENTION", "6s"));
    let acme = Acme::on(node.ready());
    let started = SystemTime::now();
    for _ in 0..200 {
        acme.users("").expect(200);
    }
    wait_until("the consumer", || {
        acme.users("").expect(200);
        try_list(admin_list(&acme, "")).is_some_and(|all| all.len() == 1)
    });
    let written = acme.metric("scrollgate_consumer_records_total");
    let seconds = started.elapsed().unwrap().as_secs_f64();
    assert!(written <= seconds + 2.0, "{written} records in {seconds} s");
    wait_for(&acme, "tenant", json!([]));
}

#[test]
fn tracking_can_be_turned_off() {
    let acme = Acme::on(Node::start(|serve| _ = serve.arg("--consumer-retention=0s")).ready());
    let report = super::report_of(&acme.replica());
    super::post_report(&acme, &acme.key, "users", &report).expect(204);
    admin_list(&acme, "").expect_problem(404, "not_found", "--consumer-retention");
    acme.admin(Method::DELETE, "/tenants/acme").expect(202);
}
