//! Feed topics: one record for each applied change, and one for each feed's horizon.
//!
//! A change's key is `["tenant",incarnation,"id"]` and its value is its line, both as JSON. A delete
//! has a value too, because Kafka's cleaner would remove a tombstone, and its version. A horizon's
//! key is `["tenant",incarnation]`.

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use scrollgate_protocol::{Digest, ObjectId, Tally, Tenant, Timestamp, Version, line};
use serde::Serialize;

use super::{Incarnation, Malformed, header, open_header};
use crate::Record;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedRecord {
    pub tenant: Tenant,
    pub incarnation: Incarnation,
    pub stamp: Stamp,
    pub event: Event,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Change {
        id: ObjectId,
        state: ObjectState,
        traceparent: Option<String>,
        /// The line, without its cursor.
        line: Bytes,
    },
    Horizon(Horizon),
    /// Drops an id that is behind the horizon. The cleaner removes it too, so it has no numbers of its
    /// own: its stamp repeats the last ones.
    Tombstone {
        id: ObjectId,
    },
}

/// What a feed has let go of, by lane sequence. Neither number ever falls.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, BorshSerialize, BorshDeserialize,
)]
pub struct Horizon {
    /// Every change up to here is void.
    pub emptied_at: u64,
    /// Every delete up to here is forgotten.
    pub purged_to: u64,
    pub loading: bool,
}

impl Horizon {
    /// A reader that has not come this far may have missed a delete.
    pub fn limit(&self) -> u64 {
        self.emptied_at.max(self.purged_to)
    }

    pub fn voids(&self, lane_sequence: u64, is_delete: bool) -> bool {
        lane_sequence <= if is_delete { self.limit() } else { self.emptied_at }
    }
}

/// Where a record stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Stamp {
    /// Random, and the same for all records of a partition. A recreated topic gets another.
    pub generation: u64,
    /// Counts the partition's records from 1, so a jump shows where the cleaner has been.
    pub number: u64,
    /// Rises through all of the lane's collections. Cursors hold it.
    pub lane_sequence: u64,
    /// Counts the feed's changes from 1.
    pub sequence: u64,
    pub time: Timestamp,
    /// The feed's checkpoint after this record.
    pub tally: Tally,
}

/// What the next change to an id is decided against.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ObjectState {
    /// `None` once deleted.
    pub content: Option<Content>,
    pub version: Option<Version>,
    pub revision: u32,
}

impl ObjectState {
    pub fn digest(&self) -> Option<Digest> {
        self.content.map(|content| content.digest)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Content {
    pub digest: Digest,
    pub fingerprint: Digest,
}

#[derive(BorshSerialize, BorshDeserialize)]
enum Header {
    Change { stamp: Stamp, state: ObjectState, traceparent: Option<String> },
    Horizon { stamp: Stamp, horizon: Horizon },
    Tombstone { stamp: Stamp },
}

fn json(value: impl Serialize) -> Bytes {
    serde_json::to_vec(&value).expect("names and numbers are JSON").into()
}

impl FeedRecord {
    pub fn into_record(self) -> Record {
        let Self { tenant, incarnation, stamp, event } = self;
        let (key, content, value) = match event {
            Event::Change { id, state, traceparent, line } => (
                json((tenant, incarnation, id)),
                Header::Change { stamp, state, traceparent },
                Some(line),
            ),
            Event::Horizon(horizon) => (
                json((tenant, incarnation)),
                Header::Horizon { stamp, horizon },
                Some(json(horizon)),
            ),
            Event::Tombstone { id } => {
                (json((tenant, incarnation, id)), Header::Tombstone { stamp }, None)
            }
        };
        Record { key, value, header: header(&content) }
    }

    pub fn from_record(record: &Record) -> Result<Self, Malformed> {
        let object_key = || serde_json::from_slice(&record.key).map_err(Malformed::because);
        match (open_header(record)?, record.value.clone()) {
            (Header::Change { stamp, state, traceparent }, Some(line))
                if line::is_change(&line) =>
            {
                let (tenant, incarnation, id) = object_key()?;
                Ok(Self {
                    tenant,
                    incarnation,
                    stamp,
                    event: Event::Change { id, state, traceparent, line },
                })
            }
            (Header::Horizon { stamp, horizon }, Some(_)) => {
                let (tenant, incarnation) =
                    serde_json::from_slice(&record.key).map_err(Malformed::because)?;
                Ok(Self { tenant, incarnation, stamp, event: Event::Horizon(horizon) })
            }
            (Header::Tombstone { stamp }, None) => {
                let (tenant, incarnation, id) = object_key()?;
                Ok(Self { tenant, incarnation, stamp, event: Event::Tombstone { id } })
            }
            _ => Err(Malformed::because("its value does not fit its header")),
        }
    }
}
