//! Appending to and trimming one partition of the embedded log, within a store transaction.

use scrollgate_protocol::Timestamp;
use scrollgate_store::{self as store, Rows, Transaction};

use super::{
    compaction,
    tables::{
        EXTENTS, Extent, LATEST, RECORDS, StoredRecord, first_since, latest_key, partition_key,
        raise_version, record_key,
    },
};
use crate::{Offset, Partition, Record, Topic, format, topic::Cleanup};

/// Modifies one partition within a store transaction. Call [`Self::save`] before the transaction
/// commits, or the partition's offset range is not updated.
pub struct PartitionWriter {
    topic: Topic,
    /// The partition's [`partition_key`].
    key: Vec<u8>,
    extent: Extent,
}

impl PartitionWriter {
    pub fn open(rows: Rows, partition: &Partition) -> store::Result<Self> {
        let key = partition_key(partition);
        let extent = rows.load(EXTENTS, &key)?.unwrap_or_default();
        Ok(Self { topic: partition.topic.clone(), key, extent })
    }

    /// Appends a record and returns its offset.
    ///
    /// Feed topics are compacted later, by [`compaction`]. The other compacted topics keep no history,
    /// so the record that this one supersedes is removed immediately.
    pub fn append(
        &mut self,
        txn: &mut Transaction,
        Record { key, value, header }: Record,
        time: Timestamp,
    ) -> store::Result<Offset> {
        let offset = self.extent.end;
        self.extent.end += 1;
        // The format level is raised by a control record, so both change in one transaction.
        if let (Topic::Control, Some(&version @ ..=format::VERSION)) = (&self.topic, header.first())
        {
            raise_version(txn, version)?;
        }
        if matches!(self.topic, Topic::Positions | Topic::Control | Topic::State | Topic::Consumers)
        {
            let latest = latest_key(&self.key, &key);
            if let Some(superseded) = txn.rows().load(LATEST, &latest)? {
                txn.delete(RECORDS, &record_key(&self.key, superseded))?;
            }
            txn.save(LATEST, &latest, &offset)?;
            if value.is_none() && self.removes_tombstones() {
                txn.delete(LATEST, &latest)?;
                compaction::schedule_tombstone_removal(txn, &self.key, time, offset)?;
            }
        }
        txn.save(
            RECORDS,
            &record_key(&self.key, offset),
            &StoredRecord { time, key, header, value },
        )?;
        Ok(offset)
    }

    /// These topics get a tombstone for every webhook and every consumer, which must not accumulate. They
    /// can be removed soon, because all of their readers are in this process.
    fn removes_tombstones(&self) -> bool {
        matches!(self.topic, Topic::State | Topic::Consumers)
    }

    /// Removes the records below `offset`.
    pub fn trim(&mut self, txn: &mut Transaction, offset: Offset) -> store::Result<()> {
        let first = record_key(&self.key, self.extent.start);
        self.extent.start = offset.clamp(self.extent.start, self.extent.end);
        txn.delete_range(RECORDS, &first, &record_key(&self.key, self.extent.start))
    }

    /// Removes expired records, and stores the partition's offset range. Returns the partition's
    /// key and that range.
    pub fn save(
        mut self,
        txn: &mut Transaction,
        now: Timestamp,
    ) -> store::Result<(Vec<u8>, Extent)> {
        // The retention of events is a setting, which `Log::retain_events` applies.
        if let Cleanup::After(retention) = self.topic.cleanup()
            && self.topic != Topic::Events
        {
            let retained = first_since(txn.rows(), &self.key, self.extent, now.less(retention))?;
            self.trim(txn, retained)?;
        }
        if self.removes_tombstones() {
            compaction::remove_garbage(txn, &self.key, now)?;
        }
        txn.save(EXTENTS, &self.key, &self.extent)?;
        Ok((self.key, self.extent))
    }
}
