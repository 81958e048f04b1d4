//! Periodic passes over the index, which set the metrics, delete obsolete records and save marks.
//!
//! Every gateway of a shard makes these passes. The first to reach a record updates it for all of them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use scrollgate_log::Lane;
use scrollgate_view::Error;
use scrollgate_web::Problem;
use tokio::time::sleep;

use super::{
    ConsumerTracker,
    index::{ConsumerIndex, Readers},
    lag::{Assessor, CopyState},
    metrics::METRICS,
    records::{ConsumerRecord, RecordKey},
    saver::CONCURRENT_APPENDS,
};

/// The label `age` of the metric of consumers that are behind, with the age that each value stands for.
const AGES: [(&str, Duration); 3] = [
    ("1m", Duration::from_mins(1)),
    ("1h", Duration::from_hours(1)),
    ("1d", Duration::from_hours(24)),
];
/// A step of a pass ends after about this many consumers.
const CONSUMERS_PER_STEP: usize = 1000;
/// After each step, a pass pauses this many times as long as the step took. So it uses 2% of a core.
const PAUSE_FACTOR: u32 = 50;
/// A step that was slow only because the process was stalled must not delay the metrics for long.
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// The longest pause between two counts of the wrong copies.
const WRONG_COPIES_INTERVAL: Duration = Duration::from_secs(5);

/// The numbers of one lane's consumers.
#[derive(Clone, Copy, Default)]
struct Counts {
    all: i64,
    behind: [i64; AGES.len()],
    wrong: i64,
}

/// The progress of one pass.
#[derive(Clone)]
struct Pass {
    readers: Readers,
    /// The key at which the next step starts, or `None` when the pass is complete.
    from: Option<String>,
    counts: BTreeMap<Lane, Counts>,
}

pub async fn sweep_all(tracker: Arc<ConsumerTracker>) {
    loop {
        // If the log is unavailable, the metrics keep their values until a later pass succeeds.
        for (lane, counts) in run_pass(&tracker, Readers::All).await.unwrap_or_default() {
            let lane = lane.to_string();
            METRICS.consumers.with_label_values(&[&lane]).set(counts.all);
            for ((age, _), count) in AGES.into_iter().zip(counts.behind) {
                METRICS.behind.with_label_values(&[lane.as_str(), age]).set(count);
            }
        }
        sleep(tracker.interval()).await;
    }
}

/// Wrong copies have a pass of their own, because a pass over a million consumers takes minutes.
pub async fn count_wrong_copies(tracker: Arc<ConsumerTracker>) {
    loop {
        for (lane, counts) in run_pass(&tracker, Readers::WithWrongCopy).await.unwrap_or_default() {
            METRICS.wrong_copies.with_label_values(&[lane.to_string()]).set(counts.wrong);
        }
        sleep(tracker.interval().min(WRONG_COPIES_INTERVAL)).await;
    }
}

async fn run_pass(
    tracker: &Arc<ConsumerTracker>,
    readers: Readers,
) -> Result<BTreeMap<Lane, Counts>, Problem> {
    let counts = tracker.lanes.iter().map(|&lane| (lane, Counts::default())).collect();
    let mut pass = Pass { readers, from: Some(String::new()), counts };
    while pass.from.is_some() {
        // Counting passes no read barrier, because a barrier can write a probe and an idle gateway must not.
        tracker.services.control.check_complete()?;
        let mut step = run_step(tracker, tracker.open_index().await?, pass.clone()).await?;
        if readers == Readers::All && !step.updates.is_empty() {
            // An update that was based on an outdated index could overwrite a newer position.
            step = run_step(tracker, tracker.fresh_index().await?, pass).await?;
            for chunk in step.updates.chunks(CONCURRENT_APPENDS) {
                let appends = chunk.iter().map(|(key, value)| tracker.append(key, value.as_ref()));
                try_join_all(appends).await?;
            }
        }
        pass = step.pass;
        sleep(MAX_PAUSE.min(step.elapsed * PAUSE_FACTOR)).await;
    }
    Ok(pass.counts)
}

/// The result of advancing a pass by one step.
struct Step {
    pass: Pass,
    updates: Vec<(RecordKey, Option<ConsumerRecord>)>,
    elapsed: Duration,
}

async fn run_step(
    tracker: &Arc<ConsumerTracker>,
    index: Arc<ConsumerIndex>,
    mut pass: Pass,
) -> Result<Step, Error> {
    let tracker = Arc::clone(tracker);
    let step = tokio::task::spawn_blocking(move || {
        let started = Instant::now();
        let updates = tracker.with_assessor(&index, |assessor| pass.advance(&tracker, assessor))?;
        Ok(Step { pass, updates, elapsed: started.elapsed() })
    });
    step.await.expect("a step does not panic")
}

impl Pass {
    /// Counts the next consumers, and returns the updates that their records need.
    fn advance(
        &mut self,
        tracker: &ConsumerTracker,
        assessor: &Assessor,
    ) -> Result<Vec<(RecordKey, Option<ConsumerRecord>)>, Error> {
        let mut updates = Vec::new();
        let mut visited = 0;
        while visited < CONSUMERS_PER_STEP
            && let Some(from) = &mut self.from
        {
            let Some(reader) = assessor.index.next_reader(self.readers, "", from)? else {
                self.from = None;
                break;
            };
            let assessment = assessor.assess(&reader)?;
            visited += assessment.collections.len().max(1);
            updates.extend(assessment.updates);
            let lane = tracker.services.view.lane_of(&reader.tenant);
            let counts = self.counts.entry(lane).or_default();
            for progress in assessment.collections.values() {
                counts.all += 1;
                counts.wrong += i64::from(progress.copy == CopyState::Wrong);
                for (count, (_, age)) in counts.behind.iter_mut().zip(AGES) {
                    *count += i64::from(progress.is_behind_by(age));
                }
            }
        }
        Ok(updates)
    }
}
