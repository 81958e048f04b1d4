//! Which workers have a copy of each lane, according to their heartbeats in the workers topic.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use scrollgate_log::{
    Entry, Lane, Log, RecordSink, Topic, TopicTailer,
    format::{CopyState, WorkerId, WorkerMessage, WorkerReport},
};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::{BoxError, TaskGroup};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use utoipa::ToSchema;

/// A worker whose last heartbeat is older than this is not listed.
const MAX_REPORT_AGE: Duration = Duration::from_secs(6);

/// One worker's copy of a lane.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct LaneCopy {
    /// The worker's id, which starts with the name of its host.
    worker: String,
    /// Whether this worker writes the lane.
    writing: bool,
    /// Whether the copy is up to date, so that the worker could take the lane over at once.
    warm: bool,
}

/// The last report of each running worker. Clones share their state.
#[derive(Clone, Default)]
struct Reports(Arc<Mutex<BTreeMap<WorkerId, WorkerReport>>>);

fn is_recent(report: &WorkerReport) -> bool {
    Timestamp::now().since(report.time) < MAX_REPORT_AGE
}

impl RecordSink for Reports {
    fn apply(&mut self, entries: Vec<Entry>) -> scrollgate_log::Result<()> {
        let mut reports = self.0.lock();
        for entry in &entries {
            match entry.decode_or_skip(WorkerMessage::from_record) {
                Some(WorkerMessage::Report(report)) => {
                    reports.insert(report.worker.clone(), report)
                }
                Some(WorkerMessage::Leave(worker)) => reports.remove(&worker),
                _ => None,
            };
        }
        reports.retain(|_, report| is_recent(report));
        Ok(())
    }
}

pub struct LaneCopies {
    log: Arc<dyn Log>,
    tasks: TaskGroup,
    reports: Reports,
    /// Fills `reports`. It is started by the first request that finds records in the topic.
    tailer: OnceCell<TopicTailer>,
}

impl LaneCopies {
    pub fn new(log: &Arc<dyn Log>, tasks: &TaskGroup) -> Self {
        let (reports, tailer) = <_>::default();
        Self { log: Arc::clone(log), tasks: tasks.clone(), reports, tailer }
    }

    /// Returns the copies of each lane that has any. Fails if no worker reports its copies, or if the
    /// log cannot be read.
    pub async fn list(&self) -> Result<BTreeMap<Lane, Vec<LaneCopy>>, BoxError> {
        let Self { log, tasks, reports, tailer } = self;
        let start = async || -> Result<_, BoxError> {
            if log.high_watermarks(&[Topic::Workers.partition(0)]).await?.remove(0)? == 0 {
                return Err("the workers topic is not in use".into());
            }
            Ok(TopicTailer::of_workers(log, reports.clone(), tasks).await?)
        };
        tailer.get_or_try_init(start).await?.catch_up().await?;
        let mut copies = BTreeMap::<_, Vec<_>>::new();
        for report in reports.0.lock().values().filter(|report| is_recent(report)) {
            for (lane, &state) in &report.copies {
                copies.entry(*lane).or_default().push(LaneCopy {
                    worker: report.worker.clone(),
                    writing: report.writing.contains(lane),
                    warm: state == CopyState::Warm,
                });
            }
        }
        if copies.is_empty() { Err("no worker reports a copy".into()) } else { Ok(copies) }
    }
}
