//! Erasing one object: the outcomes, and what readers receive afterwards.

mod markers;
mod mirror;
mod scrub;

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Process, ProcessOutput, RawRecord, Replica, Signal, assert_mentions,
    wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, field_values, upserts},
    shards::ShardedDeployment,
    sources,
};

/// The text that must be gone after an erasure.
const SECRET: &str = "private-7f3a9c";

fn erase(id: &str) -> Value {
    json!({ "operation": "delete", "object_id": id, "erase": true })
}

fn personal(id: &str, n: u32) -> Value {
    json!({ "object": { "id": id, "n": n, "email": SECRET } })
}

fn with(mut change: Value, member: &str, value: impl Into<Value>) -> Value {
    change[member] = value.into();
    change
}

/// Asserts that a check such as `mirror` or `scrub` could not be completed, and gave this reason.
#[track_caller]
fn assert_refused(ended: ProcessOutput, reason: &str) {
    assert_eq!(ended.code, Some(2), "{ended:?}");
    assert_mentions(&ended.stderr, reason);
}

/// Returns the lines of acme's `users` that are about `id`.
fn history(acme: &Acme, id: &str) -> Vec<Value> {
    let mut lines = acme.users("").expect(200).lines();
    lines.retain(|line| line["object_id"] == id);
    lines
}

fn discard_cache(node: &Node) {
    node.stop(Signal::SIGTERM).success();
    fs::remove_dir_all(node.data_dir().join("view.cache")).unwrap();
    node.resume();
}

#[test]
fn an_erasure_removes_only_its_objects_history_and_expires_no_cursor() {
    let acme = Acme::embedded();
    acme.put_collection("users", json!({ "history": "forever" }));
    let plain_delete = json!({ "operation": "delete", "object_id": "b", "meta": { "by": SECRET } });
    acme.write(json!([personal("a", 1), personal("b", 1), { "object": { "id": "kept" } }]));
    acme.write(json!([personal("a", 2), plain_delete, { "object": { "id": "kept", "n": 2 } }]));
    // One reader has stopped after each line.
    let mut readers = vec![Replica::default()];
    for line in acme.users("").expect(200).lines() {
        readers.push(readers.last().unwrap().clone());
        readers.last_mut().unwrap().apply(&[line]);
    }
    let mut stream = acme.stream("?cursor=now").open();

    let arguments = ["erase", "--tenant", "acme", "--collection", "users", "a", "b", "never"];
    assert_mentions(&Process::run(&mut acme.command(&arguments)).success(), "erased 3 objects");
    assert_eq!(field_values(&stream.next_changes(), "erase"), json!([true, true, true, null]));
    wait_until("the metric", || acme.metric("scrollgate_erasures_total") == 3.0);
    for is_cold in [false, true] {
        if is_cold {
            discard_cache(&acme);
        }
        let lines = acme.users("").expect(200).lines();
        assert_eq!(field_values(&lines, "sequence"), json!([3, 6, 7, 8, 9, null]));
        for mut reader in readers.clone() {
            let rest = acme.users(&format!("?cursor={}", reader.cursor)).expect(200);
            assert!(
                !rest.text().contains(SECRET) && reader.apply(&rest.lines()),
                "{}",
                rest.text()
            );
            assert!(reader.objects.keys().eq(["kept"]));
        }
    }

    // An export keeps the flag, so that the mirrors of the new deployment also see it.
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("export.ndjson");
    Process::run(acme.command(&["export"]).arg(&file)).success();
    assert!(!fs::read_to_string(&file).unwrap().contains(SECRET));
    let imported = Acme { node: Node::embedded(), key: acme.key.clone() };
    Process::run(imported.command(&["import"]).arg(&file)).success();
    assert_eq!(field_values(&history(&imported, "a"), "erase"), json!([true]));
    Process::run(
        scrollgate_harness::scrollgate().args(["audit", "--data-dir"]).arg(acme.data_dir()),
    )
    .success();
}

