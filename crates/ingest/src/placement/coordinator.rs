//! Does this worker's part of the plan: tells the view which lanes to store, assigns lanes to the
//! writers, and prepares the worker's report. On the leader it also runs the planner.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use scrollgate_log::{
    Assignment, ConsumerGroup, Lane, Result,
    format::{
        CopyState::{self, Behind, Loading, Warm},
        Plan, WorkerLanes, WorkerReport,
    },
};
use scrollgate_runtime::TaskGroup;
use tokio::{sync::watch, task::JoinHandle, time::timeout};

use super::{Placement, new_worker_id, planner, roster::Roster};
use crate::{lanes::wait_for_initial_catch_up, metrics::METRICS};

/// The longest time between two steps. A new record in the workers topic causes a step at once.
const STEP_INTERVAL: Duration = Duration::from_millis(100);
/// The same, until the worker has been ready.
const STARTING_STEP_INTERVAL: Duration = Duration::from_millis(10);
/// A worker that has been following the consumer group waits for this many of its own heartbeats before
/// it makes a first plan. The other workers, which switch at about the same time, have reported by then.
const HEARTBEATS_BEFORE_SWITCH: u64 = 6;

type Copies = BTreeMap<Lane, CopyState>;

pub struct Coordinator {
    placement: Arc<Placement>,
    assignment: watch::Sender<Option<BTreeSet<Lane>>>,
    /// `None` until this worker has asked to join the consumer group.
    group: Option<Assignment>,
    /// Whether this worker has ever taken its assignment from the consumer group.
    has_followed_group: bool,
    /// For each lane that a writer depends on, a task that ends when the writer can start.
    catch_ups: BTreeMap<Lane, JoinHandle<()>>,
    started_empty: bool,
    has_been_ready: bool,
}

impl Coordinator {
    pub fn new(
        placement: Arc<Placement>,
        assignment: watch::Sender<Option<BTreeSet<Lane>>>,
    ) -> Self {
        let copies = placement.services.view.copies();
        Self {
            placement,
            assignment,
            group: None,
            has_followed_group: false,
            catch_ups: BTreeMap::new(),
            started_empty: copies.values().all(|&state| state == Loading),
            has_been_ready: false,
        }
    }

    pub fn run(mut self, tasks: &TaskGroup) -> Result<()> {
        let placement = Arc::clone(&self.placement);
        while !tasks.is_stopping() {
            let has_plans =
                placement.services.control.level() >= 2 && !placement.lacks_topic.load(Relaxed);
            placement.cursor_checks.can_ask.store(has_plans, Relaxed);
            let started = if has_plans {
                // The group assigns nothing here. Gateways count its members, and `scrub` checks that it has none.
                self.join_group(tasks)?;
                self.follow_plan(&mut placement.roster.lock())
            } else {
                self.follow_group(tasks)?
            };
            self.has_been_ready |= started.is_ok();
            self.publish_status(started);
            let interval = if self.has_been_ready { STEP_INTERVAL } else { STARTING_STEP_INTERVAL };
            tasks.block_on(async { timeout(interval, placement.roster_changed.notified()).await });
        }
        self.catch_ups.values().for_each(JoinHandle::abort);
        Ok(())
    }

    fn all_lanes(&self) -> BTreeSet<Lane> {
        (0..self.placement.services.log.lanes()).collect()
    }

    fn join_group(&mut self, tasks: &TaskGroup) -> Result<()> {
        if self.group.is_none() {
            let log = &self.placement.services.log;
            self.group = Some(log.join_group(ConsumerGroup::Writers, tasks)?);
        }
        Ok(())
    }

    fn group_lanes(&self) -> Result<BTreeSet<Lane>, String> {
        let lanes = self.group.as_ref().and_then(|group| group.borrow().clone());
        lanes.ok_or_else(|| "this worker is joining the writers' consumer group".into())
    }

