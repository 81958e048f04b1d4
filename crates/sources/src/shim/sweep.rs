//! Sweeps: listing a feed's objects at the provider, to fill it at first and then to find what
//! webhooks lost. A list can be stale or incomplete, so whatever differs is confirmed by a fetch.

use std::time::{Duration, Instant};

use anyhow::Result;
use scrollgate_log::format::Action;
use scrollgate_protocol::{Digest, Tenant, Timestamp};
use scrollgate_view::{FeedId, FeedState};
use serde::{Deserialize, Serialize};

use super::{Shift, Subject, api::Refused, retry_at};
use crate::{
    desk::{SCRATCH, Work},
    json::Owner,
};

const PLAN_EVERY: Duration = Duration::from_secs(1);
/// A sweep that fails this often in a row makes way for the other feeds'.
const PATIENCE: u32 = 5;
const STEP_ROWS: usize = 5_000;
const STEP_FETCHES: usize = 20;

/// The note `sweep/TYPE/TENANT`, which is a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    tenant: Tenant,
    kind: String,
    /// The feed's life that the rest is about: its incarnation, and when it was last emptied.
    life: (u32, u64),
    swept_at: Option<Timestamp>,
    /// Where the first sweep has come to. Later ones start again after a takeover.
    page: Option<Page>,
    failures: u32,
    retry_at: Timestamp,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Page {
    /// Counts the type's lists.
    list: usize,
    /// `None` for its first page.
    url: Option<String>,
}

fn plan_key(kind: &str, tenant: &Tenant) -> String {
    format!("sweep/{kind}/{tenant}")
}

fn life_of((id, state): &(FeedId, FeedState)) -> (u32, u64) {
    (id.incarnation, state.horizon.emptied_at)
}

fn set_loading(FeedId { feed, incarnation }: FeedId, loading: bool) -> (Tenant, Action) {
    (feed.tenant, Action::SetLoading(feed.collection, incarnation, loading))
}

