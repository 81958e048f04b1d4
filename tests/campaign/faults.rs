//! What can go wrong. Each fault returns once it has ended, and leaves the recovery to scrollgate.

use std::{sync::atomic::Ordering::SeqCst, thread::sleep, time::Duration};

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use scrollgate_harness::{
    Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM},
    Trouble, eventually, wait_until,
};

use crate::rig::{BROKERS, Cluster, LANES, Rig, Server, Supervised};

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// One process of scrollgate, which need not run on Kafka.
    Process,
    /// One process of scrollgate, on Kafka.
    Node,
    Broker,
    /// It is never mixed with another.
    All,
}

pub struct Fault {
    pub name: &'static str,
    pub reach: Reach,
    pub strike: fn(&mut Scene),
}

pub const ROLLING_RESTART: &str = "rolling restart of scrollgate";

const fn fault(name: &'static str, reach: Reach, strike: fn(&mut Scene)) -> Fault {
    Fault { name, reach, strike }
}

pub const FAULTS: &[Fault] = &[
    fault("kill -9 of a worker", Reach::Process, |it| it.kill(&it.worker().process, 9.0)),
    fault("kill -9 of a gateway", Reach::Node, |it| it.kill(&it.gateway().process, 5.0)),
    fault("kill -9 of the mirror", Reach::Process, |it| it.kill(it.mirror, 1.0)),
    fault("frozen worker", Reach::Node, |it| it.freeze(it.worker(), 5.0)),
    fault("frozen gateway", Reach::Node, |it| it.freeze(it.gateway(), 9.0)),
    fault("worker that wakes after its lanes moved", Reach::All, |it| it.outlast_lanes()),
    fault("transaction that begins after its lane moved", Reach::All, |it| it.begin_late()),
    fault("wiped cache", Reach::Node, |it| Scene::wipe(it.server())),
    fault("corrupted cache", Reach::Node, |it| it.corrupt()),
    fault("full disk", Reach::Process, |it| it.fill_disk()),
    fault("cut connections", Reach::Node, |it| it.trouble(Trouble::Cut, 9.0)),
    fault("stalled connections", Reach::Node, |it| it.trouble(Trouble::Stall, 9.0)),
    fault("delayed connections", Reach::Node, |it| it.trouble(Trouble::Delay, 5.0)),
    fault("slow commits", Reach::All, |it| it.slow_down()),
    fault("lost answers", Reach::Node, |it| it.trouble(Trouble::LostAnswers, 5.0)),
    fault("late EndTxn", Reach::Node, |it| it.hold_commits()),
    fault("lost markers", Reach::Broker, |it| it.lose_markers()),
    fault("kill -9 of a leader", Reach::Broker, |it| it.kill_broker(Role::Leader)),
    fault("kill -9 of a coordinator", Reach::Broker, |it| it.kill_broker(Role::Coordinator)),
    fault("leader that wakes deposed", Reach::Broker, |it| it.depose(Role::Leader)),
    fault("coordinator that wakes deposed", Reach::Broker, |it| it.depose(Role::Coordinator)),
    fault(ROLLING_RESTART, Reach::All, |it| it.roll_servers()),
    fault("rolling restart of the brokers", Reach::All, |it| it.roll_brokers()),
    fault("all brokers down", Reach::All, |it| it.black_out(&[], 20.0)),
    fault("all brokers and servers down", Reach::All, |it| {
        it.black_out(&Vec::from_iter(it.rig.servers()), 1.0)
    }),
];

enum Role {
    Leader,
    Coordinator,
}

pub struct Scene<'a> {
    pub rig: &'a Rig,
    pub mirror: &'a Supervised,
    /// Chooses the worker and the gateway. Two faults at once have different sides.
    pub side: usize,
    pub random: StdRng,
}

