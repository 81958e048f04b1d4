//! The follower's state for one lane.
//!
//! A [`TransactionAssembler`] does no I/O. [`FollowedLane`] connects it to the log's reader, tracks
//! the catch-up targets that confirm it, and publishes its status.

use std::{collections::BTreeMap, time::Instant};

use scrollgate_log::{Lane, Reader, Result, Topic};
use scrollgate_protocol::{CollectionName, limits};

use crate::{
    assembler::{ReadProgress, TransactionAssembler},
    metrics::METRICS,
    records::PartitionHead,
    status::{LaneStatus, PublishedLane, Truncation},
    tables::LaneState,
    watermarks::{CatchUpTarget, WatermarkQuery},
};

/// A lane keeps its oldest and its newest catch-up target.
const MAX_TARGETS: usize = 2;
/// The number of collections in a routine watermark poll of a settled lane.
const POLLED_COLLECTIONS: usize = 50;

/// One lane that this node copies.
pub struct FollowedLane {
    pub lane: Lane,
    pub assembler: TransactionAssembler,
    /// The oldest and the newest target that have not confirmed the lane yet, in that order.
    ///
    /// Both are needed. A lane that lags behind its writer may never reach the newest target before
    /// it is replaced. A lane whose partition has shrunk can never reach an older one.
    targets: Vec<CatchUpTarget>,
    /// The lane's state as it was last written to the store.
    pub stored_state: LaneState,
    /// The basis of the lag metric. Unlike the assembler's `confirmed_at`, this time is kept when
    /// the lane is unsettled. Before the first confirmation, it is the time of the start.
    last_confirmed_at: Instant,
    /// The number of watermark polls so far, which selects the collections of the next one.
    polls: usize,
}

impl FollowedLane {
    /// Assigns the lane's partitions to `reader`. Feed partitions continue after their stored heads.
    /// The `positions` partition is always read from its start, because commit records are not
    /// stored in the view.
    pub fn resume(
        lane: Lane,
        partition_heads: BTreeMap<CollectionName, PartitionHead>,
        stored_state: LaneState,
        reader: &mut dyn Reader,
    ) -> Result<Self> {
        reader.assign(&Topic::Positions.partition(lane), 0)?;
        for (collection, head) in &partition_heads {
            reader.assign(&Topic::Feed(collection.clone()).partition(lane), head.next_offset)?;
        }
        Ok(Self {
            lane,
            assembler: TransactionAssembler::new(partition_heads, stored_state.checks.clone()),
            targets: Vec::new(),
            stored_state,
            last_confirmed_at: Instant::now(),
            polls: 0,
        })
    }

    /// Returns whether the lane is unconfirmed and has fewer targets than it can keep, in which case
    /// the next watermark poll should start early.
    pub fn needs_target(&self) -> bool {
        self.assembler.confirmed_at().is_none() && self.targets.len() < MAX_TARGETS
    }

    /// Builds the lane's query for a watermark poll that is about to start. It has every partition
    /// if `drains`, the number of calls of [`View::drain`](crate::View::drain) in progress, is above 0.
    pub fn watermark_query(
        &mut self,
        reader: &dyn Reader,
        drains: impl Fn() -> usize,
    ) -> WatermarkQuery {
        // Take the time first. A drain that is not counted yet then cannot be satisfied by this poll.
        let time = Instant::now();
        let count = if drains() > 0 { usize::MAX } else { POLLED_COLLECTIONS };
        self.polls += 1;
        let polled = self.assembler.collections_to_poll(self.polls * POLLED_COLLECTIONS, count);
        let with_next_offset = |topic: Topic| {
            let partition = topic.partition(self.lane);
            let next_offset = reader.next_offset(&partition);
            (partition, next_offset)
        };
        let (commit_partition, commits_read_to) = with_next_offset(Topic::Positions);
        let highest_lane_sequence = self.assembler.highest_lane_sequence();
        let feed_topics = polled.iter().copied().cloned().map(Topic::Feed);
        let unchecked_feeds =
            polled.iter().copied().filter(|name| self.assembler.needs_low_watermark(name));
        let unchecked_topics = unchecked_feeds
            .cloned()
            .map(Topic::Feed)
            .chain((commits_read_to == 0).then_some(Topic::Positions));
        WatermarkQuery {
            unchecked_starts: unchecked_topics.map(|topic| topic.partition(self.lane)).collect(),
            progress: ReadProgress { time, commits_read_to, highest_lane_sequence },
            commit_partition,
            feed_partitions: feed_topics.map(with_next_offset).collect(),
        }
    }

