//! Notices objects that a fill could not project, because the log has lost their records.
//!
//! A view that read a record before its loss still has the object, and shows no damage. The projected
//! feed would lack the object, and yet match its own checksum. So a fill notes where the partition's
//! record numbers jump. Compaction causes such *holes* too, but never removes an object's latest record.

use std::ops::Range;

use scrollgate_log::{
    Lane,
    format::{Coverage, FeedEvent, FeedRecord, original_incarnation},
};
use scrollgate_view::{Error, FeedId};

use crate::writer::builder::TransactionBuilder;

/// The holes are checked when there are this many, which take 8 MB, and at the end of the fill. Each
/// check reads the state of all the collection's objects in the lane.
const MAX_HOLES: usize = 500_000;

/// The ranges of lane sequences in which a partition lacks records.
pub struct Holes {
    /// In ascending order.
    ranges: Vec<Range<u64>>,
    last_number: u64,
    last_sequence: u64,
}

impl Holes {
    /// Starts after the record that has this lane sequence.
    pub fn after(last_sequence: u64) -> Self {
        Self { ranges: Vec::new(), last_number: 0, last_sequence }
    }

    /// Takes note of the partition's next record.
    pub fn note(&mut self, FeedRecord { metadata, event, .. }: &FeedRecord) {
        // A tombstone repeats the numbers of the record before it.
        let is_tombstone = u64::from(matches!(event, FeedEvent::Tombstone { .. }));
        if metadata.lane_sequence <= self.last_sequence {
            return;
        }
        if metadata.number + is_tombstone != self.last_number + 1 {
            self.ranges.push(self.last_sequence + 1..metadata.lane_sequence + is_tombstone);
        }
        (self.last_number, self.last_sequence) = (metadata.number, metadata.lane_sequence);
    }

    /// Returns the holes to check now, which are usually none. The fill ends at `ends_at`.
    pub fn take_due(&mut self, ends_at: u64) -> Vec<Range<u64>> {
        let is_due = self.last_sequence >= ends_at || self.ranges.len() >= MAX_HOLES;
        if is_due { std::mem::take(&mut self.ranges) } else { Vec::new() }
    }
}

impl TransactionBuilder<'_> {
    /// Withholds each projected feed whose original has a live object in one of the `holes`.
    pub fn check_holes(
        &mut self,
        lane: Lane,
        entry: &Coverage,
        holes: &[Range<u64>],
    ) -> Result<(), Error> {
        if holes.is_empty() {
            return Ok(());
        }
        // The position of an imported change does not show where its record is.
        let imported_to = self.context.collections.lineage.highest_position();
        let is_in_hole = |sequence: u64| {
            let next = holes.partition_point(|hole| hole.end <= sequence);
            sequence > imported_to && holes.get(next).is_some_and(|hole| hole.contains(&sequence))
        };
        let (snapshot, overlays) = (self.context.snapshot, self.context.overlays);
        let original = original_incarnation(entry.incarnation);
        for feed in snapshot.feeds_in_lane(lane, b"")? {
            let (id, state) = feed?;
            if id.feed.collection != entry.collection || id.incarnation != original {
                continue;
            }
            for object in snapshot.objects(&state, 0..=u128::MAX)? {
                let (_, in_view, object_id) = object?;
                // The view may lack a later change, which has let compaction remove the record.
                if in_view.state.content.is_some()
                    && is_in_hole(in_view.lane_sequence)
                    && self.feed_mut(&id)?.latest_change(snapshot, overlays, &id, object_id)?
                        == Some(in_view)
                {
                    self.withhold(&FeedId { feed: id.feed, incarnation: entry.incarnation })?;
                    break;
                }
            }
        }
        Ok(())
    }
}
