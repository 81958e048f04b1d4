//! Decides inbox records, and builds the records of one transaction from the outcomes.
//!
//! The builder does no I/O apart from reading a snapshot of the view, and is given the time. That is
//! what lets the simulation run it.

use std::{
    borrow::Cow,
    collections::{BTreeSet, VecDeque},
};

use scrollgate_control::SharedCatalog;
use scrollgate_log::{
    Offset, Record, Topic,
    format::{
        Batch, ChangeOutcome, Command, CommandAction, CommitRecord, FeedEvent, FeedRecord, Horizon,
        InboxRecord, PartitionSequence, QueuedChange, Receipt, RecordMetadata, RejectReason,
        RejectRecord, SequenceGap, WriteMode,
    },
};
use scrollgate_protocol::{Change, CollectionName, Epoch, Feed, Tally, Tenant, Timestamp, line};
use scrollgate_view::{Error, FeedId, LatestChange, Snapshot};

use super::{
    inbox::InboxEntry,
    overlay::{FeedOverlay, Overlay},
    projections::{OriginalChange, fill},
};
use crate::{erasure, guard};

/// The records of one transaction, and the state that the writer adopts once they are committed.
pub struct LaneTransaction {
    pub records: Vec<(Topic, Record)>,
    /// The outcome of every change that was decided, for the metrics.
    pub outcomes: Vec<ChangeOutcome>,
    /// The number of erasures that were applied, for the metrics.
    pub erasures: u64,
    /// The number of changes to projected feeds, for the metrics.
    pub projected_changes: u64,
    /// How often an object or a feed could not be projected, for the metrics.
    pub projection_failures: u64,
    pub overlay: Overlay,
    pub commit_record: CommitRecord,
}

/// The existing state that a transaction's changes are decided against.
pub struct ReadContext<'a> {
    pub log_id: &'a str,
    pub collections: SharedCatalog,
    pub snapshot: Snapshot<'a>,
    /// Committed transactions that `snapshot` may not include, oldest first.
    pub overlays: &'a VecDeque<Overlay>,
    /// Collections whose partition has lost records or does not exist. Nothing is written to them.
    pub unwritable: &'a BTreeSet<CollectionName>,
}

/// Whether a feed is left in the loading state when it is emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterEmptying {
    Loading,
    NotLoading,
}

/// Builds a [`LaneTransaction`]. Each decision sees the effects of the earlier ones.
pub struct TransactionBuilder<'a> {
    pub context: ReadContext<'a>,
    /// The transaction's time, formatted once for all of its lines.
    pub(super) formatted_time: String,
    /// The gap to leave before the first lane sequence that this transaction assigns.
    pub(super) pending_gap: Option<SequenceGap>,
    pub(super) transaction: LaneTransaction,
}

impl<'a> TransactionBuilder<'a> {
    /// Creates an empty transaction. `pending_gap` is written only if the transaction needs a lane
    /// sequence.
    pub fn new(
        context: ReadContext<'a>,
        last_commit: &CommitRecord,
        pending_gap: Option<SequenceGap>,
        now: Timestamp,
    ) -> Self {
        let mut commit_record =
            CommitRecord { time: last_commit.time.max(now), ..last_commit.clone() };
        // This transaction cannot maintain a projection that its catalog lacks.
        commit_record.projections.retain(|entry| fill::is_current(entry, &context.collections));
        Self {
            context,
            pending_gap,
            formatted_time: commit_record.time.to_string(),
            transaction: LaneTransaction {
                records: Vec::new(),
                outcomes: Vec::new(),
                erasures: 0,
                projected_changes: 0,
                projection_failures: 0,
                overlay: Overlay::default(),
                commit_record,
            },
        }
    }

    /// Returns the transaction's time. It is never earlier than that of the lane's previous
    /// transaction, even if the clock has gone back.
    pub fn now(&self) -> Timestamp {
        self.transaction.commit_record.time
    }

    /// Returns whether no record has been added yet.
    pub fn is_empty(&self) -> bool {
        self.transaction.records.is_empty()
    }

