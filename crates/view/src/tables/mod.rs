//! The layout of the view in its store: the tables, their keys, and the values that they hold.
//!
//! - `snapshot` reads the tables.
//! - `writer` stores the updates of whole lanes, and tracks checksum mismatches.
//! - `apply` applies records to the rows of one feed.
//! - `copy` copies a whole lane to another node.
//! - `deletion` deletes a whole lane.
//! - `erasure` deletes the lines of erased objects.
//! - `latest_lines` lets a bootstrap jump over superseded lines.
//! - `runs` packs a feed's lines into rows.
//!
//! Values are encoded with Borsh. Numbers in keys are big-endian, so that they sort in order.

mod apply;
pub mod copy;
mod deletion;
mod erasure;
mod latest_lines;
mod runs;
mod snapshot;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, BTreeSet};

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_control::StoredProjection;
use scrollgate_log::{
    Lane,
    format::{Coverage, Erasure, Horizon, ObjectState},
};
use scrollgate_protocol::{CollectionName, Cursor, Digest, Epoch, FeedTag, Tally, Timestamp};
use scrollgate_store::{self as store, Rows, Table, decode};

use crate::{
    checks::{PartitionChecks, RecordLoss},
    records::FeedId,
    status::LaneStatus,
};
pub use snapshot::{Snapshot, SupersededFilter};
pub use writer::{LaneWrite, MismatchStage, ViewWriter};

/// Increase this with every change to a stored key or value. A cache that was written with another
/// version is discarded and rebuilt.
pub const LAYOUT_VERSION: u32 = 7;

/// The bit in which the feed number of a shadow copy differs from that of the original. The shadow
/// copy keeps its number when it replaces the original, so each successful rebuild flips the bit.
const SHADOW_BIT: u64 = 1 << 62;

/// Three kinds of rows, whose keys start with the lane:
///
/// - The lane alone. Value: its [`LaneState`].
/// - [`gap_key`]. Value: a [`SequenceGap`](scrollgate_log::format::SequenceGap).
/// - [`lane_feed_key`], for each of the lane's feeds. The value is empty.
const LANES: Table = Table::number(0);
/// Key: the lane and a collection. Value: the collection and its
/// [`PartitionHead`](crate::PartitionHead).
const PARTITION_HEADS: Table = Table::number(1);
/// Key: [`FeedId::key`]. Value: the [`FeedId`] and its [`FeedState`].
const FEEDS: Table = Table::number(2);
/// One row for each id, live or deleted. Key: the feed number and the hash of the id. Value: the
/// id's [`ObjectRow`], followed by the id.
const OBJECTS: Table = Table::number(3);
/// One row for each run of lines (see [`runs`]). Key: the feed number and the lane sequence of the
/// run's last line. Value: the lines.
const LINES: Table = Table::number(4);
/// One row for each stored line that is no longer the latest for its id. Key: the feed number and
/// the line's lane sequence. Value: a [`SupersededRow`].
const SUPERSEDED: Table = Table::number(5);
/// One row for each delete that is the latest change of its id. Key: the feed number and the
/// delete's lane sequence. Value: the delete's time, followed by the id.
const DELETES: Table = Table::number(6);
/// The tables whose keys start with a feed number. A copy of a lane has the rows of these.
const FEED_TABLES: [Table; 4] = [OBJECTS, LINES, SUPERSEDED, DELETES];
/// Key: [`FeedId::key`]. Value: the feed's [`MismatchReport`].
const MISMATCH_REPORTS: Table = Table::number(7);

/// How much of each change the view stores.
///
/// The names of the variants are part of the cache's identity, so renaming one makes every node
/// that uses it discard its view.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ViewContents {
    /// Only the latest state of each id, which is all that a lane writer needs.
    LatestStates,
    /// The latest states and also the lines, which a gateway needs in order to serve feeds.
    Lines,
    /// The latest states, and the lines of these collections, whose objects a source reads back.
    LinesOf(BTreeSet<CollectionName>),
}

impl ViewContents {
    fn has_lines_of(&self, collection: &CollectionName) -> bool {
        match self {
            Self::LatestStates => false,
            Self::Lines => true,
            Self::LinesOf(collections) => collections.contains(collection),
        }
    }
}

