//! Two ingest workers and two gateways on Kafka, checked against a model while things break.

mod model;
mod traffic;

use std::{sync::atomic::AtomicBool, thread};

use reqwest::Method;
use scrollgate_harness::{Call, Kafka, Node, Replica, Signal, wait_until};
use serde_json::json;

use crate::acme::upserts;
use traffic::{StopOnDrop, Tenant, wait_for_progress};

const LANES: f64 = 4.0;

struct Cluster {
    kafka: Kafka,
    workers: [Node; 2],
    gateways: [Node; 2],
}

impl Cluster {
    fn start() -> Self {
        let kafka = Kafka::shared();
        // All at once, as a first deployment starts them.
        let [workers, gateways] = ["ingest", "gateway"]
            .map(|role| [(); 2].map(|()| Node::start(|serve| kafka.configure(serve, role))));
        workers.iter().chain(&gateways).for_each(Node::wait_until_ready);
        gateways[0].put_collection("users", json!({ "history": "0s" }));
        let cluster = Self { kafka, workers, gateways };
        cluster.wait_until_lanes_are_shared();
        cluster
    }

    fn wait_until_lanes_are_shared(&self) {
        let has_half = |worker: &Node| worker.metric("scrollgate_writer_lanes") == LANES / 2.0;
        wait_until("the lanes to be shared", || self.workers.iter().all(has_half));
    }

    /// Runs `faults` while tenants write and verify. Then each bootstraps a new replica.
    fn under_traffic(&self, faults: impl FnOnce(&[Tenant])) -> Vec<Replica> {
        let tenants: Vec<_> = (0..6).map(|number| Tenant::new(number, &self.gateways[1])).collect();
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = StopOnDrop(&stop);
            for tenant in &tenants {
                scope.spawn(|| tenant.write(&self.workers, &stop));
                scope.spawn(|| tenant.read(&self.gateways, &stop));
            }
            wait_for_progress(&tenants);
            faults(&tenants);
            wait_for_progress(&tenants);
        });
        for node in self.workers.iter().chain(&self.gateways) {
            assert!(!node.log().contains("ERROR"), "a false alarm");
        }
        let bootstrap = |tenant: &Tenant| {
            let mut replica = Replica::default();
            tenant.verify(&mut replica, &self.gateways);
            replica
        };
        tenants.iter().map(bootstrap).collect()
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn feeds_stay_right_through_kill_9_of_each_process() {
    let cluster = Cluster::start();
    cluster.gateways[0].put_collection("users", json!({ "history": "1h" }));
    let replicas = cluster.under_traffic(|tenants| {
        for node in cluster.workers.iter().chain(&cluster.gateways) {
            node.stop(Signal::SIGKILL);
            wait_for_progress(tenants);
            node.resume();
            cluster.wait_until_lanes_are_shared();
        }
    });
    // Nothing was compacted, so a gap in the sequence would be a lost change.
    assert!(replicas.iter().all(|replica| replica.changes_read == replica.sequence));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_frozen_worker_loses_its_lanes_and_does_no_harm_on_waking() {
    let cluster = Cluster::start();
    cluster.under_traffic(|_| {
        let [frozen, other] = &cluster.workers;
        frozen.signal(Signal::SIGSTOP);
        wait_until("a takeover", || other.metric("scrollgate_writer_lanes") == LANES);
        let everyone = (100..140).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
        other
            .ingest("collection=users", json!(everyone.collect::<Vec<_>>()).to_string())
            .expect(200);
        frozen.signal(Signal::SIGCONT);
        cluster.wait_until_lanes_are_shared();
    });
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn feeds_stay_right_when_rebuilt_from_a_compacted_topic() {
    let cluster = Cluster::start();
    cluster.kafka.compact_eagerly("feed.users", &[]);
    let replicas = cluster.under_traffic(|tenants| {
        let early: Vec<_> = tenants
            .iter()
            .map(|tenant| Replica::of(&cluster.gateways[0], &tenant.key, "users"))
            .collect();
        // Its directory falls behind the cleaner meanwhile.
        cluster.gateways[1].stop(Signal::SIGTERM).success();
        wait_until("the cleaner", || {
            let written = cluster.gateways[0].metric("scrollgate_view_applied_changes_total");
            written > 1_000.0 && (cluster.kafka.records("feed.users").len() as f64) < written / 3.0
        });
        cluster.gateways[1].resume();
        for node in cluster.gateways.iter().chain(&cluster.workers) {
            wait_for_progress(tenants);
            node.wipe();
        }
        for (tenant, mut replica) in tenants.iter().zip(early) {
            tenant.verify(&mut replica, &cluster.gateways);
        }
    });
    assert!(replicas.iter().all(|replica| replica.changes_read < replica.sequence));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn what_one_node_answers_holds_at_once_on_the_others() {
    let Cluster { workers, gateways, .. } = &Cluster::start();
    for round in 0..6 {
        let (name, here, there) = (format!("c{round}"), round % 2, 1 - round % 2);
        gateways[here].put_collection(&name, json!({}));
        let query = format!("tenant=acme&collection={name}");
        workers[here].ingest(&query, upserts(0..3, 0).to_string()).expect(200);
        let key = gateways[here].new_key("acme");
        assert_eq!(Replica::of(&gateways[there], &key, &name).objects.len(), 3);
    }
    workers[0].admin(Method::GET, "/collections").expect(404);
    gateways[0].ingest("", "").expect(404);
}
