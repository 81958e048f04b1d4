//! Applies records to the rows of one feed, and keeps the counters in its [`FeedState`] in step.
//!
//! - A change replaces its id's row in [`OBJECTS`], marks the id's previous line as superseded, and
//!   adds a line. If the change carries a new erasure, the id's earlier lines are deleted instead.
//! - A horizon record deletes no rows. Reads ignore the rows that are behind the horizon, so
//!   emptying a large feed does not delay the other feeds.
//! - A tombstone deletes an id that is behind the horizon, with the id's latest line. The lane's
//!   writer writes the tombstones later, in small transactions.

use scrollgate_log::format::{FeedEvent, FeedRecord, Horizon};
use scrollgate_protocol::{Digest, Epoch, Tally, Timestamp};
use scrollgate_store::{Result, Transaction};

use super::{
    DELETES, FEED_TABLES, FeedState, LatestChange, OBJECTS, ObjectRow, SHADOW_BIT, SUPERSEDED,
    Snapshot, SupersededRow, decode_prefix, runs::StoredLine,
};

impl FeedState {
    /// Applies the feed's `records` in order. The caller must save the state afterwards.
    ///
    /// `erasure_budget` is the number of erased lines that the update may still delete.
    pub(crate) fn apply(
        &mut self,
        txn: &mut Transaction,
        records: &[&FeedRecord],
        stores_lines: bool,
        log_id: &str,
        erasure_budget: &mut usize,
    ) -> Result<()> {
        // Lines are added and deleted at the end, so that the new lines can share runs.
        let mut new_lines = Vec::with_capacity(if stores_lines { records.len() } else { 0 });
        let mut lines_to_delete = Vec::new();
        for record in records {
            let FeedRecord { metadata, event, incarnation, .. } = record;
            match event {
                FeedEvent::Change { id, state, line, .. } => {
                    self.latest_time = self.latest_time.max(metadata.time);
                    let (lane_sequence, time) = (record.position(), self.latest_time);
                    let latest = LatestChange { state: *state, lane_sequence, time };
                    if let Some(erased) = self.apply_change(txn, id, latest, stores_lines)? {
                        self.erase_history(txn, erased, &mut lines_to_delete, erasure_budget)?;
                    }
                    if stores_lines {
                        new_lines.push(StoredLine { lane_sequence, time, text: line });
                    }
                }
                FeedEvent::Horizon(horizon) => self.apply_horizon(txn, *horizon)?,
                FeedEvent::Epoch(epoch) => self.epoch = *epoch,
                FeedEvent::Tombstone { id } => {
                    let key = self.object_key(id);
                    if let Some(old) = self.retract_latest(txn, &key)? {
                        lines_to_delete.push(old.latest.lane_sequence);
                    }
                    txn.delete(OBJECTS, &key)?;
                    // A tombstone does not change the feed's checkpoint.
                    continue;
                }
            }
            self.changed_at = metadata.lane_sequence;
            self.sequence = metadata.sequence;
            self.tally = metadata.tally;
            if self.epoch == Epoch::START && self.head > 0 {
                self.epoch = Epoch::of(log_id, *incarnation, metadata.generation);
            }
        }
        if stores_lines {
            self.add_lines(txn, &new_lines)?;
            lines_to_delete.sort_unstable();
            self.delete_lines(txn, &lines_to_delete)?;
        }
        Ok(())
    }

    /// Makes `latest` the latest change of `id`. The caller stores the line. If the change carries a new
    /// erasure, returns the lane sequence of the id's newest erased line.
    fn apply_change(
        &mut self,
        txn: &mut Transaction,
        id: &str,
        latest: LatestChange,
        stores_lines: bool,
    ) -> Result<Option<u64>> {
        let id_hash = Digest::of_id(id).0;
        let key = self.object_key_for_hash(id_hash);
        let mut row = ObjectRow { latest, erasure: latest.state.erasure, previous_line: 0 };
        let mut newest_erased = None;
        if let Some(old) = self.retract_latest(txn, &key)?
            && stores_lines
        {
            let LatestChange { lane_sequence, time, .. } = old.latest;
            let superseded = SupersededRow { time, previous_line: old.previous_line, id_hash };
            txn.save(SUPERSEDED, &self.line_key(lane_sequence), &superseded)?;
            self.superseded += 1;
            // This need not be the erasure's own delete, which compaction may have removed.
            if row.erasure.is_some_and(|erasure| erasure.lane_sequence > lane_sequence) {
                newest_erased = Some(lane_sequence);
            } else {
                row.previous_line = lane_sequence;
            }
        }
        txn.save_with_suffix(OBJECTS, &key, &row, id.as_bytes())?;
        if latest.state.content.is_none() {
            let key = self.line_key(latest.lane_sequence);
            txn.save_with_suffix(DELETES, &key, &latest.time, id.as_bytes())?;
        }
        self.summed.replace(None, latest.state.digest());
        self.ids += 1;
        // An import writes a feed's horizon before the changes below it.
        self.head = self.head.max(latest.lane_sequence);
        Ok(newest_erased)
    }