/// The part of a [`LaneStatus`] that reads depend on. It is stored together with the lane's records,
/// so that it always describes the snapshot from which it is read.
#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct LaneState {
    pub(crate) settled: bool,
    /// The collections whose partition has lost records.
    pub truncated: BTreeMap<CollectionName, RecordLoss>,
    /// The lane's generation, from its last applied commit record. `None` if there is none, as in a
    /// lane that has never had a writer.
    pub generation: Option<u64>,
    /// For each collection whose whole partition was once lost, the lane sequence at which the
    /// writer last found that.
    pub lost_at: BTreeMap<CollectionName, u64>,
    /// The projections whose feeds are up to date in this lane, or are being filled. The progress of a
    /// fill is left out, because every change to this state wakes the lane's readers.
    pub projections: Vec<Coverage>,
    /// Reads do not depend on these. They are stored for the next start.
    pub(crate) checks: BTreeMap<CollectionName, PartitionChecks>,
}

impl LaneState {
    /// Returns whether the projection's feeds in this lane cover all of the collection's objects.
    pub fn covers(&self, collection: &str, projection: &StoredProjection) -> bool {
        self.projections.iter().any(|entry| {
            (entry.incarnation, entry.token) == (projection.incarnation, projection.token)
                && *entry.collection == *collection
                && entry.fill.is_none()
        })
    }

    pub fn of(status: &LaneStatus) -> Self {
        let commit = status.last_commit.as_ref();
        Self {
            settled: status.settled,
            truncated: status.losses(),
            checks: status.checks.clone(),
            generation: commit.map(|commit| commit.generation),
            lost_at: commit.map(|commit| commit.lost_at.clone()).unwrap_or_default(),
            projections: (commit.iter().flat_map(|commit| &commit.projections))
                .map(|entry| Coverage { fill: entry.fill.map(|_| <_>::default()), ..entry.clone() })
                .collect(),
        }
    }
}

/// The stored summary of one feed. The default value describes a feed that has no records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FeedState {
    /// The *feed number*, a short local id with which the keys of the feed's rows start. It is 0
    /// until the feed's first record is stored, and no row has that prefix.
    number: u64,
    /// The epoch of the feed's cursors. It is [`Epoch::START`] for as long as `head` is 0.
    pub epoch: Epoch,
    /// The lane sequence of the last change, or the horizon if that is greater.
    pub head: u64,
    /// The lane sequence of the feed's last record that is not a tombstone.
    pub changed_at: u64,
    /// The `sequence` of the last change, which counts the changes of this feed only.
    pub sequence: u64,
    /// The latest time of any change. The view stores each change with this time, so that stored times
    /// never decrease and can be searched. It differs from the change's own time only if a writer with a
    /// slow clock took over a lane whose commit records had been lost.
    latest_time: Timestamp,
    pub horizon: Horizon,
    /// The count and checksum that the writer recorded in the last applied change or horizon.
    pub tally: Tally,
    /// The count and checksum that the view has computed from the live objects that it stores.
    summed: Tally,
    /// The number of the feed's rows in [`OBJECTS`], including deleted and emptied ids.
    ids: u64,
    /// The number of ids whose latest change is from before the feed was last emptied. Their rows
    /// remain until their tombstones are applied.
    pub emptied_ids: u64,
    /// The number of the feed's rows in [`SUPERSEDED`].
    superseded: u64,
    /// Set while the superseded lines after this lane sequence may include erased ones (see [`erasure`]).
    erased_after: Option<u64>,
}

impl FeedState {
    /// Returns the cursor of the feed's checkpoint.
    pub fn cursor(&self, feed: FeedTag) -> Cursor {
        Cursor { feed, epoch: self.epoch, after: self.head, floor: 0 }
    }

    /// Returns whether the stored objects add up to the count and checksum that the writer recorded.
    pub fn checksum_matches(&self) -> bool {
        self.summed == self.tally
    }

    /// Returns whether the feed is not loading, and has had no change either at all or since it was
    /// last emptied.
    pub fn is_unused(&self) -> bool {
        self.head == self.horizon.emptied_at && !self.horizon.loading
    }

    /// Returns the key in [`OBJECTS`] for the id that has this hash.
    fn object_key_for_hash(&self, hash: u128) -> [u8; 24] {
        let mut key = [0; 24];
        key[..8].copy_from_slice(&self.number.to_be_bytes());
        key[8..].copy_from_slice(&hash.to_be_bytes());
        key
    }

    /// Returns the key in [`OBJECTS`] for `id`.
    fn object_key(&self, id: &str) -> [u8; 24] {
        self.object_key_for_hash(Digest::of_id(id).0)
    }

