//! Workers on Kafka that store only the lanes they write and those they are a standby for.

use std::{collections::BTreeSet, fs};

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Call, Kafka, Node, RawRecord, Replica, Signal, eventually, free_ports, wait_until,
};
use serde_json::{Value, json};

use crate::{acme::upserts, shards::configure_shard, sources::configure};

/// Enough tenants to give every lane a similar amount of data.
const TENANTS: u32 = 300;
/// The tenant `abc` is in lane 3, whether there are 4 lanes or 8.
const LANE_OF_ABC: usize = 3;

/// Returns `objects` changes for every tenant.
fn changes(version: u32, objects: u32) -> Vec<Value> {
    let change = |n| {
        let object = json!({ "id": n / TENANTS, "n": version });
        json!({ "tenant": n % TENANTS, "version": version, "object": object })
    };
    (0..objects * TENANTS).map(change).collect()
}

/// Repeats a write until it has been decided, and returns the outcomes.
fn write(worker: &Node, changes: &[Value]) -> Value {
    let request = worker.ingest("collection=users", json!(changes).to_string());
    request.retry_on(&[202, 429, 503]).expect(200).json()
}

/// Counts the objects in a feed that fits on one page. Waits while its lane is unavailable.
fn count_objects(gateway: &Node, key: &str) -> usize {
    let mut replica = Replica::default();
    assert!(replica.apply(&gateway.feed(key, "/users").retry_on(&[503]).expect(200).lines()));
    replica.objects.len()
}

/// Asserts that every lane has a writer that knows the stored versions, which must be above 1.
fn assert_old_versions_are_stale(worker: &Node) {
    assert_eq!(write(worker, &changes(1, 1))["stale"], TENANTS);
}

fn id(worker: &Node) -> String {
    fs::read_to_string(worker.data_dir().join("worker-id")).unwrap()
}

/// Waits until the worker stores `stored` lanes, writes `written` of them, and is warm for the others.
pub fn wait_for_share(worker: &Node, stored: u32, written: u32) {
    wait_until("a worker's share of the lanes", || {
        let metrics = worker.private(Method::GET, "/metrics").expect(200);
        let series = metrics.text().lines().filter(|it| it.starts_with("scrollgate_view_settled"));
        series.count() == stored as usize
            && worker.metric("scrollgate_writer_lanes") == f64::from(written)
            && worker.metric("scrollgate_standby_warm") == f64::from(stored - written)
    });
}

