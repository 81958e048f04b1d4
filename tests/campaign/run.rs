//! One run: a deployment, its tenants, and faults one after another.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_harness::{PATIENCE, Signal};

use crate::{
    clients::{Mirror, Switches, Tenant},
    faults::{Fault, ROLLING_RESTART, Scene},
    history::{Episode, History},
    rig::{self, Rig, Server, Shape},
};

/// The faults of each episode.
pub type Plan = Vec<Vec<&'static Fault>>;

struct Run<'a> {
    rig: &'a Rig,
    tenants: &'a [Tenant],
    mirror: &'a Mirror<'a>,
    random: StdRng,
    episodes: Vec<Episode>,
}

/// Clears the flag when dropped, so that a panic ends the other threads too.
struct On<'a>(&'a AtomicBool);

impl<'a> On<'a> {
    fn switch(flag: &'a AtomicBool) -> Self {
        flag.store(true, SeqCst);
        Self(flag)
    }
}

impl Drop for On<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

/// Waits until `obstacle` names none.
fn overcome(obstacle: impl Fn() -> Option<String>) -> Result<Duration, String> {
    let started = Instant::now();
    while let Some(obstacle) = obstacle() {
        if started.elapsed() > PATIENCE {
            return Err(format!("recovery: gave up waiting for {obstacle}"));
        }
        sleep(Duration::from_millis(100));
    }
    Ok(started.elapsed())
}

pub fn run(shape: Shape, seed: u64, plan: &Plan) -> History {
    let _ = fs::remove_dir_all(rig::logs());
    let rig = &Rig::start(shape);
    let tenants = &Tenant::all(rig);
    let mirror = &Mirror::start(&tenants[0], rig);
    let processes = || rig.servers().map(|server| &server.process).chain([&mirror.process]);
    let mut run =
        Run { rig, tenants, mirror, random: StdRng::seed_from_u64(seed), episodes: Vec::new() };

    let switches = &Switches::default();
    let outcome = thread::scope(|scope| {
        let (_writing, reading) = (On::switch(&switches.writing), On::switch(&switches.reading));
        scope.spawn(|| {
            while switches.writing.load(SeqCst) {
                processes().for_each(|process| process.revive());
                sleep(Duration::from_millis(500));
            }
        });
        tenants.iter().for_each(|it| it.set_to_work(scope, rig, switches, run.random.random()));
        let outcome = run.strike_all(plan).inspect_err(|_| rig.keep_evidence());
        drop(reading);
        sleep(Duration::from_secs(1));
        outcome
    });

    let mut history =
        History { incidents: run.failed_retries(), episodes: run.episodes, ..History::default() };
    history.incidents.extend(outcome.err().or_else(|| settle(rig).err()));
    for tenant in tenants {
        let (story, incidents) = tenant.finish(rig);
        history.stories.push(story);
        history.incidents.extend(incidents.into_iter().take(3));
    }
    history.incidents.extend(processes().flat_map(|process| process.finish()));
    history
}

/// Has all that was accepted decided, and then leaves the gateways nothing but the log.
fn settle(rig: &Rig) -> Result<Duration, String> {
    sleep(Duration::from_secs(2));
    overcome(|| (!rig.has_compacted()).then(|| "the cleaner".into()))?;
    for gateway in &rig.gateways {
        gateway.process.stop(Signal::SIGKILL);
        gateway.disk.wipe();
        gateway.process.resume();
    }
    overcome(|| (!rig.servers().all(Server::is_ready)).then(|| "a cold start".into()))
}

impl Run<'_> {
    fn strike_all(&mut self, plan: &Plan) -> Result<(), String> {
        self.recover()?;
        for faults in plan {
            let names: Vec<_> = faults.iter().map(|fault| fault.name).collect();
            let began_at = Instant::now();
            self.strike(faults);
            let (ended_at, recovered) = (Instant::now(), self.recover());
            let recovery = *recovered.as_ref().unwrap_or(&PATIENCE);
            println!("{:>5.1?} {recovery:>5.1?} {}", ended_at - began_at, names.join(" + "));
            self.episodes.push(Episode { faults: names, began_at, ended_at, recovery });
            recovered?;
            overcome(|| (!self.rig.brokers_are_in_sync()).then(|| "the brokers".into()))?;
        }
        let last = self.tenants[0].next_request();
        overcome(|| (self.mirror.look() < Some(last)).then(|| "the mirror".into())).map(drop)
    }

    fn strike(&mut self, faults: &[&Fault]) {
        let first_side = self.random.random_range(0..2);
        thread::scope(|scope| {
            for (fault, side) in faults.iter().zip([first_side, 1 - first_side]) {
                let random = StdRng::seed_from_u64(self.random.random());
                let mut scene = Scene { rig: self.rig, mirror: &self.mirror.process, side, random };
                sleep(Duration::from_millis(self.random.random_range(0..1_000)));
                scope.spawn(move || (fault.strike)(&mut scene));
            }
        });
        self.mirror.look();
    }

    /// Waits until every reader has a change that was written from now on, every server is ready, and
    /// every gateway gives every tenant a checkpoint.
    fn recover(&self) -> Result<Duration, String> {
        let goals: Vec<_> = self.tenants.iter().map(Tenant::next_request).collect();
        let recovery = overcome(|| {
            let laggard = self.tenants.iter().zip(&goals).find_map(|(it, &goal)| it.laggard(goal));
            laggard
                .or_else(|| (!self.rig.is_whole()).then(|| "the servers".into()))
                .or_else(|| self.tenants.iter().find_map(|it| it.silent_gateway(self.rig)))
        })?;
        self.rig.servers().for_each(|server| server.process.expect_health());
        Ok(recovery)
    }

    fn failed_retries(&self) -> Vec<String> {
        let is_promised =
            |it: &&Episode| self.rig.shape == Shape::Replicas && it.faults == [ROLLING_RESTART];
        let failures: Vec<_> =
            self.tenants.iter().flat_map(|it| it.failed_retries.lock().clone()).collect();
        let during =
            |episode: &Episode| failures.iter().filter(|&&at| episode.includes(at)).count();
        let counts =
            self.episodes.iter().filter(is_promised).map(during).filter(|&count| count > 0);
        counts.map(|count| format!("rolling: {count} requests failed twice")).collect()
    }
}
