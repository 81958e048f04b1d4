//! The periodic work of a running mirror: renewing its lock, and noticing other programs' writes.
//!
//! A checkpoint is compared with running tallies, which reflect only the mirror's own writes. To
//! notice other writes without reading every table again and again, triggers count them. A table is
//! read once when the mirror starts to follow, and then only after its count has changed. A table
//! whose triggers cannot be created is read at every check.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    MismatchError,
    database::{TransactionMode, WriteMarkers, is_temporary},
    replica::Replica,
    tables::{Slot, Tables},
};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
pub const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How long to wait after a failure to create triggers, before trying again.
const TRIGGER_RETRY_INTERVAL: Duration = Duration::from_mins(5);

pub struct Monitor {
    next_renewal: Instant,
    /// When to check the live tables next, or `None` if they are not checked.
    next_check: Option<Instant>,
    next_trigger_attempt: Instant,
    /// The write marker that each table had just before it was last read, by collection.
    markers: WriteMarkers,
}

impl Monitor {
    /// Creates a monitor that only renews the lock.
    pub fn of_lock() -> Self {
        let now = Instant::now();
        Self {
            next_renewal: now + RENEWAL_INTERVAL,
            next_check: None,
            next_trigger_attempt: now,
            markers: WriteMarkers::new(),
        }
    }

    /// Creates a monitor that also checks the live tables.
    pub fn of_lock_and_rows() -> Self {
        Self { next_check: Some(Instant::now() + CHECK_INTERVAL), ..Self::of_lock() }
    }

    /// Does whatever work is due. Must be called outside a transaction.
    pub fn poll(&mut self, tables: &mut Tables, replica: &mut Replica) -> Result<()> {
        if self.renew_and_is_check_due(tables)? {
            self.check(tables, replica)?;
            self.next_check = Some(Instant::now() + CHECK_INTERVAL);
        }
        Ok(())
    }

    /// Does the same as [`Self::poll`] for tables that several tenants share.
    pub fn poll_tenants<'a>(
        &mut self,
        tables: &mut Tables,
        replicas: impl Iterator<Item = (&'a str, &'a mut Replica)>,
    ) -> Result<()> {
        if !self.renew_and_is_check_due(tables)? {
            return Ok(());
        }
        let replicas = Vec::from_iter(replicas);
        let Some(mut all) = replicas.first().map(|(_, live)| Replica::clone(live)) else {
            return Ok(());
        };
        // Tables are never dropped, so only another program can have made one disappear.
        all.tallies.extend(replicas.iter().flat_map(|(_, live)| live.tallies.clone()));
        let markers = self.current_markers(tables, &all).inspect_err(|error| {
            for (tenant, live) in replicas.iter().filter(|_| error.is::<MismatchError>()) {
                tables.select_tenant(tenant);
                tables.report_dropped_tables(live);
            }
        })?;
        for (tenant, live) in replicas {
            for collection in all.tallies.keys() {
                live.tallies.entry(collection.clone()).or_default();
            }
            tables.select_tenant(tenant);
            check_rows(tables, live, |collection| self.has_changed(collection, &markers))
                .with_context(|| format!("tenant {tenant:?}"))?;
        }
        self.markers = markers;
        self.next_check = Some(Instant::now() + CHECK_INTERVAL);
        Ok(())
    }

    /// Does the upkeep that is due, and returns whether the rows should be checked.
    fn renew_and_is_check_due(&mut self, tables: &mut Tables) -> Result<bool> {
        let now = Instant::now();
        if now >= self.next_renewal {
            tables.database.renew_lock()?;
            self.next_renewal = now + RENEWAL_INTERVAL;
        }
        let is_check_due = self.next_check.is_some_and(|due| now >= due);
        if is_check_due {
            tables.expire_saved_rows()?;
        }
        Ok(is_check_due)
    }

    /// Returns the tables' write markers, and first creates the triggers that are missing.
    fn current_markers(&mut self, tables: &mut Tables, live: &Replica) -> Result<WriteMarkers> {
        let mut markers = write_markers(tables)?;
        let uncounted =
            Vec::from_iter(live.tallies.keys().filter(|name| !markers.contains_key(*name)));
        if !uncounted.is_empty() {
            ensure_tables_exist(tables, live)?;
            for collection in uncounted {
                self.markers.remove(collection);
                self.create_triggers(tables, collection)?;
            }
            markers = write_markers(tables)?;
        }
        Ok(markers)
    }

    /// Returns whether another program may have written to a table since it was last read.
    fn has_changed(&self, collection: &str, markers: &WriteMarkers) -> bool {
        markers.get(collection).is_none_or(|marker| Some(marker) != self.markers.get(collection))
    }

    /// Fails with [`MismatchError`] if another program has made a live table differ from the feed.
    fn check(&mut self, tables: &mut Tables, live: &mut Replica) -> Result<()> {
        let markers = self.current_markers(tables, live)?;
        ensure!(
            tables.cursor(Slot::Live)?.as_ref() == Some(&live.cursor),
            "something else has moved the cursor of {}",
            tables.feed_name
        );
        // The markers were read before the rows, so a write in between is seen at the next check.
        check_rows(tables, live, |collection| self.has_changed(collection, &markers))?;
        self.markers = markers;
        Ok(())
    }

    fn create_triggers(&mut self, tables: &mut Tables, collection: &str) -> Result<()> {
        if Instant::now() < self.next_trigger_attempt {
            return Ok(());
        }
        match tables.database.create_write_counter(collection) {
            Err(error) if !is_temporary(&error) => {
                tracing::warn!(
                    "cannot create a trigger on the table {collection}, so all of its rows will be \
                     read every {CHECK_INTERVAL:?} to notice other programs' writes: {error:#}"
                );
                self.next_trigger_attempt = Instant::now() + TRIGGER_RETRY_INTERVAL;
                Ok(())
            }
            result => result,
        }
    }
}

