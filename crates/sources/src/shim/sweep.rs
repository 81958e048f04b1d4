//! One sweep: a pass over the upstream service's lists of one feed's objects.
//!
//! The first sweep fills the feed, and later ones find the changes that no webhook reported. A sweep
//! first reads every page, and compares each listed object with the feed. It then fetches the feed's
//! objects that were not listed, and counts those that are gone. It deletes them only afterwards, so
//! that a mass delete is held before any object is deleted.
//!
//! A list can be stale or incomplete, so each difference is confirmed by fetching the object. The
//! exception is a loading feed, which takes objects that it has never had directly from the list.

use anyhow::Result;
use scrollgate_protocol::{Digest, Feed, ObjectId, Timestamp};

use super::{
    api::{Evidence, Fetched, ListPage},
    guard::{Trigger, Verdict},
    paging::{Advance, ListShifted},
    reply::RequestRejected,
    scratch::IdSet,
    state::{DirtyMarker, ObjectRef, PageRef, PageStep, SweepState, next_retry_time},
    worker::{CurrentFeed, FetchOutcome, ShimWorker, schedule_retry},
};
use crate::context::SourceTransaction;

/// After this many consecutive failures, each further one ends the sweep, so that other feeds can be
/// swept. The feed is due again when its backoff has passed.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
/// The number of the feed's objects that one step scans for unlisted ones.
const MAX_SCANNED_PER_STEP: usize = 5_000;
/// The number of unlisted objects that one step fetches.
const MAX_FETCHES_PER_STEP: usize = 20;

/// A sweep in progress. It keeps the ids that it has listed in [`IdSet::seen`].
pub struct Sweep {
    state: SweepState,
    stage: SweepStage,
    /// Whether the sweep started at a saved page. The ids on the earlier pages are then unknown, so
    /// it cannot find unlisted objects. It skips those stages, and a full sweep follows.
    is_resumed: bool,
    /// The number of objects that the feed had when the sweep began.
    initial_count: u64,
    /// Whether a list has been read a second time, because objects appeared at its start.
    has_repeated_list: bool,
    /// How often an error has sent the sweep back to the first page of a list.
    restarts: u32,
}

#[derive(Clone)]
enum SweepStage {
    /// The next step reads this page.
    Listing(Box<PageRef>),
    /// The next step fetches unlisted objects, starting at this hash of an id. `missing` of the
    /// earlier ones were gone.
    CountingDeletes { from_hash: u128, missing: u64 },
    /// The next step fetches the objects that were gone again, and deletes them.
    Deleting { from_hash: u128 },
    /// The guard has blocked a change, so the next step ends the sweep as incomplete.
    Held,
    /// The next step records that the sweep has ended.
    Finishing,
}

impl Sweep {
    /// Starts or resumes the sweep whose [`SweepState`] has this key. Returns `None` if that state
    /// has been deleted.
    pub fn begin(worker: &mut ShimWorker, key: &str) -> Result<Option<Self>> {
        let Some(mut state) = worker.context.get_state::<SweepState>(key)? else { return Ok(None) };
        let feed = worker.current_feed(&state.tenant, &state.type_name)?;
        let feed_instance = feed.instance();
        let is_same_instance = state.feed_instance == feed_instance;
        let is_held = worker.holds.get(key).is_some();
        // Only a sweep from the first page can end a hold.
        let resume_at = state.resume_at.take().filter(|_| is_same_instance && !is_held);
        IdSet::seen().clear(worker.context)?;
        if !is_same_instance {
            worker.guard.forget_deletes(key);
        }
        if !is_held {
            worker.guard.forget_recognition(key);
        }
        worker.holds.sweep_began(key);
        Ok(Some(Self {
            state: SweepState { feed_instance, ..state },
            is_resumed: resume_at.is_some(),
            initial_count: feed.state.tally.count,
            has_repeated_list: false,
            restarts: 0,
            stage: SweepStage::Listing(resume_at.unwrap_or_default().into()),
        }))
    }

    pub fn is_waiting_to_retry(&self) -> bool {
        self.state.is_waiting_to_retry(Timestamp::now())
    }

