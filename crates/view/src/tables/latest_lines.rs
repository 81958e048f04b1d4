//! Lets a bootstrap jump over long stretches of superseded lines.
//!
//! Up to its floor, a bootstrap sends only the latest line of each id. Testing the lines one by one
//! takes time in proportion to the number of updates. Listing the latest lines from the feed's objects
//! takes time in proportion to the number of ids. So a scan tests lines until that has cost about as
//! much as the list would, and then switches to the list.

use scrollgate_store::Result;

use super::{FeedState, Snapshot};

/// Testing one line costs about as much as listing this many ids.
const IDS_PER_TEST: u64 = 4;
/// A jump is a new search in the store, so a shorter stretch is not worth one.
const MIN_STRETCH: u64 = 16;

/// Decides when one pass over a feed's lines jumps, and where to. It is valid for one snapshot.
#[derive(Default)]
pub struct LatestLines {
    skipped: u64,
    /// The number of lines that have been skipped since the last line that was sent, or the last jump.
    stretch: u64,
    /// The lane sequences of the latest lines between the first jump and the floor, in descending order.
    /// Its length is at most [`IDS_PER_TEST`] times the number of lines that a scan skips in one step.
    remaining: Option<Vec<u64>>,
}

impl LatestLines {
    #[inline]
    pub fn line_sent(&mut self) {
        self.stretch = 0;
    }

    /// Records that `line` was skipped. If the scan should jump, returns the lane sequence from which to
    /// continue. All lines in between are superseded, and none of them is above `floor`.
    pub fn line_skipped(
        &mut self,
        snapshot: Snapshot,
        feed: &FeedState,
        line: u64,
        floor: u64,
    ) -> Result<Option<u64>> {
        self.skipped += 1;
        self.stretch += 1;
        if line >= floor || self.stretch < MIN_STRETCH || self.skipped < feed.ids / IDS_PER_TEST {
            return Ok(None);
        }
        self.stretch = 0;
        let remaining = match &mut self.remaining {
            Some(remaining) => remaining,
            unlisted => unlisted.insert(list(snapshot, feed, line, floor)?),
        };
        while remaining.pop_if(|latest| *latest <= line).is_some() {}
        Ok(Some(remaining.last().copied().unwrap_or(floor.saturating_add(1))))
    }
}

/// Returns the lane sequences of the latest lines after `after` and up to `floor`, in descending order.
fn list(snapshot: Snapshot, feed: &FeedState, after: u64, floor: u64) -> Result<Vec<u64>> {
    let mut lines = Vec::new();
    for object in snapshot.objects(feed, 0..=u128::MAX)? {
        let (_, latest, _) = object?;
        if after < latest.lane_sequence && latest.lane_sequence <= floor {
            lines.push(latest.lane_sequence);
        }
    }
    lines.sort_unstable_by(|left, right| right.cmp(left));
    Ok(lines)
}
