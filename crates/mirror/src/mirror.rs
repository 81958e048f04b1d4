//! [`Mirror`], which keeps the live tables up to date, rebuilds them, and rolls a rebuild back.
//!
//! A rebuild reads the whole feed into [`Slot::Next`]. One transaction, the *switch*, then saves
//! the live rows in [`Slot::Old`] and replaces them with the rebuilt rows.

mod partner;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use scrollgate_client::{Error, Feed};

pub use self::partner::{PartnerMirror, TenantUpdate};
use crate::{
    CursorStatus, DatabaseTarget, MismatchError, Reports, Tallies,
    compare::{CandidateDifferences, Report},
    database::{OpenMode, TransactionMode, is_temporary},
    monitor::ensure_tables_exist,
    replica::Replica,
    tables::{Slot, Tables},
    validate_cursor,
};

/// The maximum number of automatic rebuilds within [`REBUILD_WINDOW`]. A cursor that keeps expiring
/// indicates a fault, and the provider has to serve the whole feed again for each rebuild.
const MAX_AUTOMATIC_REBUILDS: usize = 3;
const REBUILD_WINDOW: Duration = Duration::from_hours(1);

// The delay before each attempt to reconnect to the database doubles between these bounds.
const FIRST_RECONNECT_DELAY: Duration = Duration::from_millis(100);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(5);

/// Keeps the tables of one feed or account equal to that feed.
pub struct Mirror {
    feed: Feed,
    tables: Tables,
    /// The state of the live tables, which a catch-up or a rebuild leaves for [`Self::follow`].
    live: Option<Replica>,
    /// When each recent automatic rebuild started.
    recent_rebuilds: Vec<Instant>,
    /// How long to keep reconnecting to the database.
    retry_for: Duration,
}

/// Why a rebuild was started.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RebuildReason {
    /// The user asked for it.
    Requested,
    /// The cursor expired, or a relay's copy is wrong. Nobody has confirmed this rebuild, so a mirror
    /// does not switch if a table would shrink to less than half of its size. A relay does switch,
    /// because it must send every delete.
    Automatic,
}

fn is_cursor_expired(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Expired(_)))
}

impl Mirror {
    /// Connects to the database, creating a SQLite file if necessary, and locks the feed's tables.
    /// Fails if another mirror holds the lock.
    pub fn open(feed: Feed, target: &DatabaseTarget) -> Result<Self> {
        let mut tables = Tables::open(target, feed.collection(), OpenMode::CreateIfMissing)?;
        tables.select_tenant_if_shared(feed.tenant())?;
        tables.claim()?;
        Ok(Self::of_tables(feed, tables))
    }

    /// Creates a mirror of tables that have been claimed.
    pub(crate) fn of_tables(feed: Feed, tables: Tables) -> Self {
        Self { feed, tables, live: None, recent_rebuilds: Vec::new(), retry_for: Duration::MAX }
    }

    /// Reports each checkpoint of the live tables to the provider.
    #[must_use]
    pub fn reporting_to(mut self, reports: Reports) -> Self {
        self.tables.reports = Some(reports);
        self
    }

    /// Also keeps a view of each table, with a typed column for each member of its objects.
    pub fn keep_views(&mut self) -> Result<()> {
        self.tables.keep_views(&self.feed)
    }

    /// Limits how long the mirror tries to reconnect after it has lost its database. By default there
    /// is no limit.
    #[must_use]
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// Limits how long the rows that a switch has saved for a rollback are kept. By default there is no
    /// limit.
    #[must_use]
    pub fn keep_old(mut self, duration: Duration) -> Self {
        self.tables.keep_old = duration;
        self
    }

    /// Runs `work`, and again on a new connection after each temporary failure of the database.
    fn with_retries<T>(&mut self, work: fn(&mut Self) -> Result<T>) -> Result<T> {
        work(self).or_else(|error| self.retry_after(error, work))
    }

