//! Reassembles a lane's transactions from the records of its partitions. This module does no I/O.
//!
//! Kafka makes a committed transaction visible one partition at a time, so a consumer can see only
//! part of it. To expose only whole transactions, the view relies on the *commit record* that ends
//! each one. A commit record names the last record of every feed partition in the lane, so it also
//! covers all earlier transactions. The assembler buffers feed records until it has read a commit
//! record and every record that it names. It then *releases* them together as a [`LaneUpdate`], which
//! the caller stores atomically.
//!
//! # Driving the assembler
//!
//! 1. Pass each record that was read to [`receive`](TransactionAssembler::receive).
//! 2. Call [`assemble`](TransactionAssembler::assemble) to release the complete transactions.
//! 3. When every partition has been read up to the high watermarks of a watermark poll, call
//!    [`target_reached`](TransactionAssembler::target_reached), and then `assemble` again.
//! 4. Store the result of [`take_update`](TransactionAssembler::take_update), together with the
//!    lane's [`status`](TransactionAssembler::status).
//!
//! Before reading more, the caller must seek to the start of each topic that
//! [`take_rewinds`](TransactionAssembler::take_rewinds) returns.
//!
//! # States of a lane
//!
//! ```text
//!                target_reached                  assemble
//! unconfirmed ───────────────────► confirmed ───────────────► settled
//!      ▲                               │                         │
//!      └─────────── unsettle ──────────┴─────────────────────────┘
//! ```
//!
//! - **Unconfirmed** is the initial state. The stored data may be incomplete, so it is not served.
//!   The lane becomes confirmed once it has caught up with a watermark poll that began after the
//!   last call to `unsettle`.
//! - **Confirmed** means that the lane has caught up with the log. It becomes settled as soon as the
//!   applied commit record covers every released record, which is normally at once.
//! - **Settled** means that the lane can be served. It stays settled while whole transactions are
//!   released, and each later watermark poll that it catches up with renews its confirmation.
//!
//! # Events that unsettle a lane
//!
//! | event | what else happens |
//! | --- | --- |
//! | Compaction has removed records, so a partition's record numbers jump. | Reading continues. |
//! | A record is a duplicate, or is of another generation. | The partition is reread. The second time, a duplicate is skipped, and a new generation replaces the old one. |
//! | A partition has shrunk, or a commit record reports that it was lost. | The partition is reread. |
//! | The commit records have shrunk, or do not continue the earlier ones (see [`chain`]). | Every partition of the lane is reread. |
//! | The last record that was stored before a restart is in a gap, or beyond the lane's end. | The log has been restored, so the partition is reread. |
//! | A partition's first records are missing, and its low watermark is above 0. | The lane settles, and the partition is reported as truncated. |
//! | A record that a commit record names never arrives. | The partition is reread. If the record is still missing, the lane settles without it, and the partition is reported as truncated. |
//! | The commit record for buffered records never arrives. | The records are released. The lane settles once the writer has written a new commit record. |
//! | The buffers exceed the follower's memory limit. | The records are released. |
//! | The follower has not been able to confirm the lane for 30 s. | Reading continues. |
//!
//! To *reread* a partition is to discard everything that came from it, and read it from its start.

mod chain;
mod losses;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use scrollgate_log::{
    Entry, Offset, Topic,
    format::{CommitRecord, FeedRecord, PartitionSequence, SequenceGap},
};
use scrollgate_protocol::CollectionName;

use crate::{
    buffer::{Continuity, PartitionBuffer},
    checks::PartitionChecks,
    records::{BufferedRecord, LaneUpdate, PartitionHead},
    status::{LaneStatus, Truncation},
};
use chain::CommitChain;

/// Limits the memory of the pending commit records. Each counts as 1, plus 1 for every partition
/// that it names. At the limit, a new commit record replaces the newest pending one. That is safe
/// because a commit record covers all earlier ones: the only effect is a larger update.
const MAX_PENDING_COMMIT_ENTRIES: usize = 20_000;

/// How far a lane had been read when a watermark poll began.
#[derive(Clone, Copy)]
pub struct ReadProgress {
    /// When the poll began.
    pub time: Instant,
    /// The reader's next offset in the lane's `positions` partition.
    pub commits_read_to: Offset,
    /// The highest lane sequence that had been read from any of the lane's feed partitions.
    pub highest_lane_sequence: u64,
}

