//! The follower: the thread that reads the log, and is the only writer of the view's store.
//!
//! The thread repeats [`Follower::step`], which does this for all followed lanes together:
//!
//! 1. Read a batch of records from the log, and pass each record to its lane.
//! 2. If a watermark poll has finished, give each lane its new catch-up target.
//! 3. Let each lane release its complete transactions, and enforce the limit on buffered bytes.
//! 4. Store the released records in one LMDB transaction, and then announce them.
//! 5. Do a bounded amount of rebuilding, and a bounded amount of pruning.
//! 6. Start and stop following lanes (see [`lane_changes`]).
//! 7. Start following any new collections, and start a watermark poll if one is due.
//!
//! The state of each lane is in [`FollowedLane`].

mod lane_changes;

use std::{
    ops::ControlFlow,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use scrollgate_control::{Catalog, Control, SharedCatalog};
use scrollgate_log::{Lane, Log, Partition, Reader, Result, Topic, format::Incarnation};
use scrollgate_protocol::{CollectionName, Feed, Timestamp, limits::MIB};
use scrollgate_runtime::{PlantedBug, TaskGroup};
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    // Unlike the standard library's, this clock can be paused by a simulation.
    time::Instant,
};

use crate::{
    ChangedFeed, LaneStatus, Snapshot, View, ViewContents,
    followed_lane::FollowedLane,
    rebuilder::Rebuilder,
    spans::ApplySpans,
    tables::{LaneState, LaneWrite, ViewWriter},
    watermarks::{self, CatchUpTarget},
};

/// How long a read waits for records when the follower has nothing else to do.
const IDLE_READ_TIMEOUT: Duration = Duration::from_millis(20);
/// How long a read waits for records while other work is in progress.
const BUSY_READ_TIMEOUT: Duration = Duration::from_millis(2);
/// The approximate limit on the records that one read returns.
const READ_BYTES: usize = 2 * MIB;
/// The limit on the buffered records of all lanes together. Above it, the lane with the most
/// buffered bytes is applied without waiting for its commit records, and is unsettled.
const MAX_BUFFERED_BYTES: usize = 128 * MIB;
/// The normal time between the starts of two watermark polls.
const WATERMARK_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The interval that is used instead while [`View::drain`] or an unconfirmed lane needs a poll.
const URGENT_WATERMARK_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The state of the follower thread.
pub struct Follower {
    view: Arc<View>,
    log: Arc<dyn Log>,
    control: Arc<Control>,
    /// The last catalog that was seen. Every lane follows all of its collections.
    catalog: SharedCatalog,
    /// Reads all partitions of all followed lanes.
    reader: Box<dyn Reader>,
    writer: ViewWriter,
    rebuilder: Rebuilder,
    pruning: PruneSchedule,
    /// The followed lanes, in ascending order.
    lanes: Vec<FollowedLane>,
    lane_changes: lane_changes::LaneChanges,
    /// Receives the result of the watermark poll that is in progress, if there is one. The result
    /// has an element for each of `lanes`, or is empty if the whole poll failed.
    watermark_poll: Option<oneshot::Receiver<Vec<Option<CatchUpTarget>>>>,
    watermark_poll_started_at: Instant,
}

/// Schedules pruning. A *pass* visits every feed, in steps that each do a bounded amount of work.
struct PruneSchedule {
    interval: Duration,
    next_pass_at: Instant,
    /// The key of the feed at which the next step starts. `None` if no pass is in progress.
    resume_key: Option<Vec<u8>>,
}

impl Follower {
    /// Prepares to follow the log from where the store left off. Every lane starts unsettled.
    pub fn new(
        view: &Arc<View>,
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        contents: &ViewContents,
        prune_interval: Duration,
    ) -> Result<Self> {
        let writer = view
            .store
            .write(|txn| ViewWriter::open(txn, log.id(), log.lanes(), contents.clone()))?;
        let reader = log.reader()?;
        let mut follower = Self {
            view: Arc::clone(view),
            log: Arc::clone(log),
            control: Arc::clone(control),
            catalog: SharedCatalog::default(),
            reader,
            writer,
            rebuilder: Rebuilder::default(),
            pruning: PruneSchedule {
                interval: prune_interval,
                next_pass_at: Instant::now(),
                resume_key: None,
            },
            lanes: Vec::new(),
            lane_changes: lane_changes::LaneChanges::new(view),
            watermark_poll: None,
            watermark_poll_started_at: Instant::now(),
        };
        follower.resume_lanes()?;
        Ok(follower)
    }

