//! What tenants feel of each other, and of a worker that fails.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant},
};

use reqwest::Method;
use scrollgate_harness::{Broker, Call, Mock, Node, Signal, wait_until};
use serde_json::json;

use crate::{
    copies,
    deployment::{Deployment, LANES, NEIGHBOURS, in_parallel, node, object},
    figures::Delays,
};

pub fn measure(broker: &Broker) {
    let Deployment { kafka, worker, gateway } = &Deployment::on(broker);
    println!("beside a backfill{}", neighbour(worker, gateway));
    copies::measure(gateway);
    println!("change to hint   {}", hints(worker, gateway));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let victim = node(|serve| kafka.configure(serve, "ingest"));
        let seconds = takeover(worker, &victim, signal).as_secs_f64();
        println!("takeover         {seconds:>9.1} s after {signal}");
    }
}

/// From a POST to the stream, while a million objects are backfilled into the same lane.
fn neighbour(worker: &Node, gateway: &Node) -> Delays {
    const BODY: u32 = 10_000;
    let [bulk, own] =
        NEIGHBOURS.map(|name| format!("tenant={name}&collection=things&format=objects"));
    let key = gateway.new_key(NEIGHBOURS[1]);
    let mut stream = gateway.feed(&key, "/things").header("prefer", "stream").open();
    let backfill = |part: u32| {
        let body: String = (part * BODY..(part + 1) * BODY).map(object).collect();
        let post = || worker.ingest(&format!("{bulk}&mode=backfill"), body.clone());
        while post().header("prefer", "respond-async").reply().status == 429 {}
    };
    let delays = thread::scope(|scope| {
        let backfill = scope.spawn(|| in_parallel(8, 0..1_000_000 / BODY, backfill));
        let rounds = (0..).take_while(|_| !backfill.is_finished()).map(|round| {
            thread::sleep(Delays::IDLE);
            let started = Instant::now();
            worker.ingest(&own, object(round)).expect(200);
            assert_eq!(stream.next_changes()[0]["sequence"], round + 1);
            started.elapsed()
        });
        rounds.collect()
    });
    let feeds = || gateway.admin(Method::GET, "/tenants/bulk/feed").expect(200).json();
    wait_until("the backfill", || feeds()["feeds"][0]["count"] == 1_000_000);
    Delays::sorted(delays)
}

/// From a POST to its hint, with 10,000 tenants that have an endpoint, of which 1,000 change a second.
fn hints(worker: &Node, gateway: &Node) -> Delays {
    const ENDPOINTS: u32 = 10_000;
    const SECONDS: u32 = 20;
    const TICK: Duration = Duration::from_millis(100);
    let receiver = Mock::always(204);
    in_parallel(32, 0..ENDPOINTS, |tenant| {
        let add = gateway.admin(Method::POST, &format!("/tenants/{tenant}/hints"));
        add.json(&json!({ "url": receiver.url(&format!("/{tenant}")) })).expect(201);
    });
    receiver.request(ENDPOINTS as usize - 1);

    // The tenants are drawn with repeats, so some hints must wait out their endpoint's second.
    let (started, changes) = (Instant::now(), parking_lot::Mutex::new(Vec::new()));
    in_parallel(16, 0..SECONDS * 10, |tick| {
        thread::sleep((started + TICK * tick).saturating_duration_since(Instant::now()));
        let tenants = [(); 100].map(|()| rand::random_range(0..ENDPOINTS));
        let body = tenants.map(|tenant| json!({ "tenant": tenant, "object": { "id": tick } }));
        let posted = Instant::now();
        worker.ingest("collection=things", json!(body[..]).to_string()).expect(200);
        changes.lock().extend(tenants.map(|tenant| (format!("/{tenant}"), posted)));
    });
    let changes = changes.into_inner();
    Delays::sorted(scrollgate_harness::eventually("every hint", || {
        let mut arrivals = HashMap::<_, Vec<_>>::new();
        for hint in receiver.received() {
            arrivals.entry(hint.uri.to_string()).or_default().push(hint.at);
        }
        let delay = |(path, posted): &(String, Instant)| {
            arrivals[path].iter().find_map(|at| at.checked_duration_since(*posted))
        };
        changes.iter().map(delay).collect()
    }))
}

/// From the signal until the survivor has decided a change in every lane.
fn takeover(survivor: &Node, victim: &Node, signal: Signal) -> Duration {
    let has_half = |node: &Node| node.metric("scrollgate_writer_lanes") == f64::from(LANES / 2);
    wait_until("the lanes to be shared", || has_half(survivor) && has_half(victim));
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
