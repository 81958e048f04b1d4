//! What a handler receives, and what happens if it does not accept a request.

use std::{
    process::Command,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use reqwest::Method;
use scrollgate_harness::{
    Call, Mock, MockResponse, Process, Signal, TEST_TIMEOUT, assert_mentions, heap,
};
use serde_json::{Value, json};

use super::{Receiver, SECRET, assert_refused, body, put, remove, stop, summary};
use crate::{
    acme::{Acme, upserts},
    mirror_fixture::start_following,
};

on_both_logs!(an_accounts_changes_arrive_in_order);

fn an_accounts_changes_arrive_in_order(acme: &Acme) {
    let receiver = Receiver::new();
    acme.put_collection("teams", json!({}));
    let team = |v| json!({ "collection": "teams", "object": { "id": "a", "v": v } });
    // An account's bootstrap leaves out superseded changes, so the handler never gets `gone`.
    acme.write(json!([put("gone", 1), team(1), put("a", 1), put("a", 2), remove("gone")]));
    let mut relay = receiver.start(acme, "_all", "");
    acme.write(json!([
        put("a", 3),
        team(2),
        put("a", 4),
        remove("unknown"),
        remove("a"),
        put("a", 5)
    ]));
    let expected = [
        "teams.created a null>1",
        "users.created a null>2",
        "users.updated a 2>3",
        "teams.updated a 1>2",
        "users.updated a 3>4",
        "users.deleted a 4>4",
        "users.created a null>5",
    ];
    receiver.expect(&mut relay, 0, &expected);
    assert_eq!(receiver.handler.count(), expected.len());
}

#[test]
fn a_feeds_history_is_sent_with_the_exact_text_of_its_objects() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let old = r#"{"z":1.10,"big":820982911946154508,"e":1E+2,"s":"\u0000é\\"}"#;
    let new = format!("{}18446744073709551617{}", r#"{"a":"#.repeat(100), "}".repeat(100));
    for object in [old, &new] {
        acme.post("", format!(r#"{{"object_id":"é 1","object":{object}}}"#)).expect(200);
    }
    acme.write(remove("é 1"));
    let _relay = receiver.start(&acme, "users", "");
    let lines = acme.users("").expect(200).lines();
    let expected = [("created", old, "null"), ("updated", &new, old), ("deleted", &new, &new)];
    for (index, (action, data, previous)) in expected.into_iter().enumerate() {
        let request = receiver.handler.request(index);
        let time = &lines[index]["time"];
        let body = format!(
            r#"{{"type":"users.{action}","timestamp":{time},"data":{data},"previous":{previous}}}"#
        );
        assert_eq!(request.body, body);
        assert_eq!((request.method.as_str(), request.uri.path()), ("POST", "/webhooks"));
        assert_eq!(request.header("content-type"), "application/json");
        assert_eq!(request.header("scrollgate-object-id"), "%C3%A9%201");
    }
    assert_eq!(receiver.ids().len(), 3);
}

#[test]
#[ignore = "needs Python's standardwebhooks; use tests/run"]
fn the_reference_library_verifies_the_signature() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    acme.write(put("a", "é😀"));
    let _relay = receiver.start(&acme, "users", "");
    let request = receiver.handler.request(0);
    let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
    let headers: Value = names.iter().map(|&name| (name, request.header(name))).collect();
    let verify = |secret: &str| {
        let script = format!(
            "from standardwebhooks import Webhook\nprint(Webhook({secret:?}).verify({:?}, {headers})['type'])",
            request.body
        );
        Process::run(Command::new("python3").args(["-c", &script]))
    };
    assert_eq!(verify(SECRET).success(), "users.created\n");
    verify("whsec_AAAA").failure("No matching signature");
}

#[test]
fn every_kind_of_failure_is_retried_with_the_same_request() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let elsewhere = Mock::always(200);
    let (location, attempts) = (elsewhere.url("/"), AtomicUsize::new(0));
    receiver.handler.set_handler(move |_| match attempts.fetch_add(1, SeqCst) {
        0 => MockResponse::status(429).with_header("retry-after", 2),
        1 => MockResponse::status(307).with_header("location", &location),
        2 => MockResponse::status(410),
        3 => {
            thread::sleep(TEST_TIMEOUT);
            MockResponse::status(200)
        }
        4 => MockResponse::status(500),
        _ => MockResponse::status(200),
    });
    acme.write(json!([put("a", 1), put("b", 1)]));
    let mut relay = receiver.start(&acme, "users", "--timeout 2s");
    receiver.expect(&mut relay, 0, &["users.created a null>1", "users.created b null>1"]);

    let requests = receiver.handler.received();
    assert!(requests[..6].iter().all(|request| request.body == requests[0].body));
    assert!(requests[1].at - requests[0].at >= Duration::from_secs(2));
    assert_ne!(requests[1].header("webhook-timestamp"), requests[0].header("webhook-timestamp"));
    assert_eq!(elsewhere.count(), 0);
    for cause in [requests[0].header("webhook-id"), "redirects", "410 Gone", "no response within"] {
        assert_mentions(&relay.stderr(), cause);
    }
}

#[test]
fn an_event_is_skipped_only_on_request() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    receiver.handler.set_handler(|request| {
        MockResponse::status(if body(request)["data"]["v"] == "bad" { 400 } else { 200 })
    });
    acme.write(json!([put("a", 1), put("a", "bad"), put("a", 3), put("b", "bad"), remove("b")]));
    acme.write(put("c", 1));
    let mut relay = receiver.start(&acme, "users", "");
    let mut flags = String::new();
    for stuck in [1, 3] {
        let id = relay.until("a failure", |_| {
            Some(receiver.events().get(stuck)?.header("webhook-id").to_owned())
        });
        relay.until("a retry", |relay| relay.stderr().find(&format!("attempt 2 to send {id}")));
        stop(relay);
        flags += &format!(" --skip-event {id}");
        relay = receiver.start(&acme, "users", &flags);
    }
    // `previous` leaves out the skipped event, and the handler gets no delete for what it never had.
    let expected =
        ["users.updated a 1>3", r#"users.created b null>"bad""#, "users.created c null>1"];
    receiver.expect(&mut relay, 2, &expected);
}

#[test]
fn concurrent_events_keep_the_order_of_each_object() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    // The first four requests return only once all four are in flight.
    let (together, started) = (Barrier::new(4), AtomicUsize::new(0));
    let [in_flight, peak] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let observed_peak = Arc::clone(&peak);
    receiver.handler.set_handler(move |request| {
        peak.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
        if started.fetch_add(1, SeqCst) < 4 {
            together.wait();
        }
        thread::sleep(Duration::from_millis(rand::random_range(0..5)));
        in_flight.fetch_sub(1, SeqCst);
        MockResponse::status(if body(request)["data"]["id"] == "stuck" { 503 } else { 200 })
    });
    let ids = ["stuck", "a", "b", "c", "d", "e", "f"];
    acme.write(ids.iter().flat_map(|id| (0..10).map(|v| put(id, v))).collect());
    let mut relay = receiver.start(&acme, "users", "--concurrency 4");
    // The failing object holds up only its own events.
    receiver.wait_for_queue(&mut relay, 10);
    assert_eq!(receiver.events().len(), 61);
    assert_eq!(observed_peak.load(SeqCst), 4);
    receiver.answer(200);
    receiver.wait_for_queue(&mut relay, 0);
    assert_eq!((receiver.events().len(), receiver.replay()), (70, acme.replica().objects));
}

