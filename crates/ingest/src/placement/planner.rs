//! Derives the next plan from the previous one and the workers' reports. This module does no I/O.
//!
//! Copies are expensive to move, and writers are cheap. So the planner first chooses each lane's two
//! holders, changing as few as it can, and then chooses the owners by whose copies are warm.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use scrollgate_log::{
    Lane,
    format::{
        CopyState::{self, Behind, Loading, Warm},
        WorkerId, WorkerLanes, WorkerReport,
    },
};

/// The number of workers that keep a copy of each lane: the owner and one standby.
pub const HOLDERS: usize = 2;

pub type Division = BTreeMap<WorkerId, WorkerLanes>;

/// Returns the new division of the lanes. `live` must not be empty. The workers in `away` have stopped,
/// but keep their places as holders, because they are expected to return with their copies.
pub fn next_division(
    previous: &Division,
    live: &BTreeMap<&str, &WorkerReport>,
    away: &BTreeSet<&str>,
    lanes: Lane,
) -> Division {
    // A worker with an empty disk is taken for the replacement of those that are away. Otherwise a
    // rollout that replaces one worker after another would remove both copies of a lane.
    let is_waiting = !live.values().any(|report| report.is_new);
    let mut planner = Planner {
        live,
        holders: vec![Vec::new(); lanes as usize],
        owners: vec![None; lanes as usize],
    };
    for (id, WorkerLanes { holds, owns }) in previous {
        let id = id.as_str();
        if live.contains_key(id) || (is_waiting && away.contains(id)) {
            holds.range(..lanes).for_each(|&lane| planner.holders[lane as usize].push(id));
        }
        if live.contains_key(id) {
            owns.range(..lanes).for_each(|&lane| planner.owners[lane as usize] = Some(id));
        }
    }
    planner.fill_vacancies();
    planner.balance_copies();
    planner.choose_owners();
    // Balancing while copies are missing would move writers that soon have to move again.
    if planner.all_copies_have_caught_up() {
        while planner.shift_one_writer() {}
    }
    planner.finish()
}

/// A number for each live worker.
type Counts<'a> = BTreeMap<&'a str, usize>;

struct Planner<'a> {
    live: &'a BTreeMap<&'a str, &'a WorkerReport>,
    /// The index of both lists is the lane.
    holders: Vec<Vec<&'a str>>,
    owners: Vec<Option<&'a str>>,
}

impl<'a> Planner<'a> {
    /// Returns the state of a worker's copy. A missing copy counts as one that is loading.
    fn state(&self, worker: &str, lane: usize) -> CopyState {
        let report = self.live.get(worker);
        report.and_then(|it| it.copies.get(&(lane as Lane)).copied()).unwrap_or(Loading)
    }

    fn is_writing(&self, worker: &str, lane: usize) -> bool {
        self.live[worker].writing.contains(&(lane as Lane))
    }

    fn count(&self, workers: impl Iterator<Item = &'a str>) -> Counts<'a> {
        let mut counts: Counts = self.live.keys().map(|&id| (id, 0)).collect();
        for worker in workers {
            counts.entry(worker).and_modify(|count| *count += 1);
        }
        counts
    }

    fn held(&self) -> Counts<'a> {
        self.count(self.holders.iter().flatten().copied())
    }

