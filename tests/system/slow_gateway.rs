//! A gateway that cannot keep up with a backfill. A proxy makes it slow by limiting its bandwidth to
//! Kafka, which unlike a memory limit gives the same speed on every machine.

use std::{
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{
    Broker, Call, Kafka, NetworkFault, Node, Proxy, Replica, Signal, wait_until,
};
use serde_json::{Value, json};

/// What the gateway can read from Kafka in a second.
const BANDWIDTH: u32 = 500_000;
/// The backfill offers three times that: a request of 100 KB at this interval.
const REQUEST_INTERVAL: Duration = Duration::from_millis(66);
/// Without a limit on the backfill, the gateway would end up 12 s behind.
const REQUESTS: u32 = 90;
const CONNECTIONS: u32 = 6;
const WAITED: &str = "scrollgate_bulk_write_wait_seconds_total";
const IS_LIMITING: &str = "scrollgate_view_limiting_writes";

/// Writes five objects of 20 KB that compression cannot shrink.
fn write_in_bulk(worker: &Node, request: u32) {
    let noise = || String::from_iter((0..1_250).map(|_| format!("{:016x}", rand::random::<u64>())));
    let objects = (0..5).map(|index| json!({ "id": request * 5 + index, "noise": noise() }));
    let body = Value::from_iter(objects).to_string();
    let post = || worker.ingest("tenant=bulk&collection=users&format=objects", body.clone());
    wait_until("a bulk write to be accepted", || post().reply().status != 429);
}

fn backfill(worker: &Node) {
    let started = Instant::now();
    thread::scope(|scope| {
        for connection in 0..CONNECTIONS {
            scope.spawn(move || {
                for request in (connection..REQUESTS).step_by(CONNECTIONS as usize) {
                    let due = started + REQUEST_INTERVAL * request;
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    write_in_bulk(worker, request);
                }
            });
        }
    });
}

#[test]
#[ignore = "needs Java and Maven; use tests/run"]
fn a_slow_gateway_serves_other_tenants_during_a_backfill_and_cannot_stop_writes() {
    let proxy = Proxy::default();
    let broker = Broker::behind_proxies(1, "", |port| proxy.listen_for(port));
    let kafka = Kafka::at(broker.address());
    let worker = kafka.node("ingest");
    let gateway = Node::start(|serve| {
        kafka.configure(serve, "gateway");
        // One fetch of the default size would take 2 s.
        serve.env("SCROLLGATE_KAFKA_PROPERTIES", "client.id=slow;max.partition.fetch.bytes=110000");
    });
    let gateway = gateway.ready();
    gateway.put_collection("users", json!({}));
    // Kafka's Java client maps the first name to the same one of four lanes as `bulk`, and the second to another.
    let others = ["neighbour-14", "stranger"].map(|tenant| (tenant, gateway.new_key(tenant)));
    let write_one = |tenant: &str, id: u32| {
        let query = format!("tenant={tenant}&collection=users&format=objects");
        worker.ingest(&query, json!({ "id": id }).to_string()).expect(200);
    };
    // Every read must succeed at the first attempt, and have the write that came before it.
    let write_and_read = |count: u32| {
        for (tenant, key) in &others {
            write_one(tenant, count);
            let lines = gateway.feed(key, "/users").expect(200).lines();
            assert_eq!(lines.last().unwrap()["count"], count);
        }
    };
    write_and_read(1);
    assert_eq!(worker.metric(WAITED), 0.0);

    proxy.with_fault("slow", NetworkFault::Bandwidth(BANDWIDTH), || {
        thread::scope(|scope| {
            let backfill = scope.spawn(|| backfill(&worker));
            let mut count = 1;
            while !backfill.is_finished() {
                count += 1;
                write_and_read(count);
            }
            write_and_read(count + 1);
        });
        assert!(worker.metric(WAITED) > 0.0);
        let replica = Replica::bootstrap(&gateway, &gateway.new_key("bulk"), "users");
        assert_eq!(replica.objects.len(), 5 * REQUESTS as usize);
    });

    // Now the gateway is stuck: it can still ask for a limit, but no batch reaches it.
    proxy.with_fault("slow", NetworkFault::Bandwidth(BANDWIDTH / 50), || {
        for request in REQUESTS..REQUESTS + 8 {
            write_in_bulk(&worker, request);
        }
        write_one("neighbour-14", 0);
        assert_eq!(gateway.metric(IS_LIMITING), 1.0);

        // Once it is frozen, its limit expires, and bulk writes no longer wait at all.
        gateway.signal(Signal::SIGSTOP);
        wait_until("the limit to expire", || {
            let before = worker.metric(WAITED);
            write_in_bulk(&worker, 0);
            worker.metric(WAITED) == before
        });
    });
}