/// A commit record, with its offset in the `positions` partition.
#[derive(Clone)]
struct CommitEntry {
    offset: Offset,
    record: Arc<CommitRecord>,
}

/// The state machine for one lane. See the [module documentation](self).
///
/// The assembler calls a commit record *applied* as soon as it has released the records that the
/// commit record covers. The caller stores those records before it publishes the status.
pub struct TransactionAssembler {
    /// The partition of each followed collection. Entries are never removed, and there is one for
    /// every collection that a received commit record names.
    buffers: BTreeMap<CollectionName, PartitionBuffer>,
    /// The total [`BufferedRecord::size`] of the records in `buffers`.
    buffered_bytes: usize,
    /// The commit records that have been read but not applied, oldest first.
    pending_commits: VecDeque<CommitEntry>,
    chain: CommitChain,
    /// Whether any buffer may have unverified records. This saves a search for each commit record.
    has_unverified: bool,
    /// Whether any buffer may have checks that have not passed. This saves a search for each status.
    may_have_checks: bool,
    /// The newest commit record that has been applied.
    applied_commit: Option<CommitEntry>,
    /// Every commit record below this offset has been applied. Read barriers wait for this offset.
    applied_to: Offset,
    /// The collections whose partition lacks the record that `applied_commit` names. The set is
    /// meaningful only while `applied_commit` is `Some`.
    truncated: BTreeSet<CollectionName>,
    /// Whether the lane is settled. This is true only while `confirmed_at` is `Some`.
    settled: bool,
    /// The start time of the last watermark poll that the lane has caught up with, or `None` while
    /// the lane is unconfirmed.
    confirmed_at: Option<Instant>,
    /// When the lane was last unsettled or began to follow a new collection. A watermark poll that
    /// began before then cannot confirm the lane.
    invalidated_at: Instant,
    /// The changes to the store that the caller has not taken yet.
    update: LaneUpdate,
    /// The topics that the caller must seek to the start of. Until the caller has taken this set,
    /// records from these topics are ignored, because they come from the old offset.
    rewinds: BTreeSet<Topic>,
}

impl TransactionAssembler {
    /// Creates an unconfirmed assembler that continues after the records which are already stored.
    pub fn new(
        partition_heads: BTreeMap<CollectionName, PartitionHead>,
        mut checks: BTreeMap<CollectionName, PartitionChecks>,
    ) -> Self {
        let resume = |(name, head)| {
            let checks = checks.remove(&name).unwrap_or_default();
            (name, PartitionBuffer::resuming_at(head, checks))
        };
        Self {
            buffers: partition_heads.into_iter().map(resume).collect(),
            chain: CommitChain::default(),
            has_unverified: true,
            may_have_checks: true,
            buffered_bytes: 0,
            pending_commits: VecDeque::new(),
            applied_commit: None,
            applied_to: 0,
            truncated: BTreeSet::new(),
            settled: false,
            confirmed_at: None,
            invalidated_at: Instant::now(),
            update: LaneUpdate::default(),
            rewinds: BTreeSet::new(),
        }
    }