    /// Performs one step of the current stage, and adds its results to the transaction. Returns
    /// whether the sweep has ended, because it is either complete or abandoned.
    pub fn step(
        &mut self,
        worker: &mut ShimWorker,
        transaction: &mut SourceTransaction,
    ) -> Result<bool> {
        let feed = worker.current_feed(&self.state.tenant, &self.state.type_name)?;
        let key = feed.key.clone();
        // The feed has lost its objects since the sweep began, so the progress is invalid.
        if feed.instance() != self.state.feed_instance {
            return Ok(true);
        }
        let sweep_every = worker.settings.sweep_every.duration();
        let next_stage = match self.stage.clone() {
            SweepStage::Listing(page) => self.compare_page(worker, &feed, &page, transaction)?,
            SweepStage::CountingDeletes { from_hash, missing } => {
                self.count_deletes(worker, &feed, from_hash, missing, transaction)?
            }
            SweepStage::Deleting { from_hash } => {
                Ok(delete_unlisted(worker, &feed, from_hash, transaction)?)
            }
            SweepStage::Held => {
                worker.holds.count_blocked(&key);
                worker.holds.sweep_ended(&key, sweep_every, transaction);
                return Ok(true);
            }
            SweepStage::Finishing => {
                if worker.holds.sweep_ended(&key, sweep_every, transaction) {
                    worker.guard.forget_deletes(&key);
                }
                // A hold that remains has dropped a change, so the feed is not complete yet.
                if worker.holds.get(&key).is_some() {
                    return Ok(true);
                }
                if feed.is_loading() {
                    transaction.commands.push(feed.into_loading_command(false));
                }
                let swept_at = (!self.is_resumed).then(Timestamp::now);
                let state =
                    SweepState { swept_at, resume_at: None, failures: 0, ..self.state.clone() };
                transaction.put_state(key, state);
                return Ok(true);
            }
        };
        match next_stage {
            Ok(stage) => {
                self.stage = stage;
                self.state.failures = 0;
                worker.sweep_errors.remove(&key);
            }
            Err(error) => {
                // A page's URL can become invalid, for example when the object that the page starts
                // after is deleted. Read the list again from its first page.
                if (error.is::<RequestRejected>() || error.is::<ListShifted>())
                    && let SweepStage::Listing(page) = &mut self.stage
                {
                    **page = PageRef::first_of(page.list_index);
                    // The pages that succeed in between reset `failures`. Without this count, a list
                    // that always fails on a later page would keep all other feeds from being swept.
                    self.state.failures = self.state.failures.max(self.restarts);
                    self.restarts += 1;
                }
                self.state.retry_at = next_retry_time(self.state.failures);
                self.state.failures += 1;
                worker.sweep_errors.insert(key.clone(), format!("{error:#}"));
                worker.request_error = Some(error);
            }
        }

        // Progress is saved only for a loading feed, so that a routine sweep writes nothing for
        // pages without differences. An abandoned sweep must still save its backoff.
        let is_abandoned = self.state.failures >= MAX_CONSECUTIVE_FAILURES;
        if feed.is_loading() || is_abandoned {
            let resume_at = match &self.stage {
                SweepStage::Listing(page) if feed.is_loading() => Some((**page).clone()),
                _ => None,
            };
            transaction.put_state(key, SweepState { resume_at, ..self.state.clone() });
        }
        Ok(is_abandoned)
    }

