//! Changes a second, in and out.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use futures_util::future::join_all;
use scrollgate_harness::{Call, Node};

use crate::object;

const TENANTS: u32 = 100;
const BATCH: u32 = 1_000;
/// The first of each tenant's batches warms the broker up, and is not timed.
const BATCHES: u32 = 6;
const CONNECTIONS: usize = 16;
const BOOTSTRAPS: usize = 64;

fn tenant(number: u32) -> String {
    format!("tenant-{number}")
}

/// Versioned writes, from the first request until the gateway has them all.
pub fn ingest(worker: &Node, gateway: &Node) -> f64 {
    let body = |(batch, number): (u32, u32)| {
        let ids = (0..BATCH).map(|index| (batch * TENANTS + number) * BATCH + index);
        let line = |id| format!("{{\"version\":1,\"object\":{}}}\n", object(id));
        (format!("collection=things&tenant={}", tenant(number)), ids.map(line).collect::<String>())
    };
    let requests = (0..BATCHES).flat_map(|batch| (0..TENANTS).map(move |number| (batch, number)));
    let requests: Vec<_> = requests.map(body).collect();
    let send = |requests: &[(String, String)]| {
        let next = AtomicUsize::new(0);
        let connection = || {
            while let Some((query, body)) = requests.get(next.fetch_add(1, Relaxed)) {
                assert_eq!(worker.ingest(query, body.clone()).expect(200).json()["applied"], BATCH);
            }
        };
        thread::scope(|scope| (0..CONNECTIONS).for_each(|_| _ = scope.spawn(connection)));
        // This waits for every lane.
        gateway.admin(reqwest::Method::GET, "/tenants").expect(200);
    };
    let (warm_up, timed) = requests.split_at(TENANTS as usize);
    send(warm_up);
    let started = Instant::now();
    send(timed);
    timed.len() as f64 * f64::from(BATCH) / started.elapsed().as_secs_f64()
}

/// Each connection bootstraps one tenant after another, in pages of 1,000.
#[tokio::main(flavor = "current_thread")]
async fn bootstrap(url: &str, keys: &[String]) {
    let client = reqwest::Client::builder().no_proxy().no_zstd().build().unwrap();
    let connection = async |first: usize| {
        for key in keys.iter().cycle().skip(first * 7).take(BOOTSTRAPS) {
            let (mut next, mut lines) = (Some(String::new()), 0);
            while let Some(query) = next {
                let request = client.get(format!("{url}/feed/things{query}")).bearer_auth(key);
                let mut page = request.send().await.unwrap().error_for_status().unwrap();
                let link = page.headers().get("link").map(|link| link.to_str().unwrap());
                next = link.map(|link| link[1..link.find('>').unwrap()].to_owned());
                while let Some(chunk) = page.chunk().await.unwrap() {
                    lines += memchr::memchr_iter(b'\n', &chunk).count();
                }
            }
            assert_eq!(lines, (BATCHES * BATCH) as usize + 1);
        }
    };
    join_all((0..CONNECTIONS).map(connection)).await;
}

pub fn pages(gateway: &Node) -> f64 {
    let keys: Vec<_> = (0..TENANTS).map(|number| gateway.new_key(&tenant(number))).collect();
    let started = Instant::now();
    bootstrap(&gateway.public_url(), &keys);
    (CONNECTIONS * BOOTSTRAPS) as f64 * f64::from(BATCHES * BATCH) / started.elapsed().as_secs_f64()
}
