//! The view: a local copy of every feed, from which gateways serve and writers decide.
//!
//! One thread follows the log into it. A lane is *settled* while its copy stands exactly at one of
//! its writer's positions, and can only be read then.

mod follower;
mod lane;
pub mod manual;
mod mender;
mod metrics;
mod strand;
mod survey;
mod tables;
mod traced;
pub mod walk;
mod watchers;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use scrollgate_control::Control;
use scrollgate_log::{
    Background, Freshness, Lane, Log, News, NotFresh, Offset, Proof, Topic,
    format::{Batch, BatchId, Mode, Position},
    in_time,
};
use scrollgate_protocol::{CollectionName, Feed, Tenant, limits};
use scrollgate_store::Store;
use tokio::sync::watch;

pub use tables::{Evidence, FeedId, FeedState, LaneState, Latest, Snapshot, Tip};
pub use watchers::FeedWatch;
use watchers::Watchers;

/// The view is not ready once no lane has been confirmed for this long.
const OUT_OF_TOUCH: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this node is catching up with the log, or cannot reach it")]
    Unsettled,
    #[error("this feed's data disagrees with what its writer recorded, so it is withheld")]
    Damaged,
    #[error(transparent)]
    Store(#[from] scrollgate_store::Error),
}

/// Writers need each id's latest state. Only gateways need the lines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    States,
    Lines,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    /// The last position that was applied.
    pub position: Option<Arc<Position>>,
    /// Every position below this offset has been applied.
    pub applied_to: Offset,
    pub settled: bool,
    /// The copy has all that the log had at this time.
    pub confirmed_at: Option<Instant>,
    /// Confirmed, with nothing read that is not applied. Without a position that names all of its
    /// records, a lane is drained but not settled.
    pub drained: bool,
    /// The partitions that end before the record that the position names, and how far each is read.
    pub short: BTreeMap<CollectionName, Offset>,
    /// The number of feeds that disagree with their writer even after a rebuild.
    pub quarantined: usize,
}

impl Status {
    /// The offset of the last inbox record that was decided.
    pub fn last_decided(&self) -> Option<Offset> {
        Some(self.position.as_ref()?.inbox?.offset)
    }
}

/// What both roles work with. A process has one of each.
#[derive(Clone)]
pub struct Services {
    pub log: Arc<dyn Log>,
    pub control: Arc<Control>,
    pub view: Arc<View>,
    /// How often to look for what has expired.
    pub retention_interval: Duration,
}

impl Services {
    /// Waits until all that the followed lanes' inbox holds now has been decided, and is in the view.
    pub async fn await_inbox(&self) -> scrollgate_log::Result<()> {
        let lane = async |lane| {
            // The inbox can end in a transaction's marker, so an empty batch shows where it stands.
            let (id, mode) = (BatchId(rand::random()), Mode::Versioned);
            let empty =
                Batch { id, mode, wants_receipt: false, traceparent: None, changes: Vec::new() };
            let offset = self.log.append(&Topic::Inbox.partition(lane), empty.to_record()).await?;
            let decided =
                self.view.wait_for(lane, |it| it.settled && it.last_decided() >= Some(offset));
            let late = |_| {
                scrollgate_log::Error::unavailable(
                    "wait for the inbox",
                    format!("lane {lane} is not deciding changes"),
                )
            };
            tokio::time::timeout(limits::OUTCOME_WAIT, decided).await.map(drop).map_err(late)
        };
        futures_util::future::try_join_all(self.view.followed.iter().copied().map(lane))
            .await
            .map(drop)
    }
}

pub struct View {
    store: Store,
    followed: Vec<Lane>,
    lanes: Vec<(Freshness, watch::Sender<Status>)>,
    watchers: Arc<Watchers>,
    moves: News<Feed, Option<String>>,
    survey_wanted: AtomicBool,
    is_corrupt: AtomicBool,
}

