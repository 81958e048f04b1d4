//! Snapshots: copies of lanes in an object store, from which a node with an empty disk starts.
//!
//! A loaded snapshot is treated like a cache that the node kept during a restart. The view reads the rest
//! of the lane from the log, and serves nothing until it has caught up. The log therefore remains the only
//! source of truth, and without a usable snapshot a node reads the whole lane from it.
//!
//! - `format` defines the files and their names. The rows inside them are the view's business.
//! - `inventory` decides from a listing which snapshots are usable, due or obsolete. It does no I/O.
//! - `loader` finds a lane's newest usable snapshot, and passes its rows to the view.
//! - `history` checks that the log has not been restored since a snapshot was saved.
//! - `saver` copies a lane to the local disk, and uploads it from there.
//! - `cleaner` removes old snapshots and abandoned uploads, and sets the metrics.
//!
//! # Threads and tasks
//!
//! The saver has a thread. The cleaner is a task of its own, so that a slow upload cannot delay a
//! removal. Each lane that is waiting for its snapshot has a task.
//!
//! # Invariants
//!
//! - No failure of the store stops the process.
//! - A snapshot's manifest is written last and removed first, and holds a checksum of every part. The
//!   view receives only verified parts.
//! - A snapshot has every change that was committed before the time in its name.

mod cleaner;
mod format;
mod history;
mod inventory;
mod loader;
mod metrics;
mod saver;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use scrollgate_bucket::Bucket;
use scrollgate_control::Control;
use scrollgate_log::{Lane, Log};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;
use scrollgate_view::{CopySource, View};

use format::Name;
use inventory::Inventory;
pub use metrics::register_metrics;

/// The limits of the time between two looks at the store, which is otherwise a tenth of the interval.
const MIN_CHECK_PERIOD: Duration = Duration::from_millis(100);
const MAX_CHECK_PERIOD: Duration = Duration::from_mins(1);

/// When snapshots are saved and removed.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    /// The age of a lane's newest snapshot at which the next one is saved.
    pub interval: Duration,
    /// The age at which a snapshot is removed, even if there is no newer one.
    pub retention: Duration,
}

impl Schedule {
    /// Returns how long to wait before the next look at the store. The time is random, so that nodes
    /// rarely decide to save the same lane at the same moment.
    fn next_check(&self) -> Duration {
        let period = (self.interval / 10).clamp(MIN_CHECK_PERIOD, MAX_CHECK_PERIOD);
        period.mul_f64(rand::random_range(0.5..1.0))
    }
}

/// What a node knows of one lane's snapshots, from its last listing of the store.
pub struct LaneSnapshots {
    /// The age of the newest snapshot for this kind of node.
    pub age: Option<Duration>,
    /// Whether this node could save the lane, and yet it has no snapshot from the last two intervals.
    pub is_overdue: bool,
}

/// A node's access to the snapshots of its deployment.
pub struct Snapshots {
    bucket: Bucket,
    schedule: Schedule,
    /// For each lane, the time of the newest snapshot that this node found to be unusable. The saver does
    /// not wait for the interval to pass before it replaces that one.
    rejected: Mutex<BTreeMap<Lane, Timestamp>>,
    /// For each lane, the time of the newest snapshot in the cleaner's last listing, or of one that this node
    /// has saved since.
    newest: Mutex<BTreeMap<Lane, Timestamp>>,
}

impl Snapshots {
    pub fn new(bucket: Bucket, schedule: Schedule) -> Arc<Self> {
        Arc::new(Self { bucket, schedule, rejected: Mutex::default(), newest: Mutex::default() })
    }

    /// Returns the source from which a view loads the lanes that it has no copy of.
    pub fn loader(
        self: &Arc<Self>,
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        tasks: &TaskGroup,
    ) -> Arc<dyn CopySource> {
        Arc::new(loader::Loader::new(self, log, control, tasks))
    }

    /// Starts to save the view's lanes, and to remove old snapshots. A lane's copy is kept in a nameless
    /// file in `spool_directory` during its upload.
    pub fn start(self: &Arc<Self>, view: &Arc<View>, spool_directory: PathBuf, tasks: &TaskGroup) {
        tasks.spawn("snapshot cleaner", cleaner::run(Arc::clone(self), Arc::clone(view)));
        let saver =
            saver::Saver { snapshots: Arc::clone(self), view: Arc::clone(view), spool_directory };
        tasks.spawn_thread("snapshot saver", move |tasks| saver.run(tasks));
    }

    /// Describes the lane's snapshots, without asking the store.
    pub fn of_lane(&self, view: &View, lane: Lane) -> LaneSnapshots {
        let age = self.newest.lock().get(&lane).map(|&time| Timestamp::now().since(time));
        let is_old = age.is_none_or(|age| age > 2 * self.schedule.interval);
        LaneSnapshots { age, is_overdue: is_old && view.copyable_as_of(lane).is_some() }
    }

    /// Lists the store.
    async fn inventory(&self) -> scrollgate_bucket::Result<Inventory> {
        let listing = self.bucket.list().await.inspect_err(|_| metrics::count_failure("list"))?;
        Ok(Inventory::new(&listing, self.schedule, Timestamp::now()))
    }

    /// Returns the time of the lane's newest snapshot that this node has found to be unusable.
    fn rejected_up_to(&self, lane: Lane) -> Option<Timestamp> {
        self.rejected.lock().get(&lane).copied()
    }

    /// Removes a snapshot, or the parts of an unfinished one.
    async fn remove(&self, name: &Name) -> scrollgate_bucket::Result<()> {
        self.bucket.delete(&name.manifest()).await?;
        self.bucket.delete_directory(&name.to_string()).await
    }
}
