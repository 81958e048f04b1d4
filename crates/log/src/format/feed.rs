//! Feed topics: one record for each applied change.
//!
//! The key is `["tenant",incarnation,"id"]` and the value is the change's line, both as JSON. A
//! delete has a value too, because Kafka's cleaner would remove a tombstone, and its version.

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use scrollgate_protocol::{Digest, ObjectId, Tally, Tenant, Timestamp, Version};

use super::{Incarnation, Malformed, header, open};
use crate::Record;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedRecord {
    pub tenant: Tenant,
    pub incarnation: Incarnation,
    pub id: ObjectId,
    pub stamp: Stamp,
    pub state: ObjectState,
    pub traceparent: Option<String>,
    /// The line, without its cursor.
    pub line: Bytes,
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
}

impl FeedRecord {
    pub fn into_record(self) -> Record {
        let Self { tenant, incarnation, id, stamp, state, traceparent, line } = self;
        let key = serde_json::to_vec(&(tenant, incarnation, id)).expect("names are JSON strings");
        let header = header(&Header::Change { stamp, state, traceparent });
        Record { key: key.into(), value: Some(line), header }
    }

    pub fn from_record(record: &Record) -> Result<Self, Malformed> {
        let (Header::Change { stamp, state, traceparent }, line) = open(record)?;
        let (tenant, incarnation, id) =
            serde_json::from_slice(&record.key).map_err(Malformed::because)?;
        Ok(Self { tenant, incarnation, id, stamp, state, traceparent, line: line.clone() })
    }
}
