//! Read access to the view's tables.

use std::{collections::BTreeMap, iter, ops::RangeInclusive};

use scrollgate_control::Lineage;
use scrollgate_log::{
    Lane,
    format::{Incarnation, SequenceGap},
    lane_of,
};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp, line};
use scrollgate_store::{Result, Rows, Table, decode};

use super::{
    DELETES, FEEDS, FeedState, LANES, LaneState, LatestChange, MISMATCH_REPORTS, MismatchReport,
    OBJECTS, ObjectRow, PARTITION_HEADS, SUPERSEDED, SupersededRow, decode_prefix, decode_str,
    gap_key, gap_prefix, lane_feed_key, latest_lines::LatestLines, runs::StoredLine,
    strip_feed_number,
};
use crate::{
    error::Error,
    records::{FeedId, PartitionHead},
};

/// Selects the superseded lines that a reader does not receive. Any one condition is sufficient.
#[derive(Debug, Clone, Copy)]
pub struct SupersededFilter {
    /// Superseded lines up to and including this lane sequence are skipped.
    pub floor: u64,
    /// Superseded lines are skipped if their id's latest change is a delete up to this lane sequence.
    pub deleted_floor: u64,
    /// Superseded lines from before this time are skipped.
    pub history_from: Timestamp,
}

/// A line's lane sequence and its text. The text is `None` if the reader must skip the line.
type FilteredLine<'a> = (u64, Option<&'a [u8]>);

