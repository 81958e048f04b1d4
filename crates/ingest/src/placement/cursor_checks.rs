//! Checks a repair's `since` cursor. That needs a copy of the feed's lane, so a worker without one asks
//! the others through the workers topic.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use scrollgate_control::Control;
use scrollgate_log::{
    Log, NotCaughtUp, ReadBarrier, Topic,
    format::{CursorQuery, CursorVerdict, WorkerMessage},
};
use scrollgate_protocol::{Cursor, Feed, limits};
use scrollgate_services::Services;
use scrollgate_view::{Error, FeedId, Snapshot, View};
use scrollgate_web::Problem;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

/// The most queries that a worker answers at once. It ignores further ones, whose requests get 503.
const MAX_OPEN_ANSWERS: usize = 1_000;

pub struct CursorChecks {
    log: Arc<dyn Log>,
    view: Arc<View>,
    control: Arc<Control>,
    /// Whether this worker uses the workers topic.
    pub(super) can_ask: AtomicBool,
    /// The queries whose requests are waiting, or were cancelled since the last query.
    waiting: Mutex<HashMap<u64, oneshot::Sender<CursorVerdict>>>,
    answer_permits: Arc<Semaphore>,
}

/// Returns whether `since` is still a valid cursor of the feed, according to this node's own view.
pub async fn is_valid_in_view(
    view: &View,
    control: &Control,
    since: Cursor,
    id: &FeedId,
) -> Result<bool, Problem> {
    view.catch_up(view.lane_of(&id.feed.tenant), ReadBarrier::Probe).await?;
    Ok(view.read(|snapshot| is_valid_in(snapshot, control, since, id))?)
}

fn is_valid_in(
    snapshot: Snapshot,
    control: &Control,
    since: Cursor,
    id: &FeedId,
) -> Result<bool, Error> {
    let (feed, catalog) = (snapshot.feed(id)?, control.catalog());
    let Feed { tenant, collection } = &id.feed;
    Ok(since.is_within(&feed.cursor(since.feed))
        && since.after >= feed.horizon.min_cursor()
        && !snapshot.is_lost(&catalog.lineage, tenant, Some(collection), since.after)?)
}

impl CursorChecks {
    pub(super) fn new(services: &Services) -> Self {
        Self {
            log: Arc::clone(&services.log),
            view: Arc::clone(&services.view),
            control: Arc::clone(&services.control),
            can_ask: AtomicBool::new(false),
            waiting: Mutex::default(),
            answer_permits: Semaphore::new(MAX_OPEN_ANSWERS).into(),
        }
    }

    /// Returns whether `since` is still a valid cursor of the feed. Fails if no worker can tell in time.
    pub async fn is_valid(&self, since: Cursor, id: &FeedId) -> Result<bool, Problem> {
        let lane = self.view.lane_of(&id.feed.tenant);
        if !self.can_ask.load(Relaxed) || self.view.established().contains(&lane) {
            return is_valid_in_view(&self.view, &self.control, since, id).await;
        }
        let query = CursorQuery {
            id: rand::random(),
            tenant: id.feed.tenant.clone(),
            collection: id.feed.collection.clone(),
            incarnation: id.incarnation,
            cursor: since.to_string(),
        };
        let (sender, answer) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, sender| !sender.is_closed());
            waiting.insert(query.id, sender);
        }
        let record = WorkerMessage::CursorQuery(query).to_record();
        self.log.append(&Topic::Workers.partition(0), record).await?;
        match timeout(limits::FRESHNESS_WAIT, answer).await {
            Ok(Ok(CursorVerdict::Valid)) => Ok(true),
            Ok(Ok(CursorVerdict::Expired)) => Ok(false),
            Ok(Ok(CursorVerdict::Damaged)) => Err(Error::Damaged.into()),
            _ => Err(NotCaughtUp("no worker could check `since` within 5 s").into()),
        }
    }

    pub(super) fn receive_answer(&self, query: u64, verdict: CursorVerdict) {
        if let Some(sender) = self.waiting.lock().remove(&query) {
            let _ = sender.send(verdict);
        }
    }

    /// Answers the query in a new task, if this worker has a copy of its lane.
    pub(super) fn answer(&self, query: CursorQuery) {
        let CursorQuery { id: query, tenant, collection, incarnation, cursor } = query;
        let lane = self.view.lane_of(&tenant);
        let permit = Arc::clone(&self.answer_permits).try_acquire_owned();
        let (Ok(since), Ok(permit)) = (cursor.parse(), permit) else { return };
        if !self.view.copies().contains_key(&lane) {
            return;
        }
        let id = FeedId { feed: Feed { tenant, collection }, incarnation };
        let (log, view) = (Arc::clone(&self.log), Arc::clone(&self.view));
        let control = Arc::clone(&self.control);
        tokio::spawn(async move {
            let _permit = permit;
            // The barrier begins after the request did, so the answer is as fresh as a local one.
            view.catch_up(lane, ReadBarrier::Probe).await.ok()?;
            let verdict = match view.read(|snapshot| is_valid_in(snapshot, &control, since, &id)) {
                Ok(true) => CursorVerdict::Valid,
                Ok(false) => CursorVerdict::Expired,
                Err(Error::Damaged | Error::Truncated(_)) => CursorVerdict::Damaged,
                Err(_) => return None,
            };
            let record = WorkerMessage::CursorAnswer { query, verdict }.to_record();
            log.append(&Topic::Workers.partition(0), record).await.ok()
        });
    }
}
