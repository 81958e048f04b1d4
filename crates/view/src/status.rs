//! The progress of each lane, which the follower publishes to the rest of the process.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::Mutex;
use scrollgate_log::{FreshnessTracker, Offset, format::CommitRecord};
use scrollgate_protocol::CollectionName;
use tokio::sync::watch;

use crate::checks::{PartitionChecks, RecordLoss};

/// How much of a lane the view has applied, and whether the lane can be read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LaneStatus {
    /// The last commit record that was applied.
    pub last_commit: Option<Arc<CommitRecord>>,
    /// An offset in the lane's `positions` partition. Every commit record below it has been applied.
    pub applied_to: Offset,
    /// Whether the view holds exactly the result of a whole number of the lane's transactions. The
    /// lane can be read only then.
    pub settled: bool,
    /// The view contains everything that the lane's partitions contained at this time. `None` after
    /// the lane has been unsettled, until it has caught up again.
    pub confirmed_at: Option<Instant>,
    /// Whether the lane is confirmed, and every record that has been read has also been applied.
    ///
    /// A lane is drained but not settled if no commit record covers all of its records. The lane's
    /// writer repairs that by taking the lane over again, which writes a new commit record.
    pub drained: bool,
    /// The collections whose partition has lost records. Their feeds are not served.
    pub truncated: BTreeMap<CollectionName, Truncation>,
    /// The number of feeds that do not match their writer's checksum even after a rebuild.
    pub quarantined: usize,
    /// The partitions that have checks which have not passed.
    pub(crate) checks: BTreeMap<CollectionName, PartitionChecks>,
}

/// A feed partition that has lost records.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Truncation {
    pub loss: RecordLoss,
    /// The offset up to which the partition has been read.
    pub read_to: Offset,
}

impl LaneStatus {
    /// Returns what each truncated partition has lost.
    pub fn losses(&self) -> BTreeMap<CollectionName, RecordLoss> {
        self.truncated.iter().map(|(name, truncation)| (name.clone(), truncation.loss)).collect()
    }

    /// Returns the offset of the last inbox record that was decided.
    pub fn last_decided(&self) -> Option<Offset> {
        Some(self.last_commit.as_ref()?.inbox?.offset)
    }

    /// Returns the number of undecided offsets in an inbox that ends at `inbox_end`.
    pub fn backlog(&self, inbox_end: Offset) -> u64 {
        inbox_end.saturating_sub(self.last_decided().map_or(0, |last| last + 1))
    }
}

/// The channels through which the follower publishes one lane's progress.
pub struct PublishedLane {
    /// Compares the applied offset with the end of the `positions` partition, for read barriers.
    pub freshness: FreshnessTracker,
    pub status: watch::Sender<LaneStatus>,
    /// The latest time at which a read barrier began that has since been passed.
    pub last_barrier_at: Mutex<Option<Instant>>,
}
