//! A change that has been validated and digested, but not yet decided.

use borsh::{BorshDeserialize, BorshSerialize};
use chrono::DateTime;

use crate::{Digest, Feed, ObjectId, json, limits};

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Change {
    pub feed: Feed,
    pub id: ObjectId,
    pub version: Option<SpelledVersion>,
    pub revision: u32,
    /// Compact JSON.
    pub meta: Option<String>,
    /// `None` for a delete.
    pub object: Option<Object>,
}

impl Change {
    pub fn operation(&self) -> &'static str {
        if self.object.is_some() { "upsert" } else { "delete" }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Object {
    /// Compact JSON, exactly as it goes out on a line.
    pub text: String,
    /// Equal for objects that mean the same.
    pub digest: Digest,
    /// Equal for objects that are spelled the same.
    pub fingerprint: Digest,
}

impl Object {
    pub fn new(id: &str, value: &json::Value) -> Self {
        let text = json::escape_line_separators(value.compact()).into_owned();
        let fingerprint = Digest::of(&[text.as_bytes()]);
        Self { text, digest: Digest::of_object(id, value), fingerprint }
    }
}

/// Versions of different kinds have no order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Version {
    Integer(u64),
    /// Nanoseconds since 1970.
    Time(i128),
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(b)),
            (Self::Time(a), Self::Time(b)) => Some(a.cmp(b)),
            _ => None,
        }
    }
}

/// A version with the provider's spelling, which its line repeats.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct SpelledVersion {
    pub value: Version,
    pub spelling: String,
}

impl SpelledVersion {
    pub fn integer(digits: &str) -> Option<Self> {
        Some(Self { value: Version::Integer(digits.parse().ok()?), spelling: digits.into() })
    }

    pub fn time(text: &str) -> Option<Self> {
        if text.len() > limits::VERSION_BYTES {
            return None;
        }
        let time = DateTime::parse_from_rfc3339(text).ok()?;
        let nanos = i128::from(time.timestamp()) * 1_000_000_000
            + i128::from(time.timestamp_subsec_nanos());
        Some(Self { value: Version::Time(nanos), spelling: text.into() })
    }
}

/// How a change came, if not as an ordinary write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Backfill,
    Repair,
}
