//! The scrollgate under measurement, and the data that goes into it.

use std::{
    ops::Range,
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Kafka, Node};
use serde_json::json;

pub const LANES: u32 = 12;
pub const BATCH: u32 = 1_000;
pub const WRITERS: usize = 16;
/// Kafka's Java client puts both on the same of 12 partitions.
pub const NEIGHBOURS: [&str; 2] = ["bulk", "neighbour-14"];

pub struct Deployment {
    pub kafka: Kafka,
    pub worker: Node,
    pub gateway: Node,
}

pub fn node(adjust: impl FnOnce(&mut Command)) -> Node {
    let node = Node::start(|serve| {
        serve.env_remove("SCROLLGATE_RETENTION_INTERVAL").envs([
            ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
            ("SCROLLGATE_LANES", &*LANES.to_string()),
            ("SCROLLGATE_TENANT_REQUESTS_PER_SECOND", "1000000"),
            ("SCROLLGATE_TENANT_STREAMS", "10000"),
        ]);
        adjust(serve);
    });
    node.ready()
}

impl Deployment {
    pub fn on(broker: &Broker) -> Self {
        let kafka = Kafka::at(broker.address());
        let [worker, gateway] =
            ["ingest", "gateway"].map(|role| node(|serve| kafka.configure(serve, role)));
        gateway.put_collection("things", json!({}));
        Self { kafka, worker, gateway }
    }

    pub fn fill(&self, batches: Range<u32>, tenant: impl Fn(u32) -> String + Sync) {
        fill(&self.worker, &self.gateway, batches, tenant);
    }
}

/// Writes versioned objects, until the gateway has them all. `tenant` gets each object's number.
pub fn fill(
    worker: &Node,
    gateway: &Node,
    batches: Range<u32>,
    tenant: impl Fn(u32) -> String + Sync,
) {
    let line = |id| format!(r#"{{"tenant":"{}","version":1,"object":{}}}"#, tenant(id), object(id));
    in_parallel(WRITERS, batches, |batch| {
        let body: String = ids(batch).map(|id| line(id) + "\n").collect();
        assert_eq!(worker.ingest("collection=things", body).expect(200).json()["applied"], BATCH);
    });
    catch_up(gateway);
}

pub fn ids(batch: u32) -> Range<u32> {
    batch * BATCH..(batch + 1) * BATCH
}

pub fn catch_up(gateway: &Node) {
    // The list waits 5 s for every lane, and a gateway that is short of memory can be minutes behind.
    let is_current = |_| gateway.admin(Method::GET, "/tenants?limit=1").reply().status == 200;
    assert!((0..300).any(is_current), "the gateway has not caught up");
}

/// Calls `job` with each of the numbers, from so many threads.
pub fn in_parallel(threads: usize, numbers: Range<u32>, job: impl Fn(u32) + Sync) {
    let next = AtomicU32::new(numbers.start);
    let share =
        || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&it| it < numbers.end);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(|| share().for_each(&job))));
}

/// About 500 bytes, in the shape of a business object.
pub fn object(id: u32) -> String {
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