/// Plans the first sweeps of a tenant that is new, and holds its feeds back until they end.
pub(super) fn adopt(shift: &Shift, tenant: &Tenant, work: &mut Work) -> Result<()> {
    for (name, kind) in &shift.shim.settings.types {
        let (key, feed) = (plan_key(name, tenant), shift.feed(tenant, kind)?);
        if shift.desk.recall::<Plan>(&key)?.is_none() {
            let (tenant, kind, life) = (tenant.clone(), name.clone(), life_of(&feed));
            work.note(
                key,
                Some(Plan {
                    tenant,
                    kind,
                    life,
                    swept_at: None,
                    page: None,
                    failures: 0,
                    retry_at: Timestamp(0),
                }),
            );
            work.commands.push(set_loading(feed.0, true));
        }
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Sweeper {
    sweep: Option<Sweep>,
    planned_at: Option<Instant>,
    /// Those that were due at the last look.
    due: Vec<String>,
}

struct Sweep {
    plan: Plan,
    stage: Stage,
    /// It has not seen the pages of an earlier owner, so it cannot tell what is missing from them.
    is_resumed: bool,
    failures: u32,
}

enum Stage {
    Listing(Page),
    /// Looking for objects that were not listed, from this hash of an id on.
    Confirming(u128),
    Done,
}

impl Sweeper {
    /// Says whether there was anything to do.
    pub fn step(&mut self, shift: &mut Shift) -> Result<bool> {
        let mut work = Work::default();
        let Some(sweep) = &mut self.sweep else {
            match self.due.pop() {
                Some(key) => self.sweep = Sweep::begin(shift, &key)?,
                None if self.planned_at.is_some_and(|at| at.elapsed() < PLAN_EVERY) => {}
                None => self.plan(shift, &mut work)?,
            }
            return shift.desk.commit(work).map(|()| false);
        };
        if Timestamp::now() < sweep.plan.retry_at {
            return Ok(false);
        }
        let has_ended = sweep.step(shift, &mut work)?;
        shift.desk.commit(work)?;
        self.sweep.take_if(|_| has_ended);
        Ok(true)
    }

    fn plan(&mut self, shift: &Shift, work: &mut Work) -> Result<()> {
        let (settings, now) = (&shift.shim.settings, Timestamp::now());
        self.planned_at = Some(Instant::now());
        let only = if let Owner::Always(tenant) = &settings.tenant { Some(tenant) } else { None };
        settings.tenants.iter().chain(only).try_for_each(|tenant| adopt(shift, tenant, work))?;
        for (key, plan) in shift.desk.list::<Plan>("sweep/", usize::MAX)? {
            let kind = settings
                .types
                .get(&plan.kind)
                .filter(|_| only.is_none_or(|only| *only == plan.tenant));
            let feed = kind.map(|kind| shift.feed(&plan.tenant, kind)).transpose()?;
            // An erased tenant is forgotten, until the settings or a webhook name it again.
            let Some(feed) =
                feed.filter(|feed| life_of(feed) == plan.life || feed.1.horizon.loading)
            else {
                work.note(key, None::<Plan>);
                continue;
            };
            let is_old =
                plan.swept_at.is_none_or(|at| now.since(at) >= settings.sweep_every.duration());
            if plan.retry_at <= now && (is_old || feed.1.horizon.loading) {
                self.due.push(key);
            }
        }
        Ok(())
    }
}

impl Sweep {
    fn begin(shift: &Shift, key: &str) -> Result<Option<Self>> {
        let Some(mut plan) = shift.desk.recall::<Plan>(key)? else { return Ok(None) };
        let life = life_of(&shift.feed(&plan.tenant, &shift.shim.settings.types[&plan.kind])?);
        let page = plan.page.take().filter(|_| plan.life == life);
        shift.desk.store.write(|txn| txn.delete_range(SCRATCH, &[0], &[0xff; 17]))?;
        Ok(Some(Self {
            plan: Plan { life, ..plan },
            is_resumed: page.is_some(),
            stage: Stage::Listing(page.unwrap_or_default()),
            failures: 0,
        }))
    }

    /// Says whether it has ended.
    fn step(&mut self, shift: &mut Shift, work: &mut Work) -> Result<bool> {
        let feed = shift.feed(&self.plan.tenant, &shift.shim.settings.types[&self.plan.kind])?;
        let (key, is_loading) =
            (plan_key(&self.plan.kind, &self.plan.tenant), feed.1.horizon.loading);
        if life_of(&feed) != self.plan.life {
            return Ok(true);
        }
        let next = match &self.stage {
            Stage::Listing(page) => self.list(shift, &feed, page, work)?,
            Stage::Confirming(hash) => Ok(self.confirm(shift, &feed, *hash, work)?),
            Stage::Done => {
                work.commands.extend(is_loading.then(|| set_loading(feed.0, false)));
                let swept_at = (!self.is_resumed).then(Timestamp::now);
                work.note(
                    key,
                    Some(Plan { swept_at, page: None, failures: 0, ..self.plan.clone() }),
                );
                return Ok(true);
            }
        };
        match next {
            Ok(stage) => (self.stage, self.failures, self.plan.failures) = (stage, 0, 0),
            Err(error) => {
                // The object that a page starts after may be gone.
                if error.is::<Refused>()
                    && let Stage::Listing(page) = &mut self.stage
                {
                    page.url = None;
                }
                self.plan.retry_at = retry_at(self.plan.failures);
                (self.failures, self.plan.failures, shift.failure) =
                    (self.failures + 1, self.plan.failures + 1, Some(error));
            }
        }
        let makes_way = self.failures > 0 && self.plan.failures >= PATIENCE;
        if is_loading || makes_way {
            let page = if let Stage::Listing(page) = &self.stage {
                Some(page.clone()).filter(|_| is_loading)
            } else {
                None
            };
            work.note(key, Some(Plan { page, ..self.plan.clone() }));
        }
        Ok(makes_way)
    }

    /// A fetch that fails is left to a mark, so that one object cannot keep the sweep from ending.
    fn check(shift: &mut Shift, is_loading: bool, subject: Subject, work: &mut Work) -> Result<()> {
        let is_marked = shift.dirty.contains(&subject);
        match shift.fetch(&subject, work)? {
            Ok(true) if !is_loading && !is_marked => shift.reporter.drifted(),
            Err(error) if !is_marked => shift.retry(subject, 0, error, work),
            _ => {}
        }
        Ok(())
    }

    /// The inner error is the provider's.
    fn list(
        &self,
        shift: &mut Shift,
        (feed, state): &(FeedId, FeedState),
        page: &Page,
        work: &mut Work,
    ) -> Result<Result<Stage>> {
        let (Plan { tenant, kind: name, .. }, shim) = (&self.plan, shift.shim);
        let kind = &shim.settings.types[name];
        if page.list >= kind.list.len() {
            return Ok(Ok(if self.is_resumed { Stage::Done } else { Stage::Confirming(0) }));
        }
        let (items, next) =
            match shift.desk.wait(shim.api.list(kind, tenant, page.list, page.url.as_deref()))? {
                Ok(listed) => listed,
                Err(error) => return Ok(Err(error)),
            };
        shift.desk.store.write(|txn| {
            items
                .iter()
                .try_for_each(|(id, _)| txn.put(SCRATCH, &Digest::of_id(id).0.to_be_bytes(), b""))
        })?;
        for (id, object) in items {
            let subject = Subject { tenant: tenant.clone(), kind: name.clone(), id };
            let Some(change) = shift.news(&subject, Some(&object), work)? else { continue };
            if state.horizon.loading && shift.stored(feed, &subject.id)?.is_none() {
                work.changes.push(change);
            } else {
                Self::check(shift, state.horizon.loading, subject, work)?;
            }
        }
        Ok(Ok(Stage::Listing(Page { list: page.list + usize::from(next.is_none()), url: next })))
    }

    fn confirm(
        &self,
        shift: &mut Shift,
        (_, state): &(FeedId, FeedState),
        from: u128,
        work: &mut Work,
    ) -> Result<Stage> {
        let (mut absent, mut next) = (Vec::new(), Stage::Done);
        shift.desk.tools.services.view.read(|snapshot| {
            for (object, count) in snapshot.objects(state, from..=u128::MAX)?.zip(0..) {
                let (hash, latest, id) = object?;
                if count == STEP_ROWS || absent.len() == STEP_FETCHES {
                    next = Stage::Confirming(hash);
                    break;
                }
                let is_listed = shift
                    .desk
                    .store
                    .read(|rows| rows.get(SCRATCH, &hash.to_be_bytes()).map(|it| it.is_some()))?;
                if !is_listed && latest.state.content.is_some() && !latest.is_void(&state.horizon) {
                    absent.extend(id.parse());
                }
            }
            Ok(())
        })?;
        for id in absent {
            let subject =
                Subject { tenant: self.plan.tenant.clone(), kind: self.plan.kind.clone(), id };
            Self::check(shift, state.horizon.loading, subject, work)?;
        }
        Ok(next)
    }
}
