//! Applies a feed's lines to the tables of one slot, and verifies the tables at every checkpoint.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use scrollgate_client::{Bucket, Feed, Lines};
use scrollgate_protocol::Tally;

use crate::{
    MismatchError,
    batches::{Batch, Batches},
    block_on,
    database::TransactionMode,
    monitor::{CHECK_INTERVAL, Monitor, check_rows},
    progress,
    rows::Tallies,
    tables::{Slot, Tables},
};

/// The longest wait for a batch before the [`Monitor`] gets a turn.
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The in-memory state of the copy in one slot. It matches what has been committed to the database.
#[derive(Clone)]
pub struct Replica {
    slot: Slot,
    /// The cursor of the last line that was applied. It is empty before the first line.
    pub cursor: String,
    /// The running count and checksum of each table.
    pub tallies: Tallies,
    /// Whether the last line was a checkpoint, so that the tallies are known to be the feed's.
    pub is_at_checkpoint: bool,
}

impl Replica {
    /// Loads the state of `slot`, and creates the slot if it is not in use.
    ///
    /// The tallies are recomputed from the rows rather than stored. A row that was modified while
    /// the mirror was stopped therefore fails the next checkpoint.
    pub fn open(tables: &mut Tables, slot: Slot) -> Result<Self> {
        if tables.cursor(slot)?.is_none() {
            tables.transaction(TransactionMode::Write, |tables| tables.create_slot(slot, ""))?;
        }
        let cursor = tables.cursor(slot)?.unwrap_or_default();
        let mut tallies = Tallies::new();
        tables.transaction(TransactionMode::Read, |tables| {
            for collection in tables.collections(slot)? {
                let tally = tables.compute_tally(slot, &collection)?;
                tallies.insert(collection, tally);
            }
            Ok(())
        })?;
        Ok(Self { slot, cursor, tallies, is_at_checkpoint: false })
    }

    /// Converts a rebuilt replica into the live one, after its rows have been copied to the live
    /// slot. That copy empties the live tables that the rebuild did not have, so they get an empty
    /// tally.
    pub fn into_live(mut self, tables: &mut Tables) -> Result<Self> {
        for collection in tables.collections(Slot::Live)? {
            self.tallies.entry(collection).or_default();
        }
        Ok(Self { slot: Slot::Live, ..self })
    }

    /// Applies the feed's changes up to its next checkpoint, and shows the progress.
    pub fn catch_up(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        self.catch_up_with(tables, feed, feed.catch_up(&self.cursor))
    }

    /// Does the same as [`Self::catch_up`] with `lines`, which must start at this replica's cursor.
    pub fn catch_up_with(&mut self, tables: &mut Tables, feed: &Feed, lines: Lines) -> Result<()> {
        let object_count = |bucket: &Bucket| match bucket {
            Bucket::Prefix { tally, .. } => tally.count,
            Bucket::Object { .. } => 1,
        };
        let mut bar = progress("copying", None);
        // The total costs a request, so fetch it only for a bootstrap whose progress is visible. An
        // account has no `digests` route from which to get the total.
        if self.cursor.is_empty() && !bar.is_hidden() && !tables.is_account() {
            let total = block_on(feed.digests(""))?.buckets.iter().map(object_count).sum();
            bar = progress("copying", Some(total));
        }
        let started = Instant::now();
        self.apply_lines(tables, lines, &bar, Monitor::of_lock())?;
        // The tallies do not reflect what other programs have written since the tables were read.
        if self.slot == Slot::Live
            && started.elapsed() > CHECK_INTERVAL
            && !tables.database.has_only_own_writes()?
        {
            check_rows(tables, self, |_| true)?;
        }
        Ok(())
    }

    /// Applies the feed's changes as they arrive. Returns only with an error.
    pub fn follow(&mut self, tables: &mut Tables, feed: &Feed) -> Result<()> {
        let lines = feed.follow(&self.cursor);
        self.apply_lines(tables, lines, &ProgressBar::hidden(), Monitor::of_lock_and_rows())
    }

