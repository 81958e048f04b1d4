//! How the view lies in its store, and reading it.

mod scribe;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_log::{
    Lane, Offset,
    format::{Mark, ObjectState},
};
use scrollgate_protocol::{CollectionName, Cursor, Digest, Epoch, Feed, FeedTag, Tally, Tenant};
use scrollgate_store::{self as store, Rows, Table};

use crate::{Error, Status, strand::Held};
pub use scribe::Scribe;

/// Raise it with any change here. A cache in another layout is discarded and rebuilt.
pub const LAYOUT: u32 = 1;

/// Lane → [`LaneState`].
const LANES: Table = Table::number(0);
/// Lane and collection → the collection and its [`Tip`].
const TIPS: Table = Table::number(1);
/// Tenant and collection → the [`Feed`] and its [`FeedState`].
const FEEDS: Table = Table::number(2);
/// Feed number and the hash of an id → [`Latest`].
const OBJECTS: Table = Table::number(3);
/// Feed number and lane sequence → the line.
const LINES: Table = Table::number(4);

/// It is stored so that a snapshot says by itself whether it stands at a position.
#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct LaneState {
    settled: bool,
    short: BTreeSet<CollectionName>,
}

impl LaneState {
    pub fn of(status: &Status) -> Self {
        Self { settled: status.settled, short: status.short.keys().cloned().collect() }
    }
}

/// The last record of a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Tip {
    pub mark: Mark,
    pub lane_sequence: u64,
    pub next_offset: Offset,
}

impl Tip {
    pub(crate) fn of(Held { offset, record }: &Held) -> Self {
        let (incarnation, stamp) = (record.incarnation, &record.stamp);
        let mark = Mark { incarnation, generation: stamp.generation, number: stamp.number };
        Self { mark, lane_sequence: stamp.lane_sequence, next_offset: offset + 1 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FeedState {
    /// Stands for the feed in the keys of its rows. 0 has none.
    number: u64,
    pub epoch: Epoch,
    /// The lane sequence of the last change.
    pub head: u64,
    /// The feed's own sequence at that change.
    pub sequence: u64,
    /// As the writer recorded it.
    pub tally: Tally,
    /// As the view adds it up from the objects that it holds.
    summed: Tally,
}

impl FeedState {
    fn empty(number: u64) -> Self {
        let tally = Tally::default();
        Self { number, epoch: Epoch::START, head: 0, sequence: 0, tally, summed: tally }
    }

    /// The cursor of the feed's checkpoint.
    pub fn cursor(&self, feed: FeedTag) -> Cursor {
        Cursor { feed, epoch: self.epoch, after: self.head, floor: 0 }
    }
}

/// An id's latest change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Latest {
    pub state: ObjectState,
    pub lane_sequence: u64,
}

fn tip_key(lane: Lane, collection: &str) -> Vec<u8> {
    [&lane.to_be_bytes(), collection.as_bytes()].concat()
}

fn feed_key(feed: &Feed) -> Vec<u8> {
    [feed.tenant.as_bytes(), b"\0", feed.collection.as_bytes()].concat()
}

fn object_key(feed: &FeedState, id: &str) -> Vec<u8> {
    hash_key(feed, Digest::of_id(id).0)
}

fn hash_key(feed: &FeedState, hash: u128) -> Vec<u8> {
    [&feed.number.to_be_bytes()[..], &hash.to_be_bytes()].concat()
}

fn line_key(feed: &FeedState, lane_sequence: u64) -> [u8; 16] {
    (u128::from(feed.number) << 64 | u128::from(lane_sequence)).to_be_bytes()
}

/// The view at one instant.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    rows: Rows<'a>,
    lanes: Lane,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn new(rows: Rows<'a>, lanes: Lane) -> Self {
        Self { rows, lanes }
    }

    /// The collections whose partition in this lane lacks its last records.
    pub fn short(self, lane: Lane) -> Result<BTreeSet<CollectionName>, Error> {
        let state: Option<LaneState> = self.rows.load(LANES, &lane.to_be_bytes())?;
        Ok(state.filter(|state| state.settled).ok_or(Error::Unsettled)?.short)
    }

    /// Fails rather than give a state that could be wrong.
    pub fn feed(self, feed: &Feed) -> Result<FeedState, Error> {
        let short = self.short(scrollgate_log::lane_of(&feed.tenant, self.lanes))?;
        let stored: Option<(Feed, FeedState)> = self.rows.load(FEEDS, &feed_key(feed))?;
        let state = stored.map_or(FeedState::empty(0), |(_, state)| state);
        if short.contains(&feed.collection) || state.summed != state.tally {
            return Err(Error::Damaged);
        }
        Ok(state)
    }

    /// The feeds that ever had a change, by tenant and collection, of the tenants after `after`.
    pub fn feeds(
        self,
        after: Option<&Tenant>,
    ) -> store::Result<impl Iterator<Item = store::Result<(Feed, FeedState)>> + use<'a>> {
        let first = after.map_or_else(Vec::new, |tenant| [tenant.as_bytes(), b"\x01"].concat());
        Ok(self.rows.ascending(FEEDS, b"", &first)?.map(|row| store::decode(row?.1)))
    }

    pub fn latest(self, feed: &FeedState, id: &str) -> store::Result<Option<Latest>> {
        self.rows.load(OBJECTS, &object_key(feed, id))
    }

    /// The latest change of each id whose hash is in a range, with that hash, in its order.
    pub fn objects(
        self,
        feed: &FeedState,
        hashes: RangeInclusive<u128>,
    ) -> store::Result<impl Iterator<Item = store::Result<(u128, Latest)>> + use<'a>> {
        let rows = self.rows.ascending(OBJECTS, b"", &hash_key(feed, *hashes.start()))?;
        let last = hash_key(feed, *hashes.end());
        Ok(rows.take_while(move |row| !matches!(row, Ok((key, _)) if **key > *last)).map(|row| {
            let (key, latest) = row?;
            Ok((u128::from_be_bytes(store::decode(&key[8..])?), store::decode(latest)?))
        }))
    }

    /// The line of an id's latest change, which is always kept.
    pub fn line_of(self, feed: &FeedState, latest: &Latest) -> Result<&'a [u8], Error> {
        self.rows.get(LINES, &line_key(feed, latest.lane_sequence))?.ok_or(Error::Damaged)
    }

    /// The feed's lines after a lane sequence, each with its own.
    pub fn lines(
        self,
        feed: &FeedState,
        after: u64,
    ) -> store::Result<impl Iterator<Item = store::Result<(u64, &'a [u8])>> + use<'a>> {
        let (rows, number) =
            (self.rows.ascending(LINES, b"", &line_key(feed, after + 1))?, feed.number);
        Ok(rows.map_while(move |row| match row {
            Ok((key, line)) => {
                let key = u128::from_be_bytes(key.try_into().ok()?);
                (key >> 64 == u128::from(number)).then_some(Ok((key as u64, line)))
            }
            Err(error) => Some(Err(error)),
        }))
    }

    /// The last applied record of each of the lane's partitions that has one.
    pub fn tips(self, lane: Lane) -> store::Result<BTreeMap<CollectionName, Tip>> {
        let prefix = lane.to_be_bytes();
        self.rows.ascending(TIPS, &prefix, &prefix)?.map(|row| store::decode(row?.1)).collect()
    }
}
