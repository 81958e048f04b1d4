//! Hints. Every address here is on loopback.

use std::{
    collections::BTreeSet,
    net::TcpListener,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{
    Answer, Call, Kafka, Mock, Node, Process, Received, Replica, Signal, assert_mentions,
    eventually, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{Acme, each, upserts};

const ALLOWED: &str = "SCROLLGATE_HINTS_ALLOW_NETWORKS";

fn start() -> Acme {
    Acme::on(Node::start(|serve| _ = serve.env(ALLOWED, "127.0.0.0/8")).ready())
}

fn add(node: &Node, key: &str, endpoint: Value) -> RequestBuilder {
    node.public(Method::POST, "/hints").bearer_auth(key).json(&endpoint)
}

fn add_url(acme: &Acme, url: String) -> Value {
    add(acme, &acme.key, json!({ "url": url })).expect(201).json()
}

fn list(acme: &Acme) -> Vec<Value> {
    let list = acme.public(Method::GET, "/hints").bearer_auth(&acme.key).expect(200).json();
    list["hints"].as_array().unwrap().clone()
}

/// Waits until the only endpoint is in this state, and gives its last outcome.
#[track_caller]
fn outcome_when(acme: &Acme, state: &str) -> Value {
    let endpoint =
        || list(acme).pop().filter(|it| it["state"] == state && it["last_outcome"].is_object());
    eventually(state, endpoint)["last_outcome"].take()
}

fn hint_after(receiver: &Mock, time: Instant) -> Received {
    eventually("a hint", || receiver.received().into_iter().find(|hint| hint.at > time))
}

#[test]
#[ignore = "needs Python packages; use tests/run"]
fn the_official_verifier_accepts_both_bodies() {
    let acme = start();
    for (body, parse) in [("empty", "False"), ("json", "True")] {
        let receiver = Mock::always(204);
        let added = add(&acme, &acme.key, json!({ "url": receiver.url("/"), "body": body }));
        let (secret, hint) = (added.expect(201).json()["secret"].take(), receiver.request(0));
        assert_eq!(hint.body, if body == "json" { "{}" } else { "" });
        assert_eq!(hint.header("content-length"), hint.body.len().to_string());
        let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
        let headers: Value = names.iter().map(|&name| (name, hint.header(name))).collect();
        let verify = |secret: &Value| {
            let script = format!(
                "from standardwebhooks import Webhook\nWebhook({secret}).verify({:?}, {headers}, json_parse={parse})",
                hint.body
            );
            Process::run(Command::new("python3").args(["-c", &script]))
        };
        verify(&secret).success();
        verify(&json!("whsec_AAAA")).failure("No matching signature");
    }
}

#[test]
fn hints_name_what_changed_come_once_a_second_and_follow_the_last_change() {
    let (acme, receiver) = (start(), Mock::always(200));
    ["teams", "secrets"].iter().for_each(|name| _ = acme.put_collection(name, json!({})));
    let (_, key) = acme.key_with(json!({ "collections": ["teams", "users"] }));
    let added = add(&acme, &key, json!({ "url": receiver.url("/in?x=1") })).expect(201).json();
    let first = receiver.request(0);
    assert_eq!((first.method.as_str(), &*first.uri.to_string()), ("POST", "/in?x=1"));
    assert_eq!(first.header("scrollgate-collections"), "teams,users");

    let (mut id, mut last_write) = (0, Instant::now());
    while receiver.received().len() < 4 {
        (id, last_write) = (id + 1, Instant::now());
        acme.write(json!([
            { "object": { "id": id } },
            { "collection": "secrets", "object": { "id": id } },
            { "tenant": "other", "collection": "teams", "object": { "id": id } },
        ]));
    }
    hint_after(&receiver, last_write);
    let all = receiver.received();
    assert!(all.windows(2).all(|pair| pair[1].at - pair[0].at >= Duration::from_secs(1)));
    assert!(all[1..].iter().all(|hint| hint.header("scrollgate-collections") == "users"));
    let ids: BTreeSet<_> = all.iter().map(|hint| hint.header("webhook-id")).collect();
    assert_eq!(ids.len(), all.len());
    assert_eq!(outcome_when(&acme, "active")["status"], 200);
    assert_eq!((&list(&acme)[0]["id"], list(&acme)[0].get("secret")), (&added["id"], None));
}

#[test]
fn a_failed_hint_is_retried_and_410_switches_the_endpoint_off_for_good() {
    let (acme, elsewhere) = (start(), Mock::always(204));
    let (location, attempts) = (elsewhere.url("/"), AtomicUsize::new(0));
    let receiver = Mock::start(move |_| match attempts.fetch_add(1, SeqCst) {
        0 => Answer::status(307).with("location", &location),
        _ => Answer::status(500),
    });
    add_url(&acme, receiver.url("/"));
    let id = receiver.request(0).header("webhook-id").to_owned();
    assert_eq!(receiver.request(1).header("webhook-id"), id);
    outcome_when(&acme, "failing");
    acme.write(upserts(0..1, 0));
    wait_until("a new id", || receiver.received().iter().any(|it| it.header("webhook-id") != id));
    receiver.switch_to(|_| Answer::status(410));
    assert_eq!(outcome_when(&acme, "disabled")["status"], 410);
    assert!(elsewhere.received().is_empty());

    let (attempts, witness) = (receiver.received().len(), Mock::always(204));
    add_url(&acme, witness.url("/"));
    witness.request(0);
    acme.stop(Signal::SIGKILL);
    acme.resume();
    witness.request(1);
    acme.write(upserts(1..2, 0));
    witness.request(2);
    assert_eq!(receiver.received().len(), attempts);
}

#[test]
fn an_endpoint_that_hangs_has_one_hint_at_a_time_and_delays_no_other() {
    let (acme, silent, prompt) = (start(), Mock::silent(), Mock::always(204));
    (0..10).for_each(|number| _ = add_url(&acme, silent.url(&format!("/{number}"))));
    let first = silent.request(9).at;
    add_url(&acme, prompt.url("/"));
    prompt.request(0);
    acme.write(upserts(0..1, 0));
    prompt.request(1);
    // The attempts are given up after 10 s, and only then could more follow.
    assert!(silent.received()[10..].iter().all(|hint| hint.at - first > Duration::from_secs(5)));
    assert!(list(&acme)[0]["last_outcome"].is_null() || first.elapsed() > Duration::from_secs(9));
}

#[test]
fn removing_an_endpoint_or_revoking_its_key_ends_its_hints() {
    let (acme, ended, witness) = (start(), Mock::always(204), Mock::always(204));
    let (key_id, key) = acme.key_with(json!({}));
    add(&acme, &key, json!({ "url": ended.url("/revoked") })).expect(201);
    let removed = add_url(&acme, ended.url("/removed"))["id"].take();
    let kept = add_url(&acme, witness.url("/"))["id"].take();
    ended.request(1);
    acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{key_id}")).expect(204);
    let remove = acme.public(Method::DELETE, &format!("/hints/{}", removed.as_str().unwrap()));
    remove.bearer_auth(&acme.key).expect(204);
    assert_eq!(each(&list(&acme), "id"), json!([kept]));
    for id in 0..2 {
        let now = Instant::now();
        acme.write(upserts(id..id + 1, 0));
        hint_after(&witness, now);
    }
    assert_eq!(ended.received().len(), 2);
}

#[test]
fn a_tenant_gets_twenty_endpoints_even_when_it_asks_for_more_at_once() {
    let (acme, receiver) = (start(), Mock::always(204));
    let one_more = || add(&acme, &acme.key, json!({ "url": receiver.url("/") }));
    let added = thread::scope(|scope| {
        let calls: Vec<_> = (0..40).map(|_| scope.spawn(|| one_more().reply().status)).collect();
        calls.into_iter().filter_map(|call| call.join().ok()).filter(|&it| it == 201).count()
    });
    assert_eq!((added, list(&acme).len()), (20, 20));
    one_more().problem(400, "invalid_request", "limit of 20");
}

#[test]
fn bad_endpoints_are_refused_by_name() {
    let (acme, receiver) = (Acme::embedded(), Mock::always(204));
    let port = receiver.address.port();
    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::1]", "[::ffff:127.0.0.1]"] {
        let url = format!("http://{host}:{port}/");
        add(&acme, &acme.key, json!({ "url": url })).problem(400, "invalid_request", "public");
    }
    for (endpoint, detail) in [
        (json!({}), "url"),
        (json!({ "url": "hooks" }), "url"),
        (json!({ "url": "ftp://127.0.0.1/" }), "https://"),
        (json!({ "url": "http://me:pw@127.0.0.1/" }), "password"),
        (json!({ "url": receiver.url(&"/x".repeat(1100)) }), "limit"),
        (json!({ "url": receiver.url("/"), "body": "full" }), "body"),
        (json!({ "url": receiver.url("/"), "collections": [] }), "empty"),
    ] {
        add(&acme, &acme.key, endpoint).problem(400, "invalid_request", detail);
    }
    assert!(receiver.received().is_empty());
}

