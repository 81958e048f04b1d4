//! The shim's state entries. Their keys and their JSON values are stored formats.
//!
//! | key | value |
//! | --- | --- |
//! | `dirty/DUE/RANDOM` | [`DirtyMarker`] |
//! | `sweep/TYPE/TENANT` | [`SweepState`] |
//! | `hold/TYPE/TENANT` | [`Hold`] |
//! | `confirmed/HOLD_ID` | [`Confirmation`] |
//! | `heartbeat` | [`Heartbeat`] |
//!
//! The first release ignores the last three, and the fields that are marked with a default.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use scrollgate_protocol::{CollectionName, ObjectId, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use crate::status::{HoldCause, HoldStatus};

pub const DIRTY_PREFIX: &str = "dirty/";
pub const SWEEP_PREFIX: &str = "sweep/";
pub const HOLD_PREFIX: &str = "hold/";
pub const CONFIRMATION_PREFIX: &str = "confirmed/";
pub const HEARTBEAT_KEY: &str = "heartbeat";

const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
/// The delays before the first retries of a request. All later ones wait [`MAX_RETRY_DELAY`].
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(MAX_RETRY_DELAY)
    .with_max_times(20);

/// Identifies one object of the upstream service.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ObjectRef {
    pub tenant: Tenant,
    /// The object's type, as a key of the `types` setting.
    #[serde(rename = "kind")]
    pub type_name: String,
    pub id: ObjectId,
}

/// Records that an object must be fetched, because a webhook named it or because a fetch failed.
///
/// Each webhook writes a marker under a new key. If there were one marker for each object, deleting
/// it after a fetch could also delete the marker of a webhook that arrived during that fetch.
#[derive(Serialize, Deserialize)]
pub struct DirtyMarker {
    #[serde(flatten)]
    pub object: ObjectRef,
    /// The number of fetches that have failed so far.
    pub failures: u32,
    /// Whether the webhook said that the object has been deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub announces_delete: bool,
}

impl DirtyMarker {
    /// Returns whether the marker, which is stored under `key`, is due at `now`. A webhook's marker has
    /// no backoff, and is always due.
    pub fn is_due(&self, key: &str, now: Timestamp) -> bool {
        let due = key.split('/').nth(1).and_then(|due| due.parse::<u64>().ok()).unwrap_or(0);
        has_backoff_passed(Timestamp(due), self.failures, now)
    }
}

/// Returns a new key for a [`DirtyMarker`] whose object is to be fetched at `due`. The time has a
/// fixed width, so keys sort by it.
pub fn new_dirty_key(due: Timestamp) -> String {
    format!("{DIRTY_PREFIX}{:015}/{:016x}", due.0, rand::random::<u64>())
}

/// The schedule and the progress of the sweeps of one feed.
#[derive(Clone, Serialize, Deserialize)]
pub struct SweepState {
    pub tenant: Tenant,
    /// The type of the feed's objects, as a key of the `types` setting.
    #[serde(rename = "kind")]
    pub type_name: String,
    /// The instance of the feed that the other fields describe.
    #[serde(rename = "life")]
    pub feed_instance: FeedInstance,
    /// When the last sweep ended. `None` makes a sweep due at once.
    pub swept_at: Option<Timestamp>,
    /// The page at which to resume. It is saved only while the feed is loading, so any other sweep
    /// that is interrupted starts again from the first page.
    #[serde(rename = "page")]
    pub resume_at: Option<PageRef>,
    /// The number of consecutive list requests that have failed.
    pub failures: u32,
    /// No list request is sent for this feed before this time.
    pub retry_at: Timestamp,
}

impl SweepState {
    /// Returns whether `interval` has passed since the last sweep. A sweep that ended in the future was
    /// timed by a clock that was ahead, so its age is unknown, and the next one is due.
    pub fn has_interval_passed(&self, interval: Duration, now: Timestamp) -> bool {
        self.swept_at.is_none_or(|at| at > now || now.since(at) >= interval)
    }

    pub fn is_waiting_to_retry(&self, now: Timestamp) -> bool {
        !has_backoff_passed(self.retry_at, self.failures, now)
    }
}

/// Returns the key of a feed's [`SweepState`].
pub fn sweep_key(type_name: &str, tenant: &Tenant) -> String {
    format!("{SWEEP_PREFIX}{type_name}/{tenant}")
}

/// The collection's incarnation, and the lane sequence at which the feed was last emptied.
///
/// The value changes whenever the feed loses all of its objects, which invalidates the progress of a
/// sweep.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedInstance(pub u32, pub u64);

/// Identifies one page of an object type's lists. The default is the first page of the first list.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PageRef {
    /// An index into the type's `list` setting.
    #[serde(rename = "list")]
    pub list_index: usize,
    /// `None` for the first page of that list.
    pub url: Option<String>,
    /// The page before `url`, with `paging = "link"`. [`paging`](super::paging) explains its use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<PageEnd>,
    /// Not saved, so a sweep always resumes by reading `url`.
    #[serde(skip)]
    pub step: PageStep,
    /// How often `url` has been read again because the list had shifted.
    #[serde(skip)]
    pub rereads: u32,
}

/// A page that has been read, and the last ids on it.
#[derive(Clone, Serialize, Deserialize)]
pub struct PageEnd {
    /// `None` for the first page of a list.
    pub url: Option<String>,
    pub ids: Vec<ObjectId>,
}

/// The request that a sweep sends next at a [`PageRef`].
#[derive(Clone, Default)]
pub enum PageStep {
    #[default]
    Read,
    /// The page has been read with these results. Check that it joins the previous page.
    RereadPrevious { first_id: Option<ObjectId>, page: PageEnd, next_url: Option<String> },
    /// The last page has been read. Check the first one for objects that have moved there.
    RereadFirst,
}

