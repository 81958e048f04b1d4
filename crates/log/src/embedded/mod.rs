//! The embedded log, which a single process keeps in its data directory instead of using Kafka.
//!
//! All partitions are stored in one durable [`Store`], in the layout that `tables` defines. Every
//! write is sent as a job to one thread, the `committer`, which applies the waiting jobs in one
//! store transaction. After that transaction is on disk, the committer publishes the partitions'
//! new offset ranges in memory and wakes the readers. A transaction is therefore never open from a
//! reader's point of view.

mod committer;
mod compaction;
mod partition;
mod read_only;
mod reader;
mod rewrite;
mod tables;

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use parking_lot::{Condvar, Mutex};
use scrollgate_protocol::{CollectionName, Timestamp};
use scrollgate_runtime::TaskGroup;
use scrollgate_store::Store;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    Assignment, ConsumerGroup, Error, Lane, Log, Offset, Partition, ReadOnlyLog, Reader, Record,
    Result, Topic, TransactionalProducer, hanging::TransactionResult,
};
use committer::{Fence, WriteJob, WriteOperation};
pub use read_only::ReadOnlyEmbeddedLog;
pub use rewrite::rewrite;
use tables::Extent;

/// The capacity of the committer's queue. When the queue is full, further writers wait.
const MAX_QUEUED_JOBS: usize = 1024;

/// A [`Log`] on the local disk, for a deployment that consists of one process.
pub struct EmbeddedLog {
    id: String,
    shared: Arc<SharedLog>,
    jobs: mpsc::Sender<WriteJob>,
    /// Always holds every lane, because there is no other process to share them with.
    assignment: watch::Sender<Option<BTreeSet<Lane>>>,
}

/// The state that the log shares with its committer, readers and producers.
struct SharedLog {
    store: Store,
    /// The offset range of each partition as of the last durable write, by
    /// [`tables::partition_key`].
    extents: Mutex<HashMap<Vec<u8>, Extent>>,
    /// Wakes the readers when `extents` has been updated.
    extents_changed: Condvar,
    /// For each lane, the number of takeovers so far, which works like Kafka's producer epoch. Only
    /// a producer with the current epoch may commit.
    producer_epochs: Vec<AtomicU64>,
}

impl SharedLog {
    fn new(store: Store, lanes: Lane) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            extents: Mutex::new(store.read(tables::extents)?),
            store,
            extents_changed: Condvar::new(),
            producer_epochs: (0..lanes).map(|_| AtomicU64::new(0)).collect(),
        }))
    }

    /// Returns the offset that the partition's next record will get.
    fn end(&self, partition: &Partition) -> Offset {
        self.extent(partition).end
    }

    fn extent(&self, partition: &Partition) -> Extent {
        self.extents.lock().get(&tables::partition_key(partition)).copied().unwrap_or_default()
    }
}

impl EmbeddedLog {
    /// Opens or creates the log in `directory`, and starts its committer thread in `tasks`.
    ///
    /// Fails if the log already exists with a different number of lanes, or in a newer format.
    pub fn open(directory: &Path, lanes: Lane, tasks: &TaskGroup) -> Result<Self> {
        let store = Store::durable(directory)?;
        let id = store.write(|txn| tables::initialise_identity(txn, lanes))?;
        let shared = SharedLog::new(store, lanes)?;
        let (jobs, job_receiver) = mpsc::channel(MAX_QUEUED_JOBS);
        let for_committer = Arc::clone(&shared);
        tasks.spawn_thread("embedded log", move |tasks| {
            committer::run(&for_committer, job_receiver, tasks)
        });
        Ok(Self { id, shared, jobs, assignment: watch::Sender::new(Some((0..lanes).collect())) })
    }

    /// Sends a write to the committer and waits until it is durable. Returns the offsets of any
    /// records that it appended.
    async fn submit(&self, operation: WriteOperation) -> Result<Vec<Offset>> {
        let (reply, result) = oneshot::channel();
        self.jobs.send(WriteJob { operation, reply }).await.map_err(|_| stopped_error())?;
        result.await.map_err(|_| stopped_error())?
    }
}

fn stopped_error() -> Error {
    Error::unavailable("write to the embedded log", "it has stopped")
}

#[async_trait]
impl Log for EmbeddedLog {
    fn id(&self) -> &str {
        &self.id
    }

    fn lanes(&self) -> Lane {
        self.shared.producer_epochs.len() as Lane
    }

    async fn append(&self, partition: &Partition, record: Record) -> Result<Offset> {
        let records = vec![(partition.clone(), record)];
        Ok(self.submit(WriteOperation::Append { fence: None, records }).await?[0])
    }

    fn groups_commits(&self) -> bool {
        true
    }

