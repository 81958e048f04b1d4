//! Fetches objects from the upstream service, compares them with the view, and turns the differences
//! into changes.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, anyhow};
use scrollgate_log::format::{CommandAction, QueuedChange, RejectRecord};
use scrollgate_protocol::{Feed, ObjectId, Tenant, Timestamp, body::Defaults, json::quote};
use scrollgate_view::{FeedId, FeedState, LatestChange};

use super::{
    api::{Fetched, UpstreamApi},
    github,
    guard::{GuardMemory, Trigger, Verdict},
    holds::Holds,
    scratch::IdSet,
    settings::{ObjectType, ShimSettings},
    signature::SignatureScheme,
    state::{
        DIRTY_PREFIX, DirtyMarker, FeedInstance, ObjectRef, SweepState, new_dirty_key,
        next_retry_time, sweep_key,
    },
    tenants::TenantSpellings,
    volatile,
};
use crate::{
    context::{SourceContext, SourceTransaction},
    json,
    status::StatusReporter,
};

/// The number of dirty markers that are loaded at once. It is also the highest lag that is reported.
const MAX_LOADED_MARKERS: usize = 10_000;
/// The number of dirty objects that are fetched for one transaction.
const MAX_DIRTY_FETCHES: usize = 20;
/// How often the fetch for a webhook is retried if the object is unavailable. A service may send the
/// webhook for a new object shortly before its API serves that object.
const MAX_UNAVAILABLE_RETRIES: u32 = 2;

/// A feed, and its state at the time when it was read from the view.
pub struct CurrentFeed {
    pub id: FeedId,
    pub state: FeedState,
    /// The type of the feed's objects, as a key of the `types` setting.
    pub type_name: String,
    /// The feed's [`sweep_key`], which also identifies it in the shim's memory.
    pub key: String,
}

impl CurrentFeed {
    pub fn instance(&self) -> FeedInstance {
        FeedInstance(self.id.incarnation, self.state.horizon.emptied_at)
    }

    pub fn object_ref(&self, id: ObjectId) -> ObjectRef {
        ObjectRef { tenant: self.id.feed.tenant.clone(), type_name: self.type_name.clone(), id }
    }

    pub fn is_loading(&self) -> bool {
        self.state.horizon.loading
    }

    /// Returns the command that starts or ends the feed's loading state.
    pub fn into_loading_command(self, loading: bool) -> (Tenant, CommandAction) {
        let FeedId { feed, incarnation } = self.id;
        (feed.tenant, CommandAction::SetLoading(feed.collection, incarnation, loading))
    }
}

/// The result of [`ShimWorker::fetch`] and [`ShimWorker::apply`].
pub enum FetchOutcome {
    /// The object differed from the feed, and a change was added to the transaction.
    Changed,
    /// The feed already had this state, or the object was invalid and a reject was added.
    NoChange,
    /// The service does not serve the object, which stays in the feed.
    Unavailable,
    /// The object differed from the feed, but the feed is held.
    Held,
    /// The request to the upstream service failed.
    Failed(anyhow::Error),
}

/// The in-memory state of a running shim. It is dropped when the part stops or returns an error.
pub struct ShimWorker<'a> {
    pub settings: &'a ShimSettings,
    pub api: &'a UpstreamApi,
    pub context: &'a mut SourceContext,
    pub reporter: &'a mut StatusReporter,
    /// The objects that had a dirty marker when the markers were last loaded.
    pub dirty_objects: HashSet<ObjectRef>,
    /// The error of the last failed request, until it is reported. That request will be retried.
    pub request_error: Option<anyhow::Error>,
    /// The error of each feed whose last step of a sweep failed, by the feed's key. The source stays
    /// `failing` while there is one, even if its other feeds work.
    pub sweep_errors: BTreeMap<String, String>,
    pub holds: Holds,
    pub guard: GuardMemory,
}

impl<'a> ShimWorker<'a> {
    pub fn new(
        settings: &'a ShimSettings,
        api: &'a UpstreamApi,
        context: &'a mut SourceContext,
        reporter: &'a mut StatusReporter,
    ) -> Result<Self> {
        Ok(Self {
            holds: Holds::load(context)?,
            settings,
            api,
            context,
            reporter,
            dirty_objects: HashSet::new(),
            request_error: None,
            sweep_errors: BTreeMap::new(),
            guard: GuardMemory::default(),
        })
    }

