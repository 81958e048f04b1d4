//! Notices objects that a fill could not project, because the log has lost their records.
//!
//! A view that read a record before its loss still has the object, and shows no damage. The projected
//! feed would lack the object, and yet match its own checksum. So a fill notes where the partition's
//! record numbers jump. Compaction causes such *holes* too, but never removes an object's latest record.
//!
//! The view knows an imported change only by its position, which does not show where its record is. But the
//! positions of one feed rise with its records. So a hole also stands for the positions between each feed's
//! imported records on either side of it.

use std::{mem, ops::Range};

use foldhash::HashMap;
use scrollgate_log::{
    Lane,
    format::{Coverage, FeedEvent, FeedRecord, Incarnation, original_incarnation},
};
use scrollgate_protocol::Tenant;
use scrollgate_view::{Error, FeedId};

use crate::writer::builder::TransactionBuilder;

/// The holes are checked when they have this many ranges, which take 8 MB, and at the end of the fill. Each
/// check reads the state of all the collection's objects in the lane.
const MAX_RANGES: usize = 500_000;

/// What a partition has no records of. Each list of ranges is in ascending order.
#[derive(Default)]
pub struct Missing {
    /// The lane sequences of the deployment's own changes.
    sequences: Vec<Range<u64>>,
    /// The positions of imported changes.
    positions: HashMap<Tenant, Vec<Range<u64>>>,
    /// Whether the tenants that are not in `positions` have no imported record at all.
    lacks_other_tenants: bool,
}

impl Missing {
    fn is_empty(&self) -> bool {
        self.sequences.is_empty() && self.positions.is_empty() && !self.lacks_other_tenants
    }

    /// Returns whether the tenant's change at `position` has no record. Changes up to `imported_to` are
    /// imported ones.
    fn contains(&self, tenant: &Tenant, position: u64, imported_to: u64) -> bool {
        let is_in = |ranges: &Vec<Range<u64>>| {
            let next = ranges.partition_point(|range| range.end <= position);
            ranges.get(next).is_some_and(|range| range.contains(&position))
        };
        if position > imported_to {
            is_in(&self.sequences)
        } else {
            self.positions.get(tenant).map_or(self.lacks_other_tenants, is_in)
        }
    }
}

/// Finds the holes in a partition's records.
#[derive(Default)]
pub struct Holes {
    /// What has not been checked yet, and its number of ranges.
    missing: Missing,
    ranges: usize,
    /// The number of holes so far.
    count: u64,
    last_number: u64,
    last_sequence: u64,
    /// The incarnation of the original feeds.
    original: Incarnation,
    is_from_start: bool,
    /// For each of the lane's tenants, the position of its last imported record, and `count` at that record.
    last_imported: HashMap<Tenant, (u64, u64)>,
}

impl Holes {
    /// Starts after the record that has this lane sequence, for the projection with this incarnation.
    pub fn after(last_sequence: u64, projected: Incarnation) -> Self {
        let (original, is_from_start) = (original_incarnation(projected), last_sequence == 0);
        Self { last_sequence, original, is_from_start, ..Self::default() }
    }

    /// Takes note of the partition's next record.
    pub fn note(&mut self, record: &FeedRecord) {
        let FeedRecord { tenant, incarnation, metadata, event, imported_position } = record;
        // A tombstone repeats the numbers of the record before it.
        let is_tombstone = u64::from(matches!(event, FeedEvent::Tombstone { .. }));
        if metadata.lane_sequence <= self.last_sequence {
            return;
        }
        if metadata.number + is_tombstone != self.last_number + 1 {
            self.missing
                .sequences
                .push(self.last_sequence + 1..metadata.lane_sequence + is_tombstone);
            self.ranges += 1;
            self.count += 1;
        }
        (self.last_number, self.last_sequence) = (metadata.number, metadata.lane_sequence);

        let Some(position) = imported_position.filter(|_| *incarnation == self.original) else {
            return;
        };
        let previous = self.last_imported.insert(tenant.clone(), (position, self.count));
        if let Some((previous, count)) = previous.or(self.is_from_start.then_some((0, 0)))
            && count < self.count
        {
            self.missing.positions.entry(tenant.clone()).or_default().push(previous + 1..position);
            self.ranges += 1;
        }
    }

    /// Returns what to check now, which is usually nothing. The fill ends at `ends_at`.
    pub fn take_due(&mut self, ends_at: u64) -> Missing {
        let has_ended = self.last_sequence >= ends_at;
        if !has_ended && self.ranges < MAX_RANGES {
            return Missing::default();
        }
        if has_ended && self.count > 0 {
            for (tenant, (last, _)) in self.last_imported.drain() {
                self.missing.positions.entry(tenant).or_default().push(last + 1..u64::MAX);
            }
            self.missing.lacks_other_tenants = mem::take(&mut self.is_from_start);
        }
        self.ranges = 0;
        mem::take(&mut self.missing)
    }
}

impl TransactionBuilder<'_> {
    /// Withholds each projected feed whose original has a live object whose record is `missing`.
    pub fn check_holes(
        &mut self,
        lane: Lane,
        entry: &Coverage,
        missing: &Missing,
    ) -> Result<(), Error> {
        if missing.is_empty() {
            return Ok(());
        }
        let imported_to = self.context.collections.lineage.highest_position();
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
                    && missing.contains(&id.feed.tenant, in_view.lane_sequence, imported_to)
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

#[cfg(test)]
mod tests {
    use scrollgate_log::format::{Horizon, RecordMetadata};
    use scrollgate_protocol::{Tally, Timestamp};

    use super::*;

    #[test]
    fn exactly_the_imported_records_that_are_lost_are_missing() {
        // Tenants from different lanes can have the same positions.
        let changes = [("a", 50), ("a", 60), ("b", 50), ("c", 7), ("a", 70), ("b", 55), ("d", 9)];
        let changes =
            changes.map(|(tenant, position)| (tenant.parse::<Tenant>().unwrap(), position));
        // Each bit stands for a record. The last one ends the fill, and is never lost.
        for lost in 0..1_u64 << (changes.len() - 1) {
            let mut holes = Holes::after(0, 1);
            let numbered = || (1_u64..).zip(&changes);
            let is_lost = |number: u64| lost & (1 << (number - 1)) != 0;
            for (number, (tenant, position)) in numbered().filter(|(number, _)| !is_lost(*number)) {
                holes.note(&FeedRecord {
                    tenant: tenant.clone(),
                    incarnation: 1,
                    metadata: RecordMetadata {
                        generation: 0,
                        number,
                        lane_sequence: number,
                        sequence: number,
                        time: Timestamp(0),
                        tally: Tally::default(),
                    },
                    event: FeedEvent::Horizon(Horizon::default()),
                    imported_position: Some(*position),
                });
            }
            let missing = holes.take_due(7);
            for (number, (tenant, position)) in numbered() {
                assert_eq!(
                    missing.contains(tenant, *position, 70),
                    is_lost(number),
                    "{lost:b}, {number}"
                );
            }
        }
    }
}
