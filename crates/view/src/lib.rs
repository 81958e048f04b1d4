//! The view: a node's local copy of the feeds, kept in LMDB. Gateways serve pages and streams from
//! it, and lane writers look up stored versions in it. The view is a cache, and can always be
//! rebuilt from the log.
//!
//! # Main types
//!
//! - [`View`] is the handle that the rest of the process shares.
//! - [`Snapshot`] is a consistent read of the view at one instant.
//! - [`LaneStatus`] reports how much of a lane has been applied, and whether it can be read.
//! - [`scan::FeedScan`] decides which lines a reader receives, and when a cursor is refused.
//! - [`CopySource`] supplies the lanes that [`View::copy_lane`] has copied on other nodes.
//!
//! # How a record reaches a reader
//!
//! 1. The thread in `follower` reads the feed topics and the `positions` topic, which holds the
//!    commit records. It keeps its state for each lane in a `followed_lane`.
//! 2. The lane's `assembler` buffers the records until their whole transaction has been read. Its
//!    documentation describes the states of a lane, and is the best place to start reading.
//! 3. `tables` stores the records, and checks each feed against its writer's checksum. `rebuilder`
//!    reads a feed from the log again if the check fails.
//! 4. `watchers` wakes the streams that wait for the feed, and [`scan`] reads the new lines.
//!
//! # Threads and tasks
//!
//! [`View::start`] spawns one thread, the follower, which is the only code that writes to the store.
//! The follower spawns a short tokio task for each watermark poll (see `watermarks`). Any thread may
//! read.
//!
//! # Invariants
//!
//! - A lane is *settled* while the view holds exactly the result of a whole number of the lane's
//!   transactions. [`Snapshot::lane`] and [`Snapshot::feed`] fail for a lane that is not settled.
//! - Whether a lane is settled is stored in the same LMDB transaction as its records, so the answer
//!   is always correct for the snapshot that it is read from.
//! - An update is stored before it is announced, so a task that is woken can read the update.
//! - A cache that has changes which the log has lost is discarded before the lane settles.
//! - A feed whose objects do not add up to its writer's checksum is not served. The view never
//!   adjusts a count or a checksum to make it agree.

mod assembler;
mod buffer;
mod checks;
mod copy;
mod error;
mod followed_lane;
mod follower;
mod metrics;
mod rebuilder;
mod records;
pub mod scan;
mod selection;
mod spans;
mod status;
mod tables;
mod watchers;
mod watermarks;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use scrollgate_control::Control;
use scrollgate_log::{
    FreshnessTracker, Lane, Log, NotCaughtUp, ReadBarrier, Topic, with_freshness_timeout,
};
use scrollgate_protocol::{CollectionName, Tenant, limits};
use scrollgate_runtime::{CoalescingQueue, PlantedBug, TaskGroup};
use scrollgate_store::Store;
use tokio::sync::watch;

pub use checks::RecordLoss;
pub use copy::{CopyError, CopyEvent, CopyPosition, CopySource};
pub use error::Error;
pub use records::{ChangedFeed, FeedId, PartitionHead};
pub use selection::LaneSelection;
use selection::SharedSelection;
use status::PublishedLane;
pub use status::{LaneStatus, Truncation};
pub use tables::{
    FeedState, LaneState, LatestChange, MismatchReport, Snapshot, SupersededFilter, ViewContents,
};
pub use watchers::FeedWatch;
use watchers::Watchers;

/// The view is ready only if at least one lane was confirmed to be up to date within this time.
const READY_CONFIRMATION_AGE: Duration = Duration::from_secs(10);

/// The view's fixed work for each record, expressed as bytes and added to the record's size.
pub const RECORD_COST_BYTES: usize = 512;

