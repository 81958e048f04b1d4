//! The layout of the embedded log in its store. This is a stored format, so later releases must be
//! able to read it.

use std::collections::HashMap;

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use scrollgate_protocol::{Digest, Timestamp};
use scrollgate_store::{self as store, Rows, Table, Transaction};

use crate::{
    Error, Lane, Offset, Partition, Record, Result,
    format::{FIRST_VERSION, NewerFormat, VERSION},
};

/// Has two rows: `version` holds the log's format level, and `identity` holds the log's id and number of
/// lanes.
const METADATA: Table = Table::number(0);
/// Maps a partition to its [`Extent`].
pub const EXTENTS: Table = Table::number(1);
/// Maps a partition and an offset to a [`StoredRecord`].
pub const RECORDS: Table = Table::number(2);
/// Maps a compacted partition and the hash of a record key to the offset of the latest record with
/// that key. For a feed partition, the value also has the record's time.
pub const LATEST: Table = Table::number(3);
/// Maps a feed partition to the offset below which compaction has entered its records in
/// [`LATEST`].
pub const SCANNED_TO: Table = Table::number(4);
/// Lists the superseded records and tombstones that are waiting to be removed. A key consists of
/// the partition, a time and the record's offset. The values are empty.
pub const GARBAGE: Table = Table::number(5);

/// The range of offsets in a partition.
#[derive(Debug, Clone, Copy, Default, BorshSerialize, BorshDeserialize)]
pub struct Extent {
    /// The offset below which all records have been trimmed.
    pub start: Offset,
    /// The offset that the next record will get.
    pub end: Offset,
}

/// A [`Record`] with the time at which it was appended.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct StoredRecord {
    pub time: Timestamp,
    pub key: Bytes,
    pub header: Bytes,
    pub value: Option<Bytes>,
}

/// Returns the prefix of all keys that belong to the partition, such as `inbox/3/`. The final slash
/// keeps it from being a prefix of another partition's keys.
pub fn partition_key(partition: &Partition) -> Vec<u8> {
    format!("{partition}/").into_bytes()
}

/// Returns the key in [`LATEST`] for a record key. `partition` is a [`partition_key`].
pub fn latest_key(partition: &[u8], key: &[u8]) -> Vec<u8> {
    [partition, &Digest::of(&[key]).0.to_be_bytes()].concat()
}

/// Returns a key of [`RECORDS`]. The offset is big-endian, so that the keys sort by offset.
pub fn record_key(partition: &[u8], offset: Offset) -> Vec<u8> {
    [partition, &offset.to_be_bytes()].concat()
}

/// Returns the log's id and number of lanes, or `None` if the log is new. Fails if the log has a
/// newer layout.
pub fn identity(rows: Rows) -> Result<Option<(String, Lane)>> {
    match rows.load(METADATA, b"version")? {
        Some(version) if version > VERSION => Err(NewerFormat(version).into()),
        _ => Ok(rows.load(METADATA, b"identity")?),
    }
}

/// Returns the log's id, after storing a random one if the log is new. Fails if an existing log has
/// a different number of lanes.
pub fn initialise_identity(txn: &mut Transaction, lanes: Lane) -> Result<String> {
    let identity = identity(txn.rows())?;
    let (id, stored_lanes) =
        identity.unwrap_or_else(|| (Digest(rand::random()).to_string(), lanes));
    raise_version(txn, FIRST_VERSION)?;
    if stored_lanes != lanes {
        return Err(Error::Misconfigured(format!(
            "this data directory has {stored_lanes} lanes, not {lanes}; \
             start with --lanes {stored_lanes}"
        )));
    }
    txn.save(METADATA, b"identity", &(&id, stored_lanes))?;
    Ok(id)
}

/// Raises the stored version to `version`, unless it is already higher. A release that does not know
/// the version then refuses to open the log, before it has read or written a record.
pub fn raise_version(txn: &mut Transaction, version: u8) -> store::Result<()> {
    let stored = txn.rows().load::<u8>(METADATA, b"version")?.unwrap_or_default();
    txn.save(METADATA, b"version", &stored.max(version))
}