    /// Fetches up to [`MAX_DIRTY_FETCHES`] objects whose markers are due, and commits their changes
    /// together with the deletion of those markers. Returns whether any marker was due.
    pub fn fetch_dirty_objects(&mut self) -> Result<bool> {
        let markers = self.context.list_state::<DirtyMarker>(DIRTY_PREFIX, MAX_LOADED_MARKERS)?;
        self.dirty_objects = markers.iter().map(|(_, marker)| marker.object.clone()).collect();
        self.reporter.set_lag(markers.len() as u64);

        let now = Timestamp::now();
        let mut due = markers;
        due.retain(|(key, marker)| marker.is_due(key, now));
        if due.is_empty() {
            return Ok(false);
        }

        let announcing = due.iter().filter(|(_, marker)| marker.announces_delete);
        let announced: HashSet<_> = announcing.map(|(_, marker)| &marker.object).collect();
        let mut spellings = TenantSpellings::load(self.settings, self.context)?;
        let mut transaction = SourceTransaction::default();
        // All markers were loaded before the first fetch, so one fetch of an object covers all of
        // its markers.
        let mut handled = HashSet::new();
        for (key, DirtyMarker { object: named, failures, .. }) in &due {
            // The marker of a retry already names the resolved tenant.
            let tenants = match failures {
                0 => spellings.resolve(&named.tenant),
                _ => [named.tenant.clone()].into(),
            };
            let objects = tenants.into_iter().map(|tenant| ObjectRef { tenant, ..named.clone() });
            let objects: Vec<_> = objects.filter(|object| !handled.contains(object)).collect();
            if !objects.is_empty() && handled.len() >= MAX_DIRTY_FETCHES {
                break;
            }
            for object in objects {
                handled.insert(object.clone());
                let announces_delete = announced.contains(named);
                let marker = DirtyMarker { object, failures: *failures, announces_delete };
                self.fetch_dirty_object(marker, &mut transaction)?;
            }
            transaction.delete_state(key.clone());
        }
        self.context.commit(transaction)?;
        Ok(true)
    }

    fn fetch_dirty_object(
        &mut self,
        marker: DirtyMarker,
        transaction: &mut SourceTransaction,
    ) -> Result<()> {
        // If the type is no longer in the settings, the marker is only deleted.
        if !self.settings.types.contains_key(&marker.object.type_name) {
            return Ok(());
        }
        self.register_tenant(&marker.object.tenant, transaction)?;
        let trigger = Trigger::Webhook { announces_delete: marker.announces_delete };
        match self.fetch(&marker.object, trigger, transaction)? {
            FetchOutcome::Failed(error) => {
                self.request_error = Some(error);
                schedule_retry(marker, transaction);
            }
            FetchOutcome::Unavailable if marker.failures < MAX_UNAVAILABLE_RETRIES => {
                schedule_retry(marker, transaction);
            }
            _ => {}
        }
        Ok(())
    }

    /// Creates a [`SweepState`] for each of the tenant's feeds that has none, and sets those feeds
    /// to loading. The tenant then gets 503 for each of them until its first sweep has ended.
    pub fn register_tenant(
        &self,
        tenant: &Tenant,
        transaction: &mut SourceTransaction,
    ) -> Result<()> {
        for type_name in self.settings.types.keys() {
            let key = sweep_key(type_name, tenant);
            let feed = self.current_feed(tenant, type_name)?;
            if self.context.get_state::<SweepState>(&key)?.is_none() {
                let state = SweepState {
                    tenant: tenant.clone(),
                    type_name: type_name.clone(),
                    feed_instance: feed.instance(),
                    swept_at: None,
                    resume_at: None,
                    failures: 0,
                    retry_at: Timestamp(0),
                };
                transaction.put_state(key, state);
                transaction.commands.push(feed.into_loading_command(true));
            }
        }
        Ok(())
    }

    /// Sends the request for one object. The inner error is a failed request, and the outer one is a
    /// failure on this node.
    pub fn request(&self, object: &ObjectRef) -> Result<Result<Fetched>> {
        self.context.block_on(self.api.fetch(&self.settings.types[&object.type_name], object))
    }

