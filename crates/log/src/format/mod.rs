//! The formats of the records in each topic.
//!
//! | topic | type | key | value | header, after the version |
//! | --- | --- | --- | --- | --- |
//! | inbox | [`InboxRecord`] | [`BatchId`], Borsh | Borsh | batch, command or import |
//! | feed | [`FeedRecord`] | JSON array | JSON | kind, [`RecordMetadata`] and state |
//! | positions | [`CommitRecord`] | `position` | JSON | nothing |
//! | positions | [`SequenceGap`] | `gap/N` | JSON | nothing |
//! | receipts | [`Receipt`] | [`BatchId`], Borsh | one byte per outcome | inbox offset |
//! | rejects | [`RejectRecord`] | `reject` | JSON | nothing |
//! | events | [`EventRecord`] | `event` | JSON | nothing |
//! | workers | [`WorkerMessage`] | `worker` | JSON | nothing |
//!
//! The control, state and consumers topics hold JSON records whose types belong to the crates that
//! write them. Those crates use [`json_record`] and [`from_json_record`].
//!
//! A write passes through the topics as follows. The intake appends a [`Batch`] to the inbox. The
//! lane's writer reads the batch and decides each change. It then commits one transaction with a
//! [`FeedRecord`] for each applied change, a [`RejectRecord`] for each rejected change, a
//! [`Receipt`] if the request is waiting for one, and finally a [`CommitRecord`].
//!
//! # Compatibility
//!
//! Every record has one header. Its first byte is the record's format version, and the rest is Borsh.
//!
//! A deployment has a *format level*, which is the highest version that may be written to its log.
//! It is 1 until the log has a [`Deployment`] record. A release exits when it reads a version that it
//! does not know, so a record that an older release must not ignore needs a higher version.
//!
//! Every later release must be able to read the records that users have already stored. A change to
//! a format therefore needs a new [`VERSION`], and the old version must stay readable. Borsh
//! encodes fields in order and numbers an enum's variants in order, so never reorder either, and
//! add new variants at the end. `tests/formats.rs` has a snapshot of each format.

mod commit;
mod coverage;
mod deployment;
mod event;
mod feed;
mod gap;
mod import;
mod inbox;
mod outcome;
mod workers;

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::Record;
pub use commit::{CommitRecord, InboxPosition, PartitionSequence};
pub use coverage::{
    Coverage, FillProgress, is_projected, original_incarnation, projected_incarnation,
};
pub use deployment::{Deployment, StateMarker};
pub use event::{Correction, Event, EventRecord};
pub use feed::{
    ContentHashes, Erasure, FeedEvent, FeedRecord, Horizon, ObjectState, RecordMetadata,
};
pub use gap::SequenceGap;
pub use import::{
    ExportId, ImportProgress, ImportRecord, ImportStep, ImportedChange, ImportedFeed,
    MAX_IMPORTED_POSITION,
};
pub use inbox::{
    Batch, BatchId, Command, CommandAction, InboxRecord, Incarnation, QueuedChange, WriteMode,
};
pub use outcome::{ChangeOutcome, Receipt, RejectReason, RejectRecord};
pub use workers::{
    CopyState, CursorQuery, CursorVerdict, Plan, WorkerId, WorkerLanes, WorkerMessage, WorkerReport,
};

/// The highest format version that this release can read, which is also the latest format level.
pub const VERSION: u8 = 2;
/// The format version of the first release. Every record that the first release can read is still
/// written with this version.
pub const FIRST_VERSION: u8 = 1;

/// The log contains data in this format version, which is newer than [`VERSION`].
///
/// Skipping such a record could lose data, so the reader fails instead.
#[derive(Debug, thiserror::Error)]
#[error("the log holds data in format {0}, but this scrollgate reads up to {VERSION}; upgrade it")]
pub struct NewerFormat(pub u8);

/// A record could not be decoded, which means that scrollgate did not write it.
#[derive(Debug, thiserror::Error)]
#[error("the record was not written by scrollgate: {0}")]
pub struct MalformedRecord(Box<dyn std::error::Error + Send + Sync>);

impl MalformedRecord {
    fn new(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(cause.into())
    }
}

/// Fails if the record has a newer format. Readers call this for every record of scrollgate's own
/// topics, so decoders can treat any remaining failure as a [`MalformedRecord`].
pub(crate) fn check_version(record: &Record) -> Result<(), NewerFormat> {
    match record.header.first() {
        Some(&version) if version > VERSION => Err(NewerFormat(version)),
        _ => Ok(()),
    }
}

/// Creates a record whose value is JSON, and whose header contains only the version.
///
/// # Panics
///
/// Panics if `value` cannot be serialised as JSON.
pub fn json_record(key: impl Into<Bytes>, value: &impl Serialize) -> Record {
    encoded_json_record(key, serde_json::to_vec(value).expect("stored types have only string keys"))
}

/// Does the same as [`json_record`] for a value that is already encoded.
pub fn encoded_json_record(key: impl Into<Bytes>, json: Vec<u8>) -> Record {
    Record { key: key.into(), value: Some(json.into()), header: encode_header(&()) }
}

/// Creates a JSON record with a later format version, on which older releases exit. It may be written
/// only to a log whose format level is at least `version`.
pub fn versioned_json_record(version: u8, key: impl Into<Bytes>, value: &impl Serialize) -> Record {
    Record { header: to_borsh(&version), ..json_record(key, value) }
}

/// Decodes the value of a record that [`json_record`] or [`versioned_json_record`] created.
pub fn from_json_record<T: DeserializeOwned>(record: &Record) -> Result<T, MalformedRecord> {
    let ((), value) = header_and_value(record)?;
    serde_json::from_slice(value).map_err(MalformedRecord::new)
}

/// Encodes a record's header: the version, followed by `content`.
fn encode_header(content: &impl BorshSerialize) -> Bytes {
    to_borsh(&(FIRST_VERSION, content))
}

/// Does the same as [`encode_header`] for a record that needs format level 2.
fn encode_level_2_header(content: &impl BorshSerialize) -> Bytes {
    to_borsh(&(2_u8, content))
}

/// Checks the version in a record's header, and decodes the rest of the header.
fn decode_header<H: BorshDeserialize>(record: &Record) -> Result<H, MalformedRecord> {
    match record.header.split_first() {
        Some((FIRST_VERSION..=VERSION, header)) => from_borsh(header),
        _ => Err(MalformedRecord::new("it lacks the scrollgate header")),
    }
}

/// Returns the decoded header and the raw value of a record that must not be a tombstone.
fn header_and_value<H: BorshDeserialize>(record: &Record) -> Result<(H, &Bytes), MalformedRecord> {
    let header = decode_header(record)?;
    Ok((header, record.value.as_ref().ok_or_else(|| MalformedRecord::new("it lacks a value"))?))
}

fn to_borsh(value: &impl BorshSerialize) -> Bytes {
    // `borsh::to_vec` would allocate 1 KiB for a small header, and copy a large batch each time it grows.
    let length = borsh::object_length(value).expect("counting bytes cannot fail");
    let mut bytes = Vec::with_capacity(length);
    value.serialize(&mut bytes).expect("writing to memory cannot fail");
    bytes.into()
}

fn from_borsh<T: BorshDeserialize>(bytes: &[u8]) -> Result<T, MalformedRecord> {
    borsh::from_slice(bytes).map_err(MalformedRecord::new)
}