/// Loads the offset range of every partition, by [`partition_key`].
pub fn extents(rows: Rows) -> store::Result<HashMap<Vec<u8>, Extent>> {
    let extents = rows.ascending(EXTENTS, b"", b"")?;
    extents
        .map(|row| row.and_then(|(key, value)| Ok((key.into(), store::decode(value)?))))
        .collect()
}

/// Iterates over a partition's records from offset `first`, with each record's offset and time.
pub fn records<'a>(
    rows: Rows<'a>,
    partition: &'a [u8],
    first: Offset,
) -> store::Result<impl Iterator<Item = store::Result<(Offset, Timestamp, Record)>>> {
    let records = rows.ascending(RECORDS, partition, &record_key(partition, first))?;
    Ok(records.map(|row| {
        let (row_key, value) = row?;
        let offset = Offset::from_be_bytes(store::decode(&row_key[partition.len()..])?);
        let StoredRecord { time, key, header, value } = store::decode(value)?;
        Ok((offset, time, Record { key, value, header }))
    }))
}

/// Returns the offset of the first record that was appended at `time` or later, or the end of `extent`.
pub fn first_since(
    rows: Rows,
    partition: &[u8],
    extent: Extent,
    time: Timestamp,
) -> store::Result<Offset> {
    let first = records(rows, partition, extent.start)?
        .find(|record| !matches!(record, Ok((_, appended_at, _)) if *appended_at < time))
        .transpose()?;
    Ok(first.map_or(extent.end, |(offset, ..)| offset))
}

#[cfg(test)]
mod tests {
    use scrollgate_store::Store;

    use super::*;
    use crate::{
        Topic,
        embedded::{compaction, partition::PartitionWriter},
    };

    fn append(store: &Store, topic: &Topic, value: &'static str, time: Timestamp) {
        let record = Record { key: "k".into(), value: Some(value.into()), header: "\x01".into() };
        let written = store.write(|txn| {
            let mut partition = PartitionWriter::open(txn.rows(), &topic.partition(3))?;
            partition.append(txn, record, time)?;
            partition.save(txn, time)
        });
        written.unwrap();
    }

    #[test]
    fn the_stored_format_stays_as_it_is() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::durable(directory.path()).unwrap();
        store.write(|txn| txn.save(METADATA, b"identity", &("id", 12_u32))).unwrap();
        assert_eq!(store.write(|txn| initialise_identity(txn, 12)).unwrap(), "id");
        for topic in [Topic::Inbox, Topic::Receipts, Topic::Positions] {
            append(&store, &topic, "old", Timestamp(1));
            append(&store, &topic, "new", Timestamp(1 << 24));
        }
        let feed = Topic::Feed("users".parse().unwrap());
        for time in [1, 2, 3] {
            append(&store, &feed, "line", Timestamp(time));
        }
        store.write(|txn| compaction::run_step(txn, &feed.partition(3), Timestamp(2))).unwrap();
        let mut dump = String::new();
        let read = store.read(|rows| {
            for table in [METADATA, EXTENTS, RECORDS, LATEST, SCANNED_TO, GARBAGE] {
                for row in rows.ascending(table, b"", b"")? {
                    let (key, value) = row?;
                    dump +=
                        &format!("{table:?} {} = {}\n", key.escape_ascii(), value.escape_ascii());
                }
            }
            Ok::<_, store::Error>(())
        });
        read.unwrap();
        insta::assert_snapshot!(dump);
    }

    #[test]
    fn a_log_of_a_newer_format_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::durable(directory.path()).unwrap();
        store.write(|txn| txn.save(METADATA, b"version", &(VERSION + 1))).unwrap();
        assert!(matches!(
            store.write(|txn| initialise_identity(txn, 12)),
            Err(Error::NewerFormat(_))
        ));
    }
}
