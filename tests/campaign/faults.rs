//! The faults that the campaign can inject.
//!
//! Each fault's function returns when the fault has ended, for example when the killed process has
//! been started again. It does not help scrollgate to recover, because that is what is tested.

mod machines;
pub mod restore;

use std::{
    sync::atomic::Ordering::SeqCst,
    thread::sleep,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use reqwest::Method;
use scrollgate_harness::{
    Call, NetworkFault, Release,
    Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM},
    eventually, wait_until,
};

use crate::{
    clients::{
        Consumers, MIRROR, POSTGRES_MIRROR, PYTHON_CLIENT, RELAY, RunFlags, TYPESCRIPT_CLIENT,
    },
    deployment::{BROKERS, Cluster, Deployment, LANES, Server, SupervisedProcess, Topology},
    sources::Sources,
};
use FaultKind::{Broker, Exclusive, External, KafkaNode, Process, Restore, Upgrade};

/// What a fault affects. This determines where a generated plan may use the fault.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultKind {
    /// Affects one scrollgate node, and is used on both Kafka and the embedded log.
    Process,
    /// Affects one scrollgate node, and is used only on Kafka.
    KafkaNode,
    /// Affects the brokers. It is never paired with another broker fault.
    Broker,
    /// Is used only on Kafka, and is never paired with another fault of the nodes or the brokers.
    Exclusive,
    /// Affects PostgreSQL or a tenant's program, and accompanies the other kinds.
    External,
    /// Is used on both logs, and always alone.
    Restore,
    /// Needs a deployment that the first release has created.
    Upgrade,
}

/// One entry of [`FAULTS`].
pub struct Fault {
    /// The name in `CAMPAIGN_PLAN`, in the report and in docs/guarantees.md.
    pub name: &'static str,
    pub kind: FaultKind,
    pub inject: fn(&mut Injector),
}

/// The name of the fault during which no request may fail twice in a row.
pub const ROLLING_RESTART: &str = "rolling restart of scrollgate";

const fn fault(name: &'static str, kind: FaultKind, inject: fn(&mut Injector)) -> Fault {
    Fault { name, kind, inject }
}

/// All faults. A numeric argument is the longest time, in seconds, that the fault is kept in place.
pub const FAULTS: &[Fault] = &[
    fault("kill -9 of a worker", Process, |it| it.kill(&it.worker().process, 9.0)),
    fault("kill -9 of a gateway", KafkaNode, |it| it.kill(&it.gateway().process, 5.0)),
    fault("frozen worker", KafkaNode, |it| it.freeze(it.worker(), 5.0)),
    fault("frozen gateway", KafkaNode, |it| it.freeze(it.gateway(), 9.0)),
    fault("worker that wakes after its lanes moved", Exclusive, |it| it.freeze_until_takeover()),
    fault("transaction that begins after its lane moved", Exclusive, |it| {
        it.hold_transactions_until_takeover()
    }),
    fault("wiped cache", Process, |it| it.random_server().restart_without_view()),
    fault("corrupted cache", Process, |it| it.corrupt_view()),
    fault("full disk", Process, |it| it.fill_disk()),
    fault("power failure", Process, |it| it.cut_power()),
    fault("clock jump", Process, |it| it.shift_clock()),
    fault("damaged snapshot", Process, |it| it.damage_snapshots()),
    fault("restored log", Restore, |it| it.restore_log()),
    fault("cut connections", KafkaNode, |it| it.disrupt_network(NetworkFault::Cut, 9.0)),
    fault("stalled connections", KafkaNode, |it| it.disrupt_network(NetworkFault::Stall, 9.0)),
    fault("delayed connections", KafkaNode, |it| it.disrupt_network(NetworkFault::Delay, 5.0)),
    fault("slow commits", Exclusive, |it| it.slow_down_commits()),
    fault("lost answers", KafkaNode, |it| it.disrupt_network(NetworkFault::LostResponses, 5.0)),
    fault("late EndTxn", KafkaNode, |it| it.deliver_commits_late()),
    fault("lost markers", Broker, |it| it.lose_transaction_markers()),
    fault("kill -9 of a leader", Broker, |it| it.kill_broker(BrokerRole::Leader)),
    fault("kill -9 of a coordinator", Broker, |it| it.kill_broker(BrokerRole::Coordinator)),
    fault("lost disk of a broker", Broker, |it| it.wipe_broker_disk()),
    fault("full disk of a broker", Broker, |it| it.fill_broker_disk()),
    // `Episode::has_stale_leader` recognises the next two faults by the end of their names.
    fault("leader that wakes deposed", Broker, |it| it.freeze_until_replaced(BrokerRole::Leader)),
    fault("coordinator that wakes deposed", Broker, |it| {
        it.freeze_until_replaced(BrokerRole::Coordinator)
    }),
    fault(ROLLING_RESTART, Exclusive, |it| it.restart_servers_in_turn()),
    fault("rolling restart of the brokers", Exclusive, |it| it.restart_brokers_in_turn()),
    fault("all brokers down", Exclusive, |it| it.kill_all_brokers_and(&[], 20.0)),
    fault("all brokers and servers down", Exclusive, |it| {
        it.kill_all_brokers_and(&Vec::from_iter(it.deployment.servers()), 1.0)
    }),
    fault("rolling upgrade", Upgrade, |it| it.roll_out(Release::Current)),
    fault("rolling rollback", Upgrade, |it| it.roll_out(Release::First)),
    fault("raised format level", Upgrade, |it| {
        it.gateway().private_request(Method::POST, "/admin/upgrade").expect(200);
    }),
    fault("crash of PostgreSQL", External, |it| it.crash_postgres()),
    fault("failover of PostgreSQL", External, |it| it.fail_postgres_over()),
    fault("kill -9 of the mirror", External, |it| it.kill_consumer(MIRROR)),
    fault("kill -9 of the PostgreSQL mirror", External, |it| it.kill_consumer(POSTGRES_MIRROR)),
    fault("kill -9 of the relay", External, |it| it.kill_consumer(RELAY)),
    fault("kill -9 of the Python client", External, |it| it.kill_consumer(PYTHON_CLIENT)),
    fault("kill -9 of the TypeScript client", External, |it| it.kill_consumer(TYPESCRIPT_CLIENT)),
];

