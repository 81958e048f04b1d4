//! The intake: it does the costly work on a change, so that the lane's one writer only decides.

mod answer;
mod backlog;
mod described;
mod memory;
mod receipts;
mod route;
mod upload;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::try_join_all;
use scrollgate_log::{
    Background, Lane, Partition, Record, Result, Topic,
    format::{Batch, BatchId, Mode, Outcome, Queued},
};
use scrollgate_protocol::{
    body::Defaults,
    limits::{self, MIB},
};
use scrollgate_web::{Code, Problem, Tokens};
use tokio::{sync::OnceCell, time::timeout};

use crate::{Services, metrics::METRICS};
use backlog::{Backlog, Load, Room};
use memory::Pools;
use receipts::{Expected, Receipts};
pub use route::{admin_routes, routes};

/// A request within both is one batch for each lane, and so is never split by a checkpoint.
const BATCH_CHANGES: usize = 1_000;
const BATCH_BYTES: usize = 4 * MIB;

pub struct Intake {
    services: Services,
    tokens: Arc<Tokens>,
    /// A gateway seldom takes changes, and reads the receipts only from the first time on.
    receipts: OnceCell<Receipts>,
    background: Background,
    backlog: Backlog,
    bodies: Pools,
    changes: Pools,
}

/// How a request's changes are to be treated.
#[derive(Clone)]
struct Handling {
    mode: Mode,
    wants_outcomes: bool,
    traceparent: Option<String>,
}

/// A batch that is ready for the inbox.
struct Packed {
    id: BatchId,
    record: Record,
    load: Load,
    /// Each change's place in the request.
    indexes: Vec<usize>,
}

/// Batches that are durable, and whose receipts may still come.
struct Accepted {
    changes: usize,
    receipts: Vec<(Vec<usize>, Expected)>,
}

impl Intake {
    pub fn new(services: Services, tokens: Arc<Tokens>, background: &Background) -> Arc<Self> {
        Arc::new(Self {
            backlog: Backlog::new(&services.view),
            services,
            tokens,
            receipts: OnceCell::new(),
            background: background.clone(),
            bodies: Pools::for_bodies(),
            changes: Pools::for_changes(),
        })
    }

    pub(crate) async fn receipts(&self) -> Result<&Receipts> {
        self.receipts
            .get_or_try_init(|| Receipts::start(&self.services.log, &self.background))
            .await
    }

    /// Validates changes as `/ingest` would, or says what is wrong with the first bad one.
    pub fn read(&self, text: &[u8], defaults: &Defaults) -> Result<Vec<Queued>, String> {
        route::read(text, defaults, &self.services.control.collections())
            .map_err(|mut bad| bad.remove(0).detail)
    }

    /// The inbox's records for these changes, for a caller that commits them itself.
    pub fn records(&self, changes: Vec<Queued>) -> impl Iterator<Item = (Partition, Record)> {
        let lanes = self.pack(
            changes,
            &Handling { mode: Mode::Versioned, wants_outcomes: false, traceparent: None },
        );
        lanes.into_iter().flat_map(|(lane, all)| {
            all.into_iter().map(move |it| (Topic::Inbox.partition(lane), it.record))
        })
    }

    /// Sorts the changes into batches by lane, and keeps their order within each.
    fn pack(&self, changes: Vec<Queued>, handling: &Handling) -> BTreeMap<Lane, Vec<Packed>> {
        let mut lanes = BTreeMap::<Lane, Vec<_>>::new();
        for (index, queued) in changes.into_iter().enumerate() {
            let lane = self.services.view.lane_of(&queued.change.feed.tenant);
            lanes.entry(lane).or_default().push((index, queued));
        }
        lanes.into_iter().map(|(lane, changes)| (lane, handling.pack(changes))).collect()
    }

    async fn accept(&self, lanes: BTreeMap<Lane, Vec<Packed>>) -> Result<Accepted, Problem> {
        // In the order of the lanes, so that no two requests wait for each other's room.
        let admit = async {
            let mut rooms = Vec::new();
            for (&lane, batches) in &lanes {
                rooms.push(self.backlog.room(lane, &batches[0].load).await);
            }
            rooms
        };
        let rooms = timeout(backlog::LONGEST_WAIT, admit).await.map_err(|_| {
            Code::RateLimited
                .because("the writers are too far behind to take more; nothing was written")
        })?;
        let lanes = lanes.into_iter().zip(rooms);
        let each = lanes.map(|((lane, batches), room)| self.append(lane, batches, room));
        let receipts: Vec<_> = try_join_all(each).await?.into_iter().flatten().collect();
        Ok(Accepted { changes: receipts.iter().map(|(indexes, _)| indexes.len()).sum(), receipts })
    }

    /// One batch at a time: one that followed a failed one would apply out of order.
    async fn append(
        &self,
        lane: Lane,
        batches: Vec<Packed>,
        first: Room,
    ) -> Result<Vec<(Vec<usize>, Expected)>> {
        let (mut receipts, mut room, mut is_paced) = (Vec::new(), Some(first), true);
        for Packed { id, record, load, indexes } in batches {
            if room.is_none() && is_paced {
                room = timeout(backlog::LONGEST_WAIT, self.backlog.room(lane, &load)).await.ok();
                // It is too late to refuse, and a writer that stands still gains nothing from a wait.
                is_paced = room.is_some();
            }
            let receipt = self.receipts().await?.expect(id);
            let offset = self.services.log.append(&Topic::Inbox.partition(lane), record).await?;
            if let Some(room) = room.take() {
                self.backlog.free_once_decided(lane, offset, room);
            }
            METRICS.accepted.inc_by(indexes.len() as u64);
            receipts.push((indexes, receipt));
        }
        Ok(receipts)
    }
}

impl Handling {
    fn pack(&self, changes: Vec<(usize, Queued)>) -> Vec<Packed> {
        let mut changes = changes.into_iter().peekable();
        let mut packed = Vec::new();
        while changes.peek().is_some() {
            let mut bytes = 0;
            let mut fits = |(_, queued): &(usize, Queued)| {
                let is_first = bytes == 0;
                bytes += queued.size();
                is_first || bytes <= BATCH_BYTES
            };
            let taken = std::iter::from_fn(|| changes.next_if(&mut fits)).take(BATCH_CHANGES);
            let (indexes, changes) = taken.unzip();
            let batch = Batch {
                id: BatchId(rand::random()),
                mode: self.mode,
                wants_receipt: self.wants_outcomes,
                traceparent: self.traceparent.clone(),
                changes,
            };
            let (record, tenant) = (batch.to_record(), batch.changes[0].change.feed.tenant.clone());
            let load = Load { tenant, changes: batch.changes.len(), bytes: record.size() };
            packed.push(Packed { id: batch.id, record, load, indexes });
        }
        packed
    }
}

impl Accepted {
    /// Each change's outcome, in the request's order, unless some take too long.
    async fn outcomes(self) -> Option<Vec<Outcome>> {
        let all = async {
            let mut outcomes = vec![Outcome::Applied; self.changes];
            for (indexes, receipt) in self.receipts {
                for (index, outcome) in indexes.into_iter().zip(receipt.outcomes().await?) {
                    outcomes[index] = outcome;
                }
            }
            Some(outcomes)
        };
        timeout(limits::OUTCOME_WAIT, all).await.ok().flatten()
    }
}