    async fn high_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        Ok(partitions.iter().map(|partition| Ok(self.shared.end(partition))).collect())
    }

    async fn low_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        Ok(partitions.iter().map(|partition| Ok(self.shared.extent(partition).start)).collect())
    }

    /// Returns the end offset without writing, because there is no stale leader to guard against.
    async fn probe(&self, partition: &Partition) -> Result<Offset> {
        Ok(self.shared.end(partition))
    }

    /// Does nothing. A partition is created by its first write, and keeps every record until
    /// [`Log::compact`] is called.
    async fn ensure_history(&self, _: &CollectionName, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn set_history(&self, collection: &CollectionName, history: Duration) -> Result<()> {
        self.ensure_history(collection, history).await
    }

    async fn tombstone_lifetime(&self, topic: &Topic, history: Duration) -> Result<Duration> {
        if *topic == Topic::Control {
            return Ok(Duration::MAX);
        }
        Ok(history.saturating_add(Duration::from_millis(compaction::TOMBSTONE_DELAY_MILLIS)))
    }

    async fn compact(&self, collection: &CollectionName, history: Duration) -> Result<()> {
        let before = Timestamp::now().less(history);
        for partition in Topic::Feed(collection.clone()).partitions(self.lanes()) {
            let end = self.shared.end(&partition);
            // Check for work first, because even a job that does nothing costs an fsync.
            while self
                .shared
                .store
                .read(|rows| compaction::has_work(rows, &partition, end, before))?
            {
                let started = Instant::now();
                self.submit(WriteOperation::Compact { partition: partition.clone(), before })
                    .await?;
                // A compaction step dirties many scattered pages, which slows every write that
                // shares its fsync. Pause for as long as the step took, to leave time for those
                // writes.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
        Ok(())
    }

    async fn retain_events(&self, retention: Option<Duration>) -> Result<()> {
        let partition = Topic::Events.partition(0);
        let cutoff = Timestamp::now().less(retention.unwrap_or(crate::DEFAULT_EVENT_RETENTION));
        let extent = self.shared.extent(&partition);
        let key = tables::partition_key(&partition);
        let offset =
            self.shared.store.read(|rows| tables::first_since(rows, &key, extent, cutoff))?;
        if offset > extent.start {
            self.submit(WriteOperation::Trim { partition, offset }).await?;
        }
        Ok(())
    }

    async fn trim_inbox(&self, lane: Lane, offset: Offset) -> Result<()> {
        self.submit(WriteOperation::Trim { partition: Topic::Inbox.partition(lane), offset })
            .await
            .map(drop)
    }

    fn reader(&self) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader::EmbeddedReader::new(Arc::clone(&self.shared))))
    }

    fn read_only(&self) -> Box<dyn ReadOnlyLog> {
        Box::new(ReadOnlyEmbeddedLog {
            shared: Arc::clone(&self.shared),
            is_written_elsewhere: false,
        })
    }

    fn take_over_lane(&self, lane: Lane) -> Result<Box<dyn TransactionalProducer>> {
        let epoch = self.shared.producer_epochs[lane as usize].fetch_add(1, Ordering::SeqCst) + 1;
        let shared = Arc::clone(&self.shared);
        let mut producer = EmbeddedProducer {
            shared,
            jobs: self.jobs.clone(),
            lane,
            epoch: Some(epoch),
            truncated_topic: None,
        };
        // Jobs are committed in order, so an empty commit waits for any commit that the previous
        // producer has in progress.
        producer.commit(Vec::new())?;
        Ok(Box::new(producer))
    }

    fn take_over_source(&self, _: &str) -> Result<Box<dyn TransactionalProducer>> {
        let shared = Arc::clone(&self.shared);
        let jobs = self.jobs.clone();
        Ok(Box::new(EmbeddedProducer { shared, jobs, lane: 0, epoch: None, truncated_topic: None }))
    }

    fn join_group(&self, _: ConsumerGroup, _: &TaskGroup) -> Result<Assignment> {
        Ok(self.assignment.subscribe())
    }

    async fn count_members(&self, _: ConsumerGroup) -> Result<usize> {
        Ok(1)
    }
}

/// A producer that sends each transaction to the committer as one job.
struct EmbeddedProducer {
    shared: Arc<SharedLog>,
    jobs: mpsc::Sender<WriteJob>,
    lane: Lane,
    /// The lane's producer epoch at the takeover. It is `None` for a source, which needs no fencing
    /// in a single process.
    epoch: Option<u64>,
    /// A topic that `set_min_offset` found to be too short. If this is set, `commit` always fails.
    truncated_topic: Option<Topic>,
}

impl TransactionalProducer for EmbeddedProducer {
    fn set_min_offset(&mut self, topic: Topic, offset: Offset) {
        if self.shared.end(&topic.partition(self.lane)) < offset {
            self.truncated_topic = Some(topic);
        }
    }

    fn commit(&mut self, records: Vec<(Topic, Record)>) -> Result<Offset> {
        if let Some(topic) = &self.truncated_topic {
            return Err(Error::Truncated(topic.to_string()));
        }
        let lane = self.lane;
        let records =
            records.into_iter().map(|(topic, record)| (Partition { topic, lane }, record));
        Ok(self.commit_to_partitions(records.collect())?.pop().unwrap_or_default())
    }

    fn commit_to_partitions(&mut self, records: Vec<(Partition, Record)>) -> Result<Vec<Offset>> {
        let fence = self.epoch.map(|epoch| Fence { lane: self.lane, epoch });
        let operation = WriteOperation::Append { fence, records };
        let (reply, result) = oneshot::channel();
        self.jobs.blocking_send(WriteJob { operation, reply }).map_err(|_| stopped_error())?;
        result.blocking_recv().map_err(|_| stopped_error())?
    }

    fn needs_reinit(&self) -> bool {
        false
    }

    /// Does nothing, because the embedded log never leaves a transaction open.
    fn end_hanging(self: Box<Self>, _: &[Partition], _: TransactionResult) -> Result<()> {
        Ok(())
    }
}
