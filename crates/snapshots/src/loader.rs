//! Finds the newest usable snapshot of a lane, and passes its rows to the view.
//!
//! If a snapshot turns out to be unusable, the loader tries the one before it. If none is left, or the store
//! fails, it closes its channel, and the view reads the lane from the log.

use std::{sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use scrollgate_bucket::Bucket;
use scrollgate_control::Control;
use scrollgate_log::{Lane, Log, Topic, inspect};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;
use scrollgate_view::{CopyEvent, CopySource};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::spawn_blocking,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Snapshots,
    format::{FormatError, MAX_MANIFEST_BYTES, Manifest, Name, Part, Series},
    history,
    inventory::Inventory,
    metrics::{METRICS, count_failure},
};

/// The number of parts that are downloaded ahead. Only one lane is downloaded at a time, so this and
/// [`QUEUED_CHUNKS`] bound the memory of a load.
const CONCURRENT_DOWNLOADS: usize = 8;
const QUEUED_CHUNKS: usize = 2;
/// The number of lanes whose snapshots are checked at once. Each check has a reader of the log.
const CONCURRENT_CHECKS: usize = 4;
/// For how long lanes share one [`Survey`], or its failure.
const SURVEY_LIFETIME: Duration = Duration::from_secs(5);
/// A download may keep the view waiting for this long, plus [`PATIENCE_PER_PART`] for each part that has
/// arrived. A store that is slower than that is much slower than reading the log.
const INITIAL_PATIENCE: Duration = Duration::from_secs(20);
const PATIENCE_PER_PART: Duration = Duration::from_millis(500);
/// After the store has failed for this many lanes in a row, the others do not wait for it any more, until
/// [`OUTAGE_DURATION`] has passed.
const FAILURES_FOR_OUTAGE: u32 = 2;
const OUTAGE_DURATION: Duration = Duration::from_secs(30);
/// The retries of a question to the log. They outlast the replacement of a dead broker, because giving up
/// means reading the whole lane.
const LOG_RETRIES: ConstantBuilder = ConstantBuilder::new().with_max_times(15);

/// Why a snapshot must not be used, however often it is tried.
#[derive(Debug, thiserror::Error)]
enum Defect {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("it is damaged: {0}")]
    BadFile(scrollgate_bucket::Error),
    #[error("its manifest belongs to another snapshot")]
    Misplaced,
    #[error("it is older than --snapshot-retention, or dated in the future")]
    Expired,
    #[error("it is too old to catch up from, because the log may have removed tombstones since")]
    TooOld,
    #[error("it has changes that the log has lost, for example in a restore")]
    Restored,
}

/// Why a snapshot was not loaded.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Defect(#[from] Defect),
    #[error("{0}")]
    Unavailable(String),
    #[error("the snapshots of other lanes have just failed to load")]
    Outage,
    #[error("the view no longer wants the snapshot")]
    Unwanted,
}

impl From<scrollgate_bucket::Error> for Failure {
    fn from(error: scrollgate_bucket::Error) -> Self {
        match error {
            scrollgate_bucket::Error::Failed(_) => Self::unavailable(error),
            _ => Defect::BadFile(error).into(),
        }
    }
}

