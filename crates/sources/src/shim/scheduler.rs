//! Finds the feeds that are due for a sweep, and runs their sweeps one at a time.

use std::time::{Duration, Instant};

use anyhow::Result;
use scrollgate_protocol::Timestamp;

use super::{
    state::{SWEEP_PREFIX, SweepState},
    sweep::Sweep,
    worker::ShimWorker,
};
use crate::context::SourceTransaction;

/// The minimum interval between two checks for feeds that are due.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the sweeps of one shim in small steps, so that dirty objects can be fetched in between.
#[derive(Default)]
pub struct SweepScheduler {
    /// The sweep that is in progress.
    current: Option<Sweep>,
    checked_at: Option<Instant>,
    /// The [`SweepState`] keys of the feeds that were due at the last check, and are still waiting.
    due_keys: Vec<String>,
}

impl SweepScheduler {
    /// Advances the current sweep by one transaction. If there is none, starts the next sweep that
    /// is due, or checks which are due. Returns whether a sweep was advanced.
    pub fn step(&mut self, worker: &mut ShimWorker) -> Result<bool> {
        let mut transaction = SourceTransaction::default();
        let Some(sweep) = &mut self.current else {
            match self.due_keys.pop() {
                Some(key) => self.current = Sweep::begin(worker, &key)?,
                None if self.checked_at.is_some_and(|at| at.elapsed() < CHECK_INTERVAL) => {}
                None => self.find_due_feeds(worker, &mut transaction)?,
            }
            worker.context.commit(transaction)?;
            return Ok(false);
        };
        if sweep.is_waiting_to_retry() {
            return Ok(false);
        }
        let has_ended = sweep.step(worker, &mut transaction)?;
        worker.context.commit(transaction)?;
        if has_ended {
            self.current = None;
        }
        Ok(true)
    }

    /// Fills `due_keys`. Also registers the tenants that the settings name, and deletes the sweep
    /// states and the holds that are obsolete.
    fn find_due_feeds(
        &mut self,
        worker: &mut ShimWorker,
        transaction: &mut SourceTransaction,
    ) -> Result<()> {
        let settings = worker.settings;
        let now = Timestamp::now();
        worker.guard.remove_expired();
        worker.holds.delete_used_confirmations(worker.context, transaction)?;
        let fixed_tenant = settings.tenant.fixed();
        for tenant in settings.tenants.iter().chain(fixed_tenant) {
            worker.register_tenant(tenant, transaction)?;
        }
        for (key, state) in worker.context.list_state::<SweepState>(SWEEP_PREFIX, usize::MAX)? {
            if !settings.types.contains_key(&state.type_name)
                || fixed_tenant.is_some_and(|tenant| *tenant != state.tenant)
            {
                // The settings no longer cover this type or this tenant.
                forget_feed(worker, key, transaction);
                continue;
            }
            let feed = worker.current_feed(&state.tenant, &state.type_name)?;
            if worker.holds.get(&key).is_some_and(|hold| hold.feed_instance != feed.instance()) {
                worker.holds.end(&key, transaction);
            }
            // Emptying a feed sets it to loading, and a sweep then fills it again. If the feed has
            // lost its objects and is not loading, its tenant was erased or its collection was
            // recreated. Stop sweeping it until the settings or a webhook name the tenant again.
            if feed.instance() != state.feed_instance && !feed.is_loading() {
                forget_feed(worker, key, transaction);
                continue;
            }
            let has_interval_passed =
                state.has_interval_passed(settings.sweep_every.duration(), now);
            let is_due = worker.holds.is_sweep_due(&key, worker.context)?;
            if !state.is_waiting_to_retry(now)
                && is_due.unwrap_or(has_interval_passed || feed.is_loading())
            {
                self.due_keys.push(key);
            }
        }
        // The interval counts from here, or a slow check would follow every batch of dirty objects.
        self.checked_at = Some(Instant::now());
        Ok(())
    }
}

/// Stops sweeping a feed, and removes it from the source's status.
fn forget_feed(worker: &mut ShimWorker, key: String, transaction: &mut SourceTransaction) {
    worker.holds.end(&key, transaction);
    worker.guard.forget_deletes(&key);
    worker.sweep_errors.remove(&key);
    transaction.delete_state(key);
}
