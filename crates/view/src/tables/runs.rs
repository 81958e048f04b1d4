//! Stores a feed's lines in *runs*. A run is one row that holds several consecutive lines.
//!
//! Lines that are applied together share a run, because a page is read several times faster from a
//! few long rows than from one short row for each line. A run's key has the lane sequence of its last
//! line, so the first row at or after a lane sequence is the run that would contain that line.

use std::iter;

use borsh::BorshSerialize;
use itertools::Itertools;
use scrollgate_protocol::{Timestamp, limits::KIB};
use scrollgate_store::{Error, Result, Rows, Transaction};

use super::{FeedState, LINES};

/// The size limit of a run, unless it is a single longer line. With the row's overhead, a full run
/// fills four 4 KiB LMDB pages. A higher limit would make it more expensive to read or delete one
/// line, which costs as much as its whole run.
const MAX_RUN_BYTES: usize = 16 * KIB - 64;

/// One line in a run. A run is the concatenation of the Borsh encodings of its lines.
#[derive(Clone, Copy, BorshSerialize)]
pub struct StoredLine<'a> {
    pub lane_sequence: u64,
    pub time: Timestamp,
    /// The line's JSON, without a cursor.
    pub text: &'a [u8],
}

impl<'a> StoredLine<'a> {
    /// The encoded size of the lane sequence (8), the time (8) and the length of the text (4).
    const HEADER_BYTES: usize = 20;

    /// Decodes the first line of `run` without copying its text, and advances `run` past it.
    #[inline]
    fn take_from(run: &mut &'a [u8]) -> Result<Self> {
        let Some((line, rest)) = Self::split_off(run) else { return Err(Error::Corrupt) };
        *run = rest;
        Ok(line)
    }

    /// This runs for every line of a page, where Borsh's own decoding would cost as much as the copying.
    #[inline]
    fn split_off(run: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (lane_sequence, rest) = run.split_first_chunk()?;
        let (time, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let lane_sequence = u64::from_le_bytes(*lane_sequence);
        Some((Self { lane_sequence, time: Timestamp(u64::from_le_bytes(*time)), text }, rest))
    }
}

impl FeedState {
    /// Iterates over the stored lines whose lane sequence is at least `first`.
    pub(super) fn lines_from<'a>(
        &self,
        rows: Rows<'a>,
        first: u64,
    ) -> Result<impl Iterator<Item = Result<StoredLine<'a>>> + use<'a>> {
        let mut runs = self.rows_from(rows, LINES, first)?;
        let mut current_run: &[u8] = &[];
        let lines = iter::from_fn(move || {
            if current_run.is_empty() {
                match runs.next()? {
                    Ok((_, next_run)) => current_run = next_run,
                    Err(error) => return Some(Err(error)),
                }
            }
            Some(StoredLine::take_from(&mut current_run))
        });
        // The first run can begin with earlier lines.
        Ok(lines.skip_while(move |line| matches!(line, Ok(line) if line.lane_sequence < first)))
    }

    /// Stores `lines` as new runs. The lines must be in ascending order, and must not overlap a
    /// stored run: all of them belong in one gap between runs, or after the last run.
    pub(super) fn add_lines(&self, txn: &mut Transaction, lines: &[StoredLine]) -> Result<()> {
        let total: usize =
            lines.iter().map(|line| StoredLine::HEADER_BYTES + line.text.len()).sum();
        let mut run = Vec::with_capacity(total.min(MAX_RUN_BYTES));
        for (index, line) in lines.iter().enumerate() {
            line.serialize(&mut run)?;
            let next_line_fits = lines.get(index + 1).is_some_and(|next| {
                run.len() + StoredLine::HEADER_BYTES + next.text.len() <= MAX_RUN_BYTES
            });
            if !next_line_fits {
                txn.put(LINES, &self.line_key(line.lane_sequence), &run)?;
                run.clear();
            }
        }
        Ok(())
    }

    /// Deletes lines by rewriting each affected run once. `lane_sequences` must be sorted.
    pub(super) fn delete_lines(&self, txn: &mut Transaction, lane_sequences: &[u64]) -> Result<()> {
        let mut remaining = lane_sequences;
        while let Some(&first) = remaining.first()
            && let Some((run_end, run)) = self.copy_run(txn.rows(), first)?
        {
            let mut unread = &run[..];
            let mut kept = Vec::new();
            while !unread.is_empty() {
                let line = StoredLine::take_from(&mut unread)?;
                if remaining.binary_search(&line.lane_sequence).is_err() {
                    kept.push(line);
                }
            }
            txn.delete(LINES, &self.line_key(run_end))?;
            self.add_lines(txn, &kept)?;
            remaining = &remaining[remaining.partition_point(|&sequence| sequence <= run_end)..];
        }
        Ok(())
    }

    /// Finds the run that would contain `lane_sequence`. Returns the lane sequence of its last line,
    /// and a copy of the run, which stays valid while the transaction writes.
    fn copy_run(&self, rows: Rows, lane_sequence: u64) -> Result<Option<(u64, Vec<u8>)>> {
        let runs = self.rows_from(rows, LINES, lane_sequence)?;
        runs.map_ok(|(run_end, run)| (run_end, run.into())).next().transpose()
    }
}