    /// Reconnects and runs `work`, for as long as the latest error is temporary.
    ///
    /// `work` must read its state from the database, because the last commit may or may not have
    /// succeeded, and a failover may have lost earlier ones.
    fn retry_after<T>(
        &mut self,
        mut error: anyhow::Error,
        work: fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut outage_start = Instant::now();
        let mut delay = FIRST_RECONNECT_DELAY;
        while is_temporary(&error) && outage_start.elapsed() + delay <= self.retry_for {
            tracing::warn!("{error:#}; reconnecting to the database in {delay:.1?}");
            thread::sleep(delay);
            delay = (2 * delay).min(MAX_RECONNECT_DELAY);
            if let Err(failure) =
                self.tables.database.reconnect().and_then(|()| self.tables.claim())
            {
                error = failure;
                continue;
            }
            tracing::info!("reconnected to the database");
            let connected = Instant::now();
            error = match work(self) {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            // A failure after a period of normal work is a new outage.
            if connected.elapsed() > MAX_RECONNECT_DELAY {
                (outage_start, delay) = (Instant::now(), FIRST_RECONNECT_DELAY);
            }
        }
        Err(error)
    }

    /// Catches up, or with `rebuild` rebuilds the tables. If it `follows`, it then applies new changes,
    /// and returns only with an error. Calls `on_verified` at the first checkpoint and after each rebuild.
    pub fn run(
        &mut self,
        rebuild: bool,
        follows: bool,
        on_verified: impl Fn(&Tallies, Option<Report>) -> Result<()>,
    ) -> Result<()> {
        let (tallies, rebuild_report) = match rebuild {
            true => self.rebuild().map(|(tallies, report)| (tallies, Some(report)))?,
            false => self.catch_up()?,
        };
        on_verified(&tallies, rebuild_report)?;
        if !follows {
            return self.tables.check_views();
        }
        loop {
            // `follow` succeeds only after an automatic rebuild.
            let (tallies, report) = self.follow()?;
            on_verified(&tallies, Some(report))?;
        }
    }

    /// Updates the tables to the feed's next checkpoint, and returns their verified tallies.
    ///
    /// If the cursor has expired, rebuilds the tables and also returns how the old rows differed.
    pub fn catch_up(&mut self) -> Result<(Tallies, Option<Report>)> {
        self.with_retries(Self::try_catch_up)
    }

    fn try_catch_up(&mut self) -> Result<(Tallies, Option<Report>)> {
        self.tables.expire_saved_rows()?;
        let cursor = self.tables.cursor(Slot::Live)?.unwrap_or_default();
        // Reject another feed's cursor before scanning the tables. An expired cursor is handled
        // when `live.catch_up` fails.
        let caught_up = validate_cursor(&self.feed, &cursor).and_then(|_| {
            let mut live = Replica::open(&mut self.tables, Slot::Live)?;
            live.catch_up(&mut self.tables, &self.feed)?;
            Ok((self.live.insert(live).tallies.clone(), None))
        });
        caught_up.or_else(|error| {
            let (tallies, report) = self.rebuild_or_fail(error)?;
            Ok((tallies, Some(report)))
        })
    }

    /// Applies changes as they arrive. Returns `Ok` only after an automatic rebuild. Call it again
    /// to continue.
    ///
    /// # Panics
    ///
    /// Panics unless [`Self::catch_up`], [`Self::rebuild`] or the previous call has succeeded
    /// first.
    pub fn follow(&mut self) -> Result<(Tallies, Report)> {
        loop {
            let mut live = self.live.take().expect("the table has been caught up");
            let error = live.follow(&mut self.tables, &self.feed).expect_err("a stream has no end");
            let error = match self.rebuild_or_fail(error) {
                Ok(rebuilt) => return Ok(rebuilt),
                Err(error) => error,
            };
            // A write to a dropped table fails with the database's own, less helpful error.
            if let Err(dropped) = ensure_tables_exist(&mut self.tables, &live)
                && dropped.is::<MismatchError>()
            {
                self.tables.report_dropped_tables(&live);
                return self.rebuild_or_fail(dropped);
            }
            if let (tallies, Some(report)) = self.retry_after(error, Self::try_catch_up)? {
                return Ok((tallies, report));
            }
        }
    }

    /// Rebuilds the tables if `error` calls for an automatic rebuild, and otherwise returns `error`.
    fn rebuild_or_fail(&mut self, error: anyhow::Error) -> Result<(Tallies, Report)> {
        self.count_rebuild_or_fail(error)?;
        self.rebuild_and_switch(RebuildReason::Automatic)
    }

    /// Counts an automatic rebuild against the limit. Fails if the limit has been reached, or if
    /// `error` is neither an expired cursor nor a relay's wrong copy.
    fn count_rebuild_or_fail(&mut self, error: anyhow::Error) -> Result<()> {
        let is_expired = is_cursor_expired(&error);
        // A mirror leaves wrong tables for their user to inspect. A relay's tables have no other user.
        if self.tables.is_relay() && error.is::<MismatchError>() {
            tracing::error!("{error}");
        } else if !is_expired {
            return Err(error);
        }
        self.recent_rebuilds.retain(|started| started.elapsed() < REBUILD_WINDOW);
        if let Some(excess) = self.recent_rebuilds.len().checked_sub(MAX_AUTOMATIC_REBUILDS) {
            ensure!(
                self.tables.is_relay(),
                "giving up after {MAX_AUTOMATIC_REBUILDS} rebuilds within an hour: {error}"
            );
            // A relay runs until it is stopped, so it slows down instead.
            let delay = Duration::from_secs(1 << excess.min(10));
            tracing::warn!("there have been many rebuilds; waiting {delay:?} before the next one");
            thread::sleep(delay);
        }
        self.recent_rebuilds.push(Instant::now());
        if is_expired {
            tracing::warn!(
                "the cursor has expired, so a new table is being built to replace the old one"
            );
        }
        Ok(())
    }

    /// Rebuilds the tables from the beginning of the feed, and switches to the result. Returns the
    /// new tallies, and a report of how the old rows differed.
    pub fn rebuild(&mut self) -> Result<(Tallies, Report)> {
        self.rebuild_and_switch(RebuildReason::Requested)
    }

    fn rebuild_and_switch(&mut self, reason: RebuildReason) -> Result<(Tallies, Report)> {
        let old_cursor = self.tables.cursor(Slot::Live)?.unwrap_or_default();
        let old_cursor_status = validate_cursor(&self.feed, &old_cursor)?;
        if old_cursor.is_empty() {
            // Create the live slot if necessary, so that there is something to compare with.
            self.live = Some(Replica::open(&mut self.tables, Slot::Live)?);
        }
        let next = match reason {
            // Only the download is retried. If a switch had been committed just before the
            // connection failed, a second one would overwrite the rows that were saved for a rollback.
            RebuildReason::Requested => self.with_retries(Self::build_next)?,
            RebuildReason::Automatic => self.build_next()?,
        };
        for (table, old) in self.tables.row_counts(Slot::Live)? {
            let new = next.tallies.get(&table).map_or(0, |tally| tally.count);
            if reason == RebuildReason::Automatic && 2 * new < old && !self.tables.is_relay() {
                bail!(MismatchError(format!(
                    "the cursor has expired, and the feed now has {new} objects where the table \
                     {table} has {old}; the table is unchanged, and --rebuild confirms the switch"
                )));
            }
        }
        let candidates = CandidateDifferences::new()?;
        self.tables.transaction(TransactionMode::Read, |tables| {
            tables.for_each_difference(Slot::Next, &mut |id, difference| {
                candidates.add(id, difference.parse()?)
            })
        })?;
        // Do not report rows that were only out of date. The changes after an expired cursor cannot
        // be read, so in that case every difference is reported.
        if old_cursor_status == CursorStatus::Valid {
            candidates.remove_changed_since(&self.feed, &old_cursor)?;
        }
        self.tables.transaction(TransactionMode::Write, |tables| {
            switch(tables)?;
            tables.refresh_views(&next.tallies)
        })?;
        self.tables.expire_saved_rows()?;
        let live = self.live.insert(next.into_live(&mut self.tables)?);
        live.announce_checkpoint(&self.tables);
        Ok((live.tallies.clone(), candidates.report()?))
    }

    /// Fills [`Slot::Next`] up to a checkpoint. Resumes an interrupted rebuild if there is one, and
    /// starts again from the beginning if that rebuild turns out to be unusable.
    fn build_next(&mut self) -> Result<Replica> {
        loop {
            let mut next = Replica::open(&mut self.tables, Slot::Next)?;
            let is_resumed = !next.cursor.is_empty();
            let Err(error) = next.catch_up(&mut self.tables, &self.feed) else { return Ok(next) };
            let is_other_feeds_cursor = matches!(error.downcast_ref(), Some(Error::Refused(problem)) if problem.status == 400);
            let is_unusable =
                is_other_feeds_cursor || is_cursor_expired(&error) || error.is::<MismatchError>();
            // Discarding an unusable earlier rebuild does not count against the limit. In all other
            // cases, another attempt is an automatic rebuild, and does count.
            if !(is_resumed && is_unusable) {
                self.count_rebuild_or_fail(error)?;
            }
            self.tables
                .transaction(TransactionMode::Write, |tables| tables.drop_slot(Slot::Next))?;
        }
    }

    /// Swaps the live rows and cursor with those from before the last switch. Returns the number of
    /// rows that are live afterwards.
    pub fn roll_back(&mut self) -> Result<u64> {
        self.tables.transaction(TransactionMode::Write, |tables| {
            ensure!(
                tables.cursor(Slot::Old)?.is_some(),
                "there is nothing to roll back, because no rebuild has replaced this table, or its \
                 saved rows were older than --keep-old"
            );
            tables.copy_slot(Slot::Old, Slot::Next)?;
            switch(tables)?;
            tables.refresh_views_from_rows()?;
            Ok(tables.row_counts(Slot::Live)?.values().sum())
        })
    }
}

/// Saves the live slot as the old one, and moves the next slot into the live one. The caller must
/// have started a transaction.
fn switch(tables: &mut Tables) -> Result<()> {
    // A relay cannot take back what it has sent, so it saves nothing for a rollback.
    if tables.lock_cursor(Slot::Live)?.is_some() && !tables.is_relay() {
        tables.copy_slot(Slot::Live, Slot::Old)?;
        tables.note_saved_rows()?;
    }
    tables.apply_deferred_erasures()?;
    tables.copy_slot(Slot::Next, Slot::Live)?;
    tables.finish_rebuild_events()?;
    tables.drop_slot(Slot::Next)
}
