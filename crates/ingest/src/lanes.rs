//! Runs a writer thread for each lane that [`placement`](crate::placement) assigns to this worker.
//!
//! # When a writer loses its lane
//!
//! A writer finds out in one of two ways, whichever comes first:
//!
//! - **The assignment changes.** [`LaneSupervisor`] stops the lane's thread. The writer returns
//!   [`WriterError::Stopping`] from its next wait or before its next transaction.
//! - **The writer is fenced.** The new owner calls [`Writer::take_over`], after which Kafka refuses
//!   the old writer's commits. This covers a worker that was paused or disconnected, and has not seen
//!   the new assignment. [`keep_writing`] then takes the lane over again, unless the assignment has
//!   changed by then.
//!
//! In both cases the old [`Writer`] is dropped with all of its state, and hands nothing over. Its
//! last transaction is either committed or aborted as a whole. The new owner reads the lane's last
//! commit record, and decides every inbox record after the one named there, so no change is lost or
//! applied twice. Waiting requests are unaffected apart from the delay, because their receipts arrive
//! through the log from whichever worker decides them.
//!
//! Kafka can leave that last transaction open in some partitions. [`hanging`] describes how the new
//! owner ends it, and `docs/guarantees.md` what can be lost if that repair fails.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use scrollgate_log::{Assignment, Lane};
use scrollgate_runtime::{Classify, TaskGroup};
use scrollgate_services::Services;

use crate::{
    direct::DirectWrites,
    metrics::METRICS,
    writer::{TransactionLimiter, Writer, WriterError, hanging},
};

/// The delays between takeovers of a lane whose writer keeps failing.
const TAKEOVER_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(MAX_TAKEOVER_DELAY)
    .without_max_times();
const MAX_TAKEOVER_DELAY: Duration = Duration::from_secs(2);
/// How often a starting worker checks whether an open transaction is blocking its view.
const BLOCKED_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The result of a lane's latest takeover.
#[derive(Debug, PartialEq, Eq)]
enum WriterHealth {
    /// The first takeover is still in progress.
    Starting,
    Running,
    /// The text is the error.
    TakeoverFailed(String),
}

/// A handle to the thread that runs [`keep_writing`] for one lane.
struct WriterThread {
    /// Stopping this group stops only this lane's thread.
    tasks: TaskGroup,
    health: Arc<Mutex<WriterHealth>>,
}

/// Starts and stops writer threads as the assignment changes.
pub struct LaneSupervisor {
    assignment: Assignment,
    /// The thread of each assigned lane. `None` until the first assignment.
    writers: Mutex<Option<BTreeMap<Lane, WriterThread>>>,
    /// Set once [`Self::check_ready`] has found no writer still starting, and never cleared.
    has_started: AtomicBool,
    limiter: Arc<TransactionLimiter>,
    pub direct: Arc<DirectWrites>,
}

impl LaneSupervisor {
    pub fn start(
        services: Services,
        assignment: Assignment,
        direct: Arc<DirectWrites>,
        tasks: &TaskGroup,
    ) -> Arc<Self> {
        let supervisor = Arc::new(Self {
            assignment,
            writers: Mutex::default(),
            has_started: AtomicBool::new(false),
            limiter: Arc::default(),
            direct,
        });
        let this = Arc::clone(&supervisor);
        tasks.spawn_thread("lanes", move |tasks| this.follow_assignment(&services, tasks));
        supervisor
    }