    /// Decides one inbox record, and adds the resulting records to the transaction. A malformed record
    /// becomes a reject, so that it does not block the lane.
    pub fn decide(&mut self, entry: &InboxEntry) -> Result<(), Error> {
        self.transaction.commit_record.inbox = Some(entry.position);
        match &entry.record {
            Ok(InboxRecord::Batch(batch)) => self.decide_batch(batch, entry.position.offset)?,
            Ok(InboxRecord::Command(command)) => self.apply_command(command)?,
            Ok(InboxRecord::Import(record)) => self.import(record)?,
            Err(cause) => {
                let detail = format!("inbox offset {}: {cause}", entry.position.offset);
                self.add_reject(RejectRecord {
                    code: "malformed_record".into(),
                    detail,
                    ..RejectRecord::default()
                });
            }
        }
        Ok(())
    }

    /// Appends the commit record, and returns the complete transaction.
    pub fn finish(self) -> LaneTransaction {
        let mut transaction = self.transaction;
        transaction.overlay.lane_sequence = transaction.commit_record.sequence;
        transaction.records.push((Topic::Positions, transaction.commit_record.to_record()));
        transaction
    }

    /// Returns the lane sequence that [`Self::add_feed_record`] will assign next.
    pub(super) fn next_lane_sequence(&self) -> u64 {
        self.pending_gap.as_ref().map_or(self.transaction.commit_record.sequence, |gap| gap.up_to)
            + 1
    }

    /// Returns whether a cursor with this lane sequence comes from changes that the log has lost.
    fn is_lost(&self, Feed { tenant, collection }: &Feed, sequence: u64) -> Result<bool, Error> {
        let lineage = &self.context.collections.lineage;
        if let Some(is_lost) = lineage.is_lost(tenant, Some(collection), sequence) {
            return Ok(is_lost);
        }
        let overlays = self.context.overlays.iter().chain([&self.transaction.overlay]);
        Ok(sequence > self.transaction.commit_record.sequence
            || overlays
                .flat_map(|overlay| &overlay.gap)
                .any(|gap| gap.contains(Some(collection), sequence))
            || self.context.snapshot.is_lost(lineage, tenant, Some(collection), sequence)?)
    }

    pub(super) fn add_reject(&mut self, reject: RejectRecord) {
        let reject = RejectRecord { time: self.now(), ..reject };
        self.transaction.records.push((Topic::Rejects, reject.to_record()));
    }

    pub(super) fn feed_mut(&mut self, id: &FeedId) -> Result<&mut FeedOverlay, Error> {
        self.transaction.overlay.feed_mut(self.context.snapshot, self.context.overlays, id)
    }

    /// Returns the reason why the feed's collection accepts no writes, if there is one.
    fn unwritable_reason(&self, FeedId { feed, incarnation }: &FeedId) -> Option<RejectReason> {
        if self.transaction.commit_record.is_importing() {
            return Some(RejectReason::Importing);
        }
        if self.context.collections.live(&feed.collection, *incarnation).is_none() {
            return Some(RejectReason::CollectionRemoved);
        }
        self.context.unwritable.contains(&feed.collection).then_some(RejectReason::FeedDamaged)
    }

    fn decide_batch(&mut self, batch: &Batch, inbox_offset: Offset) -> Result<(), Error> {
        let mut outcomes = Vec::with_capacity(batch.changes.len());
        self.transaction.records.reserve(batch.changes.len() + 2);
        for queued in &batch.changes {
            let outcome = self.decide_change(batch, queued)?;
            if let ChangeOutcome::Rejected(reason) = outcome {
                let Change { feed, id, version, .. } = &queued.change;
                self.add_reject(RejectRecord {
                    object_id: Some(id.clone()),
                    version: version.as_ref().map(|version| version.spelling.clone()),
                    ..reject_record(feed, queued.change.operation(), reason)
                });
            }
            outcomes.push(outcome);
        }
        self.transaction.outcomes.extend(&outcomes);
        if batch.wants_receipt {
            let receipt = Receipt { batch: batch.id, inbox_offset, outcomes };
            self.transaction.records.push((Topic::Receipts, receipt.to_record()));
        }
        Ok(())
    }

