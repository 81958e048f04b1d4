//! Starting a scan at a time.
//!
//! The scan starts before the first line that is at or after the time, and needs no floor unless
//! deletes after that line have been purged, or are due to be.
//!
//! An account has one horizon, which is the highest of its feeds'. So one feed can force a floor on
//! the others, whose superseded lines must still be sent. A bootstrap would skip those. To tell the
//! two reads apart in the next request, the cursors of this one have the epoch that precedes the
//! account's, until they reach the floor. They therefore still sort before all later cursors.

use scrollgate_control::{Catalog, Collection};
use scrollgate_protocol::{Cursor, Epoch, Period, Timestamp};

use super::{FeedScan, selection::SelectedFeeds};
use crate::{Error, FeedState, Snapshot, tables::SupersededFilter};

impl FeedScan {
    /// Places the cursor before the first line that is at or after `since`. The cursor must be at the
    /// head, and stays there if there is no such line.
    pub(super) fn rewind_to(
        &mut self,
        since: Timestamp,
        snapshot: Snapshot,
        catalog: &Catalog,
        selected: &SelectedFeeds,
        now: Timestamp,
    ) -> Result<(), Error> {
        let mut first_lines = Vec::new();
        let mut floor = selected.horizon;
        for (name, feed) in &selected.feeds {
            first_lines.extend(snapshot.first_line_since(feed, since)?);
            let Collection { history, tombstone_retention, .. } = &*catalog[name];
            if since < now.less(tombstone_retention.duration()) {
                // The next purge would expire the cursor, so take the floor that a bootstrap has.
                floor = floor.max(snapshot.newest_line_before(feed, now.less(history.duration()))?);
            }
        }
        let Some(first_line) = first_lines.into_iter().min() else { return Ok(()) };
        self.first_line = first_line;
        self.cursor = Cursor { after: first_line - 1, floor, ..self.cursor };
        if self.is_account() && floor >= first_line {
            self.cursor.epoch = selected.epoch.preceding();
        }
        Ok(())
    }

    /// Returns whether this scan reads an account from a time, and has not reached its floor yet.
    /// `epoch` is the account's.
    pub(super) fn keeps_history(&self, epoch: Epoch) -> bool {
        self.is_account()
            && self.cursor.epoch == epoch.preceding()
            && self.cursor.after < self.cursor.floor
    }

    /// Returns the filter for one of the account's feeds while [`Self::keeps_history`] holds.
    pub(super) fn filter_with_history(
        &self,
        collection: &Collection,
        feed: &FeedState,
    ) -> SupersededFilter {
        // A delete up to the cursor's floor can be purged without expiring the cursor. A reader that had
        // received an earlier line of that object would then keep the object for ever.
        let purges_deletes = collection.tombstone_retention != Period::forever();
        SupersededFilter {
            floor: self.cursor.floor.min(feed.horizon.min_cursor()),
            deleted_floor: if purges_deletes { self.cursor.floor } else { 0 },
            history_from: self.history_from,
        }
    }
}
