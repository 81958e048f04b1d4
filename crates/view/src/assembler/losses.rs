//! The part of the assembler that finds out whether the log has lost records, or the view has records
//! that the log has lost.

use std::collections::{BTreeMap, BTreeSet};

use scrollgate_log::{
    Offset, Topic,
    format::{CommitRecord, SequenceGap},
};
use scrollgate_protocol::CollectionName;

use super::TransactionAssembler;
use crate::{
    buffer::PartitionBuffer,
    checks::{PartitionChecks, RecordLoss, StartCheck},
};

impl TransactionAssembler {
    pub(super) fn receive_gap(&mut self, offset: Offset, gap: SequenceGap) {
        if self.chain.is_broken_by_gap(offset, &gap) {
            return self.reread_replaced_lane();
        }
        self.reread_where(|collection, buffer| {
            let unverified = &buffer.checks.unverified;
            unverified.iter().any(|&sequence| gap.contains(Some(collection), sequence))
        });
        self.update.gaps.push(gap);
    }

    pub(super) fn reread_replaced_lane(&mut self) {
        tracing::warn!(
            "a lane's commit records have been replaced; reading the lane from its start"
        );
        self.reread(Topic::Positions);
    }

    /// Verifies the stored records that `commit` covers. Every gap below its sequence has been received
    /// before it, so those records are in no gap.
    pub(super) fn verify_stored_records(&mut self, commit: &CommitRecord) {
        if self.has_unverified {
            self.has_unverified = false;
            for buffer in self.buffers.values_mut() {
                buffer.checks.unverified.retain(|&sequence| sequence > commit.sequence);
                self.has_unverified |= !buffer.checks.unverified.is_empty();
            }
        }
    }

    /// Rereads the partitions for which `has_lost_records` is true. Returns whether there were any.
    pub(super) fn reread_where(
        &mut self,
        has_lost_records: impl Fn(&CollectionName, &PartitionBuffer) -> bool,
    ) -> bool {
        let selected = self.buffers.iter().filter(|(name, buffer)| has_lost_records(name, buffer));
        let collections: Vec<_> = selected.map(|(name, _)| name.clone()).collect();
        for collection in &collections {
            tracing::warn!(%collection, "the cache does not match the log; reading a partition from its start");
            self.reread(Topic::Feed(collection.clone()));
        }
        !collections.is_empty()
    }

    /// Returns the collections whose watermarks a poll needs, if it begins with the `first` in the order
    /// of their names and should include about `count`.
    ///
    /// The commit records show what a settled lane lacks, so its other partitions are polled only to
    /// notice losses, and can take turns. A missing record counts as lost once the poll has been reached,
    /// so its partition is always included.
    pub fn collections_to_poll(&self, first: usize, count: usize) -> BTreeSet<&CollectionName> {
        if !self.settled || self.buffers.len() <= count {
            return self.collections().collect();
        }
        let in_turn = self.buffers.keys().cycle().skip(first % self.buffers.len()).take(count);
        let commits = self.pending_commits.iter().map(|commit| &*commit.record);
        let missing = commits.flat_map(|commit| self.missing_records(commit)).map(|(name, _)| name);
        in_turn.chain(missing).collect()
    }

    /// Returns whether the next watermark poll must fetch the partition's low watermark.
    pub fn needs_low_watermark(&self, collection: &CollectionName) -> bool {
        let buffer = &self.buffers[collection];
        buffer.last_read.is_none() || buffer.checks.start != StartCheck::Complete
    }

    /// Decides for each of these partitions whether its first records were deleted. Compaction also
    /// removes first records, but leaves the low watermark at 0.
    pub fn check_starts(&mut self, low_watermarks: BTreeMap<CollectionName, Offset>) {
        for (collection, low_watermark) in low_watermarks {
            if !self.needs_low_watermark(&collection) {
                continue;
            }
            let start = &mut self.buffer_mut(&collection).checks.start;
            match (*start, low_watermark) {
                // The topic has since been deleted or restored.
                (StartCheck::Deleted, 0) => self.reread(Topic::Feed(collection)),
                (_, 0) => *start = StartCheck::Complete,
                _ => *start = StartCheck::Deleted,
            }
        }
    }

    /// Returns the checks of each partition that has not passed all of them.
    pub(super) fn open_checks(&self) -> impl Iterator<Item = (&CollectionName, &PartitionChecks)> {
        let buffers = self.buffers.iter().take_while(|_| self.may_have_checks);
        let checks = buffers.map(|(name, buffer)| (name, &buffer.checks));
        checks.filter(|(_, checks)| **checks != PartitionChecks::default())
    }

    /// Returns the collections whose partition lacks records that the lane has committed.
    pub(super) fn record_losses(&self) -> impl Iterator<Item = (&CollectionName, RecordLoss)> {
        let may_have_losses = self.may_have_checks || !self.truncated.is_empty();
        self.buffers.iter().take_while(move |_| may_have_losses).filter_map(|(name, buffer)| {
            let lacks_last = self.applied_commit.is_some() && self.truncated.contains(name);
            let loss = match (buffer.checks.start, buffer.last_read) {
                (StartCheck::Deleted, Some(_)) => RecordLoss::First,
                _ if !lacks_last => return None,
                (StartCheck::Deleted, None) => RecordLoss::First,
                (_, Some(_)) => RecordLoss::Last,
                (_, None) => RecordLoss::Topic,
            };
            Some((name, loss))
        })
    }
}
