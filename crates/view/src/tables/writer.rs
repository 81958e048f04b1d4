//! Write access to the view's tables. Each time that a feed is saved, its computed checksum is
//! compared with the one that the lane's writer recorded.

use std::collections::BTreeSet;

use foldhash::HashSet;
use scrollgate_control::Catalog;
use scrollgate_log::{
    Lane,
    format::{FeedRecord, is_projected},
};
use scrollgate_protocol::{CollectionName, Feed, Timestamp};
use scrollgate_store::{Result, Transaction};

use super::{
    FEEDS, FeedState, LANES, LaneState, MISMATCH_REPORTS, MismatchReport, PARTITION_HEADS,
    SHADOW_BIT, Snapshot, ViewContents, erasure::MAX_ERASED_LINES, gap_key, lane_feed_key,
    partition_head_key,
};
use crate::{
    metrics::METRICS,
    records::{
        BufferedRecord, ChangedFeed, FeedId, LaneUpdate, PartitionHead, group_by_feed, is_numbered,
    },
};

/// One step of pruning examines at most this many feeds, and deletes at most this many lines.
const PRUNE_STEP_LIMIT: usize = 5_000;

/// An update for one lane, and the state that the lane is in after the update.
pub struct LaneWrite {
    pub lane: Lane,
    pub update: LaneUpdate,
    pub state: LaneState,
}

/// When a checksum mismatch was observed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MismatchStage {
    BeforeRebuild,
    AfterRebuild,
}

/// Writes to the view's tables. A store has exactly one, which its follower owns.
pub struct ViewWriter {
    /// The log's id, from which the epochs of feeds are derived.
    log_id: String,
    /// The number of lanes in the log.
    lanes: Lane,
    contents: ViewContents,
    /// The highest feed number that has been assigned, ignoring [`SHADOW_BIT`].
    last_feed_number: u64,
    /// For each lane, the feeds whose computed checksum differs from the recorded one. A mismatch is
    /// damage only while the lane is settled. Before that, compaction can cause it.
    mismatches: Vec<HashSet<FeedId>>,
}

impl ViewWriter {
    /// Recovers the writer's state from the stored feeds, and marks every lane as unsettled, because
    /// the log may have changed while the node was not running. The gaps are read again too.
    pub fn open(
        txn: &mut Transaction,
        log_id: &str,
        lanes: Lane,
        contents: ViewContents,
    ) -> Result<Self> {
        let mismatches = (0..lanes).map(|_| HashSet::default()).collect();
        let mut writer =
            Self { log_id: log_id.into(), lanes, contents, last_feed_number: 0, mismatches };
        for feed in writer.snapshot(txn).feeds(b"")? {
            let (id, state) = feed?;
            writer.last_feed_number = writer.last_feed_number.max(state.number & !SHADOW_BIT);
            writer.update_mismatches(&id, &state);
        }
        for lane in 0..lanes {
            let checks = writer.snapshot(txn).lane_unchecked(lane)?.checks;
            txn.save(LANES, &lane.to_be_bytes(), &LaneState { checks, ..LaneState::default() })?;
            discard_gaps(txn, lane)?;
        }
        Ok(writer)
    }

