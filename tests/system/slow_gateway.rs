//! A gateway that cannot keep up with a backfill. A proxy makes it slow by limiting its bandwidth to
//! Kafka, which unlike a memory limit gives the same speed on every machine.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{Broker, Call, Kafka, NetworkFault, Node, Proxy, Signal, wait_until};
use serde_json::{Value, json};

/// What the gateway can read from Kafka in a second.
const BANDWIDTH: u32 = 500_000;
/// The backfill offers three times that: a request of 100 KB at this interval.
const REQUEST_INTERVAL: Duration = Duration::from_millis(66);
/// Without a limit on the backfill, the gateway would be 12 s behind after this many requests, and would
/// fall further behind from then on.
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

/// Returns whether a bulk write has to wait for its turn.
fn bulk_write_waits(worker: &Node) -> bool {
    let before = worker.metric(WAITED);
    write_in_bulk(worker, 0);
    worker.metric(WAITED) > before
}

/// Writes in bulk until `reader` returns, and returns the number of requests. `reader` can see that number rise.
fn backfill_during(worker: &Node, reader: impl FnOnce(&AtomicU32) + Send) -> u32 {
    let requests = AtomicU32::new(0);
    thread::scope(|scope| {
        let reader = scope.spawn(|| reader(&requests));
        thread::scope(|scope| {
            for _ in 0..CONNECTIONS {
                scope.spawn(|| {
                    while !reader.is_finished() {
                        let due = Instant::now() + REQUEST_INTERVAL * CONNECTIONS;
                        write_in_bulk(worker, requests.fetch_add(1, SeqCst));
                        thread::sleep(due.saturating_duration_since(Instant::now()));
                    }
                });
            }
        });
    });
    requests.into_inner()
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
        worker.ingest(&query, json!({ "id": id }).to_string()).retry_on(&[202, 503]).expect(200);
    };
    // A stalled machine can cause a 503, but a read that succeeds must have the write that came before it.
    let write_and_read = |count: u32| {
        for (tenant, key) in &others {
            write_one(tenant, count);
            let lines = gateway.feed(key, "/users").retry_on(&[503]).expect(200).lines();
            assert_eq!(lines.last().unwrap()["count"], count);
        }
    };
    write_and_read(1);
    assert_eq!(worker.metric(WAITED), 0.0);

    let requests = proxy.with_fault("slow", NetworkFault::Bandwidth(BANDWIDTH), || {
        // The backfill continues until the last read has succeeded, which without a limit it never would.
        backfill_during(&worker, |requests| {
            let mut count = 1;
            wait_until("a read that begins late in the backfill", || {
                let is_late = requests.load(SeqCst) >= REQUESTS && worker.metric(WAITED) > 0.0;
                count += 1;
                write_and_read(count);
                is_late
            });
        })
    });
    let key = gateway.new_key("bulk");
    wait_until("the whole backfill", || {
        let checkpoint = gateway.feed(&key, "/users?cursor=now").retry_on(&[503]).expect(200);
        checkpoint.lines()[0]["count"] == 5 * requests
    });

    // Now the gateway is stuck: it can still ask for a limit, but hardly any batch reaches it.
    proxy.with_fault("slow", NetworkFault::Bandwidth(BANDWIDTH / 50), || {
        for request in requests..requests + 8 {
            write_in_bulk(&worker, request);
        }
        wait_until("a limit", || bulk_write_waits(&worker) && gateway.metric(IS_LIMITING) == 1.0);
        write_one("neighbour-14", 0);

        // Once it is frozen, its limit expires, and bulk writes no longer wait at all.
        gateway.signal(Signal::SIGSTOP);
        wait_until("the limit to expire", || !bulk_write_waits(&worker));
    });
}
