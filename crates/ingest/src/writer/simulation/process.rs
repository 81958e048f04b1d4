//! A simulated process. The loops that a real process runs on threads, the view's follower and the
//! control topic's tailer, run only while the process waits for something or gets a [tick](Process::tick).
//! So every process can lag, and no two run at the same time.

use std::{
    pin::Pin,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_control::Control;
use scrollgate_log::Log;
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::{LoopStep, Simulator, TaskGroup};
use tokio::{
    runtime::{Builder, Runtime},
    time::sleep,
};

use super::{
    Sabotage,
    client::{Delivery, LogClient},
    log::SimulatedLog,
};

/// The time between two steps of a process's loops, on tokio's paused clock. That clock drives the
/// timeouts and the follower's schedules, and is independent of the simulated wall clock.
pub const TICK: Duration = Duration::from_millis(10);

/// What all processes of one run share.
pub struct Environment {
    pub log: Arc<Mutex<SimulatedLog>>,
    pub wall_clock: Arc<Mutex<Timestamp>>,
    pub random: StdRng,
    sabotage: Sabotage,
    pub runtime: Arc<Runtime>,
}

impl Environment {
    pub fn new(seed: u64, now: Timestamp, sabotage: Sabotage) -> Self {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        Self {
            log: Arc::default(),
            wall_clock: Arc::new(Mutex::new(now)),
            random: StdRng::seed_from_u64(seed),
            sabotage,
            runtime: Arc::new(runtime.unwrap()),
        }
    }
}

struct Scheduler {
    /// The runtime's tasks refer to the scheduler, so a strong reference would be a cycle.
    runtime: Weak<Runtime>,
    wall_clock: Arc<Mutex<Timestamp>>,
    loops: Mutex<Vec<LoopStep>>,
}

impl Scheduler {
    /// Runs one step of each loop after `delay`. The runtime's tasks run during the delay.
    async fn step_after(&self, delay: Duration, tasks: &TaskGroup) {
        sleep(delay).await;
        for step in self.loops.lock().iter_mut() {
            assert!(step(tasks).expect("a process has failed").is_continue());
        }
    }
}

impl Simulator for Scheduler {
    fn now(&self) -> Timestamp {
        *self.wall_clock.lock()
    }

    fn add_loop(&self, step: LoopStep) {
        self.loops.lock().push(step);
    }

    fn block_on(&self, tasks: &TaskGroup, mut future: Pin<&mut dyn Future<Output = ()>>) {
        self.runtime.upgrade().unwrap().block_on(async {
            loop {
                tokio::select! {
                    biased;
                    () = &mut future => break,
                    () = self.step_after(TICK, tasks) => {}
                }
            }
        });
    }
}

/// A process with a copy of the control topic. Dropping it is a crash: its loops get no further step.
pub struct Process {
    pub tasks: TaskGroup,
    pub client: LogClient,
    pub control: Arc<Control>,
    scheduler: Arc<Scheduler>,
}

impl Process {
    /// Starts a process, and waits until it has read the control topic.
    pub fn start(environment: &mut Environment) -> Self {
        let seed = environment.random.random();
        let client = LogClient::new(&environment.log, seed, environment.sabotage);
        let scheduler = Arc::new(Scheduler {
            runtime: Arc::downgrade(&environment.runtime),
            wall_clock: Arc::clone(&environment.wall_clock),
            loops: Mutex::default(),
        });
        let context = environment.runtime.enter();
        let tasks = TaskGroup::simulated(scheduler.clone());
        let log: Arc<dyn Log> = Arc::new(client.clone());
        let control = Control::start(&log, &tasks).unwrap();
        drop(context);
        let process = Self { tasks, client, control, scheduler };
        process.wait(process.control.check_copy()).unwrap();
        process
    }

    /// Runs the process until `future` completes.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.tasks.block_on(future).expect("a process stops only when it is dropped")
    }

    /// Runs one step of each of the process's loops.
    pub fn tick(&self) {
        self.tick_after(TICK);
    }

    fn tick_after(&self, delay: Duration) {
        let runtime = self.scheduler.runtime.upgrade().unwrap();
        runtime.block_on(self.scheduler.step_after(delay, &self.tasks));
    }

    /// Does the same as [`Self::tick`] after `delay`, with another delivery of records.
    pub fn tick_with(&self, delay: Duration, delivery: Delivery) {
        let usual = self.client.set_delivery(delivery);
        self.tick_after(delay);
        self.client.set_delivery(usual);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.tasks.stop();
        // This drops the follower, whose store must be closed before it can be opened again.
        self.scheduler.loops.lock().clear();
    }
}