impl<'a> Scene<'a> {
    fn worker(&self) -> &'a Server {
        &self.rig.workers[self.side % self.rig.workers.len()]
    }

    fn gateway(&self) -> &'a Server {
        &self.rig.gateways[self.side % self.rig.gateways.len()]
    }

    fn server(&mut self) -> &'a Server {
        if self.random.random() { self.worker() } else { self.gateway() }
    }

    fn hold(&mut self, longest_seconds: f64) {
        sleep(Duration::from_secs_f64(self.random.random_range(0.1..1.0) * longest_seconds));
    }

    fn kill(&mut self, process: &Supervised, seconds: f64) {
        process.stop(SIGKILL);
        self.hold(seconds);
        process.resume();
    }

    fn freeze(&mut self, server: &Server, seconds: f64) {
        server.process.signal(SIGSTOP);
        self.hold(seconds);
        server.process.signal(SIGCONT);
    }

    fn outlast_lanes(&mut self) {
        self.worker().process.signal(SIGSTOP);
        wait_until("a takeover", || self.rig.workers[1 - self.side].writes_lanes(LANES));
        self.hold(2.0);
        self.worker().process.signal(SIGCONT);
    }

    /// A worker that wakes mostly learns of its loss before it writes. Here only fencing can stop it.
    fn begin_late(&mut self) {
        let proxy = &self.rig.cluster().proxy;
        let before = proxy.held_transactions();
        proxy.trouble(&self.worker().process.name, Trouble::HeldTransactions, || {
            wait_until("a held transaction", || proxy.held_transactions() > before);
            // Its other lanes get this far too.
            sleep(Duration::from_secs(1));
            self.outlast_lanes();
        });
    }

    fn wipe(server: &Server) {
        server.process.stop(SIGKILL);
        server.disk.wipe();
        server.process.resume();
    }

    /// It is corrupted under a running process, which may meet that or not before it is stopped.
    fn corrupt(&mut self) {
        let server = self.server();
        server.process.excuse();
        server.disk.corrupt(&mut self.random);
        self.hold(3.0);
        self.kill(&server.process, 0.1);
    }

    fn fill_disk(&mut self) {
        let server = self.server();
        server.process.excuse();
        let revivals = server.process.revivals.load(SeqCst);
        let is_met = || server.process.revivals.load(SeqCst) > revivals;
        server.disk.fill(|| {
            // A view with enough free pages grows only from nothing.
            sleep(Duration::from_secs(3));
            if !is_met() {
                Self::wipe(server);
            }
            wait_until("the full disk to be met", is_met);
            self.hold(3.0);
        });
    }

    fn trouble(&mut self, trouble: Trouble, seconds: f64) {
        let name = &self.server().process.name;
        self.rig.cluster().proxy.trouble(name, trouble, || self.hold(seconds));
    }

    /// The worker must get on while it lasts.
    fn slow_down(&mut self) {
        let worker = self.worker();
        let applied = || worker.metric(r#"scrollgate_decided_changes_total{outcome="applied"}"#);
        self.rig.cluster().proxy.trouble(&worker.process.name, Trouble::SlowEndTxn, || {
            // The transactions under way end first.
            sleep(Duration::from_secs(3));
            let before = eventually("a worker's metrics", applied);
            wait_until("a slow worker's progress", || applied() > Some(before));
        });
    }

    fn hold_commits(&mut self) {
        let proxy = &self.rig.cluster().proxy;
        let enough = proxy.late_commits() + 4;
        proxy.trouble(&self.worker().process.name, Trouble::LateEndTxn, || {
            wait_until("late commits", || proxy.late_commits() >= enough);
        });
    }

    fn lose_markers(&mut self) {
        let Cluster { kafka, proxy, .. } = self.rig.cluster();
        let topics = ["positions", "receipts", "feed.ledger", "feed.churn"];
        let count = self.random.random_range(1..=topics.len());
        let topics = topics.sample(&mut self.random, count).map(|topic| kafka.name(topic));
        proxy.lose_markers(topics.collect(), || self.hold(6.0));
    }

    /// Gives a broker, and what tells whether another has taken its role.
    fn broker(&mut self, role: Role) -> (u16, impl Fn() -> bool + use<'a>) {
        let kafka = &self.rig.cluster().kafka;
        let (topic, partition) = match (role, self.random.random()) {
            (Role::Leader, _) => (kafka.name("positions"), self.random.random_range(0..LANES)),
            (Role::Coordinator, true) => ("__transaction_state".into(), 0),
            (Role::Coordinator, false) => ("__consumer_offsets".into(), 0),
        };
        let leader = move || kafka.leader(&topic, partition);
        let broker = eventually("a leader", &leader);
        (broker, move || leader().is_some_and(|now| now != broker))
    }

    fn kill_broker(&mut self, role: Role) {
        let ((broker, _), brokers) = (self.broker(role), &self.rig.cluster().brokers);
        brokers.stop_one(broker, SIGKILL);
        brokers.resume();
    }

    fn depose(&mut self, role: Role) {
        let ((broker, is_deposed), brokers) = (self.broker(role), &self.rig.cluster().brokers);
        brokers.signal(broker, SIGSTOP);
        wait_until("a new leader", is_deposed);
        self.hold(4.0);
        brokers.signal(broker, SIGCONT);
    }

    fn roll_servers(&mut self) {
        for server in self.rig.servers() {
            server.process.stop(SIGTERM);
            server.is_rolling.store(true, SeqCst);
            server.process.resume();
            server.wait_until_ready();
            server.is_rolling.store(false, SeqCst);
        }
    }

    fn roll_brokers(&mut self) {
        let brokers = &self.rig.cluster().brokers;
        for broker in 0..BROKERS {
            wait_until("the replicas", || self.rig.brokers_are_in_sync());
            brokers.stop_one(broker, SIGTERM);
            brokers.resume();
        }
    }

    fn black_out(&mut self, servers: &[&Server], seconds: f64) {
        let brokers = &self.rig.cluster().brokers;
        brokers.kill();
        servers.iter().for_each(|server| server.process.stop(SIGKILL));
        self.hold(seconds);
        for server in servers {
            // It gives up on Kafka after 30 s.
            server.process.excuse();
            server.process.resume();
        }
        brokers.resume();
    }
}
