//! Connects a worker to the workers topic: sends its reports, and reads everybody's.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use scrollgate_log::{
    Entry, Error, Partition, RecordSink, Result, Topic, TopicTailer,
    format::{WorkerMessage, WorkerReport},
};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::{Classify, TaskGroup};
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{sleep, timeout},
};

use super::Placement;

/// The longest time between two reports. A report that differs from the last is sent at once.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const LEVEL_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// If no heartbeat has come back for this long, the topic may have been deleted.
const MAX_ECHO_DELAY: Duration = Duration::from_secs(2);
/// A new topic can fail this many attempts to set it up, until every broker knows of it.
const TOLERATED_FAILURES: u64 = 10;
/// How long a stopping worker tries to tell the others. After that, they notice its silence instead.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends heartbeats until `tasks` stops, and then announces that the worker has left.
pub fn run(placement: &Arc<Placement>, tasks: &TaskGroup) -> Result<(), Infallible> {
    tasks.block_on(keep_reporting(placement, tasks));
    let roster = placement.roster.lock();
    let leave = roster.echoed_at.map(|_| WorkerMessage::Leave(roster.id.clone()));
    drop(roster);
    if let Some(leave) = leave {
        let sent = async { timeout(LEAVE_TIMEOUT, send(placement, leave)).await };
        let _ = Handle::current().block_on(sent);
    }
    Ok(())
}

async fn send(placement: &Placement, message: WorkerMessage) -> Result<()> {
    placement.services.log.append(&Topic::Workers.partition(0), message.to_record()).await.map(drop)
}

async fn keep_reporting(placement: &Arc<Placement>, tasks: &TaskGroup) {
    while placement.services.control.level() < 2 {
        sleep(LEVEL_CHECK_INTERVAL).await;
    }
    // These run side by side, so that an admin request to a dead broker cannot delay a heartbeat.
    let (is_usable, usable) = watch::channel(false);
    tokio::join!(maintain_topic(placement, is_usable, tasks), send_reports(placement, usable));
}

/// Sets the topic up, and does so again whenever this worker's heartbeats stop coming back.
async fn maintain_topic(
    placement: &Arc<Placement>,
    is_usable: watch::Sender<bool>,
    tasks: &TaskGroup,
) {
    let mut tailer = None;
    let (mut failures, mut failed_creations) = (0, 0);
    loop {
        let echoed_at = placement.roster.lock().echoed_at;
        let is_echoing = echoed_at.is_some_and(|time| time.elapsed() < MAX_ECHO_DELAY);
        let is_working = is_echoing && *is_usable.borrow();
        let result = if is_working { Ok(()) } else { connect(placement, &mut tailer, tasks).await };
        if let Err(error) = result {
            failures += 1;
            failed_creations = if is_missing(placement).await { failed_creations + 1 } else { 0 };
            // An outage is no reason to load every lane. It may affect only this worker, whose writers
            // would then compete with those of the plan.
            if !error.is_transient() || failed_creations >= TOLERATED_FAILURES {
                is_usable.send_replace(false);
                if !placement.lacks_topic.swap(true, Relaxed) {
                    tracing::warn!(
                        "this worker stores every lane until it can use the workers topic: {error}"
                    );
                }
            } else if failures == TOLERATED_FAILURES {
                tracing::warn!(%error, "could not set up the workers topic; will retry");
            }
        } else {
            (failures, failed_creations) = (0, 0);
            placement.lacks_topic.store(false, Relaxed);
            is_usable.send_replace(true);
        }
        sleep(TOPIC_CHECK_INTERVAL).await;
    }
}

/// Returns whether Kafka says that the topic does not exist.
async fn is_missing(placement: &Placement) -> bool {
    let ends = placement.services.log.high_watermarks(&[Topic::Workers.partition(0)]).await;
    matches!(ends.as_deref(), Ok([Err(Error::MissingTopic(_))]))
}

/// Creates the topic if it is missing, and starts to read it unless `tailer` already does.
async fn connect(
    placement: &Arc<Placement>,
    tailer: &mut Option<TopicTailer>,
    tasks: &TaskGroup,
) -> Result<()> {
    let log = &placement.services.log;
    match log.ensure_topic(&Topic::Workers).await {
        // Only the newest records matter, so the topic works with any settings.
        Ok(()) | Err(Error::BadTopic(_)) => {}
        Err(error) => return Err(error),
    }
    if tailer.is_none() {
        *tailer = Some(TopicTailer::of_workers(log, Sink(Arc::clone(placement)), tasks).await?);
    }
    Ok(())
}

/// Sends the coordinator's reports for as long as the topic is usable.
async fn send_reports(placement: &Placement, mut usable: watch::Receiver<bool>) {
    let mut reports = placement.report.subscribe();
    let mut is_failing = false;
    while usable.wait_for(|&is_usable| is_usable).await.is_ok() {
        let due = tokio::time::Instant::now() + HEARTBEAT_INTERVAL;
        let report = reports.borrow_and_update().clone();
        if let Some(report) = report {
            let report = WorkerReport { time: Timestamp::now(), ..report };
            let result = send(placement, WorkerMessage::Report(report)).await;
            if let (Err(error), false) = (&result, is_failing) {
                tracing::warn!(%error, "could not send a heartbeat to the other workers");
            }
            is_failing = result.is_err();
        }
        let _ = tokio::time::timeout_at(due, reports.changed()).await;
    }
}

struct Sink(Arc<Placement>);

impl RecordSink for Sink {
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()> {
        let Placement { roster, roster_changed, cursor_checks, .. } = &*self.0;
        let mut roster = roster.lock();
        for entry in &entries {
            match entry.decode_or_skip(WorkerMessage::from_record) {
                Some(WorkerMessage::Report(report)) => {
                    roster.receive(report, Instant::now(), Timestamp::now());
                }
                Some(WorkerMessage::Leave(id)) => roster.receive_leave(&id),
                // Nobody is waiting any more for a query from before this worker's start.
                Some(WorkerMessage::CursorQuery(query)) if roster.echoed_at.is_some() => {
                    cursor_checks.answer(query);
                }
                Some(WorkerMessage::CursorAnswer { query, verdict }) => {
                    cursor_checks.receive_answer(query, verdict);
                }
                _ => {}
            }
        }
        roster_changed.notify_one();
        Ok(())
    }

    fn restart(&mut self, _: &Partition) {
        // The records that follow can be old, as at a start.
        self.0.roster.lock().echoed_at = None;
    }
}