/// The longest time, in seconds, that a fault is kept in place on the embedded log. A single process has
/// no peer whose timeout a longer fault could reach.
const MAX_EMBEDDED_SECONDS: f64 = 1.0;

/// Selects the broker that a fault is injected into.
enum BrokerRole {
    /// The leader of a random partition of the `positions` topic, which holds the commit records.
    Leader,
    /// The transaction coordinator or the group coordinator, chosen at random.
    Coordinator,
}

/// Restarts the server with SIGTERM, and keeps clients away from it until it is ready.
fn restart_gracefully(server: &Server) {
    server.process.stop(SIGTERM);
    server.is_out_of_rotation.store(true, SeqCst);
    server.process.start_again();
    server.wait_until_ready();
    server.is_out_of_rotation.store(false, SeqCst);
}

/// Injects one fault into a deployment.
pub struct Injector<'a> {
    pub deployment: &'a Deployment,
    pub consumers: &'a Consumers<'a>,
    pub sources: Option<&'a Sources>,
    pub flags: &'a RunFlags,
    /// The cursors from the changes that restores have lost, which must never work again.
    pub lost_positions: &'a Mutex<Vec<restore::Position>>,
    /// The index, 0 or 1, of the worker and the gateway to act on. The two faults of a pair have
    /// different targets, so they never act on the same server.
    pub target: usize,
    pub random: StdRng,
}

