//! Fences a lane's previous writer, and ends its last transaction if Kafka has left that
//! [hanging](scrollgate_log::hanging): finished, but still open in some partitions.
//!
//! A writer does not begin a transaction until its previous one is readable, so at most one can be
//! hanging. Kafka does not report how that transaction ended, so the result is inferred from the
//! partitions that are not blocked. If part of the transaction is readable there, it was committed,
//! and the hanging part must be committed too. Otherwise it is aborted, and the new writer decides its
//! inbox records again.

use std::time::{Duration, Instant};

use scrollgate_log::{
    Lane, Log, Partition, Record, Topic, TransactionalProducer,
    format::{CommitRecord, FeedRecord, MalformedRecord, Receipt},
    hanging::{LastStableOffset, TransactionResult, blocked_but_writable},
};
use scrollgate_protocol::limits::MIB;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;

use super::{WAIT_TIMEOUT, error::WriterError, wait};
use crate::metrics::METRICS;

/// Each attempt to find a partition's last record looks back about this many times further.
const LOOKBACK_FACTOR: u64 = 16;
const POLL_TIMEOUT: Duration = Duration::from_millis(20);

/// Returns the partitions in which only the lane's writer has transactions. The inbox and the rejects
/// topic are not among them, because sources write transactions there.
fn exclusive_partitions(services: &Services, lane: Lane) -> Vec<Partition> {
    let collections = services.control.catalog();
    let feeds = collections.keys().chain(collections.removed_names()).cloned().map(Topic::Feed);
    feeds.chain([Topic::Receipts, Topic::Positions]).map(|topic| topic.partition(lane)).collect()
}

/// Returns the last stable offset of each partition that an open transaction of the lane's writer is
/// blocking. The transaction may be hanging, or simply in progress.
pub async fn blocked_offsets(
    services: &Services,
    lane: Lane,
) -> Result<Vec<LastStableOffset>, WriterError> {
    let partitions = exclusive_partitions(services, lane);
    let stable_offsets = LastStableOffset::fetch(&*services.log, &partitions).await?;
    Ok(stable_offsets.into_iter().flatten().filter(|stable| stable.is_blocked).collect())
}

/// Fences the lane's earlier writers, ends any transaction that they left open, and returns the
/// producer for the new writer.
pub fn fence(
    services: &Services,
    lane: Lane,
    tasks: &TaskGroup,
) -> Result<Box<dyn TransactionalProducer>, WriterError> {
    let log = &*services.log;
    let find_blocked = |partitions: &[Partition]| {
        wait(tasks, async { Ok(blocked_but_writable(log, partitions).await?) })
    };
    let mut producer = log.take_over_lane(lane)?;
    // The list of partitions must include every collection that the previous writer knew of.
    wait(tasks, async { Ok(services.control.catch_up().await?) })?;

    // Fencing ends an ordinary open transaction, so one that is still open is hanging.
    let partitions = exclusive_partitions(services, lane);
    let hanging = find_blocked(&partitions)?;
    if !hanging.is_empty() {
        let stable_offsets = wait(tasks, probed_stable_offsets(log, &partitions))?;
        let ending = TransactionInspector { log, tasks }.infer_result(&stable_offsets)?;
        producer.end_hanging(&hanging, ending)?;
        // `end_hanging` consumes the producer. Creating another waits for the transaction to end.
        producer = log.take_over_lane(lane)?;
        if let Some(partition) = find_blocked(&partitions)?.pop() {
            return Err(WriterError::Blocked(partition));
        }
        tracing::warn!(lane, ?ending, "ended a transaction that Kafka had left hanging");
        METRICS.hanging_transactions.inc();
    }
    // Nothing shows whether hanging rejects were committed or aborted. Commit them, because listing a
    // reject twice is better than losing it.
    let rejects = find_blocked(&[Topic::Rejects.partition(lane)])?;
    if !rejects.is_empty() {
        producer.end_hanging(&rejects, TransactionResult::Commit)?;
        producer = log.take_over_lane(lane)?;
    }
    Ok(producer)
}

