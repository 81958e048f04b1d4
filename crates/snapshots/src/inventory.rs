//! What the store holds at one moment, and the decisions that follow from it. This module does no I/O.

use std::{collections::BTreeMap, time::Duration};

use scrollgate_bucket::Listing;
use scrollgate_protocol::Timestamp;

use crate::{
    Schedule,
    format::{MANIFEST_SUFFIX, Name, Series},
};

/// The number of complete snapshots that a series keeps. The older one serves the nodes that began to
/// load it before the newer one appeared, and those that find the newer one damaged.
const KEPT_SNAPSHOTS: usize = 2;
/// The longest time for which an unfinished upload keeps other nodes from saving its lane.
const MAX_CLAIM: Duration = Duration::from_hours(1);
/// A snapshot that is dated further in the future counts as expired. It would otherwise outlive the
/// retention, and keep its lane from being saved.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Upload {
    Unfinished,
    Complete,
}

/// The snapshots of all series. Files with other names are left out, and so are never removed.
pub struct Inventory {
    uploads: BTreeMap<Name, Upload>,
    schedule: Schedule,
    now: Timestamp,
}

impl Inventory {
    pub fn new(listing: &Listing, schedule: Schedule, now: Timestamp) -> Self {
        let started = listing.directories.iter().filter_map(|name| Name::parse(name));
        let mut uploads = BTreeMap::from_iter(started.map(|name| (name, Upload::Unfinished)));
        let manifests = listing.files.iter().filter_map(|file| file.strip_suffix(MANIFEST_SUFFIX));
        uploads.extend(manifests.filter_map(Name::parse).map(|name| (name, Upload::Complete)));
        Self { uploads, schedule, now }
    }

    pub fn is_empty(&self) -> bool {
        self.uploads.is_empty()
    }

    pub fn age(&self, name: &Name) -> Duration {
        self.now.since(name.time)
    }

    pub fn is_expired(&self, name: &Name) -> bool {
        self.age(name) >= self.schedule.retention || name.time.since(self.now) > MAX_CLOCK_SKEW
    }

    fn newest_first(&self, series: Series) -> impl Iterator<Item = (&Name, &Upload)> {
        let first = Name { series, time: Timestamp(0), nonce: 0 };
        let last = Name { series, time: Timestamp(u64::MAX), nonce: u32::MAX };
        self.uploads.range(first..=last).rev()
    }

    /// Returns the complete snapshots of a series, newest first. Some may have expired.
    pub fn complete(&self, series: Series) -> impl Iterator<Item = &Name> {
        let complete = self.newest_first(series).filter(|(_, upload)| **upload == Upload::Complete);
        complete.map(|(name, _)| name)
    }

    /// Returns the complete snapshots of a series that have not expired, newest first.
    pub fn current(&self, series: Series) -> impl Iterator<Item = &Name> {
        self.complete(series).filter(|name| !self.is_expired(name))
    }

    /// Returns whether the lane has a complete snapshot in another series.
    pub fn has_other_kind(&self, series: Series) -> bool {
        self.uploads.iter().any(|(name, upload)| {
            *upload == Upload::Complete && name.series.lane == series.lane && name.series != series
        })
    }

    /// Returns whether the series needs a new snapshot, and no node seems to be saving one. Snapshots up
    /// to the time `rejected_up_to` do not count.
    pub fn is_due(&self, series: Series, rejected_up_to: Option<Timestamp>) -> bool {
        !self.newest_first(series).any(|(name, upload)| {
            let lifetime = match upload {
                Upload::Complete => self.schedule.interval,
                Upload::Unfinished => self.schedule.interval.min(MAX_CLAIM),
            };
            self.age(name) < lifetime && !self.is_expired(name) && Some(name.time) > rejected_up_to
        })
    }

    /// Returns the snapshots and unfinished uploads that have expired or have been superseded.
    pub fn obsolete(&self) -> impl Iterator<Item = &Name> {
        self.uploads.keys().filter(|&name| {
            let oldest_kept = self.current(name.series).nth(KEPT_SNAPSHOTS - 1);
            self.is_expired(name) || oldest_kept.is_some_and(|oldest_kept| name < oldest_kept)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_000_000;

    /// Returns an inventory with snapshots and unfinished uploads of lane 0, given their ages in minutes.
    /// The interval is 120 minutes, and the retention 600.
    fn inventory(complete: &[i64], unfinished: &[i64]) -> Inventory {
        let name = |age: &i64| Name { series: Series::new(0, "kind"), time: time(*age), nonce: 0 };
        let directories = complete.iter().chain(unfinished).map(|age| name(age).to_string());
        let listing = Listing {
            files: complete.iter().map(|age| name(age).manifest()).collect(),
            directories: directories.chain(["lane-1-2-3-4".into(), "backups".into()]).collect(),
        };
        let [interval, retention] = [120, 600].map(Duration::from_mins);
        Inventory::new(&listing, Schedule { interval, retention }, time(0))
    }

    fn time(age: i64) -> Timestamp {
        Timestamp((NOW - age) as u64 * 60_000)
    }

    #[test]
    fn a_snapshot_is_due_unless_a_recent_one_exists_or_is_being_saved() {
        let series = Series::new(0, "kind");
        let is_due = |complete, unfinished| inventory(complete, unfinished).is_due(series, None);
        assert!(is_due(&[], &[]) && is_due(&[120], &[]) && !is_due(&[119, 240], &[]));
        assert!(is_due(&[120], &[60]) && !is_due(&[120], &[59]));
        assert!(is_due(&[-11], &[]) && !is_due(&[-9], &[]));
        assert!(inventory(&[5], &[]).is_due(series, Some(time(5))));
        assert!(!inventory(&[4, 5], &[]).is_due(series, Some(time(5))));
        for other in [Series::new(1, "kind"), Series::new(0, "other")] {
            assert!(inventory(&[5], &[]).is_due(other, None));
        }
    }

    #[test]
    fn snapshots_are_removed_once_superseded_twice_or_expired() {
        let obsolete = |complete, unfinished| {
            let inventory = inventory(complete, unfinished);
            Vec::from_iter(inventory.obsolete().map(|name| NOW - name.time.0 as i64 / 60_000))
        };
        assert_eq!(obsolete(&[10, 20, 30], &[1, 15, 25]), [30, 25]);
        assert_eq!(obsolete(&[600], &[601, 599]), [601, 600]);
        // Neither unfinished uploads nor a wrong clock displace good snapshots.
        assert_eq!(obsolete(&[-11, 500, 599], &[1, 2]), [-11]);
    }
}
