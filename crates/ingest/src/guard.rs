//! The version guard, which detects stale writes by comparing a change with what is stored for its id.
//!
//! The check must happen before the change is written to a feed topic. Compaction keeps the last
//! record of a key, not the one with the highest version, so it would keep a stale change that arrived
//! late and remove the correct one.
//!
//! The functions here are pure. Their caller is `decide_change` in `writer/builder.rs`, which looks up
//! the stored state. It also handles the cases that do not depend on the object: it rejects changes to
//! removed collections and damaged feeds, and counts a repair with an expired cursor as stale.

use std::cmp::Ordering::{Equal, Greater, Less};

use scrollgate_log::format::{
    ChangeOutcome::{self, Applied, Rejected, Stale, Unchanged},
    ContentHashes, ObjectState,
    RejectReason::{VersionConflict, VersionMismatch},
    WriteMode,
};
use scrollgate_protocol::{Change, Epoch};
use scrollgate_runtime::PlantedBug;
use scrollgate_view::LatestChange;

use crate::erasure;

/// Returns the outcome of `change`.
///
/// `stored` is the latest applied change to the same id, which may be a delete. If there is none, the
/// change is applied, unless it is a delete in [`WriteMode::Replace`]. `feed_epoch` is the current epoch of the change's feed.
pub fn decide(
    mode: WriteMode,
    feed_epoch: Epoch,
    stored: Option<&LatestChange>,
    change: &Change,
) -> ChangeOutcome {
    let Some(stored) = stored else {
        let deletes_nothing = mode == WriteMode::Replace && change.object.is_none();
        return if deletes_nothing { Unchanged } else { Applied };
    };
    match mode {
        WriteMode::Replace if stored.state.content == state_of(change).content => Unchanged,
        WriteMode::Replace => Applied,
        WriteMode::Versioned => decide_by_version(&stored.state, &state_of(change)),
        // A backfill never overwrites anything.
        WriteMode::Backfill => Stale,
        // A repair does not overwrite a change that came after its cursor. A cursor from another epoch
        // cannot be compared, so every stored change counts as newer.
        WriteMode::Repair { since: Some((cursor_epoch, cursor_sequence)) }
            if cursor_epoch != feed_epoch || stored.lane_sequence > cursor_sequence =>
        {
            Stale
        }
        WriteMode::Repair { .. } => Applied,
    }
}

/// Returns the state to store when `change` is applied. A change without a version keeps the stored
/// version, and every change keeps the stored erasure.
pub fn state_after(stored: Option<&LatestChange>, change: &Change) -> ObjectState {
    let new = state_of(change);
    let version = new.version.or(stored.and_then(|stored| stored.state.version));
    ObjectState { version, erasure: erasure::inherited(stored), ..new }
}

/// Returns the state that `change` itself describes. Its `content` is `None` for a delete.
fn state_of(change: &Change) -> ObjectState {
    let object = change.object.as_ref();
    ObjectState {
        content: object
            .map(|object| ContentHashes { digest: object.digest, fingerprint: object.fingerprint }),
        version: change.version.as_ref().map(|version| version.value),
        revision: change.revision,
        erasure: None,
    }
}

/// Decides a change in the default write mode.
fn decide_by_version(old: &ObjectState, new: &ObjectState) -> ChangeOutcome {
    match (old.version, new.version) {
        // Without a stored version, the order of arrival decides.
        (None, None) if old.content == new.content => Unchanged,
        (None, _) => Applied,
        // Once an id has a version, only a delete may omit it.
        (Some(_), None) => match (old.content, new.content) {
            (_, Some(_)) => Rejected(VersionMismatch),
            (Some(_), None) => Applied,
            (None, None) => Unchanged,
        },
        (Some(old_version), Some(new_version)) => match new_version.partial_cmp(&old_version) {
            // One version is an integer and the other is a time.
            None => Rejected(VersionMismatch),
            Some(Greater) => Applied,
            Some(Less) if PlantedBug::NoVersionGuard.is_active() => Applied,
            Some(Less) => Stale,
            Some(Equal) => decide_at_same_version(old, new),
        },
    }
}

/// Decides between two changes with equal versions. A delete supersedes an upsert. Two upserts are
/// ordered by revision, and conflict if they have the same revision but different digests.
fn decide_at_same_version(old: &ObjectState, new: &ObjectState) -> ChangeOutcome {
    match (old.digest(), new.digest()) {
        (Some(_), None) => Applied,
        (None, Some(_)) => Stale,
        (None, None) => Unchanged,
        (Some(old_digest), Some(new_digest)) => match new.revision.cmp(&old.revision) {
            Greater => Applied,
            Less => Stale,
            Equal if old_digest == new_digest => Unchanged,
            Equal => Rejected(VersionConflict),
        },
    }
}
