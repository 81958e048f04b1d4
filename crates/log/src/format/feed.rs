//! The feed topics, which hold a record for each applied change and for each feed's horizon.
//!
//! Keys and values are JSON, so that any Kafka consumer can read them:
//!
//! | event | key | value |
//! | --- | --- | --- |
//! | change | `["tenant",incarnation,"id"]` | the change's line, without a cursor |
//! | horizon | `["tenant",incarnation]` | the [`Horizon`] |
//! | tombstone | `["tenant",incarnation,"id"]` | none |
//! | epoch | `["tenant",incarnation,null]` | the epoch of an imported feed, as a number |
//!
//! A delete is a change with a value, and not a tombstone. Compaction would eventually remove a
//! tombstone. Readers would then miss the delete, and the version that stops a late upsert from
//! being applied would be lost.

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use scrollgate_protocol::{Digest, Epoch, ObjectId, Tally, Tenant, Timestamp, Version, line};
use serde::Serialize;

use super::{Incarnation, MalformedRecord, decode_header, encode_header, encode_level_2_header};
use crate::Record;

/// A decoded record of a feed topic. The topic determines the collection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedRecord {
    pub tenant: Tenant,
    /// The incarnation of the collection that the record was written for.
    pub incarnation: Incarnation,
    pub metadata: RecordMetadata,
    pub event: FeedEvent,
    /// For an imported change, the lane sequence that it was first written with. It needs format level 2.
    pub imported_position: Option<u64>,
}

/// What a [`FeedRecord`] does to its feed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FeedEvent {
    /// An upsert or a delete that was applied.
    Change {
        id: ObjectId,
        /// The object's state after the change.
        state: ObjectState,
        /// The W3C trace context of the change's batch, if it was traced.
        traceparent: Option<String>,
        /// The JSON line that is sent to readers, without its cursor.
        line: Bytes,
    },
    /// Replaces the feed's horizon.
    Horizon(Horizon),
    /// Removes the records of an id whose last change the horizon has dropped.
    ///
    /// Compaction removes the tombstone too, so it is not assigned numbers of its own. Its metadata
    /// repeats the most recently assigned numbers.
    Tombstone { id: ObjectId },
    /// Gives an imported feed the epoch that its cursors already have. It needs format level 2.
    Epoch(Epoch),
}

/// The lane sequences up to which a feed has been emptied and purged, and whether it is loading.
///
/// Neither number ever decreases. A feed's horizon records share one key, so the latest survives
/// compaction.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, BorshSerialize, BorshDeserialize,
)]
pub struct Horizon {
    /// Every change up to and including this lane sequence has been dropped.
    pub emptied_at: u64,
    /// Every delete up to and including this lane sequence has been purged.
    pub purged_to: u64,
    /// Whether the provider is still filling the feed, in which case tenants get 503 for it.
    pub loading: bool,
}

impl Horizon {
    /// Returns the lowest lane sequence from which a reader can continue. A reader whose cursor is
    /// lower may have missed a delete.
    pub fn min_cursor(&self) -> u64 {
        self.emptied_at.max(self.purged_to)
    }

    /// Returns whether the change at `lane_sequence` has been dropped by emptying or purging.
    pub fn drops(&self, lane_sequence: u64, is_delete: bool) -> bool {
        lane_sequence <= if is_delete { self.min_cursor() } else { self.emptied_at }
    }
}

/// A feed record's place in its partition, lane and feed. It is stored in the record's header.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct RecordMetadata {
    /// A random number that all records of a partition share. A recreated topic gets a new one.
    pub generation: u64,
    /// Counts the partition's records from 1, excluding tombstones. A gap shows that compaction has
    /// removed records.
    pub number: u64,
    /// Increases across all of the lane's collections, and so orders their records. Cursors contain
    /// this number.
    pub lane_sequence: u64,
    /// Counts the feed's changes from 1. Readers see it in each line, and can identify a change by
    /// it.
    pub sequence: u64,
    /// The time of the transaction that wrote the record.
    pub time: Timestamp,
    /// The count and checksum of the feed's live objects after this record.
    pub tally: Tally,
}

/// What is stored about an id. The writer compares the next change to that id with this state to
/// decide its outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ObjectState {
    /// The hashes of the object, or `None` if it has been deleted.
    pub content: Option<ContentHashes>,
    /// The version of the last applied change that had one.
    pub version: Option<Version>,
    /// Orders changes that have the same version.
    pub revision: u32,
    /// The id's latest erasure. Every later change repeats it, because compaction may keep only the
    /// last of them. It is encoded separately, because format version 1 does not have it.
    #[borsh(skip)]
    pub erasure: Option<Erasure>,
}

/// A delete that also removed all earlier changes of its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Erasure {
    /// The lane sequence of the delete. The id's changes below it must not be served.
    pub lane_sequence: u64,
    /// The id's version after the delete, by which the writer recognises a late retry.
    pub version: Option<Version>,
    /// A hash of the delete's `meta`. It is 0 if there is none, and once the delete is superseded.
    pub meta_hash: u64,
}

impl ObjectState {
    /// Returns the object's digest, or `None` if it has been deleted.
    pub fn digest(&self) -> Option<Digest> {
        self.content.map(|content| content.digest)
    }
}

/// The two hashes of a live object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ContentHashes {
    /// The hash of the id and the object, which does not depend on how the JSON is formatted. A
    /// feed's checksum is the sum of these.
    pub digest: Digest,
    /// The hash of the object's exact text, which shows whether two objects are identical byte for
    /// byte.
    pub fingerprint: Digest,
}

