//! Tracks how far behind each consumer is, and whether its copy is correct.
//!
//! 1. A read or a report leaves an observation in [`pending`], where it replaces the consumer's previous
//!    one. This is all that happens on the request path.
//! 2. Every second, the [`saver`] writes the observations that say something new to the consumers
//!    topic, as [`records`].
//! 3. Every gateway copies its shard's partitions of that topic into a local [`index`].
//! 4. [`lag`] compares the indexed positions with the view, for the routes in [`list`] and for the
//!    [`sweeper`], which removes obsolete records and sets the metrics.
//!
//! # Invariants
//!
//! - No read depends on anything here. So the index runs in a task group of its own, whose failure makes
//!   the lists unavailable and does not stop the process.
//! - The lists come only from the topic, so all gateways agree on them.

mod index;
mod lag;
mod list;
mod metrics;
mod pending;
mod records;
mod saver;
mod sweeper;

use std::{
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use scrollgate_log::{Lane, Topic};
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_runtime::{Classify, TaskGroup};
use scrollgate_services::Services;
use scrollgate_store::Store;
use scrollgate_web::{Code, Problem};
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};

use self::{
    index::ConsumerIndex,
    metrics::METRICS,
    pending::Pending,
    records::{ConsumerRecord, RecordKey, State},
    saver::Saver,
};
pub use self::{
    list::{admin_routes, portal_routes},
    pending::Observer,
    records::Verdict,
};
use crate::{Gateway, shards::ShardSettings};

/// How long a list waits for the index to open after the gateway has started.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a shutdown waits for the last observations to be saved.
const FINAL_SAVE_TIMEOUT: Duration = Duration::from_secs(3);

/// The index, or the reason why it is unavailable. `None` until the first attempt to open it has ended.
type IndexStatus = Option<Result<Arc<ConsumerIndex>, String>>;

/// A gateway's knowledge of the consumers of its shard.
pub struct ConsumerTracker {
    services: Services,
    /// The lanes of this gateway's shard.
    lanes: Vec<Lane>,
    /// How long a position or a verdict is kept.
    retention: Duration,
    pending: Pending,
    saver: Mutex<Saver>,
    index: watch::Sender<IndexStatus>,
}