    /// Adds the newest target. If the lane already has two, this replaces the newer of them.
    pub fn add_target(&mut self, target: CatchUpTarget) {
        self.targets.truncate(MAX_TARGETS - 1);
        self.targets.push(target);
    }

    /// Moves `reader` to the start of each partition that the assembler has asked to read from there.
    pub fn rewind(&mut self, reader: &mut dyn Reader) -> Result<()> {
        for topic in self.assembler.take_rewinds() {
            reader.assign(&topic.partition(self.lane), 0)?;
        }
        Ok(())
    }

    /// Releases the lane's complete transactions, and updates whether it is confirmed and settled.
    pub fn assemble(&mut self, reader: &mut dyn Reader) -> Result<()> {
        // Rewind first, so that the reader's offsets below refer to what the assembler has received.
        self.rewind(reader)?;
        let commits_read_to = reader.next_offset(&Topic::Positions.partition(self.lane));
        self.assembler.assemble(commits_read_to);

        self.targets.retain(|target| !self.assembler.is_outdated(&target.progress_at_poll));
        let newest_reached = self.targets.iter_mut().rposition(|target| target.is_reached(reader));
        if let Some(index) = newest_reached {
            let target = &mut self.targets[index];
            self.assembler.check_starts(std::mem::take(&mut target.low_watermarks));
            if !self.assembler.is_outdated(&target.progress_at_poll) {
                self.assembler.target_reached(target.progress_at_poll, target.commits_end);
            }
            self.assembler.assemble(commits_read_to);
            // A target that was reached but did not confirm the lane is kept, and is tried again.
            let confirmed_at = self.assembler.confirmed_at();
            self.targets.retain(|target| Some(target.progress_at_poll.time) > confirmed_at);
        }
        if self.assembler.confirmed_at().is_some_and(|time| time.elapsed() > limits::CUT_OFF) {
            tracing::warn!(
                lane = self.lane,
                "could not confirm for 30 s that the lane is up to date; not serving it until it \
                 has caught up with the log"
            );
            self.assembler.unsettle();
        }
        self.rewind(reader)
    }

    /// Returns the assembler's status, in which `quarantined` is not filled in.
    pub fn status(&self, reader: &dyn Reader) -> LaneStatus {
        self.assembler
            .status(|name| reader.next_offset(&Topic::Feed(name.clone()).partition(self.lane)))
    }

    /// Publishes `status` to waiting tasks and to the metrics. The updates that it describes must
    /// already be stored.
    pub fn publish(&mut self, status: LaneStatus, published: &PublishedLane) {
        let applied_to = status.applied_to;
        self.last_confirmed_at = status.confirmed_at.unwrap_or(self.last_confirmed_at);
        let label = [self.lane.to_string()];
        METRICS.lag.with_label_values(&label).set(self.last_confirmed_at.elapsed().as_secs_f64());
        if status != *published.status.borrow() {
            for (collection, Truncation { loss, .. }) in &status.truncated {
                if !published.status.borrow().truncated.contains_key(collection) {
                    tracing::error!(lane = self.lane, %collection, "feeds are not served, because {loss}");
                }
            }
            // Damage can be assessed only in a settled lane. Until then these keep their last values.
            if status.settled {
                METRICS.mismatched_feeds.with_label_values(&label).set(status.quarantined as i64);
                METRICS
                    .truncated_partitions
                    .with_label_values(&label)
                    .set(status.truncated.len() as i64);
            }
            METRICS.settled.with_label_values(&label).set(status.settled.into());
            published.status.send_replace(status);
        }
        published.freshness.advance(applied_to);
    }
}
