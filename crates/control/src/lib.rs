//! Collections, keys and hint endpoints. They are stored as records in the control topic, and every
//! node keeps a copy of them in memory.
//!
//! # Main types
//!
//! - [`Control`] answers lookups from the local copy, and makes changes by appending records.
//! - [`Catalog`] is a snapshot of all [`Collection`]s.
//! - [`Projection`] selects a part of a collection's objects, and [`Projector`] applies it.
//! - [`Visibility`] decides which collections a credential sees.
//! - [`Key`] is a credential that was issued to a tenant. [`Grant`] describes what a key, or any
//!   other credential, may read.
//! - [`PartnerKey`] is a key for a list of tenants.
//! - [`PortalToken`] is a short-lived credential for the portal. It is signed, and not stored.
//! - [`Endpoint`] is a URL to which a tenant's hints are sent.
//! - [`WriteLimit`] is a lagging gateway's request to slow bulk writes down.
//! - [`Lineage`] describes the deployments that the data was imported from.
//! - [`backup`] has the formats of an export.
//!
//! # Threads
//!
//! [`Control::start`] spawns one thread, which reads the topic and is the only writer of the local
//! copy. Even this node's own changes reach the copy through the topic. One task checks the copy
//! again whenever it is not known to be complete.
//!
//! # Invariants
//!
//! - Any node may append to the topic, and Kafka has no compare-and-set. The records are therefore
//!   designed to be safe in any order: a late record can never undo a key's revocation or a
//!   collection's removal.
//! - [`Control::collection`], [`Control::authenticate`] and [`Control::revoke_key`] catch up with the
//!   topic before they report that something does not exist. The methods that are not `async` read
//!   the local copy as it is, and it may lag.
//! - A change to a collection's settings applies only if it was computed from the latest ones.
//! - If records are missing from the topic, every method that catches up fails and says so. A node
//!   never answers as if the missing keys and collections had never existed (see `deployment.rs`).
//! - A key's secret is never stored. Only its hash is.

pub mod backup;
mod collection;
mod copy;
mod deployment;
mod endpoint;
mod error;
mod grant;
mod key;
mod lineage;
mod loading;
mod moves;
mod partner;
mod portal;
mod projection;
mod schema;
mod state;
mod write_limit;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::RwLock;
use scrollgate_log::{Log, NotCaughtUp, Record, Topic, TopicTailer};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp, limits};
use scrollgate_runtime::{CoalescingQueue, TaskGroup};
use secrecy::SecretString;
use tokio::sync::Mutex;

pub use collection::{
    Catalog, Collection, CollectionSettings, SharedCatalog, ShorteningPolicy, SourceClaim,
};
use copy::{ControlCopy, ControlSink};
pub use deployment::LossPolicy;
pub use endpoint::{Endpoint, EndpointId, EndpointOptions, HintBody};
pub use error::Error;
pub use grant::{CollectionScope, Grant, PrivateAccess};
pub use key::{ActiveKey, Key, KeyOptions};
pub use lineage::{AncestorLane, Lineage};
pub use loading::LoadingMark;
pub use moves::{ImportPhase, ImportStatus, is_exported_change, register_backup_metrics};
pub use partner::{PartnerKey, is_partner_id};
pub use portal::{PortalOptions, PortalSession, PortalToken};
pub use projection::{Projection, ProjectionName, Projector, StoredProjection, Visibility};
pub use schema::SchemaMode;
pub use scrollgate_schema::{MAX_SCHEMA_BYTES, Schema, Violation};
use state::{ControlRecord, ControlState, key_record_key};
pub use write_limit::WriteLimit;

/// How often a change of settings is attempted while other nodes change the same collection.
const MAX_PUT_ATTEMPTS: usize = 20;

/// Generates the id of a key or an endpoint, and returns it with its creation time.
///
/// After the prefix come the time in milliseconds and 48 random bits, each as 12 hexadecimal digits.
/// The time comes first so that ids sort by age.
fn new_id(prefix: &str) -> (String, Timestamp) {
    let now = Timestamp::now();
    (format!("{prefix}_{:012x}{:012x}", now.0, rand::random::<u64>() >> 16), now)
}

/// A node's access to the control topic, and its local copy of the topic's contents.
pub struct Control {
    log: Arc<dyn Log>,
    copy: Arc<RwLock<ControlCopy>>,
    new_endpoints: Arc<CoalescingQueue<EndpointId>>,
    tailer: TopicTailer,
    /// Serialises this process's changes to collections, because a change reads the old settings
    /// before it writes the new ones.
    collection_change_lock: Mutex<()>,
    /// See [`Self::expect_import`].
    expects_import: AtomicBool,
}

