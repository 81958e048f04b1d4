//! Starts and stops following single lanes, and reads the commit records of lanes that have no copy.
//!
//! A stored lane is always either followed or being deleted. A copy that merely lay in the store could
//! miss tombstones, and the age of the cache would not show that.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use scrollgate_log::{
    Entry, Lane, Result, Topic,
    format::{CommitRecord, CopyState, SequenceGap},
};
use tokio::sync::watch;

use super::Follower;
use crate::{Snapshot, View, copy::LaneLoad, followed_lane::FollowedLane, metrics::METRICS};

const SIZE_METRIC_INTERVAL: Duration = Duration::from_secs(1);
/// For about how long the follower stores a snapshot's rows before it attends to the other lanes.
const LOAD_STEP_DURATION: Duration = Duration::from_millis(25);

/// The follower's state for changing its lanes.
pub struct LaneChanges {
    wanted: watch::Receiver<BTreeSet<Lane>>,
    /// The lanes whose rows are being deleted. Such a lane cannot be followed until they are gone.
    deleting: BTreeSet<Lane>,
    /// The lanes that will be followed once their snapshots have been loaded, or found to be unusable.
    loading: Vec<LaneLoad>,
    /// Whether the last step of loading ran out of time, and so probably left chunks waiting.
    pub has_chunks_waiting: bool,
    size_measured_at: Option<Instant>,
}

impl LaneChanges {
    pub fn new(view: &View) -> Self {
        let wanted = view.selection.wanted.subscribe();
        Self {
            wanted,
            deleting: BTreeSet::new(),
            loading: Vec::new(),
            has_chunks_waiting: false,
            size_measured_at: None,
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.deleting.is_empty() || !self.loading.is_empty()
    }
}

impl Follower {
    /// Follows the fixed lanes and the stored ones, and resumes the deletions that were interrupted.
    pub(super) fn resume_lanes(&mut self) -> Result<()> {
        for lane in 0..self.view.lanes() {
            let (has_heads, has_feeds) = self.view.store.read(|rows| {
                let snapshot = Snapshot::new(rows, self.view.lanes());
                let has_feeds = snapshot.feeds_in_lane(lane, b"")?.next().is_some();
                Result::<_>::Ok((!snapshot.partition_heads(lane)?.is_empty(), has_feeds))
            })?;
            if has_heads {
                self.view.selection.wanted.send_modify(|wanted| _ = wanted.insert(lane));
            } else if has_feeds {
                self.lane_changes.deleting.insert(lane);
            }
        }
        let wanted = self.lane_changes.wanted.borrow().clone();
        for lane in (0..self.view.lanes()).filter(|lane| !wanted.contains(lane)) {
            if self.view.reads_commits_of(lane) {
                self.reader.assign(&Topic::Positions.partition(lane), 0)?;
            }
        }
        self.lane_changes.wanted.mark_changed();
        self.change_lanes()
    }

    /// Carries out the last call to [`View::follow`], and does a bounded amount of deleting.
    pub(super) fn change_lanes(&mut self) -> Result<()> {
        if let Some(&lane) = self.lane_changes.deleting.first()
            && self.view.store.write(|txn| self.writer.delete_lane_rows(txn, lane))?
        {
            self.lane_changes.deleting.remove(&lane);
            self.lane_changes.wanted.mark_changed();
        }
        if self.lane_changes.wanted.has_changed().unwrap_or(false) {
            let wanted = self.lane_changes.wanted.borrow_and_update().clone();
            let is_unwanted = |followed: &mut FollowedLane| !wanted.contains(&followed.lane);
            for followed in Vec::from_iter(self.lanes.extract_if(.., is_unwanted)) {
                self.stop_following(followed)?;
            }
            let LaneChanges { loading, deleting, .. } = &mut self.lane_changes;
            for load in loading.extract_if(.., |load| !wanted.contains(&load.lane)) {
                self.view.selection.copies.lock().remove(&load.lane);
                deleting.insert(load.lane);
            }
            for lane in wanted {
                if !self.follows(lane) && !self.lane_changes.deleting.contains(&lane) {
                    self.load_or_follow(lane)?;
                }
            }
        }
        self.continue_loads()?;
        let measured_at = &mut self.lane_changes.size_measured_at;
        if measured_at.is_none_or(|time| time.elapsed() > SIZE_METRIC_INTERVAL) {
            *measured_at = Some(Instant::now());
            METRICS.used_bytes.set(self.view.store.used_bytes()? as i64);
        }
        Ok(())
    }

    pub(super) fn follows(&self, lane: Lane) -> bool {
        self.lanes.binary_search_by_key(&lane, |followed| followed.lane).is_ok()
    }

