//! Helpers that take measurements and print the results.

use std::{
    array, env, fmt, fs, thread,
    time::{Duration, Instant},
};

/// Returns whether `BENCH_SHORT` asks for a quick, less accurate run.
pub fn is_short() -> bool {
    env::var_os("BENCH_SHORT").is_some_and(|value| !value.is_empty() && value != "0")
}

/// Returns how long a load generator runs for one measurement.
pub fn load_duration() -> Duration {
    Duration::from_secs(if is_short() { 2 } else { 3 })
}

/// Calls `run` four times, with the number of the run, and returns the median of each of its `N`
/// results over the last three. The first run is a warm-up for the broker's JIT compiler. A
/// [short](is_short) benchmark has only one run after the warm-up.
///
/// Each run should measure all sides of a comparison, so that changes in the host's load affect
/// them equally.
pub fn median_of_runs<const N: usize>(run: impl FnMut(usize) -> [f64; N]) -> [f64; N] {
    let runs = Vec::from_iter((0..if is_short() { 2 } else { 4 }).map(run)).split_off(1);
    array::from_fn(|index| {
        let mut values = Vec::from_iter(runs.iter().map(|run| run[index]));
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    })
}

/// The result or ratio that has just been printed, to which a target can be added.
pub struct Figure(f64);

impl Figure {
    pub fn target_at_least(self, target: f64) {
        print_target("at least", target, self.0 >= target);
    }

    pub fn target_at_most(self, target: f64) {
        print_target("at most", target, self.0 <= target);
    }
}

fn print_target(bound: &str, target: f64, is_met: bool) {
    println!("{:>60} {bound} {target}: {}", "target", if is_met { "met" } else { "MISSED" });
}

/// Prints a result, and its ratio to a baseline.
pub fn print_comparison(label: &str, value: f64, baseline_name: &str, baseline: f64) -> Figure {
    let ratio = value / baseline;
    println!("{label:<48}{value:>12.1} = {ratio:.2} × {baseline_name} ({baseline:.1})");
    Figure(ratio)
}

pub fn print_result(label: &str, value: f64) -> Figure {
    println!("{label:<48}{value:>12.1}");
    Figure(value)
}

/// Runs `job`, and returns how many seconds it took.
pub fn elapsed_seconds(job: impl FnOnce()) -> f64 {
    let started = Instant::now();
    job();
    started.elapsed().as_secs_f64()
}

/// Returns the resident memory of a process that is not backed by a file.
pub fn heap_bytes(pid: u32) -> f64 {
    scrollgate_harness::heap(pid) as f64
}

/// Returns the CPU usage of a process while `job` runs, as a percentage of one core.
pub fn cpu_percent(pid: u32, job: impl FnOnce()) -> f64 {
    // Fields 14 and 15 are the user and system time, in ticks of 10 ms. One tick per second is
    // therefore 1% of a core.
    let cpu_ticks = || -> f64 {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum()
    };
    let before = cpu_ticks();
    let seconds = elapsed_seconds(job);
    (cpu_ticks() - before) / seconds
}

/// Latency samples, in ascending order.
pub struct Delays(Vec<Duration>);

impl Delays {
    const WARM_UP_ROUNDS: u32 = 50;
    const MEASURED_ROUNDS: u32 = 100;
    pub const ROUNDS: u32 = Self::WARM_UP_ROUNDS + Self::MEASURED_ROUNDS;
    /// The idle time before each round.
    pub const PAUSE: Duration = Duration::from_millis(20);

    /// Calls `measure_round` with the number of each round, and collects the latencies that it
    /// returns. The warm-up rounds are discarded.
    pub fn sample(mut measure_round: impl FnMut(u32) -> Duration) -> Self {
        let all = (0..Self::ROUNDS).map(|round| {
            thread::sleep(Self::PAUSE);
            measure_round(round)
        });
        Self::new(all.collect::<Vec<_>>().split_off(Self::WARM_UP_ROUNDS as usize))
    }

    pub fn new(mut delays: Vec<Duration>) -> Self {
        delays.sort();
        Self(delays)
    }

    pub fn percentile_ms(&self, percent: usize) -> f64 {
        self.0[(self.0.len() - 1) * percent / 100].as_secs_f64() * 1e3
    }
}

impl fmt::Display for Delays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, p95, p99, max] = [50, 95, 99, 100].map(|percent| self.percentile_ms(percent));
        write!(f, "{median:>9.1} ms median, p95 {p95:.1}, p99 {p99:.1}, at most {max:.1}")
    }
}
