//! A feed's lines, in runs. Lines that were applied together share a row, because a page is read
//! several times faster from a few long rows than from a short one for each line.

use std::iter;

use borsh::BorshSerialize;
use itertools::Itertools;
use scrollgate_protocol::{Timestamp, limits::KIB};
use scrollgate_store::{Error, Result, Rows, Transaction};

use super::{FeedState, LINES, split};

/// It fills four of LMDB's pages. Reading or dropping one line costs its whole run.
const RUN_BYTES: usize = 16 * KIB - 64;

#[derive(Clone, Copy, BorshSerialize)]
pub struct Line<'a> {
    pub lane_sequence: u64,
    pub time: Timestamp,
    pub text: &'a [u8],
}

impl<'a> Line<'a> {
    const HEAD_BYTES: usize = 20;

    #[inline]
    fn take_from(run: &mut &'a [u8]) -> Result<Self> {
        let ((lane_sequence, time, length), rest) = split::<(u64, Timestamp, u32)>(run)?;
        let text;
        (text, *run) = rest.split_at_checked(length as usize).ok_or(Error::Corrupt)?;
        Ok(Self { lane_sequence, time, text })
    }
}

impl FeedState {
    /// The lines from a lane sequence on.
    pub(super) fn lines_from<'a>(
        &self,
        rows: Rows<'a>,
        first: u64,
    ) -> Result<impl Iterator<Item = Result<Line<'a>>> + use<'a>> {
        let (mut runs, mut run) = (self.rows_from(rows, LINES, first)?, &[][..]);
        let lines = iter::from_fn(move || {
            if run.is_empty() {
                match runs.next()? {
                    Ok((_, next)) => run = next,
                    Err(error) => return Some(Err(error)),
                }
            }
            Some(Line::take_from(&mut run))
        });
        Ok(lines.skip_while(move |line| matches!(line, Ok(line) if line.lane_sequence < first)))
    }

    /// They are in order, and lie between two stored runs or after the last.
    pub(super) fn add_lines(&self, txn: &mut Transaction, lines: &[Line]) -> Result<()> {
        let mut run = Vec::new();
        for (index, line) in lines.iter().enumerate() {
            line.serialize(&mut run)?;
            let fits = |next: &Line| run.len() + Line::HEAD_BYTES + next.text.len() <= RUN_BYTES;
            if !lines.get(index + 1).is_some_and(fits) {
                txn.put(LINES, &self.line_key(line.lane_sequence), &run)?;
                run.clear();
            }
        }
        Ok(())
    }

    /// `doomed` holds lane sequences, in order.
    pub(super) fn drop_lines(&self, txn: &mut Transaction, mut doomed: &[u64]) -> Result<()> {
        while let Some(&first) = doomed.first()
            && let Some((last, run)) = self.copy_run(txn.rows(), first)?
        {
            let mut rest = &run[..];
            let lines = iter::from_fn(|| (!rest.is_empty()).then(|| Line::take_from(&mut rest)));
            let kept = lines.filter_ok(|line| doomed.binary_search(&line.lane_sequence).is_err());
            let kept: Vec<_> = kept.try_collect()?;
            txn.delete(LINES, &self.line_key(last))?;
            self.add_lines(txn, &kept)?;
            doomed = &doomed[doomed.partition_point(|&at| at <= last)..];
        }
        Ok(())
    }

    /// The run that would hold a lane sequence, with that of its last line.
    fn copy_run(&self, rows: Rows, at: u64) -> Result<Option<(u64, Vec<u8>)>> {
        self.rows_from(rows, LINES, at)?.map_ok(|(last, run)| (last, run.into())).next().transpose()
    }
}
