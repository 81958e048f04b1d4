//! Scanning a feed or an account for one reader: which lines the reader receives, and when its
//! cursor is refused. Nothing in this module waits.
//!
//! The caller creates a [`FeedScan`], and calls [`FeedScan::step`] with a new snapshot each time.
//! The [`ScanStop`] that a step returns tells the caller what to do next. A step does the following:
//!
//! 1. It looks up the selected feeds, and checks that they exist, are undamaged and are not loading.
//! 2. It starts a bootstrap if the reader has no cursor, and otherwise validates the cursor.
//! 3. It passes the lines after the cursor to a [`LineSink`], and advances the cursor.
//! 4. If it has reached the end, it returns the checkpoint.
//!
//! # Read barriers
//!
//! A node that lags behind the log could refuse a valid cursor, or send an old checkpoint that makes a
//! correct copy look wrong. So before a scan refuses a read, starts a bootstrap or returns a
//! checkpoint, it returns
//! [`ScanStop::NeedsBarrier`]. The caller waits until the node has caught up, calls
//! [`FeedScan::barrier_passed`], and repeats the step. A barrier remains valid for later steps of
//! the same scan, until the catalog changes.
//!
//! A node that lags could also send a line that has been erased. So each page or chunk needs a
//! barrier before its first line, unless the caller passes a read lease to [`FeedScan::begin_page`].
//!
//! The lease also lets the bootstrap of one large feed start, because its first page has no checkpoint.
//! An account's bootstrap always waits, because it must leave out every change that was superseded
//! before it began.
//!
//! # The floor of a bootstrap
//!
//! A bootstrap starts at lane sequence 0, which is below the feed's horizon once deletes have been
//! purged, but it must not expire for that reason. So it has a *floor*. A line at or below the floor
//! is sent only if it is still the latest for its id. The reader therefore never receives an object
//! that a delete at or below the floor would have to remove, and those deletes can be purged safely.
//! A scan that starts at a time can have a floor too, as the `since` module explains.

mod selection;
mod since;

use std::sync::Arc;

use itertools::{Either, Itertools};
use scrollgate_control::{Catalog, SharedCatalog};
use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{
    CollectionName, Cursor, Epoch, Period, Tenant, Timestamp, line::Checkpoint,
};

use crate::{Error, Snapshot, tables::SupersededFilter};
pub use selection::{Audience, OpenFeed, Selection};
use selection::{Lookup, SelectedFeeds};

/// A step yields once it has skipped more than this many lines. Skipped lines do not fill the sink,
/// so nothing else would limit how long the step keeps its snapshot open.
const MAX_SKIPPED_LINES: usize = 20_000;

/// Receives the lines of a scan.
pub trait LineSink {
    /// Returns whether the sink can take another line of this size. If not, the scan stops before it.
    fn has_capacity(&mut self, line_bytes: usize) -> bool;

    /// Accepts a stored line, which does not contain its cursor. `collection` is `Some` only when
    /// the scan reads an account.
    fn push(&mut self, cursor: &Cursor, collection: Option<&CollectionName>, line: &[u8]);
}

/// Why [`FeedScan::step`] returned, and what the caller should do next.
#[derive(Debug, PartialEq, Eq)]
pub enum ScanStop {
    /// The sink is full, and at least one more line is available.
    Full,
    /// The step has skipped many lines. Call it again with a new snapshot.
    Yield,
    /// The scan has reached the end of the selected feeds, and this is their checkpoint.
    End(Checkpoint),
    /// Wait until the node has caught up with the control topic and the tenant's lane, call
    /// [`FeedScan::barrier_passed`], and repeat the step.
    NeedsBarrier(ReadBarrier),
    /// The read cannot be served. A read barrier has shown that lag is not the reason.
    Refused(ReadRefusal),
}

/// Why a read is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadRefusal {
    /// A selected feed, collection or projection is still being filled.
    Loading,
    /// The cursor is below the horizon, so the reader may have missed a delete.
    BehindHorizon,
    /// The cursor is beyond the end of the feed, is in a gap, or has another epoch. The log has been
    /// restored, the log, the collection or the partition has been recreated, or the cursor is for
    /// another selection of collections.
    UnknownCursor,
    /// A collection that the request names does not exist, or is hidden from the reader.
    NoCollection,
}

