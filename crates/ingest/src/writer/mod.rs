//! A lane's writer: the loop that decides the records in the lane's inbox.
//!
//! A [`Writer`] is created by [`Writer::take_over`]. Each iteration of its loop then does this:
//!
//! 1. Read the next inbox records ([`inbox`]). Records that arrive during a commit are read together
//!    in the next iteration, so small writes share a transaction under load. On a busy worker, the
//!    writer also waits for other lanes' transactions ([`limiter`]). [Direct writes](crate::direct)
//!    join the inbox records here.
//! 2. Decide them ([`builder`]). The stored state of an object comes from the node's view, or from
//!    the writer's recent transactions if the view may not have applied those yet ([`overlay`]).
//! 3. Commit the feed records, the receipts, the rejects and the commit record in one transaction.
//! 4. Run one step of a retention pass, if a pass is in progress or due ([`retention`]).
//! 5. Run one step of a fill, if a new projection does not cover the lane's data yet ([`projections`]).
//!
//! Steps 4 and 5 wait while the lane is open for an [`import`].
//!
//! Any error ends the writer. [`crate::lanes`] describes what happens next.

mod builder;
mod error;
pub mod hanging;
mod import;
mod inbox;
mod limiter;
mod overlay;
mod projections;
mod retention;
#[cfg(test)]
mod simulation;
mod takeover;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_control::SharedCatalog;
use scrollgate_log::{
    Lane, Topic, TransactionalProducer,
    format::{CommitRecord, InboxRecord, SequenceGap},
};
use scrollgate_protocol::CollectionName;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;
use scrollgate_view::{LaneStatus, RecordLoss};

use crate::{
    direct::{CLAIM_TIMEOUT, DirectWrites, OfferedBatch},
    metrics::METRICS,
};
use builder::{LaneTransaction, ReadContext, TransactionBuilder};
pub use error::WriterError;
use inbox::{InboxEntry, InboxReader};
pub use limiter::TransactionLimiter;
use limiter::TransactionPermit;
use overlay::Overlay;
use projections::ProjectionWork;
use retention::{PassProgress, RetentionPass};

/// The maximum number of transactions by which the writer may be ahead of the view.
const MAX_OVERLAYS: usize = 8;
/// The timeout for each of the writer's waits. A timeout leads to a new takeover, which recovers the
/// lane's state from the log and so does not depend on whatever the writer was waiting for.
const WAIT_TIMEOUT: Duration = Duration::from_mins(1);

/// The writer of one lane, from a takeover until the first error.
pub struct Writer<'a> {
    services: &'a Services,
    tasks: &'a TaskGroup,
    lane: Lane,
    inbox: InboxReader,
    producer: Box<dyn TransactionalProducer>,
    /// The commit record of the lane's latest transaction.
    last_commit: CommitRecord,
    /// The highest lane sequence that this process has tried to commit since it left a gap. While this
    /// is `None`, the next sequences may have been used by changes that a restore has removed.
    own_sequence: Option<u64>,
    /// The highest lane sequence that the view has been seen to apply.
    applied_sequence: u64,
    /// Committed transactions that the view may not have applied yet, oldest first.
    overlays: VecDeque<Overlay>,
    /// The partitions that had lost records at the takeover.
    losses: BTreeMap<CollectionName, RecordLoss>,
    /// The collections in `losses`, and those whose topic has no partition for this lane. Changes to them
    /// are rejected.
    unwritable: BTreeSet<CollectionName>,
    /// Collections that [`Self::check_new_collections`] has checked. Unless `last_commit` names a
    /// record in one of them, its partition is empty.
    checked_collections: BTreeSet<CollectionName>,
    /// The retention pass that is in progress.
    retention_pass: Option<RetentionPass>,
    next_retention_pass_at: Instant,
    projections: ProjectionWork,
}

/// How a writer ended.
pub struct WriterExit {
    pub error: WriterError,
    /// Whether the writer decided at least one inbox record.
    pub made_progress: bool,
    /// The value to pass to the next [`Writer::take_over`] of the lane in this process.
    pub own_sequence: Option<u64>,
}

/// The result of one step of a retention pass, before its transaction is committed.
struct RetentionStep {
    /// The state of the pass after the step.
    pass: RetentionPass,
    progress: PassProgress,
    has_records: bool,
    /// The collection settings that the step used.
    collections: SharedCatalog,
}

/// Blocks the writer's thread until `future` completes, `tasks` is stopped or [`WAIT_TIMEOUT`] passes.
fn wait<T>(
    tasks: &TaskGroup,
    future: impl Future<Output = Result<T, WriterError>>,
) -> Result<T, WriterError> {
    let bounded = async { tokio::time::timeout(WAIT_TIMEOUT, future).await };
    tasks.block_on(bounded).ok_or(WriterError::Stopping)?.unwrap_or(Err(WriterError::Behind))
}

