//! The reads and reports that are waiting to be saved. Only each consumer's latest ones are kept.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use scrollgate_log::lane_of;
use scrollgate_protocol::{CollectionName, Cursor, Epoch, Timestamp};
use scrollgate_view::scan::Selection;

use super::{
    ConsumerTracker,
    metrics::METRICS,
    records::{ConsumerRecord, Kind, Position, Reader, RecordKey, Scope, State, Verdict},
};
use crate::{Gateway, access::Access};

/// The tenants are divided among this many maps, so that requests rarely meet at a lock.
const STRIPES: usize = 16;
/// Together, the maps hold about 8 s of the polls of a million tenants that poll once a minute.
const MAX_OBSERVATIONS_PER_STRIPE: usize = 8192;

/// A record that has not been compared with the stored one yet.
#[derive(Debug, Clone, PartialEq)]
pub struct Observation {
    pub record: ConsumerRecord,
    pub origin: Origin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Read,
    /// A report can arrive after the consumer has read further, so it never moves a position back.
    Report,
    /// The saver has handled the observation before, and is checking that no older one has replaced it.
    Recheck,
}

impl Observation {
    /// Takes over the cursor of an `earlier` record if this is a report that would move it back.
    pub fn keep_progress_of(&mut self, earlier: &ConsumerRecord) {
        if self.origin == Origin::Report
            && let State::Position(Position { cursor: Some(own), .. }) = &mut self.record.state
            && let State::Position(Position { cursor: Some(other), .. }) = &earlier.state
            && own.feed == other.feed
            && (own.epoch == other.epoch || own.epoch == Epoch::START)
            && own.after < other.after
        {
            *own = *other;
        }
    }

    /// Combines two observations of one record key. At equal times, `other` counts as the later one.
    pub fn merge(&mut self, mut other: Self) {
        if self.record.time <= other.record.time {
            std::mem::swap(self, &mut other);
        }
        self.keep_progress_of(&other.record);
        // The consumer may have gone back in that read, and the stored position must then go back too.
        if other.origin == Origin::Read {
            self.origin = Origin::Read;
        }
    }
}

pub type Observations = foldhash::HashMap<RecordKey, Observation>;

#[derive(Default)]
pub struct Pending([Mutex<Stripe>; STRIPES]);

#[derive(Default)]
struct Stripe {
    observations: Observations,
    /// The positions that [`Pending::ignore_repeats`] has been given.
    ignored: foldhash::HashMap<RecordKey, State>,
}

impl Pending {
    /// Adds an observation, or drops it if there is no room. The consumer's next read makes up for that.
    pub fn add(&self, key: RecordKey, observation: Observation) {
        let Stripe { observations, ignored } = &mut *self.stripe_of(&key).lock();
        if let Some(state) = ignored.get(&key) {
            if observation.origin == Origin::Read && observation.record.state == *state {
                return;
            }
            ignored.remove(&key);
        }
        let is_full = observations.len() >= MAX_OBSERVATIONS_PER_STRIPE;
        match observations.entry(key) {
            Entry::Occupied(mut known) => known.get_mut().merge(observation),
            Entry::Vacant(_) if is_full => METRICS.dropped.inc(),
            Entry::Vacant(slot) => _ = slot.insert(observation),
        }
    }

    /// Drops further reads at a position that is already stored, until the consumer moves or
    /// [`Self::stop_ignoring`] is called. The saver uses this when it has no capacity to update the time.
    pub fn ignore_repeats(&self, key: RecordKey, position: State) {
        let Stripe { observations, ignored } = &mut *self.stripe_of(&key).lock();
        // The consumer may have moved while the saver was comparing.
        let has_moved = observations.get(&key).is_some_and(|seen| seen.record.state != position);
        if !has_moved && ignored.len() < MAX_OBSERVATIONS_PER_STRIPE {
            ignored.insert(key, position);
        }
    }

    pub fn stop_ignoring(&self) {
        for stripe in &self.0 {
            // The map is dropped after the lock has been released.
            let _ignored = std::mem::take(&mut stripe.lock().ignored);
        }
    }

    fn stripe_of(&self, key: &RecordKey) -> &Mutex<Stripe> {
        &self.0[lane_of(&key.reader.tenant, STRIPES as u32) as usize]
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|stripe| stripe.lock().observations.is_empty())
    }

    /// Removes and returns all observations. Each lock is held only to swap its map.
    pub fn take(&self) -> [Observations; STRIPES] {
        self.0.each_ref().map(|stripe| std::mem::take(&mut stripe.lock().observations))
    }
}

/// Records what one request shows about its consumer. No method waits or fails.
pub struct Observer {
    tracker: Arc<ConsumerTracker>,
    reader: Reader,
    scope: Option<Scope>,
    named: Named,
}

/// The collections that a request names.
enum Named {
    One(CollectionName),
    Several(Vec<CollectionName>),
    WholeAccount,
}

