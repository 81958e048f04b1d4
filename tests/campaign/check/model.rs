//! What a tenant's feeds must hold after its requests, by the protocol's table.

use std::{cmp::Ordering, collections::HashMap};

use scrollgate_harness::digest;
use serde_json::{Value, json};

use crate::history::{Change, Tables};

/// A feed after some request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub checksum: u128,
}

impl Tally {
    pub fn replace(&mut self, old: Option<u128>, new: Option<u128>) {
        self.count = self.count + u64::from(new.is_some()) - u64::from(old.is_some());
        self.checksum = self.checksum.wrapping_sub(old.unwrap_or(0)).wrapping_add(new.unwrap_or(0));
    }
}

/// A change that was applied.
pub struct Entry<'a> {
    pub change: &'a Change,
    pub request: u64,
    pub digest: Option<u128>,
    /// Its place among the changes of all collections, from 1.
    pub place: usize,
}

/// The feeds between two requests.
#[derive(Clone, Copy, Default)]
pub struct Boundary {
    pub sequences: [usize; 2],
    pub tallies: [Tally; 2],
}

pub struct Model<'a> {
    /// For each collection, its changes by sequence, less one.
    pub feeds: [Vec<Entry<'a>>; 2],
    /// The first is before any request.
    pub boundaries: Vec<Boundary>,
    stored: [HashMap<&'a str, (&'a Change, Option<u128>)>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Applied,
    Unchanged,
    Stale,
    Rejected,
}

/// An id is written either always with a version, or never.
fn outcome(stored: Option<&Change>, change: &Change) -> Outcome {
    let Some(stored) = stored else { return Outcome::Applied };
    match (change.version.cmp(&stored.version), &stored.object, &change.object) {
        (Ordering::Greater, ..) => Outcome::Applied,
        (Ordering::Less, ..) => Outcome::Stale,
        (_, old, new) if old == new => Outcome::Unchanged,
        _ if change.version.is_none() => Outcome::Applied,
        (_, _, None) => Outcome::Applied,
        (_, None, _) => Outcome::Stale,
        _ => Outcome::Rejected,
    }
}

impl<'a> Model<'a> {
    pub fn new() -> Self {
        Self {
            feeds: Default::default(),
            boundaries: vec![Boundary::default()],
            stored: Default::default(),
        }
    }

    /// Gives the counts of what was applied, unchanged and stale, and the indexes of the rejected.
    pub fn decide(&mut self, request: u64, changes: &'a [Change]) -> Value {
        let mut now = *self.boundaries.last().unwrap();
        let mut outcomes = Vec::new();
        for change @ Change { collection, id, object, .. } in changes {
            let stored = self.stored[*collection].get(&**id).copied();
            outcomes.push(outcome(stored.map(|it| it.0), change));
            if outcomes.ends_with(&[Outcome::Applied]) {
                let digest = object.as_ref().map(|it| digest(id, &it.parse().unwrap()));
                now.tallies[*collection].replace(stored.and_then(|it| it.1), digest);
                now.sequences[*collection] += 1;
                self.stored[*collection].insert(id, (change, digest));
                let place = now.sequences.iter().sum();
                self.feeds[*collection].push(Entry { change, request, digest, place });
            }
        }
        self.boundaries.push(now);
        let all =
            |wanted| (0..outcomes.len()).filter(|&it| outcomes[it] == wanted).collect::<Vec<_>>();
        let counts = [Outcome::Applied, Outcome::Unchanged, Outcome::Stale].map(|it| all(it).len());
        json!([counts, all(Outcome::Rejected)])
    }

    pub fn has_stood_at(&self, tables: &Tables) -> bool {
        let mut tallies = [Tally::default(); 2];
        for (table, tally) in tables.iter().zip(&mut tallies) {
            for (id, object) in table {
                tally.replace(None, Some(digest(id, &object.parse().unwrap())));
            }
        }
        self.boundaries.iter().any(|boundary| boundary.tallies == tallies)
    }
}
