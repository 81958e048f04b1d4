//! One process's connection to the simulated log. No call blocks, and the seed decides how many records
//! each poll returns from each partition.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_log::{
    Assignment, ConsumerGroup, Entry, Error, Lane, Log, Offset, Partition, PollResult, ReadOnlyLog,
    Reader, Record, Result, Topic, TransactionalProducer, hanging::TransactionResult,
};
use scrollgate_protocol::{CollectionName, Timestamp};
use scrollgate_runtime::TaskGroup;

use super::{
    Sabotage,
    log::{CommitFault, SimulatedLog, SimulatedPartition},
};

/// Which records a poll returns.
#[derive(Clone)]
pub enum Delivery {
    /// For each partition, either none or a random number up to this one.
    Random(usize),
    /// Up to this many records of one topic.
    Only(Topic, usize),
    Everything,
    Nothing,
}

/// Changes a record on its way to a reader.
pub type Tampering = Box<dyn FnMut(&mut Record) + Send>;

/// What happens between the log and all readers of one process.
pub struct Network {
    random: StdRng,
    pub delivery: Delivery,
    pub tampering: Option<Tampering>,
}

impl Network {
    /// Returns how many records the next poll may take from `topic`.
    fn allowance(&mut self, topic: &Topic) -> usize {
        match &self.delivery {
            Delivery::Random(max) => match self.random.random_bool(0.3) {
                true => 0,
                false => self.random.random_range(1..=*max),
            },
            Delivery::Only(selected, max) if selected == topic => *max,
            Delivery::Everything => usize::MAX,
            Delivery::Only(..) | Delivery::Nothing => 0,
        }
    }
}

#[derive(Clone)]
pub struct LogClient {
    log: Arc<Mutex<SimulatedLog>>,
    pub network: Arc<Mutex<Network>>,
    sabotage: Sabotage,
}

impl LogClient {
    pub fn new(log: &Arc<Mutex<SimulatedLog>>, seed: u64, sabotage: Sabotage) -> Self {
        let random = StdRng::seed_from_u64(seed);
        let network = Network { random, delivery: Delivery::Random(64), tampering: None };
        Self { log: Arc::clone(log), network: Arc::new(Mutex::new(network)), sabotage }
    }

    /// Replaces the delivery, and returns the previous one.
    pub fn set_delivery(&self, delivery: Delivery) -> Delivery {
        std::mem::replace(&mut self.network.lock().delivery, delivery)
    }

    fn offsets(
        &self,
        partitions: &[Partition],
        offset_of: fn(&SimulatedPartition) -> Offset,
    ) -> Result<Vec<Result<Offset>>> {
        let mut log = self.log.lock();
        Ok(partitions.iter().map(|it| Ok(offset_of(log.partition(&it.topic)))).collect())
    }

    fn new_reader(&self) -> Box<dyn Reader> {
        Box::new(LogReader { client: self.clone(), next_offsets: BTreeMap::new() })
    }
}

fn unsupported<T>() -> Result<T> {
    Err(Error::Misconfigured("the simulation has no sources and no consumer groups".into()))
}

#[async_trait]
impl Log for LogClient {
    fn id(&self) -> &str {
        "log"
    }

    fn lanes(&self) -> Lane {
        1
    }

    async fn append(&self, partition: &Partition, record: Record) -> Result<Offset> {
        Ok(self.log.lock().partition(&partition.topic).append(record, Timestamp(0)))
    }

    fn can_leave_transactions_hanging(&self) -> bool {
        true
    }

    async fn high_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        self.offsets(partitions, |partition| partition.end)
    }

    async fn last_stable_offsets(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        self.offsets(partitions, SimulatedPartition::last_stable_offset)
    }

    async fn low_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        self.offsets(partitions, |partition| partition.start)
    }

    /// Writes nothing, because no leader is ever stale. A barrier chooses between a probe and a
    /// watermark by the real clock, so that choice must not affect the run.
    async fn probe(&self, partition: &Partition) -> Result<Offset> {
        Ok(self.log.lock().partition(&partition.topic).end)
    }

    /// Does nothing, because the simulation passes the history to each compaction.
    async fn ensure_history(&self, _: &CollectionName, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn set_history(&self, collection: &CollectionName, history: Duration) -> Result<()> {
        self.ensure_history(collection, history).await
    }

    async fn tombstone_lifetime(&self, _: &Topic, _: Duration) -> Result<Duration> {
        Ok(Duration::MAX)
    }

    async fn retain_events(&self, _: Option<Duration>) -> Result<()> {
        Ok(())
    }

    async fn trim_inbox(&self, _: Lane, offset: Offset) -> Result<()> {
        self.log.lock().partition(&Topic::Inbox).trim(offset);
        Ok(())
    }

    fn reader(&self) -> Result<Box<dyn Reader>> {
        Ok(self.new_reader())
    }

    fn read_only(&self) -> Box<dyn ReadOnlyLog> {
        Box::new(self.clone())
    }

    fn take_over_lane(&self, _: Lane) -> Result<Box<dyn TransactionalProducer>> {
        let mut log = self.log.lock();
        log.producer_epoch += u64::from(self.sabotage != Sabotage::NoFencing);
        Ok(Box::new(LogProducer {
            client: self.clone(),
            epoch: log.producer_epoch,
            min_offsets: BTreeMap::new(),
            needs_reinit: false,
        }))
    }

    fn take_over_source(&self, _: &str) -> Result<Box<dyn TransactionalProducer>> {
        unsupported()
    }

    fn join_group(&self, _: ConsumerGroup, _: &TaskGroup) -> Result<Assignment> {
        unsupported()
    }

    async fn count_members(&self, _: ConsumerGroup) -> Result<usize> {
        unsupported()
    }
}