#[test]
fn an_erasure_is_answered_with_200_only_if_the_earlier_versions_are_gone() {
    let acme = Acme::embedded();
    let versioned = |change, version: u32| with(change, "version", version);
    let outcome = |change: Value| {
        let counts = acme.write(change);
        ["applied", "unchanged", "stale"].into_iter().find(|name| counts[name] == 1).unwrap()
    };
    acme.write(json!([versioned(personal("a", 1), 5), versioned(personal("b", 1), 5)]));

    // A live object survives an erasure that is older, or that cannot be compared with it.
    for (query, change, code) in [
        ("", versioned(erase("a"), 4), "stale_erasure"),
        ("&mode=backfill", erase("a"), "stale_erasure"),
        ("", with(erase("a"), "version", "2026-01-01T00:00:00Z"), "version_mismatch"),
    ] {
        let reply = acme.post(query, change.to_string()).expect(409).json();
        assert_eq!(reply["rejected"][0]["code"], code);
    }
    assert_eq!(field_values(&history(&acme, "a"), "operation"), json!(["upsert"]));

    // Without a version it applies, and the stored version still stops a late upsert.
    assert_eq!(outcome(with(erase("a"), "meta", json!({ "by": SECRET }))), "applied");
    assert_eq!(outcome(versioned(personal("a", 1), 5)), "stale");
    // Another erasure removes the first one's `meta`, and a third has nothing left to remove.
    assert_eq!([outcome(erase("a")), outcome(erase("a"))], ["applied", "unchanged"]);

    // A late retry does not harm an object that has been created again.
    assert_eq!(outcome(json!({ "version": 6, "object": { "id": "a" } })), "applied");
    assert_eq!(outcome(versioned(erase("a"), 5)), "stale");
    let lines = history(&acme, "a");
    assert_eq!(field_values(&lines, "erase"), json!([true, null]));
    assert_eq!(field_values(&lines, "previously_erased"), json!([null, true]));

    // A deleted object is erased whatever the version, and its own version is not lowered.
    acme.write(json!({ "operation": "delete", "object_id": "b", "version": 9 }));
    assert_eq!(outcome(versioned(erase("b"), 1)), "applied");
    assert_eq!(outcome(versioned(personal("b", 2), 8)), "stale");
    assert!(!acme.users("").expect(200).text().contains(SECRET));

    for (change, detail) in [
        (with(personal("c", 1), "erase", true), "needs"),
        (with(erase("c"), "erase", "true"), "true or false"),
        (with(erase("c"), "erase", 1), "true or false"),
    ] {
        acme.post("", change.to_string()).expect_problem(400, "invalid_request", detail);
    }
    acme.write(json!([personal("c", 1), with(erase("c"), "erase", false)]));
    assert_eq!(field_values(&history(&acme, "c"), "erase"), json!([null, null]));
}