/// One reader's progress through a feed or an account. See the [module documentation](self).
#[derive(Debug, Clone)]
pub struct FeedScan {
    pub tenant: Tenant,
    pub selection: Selection,
    /// Decides which of the selected collections are visible, and which projection of them is read.
    pub audience: Audience,
    /// The scan continues after this cursor, and advances it past every line that it sends or
    /// skips. A cursor with [`Epoch::START`] means that the scan has not started.
    pub cursor: Cursor,
    /// Makes a scan that has not started begin at the end of the feed, without a bootstrap. The
    /// flag is cleared when it has taken effect.
    pub from_now: bool,
    /// Makes a scan that has not started begin at the first change at or after this time, or at the
    /// end if there is none. It is cleared when it has taken effect.
    pub since: Option<Timestamp>,
    /// Superseded lines from before this time are skipped. It comes from the reader's credential.
    pub history_from: Timestamp,
    /// Whether feeds that are loading may be read. That is allowed only for the provider.
    pub ignores_loading: bool,
    /// An upper bound on the changes in one page. The bootstrap of a feed with more objects cannot reach
    /// its checkpoint in the first page.
    pub max_page_changes: u64,
    /// The floor of a bootstrap that this scan started, or 0. It is kept separately because the
    /// cursor carries the floor only if the bootstrap could expire without it.
    floor: u64,
    /// The lane sequence of the line that `since` led to, or 0. The cursor starts just below that line,
    /// which may be in a gap.
    first_line: u64,
    /// The last read barrier that was passed since the request arrived, with the catalog from before
    /// the wait. The barrier is valid only while that catalog is still the current one.
    passed_barrier: Option<(ReadBarrier, SharedCatalog)>,
    /// Whether the view has every erasure that was acknowledged before the current page began.
    has_all_erasures: bool,
    /// The checkpoint that the last step would have returned, had it not needed a barrier.
    withheld: Option<WithheldCheckpoint>,
}

/// A checkpoint, with everything that it was computed from. If a barrier changes none of that, as in
/// a poll that finds nothing, the next step returns it without looking the feeds up again.
#[derive(Debug, Clone)]
struct WithheldCheckpoint {
    checkpoint: Checkpoint,
    cursor: Cursor,
    snapshot_version: usize,
    catalog: SharedCatalog,
}

impl FeedScan {
    /// Creates a scan that starts with a bootstrap. Set `cursor` to resume an earlier read instead.
    pub fn new(tenant: Tenant, selection: Selection) -> Self {
        Self {
            cursor: Cursor::start(selection.tag(&tenant)),
            tenant,
            selection,
            audience: Audience::PROVIDER,
            from_now: false,
            since: None,
            history_from: Timestamp(0),
            ignores_loading: false,
            max_page_changes: u64::MAX,
            floor: 0,
            first_line: 0,
            passed_barrier: None,
            has_all_erasures: false,
            withheld: None,
        }
    }

    /// Records that the node has passed `barrier`.
    ///
    /// `catalog_before` must have been obtained before the wait began. Otherwise a collection could
    /// finish loading after the wait, and the scan would return a checkpoint for a feed of which the
    /// view has only a part.
    pub fn barrier_passed(&mut self, barrier: ReadBarrier, catalog_before: SharedCatalog) {
        self.passed_barrier = Some((barrier, catalog_before));
        self.has_all_erasures = true;
    }

    /// Call this before each page or chunk, with the result of
    /// [`View::has_read_lease`](crate::View::has_read_lease).
    pub fn begin_page(&mut self, has_read_lease: bool) {
        self.has_all_erasures = has_read_lease;
    }

