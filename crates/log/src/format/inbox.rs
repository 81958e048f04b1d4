//! The inbox topic, which holds accepted changes and commands until their lane's writer has decided
//! them.

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_protocol::{Change, CollectionName, Epoch, Origin, Tenant};

use super::{
    ImportRecord, MalformedRecord, encode_header, encode_level_2_header, from_borsh,
    header_and_value, to_borsh,
};
use crate::Record;

/// Counts, from 1, how often a collection has been created under the same name.
///
/// It is part of every feed record's key, so a collection that is removed and created again
/// inherits no data.
pub type Incarnation = u32;

/// A random id that is the key of an inbox record. A batch's [`Receipt`](super::Receipt) has the
/// same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct BatchId(pub u128);

/// Changes from one request for one lane. The writer decides all of them in one transaction.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Batch {
    pub id: BatchId,
    pub mode: WriteMode,
    /// Whether a request is waiting for the outcomes, so that the writer must write a receipt.
    pub wants_receipt: bool,
    /// The W3C trace context of the request, if it is traced.
    pub traceparent: Option<String>,
    /// The changes, in the order in which they are decided.
    pub changes: Vec<QueuedChange>,
}

/// A validated change in a [`Batch`].
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct QueuedChange {
    /// The collection's incarnation when the change was accepted. The writer rejects the change if
    /// that incarnation has been removed since.
    pub incarnation: Incarnation,
    pub change: Change,
    /// Whether the change is a delete that also removes the object's history. It needs format
    /// level 2, and is encoded after the batch.
    #[borsh(skip)]
    pub erase: bool,
}

impl QueuedChange {
    /// Returns the number of bytes that this change adds to its batch's record.
    pub fn size(&self) -> usize {
        borsh::object_length(self).expect("counting bytes cannot fail")
    }
}

/// How the writer decides a change to an id that already has a stored state. A change to any other
/// id is normally applied in every mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum WriteMode {
    /// Compares the change's version, revision and content with the stored ones. This is the
    /// default.
    Versioned,
    /// Treats the change as stale, so that a backfill never overwrites anything.
    Backfill,
    /// Applies the change whatever its version.
    Repair {
        /// The epoch and lane sequence of a cursor. If it is set, a change is stale if its id has
        /// changed after that cursor, or may have changed because the cursor has expired.
        since: Option<(Epoch, u64)>,
    },
    /// Applies the change whatever the stored version is, unless it would change nothing. This is
    /// for a source that has its input in order. It needs format level 2.
    Replace,
}

impl WriteMode {
    /// Returns the origin that readers see in the lines of changes that were written in this mode.
    pub fn origin(self) -> Option<Origin> {
        match self {
            Self::Versioned | Self::Replace => None,
            Self::Backfill => Some(Origin::Backfill),
            Self::Repair { .. } => Some(Origin::Repair),
        }
    }
}

/// An administrative operation on a tenant's feeds. It goes through the inbox so that it is ordered
/// with the tenant's changes.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Command {
    pub id: BatchId,
    pub tenant: Tenant,
    pub action: CommandAction,
}

/// What a [`Command`] does.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum CommandAction {
    /// Empties the tenant's feed in this collection, and marks it as loading.
    Empty(CollectionName, Incarnation),
    /// Marks the tenant's feed in this collection as loading (`true`) or not loading (`false`).
    SetLoading(CollectionName, Incarnation, bool),
    /// Empties all of the tenant's feeds, and marks them as not loading.
    Erase,
}

/// A decoded record of the inbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InboxRecord {
    Batch(Batch),
    Command(Command),
    Import(ImportRecord),
}

/// The part of an inbox record's header that follows the version byte. It gives the value's type.
#[derive(BorshSerialize, BorshDeserialize)]
enum InboxHeader {
    Batch,
    Command,
    /// A batch, followed by the indexes of its erasures. It has format version 2.
    BatchWithErasures,
    /// It has format version 2.
    Import,
}

impl Batch {
    /// Encodes the batch for the inbox.
    pub fn to_record(&self) -> Record {
        let erasures = (0_u32..).zip(&self.changes).filter(|(_, queued)| queued.erase);
        let erasures: Vec<_> = erasures.map(|(index, _)| index).collect();
        let (header, value) = if erasures.is_empty() {
            (encode_header(&InboxHeader::Batch), to_borsh(self))
        } else {
            (encode_level_2_header(&InboxHeader::BatchWithErasures), to_borsh(&(self, erasures)))
        };
        Record { key: to_borsh(&self.id), value: Some(value), header }
    }

    fn decode_with_erasures(value: &[u8]) -> Result<Self, MalformedRecord> {
        let (mut batch, erasures): (Self, Vec<u32>) = from_borsh(value)?;
        for index in erasures {
            let queued = batch.changes.get_mut(index as usize);
            let delete = queued.filter(|queued| queued.change.object.is_none());
            delete.ok_or_else(|| MalformedRecord::new("an erasure is not a delete"))?.erase = true;
        }
        Ok(batch)
    }
}

impl Command {
    /// Encodes the command for the inbox.
    pub fn to_record(&self) -> Record {
        Record {
            key: to_borsh(&self.id),
            value: Some(to_borsh(self)),
            header: encode_header(&InboxHeader::Command),
        }
    }
}

impl ImportRecord {
    /// Encodes the step for the inbox.
    pub fn to_record(&self) -> Record {
        Record {
            key: to_borsh(&self.id),
            value: Some(to_borsh(self)),
            header: encode_level_2_header(&InboxHeader::Import),
        }
    }
}

impl InboxRecord {
    /// Decodes a record of the inbox.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        match header_and_value(record)? {
            (InboxHeader::Batch, value) => from_borsh(value).map(Self::Batch),
            (InboxHeader::BatchWithErasures, value) => {
                Batch::decode_with_erasures(value).map(Self::Batch)
            }
            (InboxHeader::Command, value) => from_borsh(value).map(Self::Command),
            (InboxHeader::Import, value) => from_borsh(value).map(Self::Import),
        }
    }
}