impl Observer {
    /// Returns `None` if tracking is off, or if the credential is not a consumer's.
    pub fn new(gateway: &Gateway, access: &Access, selection: &Selection) -> Option<Self> {
        let tracker = Arc::clone(gateway.consumers.as_ref()?);
        let reader = Reader { tenant: access.tenant.clone(), key_id: access.consumer_id()? };
        let named = match selection {
            Selection::One(name) => Named::One(name.clone()),
            Selection::Account { named: Some(names), .. } => {
                Named::Several(names.iter().cloned().collect())
            }
            Selection::Account { named: None, .. } => Named::WholeAccount,
        };
        let scope = reader.is_external().then(|| Scope::of(access));
        Some(Self { tracker, reader, scope, named })
    }

    /// Records a cursor that the consumer sent, or that its stream was sent.
    pub fn read_at(&self, cursor: Cursor) {
        self.add_position(Some(cursor), Origin::Read);
    }

    /// Records that the consumer's cursor was refused, because it has expired.
    pub fn cursor_expired(&self) {
        self.add_position(None, Origin::Read);
    }

    /// Records a report's cursor, and the verdicts that could be reached.
    pub fn reported(&self, cursor: Cursor, verdicts: Vec<(CollectionName, Verdict)>) {
        self.add_position(Some(cursor), Origin::Report);
        for (name, verdict) in verdicts {
            self.add(Kind::Verdict, Some(name), State::Verdict(verdict), Origin::Report);
        }
    }

    /// Each named collection gets a position of its own, because a record for each combination of names
    /// would let one key create any number of records.
    fn add_position(&self, cursor: Option<Cursor>, origin: Origin) {
        let add = |collection, incarnation| {
            let scope = self.scope.clone();
            let position = Position { cursor, incarnation, scope, marks: BTreeMap::new() };
            self.add(Kind::Position, collection, State::Position(position), origin);
        };
        let named = match &self.named {
            Named::One(name) => std::slice::from_ref(name),
            Named::Several(names) => names,
            Named::WholeAccount => return add(None, None),
        };
        let catalog = self.tracker.services.control.catalog();
        for collection in named.iter().filter_map(|name| catalog.get(name)) {
            add(Some(collection.name.clone()), Some(collection.incarnation));
        }
    }

    fn add(&self, kind: Kind, collection: Option<CollectionName>, state: State, origin: Origin) {
        let key = RecordKey { reader: self.reader.clone(), kind, collection };
        let record = ConsumerRecord { time: Timestamp::now(), state };
        self.tracker.pending.add(key, Observation { record, origin });
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Returns an observation of the position `after`.
    pub fn position(origin: Origin, millis: u64, after: u64) -> Observation {
        let cursor = Cursor { after, .."1F000000010000000200000000001".parse().unwrap() };
        let position =
            Position { cursor: Some(cursor), incarnation: Some(1), scope: None, marks: [].into() };
        let record = ConsumerRecord { time: Timestamp(millis), state: State::Position(position) };
        Observation { record, origin }
    }

    #[test]
    fn the_later_consumer_observation_wins_except_that_a_report_never_goes_back() {
        use Origin::{Read, Report};
        for (earlier, later, merged) in [
            (position(Read, 1, 9), position(Read, 2, 5), position(Read, 2, 5)),
            (position(Read, 1, 9), position(Report, 2, 5), position(Read, 2, 9)),
            (position(Read, 1, 5), position(Report, 2, 9), position(Read, 2, 9)),
            (position(Report, 1, 9), position(Read, 2, 5), position(Read, 2, 5)),
            (position(Report, 1, 9), position(Report, 2, 5), position(Report, 2, 9)),
        ] {
            for [mut first, second] in [[earlier.clone(), later.clone()], [later, earlier]] {
                first.merge(second);
                assert_eq!(first, merged);
            }
        }
    }

    #[test]
    fn a_full_map_drops_new_consumers_and_still_updates_known_ones() {
        let pending = Pending::default();
        let key = |number: usize| RecordKey {
            reader: Reader { tenant: "acme".parse().unwrap(), key_id: number.to_string() },
            kind: Kind::Position,
            collection: None,
        };
        for number in 0..MAX_OBSERVATIONS_PER_STRIPE + 10 {
            pending.add(key(number), position(Origin::Read, 1, 1));
        }
        pending.add(key(0), position(Origin::Read, 2, 7));
        let taken: Observations = pending.take().into_iter().flatten().collect();
        assert_eq!(taken.len(), MAX_OBSERVATIONS_PER_STRIPE);
        assert_eq!(taken[&key(0)], position(Origin::Read, 2, 7));
        assert!(pending.is_empty());
    }

    #[test]
    fn repeated_reads_are_ignored_only_until_the_consumer_moves_or_the_saver_asks_again() {
        let pending = Pending::default();
        let reader = Reader { tenant: "acme".parse().unwrap(), key_id: "1".into() };
        let key = RecordKey { reader, kind: Kind::Position, collection: None };
        let ignore =
            || pending.ignore_repeats(key.clone(), position(Origin::Read, 1, 5).record.state);
        let is_kept = |after| {
            pending.add(key.clone(), position(Origin::Read, 2, after));
            pending.take().iter().any(|stripe| !stripe.is_empty())
        };
        ignore();
        assert_eq!([5, 5, 6, 5].map(is_kept), [false, false, true, true]);
        ignore();
        pending.stop_ignoring();
        assert!(is_kept(5));

        pending.add(key.clone(), position(Origin::Read, 2, 6));
        ignore();
        pending.take();
        assert!(is_kept(5));
    }
}
