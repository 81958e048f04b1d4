//! Deletes a lane from the store, in steps that are short enough not to delay the other lanes.
//!
//! The first step deletes the lane's partition heads. A lane that has feeds but no heads is therefore
//! one whose deletion was interrupted. The store reuses the freed pages, but its file does not shrink.

use scrollgate_log::Lane;
use scrollgate_store::{Result, Transaction};

use super::{
    FEED_TABLES, FEEDS, FeedState, LANES, MISMATCH_REPORTS, PARTITION_HEADS, ViewWriter, gap_key,
    lane_feed_key,
};

/// One step deletes about this many small rows.
const STEP_ROWS: usize = 10_000;
/// A large row counts as one more row for each this many bytes.
const ROW_BYTES: usize = 512;
/// The fixed cost of deleting a feed, in rows.
const FEED_ROWS: usize = 10;

impl ViewWriter {
    /// Makes the lane unsettled, and forgets how far it has been read. It must not be written to again
    /// until [`Self::delete_lane_rows`] has finished.
    pub fn abandon_lane(&mut self, txn: &mut Transaction, lane: Lane) -> Result<()> {
        txn.delete(LANES, &lane.to_be_bytes())?;
        txn.delete_range(LANES, &gap_key(lane, 0), &gap_key(lane, u64::MAX))?;
        txn.delete_range(PARTITION_HEADS, &lane.to_be_bytes(), &(lane + 1).to_be_bytes())
    }

    /// Deletes some of an abandoned lane's rows, and returns whether none are left.
    pub fn delete_lane_rows(&mut self, txn: &mut Transaction, lane: Lane) -> Result<bool> {
        let mut budget = STEP_ROWS;
        while budget > 0 {
            let first = self.snapshot(txn).feeds_in_lane(lane, b"")?.next().transpose()?;
            let Some((id, state)) = first else { return Ok(true) };
            // A feed without contents has no mismatch, and pruning does not look for its missing rows.
            let state = FeedState { number: state.number, ..FeedState::default() };
            self.save_feed(txn, &id, &state)?;
            // An interrupted rebuild may have left a shadow copy.
            for copy in [state, state.new_shadow()] {
                copy.delete_some_rows(txn, &mut budget)?;
                if budget == 0 {
                    return Ok(false);
                }
                copy.delete_rows(txn)?;
            }
            txn.delete(FEEDS, &id.key())?;
            txn.delete(MISMATCH_REPORTS, &id.key())?;
            txn.delete(LANES, &lane_feed_key(lane, &id.key()))?;
            budget = budget.saturating_sub(FEED_ROWS);
        }
        Ok(false)
    }
}

impl FeedState {
    /// Deletes the feed's rows until none are left or `budget` is 0.
    fn delete_some_rows(&self, txn: &mut Transaction, budget: &mut usize) -> Result<()> {
        let prefix = self.number.to_be_bytes();
        for table in FEED_TABLES {
            let mut end = (self.number + 1).to_be_bytes().to_vec();
            for row in txn.rows().ascending(table, &prefix, &prefix)? {
                let (key, value) = row?;
                if *budget == 0 {
                    end = key.to_vec();
                    break;
                }
                *budget = budget.saturating_sub(1 + value.len() / ROW_BYTES);
            }
            txn.delete_range(table, &prefix, &end)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_protocol::{Feed, Tenant};
    use scrollgate_store::{Store, Table};

    use super::*;
    use crate::{FeedId, ViewContents, tables::OBJECTS};

    /// Stores a feed of 25,000 rows, which takes three steps to delete.
    fn add_feed(txn: &mut Transaction, writer: &mut ViewWriter, lane: Lane, number: u64) {
        let mut tenants = (0..).map(|n| format!("t{n}").parse::<Tenant>().unwrap());
        let tenant = tenants.find(|tenant| scrollgate_log::lane_of(tenant, 3) == lane).unwrap();
        let id =
            FeedId { feed: Feed { tenant, collection: "users".parse().unwrap() }, incarnation: 1 };
        let state = FeedState { number, ..FeedState::default() };
        writer.save_feed(txn, &id, &state).unwrap();
        txn.put(LANES, &lane_feed_key(lane, &id.key()), b"").unwrap();
        txn.put(PARTITION_HEADS, &[&lane.to_be_bytes()[..], b"users"].concat(), b"").unwrap();
        for hash in 0..25_000 {
            txn.put(OBJECTS, &state.object_key_for_hash(hash), &[0; 100]).unwrap();
        }
    }

    #[test]
    fn deleting_a_lane_keeps_the_others_and_frees_its_space_for_the_next() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::cache(directory.path(), "").unwrap();
        let mut writer =
            store.write(|txn| ViewWriter::open(txn, "log", 3, ViewContents::Lines)).unwrap();
        let add = |writer: &mut ViewWriter, lane, number| {
            let add = |txn: &mut Transaction| {
                add_feed(txn, writer, lane, number);
                Result::<()>::Ok(())
            };
            store.write(add).unwrap();
        };
        let keys = |table| {
            let list = |rows: scrollgate_store::Rows| -> Result<Vec<_>> {
                let all = rows.ascending(Table::number(table), b"", b"")?;
                all.map(|row| Ok(row?.0.to_vec())).collect()
            };
            store.read(list).unwrap()
        };
        let file_size = || directory.path().join("data.mdb").metadata().unwrap().len();

        add(&mut writer, 1, 1);
        store.write(|txn| writer.abandon_lane(txn, 0)).unwrap();
        let only_lane_1 = Vec::from_iter((0..8).map(keys));
        add(&mut writer, 0, 2);
        let size_with_two_lanes = file_size();

        store.write(|txn| writer.abandon_lane(txn, 0)).unwrap();
        let finished =
            [(); 3].map(|()| store.write(|txn| writer.delete_lane_rows(txn, 0)).unwrap());
        assert_eq!(finished, [false, false, true]);
        assert!(Vec::from_iter((0..8).map(keys)) == only_lane_1);

        // The store reuses a page only two transactions after it was freed.
        for _ in 0..2 {
            store.write(|txn| txn.put(LANES, b"other", b"")).unwrap();
        }
        add(&mut writer, 2, 3);
        assert!(file_size() < size_with_two_lanes * 11 / 10);
    }
}