#[test]
fn a_backlog_stays_on_the_disk_and_reading_pauses_at_its_limit() {
    const OBJECT_BYTES: usize = 500_000;
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    receiver.answer(503);
    let mut relay = receiver.start(&acme, "users", "--max-queue-mib 24");
    let mut write_rounds = |rounds: std::ops::Range<usize>| {
        for round in rounds {
            acme.write(upserts(0..2, OBJECT_BYTES + round));
            receiver.wait_for_queue(&mut relay, 2 * round + 2);
        }
        heap(relay.id())
    };
    let (early, late) = (write_rounds(0..6), write_rounds(6..26));
    assert!(late < early + 30 * OBJECT_BYTES, "the heap grew from {early} to {late}");

    relay.until("the pause", |relay| relay.stderr().find("reading pauses"));
    stop(relay);
    acme.write(put("last", 1));
    let attempts = receiver.handler.count();
    let mut relay = Process::start(&mut receiver.command(&acme, "users", "--max-queue-mib 24"));
    receiver.handler.request(attempts + 2);
    receiver.wait_for_queue(&mut relay, 52);
    receiver.answer(200);
    relay.until("the last event", |_| {
        receiver.handler.received().pop().filter(|it| it.header("scrollgate-object-id") == "last")
    });
    assert_eq!(receiver.ids().len(), 53);
}

