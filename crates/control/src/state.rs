//! The records of the control topic, and the local copy that is built by applying them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use scrollgate_log::{
    Offset, Record,
    format::{self, Deployment, Incarnation},
};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use crate::loading::LoadingEnds;
use crate::partner::{PartnerRecord, Partners};
use crate::portal::{PortalState, SigningKey};
use crate::{
    ActiveKey, AncestorLane, Collection, Endpoint, EndpointId, ImportStatus, Key, SharedCatalog,
};

/// The value of a record in the control topic. Its JSON encoding is a stored format, which a
/// snapshot test protects.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ControlRecord {
    Collection(Collection),
    Key(Key),
    /// Revokes a key. A revocation has its own record key, so that a late copy of the key's record
    /// cannot replace it during compaction.
    Revocation {
        tenant: Tenant,
        id: String,
    },
    Endpoint(Endpoint),
    /// Removes one incarnation of a collection, and all earlier ones.
    Removal {
        name: CollectionName,
        incarnation: Incarnation,
        /// Set if this incarnation was ever private or had a projection, which needs format level 2.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        last_settings: Option<Arc<Collection>>,
    },
    Partner(PartnerRecord),
    PortalSigningKey(SigningKey),
    Ancestor(Arc<AncestorLane>),
    Import(ImportStatus),
    /// When the last full export that was saved began.
    Backup {
        time: Timestamp,
    },
}

impl ControlRecord {
    /// Encodes the record. Compaction keeps only the last record with each record key.
    pub fn to_record(&self) -> Record {
        let version = match self {
            Self::Partner(_) | Self::PortalSigningKey(_) => 2,
            Self::Ancestor(_) | Self::Import(_) | Self::Backup { .. } => 2,
            Self::Key(key) => key.options.format_level(),
            Self::Endpoint(endpoint) => endpoint.options.format_level(),
            _ => format::FIRST_VERSION,
        };
        format::versioned_json_record(version, self.key(), self)
    }

    fn key(&self) -> String {
        match self {
            // The key includes the incarnation, so that a late record of an old incarnation cannot
            // replace the record of a new one.
            Self::Collection(Collection { name, incarnation, .. }) => {
                format!("collection/{name}/{incarnation}")
            }
            Self::Removal { name, incarnation, .. } => format!("removal/{name}/{incarnation}"),
            Self::Key(key) => key_record_key(&key.id),
            Self::Revocation { id, .. } => format!("revocation/{id}"),
            Self::Endpoint(endpoint) => endpoint.endpoint_id().to_record_key(),
            Self::Partner(record) => record.record_key(),
            Self::PortalSigningKey(key) => format!("portal/{}", key.id),
            Self::Ancestor(it) => format!("ancestor/{}/{}/{}", it.depth, it.lane, it.position),
            Self::Import(status) => format!("import/{}", status.revision),
            Self::Backup { .. } => "backup".into(),
        }
    }
}

/// Returns the record key of the key with this id.
pub fn key_record_key(id: &str) -> String {
    format!("key/{id}")
}

/// A control record with the condition under which it applies. This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct ConditionalRecord {
    #[serde(flatten)]
    pub record: ControlRecord,
    /// Set only for a collection's settings, which are computed from the previous ones. The record is
    /// ignored if the collection has a record at or above this offset, because its author had not seen
    /// that one. Every node reads the topic in the same order, so this acts as a compare-and-set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_to: Option<Offset>,
}

impl ConditionalRecord {
    /// Encodes the record for a log at format level `level`.
    ///
    /// From level 2 on, each record has a key of its own, so that compaction cannot keep an ignored
    /// record in place of the valid one. At level 1 the key must be the first release's, and the author
    /// of an ignored record has to overwrite it.
    pub fn to_record(&self, level: u8) -> Record {
        if level < 2 {
            return format::json_record(self.record.key(), self);
        }
        let key = format!("{}/{:016x}", self.record.key(), rand::random::<u64>());
        format::versioned_json_record(2, key, self)
    }
}

/// Declares that the control topic is complete from an offset on, because its contents were written
/// again after a loss or because an operator accepted the loss. This is a stored format of level 2.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Recovery {
    pub complete_from: Offset,
    /// Set in the record that starts a recovery, so that a half-written topic never counts as complete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pending: bool,
}

impl Recovery {
    pub const KEY: &str = "recovery";

    pub fn to_record(self) -> Record {
        format::versioned_json_record(2, Self::KEY, &self)
    }
}

