//! Partner keys, each of which reads a list of tenants.
//!
//! This file has the methods of [`Control`] that change and look up partner keys. [`records`] has the
//! stored format, and [`state`] explains why the records are safe in any order.
//!
//! # A partner key's own name
//!
//! Some things belong to a partner key as a whole: its request quota, and the hint endpoints that
//! cover all of its tenants. They are kept under the key's id, in the place of a tenant's name. The
//! [`ActiveKey`] of a partner key has that name too, so its grant reads no tenant's data. Only
//! [`Control::partner_grant`] gives a grant that does.

mod records;
mod state;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::try_join_all;
use scrollgate_log::{NotCaughtUp, Record};
use scrollgate_protocol::{Tenant, Timestamp, limits};
use secrecy::SecretString;

pub use self::records::PartnerKey;
pub(crate) use self::{records::PartnerRecord, state::Partners};
use crate::{
    ActiveKey, Control, Endpoint, EndpointId, Error, Grant, Key, KeyOptions, new_id,
    state::ControlRecord,
};

/// The start of every partner key's id. In the id of any other key, digits follow `key_`.
const ID_PREFIX: &str = "key_partner";

pub fn is_partner_id(id: &str) -> bool {
    id.starts_with(ID_PREFIX)
}

fn check_tenant_count(tenants: &BTreeSet<Tenant>) -> Result<(), Error> {
    let (count, limit) = (tenants.len(), limits::PARTNER_TENANTS);
    if count > limit {
        return Err(Error::Invalid(format!(
            "tenants has {count} names, but the limit is {limit}; divide them among several keys"
        )));
    }
    Ok(())
}

impl ActiveKey {
    pub fn is_partner(&self) -> bool {
        is_partner_id(&self.key.id)
    }
}

impl Endpoint {
    /// Returns the id of the partner key that added this endpoint, if a partner key did.
    pub fn partner(&self) -> Option<&str> {
        self.options.key.as_deref().filter(|id| is_partner_id(id))
    }

    /// Returns whether this is the stored endpoint for all of a partner key's tenants.
    pub fn covers_all_tenants(&self) -> bool {
        self.partner() == Some(&self.tenant)
    }

    fn for_tenant(&self, tenant: &Tenant) -> Arc<Self> {
        Arc::new(Self { tenant: tenant.clone(), ..self.clone() })
    }
}

/// Changes to partner keys.
impl Control {
    /// Creates a partner key, and returns it with its secret, which cannot be retrieved later.
    pub async fn issue_partner_key(
        &self,
        tenants: BTreeSet<Tenant>,
        options: KeyOptions,
    ) -> Result<(PartnerKey, SecretString), Error> {
        self.require_level(2).await?;
        check_tenant_count(&tenants)?;
        let (id, created_at) = new_id(ID_PREFIX);
        let id: Tenant = id.parse().expect("an id is a valid name");
        let (Key { hash, options, .. }, secret) =
            Key::generate(id.clone(), options).map_err(Error::Invalid)?;
        let key = PartnerKey { id, hash, created_at, options, tenants };
        self.catch_up().await?;
        let record = self.copy.read().state.partners.next_revision(key.clone(), Timestamp::now());
        self.append_partner_record(record).await?;
        Ok((key, secret))
    }

    /// Replaces a key's tenants. Returns the key, or `None` if it is unknown or revoked.
    pub async fn set_partner_tenants(
        &self,
        id: &str,
        tenants: BTreeSet<Tenant>,
    ) -> Result<Option<PartnerKey>, Error> {
        self.require_level(2).await?;
        check_tenant_count(&tenants)?;
        self.catch_up().await?;
        let record = {
            let partners = &self.copy.read().state.partners;
            let Some(old) = partners.key(id) else { return Ok(None) };
            partners.next_revision(PartnerKey { tenants, ..old }, Timestamp::now())
        };
        self.append_partner_record(record).await?;
        self.catch_up().await?;
        self.remove_obsolete_records(id).await?;
        Ok(self.copy.read().state.partners.key(id))
    }

    /// Revokes a partner key. Returns `false` if there has never been one with this id.
    pub async fn revoke_partner_key(&self, id: &str) -> Result<bool, Error> {
        self.require_level(2).await?;
        if self.find(|state| state.partners.has_ever_had(id).then_some(())).await?.is_none() {
            return Ok(false);
        }
        self.append_partner_record(PartnerRecord::Revocation { id: id.into() }).await?;
        self.remove_obsolete_records(id).await?;
        Ok(true)
    }