    /// Fetches an object, and [applies](Self::apply) the answer.
    ///
    /// A failed request is returned as [`FetchOutcome::Failed`]. An `Err` is a failure on this node.
    pub fn fetch(
        &mut self,
        object: &ObjectRef,
        trigger: Trigger,
        transaction: &mut SourceTransaction,
    ) -> Result<FetchOutcome> {
        match self.request(object)? {
            Ok(fetched) => self.apply(object, fetched, trigger, transaction),
            Err(error) => Ok(FetchOutcome::Failed(error)),
        }
    }

    /// Adds a change to the transaction if the service's answer differs from the feed, and the guard
    /// allows the change.
    pub fn apply(
        &mut self,
        object: &ObjectRef,
        fetched: Fetched,
        trigger: Trigger,
        transaction: &mut SourceTransaction,
    ) -> Result<FetchOutcome> {
        let feed = self.current_feed(&object.tenant, &object.type_name)?;
        let (change, verdict) = match fetched {
            Fetched::Unavailable => {
                if self.latest_change(&feed.id, &object.id)?.is_some() {
                    let ids = std::slice::from_ref(&object.id);
                    IdSet::unavailable(&feed.key).insert(self.context, ids)?;
                }
                return Ok(FetchOutcome::Unavailable);
            }
            Fetched::Found(content) => {
                self.context.catch_up_with_settings()?;
                // A webhook may spell the id in another case. The lists use the object's spelling.
                let own_id = self.settings.types[&object.type_name].id.parse_scalar(&content).ok();
                let own_id = own_id.filter(|id: &ObjectId| id.eq_ignore_ascii_case(&object.id));
                let object = feed.object_ref(own_id.unwrap_or_else(|| object.id.clone()));
                let Some(change) =
                    self.change_if_different(&object, Some(&content), transaction)?
                else {
                    return Ok(FetchOutcome::NoChange);
                };
                (change, self.check_upsert(&feed, &object, &content, trigger, transaction)?)
            }
            Fetched::Absent(absence) => {
                let Some(change) = self.change_if_different(object, None, transaction)? else {
                    return Ok(FetchOutcome::NoChange);
                };
                let mut verdict =
                    self.check_absence(&feed, object, &absence, trigger, transaction)?;
                if matches!(verdict, Verdict::Allowed) && !absence.is_certain(trigger) {
                    // Access may have returned between the fetch and the guard's own requests.
                    match self.request(object)? {
                        Ok(Fetched::Absent(_)) => {}
                        Ok(fetched) => return self.apply(object, fetched, trigger, transaction),
                        Err(error) => return Ok(FetchOutcome::Failed(error)),
                    }
                }
                if matches!(verdict, Verdict::Allowed) {
                    verdict = self.check_delete_count(&feed, trigger, transaction)?;
                }
                (change, verdict)
            }
        };
        Ok(match verdict {
            Verdict::Allowed => {
                transaction.changes.push(change);
                FetchOutcome::Changed
            }
            Verdict::Held => FetchOutcome::Held,
            Verdict::Failed(error) => FetchOutcome::Failed(error),
        })
    }

