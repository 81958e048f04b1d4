//! One collection's partition in one lane: what was read from it, and what is held back.

use std::{cmp::Ordering, collections::VecDeque};

use itertools::Itertools;
use scrollgate_log::{
    Offset,
    format::{Event, FeedRecord, Mark},
};
use scrollgate_protocol::{CollectionName, Feed};

use crate::{FeedId, Tip};

pub struct Held {
    pub offset: Offset,
    pub record: FeedRecord,
}

impl Held {
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match &self.record.event {
                Event::Change { id, line, .. } => id.len() + line.len(),
                Event::Tombstone { id } => id.len(),
                Event::Horizon(_) => 0,
            }
    }
}

pub fn is_numbered(record: &FeedRecord) -> bool {
    !matches!(record.event, Event::Tombstone { .. })
}

/// Each feed's records, in their order.
pub fn by_feed<'a>(
    collection: &'a CollectionName,
    records: &'a [Held],
) -> impl Iterator<Item = (FeedId, Vec<&'a FeedRecord>)> {
    let records = records.iter().map(|held| &held.record);
    let groups = records.into_group_map_by(|record| (&record.tenant, record.incarnation));
    groups.into_iter().map(|((tenant, incarnation), records)| {
        let feed = Feed { tenant: tenant.clone(), collection: collection.clone() };
        (FeedId { feed, incarnation }, records)
    })
}

/// How a record fits those before it.
#[derive(Debug, PartialEq, Eq)]
pub enum Fit {
    Next,
    /// The cleaner has removed records before it.
    AfterGap,
    /// It belongs to another life of the partition.
    Break,
    /// It belongs to this life, but its number has been passed.
    Repeat,
}

#[derive(Default)]
pub struct Strand {
    /// The last record that was read.
    pub seen: Option<Tip>,
    /// The lane sequence of the last record that was let through.
    pub released: u64,
    pub held: VecDeque<Held>,
    /// The offset of the last break that made the partition be read again.
    pub break_at: Offset,
    /// The last of the writer's reports of a loss that was acted on.
    pub lost_at: u64,
    /// A mark that was missing, so that the partition was read again.
    pub reread_for: Option<Mark>,
    /// A mark that was missing even then. Positions no longer wait for it.
    pub excused: Option<Mark>,
}

impl Strand {
    pub fn resuming_at(tip: Tip) -> Self {
        Self { seen: Some(tip), released: tip.lane_sequence, ..Self::default() }
    }

    pub fn fit(&self, record: &FeedRecord) -> Fit {
        let (stamp, last) = (&record.stamp, self.seen.map(|seen| seen.mark));
        let expected = last.map_or(0, |last| last.number) + u64::from(is_numbered(record));
        match stamp.number.cmp(&expected) {
            _ if last.is_some_and(|last| last.generation != stamp.generation) => Fit::Break,
            Ordering::Less => Fit::Repeat,
            Ordering::Equal => Fit::Next,
            Ordering::Greater => Fit::AfterGap,
        }
    }

    pub fn hold(&mut self, held: Held) {
        if is_numbered(&held.record) {
            self.seen = Some(Tip::of(&held));
        }
        self.held.push_back(held);
    }

    pub fn has_reached(&self, mark: &Mark) -> bool {
        self.seen.is_some_and(|Tip { mark: seen, .. }| {
            seen.generation == mark.generation && seen.number >= mark.number
        })
    }

    /// Lets through the records up to a lane sequence.
    pub fn release(&mut self, up_to: u64) -> Vec<Held> {
        let count = self.held.partition_point(|held| held.record.stamp.lane_sequence <= up_to);
        let released: Vec<_> = self.held.drain(..count).collect();
        if let Some(last) = released.last() {
            self.released = last.record.stamp.lane_sequence;
        }
        // One large step must not cost memory for ever.
        self.held.shrink_to(2 * self.held.len());
        released
    }

    pub fn forget(&mut self) -> VecDeque<Held> {
        (self.seen, self.released, self.excused) = (None, 0, None);
        std::mem::take(&mut self.held)
    }
}