    /// Returns a snapshot that includes the writes of `txn`.
    pub fn snapshot<'a>(&self, txn: &'a Transaction) -> Snapshot<'a> {
        Snapshot::new(txn.rows(), self.lanes)
    }

    /// Returns the lane's feeds that do not match their writer's checksum.
    pub fn mismatches(&self, lane: Lane) -> &HashSet<FeedId> {
        &self.mismatches[lane as usize]
    }

    /// Stores the update and the new state of each lane. Returns the feeds whose readers must be
    /// notified: those that were discarded, and those whose head or `loading` flag changed.
    pub fn write(
        &mut self,
        txn: &mut Transaction,
        writes: &[LaneWrite],
    ) -> Result<Vec<ChangedFeed>> {
        let mut changed = Vec::new();
        let mut erasure_budget = MAX_ERASED_LINES;
        for LaneWrite { lane, update, state } in writes {
            if update.discards_gaps {
                discard_gaps(txn, *lane)?;
            }
            for gap in &update.gaps {
                txn.save(LANES, &gap_key(*lane, gap.up_to), gap)?;
            }
            if !update.discard.is_empty() {
                self.discard_partitions(txn, *lane, &update.discard, &mut changed)?;
            }
            for (collection, records) in &update.apply {
                self.apply_records(txn, collection, records, &mut erasure_budget, &mut changed)?;
                self.advance_partition_head(txn, *lane, collection, records)?;
            }
            txn.save(LANES, &lane.to_be_bytes(), state)?;
        }
        Ok(changed)
    }

    /// Applies records from one partition to the feeds that they belong to.
    fn apply_records(
        &mut self,
        txn: &mut Transaction,
        collection: &CollectionName,
        records: &[BufferedRecord],
        erasure_budget: &mut usize,
        changed: &mut Vec<ChangedFeed>,
    ) -> Result<()> {
        let stores_lines = self.contents.has_lines_of(collection);
        for (id, feed_records) in group_by_feed(collection, records) {
            let old = self.load_or_create_feed(txn, &id)?;
            let mut new = old;
            new.apply(txn, &feed_records, stores_lines, &self.log_id, erasure_budget)?;
            self.save_feed(txn, &id, &new)?;
            // A projected feed is loading while its original is.
            if old.horizon.loading != new.horizon.loading && !is_projected(id.incarnation) {
                changed.push(ChangedFeed::with_projections(id.feed.clone()));
            }
            if old.head != new.head {
                changed.push(ChangedFeed::only(id));
            }
        }
        METRICS.applied.inc_by(records.len() as u64);
        Ok(())
    }

    /// Applies one feed's records to its rows and to `state`. It does not save `state`.
    pub fn apply_to_feed(
        &self,
        txn: &mut Transaction,
        collection: &CollectionName,
        state: &mut FeedState,
        records: &[&FeedRecord],
    ) -> Result<()> {
        let stores_lines = self.contents.has_lines_of(collection);
        let mut erasure_budget = MAX_ERASED_LINES;
        state.apply(txn, records, stores_lines, &self.log_id, &mut erasure_budget)
    }

    /// Records that the partition has been applied up to the last of `records`.
    fn advance_partition_head(
        &self,
        txn: &mut Transaction,
        lane: Lane,
        collection: &CollectionName,
        records: &[BufferedRecord],
    ) -> Result<()> {
        let key = partition_head_key(lane, collection);
        let head = match records.iter().rfind(|buffered| is_numbered(&buffered.record)) {
            Some(last_numbered) => Some(PartitionHead::of(last_numbered)),
            // All of the records are tombstones, so only the offset of the stored head changes.
            None => txn
                .rows()
                .load::<(CollectionName, PartitionHead)>(PARTITION_HEADS, &key)?
                .map(|(_, head)| head),
        };
        let (Some(head), Some(last)) = (head, records.last()) else { return Ok(()) };
        let head = PartitionHead { next_offset: last.offset + 1, ..head };
        txn.save(PARTITION_HEADS, &key, &(collection, head))
    }

    /// Returns the feed's state, and assigns a feed number if the feed is new.
    pub(super) fn load_or_create_feed(
        &mut self,
        txn: &mut Transaction,
        id: &FeedId,
    ) -> Result<FeedState> {
        let mut state = self.snapshot(txn).feed_unchecked(id)?;
        if state.number == 0 {
            self.last_feed_number += 1;
            state.number = self.last_feed_number;
            let lane = scrollgate_log::lane_of(&id.feed.tenant, self.lanes);
            txn.put(LANES, &lane_feed_key(lane, &id.key()), b"")?;
        }
        Ok(state)
    }

    /// Stores the feed's state, and adds the feed to or removes it from [`Self::mismatches`].
    pub fn save_feed(
        &mut self,
        txn: &mut Transaction,
        id: &FeedId,
        state: &FeedState,
    ) -> Result<()> {
        self.update_mismatches(id, state);
        txn.save(FEEDS, &id.key(), &(id, state))
    }

    fn update_mismatches(&mut self, id: &FeedId, state: &FeedState) {
        let lane = scrollgate_log::lane_of(&id.feed.tenant, self.lanes);
        let mismatches = &mut self.mismatches[lane as usize];
        if state.checksum_matches() {
            mismatches.remove(id);
        } else {
            mismatches.insert(id.clone());
        }
    }

    /// Deletes every feed that came from these collections' partitions in `lane`, and their heads.
    fn discard_partitions(
        &mut self,
        txn: &mut Transaction,
        lane: Lane,
        collections: &BTreeSet<CollectionName>,
        changed: &mut Vec<ChangedFeed>,
    ) -> Result<()> {
        let mut feeds = Vec::new();
        for row in self.snapshot(txn).feeds_in_lane(lane, b"")? {
            let (id, state) = row?;
            if collections.contains(&id.feed.collection) {
                feeds.push((id, state));
            }
        }
        for (id, state) in feeds {
            state.delete_rows(txn)?;
            txn.delete(FEEDS, &id.key())?;
            txn.delete(LANES, &lane_feed_key(lane, &id.key()))?;
            self.mismatches[lane as usize].remove(&id);
            changed.push(ChangedFeed::only(id));
        }
        collections
            .iter()
            .try_for_each(|name| txn.delete(PARTITION_HEADS, &partition_head_key(lane, name)))
    }

    /// Runs one step of pruning, which deletes superseded lines that are erased, or older than their
    /// collection's `history`. The step starts at the feed with the key `first_key`. Returns the key
    /// at which the next step must start, or `None` if this step reached the last feed.
    pub fn prune(
        &mut self,
        txn: &mut Transaction,
        first_key: &[u8],
        catalog: &Catalog,
        now: Timestamp,
    ) -> Result<Option<Vec<u8>>> {
        // Load one feed more than the limit, to learn where the next step starts.
        let feeds = self.snapshot(txn).feeds(first_key)?.take(PRUNE_STEP_LIMIT + 1);
        let mut feeds = feeds.collect::<Result<Vec<_>>>()?;
        let next_feed = if feeds.len() > PRUNE_STEP_LIMIT { feeds.pop() } else { None };
        let mut line_budget = PRUNE_STEP_LIMIT;
        let has_work = |state: &FeedState| state.superseded > 0 || state.erased_after.is_some();
        for (id, old) in feeds.into_iter().filter(|(_, state)| has_work(state)) {
            // A collection that is not live has no `history`. Its cutoff is time 0, so only the
            // lines from before the feed was emptied are pruned.
            let cutoff = catalog
                .live_or_projected(&id.feed.collection, id.incarnation)
                .map(|collection| now.less(collection.history.duration()))
                .unwrap_or_default();
            let mut state = old;
            line_budget -= state.sweep_erased(txn, line_budget)?;
            line_budget -= state.prune(txn, cutoff, line_budget)?;
            if state != old {
                self.save_feed(txn, &id, &state)?;
                METRICS.pruned.inc_by(old.superseded - state.superseded);
            }
            if line_budget == 0 {
                // This feed may have more lines to prune.
                return Ok(Some(id.key()));
            }
        }
        Ok(next_feed.map(|(id, _)| id.key()))
    }

    /// Logs the feed's checksum mismatch, and stores a [`MismatchReport`].
    ///
    /// A report of damage that survived a rebuild is not replaced until the feed has been emptied.
    /// The report thus keeps the values with which that damage was first seen, even after a restart.
    pub fn record_mismatch(
        &self,
        txn: &mut Transaction,
        id: &FeedId,
        stage: MismatchStage,
    ) -> Result<()> {
        let FeedState { sequence, tally: recorded, summed: found, horizon, .. } =
            self.snapshot(txn).feed_unchecked(id)?;
        let Feed { tenant, collection } = &id.feed;
        let action = match stage {
            MismatchStage::BeforeRebuild => "rebuilding it from the log",
            MismatchStage::AfterRebuild => "the log is damaged, so the feed is quarantined",
        };
        tracing::error!(%tenant, %collection, sequence, %recorded, %found, "a feed disagrees with its writer; {action}");

        let found_at = Timestamp::now();
        let earlier: Option<MismatchReport> = txn.rows().load(MISMATCH_REPORTS, &id.key())?;
        if earlier.is_some_and(|earlier| {
            earlier.persists_after_rebuild && earlier.emptied_at == horizon.emptied_at
        }) {
            return Ok(());
        }
        let report = MismatchReport {
            id: id.clone(),
            found_at,
            sequence,
            recorded,
            found,
            persists_after_rebuild: stage == MismatchStage::AfterRebuild,
            emptied_at: horizon.emptied_at,
        };
        txn.save(MISMATCH_REPORTS, &id.key(), &report)
    }
}

