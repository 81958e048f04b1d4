//! Direct writes: batches that the intake passes to a writer in the same process, without storing them
//! in the inbox first. Such a batch becomes durable when the writer commits it, so only a request that
//! waits for its outcomes can use this path.
//!
//! 1. The intake [offers](DirectWrites::write) the batch to the lane's [`DirectQueue`].
//! 2. The writer takes all offered batches, and appends one empty batch to the inbox, the *placeholder*.
//!    Whatever was acknowledged before the requests arrived is ahead of the placeholder.
//! 3. When the writer reads the placeholder, it decides the offered batches in its place. Just before
//!    the commit it [claims](Claim::acquire) them. Until then, either side can send a batch to the inbox.
//! 4. That transaction has a receipt for each batch, and none for the placeholder. If it is not
//!    committed, the next writer reads an ordinary empty batch, and writes a receipt for that. This
//!    receipt proves to the requests that nothing was applied, so they continue through the inbox.
//!
//! If a lane's commit records are lost, its next writer decides the inbox again, without the direct
//! writes. That must not undo any of them, so both they and all records that are still in the inbox have
//! to be [repeatable](is_repeatable).

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use scrollgate_log::{
    Error, Lane, Offset, ReaderWaker, Record, Result,
    format::{Batch, BatchId, ChangeOutcome, QueuedChange, WriteMode},
};
use scrollgate_protocol::limits::OUTCOME_WAIT;
use scrollgate_services::EncodedBatch;
use tokio::{sync::oneshot, time::timeout};

use crate::intake::ReceiptDispatcher;

/// How long a request waits for the writer to claim its batch. It then uses the inbox, so that it can be
/// answered with 202 while the writer is stalled.
pub const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);
/// The most batches in one lane's queue. Their backlog permits limit their size.
const MAX_QUEUED_BATCHES: usize = 1024;

/// Completes when the placeholder has been decided as an empty batch.
pub type PlaceholderReceipt = Shared<BoxFuture<'static, ()>>;

/// Returns whether deciding these changes again, after later ones, would have no effect.
pub fn is_repeatable(mode: WriteMode, changes: &[QueuedChange]) -> bool {
    changes.iter().all(|queued| match mode {
        WriteMode::Versioned => queued.change.version.is_some() && !queued.erase,
        WriteMode::Backfill => !queued.erase,
        WriteMode::Repair { .. } | WriteMode::Replace => false,
    })
}

/// Connects a worker's intake to its writers.
pub struct DirectWrites {
    receipts: ReceiptDispatcher,
    /// The queue of each lane's latest writer. It is gone once that writer has ended.
    queues: Vec<Mutex<Weak<DirectQueue>>>,
}

/// The batches that are waiting for one writer. Dropping a batch sends its request to the inbox.
pub struct DirectQueue {
    state: Mutex<QueueState>,
    wake_writer: ReaderWaker,
}

#[derive(Default)]
struct QueueState {
    batches: VecDeque<OfferedBatch>,
    /// Every inbox record from this offset on that the writer has read is repeatable.
    repeatable_from: Offset,
    /// The inbox has no records below this offset.
    trimmed_to: Offset,
}

pub struct OfferedBatch {
    pub record: Record,
    pub change_count: usize,
    pub request: oneshot::Sender<PlaceholderReceipt>,
}

/// The writer's side of the agreement that it may commit an offered batch.
pub struct Claim {
    pub request: oneshot::Sender<PlaceholderReceipt>,
    pub placeholder_receipt: PlaceholderReceipt,
}

impl Claim {
    /// Returns `false` if the request has withdrawn the batch, which must then not be committed.
    pub fn acquire(self) -> bool {
        self.request.send(self.placeholder_receipt).is_ok()
    }
}

impl DirectWrites {
    pub fn new(lanes: Lane, receipts: ReceiptDispatcher) -> Self {
        Self { receipts, queues: (0..lanes).map(|_| Mutex::default()).collect() }
    }

    /// Offers the lane's batches to `queue` from now on.
    pub fn connect(&self, lane: Lane, queue: &Arc<DirectQueue>) {
        *self.queues[lane as usize].lock() = Arc::downgrade(queue);
    }

    fn queue(&self, lane: Lane) -> Option<Arc<DirectQueue>> {
        self.queues[lane as usize].lock().upgrade()
    }