impl Failure {
    fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

/// What all lanes need to know in order to choose a snapshot.
struct Survey {
    inventory: Inventory,
    /// The age up to which the log can bring a snapshot up to date.
    max_age: Duration,
}

type SurveyResult = Result<Arc<Survey>, String>;

/// The view's [`CopySource`].
pub struct Loader {
    shared: Arc<SharedLoader>,
    tasks: TaskGroup,
}

/// The state that the tasks of all lanes share.
struct SharedLoader {
    snapshots: Arc<Snapshots>,
    log: Arc<dyn Log>,
    control: Arc<Control>,
    last_survey: tokio::sync::Mutex<Option<(Instant, SurveyResult)>>,
    checks: Semaphore,
    /// Has one permit. Lanes are stored one after another, so that their rows can be appended.
    download: Semaphore,
    /// The number of consecutive lanes that have failed, and the time of the last failure.
    failures: Mutex<(u32, Instant)>,
}

impl Loader {
    pub fn new(
        snapshots: &Arc<Snapshots>,
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        tasks: &TaskGroup,
    ) -> Self {
        let shared = SharedLoader {
            snapshots: Arc::clone(snapshots),
            log: Arc::clone(log),
            control: Arc::clone(control),
            last_survey: None.into(),
            checks: Semaphore::new(CONCURRENT_CHECKS),
            download: Semaphore::new(1),
            failures: Mutex::new((0, Instant::now())),
        };
        Self { shared: shared.into(), tasks: tasks.clone() }
    }
}

impl CopySource for Loader {
    fn fetch(&self, lane: Lane, kind: &str) -> mpsc::Receiver<CopyEvent> {
        let (view, receiver) = mpsc::channel(QUEUED_CHUNKS);
        let (shared, kind) = (Arc::clone(&self.shared), kind.to_owned());
        self.tasks.spawn("snapshot loader", async move {
            let result = tokio::select! {
                biased;
                result = shared.load_lane(lane, &kind, &view) => result,
                () = view.closed() => return,
            };
            match result {
                Ok(()) | Err(Failure::Unwanted) => {}
                Err(failure) => {
                    if !matches!(failure, Failure::Outage) {
                        let mut failures = shared.failures.lock();
                        *failures = (failures.0.saturating_add(1), Instant::now());
                    }
                    count_failure("load");
                    tracing::warn!(
                        lane,
                        "could not load a snapshot; reading the lane from the log: {failure}"
                    );
                }
            }
        });
        receiver
    }
}

impl SharedLoader {
    /// Also succeeds if the lane has no usable snapshot.
    async fn load_lane(
        &self,
        lane: Lane,
        kind: &str,
        view: &mpsc::Sender<CopyEvent>,
    ) -> Result<(), Failure> {
        let series = Series::new(lane, kind);
        let survey = self.survey().await.map_err(Failure::Unavailable)?;
        let inventory = &survey.inventory;
        if inventory.complete(series).next().is_none() && inventory.has_other_kind(series) {
            METRICS.ignored.inc();
            tracing::warn!(
                lane,
                "ignoring the lane's snapshots: they are for another log, number of lanes, role or release"
            );
        }
        for name in inventory.complete(series) {
            match self.load(name, kind, &survey, view).await {
                Ok(()) => {
                    self.failures.lock().0 = 0;
                    METRICS.loaded.inc();
                    tracing::info!(lane, snapshot = %name, "loaded a snapshot");
                    return Ok(());
                }
                Err(Failure::Defect(defect)) => {
                    METRICS.ignored.inc();
                    tracing::warn!(lane, snapshot = %name, "ignoring a snapshot: {defect}");
                    // A time in the future would also disqualify the snapshots that replace this one.
                    let time = name.time.min(Timestamp::now());
                    let mut rejected = self.snapshots.rejected.lock();
                    rejected
                        .entry(lane)
                        .and_modify(|newest| *newest = time.max(*newest))
                        .or_insert(time);
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    async fn survey(&self) -> SurveyResult {
        let mut last = self.last_survey.lock().await;
        if let Some((time, survey)) = &*last
            && time.elapsed() < SURVEY_LIFETIME
        {
            return survey.clone();
        }
        let survey = async {
            let inventory = self.snapshots.inventory().await.map_err(|error| error.to_string())?;
            let mut lifetime = Duration::MAX;
            let catalog = self.control.catalog();
            // A new deployment has no snapshots, and should not wait for a question about each topic.
            let asked = if inventory.is_empty() { 0 } else { catalog.len() };
            for (name, collection) in catalog.iter().take(asked) {
                let topic = Topic::Feed(name.clone());
                let ask = || self.log.tombstone_lifetime(&topic, collection.history.duration());
                let answer = ask.retry(LOG_RETRIES).await;
                lifetime = lifetime.min(answer.map_err(|error| error.to_string())?);
            }
            // The other half is left for loading the snapshot and catching up.
            Ok(Arc::new(Survey { inventory, max_age: lifetime / 2 }))
        }
        .await;
        *last = Some((Instant::now(), survey.clone()));
        survey
    }

    fn check_for_outage(&self) -> Result<(), Failure> {
        let (count, last) = *self.failures.lock();
        let is_outage = count >= FAILURES_FOR_OUTAGE && last.elapsed() < OUTAGE_DURATION;
        if is_outage { Err(Failure::Outage) } else { Ok(()) }
    }

    /// Passes one snapshot to the view, and waits until the view has stored it.
    async fn load(
        &self,
        name: &Name,
        kind: &str,
        survey: &Survey,
        view: &mpsc::Sender<CopyEvent>,
    ) -> Result<(), Failure> {
        if survey.inventory.is_expired(name) {
            return Err(Defect::Expired.into());
        }
        let check_age = || match Timestamp::now().since(name.time) > survey.max_age {
            true => Err(Defect::TooOld),
            false => Ok(()),
        };
        check_age()?;
        let manifest = self.verified_manifest(name, kind).await?;

        let _permit = self.download.acquire().await;
        self.check_for_outage()?;
        let send = async |event| view.send(event).await.or(Err(Failure::Unwanted));
        send(CopyEvent::Begin).await?;
        let downloads = manifest.parts.into_iter().enumerate().map(|(index, part)| {
            // As a task, a download continues while this function waits for the view.
            let download = download(self.snapshots.bucket.clone(), name.part(index), part);
            AbortOnDropHandle::new(tokio::spawn(download))
        });
        let mut chunks = stream::iter(downloads).buffered(CONCURRENT_DOWNLOADS);
        let mut patience = INITIAL_PATIENCE;
        loop {
            let started = Instant::now();
            let next = timeout(patience, chunks.next()).await;
            let next = next.or(Err(Failure::unavailable("the object store is too slow")))?;
            let Some(chunk) = next else { break };
            patience = patience.saturating_sub(started.elapsed()) + PATIENCE_PER_PART;
            send(CopyEvent::Chunk(chunk.map_err(Failure::unavailable)??)).await?;
        }
        // This lane may have waited a long time for the others.
        check_age()?;
        let (stored, confirmation) = oneshot::channel();
        send(CopyEvent::End(stored)).await?;
        confirmation.await.or(Err(Failure::Unwanted))
    }

    /// Returns the snapshot's manifest, provided that the log continues from where the snapshot ends.
    async fn verified_manifest(&self, name: &Name, kind: &str) -> Result<Manifest, Failure> {
        let _permit = self.checks.acquire().await;
        self.check_for_outage()?;
        let file = name.manifest();
        let bytes = timeout(INITIAL_PATIENCE, self.snapshots.bucket.get(&file, MAX_MANIFEST_BYTES));
        let bytes = bytes.await.or(Err(Failure::unavailable("the object store is too slow")))??;
        let manifest = Manifest::decode(&bytes).map_err(Defect::from)?;
        if manifest.name != name.to_string() || manifest.kind != kind {
            return Err(Defect::Misplaced.into());
        }
        let lane = name.series.lane;
        let read_history = || async {
            let log = self.log.read_only();
            let history = spawn_blocking(move || inspect::lane_history(&*log, lane)).await;
            history.map_err(Failure::unavailable)?.map_err(Failure::unavailable)
        };
        let history = read_history.retry(LOG_RETRIES).await?;
        if !history::continues(&history, &manifest.position) {
            return Err(Defect::Restored.into());
        }
        Ok(manifest)
    }
}

/// Downloads and verifies one part, and returns its chunk.
async fn download(bucket: Bucket, file: String, part: Part) -> Result<Vec<u8>, Failure> {
    let bytes = bucket.get(&file, part.max_file_bytes()).await?;
    let chunk = spawn_blocking(move || part.unpack(&bytes)).await.map_err(Failure::unavailable)?;
    Ok(chunk.map_err(Defect::from)?)
}
