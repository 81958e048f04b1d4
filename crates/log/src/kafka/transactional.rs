//! The Kafka implementation of [`TransactionalProducer`].
//!
//! A producer must not begin a transaction while its previous one could still interfere with it.
//! That can happen in two ways, and both make `needs_reinit` return `true`:
//!
//! - librdkafka silently retries a slow commit request. The delayed duplicate could end the next
//!   transaction halfway through (KAFKA-17754).
//! - The previous transaction is [hanging](crate::hanging). If the next one were aborted, its
//!   marker would abort the hanging records too.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rdkafka::{
    Offset as KafkaOffset,
    error::RDKafkaErrorCode,
    producer::{BaseProducer, BaseRecord, Producer},
};
use scrollgate_runtime::PlantedBug;

use super::{
    client::{self, DropInBackground, failed_to},
    deliveries::{self, DeliveryContext},
    probe_record,
    settings::Settings,
    watermarks::OffsetClient,
};
use crate::{
    Error, Lane, Offset, Partition, Record, Result, Topic, TransactionalProducer,
    hanging::TransactionResult,
};

/// If a writer dies and no other takes over, its open transaction blocks the lane's readers for
/// this long. With a much shorter timeout, the death of a broker would fail the transaction.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15);
/// How long librdkafka waits before it retries a request. A commit that takes nearly this long may
/// have been retried, and so forces a new takeover.
const RETRY_BACKOFF: Duration = Duration::from_millis(250);
/// The retry backoff of producers that are created within [`SLOW_PERIOD`] of a slow commit. Without
/// it, every commit to a slow cluster would force a takeover.
const SLOW_RETRY_BACKOFF: Duration = Duration::from_secs(1);
/// How long the cluster is assumed to be slow after a slow commit.
const SLOW_PERIOD: Duration = Duration::from_secs(10);
/// How long to wait for committed records to become readable. After this time the transaction may
/// be hanging, which forces a new takeover.
const MARKER_TIMEOUT: Duration = Duration::from_secs(3);

/// The time of the last slow commit by any producer in this process.
static LAST_SLOW_COMMIT: Mutex<Option<Instant>> = Mutex::new(None);

/// A Kafka producer that holds the transactional id of one lane, or of one part of a source.
pub struct KafkaTransactionalProducer {
    settings: Arc<Settings>,
    stable_watermarks: Arc<OffsetClient>,
    /// The lane that `commit` and `set_min_offset` refer to.
    lane: Lane,
    producer: DropInBackground<BaseProducer<DeliveryContext>>,
    /// For each partition, the lowest offset that its next record may get. A lower offset means
    /// that the topic has been recreated or truncated.
    min_offsets: HashMap<Partition, Offset>,
    /// This producer's `retry.backoff.ms`.
    backoff: Duration,
    needs_reinit: bool,
}

impl KafkaTransactionalProducer {
    /// Creates a producer with the transactional id `<prefix>.<name>`. This fences earlier
    /// producers with that id, and waits until their last transaction has ended.
    pub fn take_over(
        settings: &Arc<Settings>,
        stable_watermarks: &Arc<OffsetClient>,
        name: &str,
        lane: Lane,
    ) -> Result<Self> {
        let is_slow = LAST_SLOW_COMMIT.lock().is_some_and(|at| at.elapsed() < SLOW_PERIOD);
        let backoff = if is_slow { SLOW_RETRY_BACKOFF } else { RETRY_BACKOFF };
        let mut transactional_id = format!("{}.{name}", settings.prefix);
        if PlantedBug::NoFencing.is_active() {
            transactional_id += &format!(".{}", std::process::id());
        }
        let mut config = settings.producer_config();
        config
            .set("transactional.id", transactional_id)
            .set("transaction.timeout.ms", TRANSACTION_TIMEOUT.as_millis().to_string())
            .set("retry.backoff.ms", backoff.as_millis().to_string())
            .set("retry.backoff.max.ms", SLOW_RETRY_BACKOFF.as_millis().to_string())
            // Topics are created before they are written to, so a missing topic has been deleted.
            // The default would wait 30 s for it to appear.
            .set("topic.metadata.propagation.max.ms", "1000")
            .set("linger.ms", "1");
        let producer: DropInBackground<BaseProducer<DeliveryContext>> =
            settings.create_client(&config)?;
        deliveries::enable_notifications(&producer);
        producer.init_transactions(TRANSACTION_TIMEOUT).map_err(|error| {
            match error.rdkafka_error_code() {
                Some(RDKafkaErrorCode::TransactionalIdAuthorizationFailed) => {
                    client::not_allowed("write", "its transactional ids")
                }
                _ => Error::unavailable("take over the lane", error),
            }
        })?;
        Ok(Self {
            settings: Arc::clone(settings),
            stable_watermarks: Arc::clone(stable_watermarks),
            lane,
            producer,
            min_offsets: HashMap::default(),
            backoff,
            needs_reinit: false,
        })
    }