/// A node's local copy of the control topic.
#[derive(Default)]
pub struct ControlState {
    /// `None` at format level 1.
    pub deployment: Option<Deployment>,
    pub recovery: Option<Recovery>,
    pub collections: SharedCatalog,
    /// The offset of the record that each collection's current settings come from.
    pub collection_offsets: HashMap<CollectionName, Offset>,
    pub loading_ends: LoadingEnds,
    /// Each tenant's keys that are not revoked, by id. Ids sort by age.
    pub keys: HashMap<Tenant, BTreeMap<String, Arc<ActiveKey>>>,
    /// The same keys, by the hash of their secret.
    pub keys_by_hash: HashMap<String, Arc<ActiveKey>>,
    /// The tenant and id of every revoked key.
    revoked_keys: HashSet<(Tenant, String)>,
    pub partners: Partners,
    pub portal: PortalState,
    pub last_backup: Option<Timestamp>,
    /// Each tenant's endpoints, live or not, in the order of their records in the log.
    pub endpoints: HashMap<Tenant, Vec<Arc<Endpoint>>>,
}

impl ControlState {
    pub fn level(&self) -> u8 {
        self.deployment.map_or(format::FIRST_VERSION, |deployment| deployment.level)
    }

    /// Returns the record that replaces the settings of `collection` as they are in this copy.
    pub fn replace_settings(&self, collection: Collection) -> ConditionalRecord {
        let read_to = self.collection_offsets.get(&collection.name).map_or(0, |offset| offset + 1);
        ConditionalRecord { record: ControlRecord::Collection(collection), read_to: Some(read_to) }
    }

    /// Returns records that add up to this copy's catalog.
    pub fn catalog_records(&self) -> Vec<ControlRecord> {
        let last_settings = &self.collections.last_settings;
        let with_settings = last_settings.keys().map(|(name, number)| (name, *number));
        let removals = BTreeSet::from_iter(self.collections.removals().chain(with_settings));
        let removals = removals.into_iter().map(|(name, incarnation)| ControlRecord::Removal {
            name: name.clone(),
            incarnation,
            last_settings: last_settings.get(&(name.clone(), incarnation)).cloned(),
        });
        let collections = self
            .collections
            .values()
            .map(|collection| ControlRecord::Collection(Collection::clone(collection)));
        let ancestors = self.collections.lineage.all().cloned().map(ControlRecord::Ancestor);
        let import = Some(self.collections.import).filter(|status| status.revision > 0);
        let records = removals.chain(collections).chain(ancestors);
        records.chain(import.map(ControlRecord::Import)).collect()
    }

    /// Returns records that add up to this copy's collections, keys and endpoints.
    pub fn to_records(&self) -> Vec<ControlRecord> {
        let revocations = self
            .revoked_keys
            .iter()
            .cloned()
            .map(|(tenant, id)| ControlRecord::Revocation { tenant, id });
        let keys = self.keys_by_hash.values().map(|active| ControlRecord::Key(active.key.clone()));
        let endpoints = self
            .endpoints
            .values()
            .flatten()
            .map(|endpoint| ControlRecord::Endpoint(Endpoint::clone(endpoint)));
        let keys = keys.chain(self.partners.to_records().map(ControlRecord::Partner));
        let keys = keys.chain(self.portal.to_records());
        let backup = self.last_backup.map(|time| ControlRecord::Backup { time });
        let records = self.catalog_records().into_iter().chain(backup);
        records.chain(revocations).chain(keys).chain(endpoints).collect()
    }

    /// Returns this copy's revocations that `other` lacks, including what partner keys have lost.
    pub fn revocations_missing_from(&self, other: &Self) -> Vec<ControlRecord> {
        let missing = self.revoked_keys.difference(&other.revoked_keys).cloned();
        let partners = self.partners.restrictions_missing_from(&other.partners).into_iter();
        missing
            .map(|(tenant, id)| ControlRecord::Revocation { tenant, id })
            .chain(partners.map(ControlRecord::Partner))
            .collect()
    }

    /// Applies a [`Recovery`]. Nodes that start later cannot see the settings from before it, so their
    /// changes must not be ignored for lacking them.
    pub fn apply_recovery(&mut self, recovery: Recovery) {
        self.collection_offsets.retain(|_, offset| *offset >= recovery.complete_from);
        self.recovery = Some(recovery);
    }

    /// Returns the ids of the tenant's revoked keys.
    pub fn revoked_key_ids(&self, tenant: &Tenant) -> Vec<String> {
        let revoked = self.revoked_keys.iter().filter(|(owner, _)| owner == tenant);
        revoked.map(|(_, id)| id.clone()).collect()
    }

    /// Applies the record that was read at `offset`, unless its condition does not hold.
    pub fn apply_conditional(
        &mut self,
        offset: Offset,
        ConditionalRecord { record, read_to }: ConditionalRecord,
    ) {
        if let ControlRecord::Collection(Collection { name, incarnation, loading, .. }) = &record {
            let current = self.collection_offsets.get(name);
            let is_outdated =
                current.zip(read_to).is_some_and(|(&current, read_to)| current >= read_to);
            if is_outdated || self.collections.is_removed(name, *incarnation) {
                return;
            }
            self.collection_offsets.insert(name.clone(), offset);
            if !*loading && self.collections.live(name, *incarnation).is_some_and(|old| old.loading)
            {
                self.loading_ends.insert(name.clone(), (*incarnation, offset));
            }
        }
        self.apply(record);
    }