    /// Passes the lines after the cursor to `sink`, until there is a reason to stop.
    pub fn step(
        &mut self,
        snapshot: Snapshot,
        catalog: &SharedCatalog,
        now: Timestamp,
        sink: &mut impl LineSink,
    ) -> Result<ScanStop, Error> {
        let passed = self
            .passed_barrier
            .as_ref()
            .filter(|(_, catalog_before)| Arc::ptr_eq(catalog_before, catalog))
            .map(|(barrier, _)| *barrier);
        // Refuses the read if a strong enough barrier has been passed, and otherwise requests one.
        let refuse = |required, refusal| match passed >= Some(required) {
            true => Ok(ScanStop::Refused(refusal)),
            false => Ok(ScanStop::NeedsBarrier(required)),
        };
        if let Some(withheld) = self.withheld.take()
            && passed.is_some()
            && withheld.cursor == self.cursor
            && withheld.snapshot_version == snapshot.version()
            && Arc::ptr_eq(&withheld.catalog, catalog)
        {
            return Ok(ScanStop::End(withheld.checkpoint));
        }

        let selected = match self.selection.look_up(snapshot, &self.tenant, catalog, &self.audience)
        {
            Ok(Lookup::Found(selected)) => selected,
            Ok(Lookup::NoCollection) => {
                return refuse(ReadBarrier::Watermark, ReadRefusal::NoCollection);
            }
            Ok(Lookup::CatalogBehind) if passed == Some(ReadBarrier::Probe) => {
                return Err(Error::Unsettled);
            }
            Ok(Lookup::CatalogBehind) => return Ok(ScanStop::NeedsBarrier(ReadBarrier::Probe)),
            // Passing a barrier includes waiting for the lane to settle.
            Err(Error::Unsettled) if passed.is_none() => {
                return Ok(ScanStop::NeedsBarrier(ReadBarrier::Watermark));
            }
            Err(error) => return Err(error),
        };
        if (selected.is_loading || catalog.is_importing()) && !self.ignores_loading {
            return refuse(ReadBarrier::Watermark, ReadRefusal::Loading);
        }

        let head = Cursor { epoch: selected.epoch, after: selected.head, floor: 0, ..self.cursor };
        if self.cursor.epoch == Epoch::START {
            if passed.is_none() && !self.can_start_on_lease(&selected) {
                return Ok(ScanStop::NeedsBarrier(ReadBarrier::Watermark));
            }
            self.start(snapshot, catalog, &selected, head, now)?;
        } else if !self.is_within(&head) || self.is_from_lost_changes(snapshot, catalog, &head)? {
            // The cursor may come from a gateway that is ahead of this one. Only a probe rules that
            // out, because a stale leader can return an old watermark.
            return refuse(ReadBarrier::Probe, ReadRefusal::UnknownCursor);
        } else if selected.horizon > self.cursor.after.max(self.cursor.floor) {
            return refuse(ReadBarrier::Watermark, ReadRefusal::BehindHorizon);
        }

        if !self.has_all_erasures && selected.head > self.cursor.after {
            return Ok(ScanStop::NeedsBarrier(ReadBarrier::Watermark));
        }
        if let Some(stop) = self.send_lines(snapshot, catalog, &selected, sink)? {
            return Ok(stop);
        }
        self.cursor = head;
        let checkpoint = self.checkpoint(selected);
        if passed.is_some() {
            return Ok(ScanStop::End(checkpoint));
        }
        self.withheld = Some(WithheldCheckpoint {
            checkpoint,
            cursor: head,
            snapshot_version: snapshot.version(),
            catalog: Arc::clone(catalog),
        });
        Ok(ScanStop::NeedsBarrier(ReadBarrier::Watermark))
    }

    /// Returns whether the cursor has not expired in this snapshot. Unlike [`Self::step`], this passes no
    /// read barrier, so on a node that lags it can be wrong.
    pub fn can_continue(&self, snapshot: Snapshot, catalog: &Catalog) -> Result<bool, Error> {
        let selected =
            match self.selection.look_up(snapshot, &self.tenant, catalog, &self.audience)? {
                Lookup::Found(selected) => selected,
                Lookup::NoCollection => return Ok(false),
                Lookup::CatalogBehind => return Err(Error::Unsettled),
            };
        let head = Cursor { epoch: selected.epoch, after: selected.head, floor: 0, ..self.cursor };
        Ok(self.cursor.epoch == Epoch::START
            || (self.is_within(&head)
                && !self.is_from_lost_changes(snapshot, catalog, &head)?
                && selected.horizon <= self.cursor.after.max(self.cursor.floor)))
    }

    /// Returns whether the cursor is for the selected feeds, and names a change that this snapshot does not
    /// have yet.
    pub fn is_beyond_end(&self, snapshot: Snapshot, catalog: &Catalog) -> Result<bool, Error> {
        let lookup = self.selection.look_up(snapshot, &self.tenant, catalog, &self.audience)?;
        let Lookup::Found(SelectedFeeds { epoch, head, .. }) = lookup else { return Ok(false) };
        Ok((self.cursor.epoch == epoch || self.keeps_history(epoch))
            && self.cursor.after.max(self.cursor.floor) > head)
    }

    /// Returns whether the cursor is a position in the feeds that end at `head`.
    fn is_within(&self, head: &Cursor) -> bool {
        let epoch = if self.keeps_history(head.epoch) { head.epoch } else { self.cursor.epoch };
        Cursor { epoch, ..self.cursor }.is_within(head)
    }

    /// Returns whether the cursor was issued for changes that a restore has since removed from the log.
    fn is_from_lost_changes(
        &self,
        snapshot: Snapshot,
        catalog: &Catalog,
        head: &Cursor,
    ) -> Result<bool, Error> {
        let collection = if let Selection::One(name) = &self.selection { Some(name) } else { None };
        // A log loses its newest changes, so only the newest change that the scan depends on matters.
        let newest = self.cursor.after.max(self.cursor.floor).max(self.floor).max(self.first_line);
        Ok(newest != head.after
            && snapshot.is_lost(&catalog.lineage, &self.tenant, collection, newest)?)
    }

