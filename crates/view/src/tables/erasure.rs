//! Deletes the earlier lines of erased objects, in bounded steps.
//!
//! An erasure normally deletes them at once. But a long history could keep the follower, and so every
//! lane, waiting for minutes. So one update deletes only [`MAX_ERASED_LINES`]. If lines remain, the feed is
//! marked, reads check each of its superseded lines, and pruning deletes the rest.

use scrollgate_store::{Result, Rows, Transaction};

use super::{FeedState, OBJECTS, ObjectRow, SUPERSEDED, SupersededRow, decode_prefix};

/// The maximum number of lines that the erasures of one update delete.
pub const MAX_ERASED_LINES: usize = 5_000;

impl FeedState {
    /// Adds the superseded line `newest` and its id's earlier lines to `lines_to_delete`, and removes
    /// their rows from [`SUPERSEDED`], as far as `budget` allows.
    pub(super) fn erase_history(
        &mut self,
        txn: &mut Transaction,
        newest: u64,
        lines_to_delete: &mut Vec<u64>,
        budget: &mut usize,
    ) -> Result<()> {
        let mut line = newest;
        // Pruning removes the oldest lines first, so the first missing row ends the search.
        while let Some(row) = txn.rows().load::<SupersededRow>(SUPERSEDED, &self.line_key(line))? {
            if *budget == 0 {
                self.erased_after = Some(0);
                break;
            }
            *budget -= 1;
            txn.delete(SUPERSEDED, &self.line_key(line))?;
            self.superseded -= 1;
            lines_to_delete.push(line);
            line = row.previous_line;
        }
        Ok(())
    }

    /// Returns whether a stored line has been erased, and is only waiting for its deletion.
    #[inline]
    pub(super) fn is_erased(&self, rows: Rows, line: u64) -> Result<bool> {
        if self.erased_after.is_none() {
            return Ok(false);
        }
        let Some(row) = rows.load::<SupersededRow>(SUPERSEDED, &self.line_key(line))? else {
            return Ok(false);
        };
        // An id without a row has been purged. Its lines are behind the horizon, where pruning finds them.
        let object = rows.get(OBJECTS, &self.object_key_for_hash(row.id_hash))?;
        let object = object.map(decode_prefix::<ObjectRow>).transpose()?;
        let erasure = object.and_then(|(object, _)| object.erasure);
        Ok(erasure.is_some_and(|erasure| erasure.lane_sequence > line))
    }

    /// If the feed is marked, examines its next `limit` superseded lines, and deletes the erased ones.
    /// Returns how many it has examined.
    pub(super) fn sweep_erased(&mut self, txn: &mut Transaction, limit: usize) -> Result<usize> {
        let Some(after) = self.erased_after else { return Ok(0) };
        let (mut examined, mut last, mut erased) = (0, after, Vec::new());
        for row in self.rows_from(txn.rows(), SUPERSEDED, after + 1)?.take(limit) {
            (examined, last) = (examined + 1, row?.0);
            if self.is_erased(txn.rows(), last)? {
                erased.push(last);
            }
        }
        self.delete_superseded(txn, &erased)?;
        self.erased_after = (examined == limit).then_some(last);
        Ok(examined)
    }
}
