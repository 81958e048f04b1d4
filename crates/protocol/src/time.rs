//! Timestamps and durations, with the text formats that the API uses for them.

use std::{fmt, str::FromStr, time::Duration};

use borsh::{BorshDeserialize, BorshSerialize};
use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

/// The error for a text that is not a valid [`Timestamp`] or [`Period`].
#[derive(Debug, thiserror::Error)]
pub enum InvalidTime {
    #[error("expected an RFC 3339 time, such as 2026-03-01T09:30:00Z")]
    Instant,
    #[error(r#"expected a duration such as "90s", "12h" or "30d", or "forever""#)]
    Period,
}

/// Milliseconds since 1970. Its text form is RFC 3339.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    BorshSerialize,
    BorshDeserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The last millisecond of the year 9999. RFC 3339 cannot represent a later time.
    const MAX_MILLIS: i64 = 253_402_300_799_999;

    pub fn now() -> Self {
        Self::clamped(Utc::now().timestamp_millis())
    }

    fn clamped(millis: i64) -> Self {
        Self(millis.clamp(0, Self::MAX_MILLIS).unsigned_abs())
    }

    /// Subtracts `duration`, saturating at the start of 1970.
    pub fn less(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// Returns the time from `earlier` to `self`, or zero if `earlier` is the later of the two.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Returns the time between the two timestamps, whichever is earlier. Unlike [`Self::since`], this does
    /// not stay at zero after the clock has been set back.
    pub fn distance(self, other: Self) -> Duration {
        Duration::from_millis(self.0.abs_diff(other.0))
    }
}

impl FromStr for Timestamp {
    type Err = InvalidTime;

    fn from_str(text: &str) -> Result<Self, InvalidTime> {
        let time = DateTime::parse_from_rfc3339(text).map_err(|_| InvalidTime::Instant)?;
        Ok(Self::clamped(time.timestamp_millis()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = DateTime::from_timestamp_millis(self.0.cast_signed()).unwrap_or_default();
        f.write_str(&time.to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

/// A duration such as `90s` or `30d`, or `forever`. The original text is kept, so that the API
/// returns a setting exactly as it was written.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period {
    text: String,
    duration: Duration,
}

impl Period {
    pub fn forever() -> Self {
        Self { text: "forever".into(), duration: Duration::MAX }
    }

    pub fn hours(hours: u64) -> Self {
        Self { text: format!("{hours}h"), duration: Duration::from_hours(hours) }
    }

    /// Returns the duration, which is [`Duration::MAX`] for `forever`.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

impl FromStr for Period {
    type Err = InvalidTime;

    fn from_str(text: &str) -> Result<Self, InvalidTime> {
        if text == "forever" {
            return Ok(Self::forever());
        }
        let duration = humantime::parse_duration(text).map_err(|_| InvalidTime::Period)?;
        Ok(Self { text: text.into(), duration })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Implements the conversions that `#[serde(try_from = "String", into = "String")]` requires.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = InvalidTime;

            fn try_from(text: String) -> Result<Self, InvalidTime> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    )*};
}

serde_as_text!(Timestamp, Period);
