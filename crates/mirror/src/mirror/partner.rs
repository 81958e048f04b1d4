//! [`PartnerMirror`], which keeps all of a partner key's tenants in one set of tables.
//!
//! It works in rounds. Each round lists the tenants, removes those that are no longer listed, and reads
//! those whose cursor has changed. It requests the first pages of several tenants at once, but applies
//! them one after another. So it has one connection to the database, however many tenants there are.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use scrollgate_client::{Error, Feed, Lines, Problem, TenantCursor};
use tokio::time::timeout;

use super::{Mirror, is_cursor_expired};
use crate::{
    DatabaseTarget, MismatchError, Reports, Tallies, block_on,
    compare::Report,
    database::{OpenMode, TransactionMode, is_temporary},
    monitor::Monitor,
    replica::{POLL_INTERVAL, Replica},
    tables::{Slot, Tables},
    validate_cursor,
};

/// The pause between two rounds.
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// How many tenants' first pages are requested at once. Most tenants have one short page, so a round
/// would otherwise take a round trip for each of them.
const PREFETCHED_TENANTS: usize = 16;
/// How long one tenant's requests are retried, while the other tenants wait.
const TENANT_RETRY_FOR: Duration = Duration::from_secs(3);
/// The longest time until a tenant that could not be read is tried again.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);
/// The time until a rebuild that was refused is tried again. It is within the limit on rebuilds.
const HELD_RETRY_DELAY: Duration = Duration::from_mins(30);

/// What a [`PartnerMirror`] reports about a tenant.
pub enum TenantUpdate<'a> {
    /// The tenant's rows have been verified for the first time in this run, or have been rebuilt. After
    /// a rebuild, the report lists how the old rows differed.
    Verified(&'a Tallies, Option<Report>),
    /// The key no longer has the tenant, and its rows have been deleted.
    Removed,
}

type Reporter<'a> = &'a mut dyn FnMut(&str, TenantUpdate) -> Result<()>;

/// A tenant's lines after `cursor`, of which the first has arrived.
struct Prefetched {
    cursor: String,
    lines: Lines,
}

#[derive(Default)]
struct TenantState {
    /// The tenant's cursor in the list from before its last successful read.
    read_at: Option<String>,
    /// The state of its live rows, which saves reading them for each change.
    live: Option<Replica>,
    recent_rebuilds: Vec<Instant>,
    is_rebuild_requested: bool,
    failure: Option<Failure>,
}

/// Why a tenant is not up to date.
struct Failure {
    error: anyhow::Error,
    /// Whether the cause needs the user's attention, so that waiting will not help.
    is_held: bool,
    since: Instant,
    retry_at: Instant,
    /// The tenant's cursor in the list at the last attempt.
    cursor: String,
}

impl TenantState {
    fn is_due(&self, listed: &TenantCursor, follows: bool) -> bool {
        match (&self.failure, &self.read_at) {
            (Some(failure), _) => {
                Instant::now() >= failure.retry_at
                    || (!failure.is_held && failure.cursor != listed.cursor)
            }
            (None, Some(cursor)) => follows && *cursor != listed.cursor,
            (None, None) => true,
        }
    }
}

/// Returns the status of an error response from the gateway.
fn status(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(Error::Refused(Problem { status, .. })) => Some(*status),
        _ => None,
    }
}

fn is_unreachable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Unreachable(_)))
}

/// Keeps one feed, or the account, of each of a partner key's tenants.
pub struct PartnerMirror {
    /// The client without a tenant.
    feed: Feed,
    /// Does the work for one tenant at a time.
    mirror: Mirror,
    monitor: Monitor,
    tenants: BTreeMap<String, TenantState>,
    follows: bool,
    /// Whether some tenant's feed has been found, which shows that the URL names a collection.
    is_feed_known: bool,
}

impl PartnerMirror {
    /// Connects to the database and locks the feed's tables, as [`Mirror::open`] does. `retry_for`
    /// limits how long the database, the list of tenants or any one tenant may be unavailable.
    pub fn open(feed: Feed, target: &DatabaseTarget, retry_for: Duration) -> Result<Self> {
        let mut tables = Tables::open(target, feed.collection(), OpenMode::CreateIfMissing)?;
        // No tenant has the empty name.
        tables.select_tenant("");
        tables.claim()?;
        tables.create_tenant_cursors()?;
        let mirror = Mirror::of_tables(feed.clone(), tables).retry_for(retry_for);
        Ok(Self {
            feed: feed.retry_for(retry_for),
            mirror,
            monitor: Monitor::of_lock(),
            tenants: BTreeMap::new(),
            follows: false,
            is_feed_known: false,
        })
    }

