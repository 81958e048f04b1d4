//! Compares a reader's stored positions and verdicts with its feeds, and decides which of its records are
//! obsolete.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use scrollgate_control::{Catalog, Grant};
use scrollgate_log::format::Incarnation;
use scrollgate_protocol::{CollectionName, Cursor, Timestamp};
use scrollgate_view::{
    Error, FeedId, FeedState, Snapshot,
    scan::{Audience, FeedScan, Selection},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ConsumerTracker,
    index::{ConsumerIndex, IndexSnapshot},
    records::{ConsumerRecord, Mark, Position, Reader, RecordKey, State},
};

/// How long an erasure's record is kept. Until then it hides reads from before the erasure that another
/// gateway saves late.
const ERASURE_RETENTION: Duration = Duration::from_hours(24);
/// For this long after a read, a cursor beyond the end of its feed means that another gateway's view is
/// ahead of this one. After that, it means that the log has lost changes.
const MAX_VIEW_LAG: Duration = Duration::from_mins(5);

/// What a consumer's last report showed about its copy.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum CopyState {
    Verified,
    Wrong,
    Unknown,
}

/// One reader's progress in one collection.
pub struct Progress {
    /// What the reader's credential may read.
    pub grant: Arc<Grant>,
    incarnation: Incarnation,
    pub last_read: Timestamp,
    pub changes_behind: u64,
    /// The age of the oldest unread change.
    pub time_behind: Duration,
    pub copy: CopyState,
}

impl Progress {
    pub fn is_behind_by(&self, age: Duration) -> bool {
        self.changes_behind > 0 && self.time_behind >= age
    }
}

/// The result of [`Assessor::assess`].
#[derive(Default)]
pub struct Assessment {
    pub collections: BTreeMap<CollectionName, Progress>,
    /// The records that should be rewritten, or deleted if the value is `None`.
    pub updates: Vec<(RecordKey, Option<ConsumerRecord>)>,
}

/// Where a position is in one of the feeds that it covers.
struct Place {
    collection: CollectionName,
    feed: FeedState,
    mark: Mark,
    is_expired: bool,
}

/// Reads the index, the view and the catalog, each at one instant.
pub struct Assessor<'a> {
    tracker: &'a ConsumerTracker,
    pub index: IndexSnapshot<'a>,
    view: Snapshot<'a>,
    pub catalog: &'a Catalog,
    pub now: Timestamp,
}

impl ConsumerTracker {
    /// Runs `work` with an [`Assessor`]. It may block on the disk.
    pub(super) fn with_assessor<T>(
        &self,
        index: &ConsumerIndex,
        work: impl FnOnce(&Assessor) -> Result<T, Error>,
    ) -> Result<T, Error> {
        index.read(|index| {
            let catalog = self.services.control.catalog();
            self.services.view.read(|view| {
                let now = Timestamp::now();
                work(&Assessor { tracker: self, index, view, catalog: &catalog, now })
            })
        })
    }
}

