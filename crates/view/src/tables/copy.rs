//! Turns a lane's rows into the chunks of a copy, and stores such chunks.
//!
//! A chunk is a sequence of whole [`Entry`]s. A copy has an entry for each feed, followed by the feed's
//! rows in the order of their keys, and ends with an entry for the lane. Rows are copied without being
//! decoded. Only their feed number is replaced, because it is local to a store. The new numbers are
//! higher than all others, so the rows can usually be appended, which needs no search and fills each page.
//!
//! A copy is stored in many transactions. Each feed is listed as empty until all of its rows are there, and
//! the partition heads come last. An unfinished copy thus looks like a lane whose
//! [deletion](super::deletion) was interrupted, and is deleted in the same way.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_log::{Lane, format::SequenceGap};
use scrollgate_protocol::{CollectionName, limits::MIB};
use scrollgate_store::{Error, Result, Rows, Transaction, decode};

use super::{
    FEED_TABLES, FeedState, LANES, LaneState, PARTITION_HEADS, Snapshot, ViewWriter, gap_prefix,
    partition_head_key, strip_feed_number,
};
use crate::{
    checks::PartitionChecks,
    records::{FeedId, PartitionHead},
};

/// A chunk ends with the first entry that takes it to this size.
pub const CHUNK_BYTES: usize = 4 * MIB;
/// The tags of the entries that are not rows. A row's tag is the index of its table in [`FEED_TABLES`].
const FEED_TAG: u8 = 254;
const LANE_TAG: u8 = 255;

/// One item of a copy. A change to its encoding needs a new [`LAYOUT_VERSION`](super::LAYOUT_VERSION).
#[derive(Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    tag: u8,
    /// A row's key without the feed number.
    key: &'a [u8],
    value: &'a [u8],
}

impl<'a> Entry<'a> {
    pub fn encode(&self, chunk: &mut Vec<u8>) -> Result<()> {
        let key_bytes = u8::try_from(self.key.len()).or(Err(Error::Corrupt))?;
        (self.tag, key_bytes, self.value.len() as u32).serialize(chunk)?;
        chunk.extend_from_slice(self.key);
        chunk.extend_from_slice(self.value);
        Ok(())
    }

    /// Decodes the first entry of `chunk`, and advances `chunk` past it.
    fn take_from(chunk: &mut &'a [u8]) -> Option<Self> {
        let (tag, key_bytes, value_bytes) = <(u8, u8, u32)>::deserialize(chunk).ok()?;
        let key = chunk.split_off(..usize::from(key_bytes))?;
        Some(Self { tag, key, value: chunk.split_off(..value_bytes as usize)? })
    }
}

/// What a node needs in order to continue reading the lane from the log.
#[derive(BorshSerialize, BorshDeserialize)]
struct LaneEntry {
    heads: BTreeMap<CollectionName, PartitionHead>,
    checks: BTreeMap<CollectionName, PartitionChecks>,
}

/// Calls `visit` with each entry of the lane's copy, in order.
pub fn for_each_entry<E: From<Error>>(
    rows: Rows,
    lanes: Lane,
    lane: Lane,
    mut visit: impl FnMut(Entry) -> Result<(), E>,
) -> Result<(), E> {
    let snapshot = Snapshot::new(rows, lanes);
    for feed in snapshot.feeds_in_lane(lane, b"")? {
        let (id, state) = feed?;
        let value = borsh::to_vec(&(id, state)).map_err(Error::from)?;
        visit(Entry { tag: FEED_TAG, key: b"", value: &value })?;
        let prefix = state.number.to_be_bytes();
        for (tag, table) in (0..).zip(FEED_TABLES) {
            for row in rows.ascending(table, &prefix, &prefix)? {
                let (key, value) = row?;
                visit(Entry { tag, key: strip_feed_number(key), value })?;
            }
        }
    }
    let checks = snapshot.lane_unchecked(lane)?.checks;
    let entry = LaneEntry { heads: snapshot.partition_heads(lane)?, checks };
    visit(Entry { tag: LANE_TAG, key: b"", value: &borsh::to_vec(&entry).map_err(Error::from)? })
}

