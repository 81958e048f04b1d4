//! Keeps track of the *holds*: the feeds whose changes the [guard](super::guard) has stopped.
//!
//! A change that a hold blocks is dropped. The feed is swept again instead, and the hold ends with the
//! first complete sweep during which nothing was blocked. That happens when the cause has gone, or when
//! an operator has confirmed the hold.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::state::{
    CONFIRMATION_PREFIX, Confirmation, HOLD_PREFIX, Hold, confirmation_key, hold_key, retry_delay,
    sweep_key,
};
use crate::{
    context::{SourceContext, SourceTransaction},
    status::{HoldCause, HoldStatus},
};

/// The number of holds that a source's status lists.
const MAX_REPORTED_HOLDS: usize = 100;
/// Skips the delays of under a second at the start of the retry backoff.
const SKIPPED_RETRY_DELAYS: u32 = 2;

struct ActiveHold {
    hold: Hold,
    /// Whether a change has been blocked since the feed's last sweep began.
    has_blocked: bool,
    blocked_sweeps: u32,
    /// When the last sweep ended, and how long after that the next one is due.
    swept_at: Instant,
    sweep_delay: Duration,
}

impl ActiveHold {
    /// The feed is due for a sweep at once, so that a restart with the right key ends the hold.
    fn new(hold: Hold) -> Self {
        Self {
            hold,
            has_blocked: true,
            blocked_sweeps: 0,
            swept_at: Instant::now(),
            sweep_delay: Duration::ZERO,
        }
    }
}

/// The holds of one shim, by the [`sweep_key`] of their feed.
#[derive(Default)]
pub struct Holds(BTreeMap<String, ActiveHold>);

impl Holds {
    pub fn load(context: &SourceContext) -> Result<Self> {
        let holds = context.list_state::<Hold>(HOLD_PREFIX, usize::MAX)?.into_iter();
        let entry = |hold: Hold| (sweep_key(&hold.type_name, &hold.tenant), ActiveHold::new(hold));
        Ok(Self(holds.map(|(_, hold)| entry(hold)).collect()))
    }

    pub fn get(&self, feed_key: &str) -> Option<&Hold> {
        self.0.get(feed_key).map(|active| &active.hold)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn statuses(&self) -> Vec<HoldStatus> {
        let holds = self.0.values().take(MAX_REPORTED_HOLDS);
        holds.map(|active| active.hold.status()).collect()
    }

    /// Returns the cause of the feed's hold if an operator has confirmed that hold.
    pub fn confirmed(&self, feed_key: &str, context: &SourceContext) -> Result<Option<HoldCause>> {
        let Some(hold) = self.get(feed_key) else { return Ok(None) };
        Ok(context.get_state::<Confirmation>(&confirmation_key(&hold.id))?.map(|_| hold.cause))
    }

    /// Starts a hold. If the feed is already held for the same cause, that hold keeps its id, so that
    /// an operator can still confirm it.
    pub fn start(&mut self, mut hold: Hold, transaction: &mut SourceTransaction) {
        let feed_key = sweep_key(&hold.type_name, &hold.tenant);
        match self.0.get_mut(&feed_key).filter(|active| active.hold.cause == hold.cause) {
            Some(active) => {
                active.has_blocked = true;
                // The other cause's detail names a random object, and would change at every retry.
                if hold.cause != HoldCause::MassDelete || hold.detail == active.hold.detail {
                    return;
                }
                active.hold.detail = hold.detail;
                hold = active.hold.clone();
            }
            None => _ = self.0.insert(feed_key, ActiveHold::new(hold.clone())),
        }
        transaction.put_state(hold_key(&hold), hold);
    }

    /// Records that the feed's hold has blocked another change.
    pub fn count_blocked(&mut self, feed_key: &str) {
        if let Some(active) = self.0.get_mut(feed_key) {
            active.has_blocked = true;
        }
    }

    /// Returns whether a held feed is due for a sweep, or `None` if the feed is not held.
    pub fn is_sweep_due(&self, feed_key: &str, context: &SourceContext) -> Result<Option<bool>> {
        let Some(active) = self.0.get(feed_key) else { return Ok(None) };
        let is_confirmed = self.confirmed(feed_key, context)?.is_some();
        Ok(Some(is_confirmed || active.swept_at.elapsed() >= active.sweep_delay))
    }

    pub fn sweep_began(&mut self, feed_key: &str) {
        if let Some(active) = self.0.get_mut(feed_key) {
            active.has_blocked = false;
        }
    }

    /// Ends the feed's hold if it has blocked nothing since the sweep began, and otherwise schedules
    /// the next sweep. Returns whether a hold has ended.
    pub fn sweep_ended(
        &mut self,
        feed_key: &str,
        sweep_every: Duration,
        transaction: &mut SourceTransaction,
    ) -> bool {
        let Some(active) = self.0.get_mut(feed_key) else { return false };
        if !active.has_blocked {
            self.end(feed_key, transaction);
            return true;
        }
        active.swept_at = Instant::now();
        active.sweep_delay = match active.hold.cause {
            // Access can return at any time, and a sweep without it ends after a few requests.
            HoldCause::UnknownObjects => {
                retry_delay(active.blocked_sweeps + SKIPPED_RETRY_DELAYS).min(sweep_every)
            }
            HoldCause::MassDelete => sweep_every,
        };
        active.blocked_sweeps += 1;
        false
    }

    pub fn end(&mut self, feed_key: &str, transaction: &mut SourceTransaction) {
        if let Some(active) = self.0.remove(feed_key) {
            transaction.delete_state(hold_key(&active.hold));
        }
    }

    /// Deletes the confirmations whose holds have ended.
    pub fn delete_used_confirmations(
        &self,
        context: &SourceContext,
        transaction: &mut SourceTransaction,
    ) -> Result<()> {
        for (key, _) in context.list_state::<Confirmation>(CONFIRMATION_PREFIX, usize::MAX)? {
            if !self.0.values().any(|active| confirmation_key(&active.hold.id) == key) {
                transaction.delete_state(key);
            }
        }
        Ok(())
    }
}
