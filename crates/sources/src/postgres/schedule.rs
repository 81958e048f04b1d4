//! Decides when the stream commits, and when it checks the catalog.
//!
//! The time that a check takes does not count towards the next commit. Otherwise, on a slow machine, each
//! commit would make a check due and each check a commit, with only one chunk of the stream between them.

use std::time::{Duration, Instant};

use super::part::CHECK_INTERVAL;

const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a backlog is read before its complete transactions are committed.
const MAX_COMMIT_DELAY: Duration = Duration::from_millis(250);
/// How often the position is committed and confirmed while only other tables are changing.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// What the stream has between two transactions.
#[derive(Clone, Copy)]
pub struct Pending {
    /// Whether there are changes to commit.
    pub has_changes: bool,
    /// Whether the stream is beyond the committed position.
    pub has_moved: bool,
    /// Whether more of the stream has already arrived.
    pub has_backlog: bool,
    /// Whether a loading collection is waiting for the committed position to reach its snapshot.
    pub is_awaited: bool,
}

pub struct Schedule {
    /// The end of the last commit, plus the time that checks have taken since.
    waiting_since: Instant,
    /// How long to wait after the last commit before making the next one.
    linger: Duration,
    checked_at: Instant,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { waiting_since: now, linger: Duration::ZERO, checked_at: now }
    }

    /// Returns how long to wait for the next chunk.
    pub fn poll_timeout(&self, now: Instant) -> Duration {
        self.linger.checked_sub(now - self.waiting_since).unwrap_or(POLL_TIMEOUT)
    }

    /// Returns whether changes must be committed although more of the stream is waiting. A backlog may
    /// never end, even if it consists of keepalives alone.
    pub fn is_commit_overdue(&self, pending: Pending, now: Instant) -> bool {
        pending.has_changes && pending.has_backlog && now - self.waiting_since > MAX_COMMIT_DELAY
    }

    /// Returns whether to commit after a chunk.
    pub fn is_commit_due(&self, pending: Pending, now: Instant) -> bool {
        let waited = now - self.waiting_since;
        match (pending.has_changes, pending.has_backlog) {
            (true, true) => self.is_commit_overdue(pending, now),
            (true, false) => waited >= self.linger,
            (false, has_backlog) => {
                pending.has_moved
                    && ((pending.is_awaited && !has_backlog) || waited > IDLE_COMMIT_INTERVAL)
            }
        }
    }

    pub fn is_check_due(&self, now: Instant) -> bool {
        now - self.checked_at > CHECK_INTERVAL
    }

    /// Records a commit that has just ended, of this many transactions with changes.
    pub fn record_commit(&mut self, transactions: usize, started: Instant, now: Instant) {
        // Each commit costs a transaction in every lane that it touches. While changes arrive faster than
        // they are committed, fewer and larger commits leave most of that time to other work.
        let is_busy = transactions > 1;
        self.linger =
            if is_busy { (3 * (now - started)).min(MAX_COMMIT_DELAY) } else { Duration::ZERO };
        self.waiting_since = now;
    }

    /// Records a check of the catalog, or the status report after one, that has just ended.
    pub fn record_check(&mut self, started: Instant, now: Instant) {
        self.waiting_since += now - started;
        self.checked_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a backlog of 1,100 chunks that take 1 ms each, and returns the numbers of commits and checks.
    fn read_backlog(commit_time: Duration, check_time: Duration) -> (u32, u32) {
        let pending =
            Pending { has_changes: true, has_moved: true, has_backlog: true, is_awaited: false };
        let mut now = Instant::now();
        let mut schedule = Schedule::new(now);
        let (mut commits, mut checks) = (0, 0);
        for _ in 0..1_100 {
            now += Duration::from_millis(1);
            if schedule.is_commit_due(pending, now) {
                schedule.record_commit(1, now, now + commit_time);
                now += commit_time;
                commits += 1;
            }
            if schedule.is_check_due(now) {
                schedule.record_check(now, now + check_time);
                now += check_time;
                checks += 1;
            }
        }
        (commits, checks)
    }

    #[test]
    fn a_backlog_gets_a_commit_for_each_250_ms_of_reading_however_slow_commits_and_checks_are() {
        let ms = Duration::from_millis;
        assert_eq!(read_backlog(ms(0), ms(0)), (4, 1));
        assert_eq!(read_backlog(ms(0), ms(3_000)), (4, 1));
        assert_eq!(read_backlog(ms(2_000), ms(300)), (4, 4));
        assert_eq!(read_backlog(ms(2_000), ms(3_000)), (4, 4));
    }
}
