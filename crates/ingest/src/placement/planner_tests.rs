//! Runs the planner on simulated workers, whose copies take several rounds to load.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use scrollgate_log::{
    Lane,
    format::{
        CopyState::{Loading, Stored, Warm},
        WorkerReport,
    },
};

use super::planner::{Division, lanes_to_store, next_division};

struct Simulation {
    lanes: Lane,
    random: StdRng,
    division: Division,
    revision: u64,
    running: BTreeMap<String, WorkerReport>,
    /// The stopped workers, with what their disks hold.
    away: BTreeMap<String, WorkerReport>,
    /// The number of times that a worker has started to load a lane, and to write one.
    loads: usize,
    takeovers: usize,
}

impl Simulation {
    fn with_workers(count: u32, lanes: Lane, seed: u64) -> Self {
        let mut simulation = Self {
            lanes,
            random: StdRng::seed_from_u64(seed),
            division: Division::new(),
            revision: 0,
            running: BTreeMap::new(),
            away: BTreeMap::new(),
            loads: 0,
            takeovers: 0,
        };
        for number in 0..count {
            simulation.start(&format!("w{number}"));
            simulation.settle();
        }
        (simulation.loads, simulation.takeovers) = (0, 0);
        simulation
    }

    fn start(&mut self, id: &str) {
        let new = || WorkerReport { is_new: true, ..WorkerReport::default() };
        self.running.insert(id.into(), self.away.remove(id).unwrap_or_else(new));
    }

    fn stop(&mut self, id: &str) {
        let mut report = self.running.remove(id).unwrap();
        report.copies.retain(|_, state| *state > Loading);
        report.copies.values_mut().for_each(|state| *state = Stored);
        report.writing.clear();
        self.away.insert(id.into(), report);
    }

    fn warm_copies(&self, lane: Lane) -> usize {
        self.running.values().filter(|report| report.copies.get(&lane) == Some(&Warm)).count()
    }

    /// Plans once, and lets every worker act. Returns whether anything is still changing.
    fn round(&mut self) -> bool {
        let before = self.running.clone();
        let warm_before = Vec::from_iter((0..self.lanes).map(|lane| self.warm_copies(lane)));
        let live = before.iter().map(|(id, report)| (id.as_str(), report)).collect();
        let away = self.away.keys().map(String::as_str).collect();
        let division = next_division(&self.division, &live, &away, self.lanes);
        self.revision += u64::from(division != self.division);
        self.division = division;

        let mut is_loading = false;
        for (id, report) in &mut self.running {
            let owns = &self.division[id].owns;
            for lane in owns {
                let is_warm = report.copies.get(lane) == Some(&Warm);
                assert!(is_warm || warm_before[*lane as usize] == 0, "{id} is cold for {lane}");
            }
            let stored = lanes_to_store(id, &report.copies, (&self.division, self.revision), &live);
            report.copies.retain(|lane, _| stored.contains(lane));
            for lane in stored {
                self.loads += usize::from(!report.copies.contains_key(&lane));
                let state = report.copies.entry(lane).or_insert(Loading);
                if self.random.random_ratio(1, 3) {
                    *state = Warm;
                }
                is_loading |= *state != Warm;
            }
            let writing: BTreeSet<_> =
                owns.iter().copied().filter(|lane| report.copies[lane] == Warm).collect();
            self.takeovers += writing.difference(&report.writing).count();
            (report.writing, report.revision) = (writing, self.revision);
        }
        for lane in 0..self.lanes {
            assert_eq!(self.division.values().filter(|it| it.owns.contains(&lane)).count(), 1);
            let kept = self.warm_copies(lane) >= warm_before[lane as usize].min(2);
            assert!(kept, "a needed copy of lane {lane} was deleted");
        }
        is_loading || self.running != before
    }

    fn settle(&mut self) {
        assert!((0..500).any(|_| !self.round()), "the plan keeps changing");
        self.running.values_mut().for_each(|report| report.is_new = false);
    }

    /// Asserts that each lane has exactly two copies, and that copies and writers are spread evenly.
    fn assert_even(&self) {
        let workers = self.running.len();
        assert!((0..self.lanes).all(|lane| self.warm_copies(lane) == workers.min(2)));
        let copies = Vec::from_iter(self.running.values().map(|report| report.copies.len()));
        let writers = Vec::from_iter(self.running.values().map(|report| report.writing.len()));
        for counts in [copies, writers] {
            assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{counts:?}");
        }
    }
}

#[test]
fn a_rolling_restart_loads_nothing_and_moves_only_the_stopped_workers_lanes() {
    let mut simulation = Simulation::with_workers(4, 12, 1);
    simulation.assert_even();
    for id in ["w0", "w1", "w2", "w3"] {
        simulation.takeovers = 0;
        simulation.stop(id);
        simulation.settle();
        assert_eq!(simulation.takeovers, 3);
        simulation.start(id);
        simulation.settle();
        simulation.assert_even();
    }
    assert_eq!(simulation.loads, 0);
}

#[test]
fn a_new_worker_loads_only_its_share() {
    let mut simulation = Simulation::with_workers(3, 12, 2);
    simulation.start("new");
    simulation.settle();
    simulation.assert_even();
    assert_eq!(simulation.loads, 6);
}

#[test]
fn a_rollout_onto_empty_disks_keeps_two_copies_of_every_lane() {
    let mut simulation = Simulation::with_workers(4, 12, 3);
    for number in 0..4 {
        simulation.start(&format!("new{number}"));
        simulation.settle();
        assert!((0..12).all(|lane| simulation.warm_copies(lane) == 2));
        simulation.stop(&format!("w{number}"));
        simulation.round();
    }
}

#[test]
fn every_lane_is_written_after_both_of_its_workers_are_lost() {
    let mut simulation = Simulation::with_workers(4, 12, 4);
    simulation.stop("w0");
    simulation.stop("w1");
    assert!((0..12).any(|lane| simulation.warm_copies(lane) == 0));
    simulation.settle();
    assert_eq!(simulation.running.values().map(|report| report.writing.len()).sum::<usize>(), 12);
}

#[test]
fn any_order_of_starts_and_stops_ends_in_an_even_division() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut simulation = Simulation::with_workers(1, [1, 4, 12, 13][seed as usize % 4], seed);
        for _ in 0..40 {
            let id = format!("w{}", simulation.random.random_range(0..7));
            if !simulation.running.contains_key(&id) {
                simulation.start(&id);
            } else if simulation.running.len() > 1 {
                simulation.stop(&id);
            }
            let expired = simulation.away.keys().choose(&mut simulation.random).cloned();
            if let Some(id) = expired.filter(|_| simulation.random.random_ratio(1, 4)) {
                simulation.away.remove(&id);
            }
            for _ in 0..simulation.random.random_range(0..4) {
                simulation.round();
            }
            let is_ready = simulation.random.random_ratio(1, 2);
            simulation.running.values_mut().for_each(|report| report.is_new &= !is_ready);
        }
        simulation.away.clear();
        simulation.settle();
        simulation.assert_even();
    }
}