/// Waits until every lane has a writer and one warm standby, and returns their ids in that order.
fn writers_and_standbys(gateway: &Node) -> Vec<[String; 2]> {
    let pair = |lane: &Value| {
        let copies = lane["copies"].as_array().filter(|copies| copies.len() == 2)?;
        let find = |writing: bool| {
            let copy = copies.iter().find(|it| it["writing"] == writing && it["warm"] == true)?;
            copy["worker"].as_str().map(String::from)
        };
        Some([find(true)?, find(false)?])
    };
    eventually("two copies of every lane", || {
        let lanes = gateway.admin(Method::GET, "/lanes").expect(200).json();
        lanes["lanes"].as_array().unwrap().iter().map(pair).collect()
    })
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn four_workers_store_half_each_and_standbys_take_over_without_loading() {
    let kafka = Kafka::shared();
    let start = |role| {
        let node = Node::start(|serve| {
            serve.env("SCROLLGATE_LANES", "8").env("SCROLLGATE_RETENTION_INTERVAL", "1m");
            kafka.configure(serve, role);
        });
        node.ready()
    };
    let (gateway, first) = (start("gateway"), start("ingest"));
    gateway.put_collection("users", json!({}));
    write(&first, &changes(2, 20));
    let applied = |worker: &Node| worker.metric("scrollgate_view_applied_changes_total");
    let used_bytes = |worker: &Node| worker.metric("scrollgate_view_used_bytes");
    // Each of two workers still stores everything.
    let second = start("ingest");
    wait_for_share(&first, 8, 4);
    let all_bytes = eventually("its size", || Some(used_bytes(&first)).filter(|&it| it > 600e3));

    let workers = [first, second, start("ingest"), start("ingest")];
    let wait_until_even = || workers.iter().for_each(|worker| wait_for_share(worker, 4, 2));
    wait_until_even();
    for worker in &workers {
        wait_until("the space to be freed", || used_bytes(worker) < 0.7 * all_bytes);
    }
    let before = writers_and_standbys(&gateway);

    // The first worker is the leader. Its lanes go to their standbys, and no other lane moves.
    let applied_by_others = || Vec::from_iter(workers[1..].iter().map(applied));
    let applied_before = applied_by_others();
    workers[0].stop(Signal::SIGKILL);
    assert_old_versions_are_stale(&workers[1]);
    let expected = before.iter().map(|[writer, standby]| match *writer == id(&workers[0]) {
        true => json!([standby]),
        false => json!([writer]),
    });
    let expected = Vec::from_iter(expected);
    wait_until("the standbys to be listed as writers", || {
        let lanes = gateway.admin(Method::GET, "/lanes").expect(200).json();
        let writers = lanes["lanes"].as_array().unwrap().iter().map(|lane| {
            let copies = lane["copies"].as_array().into_iter().flatten();
            copies
                .filter(|it| it["writing"] == true)
                .map(|it| it["worker"].clone())
                .collect::<Value>()
        });
        Vec::from_iter(writers) == expected
    });
    workers[0].resume();
    wait_until_even();
    assert_eq!(applied_by_others(), applied_before);

    // In a rolling restart, nobody loads anything, and every copy stays where it is.
    for worker in &workers[1..] {
        worker.stop(Signal::SIGTERM).success();
        worker.resume();
    }
    wait_until_even();
    assert_eq!(workers.each_ref().map(applied), [0.0; 4]);
    let holders = |lanes: &[[String; 2]]| Vec::from_iter(lanes.iter().cloned().map(BTreeSet::from));
    assert_eq!(holders(&writers_and_standbys(&gateway)), holders(&before));

    let (holders, others): (Vec<_>, Vec<_>) =
        workers.iter().partition(|worker| before[LANE_OF_ABC].contains(&id(worker)));
    check_intake_without_a_copy(others[0], &gateway);

    // With both of a lane's workers gone, another one loads it before it decides anything.
    for worker in holders {
        worker.stop(Signal::SIGTERM).success();
    }
    assert_old_versions_are_stale(others[0]);
    assert_eq!(count_objects(&gateway, &gateway.new_key("7")), 20);
}

/// Sends requests for the tenant `abc` to a worker that does not store its lane.
fn check_intake_without_a_copy(worker: &Node, gateway: &Node) {
    let query = "tenant=abc&collection=users";
    let write = |changes: Value| {
        worker.ingest(query, changes.to_string()).retry_on(&[202, 429, 503]).expect(200);
    };
    // Together these exceed the lane's backlog limit, so their permits must be released.
    for _ in 0..3 {
        write(upserts(0..20, 100_000));
    }
    let key = gateway.new_key("abc");
    let checkpoint =
        || gateway.feed(&key, "/users?cursor=now").retry_on(&[503]).expect(200).lines().remove(0);
    let repair = format!("{query}&mode=repair&since={}", checkpoint()["cursor"].as_str().unwrap());
    let repair = || {
        let request = worker.private(Method::POST, &format!("/ingest?{repair}"));
        request.bearer_auth(ADMIN_TOKEN).json(&upserts(50..51, 0)).retry_on(&[202, 503])
    };
    repair().expect(200);
    wait_until("the repaired object", || checkpoint()["count"] == 21);
    gateway.admin(Method::DELETE, "/tenants/abc/feed/users").expect(202);
    write(upserts(0..1, 0));
    repair().expect_problem(410, "cursor_expired", "`since` has expired");
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_source_writes_to_every_lane_and_a_lost_workers_copies_are_replaced() {
    let kafka = Kafka::shared();
    kafka.create("theirs", 1, &[]);
    let config = format!(
        "standby_delay = '1s'\n[collections.users]\n\
         [sources.theirs]\nkind = 'changes'\ntopic = '{}'\ncollection = 'users'",
        kafka.name("theirs")
    );
    // Two nodes are also the gateways of two shards.
    let port = free_ports();
    let urls = [port, port + 1].map(|port| format!("http://127.0.0.1:{port}"));
    let nodes = [0, 1, 2, 3].map(|index| {
        let node = Node::start(|serve| {
            configure(serve.env("SCROLLGATE_RETENTION_INTERVAL", "1m"), &config);
            kafka.configure(serve, if index < 2 { "ingest,gateway" } else { "ingest" });
            if let Some(url) = urls.get(index) {
                serve.env("SCROLLGATE_PRIVATE_LISTEN", &url["http://".len()..]);
                configure_shard(serve, index, &urls);
            }
        });
        node.ready()
    });
    wait_for_share(&nodes[2], 2, 1);
    wait_for_share(&nodes[3], 2, 1);

    // The source commits a record only after the one before it has been decided, in whichever lane.
    for (round, tenant) in ["21", "abc", "foobar", "a", "b", "c", "d"].into_iter().enumerate() {
        let change = json!({ "tenant": tenant, "object": { "id": 1 } });
        kafka.produce("theirs", &RawRecord { value: Some(change.to_string()), ..<_>::default() });
        let (gateway, key) = (&nodes[round % 2], nodes[0].new_key(tenant));
        wait_until("the change", || count_objects(gateway, &key) == 1);
    }
    for node in &nodes {
        assert!(!node.log().contains("is not deciding changes"), "{}", node.log());
    }

    write(&nodes[2], &changes(2, 1));
    for lost in [0, 1] {
        nodes[lost].stop(Signal::SIGTERM).success();
    }
    wait_for_share(&nodes[2], 4, 2);
    wait_for_share(&nodes[3], 4, 2);
    nodes[2].stop(Signal::SIGTERM).success();
    wait_for_share(&nodes[3], 4, 4);
    assert_old_versions_are_stale(&nodes[3]);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn workers_continue_after_a_copied_id_and_without_their_topic() {
    let kafka = Kafka::shared();
    let first = kafka.node("ingest,gateway");
    first.put_collection("users", json!({}));
    write(&first, &changes(2, 1));
    let second = Node::start(|serve| {
        let data_dir = serve.get_current_dir().unwrap().join("scrollgate-data");
        fs::create_dir(&data_dir).unwrap();
        fs::write(data_dir.join("worker-id"), id(&first)).unwrap();
        kafka.configure(serve, "ingest");
    });
    wait_until("a new id", || id(&second) != id(&first));
    let workers = [first, second.ready()];
    let wait_until_even = || workers.iter().for_each(|worker| wait_for_share(worker, 4, 2));
    wait_until_even();

    // A topic that is deleted while the workers run is created again.
    kafka.delete("workers");
    wait_until("the topic to be created again", || kafka.partitions("workers") == 1);
    workers[0].stop(Signal::SIGTERM).success();
    wait_for_share(&workers[1], 4, 4);
    assert_old_versions_are_stale(&workers[1]);

    // Kafka refuses to create a topic with an unknown setting, so the consumer group divides the lanes.
    workers[1].stop(Signal::SIGTERM).success();
    kafka.delete("workers");
    wait_until("the topic to be gone", || kafka.partitions("workers") == 0);
    for worker in &workers {
        worker.reconfigure(|serve| _ = serve.arg("--topic-settings=segment.byts=1"));
        worker.resume();
    }
    wait_until_even();
    assert!(workers[1].log().contains("stores every lane until it can use the workers topic"));
    assert_old_versions_are_stale(&workers[1]);

    kafka.create("workers", 1, &[("max.message.bytes", "8388608")]);
    writers_and_standbys(&workers[0]);
    assert_old_versions_are_stale(&workers[1]);
}
