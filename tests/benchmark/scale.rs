//! The `streams`, `growth` and `large` parts: how memory, CPU usage and latency change with the
//! number of open streams and of stored objects.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use scrollgate_harness::{ADMIN_TOKEN, Broker, Call, Kafka, Node, TEST_TIMEOUT};

use crate::{
    delays::stream_request,
    deployment::{
        BATCH_SIZE, BULK_TENANT, Deployment, LANES, NEIGHBOUR_TENANT, object, wait_until_caught_up,
    },
    http::{Connection, bearer_header, block_on, calls_per_second, request},
    measure::{
        Delays, cpu_percent, elapsed_seconds, heap_bytes, is_short, median_of_runs,
        print_comparison, print_result,
    },
};

/// The `streams` part: opens 10,000 streams for 200 tenants. It measures the gateway's heap per
/// stream, and compares the broker's CPU usage with its usage when only one stream is open.
pub fn streams(broker: &Broker) {
    const STREAMS: usize = 10_000;
    let Deployment { worker, gateway, .. } = Deployment::in_one_process(broker);
    let keys: Vec<_> =
        (0..1_000).step_by(5).map(|tenant| gateway.new_key(&tenant.to_string())).collect();
    let open = async |key: &String| {
        let mut stream = Connection::open(&gateway.public_url()).await;
        stream.send(&stream_request(key)).await;
        stream.read_until("checkpoint").await;
        stream
    };
    let open_all = |keys: &[String]| block_on(join_all(keys.iter().map(open)));
    // The broker's CPU usage while one tenant receives 40 writes, 100 ms apart.
    let broker_cpu = || {
        cpu_percent(broker.id(0), || {
            for _ in 0..40 {
                let query = "collection=things&format=objects&tenant=0";
                worker.ingest(query, object(rand::random_range(0..1 << 30))).expect(200);
                thread::sleep(Duration::from_millis(100));
            }
        })
    };
    let [bytes_per_stream, with_all, with_one] = median_of_runs(|_| {
        // Without a restart, the allocator would reuse the previous run's memory, and the heap
        // would not grow.
        gateway.restart();
        let _first = open_all(&keys[..1]);
        let with_one = broker_cpu();
        let heap_before = heap_bytes(gateway.id());
        let _all: Vec<_> = (0..STREAMS / keys.len()).map(|_| open_all(&keys)).collect();
        let bytes_per_stream = (heap_bytes(gateway.id()) - heap_before) / STREAMS as f64;
        [bytes_per_stream, broker_cpu(), with_one]
    });
    print_result("bytes of heap for each idle stream", bytes_per_stream).target_at_most(8_000.0);
    print_comparison(
        "the broker's % of a core, with 10,000 streams",
        with_all,
        "with one",
        with_one,
    );
}

/// Returns the mean time of a bootstrap, for a tenant whose feed is exactly one full page.
fn bootstrap_ms(gateway: &Node, key: &str) -> f64 {
    let request = request("GET /feed/things", &bearer_header(key), "");
    1e3 / calls_per_second(&gateway.public_url(), 1, async |connection, _| {
        assert_checkpoint_count(connection.call(&request).await, BATCH_SIZE);
    })
}