    /// Returns whether the tenant has a key with this id, or had one that has been revoked.
    pub fn ever_had_key(&self, tenant: &Tenant, id: &str) -> bool {
        self.keys.get(tenant).is_some_and(|keys| keys.contains_key(id))
            || self.revoked_keys.contains(&(tenant.clone(), id.into()))
    }

    /// Returns whether the key that created the endpoint is still valid. An endpoint that was not
    /// created with a key is always live.
    pub fn is_endpoint_live(&self, endpoint: &Endpoint) -> bool {
        if let Some(partner) = endpoint.partner() {
            return self.partners.is_valid_for(partner, &endpoint.tenant);
        }
        let Some(key_id) = &endpoint.options.key else { return true };
        let key = self.keys.get(&endpoint.tenant).and_then(|keys| keys.get(key_id));
        key.is_some_and(|key| key.grant.is_valid())
    }

    /// Returns the recipients of hints that the last record has added, by giving a partner key tenants.
    pub fn take_new_recipients(&mut self) -> Vec<EndpointId> {
        let Some((partner, tenants)) = self.partners.take_gained_tenants() else {
            return Vec::new();
        };
        let mut recipients = Vec::new();
        for Endpoint { id, .. } in
            self.endpoints.get(&partner).into_iter().flatten().map(Arc::as_ref)
        {
            let for_tenant =
                |tenant: &Tenant| EndpointId { tenant: tenant.clone(), id: id.clone() };
            recipients.extend(tenants.iter().map(for_tenant));
        }
        recipients
    }

    pub fn remove_endpoint(&mut self, EndpointId { tenant, id }: &EndpointId) {
        if let Some(endpoints) = self.endpoints.get_mut(tenant) {
            endpoints.retain(|endpoint| endpoint.id != *id);
        }
    }

    fn apply(&mut self, record: ControlRecord) {
        match record {
            ControlRecord::Collection(collection) => {
                Arc::make_mut(&mut self.collections).put(collection)
            }
            ControlRecord::Removal { name, incarnation, last_settings } => {
                let catalog = Arc::make_mut(&mut self.collections);
                catalog.remove(&name, incarnation);
                catalog.last_settings.extend(last_settings.map(|last| ((name, incarnation), last)));
            }
            // A repeated record must neither restore a revoked key, nor replace the grant that
            // current requests are using.
            ControlRecord::Key(key) if self.ever_had_key(&key.tenant, &key.id) => {}
            ControlRecord::Key(key) => {
                let active = Arc::new(ActiveKey::from(key.clone()));
                self.keys_by_hash.insert(key.hash, Arc::clone(&active));
                self.keys.entry(key.tenant).or_default().insert(key.id, active);
            }
            ControlRecord::Revocation { tenant, id } => {
                if let Some(active) = self.keys.get_mut(&tenant).and_then(|keys| keys.remove(&id)) {
                    self.keys_by_hash.remove(&active.key.hash);
                    active.grant.revoked.cancel();
                }
                self.revoked_keys.insert((tenant, id));
            }
            ControlRecord::Partner(record) => {
                self.portal.apply_erasure(&record, &self.partners);
                self.partners.apply(record);
            }
            ControlRecord::PortalSigningKey(key) => self.portal.add_signing_key(key),
            ControlRecord::Ancestor(lane) => {
                Arc::make_mut(&mut Arc::make_mut(&mut self.collections).lineage).insert(lane)
            }
            ControlRecord::Import(status) if status.revision < self.collections.import.revision => {
            }
            ControlRecord::Import(status) => Arc::make_mut(&mut self.collections).import = status,
            ControlRecord::Backup { time } => self.last_backup = self.last_backup.max(Some(time)),
            ControlRecord::Endpoint(mut endpoint) => {
                // The first release did not store this flag, but the endpoint's key shows it.
                let options = &mut endpoint.options;
                let key =
                    options.key.as_ref().and_then(|id| self.keys.get(&endpoint.tenant)?.get(id));
                options.omits_private |= options.collections.is_some()
                    && key.is_some_and(|key| key.grant.collections.is_none());
                self.remove_endpoint(&endpoint.endpoint_id());
                self.endpoints.entry(endpoint.tenant.clone()).or_default().push(endpoint.into());
            }
        }
    }
}

// The file is beside this one, so that its snapshots stay where they are.
#[cfg(test)]
#[path = "state_tests.rs"]
mod tests;
