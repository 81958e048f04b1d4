//! The log, which stores all of scrollgate's data, and the formats of its records.
//!
//! The log is a set of partitioned [`Topic`]s. It is the source of truth, and the only channel
//! between workers and gateways. Everything else on a node's disk is a cache. Each tenant belongs
//! to one [`Lane`], and lane *n* uses partition *n* of every topic except the control topic.
//!
//! # Main types
//!
//! - [`Log`] is the interface that the other crates use. [`kafka::KafkaLog`] implements it on
//!   Kafka, and [`embedded::EmbeddedLog`] on the local disk of a single process.
//! - [`Reader`] reads committed records, and [`TransactionalProducer`] writes records atomically.
//! - [`ReadOnlyLog`] is for tools that must not change the log, such as the audit.
//! - [`mod@format`] defines what the records of each topic contain.
//! - [`FreshnessTracker`] lets a request wait until a local copy of a partition is up to date.
//! - [`TopicTailer`] follows partitions in the background, and passes their records to a sink.
//! - [`inspect`] reads what a node must know about an existing log before it starts.
//! - [`erased`] finds the records of erased objects that compaction has not removed.
//! - [`TopicFault`] describes a topic that an operator has to correct.
//! - [`hanging`] finds transactions that Kafka has left open in some partitions.
//!
//! # Threads and tasks
//!
//! The embedded log has one thread that performs all writes. Besides librdkafka's own threads, the
//! Kafka log has one thread that batches watermark requests, and one for each consumer group that
//! it joins. Each [`TopicTailer`] has a thread. A [`FreshnessTracker`] runs a task while callers
//! are waiting for it to query the log.
//!
//! # Invariants
//!
//! - A reader returns only committed records, in offset order within each partition. A commit can
//!   become visible in one partition before another.
//! - Only the producer from a lane's latest takeover can commit. Membership of a consumer group
//!   suggests which process should take a lane over, but does not fence anything.
//! - After a failed write, the caller cannot know whether the records were stored.
//! - A reader fails on a record in a newer format than this release supports. It never skips one.
//! - No other crate of the server uses rdkafka. `tests/contract.rs` runs the same tests on both
//!   implementations.

pub mod embedded;
pub mod erased;
mod error;
mod fault;
pub mod format;
mod freshness;
pub mod hanging;
pub mod inspect;
pub mod kafka;
mod record;
mod tailer;
mod topic;

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use scrollgate_protocol::CollectionName;
use scrollgate_runtime::TaskGroup;
use tokio::sync::watch;

pub use error::{Error, Result};
pub use fault::{FaultKind, TopicFault};
pub use freshness::{FreshnessTracker, NotCaughtUp, ReadBarrier, with_freshness_timeout};
use hanging::TransactionResult;
pub use record::{Entry, Offset, Record};
pub use tailer::{RecordSink, TopicTailer};
pub use topic::{
    DEFAULT_EVENT_RETENTION, Lane, Partition, REJECTS_RETENTION, Topic, lane_of, lane_of_part,
};

/// The result of one [`Reader::poll`].
#[derive(Debug, Default)]
pub struct PollResult {
    /// The records that were read, in offset order within each partition.
    pub entries: Vec<Entry>,
    /// The partitions that no longer contain the reader's offset, because they were trimmed,
    /// truncated or recreated. The reader stops reading them until they are assigned again.
    pub out_of_range: Vec<Partition>,
}

/// A function that any thread can call to end a reader's wait for records.
pub type ReaderWaker = Arc<dyn Fn() + Send + Sync>;

/// A group of processes that divide the lanes among themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConsumerGroup {
    /// The workers, which run the lanes' writers.
    Writers,
    /// The gateways of one shard, which send hints. `shard_count` is the total number of shards.
    HintSenders { shard: u32, shard_count: u32 },
}

/// The lanes that a [`ConsumerGroup`] currently assigns to this process. The value is `None` until
/// the process has joined the group.
pub type Assignment = watch::Receiver<Option<BTreeSet<Lane>>>;

/// Implements [`Log::high_watermark`] with a request that is not shared with other callers.
async fn unbatched_high_watermark(
    log: &(impl Log + ?Sized),
    partition: &Partition,
) -> Result<(Offset, Instant)> {
    let requested_at = Instant::now();
    Ok((log.high_watermarks(std::slice::from_ref(partition)).await?.remove(0)?, requested_at))
}

