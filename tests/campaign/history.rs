//! The record of a run: what the clients sent and received, and which faults were injected when.
//! The clients write these types, and the checker reads them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::Value;

/// The two collections that every tenant writes to. `ledger` keeps its history for ever, so it
/// shows every change that was applied. `churn` keeps no history, so it is compacted continuously.
///
/// Throughout the campaign, a collection is identified by its index in this array.
pub const COLLECTIONS: [&str; 2] = ["ledger", "churn"];
/// The index of `ledger` in [`COLLECTIONS`].
pub const LEDGER: usize = 0;
/// The name of the feed that merges all of a tenant's collections.
pub const ACCOUNT: &str = "_all";
/// The id of the *marker* object in the ledger.
///
/// Every request begins and ends with an upsert of the marker, which has the request's number in a
/// `begun` or a `done` field. These upserts have no version and always change the object, so they
/// are always applied. The ledger therefore shows in which order the requests were decided, and how
/// many times.
///
/// For a tenant that writes only with versions, the first marker's id is this one plus the request's
/// number. It is applied once, so it shows the order, but not whether a request was decided twice.
pub const MARKER_ID: &str = "mark";

/// One upsert or delete, as a writer sent it.
#[derive(Clone)]
pub struct Change {
    /// An index into [`COLLECTIONS`].
    pub collection: usize,
    pub id: String,
    pub version: Option<u64>,
    /// The object as JSON text, or `None` for a delete.
    pub object: Option<String>,
}

/// How a write request ended, as seen by its writer.
#[derive(Clone, PartialEq)]
pub enum WriteResult {
    /// Status 200 or 409. The value is the response body, which has the outcomes of the changes.
    Decided(Value),
    /// Status 202: the request is durable and must take effect, but its outcomes are not reported.
    Accepted,
    /// Status 429: the request must not take effect.
    Refused,
    /// Any other failure, such as a 503 or a broken connection. The request may take effect or not.
    Unknown,
}

/// One `POST /ingest`. A retry is recorded as a separate request.
#[derive(Clone)]
pub struct WriteRequest {
    pub changes: Vec<Change>,
    pub sent_at: Instant,
    /// When the response arrived, or when the writer gave up on the attempt.
    pub answered_at: Instant,
    pub result: WriteResult,
}

impl WriteRequest {
    /// Returns whether the response had the outcomes of the changes.
    pub fn is_decided(&self) -> bool {
        matches!(self.result, WriteResult::Decided(_))
    }

    /// Returns whether the response promised that the request takes effect.
    pub fn is_acknowledged(&self) -> bool {
        matches!(self.result, WriteResult::Decided(_) | WriteResult::Accepted)
    }
}

/// One page or stream that a reader received.
#[derive(Clone)]
pub struct ReadResponse {
    pub requested_at: Instant,
    /// The complete lines of the body. If a stream broke off within a line, that line is omitted.
    pub lines: String,
}

/// Everything that one reader received from one feed. The first request has no cursor, and each
/// later request continues from the last line received.
#[derive(Clone)]
pub struct ReadSession {
    /// The name of the reader, for findings.
    pub reader: &'static str,
    /// One of [`COLLECTIONS`], or [`ACCOUNT`].
    pub feed: &'static str,
    pub responses: Vec<ReadResponse>,
}

/// The contents of a mirror's database, or of a library's replica, at one moment.
/// For each collection, it maps the id of each
/// live object to the object's JSON text.
pub type MirrorSnapshot = [BTreeMap<String, String>; 2];

/// One request that a relay sent to its handler.
#[derive(Clone, PartialEq)]
pub struct RelayEvent {
    /// The `webhook-id` header.
    pub id: String,
    pub object_id: String,
    pub body: Value,
}

/// Everything that one tenant's clients sent and received.
#[derive(Clone, Default)]
pub struct TenantHistory {
    pub name: &'static str,
    /// The write requests, by request number. Each change carries that number in `meta.request`.
    pub requests: BTreeMap<u64, WriteRequest>,
    pub sessions: Vec<ReadSession>,
    /// One snapshot after each episode, and more at the end. Not every tenant has a copy.
    pub mirror_snapshots: Vec<MirrorSnapshot>,
    /// Empty unless the tenant has a relay.
    pub relay_events: Vec<RelayEvent>,
    pub relay_restarts: usize,
    /// All lines of the ledger, read at the very end of the run. Unless recovery failed, they come
    /// from a gateway that has just rebuilt its view from the log.
    pub final_ledger: String,
}

/// One fault, or several at once, and the recovery that followed.
#[derive(Clone)]
pub struct Episode {
    /// The names of the faults.
    pub faults: Vec<&'static str>,
    pub began_at: Instant,
    /// When the last of the faults ended.
    pub ended_at: Instant,
    /// The time from `ended_at` until the deployment had recovered.
    pub recovery: Duration,
}

impl Episode {
    /// Returns whether a gateway could reach a stale leader during this episode: a broker that has
    /// lost its leadership and does not know that yet. Such faults are recognised by their names.
    pub fn has_stale_leader(&self) -> bool {
        self.faults.iter().any(|fault| fault.ends_with("wakes deposed"))
    }

    /// Returns whether `instant` falls within the faults or the recovery from them.
    pub fn includes(&self, instant: Instant) -> bool {
        (self.began_at..self.ended_at + self.recovery).contains(&instant)
    }
}

/// The complete record of one run.
#[derive(Clone, Default)]
pub struct History {
    pub tenants: Vec<TenantHistory>,
    pub episodes: Vec<Episode>,
    /// The findings that were noticed during the run, without the checker: for example a crash, a
    /// failure to recover, or an HTTP status that no fault can explain.
    pub incidents: Vec<String>,
    /// The number of rows that were changed in the systems behind the sources.
    pub upstream_changes: usize,
}