#[test]
fn the_address_is_checked_at_each_attempt_and_a_proxy_changes_nothing() {
    let (receiver, proxy) = (Mock::always(204), Mock::always(204));
    let acme = Acme::on(
        Node::start(|serve| {
            serve.env(ALLOWED, "127.0.0.0/8").env_remove("no_proxy").env_remove("NO_PROXY");
            serve.envs(["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, proxy.url(""))));
        })
        .ready(),
    );
    add_url(&acme, receiver.url("/"));
    add_url(&acme, format!("http://localhost:{}/", receiver.address.port()));
    receiver.request(1);
    acme.stop(Signal::SIGTERM).success();
    acme.reconfigure(|serve| _ = serve.env_remove(ALLOWED));
    acme.resume();
    wait_until("both to fail", || each(&list(&acme), "state") == json!(["failing", "failing"]));
    for endpoint in list(&acme) {
        assert_mentions(endpoint["last_outcome"]["error"].as_str().unwrap(), "public address");
    }
    assert_eq!((receiver.received().len(), proxy.received().len()), (2, 0));
}

#[test]
fn an_endpoint_that_is_down_shows_why_and_its_url_reaches_no_log() {
    let node =
        Node::start(|serve| _ = serve.env(ALLOWED, "127.0.0.0/8").env("SCROLLGATE_LOG", "trace"));
    let acme = Acme::on(node.ready());
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let secret = add_url(&acme, format!("http://{closed}/private-path"))["secret"].take();
    assert_mentions(outcome_when(&acme, "failing")["error"].as_str().unwrap(), "refused");
    assert!(!acme.log().contains("private-path") && !acme.log().contains(secret.as_str().unwrap()));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn one_gateway_sends_and_its_death_loses_no_hint() {
    let (kafka, receiver) = (Kafka::shared(), Mock::always(204));
    let worker = kafka.node("ingest");
    let gateways = [(); 2].map(|()| {
        Node::start(|serve| kafka.configure(serve.env(ALLOWED, "127.0.0.0/8"), "gateway")).ready()
    });
    let has_half = |node: &Node| node.metric("scrollgate_hint_lanes") == 2.0;
    wait_until("the lanes to be shared", || gateways.iter().all(has_half));
    gateways[0].put_collection("users", json!({}));
    let key = gateways[0].new_key("acme");
    let write =
        |id| worker.ingest("tenant=acme&collection=users", upserts(id..id + 1, 0).to_string());
    add(&gateways[1], &key, json!({ "url": receiver.url("/") })).expect(201);
    receiver.request(0);
    write(0).expect(200);
    receiver.request(1);

    let sent = |node: &&Node| node.metric("scrollgate_hints_total") > 0.0;
    let (senders, others): (Vec<_>, Vec<_>) = gateways.iter().partition(sent);
    let ([sender], [survivor]) = (&senders[..], &others[..]) else { panic!("not one sender") };
    // Frozen first, so that it dies for certain between the change and its hint.
    sender.signal(Signal::SIGSTOP);
    write(1).expect(200);
    sender.stop(Signal::SIGKILL);
    let hint = receiver.request(2);
    assert_eq!(hint.header("scrollgate-collections"), "users");
    assert_ne!(hint.header("webhook-id"), receiver.request(1).header("webhook-id"));
    assert_eq!(Replica::of(survivor, &key, "users").objects.len(), 2);
}