/// A partitioned, durable log with transactions and fencing, modelled on Kafka.
///
/// There are two ways to write. Any process may [`append`](Self::append) a single record, as the
/// intake does to the inbox. Records that must be stored atomically, by a single owner, go through
/// a [`TransactionalProducer`]. All records are read through a [`Reader`].
///
/// The `async` methods do not block their thread on the network. The takeover methods do, so call
/// them from a dedicated thread.
#[async_trait]
pub trait Log: Send + Sync {
    /// Returns a string that identifies this log. On Kafka it consists of the cluster id and the
    /// topic prefix.
    ///
    /// Offsets and cursors from one log are meaningless in another, so caches and cursor epochs
    /// depend on this id.
    fn id(&self) -> &str;

    /// Returns a number that changes when `scrollgate scrub --rewrite` has given records new offsets.
    /// Cursors survive that, but caches do not. It is 0 for a log that has never been rewritten.
    fn revision(&self) -> u64 {
        0
    }

    /// Returns the number of lanes, which is fixed when the log is created.
    fn lanes(&self) -> Lane;

    /// Appends one record outside any transaction, and returns its offset once it is durable.
    ///
    /// After an error, the record may or may not have been stored.
    async fn append(&self, partition: &Partition, record: Record) -> Result<Offset>;

    /// Does the same as [`Self::append`], but may wait a few milliseconds, so that the record shares a
    /// request with others for the same partition.
    async fn append_lingering(&self, partition: &Partition, record: Record) -> Result<Offset> {
        self.append(partition, record).await
    }

    /// Returns whether concurrent transactions share the cost of one commit. If they do, nothing is gained
    /// by running fewer at a time.
    fn groups_commits(&self) -> bool {
        false
    }

    /// Returns whether a transaction can be left [`hanging`].
    fn can_leave_transactions_hanging(&self) -> bool {
        false
    }

    /// Returns the high watermark of each partition, in the order of `partitions`.
    ///
    /// The high watermark is the offset after the last record, including the records of open
    /// transactions. A stale leader may report one that is too low, without an error. Use
    /// [`Self::probe`] where that is not acceptable.
    ///
    /// The outer error means that the whole request failed. An inner error concerns one partition,
    /// and is [`Error::MissingTopic`] if its topic does not exist.
    async fn high_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>>;

    /// Returns the high watermark of one partition, and an instant from just before it was
    /// requested from the log.
    ///
    /// The watermark covers the writes that were acknowledged before that instant, unless it came
    /// from a stale leader. The instant can be later than the start of this call, because an
    /// implementation may batch concurrent calls into one request.
    async fn high_watermark(&self, partition: &Partition) -> Result<(Offset, Instant)> {
        unbatched_high_watermark(self, partition).await
    }

    /// Returns the last stable offset of each partition, in the same form as
    /// [`Self::high_watermarks`].
    ///
    /// This is the offset at which the partition's first open transaction starts, or the high
    /// watermark if no transaction is open. A [`Reader`] cannot read past it. The default
    /// implementation suits a log whose transactions are never left open.
    async fn last_stable_offsets(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        self.high_watermarks(partitions).await
    }

    /// Returns the first offset that each partition still has, in the same form as
    /// [`Self::high_watermarks`].
    ///
    /// Compaction does not raise this offset. In a compacted topic, a value above 0 therefore means
    /// that records were deleted by a retention limit or by an operator.
    async fn low_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>>;

    /// Returns what is wrong with the fixed topics, and with the topics of `collections`. Creates the
    /// receipts and rejects topics if they are missing, because no feed depends on their records.
    ///
    /// The default implementation suits a log whose topics an operator cannot change.
    async fn check_topics(&self, _collections: &[CollectionName]) -> Result<Vec<TopicFault>> {
        Ok(Vec::new())
    }

    /// Returns the name under which operators know the topic.
    fn topic_name(&self, topic: &Topic) -> String {
        topic.to_string()
    }

    /// Returns an offset that is higher than that of every record acknowledged in the partition
    /// before this call.
    ///
    /// Unlike a high watermark, the result cannot be out of date. On Kafka this method appends a
    /// small probe record and returns its offset, and a stale leader cannot acknowledge that write.
    /// Readers skip probe records.
    async fn probe(&self, partition: &Partition) -> Result<Offset>;

