//! Starts the scrollgate processes that are measured, and loads test data into them.

use std::{
    ops::Range,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Kafka, Node, eventually};
use serde_json::json;

pub const LANES: u32 = 12;
/// The number of objects in one bulk write. This is also the default size of a page.
pub const BATCH_SIZE: u32 = 1_000;
/// The number of connections that write batches concurrently.
pub const BATCH_WRITERS: usize = 16;
/// The tenant that receives a large amount of data.
pub const BULK_TENANT: &str = "bulk";
/// A small tenant in the same lane as [`BULK_TENANT`]. Its name is chosen so that the partitioner
/// of Kafka's Java client maps both names to the same one of 12 partitions.
pub const NEIGHBOUR_TENANT: &str = "neighbour-14";

/// One worker and one gateway on Kafka, with their own topics and a collection named `things`.
pub struct Deployment {
    pub kafka: Kafka,
    pub worker: Arc<Node>,
    pub gateway: Arc<Node>,
}

/// Starts a node and waits until it is ready. The node uses the embedded log unless `configure`
/// selects Kafka. Its tenant quotas are raised so that they do not limit the load.
pub fn start_node(configure: impl FnOnce(&mut Command)) -> Node {
    let node = Node::start(|serve| {
        // The harness shortens the retention interval for tests. Measure with the default.
        serve.env_remove("SCROLLGATE_RETENTION_INTERVAL").envs([
            ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
            ("SCROLLGATE_LANES", &*LANES.to_string()),
            ("SCROLLGATE_TENANT_REQUESTS_PER_SECOND", "1000000"),
            ("SCROLLGATE_TENANT_STREAMS", "10000"),
        ]);
        configure(serve);
    });
    node.ready()
}

impl Deployment {
    pub fn start(broker: &Broker) -> Self {
        let kafka = Kafka::at(broker.address());
        let [worker, gateway] =
            ["ingest", "gateway"].map(|role| start_node(|serve| kafka.configure(serve, role)));
        gateway.put_collection("things", json!({}));
        Self { kafka, worker: worker.into(), gateway: gateway.into() }
    }

    /// Starts a deployment whose worker and gateway are the same process.
    pub fn in_one_process(broker: &Broker) -> Self {
        let kafka = Kafka::at(broker.address());
        let node = Arc::new(start_node(|serve| kafka.configure(serve, "ingest,gateway")));
        node.put_collection("things", json!({}));
        Self { kafka, worker: Arc::clone(&node), gateway: node }
    }

    /// Calls [`write_batches`] with this deployment's worker and gateway.
    pub fn write_batches(&self, batches: Range<u32>, tenant_of: impl Fn(u32) -> String + Sync) {
        write_batches(&self.worker, &self.gateway, batches, tenant_of);
    }
}

/// Writes the given batches of versioned objects, and waits until the gateway has all of them.
/// `tenant_of` maps the id of an object to its tenant.
pub fn write_batches(
    worker: &Node,
    gateway: &Node,
    batches: Range<u32>,
    tenant_of: impl Fn(u32) -> String + Sync,
) {
    let line =
        |id| format!(r#"{{"tenant":"{}","version":1,"object":{}}}"#, tenant_of(id), object(id));
    in_parallel(BATCH_WRITERS, batches, |batch| {
        let body: String = batch_ids(batch).map(|id| line(id) + "\n").collect();
        post_batch(worker, &body);
    });
    wait_until_caught_up(gateway);
}

/// Sends a batch, and asserts that all of its changes are applied. It is sent again after a 429, which
/// means that nothing was written.
pub fn post_batch(worker: &Node, body: &str) {
    let reply = eventually("a batch to be accepted", || {
        let reply = worker.ingest("collection=things", body.to_owned()).reply();
        (reply.status != 429).then_some(reply)
    });
    assert_eq!(reply.json()["applied"], BATCH_SIZE, "{}", reply.text());
}

/// Returns the ids of the objects in a batch.
pub fn batch_ids(batch: u32) -> Range<u32> {
    batch * BATCH_SIZE..(batch + 1) * BATCH_SIZE
}

/// Waits until the gateway has applied everything that has been committed.
pub fn wait_until_caught_up(gateway: &Node) {
    // This request succeeds only when all lanes are up to date, and waits up to 5 s for that.
    // It is retried many times, because a gateway that is short of memory can be minutes behind.
    let is_current = |_| gateway.admin(Method::GET, "/tenants?limit=1").reply().status == 200;
    assert!((0..300).any(is_current), "the gateway has not caught up");
}

/// Calls `job` once with each of the `numbers`, on a pool of `threads` threads.
pub fn in_parallel(threads: usize, numbers: Range<u32>, job: impl Fn(u32) + Sync) {
    let next = AtomicU32::new(numbers.start);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                loop {
                    let number = next.fetch_add(1, Relaxed);
                    if number >= numbers.end {
                        break;
                    }
                    job(number);
                }
            });
        }
    });
}

/// Returns a realistic customer object of about 500 bytes, as JSON text. Its `id` field is `cus_`
/// followed by `id` in eight digits.
pub fn object(id: u32) -> String {
    // A multiplicative hash gives each object some random-looking content that is reproducible.
    let noise = u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!(
        concat!(
            r#"{{"id":"cus_{id:08}","object":"customer","name":"Customer number {id}","#,
            r#""email":"person.{noise:x}@example.com","created":{created},"balance":-{id}.25,"#,
            r#""currency":"eur","delinquent":false,"discount":null,"#,
            r#""address":{{"line1":"{id} Example Street","city":"Zürich","postal_code":"8001","country":"CH"}},"#,
            r#""tags":["enterprise","annual","emea"],"metadata":{{"crm":"{noise}","seats":42}},"#,
            r#""description":"Pays by invoice at the start of each quarter, and wants two reminders by email.","#,
            r#""default_source":"card_{noise:016x}"}}"#,
        ),
        id = id,
        noise = noise,
        created = 1_700_000_000 + id,
    )
}
