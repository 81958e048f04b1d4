//! Cursors, which identify a reader's position in a feed, and their text encoding.
//!
//! After the format prefix, each field is a fixed-width number in base 32. Comparing two cursors of
//! one feed and epoch as bytes therefore gives their order in the feed. The floor is optional.
//!
//! ```text
//! 1F  TTTTTTTT  EEEEEEEE  SSSSSSSSSSS  [LLLLLLLLLLL]
//! │   feed tag  epoch     sequence     floor
//! └ format 1
//! ```

use std::{fmt, str::FromStr};

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};

use crate::{Digest, Feed, Tenant};

/// The name that is used instead of a collection's to read a tenant's account, which is all of its
/// collections merged into one feed.
pub const ACCOUNT: &str = "_all";

/// Identifies this version of the encoding.
const FORMAT: &str = "1F";
/// The number of digits in a feed tag or an epoch (40 bits).
const HASH_WIDTH: usize = 8;
/// The number of digits in a lane sequence (55 bits).
const SEQUENCE_WIDTH: usize = 11;

/// The error for a text that scrollgate cannot have issued as a cursor.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a cursor; use one from a line of this feed, unchanged")]
pub struct MalformedCursor;

/// A short hash of a feed's tenant and collection. It lets a gateway reject a cursor that was
/// issued for another feed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeedTag(u64);

impl FeedTag {
    pub fn of(feed: &Feed) -> Self {
        Self::named(&feed.tenant, &feed.collection)
    }

    /// Returns the tag for `name`, which is a collection's name or [`ACCOUNT`].
    pub fn named(tenant: &Tenant, name: &str) -> Self {
        Self(short_hash(&[tenant.as_bytes(), b"\0", name.as_bytes()]))
    }
}

/// A short hash that identifies the log, the collection's incarnation and the partition's
/// generation. It changes when any of them is recreated. Lane sequences from different epochs
/// cannot be compared.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    BorshSerialize,
    BorshDeserialize,
)]
pub struct Epoch(u64);

impl Epoch {
    /// The epoch of a feed that has never had a record. It sorts before every other epoch.
    pub const START: Self = Self(0);

    /// Computes an epoch. The result is never [`Self::START`].
    pub fn of(log_id: &str, incarnation: u32, generation: u64) -> Self {
        let parts = [&generation.to_be_bytes()[..], &incarnation.to_be_bytes(), log_id.as_bytes()];
        Self(short_hash(&parts).max(1))
    }

    /// Returns the epoch that sorts just before this one. The result is never [`Self::START`].
    #[must_use]
    pub fn preceding(self) -> Self {
        Self(self.0.saturating_sub(1).max(1))
    }
}

/// Returns as many leading bits of the hash of `parts` as fit in [`HASH_WIDTH`] digits.
fn short_hash(parts: &[&[u8]]) -> u64 {
    (Digest::of(parts).0 >> (128 - 5 * HASH_WIDTH)) as u64
}

/// A reader's position in a feed. Readers see only its text form, and treat that as opaque.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    pub feed: FeedTag,
    pub epoch: Epoch,
    /// The lane sequence of the last change that the reader has received.
    pub after: u64,
    /// A lane sequence that the feed had already reached when the reader's bootstrap began. The
    /// bootstrap skips superseded changes up to the floor, so purging deletes up to there does not
    /// expire the cursor. The floor is encoded only while it is greater than `after`.
    pub floor: u64,
}

impl Cursor {
    /// Returns the cursor before the feed's first change. This cursor never expires.
    pub fn start(feed: FeedTag) -> Self {
        Self { feed, epoch: Epoch::START, after: 0, floor: 0 }
    }

    /// Returns whether this cursor is a position in the feed that currently ends at `head`: either
    /// the start cursor, or a cursor of the same epoch that is not beyond `head`.
    ///
    /// The caller must check the feed tag and the feed's horizon separately.
    pub fn is_within(&self, head: &Self) -> bool {
        self.epoch == Epoch::START
            || (self.epoch == head.epoch && self.after.max(self.floor) <= head.after)
    }

    /// Appends the cursor's text form.
    #[inline]
    pub fn write_to(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(FORMAT.as_bytes());
        out.extend_from_slice(&encode_digits(self.feed.0));
        out.extend_from_slice(&encode_digits(self.epoch.0));
        write_sequence(out, self.after);
        if self.floor > self.after {
            write_sequence(out, self.floor);
        }
    }
}

#[inline]
fn write_sequence(out: &mut Vec<u8>, sequence: u64) {
    let leading = encode_digits(sequence >> (5 * HASH_WIDTH));
    out.extend_from_slice(&leading[2 * HASH_WIDTH - SEQUENCE_WIDTH..]);
    out.extend_from_slice(&encode_digits(sequence));
}

/// Encodes the low 40 bits of `value` in the digits 0-9 and A-V, most significant first. Every line of a
/// page has a cursor, so this computes all eight digits at once, in the bytes of one integer.
#[inline]
fn encode_digits(value: u64) -> [u8; HASH_WIDTH] {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    // Spread the bits into groups of 20, then of 10, and then of 5.
    let halves = (value & 0xf_ffff) | (value & 0xff_fff0_0000) << 12;
    let quarters = (halves & 0x3ff_0000_03ff) | (halves & 0xf_fc00_000f_fc00) << 6;
    let digits = (quarters & 0x001f_001f_001f_001f) | (quarters & 0x03e0_03e0_03e0_03e0) << 3;
    // The addition sets the top bit of each byte that is 10 or more.
    let is_letter = (digits + (128 - 10) * EACH_BYTE) >> 7 & EACH_BYTE;
    (digits + u64::from(b'0') * EACH_BYTE + u64::from(b'A' - b'9' - 1) * is_letter).to_be_bytes()
}

/// Decodes the first `width` digits of `text`, and advances `text` past them.
fn decode_number(text: &mut &str, width: usize) -> Result<u64, MalformedCursor> {
    let (number, rest) = text.split_at_checked(width).ok_or(MalformedCursor)?;
    *text = rest;
    number.bytes().try_fold(0, |value, byte| {
        let digit = match byte {
            b'0'..=b'9' => byte - b'0',
            b'A'..=b'V' => byte - b'A' + 10,
            _ => return Err(MalformedCursor),
        };
        Ok(value << 5 | u64::from(digit))
    })
}

impl FromStr for Cursor {
    type Err = MalformedCursor;

    fn from_str(text: &str) -> Result<Self, MalformedCursor> {
        let rest = &mut text.strip_prefix(FORMAT).ok_or(MalformedCursor)?;
        let feed = FeedTag(decode_number(rest, HASH_WIDTH)?);
        let epoch = Epoch(decode_number(rest, HASH_WIDTH)?);
        let after = decode_number(rest, SEQUENCE_WIDTH)?;
        let has_floor = !rest.is_empty();
        let floor = if has_floor { decode_number(rest, SEQUENCE_WIDTH)? } else { 0 };
        // Accept only what a gateway can issue: no trailing text, a floor only if it is greater
        // than `after`, and no sequence in the start epoch.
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