/// The part of a feed record's header that follows the version byte.
#[derive(BorshSerialize, BorshDeserialize)]
enum FeedHeader {
    Change {
        metadata: RecordMetadata,
        state: ObjectState,
        traceparent: Option<String>,
    },
    Horizon {
        metadata: RecordMetadata,
        horizon: Horizon,
    },
    Tombstone {
        metadata: RecordMetadata,
    },
    /// An erasure, or a later change of the erased id. It has format version 2.
    ErasedChange {
        metadata: RecordMetadata,
        state: ObjectState,
        traceparent: Option<String>,
        erasure: Erasure,
    },
    /// It has format version 2.
    ImportedChange {
        metadata: RecordMetadata,
        state: ObjectState,
        erasure: Option<Erasure>,
        position: u64,
    },
    /// It has format version 2.
    Epoch {
        metadata: RecordMetadata,
        epoch: Epoch,
    },
}

impl FeedHeader {
    /// Encodes the header in the oldest format version that can express it.
    fn encode(self) -> Bytes {
        match self {
            Self::Change {
                metadata,
                state: state @ ObjectState { erasure: Some(erasure), .. },
                traceparent,
            } => {
                encode_level_2_header(&Self::ErasedChange { metadata, state, traceparent, erasure })
            }
            header @ (Self::ImportedChange { .. } | Self::Epoch { .. }) => {
                encode_level_2_header(&header)
            }
            header => encode_header(&header),
        }
    }

    /// Reverses [`Self::encode`], and returns every kind of change as [`Self::Change`]. The second value
    /// is the position of an imported change.
    fn decode(record: &Record) -> Result<(Self, Option<u64>), MalformedRecord> {
        Ok(match decode_header(record)? {
            Self::ErasedChange { metadata, state, traceparent, erasure } => {
                let state = ObjectState { erasure: Some(erasure), ..state };
                (Self::Change { metadata, state, traceparent }, None)
            }
            Self::ImportedChange { metadata, state, erasure, position } => {
                let state = ObjectState { erasure, ..state };
                (Self::Change { metadata, state, traceparent: None }, Some(position))
            }
            header => (header, None),
        })
    }
}

fn to_json(value: impl Serialize) -> Bytes {
    serde_json::to_vec(&value).expect("names and numbers are JSON").into()
}

/// Decodes the key of a change or a tombstone.
fn parse_object_key(key: &[u8]) -> Result<(Tenant, Incarnation, ObjectId), MalformedRecord> {
    let key = str::from_utf8(key).map_err(MalformedRecord::new)?;
    // Names without escapes can be borrowed, which saves two allocations for each record.
    match serde_json::from_str::<(&str, Incarnation, &str)>(key) {
        Ok((tenant, incarnation, id)) => Ok((
            tenant.parse().map_err(MalformedRecord::new)?,
            incarnation,
            id.parse().map_err(MalformedRecord::new)?,
        )),
        Err(_) => serde_json::from_str(key).map_err(MalformedRecord::new),
    }
}

impl FeedRecord {
    /// Returns the lane sequence by which cursors, horizons and erasures refer to this change. The one in
    /// the metadata orders the records of this log, and differs from it only for an imported change.
    pub fn position(&self) -> u64 {
        self.imported_position.unwrap_or(self.metadata.lane_sequence)
    }

    /// Encodes the record for its collection's feed topic.
    pub fn into_record(self) -> Record {
        let Self { tenant, incarnation, metadata, event, imported_position } = self;
        let (key, header, value) = match event {
            FeedEvent::Change { id, state, traceparent, line } => {
                let erasure = state.erasure;
                let header = match imported_position {
                    Some(position) => {
                        FeedHeader::ImportedChange { metadata, state, erasure, position }
                    }
                    None => FeedHeader::Change { metadata, state, traceparent },
                };
                (to_json((tenant, incarnation, id)), header, Some(line))
            }
            FeedEvent::Horizon(horizon) => (
                to_json((tenant, incarnation)),
                FeedHeader::Horizon { metadata, horizon },
                Some(to_json(horizon)),
            ),
            FeedEvent::Tombstone { id } => {
                (to_json((tenant, incarnation, id)), FeedHeader::Tombstone { metadata }, None)
            }
            FeedEvent::Epoch(epoch) => (
                to_json((tenant, incarnation, ())),
                FeedHeader::Epoch { metadata, epoch },
                Some(to_json(epoch)),
            ),
        };
        Record { key, value, header: header.encode() }
    }

    /// Decodes a record of a feed topic.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        let (header, imported_position) = FeedHeader::decode(record)?;
        let (tenant, incarnation, metadata, event) = match (header, record.value.clone()) {
            (FeedHeader::Change { metadata, state, traceparent }, Some(line))
                if line::is_change(&line) =>
            {
                let (tenant, incarnation, id) = parse_object_key(&record.key)?;
                (tenant, incarnation, metadata, FeedEvent::Change { id, state, traceparent, line })
            }
            (FeedHeader::Horizon { metadata, horizon }, Some(_)) => {
                let (tenant, incarnation) =
                    serde_json::from_slice(&record.key).map_err(MalformedRecord::new)?;
                (tenant, incarnation, metadata, FeedEvent::Horizon(horizon))
            }
            (FeedHeader::Tombstone { metadata }, None) => {
                let (tenant, incarnation, id) = parse_object_key(&record.key)?;
                (tenant, incarnation, metadata, FeedEvent::Tombstone { id })
            }
            (FeedHeader::Epoch { metadata, epoch }, Some(_)) => {
                let (tenant, incarnation, ()) =
                    serde_json::from_slice(&record.key).map_err(MalformedRecord::new)?;
                (tenant, incarnation, metadata, FeedEvent::Epoch(epoch))
            }
            _ => return Err(MalformedRecord::new("its value does not match its header")),
        };
        Ok(Self { tenant, incarnation, metadata, event, imported_position })
    }
}