#[test]
fn a_projected_feed_gets_an_erasure_only_for_objects_that_it_once_had() {
    let acme = Acme::embedded();
    let definition = json!({ "where": { "/n": [1] } });
    acme.admin(Method::PUT, "/collections/users/projections/ones").json(&definition).expect(200);
    let key = acme.create_key(json!({ "projection": "ones" })).1;
    acme.write(json!([personal("in", 1), personal("left", 1), personal("never", 2)]));
    acme.write(personal("left", 2));
    wait_until("the projection", || acme.feed(&key, "/users").reply().status == 200);
    let mut reader = Replica::bootstrap(&acme, &key, "users");

    let erasures = ["in", "left", "never", "unknown"].map(erase);
    acme.write(erasures.map(|change| with(change, "meta", json!({ "by": SECRET }))).into());
    let page = acme.feed(&key, "/users").expect(200);
    assert!(!page.text().contains(SECRET), "{}", page.text());
    assert_eq!(field_values(&page.lines(), "object_id"), json!(["in", "left", null]));
    assert_eq!(field_values(&page.lines(), "erase"), json!([true, true, null]));
    reader.sync(&acme, &key, "users");

    // A change to the hidden `meta` alone gives the projection no line.
    acme.write(erase("in"));
    assert_eq!(acme.feed(&key, "/users").expect(200).text(), page.text());
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_lagging_gateway_serves_no_erased_version_and_a_source_can_erase() {
    let kafka = Kafka::shared();
    kafka.create("outbox", 1, &[]);
    let source = format!(
        "[collections.users]\n[sources.outbox]\nkind = 'changes'\ntopic = '{}'\n\
         tenant = 'acme'\ncollection = 'users'",
        kafka.name("outbox")
    );
    let acme = Node::start(|serve| {
        kafka.configure(serve.env("SCROLLGATE_LANES", "1"), "ingest,gateway");
        sources::configure(serve, &source);
    });
    let acme = Acme::on(acme.ready());
    let lagging =
        Node::start(|serve| kafka.configure(serve.env("SCROLLGATE_LANES", "1"), "gateway")).ready();
    acme.write_until_decided(
        &json!([{ "object": { "id": 0 } }, personal("a", 1), personal("a", 2)]),
    );
    let first_page = lagging.feed(&acme.key, "/users?limit=1").expect(200);

    // The request is waiting when the gateway wakes up, with several MB to read before the erasure.
    lagging.signal(Signal::SIGSTOP);
    acme.write_until_decided(&upserts(1..80, 100_000));
    acme.write_until_decided(&erase("a"));
    let mut connection = TcpStream::connect(&lagging.public_url()["http://".len()..]).unwrap();
    let head = format!(
        "GET /feed/users{} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\
         Authorization: Bearer {}\r\n\r\n",
        first_page.next_page().unwrap(),
        acme.key
    );
    connection.write_all(head.as_bytes()).unwrap();
    lagging.signal(Signal::SIGCONT);
    let mut response = String::new();
    connection.read_to_string(&mut response).unwrap();
    assert!(["200", "503"].contains(&&response[9..12]), "{response:.500}");
    assert!(!response.contains(SECRET), "{response:.500}");

    let value = json!([personal("b", 1), erase("b")]).to_string();
    kafka.produce("outbox", &RawRecord { value: Some(value), ..RawRecord::default() });
    wait_until("the source's erasure", || {
        acme.users("/objects?id=b").expect(200).lines()[0]["erase"] == true
    });
    assert_eq!(acme.replica().changes_read, 80 + 2);
}

#[test]
fn a_long_history_is_hidden_at_once_and_deleted_in_steps() {
    // Pruning then runs only when the node starts.
    let node = Node::start(|serve| _ = serve.env("SCROLLGATE_RETENTION_INTERVAL", "1h"));
    let acme = Acme::on(node.ready());
    acme.put_collection("users", json!({ "history": "forever" }));
    let kept = |n: u32| json!({ "object": { "id": "kept", "n": n } });
    acme.write(
        (0..11_000).map(|n| if n % 1_000 == 0 { kept(n) } else { personal("a", n) }).collect(),
    );
    acme.write(
        json!([erase("a"), { "object": { "id": "a" } }, { "object": { "id": "a", "n": 1 } }]),
    );
    let page = acme.users("").expect(200);
    assert!(!page.text().contains(SECRET));
    assert_eq!(page.lines().len(), 11 + 3 + 1);

    // The erasure itself has deleted 5,000 of the object's 10,989 lines.
    acme.stop(Signal::SIGTERM).success();
    acme.resume();
    wait_until("the pruning", || acme.metric("scrollgate_view_pruned_changes_total") == 5_989.0);
    assert_eq!(acme.users("").expect(200).text(), page.text());
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn an_erasure_through_one_shard_takes_effect_in_the_other() {
    let deployment = ShardedDeployment::start();
    let gateways = &deployment.gateways;
    for (holder, tenant) in ["21", "abc"].into_iter().enumerate() {
        deployment.write(holder, json!([personal("a", 1), personal("a", 2)]));
        let path = format!("/ingest?tenant={tenant}&collection=users");
        gateways[1 - holder].admin(Method::POST, &path).json(&erase("a")).expect(200);
        for (gateway, path) in gateways.iter().flat_map(|it| [(it, "/users"), (it, "/_all")]) {
            let page = gateway.feed(&deployment.keys[holder], path).expect(200);
            assert!(!page.text().contains(SECRET) && page.text().contains(r#""erase":true"#));
        }
    }
    let file = gateways[0].data_dir().join("export.ndjson");
    Process::run(gateways[0].command(&["export"]).arg(&file)).success();
    let export = fs::read_to_string(file).unwrap();
    assert_eq!((export.contains(SECRET), export.matches(r#""erase":true"#).count()), (false, 2));
}
