//! The thread that performs all writes to the embedded log. Jobs that are queued at the same time
//! are committed as a group, and share one fsync.

use std::{
    collections::{HashMap, hash_map},
    sync::atomic::Ordering,
};

use scrollgate_protocol::{Timestamp, limits::MIB};
use scrollgate_runtime::TaskGroup;
use scrollgate_store::{self as store, Transaction};
use tokio::sync::{mpsc, oneshot};

use super::{SharedLog, compaction, partition::PartitionWriter};
use crate::{Error, Lane, Offset, Partition, Record, Result, Topic};

/// No more jobs are added to a group once its records have reached this size.
const MAX_GROUP_BYTES: usize = 32 * MIB;

/// A request to the committer.
pub struct WriteJob {
    pub operation: WriteOperation,
    /// Receives the offsets of the appended records, once they are durable.
    pub reply: oneshot::Sender<Result<Vec<Offset>>>,
}

/// Identifies the takeover of a lane that created a producer.
pub struct Fence {
    pub lane: Lane,
    pub epoch: u64,
}

/// A change to the log, which the committer applies atomically.
pub enum WriteOperation {
    /// Appends records. With a `fence`, the job fails if the lane has been taken over again.
    Append { fence: Option<Fence>, records: Vec<(Partition, Record)> },
    /// Removes the partition's records below `offset`.
    Trim { partition: Partition, offset: Offset },
    /// Runs one step of compaction, which removes superseded records written before `before`.
    Compact { partition: Partition, before: Timestamp },
}

impl WriteOperation {
    fn size(&self) -> usize {
        match self {
            Self::Append { records, .. } => records.iter().map(|(_, record)| record.size()).sum(),
            Self::Trim { .. } | Self::Compact { .. } => 0,
        }
    }

    /// Returns whether this appends only to the topics that a read can write to.
    fn may_come_from_read(&self) -> bool {
        let is_written_by_reads = |topic: &Topic| matches!(topic, Topic::Consumers | Topic::Events);
        matches!(self, Self::Append { records, .. }
            if !records.is_empty()
                && records.iter().all(|(partition, _)| is_written_by_reads(&partition.topic)))
    }

    fn is_fenced(&self, shared: &SharedLog) -> bool {
        matches!(self, Self::Append { fence: Some(Fence { lane, epoch }), .. }
            if shared.producer_epochs[*lane as usize].load(Ordering::SeqCst) != *epoch)
    }
}

/// Commits jobs until `tasks` stops or all senders have been dropped.
///
/// A failed write ends the thread with an error, which stops the process. Continuing would be
/// unsafe, because the contents of the disk are unknown after a failed fsync.
///
/// The exception is a full disk while only consumers and events are written, because reads cause those
/// writes and must not stop the process. That is safe: LMDB rolls the transaction back, and
/// refuses all further use if it cannot.
pub fn run(
    shared: &SharedLog,
    mut jobs: mpsc::Receiver<WriteJob>,
    tasks: &TaskGroup,
) -> Result<()> {
    while let Some(Some(first)) = tasks.block_on(jobs.recv()) {
        let mut bytes = first.operation.size();
        let mut group = vec![first];
        while bytes < MAX_GROUP_BYTES
            && group.len() < super::MAX_QUEUED_JOBS
            && let Ok(job) = jobs.try_recv()
        {
            bytes += job.operation.size();
            group.push(job);
        }
        commit(shared, group)?;
    }
    Ok(())
}

/// Writes the jobs, and replies to their senders.
fn commit(shared: &SharedLog, jobs: Vec<WriteJob>) -> store::Result<()> {
    let (operations, replies): (Vec<_>, Vec<_>) =
        jobs.into_iter().map(|job| (job.operation, job.reply)).unzip();
    let may_fail = operations.iter().all(WriteOperation::may_come_from_read);
    let results = match write(shared, operations) {
        Ok(results) => results,
        Err(store::Error::DiskFull(cause)) if may_fail => {
            let failure = || Error::unavailable("write to the embedded log", cause.to_string());
            replies.iter().map(|_| Err(failure())).collect()
        }
        Err(error) => return Err(error),
    };
    for (reply, result) in replies.into_iter().zip(results) {
        // The caller may have stopped waiting.
        let _ = reply.send(result);
    }
    Ok(())
}

/// Applies the operations in one store transaction, and wakes the readers. Returns each one's result.
fn write(
    shared: &SharedLog,
    operations: Vec<WriteOperation>,
) -> store::Result<Vec<Result<Vec<Offset>>>> {
    let mut results = Vec::new();
    let extents = shared.store.write(|txn| {
        let mut group = GroupCommit { partitions: HashMap::new(), now: Timestamp::now() };
        for operation in operations {
            results.push(if operation.is_fenced(shared) {
                Err(Error::unavailable("commit", "another writer has taken over the lane"))
            } else {
                Ok(group.apply(txn, operation)?)
            });
        }
        let saved = group.partitions.into_values().map(|partition| partition.save(txn, group.now));
        saved.collect::<store::Result<Vec<_>>>()
    })?;
    shared.extents.lock().extend(extents);
    shared.extents_changed.notify_all();
    Ok(results)
}

/// The state of one store transaction.
struct GroupCommit {
    /// The partitions that the transaction has appended to or trimmed, which must be saved at its
    /// end.
    partitions: HashMap<Partition, PartitionWriter>,
    now: Timestamp,
}

impl GroupCommit {
    /// Applies one operation, and returns the offsets of the records that it appended.
    fn apply(
        &mut self,
        txn: &mut Transaction,
        operation: WriteOperation,
    ) -> store::Result<Vec<Offset>> {
        let now = self.now;
        match operation {
            WriteOperation::Append { records, .. } => {
                let mut offsets = Vec::with_capacity(records.len());
                let mut records = records.into_iter().peekable();
                while let Some((partition, first)) = records.next() {
                    let writer = self.open(txn, partition.clone())?;
                    offsets.push(writer.append(txn, first, now)?);
                    while let Some((_, record)) = records.next_if(|(next, _)| *next == partition) {
                        offsets.push(writer.append(txn, record, now)?);
                    }
                }
                return Ok(offsets);
            }
            WriteOperation::Compact { partition, before } => {
                compaction::run_step(txn, &partition, before)?
            }
            WriteOperation::Trim { partition, offset } => {
                self.open(txn, partition)?.trim(txn, offset)?
            }
        }
        Ok(Vec::new())
    }

    /// Returns the partition's writer, which is created on its first use in this transaction.
    fn open(
        &mut self,
        txn: &Transaction,
        partition: Partition,
    ) -> store::Result<&mut PartitionWriter> {
        Ok(match self.partitions.entry(partition) {
            hash_map::Entry::Occupied(slot) => slot.into_mut(),
            hash_map::Entry::Vacant(slot) => {
                let writer = PartitionWriter::open(txn.rows(), slot.key())?;
                slot.insert(writer)
            }
        })
    }
}
