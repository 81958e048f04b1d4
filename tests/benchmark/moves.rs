//! The `move` part: for how long writes stop while a deployment moves to another number of lanes.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{Broker, Kafka, Node, Replica};

use crate::{
    deployment::{BATCH_SIZE, Deployment, batch_ids, object, post_batch},
    measure::{elapsed_seconds, is_short, print_result},
};

const OBJECTS_PER_TENANT: u32 = 100;
/// The load is one batch of updates in each interval, or as fast as the old deployment answers.
const BATCH_INTERVAL: Duration = Duration::from_millis(500);
/// Ends the load after an hour, even if the move has failed.
const MAX_LOAD_BATCHES: u32 = 7_200;

fn tenant_of(id: u32) -> String {
    (id / OBJECTS_PER_TENANT).to_string()
}

/// Returns the updates of one batch. `version` also chooses the batch, among the first `batches`.
fn updates(version: u32, batches: u32) -> String {
    let line = |id| {
        format!(r#"{{"tenant":"{}","version":{version},"object":{}}}"#, tenant_of(id), object(id))
            + "\n"
    };
    batch_ids(version % batches).map(line).collect()
}

/// Runs a command without the harness's timeout, and returns its duration.
fn seconds_of(mut command: Command) -> f64 {
    elapsed_seconds(|| {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    })
}

pub fn run(broker: &Broker) {
    let batches = if is_short() { 100 } else { 1_000 };
    let old = Deployment::start(broker);
    old.write_batches(0..batches, tenant_of);
    let key = old.gateway.new_key("0");
    let mut replica = Replica::bootstrap(&old.gateway, &key, "things");
    let kafka = Kafka::at(broker.address());
    let [worker, gateway] = ["ingest", "gateway"].map(|role| {
        Node::start(|serve| {
            serve.env_remove("SCROLLGATE_RETENTION_INTERVAL").env("SCROLLGATE_LANES", "16");
            kafka.configure(serve.arg("--await-import"), role);
        })
    });
    gateway.wait_until_unready("waiting for an import");
    let files = tempfile::tempdir().unwrap();
    let step = |node: &Node, arguments: &str| {
        let mut command = node.command(&Vec::from_iter(arguments.split(' ')));
        command.current_dir(files.path());
        seconds_of(command)
    };
    print_result("objects", f64::from(batches * BATCH_SIZE));

    let (is_stopped, version) = (AtomicBool::new(false), AtomicU32::new(1));
    let load_started = Instant::now();
    let paused_at = thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..MAX_LOAD_BATCHES).take_while(|_| !is_stopped.load(Relaxed)) {
                let started = Instant::now();
                post_batch(&old.worker, &updates(version.fetch_add(1, Relaxed) + 1, batches));
                thread::sleep(BATCH_INTERVAL.saturating_sub(started.elapsed()));
            }
        });
        print_result("seconds for the full export", step(&old.gateway, "export 1"));
        print_result("seconds for the full import", step(&gateway, "import 1 --keep-waiting"));
        for (file, previous) in [(2, 1), (3, 2)] {
            step(&old.gateway, &format!("export {file} --since {previous}"));
            step(&gateway, &format!("import {file} --keep-waiting"));
        }
        is_stopped.store(true, Relaxed);
        Instant::now()
    });
    let changes = (version.load(Relaxed) - 1) * BATCH_SIZE;
    let load_seconds = (paused_at - load_started).as_secs_f64();
    print_result("changes/s during the move", f64::from(changes) / load_seconds);

    step(&old.gateway, "export 4 --since 3");
    step(&gateway, "import 4");
    worker.wait_until_ready();
    // This version updates the replica's tenant.
    post_batch(&worker, &updates(batches * MAX_LOAD_BATCHES, batches));
    print_result("seconds without writes", paused_at.elapsed().as_secs_f64()).target_at_most(10.0);

    let read_before = replica.changes_read;
    replica.sync(&gateway, &key, "things");
    assert!(replica.changes_read - read_before >= u64::from(OBJECTS_PER_TENANT));
}
