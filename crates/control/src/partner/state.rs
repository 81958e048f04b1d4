//! The local copy of the partner keys.
//!
//! A record can arrive long after its request has timed out, so the result must not depend on the
//! order of the records:
//!
//! - Of a key's revisions, the highest applies.
//! - A revocation applies to every revision.
//! - An erasure applies to every revision that does not list it as known. So only a request that is
//!   made after the erasure can give the tenant back.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use scrollgate_protocol::{Tenant, Timestamp};
use tokio_util::sync::CancellationToken;

use super::records::{PartnerKey, PartnerRecord, parse_revision_record_key, revision_record_key};
use crate::{ActiveKey, Grant};

/// The current revision of a key that is not revoked.
struct Partner {
    active: Arc<ActiveKey>,
    revision: u64,
    members: BTreeMap<Tenant, Member>,
}

/// A tenant that a key may read.
struct Member {
    /// The number of the tenant's last erasure that the revision's author had seen, or 0.
    known_erasure: u64,
    /// Cancelled when the key loses the tenant, or is revoked.
    removed: CancellationToken,
}

impl Partner {
    fn key(&self) -> PartnerKey {
        let key = &self.active.key;
        PartnerKey {
            id: key.tenant.clone(),
            hash: key.hash.clone(),
            created_at: key.created_at,
            options: key.options.clone(),
            tenants: self.members.keys().cloned().collect(),
        }
    }

    fn to_record(&self) -> PartnerRecord {
        let erased = self.members.iter().filter(|(_, member)| member.known_erasure > 0);
        let known_erasures =
            erased.map(|(tenant, member)| (tenant.clone(), member.known_erasure)).collect();
        PartnerRecord::Key { key: self.key(), revision: self.revision, known_erasures }
    }
}

#[derive(Default)]
pub struct Partners {
    /// The keys that are not revoked, by id. Ids sort by age.
    by_id: BTreeMap<Tenant, Partner>,
    by_hash: HashMap<String, Arc<ActiveKey>>,
    /// The ids of the keys that have each tenant.
    by_tenant: HashMap<Tenant, BTreeSet<Tenant>>,
    revoked: HashSet<String>,
    /// The number of each erased tenant's last erasure.
    erasures: HashMap<Tenant, u64>,
    /// The revisions of each key that are in the topic, and have no tombstone yet.
    stored_revisions: HashMap<String, BTreeSet<u64>>,
    /// The id of the key whose revision was applied last, and the tenants that it gained.
    gained: Option<(Tenant, Vec<Tenant>)>,
}

/// Returns the range of the names that sort after `name`, or of all names.
fn names_after(name: Option<&str>) -> (Bound<&str>, Bound<&str>) {
    (name.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}

/// Lookups.
impl Partners {
    pub fn key(&self, id: &str) -> Option<PartnerKey> {
        self.by_id.get(id).map(Partner::key)
    }

    pub fn next_key(&self, after: Option<&str>) -> Option<PartnerKey> {
        self.by_id.range::<str, _>(names_after(after)).next().map(|(_, partner)| partner.key())
    }

    pub fn with_hash(&self, hash: &str) -> Option<&Arc<ActiveKey>> {
        self.by_hash.get(hash)
    }

    pub fn has_ever_had(&self, id: &str) -> bool {
        self.by_id.contains_key(id) || self.revoked.contains(id)
    }

    /// Returns a key's tenants whose names sort after `after`, in order.
    pub fn tenants<'a>(
        &'a self,
        id: &str,
        after: Option<&str>,
    ) -> impl Iterator<Item = &'a Tenant> + use<'a> {
        let members = self.by_id.get(id).map(|it| it.members.range::<str, _>(names_after(after)));
        members.into_iter().flatten().map(|(tenant, _)| tenant)
    }

    /// Returns the ids of the keys that have a tenant.
    pub fn keys_of(&self, tenant: &Tenant) -> impl Iterator<Item = &Tenant> {
        self.by_tenant.get(tenant).into_iter().flatten()
    }

    pub fn grant(&self, id: &str, tenant: &Tenant) -> Option<Grant> {
        let partner = self.by_id.get(id)?;
        let revoked = partner.members.get(tenant)?.removed.clone();
        Some(Grant { tenant: tenant.clone(), revoked, ..Grant::clone(&partner.active.grant) })
    }

    /// Returns whether a key is valid, and `owner` is one of its tenants or its own name.
    pub fn is_valid_for(&self, id: &str, owner: &Tenant) -> bool {
        self.by_id.get(id).is_some_and(|partner| {
            partner.active.grant.is_valid()
                && (**owner == *id || partner.members.contains_key(owner))
        })
    }
}

/// Creating records.
impl Partners {
    /// Returns the record that makes `key` the current revision.
    ///
    /// A request that has timed out may have taken the next number, and its record may still arrive.
    /// Revisions therefore follow the clock, so that the later request wins.
    pub fn next_revision(&self, key: PartnerKey, now: Timestamp) -> PartnerRecord {
        let revision = self.by_id.get(&key.id).map_or(1, |old| old.revision + 1).max(now.0);
        let known_erasures = key
            .tenants
            .iter()
            .filter_map(|tenant| Some((tenant.clone(), *self.erasures.get(tenant)?)))
            .collect();
        PartnerRecord::Key { key, revision, known_erasures }
    }

    /// Returns the number of the tenant's last erasure, or 0 if it has never been erased.
    pub fn last_erasure(&self, tenant: &Tenant) -> u64 {
        self.erasures.get(tenant).copied().unwrap_or(0)
    }