    /// Makes [`Self::run`] keep applying changes, and return only with an error.
    #[must_use]
    pub fn following(self) -> Self {
        Self { follows: true, monitor: Monitor::of_lock_and_rows(), ..self }
    }

    /// Does the same as [`Mirror::keep_old`].
    #[must_use]
    pub fn keep_old(self, duration: Duration) -> Self {
        Self { mirror: self.mirror.keep_old(duration), ..self }
    }

    /// Does the same as [`Mirror::reporting_to`], for each tenant.
    #[must_use]
    pub fn reporting_to(self, reports: Reports) -> Self {
        Self { mirror: self.mirror.reporting_to(reports), ..self }
    }

    /// Does the same as [`Mirror::keep_views`].
    pub fn keep_views(&mut self) -> Result<()> {
        self.mirror.keep_views()
    }

    /// Brings every tenant to a checkpoint, or with `rebuild` rebuilds it. A tenant that cannot be
    /// updated does not hold up the others. Its error is returned when they are done.
    pub fn run(mut self, rebuild: bool, report: Reporter) -> Result<()> {
        let listed = self.list_tenants()?;
        let stored = self.mirror.with_retries(|mirror| mirror.tables.stored_tenants())?;
        ensure!(
            rebuild
                || stored.is_empty()
                || listed.is_empty()
                || listed.iter().any(|entry| stored.contains(&entry.tenant)),
            "the key has none of the {} tenants in this database; check SCROLLGATE_KEY, or pass \
             --rebuild to delete their rows",
            stored.len()
        );
        for tenant in stored.into_iter().chain(listed.iter().map(|entry| entry.tenant.clone())) {
            self.tenants.entry(tenant).or_default().is_rebuild_requested = rebuild;
        }
        self.mirror.with_retries(|mirror| mirror.tables.expire_saved_rows())?;
        let mut listed = Some(listed);
        let mut failing_since = None;
        loop {
            match self.run_round(listed.take(), report) {
                Ok(true) => return self.into_first_failure(),
                Ok(false) => failing_since = None,
                Err(error) => {
                    if failing_since.get_or_insert_with(Instant::now).elapsed()
                        > self.mirror.retry_for
                    {
                        return Err(error);
                    }
                    self.reconnect_after(error)?;
                }
            }
        }
    }

    /// Reconnects if `error` is a temporary failure of the database, and otherwise returns it.
    fn reconnect_after(&mut self, error: anyhow::Error) -> Result<()> {
        let stored = self.mirror.retry_after(error, |mirror| mirror.tables.stored_tenants())?;
        // A failover may have lost commits, so every tenant's state is read from the database again.
        for tenant in stored {
            self.tenants.entry(tenant).or_default();
        }
        for state in self.tenants.values_mut() {
            (state.read_at, state.live) = (None, None);
        }
        Ok(())
    }