    /// Applies `lines` in transactions until the stream ends.
    fn apply_lines(
        &mut self,
        tables: &mut Tables,
        lines: Lines,
        bar: &ProgressBar,
        mut monitor: Monitor,
    ) -> Result<()> {
        // References between an account's collections hold only at checkpoints, so other users of
        // the database must not see the live tables in any state in between. A relay's tables have no
        // other users, and a long transaction would hold up its dispatcher.
        let is_relay = tables.is_relay();
        let commits_only_at_checkpoints =
            tables.is_account() && self.slot == Slot::Live && !is_relay;
        let mut batches = Batches::start(lines, tables.feed_name.clone(), is_relay);
        loop {
            self.wait_for_queue(tables, &mut monitor)?;
            let batch = batches.next(|| monitor.poll(tables, self))?;
            let Some(mut batch) = batch else { return Ok(()) };
            // A heartbeat that confirms the current state needs no transaction.
            if batch.cursor == self.cursor && batch.checkpoint.as_ref() == Some(&self.tallies) {
                self.is_at_checkpoint = true;
                if self.slot == Slot::Live {
                    tables.release_events()?;
                    tables.refresh_views_if_due(&self.tallies)?;
                    self.announce_checkpoint(tables);
                }
                continue;
            }
            *self = tables.transaction(TransactionMode::Write, |tables| {
                // Update a clone, so that `self` is unchanged if the transaction is rolled back.
                let mut updated = self.clone();
                loop {
                    updated.apply_batch(tables, &batch)?;
                    bar.set_position(updated.tallies.values().map(|tally| tally.count).sum());
                    if let Some(checkpoint) = &batch.checkpoint {
                        updated.verify_checkpoint(tables, checkpoint)?;
                        break;
                    }
                    if !commits_only_at_checkpoints {
                        break;
                    }
                    batch =
                        batches.next(|| Ok(()))?.context("the feed ended without a checkpoint")?;
                }
                if updated.slot == Slot::Live {
                    tables.refresh_views(&updated.tallies)?;
                }
                Ok(updated)
            })?;
            if self.slot == Slot::Live && self.is_at_checkpoint {
                self.announce_checkpoint(tables);
            }
        }
    }

    /// Waits while a relay's queue is full.
    fn wait_for_queue(&mut self, tables: &mut Tables, monitor: &mut Monitor) -> Result<()> {
        if tables.is_queue_full()? {
            tracing::warn!("the queue of events is full, so reading pauses until it has room");
            while tables.is_queue_full()? {
                monitor.poll(tables, self)?;
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }

    /// Tells the provider, and a relay's dispatcher, that the live tables have matched a checkpoint. Call
    /// this after the commit.
    pub fn announce_checkpoint(&self, tables: &Tables) {
        tables.report(&self.cursor, &self.tallies, &self.tallies);
        tables.wake_dispatcher();
    }

    /// Writes a batch's cursor and changes, and creates tables for an account's new collections.
    fn apply_batch(&mut self, tables: &mut Tables, batch: &Batch) -> Result<()> {
        tables.move_cursor(self.slot, &self.cursor, &batch.cursor)?;
        tables.queue_events(self.slot, self.cursor.is_empty(), &batch.lines)?;
        self.cursor.clone_from(&batch.cursor);
        self.is_at_checkpoint = batch.checkpoint.is_some();
        let in_checkpoint = batch.checkpoint.iter().flat_map(Tallies::keys);
        for collection in batch.changes.keys().chain(in_checkpoint) {
            if !self.tallies.contains_key(collection) {
                tables.add_collection(self.slot, collection)?;
                self.tallies.insert(collection.clone(), Tally::default());
            }
        }
        for (collection, tally) in &mut self.tallies {
            if let Some(changes) = batch.changes.get(collection) {
                tables.apply_changes(self.slot, collection, changes, tally)?;
            }
        }
        tables.spread_erasures(self.slot, &batch.erasures)
    }

    /// Fails with [`MismatchError`] if a table does not match the checkpoint. Empties the table of any
    /// collection that the checkpoint does not list, and releases a relay's events.
    fn verify_checkpoint(&mut self, tables: &mut Tables, checkpoint: &Tallies) -> Result<()> {
        let is_live = self.slot == Slot::Live;
        for (collection, tally) in &mut self.tallies {
            let expected = checkpoint.get(collection).copied();
            if *tally == expected.unwrap_or_default() {
                continue;
            }
            if expected.is_none() {
                // The collection has been removed.
                tables.clear(self.slot, collection)?;
                if is_live {
                    tables.queue_missing_deletes(collection)?;
                }
            }
            // Recompute the tally before reporting a difference. If something else modified a row
            // and a change has since overwritten it, the rows are right but the running tally is
            // not.
            *tally = tables.compute_tally(self.slot, collection)?;
        }
        let differing =
            checkpoint.iter().find(|(name, expected)| self.tallies[*name] != **expected);
        if let Some((collection, expected)) = differing {
            if is_live {
                tables.report(&self.cursor, &self.tallies, checkpoint);
            }
            bail!(MismatchError(format!(
                "the table {collection} has {}, but the feed's checkpoint has {expected}; {}",
                self.tallies[collection],
                tables.repair_advice()
            )));
        }
        if is_live { tables.release_events() } else { Ok(()) }
    }
}
