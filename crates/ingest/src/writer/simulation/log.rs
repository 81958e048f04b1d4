//! The simulated brokers: the partitions of one lane, with Kafka's transactions, fencing and compaction.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use scrollgate_log::{
    Offset, Record, Topic,
    format::{CommitRecord, SequenceGap},
    hanging::TransactionResult,
};
use scrollgate_protocol::Timestamp;

pub struct StoredRecord {
    pub offset: Offset,
    /// The time in the commit record of the record's transaction, or 0 if it was in none.
    time: Timestamp,
    pub record: Record,
}

#[derive(Default)]
pub struct SimulatedPartition {
    /// The records that have not been aborted or removed.
    pub records: Vec<StoredRecord>,
    /// The low watermark.
    pub start: Offset,
    /// The high watermark.
    pub end: Offset,
    /// The first offset of the open transaction.
    open_from: Option<Offset>,
}

impl SimulatedPartition {
    pub fn last_stable_offset(&self) -> Offset {
        self.open_from.unwrap_or(self.end)
    }

    /// Returns the committed records from `offset` on.
    pub fn readable_from(&self, offset: Offset) -> &[StoredRecord] {
        let index_of = |offset| self.records.partition_point(|stored| stored.offset < offset);
        &self.records[index_of(offset)..index_of(self.last_stable_offset().max(offset))]
    }

    pub fn append(&mut self, record: Record, time: Timestamp) -> Offset {
        self.records.push(StoredRecord { offset: self.end, time, record });
        self.end += 1;
        self.end - 1
    }

    /// Writes the marker that ends the open transaction, if there is one. A marker takes an offset.
    pub fn end_transaction(&mut self, result: TransactionResult) {
        let Some(first) = self.open_from.take() else { return };
        if result == TransactionResult::Abort {
            self.records.retain(|stored| stored.offset < first);
        }
        self.end += 1;
    }

    /// Removes the records below `offset`.
    pub fn trim(&mut self, offset: Offset) {
        self.start = offset.clamp(self.start, self.end);
        self.records.retain(|stored| stored.offset >= offset);
    }

    /// Removes the superseded records that are at least `history` old, from the first `fraction` of
    /// the partition.
    pub fn compact(&mut self, fraction: f64, now: Timestamp, history: Duration) {
        assert!(self.open_from.is_none(), "the simulation compacts only between transactions");
        let end = (self.end as f64 * fraction) as Offset;
        let mut later_keys = BTreeSet::new();
        self.records.reverse();
        self.records.retain(|stored| {
            let is_latest = later_keys.insert(stored.record.key.to_vec());
            is_latest || stored.offset >= end || stored.time > now.less(history)
        });
        self.records.reverse();
    }
}

/// A way in which a commit can go wrong.
#[derive(Debug, Clone)]
pub enum CommitFault {
    /// The transaction is aborted, and the producer gets an error.
    Aborted,
    /// The transaction is committed, but the producer gets an error.
    LostResponse,
    /// The commit succeeds so slowly that the producer has to be replaced.
    Slow,
    /// The transaction ends with this result, but stays open in these topics.
    Hanging(TransactionResult, Vec<Topic>),
}

/// A log with one lane, and therefore one partition for each topic.
#[derive(Default)]
pub struct SimulatedLog {
    pub partitions: BTreeMap<Topic, SimulatedPartition>,
    /// The number of takeovers so far. Only the producer from the last one may commit.
    pub producer_epoch: u64,
    pub next_commit_fault: Option<CommitFault>,
    /// Makes transactions leave out their tombstones.
    pub omits_tombstones: bool,
}

impl SimulatedLog {
    /// Returns the topic's partition, which is empty until it is written to.
    pub fn partition(&mut self, topic: &Topic) -> &mut SimulatedPartition {
        self.partitions.entry(topic.clone()).or_default()
    }

    pub fn has_hanging_transaction(&self) -> bool {
        self.partitions.values().any(|partition| partition.open_from.is_some())
    }

    /// Returns the last commit record, or the default if the lane has none.
    pub fn last_commit(&mut self) -> CommitRecord {
        let records = self.partition(&Topic::Positions).readable_from(0);
        let last = records.iter().rfind(|stored| !SequenceGap::is_gap(&stored.record));
        last.map(|stored| CommitRecord::from_record(&stored.record).unwrap()).unwrap_or_default()
    }

    /// Writes a transaction whose last record is its commit record. Returns the offsets of the records
    /// that were written, and the fault that affected the commit.
    pub fn commit(
        &mut self,
        mut records: Vec<(Topic, Record)>,
    ) -> (Vec<Offset>, Option<CommitFault>) {
        assert!(!self.has_hanging_transaction(), "a transaction began while another was hanging");
        let time = CommitRecord::from_record(&records.last().unwrap().1).unwrap().time;
        records.retain(|(_, record)| record.value.is_some() || !self.omits_tombstones);
        let mut offsets = Vec::new();
        for (topic, record) in records {
            let partition = self.partition(&topic);
            let offset = partition.append(record, time);
            partition.open_from.get_or_insert(offset);
            offsets.push(offset);
        }
        let fault = self.next_commit_fault.take();
        let (result, hanging) = match &fault {
            Some(CommitFault::Aborted) => (TransactionResult::Abort, Vec::new()),
            Some(CommitFault::Hanging(result, topics)) => (*result, topics.clone()),
            _ => (TransactionResult::Commit, Vec::new()),
        };
        for (topic, partition) in &mut self.partitions {
            if !hanging.contains(topic) {
                partition.end_transaction(result);
            }
        }
        (offsets, fault)
    }
}
