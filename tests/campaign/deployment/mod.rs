//! The deployment under test: the scrollgate servers and, on Kafka, the brokers and their proxy.

mod disk;
mod host;
mod process;
mod server;
mod snapshots;

use std::{fs, io::Write, path::PathBuf, process::Command, sync::Arc};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Kafka, Proxy, Release, free_ports, wait_until};
use serde_json::json;

use crate::history::COLLECTIONS;
pub use process::SupervisedProcess;
pub use server::Server;
use snapshots::SnapshotStore;

/// The number of lanes, which must match what [`scrollgate_harness::serve`] configures.
pub const LANES: usize = 4;
pub const BROKERS: u16 = 3;

/// The offsets topic and the transaction topic have one partition each, so one broker coordinates
/// all groups and one coordinates all transactions, and a fault can target that broker.
///
/// The other settings make more happen in a given time. A dead broker is noticed after 4 s rather
/// than 9 s, leadership soon moves back to a restarted broker, and compaction starts promptly.
const BROKER_SETTINGS: &str = "
    offsets.topic.num.partitions=1
    transaction.state.log.num.partitions=1
    broker.session.timeout.ms=4000
    broker.heartbeat.interval.ms=500
    replica.lag.time.max.ms=5000
    leader.imbalance.check.interval.seconds=30
    log.cleaner.backoff.ms=1000";

/// Which processes a deployment has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Topology {
    /// Kafka, two workers, and two gateways that each hold every lane.
    Replicas,
    /// Kafka, two workers, and two gateways that each hold half of the lanes.
    Shards,
    /// One node with both roles, on the embedded log.
    Embedded,
}

/// Which features and workloads a run has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Profile {
    /// The tenants' writers and readers, and one mirror.
    Core,
    /// Also the sources, the other consumers, and snapshots.
    All,
    /// The same as `Core`, but the nodes start as the first release, and so at format level 1.
    Upgrade,
}

/// Adds the settings that all nodes of a deployment share.
type Configure<'a> = &'a dyn Fn(&mut Command);

/// The Kafka cluster of a deployment.
pub struct Cluster {
    /// A client for the deployment's topics.
    pub kafka: Kafka,
    /// The broker processes.
    pub brokers: Broker,
    /// Relays the connections to every broker, and injects the network faults.
    pub proxy: Proxy,
}

/// The running servers and brokers of one run.
pub struct Deployment {
    pub topology: Topology,
    /// On the embedded log, `workers` and `gateways` both hold the same single server.
    pub workers: Vec<Arc<Server>>,
    pub gateways: Vec<Arc<Server>>,
    /// `None` on the embedded log.
    cluster: Option<Cluster>,
    /// Only [`Profile::All`] has snapshots.
    pub snapshots: Option<SnapshotStore>,
}

/// Returns the directory that holds the logs of the processes of the latest run.
pub fn log_directory() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("campaign")
}

