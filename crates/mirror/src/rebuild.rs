//! The mirror: keeping the live table, and replacing its rows with those of a rebuilt or the old one.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use scrollgate_client::{Error, Feed};

use crate::{
    Differs, Tallies, Target, check_owner,
    compare::{Report, Suspects},
    database::Intent,
    sync::Replica,
    table::{Slot, Tables},
};

/// A cursor that keeps expiring points to a fault, and each rebuild costs the provider a bootstrap.
const AUTOMATIC_REBUILDS: usize = 3;
const REBUILDS_COUNT_FOR: Duration = Duration::from_hours(1);

pub struct Mirror {
    feed: Feed,
    tables: Tables,
    /// Known once it has been checked.
    live: Option<Replica>,
    expiries: Vec<Instant>,
}

fn is_expiry(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Expired(_)))
}

impl Mirror {
    pub fn open(feed: Feed, target: &Target) -> Result<Self> {
        let mut tables = Tables::open(target, feed.collection(), true)?;
        tables.claim()?;
        Ok(Self { feed, tables, live: None, expiries: Vec::new() })
    }

    /// Brings the table to a checkpoint, and gives that. With a report if it had to be rebuilt.
    pub fn catch_up(&mut self) -> Result<(Tallies, Option<Report>)> {
        let cursor = self.tables.cursor(Slot::Live)?.unwrap_or_default();
        let caught_up = check_owner(&self.feed, &cursor).and_then(|_| {
            let mut live = Replica::open(&mut self.tables, Slot::Live)?;
            live.catch_up(&mut self.tables, &self.feed)?;
            Ok((self.live.insert(live).tallies.clone(), None))
        });
        caught_up.or_else(|error| self.recover(error).map(|(tally, report)| (tally, Some(report))))
    }

    /// Goes on after [`Self::catch_up`] or [`Self::rebuild`], and returns only after a rebuild.
    pub fn follow(&mut self) -> Result<(Tallies, Report)> {
        let mut live = self.live.take().expect("the table has been caught up");
        let error = live.follow(&mut self.tables, &self.feed).expect_err("a stream has no end");
        self.recover(error)
    }

    fn recover(&mut self, error: anyhow::Error) -> Result<(Tallies, Report)> {
        self.count_expiry(error)?;
        self.rebuild_unless(|new, old| 2 * new < old)
    }

    /// Gives any other error back.
    fn count_expiry(&mut self, error: anyhow::Error) -> Result<()> {
        if !is_expiry(&error) {
            return Err(error);
        }
        self.expiries.retain(|at| at.elapsed() < REBUILDS_COUNT_FOR);
        ensure!(
            self.expiries.len() < AUTOMATIC_REBUILDS,
            "giving up after {AUTOMATIC_REBUILDS} rebuilds within an hour: {error}"
        );
        self.expiries.push(Instant::now());
        tracing::warn!("the cursor has expired, so the table is rebuilt beside the old one");
        Ok(())
    }

    /// Says how the old table differed.
    pub fn rebuild(&mut self) -> Result<(Tallies, Report)> {
        self.rebuild_unless(|_, _| false)
    }

    fn rebuild_unless(&mut self, is_suspect: fn(u64, u64) -> bool) -> Result<(Tallies, Report)> {
        let old_cursor = self.tables.cursor(Slot::Live)?.unwrap_or_default();
        let has_expired = check_owner(&self.feed, &old_cursor)?;
        if old_cursor.is_empty() {
            self.live = Some(Replica::open(&mut self.tables, Slot::Live)?);
        }
        let next = self.build_next()?;
        for (table, old) in self.tables.counts(Slot::Live)? {
            let new = next.tallies.get(&table).map_or(0, |tally| tally.count);
            if is_suspect(new, old) {
                bail!(Differs(format!(
                    "the cursor has expired, and the feed now has {new} objects where the table \
                     {table} has {old}; all is left as it is, and --rebuild confirms the switch"
                )));
            }
        }
        let suspects = Suspects::new()?;
        self.tables.differences(Slot::Next, &mut |id, how| suspects.add(id, how.parse()?))?;
        if !has_expired {
            suspects.excuse_changes(&self.feed, &old_cursor)?;
        }
        self.tables.transaction(Intent::Write, switch)?;
        let live = self.live.insert(next.into_live(&mut self.tables)?);
        Ok((live.tallies.clone(), suspects.report()?))
    }

    /// Goes on with what an earlier rebuild left, if that is sound.
    fn build_next(&mut self) -> Result<Replica> {
        loop {
            let mut next = Replica::open(&mut self.tables, Slot::Next)?;
            let is_resumed = !next.cursor.is_empty();
            let Err(error) = next.catch_up(&mut self.tables, &self.feed) else { return Ok(next) };
            let is_foreign =
                matches!(error.downcast_ref(), Some(Error::Refused(it)) if it.status == 400);
            if !(is_resumed && (is_foreign || is_expiry(&error) || error.is::<Differs>())) {
                self.count_expiry(error)?;
            }
            self.tables.transaction(Intent::Write, |tables| tables.remove(Slot::Next))?;
        }
    }

    /// Exchanges the table's rows and cursor with those from before the last switch. Gives their number.
    pub fn roll_back(&mut self) -> Result<u64> {
        self.tables.transaction(Intent::Write, |tables| {
            ensure!(
                tables.cursor(Slot::Old)?.is_some(),
                "no rebuild has left a table to go back to"
            );
            tables.copy(Slot::Old, Slot::Next)?;
            switch(tables)?;
            Ok(tables.counts(Slot::Live)?.values().sum())
        })
    }
}

fn switch(tables: &mut Tables) -> Result<()> {
    if tables.hold_cursor(Slot::Live)?.is_some() {
        tables.copy(Slot::Live, Slot::Old)?;
    }
    tables.copy(Slot::Next, Slot::Live)?;
    tables.remove(Slot::Next)
}
