//! Object digests and feed checksums, with which a reader verifies its copy of a feed.
//!
//! A feed's checksum is the sum of the digests of its live objects, modulo 2^128. A sum does not
//! depend on order, and can be updated one change at a time.

use std::{fmt, num::ParseIntError, str::FromStr};

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Deserializer};
use sha2::{Digest as _, Sha256};

use crate::json;

/// The first 16 bytes of a SHA-256 hash as a big-endian integer, or a wrapping sum of such
/// integers. Its text form is 32 hex digits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct Digest(pub u128);

impl Digest {
    /// Hashes the concatenation of `parts`.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update(part);
        }
        let mut first = [0; 16];
        first.copy_from_slice(&hasher.finalize()[..16]);
        Self(u128::from_be_bytes(first))
    }

    /// Returns an object's digest: the hash of the JSON array `[id, object]` in canonical form.
    pub fn of_object(id: &str, object: &json::Value) -> Self {
        let id = json::escape(id);
        Self::of(&[b"[\"", id.as_bytes(), b"\",", object.canonical().as_bytes(), b"]"])
    }

    /// Parses an object's JSON text, and returns its digest as [`Self::of_object`] does.
    pub fn of_text(id: &str, object: &str) -> Result<Self, json::Error> {
        json::Value::parse(object).map(|object| Self::of_object(id, &object))
    }

    /// Hashes an id alone. The `digests` route groups objects by the prefixes of this hash.
    pub fn of_id(id: &str) -> Self {
        Self::of(&[id.as_bytes()])
    }

    /// Returns the range of digests whose hex form starts with `prefix`, or `None` unless `prefix`
    /// consists of at most 32 hex digits.
    pub fn starting_with(prefix: &str) -> Option<std::ops::RangeInclusive<u128>> {
        let is_hex = prefix.len() <= 32 && prefix.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hex {
            return None;
        }
        let Self(first) = format!("{prefix:0<32}").parse().ok()?;
        let Self(last) = format!("{prefix:f<32}").parse().ok()?;
        Some(first..=last)
    }
}

impl FromStr for Digest {
    type Err = ParseIntError;

    fn from_str(hex: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(hex, 16).map(Self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <String as Deserialize>::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// The count and checksum of a feed's live objects.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, BorshSerialize, BorshDeserialize,
)]
pub struct Tally {
    pub count: u64,
    pub checksum: Digest,
}

impl Tally {
    /// Updates the count and checksum for one object whose digest changes from `old` to `new`.
    /// `None` means that the object is not live, so `replace(None, Some(digest))` adds an object.
    pub fn replace(&mut self, old: Option<Digest>, new: Option<Digest>) {
        if let Some(old) = old {
            self.count = self.count.wrapping_sub(1);
            self.checksum.0 = self.checksum.0.wrapping_sub(old.0);
        }
        if let Some(new) = new {
            self.count = self.count.wrapping_add(1);
            self.checksum.0 = self.checksum.0.wrapping_add(new.0);
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} objects with checksum {}", self.count, self.checksum)
    }
}