    /// Reads one page, compares its objects with the feed, and returns the next stage.
    ///
    /// The inner error is a failed request, which is retried. The outer error is a failure on
    /// this node.
    fn compare_page(
        &mut self,
        worker: &mut ShimWorker,
        feed: &CurrentFeed,
        page: &PageRef,
        transaction: &mut SourceTransaction,
    ) -> Result<Result<SweepStage>> {
        let object_type = &worker.settings.types[&self.state.type_name];
        // An object can move to a list that has already been read, as a price does when it is
        // activated. A loading feed must be complete, so it reads all lists but the last one twice.
        let list_count = object_type.list.len();
        if page.list_index >= if feed.is_loading() { 2 * list_count - 1 } else { list_count } {
            return Ok(Ok(if self.is_resumed {
                SweepStage::Finishing
            } else if worker.holds.confirmed(&feed.key, worker.context)?.is_some() {
                SweepStage::Deleting { from_hash: 0 }
            } else {
                SweepStage::CountingDeletes { from_hash: 0, missing: 0 }
            }));
        }
        let request = worker.api.list(object_type, &self.state.tenant, page);
        let ListPage { mut objects, next_url } = match worker.context.block_on(request)? {
            Ok(listed) => listed,
            Err(error) => return Ok(Err(error)),
        };
        worker.context.catch_up_with_settings()?;
        let ids_of = |objects: &[(ObjectId, String)]| -> Vec<_> {
            objects.iter().map(|(id, _)| id.clone()).collect()
        };
        let Advance { mut next, departed } =
            match page.advance(worker.settings.paging, &ids_of(&objects), next_url) {
                Ok(advance) => advance,
                Err(error) => {
                    let Feed { tenant, collection } = &feed.id.feed;
                    return Ok(Err(error.context(format!("listing {collection} of {tenant}"))));
                }
            };
        objects.retain(|(_, content)| !object_type.excludes(content));
        let ids = ids_of(&objects);
        // An insert at the start of the list can hide the shift that a delete has caused. The list
        // is repeated only once, so that the sweep of a busy list still ends.
        if matches!(page.step, PageStep::RereadFirst)
            && !self.has_repeated_list
            && !self.is_resumed
            && let Some(first) = ids.first()
            && !IdSet::seen().contains(worker.context, Digest::of_id(first).0)?
        {
            self.has_repeated_list = true;
            next = Some(PageRef::first_of(page.list_index));
        }
        IdSet::seen().remove(worker.context, &departed)?;
        IdSet::seen().insert(worker.context, &ids)?;
        if object_type.gone_statuses.is_empty() {
            IdSet::unavailable(&feed.key).remove(worker.context, &ids)?;
        }
        // A listed object that the feed already has saves the guard its own requests.
        for (id, content) in &objects {
            if worker.has_object(feed, id, content)? {
                worker.guard.set_recognised(&feed.key);
                break;
            }
        }

        for (id, content) in objects {
            let object = feed.object_ref(id);
            let Some(change) = worker.change_if_different(&object, Some(&content), transaction)?
            else {
                continue;
            };
            if feed.is_loading() && worker.latest_change(&feed.id, &object.id)?.is_none() {
                // There is no newer state that the list could overwrite, so no fetch is needed.
                match worker.check_upsert(feed, &object, &content, Trigger::Sweep, transaction)? {
                    Verdict::Allowed => transaction.changes.push(change),
                    Verdict::Held => return Ok(Ok(SweepStage::Held)),
                    Verdict::Failed(error) => return Ok(Err(error)),
                }
                continue;
            }
            let answer = worker.request(&object)?.map(|fetched| match fetched {
                // The list is the only source of this object's state.
                Fetched::Unavailable => Fetched::Found(content),
                fetched => fetched,
            });
            if !apply_answer(worker, feed, object, answer, transaction)? {
                return Ok(Ok(SweepStage::Held));
            }
        }
        let next = next.unwrap_or_else(|| PageRef::first_of(page.list_index + 1));
        Ok(Ok(SweepStage::Listing(next.into())))
    }

    /// Fetches some unlisted objects, counts those that are gone, and returns the next stage. The two
    /// errors are as in [`Self::compare_page`].
    fn count_deletes(
        &self,
        worker: &mut ShimWorker,
        feed: &CurrentFeed,
        from_hash: u128,
        mut missing: u64,
        transaction: &mut SourceTransaction,
    ) -> Result<Result<SweepStage>> {
        // The objects that this sweep has added must not raise the limit.
        let sweep_limit = if feed.is_loading() {
            u64::MAX
        } else {
            worker.settings.delete_limit(self.initial_count)
        };
        let is_over_limit = |worker: &mut ShimWorker, missing: u64| {
            missing > 0 && missing > worker.delete_allowance(feed).min(sweep_limit)
        };
        let (unlisted, next_hash) = find_unlisted(worker, feed, from_hash)?;
        for id in unlisted {
            // Above the limit, the count is only for the operator, and is not worth more requests.
            if is_over_limit(worker, missing) {
                missing += 1;
                continue;
            }
            let object = feed.object_ref(id);
            match worker.request(&object)? {
                Ok(Fetched::Absent(absence)) => {
                    // Check for lost access first, because that is the more useful cause to report.
                    if missing == 0 || absence.evidence == Evidence::Contradicted {
                        let trigger = Trigger::Sweep;
                        match worker.check_absence(feed, &object, &absence, trigger, transaction)? {
                            Verdict::Allowed => {}
                            Verdict::Held => return Ok(Ok(SweepStage::Held)),
                            Verdict::Failed(error) => return Ok(Err(error)),
                        }
                    }
                    missing += 1;
                }
                answer => {
                    IdSet::seen().insert(worker.context, std::slice::from_ref(&object.id))?;
                    if !apply_answer(worker, feed, object, answer, transaction)? {
                        return Ok(Ok(SweepStage::Held));
                    }
                }
            }
        }
        Ok(Ok(match next_hash {
            Some(from_hash) => SweepStage::CountingDeletes { from_hash, missing },
            None if missing == 0 => SweepStage::Finishing,
            None if is_over_limit(worker, missing) => {
                worker.hold_as_mass_delete(feed, missing, transaction);
                SweepStage::Held
            }
            None => SweepStage::Deleting { from_hash: 0 },
        }))
    }
}