    /// Creates a topic that a deployment can run without, or validates the existing one. Fails with
    /// [`Error::BadTopic`] if it could lose records or lacks partitions. From then on,
    /// [`Self::check_topics`] includes the topic.
    ///
    /// The default implementation suits a log that creates a partition with its first write.
    async fn ensure_topic(&self, _topic: &Topic) -> Result<()> {
        Ok(())
    }

    /// Creates a collection's feed topic or validates the existing one, and ensures that compaction
    /// keeps every record for at least `history`. A longer history is left unchanged.
    ///
    /// Fails with [`Error::BadTopic`] if the existing topic could lose records or lacks partitions.
    async fn ensure_history(&self, collection: &CollectionName, history: Duration) -> Result<()>;

    /// Does the same as [`Self::ensure_history`], but also shortens a longer history to `history`.
    async fn set_history(&self, collection: &CollectionName, history: Duration) -> Result<()>;

    /// Removes the collection's superseded records that are older than `history`.
    ///
    /// The default implementation does nothing, because Kafka's log cleaner compacts topics in the
    /// background. The embedded log compacts feeds only when this method is called.
    async fn compact(&self, _collection: &CollectionName, _history: Duration) -> Result<()> {
        Ok(())
    }

    /// Returns for how long a compacted topic keeps a tombstone at least. A copy of the topic that is older
    /// than this can no longer be brought up to date. `history` is zero unless the topic has feeds.
    async fn tombstone_lifetime(&self, topic: &Topic, history: Duration) -> Result<Duration>;

    /// Makes the events topic keep its records for `retention`. With `None` it keeps them for
    /// [`DEFAULT_EVENT_RETENTION`], or for longer if a Kafka topic is already set to that.
    ///
    /// The embedded log removes expired events only when this method is called.
    async fn retain_events(&self, retention: Option<Duration>) -> Result<()>;

    /// Removes a lane's inbox records below `offset`. The inbox has no retention limit, so this is
    /// the only way in which decided records are removed.
    async fn trim_inbox(&self, lane: Lane, offset: Offset) -> Result<()>;

    /// Creates a reader that has no partitions assigned.
    fn reader(&self) -> Result<Box<dyn Reader>>;

    /// Returns blocking, read-only access to this log, as the functions in [`inspect`] need it.
    fn read_only(&self) -> Box<dyn ReadOnlyLog>;

    /// Returns a new producer for the lane, and fences all of the lane's earlier producers.
    ///
    /// Blocks until any transaction that an earlier producer had in progress has been committed or
    /// aborted. From then on, commits by earlier producers fail.
    fn take_over_lane(&self, lane: Lane) -> Result<Box<dyn TransactionalProducer>>;

    /// Returns a new producer for the part of a source that `name` identifies.
    ///
    /// On Kafka this blocks and fences like [`Self::take_over_lane`]. The embedded log does not
    /// fence sources, because only one process runs them. A source writes to any lane, so it must
    /// use [`TransactionalProducer::commit_to_partitions`].
    fn take_over_source(&self, name: &str) -> Result<Box<dyn TransactionalProducer>>;

    /// Joins `group` until `tasks` stops, and returns the lanes that are assigned to this process.
    ///
    /// The assignment is advisory: two processes can both believe that they own a lane. Only
    /// [`Self::take_over_lane`] fences the previous owner. The embedded log assigns every lane to
    /// its one process.
    fn join_group(&self, group: ConsumerGroup, tasks: &TaskGroup) -> Result<Assignment>;

    /// Returns the number of processes in `group`. One that has died is counted until its session
    /// times out.
    async fn count_members(&self, group: ConsumerGroup) -> Result<usize>;
}

/// Read access to an existing log, for a tool that must not create topics or write records.
///
/// Every method may block.
pub trait ReadOnlyLog: Send {
    /// Returns the number of lanes that the log was created with.
    fn lanes(&self) -> Lane;

    /// Returns the partition's high watermark, which includes the records of open transactions.
    fn end(&self, partition: &Partition) -> Result<Offset>;

    /// Returns the offsets that can be read now: from the low watermark to the last stable offset.
    /// The range is empty if the partition does not exist.
    fn readable_range(&self, partition: &Partition) -> Result<Range<Offset>>;