    pub fn next_erasure(&self, tenant: &Tenant) -> PartnerRecord {
        // After an accepted loss of records, a key can know an erasure whose own record is gone.
        let known = self.keys_of(tenant).map(|id| self.by_id[id].members[tenant].known_erasure);
        let last = known.chain(self.erasures.get(tenant).copied()).max().unwrap_or(0);
        PartnerRecord::Erasure { tenant: tenant.clone(), number: last + 1 }
    }

    /// Returns the record keys of a key's revisions that no longer apply.
    pub fn obsolete_record_keys(&self, id: &str) -> Vec<String> {
        let current = self.by_id.get(id).map(|partner| partner.revision);
        let stored = self.stored_revisions.get(id).into_iter().flatten();
        let obsolete = stored.filter(|&&revision| Some(revision) != current);
        obsolete.map(|&revision| revision_record_key(id, revision)).collect()
    }

    /// Returns records that add up to this copy.
    pub fn to_records(&self) -> impl Iterator<Item = PartnerRecord> {
        let restrictions = self.restrictions_missing_from(&Self::default());
        restrictions.into_iter().chain(self.by_id.values().map(Partner::to_record))
    }

    /// Returns the records that may have ended some access in this copy, and that `other` lacks.
    pub fn restrictions_missing_from(&self, other: &Self) -> Vec<PartnerRecord> {
        let revocations = self
            .revoked
            .difference(&other.revoked)
            .map(|id| PartnerRecord::Revocation { id: id.clone() });
        let erasures = self
            .erasures
            .iter()
            .filter(|&(tenant, number)| other.erasures.get(tenant) < Some(number))
            .map(|(tenant, &number)| PartnerRecord::Erasure { tenant: tenant.clone(), number });
        let revisions = self
            .by_id
            .iter()
            .filter(|&(id, own)| other.by_id.get(id).is_some_and(|it| it.revision < own.revision))
            .map(|(_, own)| own.to_record());
        revocations.chain(erasures).chain(revisions).collect()
    }
}

/// Applying records.
impl Partners {
    pub fn apply(&mut self, record: PartnerRecord) {
        match record {
            PartnerRecord::Key { key, revision, known_erasures } => {
                self.stored_revisions.entry(key.id.to_string()).or_default().insert(revision);
                // Equal revisions share a record key. The later one applies, as after compaction.
                let is_superseded =
                    self.by_id.get(&key.id).is_some_and(|it| it.revision > revision);
                if !is_superseded && !self.revoked.contains(&*key.id) {
                    self.apply_revision(key, revision, &known_erasures);
                }
            }
            PartnerRecord::Revocation { id } => {
                if let Some(partner) = self.by_id.remove(&*id) {
                    self.by_hash.remove(&partner.active.key.hash);
                    partner.active.grant.revoked.cancel();
                    for (tenant, member) in partner.members {
                        self.end_membership(&id, &tenant, &member);
                    }
                }
                self.revoked.insert(id);
            }
            PartnerRecord::Erasure { tenant, number } => {
                for id in self.keys_of(&tenant).cloned().collect::<Vec<_>>() {
                    if let Some(partner) = self.by_id.get_mut(&id)
                        && partner.members[&tenant].known_erasure < number
                        && let Some(member) = partner.members.remove(&tenant)
                    {
                        self.end_membership(&id, &tenant, &member);
                    }
                }
                let last = self.erasures.entry(tenant).or_default();
                *last = number.max(*last);
            }
        }
    }

    fn apply_revision(&mut self, key: PartnerKey, revision: u64, known: &BTreeMap<Tenant, u64>) {
        let (active, mut old_members) = match self.by_id.remove(&key.id) {
            Some(old) => (old.active, old.members),
            None => (Arc::new(ActiveKey::from(key.to_key())), BTreeMap::new()),
        };
        let mut members = BTreeMap::new();
        let mut gained = Vec::new();
        for tenant in key.tenants {
            let known_erasure = known.get(&tenant).copied().unwrap_or(0);
            if self.erasures.get(&tenant).is_some_and(|&last| last > known_erasure) {
                continue;
            }
            // A tenant that stays keeps its token, so that its streams stay open.
            let removed = old_members.remove(&tenant).map(|old| old.removed).unwrap_or_else(|| {
                self.by_tenant.entry(tenant.clone()).or_default().insert(key.id.clone());
                gained.push(tenant.clone());
                active.grant.revoked.child_token()
            });
            members.insert(tenant, Member { known_erasure, removed });
        }
        for (tenant, member) in old_members {
            self.end_membership(&key.id, &tenant, &member);
        }
        self.gained = Some((key.id.clone(), gained));
        self.by_hash.insert(active.key.hash.clone(), Arc::clone(&active));
        self.by_id.insert(key.id, Partner { active, revision, members });
    }

    fn end_membership(&mut self, id: &str, tenant: &Tenant, member: &Member) {
        member.removed.cancel();
        if let Some(ids) = self.by_tenant.get_mut(tenant)
            && ids.remove(id)
            && ids.is_empty()
        {
            self.by_tenant.remove(tenant);
        }
    }

    /// Notes that a record has a tombstone. Any record other than a key's revision is ignored.
    pub fn apply_tombstone(&mut self, record_key: &[u8]) {
        if let Some((id, revision)) = parse_revision_record_key(record_key)
            && let Some(stored) = self.stored_revisions.get_mut(id)
            && stored.remove(&revision)
            && stored.is_empty()
        {
            self.stored_revisions.remove(id);
        }
    }

    /// Returns, once, the id of the key that was changed last, and the tenants that it gained.
    pub fn take_gained_tenants(&mut self) -> Option<(Tenant, Vec<Tenant>)> {
        self.gained.take()
    }

    /// Revokes every grant, because this copy is being discarded.
    pub fn revoke_grants(&self) {
        for active in self.by_hash.values() {
            active.grant.revoked.cancel();
        }
    }
}