impl Control {
    /// Starts to read the control topic. The local copy is not used until [`Self::check_copy`] has
    /// found it complete.
    pub fn start(log: &Arc<dyn Log>, tasks: &TaskGroup) -> scrollgate_log::Result<Arc<Self>> {
        let copy = Arc::default();
        let new_endpoints = Arc::default();
        let sink =
            ControlSink { copy: Arc::clone(&copy), new_endpoints: Arc::clone(&new_endpoints) };
        let tailer =
            TopicTailer::start("control", log, [(Topic::Control.partition(0), 0)], sink, tasks)?;
        let control = Arc::new(Self {
            log: Arc::clone(log),
            copy,
            new_endpoints,
            tailer,
            collection_change_lock: Mutex::default(),
            expects_import: AtomicBool::new(false),
        });
        tasks.spawn("control check", Arc::clone(&control).keep_checking());
        Ok(control)
    }

    /// Fails, and gives the reason, unless the local copy is known to lack no records.
    pub fn check_complete(&self) -> Result<(), NotCaughtUp> {
        self.copy.read().trusted().map(drop)
    }

    /// Waits until the local copy has every change that was acknowledged before this call. Fails
    /// after 5 s, or if records are missing from the topic.
    pub async fn catch_up(&self) -> Result<(), NotCaughtUp> {
        self.tailer.catch_up().await?;
        self.check_complete()
    }

    /// Runs `lookup` on the local copy. If it finds nothing, catches up and runs it again, because
    /// another node may just have created the item.
    async fn find<T>(
        &self,
        lookup: impl Fn(&ControlState) -> Option<T>,
    ) -> Result<Option<T>, NotCaughtUp> {
        if let Some(found) = lookup(self.copy.read().trusted()?) {
            return Ok(Some(found));
        }
        self.catch_up().await?;
        Ok(lookup(self.copy.read().trusted()?))
    }

    /// Appends a record to the control topic, and tries to wait until the local copy has it.
    async fn append(&self, record: Record) -> Result<(), Error> {
        self.check_complete()?;
        self.append_unchecked(record).await?;
        // The record is durable, so the change has succeeded even if this wait fails. The wait only
        // prevents the next request to this node from seeing the older state.
        let _ = self.catch_up().await;
        Ok(())
    }
}

/// Collections.
impl Control {
    /// Returns the catalog in the local copy, without catching up.
    pub fn catalog(&self) -> SharedCatalog {
        Arc::clone(&self.copy.read().state.collections)
    }

    /// Does the same as [`Self::catalog`], but fails if the copy may lack records.
    pub fn complete_catalog(&self) -> Result<SharedCatalog, NotCaughtUp> {
        Ok(Arc::clone(&self.copy.read().trusted()?.collections))
    }

    /// Looks up a live collection. Catches up before it returns `None`.
    pub async fn collection(&self, name: &str) -> Result<Option<Arc<Collection>>, NotCaughtUp> {
        self.find(|state| state.collections.get(name).cloned()).await
    }

    /// Creates the collection and its topic, or changes the settings that `settings` specifies. If
    /// another node changes the collection at the same time, both changes take effect.
    pub async fn put_collection(
        &self,
        name: &CollectionName,
        settings: CollectionSettings,
        shortening: ShorteningPolicy,
    ) -> Result<Collection, Error> {
        if settings.has_schema_settings() {
            self.require_level(2).await?;
        }
        if let Some(schema) = settings.new_schema().cloned() {
            // Compile before any lock is taken, because a large schema takes a while.
            let compiled = tokio::task::spawn_blocking(move || schema.compile()).await;
            compiled.expect("compiling a schema does not panic").map_err(Error::Invalid)?;
        }
        if settings.restricts_readers() {
            self.require_level(2).await?;
        }
        let _guard = self.collection_change_lock.lock().await;
        let is_new = !self.catalog().contains_key(name);
        let mut has_lost_race = false;
        for _ in 0..MAX_PUT_ATTEMPTS {
            self.catch_up().await?;
            let (record, result) = self.plan_change(name, settings.clone(), shortening)?;
            let is_unchanged = self.catalog().get(name).map(Arc::as_ref) == result.as_ref().ok();
            if let Ok(new) = &result {
                // Lengthen the topic's history before writing the record, and shorten it only
                // afterwards. The topic then never keeps less history than the settings state.
                self.log.ensure_history(name, new.history.duration()).await?;
            }
            // After a lost race, write a record in any case, to supersede the one that was ignored.
            let needs_record = has_lost_race || (result.is_ok() && !is_unchanged);
            let Some(record) = record.filter(|_| needs_record) else { return result };
            let offset = self.append_unchecked(record).await?;
            self.catch_up().await?;
            has_lost_race = self.copy.read().state.collection_offsets.get(name) != Some(&offset);
            if !has_lost_race {
                let new = result?;
                // A change of other settings must leave the topic alone, because another node may be
                // lengthening its history at this moment.
                if settings.history.is_some() || is_new {
                    self.log.set_history(name, new.history.duration()).await?;
                }
                return Ok(new);
            }
        }
        Err(Error::Contended)
    }

