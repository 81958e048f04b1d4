//! The intake: it does the costly work on a change, so that the lane's one writer only decides.

mod answer;
mod receipts;
mod route;
mod upload;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::try_join_all;
use scrollgate_log::{
    Background, Lane, Record, Result, Topic,
    format::{Batch, BatchId, Mode, Outcome, Queued},
};
use scrollgate_protocol::limits::{self, MIB};
use scrollgate_web::Tokens;
use tokio::sync::Semaphore;

use crate::{Services, metrics::METRICS};
use receipts::{Expected, Receipts};
pub use route::routes;

/// A request within both is one batch for each lane, and so is never split by a checkpoint.
const BATCH_CHANGES: usize = 1_000;
const BATCH_BYTES: usize = 4 * MIB;

pub struct Intake {
    services: Services,
    tokens: Arc<Tokens>,
    receipts: Receipts,
    large_bodies: Arc<Semaphore>,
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
    /// Each change's place in the request.
    indexes: Vec<usize>,
}

/// Batches that are durable, and whose receipts may still come.
struct Accepted {
    changes: usize,
    receipts: Vec<(Vec<usize>, Expected)>,
}

impl Intake {
    pub(crate) async fn start(
        services: Services,
        tokens: Arc<Tokens>,
        background: &Background,
    ) -> Result<Self> {
        let receipts = Receipts::start(&services.log, background).await?;
        Ok(Self {
            services,
            tokens,
            receipts,
            large_bodies: Semaphore::new(upload::LARGE_BODIES).into(),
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

    async fn accept(&self, lanes: BTreeMap<Lane, Vec<Packed>>) -> Result<Accepted> {
        let each_lane = lanes.into_iter().map(|(lane, batches)| async move {
            let mut receipts = Vec::new();
            // One at a time: a batch that followed a failed one would apply out of order.
            for Packed { id, record, indexes } in batches {
                let receipt = self.receipts.expect(id);
                self.services.log.append(&Topic::Inbox.partition(lane), record).await?;
                METRICS.accepted.inc_by(indexes.len() as u64);
                receipts.push((indexes, receipt));
            }
            Ok::<_, scrollgate_log::Error>(receipts)
        });
        let receipts: Vec<_> = try_join_all(each_lane).await?.into_iter().flatten().collect();
        Ok(Accepted { changes: receipts.iter().map(|(indexes, _)| indexes.len()).sum(), receipts })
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
            packed.push(Packed { id: batch.id, record: batch.to_record(), indexes });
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
        tokio::time::timeout(limits::OUTCOME_WAIT, all).await.ok().flatten()
    }
}