    /// Adds a key from an export. Nothing that this deployment has taken away is given back: a key that
    /// it knows stays as it is, and a tenant that it has erased is left out.
    pub async fn import_partner_key(&self, key: PartnerKey) -> Result<(), Error> {
        self.require_level(2).await?;
        check_tenant_count(&key.tenants)?;
        if !is_partner_id(&key.id) {
            return Err(Error::Invalid(format!("a partner key's id starts with {ID_PREFIX}")));
        }
        self.catch_up().await?;
        if self.copy.read().state.partners.has_ever_had(&key.id) {
            return Ok(());
        }
        let record = PartnerRecord::Key { key, revision: 0, known_erasures: Default::default() };
        self.append_partner_record(record).await
    }

    /// Takes a tenant out of every partner key, including any whose record is still on its way. The
    /// same record ends the tenant's portal tokens.
    pub(crate) async fn record_erasure(&self, tenant: &Tenant) -> Result<(), Error> {
        self.catch_up().await?;
        // A log at level 1 has no partner keys, and the first release could not read the record.
        if self.level() < 2 {
            return Ok(());
        }
        let record = self.copy.read().state.partners.next_erasure(tenant);
        self.append_partner_record(record).await
    }

    async fn append_partner_record(&self, record: PartnerRecord) -> Result<(), Error> {
        self.append(ControlRecord::Partner(record).to_record()).await
    }

    /// Writes tombstones for a key's superseded revisions, and for its endpoints that have ended. Those
    /// endpoints would otherwise resume if their tenant were added again before the periodic cleanup.
    async fn remove_obsolete_records(&self, id: &str) -> Result<(), Error> {
        let record_keys: Vec<_> = {
            let state = &self.copy.read().state;
            let endpoints = state.endpoints.values().flatten().filter(|endpoint| {
                endpoint.partner() == Some(id) && !state.is_endpoint_live(endpoint)
            });
            let endpoints = endpoints.map(|endpoint| endpoint.endpoint_id().to_record_key());
            endpoints.chain(state.partners.obsolete_record_keys(id)).collect()
        };
        for batch in record_keys.chunks(100) {
            let tombstones = batch.iter().map(|key| Record::tombstone(key.clone()));
            try_join_all(tombstones.map(|record| self.append_unchecked(record))).await?;
        }
        Ok(())
    }
}

/// Lookups. Only the `async` methods catch up.
impl Control {
    /// Returns a partner key's grant for one tenant, or `None` if the key does not have the tenant. The
    /// grant is revoked when the key loses the tenant.
    pub async fn partner_grant(
        &self,
        id: &str,
        tenant: &Tenant,
    ) -> Result<Option<Grant>, NotCaughtUp> {
        self.find(|state| state.partners.grant(id, tenant)).await
    }

    /// Returns the grants for up to `count` of a key's tenants whose names sort after `after`.
    pub fn partner_grants(&self, id: &str, after: Option<&str>, count: usize) -> Vec<Grant> {
        let partners = &self.copy.read().state.partners;
        let tenants = partners.tenants(id, after).take(count);
        tenants.filter_map(|tenant| partners.grant(id, tenant)).collect()
    }

    /// Returns the partner key that follows the id `after`, or the oldest one. Keys are returned singly,
    /// because each can have a megabyte of names.
    pub fn next_partner_key(&self, after: Option<&str>) -> Result<Option<PartnerKey>, NotCaughtUp> {
        Ok(self.copy.read().trusted()?.partners.next_key(after))
    }

    /// Returns the live endpoints that receive a tenant's hints. An endpoint for all of a partner's
    /// tenants is returned as a copy that has this tenant's name.
    pub fn hint_recipients(&self, tenant: &Tenant) -> Vec<Arc<Endpoint>> {
        let mut recipients = self.endpoints(tenant);
        let state = &self.copy.read().state;
        let shared = state.partners.keys_of(tenant).filter_map(|id| state.endpoints.get(id));
        let shared = shared
            .flatten()
            .filter(|endpoint| endpoint.covers_all_tenants() && state.is_endpoint_live(endpoint));
        recipients.extend(shared.map(|endpoint| endpoint.for_tenant(tenant)));
        recipients
    }

    /// Returns the id under which a recipient is stored, if it is an endpoint for all of a partner's
    /// tenants.
    pub fn shared_endpoint_id(&self, recipient: &Endpoint) -> Option<EndpointId> {
        let state = &self.copy.read().state;
        let mut stored = state.endpoints.get(recipient.partner()?)?.iter();
        stored.find(|endpoint| endpoint.id == recipient.id).map(|endpoint| endpoint.endpoint_id())
    }

    /// Returns the tenants of the partner key that added an endpoint.
    pub fn tenants_of_partner(&self, endpoint: &Endpoint) -> Vec<Tenant> {
        let partners = &self.copy.read().state.partners;
        endpoint.partner().into_iter().flat_map(|id| partners.tenants(id, None)).cloned().collect()
    }
}
