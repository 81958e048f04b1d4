//! The inbox records with which an import loads another deployment's feeds into a lane, and the lane's
//! progress with them. They exist from format level 2 on.
//!
//! An imported change keeps the lane sequence that it had in the exported deployment, as its
//! [position](super::FeedRecord::position). Cursors, horizons and erasures therefore need no translation.

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use scrollgate_protocol::{Epoch, Feed, ObjectId, Tally, Timestamp};
use serde::{Deserialize, Serialize};

use super::{BatchId, CommitRecord, Coverage, Erasure, Horizon, Incarnation, ObjectState};
use crate::Lane;

/// The highest position that can be imported. It leaves half of a cursor's range for new changes.
pub const MAX_IMPORTED_POSITION: u64 = 1 << 54;

/// A random number that identifies one export file.
pub type ExportId = u64;

/// One step of an import, for one lane. Repeating a step has no further effect.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ImportRecord {
    pub id: BatchId,
    /// Any step other than [`ImportStep::Open`] is ignored unless the lane is open for this export.
    pub export: ExportId,
    pub step: ImportStep,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ImportStep {
    /// Reserves the lane for the import, if it [accepts one](CommitRecord::accepts_import).
    Open,
    /// Undoes [`Self::Open`], because another lane has not accepted the import.
    Cancel,
    Feeds(Vec<ImportedFeed>),
    /// Returns the lane to normal work.
    Finish {
        /// The lane whose inbox has the record.
        lane: Lane,
        /// The highest position in any of the exported lanes. The lane's sequence continues above it.
        highest_position: u64,
        /// The projections that every exported lane maintained.
        projections: Vec<Coverage>,
    },
}

/// Consecutive changes of one feed.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ImportedFeed {
    pub feed: Feed,
    pub incarnation: Incarnation,
    pub epoch: Epoch,
    /// It is applied before the changes.
    pub horizon: Horizon,
    pub changes: Vec<ImportedChange>,
    /// The feed's `sequence`, count and checksum after the changes, if the export states them.
    pub checkpoint: Option<(u64, Tally)>,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ImportedChange {
    pub id: ObjectId,
    pub position: u64,
    /// The change's number within its feed.
    pub sequence: u64,
    pub time: Timestamp,
    /// Its `erasure` is not encoded, and is always `None` here.
    pub state: ObjectState,
    pub erasure: Option<Erasure>,
    /// The line that readers receive, without its cursor.
    pub line: Bytes,
}

/// The part of a commit record that describes the lane's latest import.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImportProgress {
    /// `None` if the import was cancelled.
    pub export: Option<ExportId>,
    /// While this is true, the lane's writer writes only imported records to its feeds.
    pub is_open: bool,
    /// The lane's sequence when an import last finished.
    pub finished_at: Option<u64>,
    /// Describes the first feed that did not arrive as it was exported.
    pub failure: Option<String>,
}

impl CommitRecord {
    pub fn is_importing(&self) -> bool {
        self.import.as_ref().is_some_and(|import| import.is_open)
    }

    /// Returns whether the lane has no changes of its own. Imported changes could not be ordered with those.
    pub fn accepts_import(&self) -> bool {
        let finished_at = self.import.as_ref().and_then(|import| import.finished_at);
        self.last_records.is_empty() || self.is_importing() || finished_at == Some(self.sequence)
    }
}
