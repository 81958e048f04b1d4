//! The deployment under test.

mod disk;
mod server;

use std::{fs, io::Write, path::PathBuf, sync::Arc};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Kafka, Proxy, free_ports, wait_until};
use serde_json::json;

use crate::history::COLLECTIONS;
pub use server::{Server, Supervised};

pub const LANES: usize = 4;
pub const BROKERS: u16 = 3;

/// One partition each makes one broker the coordinator of all. A dead broker is noticed after 4 s
/// rather than 9, and leadership moves back soon, so that more happens in a given time.
const BROKER_SETTINGS: &str = "
    offsets.topic.num.partitions=1
    transaction.state.log.num.partitions=1
    broker.session.timeout.ms=4000
    broker.heartbeat.interval.ms=500
    replica.lag.time.max.ms=5000
    leader.imbalance.check.interval.seconds=30
    log.cleaner.backoff.ms=1000";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    Replicas,
    Shards,
    Embedded,
}

pub struct Cluster {
    pub kafka: Kafka,
    pub brokers: Broker,
    pub proxy: Proxy,
}

pub struct Rig {
    pub shape: Shape,
    pub workers: Vec<Arc<Server>>,
    pub gateways: Vec<Arc<Server>>,
    cluster: Option<Cluster>,
}

/// Where the processes' logs of the last runs are.
pub fn logs() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("campaign")
}

fn keep_log(name: &str, text: &str) {
    fs::create_dir_all(logs()).unwrap();
    let file = fs::File::options().create(true).append(true).open(logs().join(name));
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

impl Cluster {
    fn start() -> Self {
        let proxy = Proxy::default();
        let brokers = Broker::behind(BROKERS, BROKER_SETTINGS, |port| proxy.before(port));
        Self { kafka: Kafka::at(brokers.address()), brokers, proxy }
    }

    fn server(&self, role: &str, number: usize, port: u16, more: &[String]) -> Arc<Server> {
        let name = format!("{role}-{number}");
        Arc::new(Server::start(&name, port, |serve| {
            self.kafka.configure(serve, role);
            serve.args(["--kafka-properties", &format!("client.id={name}")]).args(more);
        }))
    }
}

impl Rig {
    pub fn start(shape: Shape) -> Self {
        let rig = if shape == Shape::Embedded {
            let node = vec![Arc::new(Server::alone())];
            Self { shape, workers: node.clone(), gateways: node, cluster: None }
        } else {
            let (cluster, ports) = (Cluster::start(), [free_ports(), free_ports()]);
            let urls = ports.map(|port| format!("http://127.0.0.1:{}", port + 1)).join(",");
            let gateway = |number: usize| {
                let shards = [format!("--shards={urls}"), format!("--shard={number}")];
                let more: &[_] = if shape == Shape::Shards { &shards } else { &[] };
                cluster.server("gateway", number, ports[number], more)
            };
            let workers =
                (0..2).map(|it| cluster.server("ingest", it, free_ports(), &[])).collect();
            Self { shape, workers, gateways: (0..2).map(gateway).collect(), cluster: Some(cluster) }
        };
        wait_until("the deployment", || rig.is_whole());
        for (name, history) in COLLECTIONS.into_iter().zip(["forever", "0s"]) {
            let put = rig.gateways[0].private(Method::PUT, &format!("/admin/collections/{name}"));
            put.json(&json!({ "history": history })).expect(200);
        }
        if let Some(Cluster { kafka, .. }) = &rig.cluster {
            for topic in ["feed.churn", "positions", "control"] {
                kafka.compact_eagerly(topic, &[("segment.ms", "2000")]);
            }
        }
        rig
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().expect("this fault needs Kafka")
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.workers
            .iter()
            .chain(self.gateways.iter().filter(|_| self.cluster.is_some()))
            .map(|it| &**it)
    }

    /// Every server is ready, and the lanes are shared evenly.
    pub fn is_whole(&self) -> bool {
        self.servers().all(Server::is_ready)
            && self.workers.iter().all(|worker| worker.writes_lanes(LANES / self.workers.len()))
    }

    /// What the servers and the brokers have to say, while a stall lasts.
    pub fn keep_evidence(&self) {
        for server in self.servers() {
            let metrics = server.probe("/metrics").unwrap_or_default();
            keep_log(&format!("{}.metrics", server.process.name), &metrics);
        }
        if let Some(Cluster { brokers, .. }) = &self.cluster {
            (0..BROKERS).for_each(|it| keep_log(&format!("broker-{it}"), &brokers.log(it)));
        }
    }

    /// Both collections get about as many changes.
    pub fn has_compacted(&self) -> bool {
        self.cluster.as_ref().is_none_or(|Cluster { kafka, .. }| {
            let [ledger, churn] =
                COLLECTIONS.map(|name| kafka.records(&format!("feed.{name}")).len());
            churn < ledger / 2
        })
    }

    pub fn brokers_are_in_sync(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.kafka.is_in_sync())
    }
}