    /// Follows the lane, after looking for a snapshot of it if the store has none of its records.
    fn load_or_follow(&mut self, lane: Lane) -> Result<()> {
        if self.lane_changes.loading.iter().any(|load| load.lane == lane) {
            return Ok(());
        }
        let lanes = self.view.lanes();
        let heads =
            self.view.store.read(|rows| Snapshot::new(rows, lanes).partition_heads(lane))?;
        let Some(source) = self.view.selection.copy_source.as_deref().filter(|_| heads.is_empty())
        else {
            return self.start_following(lane);
        };
        self.lane_changes.loading.push(LaneLoad::start(source, lane, self.view.copy_kind()));
        self.view.selection.copies.lock().insert(lane, CopyState::Loading);
        Ok(())
    }

    /// Does a bounded amount of loading, and follows the lanes whose load is over.
    fn continue_loads(&mut self) -> Result<()> {
        let deadline = Instant::now() + LOAD_STEP_DURATION;
        for mut load in std::mem::take(&mut self.lane_changes.loading) {
            if load.step(&self.view.store, &mut self.writer, deadline)? {
                self.start_following(load.lane)?;
            } else {
                self.lane_changes.loading.push(load);
            }
        }
        self.lane_changes.has_chunks_waiting = Instant::now() >= deadline;
        Ok(())
    }

    /// Follows the lane from where the store has it, which may be its start.
    fn start_following(&mut self, lane: Lane) -> Result<()> {
        let (partition_heads, state) = self.view.store.read(|rows| {
            let snapshot = Snapshot::new(rows, self.view.lanes());
            Result::<_>::Ok((snapshot.partition_heads(lane)?, snapshot.lane_unchecked(lane)?))
        })?;
        let copy = if partition_heads.is_empty() { CopyState::Loading } else { CopyState::Stored };
        let mut followed = FollowedLane::resume(lane, partition_heads, state, &mut *self.reader)?;
        for collection in self.catalog.keys() {
            followed.assembler.follow(collection);
        }
        followed.rewind(&mut *self.reader)?;
        let index = self.lanes.partition_point(|other| other.lane < lane);
        self.lanes.insert(index, followed);
        // The result of a poll is matched with the lanes by position.
        self.watermark_poll = None;
        self.view.selection.copies.lock().insert(lane, copy);
        Ok(())
    }

    /// Makes the lane unreadable, and starts to delete it.
    fn stop_following(&mut self, followed: FollowedLane) -> Result<()> {
        let lane = followed.lane;
        tracing::info!(lane, "deleting this worker's copy of a lane, which it no longer needs");
        self.watermark_poll = None;
        self.view.selection.copies.lock().remove(&lane);
        self.view.store.write(|txn| self.writer.abandon_lane(txn, lane))?;
        self.lane_changes.deleting.insert(lane);
        self.rebuilder.forget(lane);
        for collection in followed.assembler.collections() {
            self.reader.unassign(&Topic::Feed(collection.clone()).partition(lane))?;
        }
        let published = &self.view.lanes[lane as usize];
        let status = published.status.borrow().clone();
        self.view.selection.decided[lane as usize].send_replace(status.last_decided());
        published.status.send_replace(<_>::default());
        published.freshness.restart();
        METRICS.remove_lane(lane);
        // The assembler may have had commit records that it had not applied.
        self.reader.assign(&Topic::Positions.partition(lane), status.applied_to)
    }

    /// Records the copies that have caught up for the first time.
    pub(super) fn note_caught_up_copies(&self) {
        let mut copies = self.view.selection.copies.lock();
        for followed in &self.lanes {
            if followed.assembler.confirmed_at().is_some() {
                copies.insert(followed.lane, CopyState::Behind);
            }
        }
    }

    /// Publishes how far each inbox has been decided, for the lanes whose status does not show it. A
    /// worker accepts changes for all lanes, and limits the backlog of each.
    pub(super) fn note_decided_offsets(&self, entries: &[Entry]) {
        let mut noted = BTreeSet::new();
        for Entry { partition, record, .. } in entries.iter().rev() {
            let lane = partition.lane;
            if partition.topic != Topic::Positions
                || self.view.is_fixed(lane)
                || noted.contains(&lane)
                || SequenceGap::is_gap(record)
            {
                continue;
            }
            let is_settled = self.view.lanes[lane as usize].status.borrow().settled;
            let offset = if is_settled {
                None
            } else {
                let Ok(commit) = CommitRecord::from_record(record) else { continue };
                commit.inbox.map(|position| position.offset)
            };
            noted.insert(lane);
            self.view.selection.decided[lane as usize]
                .send_if_modified(|last| std::mem::replace(last, offset) != offset);
        }
    }
}