    /// Runs one round, and the pause after it. Returns whether the run is over.
    fn run_round(&mut self, listed: Option<Vec<TenantCursor>>, report: Reporter) -> Result<bool> {
        let listed = listed.map_or_else(|| self.list_tenants(), Ok)?;
        self.remove_unlisted(&listed, report)?;
        let due = Vec::from_iter(listed.iter().filter(|entry| {
            self.tenants.entry(entry.tenant.clone()).or_default().is_due(entry, self.follows)
        }));
        'round: for group in due.chunks(PREFETCHED_TENANTS) {
            for (&entry, prefetched) in group.iter().zip(self.prefetch(group)?) {
                let result = self.update(entry, prefetched, report);
                let is_gateway_down = result.as_ref().is_err_and(is_unreachable);
                result
                    .or_else(|error| self.defer(entry, error))
                    .with_context(|| format!("tenant {:?}", entry.tenant))?;
                // Listing the tenants waits for the gateway, so the others need not each time out.
                if is_gateway_down {
                    break 'round;
                }
                self.poll_monitor()?;
            }
        }
        self.refresh_views()?;
        let is_done = |state: &TenantState| match &state.failure {
            Some(failure) => {
                failure.is_held || failure.retry_at - failure.since > self.mirror.retry_for
            }
            None => state.read_at.is_some(),
        };
        if !self.follows && self.tenants.values().all(is_done) {
            return Ok(true);
        }
        self.poll_monitor()?;
        thread::sleep(ROUND_INTERVAL);
        Ok(false)
    }

    /// Updates the views that are due, even if no tenant has changed. Any tenant can read the schemas.
    fn refresh_views(&mut self) -> Result<()> {
        let mut tenants = self.tenants.iter();
        let readable = tenants.find_map(|(tenant, state)| Some((tenant, state.live.as_ref()?)));
        let Some((tenant, live)) = readable else { return Ok(()) };
        self.mirror.tables.select_tenant(tenant);
        self.mirror.tables.refresh_views_if_due(&live.tallies)
    }

    fn poll_monitor(&mut self) -> Result<()> {
        let replicas = self.tenants.iter_mut();
        let replicas =
            replicas.filter_map(|(tenant, state)| Some((&**tenant, state.live.as_mut()?)));
        self.monitor.poll_tenants(&mut self.mirror.tables, replicas)
    }

    /// Waits for `request`, and keeps the lock renewed while the gateway is slow or unreachable.
    fn wait_for<T>(&mut self, request: impl Future<Output = T>) -> Result<T> {
        let mut request = Box::pin(request);
        loop {
            match block_on(async { timeout(POLL_INTERVAL, &mut request).await }) {
                Ok(output) => return Ok(output),
                Err(_) => self.poll_monitor()?,
            }
        }
    }

    fn list_tenants(&mut self) -> Result<Vec<TenantCursor>> {
        let feed = self.feed.clone();
        self.wait_for(feed.tenants())?.context("cannot list the key's tenants")
    }

    fn feed_of(&self, listed: &TenantCursor) -> Feed {
        // A 503 is expected for a feed that is loading or damaged, and retrying it would not help.
        let retry_for =
            if listed.loading || listed.damaged { Duration::ZERO } else { TENANT_RETRY_FOR };
        self.feed.for_tenant(&listed.tenant).retry_for(retry_for)
    }

    /// Requests the first page of each of these tenants, unless it is about to be rebuilt.
    fn prefetch(&mut self, group: &[&TenantCursor]) -> Result<Vec<Option<Prefetched>>> {
        let mut pages = Vec::new();
        for listed in group {
            let state = &self.tenants[&listed.tenant];
            let cursor = match &state.live {
                _ if state.is_rebuild_requested => None,
                Some(live) => Some(live.cursor.clone()),
                None => {
                    self.mirror.tables.select_tenant(&listed.tenant);
                    Some(self.mirror.tables.cursor(Slot::Live)?.unwrap_or_default())
                }
            };
            let feed = self.feed_of(listed);
            pages.push(cursor.map(|cursor| Prefetched { lines: feed.catch_up(&cursor), cursor }));
        }
        self.wait_for(join_all(pages.iter_mut().flatten().map(|page| page.lines.prefetch())))?;
        Ok(pages)
    }

    /// Deletes every copy of the tenants that the key no longer has.
    fn remove_unlisted(&mut self, listed: &[TenantCursor], report: Reporter) -> Result<()> {
        let listed = BTreeSet::from_iter(listed.iter().map(|entry| &entry.tenant));
        let unlisted = self.tenants.keys().filter(|tenant| !listed.contains(tenant));
        for tenant in unlisted.cloned().collect::<Vec<_>>() {
            self.mirror.tables.select_tenant(&tenant);
            self.mirror.tables.transaction(TransactionMode::Write, |tables| {
                // This removes the ids that an unfinished rebuild has noted.
                tables.apply_deferred_erasures()?;
                [Slot::Live, Slot::Next, Slot::Old]
                    .into_iter()
                    .try_for_each(|it| tables.drop_slot(it))
            })?;
            self.mirror.tables.stop_reporting();
            self.tenants.remove(&tenant);
            report(&tenant, TenantUpdate::Removed)?;
        }
        Ok(())
    }

    /// Brings one tenant to a checkpoint.
    fn update(
        &mut self,
        listed: &TenantCursor,
        prefetched: Option<Prefetched>,
        report: Reporter,
    ) -> Result<()> {
        self.mirror.feed = self.feed_of(listed);
        let Self { mirror, tenants, is_feed_known, .. } = self;
        let state = tenants.get_mut(&listed.tenant).expect("the round has added the tenant");
        mirror.tables.select_tenant(&listed.tenant);
        if !*is_feed_known {
            // Check the URL before a table is created for it.
            validate_cursor(&mirror.feed, "now")?;
            *is_feed_known = true;
        }
        let rebuild_report = if state.is_rebuild_requested {
            Some(mirror.rebuild()?.1)
        } else {
            let cached = state.live.take();
            let live = cached.map_or_else(|| Replica::open(&mut mirror.tables, Slot::Live), Ok)?;
            let lines = match prefetched {
                Some(Prefetched { cursor, lines }) if cursor == live.cursor => lines,
                _ => mirror.feed.catch_up(&live.cursor),
            };
            match mirror.live.insert(live).catch_up_with(&mut mirror.tables, &mirror.feed, lines) {
                Ok(()) => None,
                Err(error) if is_cursor_expired(&error) => {
                    let _span = tracing::warn_span!("mirror", tenant = listed.tenant).entered();
                    mirror.recent_rebuilds = std::mem::take(&mut state.recent_rebuilds);
                    let rebuilt = mirror.rebuild_or_fail(error);
                    state.recent_rebuilds = std::mem::take(&mut mirror.recent_rebuilds);
                    Some(rebuilt.context(AutomaticRebuild)?.1)
                }
                Err(error) => return Err(error),
            }
        };
        let live = state.live.insert(mirror.live.take().expect("the update has left its state"));
        if state.read_at.is_none() || rebuild_report.is_some() {
            report(&listed.tenant, TenantUpdate::Verified(&live.tallies, rebuild_report))?;
        }
        state.read_at = Some(listed.cursor.clone());
        state.is_rebuild_requested = false;
        state.failure = None;
        Ok(())
    }

    /// Schedules another attempt if `error` concerns only this tenant, and otherwise returns it.
    fn defer(&mut self, listed: &TenantCursor, error: anyhow::Error) -> Result<()> {
        let state = self.tenants.get_mut(&listed.tenant).expect("the round has added the tenant");
        let previous = state.failure.take();
        let is_held = match status(&error) {
            // The key may just have lost the tenant. If the next round still lists it, then it is the
            // collection that was not found.
            Some(404) if previous.as_ref().is_none_or(|it| status(&it.error) != Some(404)) => false,
            Some(408 | 429 | 500..) => false,
            None if is_unreachable(&error) => false,
            None if error.is::<AutomaticRebuild>() && !is_temporary(&error) => true,
            None if error.is::<MismatchError>() && !self.follows => true,
            _ => return Err(error),
        };
        let now = Instant::now();
        let since = previous.map_or(now, |previous| previous.since);
        if self.follows && now - since > self.mirror.retry_for {
            return Err(error);
        }
        let delay = if is_held {
            tracing::error!(tenant = listed.tenant, "the tenant is not being updated: {error:#}");
            HELD_RETRY_DELAY
        } else {
            tracing::warn!(tenant = listed.tenant, "{error:#}; continuing with the other tenants");
            (now - since).min(MAX_RETRY_DELAY)
        };
        let cursor = listed.cursor.clone();
        state.failure = Some(Failure { error, is_held, since, retry_at: now + delay, cursor });
        Ok(())
    }

    /// Returns the error of a tenant that is not up to date, if there is one. A difference comes first,
    /// because it decides the exit status.
    fn into_first_failure(self) -> Result<()> {
        let total = self.tenants.len();
        let tenants = self.tenants.into_iter();
        let failed =
            Vec::from_iter(tenants.filter_map(|(name, it)| Some((name, it.failure?.error))));
        let count = failed.len();
        match failed.into_iter().min_by_key(|(_, error)| !error.is::<MismatchError>()) {
            Some((tenant, error)) => Err(error.context(format!(
                "{count} of {total} tenants are not up to date, such as {tenant:?}"
            ))),
            None => self.mirror.tables.check_views(),
        }
    }
}

/// The context of an error in a rebuild that an expired cursor has started.
#[derive(Debug, thiserror::Error)]
#[error("the automatic rebuild has not finished")]
struct AutomaticRebuild;
