//! Compaction of the embedded log's feed partitions. It runs in small steps, separately from
//! appends, so that it adds little to their latency.
//!
//! Each step has two phases. The first scans new records, tracks the latest record of each key in
//! [`LATEST`], and lists the records that they supersede in [`GARBAGE`]. The second removes the
//! listed records that are older than the collection's history.

use scrollgate_protocol::Timestamp;
use scrollgate_store::{Result, Rows, Transaction, decode};

use super::tables::{
    GARBAGE, LATEST, RECORDS, SCANNED_TO, latest_key, partition_key, record_key, records,
};
use crate::{Offset, Partition};

/// The most records that one step scans, and also the most that it removes.
const STEP_RECORDS: usize = 2_000;
/// How much longer a tombstone is kept than other records of the same age, so that readers have
/// ample time to see it.
pub const TOMBSTONE_DELAY_MILLIS: u64 = 60_000;

/// Returns a key of [`GARBAGE`]. A partition's keys sort by time, and end with the 8-byte offset.
fn garbage_key(partition: &[u8], time: Timestamp, offset: Offset) -> Vec<u8> {
    [partition, &time.0.to_be_bytes(), &offset.to_be_bytes()].concat()
}

/// Returns up to [`STEP_RECORDS`] garbage entries that are older than `before`, each as its key in
/// [`GARBAGE`] and the offset of its record.
fn expired_garbage(
    rows: Rows,
    partition: &[u8],
    before: Timestamp,
) -> Result<Vec<(Vec<u8>, Offset)>> {
    let end = garbage_key(partition, before, 0);
    let mut expired = Vec::new();
    for row in rows.ascending(GARBAGE, partition, partition)?.take(STEP_RECORDS) {
        let (key, _) = row?;
        if *key >= *end {
            break;
        }
        expired.push((key.into(), Offset::from_be_bytes(decode(&key[key.len() - 8..])?)));
    }
    Ok(expired)
}

/// Returns whether [`run_step`] has records to scan or remove in a partition that ends at `end`.
pub fn has_work(rows: Rows, partition: &Partition, end: Offset, before: Timestamp) -> Result<bool> {
    let partition = partition_key(partition);
    let has_unscanned = rows.load(SCANNED_TO, &partition)?.unwrap_or(0) < end;
    // A history of `forever` makes `before` zero. Nothing can be removed then, so skip the scan
    // too.
    let keeps_all = before == Timestamp(0);
    Ok(!keeps_all && (has_unscanned || !expired_garbage(rows, &partition, before)?.is_empty()))
}

/// Runs one step of compaction. Only records that were written before `before` are removed.
pub fn run_step(txn: &mut Transaction, partition: &Partition, before: Timestamp) -> Result<()> {
    let partition = partition_key(partition);
    let first = txn.rows().load(SCANNED_TO, &partition)?.unwrap_or(0);
    let unscanned = records(txn.rows(), &partition, first)?.take(STEP_RECORDS).map(|row| {
        row.map(|(offset, time, record)| {
            (offset, time, latest_key(&partition, &record.key), record.value.is_none())
        })
    });
    for (offset, mut time, key, is_tombstone) in unscanned.collect::<Result<Vec<_>>>()? {
        if let Some((old_offset, old_time)) = txn.rows().load::<(_, Timestamp)>(LATEST, &key)? {
            txn.put(GARBAGE, &garbage_key(&partition, old_time, old_offset), b"")?;
            // A key's records must be removed in offset order, even if the clock has moved
            // backwards.
            time = time.max(old_time);
        }
        if is_tombstone {
            txn.delete(LATEST, &key)?;
            schedule_tombstone_removal(txn, &partition, time, offset)?;
        } else {
            txn.save(LATEST, &key, &(offset, time))?;
        }
        txn.save(SCANNED_TO, &partition, &(offset + 1))?;
    }
    remove_garbage(txn, &partition, before)
}

/// Lists the tombstone at `offset` as garbage, dated [`TOMBSTONE_DELAY_MILLIS`] after `time`.
pub fn schedule_tombstone_removal(
    txn: &mut Transaction,
    partition: &[u8],
    time: Timestamp,
    offset: Offset,
) -> Result<()> {
    txn.put(
        GARBAGE,
        &garbage_key(partition, Timestamp(time.0 + TOMBSTONE_DELAY_MILLIS), offset),
        b"",
    )
}

/// Removes up to [`STEP_RECORDS`] records that are listed as garbage and older than `before`.
pub fn remove_garbage(txn: &mut Transaction, partition: &[u8], before: Timestamp) -> Result<()> {
    for (key, offset) in expired_garbage(txn.rows(), partition, before)? {
        txn.delete(RECORDS, &record_key(partition, offset))?;
        txn.delete(GARBAGE, &key)?;
    }
    Ok(())
}
