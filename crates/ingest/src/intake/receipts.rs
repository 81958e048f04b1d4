//! Handing receipts, from whichever worker wrote them, to the requests that wait here.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use scrollgate_log::{
    Background, Entry, Log, Result, Sink, Tail, Topic,
    format::{BatchId, Outcome, Receipt},
};
use tokio::sync::oneshot;

#[derive(Clone, Default)]
pub struct Receipts {
    waiting: Arc<Mutex<HashMap<BatchId, oneshot::Sender<Vec<Outcome>>>>>,
}

impl Receipts {
    pub async fn start(log: &Arc<dyn Log>, background: &Background) -> Result<Self> {
        let partitions = Topic::Receipts.partitions(log.lanes());
        // A partition that does not answer is read from its start, which is only slower.
        let ends = log.ends(&partitions).await?.into_iter().map(Result::unwrap_or_default);
        let receipts = Self::default();
        Tail::start(
            "receipts",
            log,
            partitions.into_iter().zip(ends),
            receipts.clone(),
            background,
        )?;
        Ok(receipts)
    }

    /// Call this before the batch is written, or its receipt could come first.
    pub fn expect(&self, batch: BatchId) -> Expected {
        let (sender, outcomes) = oneshot::channel();
        self.waiting.lock().insert(batch, sender);
        Expected { receipts: self.clone(), batch, outcomes }
    }
}

impl Sink for Receipts {
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()> {
        for receipt in entries.iter().filter_map(|entry| entry.read(Receipt::from_record)) {
            if let Some(request) = self.waiting.lock().remove(&receipt.batch) {
                let _ = request.send(receipt.outcomes);
            }
        }
        Ok(())
    }
}

pub struct Expected {
    receipts: Receipts,
    batch: BatchId,
    outcomes: oneshot::Receiver<Vec<Outcome>>,
}

impl Expected {
    pub async fn outcomes(mut self) -> Option<Vec<Outcome>> {
        (&mut self.outcomes).await.ok()
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.receipts.waiting.lock().remove(&self.batch);
    }
}
