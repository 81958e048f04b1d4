//! A gateway or a worker: a simulated process with a real view.

use std::{sync::Arc, time::Duration};

use scrollgate_log::{Log, ReadBarrier};
use scrollgate_services::{EventLog, Services, TopicMonitor};
use scrollgate_view::{LaneSelection, View, ViewContents};
use tempfile::TempDir;

use super::process::{Environment, Process};

/// How often a view prunes its lines, on tokio's paused clock.
pub const PRUNE_INTERVAL: Duration = Duration::from_secs(1);
/// The interval of the work that only the simulation's events may start.
const NEVER: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Gateway,
    Worker,
}

/// What a restart does with a node's view.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cache {
    Kept,
    Wiped,
}

pub struct SimulatedNode {
    pub process: Process,
    pub services: Services,
    role: Role,
    /// How often the node has been restarted. A restart ends the node's open streams.
    pub restarts: u64,
    /// Whether the node has passed a barrier since the last erasure was acknowledged. The view's own
    /// lease is not used, because it runs on the real clock.
    pub has_read_lease: bool,
    /// Whether the node has misread a record, and may not have rebuilt the feed yet.
    pub may_be_damaged: bool,
    directory: TempDir,
}

impl SimulatedNode {
    /// Starts a node that has not read anything of the lane yet.
    pub fn start(environment: &mut Environment, role: Role) -> Self {
        Self::start_in(TempDir::new().unwrap(), environment, role)
    }

    fn start_in(directory: TempDir, environment: &mut Environment, role: Role) -> Self {
        let process = Process::start(environment);
        let _context = environment.runtime.enter();
        let Process { tasks, client, control, .. } = &process;
        let log: Arc<dyn Log> = Arc::new(client.clone());
        let (contents, fixed) = match role {
            Role::Gateway => (ViewContents::Lines, vec![0]),
            Role::Worker => (ViewContents::LatestStates, Vec::new()),
        };
        let selection = LaneSelection { fixed, is_worker: role == Role::Worker, copy_source: None };
        let cache = directory.path().join("view");
        let view = View::start(&log, control, &cache, (contents, selection), PRUNE_INTERVAL, tasks)
            .unwrap();
        view.follow([0].into());
        let topics = TopicMonitor::start(&log, control, NEVER, tasks);
        let events = Arc::new(EventLog::new(&log, control, &topics));
        let services = Services::new(log, Arc::clone(control), view, topics, events, NEVER);
        Self {
            process,
            services,
            role,
            restarts: 0,
            has_read_lease: false,
            may_be_damaged: false,
            directory,
        }
    }

    /// Crashes the node, and starts it again.
    pub fn restart(self, environment: &mut Environment, cache: Cache) -> Self {
        let Self { process, services, role, restarts, may_be_damaged, directory, .. } = self;
        drop((process, services));
        let is_kept = cache == Cache::Kept;
        let directory = if is_kept { directory } else { TempDir::new().unwrap() };
        let mut node = Self::start_in(directory, environment, role);
        node.restarts = restarts + 1;
        node.may_be_damaged = may_be_damaged && is_kept;
        node
    }

    /// Waits at the read barriers of the control topic and of the lane.
    pub fn pass_barrier(&mut self, barrier: ReadBarrier) {
        let Services { control, view, .. } = &self.services;
        self.process.wait(control.catch_up()).expect("a node did not catch up");
        self.process.wait(view.catch_up(0, barrier)).expect("a node did not catch up");
        self.has_read_lease = true;
    }

    /// Returns the number of stored feeds that do not match their writer's checksum.
    pub fn mismatched_feeds(&self) -> usize {
        let count = self.services.view.read(|snapshot| {
            let mut count = 0;
            for feed in snapshot.feeds_in_lane(0, b"")? {
                count += usize::from(!feed?.1.checksum_matches());
            }
            Ok(count)
        });
        count.unwrap()
    }

    pub fn quarantined_feeds(&self) -> usize {
        self.services.view.status(0).borrow().quarantined
    }

    /// Runs the node until `is_done`, and panics with `failure` if that takes too many steps.
    pub fn run_until(&self, failure: &str, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..1_000 {
            if is_done(self) {
                return;
            }
            self.process.tick();
        }
        panic!("{failure}");
    }
}
