//! The inbox: changes that were accepted, and wait for their lane's writer.

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_protocol::{Change, Epoch, Origin};

use super::{Malformed, from_borsh, header, open, to_borsh};
use crate::Record;

/// Counts a collection's lives from 1, so that one made again under its name inherits nothing.
pub type Incarnation = u32;

/// Random. It pairs a batch with its receipt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct BatchId(pub u128);

/// Changes of one request for one lane. They are decided in one transaction.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Batch {
    pub id: BatchId,
    pub mode: Mode,
    pub wants_receipt: bool,
    pub traceparent: Option<String>,
    pub changes: Vec<Queued>,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Queued {
    pub incarnation: Incarnation,
    pub change: Change,
}

impl Queued {
    /// What it adds to its batch's record.
    pub fn size(&self) -> usize {
        borsh::object_length(self).expect("counting bytes cannot fail")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Mode {
    Versioned,
    Backfill,
    /// Leaves alone the ids that changed after `since`: an epoch and a lane sequence.
    Repair {
        since: Option<(Epoch, u64)>,
    },
}

impl Mode {
    pub fn origin(self) -> Option<Origin> {
        match self {
            Self::Versioned => None,
            Self::Backfill => Some(Origin::Backfill),
            Self::Repair { .. } => Some(Origin::Repair),
        }
    }
}

#[derive(BorshSerialize, BorshDeserialize)]
enum Kind {
    Batch,
}

impl Batch {
    pub fn to_record(&self) -> Record {
        let value = Some(to_borsh(self));
        Record { key: to_borsh(&self.id), value, header: header(&Kind::Batch) }
    }

    pub fn from_record(record: &Record) -> Result<Self, Malformed> {
        let (Kind::Batch, value) = open(record)?;
        from_borsh(value)
    }
}