/// Writes a probe to each partition that exists, and then returns their last stable offsets.
///
/// The probes have two purposes. They ensure that the offsets do not come from a stale leader. They
/// also put a record in any partition whose records have all expired, because a reader would never
/// reach the end of such a partition.
async fn probed_stable_offsets(
    log: &dyn Log,
    partitions: &[Partition],
) -> Result<Vec<LastStableOffset>, WriterError> {
    for stable in LastStableOffset::fetch(log, partitions).await? {
        log.probe(&stable?.partition).await?;
    }
    Ok(LastStableOffset::fetch(log, partitions).await?.into_iter().collect::<Result<_, _>>()?)
}

/// Reads the ends of a lane's partitions to find out how its hanging transaction ended.
struct TransactionInspector<'a> {
    log: &'a dyn Log,
    tasks: &'a TaskGroup,
}

impl TransactionInspector<'_> {
    /// Returns `Commit` if part of the hanging transaction is readable, and otherwise `Abort`.
    ///
    /// The evidence is a mismatch between the last readable commit record and another partition:
    ///
    /// - If the positions partition is blocked, a partition that is not blocked has a record which is
    ///   newer than the commit record.
    /// - If the positions partition is not blocked, the commit record names a record that is not yet
    ///   readable in a blocked feed partition.
    fn infer_result(
        &self,
        stable_offsets: &[LastStableOffset],
    ) -> Result<TransactionResult, WriterError> {
        let positions = stable_offsets
            .iter()
            .find(|stable| stable.partition.topic == Topic::Positions)
            .ok_or(WriterError::LogChanged)?;
        let last_commit =
            self.last_readable(positions, CommitRecord::from_record)?.unwrap_or_default();
        for other in stable_offsets.iter().filter(|other| other.is_blocked != positions.is_blocked)
        {
            let is_partly_readable = match &other.partition.topic {
                Topic::Feed(collection) => {
                    let record = self.last_readable(other, FeedRecord::from_record)?;
                    let metadata = record.map(|record| record.metadata);
                    let readable = metadata.map(|metadata| metadata.number);
                    let named = last_commit.last_records.get(collection).map(|last| last.number);
                    // A tombstone takes no record number, but has its transaction's lane sequence. If
                    // that were aborted, the views would hold the tombstone back, and never be drained.
                    let is_ahead = metadata
                        .is_some_and(|metadata| metadata.lane_sequence > last_commit.sequence);
                    if positions.is_blocked {
                        readable > named || is_ahead
                    } else {
                        readable < named
                    }
                }
                // The remaining topic is receipts. Not every batch has a receipt, so a last receipt
                // that is older than the commit record proves nothing.
                _ if !positions.is_blocked => false,
                _ => {
                    let receipt = self.last_readable(other, Receipt::from_record)?;
                    let last_decided = last_commit.inbox.map(|last| last.offset);
                    receipt.map(|receipt| receipt.inbox_offset) > last_decided
                }
            };
            if is_partly_readable {
                return Ok(TransactionResult::Commit);
            }
        }
        Ok(TransactionResult::Abort)
    }

    /// Returns the last committed record before the partition's last stable offset.
    ///
    /// Transaction markers and aborted records also take offsets, so that record can be any distance
    /// from the end. This reads ever larger ranges until it finds one, or has read the whole partition.
    fn last_readable<T>(
        &self,
        LastStableOffset { partition, offset: end, .. }: &LastStableOffset,
        decode: fn(&Record) -> Result<T, MalformedRecord>,
    ) -> Result<Option<T>, WriterError> {
        let started = Instant::now();
        let mut from = *end;
        let mut last = None;
        while last.is_none() && from > 0 {
            from = from.saturating_sub(LOOKBACK_FACTOR * (end - from + 1));
            // Use a new reader for each attempt. One that has already reached `end` cannot
            // distinguish reaching it again from having reached it before.
            let mut reader = self.log.reader()?;
            reader.assign(partition, from)?;
            while reader.next_offset(partition) < *end {
                if self.tasks.is_stopping() || started.elapsed() > WAIT_TIMEOUT {
                    return Err(WriterError::Behind);
                }
                let polled = reader.poll(POLL_TIMEOUT, MIB)?;
                let entries = polled.entries.iter().filter(|entry| entry.partition == *partition);
                last = entries.rev().find_map(|entry| entry.decode_or_skip(decode)).or(last);
                if polled.out_of_range.contains(partition) {
                    // `from` is before the partition's first record. Offset 0 means that record.
                    from = 0;
                    reader.assign(partition, from)?;
                }
            }
        }
        Ok(last)
    }
}
