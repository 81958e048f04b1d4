//! Detection of hanging transactions, which Kafka has committed or aborted but has left open in
//! some partitions.
//!
//! Kafka ends a transaction by writing a marker to each of its partitions. Kafka 4.4 treats a
//! partition that has no leader as deleted, and writes no marker to it. Readers of that partition
//! are then blocked until the same producer's next marker arrives there. That marker commits or
//! aborts the hanging records, whatever the result of their own transaction was.
//!
//! [`crate::TransactionalProducer::end_hanging`] writes such a marker deliberately.

use std::time::{Duration, Instant};

use crate::{Error, Log, Offset, Partition, Result};

/// How often [`blocked_for`] fetches the last stable offsets.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How to end a hanging transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionResult {
    Commit,
    Abort,
}

/// The offset up to which a partition can be read.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LastStableOffset {
    pub partition: Partition,
    pub offset: Offset,
    /// Whether an open transaction starts at `offset`. That transaction may be hanging, or may just
    /// be in progress.
    pub is_blocked: bool,
}

impl LastStableOffset {
    /// Fetches the last stable offset of each partition. Partitions whose topic does not exist are
    /// omitted from the result.
    pub async fn fetch(log: &dyn Log, partitions: &[Partition]) -> Result<Vec<Result<Self>>> {
        // Fetch the high watermarks first. In the opposite order, a write between the two requests
        // would look like an open transaction.
        let high_watermarks = log.high_watermarks(partitions).await?;
        let stable_offsets = log.last_stable_offsets(partitions).await?;
        let offsets = high_watermarks.into_iter().zip(stable_offsets);
        let results = partitions.iter().cloned().zip(offsets).map(|(partition, (high, stable))| {
            let high_watermark = high?;
            let offset = stable?;
            Ok(Self { partition, offset, is_blocked: offset < high_watermark })
        });
        Ok(results.filter(|result| !matches!(result, Err(Error::MissingTopic(_)))).collect())
    }
}

/// Waits up to `timeout` for the transactions that are open now to end, and returns the partitions that
/// one of them still blocks. Partitions whose topic does not exist are omitted.
pub async fn blocked_for(
    log: &dyn Log,
    partitions: &[Partition],
    timeout: Duration,
) -> Result<Vec<Partition>> {
    let started = Instant::now();
    let mut waiting = Vec::new();
    for (partition, end) in partitions.iter().zip(log.high_watermarks(partitions).await?) {
        match end {
            Err(Error::MissingTopic(_)) => {}
            end => waiting.push((partition.clone(), end?)),
        }
    }
    loop {
        let partitions: Vec<_> = waiting.iter().map(|(partition, _)| partition.clone()).collect();
        if partitions.is_empty() || started.elapsed() > timeout {
            return Ok(partitions);
        }
        let stable_offsets = log.last_stable_offsets(&partitions).await?;
        for ((partition, end), stable) in
            std::mem::take(&mut waiting).into_iter().zip(stable_offsets)
        {
            if stable? < end {
                waiting.push((partition, end));
            }
        }
        if !waiting.is_empty() {
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}

/// Returns the partitions that an open transaction blocks, after checking with a probe that each of
/// them accepts writes. Fails if one does not.
///
/// The check protects the hanging records. If the transaction that is meant to commit them failed,
/// Kafka would abort it, and would abort the hanging records with it.
pub async fn blocked_but_writable(
    log: &dyn Log,
    partitions: &[Partition],
) -> Result<Vec<Partition>> {
    let mut blocked = Vec::new();
    for stable_offset in LastStableOffset::fetch(log, partitions).await? {
        if let LastStableOffset { partition, is_blocked: true, .. } = stable_offset? {
            log.probe(&partition).await?;
            blocked.push(partition);
        }
    }
    Ok(blocked)
}
