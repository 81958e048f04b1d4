//! What one record does to its feed's rows.
//!
//! A horizon removes nothing: it makes rows void, and their tombstones remove them later. So emptying
//! a large feed does not hold up the others.

use scrollgate_log::format::{Event, FeedRecord, Horizon};
use scrollgate_protocol::{Epoch, Tally, Timestamp};
use scrollgate_store::{Result, Transaction};

use super::{DELETES, FeedState, LINES, Latest, OBJECTS, SUPERSEDED, Snapshot, split};
use crate::Keep;

fn timed(time: Timestamp, rest: &[u8]) -> Vec<u8> {
    [&time.0.to_le_bytes(), rest].concat()
}

impl FeedState {
    pub(crate) fn apply(
        &mut self,
        txn: &mut Transaction,
        record: &FeedRecord,
        keep: Keep,
        log_id: &str,
    ) -> Result<()> {
        let stamp = &record.stamp;
        match &record.event {
            Event::Change { id, state, line, .. } => {
                let (key, place) = (self.key_of(id), self.line_key(stamp.lane_sequence));
                if let Some(old) = self.take_out(txn, &key)?
                    && keep == Keep::Lines
                {
                    txn.save(SUPERSEDED, &self.line_key(old.lane_sequence), &old.time)?;
                    self.superseded += 1;
                }
                let latest =
                    Latest { state: *state, lane_sequence: stamp.lane_sequence, time: stamp.time };
                txn.put(OBJECTS, &key, &[&borsh::to_vec(&latest)?, id.as_bytes()].concat())?;
                if state.content.is_none() {
                    txn.put(DELETES, &place, &timed(stamp.time, id.as_bytes()))?;
                }
                if keep == Keep::Lines {
                    txn.put(LINES, &place, &timed(stamp.time, line))?;
                }
                self.summed.replace(None, state.digest());
                (self.ids, self.head) = (self.ids + 1, stamp.lane_sequence);
            }
            Event::Horizon(horizon) => self.move_horizon(txn, *horizon)?,
            Event::Tombstone { id } => {
                let key = self.key_of(id);
                if let Some(old) = self.take_out(txn, &key)? {
                    txn.delete(OBJECTS, &key)?;
                    txn.delete(LINES, &self.line_key(old.lane_sequence))?;
                }
                return Ok(());
            }
        }
        (self.sequence, self.tally) = (stamp.sequence, stamp.tally);
        if self.epoch == Epoch::START && self.head > 0 {
            self.epoch = Epoch::of(log_id, record.incarnation, stamp.generation);
        }
        Ok(())
    }

    /// Takes an id's latest change out of the sums, and gives it.
    fn take_out(&mut self, txn: &mut Transaction, key: &[u8]) -> Result<Option<Latest>> {
        let Some(value) = txn.rows().get(OBJECTS, key)? else { return Ok(None) };
        let (old, _): (Latest, _) = split(value)?;
        self.ids -= 1;
        match old.lane_sequence <= self.horizon.emptied_at {
            true => self.emptied_ids -= 1,
            false => self.summed.replace(old.state.digest(), None),
        }
        if old.state.content.is_none() {
            txn.delete(DELETES, &self.line_key(old.lane_sequence))?;
        }
        Ok(Some(old))
    }

    fn move_horizon(&mut self, txn: &Transaction, horizon: Horizon) -> Result<()> {
        if horizon.emptied_at > self.horizon.emptied_at {
            (self.summed, self.emptied_ids) = (Tally::default(), self.ids);
            // The cleaner has removed the reset's own record, so newer changes came before this one.
            if self.head > horizon.emptied_at {
                for object in Snapshot::new(txn.rows(), 1).objects(self, 0..=u128::MAX)? {
                    let (_, latest, _) = object?;
                    if latest.lane_sequence > horizon.emptied_at {
                        self.summed.replace(None, latest.state.digest());
                        self.emptied_ids -= 1;
                    }
                }
            }
        }
        (self.horizon, self.head) = (horizon, self.head.max(horizon.limit()));
        Ok(())
    }

    /// Drops up to `at_most` superseded lines that are void or from before a time. Gives their number.
    pub(super) fn prune(
        &mut self,
        txn: &mut Transaction,
        before: Timestamp,
        at_most: usize,
    ) -> Result<usize> {
        let is_due = |at, time| time < before || at <= self.horizon.emptied_at;
        let rows = Snapshot::new(txn.rows(), 1).timed(SUPERSEDED, self, 0)?;
        let due = rows.take_while(|row| !matches!(row, Ok((at, time, _)) if !is_due(*at, *time)));
        let due =
            due.take(at_most).map(|row| Ok(self.line_key(row?.0))).collect::<Result<Vec<_>>>()?;
        for key in &due {
            txn.delete(LINES, key)?;
            txn.delete(SUPERSEDED, key)?;
        }
        self.superseded -= due.len() as u64;
        Ok(due.len())
    }

    pub(crate) fn drop_rows(&self, txn: &mut Transaction) -> Result<()> {
        let [first, end] = [self.number, self.number + 1].map(u64::to_be_bytes);
        [OBJECTS, LINES, SUPERSEDED, DELETES]
            .into_iter()
            .try_for_each(|table| txn.delete_range(table, &first, &end))
    }

    /// An empty feed whose rows lie beside this one's.
    pub(crate) fn twin(&self) -> Self {
        Self { number: self.number ^ super::TWIN, ..Self::default() }
    }
}
