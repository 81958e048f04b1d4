//! The intake, which validates changes and appends them to the inbox.
//!
//! The intake does the expensive work on a change: parsing, validating and hashing it. That work can
//! run on any node, and leaves the lane's single writer with only the decision.
//!
//! [`route`] handles a request in these steps:
//!
//! 1. Receive and decompress the body ([`upload`]), within the node's memory limits ([`memory`]).
//! 2. Parse and validate all the changes, and encode them as batches for their lanes.
//! 3. Wait until the lanes' backlogs have capacity ([`backlog`]), and append the batches.
//! 4. Wait for the outcomes from the writers ([`receipts`]), and answer ([`response`]).

mod backlog;
mod erasure_events;
mod memory;
mod receipts;
mod response;
mod route;
mod schema;
mod upload;
mod validation;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::try_join_all;
use scrollgate_log::{
    Lane, Result,
    format::{ChangeOutcome, QueuedChange},
};
use scrollgate_protocol::{body::Defaults, limits};
use scrollgate_runtime::TaskGroup;
use scrollgate_services::{EncodedBatch, Services};
use scrollgate_web::{Code, Problem};
use tokio::{sync::OnceCell, time::timeout};

use crate::metrics::METRICS;
use backlog::{BacklogLimiter, BacklogPermit};
use memory::MemoryPools;
use receipts::{PendingReceipt, ReceiptDispatcher};
pub use route::{admin_routes, routes};

/// The state that all ingest requests of one process share.
pub struct Intake {
    services: Services,
    /// Started on first use. A gateway seldom receives changes, and does not read the receipts topic
    /// until it does.
    receipts: OnceCell<ReceiptDispatcher>,
    tasks: TaskGroup,
    backlog: BacklogLimiter,
    /// Limits the memory for request bodies.
    body_memory: MemoryPools,
    /// Limits the memory for parsed changes and encoded batches.
    change_memory: MemoryPools,
}

/// A request whose batches are all durable in the inbox, but may not have been decided yet.
struct AcceptedRequest {
    change_count: usize,
    batches: Vec<AppendedBatch>,
}

/// A batch that is durable in the inbox.
struct AppendedBatch {
    /// For each change in the batch, its index in the request.
    indexes: Vec<usize>,
    receipt: PendingReceipt,
}

impl Intake {
    pub fn new(services: Services, tasks: &TaskGroup) -> Arc<Self> {
        Arc::new(Self {
            backlog: BacklogLimiter::new(&services.view),
            services,
            receipts: OnceCell::new(),
            tasks: tasks.clone(),
            body_memory: MemoryPools::for_bodies(),
            change_memory: MemoryPools::for_changes(),
        })
    }

    /// Returns the receipt dispatcher, and starts it if this is its first use.
    pub(crate) async fn receipts(&self) -> Result<&ReceiptDispatcher> {
        self.receipts
            .get_or_try_init(|| ReceiptDispatcher::start(&self.services.log, &self.tasks))
            .await
    }

    /// Parses and validates changes by the rules of `/ingest`, without writing them. The error
    /// describes the first invalid change. The caller applies the schemas, once it has selected the
    /// fields to publish.
    pub fn parse_changes(
        &self,
        text: &[u8],
        defaults: &Defaults,
    ) -> Result<Vec<QueuedChange>, String> {
        let changes = route::parse_body(text, defaults, &self.services.control.catalog())
            .map_err(|mut invalid| invalid.remove(0).detail)?;
        if changes.iter().any(|queued| queued.erase) && self.services.control.level() < 2 {
            return Err("`erase` needs format level 2; run `scrollgate upgrade`".into());
        }
        Ok(changes)
    }

    /// Appends a request's batches to the inbox, concurrently for different lanes.
    ///
    /// Nothing is written until the first batch of every lane has a backlog permit, so a request that
    /// is refused with 429 has had no effect.
    async fn accept(
        &self,
        batches_by_lane: BTreeMap<Lane, Vec<EncodedBatch>>,
    ) -> Result<AcceptedRequest, Problem> {
        // Acquire in lane order, so that two requests cannot deadlock on each other's permits.
        let acquire_permits = async {
            let mut permits = Vec::new();
            for (&lane, batches) in &batches_by_lane {
                permits.push(self.backlog.acquire(lane, &batches[0]).await);
            }
            permits
        };
        let permits = timeout(backlog::PERMIT_TIMEOUT, acquire_permits).await.map_err(|_| {
            Code::RateLimited
                .because("too many accepted changes are waiting to be decided; nothing was written")
        })?;
        let appends = batches_by_lane
            .into_iter()
            .zip(permits)
            .map(|((lane, batches), permit)| self.append(lane, batches, permit));
        let batches: Vec<_> = try_join_all(appends).await?.into_iter().flatten().collect();
        let change_count = batches.iter().map(|batch| batch.indexes.len()).sum();
        Ok(AcceptedRequest { change_count, batches })
    }

    /// Appends one lane's batches one at a time, and stops at the first error. A batch that was written
    /// after a failed one would apply its changes out of order.
    async fn append(
        &self,
        lane: Lane,
        batches: Vec<EncodedBatch>,
        first_permit: BacklogPermit,
    ) -> Result<Vec<AppendedBatch>> {
        let mut appended = Vec::new();
        let mut permit = Some(first_permit);
        let mut wait_for_permits = true;
        for batch in batches {
            if permit.is_none() && wait_for_permits {
                let acquire = self.backlog.acquire(lane, &batch);
                permit = timeout(backlog::PERMIT_TIMEOUT, acquire).await.ok();
                // After a timeout, write the remaining batches without permits. The request cannot be
                // refused once part of it is written, and waiting does not help a stalled writer.
                wait_for_permits = permit.is_some();
            }
            let EncodedBatch { id, record, indexes, .. } = batch;
            let receipt = self.receipts().await?.register(id);
            let offset = self.services.inbox.append(record).await?;
            if let Some(permit) = permit.take() {
                self.backlog.release_when_decided(lane, offset, permit);
            }
            METRICS.accepted.inc_by(indexes.len() as u64);
            appended.push(AppendedBatch { indexes, receipt });
        }
        Ok(appended)
    }
}

impl AcceptedRequest {
    /// Waits for all the receipts, and returns each change's outcome in the order of the request.
    /// Returns `None` if they do not arrive within [`limits::OUTCOME_WAIT`].
    async fn outcomes(self) -> Option<Vec<ChangeOutcome>> {
        let collect = async {
            // `Applied` is a placeholder. Every index belongs to one batch, which overwrites it.
            let mut outcomes = vec![ChangeOutcome::Applied; self.change_count];
            for AppendedBatch { indexes, receipt } in self.batches {
                for (index, outcome) in indexes.into_iter().zip(receipt.outcomes().await?) {
                    outcomes[index] = outcome;
                }
            }
            Some(outcomes)
        };
        timeout(limits::OUTCOME_WAIT, collect).await.ok().flatten()
    }
}
