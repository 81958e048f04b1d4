//! The Kafka implementation of [`Reader`].

use std::{
    sync::{Arc, mpsc::SyncSender},
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use rdkafka::{
    ClientConfig, Message, Offset as KafkaOffset,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaError, RDKafkaErrorCode},
    message::{BorrowedMessage, Headers},
};

use super::{
    PROBE_KEY,
    client::{DropInBackground, HEADER, LoggingContext, failed_to, not_allowed},
    settings::Settings,
    watermarks::OffsetClient,
};
use crate::{Entry, Error, Offset, Partition, PollResult, Reader, Record, Result, Topic, format};

/// The delay before a failed [`KafkaReader::check_ranges`] is retried.
const RANGE_CHECK_RETRY_DELAY: Duration = Duration::from_millis(200);

/// A `read_committed` consumer whose partitions are assigned manually. It joins no group.
pub struct KafkaReader {
    settings: Arc<Settings>,
    watermarks: Arc<OffsetClient>,
    consumer: DropInBackground<BaseConsumer<LoggingContext>>,
    /// The topics that have been assigned, by their full names.
    topics: HashMap<String, Topic>,
    assigned: HashMap<Partition, KafkaReadState>,
    /// When to call [`Self::check_ranges`]. This is set after librdkafka reports that an offset is
    /// out of range.
    check_ranges_at: Option<Instant>,
}

/// The reader's progress in one assigned partition.
struct KafkaReadState {
    /// The offset after the last record received, or the assigned offset if none has been received.
    next: Offset,
    /// librdkafka's position at the time of the assignment. librdkafka keeps reporting the position
    /// from an earlier assignment until it consumes something, so this value must be ignored.
    stale_position: Option<Offset>,
}

impl KafkaReader {
    pub fn new(settings: &Arc<Settings>, watermarks: &Arc<OffsetClient>) -> Result<Self> {
        Self::with_config(settings, watermarks, &Self::config(settings))
    }

    /// Creates a further reader for a [pool](super::reader_pool). A pool can have many, so each has small
    /// buffers, and fetches less often while its topics are idle.
    pub fn additional(settings: &Arc<Settings>, watermarks: &Arc<OffsetClient>) -> Result<Self> {
        let mut config = Self::config(settings);
        config
            .set("queued.max.messages.kbytes", "4096")
            // Kafka still returns a record that exceeds these limits, if it is the first of the response.
            .set("message.max.bytes", "2097152")
            .set("fetch.max.bytes", "2097152")
            .set("fetch.wait.max.ms", "500");
        Self::with_config(settings, watermarks, &config)
    }

    /// Makes the reader send a message whenever its queue stops being empty, unless the channel is full.
    pub fn send_wakeups(&mut self, wake: SyncSender<()>) {
        self.consumer.set_nonempty_callback(move || _ = wake.try_send(()));
    }

    fn config(settings: &Settings) -> ClientConfig {
        let mut config = settings.consumer_config("reader");
        config
            .set("isolation.level", "read_committed")
            // With the default, an offset that is out of range would silently skip records.
            .set("auto.offset.reset", "error")
            .set("check.crcs", "true")
            // No offset is ever committed, so librdkafka need not store one for each record.
            .set("enable.auto.offset.store", "false")
            .set("queued.max.messages.kbytes", "16384")
            .set("fetch.max.bytes", "16777216")
            // With the default, fetching would stall for a second whenever the queue fills.
            .set("fetch.queue.backoff.ms", "10")
            // A newly assigned partition waits up to this long for the current fetch to return.
            .set("fetch.wait.max.ms", "100")
            .set("fetch.error.backoff.ms", "100");
        config
    }

    fn with_config(
        settings: &Arc<Settings>,
        watermarks: &Arc<OffsetClient>,
        config: &ClientConfig,
    ) -> Result<Self> {
        Ok(Self {
            settings: Arc::clone(settings),
            watermarks: Arc::clone(watermarks),
            consumer: settings.create_client(config)?,
            topics: HashMap::default(),
            assigned: HashMap::default(),
            check_ranges_at: None,
        })
    }

    /// Returns librdkafka's position in the partition, if it has one. Unlike the offsets of
    /// received messages, the position advances past transaction markers and aborted records.
    #[expect(unsafe_code, reason = "the safe call queries every partition, via another thread")]
    fn position(&self, partition: &Partition) -> Option<Offset> {
        let list =
            self.settings.partition_list([(partition.clone(), KafkaOffset::Invalid)]).ok()?;
        // SAFETY: the client and the list both outlive the call, which only fills in the list.
        unsafe {
            rdkafka::bindings::rd_kafka_position(self.consumer.client().native_ptr(), list.ptr())
        };
        match list.elements().first()?.offset() {
            KafkaOffset::Offset(offset) => Some(offset.cast_unsigned()),
            _ => None,
        }
    }

