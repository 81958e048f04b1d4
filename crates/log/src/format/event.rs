//! The records of the events topic, which say who did what.
//!
//! The first release never reads this topic, so its records can be written at every format level.

use scrollgate_protocol::{Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use super::{MalformedRecord, from_json_record, json_record};
use crate::{Offset, Record};

/// One action of an operator, or of a tenant in the portal. It never holds a secret or an object.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub actor: String,
    /// What was done, such as `key.create`.
    pub action: String,
    /// `None` if the action does not concern exactly one tenant.
    pub tenant: Option<Tenant>,
    /// The name or id of what was acted on.
    pub target: Option<String>,
}

impl Event {
    /// Creates an event that happens now, and has no tenant or target.
    pub fn now(actor: &str, action: &str) -> Self {
        let (actor, action) = (actor.into(), action.into());
        Self { time: Timestamp::now(), actor, action, tenant: None, target: None }
    }
}

/// A new event, or a correction of an earlier one. Corrections exist because a change's event is
/// stored before the change is made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventRecord {
    pub event: Event,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub correction: Option<Correction>,
}

/// Refers to the record at an offset, whose event has the same time as the correction's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Correction {
    /// Adds what was known only afterwards, such as the id of a new key.
    Replaces(Offset),
    /// Removes the event, because its request was refused and changed nothing.
    Withdraws(Offset),
}

impl From<Event> for EventRecord {
    fn from(event: Event) -> Self {
        Self { event, correction: None }
    }
}

impl EventRecord {
    /// Encodes the record for the events topic.
    pub fn to_record(&self) -> Record {
        json_record("event", self)
    }

    /// Decodes a record of the events topic.
    pub fn from_record(record: &Record) -> Result<Self, MalformedRecord> {
        from_json_record(record)
    }
}
