//! The fault that restores the log from a backup of its disks, while the nodes keep their caches.
//!
//! A restore loses acknowledged changes by design, and the model cannot take changes back. So the
//! tenants' writers pause, and the changes that get lost belong to tenants of this module's own. The
//! checker then requires that all other readers continue from their cursors.

use std::{fs, path::Path, process::Command, thread::sleep, time::Duration};

use rand::RngExt;
use reqwest::Method;
use scrollgate_harness::{
    Call, Process, Reply,
    Signal::{SIGCONT, SIGKILL, SIGSTOP},
    eventually, wait_until,
};
use serde_json::json;
use tempfile::TempDir;

use super::Injector;
use crate::deployment::{BROKERS, Deployment, LANES, Topology};

/// One tenant in each lane.
const TENANTS: [&str; LANES] = ["restore-3", "restore-1", "restore-2", "restore-0"];

/// A cursor of one of [`TENANTS`], for the ledger.
pub struct Position {
    tenant: &'static str,
    cursor: String,
}

impl Position {
    /// Reads from here, on the first gateway that does not answer 503.
    fn read(&self, deployment: &Deployment) -> Reply {
        let path = format!("/admin/tenants/{}/feed/ledger?cursor={}", self.tenant, self.cursor);
        eventually("a gateway's answer", || {
            deployment.gateways.iter().find_map(|gateway| {
                let reply = gateway.private_request(Method::GET, &path).try_reply();
                reply.ok().filter(|reply| reply.status != 503)
            })
        })
    }
}

/// Returns a finding for each of these cursors that does not get 410.
pub fn unexpired(lost: &[Position], deployment: &Deployment) -> Vec<String> {
    let findings = lost.iter().filter_map(|position| {
        let status = position.read(deployment).status;
        (status != 410)
            .then(|| format!("restore: a lost cursor got {status} ({})", position.tenant))
    });
    findings.collect()
}

/// Writes an object with this id for each of [`TENANTS`], and returns the positions after it. By then,
/// every lane has also decided all earlier requests.
fn write_to_every_lane(deployment: &Deployment, id: &str) -> [Position; LANES] {
    let change = |tenant: &str| json!({ "tenant": tenant, "version": 1, "object": { "id": id } });
    let changes = TENANTS.map(change);
    wait_until("a write to every lane", || {
        let request =
            deployment.workers[0].private_request(Method::POST, "/ingest?collection=ledger");
        request.json(&changes).try_reply().is_ok_and(|reply| reply.status == 200)
    });
    TENANTS.map(|tenant| {
        let checkpoint = Position { tenant, cursor: "now".into() }.read(deployment).expect(200);
        Position { tenant, cursor: checkpoint.json()["cursor"].as_str().unwrap().into() }
    })
}

fn copy(from: &Path, to: &Path) {
    Process::run(Command::new("cp").arg("-a").args([from, to])).success();
}

/// Copies the log's files while all processes that write them are suspended.
fn back_up(deployment: &Deployment, backup: &Path) {
    // A thread that is in the middle of a write stops only after it.
    let wait_for_threads = || sleep(Duration::from_millis(100));
    if deployment.topology == Topology::Embedded {
        let node = &deployment.workers[0];
        node.process.signal(SIGSTOP);
        wait_for_threads();
        fs::copy(node.disk.data_directory().join("log/data.mdb"), backup.join("data.mdb")).unwrap();
        node.process.signal(SIGCONT);
        return;
    }
    let brokers = &deployment.cluster().brokers;
    (0..BROKERS).for_each(|broker| brokers.signal(broker, SIGSTOP));
    wait_for_threads();
    for broker in 0..BROKERS {
        copy(&brokers.data_dir(broker), &backup.join(broker.to_string()));
    }
    (0..BROKERS).for_each(|broker| brokers.signal(broker, SIGCONT));
}

/// Kills all processes, puts the copy from [`back_up`] in the log's place, and starts them again.
fn restore(deployment: &Deployment, backup: &Path) {
    deployment.servers().for_each(|server| server.process.stop(SIGKILL));
    if deployment.topology == Topology::Embedded {
        let log = deployment.workers[0].disk.data_directory().join("log/data.mdb");
        fs::copy(backup.join("data.mdb"), log).unwrap();
    } else {
        let brokers = &deployment.cluster().brokers;
        brokers.kill();
        for broker in 0..BROKERS {
            fs::remove_dir_all(brokers.data_dir(broker)).unwrap();
            fs::rename(backup.join(broker.to_string()), brokers.data_dir(broker)).unwrap();
        }
        brokers.resume();
    }
    deployment.servers().for_each(|server| server.process.start_again());
}

impl Injector<'_> {
    pub(super) fn restore_log(&mut self) {
        let deployment = self.deployment;
        let round: u32 = self.random.random();
        let backup = TempDir::new().unwrap();
        let mut kept = Vec::new();
        let pause = self.flags.write_gate.write();
        self.sources().during_restore(deployment, || {
            kept.extend(write_to_every_lane(deployment, &format!("kept-{round}")));
            back_up(deployment, backup.path());
            let lost = write_to_every_lane(deployment, &format!("lost-{round}"));
            self.lost_positions.lock().extend(lost);
            // Leave time for the PostgreSQL source to confirm changes that will be lost.
            sleep(Duration::from_millis(1_500));
            restore(deployment, backup.path());
        });
        drop(pause);

        let id = format!("new-{round}");
        write_to_every_lane(deployment, &id);
        for position in kept {
            let lines = position.read(deployment).expect(200).lines();
            let ids = Vec::from_iter(lines.iter().filter_map(|line| line["object_id"].as_str()));
            assert_eq!(ids, [id.as_str()], "restore: wrong changes for {}", position.tenant);
        }
    }
}