#[test]
fn sigterm_waits_for_the_response_so_that_nothing_is_repeated() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let respond = Arc::new(Barrier::new(2));
    let wait = Arc::clone(&respond);
    receiver.handler.set_handler(move |_| {
        wait.wait();
        thread::sleep(Duration::from_millis(500));
        MockResponse::status(200)
    });
    acme.write(json!([put("a", 1), put("b", 1)]));
    let mut relay = receiver.start(&acme, "users", "");
    receiver.handler.request(0);
    receiver.answer(200);
    relay.signal(Signal::SIGTERM);
    respond.wait();
    relay.wait().success();
    let mut relay = receiver.start(&acme, "users", "");
    receiver.expect(&mut relay, 0, &["users.created a null>1", "users.created b null>1"]);
    assert_eq!(receiver.handler.count(), 2);
}

#[test]
fn a_partner_key_with_a_projection_relays_one_tenant() {
    let (acme, receiver) = (Acme::embedded(), Receiver::new());
    let projection = acme.admin(Method::PUT, "/collections/users/projections/basic");
    projection.json(&json!({ "exclude": ["/email"], "where": { "/v": [1, 2] } })).expect(200);
    let settings = json!({ "tenants": ["acme", "globex"], "projection": "basic" });
    let key = acme.admin(Method::POST, "/keys").json(&settings).expect(201).json();
    let url = acme.public_url() + "/feed/_all";
    let command = |flags| receiver.command_for(&url, key["key"].as_str().unwrap(), flags);
    assert_refused(&mut command(""), "400");

    let mut relay = start_following(&mut command("--tenant acme"));
    acme.ingest("tenant=globex&collection=users", put("theirs", 1).to_string()).expect(200);
    let user = |v, email| json!({ "object": { "id": "a", "v": v, "email": email } });
    acme.write(json!([user(1, "x"), user(1, "y"), user(2, "y"), user(3, "y")]));
    let expected = ["users.created a null>1", "users.updated a 1>2", "users.deleted a 2>2"];
    receiver.expect(&mut relay, 0, &expected);
    for event in receiver.events() {
        assert_eq!(event.header("scrollgate-tenant"), "acme");
        assert_eq!(body(&event)["data"].get("email"), None, "{}", summary(&event));
    }
    stop(relay);
    assert_refused(&mut command("--tenant globex"), "another feed");
}

#[test]
fn a_wrong_secret_or_address_is_refused_without_being_printed() {
    let receiver = Receiver::new();
    let gateway = Mock::always(500);
    let command = || receiver.command_for(&gateway.url("/feed/users"), "key", "");
    assert_refused(command().env_remove("SCROLLGATE_RELAY_SECRET"), "set SCROLLGATE_RELAY_SECRET");
    for secret in ["whsec_", "hunter22", "whsec_hunter2!"] {
        let message = assert_refused(command().env("SCROLLGATE_RELAY_SECRET", secret), "base64");
        assert!(!message.contains("hunter2"));
    }
    let mut bad_url = scrollgate_harness::scrollgate();
    bad_url.args(["relay", &gateway.url("/feed/users"), "--to", "me:hunter2@localhost", "--state"]);
    bad_url.arg(receiver.state_path()).env("SCROLLGATE_KEY", "key");
    assert!(
        !assert_refused(bad_url.env("SCROLLGATE_RELAY_SECRET", SECRET), "--to").contains("hunter2")
    );
    assert!(gateway.count() == 0 && !receiver.state_path().exists());
}
