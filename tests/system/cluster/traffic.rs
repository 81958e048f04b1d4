//! For each tenant, a writer and a reader that alternate between the nodes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::blocking::RequestBuilder;
use scrollgate_harness::{Call, Node, Replica, Reply, eventually, wait_until};

use super::model::Model;

pub struct Tenant {
    /// Also seeds its traffic.
    number: u64,
    pub key: String,
    model: Mutex<Model>,
    /// The last request whose outcome its reader has verified.
    verified: AtomicUsize,
}

/// Tries the nodes in turn until one answers 200. Being unavailable is the only excuse.
fn persist<'a>(
    nodes: &mut impl Iterator<Item = &'a Node>,
    request: impl Fn(&Node) -> RequestBuilder,
) -> Reply {
    eventually("an answer", || {
        let reply = request(nodes.next()?).try_reply().ok()?;
        (![202, 503].contains(&reply.status)).then(|| reply.expect(200))
    })
}

impl Tenant {
    pub fn new(number: u64, gateway: &Node) -> Self {
        let key = gateway.new_key(&number.to_string());
        Self { number, key, model: Model::new().into(), verified: 0.into() }
    }

    pub fn write(&self, workers: &[Node], stop: &AtomicBool) {
        let (mut random, mut workers) =
            (StdRng::seed_from_u64(self.number), workers.iter().cycle());
        let (query, mut sent) = (format!("tenant={}&collection=users", self.number), Vec::new());
        while !stop.load(SeqCst) {
            sent.push(self.model.lock().next_request(&mut random).to_string());
            persist(&mut workers, |worker| worker.ingest(&query, sent[sent.len() - 1].clone()));
            self.model.lock().answered = sent.len();
            if random.random_bool(0.2) {
                let old = &sent[random.random_range(0..sent.len())];
                let repeated = persist(&mut workers, |worker| worker.ingest(&query, old.clone()));
                assert_eq!(repeated.json()["applied"], 0, "a repeated request took effect");
            }
        }
    }

    pub fn read(&self, gateways: &[Node], stop: &AtomicBool) {
        let mut replica = Replica::default();
        while !stop.load(SeqCst) {
            self.verify(&mut replica, gateways);
        }
    }

    /// Reads to the next checkpoint, which must stand at a whole request, and not before one that
    /// was answered when the page was asked for.
    pub fn verify(&self, replica: &mut Replica, gateways: &[Node]) {
        let mut gateways = gateways.iter().cycle().skip(replica.changes_read as usize % 2);
        loop {
            let earliest = self.model.lock().answered.max(self.verified.load(SeqCst));
            let path = format!("/users?cursor={}&limit={}", replica.cursor, 3 + 20 * self.number);
            let read = |gateway: &Node| gateway.feed(&self.key, &path).header("prefer", "wait=1");
            if replica.apply(&persist(&mut gateways, read).lines()) {
                let found = self.model.lock().find(earliest, &replica.objects);
                let wrong = || panic!("tenant {} at request {earliest}: {replica:?}", self.number);
                self.verified.fetch_max(found.unwrap_or_else(wrong), SeqCst);
                return;
            }
        }
    }
}

/// Waits until every tenant has written some more, and has verified it.
pub fn wait_for_progress(tenants: &[Tenant]) {
    let goals: Vec<_> = tenants.iter().map(|tenant| tenant.model.lock().answered + 5).collect();
    for (tenant, goal) in tenants.iter().zip(goals) {
        wait_until("a tenant's progress", || tenant.verified.load(SeqCst) >= goal);
    }
}

/// Sets the flag when dropped, so that a failing test ends its threads too.
pub struct StopOnDrop<'a>(pub &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