    /// Begins a transaction, sends the records, and returns their offsets once all are
    /// acknowledged. The transaction is left open.
    fn begin_and_send(&self, records: &[(Partition, Record)]) -> Result<Vec<Offset>> {
        self.producer.begin_transaction().map_err(failed_to("begin a transaction"))?;
        let started = Instant::now();
        // librdkafka registers a transaction's partitions 1 ms after the first record, and needs another
        // request for those that appear later. So each partition's first record goes ahead of the rest.
        let mut partitions = HashSet::default();
        let (first, rest): (Vec<_>, Vec<_>) =
            records.iter().enumerate().partition(|&(index, (partition, _))| {
                (index == 0 || records[index - 1].0 != *partition) && partitions.insert(partition)
            });
        let (mut named_topic, mut name) = (None, String::new());
        for (index, (Partition { topic, lane }, record)) in first.into_iter().chain(rest) {
            if named_topic.replace(topic) != Some(topic) {
                name = self.settings.topic_name(topic);
            }
            let mut message = BaseRecord::with_opaque_to(&name, index)
                .partition(lane.cast_signed())
                .key(&record.key[..])
                .headers(client::headers(record));
            message.payload = record.value.as_deref();
            // With many projections, a transaction can be larger than the producer's queue. A record
            // leaves the queue when its delivery report is polled.
            while let Err((error, unsent)) = self.producer.send(message) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull)
                    || started.elapsed() > TRANSACTION_TIMEOUT
                {
                    return Err(Error::unavailable("write", error));
                }
                self.producer.poll(Duration::from_millis(5));
                message = unsent;
            }
        }
        self.await_deliveries(records.len())
    }

    /// Waits for `count` delivery reports, and returns the offsets in the order of the records.
    ///
    /// rdkafka's `commit_transaction` would also wait for the deliveries, but in steps of 100 ms.
    fn await_deliveries(&self, count: usize) -> Result<Vec<Offset>> {
        let started = Instant::now();
        let mut offsets = vec![0; count];
        let mut delivered = 0;
        while delivered < count {
            let reports = deliveries::next_reports(&self.producer);
            if reports.is_empty() && started.elapsed() > TRANSACTION_TIMEOUT {
                return Err(Error::unavailable("write", "Kafka did not answer in time"));
            }
            for (index, offset) in reports {
                offsets[index] = client::delivered_offset(offset.map_err(failed_to("write"))?)?;
                delivered += 1;
            }
        }
        Ok(offsets)
    }

    /// Waits up to [`MARKER_TIMEOUT`] until the last stable offset of each partition has passed the
    /// transaction that was just committed, and returns whether they all did.
    ///
    /// `first_offsets` has the offset of the transaction's first record in each of its partitions.
    /// `commit_time` is how long the commit took.
    fn becomes_readable(
        &self,
        first_offsets: &HashMap<Partition, Offset>,
        commit_time: Duration,
    ) -> bool {
        // Sources write to the rejects topic too. If another producer's earlier transaction blocks
        // that partition, do not wait for it.
        let is_done = |partition: &Partition, stable_offset| {
            stable_offset >= self.min_offsets[partition]
                || partition.topic == Topic::Rejects && stable_offset < first_offsets[partition]
        };
        let started = Instant::now();
        let mut partitions = Vec::from_iter(first_offsets.keys().cloned());
        // Writing the markers takes about as long as the commit did. An earlier query would only add to
        // the brokers' work.
        let min_delay = commit_time.clamp(Duration::from_micros(500), Duration::from_millis(8));
        while !partitions.is_empty() && started.elapsed() < MARKER_TIMEOUT {
            thread::sleep((started.elapsed() / 2).max(min_delay));
            let stable_offsets = self.stable_watermarks.fetch(&partitions, KafkaOffset::End);
            let mut stable_offsets = stable_offsets.unwrap_or_default().into_iter();
            partitions.retain(|partition| {
                !matches!(stable_offsets.next(), Some(Ok(offset)) if is_done(partition, offset))
            });
        }
        partitions.is_empty()
    }
}