impl View {
    pub fn start(
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        directory: &Path,
        (keep, followed): (Keep, Vec<Lane>),
        prune_every: Duration,
        background: &Background,
    ) -> scrollgate_log::Result<Arc<Self>> {
        let identity =
            format!("{} {} {} {keep:?} {followed:?}", tables::LAYOUT, log.id(), log.lanes());
        let lanes = Topic::Positions.partitions(log.lanes()).into_iter();
        let lane =
            |positions| (Freshness::new(Arc::clone(log), positions), watch::Sender::default());
        let view = Arc::new(Self {
            store: Store::cache(directory, &identity)?,
            followed,
            lanes: lanes.map(lane).collect(),
            watchers: Arc::default(),
            moves: News::default(),
            survey_wanted: AtomicBool::new(false),
            is_corrupt: AtomicBool::new(false),
        });
        let follower = follower::Follower::new(&view, log, control, keep, prune_every)?;
        background.thread("view", move |background| follower.run(background));
        Ok(view)
    }

    pub fn lanes(&self) -> Lane {
        self.lanes.len() as Lane
    }

    /// In order. No other lane is ever settled.
    pub fn followed(&self) -> &[Lane] {
        &self.followed
    }

    pub fn lane_of(&self, tenant: &Tenant) -> Lane {
        scrollgate_log::lane_of(tenant, self.lanes())
    }

    pub fn status(&self, lane: Lane) -> watch::Receiver<Status> {
        self.lanes[lane as usize].1.subscribe()
    }

    /// Whether every followed lane can be read, and the log is in reach.
    pub fn is_ready(&self) -> bool {
        let statuses = || self.followed.iter().map(|&lane| self.lanes[lane as usize].1.borrow());
        let is_recent = |at: Instant| at.elapsed() < OUT_OF_TOUCH;
        statuses().all(|status| status.settled)
            && statuses().any(|status| status.confirmed_at.is_some_and(is_recent))
    }

    /// Runs `read` on the view as it is now. `read` must not wait for anything.
    pub fn read<T>(&self, read: impl FnOnce(Snapshot) -> Result<T, Error>) -> Result<T, Error> {
        self.store.read(|rows| read(Snapshot::new(rows, self.lanes()))).inspect_err(|error| {
            if matches!(error, Error::Store(error) if error.is_corruption()) {
                self.is_corrupt.store(true, Ordering::Relaxed);
            }
        })
    }

    /// Waits until the lane is settled, and has every change that was answered with 200 before
    /// this call. Gives up after 5 s.
    pub async fn catch_up(&self, lane: Lane, proof: Proof) -> Result<(), NotFresh> {
        let (freshness, status) = &self.lanes[lane as usize];
        let caught_up = async {
            freshness.catch_up(proof).await?;
            status.subscribe().wait_for(|status| status.settled).await.map(drop).or(Err(NotFresh))
        };
        in_time(caught_up).await
    }

    /// Waits until all that the lane's partitions hold now is applied. Only the lane's writer can
    /// expect that, because nobody else can keep the lane still.
    pub async fn drain(&self, lane: Lane) -> Status {
        let asked_at = Instant::now();
        self.survey_wanted.store(true, Ordering::SeqCst);
        self.wait_for(lane, |status| status.drained && status.confirmed_at > Some(asked_at)).await
    }

    pub async fn wait_for(&self, lane: Lane, wanted: impl FnMut(&Status) -> bool) -> Status {
        let mut status = self.status(lane);
        status.wait_for(wanted).await.expect("the view owns the sender").clone()
    }

    /// The feeds whose head has moved, each with a trace that moved it.
    pub fn moves(&self) -> &News<Feed, Option<String>> {
        &self.moves
    }

    /// Tells when a feed moves, or any of the tenant's. Also when its lane or the collections change.
    pub fn watch(&self, tenant: &Tenant, collection: Option<&CollectionName>) -> FeedWatch {
        self.watchers.watch((tenant.clone(), collection.cloned()))
    }
}