impl Assessor<'_> {
    /// Fails with [`Error::Unsettled`] if the reader's lane cannot be read at the moment.
    pub fn assess(&self, reader: &Reader) -> Result<Assessment, Error> {
        let erased_at = self.index.erased_at(&reader.tenant)?;
        let mut assessment = Assessment::default();
        let mut verdicts = Vec::new();
        for (key, record) in self.index.records_of(reader)? {
            match (&record.state, &key.collection) {
                _ if self.is_obsolete(&key, &record, erased_at) => {
                    assessment.updates.push((key, None));
                }
                (State::Position(position), _) => {
                    self.add_position(&key, position, record.time, &mut assessment)?;
                }
                (State::Verdict(verdict), Some(name)) => verdicts.push((name.clone(), *verdict)),
                _ => {}
            }
        }
        for (name, verdict) in verdicts {
            if let Some(progress) = assessment.collections.get_mut(&name)
                && progress.incarnation == verdict.incarnation
            {
                progress.copy =
                    if verdict.is_correct { CopyState::Verified } else { CopyState::Wrong };
            }
        }
        Ok(assessment)
    }

    fn is_obsolete(
        &self,
        RecordKey { reader, collection, .. }: &RecordKey,
        record: &ConsumerRecord,
        erased_at: Option<Timestamp>,
    ) -> bool {
        let age = self.now.since(record.time);
        let incarnation = match &record.state {
            State::Erased => return age > ERASURE_RETENTION,
            State::Position(position) => position.incarnation,
            State::Verdict(verdict) => Some(verdict.incarnation),
        };
        let feed = collection.as_ref().zip(incarnation);
        age > self.tracker.retention
            || Some(record.time) <= erased_at
            || feed.is_some_and(|(name, incarnation)| self.catalog.is_removed(name, incarnation))
            || (!reader.is_external() && self.key_grant(reader).is_none())
    }

    fn key_grant(&self, reader: &Reader) -> Option<Arc<Grant>> {
        self.tracker.services.control.valid_grant(&reader.tenant, &reader.key_id)
    }

    fn grant(&self, reader: &Reader, position: &Position) -> Option<Arc<Grant>> {
        match &position.scope {
            Some(scope) => Some(scope.to_grant(&reader.tenant).into()),
            None => self.key_grant(reader),
        }
    }

    /// Adds the progress in each collection that the position covers, unless the reader has read that
    /// collection more recently through another position.
    fn add_position(
        &self,
        key: &RecordKey,
        position: &Position,
        last_read: Timestamp,
        assessment: &mut Assessment,
    ) -> Result<(), Error> {
        let Some(grant) = self.grant(&key.reader, position) else { return Ok(()) };
        let places = self.places(key, position, &grant, last_read)?;
        if places.iter().any(|place| self.needs_new_mark(place, position)) {
            let state = State::Position(Position { marks: marks(&places), ..position.clone() });
            assessment.updates.push((key.clone(), Some(ConsumerRecord { time: last_read, state })));
        }
        for Place { collection, feed, mark, is_expired } in places {
            let known = assessment.collections.get(&collection);
            if known.is_some_and(|known| known.last_read > last_read) {
                continue;
            }
            // A reader with an expired cursor has missed at least whatever made the cursor expire.
            let changes_behind = feed.sequence.saturating_sub(mark.sequence).max(is_expired.into());
            let time_behind = match changes_behind {
                0 => Duration::ZERO,
                _ => self.now.since(mark.behind_since.unwrap_or(last_read)),
            };
            let progress = Progress {
                grant: Arc::clone(&grant),
                incarnation: mark.incarnation,
                last_read,
                changes_behind,
                time_behind,
                copy: CopyState::Unknown,
            };
            assessment.collections.insert(collection, progress);
        }
        Ok(())
    }

    /// Returns whether the time of the oldest unread change should be saved before the view drops it. A
    /// consumer that is only briefly behind causes no write.
    fn needs_new_mark(&self, place: &Place, position: &Position) -> bool {
        let history = self.catalog[&place.collection].history.duration();
        !place.is_expired
            && position.marks.get(&place.collection) != Some(&place.mark)
            && place.mark.behind_since.is_some_and(|time| self.now.since(time) > history / 4)
    }

    /// Brings the marks of a position that is about to be saved up to date.
    pub fn update_marks(
        &self,
        key: &RecordKey,
        position: &mut Position,
        last_read: Timestamp,
    ) -> Result<(), Error> {
        if let Some(grant) = self.grant(&key.reader, position) {
            position.marks = marks(&self.places(key, position, &grant, last_read)?);
        }
        Ok(())
    }

    /// If the position came from a read of `/feed/_all?collections=…`, replaces the account's cursor with
    /// the cursor of the same place in the position's own feed.
    pub fn narrow_cursor(&self, key: &RecordKey, position: &mut Position) -> Result<(), Error> {
        let (Some(name), Some(cursor)) = (&key.collection, position.cursor) else { return Ok(()) };
        let tag = Selection::One(name.clone()).tag(&key.reader.tenant);
        if cursor.feed != tag
            && let Some(grant) = self.grant(&key.reader, position)
            && let Some(id) =
                self.catalog.get(name).and_then(|found| FeedId::read_by(&grant, found))
        {
            let head = self.view.feed_unchecked(&id)?.cursor(tag);
            let (after, floor) = (cursor.after.min(head.after), cursor.floor.min(head.after));
            position.cursor = Some(match after.max(floor) {
                0 => Cursor::start(tag),
                _ => Cursor { after, floor: if floor > after { floor } else { 0 }, ..head },
            });
        }
        Ok(())
    }

    /// Locates the position in each feed that it covers, and that `grant` may still read.
    fn places(
        &self,
        key: &RecordKey,
        position: &Position,
        grant: &Grant,
        last_read: Timestamp,
    ) -> Result<Vec<Place>, Error> {
        let (selection, collections): (_, Vec<_>) = match &key.collection {
            Some(name) => {
                (Selection::One(name.clone()), self.catalog.get(name).into_iter().collect())
            }
            None => (
                Selection::Account { named: None, allowed: grant.collections.clone() },
                self.catalog.values().collect(),
            ),
        };
        let cursor = match position.cursor {
            Some(cursor) if self.is_valid(cursor, selection, grant, last_read)? => Some(cursor),
            _ => None,
        };
        let ids = collections.into_iter().filter_map(|found| FeedId::read_by(grant, found));
        ids.map(|id| {
            let feed = self.view.feed_unchecked(&id)?;
            // A reader whose cursor has expired has to start again, so it is at the beginning.
            let saved = cursor.and(position.marks.get(&id.feed.collection).copied());
            let after = cursor.map_or(0, |cursor| cursor.after);
            let mark = self.mark(&feed, id.incarnation, after, saved, last_read)?;
            Ok(Place { collection: id.feed.collection, feed, mark, is_expired: cursor.is_none() })
        })
        .collect()
    }

    /// Returns whether the reader could continue from `cursor`.
    fn is_valid(
        &self,
        cursor: Cursor,
        selection: Selection,
        grant: &Grant,
        last_read: Timestamp,
    ) -> Result<bool, Error> {
        let mut scan = FeedScan::new(grant.tenant.clone(), selection);
        scan.audience = Audience::of(grant);
        scan.cursor = cursor;
        match scan.can_continue(self.view, self.catalog) {
            // The consumers of a damaged feed are still listed.
            Err(Error::Damaged | Error::Truncated(_)) => Ok(true),
            Ok(false) if self.now.since(last_read) < MAX_VIEW_LAG => {
                scan.is_beyond_end(self.view, self.catalog)
            }
            result => result,
        }
    }

    /// Returns the mark for the lane sequence `after`. What `saved` knows takes precedence over the view.
    fn mark(
        &self,
        feed: &FeedState,
        incarnation: Incarnation,
        after: u64,
        saved: Option<Mark>,
        last_read: Timestamp,
    ) -> Result<Mark, Error> {
        let emptied_at = feed.horizon.emptied_at;
        let saved =
            saved.filter(|mark| (mark.incarnation, mark.emptied_at) == (incarnation, emptied_at));
        if let Some(mark) = saved.filter(|mark| mark.behind_since.is_some()) {
            return Ok(mark);
        }
        let (sequence, behind_since) = match (self.view.first_change_after(feed, after)?, saved) {
            (None, _) => (feed.sequence, None),
            // The oldest unread change has been dropped. It was made after the saved read.
            (Some((first, time)), Some(saved)) if first > saved.sequence + 1 => {
                (saved.sequence, Some(time.min(last_read)))
            }
            (Some((first, time)), _) => (first.saturating_sub(1), Some(time)),
        };
        Ok(Mark { incarnation, emptied_at, sequence, behind_since })
    }
}

/// Returns the marks that are worth saving.
fn marks(places: &[Place]) -> BTreeMap<CollectionName, Mark> {
    let useful = places.iter().filter(|place| !place.is_expired && place.feed.head > 0);
    useful.map(|place| (place.collection.clone(), place.mark)).collect()
}