    /// Applies `settings` to the local copy of a collection. Returns the result, and the conditional
    /// record that stores it. If the settings are refused, the record repeats the current ones.
    fn plan_change(
        &self,
        name: &CollectionName,
        settings: CollectionSettings,
        shortening: ShorteningPolicy,
    ) -> Result<(Option<Record>, Result<Collection, Error>), NotCaughtUp> {
        let copy = self.copy.read();
        let state = copy.trusted()?;
        let old = state.collections.get(name).map(Arc::as_ref);
        let limit = limits::COLLECTIONS;
        let result = if old.is_none() && state.collections.len() >= limit {
            Err(Error::Invalid(format!("the limit of {limit} collections is reached")))
        } else {
            settings.apply(name, &state.collections, shortening)
        };
        let stored = result.as_ref().ok().or(old).cloned();
        Ok((
            stored.map(|collection| state.replace_settings(collection).to_record(state.level())),
            result,
        ))
    }

    /// Removes a collection. The lane writers empty its feeds afterwards, in the background.
    pub async fn remove_collection(&self, collection: &Collection) -> Result<(), Error> {
        let _guard = self.collection_change_lock.lock().await;
        let Collection { name, incarnation, .. } = collection;
        // The settings may have changed since the caller looked them up.
        let catalog = self.catalog();
        let current = catalog.settings(name, *incarnation).unwrap_or(collection);
        let removal = ControlRecord::Removal {
            name: name.clone(),
            incarnation: *incarnation,
            last_settings: current.last_settings().map(Arc::new),
        };
        self.append(removal.to_record()).await?;
        // Without a history, compaction can remove the records as soon as they have tombstones.
        if let Err(error) = self.log.set_history(name, Duration::ZERO).await {
            tracing::warn!(
                %error,
                "could not shorten the history of the removed collection's topic; its records \
                 remain until they are older than that history"
            );
        }
        Ok(())
    }
}

/// Keys.
impl Control {
    /// Creates a key, and returns it with its secret. The secret is not stored, so it cannot be
    /// retrieved later.
    pub async fn issue_key(
        &self,
        tenant: Tenant,
        options: KeyOptions,
    ) -> Result<(Key, SecretString), Error> {
        self.require_level(options.format_level()).await?;
        let (key, secret) = Key::generate(tenant, options).map_err(Error::Invalid)?;
        self.append(ControlRecord::Key(key.clone()).to_record()).await?;
        Ok((key, secret))
    }

    /// Adds a key from an export. If the key has been revoked in this deployment, it stays revoked.
    pub async fn import_key(&self, key: Key) -> Result<(), Error> {
        self.require_level(key.options.format_level()).await?;
        self.append(ControlRecord::Key(key).to_record()).await
    }

    /// Returns the key that has this secret, or `None` if it is unknown, expired or revoked.
    pub async fn authenticate(&self, secret: &str) -> Result<Option<Arc<ActiveKey>>, NotCaughtUp> {
        let hash = key::hash_secret(secret);
        let lookup = |state: &ControlState| {
            state.keys_by_hash.get(&hash).or_else(|| state.partners.with_hash(&hash)).cloned()
        };
        let key = self.find(lookup).await?;
        Ok(key.filter(|key| key.grant.is_valid()))
    }

    /// Catches up, and returns the tenant's keys that are not revoked, oldest first. Expired keys
    /// are included.
    pub async fn keys(&self, tenant: &Tenant) -> Result<Vec<Arc<ActiveKey>>, NotCaughtUp> {
        self.catch_up().await?;
        let state = &self.copy.read().state;
        Ok(state.keys.get(tenant).into_iter().flat_map(|keys| keys.values().cloned()).collect())
    }

    /// Returns what a key or a partner key may read of the tenant, or `None` if it is unknown, expired or
    /// revoked. Does not catch up.
    pub fn valid_grant(&self, tenant: &Tenant, id: &str) -> Option<Arc<Grant>> {
        let state = &self.copy.read().state;
        let grant = match state.keys.get(tenant).and_then(|keys| keys.get(id)) {
            Some(active) => Arc::clone(&active.grant),
            None => state.partners.grant(id, tenant)?.into(),
        };
        grant.is_valid().then_some(grant)
    }

    /// Returns the keys of all tenants that are not revoked, without catching up.
    pub fn all_keys(&self) -> Vec<Arc<ActiveKey>> {
        self.copy.read().state.keys_by_hash.values().cloned().collect()
    }

