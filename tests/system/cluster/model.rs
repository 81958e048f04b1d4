//! What a tenant's feed must hold, worked out without the product.

use std::collections::BTreeMap;

use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};

const IDS: u64 = 12;
/// How far back a version can come, so that many are repeated or late.
const DISORDER: u64 = 6;

pub type Objects = BTreeMap<String, Value>;

/// The highest version of each id wins, and a delete wins a tie: just how such pairs compare.
#[derive(Default)]
pub struct Model {
    winners: BTreeMap<u64, (u64, bool)>,
    /// The live objects after each request, counting from one that changes nothing.
    states: Vec<Objects>,
    /// The last request that was answered with 200.
    pub answered: usize,
}

fn object(id: u64, version: u64) -> Value {
    json!({ "id": id, "version": version, "text": format!("é\"{}", id * version) })
}

impl Model {
    pub fn new() -> Self {
        Self { states: vec![Objects::new()], ..Self::default() }
    }

    /// Makes up the next request, which may take effect from now on.
    pub fn next_request(&mut self, random: &mut StdRng) -> Value {
        let now = self.states.len() as u64;
        let changes = (0..random.random_range(1..8)).map(|_| {
            let (id, version) =
                (random.random_range(0..IDS), now + random.random_range(0..DISORDER));
            let is_delete = random.random_bool(0.25);
            let winner = self.winners.entry(id).or_default();
            *winner = (version, is_delete).max(*winner);
            let operation = if is_delete { "delete" } else { "upsert" };
            json!({ "operation": operation, "version": version, "object": object(id, version) })
        });
        let request = changes.collect();
        let live = self.winners.iter().filter(|(_, (_, is_delete))| !is_delete);
        self.states.push(live.map(|(&id, &(at, _))| (id.to_string(), object(id, at))).collect());
        request
    }

    /// The first request from `earliest` on that left exactly these objects.
    pub fn find(&self, earliest: usize, objects: &Objects) -> Option<usize> {
        (earliest..self.states.len()).find(|&request| self.states[request] == *objects)
    }
}
