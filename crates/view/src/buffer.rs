//! The read state of one feed partition, and the records from it that cannot be applied yet.

use std::{cmp::Ordering, collections::VecDeque};

use scrollgate_log::{
    Offset,
    format::{FeedRecord, PartitionSequence},
};

use crate::{
    checks::{PartitionChecks, StartCheck},
    records::{BufferedRecord, PartitionHead, is_numbered},
};

/// How a record's generation and number relate to those of the previous record in its partition.
#[derive(Debug, PartialEq, Eq)]
pub enum Continuity {
    /// The record has the expected number.
    Next,
    /// The number is higher than expected, because compaction has removed records before this one.
    AfterCompaction,
    /// The generation differs, so the topic has been recreated.
    OtherGeneration,
    /// The generation is the same, but the number is lower than expected. The record is a copy of
    /// an older one.
    Duplicate,
}

/// The state of one collection's partition in one lane.
#[derive(Default)]
pub struct PartitionBuffer {
    /// The last numbered record that was read, whether or not it has been released.
    pub last_read: Option<PartitionHead>,
    /// The lane sequence of the last record that was released for storing.
    pub released_to: u64,
    /// The records that have been read but not released, in the order of the partition.
    pub records: VecDeque<BufferedRecord>,
    /// The offset of the last record that caused a reread by being a [`Continuity::Duplicate`] or
    /// of a [`Continuity::OtherGeneration`]. Records up to here do not cause another reread.
    pub discontinuity_offset: Offset,
    /// The highest value of `CommitRecord::lost_at` for this partition that has been handled. Every
    /// later commit record repeats the value, and it must be handled only once.
    pub handled_loss: u64,
    /// A record that a commit record names but that was missing, and for which the partition has
    /// already been reread.
    pub reread_for: Option<PartitionSequence>,
    /// A record that was still missing after the reread. Commit records that name it are applied
    /// without it, and the partition is reported as truncated.
    pub known_missing: Option<PartitionSequence>,
    pub checks: PartitionChecks,
}

impl PartitionBuffer {
    /// Creates the buffer for a partition that the store already contains up to `head`.
    pub fn resuming_at(head: PartitionHead, mut checks: PartitionChecks) -> Self {
        checks.unverified.push(head.lane_sequence);
        checks.unverified.dedup();
        Self { last_read: Some(head), released_to: head.lane_sequence, checks, ..Self::default() }
    }

    /// Compares `record` with the last record that was read.
    pub fn continuity(&self, record: &FeedRecord) -> Continuity {
        let previous = self.last_read.map(|head| head.partition_sequence);
        if previous.is_some_and(|previous| previous.generation != record.metadata.generation) {
            return Continuity::OtherGeneration;
        }
        let previous_number = previous.map_or(0, |previous| previous.number);
        let expected = previous_number + u64::from(is_numbered(record));
        match record.metadata.number.cmp(&expected) {
            Ordering::Less => Continuity::Duplicate,
            Ordering::Equal => Continuity::Next,
            Ordering::Greater => Continuity::AfterCompaction,
        }
    }

    pub fn push(&mut self, buffered: BufferedRecord) {
        if is_numbered(&buffered.record) {
            if self.last_read.is_none() {
                let is_first = buffered.record.metadata.number == 1;
                self.checks.start =
                    if is_first { StartCheck::Complete } else { StartCheck::Pending };
            }
            self.last_read = Some(PartitionHead::of(&buffered));
        }
        self.records.push_back(buffered);
    }

    /// Returns whether the record `target`, or a later one of its generation, has been read.
    pub fn has_read(&self, target: &PartitionSequence) -> bool {
        self.last_read.is_some_and(|PartitionHead { partition_sequence: last, .. }| {
            last.generation == target.generation && last.number >= target.number
        })
    }

    /// Returns whether the buffer contains a record whose lane sequence is at most `lane_sequence`.
    pub fn has_records_up_to(&self, lane_sequence: u64) -> bool {
        let first = self.records.front();
        first.is_some_and(|first| first.record.metadata.lane_sequence <= lane_sequence)
    }

    /// Removes and returns the records whose lane sequence is at most `up_to`.
    pub fn release(&mut self, up_to: u64) -> Vec<BufferedRecord> {
        let count = self
            .records
            .partition_point(|buffered| buffered.record.metadata.lane_sequence <= up_to);
        // Usually all records are released, and need not be copied.
        let released = match count == self.records.len() {
            true => Vec::from(std::mem::take(&mut self.records)),
            false => self.records.drain(..count).collect(),
        };
        if let Some(last) = released.last() {
            self.released_to = last.record.metadata.lane_sequence;
        }
        // Free the spare capacity, or one large transaction would occupy memory indefinitely.
        self.records.shrink_to(2 * self.records.len());
        released
    }

    /// Resets the buffer as if nothing had been read, and returns the records that it contained.
    ///
    /// The fields that record the reasons for earlier rereads are kept, so that the same reason
    /// does not cause rereads in an endless loop.
    pub fn reset(&mut self) -> VecDeque<BufferedRecord> {
        self.last_read = None;
        self.released_to = 0;
        self.known_missing = None;
        self.checks = PartitionChecks::default();
        std::mem::take(&mut self.records)
    }
}