/// Appends `text` to the file `name` in [`log_directory`].
fn save_log(name: &str, text: &str) {
    fs::create_dir_all(log_directory()).unwrap();
    let file = fs::File::options().create(true).append(true).open(log_directory().join(name));
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

impl Cluster {
    pub fn start() -> Self {
        let proxy = Proxy::default();
        let brokers =
            Broker::behind_proxies(BROKERS, BROKER_SETTINGS, |port| proxy.listen_for(port));
        Self { kafka: Kafka::at(brokers.address()), brokers, proxy }
    }

    /// Starts a server on this cluster. The server's name is also its Kafka `client.id`, which is
    /// how the proxy recognises its connections.
    fn start_server(
        &self,
        role: &str,
        number: usize,
        port: u16,
        configure: Configure,
    ) -> Arc<Server> {
        let name = format!("{role}-{number}");
        Arc::new(Server::start(&name, port, |serve| {
            self.kafka.configure(serve, role);
            serve.args(["--kafka-properties", &format!("client.id={name}")]);
            configure(serve);
        }))
    }
}

impl Deployment {
    /// Starts the nodes, waits until they are healthy, and creates the two collections. Every topology
    /// but the embedded one needs a `cluster`.
    pub fn start(
        topology: Topology,
        profile: Profile,
        cluster: Option<Cluster>,
        configure_sources: Configure,
    ) -> Self {
        let snapshots = (profile == Profile::All).then(SnapshotStore::new);
        let configure = |serve: &mut Command| {
            configure_sources(serve);
            if let Some(store) = &snapshots {
                store.configure(serve);
            }
            if profile == Profile::Upgrade {
                Release::First.select(serve);
            }
        };
        let (workers, gateways) = match &cluster {
            Some(cluster) => Self::start_on_kafka(topology, cluster, &configure),
            None => {
                let node = vec![Arc::new(Server::start("node", free_ports(), configure))];
                (node.clone(), node)
            }
        };
        let deployment = Self { topology, workers, gateways, cluster, snapshots };
        wait_until("the deployment", || deployment.is_healthy());
        for (name, history) in COLLECTIONS.into_iter().zip(["forever", "0s"]) {
            let path = format!("/admin/collections/{name}");
            let put = deployment.gateways[0].private_request(Method::PUT, &path);
            put.json(&json!({ "history": history })).expect(200);
        }
        if let Some(Cluster { kafka, .. }) = &deployment.cluster {
            // Kafka measures a segment's age from its first record's timestamp. With the producers' timestamps,
            // a clock that jumps ahead would keep a segment open, and so stop compaction for the rest of the run.
            let settings = [("segment.ms", "2000"), ("message.timestamp.type", "LogAppendTime")];
            for topic in ["feed.churn", "positions", "control"] {
                kafka.compact_eagerly(topic, &settings);
            }
        }
        deployment
    }

    /// Returns the workers and the gateways.
    fn start_on_kafka(
        topology: Topology,
        cluster: &Cluster,
        configure: Configure,
    ) -> (Vec<Arc<Server>>, Vec<Arc<Server>>) {
        // The ports are chosen first, because each shard needs the private URLs of all shards.
        let gateway_ports = [free_ports(), free_ports()];
        let urls = gateway_ports.map(|port| format!("http://127.0.0.1:{}", port + 1)).join(",");
        let start_worker = |number| cluster.start_server("ingest", number, free_ports(), configure);
        let start_gateway = |number: usize| {
            let shard_flags = [format!("--shards={urls}"), format!("--shard={number}")];
            let flags: &[_] = if topology == Topology::Shards { &shard_flags } else { &[] };
            cluster.start_server(
                "gateway",
                number,
                gateway_ports[number],
                &|serve: &mut Command| {
                    configure(serve.args(flags));
                },
            )
        };
        ((0..2).map(start_worker).collect(), (0..2).map(start_gateway).collect())
    }

    /// Returns the Kafka cluster. Panics if the deployment runs on the embedded log.
    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().expect("this fault needs Kafka")
    }

    /// Returns each server once, with the workers first.
    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        // On the embedded log, the gateway is the same server as the worker.
        let gateways: &[_] = if self.cluster.is_some() { &self.gateways } else { &[] };
        self.workers.iter().chain(gateways).map(Arc::as_ref)
    }

    /// Returns whether every server is ready, and the workers share the lanes evenly.
    pub fn is_healthy(&self) -> bool {
        self.servers().all(Server::is_ready)
            && self.workers.iter().all(|worker| worker.owns_lanes(LANES / self.workers.len()))
    }

    /// Saves the servers' metrics and the brokers' logs in [`log_directory`]. This is called when
    /// recovery has timed out, while the deployment is still stalled.
    pub fn save_diagnostics(&self) {
        for server in self.servers() {
            let metrics = server.try_get("/metrics").unwrap_or_default();
            save_log(&format!("{}.metrics", server.process.name), &metrics);
        }
        if let Some(Cluster { brokers, .. }) = &self.cluster {
            for broker in 0..BROKERS {
                save_log(&format!("broker-{broker}"), &brokers.log(broker));
            }
        }
    }

    /// Returns whether Kafka has compacted `churn`. Both collections receive about the same number
    /// of changes, so that is the case if `churn` has fewer than half as many records as `ledger`.
    /// Always returns true on the embedded log.
    pub fn has_compacted(&self) -> bool {
        self.cluster.as_ref().is_none_or(|Cluster { kafka, .. }| {
            let [ledger, churn] =
                COLLECTIONS.map(|name| kafka.records(&format!("feed.{name}")).len());
            churn < ledger / 2
        })
    }

    /// Returns whether every replica of every partition is in sync. Always returns true on the
    /// embedded log.
    pub fn brokers_are_in_sync(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.kafka.is_in_sync())
    }
}
