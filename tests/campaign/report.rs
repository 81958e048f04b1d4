//! The figures of a campaign.

use std::{collections::BTreeMap, fmt, time::Duration};

use crate::{
    check::Verdict,
    history::{Answer, Episode, History, Story},
    rig::Shape,
};

#[derive(Default)]
pub struct Report {
    faults: usize,
    acknowledged: usize,
    unknown_requests: usize,
    verdict: Verdict,
    /// For each kind of episode, each one's pause in writes, and its time to recover.
    times: BTreeMap<String, Vec<[Duration; 2]>>,
}

/// The longest that a busy tenant went without a decided write. A pause belongs to the last episode
/// that began before its end.
fn pause(history: &History, episode: &Episode) -> Duration {
    let owner = |end| history.episodes.iter().map(|it| it.began_at).rfind(|&began| began <= end);
    let longest = |story: &Story| {
        let decided = story.requests.values().filter(|it| matches!(it.answer, Answer::Decided(_)));
        let mut times: Vec<_> = decided.map(|it| it.answered_at).collect();
        times.sort();
        let gaps = times.windows(2).filter(|pair| owner(pair[1]) == Some(episode.began_at));
        gaps.map(|pair| pair[1] - pair[0]).max()
    };
    let busy = history.stories.iter().filter(|it| it.tenant.starts_with("busy"));
    busy.filter_map(longest).max().unwrap_or_default()
}

impl Report {
    pub fn add(&mut self, shape: Shape, history: &History, verdict: &Verdict) {
        for request in history.stories.iter().flat_map(|story| story.requests.values()) {
            self.acknowledged += if request.is_acknowledged() { request.changes.len() } else { 0 };
            self.unknown_requests += usize::from(request.answer == Answer::Unknown);
        }
        for episode in &history.episodes {
            let kind = match episode.faults[..] {
                [fault] if shape == Shape::Embedded => format!("embedded: {fault}"),
                [fault] => fault.into(),
                _ => "two faults at once".into(),
            };
            self.times.entry(kind).or_default().push([pause(history, episode), episode.recovery]);
            self.faults += episode.faults.len();
        }
        self.verdict.lines += verdict.lines;
        self.verdict.checkpoints += verdict.checkpoints;
        self.verdict.excused += verdict.excused;
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| fault | times | writes pause | recovery |\n| --- | --- | --- | --- |")?;
        for (kind, times) in &self.times {
            let [pause, recovery] = [0, 1].map(|column| {
                let mut all: Vec<_> = times.iter().map(|it| it[column].as_secs_f64()).collect();
                all.sort_by(f64::total_cmp);
                format!("{:.1} ({:.1})", all[all.len() / 2], all[all.len() - 1])
            });
            writeln!(f, "| {kind} | {} | {pause} | {recovery} |", times.len())?;
        }
        let Self { faults, acknowledged, unknown_requests, verdict, .. } = self;
        let Verdict { lines, checkpoints, excused, .. } = verdict;
        writeln!(
            f,
            "{faults} faults, {acknowledged} acknowledged changes, {unknown_requests} requests without an answer"
        )?;
        writeln!(
            f,
            "{lines} lines and {checkpoints} checkpoints checked, of which {excused} were old within the known limit"
        )
    }
}