    /// Returns the collections whose partitions are followed.
    pub fn collections(&self) -> impl Iterator<Item = &CollectionName> {
        self.buffers.keys()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn confirmed_at(&self) -> Option<Instant> {
        self.confirmed_at
    }

    /// Returns whether the lane has been unsettled, or has begun to follow a new collection, since
    /// a watermark poll began. Such a poll must not be passed to [`Self::target_reached`].
    pub fn is_outdated(&self, progress_at_poll: &ReadProgress) -> bool {
        self.invalidated_at >= progress_at_poll.time
    }

    /// Returns the highest lane sequence that has been read from a feed partition, or 0 if none has.
    pub fn highest_lane_sequence(&self) -> u64 {
        self.buffers
            .values()
            .filter_map(|buffer| Some(buffer.last_read?.lane_sequence))
            .max()
            .unwrap_or(0)
    }

    /// Starts to follow a collection's partition, unless it is already followed. A settled lane
    /// stays settled, because its applied commit record names no record in that partition.
    pub fn follow(&mut self, collection: &CollectionName) {
        if !self.buffers.contains_key(collection) {
            self.buffers.insert(collection.clone(), PartitionBuffer::default());
            self.rewinds.insert(Topic::Feed(collection.clone()));
            self.invalidated_at = Instant::now();
        }
    }

    /// Accepts a record from one of the lane's partitions. A malformed record is logged and skipped.
    pub fn receive(&mut self, entry: &Entry) {
        if let Topic::Feed(collection) = &entry.partition.topic {
            if let Some(record) = entry.decode_or_skip(FeedRecord::from_record) {
                let buffered = BufferedRecord { offset: entry.offset, record };
                self.receive_feed_record(collection, buffered);
            }
        } else if self.rewinds.contains(&Topic::Positions) {
            // This record comes from the old offset.
        } else if SequenceGap::is_gap(&entry.record) {
            if let Some(gap) = entry.decode_or_skip(SequenceGap::from_record) {
                self.receive_gap(entry.offset, gap);
            }
        } else if let Some(commit) = entry.decode_or_skip(CommitRecord::from_record) {
            self.receive_commit(entry.offset, commit);
        }
    }

    fn receive_commit(&mut self, offset: Offset, commit: CommitRecord) {
        if self.chain.is_broken_by_commit(offset, &commit) {
            return self.reread_replaced_lane();
        }
        self.verify_stored_records(&commit);
        // The commit record can name a collection that this node's catalog does not have yet.
        for collection in commit.last_records.keys() {
            self.follow(collection);
        }
        // The writer reports each partition that it has found to be lost. Records that were read
        // from before the loss are no longer in the log, so the view must discard them too.
        for (collection, &lost_at) in &commit.lost_at {
            if let Some(buffer) = self.buffers.get_mut(collection)
                && buffer.handled_loss < lost_at
            {
                buffer.handled_loss = lost_at;
                if buffer.last_read.is_some_and(|head| head.lane_sequence < lost_at) {
                    self.reread(Topic::Feed(collection.clone()));
                }
            }
        }
        let entries_per_commit = 1 + commit.last_records.len();
        if self.pending_commits.len() * entries_per_commit > MAX_PENDING_COMMIT_ENTRIES {
            self.pending_commits.pop_back();
        }
        self.pending_commits.push_back(CommitEntry { offset, record: commit.into() });
    }

    fn receive_feed_record(&mut self, collection: &CollectionName, buffered: BufferedRecord) {
        let topic = || Topic::Feed(collection.clone());
        // Checking `is_empty` first avoids cloning the collection's name for every record.
        if !self.rewinds.is_empty() && self.rewinds.contains(&topic()) {
            return;
        }
        let offset = buffered.offset;
        let buffer = self.buffer_mut(collection);
        match buffer.continuity(&buffered.record) {
            Continuity::Next => {}
            // The missing records were superseded, possibly by records that have not been read yet.
            // Until those are applied, the stored feeds may be in a state that never existed.
            Continuity::AfterCompaction => self.unsettle(),
            // When a topic is recreated, a consumer continues at its old offset without an error.
            // The records before this offset may therefore differ from those that were read.
            Continuity::OtherGeneration | Continuity::Duplicate
                if offset > buffer.discontinuity_offset =>
            {
                buffer.discontinuity_offset = offset;
                self.reread(topic());
                return;
            }
            // The generation changes here on the reread too, so the partition really contains
            // records of two generations. Keep only the later generation.
            Continuity::OtherGeneration => self.discard_collection(collection),
            Continuity::Duplicate => {
                tracing::warn!(%collection, offset, "skipping a copy of an older record");
                return;
            }
        }
        self.buffered_bytes += buffered.size();
        self.buffer_mut(collection).push(buffered);
    }

    /// Discards everything that was read from `topic`, unsettles the lane, and requests a rewind.
    ///
    /// If commit records were lost, the changes that they covered may be lost too, so rereading them
    /// rereads the whole lane.
    pub fn reread(&mut self, topic: Topic) {
        if let Topic::Feed(collection) = &topic {
            self.discard_collection(collection);
        } else {
            for collection in Vec::from_iter(self.collections().cloned()) {
                self.reread(Topic::Feed(collection));
            }
            self.chain.restart();
            self.update.gaps.clear();
            self.update.discards_gaps = true;
            self.applied_commit = None;
            self.applied_to = 0;
            self.pending_commits.clear();
            self.unsettle();
        }
        self.rewinds.insert(topic);
    }

    /// Discards a partition's buffered, released and stored records, and unsettles the lane.
    fn discard_collection(&mut self, collection: &CollectionName) {
        let discarded = self.buffer_mut(collection).reset();
        self.buffered_bytes -= discarded.iter().map(BufferedRecord::size).sum::<usize>();
        self.update.apply.retain(|(name, _)| name != collection);
        self.update.discard.insert(collection.clone());
        // The applied commit record may name a discarded record, so it becomes pending again.
        if let Some(commit) = self.applied_commit.take() {
            self.applied_to = commit.offset;
            self.pending_commits.push_front(commit);
        }
        self.unsettle();
    }

    fn buffer_mut(&mut self, collection: &CollectionName) -> &mut PartitionBuffer {
        self.may_have_checks = true;
        self.buffers.get_mut(collection).expect("only followed collections are read")
    }

    /// Stops serving the lane until it has caught up with a watermark poll that begins after this
    /// call.
    pub fn unsettle(&mut self) {
        self.settled = false;
        self.confirmed_at = None;
        self.invalidated_at = Instant::now();
    }

    /// Releases every buffered record without waiting for a commit record. This can store part of a
    /// transaction, so it unsettles the lane.
    pub fn force_release(&mut self) {
        self.release(u64::MAX);
        self.unsettle();
    }

    /// Applies the newest commit record whose records have all been read, and settles the lane if
    /// possible. `commits_read_to` is the reader's next offset in the `positions` partition.
    pub fn assemble(&mut self, commits_read_to: Offset) {
        let newest_complete =
            self.pending_commits.iter().rposition(|commit| self.is_complete(&commit.record));
        // The older pending commit records are dropped, because this one covers them.
        let commit =
            newest_complete.and_then(|index| self.pending_commits.drain(..=index).next_back());
        if let Some(commit) = commit {
            self.truncated =
                self.missing_records(&commit.record).map(|(name, _)| name.clone()).collect();
            self.applied_to = commit.offset + 1;
            self.applied_commit = Some(commit);
        }
        // Release on every call, and not only for a new commit record. A commit record does not name
        // tombstones, so they can arrive after the commit record that covers them was applied.
        if let Some(sequence) = self.applied_commit.as_ref().map(|commit| commit.record.sequence) {
            self.release(sequence);
        }
        // Advance past the offsets that hold no commit record, such as transaction markers and
        // probes. While a commit record is pending, even the offsets below it must not be skipped:
        // compaction may have removed commit records from there that have not been applied.
        if self.pending_commits.is_empty() && !self.rewinds.contains(&Topic::Positions) {
            self.applied_to = commits_read_to;
        }
        if !self.settled && self.confirmed_at.is_some() {
            self.settled = self.is_at_transaction_boundary();
        }
        let has_checks = self.open_checks().next().is_some();
        self.may_have_checks = has_checks;
    }

    /// Returns whether every record that `commit` names has been read or is known to be lost.
    fn is_complete(&self, commit: &CommitRecord) -> bool {
        self.missing_records(commit)
            .all(|(name, missing)| self.buffers[name].known_missing == Some(*missing))
    }

    /// Returns the records that `commit` names and that have not been read.
    fn missing_records<'c>(
        &self,
        commit: &'c CommitRecord,
    ) -> impl Iterator<Item = (&'c CollectionName, &'c PartitionSequence)> {
        commit.last_records.iter().filter(|(name, last)| !self.buffers[*name].has_read(last))
    }

