//! Sources that are Kafka topics.

use std::fs;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Browser, Call, Kafka, Node, PATIENCE, RawRecord, Replica, Signal, assert_mentions,
    wait_until,
};
use serde_json::{Value, json};

use super::{configure, status};
use crate::acme::each;

fn source(kafka: &Kafka, kind: &str, keys: &str) -> String {
    let topic = kafka.name("theirs");
    format!(
        "[collections.users]\n[sources.theirs]\nkind = '{kind}'\ntopic = '{topic}'\ncollection = 'users'\n{keys}"
    )
}

fn send(kafka: &Kafka, key: Value, value: impl ToString) {
    kafka.produce(
        "theirs",
        &RawRecord { key: key.to_string(), value: Some(value.to_string()), ..RawRecord::default() },
    );
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn each_committed_record_applies_once_and_in_order_through_crashes() {
    let kafka = Kafka::shared();
    kafka.create("theirs", 3, &[]);
    let start = |role| {
        Node::start(|serve| {
            kafka.configure(serve, role);
            configure(serve, &source(&kafka, "changes", "fields = ['n']"));
        })
    };
    let (workers, gateway) =
        ([start("ingest").ready(), start("ingest").ready()], start("gateway").ready());
    let producer: BaseProducer =
        kafka.client().set("transactional.id", kafka.name("them")).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    let mut count = 0;
    let mut transact = |commits: bool| {
        producer.begin_transaction().unwrap();
        for (n, partition) in
            (count..count + 300).flat_map(|n| [0, 1, 2].map(|partition| (n, partition)))
        {
            let change = json!({ "tenant": partition, "object": { "id": 1, "n": if commits { n } else { -1 }, "secret": 1 } });
            producer
                .send(
                    BaseRecord::<(), _>::to(&kafka.name("theirs"))
                        .partition(partition)
                        .payload(&change.to_string()),
                )
                .unwrap();
        }
        producer.flush(PATIENCE).unwrap();
        if commits {
            producer.commit_transaction(PATIENCE)
        } else {
            producer.abort_transaction(PATIENCE)
        }
        .unwrap();
        count += if commits { 300 } else { 0 };
        count
    };
    let keys = ["0", "1", "2"].map(|tenant| gateway.new_key(tenant));
    let has = |count: i32| {
        keys.iter().all(|key| Replica::of(&gateway, key, "users").sequence >= count as u64)
    };
    for (worker, signal) in workers.iter().zip([Signal::SIGKILL, Signal::SIGSTOP]) {
        transact(false);
        transact(true);
        worker.signal(signal);
        let count = transact(true);
        wait_until("the other worker to take over", || has(count));
        match signal {
            Signal::SIGSTOP => worker.signal(Signal::SIGCONT),
            _ => worker.restart(),
        }
    }
    let count = transact(true);
    wait_until("the last records", || has(count));
    for key in &keys {
        let lines = gateway.feed(key, "/users?limit=10000").expect(200).lines();
        let expected = (0..count).map(|n| json!({ "n": n })).chain([Value::Null]);
        assert_eq!(each(&lines, "object"), expected.collect::<Value>());
    }
    status(&gateway, |part| part["part"] == 2 && part["state"] == "running" && part["lag"] == 0);
}

#[test]
#[ignore = "needs Kafka and Chromium; use tests/run"]
fn a_bad_record_stops_its_source_until_the_operator_decides() {
    let kafka = Kafka::shared();
    kafka.create("theirs", 1, &[]);
    let row =
        |id: u32, account: &str| json!({ "op": "u", "after": { "id": id, "account": account } });
    send(&kafka, json!({ "id": 1 }), row(1, "acme"));
    send(&kafka, json!({ "id": 1 }), "{");
    send(&kafka, Value::Null, json!({ "op": "t" }));
    send(&kafka, json!({ "id": 2 }), row(2, "acme"));
    // The log is embedded, so the topic is on another cluster.
    let config = |keys: &str| {
        source(
            &kafka,
            "debezium",
            &format!("tenant = '/account'\nkafka = '{}'\n{keys}", kafka.brokers),
        )
    };
    let node = Node::start(|serve| configure(serve, &config(""))).ready();
    let reconfigure = |keys| {
        fs::write(node.data_dir().with_file_name("config.toml"), config(keys)).unwrap();
        node.restart();
    };
    let stops_at = |offset: u32| {
        let place = format!("theirs, partition 0, offset {offset}");
        status(&node, |part| {
            part["state"] == "stopped" && part["last_error"].as_str().unwrap().contains(&place)
        })
    };
    let ids = |tenant| {
        Vec::from_iter(Replica::of(&node, &node.new_key(tenant), "users").objects.into_keys())
    };
    assert_eq!(stops_at(1)["lag"], 3);
    assert_eq!(
        node.metric(r#"scrollgate_source_state{part="0",source="theirs",state="stopped"}"#),
        1.0
    );
    assert_eq!(ids("acme"), ["1"]);
    let browser = Browser::start();
    browser.open(&(node.private_url() + "/console"));
    browser.type_into("//input", &format!("{ADMIN_TOKEN}\n"));
    browser.until("/theirs[^]*stopped[^]*it is not JSON/.test(document.body.innerText)");

    reconfigure("on_error = 'skip'");
    assert_mentions(stops_at(2)["last_error"].as_str().unwrap(), "truncated");
    reconfigure("skip = ['0:2']");
    wait_until("the next row", || ids("acme") == ["1", "2"]);
    let rejects = node.admin(Method::GET, "/rejects").expect(200).json();
    assert_mentions(rejects["rejects"][1]["detail"].as_str().unwrap(), "partition 0, offset 1");

    // With the default replica identity, a delete names the column's default.
    send(
        &kafka,
        json!({ "id": 1 }),
        json!({ "op": "d", "before": { "id": 1, "account": "default" } }),
    );
    send(&kafka, json!({ "id": 2 }), row(2, "other"));
    wait_until("the move", || ids("other") == ["2"]);
    assert!(ids("acme").is_empty());
    // A replay passes through the old owner, and must end on the new one.
    [row(2, "acme"), row(2, "other"), row(3, "other")]
        .iter()
        .for_each(|it| send(&kafka, it["after"]["id"].clone(), it));
    wait_until("the replay", || ids("other") == ["2", "3"]);
    assert!(ids("acme").is_empty());
    assert!(!node.admin(Method::GET, "/tenants").expect(200).text().contains("default"));
    assert_eq!(status(&node, |part| part["lag"] == 0)["state"], "running");
}