    /// Finds, unassigns and returns the partitions whose offset is out of range.
    ///
    /// librdkafka stops fetching such a partition, but its error does not identify the partition.
    /// This method therefore fetches the offset ranges of all assigned partitions, and reassigns
    /// those that are not out of range, in case they were stopped.
    fn check_ranges(&mut self) -> Result<Vec<Partition>> {
        let partitions: Vec<_> = self.assigned.keys().cloned().collect();
        let boundaries = [KafkaOffset::Beginning, KafkaOffset::End];
        let [Ok(starts), Ok(ends)] =
            boundaries.map(|boundary| self.watermarks.fetch(&partitions, boundary))
        else {
            self.check_ranges_at = Some(Instant::now() + RANGE_CHECK_RETRY_DELAY);
            return Ok(Vec::new());
        };
        self.check_ranges_at = None;
        let mut out_of_range = Vec::new();
        for (partition, range) in partitions.into_iter().zip(starts.into_iter().zip(ends)) {
            let next = self.next_offset(&partition);
            // The control topic may have been truncated and have grown again since the error. Its copy has
            // no other check of continuity, and is cheap to read again.
            let is_lost = partition.topic == Topic::Control
                || matches!(range, (Ok(start), Ok(end)) if !(start..=end).contains(&next));
            if next != 0 && is_lost {
                self.unassign(&partition)?;
                out_of_range.push(partition);
            } else {
                self.assign(&partition, next)?;
            }
        }
        Ok(out_of_range)
    }
}

impl Reader for KafkaReader {
    fn unassign(&mut self, partition: &Partition) -> Result<()> {
        if self.assigned.remove(partition).is_some() {
            let list = self.settings.partition_list([(partition.clone(), KafkaOffset::Invalid)])?;
            self.consumer.incremental_unassign(&list).map_err(failed_to("unassign a partition"))?;
        }
        Ok(())
    }

    fn assign(&mut self, partition: &Partition, offset: Offset) -> Result<()> {
        self.unassign(partition)?;
        let start = match offset {
            0 => KafkaOffset::Beginning,
            offset => KafkaOffset::Offset(offset.cast_signed()),
        };
        let list = self.settings.partition_list([(partition.clone(), start)])?;
        self.consumer.incremental_assign(&list).map_err(failed_to("assign a partition"))?;
        self.topics.insert(self.settings.topic_name(&partition.topic), partition.topic.clone());
        let state = KafkaReadState { next: offset, stale_position: self.position(partition) };
        self.assigned.insert(partition.clone(), state);
        Ok(())
    }

    fn poll(&mut self, mut timeout: Duration, max_bytes: usize) -> Result<PollResult> {
        let mut polled = PollResult::default();
        if self.check_ranges_at.is_some_and(|at| at <= Instant::now()) {
            polled.out_of_range = self.check_ranges()?;
        }
        // Only the first poll waits, because `take` leaves a timeout of zero.
        let mut bytes = 0;
        while bytes <= max_bytes
            && let Some(message) = self.consumer.poll(std::mem::take(&mut timeout))
        {
            let message = match message {
                Ok(message) => message,
                Err(error) => {
                    if is_out_of_range(error)? {
                        self.check_ranges_at.get_or_insert_with(Instant::now);
                    }
                    break;
                }
            };
            let Some(topic) = self.topics.get(message.topic()) else { continue };
            let partition = topic.partition(message.partition().cast_unsigned());
            let Some(state) = self.assigned.get_mut(&partition) else { continue };
            let offset = message.offset().cast_unsigned();
            let record = to_record(&message);
            *state = KafkaReadState { next: offset + 1, stale_position: None };
            let is_external = matches!(topic, Topic::External(_));
            if !is_external {
                format::check_version(&record)?;
            }
            bytes += record.size() + size_of::<Entry>();
            if is_external || record.key != PROBE_KEY {
                polled.entries.push(Entry { partition, offset, record });
            }
        }
        Ok(polled)
    }

    fn next_offset(&self, partition: &Partition) -> Offset {
        let Some(state) = self.assigned.get(partition) else { return 0 };
        let position =
            self.position(partition).filter(|&offset| Some(offset) != state.stale_position);
        position.unwrap_or(0).max(state.next)
    }
}

/// Classifies an error from polling. Returns `true` if an offset is out of range, and `false` for
/// the many errors that librdkafka recovers from by itself. A fatal error is returned as `Err`.
fn is_out_of_range(error: KafkaError) -> Result<bool> {
    match (error.rdkafka_error_code(), &error) {
        (Some(RDKafkaErrorCode::AutoOffsetReset), _) => Ok(true),
        (Some(RDKafkaErrorCode::TopicAuthorizationFailed), _) => {
            Err(not_allowed("read", "the topics"))
        }
        (Some(RDKafkaErrorCode::BadMessage), _) => Err(Error::Corrupt),
        (_, KafkaError::MessageConsumptionFatal(_)) => Err(Error::unavailable("read", error)),
        _ => Ok(false),
    }
}

/// Copies a message out of librdkafka's buffer. A missing key or header becomes empty.
fn to_record(message: &BorrowedMessage) -> Record {
    let own_header =
        message.headers().and_then(|headers| headers.iter().find(|header| header.key == HEADER));
    Record {
        key: Bytes::copy_from_slice(message.key().unwrap_or_default()),
        value: message.payload().map(Bytes::copy_from_slice),
        header: Bytes::copy_from_slice(
            own_header.and_then(|header| header.value).unwrap_or_default(),
        ),
    }
}