    /// Runs one iteration of the follower. Seals the store and breaks once the process shuts down.
    pub fn step(&mut self, tasks: &TaskGroup) -> Result<ControlFlow<()>> {
        if tasks.is_stopping() {
            self.view.store.seal()?;
            return Ok(ControlFlow::Break(()));
        }
        self.read_records()?;
        if PlantedBug::NoReadBarrier.is_active() {
            // Without lag, a missing barrier would show only by chance.
            std::thread::sleep(Duration::from_millis(50));
        }
        self.collect_watermark_poll();
        self.assemble()?;
        self.store_and_publish()?;
        self.rebuild()?;
        self.prune(tasks.now())?;
        self.change_lanes()?;
        if self.view.is_corrupt.load(Ordering::Relaxed) {
            // Return without sealing the store. The next start then checks the whole cache,
            // and discards it.
            return Err(scrollgate_store::Error::Corrupt.into());
        }
        self.refresh_catalog_and_start_poll()?;
        Ok(ControlFlow::Continue(()))
    }

    /// Returns the state of `lane`, which must be a followed lane.
    fn lane_mut(&mut self, lane: Lane) -> &mut FollowedLane {
        let index = self.lanes.partition_point(|followed| followed.lane < lane);
        &mut self.lanes[index]
    }

    fn read_records(&mut self) -> Result<()> {
        // A watermark poll takes about a millisecond, but its result does not interrupt the read,
        // so a long timeout would delay it. The same applies to the next rebuild or prune step.
        let is_busy = self.watermark_poll.is_some()
            || self.rebuilder.is_busy()
            || self.lane_changes.is_busy()
            || self.pruning.resume_key.is_some();
        let timeout = if is_busy { BUSY_READ_TIMEOUT } else { IDLE_READ_TIMEOUT };
        let timeout = if self.lane_changes.has_chunks_waiting { Duration::ZERO } else { timeout };
        let polled = self.reader.poll(timeout, READ_BYTES)?;
        let costs =
            polled.entries.iter().map(|entry| entry.record.size() + crate::RECORD_COST_BYTES);
        self.view.read_bytes.fetch_add(costs.sum::<usize>() as u64, Ordering::Relaxed);
        self.note_decided_offsets(&polled.entries);
        for entry in &polled.entries {
            if self.follows(entry.partition.lane) {
                self.lane_mut(entry.partition.lane).assembler.receive(entry);
            }
        }
        for partition in polled.out_of_range {
            if self.follows(partition.lane) {
                self.reread_shrunk_partition(partition);
            } else {
                self.reader.assign(&partition, 0)?;
            }
        }
        Ok(())
    }

    /// Starts over on a partition that no longer contains the offset that had been read.
    fn reread_shrunk_partition(&mut self, partition: Partition) {
        tracing::warn!(%partition, "a partition has lost records; reading it from its start");
        if partition.topic == Topic::Positions {
            self.view.lanes[partition.lane as usize].freshness.restart();
        }
        self.lane_mut(partition.lane).assembler.reread(partition.topic);
    }

    /// If the watermark poll has finished, passes its targets to the lanes.
    fn collect_watermark_poll(&mut self) {
        let targets = match self.watermark_poll.as_mut().map(oneshot::Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return,
            Some(result) => result.unwrap_or_default(),
        };
        self.watermark_poll = None;
        for (index, target) in targets.into_iter().enumerate() {
            let followed = &mut self.lanes[index];
            let Some(mut target) = target else { continue };
            if followed.assembler.is_outdated(&target.progress_at_poll) {
                continue;
            }
            let shrunk_topics = std::mem::take(&mut target.shrunk_topics);
            followed.add_target(target);
            let lane = followed.lane;
            for topic in &shrunk_topics {
                self.reread_shrunk_partition(topic.partition(lane));
            }
        }
    }

    /// Releases every lane's complete transactions, and enforces [`MAX_BUFFERED_BYTES`].
    fn assemble(&mut self) -> Result<()> {
        for followed in &mut self.lanes {
            followed.assemble(&mut *self.reader)?;
        }
        let buffered_bytes = |followed: &FollowedLane| followed.assembler.buffered_bytes();
        while self.lanes.iter().map(buffered_bytes).sum::<usize>() > MAX_BUFFERED_BYTES
            && let Some(fullest) =
                self.lanes.iter_mut().max_by_key(|followed| buffered_bytes(followed))
        {
            fullest.assembler.force_release();
        }
        Ok(())
    }