/// Fetches some unlisted objects, deletes those that are gone, and returns the next stage. An answer
/// from the count cannot be used, because the object may have been created again since.
fn delete_unlisted(
    worker: &mut ShimWorker,
    feed: &CurrentFeed,
    from_hash: u128,
    transaction: &mut SourceTransaction,
) -> Result<SweepStage> {
    let (unlisted, next_hash) = find_unlisted(worker, feed, from_hash)?;
    for id in unlisted {
        let object = feed.object_ref(id);
        let answer = worker.request(&object)?;
        if !apply_answer(worker, feed, object, answer, transaction)? {
            return Ok(SweepStage::Held);
        }
    }
    Ok(next_hash.map_or(SweepStage::Finishing, |from_hash| SweepStage::Deleting { from_hash }))
}

/// Scans some of the feed's live objects for those that the sweep has not seen. Returns them, and the
/// hash at which to continue.
fn find_unlisted(
    worker: &ShimWorker,
    feed: &CurrentFeed,
    from_hash: u128,
) -> Result<(Vec<ObjectId>, Option<u128>)> {
    let context = &*worker.context;
    let (seen, unavailable) = (IdSet::seen(), IdSet::unavailable(&feed.key));
    Ok(context.resources.services.view.read(|snapshot| {
        // The view may have rebuilt the feed since `feed.state` was read, which moves its rows.
        let state = snapshot.feed(&feed.id)?;
        let mut unlisted = Vec::new();
        for (scanned, object) in snapshot.objects(&state, from_hash..=u128::MAX)?.enumerate() {
            let (hash, latest, id) = object?;
            if scanned == MAX_SCANNED_PER_STEP || unlisted.len() == MAX_FETCHES_PER_STEP {
                return Ok((unlisted, Some(hash)));
            }
            let is_live =
                latest.state.content.is_some() && !latest.is_behind_horizon(&state.horizon);
            if is_live && !seen.contains(context, hash)? && !unavailable.contains(context, hash)? {
                unlisted.extend(id.parse::<ObjectId>().ok());
            }
        }
        Ok((unlisted, None))
    })?)
}

/// Applies the answer for an object on which the list and the feed disagree. Returns false if the
/// guard has blocked the change.
///
/// The change counts as drift unless the feed is loading or the object is already marked dirty. A
/// failed fetch is retried through a dirty marker, so that one object cannot keep the sweep from
/// ending.
fn apply_answer(
    worker: &mut ShimWorker,
    feed: &CurrentFeed,
    object: ObjectRef,
    answer: Result<Fetched>,
    transaction: &mut SourceTransaction,
) -> Result<bool> {
    let is_dirty = worker.dirty_objects.contains(&object);
    let outcome = match answer {
        Ok(fetched) => worker.apply(&object, fetched, Trigger::Sweep, transaction)?,
        Err(error) => FetchOutcome::Failed(error),
    };
    match outcome {
        FetchOutcome::Changed if !feed.is_loading() && !is_dirty => worker.reporter.count_drift(),
        FetchOutcome::Failed(error) if !is_dirty => {
            worker.request_error = Some(error);
            schedule_retry(
                DirtyMarker { object, failures: 0, announces_delete: false },
                transaction,
            );
        }
        FetchOutcome::Held => return Ok(false),
        _ => {}
    }
    Ok(true)
}
