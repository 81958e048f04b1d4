//! Cursors: places in a feed, spelled so that byte order is feed order.
//!
//! ```text
//! 1F  TTTTTTTT  EEEEEEEE  SSSSSSSSSSS  [LLLLLLLLLLL]
//! │   feed tag  epoch     sequence     floor
//! └ format 1
//! ```

use std::{fmt, str::FromStr};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{Digest, Feed, Tenant};

/// Stands in a collection's place for all of a tenant's collections as one feed.
pub const ACCOUNT: &str = "_all";

const FORMAT: &str = "1F";
const DIGITS: &[u8; 32] = b"0123456789ABCDEFGHIJKLMNOPQRSTUV";
const HASH_WIDTH: usize = 8;
const SEQUENCE_WIDTH: usize = 11;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a cursor; use one from a line of this feed, unchanged")]
pub struct MalformedCursor;

/// Tells the cursors of different feeds apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeedTag(u64);

impl FeedTag {
    pub fn of(feed: &Feed) -> Self {
        Self::named(&feed.tenant, &feed.collection)
    }

    /// `name` is a collection's, or [`ACCOUNT`].
    pub fn named(tenant: &Tenant, name: &str) -> Self {
        Self(short_hash(&[tenant.as_bytes(), b"\0", name.as_bytes()]))
    }
}

/// Names one life of a feed's log. Sequences of different epochs cannot be compared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Epoch(u64);

impl Epoch {
    /// The epoch of a feed that never had a record. It sorts before every other.
    pub const START: Self = Self(0);

    pub fn of(log_id: &str, incarnation: u32, generation: u64) -> Self {
        let parts = [&generation.to_be_bytes()[..], &incarnation.to_be_bytes(), log_id.as_bytes()];
        Self(short_hash(&parts).max(1))
    }
}

fn short_hash(parts: &[&[u8]]) -> u64 {
    (Digest::of(parts).0 >> (128 - 5 * HASH_WIDTH)) as u64
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    pub feed: FeedTag,
    pub epoch: Epoch,
    /// The lane sequence of the last change that the reader has.
    pub after: u64,
    /// The lane sequence that the feed had reached, at least, when the reader's bootstrap began.
    /// It is spelled only while it is above `after`.
    pub floor: u64,
}

impl Cursor {
    /// Stands before every change of the feed, and never expires.
    pub fn start(feed: FeedTag) -> Self {
        Self { feed, epoch: Epoch::START, after: 0, floor: 0 }
    }

    /// Whether a reader can go on from here in the feed that ends at `head`.
    pub fn leads_to(&self, head: &Self) -> bool {
        self.epoch == Epoch::START
            || (self.epoch == head.epoch && self.after.max(self.floor) <= head.after)
    }

    pub fn write_to(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(FORMAT.as_bytes());
        out.extend_from_slice(&digits::<HASH_WIDTH>(self.feed.0));
        out.extend_from_slice(&digits::<HASH_WIDTH>(self.epoch.0));
        out.extend_from_slice(&digits::<SEQUENCE_WIDTH>(self.after));
        if self.floor > self.after {
            out.extend_from_slice(&digits::<SEQUENCE_WIDTH>(self.floor));
        }
    }
}

fn digits<const WIDTH: usize>(value: u64) -> [u8; WIDTH] {
    std::array::from_fn(|place| DIGITS[(value >> (5 * (WIDTH - 1 - place))) as usize % 32])
}

fn take_number(text: &mut &str, width: usize) -> Result<u64, MalformedCursor> {
    let (number, rest) = text.split_at_checked(width).ok_or(MalformedCursor)?;
    *text = rest;
    number.bytes().try_fold(0, |value, byte| {
        let digit = DIGITS.iter().position(|&digit| digit == byte).ok_or(MalformedCursor)?;
        Ok(value << 5 | digit as u64)
    })
}

impl FromStr for Cursor {
    type Err = MalformedCursor;

    fn from_str(text: &str) -> Result<Self, MalformedCursor> {
        let rest = &mut text.strip_prefix(FORMAT).ok_or(MalformedCursor)?;
        let feed = FeedTag(take_number(rest, HASH_WIDTH)?);
        let epoch = Epoch(take_number(rest, HASH_WIDTH)?);
        let after = take_number(rest, SEQUENCE_WIDTH)?;
        let has_floor = !rest.is_empty();
        let floor = if has_floor { take_number(rest, SEQUENCE_WIDTH)? } else { 0 };
        let could_be_issued = rest.is_empty()
            && has_floor == (floor > after)
            && (epoch != Epoch::START || after.max(floor) == 0);
        could_be_issued.then_some(Self { feed, epoch, after, floor }).ok_or(MalformedCursor)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = Vec::new();
        self.write_to(&mut text);
        f.write_str(&String::from_utf8_lossy(&text))
    }
}