    /// Stores every lane, and writes those that the consumer group assigns. The inner error says why
    /// the worker has not started yet.
    fn follow_group(&mut self, tasks: &TaskGroup) -> Result<Result<(), String>> {
        let lanes = self.all_lanes();
        self.placement.services.view.follow(lanes.clone());
        // A writer cannot work without the view, so joining earlier would take lanes away from
        // workers that are able to write them.
        let writable = self.writable(&lanes);
        if writable == lanes {
            self.join_group(tasks)?;
        }
        let assigned = self.group_lanes();
        if let Ok(assigned) = &assigned {
            self.has_followed_group = true;
            self.assign(assigned & &writable);
        }
        Ok(check_caught_up(&lanes, &self.placement.services.view.copies()).and(assigned.map(drop)))
    }

    /// Acts on the latest plan, and updates the report. The error says why the worker has not started yet.
    fn follow_plan(&mut self, roster: &mut Roster) -> Result<(), String> {
        let placement = Arc::clone(&self.placement);
        let view = &placement.services.view;
        if roster.has_id_conflict() {
            let id = new_worker_id();
            tracing::warn!(
                old = roster.id,
                new = id,
                "another worker has this id; taking a new one"
            );
            // If the id cannot be saved, the next start resolves the conflict again.
            let _ = fs::write(&placement.settings.id_file, &id);
            roster.change_id(id);
        }
        let silence = roster.echoed_at.map(|time| time.elapsed());
        let is_in_touch = silence.is_some_and(|time| time < placement.settings.session_timeout);
        let plan = roster.plan.as_ref().filter(|_| is_in_touch);
        if let Some(Plan { revision, workers }) = plan {
            let copies = view.copies();
            let stored =
                planner::lanes_to_store(&roster.id, &copies, (workers, *revision), &roster.live());
            view.follow(stored);
            let owned = workers.get(&roster.id).map(|own| own.owns.clone()).unwrap_or_default();
            let needed = match placement.settings.reads_every_lane {
                true => self.all_lanes(),
                false => owned.clone(),
            };
            let writable = self.writable(&needed);
            let is_blocked = placement.settings.reads_every_lane && writable != needed;
            self.assign(if is_blocked { BTreeSet::new() } else { &owned & &writable });
        } else if silence.is_some() && !is_in_touch {
            // The others may have taken the lanes by now, and two writers would keep fencing each other.
            if self.assignment.borrow().as_ref().is_some_and(|lanes| !lanes.is_empty()) {
                tracing::warn!(
                    "stopping this worker's writers until its heartbeats reach Kafka again"
                );
            }
            self.assign(BTreeSet::new());
        }

        let acted_on = placement.report.borrow().as_ref().map_or(0, |report| report.revision);
        let report = WorkerReport {
            worker: roster.id.clone(),
            started: roster.started,
            time: <_>::default(),
            is_new: self.started_empty && !self.has_been_ready,
            revision: plan.map_or(acted_on, |plan| plan.revision),
            copies: self.usable_copies(),
            writing: self.assignment.borrow().clone().unwrap_or_default(),
            plan: if is_in_touch { self.lead(roster) } else { None },
        };
        placement.report.send_if_modified(|last| last.replace(report.clone()) != Some(report));
        if self.has_been_ready { Ok(()) } else { self.check_started(roster, plan) }
    }

    /// Returns the states of the copies as the planner must see them. A source that reads the view
    /// cannot run until all lanes have caught up, so until then none of them counts as warm.
    fn usable_copies(&self) -> Copies {
        let mut copies = self.placement.services.view.copies();
        if self.placement.settings.reads_every_lane && copies.values().any(|&it| it < Behind) {
            copies.values_mut().for_each(|state| *state = CopyState::Stored.min(*state));
        }
        copies
    }

    /// Returns the plan to publish, if this worker is the leader.
    fn lead(&self, roster: &Roster) -> Option<Plan> {
        let is_switching = self.has_followed_group && roster.echoes < HEARTBEATS_BEFORE_SWITCH;
        if is_switching || !roster.is_leader() {
            return None;
        }
        let live = roster.live();
        let previous = roster.plan.clone().unwrap_or_default();
        let lanes = self.placement.services.log.lanes();
        let workers = planner::next_division(&previous.workers, &live, &roster.away(), lanes);
        // If the topic has lost records, another worker can have a newer plan than the leader.
        let newest = live.values().map(|report| report.revision).fold(previous.revision, u64::max);
        if workers == previous.workers && newest == previous.revision {
            return Some(previous);
        }
        Some(Plan { revision: newest.saturating_add(1), workers })
    }