    /// Removes an id's latest change from the counters, the checksum and [`DELETES`], and returns
    /// that change. The caller must then overwrite or delete the id's row in [`OBJECTS`].
    fn retract_latest(
        &mut self,
        txn: &mut Transaction,
        object_key: &[u8],
    ) -> Result<Option<ObjectRow>> {
        let Some(value) = txn.rows().get(OBJECTS, object_key)? else { return Ok(None) };
        let (row, _) = decode_prefix::<ObjectRow>(value)?;
        let old = row.latest;
        self.ids -= 1;
        if old.lane_sequence <= self.horizon.emptied_at {
            // The object was already removed from the checksum when the feed was emptied.
            self.emptied_ids -= 1;
        } else {
            self.summed.replace(old.state.digest(), None);
        }
        if old.state.content.is_none() {
            txn.delete(DELETES, &self.line_key(old.lane_sequence))?;
        }
        Ok(Some(row))
    }

    fn apply_horizon(&mut self, txn: &Transaction, horizon: Horizon) -> Result<()> {
        if horizon.emptied_at > self.horizon.emptied_at {
            // The feed has been emptied, so none of its stored ids counts any more.
            self.summed = Tally::default();
            self.emptied_ids = self.ids;
            // The exception is when compaction has removed the horizon record that emptied the feed,
            // and this is a later one. The changes between the two have already been applied, and
            // must be counted again.
            if self.head > horizon.emptied_at {
                for object in snapshot(txn).objects(self, 0..=u128::MAX)? {
                    let (_, latest, _) = object?;
                    if latest.lane_sequence > horizon.emptied_at {
                        self.summed.replace(None, latest.state.digest());
                        self.emptied_ids -= 1;
                    }
                }
            }
        }
        self.horizon = horizon;
        self.head = self.head.max(horizon.min_cursor());
        Ok(())
    }

    /// Deletes up to `limit` superseded lines that are from before `cutoff`, or behind the horizon,
    /// where no reader receives them. Returns the number of deleted lines.
    pub(super) fn prune(
        &mut self,
        txn: &mut Transaction,
        cutoff: Timestamp,
        limit: usize,
    ) -> Result<usize> {
        let mut expired = Vec::new();
        for row in snapshot(txn).timestamped_rows(SUPERSEDED, self, 0)?.take(limit) {
            let (lane_sequence, time, _) = row?;
            let is_expired = time < cutoff || lane_sequence <= self.horizon.min_cursor();
            if !is_expired {
                // Stored times never decrease, so no later line has expired either.
                break;
            }
            expired.push(lane_sequence);
        }
        self.delete_superseded(txn, &expired)?;
        Ok(expired.len())
    }

    /// Deletes superseded lines, whose lane sequences must be sorted.
    pub(super) fn delete_superseded(&mut self, txn: &mut Transaction, lines: &[u64]) -> Result<()> {
        self.delete_lines(txn, lines)?;
        for &lane_sequence in lines {
            txn.delete(SUPERSEDED, &self.line_key(lane_sequence))?;
        }
        self.superseded -= lines.len() as u64;
        Ok(())
    }

    /// Deletes all rows whose key starts with this feed's number.
    pub(crate) fn delete_rows(&self, txn: &mut Transaction) -> Result<()> {
        let [first, end] = [self.number, self.number + 1].map(u64::to_be_bytes);
        for table in FEED_TABLES {
            txn.delete_range(table, &first, &end)?;
        }
        Ok(())
    }

    /// Returns the state of an empty shadow copy, whose rows do not collide with this feed's rows.
    pub(crate) fn new_shadow(&self) -> Self {
        Self { number: self.number ^ SHADOW_BIT, ..Self::default() }
    }
}

/// Returns a snapshot for reading one feed's rows, for which the number of lanes is irrelevant.
fn snapshot<'a>(txn: &'a Transaction) -> Snapshot<'a> {
    Snapshot::new(txn.rows(), 1)
}
