//! The receipts and rejects topics, which report the outcomes of the changes in the inbox.

use scrollgate_protocol::{CollectionName, ObjectId, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    BatchId, MalformedRecord, encode_header, from_borsh, from_json_record, header_and_value,
    json_record, to_borsh,
};
use crate::{Offset, Record};

/// What the writer decided for one change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeOutcome {
    /// The change was written to its feed.
    Applied,
    /// The stored state already matches the change, so nothing was written.
    Unchanged,
    /// The stored state takes precedence, usually because its version is higher, so nothing was
    /// written.
    Stale,
    /// The change could not be applied, and a [`RejectRecord`] reports it.
    Rejected(RejectReason),
}

/// Why the writer rejected a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RejectReason {
    /// The id has a stored version that the change cannot be compared with. Either the change is an
    /// upsert without a version, or one version is an integer and the other is a time.
    VersionMismatch,
    /// The id has different content at the same version and revision.
    VersionConflict,
    /// The collection was removed after the change had been accepted.
    CollectionRemoved,
    /// The feed is damaged, and so accepts no changes.
    FeedDamaged,
    /// An erasure is older than the live object. It needs format level 2.
    StaleErasure,
    /// The change was accepted just as an import began. It needs format level 2.
    Importing,
}

impl ChangeOutcome {
    /// A receipt encodes each outcome as its index in this array, so add new outcomes at the end.
    const BY_BYTE: [Self; 9] = [
        Self::Applied,
        Self::Unchanged,
        Self::Stale,
        Self::Rejected(RejectReason::VersionMismatch),
        Self::Rejected(RejectReason::VersionConflict),
        Self::Rejected(RejectReason::CollectionRemoved),
        Self::Rejected(RejectReason::FeedDamaged),
        Self::Rejected(RejectReason::StaleErasure),
        Self::Rejected(RejectReason::Importing),
    ];

    fn byte(&self) -> u8 {
        Self::BY_BYTE.iter().take_while(|outcome| *outcome != self).count() as u8
    }
}

impl RejectReason {
    /// Returns the stable, machine-readable code that responses and rejects use for this reason.
    pub fn code(self) -> &'static str {
        match self {
            Self::VersionMismatch => "version_mismatch",
            Self::VersionConflict => "version_conflict",
            Self::CollectionRemoved => "collection_removed",
            Self::FeedDamaged => "feed_damaged",
            Self::StaleErasure => "stale_erasure",
            Self::Importing => "importing",
        }
    }

    /// Returns an explanation for the provider, which includes what to do next.
    pub fn detail(self) -> &'static str {
        match self {
            Self::VersionMismatch => {
                "this id has a stored version, but the change has no version or one of a \
                 different kind; send a version of the same kind (integer or time), \
                 or use mode=repair"
            }
            Self::VersionConflict => {
                "this id already has different content at the same version and revision; \
                 raise the version, or the revision if only the serialisation changed"
            }
            Self::CollectionRemoved => {
                "the collection was removed before the change was decided; \
                 create it again, and send the change again"
            }
            Self::FeedDamaged => {
                "this feed is damaged, so it accepts no changes; \
                 see /admin/damage, empty the feed, and send all of it again"
            }
            Self::StaleErasure => {
                "the stored object is newer than this erasure, so nothing was erased; \
                 to erase it anyway, send the erasure without `version` and without a `mode`"
            }
            Self::Importing => {
                "an import began before the change was decided; \
                 send the change again once the import is complete"
            }
        }
    }
}

/// The outcomes of one batch, for the request that is waiting for them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    /// The id of the batch that was decided.
    pub batch: BatchId,
    /// The batch's offset in the inbox. Comparing it with a commit record's inbox position shows
    /// whether that commit record covers the batch, which is needed to repair a hanging
    /// transaction.
    pub inbox_offset: Offset,
    /// The outcome of each change, in the order of the batch.
    pub outcomes: Vec<ChangeOutcome>,
}

impl Receipt {
    /// Encodes the receipt for the receipts topic.
    pub fn to_record(&self) -> Record {
        let value = self.outcomes.iter().map(ChangeOutcome::byte).collect();
        Record {
            key: to_borsh(&self.batch),
            value: Some(value),
            header: encode_header(&self.inbox_offset),
        }
    }

    /// Decodes a record of the receipts topic.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        let (inbox_offset, value) = header_and_value(record)?;
        let outcomes =
            value.iter().map(|&byte| ChangeOutcome::BY_BYTE.get(usize::from(byte)).copied());
        let outcomes = outcomes.collect::<Option<_>>();
        let outcomes = outcomes.ok_or_else(|| MalformedRecord::new("it has an unknown outcome"))?;
        Ok(Self { batch: from_borsh(&record.key)?, inbox_offset, outcomes })
    }
}

/// The report of a rejected change or command, or of a record that was skipped.
///
/// The report omits the object, to stay small. An optional field is `None` if it does not apply, or
/// could not be determined from a malformed record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectRecord {
    /// When the change was rejected.
    pub time: Timestamp,
    pub tenant: Option<Tenant>,
    pub collection: Option<CollectionName>,
    pub object_id: Option<ObjectId>,
    /// The rejected operation, such as `upsert`, `delete` or `erase`.
    pub operation: Option<String>,
    /// The change's version, as the provider wrote it.
    pub version: Option<String>,
    /// A machine-readable reason, such as a [`RejectReason::code`].
    pub code: String,
    /// A human-readable explanation.
    pub detail: String,
}

impl RejectRecord {
    /// Encodes the report for the rejects topic.
    pub fn to_record(&self) -> Record {
        json_record("reject", self)
    }

    /// Decodes a record of the rejects topic.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        from_json_record(record)
    }
}