impl ConsumerTracker {
    /// Starts the tracker's tasks. Returns `None` if `retention` is zero, which turns tracking off.
    pub fn start(
        services: &Services,
        shards: &ShardSettings,
        retention: Duration,
        directory: &Path,
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<Option<Arc<Self>>> {
        if retention.is_zero() {
            return Ok(None);
        }
        LazyLock::force(&METRICS);
        let store = Arc::new(Store::cache(directory, "consumers")?);
        let tracker = Arc::new(Self {
            services: services.clone(),
            lanes: (0..services.log.lanes()).filter(|&lane| shards.holds(lane)).collect(),
            retention,
            pending: Pending::default(),
            saver: Mutex::default(),
            index: watch::Sender::new(None),
        });
        tasks.spawn("consumer index", Arc::clone(&tracker).keep_index_open(store));
        tasks.spawn("consumer saver", saver::run(Arc::clone(&tracker)));
        tasks.spawn("consumer sweeper", sweeper::sweep_all(Arc::clone(&tracker)));
        tasks.spawn("wrong copies", sweeper::count_wrong_copies(Arc::clone(&tracker)));
        Ok(Some(tracker))
    }

    /// Returns the pause between two runs of a periodic job.
    fn interval(&self) -> Duration {
        self.services.retention_interval.clamp(Duration::from_secs(1), Duration::from_mins(1))
    }

    /// Opens the index, and builds it again whenever it has failed.
    async fn keep_index_open(self: Arc<Self>, store: Arc<Store>) {
        loop {
            let cause = self.run_index(&store).await;
            METRICS.is_available.set(0);
            let previous = self.index.send_replace(Some(Err(cause.clone())));
            if !matches!(previous, Some(Err(previous)) if previous == cause) {
                tracing::warn!("consumers are not being tracked: {cause}");
            }
            sleep(self.interval().min(Duration::from_secs(10))).await;
        }
    }

    /// Publishes a new index, and returns the cause when it fails.
    async fn run_index(&self, store: &Arc<Store>) -> String {
        let log = &self.services.log;
        if let Err(error) = log.ensure_topic(&Topic::Consumers).await {
            return error.to_string();
        }
        let index = match ConsumerIndex::start(log, &self.lanes, store).await {
            Ok(index) => Arc::new(index),
            Err(error) => return error.to_string(),
        };
        self.index.send_replace(Some(Ok(Arc::clone(&index))));
        METRICS.is_available.set(1);
        let cause = tokio::select! {
            cause = index.failure() => cause,
            cause = self.topic_fault() => cause,
        };
        index.stop();
        cause
    }

    /// Creates the topic again whenever it has been deleted. Returns when it needs an operator.
    async fn topic_fault(&self) -> String {
        loop {
            sleep(self.interval().max(Duration::from_secs(5))).await;
            match self.services.log.ensure_topic(&Topic::Consumers).await {
                Err(error) if !error.is_transient() => return error.to_string(),
                _ => {}
            }
        }
    }

    /// Returns the index as it is, or the reason why there is none.
    async fn open_index(&self) -> Result<Arc<ConsumerIndex>, Problem> {
        let _ = timeout(OPEN_TIMEOUT, self.index.subscribe().wait_for(Option::is_some)).await;
        let status = self.index.borrow().clone();
        status.unwrap_or_else(|| Err("the topic is being set up".into())).map_err(|cause| {
            Problem::retry_later(format_args!("consumers are not being tracked: {cause}"))
        })
    }

    /// Returns the index, once it and the copy of the control topic are up to date.
    async fn fresh_index(&self) -> Result<Arc<ConsumerIndex>, Problem> {
        let index = self.open_index().await?;
        index.catch_up().await?;
        // This comes second, so that the copy knows every key and collection that the index names.
        self.services.control.catch_up().await?;
        Ok(index)
    }

    /// Appends a record to its tenant's partition, or a tombstone for `None`.
    async fn append(
        &self,
        key: &RecordKey,
        record: Option<&ConsumerRecord>,
    ) -> scrollgate_log::Result<()> {
        let Services { log, view, .. } = &self.services;
        let partition = Topic::Consumers.partition(view.lane_of(&key.reader.tenant));
        log.append(&partition, key.to_record(record)).await?;
        METRICS.written.inc();
        Ok(())
    }
}

impl Gateway {
    fn tracker(&self) -> Result<&Arc<ConsumerTracker>, Problem> {
        self.consumers.as_ref().ok_or_else(|| {
            Code::NotFound.because("consumers are not tracked, because --consumer-retention is 0s")
        })
    }

    /// Makes everything that is known about the tenant's consumers obsolete. Revoking its keys is not
    /// enough, because JWTs and forward credentials cannot be revoked.
    pub(crate) async fn erase_consumers(&self, tenant: &Tenant) -> scrollgate_log::Result<()> {
        let Some(tracker) = &self.consumers else { return Ok(()) };
        // A deployment that cannot use the topic must still be able to erase tenants.
        if tracker.open_index().await.is_err() {
            return Ok(());
        }
        let erasure = ConsumerRecord { time: Timestamp::now(), state: State::Erased };
        tracker.append(&RecordKey::erasure(tenant), Some(&erasure)).await
    }

    /// Saves the consumers' latest positions. Call this at shutdown, after the last response.
    pub async fn save_consumers(&self) {
        if let Some(tracker) = &self.consumers {
            let save = async { tracker.saver.lock().await.save(tracker).await };
            let _ = timeout(FINAL_SAVE_TIMEOUT, save).await;
        }
    }
}