    /// Stores the updates of all lanes in one transaction. Wakes readers and publishes the lanes'
    /// statuses only afterwards, so that every task that is notified can read the new data.
    fn store_and_publish(&mut self) -> Result<()> {
        let statuses: Vec<_> =
            self.lanes.iter().map(|followed| followed.status(&*self.reader)).collect();
        let mut writes = Vec::new();
        for (followed, status) in self.lanes.iter_mut().zip(&statuses) {
            let update = followed.assembler.take_update();
            let state = LaneState::of(status);
            if !update.is_empty() || state != followed.stored_state {
                writes.push(LaneWrite { lane: followed.lane, update, state });
            }
        }
        if !writes.is_empty() {
            let spans = ApplySpans::begin(writes.iter().map(|write| &write.update));
            let changed = self.view.store.write(|txn| self.writer.write(txn, &writes))?;
            self.view.watchers.wake_feeds(&changed);
            self.view.changed_feeds.push(spans.finish(changed));
        }
        for LaneWrite { lane, state, .. } in writes {
            let followed = self.lane_mut(lane);
            if followed.stored_state != state {
                let previous = std::mem::replace(&mut followed.stored_state, state.clone());
                self.announce_filled_projections(lane, (&previous, &self.catalog), &state)?;
                self.view.watchers.wake_tenants(|tenant| self.view.lane_of(tenant) == lane);
            }
        }
        for (followed, status) in self.lanes.iter_mut().zip(statuses) {
            let quarantined = self.rebuilder.quarantined_count(followed.lane);
            let published = &self.view.lanes[followed.lane as usize];
            followed.publish(LaneStatus { quarantined, ..status }, published);
        }
        self.note_caught_up_copies();
        Ok(())
    }

    /// Runs one step of the rebuilder for each settled lane. In an unsettled lane, a checksum
    /// mismatch is expected and is not damage.
    fn rebuild(&mut self) -> Result<()> {
        for followed in &self.lanes {
            if !followed.stored_state.settled {
                self.rebuilder.cancel(followed.lane);
                continue;
            }
            let rebuilt = self.rebuilder.step(
                followed.lane,
                followed.assembler.confirmed_at(),
                &*self.log,
                &self.view.store,
                &mut self.writer,
            )?;
            let changed = rebuilt.into_iter().map(ChangedFeed::with_projections);
            self.view.changed_feeds.push(changed.map(|feed| (feed, None)));
        }
        Ok(())
    }

    /// Runs one step of pruning, if a pass is in progress or is due.
    fn prune(&mut self, now: Timestamp) -> Result<()> {
        let PruneSchedule { interval, next_pass_at, resume_key } = &mut self.pruning;
        if resume_key.is_none() && *next_pass_at <= Instant::now() {
            // The empty key sorts before every feed.
            *resume_key = Some(Vec::new());
            *next_pass_at = Instant::now() + *interval;
        }
        if let Some(first_key) = resume_key.take() {
            let catalog = self.control.catalog();
            *resume_key =
                self.view.store.write(|txn| self.writer.prune(txn, &first_key, &catalog, now))?;
        }
        Ok(())
    }

    /// Picks up any change to the catalog, and then starts a watermark poll if one is due.
    fn refresh_catalog_and_start_poll(&mut self) -> Result<()> {
        let is_urgent = self.view.watermark_poll_requested.load(Ordering::SeqCst)
            || self.lanes.iter().any(FollowedLane::needs_target);
        let interval =
            if is_urgent { URGENT_WATERMARK_POLL_INTERVAL } else { WATERMARK_POLL_INTERVAL };
        let is_due = !self.lanes.is_empty()
            && self.watermark_poll.is_none()
            && self.watermark_poll_started_at.elapsed() >= interval;
        if is_due {
            self.view.watermark_poll_requested.store(false, Ordering::SeqCst);
        }
        // Refresh the catalog after clearing the request, and before building the queries. The poll
        // then covers every collection that the caller of `View::drain` knew when it made the request.
        self.refresh_catalog()?;
        if is_due {
            self.start_watermark_poll();
        }
        Ok(())
    }

    /// Polls the watermarks in a tokio task, so that the follower can keep reading meanwhile.
    fn start_watermark_poll(&mut self) {
        self.watermark_poll_started_at = Instant::now();
        let drains = || self.view.drains.receiver_count();
        let query = |followed: &mut FollowedLane| followed.watermark_query(&*self.reader, drains);
        let queries = self.lanes.iter_mut().map(query).collect();
        let poll = watermarks::poll(Arc::clone(&self.log), queries);
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(async move {
            let targets = poll.await.unwrap_or_else(|error| {
                tracing::debug!(%error, "could not fetch the high watermarks; will retry");
                Vec::new()
            });
            let _ = sender.send(targets);
        });
        self.watermark_poll = Some(receiver);
    }