fn discard_gaps(txn: &mut Transaction, lane: Lane) -> Result<()> {
    txn.delete_range(LANES, &gap_key(lane, 0), &gap_key(lane, u64::MAX))
}

#[cfg(test)]
mod tests {
    use scrollgate_store::Store;

    use super::*;

    #[test]
    fn a_lane_lists_only_its_own_feeds_until_they_are_discarded() {
        let directory = tempfile::tempdir().unwrap();
        let users: CollectionName = "users".parse().unwrap();
        let tenants = Vec::from_iter(('a'..='z').map(|letter| letter.to_string().parse().unwrap()));
        let test = |txn: &mut Transaction| -> Result<()> {
            let mut writer = ViewWriter::open(txn, "log", 3, ViewContents::Lines)?;
            for tenant in tenants.iter().cloned() {
                let id =
                    FeedId { feed: Feed { tenant, collection: users.clone() }, incarnation: 1 };
                let state = writer.load_or_create_feed(txn, &id)?;
                writer.save_feed(txn, &id, &state)?;
            }
            writer.discard_partitions(txn, 2, &[users.clone()].into(), &mut Vec::new())?;
            for lane in 0..3 {
                let feeds = writer.snapshot(txn).feeds_in_lane(lane, b"")?;
                let expected = tenants
                    .iter()
                    .filter(|tenant| lane != 2 && scrollgate_log::lane_of(tenant, 3) == lane);
                itertools::assert_equal(
                    feeds.map(|feed| feed.unwrap().0.feed.tenant),
                    expected.cloned(),
                );
            }
            Ok(())
        };
        Store::cache(directory.path(), "").unwrap().write(test).unwrap();
    }
}
