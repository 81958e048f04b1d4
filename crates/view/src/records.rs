//! The values that pass from the assembler, which reads the log, to the tables, which store it.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;
use scrollgate_control::{Collection, Grant};
use scrollgate_log::{
    Offset,
    format::{FeedEvent, FeedRecord, Incarnation, PartitionSequence, SequenceGap},
};
use scrollgate_protocol::{CollectionName, Feed};

/// Identifies the last record that was read or applied from a feed partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct PartitionHead {
    /// The generation and number of the last record that is not a tombstone.
    pub partition_sequence: PartitionSequence,
    /// The lane sequence of that record.
    pub lane_sequence: u64,
    /// The offset at which to resume reading. In a stored head, this is also past any tombstones
    /// that were applied after that record.
    pub next_offset: Offset,
}

impl PartitionHead {
    pub(crate) fn of(BufferedRecord { offset, record }: &BufferedRecord) -> Self {
        let metadata = &record.metadata;
        Self {
            partition_sequence: PartitionSequence {
                generation: metadata.generation,
                number: metadata.number,
            },
            lane_sequence: metadata.lane_sequence,
            next_offset: offset + 1,
        }
    }
}

/// Identifies a feed in one incarnation of its collection, or of one of the collection's projections.
#[derive(Debug, Clone, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct FeedId {
    pub feed: Feed,
    pub incarnation: Incarnation,
}

impl FeedId {
    /// Returns the feed that `grant` reads for the collection, which is a projected feed if the grant has
    /// a projection. Returns `None` if the grant may not see the collection.
    ///
    /// Open it with [`OpenFeed::new`](crate::scan::OpenFeed::new), which knows whether it is loading.
    pub fn read_by(grant: &Grant, collection: &Collection) -> Option<Self> {
        let feed = Feed { tenant: grant.tenant.clone(), collection: collection.name.clone() };
        Some(Self { feed, incarnation: grant.incarnation_of(collection)? })
    }

    /// Returns the feed's key in the store. Keys sort by tenant, then collection, then incarnation.
    pub fn key(&self) -> Vec<u8> {
        let Feed { tenant, collection } = &self.feed;
        [tenant.as_bytes(), b"\0", collection.as_bytes(), b"\0", &self.incarnation.to_be_bytes()]
            .concat()
    }
}

/// A notification that readers of a feed have something new to read.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ChangedFeed {
    pub feed: Feed,
    /// The incarnation that has changed, or `None` if the feed and all of its projections are affected.
    pub incarnation: Option<Incarnation>,
}

impl ChangedFeed {
    pub(crate) fn only(FeedId { feed, incarnation }: FeedId) -> Self {
        Self { feed, incarnation: Some(incarnation) }
    }

    pub(crate) fn with_projections(feed: Feed) -> Self {
        Self { feed, incarnation: None }
    }
}

/// A decoded feed record that has not been stored yet, with its offset in its partition.
pub struct BufferedRecord {
    pub offset: Offset,
    pub record: FeedRecord,
}

impl BufferedRecord {
    /// Estimates the memory that the record occupies, in bytes.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match &self.record.event {
                FeedEvent::Change { id, line, .. } => id.len() + line.len(),
                FeedEvent::Tombstone { id } => id.len(),
                FeedEvent::Horizon(_) | FeedEvent::Epoch(_) => 0,
            }
    }
}

/// Returns whether the record has its own partition number and lane sequence. A tombstone repeats
/// the last ones that were assigned, because compaction eventually removes it.
pub fn is_numbered(record: &FeedRecord) -> bool {
    !matches!(record.event, FeedEvent::Tombstone { .. })
}

/// Groups one partition's records by feed. Each feed's records keep their order, but the order of
/// the feeds is unspecified.
pub fn group_by_feed<'a>(
    collection: &'a CollectionName,
    records: &'a [BufferedRecord],
) -> impl Iterator<Item = (FeedId, Vec<&'a FeedRecord>)> {
    let feed_of =
        |buffered: &'a BufferedRecord| (&buffered.record.tenant, buffered.record.incarnation);
    let mut groups = HashMap::<_, Vec<_>>::default();
    // A batch's records are consecutive, and share one lookup.
    let is_same_feed = |a: &BufferedRecord, b: &BufferedRecord| {
        a.record.incarnation == b.record.incarnation && a.record.tenant == b.record.tenant
    };
    for run in records.chunk_by(is_same_feed) {
        let group = groups.entry(feed_of(&run[0])).or_default();
        group.extend(run.iter().map(|buffered| &buffered.record));
    }
    groups.into_iter().map(|((tenant, incarnation), records)| {
        let feed = Feed { tenant: tenant.clone(), collection: collection.clone() };
        (FeedId { feed, incarnation }, records)
    })
}

/// The changes to make to one lane in the store. They are made in one LMDB transaction, in the order of
/// the fields.
#[derive(Default)]
pub struct LaneUpdate {
    /// Whether the stored gaps must be deleted, because the commit records are being reread.
    pub discards_gaps: bool,
    pub gaps: Vec<SequenceGap>,
    /// The collections for which everything that is stored in this lane must be deleted.
    pub discard: BTreeSet<CollectionName>,
    /// The records to apply. A collection can appear more than once.
    pub apply: Vec<(CollectionName, Vec<BufferedRecord>)>,
}

impl LaneUpdate {
    pub fn is_empty(&self) -> bool {
        self.apply.is_empty()
            && self.discard.is_empty()
            && self.gaps.is_empty()
            && !self.discards_gaps
    }
}
