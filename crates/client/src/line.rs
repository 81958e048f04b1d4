use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Error, Tally};

/// One line of a feed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Line {
    /// Where to go on after this line. Within a feed, cursors compare in its order.
    pub cursor: String,
    /// What it says.
    pub event: Event,
    /// As it came, without the newline.
    pub text: String,
}

/// What a line says.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// An object has a new state.
    Upsert {
        /// Which object, and when.
        change: Change,
        /// Its full state, with the provider's key order and number spellings.
        object: Box<RawValue>,
    },
    /// An object is gone.
    Delete {
        /// Which object, and when.
        change: Change,
    },
    /// The count and checksum of the live objects.
    Checkpoint(Tally),
    /// The same for each of an account's collections. One that is not listed is empty.
    AccountCheckpoint(BTreeMap<String, Tally>),
    /// An operation of a later version. Save its cursor, and go on.
    Unknown,
}

/// What upserts and deletes have in common.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// Only on the lines of an account.
    pub collection: Option<String>,
    /// Identifies the object within its feed.
    pub object_id: String,
    /// Numbers the feed's changes from 1.
    pub sequence: u64,
    /// When it was written to the log, in RFC 3339.
    pub time: String,
    /// In the provider's spelling.
    pub version: Option<String>,
    /// `backfill` or `repair`, if it came that way.
    pub origin: Option<String>,
    /// The provider's note on why.
    pub meta: Option<Box<RawValue>>,
}

impl Line {
    pub(crate) fn parse(text: String) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Head {
            cursor: String,
            operation: String,
            object: Option<Box<RawValue>>,
            feeds: Option<Vec<Listed>>,
        }
        #[derive(Deserialize)]
        struct Listed {
            collection: String,
            #[serde(flatten)]
            tally: Tally,
        }
        let Head { cursor, operation, object, feeds } = serde_json::from_str(&text)?;
        let event = match (operation.as_str(), object) {
            ("upsert", Some(object)) => {
                Event::Upsert { change: serde_json::from_str(&text)?, object }
            }
            ("upsert", None) => return Err(Error::Malformed("an upsert has no object".into())),
            ("delete", _) => Event::Delete { change: serde_json::from_str(&text)? },
            ("checkpoint", _) => match feeds {
                Some(feeds) => Event::AccountCheckpoint(
                    feeds.into_iter().map(|it| (it.collection, it.tally)).collect(),
                ),
                None => Event::Checkpoint(serde_json::from_str(&text)?),
            },
            _ => Event::Unknown,
        };
        Ok(Self { cursor, event, text })
    }

    /// Whether it is the checkpoint of a feed or of an account.
    pub fn is_checkpoint(&self) -> bool {
        matches!(self.event, Event::Checkpoint(_) | Event::AccountCheckpoint(_))
    }

    /// The collection that a line of an account changes.
    pub fn collection(&self) -> Option<&str> {
        match &self.event {
            Event::Upsert { change, .. } | Event::Delete { change } => change.collection.as_deref(),
            _ => None,
        }
    }

    /// The id that the line changes, and its object's text unless it is deleted.
    pub fn change(&self) -> Option<(&str, Option<&str>)> {
        match &self.event {
            Event::Upsert { change, object } => Some((&change.object_id, Some(object.get()))),
            Event::Delete { change } => Some((&change.object_id, None)),
            _ => None,
        }
    }
}
