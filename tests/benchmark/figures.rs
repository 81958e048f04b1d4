//! Taking figures, and printing them.

use std::{
    array, fmt, fs, thread,
    time::{Duration, Instant},
};

/// Of three runs, after one in which the broker's JVM compiles its code. One run measures all sides
/// of a comparison, so the host's load hits them alike.
pub fn medians<const N: usize>(run: impl FnMut(usize) -> [f64; N]) -> [f64; N] {
    let [_, runs @ ..]: [_; 4] = array::from_fn(run);
    array::from_fn(|side| {
        let mut figures = runs.map(|run| run[side]);
        figures.sort_by(f64::total_cmp);
        figures[1]
    })
}

pub fn compare(work: &str, own: f64, peer: &str, theirs: f64) {
    println!("{work:<48}{own:>12.1} = {:.2} × {peer} ({theirs:.1})", own / theirs);
}

pub fn report(work: &str, own: f64) {
    println!("{work:<48}{own:>12.1}");
}

pub fn seconds(job: impl FnOnce()) -> f64 {
    let started = Instant::now();
    job();
    started.elapsed().as_secs_f64()
}

pub fn heap(process: u32) -> f64 {
    scrollgate_harness::heap(process) as f64
}

/// In percent of a core, while `job` runs.
pub fn load(process: u32, job: impl FnOnce()) -> f64 {
    let hundredths = || -> f64 {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum()
    };
    let (before, seconds) = (hundredths(), seconds(job));
    (hundredths() - before) / seconds
}

/// Sorted.
pub struct Delays(Vec<Duration>);

impl Delays {
    const WARM_UP: u32 = 50;
    const ROUNDS: u32 = 100;
    pub const IDLE: Duration = Duration::from_millis(20);

    pub fn of(mut once: impl FnMut(u32) -> Duration) -> Self {
        let all = (0..Self::WARM_UP + Self::ROUNDS).map(|round| {
            thread::sleep(Self::IDLE);
            once(round)
        });
        Self::sorted(all.collect::<Vec<_>>().split_off(Self::WARM_UP as usize))
    }

    pub fn sorted(mut delays: Vec<Duration>) -> Self {
        delays.sort();
        Self(delays)
    }

    pub fn millis(&self, percent: usize) -> f64 {
        self.0[(self.0.len() - 1) * percent / 100].as_secs_f64() * 1e3
    }
}

impl fmt::Display for Delays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, p95, p99, most] = [50, 95, 99, 100].map(|percent| self.millis(percent));
        write!(f, "{median:>9.1} ms median, p95 {p95:.1}, p99 {p99:.1}, at most {most:.1}")
    }
}