/// The shared handle to a node's view. It reads the store, and waits for the follower's progress.
pub struct View {
    store: Store,
    /// The lanes that this node always copies, in ascending order.
    followed: Vec<Lane>,
    selection: SharedSelection,
    /// See [`Self::copy_kind`].
    copy_kind: String,
    /// The progress of every lane of the log, followed or not. The index is the lane's number.
    lanes: Vec<PublishedLane>,
    watchers: Arc<Watchers>,
    changed_feeds: CoalescingQueue<ChangedFeed, Option<String>>,
    /// Set by [`Self::drain`] to make the follower start its next watermark poll early.
    watermark_poll_requested: AtomicBool,
    /// Has a receiver for each call of [`Self::drain`] that is in progress.
    drains: watch::Sender<()>,
    /// Set when a read finds that the store is corrupt. The follower then stops with an error.
    is_corrupt: AtomicBool,
    /// See [`Self::read_bytes`].
    read_bytes: AtomicU64,
}

impl View {
    /// Opens the view in `directory`, and starts the follower thread.
    ///
    /// `selection` says which lanes to copy. `prune_interval` is how often the
    /// view removes superseded lines that are older than their collection's `history`.
    pub fn start(
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        directory: &Path,
        (contents, selection): (ViewContents, LaneSelection),
        prune_interval: Duration,
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<Arc<Self>> {
        // A worker's cache may have any lane.
        let followed =
            if selection.is_worker { (0..log.lanes()).collect() } else { selection.fixed.clone() };
        let copy_kind = format!(
            "{} {} {} {} {contents:?}",
            tables::LAYOUT_VERSION,
            log.id(),
            log.revision(),
            log.lanes()
        );
        // The store discards a cache that was written with a different identity.
        let identity = format!("{copy_kind} {followed:?}");
        let commit_partitions = Topic::Positions.partitions(log.lanes()).into_iter();
        let new_lane = |commit_partition| PublishedLane {
            freshness: FreshnessTracker::new(Arc::clone(log), commit_partition),
            status: watch::Sender::default(),
            last_barrier_at: None.into(),
        };
        let view = Arc::new(Self {
            store: Store::cache(directory, &identity)?,
            selection: SharedSelection::new(&selection, log.lanes()),
            copy_kind,
            followed: selection.fixed,
            lanes: commit_partitions.map(new_lane).collect(),
            watchers: Arc::default(),
            changed_feeds: CoalescingQueue::default(),
            watermark_poll_requested: AtomicBool::new(false),
            drains: watch::Sender::default(),
            is_corrupt: AtomicBool::new(false),
            read_bytes: AtomicU64::new(0),
        });
        let mut follower = follower::Follower::new(&view, log, control, &contents, prune_interval)?;
        tasks.spawn_loop("view", move |tasks| follower.step(tasks));
        Ok(view)
    }

    /// Returns the number of lanes in the log, including those that this node does not follow.
    pub fn lanes(&self) -> Lane {
        self.lanes.len() as Lane
    }

    /// Returns the lanes that this node always copies, in ascending order. Only a worker has
    /// [other copies](Self::copies).
    pub fn followed(&self) -> &[Lane] {
        &self.followed
    }

    pub fn lane_of(&self, tenant: &Tenant) -> Lane {
        scrollgate_log::lane_of(tenant, self.lanes())
    }

    /// Returns the size of all records that the follower has read, plus [`RECORD_COST_BYTES`] for each.
    pub fn read_bytes(&self) -> u64 {
        self.read_bytes.load(Ordering::Relaxed)
    }

    /// Subscribes to a lane's status.
    pub fn status(&self, lane: Lane) -> watch::Receiver<LaneStatus> {
        self.lanes[lane as usize].status.subscribe()
    }

    /// Checks that every [established](Self::established) lane is settled, and that the log was recently
    /// reachable. The error says what the view is waiting for.
    pub fn check_ready(&self) -> Result<(), String> {
        let status_of = |lane: Lane| self.lanes[lane as usize].status.borrow();
        let lanes = self.established();
        let unsettled: Vec<_> =
            lanes.iter().copied().filter(|&lane| !status_of(lane).settled).collect();
        if let Some(lane) = unsettled.iter().find(|&&lane| status_of(lane).drained) {
            return Err(format!(
                "the positions topic lacks the commit record for the last changes of lane {lane}; \
                 this node is waiting for an ingest worker to write it, which it does when it restarts"
            ));
        }
        if !unsettled.is_empty() {
            return Err(format!("{}; it is waiting for the lanes {unsettled:?}", Error::Unsettled));
        }
        let is_recent = |time: Instant| time.elapsed() < READY_CONFIRMATION_AGE;
        if lanes.is_empty()
            || lanes.iter().any(|&lane| status_of(lane).confirmed_at.is_some_and(is_recent))
        {
            return Ok(());
        }
        Err(format!(
            "{}; no request for the log's offsets has succeeded for 10 s",
            Error::Unsettled
        ))
    }

    /// Runs `read` on a snapshot of the view. `read` must not wait for anything, because the store
    /// cannot reuse space while a snapshot is open.
    pub fn read<T>(&self, read: impl FnOnce(Snapshot) -> Result<T, Error>) -> Result<T, Error> {
        let result = self.store.read(|rows| read(Snapshot::new(rows, self.lanes())));
        if matches!(&result, Err(Error::Store(error)) if error.is_corruption()) {
            self.is_corrupt.store(true, Ordering::Relaxed);
        }
        result
    }

    /// The read barrier for a lane. Waits until the lane is settled and contains every change that
    /// was acknowledged before this call. Fails after 5 s.
    ///
    /// `barrier` selects how the node establishes where the lane's commit records end.
    pub async fn catch_up(&self, lane: Lane, barrier: ReadBarrier) -> Result<(), NotCaughtUp> {
        let PublishedLane { freshness, status, last_barrier_at } = &self.lanes[lane as usize];
        let started_at = Instant::now();
        let caught_up = async {
            if !PlantedBug::NoReadBarrier.is_active() {
                freshness.catch_up(barrier).await?;
            }
            status
                .subscribe()
                .wait_for(|status| status.settled)
                .await
                .map(drop)
                .or(Err(NotCaughtUp::TIMED_OUT))
        };
        with_freshness_timeout(caught_up).await?;
        let mut last_barrier_at = last_barrier_at.lock();
        *last_barrier_at = (*last_barrier_at).max(Some(started_at));
        Ok(())
    }

    /// Returns whether the tenant's lane has passed a read barrier that began within
    /// [`limits::READ_LEASE`]. The view then has every erasure that has been acknowledged.
    pub fn has_read_lease(&self, tenant: &Tenant) -> bool {
        let last_barrier_at = *self.lanes[self.lane_of(tenant) as usize].last_barrier_at.lock();
        last_barrier_at.is_some_and(|time| time.elapsed() < limits::READ_LEASE)
    }

    /// Waits until everything that is currently in the lane's partitions has been applied, and
    /// nothing is left in the lane's buffers.
    ///
    /// Only the lane's writer should call this. There is no timeout, and a lane that is being
    /// written to may never be drained.
    pub async fn drain(&self, lane: Lane) -> LaneStatus {
        let _in_progress = self.drains.subscribe();
        let called_at = Instant::now();
        self.watermark_poll_requested.store(true, Ordering::SeqCst);
        self.wait_for(lane, |status| status.drained && status.confirmed_at > Some(called_at)).await
    }

    /// Waits, without a timeout, until the lane's status satisfies `condition`. Returns that status.
    pub async fn wait_for(
        &self,
        lane: Lane,
        condition: impl FnMut(&LaneStatus) -> bool,
    ) -> LaneStatus {
        let mut status = self.status(lane);
        status.wait_for(condition).await.expect("the view owns the sender").clone()
    }

    /// Returns the queue of feeds that have changed, from which hints are sent.
    ///
    /// A feed is queued when its head or its `loading` flag changes, when its collection or projection
    /// finishes loading, and after a rebuild. The value is the `traceparent` of one of the changes, if any of
    /// them was traced.
    pub fn changed_feeds(&self) -> &CoalescingQueue<ChangedFeed, Option<String>> {
        &self.changed_feeds
    }

    /// Subscribes to changes of one feed, or of all the tenant's feeds if `collection` is `None`.
    ///
    /// The watch is also woken when the [`LaneState`] of the tenant's lane or the catalog changes,
    /// because either can change the result of a read.
    pub fn watch(&self, tenant: &Tenant, collection: Option<&CollectionName>) -> FeedWatch {
        self.watchers.watch((tenant.clone(), collection.cloned()))
    }
}