    fn owned(&self) -> Counts<'a> {
        self.count(self.owners.iter().flatten().copied())
    }

    /// Counts the lanes that each worker holds together with `worker`. The planner keeps these counts
    /// even, so that the lanes of a failed worker spread over all the others.
    fn shared_with(&self, worker: &str) -> Counts<'a> {
        self.count(self.holders.iter().filter(|it| it.contains(&worker)).flatten().copied())
    }

    fn fill_vacancies(&mut self) {
        let mut held = self.held();
        for lane in 0..self.holders.len() {
            while self.holders[lane].len() < HOLDERS {
                let shared = self.shared_with(self.holders[lane].first().unwrap_or(&""));
                let candidates = held.keys().filter(|id| !self.holders[lane].contains(id));
                let cost = |id: &&str| (self.state(id, lane) == Loading, held[id], shared[id]);
                let Some(chosen) = candidates.copied().min_by_key(cost) else { break };
                self.holders[lane].push(chosen);
                held.entry(chosen).and_modify(|count| *count += 1);
            }
        }
    }

    /// Moves copies until the live workers' numbers differ by at most one.
    fn balance_copies(&mut self) {
        loop {
            let held = self.held();
            let by_load = || held.iter().map(|(&id, &count)| (count, id));
            let Some(((most, from), (fewest, to))) = by_load().max().zip(by_load().min()) else {
                return;
            };
            if most < fewest + 2 {
                return;
            }
            let shared = self.shared_with(to);
            let candidates = self.holders.iter().enumerate();
            let candidates = candidates.filter(|(_, it)| it.contains(&from) && !it.contains(&to));
            let best = candidates.min_by_key(|&(lane, holders)| {
                let partner = holders.iter().find(|&&id| id != from);
                (
                    self.state(to, lane) == Loading,
                    self.state(from, lane) != Loading,
                    partner.and_then(|id| shared.get(id)),
                )
            });
            let (lane, _) = best.expect("a worker with more lanes has one that the other lacks");
            self.holders[lane].retain(|&id| id != from);
            self.holders[lane].push(to);
        }
    }

    fn choose_owners(&mut self) {
        for lane in 0..self.owners.len() {
            // Without a previous plan, the writers that are running stay where they are.
            let running = || self.live.keys().copied().find(|id| self.is_writing(id, lane));
            let current = self.owners[lane].or_else(running);
            self.owners[lane] = current.filter(|owner| self.may_stay_owner(owner, lane));
        }
        let mut owned = self.owned();
        for lane in 0..self.owners.len() {
            if self.owners[lane].is_none() {
                // If both holders are away, this chooses a worker that then has to load the lane.
                let merit = |id: &&str| {
                    (self.state(id, lane), self.holders[lane].contains(id), Reverse(owned[id]))
                };
                let chosen = owned.keys().copied().max_by_key(merit).expect("a worker is live");
                self.owners[lane] = Some(chosen);
                owned.entry(chosen).and_modify(|count| *count += 1);
            }
        }
    }

    fn may_stay_owner(&self, owner: &str, lane: usize) -> bool {
        let state = self.state(owner, lane);
        // A busy writer's own view can lag, which is no reason to move the lane.
        let is_working = self.is_writing(owner, lane) && state >= Behind;
        if !is_working && self.live.keys().any(|other| self.state(other, lane) > state) {
            return false;
        }
        let holders = &self.holders[lane];
        let live_holders = || holders.iter().filter(|id| self.live.contains_key(*id));
        // An owner that is not a holder hands the lane over as soon as that costs no time.
        holders.contains(&owner)
            || live_holders().next().is_none()
            || (state > Loading && live_holders().any(|id| self.state(id, lane) != Warm))
    }

    fn all_copies_have_caught_up(&self) -> bool {
        let mut lanes = self.holders.iter().enumerate();
        lanes.all(|(lane, holders)| holders.iter().all(|id| self.state(id, lane) >= Behind))
    }

    /// Takes one writer from a worker, and adds one to a worker that has at least two fewer. Returns
    /// whether that was possible.
    fn shift_one_writer(&mut self) -> bool {
        let owned = self.owned();
        let mut busiest_first = Vec::from_iter(owned.keys().copied());
        busiest_first.sort_by_key(|id| Reverse(owned[id]));
        let fewest = owned.values().copied().min().unwrap_or(0);
        busiest_first.retain(|id| owned[id] >= fewest + 2);
        let Some(moves) = busiest_first.iter().find_map(|from| self.find_moves(from, &owned))
        else {
            return false;
        };
        for (lane, to) in moves {
            self.owners[lane] = Some(to);
        }
        true
    }

    /// Finds the shortest chain of handovers from `start` to a worker with at least two lanes fewer. A
    /// lane can go only to its warm standby, so the chain may have to pass through other workers.
    fn find_moves(&self, start: &'a str, owned: &Counts<'a>) -> Option<Vec<(usize, &'a str)>> {
        let mut seen = BTreeSet::from([start]);
        let mut queue = VecDeque::from([(start, Vec::new())]);
        while let Some((from, moves)) = queue.pop_front() {
            if owned[from] + 2 <= owned[start] {
                return Some(moves);
            }
            for lane in (0..self.owners.len()).filter(|&lane| self.owners[lane] == Some(from)) {
                for &to in &self.holders[lane] {
                    if self.state(to, lane) == Warm && seen.insert(to) {
                        queue.push_back((to, [&moves[..], &[(lane, to)]].concat()));
                    }
                }
            }
        }
        None
    }

    fn finish(self) -> Division {
        let mut division: Division =
            self.live.keys().map(|&id| (id.to_owned(), WorkerLanes::default())).collect();
        for (lane, (holders, owner)) in (0..).zip(self.holders.into_iter().zip(self.owners)) {
            for holder in holders {
                division.entry(holder.into()).or_default().holds.insert(lane);
            }
            if let Some(owner) = owner {
                division.entry(owner.into()).or_default().owns.insert(lane);
            }
        }
        division
    }
}

/// Returns the lanes that `worker` must store under the plan with this revision, given the copies that
/// it has now. A copy that the plan has moved away is kept until the lane's holders are warm.
pub fn lanes_to_store(
    worker: &str,
    copies: &BTreeMap<Lane, CopyState>,
    (division, revision): (&Division, u64),
    live: &BTreeMap<&str, &WorkerReport>,
) -> BTreeSet<Lane> {
    let Some(own) = division.get(worker) else { return copies.keys().copied().collect() };
    let is_replaced = |lane: &Lane| {
        let mut holders = division.iter().filter(|(_, lanes)| lanes.holds.contains(lane));
        // A report for an earlier plan could list a copy that its worker has deleted since.
        holders.all(|(id, _)| {
            live.get(id.as_str()).is_some_and(|report| {
                report.revision == revision && report.copies.get(lane) == Some(&Warm)
            })
        })
    };
    let mut lanes = &own.holds | &own.owns;
    let spare = copies.iter().filter(|&(lane, &state)| state > Loading && !is_replaced(lane));
    lanes.extend(spare.map(|(&lane, _)| lane));
    lanes
}
