//! The types that represent one line of a feed, and their parsing.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Error, Tally};

/// One line of a feed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Line {
    /// The cursor from which to continue after this line. Within one feed, comparing cursors as
    /// strings gives their order.
    pub cursor: String,
    /// The parsed content of the line.
    pub event: Event,
    /// The line exactly as it was received, without the newline.
    pub text: String,
}

/// The content of a line: a change or a checkpoint.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// An object was created or updated.
    Upsert {
        /// The object's id, and the details of the change.
        change: Change,
        /// The object's complete new state, with the provider's key order and number formatting.
        object: Box<RawValue>,
    },
    /// An object was deleted.
    Delete {
        /// The object's id, and the details of the change.
        change: Change,
    },
    /// The count and checksum of the feed's live objects. A correct copy has the same values.
    Checkpoint(Tally),
    /// The count and checksum of each collection in an account, by name. A collection that is not
    /// listed is empty.
    AccountCheckpoint(BTreeMap<String, Tally>),
    /// An operation that this version of the crate does not know. Save the line's cursor and
    /// continue.
    Unknown,
}

/// The fields that upserts and deletes have in common.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The object's collection. It is present only when reading an account (`/feed/_all`).
    pub collection: Option<String>,
    /// Identifies the object within its feed.
    pub object_id: String,
    /// The number of this change within its feed, starting at 1.
    pub sequence: u64,
    /// When the change was written to the log, in RFC 3339 format.
    pub time: String,
    /// The version exactly as the provider wrote it, if the provider sent one.
    pub version: Option<String>,
    /// `backfill` or `repair`, if the change was written in one of those modes.
    pub origin: Option<String>,
    /// An optional JSON object in which the provider describes the reason for the change.
    pub meta: Option<Box<RawValue>>,
    /// Whether this delete erases the object. Remove every copy of its earlier versions.
    #[serde(default)]
    pub erase: bool,
    /// Whether an earlier change erased the object. This change supersedes that one, so the reader
    /// may not have received it.
    #[serde(default)]
    pub previously_erased: bool,
}

/// Returns the cursor and the event of a valid upsert, and `None` for any other line. Most lines are
/// upserts, and this reads one in a single pass.
fn parse_upsert(text: &str) -> Option<(String, Event)> {
    // `flatten` cannot keep raw values, so this repeats the fields of `Change`.
    #[derive(Deserialize)]
    struct Upsert<'a> {
        cursor: String,
        operation: &'a str,
        object: Box<RawValue>,
        collection: Option<String>,
        object_id: String,
        sequence: u64,
        time: String,
        version: Option<String>,
        origin: Option<String>,
        meta: Option<Box<RawValue>>,
        #[serde(default)]
        erase: bool,
        #[serde(default)]
        previously_erased: bool,
    }
    let line: Upsert = serde_json::from_str(text).ok()?;
    let change = Change {
        collection: line.collection,
        object_id: line.object_id,
        sequence: line.sequence,
        time: line.time,
        version: line.version,
        origin: line.origin,
        meta: line.meta,
        erase: line.erase,
        previously_erased: line.previously_erased,
    };
    (line.operation == "upsert" && line.object.get() != "null")
        .then_some((line.cursor, Event::Upsert { change, object: line.object }))
}

impl Line {
    pub(crate) fn parse(text: String) -> Result<Self, Error> {
        match parse_upsert(&text) {
            Some((cursor, event)) => Ok(Self { cursor, event, text }),
            None => Self::parse_any(text),
        }
    }

    /// Reads the line twice: first for its operation, and then for that operation's fields.
    fn parse_any(text: String) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct RawLine {
            cursor: String,
            operation: String,
            object: Option<Box<RawValue>>,
            feeds: Option<Vec<CollectionTally>>,
        }
        #[derive(Deserialize)]
        struct CollectionTally {
            collection: String,
            #[serde(flatten)]
            tally: Tally,
        }
        let RawLine { cursor, operation, object, feeds } = serde_json::from_str(&text)?;
        let event = match (operation.as_str(), object) {
            ("upsert", Some(object)) => {
                Event::Upsert { change: serde_json::from_str(&text)?, object }
            }
            ("upsert", None) => return Err(Error::Malformed("an upsert has no object".into())),
            ("delete", _) => Event::Delete { change: serde_json::from_str(&text)? },
            ("checkpoint", _) => match feeds {
                Some(feeds) => Event::AccountCheckpoint(
                    feeds.into_iter().map(|feed| (feed.collection, feed.tally)).collect(),
                ),
                None => Event::Checkpoint(serde_json::from_str(&text)?),
            },
            _ => Event::Unknown,
        };
        Ok(Self { cursor, event, text })
    }

    /// Returns whether the line is a checkpoint, either of a feed or of an account.
    pub fn is_checkpoint(&self) -> bool {
        matches!(self.event, Event::Checkpoint(_) | Event::AccountCheckpoint(_))
    }

    /// Returns the collection of a change in an account. Returns `None` for any other line.
    pub fn collection(&self) -> Option<&str> {
        match &self.event {
            Event::Upsert { change, .. } | Event::Delete { change } => change.collection.as_deref(),
            _ => None,
        }
    }

    /// For a change, returns the object's id and its JSON text. The text is `None` for a delete.
    pub fn change(&self) -> Option<(&str, Option<&str>)> {
        match &self.event {
            Event::Upsert { change, object } => Some((&change.object_id, Some(object.get()))),
            Event::Delete { change } => Some((&change.object_id, None)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_single_pass_for_upserts_agrees_with_the_general_parser() {
        let required = r#""cursor":"c","object_id":"a\"b","sequence":3,"time":"t""#;
        let optional = r#""collection":"users","version":"7","origin":"repair","meta":{"a":1.0},
            "erase":true,"previously_erased":true,"new":[1]"#;
        for (rest, is_upsert) in [
            (r#""operation":"upsert","object":{"b": 1.50}"#.into(), true),
            (format!(r#""operation":"upsert","object":{{}},{optional}"#), true),
            (r#""operation":"upsert","object":null"#.into(), false),
            (r#""operation":"upsert""#.into(), false),
            (r#""operation":"delete","object":{}"#.into(), false),
            (r#""operation":"merge","object":{}"#.into(), false),
        ] {
            let text = format!("{{{required},{rest}}}");
            assert_eq!(parse_upsert(&text).is_some(), is_upsert, "{text}");
            let [fast, general] = [Line::parse, Line::parse_any].map(|parse| parse(text.clone()));
            assert_eq!(format!("{fast:?}"), format!("{general:?}"));
        }
    }
}
