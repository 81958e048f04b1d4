//! The totals and recovery times that the campaign prints after each run.

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    check::CheckResult,
    deployment::Topology,
    fault_named,
    faults::FaultKind,
    history::{Episode, History, TenantHistory, WriteResult},
};

/// The figures of all runs so far. It is displayed as a Markdown table, followed by the totals.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// How often each fault has been injected, alone or with others.
    faults: BTreeMap<String, usize>,
    upstream_changes: usize,
    acknowledged_changes: usize,
    unknown_requests: usize,
    lines: usize,
    checkpoints: usize,
    old_checkpoints: usize,
    /// The rows of the table. Each fault has its own row, and all pairs of faults share one. An
    /// external fault counts as an episode's fault only if there is no other.
    rows: BTreeMap<String, Row>,
}

/// The times of one kind of episode, with one entry for each episode of that kind.
#[derive(Default, Serialize, Deserialize)]
struct Row {
    write_pauses: Vec<Duration>,
    recoveries: Vec<Duration>,
}

/// Returns the longest time that a busy tenant went without a decided write because of `episode`.
/// A pause is attributed to the last episode that began before the pause ended.
fn longest_write_pause(history: &History, episode: &Episode) -> Duration {
    let last_episode_start =
        |end| history.episodes.iter().map(|other| other.began_at).rfind(|&began| began <= end);
    let longest_pause = |tenant: &TenantHistory| {
        let decided = tenant.requests.values().filter(|request| request.is_decided());
        let mut times: Vec<_> = decided.map(|request| request.answered_at).collect();
        times.sort();
        times
            .windows(2)
            .filter(|pair| last_episode_start(pair[1]) == Some(episode.began_at))
            .map(|pair| pair[1] - pair[0])
            .max()
    };
    // Quiet tenants are omitted, because they also pause while they wait for a hint.
    let busy = history.tenants.iter().filter(|tenant| tenant.name.starts_with("busy"));
    busy.filter_map(longest_pause).max().unwrap_or_default()
}

fn is_external(name: &str) -> bool {
    fault_named(name).kind == FaultKind::External
}

/// Formats durations as `median (maximum)`, in seconds.
fn median_and_maximum(durations: &[Duration]) -> String {
    let mut seconds: Vec<_> = durations.iter().map(Duration::as_secs_f64).collect();
    seconds.sort_by(f64::total_cmp);
    format!("{:.1} ({:.1})", seconds[seconds.len() / 2], seconds[seconds.len() - 1])
}

impl Report {
    /// Adds the figures of one run.
    pub fn add(&mut self, topology: Topology, history: &History, result: &CheckResult) {
        for request in history.tenants.iter().flat_map(|tenant| tenant.requests.values()) {
            if request.is_acknowledged() {
                self.acknowledged_changes += request.changes.len();
            }
            if request.result == WriteResult::Unknown {
                self.unknown_requests += 1;
            }
        }
        for episode in &history.episodes {
            let mut faults = episode.faults.clone();
            if !faults.iter().all(|name| is_external(name)) {
                faults.retain(|name| !is_external(name));
            }
            let label = match faults[..] {
                [fault] if topology == Topology::Embedded => format!("embedded: {fault}"),
                [fault] => fault.into(),
                _ => "two faults at once".into(),
            };
            let row = self.rows.entry(label).or_default();
            row.write_pauses.push(longest_write_pause(history, episode));
            row.recoveries.push(episode.recovery);
            for name in &episode.faults {
                *self.faults.entry(name.to_string()).or_default() += 1;
            }
        }
        self.upstream_changes += history.upstream_changes;
        self.lines += result.lines;
        self.checkpoints += result.checkpoints;
        self.old_checkpoints += result.old_checkpoints;
    }

    /// Adds the figures of another report.
    pub fn merge(&mut self, other: Self) {
        for (name, count) in other.faults {
            *self.faults.entry(name).or_default() += count;
        }
        for (label, Row { write_pauses, recoveries }) in other.rows {
            let row = self.rows.entry(label).or_default();
            row.write_pauses.extend(write_pauses);
            row.recoveries.extend(recoveries);
        }
        self.upstream_changes += other.upstream_changes;
        self.acknowledged_changes += other.acknowledged_changes;
        self.unknown_requests += other.unknown_requests;
        self.lines += other.lines;
        self.checkpoints += other.checkpoints;
        self.old_checkpoints += other.old_checkpoints;
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| fault | times | writes pause | recovery |\n| --- | --- | --- | --- |")?;
        for (label, row) in &self.rows {
            let pause = median_and_maximum(&row.write_pauses);
            let recovery = median_and_maximum(&row.recoveries);
            writeln!(f, "| {label} | {} | {pause} | {recovery} |", row.recoveries.len())?;
        }
        let mut external: usize = 0;
        for (name, count) in self.faults.iter().filter(|(name, _)| is_external(name)) {
            writeln!(f, "{name}: {count} times")?;
            external += count;
        }
        let faults: usize = self.faults.values().sum();
        writeln!(f, "{faults} faults, of which {external} hit PostgreSQL or a tenant's program")?;
        writeln!(
            f,
            "{} acknowledged changes, {} requests without an answer, {} further changes in upstreams",
            self.acknowledged_changes, self.unknown_requests, self.upstream_changes
        )?;
        writeln!(
            f,
            "{} lines and {} checkpoints checked, of which {} were old within the known limit",
            self.lines, self.checkpoints, self.old_checkpoints
        )
    }
}
