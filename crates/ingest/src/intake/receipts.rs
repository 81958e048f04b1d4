//! Delivers receipts to the requests that are waiting for them in this process.
//!
//! A batch may be decided on another worker, so its outcomes come back through the receipts topic.
//! This process reads every partition of that topic, and ignores the receipts that it is not waiting
//! for.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use scrollgate_log::{
    Entry, Log, RecordSink, Result, Topic, TopicTailer,
    format::{BatchId, ChangeOutcome, Receipt},
};
use scrollgate_runtime::TaskGroup;
use tokio::sync::oneshot;

/// Passes each receipt to the request that registered its batch. Clones share their state.
#[derive(Clone, Default)]
pub struct ReceiptDispatcher {
    waiting: Arc<Mutex<HashMap<BatchId, oneshot::Sender<Vec<ChangeOutcome>>>>>,
}

impl ReceiptDispatcher {
    /// Starts reading the receipts topic from its current end.
    pub async fn start(log: &Arc<dyn Log>, tasks: &TaskGroup) -> Result<Self> {
        let partitions = Topic::Receipts.partitions(log.lanes());
        // If a partition's high watermark is unavailable, read it from the start. That is slower, but
        // misses nothing.
        let ends =
            log.high_watermarks(&partitions).await?.into_iter().map(Result::unwrap_or_default);
        let dispatcher = Self::default();
        TopicTailer::start(
            "receipts",
            log,
            partitions.into_iter().zip(ends),
            dispatcher.clone(),
            tasks,
        )?;
        Ok(dispatcher)
    }

    /// Returns the number of batches whose request is still in progress.
    pub fn waiting_count(&self) -> usize {
        self.waiting.lock().len()
    }

    /// Registers interest in a batch's receipt. Call this before appending the batch, because a receipt
    /// that arrives earlier is ignored.
    pub fn register(&self, batch: BatchId) -> PendingReceipt {
        let (sender, outcomes) = oneshot::channel();
        self.waiting.lock().insert(batch, sender);
        PendingReceipt { dispatcher: self.clone(), batch, outcomes }
    }
}

impl RecordSink for ReceiptDispatcher {
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()> {
        for receipt in entries.iter().filter_map(|entry| entry.decode_or_skip(Receipt::from_record))
        {
            if let Some(sender) = self.waiting.lock().remove(&receipt.batch) {
                let _ = sender.send(receipt.outcomes);
            }
        }
        Ok(())
    }
}

/// A receipt that a request is waiting for. Dropping it cancels the registration.
pub struct PendingReceipt {
    dispatcher: ReceiptDispatcher,
    batch: BatchId,
    outcomes: oneshot::Receiver<Vec<ChangeOutcome>>,
}

impl PendingReceipt {
    /// Waits for the receipt, and returns the outcome of each change in the batch.
    pub async fn outcomes(mut self) -> Option<Vec<ChangeOutcome>> {
        (&mut self.outcomes).await.ok()
    }
}

impl Drop for PendingReceipt {
    fn drop(&mut self) {
        self.dispatcher.waiting.lock().remove(&self.batch);
    }
}
