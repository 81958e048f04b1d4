//! A worker's list of all workers, and the latest plan. This module does no I/O.
//!
//! Silence is measured against this worker's own heartbeats, as they come back through the topic. So
//! an outage of Kafka, or a pause of this process, does not make the other workers seem dead.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use scrollgate_log::format::{Plan, WorkerId, WorkerReport};
use scrollgate_protocol::Timestamp;

use super::PlacementSettings;

/// The most silence that one of this worker's heartbeats can attest.
const MAX_SILENCE_PER_HEARTBEAT: Duration = Duration::from_secs(1);
/// A killed process can leave a late heartbeat or two. This many show that another process has our id.
const FOREIGN_REPORT_LIMIT: u32 = 6;

struct Member {
    /// The last report, without its plan.
    report: WorkerReport,
    silence: Duration,
}

pub struct Roster {
    pub id: WorkerId,
    pub started: Timestamp,
    session_timeout: Duration,
    standby_delay: Duration,
    members: BTreeMap<WorkerId, Member>,
    pub plan: Option<Plan>,
    /// When one of this process's heartbeats last came back. Until the first does, the records that
    /// are read can be of any age.
    pub echoed_at: Option<Instant>,
    /// The number of heartbeats that have come back.
    pub echoes: u64,
    /// The number of reports with this worker's id from a process that started earlier.
    foreign_reports: u32,
}

impl Roster {
    pub fn new(settings: &PlacementSettings, started: Timestamp) -> Self {
        Self {
            id: settings.id.clone(),
            started,
            session_timeout: settings.session_timeout,
            standby_delay: settings.standby_delay,
            members: BTreeMap::new(),
            plan: None,
            echoed_at: None,
            echoes: 0,
            foreign_reports: 0,
        }
    }

    /// Takes in a report that was read at `now`, which is `clock` on the wall clock.
    pub fn receive(&mut self, mut report: WorkerReport, now: Instant, clock: Timestamp) {
        if let Some(plan) = report.plan.take()
            && plan.revision >= self.revision()
        {
            for id in plan.workers.keys().filter(|&id| *id != self.id) {
                let unheard = || Member { report: <_>::default(), silence: self.session_timeout };
                self.members.entry(id.clone()).or_insert_with(unheard);
            }
            self.plan = Some(plan);
        }
        let mut silence = Duration::ZERO;
        if report.worker != self.id {
            if self.echoed_at.is_none() {
                // The standby delay starts now, so that a deployment that was stopped keeps its plan.
                silence = clock.since(report.time).min(self.session_timeout);
            }
        } else if report.started == self.started {
            self.count_echo(now);
        } else {
            let is_running = self.echoed_at.is_some() && report.started < self.started;
            self.foreign_reports += u32::from(is_running);
            return;
        }
        self.members.insert(report.worker.clone(), Member { report, silence });
    }

    fn count_echo(&mut self, now: Instant) {
        let elapsed = self.echoed_at.replace(now).map_or(Duration::ZERO, |last| now - last);
        self.echoes += 1;
        let Self { members, plan, session_timeout, .. } = self;
        members.retain(|id, member| {
            member.silence += elapsed.min(MAX_SILENCE_PER_HEARTBEAT);
            member.silence < *session_timeout
                || plan.as_ref().is_some_and(|plan| plan.workers.contains_key(id))
        });
    }

    pub fn receive_leave(&mut self, id: &WorkerId) {
        if let Some(member) = self.members.get_mut(id).filter(|_| *id != self.id) {
            member.silence = member.silence.max(self.session_timeout);
        }
    }

    /// Returns whether an older process uses this worker's id, as after a data directory was copied.
    pub fn has_id_conflict(&self) -> bool {
        self.foreign_reports >= FOREIGN_REPORT_LIMIT
    }

    pub fn change_id(&mut self, id: WorkerId) {
        self.id = id;
        self.foreign_reports = 0;
    }

    pub fn revision(&self) -> u64 {
        self.plan.as_ref().map_or(0, |plan| plan.revision)
    }

    /// Returns the last report of each running worker, including this one.
    pub fn live(&self) -> BTreeMap<&str, &WorkerReport> {
        let live = self.members.iter().filter(|(_, it)| it.silence < self.session_timeout);
        live.map(|(id, member)| (id.as_str(), &member.report)).collect()
    }

    /// Returns the workers that have stopped within the standby delay.
    pub fn away(&self) -> BTreeSet<&str> {
        let away = self.session_timeout..self.session_timeout.saturating_add(self.standby_delay);
        let members = self.members.iter().filter(|(_, member)| away.contains(&member.silence));
        members.map(|(id, _)| id.as_str()).collect()
    }

    pub fn is_leader(&self) -> bool {
        let oldest = self.live().into_iter().map(|(id, report)| (report.started, id)).min();
        oldest == Some((self.started, self.id.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The roster of the worker `me`, and a clock that the test moves.
    struct Fixture {
        roster: Roster,
        now: Instant,
    }

    const CLOCK: Timestamp = Timestamp(1_000_000);

    impl Fixture {
        fn new() -> Self {
            let settings = PlacementSettings {
                id: "me".into(),
                session_timeout: Duration::from_secs(6),
                standby_delay: Duration::from_secs(60),
                ..<_>::default()
            };
            Self { roster: Roster::new(&settings, Timestamp(2)), now: Instant::now() }
        }

        fn hear(&mut self, worker: &str, started: u64, time: Timestamp) {
            let workers = [("other".into(), <_>::default())].into();
            let report = WorkerReport {
                worker: worker.into(),
                started: Timestamp(started),
                time,
                plan: Some(Plan { revision: 1, workers }),
                ..<_>::default()
            };
            self.roster.receive(report, self.now, CLOCK);
        }

        fn beat(&mut self, count: u32, interval_ms: u64) {
            for _ in 0..count {
                self.now += Duration::from_millis(interval_ms);
                self.hear("me", 2, CLOCK);
            }
        }
    }

    #[test]
    fn a_silent_worker_is_away_after_the_timeout_and_gone_after_the_delay() {
        let mut it = Fixture::new();
        it.beat(1, 0);
        // Clocks matter only for the records from before the first heartbeat.
        it.hear("other", 1, Timestamp(0));
        it.beat(11, 500);
        assert!(!it.roster.is_leader());
        it.beat(1, 500);
        assert!(it.roster.is_leader());
        it.beat(119, 500);
        assert_eq!(it.roster.away(), ["other"].into());
        it.beat(1, 500);
        assert!(it.roster.away().is_empty());
    }

    #[test]
    fn an_outage_of_kafka_does_not_make_other_workers_seem_dead() {
        let mut it = Fixture::new();
        it.hear("other", 1, CLOCK);
        it.beat(3, 3_600_000);
        assert_eq!(it.roster.live().len(), 2);
    }

    #[test]
    fn old_records_give_the_plan_but_no_live_worker_and_no_conflict() {
        let mut it = Fixture::new();
        it.hear("other", 1, Timestamp(0));
        for _ in 0..20 {
            it.hear("me", 1, CLOCK);
        }
        it.beat(1, 0);
        assert!(it.roster.is_leader() && !it.roster.has_id_conflict());
        assert_eq!(it.roster.away(), ["other"].into());
        for _ in 0..6 {
            it.hear("me", 1, CLOCK);
        }
        assert!(it.roster.has_id_conflict());
    }
}
