//! The `snapshots` part: the cold start of a gateway and of a worker, with snapshots and without.

use std::{env, fs, io::Write, path::Path, process::Command, thread, time::Duration};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Node, Signal};

use crate::{
    deployment::{BATCH_SIZE, Deployment, LANES},
    measure::{elapsed_seconds, is_short, print_comparison, print_result},
};

const OBJECTS_PER_TENANT: u32 = 100;

/// Waits for up to an hour, because the harness's timeout is too short for a large cold start.
fn wait_for(what: &str, condition: impl Fn() -> bool) {
    let is_met = |_| {
        thread::sleep(Duration::from_millis(50));
        condition()
    };
    assert!((0..72_000).any(is_met), "gave up waiting for {what}");
}

/// Returns a metric's sum, which is 0 until the node exports it.
fn metric(node: &Node, name: &str) -> f64 {
    let is_exported = node.private(Method::GET, "/metrics").reply().text().contains(name);
    if is_exported { node.metric(name) } else { 0.0 }
}

/// Returns how long a stopped node takes from an empty disk until all lanes are settled. Leaves it stopped.
fn cold_start_seconds(node: &Node, expected_snapshots: u32) -> f64 {
    // Earlier writes, such as those of the snapshots, must not compete for the disk.
    assert!(Command::new("sync").status().unwrap().success());
    fs::remove_dir_all(node.data_dir()).unwrap();
    let seconds = elapsed_seconds(|| {
        node.resume_without_waiting();
        let settled_lanes = || metric(node, "scrollgate_view_settled");
        wait_for("a cold start", || node.is_ready() && settled_lanes() == f64::from(LANES));
    });
    assert_eq!(node.metric("scrollgate_snapshots_loaded_total"), f64::from(expected_snapshots));
    node.stop(Signal::SIGTERM);
    seconds
}

/// Returns the total size of the files below `directory`.
fn file_bytes(directory: &Path) -> u64 {
    let size = |path: &Path| match path.is_dir() {
        true => file_bytes(path),
        false => path.metadata().unwrap().len(),
    };
    fs::read_dir(directory).unwrap().map(|entry| size(&entry.unwrap().path())).sum()
}

/// Replaces a stopped node's data with one file of the same size, and returns how long writing it takes.
/// Like a view, the file is not synced.
fn plain_write_seconds(node: &Node) -> f64 {
    let block = vec![1; 1 << 20];
    let blocks = file_bytes(&node.data_dir()) / block.len() as u64;
    fs::remove_dir_all(node.data_dir()).unwrap();
    let mut file = tempfile::tempfile().unwrap();
    elapsed_seconds(|| (0..blocks).for_each(|_| file.write_all(&block).unwrap()))
}

pub fn run(broker: &Broker) {
    let default = if is_short() { 2_000_000 } else { 10_000_000 };
    let objects: u32 = env::var("BENCH_OBJECTS").map_or(default, |count| count.parse().unwrap());
    let deployment = Deployment::start(broker);
    deployment.write_batches(0..objects / BATCH_SIZE, |id| (id / OBJECTS_PER_TENANT).to_string());
    let Deployment { worker, gateway, .. } = &deployment;
    for node in [worker, gateway] {
        node.stop(Signal::SIGTERM);
    }
    print_result("objects in the log", f64::from(objects));

    for (role, node) in [("gateway", gateway), ("worker", worker)] {
        let from_log = cold_start_seconds(node, 0);

        // No lane may be due again before all have been saved. A longer interval would delay the first.
        let interval = format!("{:.0}s", 60.0 + 2.0 * from_log);
        let store = tempfile::tempdir().unwrap();
        node.reconfigure(|serve| {
            serve.env("SCROLLGATE_SNAPSHOTS", format!("file://{}", store.path().display()));
            serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", interval);
        });
        node.resume_without_waiting();
        wait_for("the first upload", || fs::read_dir(&store).unwrap().next().is_some());
        let saved = || metric(node, "scrollgate_snapshots_saved_total");
        let saving = elapsed_seconds(|| wait_for("snapshots", || saved() >= f64::from(LANES)));
        node.stop(Signal::SIGTERM);
        print_result(&format!("seconds to save a {role}'s lanes"), saving);
        print_result(&format!("MB of a {role}'s snapshots"), file_bytes(store.path()) as f64 / 1e6);

        // With the default interval, the node saves nothing while it is being timed.
        node.reconfigure(|serve| _ = serve.env_remove("SCROLLGATE_SNAPSHOT_INTERVAL"));
        let from_snapshots = cold_start_seconds(node, LANES);
        let label = format!("objects/s in a {role}'s cold start");
        let [rate, baseline] = [from_snapshots, from_log].map(|time| f64::from(objects) / time);
        print_comparison(&label, rate, "without snapshots", baseline).target_at_least(5.0);
        let label = format!("seconds for a {role}'s cold start");
        print_comparison(&label, from_snapshots, "a plain write", plain_write_seconds(node));
    }
}