    /// Checks that stopping another worker would now be as safe as it was before this one stopped.
    fn check_started(&self, roster: &Roster, plan: Option<&Plan>) -> Result<(), String> {
        let waiting = || "this worker is waiting for the workers to divide the lanes".to_owned();
        let plan = plan.ok_or_else(waiting)?;
        let own = plan.workers.get(&roster.id).ok_or_else(waiting)?;
        check_caught_up(&(&own.holds | &own.owns), &self.placement.services.view.copies())?;
        self.group_lanes()?;
        let live = roster.live();
        let is_working = |(id, lanes): (&String, &WorkerLanes)| {
            lanes.owns.is_empty() || live.contains_key(id.as_str())
        };
        let is_writing = self.assignment.borrow().as_ref() == Some(&own.owns);
        let is_agreed = live.values().all(|report| report.revision == plan.revision);
        if !(is_writing && is_agreed && plan.workers.iter().all(is_working)) {
            return Err(waiting());
        }
        // A rollout stops the next old worker once this one is ready.
        let lacks_copies = |lane: &Lane| {
            let complete = live.values().filter(|report| report.copies.get(lane) >= Some(&Behind));
            self.started_empty && complete.count() < planner::HOLDERS.min(live.len())
        };
        let lacking = Vec::from_iter(self.all_lanes().into_iter().filter(lacks_copies));
        if lacking.is_empty() {
            return Ok(());
        }
        Err(format!("this worker is waiting for a standby copy of the lanes {lacking:?}"))
    }

    /// Returns those of `lanes` for which a writer can start.
    fn writable(&mut self, lanes: &BTreeSet<Lane>) -> BTreeSet<Lane> {
        for (_, unneeded) in self.catch_ups.extract_if(.., |lane, _| !lanes.contains(lane)) {
            unneeded.abort();
        }
        let services = &self.placement.services;
        let copies = services.view.copies();
        let is_writable = |&lane: &Lane| {
            let start = || {
                let services = services.clone();
                tokio::spawn(async move { wait_for_initial_catch_up(&services, lane).await })
            };
            copies.get(&lane) >= Some(&Behind)
                || self.catch_ups.entry(lane).or_insert_with(start).is_finished()
        };
        lanes.iter().copied().filter(is_writable).collect()
    }

    fn assign(&self, lanes: BTreeSet<Lane>) {
        self.assignment.send_if_modified(|last| last.replace(lanes.clone()) != Some(lanes));
    }

    /// Updates the readiness and the metrics.
    fn publish_status(&self, started: Result<(), String>) {
        let Placement { services, readiness, roster, settings, .. } = &*self.placement;
        let copies = services.view.copies();
        let echoed_at = roster.lock().echoed_at;
        // A view with lanes notices by itself that the log is unreachable.
        let is_cut_off = copies.is_empty()
            && echoed_at.is_some_and(|time| time.elapsed() > settings.session_timeout);
        *readiness.lock() = match started {
            Err(reason) if !self.has_been_ready => Err(reason),
            _ if is_cut_off => Err("this worker cannot reach the log".into()),
            _ => Ok(()),
        };
        let writing = self.assignment.borrow().clone().unwrap_or_default();
        for lane in self.all_lanes() {
            let is_standby = copies.get(&lane) == Some(&Warm) && !writing.contains(&lane);
            METRICS.warm_standby.with_label_values(&[lane.to_string()]).set(is_standby.into());
        }
        METRICS.lanes_loading.set(copies.values().filter(|&&it| it < Behind).count() as i64);
    }
}

fn check_caught_up(lanes: &BTreeSet<Lane>, copies: &Copies) -> Result<(), String> {
    let loading = Vec::from_iter(lanes.iter().filter(|&lane| copies.get(lane) < Some(&Behind)));
    if loading.is_empty() {
        return Ok(());
    }
    Err(format!("{}; it is waiting for the lanes {loading:?}", scrollgate_view::Error::Unsettled))
}
