//! What the clients sent and saw, and what was done to the servers meanwhile.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::Value;

/// The ledger keeps its history for ever, and the cleaner compacts the other all the time.
pub const COLLECTIONS: [&str; 2] = ["ledger", "churn"];
pub const LEDGER: usize = 0;
pub const ACCOUNT: &str = "_all";
/// Every request begins and ends with a change of this id in the ledger, which always applies. So
/// the ledger shows in which order the requests were decided, and how often.
pub const MARK: &str = "mark";

#[derive(Clone)]
pub struct Change {
    pub collection: usize,
    pub id: String,
    pub version: Option<u64>,
    /// `None` for a delete.
    pub object: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Answer {
    /// 200 or 409, with its body.
    Decided(Value),
    Accepted,
    Refused,
    Unknown,
}

#[derive(Clone)]
pub struct Request {
    pub changes: Vec<Change>,
    pub sent_at: Instant,
    pub answered_at: Instant,
    pub answer: Answer,
}

impl Request {
    pub fn is_acknowledged(&self) -> bool {
        matches!(self.answer, Answer::Decided(_) | Answer::Accepted)
    }
}

/// The whole lines of one response.
#[derive(Clone)]
pub struct Response {
    pub asked_at: Instant,
    pub lines: String,
}

/// One reader's way through a feed, from no cursor on.
#[derive(Clone)]
pub struct Reading {
    pub reader: &'static str,
    pub feed: &'static str,
    pub responses: Vec<Response>,
}

/// For each collection, each live id's object.
pub type Tables = [BTreeMap<String, String>; 2];

/// One tenant's part of the history.
#[derive(Clone, Default)]
pub struct Story {
    pub tenant: &'static str,
    /// By their numbers, which each change has as its `meta`.
    pub requests: BTreeMap<u64, Request>,
    pub readings: Vec<Reading>,
    /// What the mirror's database held, from time to time.
    pub mirrored: Vec<Tables>,
    /// Read after all else, from gateways that had just been wiped.
    pub ledger: String,
}

/// One fault, or two at once.
#[derive(Clone)]
pub struct Episode {
    pub faults: Vec<&'static str>,
    pub began_at: Instant,
    pub ended_at: Instant,
    pub recovery: Duration,
}

impl Episode {
    /// Whether a gateway could reach a leader that did not know that it was deposed.
    pub fn deposes(&self) -> bool {
        self.faults.iter().any(|fault| fault.ends_with("wakes deposed"))
    }

    pub fn includes(&self, instant: Instant) -> bool {
        (self.began_at..self.ended_at + self.recovery).contains(&instant)
    }
}

#[derive(Clone, Default)]
pub struct History {
    pub stories: Vec<Story>,
    pub episodes: Vec<Episode>,
    /// What was plainly wrong when it happened: a crash, a stall, or an answer that no fault excuses.
    pub incidents: Vec<String>,
}
