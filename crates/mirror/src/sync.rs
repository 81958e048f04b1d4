//! Applying a feed's lines to a table, and checking every checkpoint.

use anyhow::Result;
use indicatif::ProgressBar;
use scrollgate_client::{Bucket, Event, Feed, Lines};
use scrollgate_protocol::{Tally, limits::MIB};

use crate::{
    Differs,
    database::Intent,
    next_line, progress,
    table::{Changes, Slot, Tables},
    wait,
};

/// A transaction ends at a checkpoint, or with the change that passes either of these.
const BATCH_CHANGES: usize = 10_000;
const BATCH_BYTES: usize = 8 * MIB;

pub struct Replica {
    slot: Slot,
    pub cursor: String,
    pub tally: Tally,
}

impl Replica {
    /// The sum is recomputed and not stored, so a row that changed meanwhile fails the next checkpoint.
    pub fn open(tables: &mut Tables, slot: Slot) -> Result<Self> {
        if tables.cursor(slot)?.is_none() {
            tables.transaction(Intent::Write, |tables| tables.create(slot, ""))?;
        }
        let cursor = tables.cursor(slot)?.unwrap_or_default();
        Ok(Self { slot, cursor, tally: tables.tally(slot)? })
    }

    /// For after the switch.
    pub fn into_live(self) -> Self {
        Self { slot: Slot::Live, ..self }
    }

    pub fn catch_up(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        let size = |bucket: &Bucket| match bucket {
            Bucket::Prefix { tally, .. } => tally.count,
            Bucket::Object { .. } => 1,
        };
        let bar = progress("copying", None);
        let bar = match self.cursor.is_empty() && !bar.is_hidden() {
            true => {
                progress("copying", Some(wait(feed.digests(""))?.buckets.iter().map(size).sum()))
            }
            false => bar,
        };
        self.apply(tables, feed.catch_up(&self.cursor), &bar)
    }

    pub fn follow(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        self.apply(tables, feed.follow(&self.cursor), &ProgressBar::hidden())
    }

    fn apply(&mut self, tables: &mut Tables, mut lines: Lines, bar: &ProgressBar) -> Result<()> {
        let (mut changes, mut bytes) = (Changes::new(), 0);
        while let Some(line) = next_line(&mut lines)? {
            if let Some((id, object)) = line.change() {
                changes.insert(id.into(), object.map(Into::into));
                bytes += line.text.len();
            }
            let checkpoint =
                if let Event::Checkpoint(tally) = line.event { Some(tally) } else { None };
            if checkpoint.is_some() || changes.len() >= BATCH_CHANGES || bytes >= BATCH_BYTES {
                self.commit(tables, &std::mem::take(&mut changes), line.cursor, checkpoint)?;
                bar.set_position(self.tally.count);
                bytes = 0;
            }
        }
        Ok(())
    }

    fn commit(
        &mut self,
        tables: &mut Tables,
        changes: &Changes,
        cursor: String,
        checkpoint: Option<Tally>,
    ) -> Result<()> {
        let is_heartbeat = cursor == self.cursor && checkpoint == Some(self.tally);
        if is_heartbeat {
            return Ok(());
        }
        self.tally = tables.transaction(Intent::Write, |tables| {
            let mut tally = self.tally;
            tables.move_cursor(self.slot, &self.cursor, &cursor)?;
            tables.apply(self.slot, changes, &mut tally)?;
            let Some(expected) = checkpoint.filter(|expected| *expected != tally) else {
                return Ok(tally);
            };
            // The rows are the truth. The running sum is off when a damaged row has been overwritten.
            match tables.tally(self.slot)? {
                found if found == expected => Ok(found),
                found => Err(Differs(format!(
                    "the table {} has {found}, but the feed's checkpoint has {expected}; \
                     `scrollgate verify` names the rows, and with --repair mends them",
                    tables.collection
                )))?,
            }
        })?;
        self.cursor = cursor;
        Ok(())
    }
}
