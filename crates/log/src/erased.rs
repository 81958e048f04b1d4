//! Finds the records of erased objects that the log still stores. Every function blocks.
//!
//! No gateway serves such a record, but compaction removes it only after the collection's `history`.
//! [`embedded::rewrite`](crate::embedded::rewrite) and [`kafka::Scrubber`](crate::kafka::Scrubber)
//! remove it sooner, and leave all other history in place.

use std::{collections::BTreeSet, ops::ControlFlow};

use bytes::Bytes;
use foldhash::HashMap;
use scrollgate_protocol::{CollectionName, Timestamp};
use serde::Serialize;

use crate::{
    Entry, ReadOnlyLog, Record, Result, Topic,
    format::{FeedEvent, FeedRecord},
    inspect,
};

/// The erased records that one feed topic still has.
#[derive(Debug, Serialize)]
pub struct Remains {
    pub collection: CollectionName,
    pub records: u64,
    /// When the first of these records was erased.
    pub oldest_erasure: Timestamp,
}

/// The erasures in one feed topic. A tombstone counts as an erasure of its id.
pub(crate) struct Erasures {
    by_key: HashMap<Bytes, ErasedBelow>,
}

/// Which of one id's changes are erased. Either condition is sufficient.
struct ErasedBelow {
    /// From an erasure, which refers to changes by their [position](FeedRecord::position).
    position: u64,
    /// From a tombstone, which removes the records before it in this log.
    lane_sequence: u64,
    time: Timestamp,
}

impl Erasures {
    pub fn read(log: &dyn ReadOnlyLog, topic: &Topic) -> Result<Self> {
        let mut by_key = HashMap::default();
        for_each_entry(log, topic, |Entry { record, .. }| {
            let Ok(FeedRecord { metadata, event, .. }) = FeedRecord::from_record(&record) else {
                return Ok(());
            };
            let below = match event {
                FeedEvent::Change { state, .. } => state.erasure.map(|it| (it.lane_sequence, 0)),
                // A tombstone repeats the last lane sequence that was assigned.
                FeedEvent::Tombstone { .. } => Some((0, metadata.lane_sequence + 1)),
                FeedEvent::Horizon(_) | FeedEvent::Epoch(_) => None,
            };
            if let Some((position, lane_sequence)) = below {
                // An id that is erased again keeps its first time, which overstates the age.
                let first = ErasedBelow { position, lane_sequence, time: metadata.time };
                let highest = by_key.entry(record.key).or_insert(first);
                highest.position = position.max(highest.position);
                highest.lane_sequence = lane_sequence.max(highest.lane_sequence);
            }
            Ok(())
        })?;
        Ok(Self { by_key })
    }

    /// Returns when `record` was erased, or `None` if it must be kept.
    pub fn erased_at(&self, record: &Record) -> Option<Timestamp> {
        let below = self.by_key.get(&record.key)?;
        let record = FeedRecord::from_record(record).ok()?;
        let is_erased = matches!(record.event, FeedEvent::Change { .. })
            && (record.position() < below.position
                || record.metadata.lane_sequence < below.lane_sequence);
        is_erased.then_some(below.time.max(record.metadata.time))
    }
}

/// Returns what remains in each feed topic that has erased records.
pub fn find(log: &dyn ReadOnlyLog) -> Result<Vec<Remains>> {
    let commits = inspect::last_commits(log, log.lanes())?.into_values();
    let collections: BTreeSet<_> =
        commits.flat_map(|commit| commit.last_records.into_keys()).collect();
    let mut found = Vec::new();
    for collection in collections {
        let topic = Topic::Feed(collection.clone());
        let erasures = Erasures::read(log, &topic)?;
        if erasures.by_key.is_empty() {
            continue;
        }
        let mut remains = Remains { collection, records: 0, oldest_erasure: Timestamp(u64::MAX) };
        for_each_entry(log, &topic, |entry| {
            if let Some(time) = erasures.erased_at(&entry.record) {
                remains.records += 1;
                remains.oldest_erasure = remains.oldest_erasure.min(time);
            }
            Ok(())
        })?;
        found.extend((remains.records > 0).then_some(remains));
    }
    Ok(found)
}

/// Passes every committed record in the lanes' partitions of `topic` to `visit`, until that fails.
pub(crate) fn for_each_entry(
    log: &dyn ReadOnlyLog,
    topic: &Topic,
    mut visit: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    let ranges = inspect::readable_ranges(log, topic.partitions(log.lanes()))?;
    let failure = inspect::scan(log, ranges, |entry| match visit(entry) {
        Ok(()) => ControlFlow::Continue(()),
        Err(error) => ControlFlow::Break(error),
    })?;
    failure.map_or(Ok(()), Err)
}