    /// Creates a reader that has no partitions assigned.
    fn reader(&self) -> Result<Box<dyn Reader>>;
}

/// Reads committed records from a set of partitions.
///
/// A reader never returns probe records, or the records of open or aborted transactions. It does
/// not store its offsets in the log, so the caller chooses where to start.
///
/// To read a partition up to a known end offset, call [`poll`](Self::poll) until
/// [`next_offset`](Self::next_offset) reaches that offset. Do not wait for a record just below the
/// end, because there may be none.
///
/// Every method may block, so use a reader on a dedicated thread.
pub trait Reader: Send {
    /// Starts reading `partition` at `offset`, or seeks to `offset` if the partition is already
    /// assigned. Other assigned partitions are not affected.
    ///
    /// Offset 0 means the earliest record that still exists, and is never out of range.
    fn assign(&mut self, partition: &Partition, offset: Offset) -> Result<()>;

    /// Stops reading `partition`, if it is assigned.
    fn unassign(&mut self, partition: &Partition) -> Result<()>;

    /// Waits up to `timeout` for a record, and then returns the records that are available without
    /// further waiting. The result may be empty.
    ///
    /// `max_bytes` is a soft limit: the result can exceed it, so that a large record is still
    /// returned.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NewerFormat`] for a record that a newer release wrote. The reader recovers
    /// from temporary failures by itself, so do not keep polling after any error.
    fn poll(&mut self, timeout: Duration, max_bytes: usize) -> Result<PollResult>;

    /// Returns the offset below which [`Self::poll`] has returned every committed record, or 0 if
    /// the partition is not assigned.
    ///
    /// This offset also advances past transaction markers, aborted records and probes, so it can
    /// rise after a poll that returned nothing.
    fn next_offset(&self, partition: &Partition) -> Offset;

    /// Returns a function that makes the current or the next [`Self::poll`] return without waiting. With
    /// the default implementation, the poll waits for its timeout.
    fn waker(&mut self) -> ReaderWaker {
        Arc::new(|| {})
    }
}

/// Writes records atomically on behalf of one lane, or one part of a source.
///
/// A producer comes from [`Log::take_over_lane`] or [`Log::take_over_source`], and is fenced by the
/// next takeover of the same lane or part. Drop the producer and take over again in two cases:
///
/// - A commit has failed. The transaction may have been committed nevertheless, so it is not safe
///   to abort it and continue. After the takeover, read the log to find out what was stored.
/// - A commit has succeeded, but [`needs_reinit`](Self::needs_reinit) returns `true`.
///
/// Every method may block, so use a producer on a dedicated thread.
pub trait TransactionalProducer: Send {
    /// Declares that this lane's partition of `topic` is known to have reached `offset`.
    ///
    /// If the partition turns out to be shorter, it must have been recreated or truncated. A commit
    /// to it then fails with [`Error::Truncated`], and none of its records are committed.
    fn set_min_offset(&mut self, topic: Topic, offset: Offset);

    /// Writes each record to this lane's partition of its topic, in one transaction, and returns
    /// the offset of the last record (0 if there are no records).
    ///
    /// Either all of the records are committed or none are. After an error the caller cannot know
    /// which, and must drop this producer and take the lane over again.
    fn commit(&mut self, records: Vec<(Topic, Record)>) -> Result<Offset>;

    /// Does the same as [`Self::commit`] for records in any partitions, and returns the offset of
    /// each record, in the order of `records`.
    fn commit_to_partitions(&mut self, records: Vec<(Partition, Record)>) -> Result<Vec<Offset>>;

    /// Returns whether this producer must be replaced by a new takeover, although its last commit
    /// succeeded. Check this after every commit.
    ///
    /// On Kafka, another transaction is unsafe if the commit was slow enough to have been retried,
    /// or if its records did not become readable and so may be [`hanging`].
    fn needs_reinit(&self) -> bool;

    /// Commits or aborts the [`hanging`] transaction that an earlier producer of the same lane or
    /// part left in `partitions`. Transactions of other lanes and parts are not affected.
    ///
    /// This method consumes the producer. Take over again afterwards, which waits until the
    /// transaction has ended. Choose `partitions` with [`hanging::blocked_but_writable`].
    fn end_hanging(
        self: Box<Self>,
        partitions: &[Partition],
        result: TransactionResult,
    ) -> Result<()>;
}
