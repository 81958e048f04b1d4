//! Compacting a feed's partition in small steps, behind the writes and not within them.

use scrollgate_protocol::Timestamp;
use scrollgate_store::{Result, Rows, Transaction, decode};

use super::tables::{
    CLEANED, GARBAGE, LATEST, RECORDS, latest_key, partition_key, record_key, records,
};
use crate::{Offset, Partition};

const STEP_RECORDS: usize = 2_000;
/// A tombstone outlives its id's records by this, so that its readers have long seen it.
const TOMBSTONE_MILLIS: u64 = 60_000;

fn garbage_key(partition: &[u8], time: Timestamp, offset: Offset) -> Vec<u8> {
    [partition, &time.0.to_be_bytes(), &offset.to_be_bytes()].concat()
}

/// The offsets of the garbage that is older than `before`, each with its row's key.
fn due(rows: Rows, partition: &[u8], before: Timestamp) -> Result<Vec<(Vec<u8>, Offset)>> {
    let (end, mut due) = (garbage_key(partition, before, 0), Vec::new());
    for row in rows.ascending(GARBAGE, partition, partition)?.take(STEP_RECORDS) {
        let (key, _) = row?;
        if *key >= *end {
            break;
        }
        due.push((key.into(), Offset::from_be_bytes(decode(&key[key.len() - 8..])?)));
    }
    Ok(due)
}

pub fn has_work(rows: Rows, partition: &Partition, end: Offset, before: Timestamp) -> Result<bool> {
    let partition = partition_key(partition);
    let is_behind = rows.load(CLEANED, &partition)?.unwrap_or(0) < end;
    let keeps_all = before == Timestamp(0);
    Ok(!keeps_all && (is_behind || !due(rows, &partition, before)?.is_empty()))
}

pub fn clean(txn: &mut Transaction, partition: &Partition, before: Timestamp) -> Result<()> {
    let partition = partition_key(partition);
    let first = txn.rows().load(CLEANED, &partition)?.unwrap_or(0);
    let new = records(txn.rows(), &partition, first)?.take(STEP_RECORDS).map(|row| {
        row.map(|(offset, time, it)| {
            (offset, time, latest_key(&partition, &it.key), it.value.is_none())
        })
    });
    for (offset, mut time, key, is_tombstone) in new.collect::<Result<Vec<_>>>()? {
        if let Some((old_offset, old_time)) = txn.rows().load::<(_, Timestamp)>(LATEST, &key)? {
            txn.put(GARBAGE, &garbage_key(&partition, old_time, old_offset), b"")?;
            // A key's records must go in their order, even if the clock has stepped back.
            time = time.max(old_time);
        }
        if is_tombstone {
            txn.delete(LATEST, &key)?;
            discard_later(txn, &partition, time, offset)?;
        } else {
            txn.save(LATEST, &key, &(offset, time))?;
        }
        txn.save(CLEANED, &partition, &(offset + 1))?;
    }
    collect(txn, &partition, before)
}

/// For a tombstone.
pub fn discard_later(
    txn: &mut Transaction,
    partition: &[u8],
    time: Timestamp,
    offset: Offset,
) -> Result<()> {
    txn.put(GARBAGE, &garbage_key(partition, Timestamp(time.0 + TOMBSTONE_MILLIS), offset), b"")
}

pub fn collect(txn: &mut Transaction, partition: &[u8], before: Timestamp) -> Result<()> {
    for (key, offset) in due(txn.rows(), partition, before)? {
        txn.delete(RECORDS, &record_key(partition, offset))?;
        txn.delete(GARBAGE, &key)?;
    }
    Ok(())
}
