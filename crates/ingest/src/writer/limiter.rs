//! Limits how many transactions a busy worker runs at a time.
//!
//! A Kafka transaction costs the brokers about as much for one change as for a hundred. If every lane
//! commits as often as it can, that fixed cost uses up the brokers, and each transaction stays small.
//! So while the transactions in progress hold many batches, the other lanes wait in line, and gather
//! more batches meanwhile.
//!
//! The limiter only delays a transaction. It has no influence on who may commit, or on the order of a
//! lane's batches.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, FairMutex, Mutex};

/// A lane waits while the transactions in progress hold at least this many batches. A worker with
/// fewer concurrent requests has nothing to gain from waiting, and so never waits.
const BUSY_BATCHES: usize = 48;
/// The longest that one transaction counts against the limit, so that a lane whose broker has stopped
/// answering does not hold up the others.
const MAX_COUNTED_TIME: Duration = Duration::from_millis(40);
/// The longest that a lane waits, however many lanes are ahead of it.
const MAX_WAIT: Duration = Duration::from_millis(150);

/// The limiter that all writers of a worker share.
#[derive(Default)]
pub struct TransactionLimiter {
    /// Held by the lane that is first in line.
    line: FairMutex<()>,
    load: Mutex<Load>,
    transaction_ended: Condvar,
}

/// Counts one transaction against the limit, until it is dropped.
pub struct TransactionPermit<'a> {
    limiter: &'a TransactionLimiter,
    id: u64,
}

/// The transactions in progress, and how long recent ones took.
#[derive(Default)]
struct Load {
    /// In the order in which they began.
    running: Vec<RunningTransaction>,
    last_id: u64,
    /// A moving average of the durations.
    average: Duration,
    /// The shortest recent duration.
    fastest: Option<Duration>,
}

struct RunningTransaction {
    id: u64,
    batches: usize,
    began_at: Instant,
}

impl TransactionLimiter {
    /// Waits until a transaction may begin, and then calls `collect`, which returns its number of batches.
    pub fn admit<E>(
        &self,
        collect: impl FnOnce() -> Result<usize, E>,
    ) -> Result<TransactionPermit<'_>, E> {
        let deadline = Instant::now() + MAX_WAIT;
        // The next lane must not check the load before it includes this transaction.
        let _first_in_line = self.line.try_lock_until(deadline);
        let mut load = self.load.lock();
        while let Some(until) = load.busy_until().map(|until| until.min(deadline))
            && Instant::now() < until
        {
            self.transaction_ended.wait_until(&mut load, until);
        }
        drop(load);
        let batches = collect()?;
        let id = self.load.lock().begin(batches, Instant::now());
        Ok(TransactionPermit { limiter: self, id })
    }
}

impl Drop for TransactionPermit<'_> {
    fn drop(&mut self) {
        self.limiter.load.lock().end(self.id, Instant::now());
        self.limiter.transaction_ended.notify_all();
    }
}

impl Load {
    fn begin(&mut self, batches: usize, now: Instant) -> u64 {
        self.last_id += 1;
        self.running.push(RunningTransaction { id: self.last_id, batches, began_at: now });
        self.last_id
    }

    fn end(&mut self, id: u64, now: Instant) {
        for ended in self.running.extract_if(.., |running| running.id == id) {
            let duration = now - ended.began_at;
            // The shortest duration drifts upwards, so that it follows a cluster that has become slower.
            let fastest =
                self.fastest.map_or(duration, |fastest| duration.min(fastest + fastest / 1024));
            self.fastest = Some(fastest);
            self.average = (self.average * 7 + duration) / 8;
        }
    }

    /// Returns how long a transaction counts against the limit.
    ///
    /// Waiting helps only if transactions slow each other down, which shows in an average far above the
    /// shortest duration. Brokers that are merely far away take equally long for every transaction.
    fn counted_time(&self) -> Duration {
        let slowdown = self.average.saturating_sub(self.fastest.unwrap_or_default());
        (slowdown * 2).min(MAX_COUNTED_TIME)
    }

    /// Returns the time until which the next transaction has to wait, unless another ends first.
    fn busy_until(&self) -> Option<Instant> {
        let mut batches = 0;
        let reaches_limit = self.running.iter().rev().find(|running| {
            batches += running.batches;
            batches >= BUSY_BATCHES
        })?;
        Some(reaches_limit.began_at + self.counted_time())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// Returns the load after one transaction of `first` milliseconds, and 100 of `later`.
    fn after_transactions(first: u64, later: u64) -> Load {
        let (mut load, now) = (Load::default(), Instant::now());
        for duration in [first].into_iter().chain([later; 100]) {
            let id = load.begin(1, now);
            load.end(id, now + millis(duration));
        }
        load
    }

    #[test]
    fn a_lane_waits_only_while_many_batches_are_in_progress() {
        let (mut load, now) = (after_transactions(5, 80), Instant::now());
        let first = load.begin(1, now);
        for _ in 1..47 {
            load.begin(1, now + millis(3));
        }
        assert_eq!(load.busy_until(), None);
        load.begin(1, now + millis(4));
        assert_eq!(load.busy_until(), Some(now + millis(40)));
        load.end(first, now + millis(5));
        assert_eq!(load.busy_until(), None);
    }

    #[test]
    fn brokers_that_are_slow_but_not_overloaded_cause_no_wait() {
        let (mut load, now) = (after_transactions(50, 50), Instant::now());
        load.begin(1_000, now);
        assert_eq!(load.busy_until(), Some(now));
    }

    #[test]
    fn a_transaction_that_never_ends_delays_the_next_but_does_not_stop_it() {
        let load = after_transactions(5, 80).into();
        let limiter = TransactionLimiter { load, ..TransactionLimiter::default() };
        let admit = || limiter.admit(|| Ok::<_, ()>(100)).unwrap();
        let started = Instant::now();
        let _stalled = admit();
        admit();
        assert!(started.elapsed() >= millis(40));
    }

    #[test]
    fn a_lane_that_is_stuck_first_in_line_does_not_stop_the_others() {
        let limiter = TransactionLimiter::default();
        assert!(limiter.admit(|| limiter.admit(|| Ok::<_, ()>(1)).map(|_| 1)).is_ok());
    }
}
