//! Decides how fast the workers may write, from a gateway's lag. This module does no I/O.
//!
//! A gateway that lags works as fast as it can, so its throughput at that time is its capacity. The
//! limit is that capacity, scaled down as the lag grows and up as it shrinks. The gateway therefore need
//! not know how many workers there are, or how many records each change turns into: if they write too
//! much together, the lag settles a little higher, where the limit is lower.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::MIN_BYTES_PER_SECOND;

/// Below this lag, the view counts as caught up.
const NEGLIGIBLE_LAG: Duration = Duration::from_millis(200);
/// A limit starts at this lag, where it equals the gateway's capacity.
const TARGET_LAG: Duration = Duration::from_millis(500);
/// At this lag the limit reaches zero. It is well below the 5 s for which a read waits.
const MAX_LAG: Duration = Duration::from_millis(1_500);
/// Throughput is measured over at most this time.
const THROUGHPUT_WINDOW: Duration = Duration::from_secs(2);
/// Below the target lag, the limit doubles in this time, because the capacity may have risen.
const DOUBLING_TIME: Duration = Duration::from_secs(2);
/// The limit ends at the latest after this long below the target lag.
const LIFT_AFTER: Duration = Duration::from_secs(20);
/// With a lower [`Overload::score`], the limit ends as soon as the view has caught up.
const SUSTAINED_SCORE: u32 = 10;
const MAX_SCORE: u32 = 200;

#[derive(Default)]
pub struct RateController {
    /// The view's total of read bytes at each recent update since it was last caught up, oldest first.
    totals: VecDeque<(Instant, u64)>,
    overload: Option<Overload>,
}

/// What is known from the updates at which the lag was above the target.
struct Overload {
    last_seen_at: Instant,
    /// The throughput at `last_seen_at`, in bytes per second.
    capacity: f64,
    /// Rises with each update at which the view lagged although it made progress, and falls with each at
    /// which it was caught up. It stays low during a stall, whose throughput is far below the capacity.
    score: u32,
}

impl RateController {
    /// Returns the limit in bytes per second, or `None` if writes need no limit.
    pub fn update(&mut self, now: Instant, read_bytes: u64, lag: Duration) -> Option<u64> {
        let has_progressed = self.totals.back().is_some_and(|&(_, total)| total < read_bytes);
        let is_caught_up = lag < NEGLIGIBLE_LAG;
        if is_caught_up {
            // Time that the view has spent waiting for records would make its capacity look too low.
            self.totals.clear();
        }
        self.totals.push_back((now, read_bytes));
        while self.totals.get(1).is_some_and(|(time, _)| now - *time >= THROUGHPUT_WINDOW) {
            self.totals.pop_front();
        }
        if lag > TARGET_LAG {
            let score = self.overload.as_ref().map_or(0, |overload| overload.score);
            let score = MAX_SCORE.min(score + u32::from(has_progressed));
            self.overload =
                Some(Overload { last_seen_at: now, capacity: self.throughput(), score });
        }
        let mut overload = self.overload.take()?;
        let age = now - overload.last_seen_at;
        if age >= LIFT_AFTER || (is_caught_up && overload.score < SUSTAINED_SCORE) {
            return None;
        }
        overload.score -= u32::from(is_caught_up);
        let share = MAX_LAG.saturating_sub(lag).div_duration_f64(MAX_LAG - TARGET_LAG);
        let growth = age.div_duration_f64(DOUBLING_TIME).exp2();
        let limit = overload.capacity.max(MIN_BYTES_PER_SECOND) * share * growth;
        self.overload = Some(overload);
        Some(limit as u64)
    }

    fn throughput(&self) -> f64 {
        match self.totals.front().zip(self.totals.back()) {
            Some((first, last)) if first.0 < last.0 => {
                (last.1 - first.1) as f64 / (last.0 - first.0).as_secs_f64()
            }
            _ => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);
    const CAPACITY: f64 = 4e6;

    /// Simulates five minutes in which `workers` together offer `load` times the gateway's capacity, and
    /// a limit takes 300 ms to have an effect. Returns the longest time that a read had to wait, and the
    /// share of the gateway's capacity that was used.
    fn simulate(workers: f64, load: f64) -> (Duration, f64) {
        let start = Instant::now();
        let mut controller = RateController::default();
        let mut limits = VecDeque::from([None; 3]);
        let (mut written, mut read, mut longest_lag) = (0.0, 0.0_f64, Duration::ZERO);
        let mut unread_ticks = VecDeque::new();
        for tick in 0..3_000 {
            let limit = limits.pop_front().unwrap().map_or(f64::MAX, |limit: u64| limit as f64);
            let allowed = workers * limit.max(MIN_BYTES_PER_SECOND);
            written += allowed.min(load * CAPACITY) * TICK.as_secs_f64();
            read = (read + CAPACITY * TICK.as_secs_f64()).min(written);
            unread_ticks.push_back((tick, written));
            unread_ticks.retain(|&(_, end)| read < end);
            let lag = TICK * unread_ticks.front().map_or(0, |(oldest, _)| tick - oldest);
            longest_lag = longest_lag.max(lag);
            limits.push_back(controller.update(start + TICK * tick, read as u64, lag));
        }
        (longest_lag, read / (300.0 * CAPACITY))
    }

    #[test]
    fn an_overloaded_gateway_stays_busy_and_within_the_time_that_reads_wait() {
        for (workers, load) in [(1.0, 1.2), (1.0, 4.0), (2.0, 4.0), (4.0, 4.0)] {
            let (longest_lag, utilisation) = simulate(workers, load);
            assert!(longest_lag < Duration::from_secs(5), "{workers} {load}: {longest_lag:?}");
            assert!(utilisation > 0.75, "{workers} {load}: {utilisation}");
        }
    }

    /// Returns the limit after each tick. Each phase is a number of ticks, the bytes that the view reads in
    /// each of them, and its lag in milliseconds.
    fn limits(phases: &[(usize, u64, u64)]) -> Vec<Option<u64>> {
        let (mut controller, mut now, mut total) = (RateController::default(), Instant::now(), 0);
        let ticks = phases.iter().flat_map(|&(ticks, bytes, lag_ms)| vec![(bytes, lag_ms); ticks]);
        Vec::from_iter(ticks.map(|(bytes, lag_ms)| {
            (now, total) = (now + TICK, total + bytes);
            controller.update(now, total, Duration::from_millis(lag_ms))
        }))
    }

    #[test]
    fn idle_time_does_not_lower_the_limit() {
        let limits = limits(&[(30, 0, 0), (4, 100_000, 400), (1, 100_000, 1_000)]);
        assert_eq!(limits[33..], [None, Some(500_000)]);
    }

    #[test]
    fn the_limit_after_a_stall_ends_as_soon_as_the_view_has_caught_up() {
        let limits = limits(&[(10, 100_000, 0), (50, 0, 2_000), (1, 100_000, 0)]);
        assert_eq!(limits[59..], [Some(0), None]);
    }

    #[test]
    fn the_limit_after_a_long_overload_rises_gradually_and_then_ends() {
        let limits = limits(&[(300, 100_000, 600), (200, 0, 0)]);
        assert_eq!([limits[319], limits[499]], [Some(3_000_000), None]);
    }
}
