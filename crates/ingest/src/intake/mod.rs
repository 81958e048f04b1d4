//! The intake, which validates changes and appends them to the inbox.
//!
//! The intake does the expensive work on a change: parsing, validating and hashing it. That work can
//! run on any node, and leaves the lane's single writer with only the decision.
//!
//! [`route`] handles a request in these steps:
//!
//! 1. Receive and decompress the body ([`upload`]), within the node's memory limits ([`memory`]).
//! 2. Parse and validate all the changes, and encode them as batches for their lanes.
//! 3. Wait until the lanes' backlogs have capacity ([`backlog`]), and append the batches, or pass
//!    them [directly](crate::direct) to this process's writers.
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

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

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

use crate::{direct::DirectWrites, metrics::METRICS};
use backlog::{BacklogLimiter, BacklogPermit};
use memory::MemoryPools;
use receipts::PendingReceipt;
pub(crate) use receipts::ReceiptDispatcher;
pub use route::{admin_routes, routes};

/// While this many batches are in progress, a new one waits briefly for others of its lane, so that they
/// share one request to Kafka. At that load it would wait longer than that for its lane's writer anyway.
const LINGER_FROM_BATCHES: usize = 128;

/// The state that all ingest requests of one process share.
pub struct Intake {
    services: Services,
    /// Started on first use. A gateway seldom receives changes, and does not read the receipts topic
    /// until it does.
    receipts: OnceCell<ReceiptDispatcher>,
    /// Set on a worker, which asks other workers about the lanes that it has no copy of.
    pub(crate) cursor_checks: std::sync::OnceLock<Arc<crate::placement::CursorChecks>>,
    /// Set on a worker.
    pub(crate) direct: std::sync::OnceLock<Arc<DirectWrites>>,
    tasks: TaskGroup,
    backlog: BacklogLimiter,
    /// Limits the memory for request bodies.
    body_memory: MemoryPools,
    /// Limits the memory for parsed changes and encoded batches.
    change_memory: MemoryPools,
}

/// A request whose batches are all durable, but may not have been decided yet.
struct AcceptedRequest {
    change_count: usize,
    batches: Vec<AppendedBatch>,
}

/// A batch that is durable.
struct AppendedBatch {
    /// For each change in the batch, its index in the request.
    indexes: Vec<usize>,
    progress: BatchProgress,
    /// The time that was spent on an attempt at a direct write. It counts as waiting for the outcomes.
    waited: Duration,
}

enum BatchProgress {
    InInbox(PendingReceipt),
    Decided(Vec<ChangeOutcome>),
}

impl Intake {
    pub fn new(services: Services, tasks: &TaskGroup) -> Arc<Self> {
        Arc::new(Self {
            backlog: BacklogLimiter::new(&services.view),
            services,
            receipts: OnceCell::new(),
            cursor_checks: <_>::default(),
            direct: <_>::default(),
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
    /// is refused with 429 has had no effect. `may_be_direct` says that the request waits for its
    /// outcomes, and that its changes are [repeatable](crate::direct::is_repeatable).
    async fn accept(
        &self,
        batches_by_lane: BTreeMap<Lane, Vec<EncodedBatch>>,
        may_be_direct: bool,
    ) -> Result<AcceptedRequest, Problem> {
        let first_batches = Vec::from_iter(batches_by_lane.values().map(|batches| &batches[0]));
        if !self.services.pacer.admit_batches(&first_batches).await {
            return Err(Code::RateLimited.because(
                "a gateway cannot keep up with bulk writes, so they are limited; nothing was written",
            ));
        }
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
            .map(|((lane, batches), permit)| self.append(lane, batches, permit, may_be_direct));
        let batches: Vec<_> = try_join_all(appends).await?.into_iter().flatten().collect();
        let change_count = batches.iter().map(|batch| batch.indexes.len()).sum();
        Ok(AcceptedRequest { change_count, batches })
    }

    /// Appends one lane's batches one at a time, and stops at the first error. A batch that was written
    /// after a failed one would apply its changes out of order.
    async fn append(
        &self,
        lane: Lane,
        mut batches: Vec<EncodedBatch>,
        first_permit: BacklogPermit,
        may_be_direct: bool,
    ) -> Result<Vec<AppendedBatch>> {
        let started = Instant::now();
        if let ([batch], Some(direct), true) = (&mut batches[..], self.direct.get(), may_be_direct)
            && let Some(outcomes) = direct.write(lane, batch).await?
        {
            let indexes = std::mem::take(&mut batch.indexes);
            METRICS.accepted.inc_by(indexes.len() as u64);
            METRICS.direct.inc_by(indexes.len() as u64);
            let progress = BatchProgress::Decided(outcomes);
            return Ok(vec![AppendedBatch { indexes, progress, waited: started.elapsed() }]);
        }
        let waited = started.elapsed();
        let mut appended = Vec::new();
        let mut permit = Some(first_permit);
        let mut wait_for_permits = true;
        let is_only_batch = batches.len() == 1;
        for batch in batches {
            if permit.is_none() {
                // The request can no longer be refused, so the batch goes ahead after a timeout too.
                self.services.pacer.admit_batches(&[&batch]).await;
            }
            if permit.is_none() && wait_for_permits {
                let acquire = self.backlog.acquire(lane, &batch);
                permit = timeout(backlog::PERMIT_TIMEOUT, acquire).await.ok();
                // After a timeout, write the remaining batches without permits. The request cannot be
                // refused once part of it is written, and waiting does not help a stalled writer.
                wait_for_permits = permit.is_some();
            }
            let EncodedBatch { id, record, indexes, .. } = batch;
            let receipts = self.receipts().await?;
            let receipt = receipts.register(id);
            // A request whose batches go one after another would linger once for each of them.
            let offset = if is_only_batch && receipts.waiting_count() >= LINGER_FROM_BATCHES {
                self.services.inbox.append_lingering(record).await?
            } else {
                self.services.inbox.append(record).await?
            };
            if let Some(permit) = permit.take() {
                self.backlog.release_when_decided(lane, offset, permit);
            }
            METRICS.accepted.inc_by(indexes.len() as u64);
            appended.push(AppendedBatch {
                indexes,
                progress: BatchProgress::InInbox(receipt),
                waited,
            });
        }
        Ok(appended)
    }
}

impl AcceptedRequest {
    /// Waits for all the receipts, and returns each change's outcome in the order of the request.
    /// Returns `None` if they do not arrive within [`limits::OUTCOME_WAIT`].
    async fn outcomes(self) -> Option<Vec<ChangeOutcome>> {
        let waited = self.batches.iter().map(|batch| batch.waited).max().unwrap_or_default();
        let collect = async {
            // `Applied` is a placeholder. Every index belongs to one batch, which overwrites it.
            let mut outcomes = vec![ChangeOutcome::Applied; self.change_count];
            for AppendedBatch { indexes, progress, .. } in self.batches {
                let decided = match progress {
                    BatchProgress::InInbox(receipt) => receipt.outcomes().await?,
                    BatchProgress::Decided(decided) => decided,
                };
                for (index, outcome) in indexes.into_iter().zip(decided) {
                    outcomes[index] = outcome;
                }
            }
            Some(outcomes)
        };
        timeout(limits::OUTCOME_WAIT.saturating_sub(waited), collect).await.ok().flatten()
    }
}
