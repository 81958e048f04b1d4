//! One run of the campaign: starts a deployment and its clients, injects the faults of a plan one
//! episode at a time, and collects the history.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_harness::{Signal, TEST_TIMEOUT};

use crate::{
    clients::{Consumers, RunFlags, Tenant, Workload},
    deployment::{self, Cluster, Deployment, Profile, Server, Topology},
    faults::{Fault, Injector, ROLLING_RESTART, restore},
    history::{Episode, History},
    sources::Sources,
};

/// The episodes of a run, in order. Each is a list of faults to inject together.
pub type Plan = Vec<Vec<&'static Fault>>;

/// The deployment and the load of a run.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub topology: Topology,
    pub profile: Profile,
    /// An episode does not end until the run has this many acknowledged changes for each episode so far.
    pub changes_per_episode: usize,
}

/// Keeps the output short when one problem makes many of a tenant's requests fail.
const MAX_INCIDENTS_PER_TENANT: usize = 3;

/// Injects the faults of a plan, and waits for recovery after each episode.
struct PlanRunner<'a> {
    deployment: &'a Deployment,
    tenants: &'a [Tenant],
    consumers: &'a Consumers<'a>,
    sources: Option<&'a Sources>,
    flags: &'a RunFlags,
    changes_per_episode: usize,
    lost_positions: Mutex<Vec<restore::Position>>,
    random: StdRng,
    /// The episodes that have run so far.
    episodes: Vec<Episode>,
}

/// Keeps a flag set until the guard is dropped. A panic therefore also stops the threads that poll
/// the flag, which `thread::scope` would otherwise wait for indefinitely.
struct FlagGuard<'a>(&'a AtomicBool);

impl<'a> FlagGuard<'a> {
    fn set(flag: &'a AtomicBool) -> Self {
        flag.store(true, SeqCst);
        Self(flag)
    }
}

impl Drop for FlagGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

/// Polls `pending`, which describes what is still being waited for, until it returns `None`.
///
/// Returns how long that took. On a timeout it returns a `recovery:` finding instead of panicking,
/// so that the history up to that point is still checked.
fn wait_for_all(pending: impl Fn() -> Option<String>) -> Result<Duration, String> {
    let started = Instant::now();
    while let Some(what) = pending() {
        if started.elapsed() > crate::planted_bugs::shortened(TEST_TIMEOUT) {
            return Err(format!("recovery: gave up waiting for {what}"));
        }
        sleep(Duration::from_millis(100));
    }
    Ok(started.elapsed())
}

/// Calls [`wait_for_all`] with a single condition, which `what` describes.
fn wait_for(what: &str, is_done: impl Fn() -> bool) -> Result<Duration, String> {
    wait_for_all(|| (!is_done()).then(|| what.into()))
}

/// Runs the plan against a new deployment, and returns the history for the checker.
pub fn run(setup: Setup, seed: u64, plan: &Plan) -> History {
    let Setup { topology, profile, changes_per_episode } = setup;
    let _ = fs::remove_dir_all(deployment::log_directory());
    let cluster = (topology != Topology::Embedded).then(Cluster::start);
    let kafka = cluster.as_ref().map(|cluster| &cluster.kafka);
    let sources = (profile == Profile::All).then(|| Sources::start(kafka));
    let sources = sources.as_ref();
    let deployment = &Deployment::start(topology, profile, cluster, &|serve: &mut Command| {
        if let Some(sources) = sources {
            sources.configure(serve);
        }
    });
    let tenants = &Tenant::create_all(deployment, profile);
    let consumers = &Consumers::start(tenants, deployment, sources.map(|it| &it.postgres));
    let processes =
        || deployment.servers().map(|server| &server.process).chain(consumers.processes());
    let flags = &RunFlags::default();
    let mut runner = PlanRunner {
        deployment,
        tenants,
        consumers,
        sources,
        flags,
        changes_per_episode,
        lost_positions: Mutex::default(),
        random: StdRng::seed_from_u64(seed),
        episodes: Vec::new(),
    };

    let outcome = thread::scope(|scope| {
        let _writing = FlagGuard::set(&flags.writing);
        let reading = FlagGuard::set(&flags.reading);
        // The supervisor thread.
        scope.spawn(|| {
            while flags.writing.load(SeqCst) {
                for process in processes() {
                    process.restart_if_exited();
                }
                sleep(Duration::from_millis(500));
            }
        });
        for tenant in tenants {
            Workload { tenant, deployment, flags, scope }.start(runner.random.random());
        }
        if let Some(sources) = sources {
            sources.spawn(scope, deployment, &flags.reading, runner.random.random());
        }
        let outcome = runner.run_plan(plan);
        if outcome.is_err() {
            deployment.save_diagnostics();
        }
        // The writers continue for another second, because a reader of a stream sees the cleared
        // flag only after its next line.
        drop(reading);
        sleep(Duration::from_secs(1));
        outcome
    });

    let mut history = History {
        incidents: runner.rolling_restart_findings(),
        episodes: runner.episodes,
        upstream_changes: sources.map_or(0, |sources| sources.changes.load(SeqCst)),
        ..History::default()
    };
    match outcome.and_then(|()| prepare_final_reads(deployment)) {
        Ok(()) => {
            history.incidents.extend(restore::unexpired(&runner.lost_positions.lock(), deployment));
            history.incidents.extend(sources.and_then(|it| it.verify_history(deployment).err()));
        }
        Err(finding) => history.incidents.push(finding),
    }
    history.incidents.extend(sources.into_iter().flat_map(Sources::findings));
    history.incidents.dedup();
    consumers.record_events();
    for tenant in tenants {
        let (tenant_history, incidents) = tenant.finish(deployment);
        history.tenants.push(tenant_history);
        history.incidents.extend(incidents.into_iter().take(MAX_INCIDENTS_PER_TENANT));
    }
    history.incidents.extend(processes().flat_map(|process| process.finish()));
    history
}