impl ReadOnlyLog for LogClient {
    fn lanes(&self) -> Lane {
        1
    }

    fn end(&self, partition: &Partition) -> Result<Offset> {
        Ok(self.log.lock().partition(&partition.topic).end)
    }

    fn readable_range(&self, partition: &Partition) -> Result<Range<Offset>> {
        let mut log = self.log.lock();
        let stored = log.partition(&partition.topic);
        Ok(stored.start..stored.last_stable_offset())
    }

    fn reader(&self) -> Result<Box<dyn Reader>> {
        Ok(self.new_reader())
    }
}

struct LogReader {
    client: LogClient,
    next_offsets: BTreeMap<Partition, Offset>,
}

impl Reader for LogReader {
    fn assign(&mut self, partition: &Partition, offset: Offset) -> Result<()> {
        self.next_offsets.insert(partition.clone(), offset);
        Ok(())
    }

    fn unassign(&mut self, partition: &Partition) -> Result<()> {
        self.next_offsets.remove(partition);
        Ok(())
    }

    fn poll(&mut self, _: Duration, _: usize) -> Result<PollResult> {
        let (mut log, mut network) = (self.client.log.lock(), self.client.network.lock());
        let mut polled = PollResult::default();
        for (partition, next) in &mut self.next_offsets {
            let allowance = network.allowance(&partition.topic);
            if allowance == 0 {
                continue;
            }
            let stored = log.partition(&partition.topic);
            if *next != 0 && !(stored.start..=stored.end).contains(next) {
                polled.out_of_range.push(partition.clone());
                continue;
            }
            let readable = stored.readable_from(*next);
            for found in readable.iter().take(allowance) {
                let mut record = found.record.clone();
                if let Some(tampering) = &mut network.tampering {
                    tampering(&mut record);
                }
                let offset = found.offset;
                polled.entries.push(Entry { partition: partition.clone(), offset, record });
                *next = offset + 1;
            }
            if readable.len() <= allowance {
                // Pass the markers and the aborted records.
                *next = stored.last_stable_offset().max(*next);
            }
        }
        self.next_offsets.retain(|partition, _| !polled.out_of_range.contains(partition));
        Ok(polled)
    }

    fn next_offset(&self, partition: &Partition) -> Offset {
        self.next_offsets.get(partition).copied().unwrap_or(0)
    }
}

struct LogProducer {
    client: LogClient,
    epoch: u64,
    min_offsets: BTreeMap<Topic, Offset>,
    needs_reinit: bool,
}

impl TransactionalProducer for LogProducer {
    fn set_min_offset(&mut self, topic: Topic, offset: Offset) {
        self.min_offsets.insert(topic, offset);
    }

    fn commit(&mut self, records: Vec<(Topic, Record)>) -> Result<Offset> {
        let records = records.into_iter().map(|(topic, record)| (topic.partition(0), record));
        Ok(self.commit_to_partitions(records.collect())?.pop().unwrap_or(0))
    }

    fn commit_to_partitions(&mut self, records: Vec<(Partition, Record)>) -> Result<Vec<Offset>> {
        assert!(!self.needs_reinit, "a producer that had to be replaced was used again");
        let mut log = self.client.log.lock();
        if log.producer_epoch != self.epoch {
            return Err(Error::unavailable("commit", "the producer has been fenced"));
        }
        for (Partition { topic, .. }, _) in &records {
            if self.min_offsets.get(topic).is_some_and(|&min| log.partition(topic).end < min) {
                return Err(Error::Truncated(topic.to_string()));
            }
        }
        let records = records.into_iter().map(|(partition, record)| (partition.topic, record));
        let (offsets, fault) = log.commit(records.collect());
        self.needs_reinit = fault.is_some();
        match fault {
            None | Some(CommitFault::Slow | CommitFault::Hanging(TransactionResult::Commit, _)) => {
                Ok(offsets)
            }
            Some(fault) => Err(Error::unavailable("commit", format!("{fault:?}"))),
        }
    }

    fn needs_reinit(&self) -> bool {
        self.needs_reinit
    }

    fn end_hanging(
        self: Box<Self>,
        partitions: &[Partition],
        result: TransactionResult,
    ) -> Result<()> {
        let is_sabotaged = self.client.sabotage == Sabotage::HangingAborted;
        let result = if is_sabotaged { TransactionResult::Abort } else { result };
        for partition in partitions {
            self.client.log.lock().partition(&partition.topic).end_transaction(result);
        }
        Ok(())
    }
}