    /// Looks up what is stored for the change's object, and has [`guard::decide`] compare the two. If
    /// the change applies, updates the overlay and adds the feed record.
    fn decide_change(
        &mut self,
        batch: &Batch,
        queued: &QueuedChange,
    ) -> Result<ChangeOutcome, Error> {
        let QueuedChange { incarnation, ref change, erase } = *queued;
        let id = FeedId { feed: change.feed.clone(), incarnation };
        if let Some(reason) = self.unwritable_reason(&id) {
            return Ok(ChangeOutcome::Rejected(reason));
        }
        let ReadContext { snapshot, overlays, .. } = self.context;
        if let WriteMode::Repair { since: Some((_, after)) } = batch.mode
            && self.is_lost(&id.feed, after)?
        {
            let not_erased = ChangeOutcome::Rejected(RejectReason::StaleErasure);
            return Ok(if erase { not_erased } else { ChangeOutcome::Stale });
        }
        let projected_feeds = self.projected_feeds(&id);
        for projected in &projected_feeds {
            if self.feed_mut(projected)?.is_damaged() {
                return Ok(ChangeOutcome::Rejected(RejectReason::FeedDamaged));
            }
        }
        let lane_sequence = self.next_lane_sequence();
        let time = self.now();
        let feed = self.feed_mut(&id)?;
        if feed.is_damaged() {
            return Ok(ChangeOutcome::Rejected(RejectReason::FeedDamaged));
        }
        let stored = feed.latest_change(snapshot, overlays, &id, &change.id)?;
        let outcome = match batch.mode {
            // The repair's cursor has expired. The object may have changed after the cursor and then
            // been purged or emptied, so what is stored cannot show that the repair is safe.
            WriteMode::Repair { since: Some((_, after)) } if after < feed.horizon.min_cursor() => {
                ChangeOutcome::Stale
            }
            mode => guard::decide(mode, feed.epoch, stored.as_ref(), change),
        };
        let (outcome, change) = if erase {
            erasure::decide(outcome, stored.as_ref(), change)
        } else {
            (outcome, Cow::Borrowed(change))
        };
        let change = &*change;
        if outcome != ChangeOutcome::Applied {
            return Ok(outcome);
        }

        let mut state = guard::state_after(stored.as_ref(), change);
        if erase {
            erasure::record(&mut state, change, lane_sequence);
        }
        feed.sequence += 1;
        feed.tally.replace(stored.and_then(|stored| stored.state.digest()), state.digest());
        feed.objects.insert(change.id.clone(), LatestChange { state, lane_sequence, time });
        let sequence = feed.sequence;
        let (origin, mark) = (batch.mode.origin(), erasure::mark(&state, lane_sequence));
        let line = line::render_marked(change, sequence, &self.formatted_time, origin, mark).into();
        let traceparent = batch.traceparent.clone();
        let event = FeedEvent::Change { id: change.id.clone(), state, traceparent, line };
        self.add_feed_record(&id, event)?;
        self.transaction.erasures += u64::from(erase);
        let original = OriginalChange {
            id: &change.id,
            object: change.object.as_ref().map(|object| &*object.text),
            meta: change.meta.as_deref(),
            erases: erase,
            origin,
            traceparent: batch.traceparent.as_ref(),
        };
        for projected in &projected_feeds {
            self.project(projected, &original)?;
        }
        Ok(outcome)
    }

    fn apply_command(&mut self, Command { tenant, action, .. }: &Command) -> Result<(), Error> {
        // `operation` is the name under which a rejected command is listed.
        let (collection, incarnation, operation) = match action {
            CommandAction::Empty(collection, incarnation) => (collection, *incarnation, "empty"),
            CommandAction::SetLoading(collection, incarnation, _) => {
                (collection, *incarnation, "state")
            }
            CommandAction::Erase => return self.erase_tenant(tenant),
        };
        let id = FeedId {
            feed: Feed { tenant: tenant.clone(), collection: collection.clone() },
            incarnation,
        };
        match (self.unwritable_reason(&id), action) {
            (Some(reason), _) => self.add_reject(reject_record(&id.feed, operation, reason)),
            (None, CommandAction::SetLoading(.., loading)) => {
                self.update_horizon(&id, |horizon| horizon.loading = *loading)?
            }
            (None, _) => {
                self.empty_feed(&id, AfterEmptying::Loading)?;
                self.empty_projected_feeds(&id)?;
            }
        }
        Ok(())
    }

