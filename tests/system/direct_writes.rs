//! Versioned writes that a worker passes to its own writer, without storing them in the inbox.

use std::thread;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use scrollgate_harness::{Call, Kafka, Node, TEST_TIMEOUT, wait_until};
use serde_json::{Value, json};

use crate::acme::Acme;

const DIRECT: &str = "scrollgate_direct_changes_total";

fn upsert(id: u32, version: u32) -> Value {
    json!({ "version": version, "object": { "id": id, "text": format!("content {version}") } })
}

fn on_one_lane(kafka: &Kafka) -> Acme {
    let node = Node::start(|serve| kafka.configure(serve.args(["--lanes", "1"]), "ingest,gateway"));
    Acme::on(node.ready())
}

/// Writes new versions of object 0 until one is a direct write, and returns that version. On a loaded
/// machine, the writer may be too slow for some.
fn write_directly(acme: &Acme) -> u32 {
    let (before, mut version) = (acme.metric(DIRECT), 0);
    wait_until("a direct write", || {
        version += 1;
        acme.post("", upsert(0, version).to_string()).reply();
        acme.metric(DIRECT) > before
    });
    version
}

fn transactional_producer(kafka: &Kafka, id: &str) -> BaseProducer {
    let producer: BaseProducer = kafka.client().set("transactional.id", id).create().unwrap();
    producer.init_transactions(TEST_TIMEOUT).unwrap();
    producer
}

#[test]
fn concurrent_direct_writes_get_their_own_outcomes_and_follow_accepted_ones() {
    let acme = Acme::embedded();
    let run_client = |id: u32| {
        for round in 1..=5 {
            let first = upsert(id, 2 * round);
            acme.post("", first.to_string()).header("prefer", "respond-async").expect(202);
            let mut changes = vec![first; id as usize];
            changes.push(upsert(id, 2 * round + 1));
            let expected = json!({ "applied": 1, "unchanged": id, "stale": 0, "rejected": [] });
            assert_eq!(acme.write(changes.into()), expected);
        }
    };
    thread::scope(|scope| (1..=12).for_each(|id| _ = scope.spawn(move || run_client(id))));
    assert!(acme.metric(DIRECT) > 0.0);
    assert_eq!(acme.replica().objects.len(), 12);
}

#[test]
fn no_write_is_direct_while_the_inbox_has_a_change_that_could_undo_it() {
    let node = Node::start(|serve| _ = serve.env("SCROLLGATE_RETENTION_INTERVAL", "3s"));
    let acme = Acme::on(node.ready());
    write_directly(&acme);
    let before = acme.metric(DIRECT);
    // The inbox always keeps its last decided record.
    acme.write(json!({ "object": { "id": 1 } }));
    acme.write(upsert(1, 1));
    assert_eq!(acme.metric(DIRECT), before);
    write_directly(&acme);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_direct_write_whose_transaction_fails_is_applied_once_through_the_inbox() {
    // A takeover that takes longer than 10 s gives 503. Repeating only the request would hide a broken
    // fallback, so the whole test starts again.
    wait_until("a takeover that is in time", || {
        let kafka = Kafka::shared();
        let acme = on_one_lane(&kafka);
        let version = write_directly(&acme);
        let stores = |topic, text: &str| {
            let values = kafka.records(topic).into_iter().filter_map(|record| record.value);
            values.filter(|value| value.contains(text)).count()
        };
        assert_eq!(stores("inbox", &format!("content {version}\"")), 0);

        // The writer notices only in its next transaction that it has been fenced.
        transactional_producer(&kafka, &kafka.name("lane.0"));
        let reply = acme.post("", upsert(1, 1_000).to_string()).reply();
        if reply.status == 503 {
            return false;
        }
        assert!(reply.status == 202 || reply.json()["applied"] == 1, "{}", reply.text());
        wait_until("the change", || stores("feed.users", "content 1000") == 1);
        assert_eq!(acme.metric(r#"scrollgate_decided_changes_total{outcome="unchanged"}"#), 0.0);
        true
    });
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_direct_write_does_not_overtake_a_change_that_the_writer_cannot_read_yet() {
    let kafka = Kafka::shared();
    let acme = on_one_lane(&kafka);
    write_directly(&acme);
    // An open transaction, such as a source's, hides every later record of the inbox.
    let source = transactional_producer(&kafka, &kafka.prefix);
    source.begin_transaction().unwrap();
    source.send(BaseRecord::to(&kafka.name("inbox")).key("k").payload("v")).unwrap();
    source.flush(TEST_TIMEOUT).unwrap();
    acme.post("", upsert(1, 2).to_string()).header("prefer", "respond-async").expect(202);

    let accepted = || acme.metric("scrollgate_accepted_changes_total");
    let before = accepted();
    let reply = thread::scope(|scope| {
        let request = scope.spawn(|| acme.post("", upsert(1, 1).to_string()).reply());
        wait_until("the request to use the inbox", || accepted() > before);
        source.abort_transaction(TEST_TIMEOUT).unwrap();
        request.join().unwrap()
    });
    assert!(reply.status == 202 || reply.json()["stale"] == 1, "{}", reply.text());
    acme.write_until_decided(&upsert(2, 1));
    // The writer may count an outcome after its receipt has been read.
    let stale = r#"scrollgate_decided_changes_total{outcome="stale"}"#;
    wait_until("one stale change", || acme.metric(stale) == 1.0);
}