/// Asserts that the page ends with a checkpoint that reports `count` objects.
fn assert_checkpoint_count(page: &[u8], count: u32) {
    let checkpoint = String::from_utf8_lossy(&page[page.len() - 100..]);
    assert!(checkpoint.contains(&format!(r#""count":{count},"#)), "{checkpoint}");
}

/// Reads `records` records of the feed topic with a plain Kafka consumer. This is the baseline for
/// a cold start, in which a gateway has to read the same records.
fn consume_feed_topic(kafka: &Kafka, records: u32) {
    let mut config = kafka.client();
    config.set("group.id", kafka.name("bare")).set("fetch.queue.backoff.ms", "10");
    let consumer: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
    let mut lanes = TopicPartitionList::new();
    lanes.add_partition_range(&kafka.name("feed.things"), 0, LANES as i32 - 1);
    lanes.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&lanes).unwrap();
    for _ in 0..records {
        consumer.poll(TEST_TIMEOUT).unwrap().unwrap();
    }
}

/// The measurements that [`growth`] takes at each size of the lane.
struct GrowthSample {
    bootstrap_ms: f64,
    gateway_heap: f64,
    worker_heap: f64,
}

/// The `growth` part: one tenant grows until its lane has 100,000 objects, and then a million. It
/// measures the effect on the bootstrap of a small tenant in the same lane, and on the heaps. It
/// then measures a cold start, in which the gateway rebuilds its view from Kafka.
pub fn growth(broker: &Broker) {
    let [before, after, gateway_bytes, worker_bytes, cold_rate, bare_rate] = median_of_runs(|_| {
        let deployment = Deployment::start(broker);
        let Deployment { kafka, worker, gateway } = &deployment;
        let key = gateway.new_key(NEIGHBOUR_TENANT);
        // The first batch belongs to the small tenant, and all others to the growing one.
        let tenant_of =
            |id: u32| String::from(if id < BATCH_SIZE { NEIGHBOUR_TENANT } else { BULK_TENANT });
        let grow = |batches| {
            deployment.write_batches(batches, tenant_of);
            GrowthSample {
                bootstrap_ms: bootstrap_ms(gateway, &key),
                gateway_heap: heap_bytes(gateway.id()),
                worker_heap: heap_bytes(worker.id()),
            }
        };
        let small = grow(0..100);
        let large = grow(100..1_000);
        let objects_added = 900_000.0;
        let cold_seconds = elapsed_seconds(|| {
            gateway.wipe();
            wait_until_caught_up(gateway);
        });
        let bare_seconds = elapsed_seconds(|| consume_feed_topic(kafka, 1_000_000));
        [
            small.bootstrap_ms,
            large.bootstrap_ms,
            (large.gateway_heap - small.gateway_heap) / objects_added,
            (large.worker_heap - small.worker_heap) / objects_added,
            1e6 / cold_seconds,
            1e6 / bare_seconds,
        ]
    });
    print_comparison("ms for a bootstrap, the neighbour tenfold", after, "before", before);
    print_result("bytes of a gateway's heap for each added object", gateway_bytes);
    print_result("bytes of a worker's heap for each added object", worker_bytes);
    print_comparison("objects/s in a cold start", cold_rate, "a bare consumer", bare_rate);
}

/// Returns the bytes that are allocated on disk for `path` and everything below it.
fn disk_usage(path: &Path) -> u64 {
    let entries = fs::read_dir(path).into_iter().flatten();
    path.metadata().unwrap().blocks() * 512
        + entries.map(|entry| disk_usage(&entry.unwrap().path())).sum::<u64>()
}

/// The `large` part: loads 10 million objects for 100,000 tenants, and bootstraps random tenants.
/// Another tenant polls during the load. A short run loads 2 million.
///
/// If `BENCH_CGROUP` names the directory of a control group, the gateway is moved into that group.
/// A memory limit on the group then keeps most of the view out of the page cache.
pub fn large(broker: &Broker) {
    let tenants: u32 = if is_short() { 20_000 } else { 100_000 };
    let deployment = Deployment::start(broker);
    let Deployment { worker, gateway, .. } = &deployment;
    match env::var("BENCH_CGROUP") {
        Ok(group) => fs::write(group + "/cgroup.procs", gateway.id().to_string()).unwrap(),
        Err(_) => println!("BENCH_CGROUP is not set, so the gateway's memory has no cap"),
    }
    let batches = tenants * 100 / BATCH_SIZE;
    let key = gateway.new_key(NEIGHBOUR_TENANT);
    let (mut polls, mut refused) = (Vec::new(), 0);
    let load_seconds = elapsed_seconds(|| {
        thread::scope(|scope| {
            let load =
                scope.spawn(|| deployment.write_batches(0..batches, |id| (id / 100).to_string()));
            while !load.is_finished() {
                let started = Instant::now();
                refused += u32::from(gateway.feed(&key, "/things").reply().status != 200);
                polls.push(started.elapsed());
                thread::sleep(Duration::from_millis(100));
            }
        });
    });
    let objects = f64::from(batches * BATCH_SIZE);
    print_result(&format!("changes/s, up to {} million", objects / 1e6), objects / load_seconds);
    println!("{:<48}{}", "another tenant's polls meanwhile", Delays::new(polls));
    print_result("of those polls, refused", refused.into()).target_at_most(0.0);
    print_result("MB of the gateway's view", disk_usage(&gateway.data_dir()) as f64 / 1e6);
    print_result("MB of the gateway's heap", heap_bytes(gateway.id()) / 1e6);
    print_result("MB of the worker's heap", heap_bytes(worker.id()) / 1e6);
    let [bootstraps] = median_of_runs(|_| {
        [calls_per_second(&gateway.private_url(), 16, async |connection, _| {
            let target =
                format!("GET /admin/tenants/{}/feed/things", rand::random_range(0..tenants));
            assert_checkpoint_count(
                connection.call(&request(&target, &bearer_header(ADMIN_TOKEN), "")).await,
                100,
            );
        })]
    });
    print_result("bootstraps/s of a random tenant", bootstraps);
}