    /// Reports that the lane's inbox records below `offset` have been deleted.
    pub fn note_trimmed(&self, lane: Lane, offset: Offset) {
        if let Some(queue) = self.queue(lane) {
            queue.state.lock().trimmed_to = offset;
        }
    }

    /// Returns a new placeholder, and starts to watch for its receipt. Another worker may write that as
    /// soon as the placeholder has been appended.
    pub fn new_placeholder(&self) -> (Batch, PlaceholderReceipt) {
        let id = BatchId(rand::random());
        let receipt = self.receipts.register(id).outcomes().map(drop).boxed().shared();
        let (mode, changes) = (WriteMode::Versioned, Vec::new());
        (Batch { id, mode, wants_receipt: true, traceparent: None, changes }, receipt)
    }

    /// Has the lane's writer decide a repeatable batch, and returns the outcomes. Returns `None` if the
    /// batch has not been applied and never will be, in which case the caller appends it to the inbox.
    ///
    /// Fails if the result of the writer's transaction is not known in time.
    pub async fn write(
        &self,
        lane: Lane,
        batch: &EncodedBatch,
    ) -> Result<Option<Vec<ChangeOutcome>>> {
        let started = Instant::now();
        let Some(queue) = self.queue(lane) else { return Ok(None) };
        let mut outcomes = pin!(self.receipts.register(batch.id).outcomes());
        let (request, mut claim) = oneshot::channel();
        let record = batch.record.record().clone();
        queue.offer(OfferedBatch { record, change_count: batch.indexes.len(), request });
        // Only the writer may keep the queue, so that its end releases the waiting requests.
        drop(queue);
        let placeholder_receipt = match timeout(CLAIM_TIMEOUT, &mut claim).await {
            Ok(claimed) => claimed.ok(),
            Err(_) => {
                // A claim either happened before this call, or will fail.
                claim.close();
                claim.try_recv().ok()
            }
        };
        let Some(placeholder_receipt) = placeholder_receipt else { return Ok(None) };
        let result = async {
            tokio::select! {
                outcomes = &mut outcomes => outcomes,
                // Both receipts exist if the commit record was lost. The batch's then comes first.
                () = placeholder_receipt => outcomes.as_mut().now_or_never().flatten(),
            }
        };
        timeout(OUTCOME_WAIT.saturating_sub(started.elapsed()), result).await.map_err(|_| {
            Error::unavailable("commit the changes", "their transaction did not end in time")
        })
    }
}

impl DirectQueue {
    /// Creates the queue for a writer whose inbox begins at `trimmed_to`, and which reads it from
    /// `read_from`. The records in between are unknown, so they count as not repeatable.
    pub fn new(wake_writer: ReaderWaker, trimmed_to: Offset, read_from: Offset) -> Arc<Self> {
        let state = QueueState { repeatable_from: read_from, trimmed_to, ..QueueState::default() };
        Arc::new(Self { state: state.into(), wake_writer })
    }

    fn offer(&self, batch: OfferedBatch) {
        let mut state = self.state.lock();
        // A request that has ended no longer has a backlog permit for its batch.
        state.batches.retain(|queued| !queued.request.is_closed());
        if state.is_open() && state.batches.len() < MAX_QUEUED_BATCHES {
            state.batches.push_back(batch);
            if state.batches.len() == 1 {
                drop(state);
                (self.wake_writer)();
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().batches.is_empty()
    }

    /// Removes the oldest batches, up to and including the one that reaches either limit.
    pub fn take(&self, max_bytes: usize, max_changes: usize) -> Vec<OfferedBatch> {
        let mut state = self.state.lock();
        let (mut taken, mut bytes, mut changes) = (Vec::new(), 0, 0);
        while bytes < max_bytes
            && changes < max_changes
            && let Some(batch) = state.batches.pop_front()
        {
            bytes += batch.record.size();
            changes += batch.change_count;
            taken.push(batch);
        }
        taken
    }

    /// Stops direct writes until the inbox record at `offset` has been trimmed.
    pub fn note_unrepeatable(&self, offset: Offset) {
        let mut state = self.state.lock();
        state.repeatable_from = offset + 1;
        state.batches.clear();
    }

    /// Returns whether every record that the writer has read, and that the inbox still has, is repeatable.
    pub fn is_open(&self) -> bool {
        self.state.lock().is_open()
    }
}

impl QueueState {
    fn is_open(&self) -> bool {
        self.repeatable_from <= self.trimmed_to
    }
}
