//! Keeps a bounded number of events in flight, and retries each until the handler accepts it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    queue::{EventNumber, Queue},
    webhook::{Failure, Handler, Webhook},
};
use crate::block_on;

// The delay before each retry doubles between these bounds. Jitter then adds up to 100%.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(15);
/// How often an idle dispatcher wakes to clean up the state file.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// How far a relay is with its shutdown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Running,
    /// Events are sent until the queue is empty, or an attempt fails.
    Draining,
    /// No request is started.
    Stopping,
}

pub struct Dispatcher {
    pub queue: Queue,
    pub handler: Arc<Handler>,
    pub concurrency: usize,
    /// Notified when more events may be sent.
    pub wake: Arc<Notify>,
    pub phases: watch::Receiver<Phase>,
}

/// How the attempts to send one event have ended.
struct Outcome {
    number: EventNumber,
    /// `false` if the relay is shutting down, and the event stays in the queue.
    is_accepted: bool,
}

impl Dispatcher {
    /// Sends events until the relay shuts down. Blocks the thread.
    pub fn run(mut self) -> Result<()> {
        let mut deliveries = JoinSet::new();
        let mut in_flight = BTreeSet::new();
        let mut accepted = Vec::new();
        let mut has_given_up = false;
        loop {
            let phase = *self.phases.borrow_and_update();
            let may_start = phase != Phase::Stopping && !has_given_up;
            let room = if may_start { self.concurrency - in_flight.len() } else { 0 };
            let started = self.queue.advance(&accepted, &in_flight, room);
            accepted.clear();
            for (number, webhook) in started.context("cannot update the state file")? {
                in_flight.insert(number);
                let delivery = deliver(Arc::clone(&self.handler), webhook, self.phases.clone());
                deliveries.spawn(async move { Outcome { number, is_accepted: delivery.await } });
            }
            if phase != Phase::Running && in_flight.is_empty() {
                return self.queue.clean_up();
            }
            self.queue.clean_up_if_due()?;

            let first = block_on(async {
                tokio::select! {
                    Some(outcome) = deliveries.join_next() => Some(outcome),
                    () = self.wake.notified() => None,
                    Ok(()) = self.phases.changed() => None,
                    () = sleep(IDLE_INTERVAL) => None,
                }
            });
            let others = std::iter::from_fn(|| deliveries.try_join_next());
            for outcome in first.into_iter().chain(others) {
                let Outcome { number, is_accepted } = outcome?;
                in_flight.remove(&number);
                accepted.extend(is_accepted.then_some(number));
                has_given_up |= !is_accepted;
            }
        }
    }
}

/// Sends a webhook until the handler accepts it, and returns `true`. Returns `false` if the relay starts
/// to shut down first. A request that has begun is never cancelled.
async fn deliver(
    handler: Arc<Handler>,
    webhook: Webhook,
    mut phases: watch::Receiver<Phase>,
) -> bool {
    let mut delays = ExponentialBuilder::new()
        .with_min_delay(FIRST_RETRY_DELAY)
        .with_max_delay(MAX_RETRY_DELAY)
        .with_jitter()
        .without_max_times()
        .build();
    let mut attempt = 1_u64;
    while let Err(Failure { cause, retry_after }) = handler.send(&webhook).await {
        let delay = delays.next().unwrap_or(MAX_RETRY_DELAY).max(retry_after);
        tracing::warn!(
            "attempt {attempt} to send {webhook} failed: {cause}; retrying in {delay:.1?}"
        );
        if timeout(delay, phases.wait_for(|phase| *phase != Phase::Running)).await.is_ok() {
            return false;
        }
        attempt += 1;
    }
    if attempt > 1 {
        tracing::info!("the handler has accepted {webhook} at attempt {attempt}");
    }
    true
}