    fn follow_assignment(
        &self,
        services: &Services,
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<()> {
        let mut assignment = self.assignment.clone();
        assignment.mark_changed();
        while let Some(Ok(())) = tasks.block_on(assignment.changed()) {
            let Some(assigned) = assignment.borrow_and_update().clone() else { continue };
            let mut writers = self.writers.lock();
            let writers = writers.get_or_insert_default();
            for (_, revoked) in writers.extract_if(.., |lane, _| !assigned.contains(lane)) {
                revoked.tasks.stop();
            }
            for lane in assigned {
                writers
                    .entry(lane)
                    .or_insert_with(|| WriterThread::start(services.clone(), lane, self, tasks));
            }
        }
        Ok(())
    }

    /// Returns whether the lane is in the last assignment that this worker received.
    pub fn owns(&self, lane: Lane) -> bool {
        self.writers.lock().as_ref().is_some_and(|writers| writers.contains_key(&lane))
    }

    /// Checks that the first writers have started, and that no lane's latest takeover has failed. The
    /// error says what the worker is waiting for.
    ///
    /// A lane that is assigned later does not make the worker unready while its writer starts. That
    /// happens when another worker has died, which is when this one is needed most.
    pub fn check_ready(&self) -> Result<(), String> {
        let assigned = self.assignment.borrow().clone().unwrap_or_default();
        let writers = self.writers.lock();
        let writers = writers.as_ref().ok_or("this worker has not been assigned its lanes yet")?;
        // The `lanes` thread may not have acted on the assignment yet.
        let starting = assigned.iter().find(|lane| {
            writers.get(lane).is_none_or(|writer| *writer.health.lock() == WriterHealth::Starting)
        });
        self.has_started.fetch_or(starting.is_none(), Ordering::Relaxed);
        for (lane, writer) in writers {
            if let WriterHealth::TakeoverFailed(error) = &*writer.health.lock() {
                return Err(format!("this worker cannot take lane {lane} over: {error}"));
            }
        }
        match starting.filter(|_| !self.has_started.load(Ordering::Relaxed)) {
            Some(lane) => Err(format!("this worker is taking lane {lane} over")),
            None => Ok(()),
        }
    }
}

impl WriterThread {
    fn start(
        services: Services,
        lane: Lane,
        supervisor: &LaneSupervisor,
        parent: &TaskGroup,
    ) -> Self {
        let tasks = parent.child();
        let health = Arc::new(Mutex::new(WriterHealth::Starting));
        let thread_health = Arc::clone(&health);
        let (limiter, direct) = (Arc::clone(&supervisor.limiter), Arc::clone(&supervisor.direct));
        tasks.spawn_thread(format!("lane {lane}"), move |tasks| {
            keep_writing(&services, lane, &limiter, &direct, &thread_health, tasks)
        });
        Self { tasks, health }
    }
}

/// Waits until the view has caught up with the lane for the first time.
///
/// Returns early if two successive checks find a partition blocked at the same offset. The
/// transaction there may be hanging, and only a writer can end it, so the lane must get one.
pub async fn wait_for_initial_catch_up(services: &Services, lane: Lane) {
    let caught_up = || services.view.wait_for(lane, |status| status.confirmed_at.is_some());
    let mut previously_blocked = Vec::new();
    while tokio::time::timeout(BLOCKED_CHECK_INTERVAL, caught_up()).await.is_err() {
        let blocked = hanging::blocked_offsets(services, lane).await.unwrap_or_default();
        if blocked.iter().any(|offset| previously_blocked.contains(offset)) {
            return;
        }
        previously_blocked = blocked;
    }
}

/// Takes the lane over and runs its writer, and starts again with a new takeover whenever the writer
/// fails.
///
/// Returns `Ok` once `tasks` is stopped, because the lane was revoked or the process is stopping.
/// Returns an error, which stops the process, if the log reports a failure that a retry cannot fix.
///
/// A fenced writer retries like any other, because being fenced does not prove that the lane has
/// moved. For example, a previous owner that was paused during its takeover fences the rightful owner
/// when it resumes.
fn keep_writing(
    services: &Services,
    lane: Lane,
    limiter: &TransactionLimiter,
    direct: &DirectWrites,
    health: &Mutex<WriterHealth>,
    tasks: &TaskGroup,
) -> scrollgate_log::Result<()> {
    let mut backoff = TAKEOVER_BACKOFF.build();
    let mut own_sequence = None;
    while !tasks.is_stopping() {
        let (error, made_progress) = match Writer::take_over(services, lane, own_sequence, tasks) {
            Ok(writer) => {
                *health.lock() = WriterHealth::Running;
                METRICS.takeovers.inc();
                METRICS.lanes.inc();
                let exit = writer.run(limiter, direct);
                METRICS.lanes.dec();
                own_sequence = exit.own_sequence;
                (exit.error, exit.made_progress)
            }
            Err(WriterError::ProducerNeedsReinit) => continue,
            Err(error) => {
                *health.lock() = WriterHealth::TakeoverFailed(error.to_string());
                (error, false)
            }
        };
        match error {
            _ if tasks.is_stopping() => return Ok(()),
            WriterError::Log(error) if !error.is_transient() => return Err(error),
            // The last commit succeeded, so there is nothing to report and no reason to back off.
            WriterError::ProducerNeedsReinit => continue,
            WriterError::InboxRecreated => tracing::error!(lane, "{error}"),
            _ => tracing::warn!(lane, "{error}; taking the lane over again"),
        }
        if made_progress {
            backoff = TAKEOVER_BACKOFF.build();
        }
        tasks.sleep(backoff.next().unwrap_or(MAX_TAKEOVER_DELAY));
    }
    Ok(())
}