/// A consistent read of the whole view at one instant.
///
/// Only [`Self::lane`] and [`Self::feed`] check that the data may be served. A [`FeedState`] that is
/// passed to another method must come from the same snapshot.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    rows: Rows<'a>,
    /// The number of lanes in the log. Only [`Self::lane_of`] uses it.
    lanes: Lane,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn new(rows: Rows<'a>, lanes: Lane) -> Self {
        Self { rows, lanes }
    }

    /// Returns a number that is the same for two snapshots of one view only if they have the same rows.
    pub(crate) fn version(self) -> usize {
        self.rows.version()
    }

    pub fn lane_of(self, tenant: &Tenant) -> Lane {
        lane_of(tenant, self.lanes)
    }

    /// Returns the lane's state, or [`Error::Unsettled`] if the lane is not settled.
    pub fn lane(self, lane: Lane) -> Result<LaneState, Error> {
        Some(self.lane_unchecked(lane)?).filter(|state| state.settled).ok_or(Error::Unsettled)
    }

    pub(crate) fn lane_unchecked(self, lane: Lane) -> Result<LaneState> {
        Ok(self.rows.load(LANES, &lane.to_be_bytes())?.unwrap_or_default())
    }

    /// Returns whether a cursor with this lane sequence comes from changes that the log has lost, or that
    /// an import did not bring. `collection` is `None` for an account.
    pub fn is_lost(
        self,
        lineage: &Lineage,
        tenant: &Tenant,
        collection: Option<&CollectionName>,
        sequence: u64,
    ) -> Result<bool> {
        match lineage.is_lost(tenant, collection, sequence) {
            Some(is_lost) => Ok(is_lost),
            None => self.is_in_gap(self.lane_of(tenant), collection, sequence),
        }
    }

    /// Returns the lane's gaps, in ascending order.
    pub fn lane_gaps(self, lane: Lane) -> Result<Vec<SequenceGap>> {
        let prefix = gap_prefix(lane);
        self.rows.ascending(LANES, &prefix, &prefix)?.map(|row| decode(row?.1)).collect()
    }

    /// Returns whether `sequence` is in one of the lane's gaps.
    pub fn is_in_gap(
        self,
        lane: Lane,
        collection: Option<&CollectionName>,
        sequence: u64,
    ) -> Result<bool> {
        let prefix = gap_prefix(lane);
        let Some(row) = self.rows.ascending(LANES, &prefix, &gap_key(lane, sequence))?.next()
        else {
            return Ok(false);
        };
        Ok(decode::<SequenceGap>(row?.1)?.contains(collection, sequence))
    }

    /// Returns the feed's state, provided that its lane is settled, its checksum matches and its
    /// partition is not truncated. A feed that has no records has the default state.
    pub fn feed(self, id: &FeedId) -> Result<FeedState, Error> {
        let lane = self.lane(self.lane_of(&id.feed.tenant))?;
        if let Some(&loss) = lane.truncated.get(&id.feed.collection) {
            return Err(Error::Truncated(loss));
        }
        Some(self.feed_unchecked(id)?).filter(FeedState::checksum_matches).ok_or(Error::Damaged)
    }

    /// Returns the feed's state even if its lane is not settled or the feed is damaged.
    pub fn feed_unchecked(self, id: &FeedId) -> Result<FeedState> {
        let Some(value) = self.rows.get(FEEDS, &id.key())? else { return Ok(FeedState::default()) };
        // The value starts with `id`, whose names would have to be allocated and validated again.
        decode(value.get(borsh::object_length(id)?..).ok_or(scrollgate_store::Error::Corrupt)?)
    }

    /// Iterates over the feeds that have ever had a record, in the order of [`FeedId::key`],
    /// starting at `first_key`. Pass an empty key to get all feeds.
    pub fn feeds(
        self,
        first_key: &[u8],
    ) -> Result<impl Iterator<Item = Result<(FeedId, FeedState)>> + use<'a>> {
        Ok(self.rows.ascending(FEEDS, b"", first_key)?.map(|row| decode(row?.1)))
    }

    /// Does the same as [`Self::feeds`] for one lane, without visiting the feeds of other lanes.
    pub fn feeds_in_lane(
        self,
        lane: Lane,
        first_key: &[u8],
    ) -> Result<impl Iterator<Item = Result<(FeedId, FeedState)>> + use<'a>> {
        let prefix = lane_feed_key(lane, b"");
        let rows = self.rows.ascending(LANES, b"", &lane_feed_key(lane, first_key))?;
        Ok(rows.map_while(move |row| match row {
            Ok((key, _)) => key.strip_prefix(&*prefix).map(|feed_key| {
                self.rows.load(FEEDS, feed_key)?.ok_or(scrollgate_store::Error::Corrupt)
            }),
            Err(error) => Some(Err(error)),
        }))
    }

    /// Returns all feeds of one tenant, including those of removed collections.
    pub fn feeds_of(self, tenant: &Tenant) -> Result<Vec<(FeedId, FeedState)>> {
        let prefix = [tenant.as_bytes(), b"\0"].concat();
        self.rows.ascending(FEEDS, &prefix, &prefix)?.map(|row| decode(row?.1)).collect()
    }

    /// Calls `visit` with the collection, the incarnation and the state of each of [`Self::feeds_of`], in
    /// that order, until it returns something. Unlike that method, it allocates nothing for a feed.
    pub(crate) fn find_in_feeds_of<T>(
        self,
        tenant: &Tenant,
        mut visit: impl FnMut(&str, Incarnation, &FeedState) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let prefix = [tenant.as_bytes(), b"\0"].concat();
        for row in self.rows.ascending(FEEDS, &prefix, &prefix)? {
            // The row starts with a `FeedId`, which is two strings and an incarnation.
            let (_tenant, rest) = split_string(row?.1)?;
            let (collection, rest) = split_string(rest)?;
            let (incarnation, state) = decode(rest)?;
            if let Some(found) = visit(decode_str(collection)?, incarnation, &state)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Returns the latest change of `id`, or `None` if it has none or that is behind the horizon.
    pub fn latest(self, feed: &FeedState, id: &str) -> Result<Option<LatestChange>> {
        let Some(value) = self.rows.get(OBJECTS, &feed.object_key(id))? else { return Ok(None) };
        let (row, _) = decode_prefix::<ObjectRow>(value)?;
        Ok(Some(row.latest()).filter(|latest| !latest.is_behind_horizon(&feed.horizon)))
    }

    /// Iterates over the ids whose hash is in `hashes`, in the order of their hashes. Each item is
    /// the hash, the latest change and the id. Deleted ids and ids behind the horizon are included.
    pub fn objects(
        self,
        feed: &FeedState,
        hashes: RangeInclusive<u128>,
    ) -> Result<impl Iterator<Item = Result<(u128, LatestChange, &'a str)>> + use<'a>> {
        let first_key = feed.object_key_for_hash(*hashes.start());
        let last_key = feed.object_key_for_hash(*hashes.end());
        let rows_in_range = self
            .rows
            .ascending(OBJECTS, b"", &first_key)?
            .take_while(move |row| !matches!(row, Ok((key, _)) if **key > last_key[..]));
        Ok(rows_in_range.map(|row| {
            let (key, value) = row?;
            let (object, id) = decode_prefix::<ObjectRow>(value)?;
            let latest = object.latest();
            Ok((u128::from_be_bytes(decode(strip_feed_number(key))?), latest, decode_str(id)?))
        }))
    }

    /// Returns the line of an id's latest change. Pruning never removes such a line, so its absence
    /// is reported as damage.
    pub fn line_of(self, feed: &FeedState, latest: &LatestChange) -> Result<&'a [u8], Error> {
        let line = feed.lines_from(self.rows, latest.lane_sequence)?.next().transpose()?;
        let line = line.filter(|line| line.lane_sequence == latest.lane_sequence);
        Ok(line.ok_or(Error::Damaged)?.text)
    }

    /// Iterates over a feed's rows in [`SUPERSEDED`] or [`DELETES`] after the lane sequence `after`.
    /// Each item is the row's lane sequence, the time with which its value starts, and the rest of
    /// the value.
    pub(super) fn timestamped_rows(
        self,
        table: Table,
        feed: &FeedState,
        after: u64,
    ) -> Result<impl Iterator<Item = Result<(u64, Timestamp, &'a [u8])>> + use<'a>> {
        Ok(feed.rows_from(self.rows, table, after + 1)?.map(|row| {
            let (lane_sequence, value) = row?;
            let (time, rest) = decode_prefix(value)?;
            Ok((lane_sequence, time, rest))
        }))
    }

    /// Iterates over the feed's lines after the lane sequence `after`, and after the point at which
    /// the feed was last emptied.
    ///
    /// Purged deletes, erased lines, and the superseded lines that `filter` selects, are returned without
    /// their text. The caller can thus advance its cursor past them, and limit how many it skips. Long
    /// stretches of superseded lines up to the filter's floor may be left out altogether.
    pub fn lines(
        self,
        feed: &FeedState,
        after: u64,
        filter: SupersededFilter,
    ) -> Result<impl Iterator<Item = Result<FilteredLine<'a>>> + use<'a>> {
        let lines = self.timed_lines(feed, after, filter)?;
        Ok(lines.map(|line| line.map(|(line, _)| line)))
    }

    /// Does the same as [`Self::lines`], and also returns the stored time of each line.
    pub fn timed_lines(
        self,
        feed: &FeedState,
        after: u64,
        filter: SupersededFilter,
    ) -> Result<impl Iterator<Item = Result<(FilteredLine<'a>, Timestamp)>> + use<'a>> {
        let feed = *feed;
        let after = after.max(feed.horizon.emptied_at);
        let mut lines = feed.lines_from(self.rows, after + 1)?;
        let mut latest_lines = LatestLines::default();
        let mut next_line = move || {
            let Some(line) = lines.next() else { return Ok(None) };
            let StoredLine { lane_sequence, time, text } = line?;
            // The lookup in `SUPERSEDED` comes last, because it is the only expensive condition.
            let is_skipped = feed.horizon.drops(lane_sequence, line::is_delete(text))
                || feed.is_erased(self.rows, lane_sequence)?
                || (feed.superseded > 0
                    && (lane_sequence <= filter.floor || time < filter.history_from)
                    && self.rows.get(SUPERSEDED, &feed.line_key(lane_sequence))?.is_some())
                || self.precedes_delete(&feed, lane_sequence, filter.deleted_floor)?;
            if !is_skipped {
                latest_lines.line_sent();
            } else if feed.superseded > 0
                && let Some(next) =
                    latest_lines.line_skipped(self, &feed, lane_sequence, filter.floor)?
            {
                lines = feed.lines_from(self.rows, next)?;
            }
            Ok(Some(((lane_sequence, (!is_skipped).then_some(text)), time)))
        };
        Ok(iter::from_fn(move || next_line().transpose()))
    }

    /// Returns whether `line` is superseded, and its id's latest change is a delete up to `last`.
    #[inline]
    fn precedes_delete(self, feed: &FeedState, line: u64, last: u64) -> Result<bool> {
        if line >= last {
            return Ok(false);
        }
        let Some(row) = self.rows.load::<SupersededRow>(SUPERSEDED, &feed.line_key(line))? else {
            return Ok(false);
        };
        // An id without a row has had its delete purged.
        let Some(value) = self.rows.get(OBJECTS, &feed.object_key_for_hash(row.id_hash))? else {
            return Ok(true);
        };
        let (ObjectRow { latest, .. }, _) = decode_prefix(value)?;
        Ok(latest.state.content.is_none() && latest.lane_sequence <= last)
    }

    /// Returns the `sequence` and the time of the feed's first stored change after the lane sequence
    /// `after`, and after the point at which the feed was last emptied.
    pub fn first_change_after(
        self,
        feed: &FeedState,
        after: u64,
    ) -> Result<Option<(u64, Timestamp)>> {
        let after = after.max(feed.horizon.emptied_at);
        if after >= feed.head {
            return Ok(None);
        }
        let first = feed.lines_from(self.rows, after + 1)?.next().transpose()?;
        Ok(first.and_then(|stored| Some((line::sequence_of(stored.text)?, stored.time))))
    }

    /// Returns the lane sequence of the feed's newest line from before `cutoff`, or 0 if it has none.
    pub fn newest_line_before(self, feed: &FeedState, cutoff: Timestamp) -> Result<u64> {
        // A binary search works because stored times never decrease. `low` is 0 or a line
        // from before the cutoff. No line at or above `high` is from before the cutoff.
        let mut low = 0;
        let mut high = feed.head + 1;
        // Try the first line first, which ends the search at once if the whole feed is recent.
        let mut search_after = 0;
        while low + 1 < high {
            match feed.lines_from(self.rows, search_after + 1)?.next().transpose()? {
                Some(line) if line.time < cutoff => low = line.lane_sequence,
                _ => high = search_after + 1,
            }
            search_after = low.midpoint(high - 1);
        }
        Ok(low)
    }

    /// Returns the lane sequence of the feed's first line that is at or after `since`, ignoring the lines
    /// from before the feed was last emptied.
    pub fn first_line_since(self, feed: &FeedState, since: Timestamp) -> Result<Option<u64>> {
        if feed.latest_time < since {
            return Ok(None);
        }
        let after = self.newest_line_before(feed, since)?.max(feed.horizon.emptied_at);
        let line = feed.lines_from(self.rows, after + 1)?.next().transpose()?;
        Ok(line.map(|line| line.lane_sequence))
    }

    /// Iterates over the deletes that are the latest change of their id and are not behind the
    /// horizon, oldest first. Each item is the lane sequence, the time and the id.
    pub fn deletes(
        self,
        feed: &FeedState,
    ) -> Result<impl Iterator<Item = Result<(u64, Timestamp, &'a str)>> + use<'a>> {
        Ok(self.timestamped_rows(DELETES, feed, feed.horizon.min_cursor())?.map(|row| {
            let (lane_sequence, time, id) = row?;
            Ok((lane_sequence, time, decode_str(id)?))
        }))
    }

    /// Iterates over the stored mismatch reports, of which each feed has at most one.
    pub fn mismatch_reports(
        self,
    ) -> Result<impl Iterator<Item = Result<MismatchReport>> + use<'a>> {
        Ok(self.rows.ascending(MISMATCH_REPORTS, b"", b"")?.map(|row| decode(row?.1)))
    }

    /// Returns the last applied record of each of the lane's feed partitions that has one.
    pub fn partition_heads(self, lane: Lane) -> Result<BTreeMap<CollectionName, PartitionHead>> {
        let prefix = lane.to_be_bytes();
        self.rows.ascending(PARTITION_HEADS, &prefix, &prefix)?.map(|row| decode(row?.1)).collect()
    }
}

/// Splits a Borsh string off the start of `value`, without copying it.
fn split_string(value: &[u8]) -> Result<(&[u8], &[u8])> {
    let (length, rest) = decode_prefix::<u32>(value)?;
    rest.split_at_checked(length as usize).ok_or(scrollgate_store::Error::Corrupt)
}