    /// If the catalog has changed, follows its new collections and wakes all waiting readers.
    fn refresh_catalog(&mut self) -> Result<()> {
        let catalog = self.control.catalog();
        if Arc::ptr_eq(&catalog, &self.catalog) {
            return Ok(());
        }
        for followed in &mut self.lanes {
            for collection in catalog.keys() {
                followed.assembler.follow(collection);
            }
            followed.rewind(&mut *self.reader)?;
        }
        let previous = std::mem::replace(&mut self.catalog, catalog);
        self.view.watchers.wake_tenants(|_| true);
        let removed = removed_projections(&previous, &self.catalog);
        for FollowedLane { lane, stored_state, .. } in &self.lanes {
            self.announce_to_all_tenants(*lane, &removed)?;
            self.announce_filled_projections(*lane, (stored_state, &previous), stored_state)?;
        }
        self.announce_loaded_collections(&previous)
    }

    /// Reports as changed the lane's feeds of each projection that has become readable, which needs both
    /// the lane's state and the catalog to have it.
    fn announce_filled_projections(
        &self,
        lane: Lane,
        (previous_state, previous_catalog): (&LaneState, &Catalog),
        state: &LaneState,
    ) -> Result<()> {
        let filled = state.projections.iter().filter(|entry| {
            let is_readable = |state: &LaneState, catalog: &Catalog| {
                let collection = catalog.get(&entry.collection);
                let projection =
                    collection.and_then(|found| found.projection_at(entry.incarnation));
                projection.is_some_and(|projection| state.covers(&entry.collection, projection))
            };
            is_readable(state, &self.catalog) && !is_readable(previous_state, previous_catalog)
        });
        let filled = Vec::from_iter(filled.map(|entry| (&entry.collection, entry.incarnation)));
        self.announce_to_all_tenants(lane, &filled)
    }

    /// Reports these projections' feeds as changed for every tenant of the lane. A tenant without such a
    /// feed is included, because its account's cursor may have expired.
    fn announce_to_all_tenants(
        &self,
        lane: Lane,
        projections: &[(&CollectionName, Incarnation)],
    ) -> Result<()> {
        if projections.is_empty() {
            return Ok(());
        }
        self.view.store.read(|rows| {
            let mut last_tenant = None;
            for row in Snapshot::new(rows, self.view.lanes()).feeds_in_lane(lane, b"")? {
                let tenant = row?.0.feed.tenant;
                if last_tenant.replace(tenant.clone()).as_ref() != Some(&tenant) {
                    self.view.changed_feeds.push(projections.iter().map(|&(name, incarnation)| {
                        let feed = Feed { tenant: tenant.clone(), collection: name.clone() };
                        (ChangedFeed { feed, incarnation: Some(incarnation) }, None)
                    }));
                }
            }
            Ok(())
        })
    }

    /// Reports as changed every feed of each collection that has finished loading, or has stopped being
    /// private, since `previous`.
    ///
    /// These feeds need another hint. Their earlier hints were sent while the collection was
    /// loading, so the reads that the tenants made in response were refused.
    fn announce_loaded_collections(&self, previous: &Catalog) -> Result<()> {
        let has_become_readable = |name: &str| {
            let settings = previous.get(name).zip(self.catalog.get(name));
            settings.is_some_and(|(old, new)| {
                (old.loading && !new.loading) || (old.private && !new.private)
            })
        };
        if !previous.keys().any(|name| has_become_readable(name)) {
            return Ok(());
        }
        self.view.store.read(|rows| {
            for row in Snapshot::new(rows, self.view.lanes()).feeds(b"")? {
                let (id, _) = row?;
                if has_become_readable(&id.feed.collection) {
                    self.view.changed_feeds.push([(ChangedFeed::with_projections(id.feed), None)]);
                }
            }
            Ok(())
        })
    }
}

/// Returns the projections of `previous` whose definition or collection `current` no longer has.
fn removed_projections<'a>(
    previous: &'a Catalog,
    current: &Catalog,
) -> Vec<(&'a CollectionName, Incarnation)> {
    let all = previous.values().flat_map(|collection| {
        collection.projections.values().map(|projection| (&collection.name, projection.incarnation))
    });
    all.filter(|(name, incarnation)| current.is_removed(name, *incarnation)).collect()
}