impl<'a> Injector<'a> {
    fn worker(&self) -> &'a Server {
        &self.deployment.workers[self.target % self.deployment.workers.len()]
    }

    fn gateway(&self) -> &'a Server {
        &self.deployment.gateways[self.target % self.deployment.gateways.len()]
    }

    fn sources(&self) -> &'a Sources {
        self.sources.expect("this fault needs CAMPAIGN_WORKLOADS=all")
    }

    /// Returns either the target worker or the target gateway.
    fn random_server(&mut self) -> &'a Server {
        if self.random.random() { self.worker() } else { self.gateway() }
    }

    /// Sleeps for a random time between 10% and 100% of `max_seconds`.
    fn sleep_up_to(&mut self, mut max_seconds: f64) {
        if self.deployment.topology == Topology::Embedded {
            max_seconds = max_seconds.min(MAX_EMBEDDED_SECONDS);
        }
        sleep(Duration::from_secs_f64(self.random.random_range(0.1..1.0) * max_seconds));
    }

    /// Kills the process, and starts it again after up to `max_seconds`.
    fn kill(&mut self, process: &SupervisedProcess, max_seconds: f64) {
        process.stop(SIGKILL);
        self.sleep_up_to(max_seconds);
        process.start_again();
    }

    fn kill_consumer(&mut self, name: &str) {
        let consumers = self.consumers;
        self.kill(consumers.process(name), 1.0);
    }

    /// Suspends the server's process for up to `max_seconds`.
    fn freeze(&mut self, server: &Server, max_seconds: f64) {
        server.process.signal(SIGSTOP);
        self.sleep_up_to(max_seconds);
        server.process.signal(SIGCONT);
    }

    /// Suspends the worker until the other worker has taken over all lanes.
    fn freeze_until_takeover(&mut self) {
        self.worker().process.signal(SIGSTOP);
        wait_until("a takeover", || self.deployment.workers[1 - self.target].owns_lanes(LANES));
        self.sleep_up_to(2.0);
        self.worker().process.signal(SIGCONT);
    }

    /// Makes a worker's transactions reach Kafka only after the other worker has taken its lanes.
    ///
    /// A worker that was merely frozen usually learns that it has lost its lanes before it writes
    /// again, which does not test fencing. Here the proxy holds back transactions that the worker
    /// has already started, so only fencing can stop them.
    fn hold_transactions_until_takeover(&mut self) {
        let proxy = &self.deployment.cluster().proxy;
        let before = proxy.held_transactions();
        proxy.with_fault(&self.worker().process.name, NetworkFault::HeldTransactions, || {
            wait_until("a held transaction", || proxy.held_transactions() > before);
            // Leave time for the worker's other lanes to start a transaction too.
            sleep(Duration::from_secs(1));
            self.freeze_until_takeover();
        });
    }

    /// Corrupts the view of a running server, and then kills and restarts the server. The server
    /// may or may not read the corrupted pages before it is killed.
    fn corrupt_view(&mut self) {
        let server = self.random_server();
        server.process.allow_failures();
        server.disk.corrupt_view(&mut self.random);
        self.sleep_up_to(3.0);
        self.kill(&server.process, 0.1);
    }

    /// Keeps a server's disk full until the server has exited because of it, and a little longer.
    fn fill_disk(&mut self) {
        let server = self.random_server();
        server.process.allow_failures();
        let exits_before = server.process.unprompted_exits.load(SeqCst);
        let has_exited = || server.process.unprompted_exits.load(SeqCst) > exits_before;
        server.disk.keep_full_during(|| {
            // A view that has enough free pages does not grow, so the server may not notice the
            // full disk. In that case, delete the view so that the server has to write a new one.
            let deadline = Instant::now() + Duration::from_secs(3);
            wait_until("an exit or the deadline", || has_exited() || Instant::now() > deadline);
            if !has_exited() {
                server.restart_without_view();
            }
            wait_until("the server to exit because its disk is full", has_exited);
            self.sleep_up_to(3.0);
        });
    }

    /// Makes the proxy disrupt one server's connections to Kafka for up to `max_seconds`.
    fn disrupt_network(&mut self, disruption: NetworkFault, max_seconds: f64) {
        let name = &self.random_server().process.name;
        self.deployment
            .cluster()
            .proxy
            .with_fault(name, disruption, || self.sleep_up_to(max_seconds));
    }

    /// Delays every commit of one worker, and requires the worker to apply changes nevertheless.
    fn slow_down_commits(&mut self) {
        let worker = self.worker();
        let applied = || worker.metric(r#"scrollgate_decided_changes_total{outcome="applied"}"#);
        self.deployment.cluster().proxy.with_fault(
            &worker.process.name,
            NetworkFault::SlowEndTxn,
            || {
                // Let the transactions in progress end first, so that they do not count as progress.
                sleep(Duration::from_secs(3));
                let before = eventually("a worker's metrics", applied);
                wait_until("a slow worker's progress", || applied() > Some(before));
            },
        );
    }

    /// Makes the proxy close the connections of some of a worker's commits, and deliver those
    /// commits after the worker has retried them. Ends when the brokers have answered four of them.
    fn deliver_commits_late(&mut self) {
        let proxy = &self.deployment.cluster().proxy;
        let enough = proxy.late_commits() + 4;
        proxy.with_fault(&self.worker().process.name, NetworkFault::LateEndTxn, || {
            wait_until("late commits", || proxy.late_commits() >= enough);
        });
    }

    /// Causes hanging transactions: the proxy keeps Kafka's transaction markers from reaching a
    /// random subset of the topics that a writer's transaction covers.
    fn lose_transaction_markers(&mut self) {
        let Cluster { kafka, proxy, .. } = self.deployment.cluster();
        let topics = ["positions", "receipts", "feed.ledger", "feed.churn"];
        let count = self.random.random_range(1..=topics.len());
        let topics = topics.sample(&mut self.random, count).map(|topic| kafka.name(topic));
        proxy.lose_markers(topics.collect(), || self.sleep_up_to(6.0));
    }

    /// Returns the broker that has `role`, and a function that returns whether another broker has
    /// taken that role since.
    fn find_broker(&mut self, role: BrokerRole) -> (u16, impl Fn() -> bool + use<'a>) {
        let kafka = &self.deployment.cluster().kafka;
        let use_transaction_coordinator: bool = self.random.random();
        // Each of Kafka's internal topics has one partition here, whose leader is the coordinator.
        let (topic, partition) = match role {
            BrokerRole::Leader => (kafka.name("positions"), self.random.random_range(0..LANES)),
            BrokerRole::Coordinator if use_transaction_coordinator => {
                ("__transaction_state".into(), 0)
            }
            BrokerRole::Coordinator => ("__consumer_offsets".into(), 0),
        };
        let leader = move || kafka.leader(&topic, partition);
        let broker = eventually("a leader", &leader);
        (broker, move || leader().is_some_and(|current| current != broker))
    }

    /// Kills the broker that has `role`, and starts it again immediately.
    fn kill_broker(&mut self, role: BrokerRole) {
        let (broker, _) = self.find_broker(role);
        let brokers = &self.deployment.cluster().brokers;
        brokers.stop_one(broker, SIGKILL);
        brokers.resume();
    }

    /// Suspends the broker that has `role` until another broker has replaced it. When it resumes,
    /// it briefly acts as a stale leader.
    fn freeze_until_replaced(&mut self, role: BrokerRole) {
        let (broker, is_replaced) = self.find_broker(role);
        let brokers = &self.deployment.cluster().brokers;
        brokers.signal(broker, SIGSTOP);
        wait_until("a new leader", is_replaced);
        self.sleep_up_to(4.0);
        brokers.signal(broker, SIGCONT);
    }

    /// Gracefully restarts each server, and waits until it is ready before stopping the next.
    fn restart_servers_in_turn(&mut self) {
        self.deployment.servers().for_each(restart_gracefully);
    }

    /// Does the same with another release, in a random order, so that any mix of releases can occur.
    fn roll_out(&mut self, release: Release) {
        let mut servers = Vec::from_iter(self.deployment.servers());
        servers.shuffle(&mut self.random);
        for server in servers {
            server.select(release);
            restart_gracefully(server);
            self.sleep_up_to(3.0);
        }
    }

    /// Gracefully restarts each broker, and waits for all replicas to be in sync before each stop.
    fn restart_brokers_in_turn(&mut self) {
        let brokers = &self.deployment.cluster().brokers;
        for broker in 0..BROKERS {
            wait_until("the replicas to be in sync", || self.deployment.brokers_are_in_sync());
            brokers.stop_one(broker, SIGTERM);
            brokers.resume();
        }
    }

    /// Kills all brokers and the given servers. After up to `max_seconds`, it starts the servers
    /// and then the brokers.
    fn kill_all_brokers_and(&mut self, servers: &[&Server], max_seconds: f64) {
        let brokers = &self.deployment.cluster().brokers;
        // This fault can leave a source's transaction hanging.
        if let Some(sources) = self.sources {
            sources.expect_replays();
        }
        brokers.kill();
        for server in servers {
            server.process.stop(SIGKILL);
        }
        self.sleep_up_to(max_seconds);
        for server in servers {
            // A starting server exits if Kafka stays unreachable for 30 s, which can happen here.
            server.process.allow_failures();
            server.process.start_again();
        }
        brokers.resume();
    }
}