/// Records that the guard has stopped changes to a feed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    /// A random id. A confirmation names it, and so cannot apply to a later hold.
    pub id: String,
    pub tenant: Tenant,
    #[serde(rename = "kind")]
    pub type_name: String,
    pub collection: CollectionName,
    #[serde(rename = "life")]
    pub feed_instance: FeedInstance,
    pub cause: HoldCause,
    pub detail: String,
    /// The number of objects that the feed had before the deletes began.
    pub peak_count: u64,
    pub since: Timestamp,
}

impl Hold {
    pub fn status(&self) -> HoldStatus {
        HoldStatus {
            id: self.id.clone(),
            tenant: self.tenant.to_string(),
            collection: self.collection.to_string(),
            cause: self.cause,
            detail: self.detail.clone(),
            since: self.since,
        }
    }
}

pub fn hold_key(hold: &Hold) -> String {
    format!("{HOLD_PREFIX}{}/{}", hold.type_name, hold.tenant)
}

/// Records that an operator has confirmed a [`Hold`]. A gateway writes it.
#[derive(Serialize, Deserialize)]
pub struct Confirmation {
    pub confirmed_at: Timestamp,
}

pub fn confirmation_key(hold_id: &str) -> String {
    format!("{CONFIRMATION_PREFIX}{hold_id}")
}

/// Records when, and on which log, the shim was last running. [`heartbeat`](super::heartbeat) explains its
/// use.
#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    /// The log's id.
    pub log: String,
    pub at: Timestamp,
}

/// Returns whether a request that has failed `failures` times may be retried. `retry_at` may come from a
/// clock that was ahead, so it is ignored if it is further away than the backoff allows.
fn has_backoff_passed(retry_at: Timestamp, failures: u32, now: Timestamp) -> bool {
    let wait = retry_at.since(now);
    wait.is_zero() || wait > failures.checked_sub(1).map_or(Duration::ZERO, retry_delay)
}

/// Returns the time at which to retry a request that has just failed.
pub fn next_retry_time(earlier_failures: u32) -> Timestamp {
    Timestamp(Timestamp::now().0 + retry_delay(earlier_failures).as_millis() as u64)
}

/// Returns how long to wait before retrying a request that has just failed.
pub fn retry_delay(earlier_failures: u32) -> Duration {
    RETRY_BACKOFF.build().nth(earlier_failures as usize).unwrap_or(MAX_RETRY_DELAY)
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    #[track_caller]
    fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: &str) {
        let value: T = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&value).unwrap(), stored);
    }

    #[test]
    fn a_marker_from_a_clock_that_was_ahead_waits_at_most_for_its_backoff() {
        let now = Timestamp(1_700_000_000_000);
        let is_due = |failures: u32, millis_ahead: u64| {
            let stored = format!(r#"{{"tenant":"t","kind":"k","id":"1","failures":{failures}}}"#);
            let marker: DirtyMarker = serde_json::from_str(&stored).unwrap();
            marker.is_due(&new_dirty_key(Timestamp(now.0 + millis_ahead)), now)
        };
        let leads = [0, 1, 250, 10_000, 3_600_000];
        assert_eq!(leads.map(|lead| is_due(0, lead)), [true; 5]);
        assert_eq!(leads.map(|lead| is_due(1, lead)), [true, false, false, true, true]);
        assert_eq!(leads.map(|lead| is_due(30, lead)), [true, false, false, false, true]);
    }

    #[test]
    fn a_clock_that_was_ahead_does_not_delay_a_sweep() {
        let minute = |minutes: u64| Timestamp(minutes * 60_000);
        let state = SweepState {
            tenant: "t".parse().unwrap(),
            type_name: "k".into(),
            feed_instance: FeedInstance(1, 0),
            swept_at: Some(minute(100)),
            resume_at: None,
            failures: 30,
            retry_at: minute(100),
        };
        let times = [50, 97, 100, 159, 160].map(minute);
        assert_eq!(
            times.map(|now| state.has_interval_passed(Duration::from_hours(1), now)),
            [true, true, false, false, true]
        );
        assert_eq!(
            times.map(|now| state.is_waiting_to_retry(now)),
            [false, true, false, false, false]
        );
    }

    #[test]
    fn the_stored_formats_of_the_shim_are_unchanged() {
        assert_round_trip::<Heartbeat>(r#"{"log":"l","at":"2026-01-02T03:04:05.678Z"}"#);
        assert_round_trip::<DirtyMarker>(r#"{"tenant":"t","kind":"k","id":"1","failures":0}"#);
        assert_round_trip::<DirtyMarker>(
            r#"{"tenant":"t","kind":"k","id":"1","failures":0,"announces_delete":true}"#,
        );
        assert_round_trip::<PageRef>(r#"{"list":0,"url":"u"}"#);
        assert_round_trip::<PageRef>(r#"{"list":0,"url":"u","previous":{"url":null,"ids":["1"]}}"#);
        assert_round_trip::<Confirmation>(r#"{"confirmed_at":"2026-01-02T03:04:05.678Z"}"#);
        for cause in ["mass_delete", "unknown_objects"] {
            assert_round_trip::<Hold>(&format!(
                r#"{{"id":"a","tenant":"t","kind":"k","collection":"c","life":[1,0],"cause":"{cause}","detail":"d","peak_count":30,"since":"2026-01-02T03:04:05.678Z"}}"#
            ));
        }
    }
}
