//! The positions topic, which holds the commit record that ends each transaction of a lane.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_protocol::{CollectionName, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Coverage, FIRST_VERSION, ImportProgress, MalformedRecord, SequenceGap, from_json_record,
    versioned_json_record,
};
use crate::{Lane, Offset, Record};

/// The last record of each of a lane's transactions, which describes the lane after that
/// transaction.
///
/// A new writer resumes from it. The view uses it to tell when it has read the whole transaction,
/// because a commit becomes visible one partition at a time.
///
/// Each commit record covers everything that the lane has ever written, so only the latest is
/// needed. They all have the same key, and compaction removes the older ones.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitRecord {
    /// A random number that is chosen for the lane's first commit record. If the lane's commit
    /// records are lost, the next writer chooses a new one, which expires account cursors. An import
    /// sets it to 0.
    pub generation: u64,
    /// The highest lane sequence that has been assigned.
    pub sequence: u64,
    /// The time of the transaction.
    pub time: Timestamp,
    /// The last inbox record that was decided, if there is one.
    pub inbox: Option<InboxPosition>,
    /// For each collection, the last record in this lane's partition of its feed topic, not
    /// counting tombstones.
    #[serde(rename = "marks")]
    pub last_records: BTreeMap<CollectionName, PartitionSequence>,
    /// For each collection whose feed partition has been lost, for example because the topic was
    /// deleted, the lane sequence at which a writer last detected that.
    pub lost_at: BTreeMap<CollectionName, u64>,
    /// The deployment's number of lanes. It is set from format level 2 on, and repeats what the
    /// control topic says, so that the loss of that topic does not go unnoticed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lanes: Option<Lane>,
    /// The total length of the lane's [gaps](SequenceGap). It is 0 at format level 1.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: u64,
    /// The projections whose feeds the lane's writer keeps up to date. It is empty at format level 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub projections: Vec<Coverage>,
    /// Set once an import has opened the lane, which needs format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub import: Option<ImportProgress>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// Identifies a record in a feed partition by numbers that the writer assigns. Unlike offsets,
/// these have no gaps when they are written, and they reveal a recreated topic.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, BorshSerialize, BorshDeserialize,
)]
pub struct PartitionSequence {
    /// The record's [`RecordMetadata::generation`](super::RecordMetadata::generation).
    pub generation: u64,
    /// The record's [`RecordMetadata::number`](super::RecordMetadata::number).
    pub number: u64,
}

/// Identifies a record in a lane's inbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct InboxPosition {
    pub offset: Offset,
    /// A hash of the record's key. It distinguishes the record from a different one at the same
    /// offset of a recreated inbox.
    pub key_hash: u64,
}

impl InboxPosition {
    /// Returns the position of `record`, which was read from the inbox at `offset`.
    pub fn of(offset: Offset, record: &Record) -> Self {
        Self { offset, key_hash: murmur2::murmur64a(&record.key, 0) }
    }
}

impl CommitRecord {
    /// Moves the lane's sequence to the end of `gap`.
    pub fn skip(&mut self, gap: &SequenceGap) {
        self.sequence = gap.up_to;
        self.skipped += gap.length();
    }

    /// Encodes the commit record for the positions topic.
    pub fn to_record(&self) -> Record {
        let version = if self.lanes.is_some() { 2 } else { FIRST_VERSION };
        versioned_json_record(version, "position", self)
    }

    /// Decodes a record of the positions topic that is not a gap.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        from_json_record(record)
    }
}
