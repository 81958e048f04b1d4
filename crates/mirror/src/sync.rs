//! Applying a feed's lines to its tables, and checking every checkpoint.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use scrollgate_client::{Bucket, Event, Feed, Lines};
use scrollgate_protocol::{Tally, limits::MIB};

use crate::{
    Differs,
    database::Intent,
    next_line, progress,
    rows::{Changes, Tallies},
    table::{Slot, Tables},
    wait,
};

/// A batch ends at a checkpoint, or with the change that reaches either of these.
const BATCH_CHANGES: usize = 10_000;
const BATCH_BYTES: usize = 8 * MIB;

#[derive(Clone)]
pub struct Replica {
    slot: Slot,
    pub cursor: String,
    /// One for each table.
    pub tallies: Tallies,
}

#[derive(Default)]
struct Batch {
    changes: BTreeMap<String, Changes>,
    cursor: String,
    checkpoint: Option<Tallies>,
}

impl Batch {
    fn read(lines: &mut Lines, feed: &str) -> Result<Option<Self>> {
        let (mut batch, mut count, mut bytes) = (Self::default(), 0, 0);
        while batch.checkpoint.is_none() && count < BATCH_CHANGES && bytes < BATCH_BYTES {
            let Some(line) = next_line(lines)? else { return Ok(None) };
            if let Some((id, object)) = line.change() {
                let changes = batch.changes.entry(line.collection().unwrap_or(feed).into());
                changes.or_default().insert(id.into(), object.map(Into::into));
            }
            (count, bytes, batch.cursor) = (count + 1, bytes + line.text.len(), line.cursor);
            batch.checkpoint = match line.event {
                Event::Checkpoint(tally) => Some([(feed.into(), tally)].into()),
                Event::AccountCheckpoint(tallies) => Some(tallies),
                _ => None,
            };
        }
        Ok(Some(batch))
    }
}

impl Replica {
    /// The sums are recomputed and not stored, so a row that changed meanwhile fails the next checkpoint.
    pub fn open(tables: &mut Tables, slot: Slot) -> Result<Self> {
        if tables.cursor(slot)?.is_none() {
            tables.transaction(Intent::Write, |tables| tables.create(slot, ""))?;
        }
        let (cursor, collections) =
            (tables.cursor(slot)?.unwrap_or_default(), tables.collections(slot)?);
        let tallies =
            collections.into_iter().map(|name| Ok((name.clone(), tables.tally(slot, &name)?)));
        Ok(Self { slot, cursor, tallies: tallies.collect::<Result<_>>()? })
    }

    /// For after the switch, which leaves the tables of other collections empty.
    pub fn into_live(mut self, tables: &mut Tables) -> Result<Self> {
        for collection in tables.collections(Slot::Live)? {
            self.tallies.entry(collection).or_default();
        }
        Ok(Self { slot: Slot::Live, ..self })
    }

    pub fn catch_up(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        let size = |bucket: &Bucket| match bucket {
            Bucket::Prefix { tally, .. } => tally.count,
            Bucket::Object { .. } => 1,
        };
        let mut bar = progress("copying", None);
        if self.cursor.is_empty() && !bar.is_hidden() && !tables.is_account() {
            bar = progress("copying", Some(wait(feed.digests(""))?.buckets.iter().map(size).sum()));
        }
        self.keep(tables, feed.catch_up(&self.cursor), &bar)
    }

    pub fn follow(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        self.keep(tables, feed.follow(&self.cursor), &ProgressBar::hidden())
    }

    fn keep(&mut self, tables: &mut Tables, mut lines: Lines, bar: &ProgressBar) -> Result<()> {
        // An account's references hold only at checkpoints, so its readers must see nothing between.
        let ends_only_at_checkpoints = tables.is_account() && self.slot == Slot::Live;
        while let Some(mut batch) = Batch::read(&mut lines, &tables.feed)? {
            if batch.cursor == self.cursor && batch.checkpoint.as_ref() == Some(&self.tallies) {
                continue;
            }
            *self = tables.transaction(Intent::Write, |tables| {
                let mut next = self.clone();
                loop {
                    next.apply(tables, &batch)?;
                    bar.set_position(next.tallies.values().map(|tally| tally.count).sum());
                    match &batch.checkpoint {
                        Some(checkpoint) => return next.check(tables, checkpoint).map(|()| next),
                        None if !ends_only_at_checkpoints => return Ok(next),
                        None => {
                            batch = Batch::read(&mut lines, &tables.feed)?
                                .context("the feed gave no checkpoint")?
                        }
                    }
                }
            })?;
        }
        Ok(())
    }

    fn apply(&mut self, tables: &mut Tables, batch: &Batch) -> Result<()> {
        tables.move_cursor(self.slot, &self.cursor, &batch.cursor)?;
        self.cursor.clone_from(&batch.cursor);
        for collection in
            batch.changes.keys().chain(batch.checkpoint.iter().flat_map(Tallies::keys))
        {
            if !self.tallies.contains_key(collection) {
                tables.add(self.slot, collection)?;
                self.tallies.insert(collection.clone(), Tally::default());
            }
        }
        for (collection, tally) in &mut self.tallies {
            batch
                .changes
                .get(collection)
                .map(|changes| tables.apply(self.slot, collection, changes, tally))
                .transpose()?;
        }
        Ok(())
    }

    fn check(&mut self, tables: &mut Tables, checkpoint: &Tallies) -> Result<()> {
        for (collection, tally) in &mut self.tallies {
            let expected = checkpoint.get(collection).copied();
            if *tally == expected.unwrap_or_default() {
                continue;
            } else if expected.is_none() {
                // The collection has been removed.
                tables.clear(self.slot, collection)?;
            }
            // The rows are the truth. The running sum is off when a damaged row has been overwritten.
            *tally = tables.tally(self.slot, collection)?;
            if let Some(expected) = expected.filter(|expected| expected != tally) {
                Err(Differs(format!(
                    "the table {collection} has {tally}, but the feed's checkpoint has {expected}; \
                     `scrollgate verify` names the rows, and with --repair mends them"
                )))?;
            }
        }
        Ok(())
    }
}
