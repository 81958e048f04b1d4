//! What grows with the readers and the stored objects, and what does not.

use std::{env, fs, os::unix::fs::MetadataExt, path::Path, thread, time::Duration};

use futures_util::future::join_all;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use scrollgate_harness::{ADMIN_TOKEN, Broker, Call, Kafka, Node, PATIENCE};

use crate::{
    delays::stream_request,
    deployment::{BATCH, Deployment, LANES, NEIGHBOURS, catch_up, object},
    figures::{compare, heap, load, medians, report, seconds},
    wire::{Connection, bearer, block_on, rate, request},
};

pub fn streams(broker: &Broker) {
    const STREAMS: usize = 10_000;
    let Deployment { worker, gateway, .. } = Deployment::on(broker);
    let keys: Vec<_> = (0..1_000).step_by(5).map(|it| gateway.new_key(&it.to_string())).collect();
    let open = async |key: &String| {
        let mut stream = Connection::to(&gateway.public_url()).await;
        stream.send(&stream_request(key)).await;
        stream.until("checkpoint").await;
        stream
    };
    let open_all = |keys: &[String]| block_on(join_all(keys.iter().map(open)));
    let broker_load = || {
        load(broker.id(0), || {
            for _ in 0..40 {
                let query = "collection=things&format=objects&tenant=0";
                worker.ingest(query, object(rand::random_range(0..1 << 30))).expect(200);
                thread::sleep(Duration::from_millis(100));
            }
        })
    };
    let [bytes, with_all, with_one] = medians(|_| {
        // The allocator would hand the last run's memory out again.
        gateway.restart();
        let _first = open_all(&keys[..1]);
        let (with_one, before) = (broker_load(), heap(gateway.id()));
        let _all: Vec<_> = (0..STREAMS / keys.len()).map(|_| open_all(&keys)).collect();
        [(heap(gateway.id()) - before) / STREAMS as f64, broker_load(), with_one]
    });
    report("bytes of heap for each idle stream", bytes);
    compare("the broker's % of a core, with 10,000 streams", with_all, "with one", with_one);
}

/// Milliseconds for a tenant with one page.
fn bootstrap(gateway: &Node, key: &str) -> f64 {
    let request = request("GET /feed/things", &bearer(key), "");
    1e3 / rate(&gateway.public_url(), 1, async |connection, _| {
        assert_count(connection.call(&request).await, BATCH);
    })
}

fn assert_count(page: &[u8], count: u32) {
    let checkpoint = String::from_utf8_lossy(&page[page.len() - 100..]);
    assert!(checkpoint.contains(&format!(r#""count":{count},"#)), "{checkpoint}");
}

fn consume(kafka: &Kafka, records: u32) {
    let mut config = kafka.client();
    config.set("group.id", kafka.name("bare")).set("fetch.queue.backoff.ms", "10");
    let consumer: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
    let mut lanes = TopicPartitionList::new();
    lanes.add_partition_range(&kafka.name("feed.things"), 0, LANES as i32 - 1);
    lanes.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&lanes).unwrap();
    (0..records).for_each(|_| _ = consumer.poll(PATIENCE).unwrap().unwrap());
}

/// One tenant grows from 100,000 objects to a million.
pub fn growth(broker: &Broker) {
    let [before, after, gateway_bytes, worker_bytes, cold, bare] = medians(|_| {
        let deployment = Deployment::on(broker);
        let Deployment { kafka, worker, gateway } = &deployment;
        let key = gateway.new_key(NEIGHBOURS[1]);
        let grow = |batches| {
            deployment.fill(batches, |id| NEIGHBOURS[usize::from(id < BATCH)].into());
            [bootstrap(gateway, &key), heap(gateway.id()), heap(worker.id())]
        };
        let (small, large) = (grow(0..100), grow(100..1_000));
        let added = |figure: usize| (large[figure] - small[figure]) / 900_000.0;
        let cold = seconds(|| {
            gateway.wipe();
            catch_up(gateway);
        });
        let bare = seconds(|| consume(kafka, 1_000_000));
        [small[0], large[0], added(1), added(2), 1e6 / cold, 1e6 / bare]
    });
    compare("ms for a bootstrap, the neighbour tenfold", after, "before", before);
    report("bytes of a gateway's heap for each added object", gateway_bytes);
    report("bytes of a worker's heap for each added object", worker_bytes);
    compare("objects/s in a cold start", cold, "a bare consumer", bare);
}

fn disk(path: &Path) -> u64 {
    let entries = fs::read_dir(path).into_iter().flatten();
    path.metadata().unwrap().blocks() * 512
        + entries.map(|it| disk(&it.unwrap().path())).sum::<u64>()
}

/// 10 million objects over 100,000 tenants. The gateway runs in the control group `BENCH_CGROUP`.
pub fn large(broker: &Broker) {
    const TENANTS: usize = 100_000;
    let deployment = Deployment::on(broker);
    let Deployment { worker, gateway, .. } = &deployment;
    match env::var("BENCH_CGROUP") {
        Ok(group) => fs::write(group + "/cgroup.procs", gateway.id().to_string()).unwrap(),
        Err(_) => println!("BENCH_CGROUP is not set, so the gateway's memory has no cap"),
    }
    let filling = seconds(|| deployment.fill(0..10_000, |id| (id / 100).to_string()));
    report("changes/s, up to 10 million", 1e7 / filling);
    report("MB of the gateway's view", disk(&gateway.data_dir()) as f64 / 1e6);
    report("MB of the gateway's heap", heap(gateway.id()) / 1e6);
    report("MB of the worker's heap", heap(worker.id()) / 1e6);
    let [bootstraps] = medians(|_| {
        [rate(&gateway.private_url(), 16, async |connection, _| {
            let line = format!("GET /admin/tenants/{}/feed/things", rand::random_range(0..TENANTS));
            assert_count(connection.call(&request(&line, &bearer(ADMIN_TOKEN), "")).await, 100);
        })]
    });
    report("bootstraps/s of a random tenant", bootstraps);
}
