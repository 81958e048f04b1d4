//! Faults of the machines: their power, clocks and disks, and the database's server.

use std::{fs, process::Command, thread::sleep, time::Duration};

use rand::{RngExt, seq::IndexedRandom};
use scrollgate_harness::{
    Process,
    Signal::{SIGKILL, SIGTERM},
    wait_until,
};

use super::{BrokerRole, Injector};
use crate::{clients::POSTGRES_MIRROR, deployment::Topology};

impl Injector<'_> {
    /// Stops a server, undoes its unsynced writes, and starts it with a new boot id. Sometimes the power
    /// fails just after a graceful shutdown, when the server has marked its cache as safe to keep.
    pub(super) fn cut_power(&mut self) {
        let server = self.random_server();
        server.host.record_writes();
        self.sleep_up_to(1.0);
        server.process.stop(if self.random.random_bool(0.25) { SIGTERM } else { SIGKILL });
        server.host.lose_power(&server.disk.data_directory(), &mut self.random);
        server.process.start_again();
    }

    /// Sets a server's wall clock forward or back, and later corrects it.
    pub(super) fn shift_clock(&mut self) {
        let is_worker =
            self.deployment.topology == Topology::Embedded || self.random.random_bool(0.5);
        let server = if is_worker { self.worker() } else { self.gateway() };
        // Kafka refuses records that are more than an hour ahead.
        let seconds = *[-3_600, -45, 3_000].choose(&mut self.random).unwrap();
        server.host.with_clock_offset(seconds, || self.sleep_up_to(9.0));
    }

    /// Damages the snapshots, and starts a gateway without its view. Repeats that until the gateway has
    /// met one of the damaged snapshots.
    pub(super) fn damage_snapshots(&mut self) {
        let store = self.deployment.snapshots.as_ref();
        let store = store.expect("this fault needs CAMPAIGN_WORKLOADS=all");
        let gateway = self.gateway();
        wait_until("a damaged snapshot to be ignored", || {
            wait_until("a snapshot", || !store.manifests().is_empty());
            gateway.process.stop(SIGKILL);
            store.damage(&mut self.random);
            gateway.disk.delete_view();
            gateway.process.start_again();
            gateway.wait_until_ready();
            let was_ignored = gateway.process.log().contains("it is damaged");
            if !was_ignored {
                // Leave time for the gateway to save new snapshots.
                sleep(Duration::from_secs(2));
            }
            was_ignored
        });
    }

    /// Kills a leader, and starts it without any of its partitions. It keeps the cluster's metadata,
    /// because it is a controller too, and a controller that forgets its votes can break the quorum.
    pub(super) fn wipe_broker_disk(&mut self) {
        const KEPT: [&str; 3] = ["meta.properties", "bootstrap.checkpoint", "__cluster_metadata-0"];
        let (broker, is_replaced) = self.find_broker(BrokerRole::Leader);
        let brokers = &self.deployment.cluster().brokers;
        brokers.stop_one(broker, SIGKILL);
        for entry in fs::read_dir(brokers.data_dir(broker)).unwrap() {
            let path = entry.unwrap().path();
            if !KEPT.iter().any(|name| path.ends_with(name)) {
                let removed =
                    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
                removed.unwrap();
            }
        }
        wait_until("a new leader", is_replaced);
        brokers.resume();
    }

    /// Makes a leader's writes fail as on a full disk, by limiting the size of that process's files to one
    /// byte. Kafka then exits, and is started again without the limit.
    pub(super) fn fill_broker_disk(&mut self) {
        let (broker, _) = self.find_broker(BrokerRole::Leader);
        let brokers = &self.deployment.cluster().brokers;
        let id = brokers.id(broker).to_string();
        Process::run(Command::new("prlimit").args(["--pid", &id, "--fsize=1"])).success();
        let command_line = format!("/proc/{id}/cmdline");
        wait_until("a broker to exit", || fs::read(&command_line).unwrap_or_default().is_empty());
        brokers.resume();
    }

    /// Stops PostgreSQL without a checkpoint, so that it has to recover from its WAL.
    pub(super) fn crash_postgres(&mut self) {
        let server = &self.sources().postgres;
        server.crash();
        self.sleep_up_to(3.0);
        server.restart();
    }

    /// Promotes a copy of PostgreSQL that lacks the latest commits, as an asynchronous standby does.
    pub(super) fn fail_postgres_over(&mut self) {
        let sources = self.sources();
        sources.expect_lost_commits();
        // The mirror may connect to the copy while that is still read-only.
        self.consumers.process(POSTGRES_MIRROR).allow_failures();
        sources.postgres.back_up();
        // The source retries every second, and must reconnect to publish what will be lost.
        sleep(Duration::from_millis(1_500));
        self.sleep_up_to(2.0);
        sources.postgres.restore(true);
    }
}
