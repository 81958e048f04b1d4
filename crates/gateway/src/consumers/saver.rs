//! Writes the pending observations to the consumers topic, unless the topic already says the same.
//!
//! Kafka has no compare-and-set, so two gateways that have seen one consumer can write their records in
//! the wrong order. Each therefore looks at the topic again a little later, and repeats its record if an
//! older one has replaced it.

use std::{
    cmp::{Ordering, Reverse},
    collections::{HashMap, HashSet, VecDeque, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_runtime::BoxError;
use scrollgate_view::Error;
use tokio::time::Instant;

use super::{
    ConsumerTracker,
    index::Readers,
    lag::Assessor,
    metrics::METRICS,
    pending::{Observation, Observations, Origin},
    records::{ConsumerRecord, Kind, RecordKey, State},
};

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// By this time, other gateways have saved what they observed at the same moment.
const RECHECK_DELAY: Duration = Duration::from_secs(3);
/// How many records one save rewrites only to update their time. The oldest are chosen.
const REFRESHES_PER_SAVE: usize = 100;
/// How many further refreshes wait for the following saves, so that a burst of polls loses none. They are
/// all written within 10 s. The rest are dropped.
const MAX_WAITING_REFRESHES: usize = 10 * REFRESHES_PER_SAVE;
/// A consumer whose refresh was dropped has its further polls at that position ignored for up to this
/// many saves. Comparing each of them with the index would be most of the cost of tracking.
const SAVES_BETWEEN_COMPARISONS: u32 = 10;
/// A record of this age has its time updated regardless of [`REFRESHES_PER_SAVE`].
const MAX_STALENESS: Duration = Duration::from_mins(15);
/// A stored time that is further in the future comes from a wrong clock, and does not protect its record.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(1);
/// The number of names that a tenant's JWTs and forward credentials may have together.
const MAX_NAMES_PER_TENANT: usize = 100;
pub const CONCURRENT_APPENDS: usize = 256;

/// What one save leaves for the next.
#[derive(Default)]
pub struct Saver {
    /// The observations to look at again, each batch with the time at which it is due.
    rechecks: VecDeque<(Instant, Vec<(RecordKey, Observation)>)>,
    /// Whether the last save failed. Only the first of a series of failures is logged.
    is_failing: bool,
}

pub async fn run(tracker: Arc<ConsumerTracker>) {
    loop {
        for _ in 0..SAVES_BETWEEN_COMPARISONS {
            tokio::time::sleep(SAVE_INTERVAL).await;
            tracker.saver.lock().await.save(&tracker).await;
        }
        tracker.pending.stop_ignoring();
    }
}

impl Saver {
    /// Saves what is pending. Whatever cannot be written now stays pending.
    pub async fn save(&mut self, tracker: &Arc<ConsumerTracker>) {
        if tracker.pending.is_empty() && self.due_rechecks() == 0 {
            return;
        }
        let result = self.try_save(tracker).await;
        if let Err(error) = &result {
            METRICS.save_failures.inc();
            if !self.is_failing {
                tracing::warn!("could not save the consumers' positions: {error}");
            }
        }
        self.is_failing = result.is_err();
    }

    /// Returns how many batches at the front of `rechecks` are due.
    fn due_rechecks(&self) -> usize {
        self.rechecks.iter().take_while(|(due, _)| *due <= Instant::now()).count()
    }

    async fn try_save(&mut self, tracker: &Arc<ConsumerTracker>) -> Result<(), BoxError> {
        let index = tracker.fresh_index().await.map_err(|problem| problem.detail().to_owned())?;
        let due: Vec<_> = self.rechecks.drain(..self.due_rechecks()).collect();
        let planner = Arc::clone(tracker);
        let planned = tokio::task::spawn_blocking(move || {
            let mut observations: Observations =
                due.into_iter().flat_map(|(_, batch)| batch).collect();
            observations.extend(planner.pending.take().into_iter().flatten());
            planner.with_assessor(&index, |assessor| plan(&planner, assessor, observations))
        });
        let Plan { writes, mut to_recheck } = planned.await.expect("planning does not panic")?;

        // After a failure the remaining chunks are not tried, because each could take many seconds to fail.
        let mut result = Ok(());
        for chunk in writes.chunks(CONCURRENT_APPENDS) {
            if result.is_ok() {
                let appends =
                    chunk.iter().map(|(key, seen)| tracker.append(key, Some(&seen.record)));
                result = try_join_all(appends).await.map(drop);
            }
            for (key, observation) in chunk.iter().cloned() {
                if result.is_err() {
                    tracker.pending.add(key, observation);
                } else if observation.origin != Origin::Recheck {
                    to_recheck.push((key, Observation { origin: Origin::Recheck, ..observation }));
                }
            }
        }
        if !to_recheck.is_empty() {
            self.rechecks.push_back((Instant::now() + RECHECK_DELAY, to_recheck));
        }
        Ok(result?)
    }
}

#[derive(Default)]
struct Plan {
    writes: Vec<(RecordKey, Observation)>,
    /// The verdicts that need no write now. A different and older one may be on its way from another
    /// gateway, as when a consumer reports a wrong copy there and its repair here.
    to_recheck: Vec<(RecordKey, Observation)>,
}

/// How an observation relates to the stored record of its key.
#[derive(Debug, PartialEq)]
enum Comparison {
    Outdated,
    /// Only the time is newer, by this much.
    Refresh(Duration),
    Changed,
}

fn compare(seen: &Observation, stored: Option<&ConsumerRecord>, now: Timestamp) -> Comparison {
    let Some(stored) = stored.filter(|stored| stored.time.since(now) < MAX_CLOCK_SKEW) else {
        return Comparison::Changed;
    };
    let is_same = match (&seen.record.state, &stored.state) {
        (State::Position(seen), State::Position(stored)) => seen.is_same_place(stored),
        (seen, stored) => seen == stored,
    };
    match seen.record.time.cmp(&stored.time) {
        Ordering::Less => Comparison::Outdated,
        Ordering::Equal if is_same || seen.origin == Origin::Recheck => Comparison::Outdated,
        Ordering::Greater if is_same => Comparison::Refresh(seen.record.time.since(stored.time)),
        _ => Comparison::Changed,
    }
}

/// Decides which observations to write, and completes their records.
fn plan(
    tracker: &ConsumerTracker,
    assessor: &Assessor,
    observations: Observations,
) -> Result<Plan, Error> {
    // With a short retention, a record must not expire while its consumer is polling.
    let max_staleness = MAX_STALENESS.min(tracker.retention / 4);
    let mut plan = Plan::default();
    let (mut due, mut refreshes) = (Vec::new(), Vec::new());
    for (key, mut seen) in limit_names(assessor, observations)? {
        // The state as the request left it, which the next lines can change.
        let observed = seen.record.state.clone();
        if let State::Position(position) = &mut seen.record.state {
            assessor.narrow_cursor(&key, position)?;
        }
        let stored = assessor.index.get(&key)?;
        if let Some(stored) = &stored {
            seen.keep_progress_of(stored);
        }
        match compare(&seen, stored.as_ref(), assessor.now) {
            Comparison::Outdated => {}
            Comparison::Refresh(staleness) if staleness < max_staleness => {
                refreshes.push((staleness, (key, seen, stored), observed));
            }
            Comparison::Refresh(_) | Comparison::Changed => due.push((key, seen, stored)),
        }
    }
    refreshes.sort_unstable_by_key(|(staleness, ..)| Reverse(*staleness));
    let mut refreshes = refreshes.into_iter();
    due.extend(refreshes.by_ref().take(REFRESHES_PER_SAVE).map(|(_, refresh, _)| refresh));
    for (_, (key, seen, _), _) in refreshes.by_ref().take(MAX_WAITING_REFRESHES) {
        tracker.pending.add(key, seen);
    }
    // A very short retention leaves no time for ignoring polls.
    let can_ignore = max_staleness > 2 * SAVES_BETWEEN_COMPARISONS * SAVE_INTERVAL;
    for (_, (key, seen, _), observed) in refreshes {
        if key.kind == Kind::Position && seen.origin == Origin::Read && can_ignore {
            tracker.pending.ignore_repeats(key, observed);
        } else if key.kind == Kind::Verdict && seen.origin != Origin::Recheck {
            plan.to_recheck.push((key, Observation { origin: Origin::Recheck, ..seen }));
        }
    }

    for (key, mut seen, stored) in due {
        match add_marks(assessor, &key, &mut seen.record, stored) {
            Ok(()) => plan.writes.push((key, seen)),
            Err(Error::Unsettled) => tracker.pending.add(key, seen),
            Err(error) => return Err(error),
        }
    }
    Ok(plan)
}

/// Gives a position its marks. If it has not moved, they continue from the stored ones.
fn add_marks(
    assessor: &Assessor,
    key: &RecordKey,
    record: &mut ConsumerRecord,
    stored: Option<ConsumerRecord>,
) -> Result<(), Error> {
    let State::Position(position) = &mut record.state else { return Ok(()) };
    let mut marked_at = record.time;
    if let Some(ConsumerRecord { time, state: State::Position(stored) }) = stored
        && stored.is_same_place(position)
    {
        (position.marks, marked_at) = (stored.marks, time);
    }
    assessor.update_marks(key, position, marked_at)
}

/// Removes the name from each new reader whose tenant already has [`MAX_NAMES_PER_TENANT`] names. An
/// identity provider may issue a new name with every token.
fn limit_names(assessor: &Assessor, observations: Observations) -> Result<Observations, Error> {
    let mut names: HashMap<Tenant, HashSet<String>> = HashMap::new();
    let mut limited = Observations::with_capacity_and_hasher(observations.len(), <_>::default());
    for (mut key, observation) in observations {
        if key.reader.has_name() && assessor.index.get(&key)?.is_none() {
            let known = match names.entry(key.reader.tenant.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(slot) => slot.insert(stored_names(assessor, &key.reader.tenant)?),
            };
            if known.len() < MAX_NAMES_PER_TENANT {
                known.insert(key.reader.key_id.clone());
            } else if !known.contains(&key.reader.key_id) {
                key.reader.key_id = key.reader.without_name().into();
            }
        }
        match limited.entry(key) {
            Entry::Occupied(mut other) => other.get_mut().merge(observation),
            Entry::Vacant(slot) => _ = slot.insert(observation),
        }
    }
    Ok(limited)
}

fn stored_names(assessor: &Assessor, tenant: &Tenant) -> Result<HashSet<String>, Error> {
    let (prefix, mut from) = (format!("{tenant}\0"), String::new());
    let mut names = HashSet::new();
    while let Some(reader) = assessor.index.next_reader(Readers::All, &prefix, &mut from)? {
        if reader.has_name() {
            names.insert(reader.key_id);
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::{super::pending::tests::position, *};

    #[test]
    fn a_consumer_observation_is_written_only_if_it_is_newer_than_the_stored_record() {
        use Comparison::{Changed, Outdated, Refresh};
        use Origin::{Read, Recheck};
        let stored = position(Read, 100_000, 5).record;
        for (seen, expected) in [
            (position(Read, 100_001, 4), Changed),
            (position(Read, 100_007, 5), Refresh(Duration::from_millis(7))),
            (position(Read, 99_999, 9), Outdated),
            (position(Read, 100_000, 9), Changed),
            // Another gateway's older record has replaced this one.
            (position(Recheck, 100_001, 9), Changed),
            (position(Recheck, 100_000, 9), Outdated),
        ] {
            assert_eq!(compare(&seen, Some(&stored), Timestamp(100_010)), expected, "{seen:?}");
        }
        // The stored record comes from a clock that was far ahead.
        assert_eq!(compare(&position(Read, 10, 9), Some(&stored), Timestamp(10)), Changed);
    }
}