/// Restarts every gateway without its view, once the log has been compacted. The final reads then
/// show what the log itself holds, rather than what a cache or a snapshot had.
fn prepare_final_reads(deployment: &Deployment) -> Result<(), String> {
    // Leave time for the workers to decide the requests that were only accepted.
    sleep(Duration::from_secs(2));
    wait_for("log compaction", || deployment.has_compacted())?;
    for gateway in &deployment.gateways {
        gateway.process.stop(Signal::SIGKILL);
        gateway.disk.delete_view();
    }
    if let Some(store) = &deployment.snapshots {
        store.remove_manifests();
    }
    for gateway in &deployment.gateways {
        gateway.process.start_again();
    }
    wait_for("a cold start", || deployment.servers().all(Server::is_ready))?;
    Ok(())
}

impl PlanRunner<'_> {
    /// Runs the episodes in order. Stops with a finding if the deployment does not recover.
    fn run_plan(&mut self, plan: &Plan) -> Result<(), String> {
        self.wait_for_recovery()?;
        self.verify_sources()?;
        for faults in plan {
            self.flags.quota.fetch_add(self.changes_per_episode, SeqCst);
            let names: Vec<_> = faults.iter().map(|fault| fault.name).collect();
            let began_at = Instant::now();
            self.inject(faults);
            let ended_at = Instant::now();
            let recovered = self.wait_for_recovery();
            let recovery = *recovered.as_ref().unwrap_or(&TEST_TIMEOUT);
            println!("{:>5.1?} {recovery:>5.1?} {}", ended_at - began_at, names.join(" + "));
            self.episodes.push(Episode { faults: names, began_at, ended_at, recovery });
            recovered?;
            self.verify_sources()?;
            wait_for("the brokers to be in sync", || self.deployment.brokers_are_in_sync())?;
            wait_for("the episode's changes", || self.flags.has_met_quota())?;
            for process in self.consumers.processes() {
                process.forbid_failures();
            }
        }
        wait_for_all(self.consumers.lagging())?;
        Ok(())
    }

    fn verify_sources(&self) -> Result<(), String> {
        self.sources.map_or(Ok(()), |sources| sources.verify(self.deployment))
    }

    /// Injects the faults of one episode, each on its own thread and after a random delay of up to
    /// a second. Returns when all of them have ended.
    fn inject(&mut self, faults: &[&Fault]) {
        let first_target = self.random.random_range(0..2);
        thread::scope(|scope| {
            for (fault, target) in faults.iter().zip([first_target, 1 - first_target].repeat(2)) {
                let mut injector = Injector {
                    deployment: self.deployment,
                    consumers: self.consumers,
                    sources: self.sources,
                    flags: self.flags,
                    lost_positions: &self.lost_positions,
                    target,
                    random: StdRng::seed_from_u64(self.random.random()),
                };
                let delay = Duration::from_millis(self.random.random_range(0..1_000));
                scope.spawn(move || {
                    sleep(delay);
                    (fault.inject)(&mut injector);
                });
            }
        });
        self.consumers.record_snapshots();
    }

    /// Waits until the deployment has recovered, and returns how long that took. Recovery means:
    ///
    /// - Every long-lived reader has received a change that was sent after this call began.
    /// - Every server is ready, and the workers share the lanes evenly.
    /// - Every gateway returns a checkpoint to every tenant.
    fn wait_for_recovery(&self) -> Result<Duration, String> {
        let Self { deployment, tenants, .. } = *self;
        let targets: Vec<_> = tenants.iter().map(Tenant::next_request_number).collect();
        let recovery = wait_for_all(|| {
            let mut targets = tenants.iter().zip(&targets);
            targets
                .find_map(|(tenant, &target)| tenant.reader_behind(target))
                .or_else(|| (!deployment.is_healthy()).then(|| "the servers".into()))
                .or_else(|| tenants.iter().find_map(|tenant| tenant.missing_checkpoint(deployment)))
        })?;
        for server in deployment.servers() {
            server.process.forbid_failures();
        }
        Ok(recovery)
    }

    /// Checks the guarantee that a rolling restart fails no request that is retried once. It holds
    /// only where two gateways serve every lane, so only [`Topology::Replicas`] is checked.
    fn rolling_restart_findings(&self) -> Vec<String> {
        let is_guaranteed = |episode: &&Episode| {
            self.deployment.topology == Topology::Replicas
                && episode.faults.contains(&ROLLING_RESTART)
        };
        let failures: Vec<_> =
            self.tenants.iter().flat_map(|tenant| tenant.failed_retries.lock().clone()).collect();
        let failures_during =
            |episode: &Episode| failures.iter().filter(|&&at| episode.includes(at)).count();
        self.episodes
            .iter()
            .filter(is_guaranteed)
            .map(failures_during)
            .filter(|&count| count > 0)
            .map(|count| format!("rolling: {count} requests failed twice"))
            .collect()
    }
}
