//! The workers topic, through which workers agree on who stores and who writes each lane. It is used
//! only from format level 2 on. Its records are advice, and no feed depends on them.

use std::collections::{BTreeMap, BTreeSet};

use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Incarnation, MalformedRecord, from_json_record, versioned_json_record};
use crate::{Lane, Record};

/// Identifies a worker's data directory, and so stays the same when the worker restarts.
pub type WorkerId = String;

/// A record of the workers topic.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerMessage {
    Report(WorkerReport),
    /// The worker has shut down.
    Leave(WorkerId),
    CursorQuery(CursorQuery),
    CursorAnswer {
        query: u64,
        verdict: CursorVerdict,
    },
}

/// A worker's heartbeat, which also says what the worker has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerReport {
    pub worker: WorkerId,
    /// When the process started.
    pub started: Timestamp,
    pub time: Timestamp,
    /// Whether the worker started without any copy, and has not been ready since.
    pub is_new: bool,
    /// The revision of the plan that the worker has acted on, or 0 if it has none.
    pub revision: u64,
    pub copies: BTreeMap<Lane, CopyState>,
    /// The lanes whose writers the worker has started.
    pub writing: BTreeSet<Lane>,
    /// Only the leader's reports have a plan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<Plan>,
}

/// How close a node's copy of a lane is to the log. A later variant is closer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    /// The copy started from nothing, and has not caught up yet.
    Loading,
    /// The copy is from an earlier run, and has not caught up yet.
    Stored,
    /// The copy has caught up before, but not in the last few seconds.
    Behind,
    /// The copy is up to date, so a writer can start on it at once.
    Warm,
}

/// The division of the lanes among the workers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// Rises with every change of the plan.
    pub revision: u64,
    pub workers: BTreeMap<WorkerId, WorkerLanes>,
}

/// One worker's part of a [`Plan`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerLanes {
    /// The lanes for which the worker is one of the two that keep a copy.
    pub holds: BTreeSet<Lane>,
    /// The lanes that it writes. It also stores those that it does not hold, until it can hand them over.
    pub owns: BTreeSet<Lane>,
}

/// Asks the workers that have a feed's lane whether a repair's `since` cursor is still valid.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CursorQuery {
    /// A random number, which the answer repeats.
    pub id: u64,
    pub tenant: Tenant,
    pub collection: CollectionName,
    pub incarnation: Incarnation,
    pub cursor: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CursorVerdict {
    Valid,
    Expired,
    /// The feed is damaged, or its partition has lost records.
    Damaged,
}

impl WorkerMessage {
    pub fn to_record(&self) -> Record {
        versioned_json_record(2, "worker", self)
    }

    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        from_json_record(record)
    }
}