/// Creates the collection's topic if it is missing, and returns whether it has the lane's partition.
///
/// A topic's other faults do not stop the lane, because that would stop every other collection too. The
/// inbox refuses new changes for such a topic, and those that it has accepted are written.
async fn ensure_partition(
    services: &Services,
    name: &CollectionName,
    lane: Lane,
) -> Result<bool, WriterError> {
    let history =
        services.control.catalog().get(name).map(|collection| collection.history.duration());
    match services.log.ensure_history(name, history.unwrap_or_default()).await {
        Ok(()) => Ok(true),
        Err(scrollgate_log::Error::BadTopic(fault)) => Ok(!fault.lacks_partition(lane)),
        Err(error) => Err(error.into()),
    }
}

/// Returns the lane sequence up to which the view has applied the lane.
fn applied_sequence(status: &LaneStatus) -> u64 {
    status.last_commit.as_ref().map_or(0, |commit| commit.sequence)
}

impl Writer<'_> {
    /// Runs the writer until it fails or is stopped.
    pub fn run(mut self, limiter: &TransactionLimiter, direct: &DirectWrites) -> WriterExit {
        direct.connect(self.lane, &self.inbox.direct);
        let decided_before = self.last_commit.inbox;
        let Err(error) = self.run_until_error(limiter, direct);
        WriterExit {
            error,
            made_progress: self.last_commit.inbox != decided_before,
            own_sequence: self.own_sequence,
        }
    }

    fn run_until_error(
        &mut self,
        limiter: &TransactionLimiter,
        direct: &DirectWrites,
    ) -> Result<Infallible, WriterError> {
        loop {
            let (mut entries, permit) = self.next_entries(limiter, direct)?;
            if self.tasks.is_stopping() {
                return Err(WriterError::Stopping);
            }
            if self.conflicts_with_view(&self.services.view.status(self.lane).borrow()) {
                return Err(WriterError::LogChanged);
            }
            if !self.last_commit.is_importing() {
                self.adopt_projections()?;
            }
            if entries.iter().any(InboxEntry::finishes_import) {
                self.prepare_to_finish_import()?;
            }
            if !entries.is_empty() {
                self.decide_and_commit(&mut entries)?;
            }
            drop(permit);
            // A command may have emptied a feed, whose records then need tombstones.
            if entries.iter().any(|entry| matches!(entry.record, Ok(InboxRecord::Command(_)))) {
                self.next_retention_pass_at = Instant::now();
            }
            if !self.last_commit.is_importing() {
                self.advance_retention_pass()?;
                self.advance_fill()?;
            }
            self.drop_applied_overlays();
        }
    }

    /// Decides `entries` in one transaction.
    fn decide_and_commit(&mut self, entries: &mut Vec<InboxEntry>) -> Result<(), WriterError> {
        // The spans end when they are dropped, after the commit.
        let _spans: Vec<_> =
            entries.iter_mut().filter_map(|entry| entry.start_span(self.lane)).collect();
        self.check_new_collections(entries)?;
        let transaction = self.decide(entries)?;
        self.commit(transaction)
    }

    /// Returns the entries for the next transaction, once it may begin. An idle lane has none.
    fn next_entries<'l>(
        &mut self,
        limiter: &'l TransactionLimiter,
        direct: &DirectWrites,
    ) -> Result<(Vec<InboxEntry>, Option<TransactionPermit<'l>>), WriterError> {
        let catalog = self.services.control.catalog();
        let projections = catalog.values().map(|collection| collection.projections.len()).max();
        let copies = 1 + projections.unwrap_or(0);
        if !self.inbox.wait_for_entries(copies)? {
            return Ok((Vec::new(), None));
        }
        let mut offered = Vec::new();
        let mut collect = || {
            let buffered;
            (buffered, offered) = self.inbox.collect(copies)?;
            Ok::<_, WriterError>(buffered + offered.len())
        };
        let permit = if self.services.log.groups_commits() {
            collect()?;
            None
        } else {
            Some(METRICS.wait_seconds.observe_closure_duration(|| limiter.admit(collect))?)
        };
        if !offered.is_empty() {
            self.append_placeholder(direct, offered, copies)?;
        }
        Ok((self.inbox.take_entries(copies), permit))
    }

    /// Gives the offered batches a place in the inbox. If that fails, their requests use the inbox
    /// themselves, and report the error.
    fn append_placeholder(
        &mut self,
        direct: &DirectWrites,
        offered: Vec<OfferedBatch>,
        copies: usize,
    ) -> Result<(), WriterError> {
        let (placeholder, receipt) = direct.new_placeholder();
        let partition = Topic::Inbox.partition(self.lane);
        let append = self.services.log.append(&partition, placeholder.to_record());
        match wait(self.tasks, async { Ok(tokio::time::timeout(CLAIM_TIMEOUT, append).await) })? {
            Ok(Ok(offset)) => self.inbox.attach((placeholder.id, receipt), offset, offered, copies),
            _ => Ok(()),
        }
    }

    /// Builds the transaction that decides `entries`, and claims the direct writes among them. If a
    /// request has withdrawn its batch, the transaction is built again without it.
    fn decide(&mut self, entries: &mut Vec<InboxEntry>) -> Result<LaneTransaction, WriterError> {
        loop {
            let (transaction, ()) = self.build_transaction(|builder| {
                entries.iter().try_for_each(|entry| builder.decide(entry))
            })?;
            let count = entries.len();
            entries.retain_mut(|entry| entry.claim.take().is_none_or(|claim| claim.acquire()));
            if entries.len() == count {
                return Ok(transaction);
            }
        }
    }

    /// Returns whether the view has found something in the log that this writer does not know of.
    fn conflicts_with_view(&self, status: &LaneStatus) -> bool {
        if status.settled {
            // Partitions have lost records since the takeover, or the log has been restored.
            status.losses() != self.losses || applied_sequence(status) < self.applied_sequence
        } else {
            // The view has applied everything and is still not settled, so the lane has records that
            // no commit record names.
            status.drained
        }
    }

    /// Waits until the lane is settled, and the view has applied it up to the lane sequence `sequence`.
    fn wait_for_view(&self, sequence: u64) -> Result<(), WriterError> {
        let status = self.services.view.wait_for(self.lane, |status| {
            let has_caught_up = status.settled && applied_sequence(status) >= sequence;
            has_caught_up || self.conflicts_with_view(status)
        });
        let status = wait(self.tasks, async { Ok(status.await) })?;
        if self.conflicts_with_view(&status) { Err(WriterError::LogChanged) } else { Ok(()) }
    }

    fn drop_applied_overlays(&mut self) {
        let status = self.services.view.status(self.lane);
        let applied = applied_sequence(&status.borrow());
        self.applied_sequence = self.applied_sequence.max(applied);
        self.overlays.retain(|overlay| overlay.lane_sequence > applied);
    }

    /// Prepares for any collection in `entries` that this writer has not seen before, or whose
    /// incarnation is newer than this node's copy of the control topic.
    ///
    /// This catches up with the control topic, ensures that the collection's topic exists, and waits
    /// for the view to read the lane to its end. The last step is needed because a partition can hold
    /// records even though the commit record names none.
    fn check_new_collections(&mut self, entries: &[InboxEntry]) -> Result<(), WriterError> {
        let Services { control, view, .. } = self.services;
        let catalog = control.catalog();
        let is_new = |&(name, incarnation): &(&CollectionName, _)| {
            let has_seen = self.last_commit.last_records.contains_key(name)
                || self.checked_collections.contains(name);
            !has_seen || !catalog.knows(name, incarnation)
        };
        let targeted = entries.iter().flat_map(InboxEntry::collections);
        let new: BTreeSet<_> = targeted.filter(is_new).map(|(name, _)| name.clone()).collect();
        if new.is_empty() {
            return Ok(());
        }
        let mut lacking_partition = BTreeSet::new();
        let status = wait(self.tasks, async {
            control.catch_up().await?;
            let collections = control.catalog();
            for collection in new.iter().filter_map(|name| collections.get(name)) {
                if !ensure_partition(self.services, &collection.name, self.lane).await? {
                    lacking_partition.insert(collection.name.clone());
                }
            }
            Ok(view.drain(self.lane).await)
        })?;
        if self.conflicts_with_view(&status) {
            return Err(WriterError::LogChanged);
        }
        // A topic that lacks the partition is checked again for every change, until it has been corrected.
        for name in new {
            if lacking_partition.contains(&name) {
                self.unwritable.insert(name);
            } else if control.catalog().contains_key(&name) {
                if !self.losses.contains_key(&name) {
                    self.unwritable.remove(&name);
                }
                self.checked_collections.insert(name);
            }
        }
        Ok(())
    }

    /// Runs one step of a retention pass, if a pass is in progress or due.
    fn advance_retention_pass(&mut self) -> Result<(), WriterError> {
        if self.retention_pass.is_none() && self.next_retention_pass_at <= Instant::now() {
            self.retention_pass = Some(RetentionPass::default());
            self.next_retention_pass_at = Instant::now() + self.services.retention_interval;
        }
        let Some(pass_before) = self.retention_pass.clone() else { return Ok(()) };
        // A retention pass finds its work in the view, without consulting the overlays.
        self.wait_for_view(self.last_commit.sequence)?;
        let control = &self.services.control;
        let lane = self.lane;
        let (transaction, step) = self.build_transaction(|builder| {
            // Advance a copy, so that the step can be repeated if its transaction is discarded.
            let mut pass = pass_before.clone();
            let progress = pass.step(builder, lane)?;
            Ok(RetentionStep {
                pass,
                progress,
                has_records: !builder.is_empty(),
                collections: builder.context.collections.clone(),
            })
        })?;
        if step.has_records {
            // A purge cannot be undone, and `tombstone_retention` may have just been raised. Commit
            // only if the settings that the step used are still the latest.
            let caught_up = wait(self.tasks, async { Ok(control.catch_up().await.is_ok()) })?;
            if !caught_up {
                // Abandon this pass. The next one will find the same work.
                self.retention_pass = None;
                return Ok(());
            }
            if !Arc::ptr_eq(&step.collections, &control.catalog()) {
                // The next iteration repeats this step with the new settings.
                return Ok(());
            }
            self.commit(transaction)?;
        }
        match step.progress {
            PassProgress::InProgress => self.retention_pass = Some(step.pass),
            PassProgress::Finished => {
                if step.pass.must_repeat {
                    self.next_retention_pass_at = Instant::now();
                }
                self.retention_pass = None;
            }
        }
        Ok(())
    }

    /// Builds a transaction by calling `fill` on one snapshot of the view, and returns it with the
    /// result of `fill`. If the lane is not settled, waits until it is and tries again.
    fn build_transaction<T>(
        &mut self,
        fill: impl Fn(&mut TransactionBuilder) -> Result<T, scrollgate_view::Error>,
    ) -> Result<(LaneTransaction, T), WriterError> {
        if self.overlays.len() >= MAX_OVERLAYS {
            self.wait_for_view(self.overlays[0].lane_sequence)?;
            self.drop_applied_overlays();
        }
        let Services { log, control, .. } = self.services;
        if control.level() >= 2 {
            self.last_commit.lanes = Some(log.lanes());
        }
        let needs_gap = self.last_commit.lanes.is_some() && self.own_sequence.is_none();
        let new_gap =
            || SequenceGap::new(self.last_commit.sequence, BTreeMap::new(), rand::random());
        loop {
            // An incomplete catalog would make valid changes look like those of a removed collection.
            let collections = control.complete_catalog()?;
            let built = self.services.view.read(|snapshot| {
                if snapshot.lane(self.lane)?.truncated != self.losses {
                    // This becomes `LogChanged` below.
                    return Ok(None);
                }
                let context = ReadContext {
                    log_id: log.id(),
                    collections,
                    snapshot,
                    overlays: &self.overlays,
                    unwritable: &self.unwritable,
                };
                let mut builder = TransactionBuilder::new(
                    context,
                    &self.last_commit,
                    needs_gap.then(new_gap),
                    self.tasks.now(),
                );
                let output = fill(&mut builder)?;
                Ok(Some((builder.finish(), output)))
            });
            match built {
                Err(scrollgate_view::Error::Unsettled) => {
                    self.wait_for_view(self.last_commit.sequence)?
                }
                built => return built?.ok_or(WriterError::LogChanged),
            }
        }
    }

    /// Commits the transaction, and updates the writer's state only if that succeeds.
    fn commit(&mut self, transaction: LaneTransaction) -> Result<(), WriterError> {
        let LaneTransaction { records, outcomes, overlay, commit_record, .. } = transaction;
        if self.own_sequence.is_some() || overlay.gap.is_some() {
            self.own_sequence = Some(commit_record.sequence);
        }
        METRICS.commit_seconds.observe_closure_duration(|| self.producer.commit(records))?;
        for outcome in outcomes {
            METRICS.count_outcome(outcome);
        }
        METRICS.erasures.inc_by(transaction.erasures);
        METRICS.projected_changes.inc_by(transaction.projected_changes);
        METRICS.projection_failures.inc_by(transaction.projection_failures);
        if commit_record.projections.len() < self.last_commit.projections.len() {
            // The feeds of a projection that has been removed need emptying.
            self.next_retention_pass_at = Instant::now();
        }
        // A transaction that used no lane sequence applied no change and moved no horizon, so it
        // needs no overlay.
        if commit_record.sequence > self.last_commit.sequence {
            self.overlays.push_back(overlay);
        }
        self.last_commit = commit_record;
        if self.producer.needs_reinit() { Err(WriterError::ProducerNeedsReinit) } else { Ok(()) }
    }
}
