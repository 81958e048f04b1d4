//! Spreads a reader's topics over several consumers.
//!
//! librdkafka has no fetch sessions, so each fetch request lists all of its consumer's partitions, and
//! so does the response. With one consumer, every write would cost the node and the broker work for each
//! partition of every collection. With several, a write ends only the fetches of the consumers that
//! have its topics.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, SyncSender},
    },
    time::Duration,
};

use foldhash::HashMap;

use super::{reader::KafkaReader, settings::Settings, watermarks::OffsetClient};
use crate::{Offset, Partition, PollResult, Reader, ReaderWaker, Result, Topic};

/// A consumer gets topics until they have about this many partitions.
const PARTITIONS_PER_CONSUMER: usize = 640;
/// Each consumer has threads, connections and buffers. Beyond this many, they get more topics instead.
const MAX_CONSUMERS: usize = 16;

/// A [`Reader`] that adds a [`KafkaReader`] whenever the last one is full.
pub struct ReaderPool {
    settings: Arc<Settings>,
    watermarks: Arc<OffsetClient>,
    topics_per_reader: usize,
    readers: Vec<KafkaReader>,
    /// Each topic's index in `readers`, which never changes.
    indexes: HashMap<Topic, usize>,
    /// The reader that is polled first. It rotates, so that a busy reader cannot starve the others.
    first: usize,
    /// Whether each reader sends a message to `wake` when its queue stops being empty. A single reader
    /// without a waker waits in librdkafka instead.
    uses_wakeups: bool,
    wake: SyncSender<()>,
    wakeups: Receiver<()>,
}

impl ReaderPool {
    pub fn new(settings: &Arc<Settings>, watermarks: &Arc<OffsetClient>) -> Result<Self> {
        let (wake, wakeups) = mpsc::sync_channel(1);
        Ok(Self {
            settings: Arc::clone(settings),
            watermarks: Arc::clone(watermarks),
            topics_per_reader: PARTITIONS_PER_CONSUMER.div_ceil(settings.lanes.max(1) as usize),
            readers: vec![KafkaReader::new(settings, watermarks)?],
            indexes: HashMap::default(),
            first: 0,
            uses_wakeups: false,
            wake,
            wakeups,
        })
    }

    fn enable_wakeups(&mut self) {
        if !std::mem::replace(&mut self.uses_wakeups, true) {
            self.readers[0].send_wakeups(self.wake.clone());
        }
    }

    /// Chooses the reader for a new topic, and returns its index.
    fn place(&mut self, topic: &Topic) -> Result<usize> {
        let index = self.indexes.len() / self.topics_per_reader % MAX_CONSUMERS;
        if index == self.readers.len() {
            let mut added = KafkaReader::additional(&self.settings, &self.watermarks)?;
            added.send_wakeups(self.wake.clone());
            self.enable_wakeups();
            self.readers.push(added);
        }
        self.indexes.insert(topic.clone(), index);
        Ok(index)
    }

    /// Returns the records that the readers already have.
    fn collect(&mut self, max_bytes: usize) -> Result<PollResult> {
        let mut collected = PollResult::default();
        let mut bytes = 0;
        self.first = (self.first + 1) % self.readers.len();
        let (before, rest) = self.readers.split_at_mut(self.first);
        for reader in rest.iter_mut().chain(before) {
            let Some(room) = max_bytes.checked_sub(bytes) else { break };
            let polled = reader.poll(Duration::ZERO, room)?;
            bytes += polled.entries.iter().map(|entry| entry.record.size()).sum::<usize>();
            collected.entries.extend(polled.entries);
            collected.out_of_range.extend(polled.out_of_range);
        }
        Ok(collected)
    }
}

impl Reader for ReaderPool {
    fn assign(&mut self, partition: &Partition, offset: Offset) -> Result<()> {
        let index = match self.indexes.get(&partition.topic) {
            Some(&index) => index,
            None => self.place(&partition.topic)?,
        };
        self.readers[index].assign(partition, offset)
    }

    fn unassign(&mut self, partition: &Partition) -> Result<()> {
        let index = self.indexes.get(&partition.topic);
        index.map_or(Ok(()), |&index| self.readers[index].unassign(partition))
    }

    fn poll(&mut self, timeout: Duration, max_bytes: usize) -> Result<PollResult> {
        if !self.uses_wakeups {
            return self.readers[0].poll(timeout, max_bytes);
        }
        // A wakeup for records that have already been collected makes one poll return early.
        let polled = self.collect(max_bytes)?;
        let is_empty = polled.entries.is_empty() && polled.out_of_range.is_empty();
        if is_empty && self.wakeups.recv_timeout(timeout).is_ok() {
            return self.collect(max_bytes);
        }
        Ok(polled)
    }

    fn next_offset(&self, partition: &Partition) -> Offset {
        let index = self.indexes.get(&partition.topic);
        index.map_or(0, |&index| self.readers[index].next_offset(partition))
    }

    fn waker(&mut self) -> ReaderWaker {
        self.enable_wakeups();
        let wake = self.wake.clone();
        Arc::new(move || _ = wake.try_send(()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use scrollgate_protocol::limits::MIB;

    use super::*;
    use crate::{Log, Record, format::json_record, kafka::KafkaLog};

    const TIMEOUT: Duration = Duration::from_secs(90);

    /// Polls until there is a result. If each poll may wait for [`TIMEOUT`], a lost wakeup fails the test.
    fn next_result(pool: &mut ReaderPool, wait: Duration) -> PollResult {
        let started = Instant::now();
        loop {
            let polled = tokio::task::block_in_place(|| pool.poll(wait, MIB)).unwrap();
            assert!(started.elapsed() < TIMEOUT, "the pool returned nothing in time");
            if !polled.entries.is_empty() || !polled.out_of_range.is_empty() {
                return polled;
            }
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs Kafka; use tests/run"]
    async fn a_pool_reads_as_one_consumer_would() {
        let settings = Settings {
            brokers: std::env::var("TEST_KAFKA").expect("TEST_KAFKA names a broker; use tests/run"),
            prefix: format!("test-{:x}", rand::random::<u64>()),
            lanes: 1,
            ..Settings::default()
        };
        let log = KafkaLog::connect(settings).await.unwrap();
        let mut pool = ReaderPool::new(&log.settings, &log.watermarks).unwrap();
        pool.topics_per_reader = 1;
        let partitions = [Topic::Positions, Topic::Receipts, Topic::Inbox].map(|t| t.partition(0));
        for partition in &partitions {
            pool.assign(partition, 0).unwrap();
        }
        assert_eq!(pool.readers.len(), 3);

        // The record cannot be compressed, and is larger than an additional consumer's fetch limit.
        let noise = Vec::from_iter(std::iter::repeat_with(rand::random::<u8>).take(3 * MIB));
        let large = Record { value: Some(noise.into()), ..json_record("large", &()) };
        for (offset, record) in (0..).zip([json_record("small", &1), large]) {
            for partition in &partitions {
                log.append(partition, record.clone()).await.unwrap();
                let polled = next_result(&mut pool, TIMEOUT);
                let [entry] = &polled.entries[..] else { panic!("not one record") };
                assert_eq!((&entry.partition, entry.offset), (partition, offset));
                assert!(entry.record == record);
                assert_eq!(pool.next_offset(partition), offset + 1);
            }
        }

        let inbox = &partitions[2];
        log.trim_inbox(0, 2).await.unwrap();
        pool.assign(inbox, 1).unwrap();
        let polled = next_result(&mut pool, Duration::from_millis(100));
        assert_eq!(polled.out_of_range, std::slice::from_ref(inbox));
    }
}