    /// Returns whether this is the bootstrap of a single feed that fills more than a page, under a read lease.
    fn can_start_on_lease(&self, selected: &SelectedFeeds) -> bool {
        let is_bootstrap = !self.from_now && self.since.is_none();
        let is_large = || selected.feeds[0].1.tally.count > self.max_page_changes;
        self.has_all_erasures && is_bootstrap && !self.is_account() && is_large()
    }

    /// Sets the first cursor of a scan that has none: the head for `from_now`, the position of
    /// `since`, and otherwise the start of a bootstrap.
    fn start(
        &mut self,
        snapshot: Snapshot,
        catalog: &Catalog,
        selected: &SelectedFeeds,
        head: Cursor,
        now: Timestamp,
    ) -> Result<(), Error> {
        if self.from_now {
            self.from_now = false;
            self.cursor = head;
            return Ok(());
        }
        if let Some(since) = self.since.take() {
            self.cursor = head;
            return self.rewind_to(since, snapshot, catalog, selected, now);
        }
        // An account's floor is its head, and its cursors always carry the floor.
        self.floor = selected.head;
        let mut cursor_needs_floor = true;
        if let (Selection::One(name), [(_, feed)]) = (&self.selection, &selected.feeds[..]) {
            // A single feed's floor is its newest change that is older than `history`, and at least
            // its horizon. Its cursors need the floor only if it has a horizon or purges deletes.
            let collection = &catalog[name];
            let history_start = now.less(collection.history.duration());
            self.floor = snapshot.newest_line_before(feed, history_start)?.max(selected.horizon);
            cursor_needs_floor =
                selected.horizon > 0 || collection.tombstone_retention != Period::forever();
        }
        let floor = if cursor_needs_floor { self.floor } else { 0 };
        self.cursor = Cursor { after: 0, floor, ..head };
        Ok(())
    }

    /// Passes the lines after the cursor to `sink`, in lane sequence order. Returns `None` if it
    /// reached the end of the feeds.
    fn send_lines(
        &mut self,
        snapshot: Snapshot,
        catalog: &Catalog,
        selected: &SelectedFeeds,
        sink: &mut impl LineSink,
    ) -> Result<Option<ScanStop>, Error> {
        let floor = self.floor.max(self.cursor.floor);
        let keeps_history = self.keeps_history(selected.epoch);
        let after = self.cursor.after;
        if selected.head <= after {
            return Ok(None);
        }
        let mut feed_lines = Vec::new();
        for (name, feed) in selected.feeds.iter().filter(|(_, feed)| feed.head > after) {
            let filter = if keeps_history {
                self.filter_with_history(&catalog[name], feed)
            } else {
                SupersededFilter { floor, deleted_floor: 0, history_from: self.history_from }
            };
            let lines = snapshot.lines(feed, after, filter)?;
            feed_lines.push(lines.map_ok(move |(lane_sequence, line)| (lane_sequence, name, line)));
        }
        // A single feed needs no merge. In a merge, an error has the sort key `None`, so it comes
        // before every line and no line is sent out of order.
        let merged = match feed_lines.into_iter().exactly_one() {
            Ok(only) => Either::Left(only),
            Err(all) => Either::Right(all.kmerge_by(|left, right| {
                left.as_ref().ok().map(|row| row.0) < right.as_ref().ok().map(|row| row.0)
            })),
        };
        let mut skipped = 0;
        for row in merged {
            let (lane_sequence, name, line) = row?;
            if line.is_some_and(|line| !sink.has_capacity(line.len())) {
                return Ok(Some(ScanStop::Full));
            }
            self.cursor.after = lane_sequence;
            if keeps_history && lane_sequence >= floor {
                self.cursor.epoch = selected.epoch;
            }
            match line {
                Some(line) => sink.push(&self.cursor, self.is_account().then_some(name), line),
                None if skipped == MAX_SKIPPED_LINES => return Ok(Some(ScanStop::Yield)),
                None => skipped += 1,
            }
        }
        Ok(None)
    }

    fn is_account(&self) -> bool {
        matches!(self.selection, Selection::Account { .. })
    }

    fn checkpoint(&self, selected: SelectedFeeds) -> Checkpoint {
        if self.is_account() {
            let tallies = selected.feeds.into_iter().map(|(name, feed)| (name, feed.tally));
            Checkpoint::Account(tallies.collect())
        } else {
            let (_, feed) = &selected.feeds[0];
            Checkpoint::Feed(feed.tally)
        }
    }
}
