//! What tenants feel of each other.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use reqwest::Method;
use scrollgate_harness::{Call, Mock, Node, wait_until};
use serde_json::json;

use crate::{Delays, object};

/// Calls `job` with each number below `count`, from so many threads.
fn in_parallel(threads: usize, count: u32, job: impl Fn(u32) + Sync) {
    let next = AtomicU32::new(0);
    let numbers =
        || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&it| it < count);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(|| numbers().for_each(&job))));
}

/// From a POST to the stream, while a million objects are backfilled into the same lane.
pub fn neighbour(worker: &Node, gateway: &Node) -> Delays {
    const BODY: u32 = 10_000;
    // Kafka's Java client puts both on the same of 12 partitions.
    const TENANTS: [&str; 2] = ["bulk", "neighbour-14"];
    let [bulk, own] = TENANTS.map(|name| format!("tenant={name}&collection=things&format=objects"));
    let key = gateway.new_key(TENANTS[1]);
    let mut stream = gateway.feed(&key, "/things").header("prefer", "stream").open();
    let backfill = |part: u32| {
        let body: String = (part * BODY..(part + 1) * BODY).map(object).collect();
        let post = || worker.ingest(&format!("{bulk}&mode=backfill"), body.clone());
        while post().header("prefer", "respond-async").reply().status == 429 {}
    };
    let delays = thread::scope(|scope| {
        let backfill = scope.spawn(|| in_parallel(8, 1_000_000 / BODY, backfill));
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
pub fn hints(worker: &Node, gateway: &Node) -> Delays {
    const ENDPOINTS: u32 = 10_000;
    const SECONDS: u32 = 20;
    const TICK: Duration = Duration::from_millis(100);
    let receiver = Mock::always(204);
    in_parallel(32, ENDPOINTS, |tenant| {
        let add = gateway.admin(Method::POST, &format!("/tenants/{tenant}/hints"));
        add.json(&json!({ "url": receiver.url(&format!("/{tenant}")) })).expect(201);
    });
    receiver.request(ENDPOINTS as usize - 1);

    // The tenants are drawn with repeats, so some hints must wait out their endpoint's second.
    let (started, changes) = (Instant::now(), parking_lot::Mutex::new(Vec::new()));
    in_parallel(16, SECONDS * 10, |tick| {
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