    /// Returns whether the applied commit record covers every released record. Without an applied
    /// commit record, that is true only for a lane that has never been written to.
    fn is_at_transaction_boundary(&self) -> bool {
        match &self.applied_commit {
            Some(commit) => {
                self.buffers.values().all(|buffer| buffer.released_to <= commit.record.sequence)
            }
            None => self.pending_commits.is_empty() && self.highest_lane_sequence() == 0,
        }
    }

    /// Moves the buffered records whose lane sequence is at most `up_to` into the update.
    fn release(&mut self, up_to: u64) {
        // This runs for every lane after every read, so an idle lane must not visit all its collections.
        if self.buffered_bytes == 0 {
            return;
        }
        for (collection, buffer) in &mut self.buffers {
            if buffer.has_records_up_to(up_to) {
                let released = buffer.release(up_to);
                self.buffered_bytes -= released.iter().map(BufferedRecord::size).sum::<usize>();
                self.update.apply.push((collection.clone(), released));
            }
        }
    }

    /// Reports that every partition has been read up to its high watermark in a watermark poll.
    /// `commits_end` is that watermark for the `positions` partition.
    ///
    /// This either confirms the lane, detects that records are lost, or does nothing because a
    /// commit record below `commits_end` is still pending.
    ///
    /// A record that had been read before the poll began was already committed at that time. All
    /// other records of its transaction are therefore below the watermarks, and any of them that has
    /// still not been read is lost.
    pub fn target_reached(&mut self, progress_at_poll: ReadProgress, commits_end: Offset) {
        let was_read_before_poll =
            |commit: &&CommitEntry| commit.offset < progress_at_poll.commits_read_to;
        if let Some(overdue) = self.pending_commits.iter().rfind(was_read_before_poll).cloned() {
            self.handle_missing_records(&overdue.record);
        } else if self.applied_to >= commits_end {
            // Every commit record has been read, so whatever is still unverified is beyond the lane's end.
            if self.reread_where(|_, buffer| !buffer.checks.unverified.is_empty()) {
                return;
            }
            let lacks_commit_record = self
                .buffers
                .values()
                .any(|buffer| buffer.has_records_up_to(progress_at_poll.highest_lane_sequence));
            if lacks_commit_record {
                // The commit record for these feed records is lost. Store them anyway: the lane's
                // writer finds them in the view, and writes a new commit record that covers them.
                self.force_release();
            } else {
                self.confirmed_at = Some(progress_at_poll.time);
            }
        }
    }