    /// Empties all of the tenant's feeds, including those that the view does not have yet.
    fn erase_tenant(&mut self, tenant: &Tenant) -> Result<(), Error> {
        let in_view = self.context.snapshot.feeds_of(tenant)?.into_iter().map(|(id, _)| id);
        let overlays = self.context.overlays.iter().chain([&self.transaction.overlay]);
        let in_overlays = overlays
            .flat_map(|overlay| overlay.feeds.keys())
            .filter(|id| id.feed.tenant == *tenant);
        let feeds: BTreeSet<_> = in_view
            .chain(in_overlays.cloned())
            .map(|id| (id.feed.collection, id.incarnation))
            .collect();
        for (collection, incarnation) in feeds {
            let feed = Feed { tenant: tenant.clone(), collection };
            if self.transaction.commit_record.is_importing() {
                self.add_reject(reject_record(&feed, "erase", RejectReason::Importing));
            } else if self.context.unwritable.contains(&feed.collection) {
                self.add_reject(reject_record(&feed, "erase", RejectReason::FeedDamaged));
            } else {
                self.empty_feed(&FeedId { feed, incarnation }, AfterEmptying::NotLoading)?;
            }
        }
        Ok(())
    }

    /// Drops all of the feed's changes by moving its horizon past them. A retention pass writes their
    /// tombstones later.
    pub fn empty_feed(&mut self, id: &FeedId, after: AfterEmptying) -> Result<(), Error> {
        // The lane sequence that the horizon's own record is about to get.
        let emptied_at = self.next_lane_sequence();
        let loading = after == AfterEmptying::Loading;
        self.feed_mut(id)?.tally = Tally::default();
        self.update_horizon(id, |horizon| *horizon = Horizon { emptied_at, loading, ..*horizon })
    }

    /// Applies `update` to the feed's horizon, and adds a horizon record if that changed it.
    pub fn update_horizon(
        &mut self,
        id: &FeedId,
        update: impl FnOnce(&mut Horizon),
    ) -> Result<(), Error> {
        let horizon = &mut self.feed_mut(id)?.horizon;
        let before = *horizon;
        update(horizon);
        let after = *horizon;
        if after == before { Ok(()) } else { self.add_feed_record(id, FeedEvent::Horizon(after)) }
    }

    /// Adds a record for `event` to the feed's topic, and assigns its sequence numbers.
    ///
    /// The caller must apply the event to the feed's overlay first, because the record carries the
    /// feed's sequence, count and checksum as they are after the event.
    pub fn add_feed_record(&mut self, id: &FeedId, event: FeedEvent) -> Result<(), Error> {
        self.add_record(id, event, None)
    }

    /// Does the same as [`Self::add_feed_record`]. An imported change keeps its position and its time.
    pub(super) fn add_record(
        &mut self,
        id: &FeedId,
        event: FeedEvent,
        imported: Option<(u64, Timestamp)>,
    ) -> Result<(), Error> {
        let (imported_position, imported_time) = imported.unzip();
        let LaneTransaction { records, overlay, commit_record, .. } = &mut self.transaction;
        // Compaction eventually removes a tombstone, so no commit record may depend on one. It repeats
        // the previous record's numbers instead of taking new ones.
        let is_numbered = !matches!(event, FeedEvent::Tombstone { .. });
        if let Some(gap) = self.pending_gap.take_if(|_| is_numbered) {
            records.push((Topic::Positions, gap.to_record()));
            commit_record.skip(&gap);
            overlay.gap = Some(gap);
        }
        let FeedId { feed: Feed { tenant, collection }, incarnation } = id.clone();
        let context = &self.context;
        let feed = overlay.feed_mut(context.snapshot, context.overlays, id)?;
        let new_generation = || PartitionSequence { generation: rand::random(), number: 0 };
        let last_record =
            commit_record.last_records.entry(collection.clone()).or_insert_with(new_generation);
        if is_numbered {
            last_record.number += 1;
            commit_record.sequence += 1;
        }
        // A feed gets its epoch with its first record.
        if feed.epoch == Epoch::START {
            feed.epoch = Epoch::of(context.log_id, incarnation, last_record.generation);
        }
        let metadata = RecordMetadata {
            generation: last_record.generation,
            number: last_record.number,
            lane_sequence: commit_record.sequence,
            sequence: feed.sequence,
            time: imported_time.unwrap_or(commit_record.time),
            tally: feed.tally,
        };
        records.push((
            Topic::Feed(collection),
            FeedRecord { tenant, incarnation, metadata, event, imported_position }.into_record(),
        ));
        Ok(())
    }
}

fn reject_record(feed: &Feed, operation: &str, reason: RejectReason) -> RejectRecord {
    RejectRecord {
        tenant: Some(feed.tenant.clone()),
        collection: Some(feed.collection.clone()),
        operation: Some(operation.into()),
        code: reason.code().into(),
        detail: reason.detail().into(),
        ..RejectRecord::default()
    }
}
