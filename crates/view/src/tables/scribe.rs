//! Writing the view, and checking it against the writer's checksums on the way.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use scrollgate_log::{Lane, format::FeedRecord, lane_of};
use scrollgate_protocol::{CollectionName, Epoch, Feed, Tenant};
use scrollgate_store::{Result, Transaction};

use super::{
    FEEDS, FeedState, LANES, LINES, LaneState, Latest, OBJECTS, Snapshot, TIPS, Tip, feed_key,
    line_key, object_key, tip_key,
};
use crate::{Keep, lane::Step, metrics::METRICS, strand::Held};

pub struct Scribe {
    log_id: String,
    lanes: Lane,
    keep: Keep,
    last_feed_number: u64,
    /// By lane, the feeds whose sums differ. That is damage only while the lane is settled.
    mismatches: Vec<HashMap<Feed, Mismatch>>,
}

struct Mismatch {
    state: FeedState,
    reported: bool,
}

impl Scribe {
    pub fn open(txn: &mut Transaction, log_id: &str, lanes: Lane, keep: Keep) -> Result<Self> {
        let mismatches = (0..lanes).map(|_| HashMap::default()).collect();
        let mut scribe =
            Self { log_id: log_id.into(), lanes, keep, last_feed_number: 0, mismatches };
        for feed in Snapshot::new(txn.rows(), lanes).feeds(None)? {
            let (feed, state) = feed?;
            scribe.last_feed_number = scribe.last_feed_number.max(state.number);
            scribe.compare(lane_of(&feed.tenant, lanes), &feed, state);
        }
        for lane in 0..lanes {
            txn.save(LANES, &lane.to_be_bytes(), &LaneState::default())?;
        }
        Ok(scribe)
    }

    /// Gives the feeds that moved.
    pub fn write(
        &mut self,
        txn: &mut Transaction,
        steps: &[(Lane, Step, LaneState)],
    ) -> Result<Vec<Feed>> {
        let mut moved = Vec::new();
        for (lane, step, state) in steps {
            for collection in &step.forget {
                self.forget(txn, *lane, collection, &mut moved)?;
            }
            for (collection, records) in &step.apply {
                self.apply(txn, *lane, collection, records, &mut moved)?;
            }
            txn.save(LANES, &lane.to_be_bytes(), state)?;
        }
        Ok(moved)
    }

    fn apply(
        &mut self,
        txn: &mut Transaction,
        lane: Lane,
        collection: &CollectionName,
        records: &[Held],
        moved: &mut Vec<Feed>,
    ) -> Result<()> {
        let Some(tip) = records.last().map(Tip::of) else { return Ok(()) };
        let feed_of =
            |tenant: &Tenant| Feed { tenant: tenant.clone(), collection: collection.clone() };
        let mut states = HashMap::default();
        for Held { record, .. } in records {
            let state = match states.entry(&record.tenant) {
                Entry::Occupied(state) => state.into_mut(),
                Entry::Vacant(slot) => slot.insert(self.load(txn, &feed_of(&record.tenant))?),
            };
            self.apply_one(txn, state, record)?;
        }
        let epoch = Epoch::of(&self.log_id, tip.mark.incarnation, tip.mark.generation);
        for (tenant, state) in states {
            let (feed, state) = (feed_of(tenant), FeedState { epoch, ..state });
            txn.save(FEEDS, &feed_key(&feed), &(&feed, state))?;
            self.compare(lane, &feed, state);
            moved.push(feed);
        }
        METRICS.applied.inc_by(records.len() as u64);
        txn.save(TIPS, &tip_key(lane, collection), &(collection, tip))
    }

    fn load(&mut self, txn: &Transaction, feed: &Feed) -> Result<FeedState> {
        if let Some((_, state)) = txn.rows().load::<(Feed, _)>(FEEDS, &feed_key(feed))? {
            return Ok(state);
        }
        self.last_feed_number += 1;
        Ok(FeedState::empty(self.last_feed_number))
    }

    fn apply_one(
        &self,
        txn: &mut Transaction,
        feed: &mut FeedState,
        record: &FeedRecord,
    ) -> Result<()> {
        let FeedRecord { id, stamp, state, line, .. } = record;
        let key = object_key(feed, id);
        let old: Option<Latest> = txn.rows().load(OBJECTS, &key)?;
        feed.summed.replace(old.and_then(|old| old.state.digest()), state.digest());
        (feed.head, feed.sequence, feed.tally) = (stamp.lane_sequence, stamp.sequence, stamp.tally);
        if self.keep == Keep::Lines {
            txn.put(LINES, &line_key(feed, stamp.lane_sequence), line)?;
        }
        txn.save(OBJECTS, &key, &Latest { state: *state, lane_sequence: stamp.lane_sequence })
    }

    fn forget(
        &mut self,
        txn: &mut Transaction,
        lane: Lane,
        collection: &CollectionName,
        moved: &mut Vec<Feed>,
    ) -> Result<()> {
        let mut feeds = Vec::new();
        for feed in Snapshot::new(txn.rows(), self.lanes).feeds(None)? {
            let (feed, state) = feed?;
            if feed.collection == *collection && lane_of(&feed.tenant, self.lanes) == lane {
                feeds.push((feed, state.number));
            }
        }
        for (feed, number) in feeds {
            for table in [OBJECTS, LINES] {
                txn.delete_range(table, &number.to_be_bytes(), &(number + 1).to_be_bytes())?;
            }
            txn.delete(FEEDS, &feed_key(&feed))?;
            self.mismatches[lane as usize].remove(&feed);
            moved.push(feed);
        }
        txn.delete(TIPS, &tip_key(lane, collection))
    }

    fn compare(&mut self, lane: Lane, feed: &Feed, state: FeedState) {
        let mismatches = &mut self.mismatches[lane as usize];
        if state.summed == state.tally {
            mismatches.remove(feed);
        } else {
            mismatches.entry(feed.clone()).or_insert(Mismatch { state, reported: false }).state =
                state;
        }
    }

    /// Logs the evidence for each new mismatch of a settled lane, and counts them all.
    pub fn report_mismatches(&mut self, lane: Lane) -> usize {
        let mismatches = &mut self.mismatches[lane as usize];
        for (feed, Mismatch { state, reported }) in mismatches.iter_mut() {
            if !std::mem::replace(reported, true) {
                tracing::error!(
                    tenant = &*feed.tenant,
                    collection = &*feed.collection,
                    sequence = state.sequence,
                    recorded = %format_args!("{}/{}", state.tally.count, state.tally.checksum),
                    found = %format_args!("{}/{}", state.summed.count, state.summed.checksum),
                    "a feed's objects do not add up to its writer's checksum; withholding it"
                );
            }
        }
        mismatches.len()
    }
}