impl TransactionalProducer for KafkaTransactionalProducer {
    fn set_min_offset(&mut self, topic: Topic, offset: Offset) {
        self.min_offsets.insert(topic.partition(self.lane), offset);
    }

    fn commit(&mut self, records: Vec<(Topic, Record)>) -> Result<Offset> {
        let lane = self.lane;
        let records =
            records.into_iter().map(|(topic, record)| (Partition { topic, lane }, record));
        Ok(self.commit_to_partitions(records.collect())?.pop().unwrap_or_default())
    }

    fn commit_to_partitions(&mut self, records: Vec<(Partition, Record)>) -> Result<Vec<Offset>> {
        let offsets = self.begin_and_send(&records)?;
        let mut first_offsets = HashMap::default();
        let mut index = 0;
        for run in records.chunk_by(|(a, _), (b, _)| a == b) {
            let (partition, run_offsets) = (&run[0].0, &offsets[index..index + run.len()]);
            index += run.len();
            // A producer silently continues writing to a recreated topic, so check the offsets
            // before committing.
            let min_offset = self.min_offsets.insert(partition.clone(), offsets[index - 1] + 1);
            if min_offset > Some(run_offsets[0]) || !run_offsets.is_sorted_by(|a, b| a < b) {
                return Err(Error::Truncated(self.settings.topic_name(&partition.topic)));
            }
            first_offsets.entry(partition.clone()).or_insert(run_offsets[0]);
        }
        let started = Instant::now();
        self.producer.commit_transaction(TRANSACTION_TIMEOUT).map_err(failed_to("commit"))?;
        // A slow commit may have been sent twice, and the delayed duplicate could end this
        // producer's next transaction halfway through (KAFKA-17754). A retry cannot be sent before
        // the backoff has elapsed, and the factor of 0.8 leaves a safety margin.
        let was_slow = started.elapsed() > self.backoff.mul_f64(0.8);
        if was_slow {
            *LAST_SLOW_COMMIT.lock() = Some(Instant::now());
        }
        // If this transaction is hanging, the next must not begin, because aborting the next would
        // abort these records too.
        self.needs_reinit = was_slow || !self.becomes_readable(&first_offsets, started.elapsed());
        Ok(offsets)
    }

    fn needs_reinit(&self) -> bool {
        self.needs_reinit
    }

    fn end_hanging(
        self: Box<Self>,
        partitions: &[Partition],
        result: TransactionResult,
    ) -> Result<()> {
        // Write a probe to each partition, so that this transaction's marker is written there. The
        // marker also ends the hanging transaction.
        let probes =
            Vec::from_iter(partitions.iter().map(|partition| (partition.clone(), probe_record())));
        let ended = self.begin_and_send(&probes).and_then(|_| {
            let ended = match result {
                TransactionResult::Commit => self.producer.commit_transaction(TRANSACTION_TIMEOUT),
                TransactionResult::Abort => self.producer.abort_transaction(TRANSACTION_TIMEOUT),
            };
            ended.map_err(failed_to("end a hanging transaction"))
        });
        if ended.is_err() && result == TransactionResult::Commit {
            tracing::error!(?partitions, "could not commit what may be hanging, so it may be lost");
        }
        ended
    }
}
