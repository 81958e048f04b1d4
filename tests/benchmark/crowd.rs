//! The `crowd` part: how a tenant is affected by the load of other tenants, and by the loss of a
//! worker.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant},
};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Mock, Node, Signal, wait_until};
use serde_json::json;

use crate::{
    deployment::{
        BULK_TENANT, Deployment, LANES, NEIGHBOUR_TENANT, in_parallel, object, start_node,
    },
    measure::Delays,
};

pub fn run(broker: &Broker) {
    let Deployment { kafka, worker, gateway } = &Deployment::start(broker);
    println!("beside a backfill{}", delays_during_backfill(worker, gateway));
    println!("change to hint   {}", hint_delays(worker, gateway));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let victim = start_node(|serve| kafka.configure(serve, "ingest"));
        let seconds = takeover_time(worker, &victim, signal).as_secs_f64();
        println!("takeover         {seconds:>9.1} s after {signal}");
    }
}

/// Measures the time from one tenant's write until its stream has the change, while a million
/// objects are backfilled for another tenant in the same lane.
fn delays_during_backfill(worker: &Node, gateway: &Node) -> Delays {
    const OBJECTS_PER_REQUEST: u32 = 10_000;
    let [bulk_query, neighbour_query] = [BULK_TENANT, NEIGHBOUR_TENANT]
        .map(|name| format!("tenant={name}&collection=things&format=objects"));
    let key = gateway.new_key(NEIGHBOUR_TENANT);
    let mut stream = gateway.feed(&key, "/things").header("prefer", "stream").open();
    let send_backfill_request = |number: u32| {
        let body: String = (number * OBJECTS_PER_REQUEST..(number + 1) * OBJECTS_PER_REQUEST)
            .map(object)
            .collect();
        let post = || worker.ingest(&format!("{bulk_query}&mode=backfill"), body.clone());
        // A worker responds with 429 while the lane is too far behind, so retry until it accepts.
        while post().header("prefer", "respond-async").reply().status == 429 {}
    };
    let delays = thread::scope(|scope| {
        let backfill = scope
            .spawn(|| in_parallel(8, 0..1_000_000 / OBJECTS_PER_REQUEST, send_backfill_request));
        let rounds = (0..).take_while(|_| !backfill.is_finished()).map(|round| {
            thread::sleep(Delays::PAUSE);
            let started = Instant::now();
            worker.ingest(&neighbour_query, object(round)).expect(200);
            assert_eq!(stream.next_changes()[0]["sequence"], round + 1);
            started.elapsed()
        });
        rounds.collect()
    });
    let feeds = || gateway.admin(Method::GET, "/tenants/bulk/feed").expect(200).json();
    wait_until("the backfill", || feeds()["feeds"][0]["count"] == 1_000_000);
    Delays::new(delays)
}

/// Measures the time from a write until its tenant receives a hint. There are 10,000 tenants with
/// an endpoint each, and every 100 ms one request writes a change for 100 of them.
fn hint_delays(worker: &Node, gateway: &Node) -> Delays {
    const ENDPOINTS: u32 = 10_000;
    const SECONDS: u32 = 20;
    const TICK: Duration = Duration::from_millis(100);
    let receiver = Mock::always(204);
    in_parallel(32, 0..ENDPOINTS, |tenant| {
        let add = gateway.admin(Method::POST, &format!("/tenants/{tenant}/hints"));
        add.json(&json!({ "url": receiver.url(&format!("/{tenant}")) })).expect(201);
    });
    // Each new endpoint is sent one initial request. Wait for those before measuring.
    receiver.request(ENDPOINTS as usize - 1);

    // The tenants are chosen at random, so some are written twice within a second. The second hint
    // is then delayed, because an endpoint is sent at most one hint per second.
    let started = Instant::now();
    // For each change, the path of its tenant's endpoint and the time at which it was sent.
    let changes = parking_lot::Mutex::new(Vec::new());
    in_parallel(16, 0..SECONDS * 10, |tick| {
        thread::sleep((started + TICK * tick).saturating_duration_since(Instant::now()));
        let tenants = [(); 100].map(|()| rand::random_range(0..ENDPOINTS));
        let body = tenants.map(|tenant| json!({ "tenant": tenant, "object": { "id": tick } }));
        let posted = Instant::now();
        worker.ingest("collection=things", json!(body[..]).to_string()).expect(200);
        changes.lock().extend(tenants.map(|tenant| (format!("/{tenant}"), posted)));
    });
    let changes = changes.into_inner();
    Delays::new(scrollgate_harness::eventually("every hint", || {
        let mut arrivals = HashMap::<_, Vec<_>>::new();
        for hint in receiver.received() {
            arrivals.entry(hint.uri.to_string()).or_default().push(hint.at);
        }
        // A change's hint is the first one to reach its endpoint after the change was sent.
        let delay = |(path, posted): &(String, Instant)| {
            arrivals[path].iter().find_map(|at| at.checked_duration_since(*posted))
        };
        changes.iter().map(delay).collect()
    }))
}

/// Sends `signal` to one of two workers, and returns the time until the other worker has decided a
/// change in every lane.
fn takeover_time(survivor: &Node, victim: &Node, signal: Signal) -> Duration {
    let owns_half = |node: &Node| node.metric("scrollgate_writer_lanes") == f64::from(LANES / 2);
    wait_until("the lanes to be shared", || owns_half(survivor) && owns_half(victim));
    // 200 tenants are enough to have at least one in every lane.
    let every_lane = (0..200).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    let body = json!(every_lane.collect::<Vec<_>>()).to_string();
    let started = Instant::now();
    victim.signal(signal);
    if signal != Signal::SIGSTOP {
        victim.wait();
    }
    wait_until("a decision", || {
        survivor.ingest("collection=things", body.clone()).reply().status == 200
    });
    started.elapsed()
}