/// Returns the markers of the tables whose writes are being counted.
fn write_markers(tables: &mut Tables) -> Result<WriteMarkers> {
    match tables.database.write_markers() {
        // The table of counts does not exist yet, or this role may not read it.
        Err(error) if !is_temporary(&error) => Ok(WriteMarkers::new()),
        result => result,
    }
}

/// Reads each live table that `may_have_changed`. Fails with [`MismatchError`] if one differs from the
/// checkpoint that `live` is at.
pub fn check_rows(
    tables: &mut Tables,
    live: &mut Replica,
    may_have_changed: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut actual = live.tallies.clone();
    for (collection, tally) in actual.iter_mut().filter(|(name, _)| may_have_changed(name)) {
        *tally = tables.transaction(TransactionMode::Read, |tables| {
            tables.compute_tally(Slot::Live, collection)
        })?;
    }
    let differing = actual.iter().find(|(collection, tally)| **tally != live.tallies[*collection]);
    if let Some((collection, tally)) = differing.filter(|_| live.is_at_checkpoint) {
        tables.report(&live.cursor, &actual, &live.tallies);
        bail!(MismatchError(format!(
            "something other than the {} has changed the table {collection}: it has {tally}, but \
             the feed's checkpoint has {}; {}",
            tables.command(),
            live.tallies[collection],
            tables.repair_advice()
        )));
    }
    // Between checkpoints, the feed's tallies are unknown. The next checkpoint decides.
    live.tallies = actual;
    Ok(())
}

/// Fails with [`MismatchError`] if one of the live tables no longer exists.
pub fn ensure_tables_exist(tables: &mut Tables, live: &Replica) -> Result<()> {
    let advice = match tables.is_relay() {
        true => tables.repair_advice(),
        false => "`scrollgate mirror --rebuild` restores it",
    };
    for collection in live.tallies.keys() {
        ensure!(
            tables.database.exists(collection)?,
            MismatchError(format!(
                "something other than the {} has dropped or renamed the table {collection}; {advice}",
                tables.command()
            ))
        );
    }
    Ok(())
}
