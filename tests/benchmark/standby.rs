//! The `standby` part: how much of the data each of four workers stores, and how long a standby takes
//! to continue for a worker that has stopped.

use std::{sync::Arc, thread, time::Instant};

use scrollgate_harness::{Broker, Call, Node, Signal, wait_until};
use serde_json::json;

use crate::deployment::{BATCH_SIZE, Deployment, LANES, start_node};

const WORKERS: u32 = 4;
const OBJECTS: u32 = 1_000_000;
const TENANTS: u32 = 10_000;
const MIB: f64 = 1024.0 * 1024.0;

pub fn run(broker: &Broker) {
    let deployment = Deployment::start(broker);
    deployment.write_batches(0..OBJECTS / BATCH_SIZE, |id| (id / (OBJECTS / TENANTS)).to_string());
    let Deployment { kafka, worker, .. } = deployment;
    let used_mib = |node: &Node| node.metric("scrollgate_view_used_bytes") / MIB;
    let alone = steady(|| used_mib(&worker));
    println!("one worker       {alone:>9.0} MiB for {OBJECTS} objects");

    let mut workers = vec![worker];
    workers
        .extend((1..WORKERS).map(|_| start_node(|serve| kafka.configure(serve, "ingest")).into()));
    wait_until_even(&workers);
    for node in &workers {
        let used = steady(|| used_mib(node));
        let file = node.data_dir().join("view.cache/data.mdb").metadata().unwrap().len() as f64;
        let share = used / alone;
        println!(
            "one of four      {used:>9.0} MiB, {share:.2} x all; its file has {:.0} MiB",
            file / MIB
        );
    }

    // 200 tenants are enough to have at least one in every lane.
    let every_lane = (0..200).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    let body = json!(every_lane.collect::<Vec<_>>()).to_string();
    // The first victim is the leader, whose loss also needs a new one.
    for (victim, signal) in
        [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGTERM].into_iter().enumerate()
    {
        let started = Instant::now();
        workers[victim].signal(signal);
        if signal != Signal::SIGSTOP {
            workers[victim].wait();
        }
        wait_until("a decision in every lane", || {
            workers[3].ingest("collection=things", body.clone()).reply().status == 200
        });
        println!("takeover         {:>9.1} s after {signal}", started.elapsed().as_secs_f64());
        match signal {
            Signal::SIGSTOP => workers[victim].signal(Signal::SIGCONT),
            _ => workers[victim].resume(),
        }
        wait_until_even(&workers);
    }
}

fn wait_until_even(workers: &[Arc<Node>]) {
    let share = f64::from(LANES / WORKERS);
    let has_share = |node: &Arc<Node>| {
        ["scrollgate_writer_lanes", "scrollgate_standby_warm"].map(|name| node.metric(name))
            == [share; 2]
    };
    wait_until("the lanes to be shared", || workers.iter().all(has_share));
}

/// Returns a value once it has stopped changing. The view's size is measured once a second.
fn steady(measure: impl Fn() -> f64) -> f64 {
    loop {
        let before = measure();
        thread::sleep(std::time::Duration::from_secs(2));
        if measure() == before {
            return before;
        }
    }
}