    /// Returns the change that sets an object to `content`, or `None` if the feed already has that
    /// state. `content` is the object's JSON text, or `None` if the object has been deleted.
    ///
    /// If the object is invalid, for example too large or refused by a schema, this adds a reject to
    /// the transaction and returns `None`.
    pub fn change_if_different(
        &self,
        object: &ObjectRef,
        content: Option<&str>,
        transaction: &mut SourceTransaction,
    ) -> Result<Option<QueuedChange>> {
        let object_type = &self.settings.types[&object.type_name];
        let feed = self.current_feed(&object.tenant, &object.type_name)?.id;
        let error = match self.build_change(object_type, object, content) {
            Ok(queued) => {
                let latest = self.latest_change(&feed, &object.id)?;
                let stored_digest = latest.and_then(|latest| latest.state.digest());
                let digest_of =
                    |queued: &QueuedChange| queued.change.object.as_ref().map(|new| new.digest);
                if stored_digest == digest_of(&queued) {
                    return Ok(None);
                }
                let volatile = self.settings.volatile_fields(object_type);
                if let Some(content) = content.filter(|_| !volatile.is_empty())
                    && let Some(stored) = self.stored_object(&feed, &object.id)?
                {
                    let content = volatile::with_stored_values(content, &stored, &volatile);
                    let masked = self.build_change(object_type, object, Some(&content));
                    if masked.is_ok_and(|masked| stored_digest == digest_of(&masked)) {
                        return Ok(None);
                    }
                }
                match self.context.enforce_schema(&queued) {
                    Ok(()) => return Ok(Some(queued)),
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        let Feed { tenant, collection } = feed.feed;
        transaction.rejects.push(RejectRecord {
            tenant: Some(tenant),
            collection: Some(collection),
            object_id: Some(object.id.clone()),
            code: "source_skipped".into(),
            detail: format!("{}: {error:#}", self.context.name),
            ..RejectRecord::default()
        });
        Ok(None)
    }

    /// Builds an upsert of the selected fields of `content`, or a delete if there is no content. The
    /// intake validates it by the rules of `POST /ingest`.
    fn build_change(
        &self,
        object_type: &ObjectType,
        object: &ObjectRef,
        content: Option<&str>,
    ) -> Result<QueuedChange> {
        let operation = match content {
            Some(content) => {
                let mut fields = object_type.fields.select(content)?;
                // Keep this field even if it is not selected, or a pull request would look like an
                // issue.
                if self.settings.signature == SignatureScheme::Github
                    && let Some((name, value)) = json::parse_object(content)
                        .and_then(|mut all| all.swap_remove_entry(github::PULL_REQUEST_FIELD))
                    && value != "null"
                {
                    fields.insert(name, value);
                }
                format!(r#""object":{}"#, json::format_object(fields))
            }
            None => r#""operation":"delete""#.into(),
        };
        let defaults = Defaults {
            tenant: Some(object.tenant.clone()),
            collection: Some(object_type.collection.clone()),
            ..Defaults::default()
        };
        let body = format!(r#"{{"object_id":{},{operation}}}"#, quote(&object.id));
        let changes = self.context.resources.intake.parse_changes(body.as_bytes(), &defaults);
        Ok(changes.map_err(|detail| anyhow!(detail))?.remove(0))
    }

    /// Reads the tenant's feed for an object type from the view. Fails if the collection has been
    /// removed, or if the tenant's lane is not settled.
    pub fn current_feed(&self, tenant: &Tenant, type_name: &str) -> Result<CurrentFeed> {
        let services = &self.context.resources.services;
        let collection = &self.settings.types[type_name].collection;
        let incarnation = services
            .control
            .catalog()
            .get(collection)
            .map(|existing| existing.incarnation)
            .with_context(|| format!("the collection {collection} has been removed"))?;
        let id = FeedId {
            feed: Feed { tenant: tenant.clone(), collection: collection.clone() },
            incarnation,
        };
        // The feed is not checked for damage. Its writer rejects changes to a damaged feed, and an
        // error here would stop the shim for all other tenants too.
        let state = services.view.read(|snapshot| {
            snapshot.lane(snapshot.lane_of(tenant)).and(Ok(snapshot.feed_unchecked(&id)?))
        })?;
        Ok(CurrentFeed {
            id,
            state,
            type_name: type_name.into(),
            key: sweep_key(type_name, tenant),
        })
    }

    /// Returns the latest change to an object in the view, which may be a delete.
    pub fn latest_change(&self, feed: &FeedId, id: &str) -> Result<Option<LatestChange>> {
        let view = &self.context.resources.services.view;
        Ok(view.read(|snapshot| Ok(snapshot.latest(&snapshot.feed_unchecked(feed)?, id)?))?)
    }

    /// Returns the JSON text of a live object in the view. Every node has that text only for the
    /// types that the shim [reads back](ShimSettings::reads_back).
    pub fn stored_object(&self, feed: &FeedId, id: &str) -> Result<Option<String>> {
        let line = self.context.resources.services.view.read(|snapshot| {
            let state = snapshot.feed_unchecked(feed)?;
            let latest = snapshot.latest(&state, id)?;
            // A missing line is damage, which must not stop the shim for the other tenants.
            let line = latest.and_then(|latest| snapshot.line_of(&state, &latest).ok());
            Ok(line.map(|line| String::from_utf8_lossy(line).into_owned()))
        })?;
        Ok(line
            .and_then(|line| json::parse_object(&line)?.get("object").map(|&object| object.into())))
    }
}

/// Adds a dirty marker that is due after a backoff, for an object whose fetch has just failed.
pub fn schedule_retry(marker: DirtyMarker, transaction: &mut SourceTransaction) {
    let key = new_dirty_key(next_retry_time(marker.failures));
    transaction.put_state(key, DirtyMarker { failures: marker.failures + 1, ..marker });
}