    /// Handles a commit record whose records should all have been read by now.
    ///
    /// The first time that a record is missing, its partition is reread, because the reader's offset
    /// may be left over from a topic that has been recreated. The second time, the record is lost.
    fn handle_missing_records(&mut self, commit: &CommitRecord) {
        for (collection, &missing) in self.missing_records(commit).collect::<Vec<_>>() {
            let buffer = self.buffer_mut(collection);
            if buffer.reread_for == Some(missing) {
                buffer.known_missing = Some(missing);
            } else {
                buffer.reread_for = Some(missing);
                self.reread(Topic::Feed(collection.clone()));
            }
        }
    }

    /// Takes the changes to the store that have accumulated since the last call.
    pub fn take_update(&mut self) -> LaneUpdate {
        std::mem::take(&mut self.update)
    }

    /// Takes the topics that the caller must seek to the start of before it reads again.
    pub fn take_rewinds(&mut self) -> BTreeSet<Topic> {
        std::mem::take(&mut self.rewinds)
    }

    /// Returns the lane's status. `next_offset` returns the reader's next offset in a collection's
    /// partition. The assembler does not check checksums, so `quarantined` is always 0.
    pub fn status(&self, next_offset: impl Fn(&CollectionName) -> Offset) -> LaneStatus {
        let truncated = self
            .record_losses()
            .map(|(name, loss)| (name.clone(), Truncation { loss, read_to: next_offset(name) }));
        let checks = self.open_checks();
        LaneStatus {
            last_commit: self.applied_commit.as_ref().map(|commit| Arc::clone(&commit.record)),
            applied_to: self.applied_to,
            settled: self.settled,
            confirmed_at: self.confirmed_at,
            drained: self.confirmed_at.is_some()
                && self.buffered_bytes == 0
                && self.pending_commits.is_empty(),
            truncated: truncated.collect(),
            checks: checks.map(|(name, checks)| (name.clone(), checks.clone())).collect(),
            quarantined: 0,
        }
    }
}