    /// Returns the key for a lane sequence in [`LINES`], [`SUPERSEDED`] or [`DELETES`].
    fn line_key(&self, lane_sequence: u64) -> [u8; 16] {
        (u128::from(self.number) << 64 | u128::from(lane_sequence)).to_be_bytes()
    }

    /// Iterates over the feed's rows in a table that uses [`Self::line_key`], starting at the lane
    /// sequence `first`. Each item is a row's lane sequence and its value.
    fn rows_from<'a>(
        &self,
        rows: Rows<'a>,
        table: Table,
        first: u64,
    ) -> store::Result<impl Iterator<Item = store::Result<(u64, &'a [u8])>> + use<'a>> {
        let last_key = self.line_key(u64::MAX);
        let feed_rows = rows
            .ascending(table, b"", &self.line_key(first))?
            .take_while(move |row| !matches!(row, Ok((key, _)) if **key > last_key[..]));
        Ok(feed_rows.map(|row| {
            let (key, value) = row?;
            Ok((u64::from_be_bytes(decode(strip_feed_number(key))?), value))
        }))
    }
}

/// The latest change of one id, without its line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct LatestChange {
    pub state: ObjectState,
    pub lane_sequence: u64,
    pub time: Timestamp,
}

impl LatestChange {
    /// Returns whether the change no longer counts, because the feed has been emptied since, or
    /// because it is a delete that has been purged.
    pub fn is_behind_horizon(&self, horizon: &Horizon) -> bool {
        let is_delete = self.state.content.is_none();
        horizon.drops(self.lane_sequence, is_delete)
    }
}

/// The stored form of an id's [`LatestChange`].
#[derive(BorshSerialize, BorshDeserialize)]
struct ObjectRow {
    latest: LatestChange,
    /// The encoding of `latest` omits this part of its state.
    erasure: Option<Erasure>,
    /// The lane sequence of the id's previous line, or 0.
    previous_line: u64,
}

impl ObjectRow {
    fn latest(&self) -> LatestChange {
        let state = ObjectState { erasure: self.erasure, ..self.latest.state };
        LatestChange { state, ..self.latest }
    }
}

/// What is stored about a line that is no longer the latest for its id.
#[derive(BorshSerialize, BorshDeserialize)]
struct SupersededRow {
    time: Timestamp,
    /// The lane sequence of the id's previous line, or 0. An erasure follows these links.
    previous_line: u64,
    id_hash: u128,
}

/// A stored report that a feed did not match its writer's checksum. It remains after a repair.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct MismatchReport {
    pub id: FeedId,
    pub found_at: Timestamp,
    /// The feed's `sequence` when the mismatch was found.
    pub sequence: u64,
    /// The count and checksum that the writer recorded.
    pub recorded: Tally,
    /// The count and checksum that the view computed.
    pub found: Tally,
    /// Whether the mismatch remained after the feed had been rebuilt from the log.
    pub persists_after_rebuild: bool,
    /// The feed's `horizon.emptied_at` at the time. Emptying a feed repairs it, so a mismatch with
    /// another value is new damage.
    emptied_at: u64,
}

fn gap_prefix(lane: Lane) -> Vec<u8> {
    [&lane.to_be_bytes()[..], b"g"].concat()
}

/// Returns the key in [`LANES`] of the gap that ends at `up_to`.
fn gap_key(lane: Lane, up_to: u64) -> Vec<u8> {
    [&gap_prefix(lane)[..], &up_to.to_be_bytes()].concat()
}

/// Returns the key in [`LANES`] that lists a feed, given its [`FeedId::key`], as one of the lane's.
fn lane_feed_key(lane: Lane, feed_key: &[u8]) -> Vec<u8> {
    [&lane.to_be_bytes()[..], b"f", feed_key].concat()
}

fn partition_head_key(lane: Lane, collection: &str) -> Vec<u8> {
    [&lane.to_be_bytes(), collection.as_bytes()].concat()
}

/// Returns the part of a row's key that follows the feed number.
#[inline]
fn strip_feed_number(key: &[u8]) -> &[u8] {
    &key[size_of::<u64>()..]
}

/// Decodes a `T` from the start of `value`, and returns it with the remaining bytes.
#[inline]
fn decode_prefix<T: BorshDeserialize>(mut value: &[u8]) -> store::Result<(T, &[u8])> {
    Ok((T::deserialize(&mut value)?, value))
}

fn decode_str(bytes: &[u8]) -> store::Result<&str> {
    str::from_utf8(bytes).or(Err(store::Error::Corrupt))
}