/// Returns the last sequence of each of the lane's gaps, in ascending order.
pub fn gap_ends(rows: Rows, lane: Lane) -> Result<Vec<u64>> {
    let prefix = gap_prefix(lane);
    let gaps = rows.ascending(LANES, &prefix, &prefix)?;
    gaps.map(|row| Ok(decode::<SequenceGap>(row?.1)?.up_to)).collect()
}

/// The state of a copy between the transactions that store it.
pub struct PartialLane {
    lane: Lane,
    /// The feed to which the next rows belong. Its state has not been saved yet.
    feed: Option<(FeedId, FeedState)>,
    lane_entry: Option<LaneEntry>,
}

impl PartialLane {
    pub fn new(lane: Lane) -> Self {
        Self { lane, feed: None, lane_entry: None }
    }

    /// Stores the next chunk. Returns `false` if it is malformed.
    pub fn store_chunk(
        &mut self,
        txn: &mut Transaction,
        writer: &mut ViewWriter,
        mut chunk: &[u8],
    ) -> Result<bool> {
        let mut key = Vec::new();
        while !chunk.is_empty() {
            let Some(entry) = Entry::take_from(&mut chunk) else { return Ok(false) };
            match (entry.tag, FEED_TABLES.get(usize::from(entry.tag)), &self.feed) {
                (_, Some(&table), Some((_, state))) => {
                    key.clear();
                    key.extend_from_slice(&state.number.to_be_bytes());
                    key.extend_from_slice(entry.key);
                    txn.append(table, &key, entry.value)?;
                }
                (FEED_TAG, ..) => {
                    let feed = decode::<(FeedId, FeedState)>(entry.value).ok();
                    let is_in_lane =
                        |id: &FeedId| writer.snapshot(txn).lane_of(&id.feed.tenant) == self.lane;
                    let Some((id, state)) = feed.filter(|(id, _)| is_in_lane(id)) else {
                        return Ok(false);
                    };
                    self.save_feed(txn, writer)?;
                    let empty = writer.load_or_create_feed(txn, &id)?;
                    writer.save_feed(txn, &id, &empty)?;
                    self.feed = Some((id, FeedState { number: empty.number, ..state }));
                }
                (LANE_TAG, ..) => self.lane_entry = decode(entry.value).ok(),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    fn save_feed(&mut self, txn: &mut Transaction, writer: &mut ViewWriter) -> Result<()> {
        let Some((id, state)) = self.feed.take() else { return Ok(()) };
        writer.save_feed(txn, &id, &state)
    }

    /// Completes the copy, and leaves the lane unsettled. Returns `false` if the copy lacks its last entry.
    pub fn finish(&mut self, txn: &mut Transaction, writer: &mut ViewWriter) -> Result<bool> {
        let Some(LaneEntry { heads, checks }) = self.lane_entry.take() else { return Ok(false) };
        self.save_feed(txn, writer)?;
        for (collection, head) in &heads {
            let key = partition_head_key(self.lane, collection);
            txn.save(PARTITION_HEADS, &key, &(collection, head))?;
        }
        txn.save(LANES, &self.lane.to_be_bytes(), &LaneState { checks, ..LaneState::default() })?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_log::format::PartitionSequence;
    use scrollgate_protocol::Feed;
    use scrollgate_store::{Store, Table};

    use super::*;
    use crate::ViewContents;

    type AllRows = Vec<(u8, Vec<u8>, Vec<u8>)>;

    fn all_rows(txn: &Transaction) -> AllRows {
        let rows_of = |table| {
            let rows = txn.rows().ascending(Table::number(table), b"", b"").unwrap();
            rows.map(move |row| row.map(|(key, value)| (table, key.into(), value.into())).unwrap())
        };
        (0..8).flat_map(rows_of).collect()
    }

    fn with_view<T>(test: impl FnOnce(&mut Transaction, &mut ViewWriter) -> Result<T>) -> T {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::cache(directory.path(), "").unwrap();
        let result = store.write(|txn| {
            let mut writer = ViewWriter::open(txn, "log", 1, ViewContents::Lines)?;
            test(txn, &mut writer)
        });
        result.unwrap()
    }

    /// Returns the rows of a view with two feeds, and its copy with one entry in each chunk.
    fn original() -> (AllRows, Vec<Vec<u8>>) {
        with_view(|txn, writer| {
            let users: CollectionName = "users".parse().unwrap();
            for tenant in ["a", "b"] {
                let feed = Feed { tenant: tenant.parse().unwrap(), collection: users.clone() };
                let id = FeedId { feed, incarnation: 1 };
                let state = FeedState { head: 3, ..writer.load_or_create_feed(txn, &id)? };
                writer.save_feed(txn, &id, &state)?;
                for (sequence, table) in (0..).zip(FEED_TABLES) {
                    txn.put(table, &state.line_key(sequence), tenant.as_bytes())?;
                }
            }
            let partition_sequence = PartitionSequence { generation: 1, number: 2 };
            let head = PartitionHead { partition_sequence, lane_sequence: 3, next_offset: 4 };
            txn.save(PARTITION_HEADS, &partition_head_key(0, &users), &(&users, head))?;
            let mut chunks = Vec::new();
            for_each_entry(txn.rows(), 1, 0, |entry| {
                let mut chunk = Vec::new();
                entry.encode(&mut chunk).map(|()| chunks.push(chunk))
            })?;
            Ok((all_rows(txn), chunks))
        })
    }

    #[test]
    fn a_snapshot_entry_keeps_its_encoding() {
        let mut chunk = Vec::new();
        Entry { tag: 1, key: b"ke", value: b"val" }.encode(&mut chunk).unwrap();
        assert_eq!(chunk, b"\x01\x02\x03\0\0\0keval");
    }

    #[test]
    fn a_snapshot_restores_every_row_and_an_interrupted_one_leaves_none() {
        let (rows, chunks) = original();
        for stored in 0..=chunks.len() {
            with_view(|txn, writer| {
                let empty = all_rows(txn);
                let mut partial = PartialLane::new(0);
                for chunk in &chunks[..stored] {
                    assert!(partial.store_chunk(txn, writer, chunk)?);
                }
                let is_complete = partial.finish(txn, writer)?;
                assert_eq!(is_complete, stored == chunks.len());
                // The node starts again.
                let mut writer = ViewWriter::open(txn, "log", 1, ViewContents::Lines)?;
                if writer.snapshot(txn).partition_heads(0)?.is_empty() {
                    while !writer.delete_lane_rows(txn, 0)? {}
                }
                assert_eq!(&all_rows(txn), if is_complete { &rows } else { &empty });
                Ok(())
            });
        }
    }

    #[test]
    fn a_snapshot_is_stored_below_the_rows_of_a_rebuilt_feed_too() {
        let (_, chunks) = original();
        with_view(|txn, writer| {
            let rebuilt = FeedState::default().new_shadow();
            txn.put(FEED_TABLES[0], &rebuilt.line_key(0), b"rebuilt")?;
            assert!(PartialLane::new(0).store_chunk(txn, writer, &chunks.concat())?);
            let values = txn.rows().ascending(FEED_TABLES[0], b"", b"")?.map(|row| row.unwrap().1);
            itertools::assert_equal(values, [&b"a"[..], b"b", b"rebuilt"]);
            Ok(())
        });
    }

    #[test]
    fn malformed_snapshot_rows_are_refused_without_an_error() {
        let (_, chunks) = original();
        let row_without_feed = &chunks[1][..];
        for chunk in [row_without_feed, &chunks[0][..9], b"\xfe\0\0\0\0\0", b"\x63\0\0\0\0\0"] {
            assert!(!with_view(|txn, writer| PartialLane::new(0).store_chunk(txn, writer, chunk)));
        }
    }
}