    /// Revokes a key. Returns `false` if the tenant never had a key with this id, and `true`
    /// otherwise, even if the key was already revoked.
    pub async fn revoke_key(&self, tenant: &Tenant, id: &str) -> Result<bool, Error> {
        let found = self.find(|state| state.ever_had_key(tenant, id).then_some(())).await?;
        if found.is_none() {
            return Ok(false);
        }
        let revocation = ControlRecord::Revocation { tenant: tenant.clone(), id: id.into() };
        self.append(revocation.to_record()).await?;
        Ok(true)
    }

    /// Ends the tenant's portal tokens, revokes its keys and removes its endpoints. It also writes tombstones for the records
    /// of its endpoints and of all keys that it ever had, so that compaction deletes them and the keys'
    /// labels. The revocations remain.
    pub async fn erase_tenant(&self, tenant: &Tenant) -> Result<(), Error> {
        self.record_erasure(tenant).await?;
        for active in self.keys(tenant).await? {
            self.revoke_key(tenant, &active.key.id).await?;
        }
        self.catch_up().await?;
        let revoked = self.copy.read().state.revoked_key_ids(tenant);
        for id in revoked {
            self.append_unchecked(Record::tombstone(key_record_key(&id))).await?;
        }
        for endpoint in self.all_endpoints(|owner| owner == tenant) {
            self.remove_endpoint(&endpoint.endpoint_id()).await?;
        }
        Ok(())
    }
}

/// Hint endpoints. An endpoint is *live* unless the key that created it is revoked or has expired.
impl Control {
    /// Creates an endpoint, unless the tenant already has the maximum number of live endpoints.
    pub async fn add_endpoint(
        &self,
        tenant: Tenant,
        secret: String,
        options: EndpointOptions,
    ) -> Result<Endpoint, Error> {
        self.require_level(options.format_level()).await?;
        let limit = limits::HINT_ENDPOINTS;
        let too_many = || {
            Error::Invalid(format!(
                "the limit of {limit} hint endpoints is reached; remove one first"
            ))
        };
        self.catch_up().await?;
        let (id, created_at) = new_id("hint");
        let endpoint = Endpoint { id, tenant, created_at, secret, options };
        // A partner's endpoints count separately, so that they cannot use up the tenant's own.
        let counted = || {
            let all = self.endpoints(&endpoint.tenant).into_iter();
            all.filter(|other| other.partner() == endpoint.partner())
        };
        if counted().count() >= limit {
            return Err(too_many());
        }
        self.append(ControlRecord::Endpoint(endpoint.clone()).to_record()).await?;
        // Concurrent requests can all pass the check above. The order of their records in the log
        // determines which of them are within the limit, and the others remove their endpoint again.
        let index = counted().position(|other| other.id == endpoint.id);
        if index.is_some_and(|index| index >= limit) {
            self.remove_endpoint(&endpoint.endpoint_id()).await?;
            return Err(too_many());
        }
        Ok(endpoint)
    }

    /// Adds an endpoint from an export, without checking the limit on endpoints.
    pub async fn import_endpoint(&self, endpoint: Endpoint) -> Result<(), Error> {
        self.require_level(endpoint.options.format_level()).await?;
        self.append(ControlRecord::Endpoint(endpoint).to_record()).await
    }

    /// Removes an endpoint by writing a tombstone.
    ///
    /// A permanent record, as for a revocation, would let tenants grow the topic without limit by
    /// adding and removing endpoints. A tombstone is safe here because it cannot overtake the
    /// endpoint's only record: nobody knows the id until that record is in the log.
    pub async fn remove_endpoint(&self, id: &EndpointId) -> Result<(), Error> {
        self.append(Record::tombstone(id.to_record_key())).await
    }

    /// Returns the tenant's live endpoints, oldest first, without catching up.
    pub fn endpoints(&self, tenant: &Tenant) -> Vec<Arc<Endpoint>> {
        let state = &self.copy.read().state;
        let all = state.endpoints.get(tenant).into_iter().flatten();
        all.filter(|endpoint| state.is_endpoint_live(endpoint)).cloned().collect()
    }

    /// Looks up one of [`Self::hint_recipients`], without catching up.
    pub fn endpoint(&self, EndpointId { tenant, id }: &EndpointId) -> Option<Arc<Endpoint>> {
        self.hint_recipients(tenant).into_iter().find(|endpoint| endpoint.id == *id)
    }

    /// Returns the endpoints, live or not, of every tenant for which `is_included` returns true.
    pub fn all_endpoints(&self, is_included: impl Fn(&Tenant) -> bool) -> Vec<Arc<Endpoint>> {
        let state = &self.copy.read().state;
        let tenants = state.endpoints.iter().filter(|(tenant, _)| is_included(tenant));
        tenants.flat_map(|(_, endpoints)| endpoints).cloned().collect()
    }

    /// Returns the queue that receives an endpoint's id whenever this node reads its record.
    pub fn new_endpoints(&self) -> &CoalescingQueue<EndpointId> {
        &self.new_endpoints
    }
}
