//! The control topic's records, and the local copy that they add up to.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;
use scrollgate_log::{Entry, Partition, Record, Sink, format};
use scrollgate_protocol::Tenant;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{Collection, Collections, Key, LiveKey};

/// A stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Fact {
    Collection(Collection),
    Key(Key),
    /// Has a record of its own, so that no late copy of the key's record can undo it.
    Revocation {
        tenant: Tenant,
        id: String,
    },
}

impl Fact {
    pub fn to_record(&self) -> Record {
        let key = match self {
            Self::Collection(collection) => format!("collection/{}", collection.name),
            Self::Key(key) => format!("key/{}", key.id),
            Self::Revocation { id, .. } => format!("revocation/{id}"),
        };
        format::json_record(key, self)
    }
}

#[derive(Default)]
pub struct State {
    pub collections: Collections,
    pub keys: HashMap<Tenant, BTreeMap<String, Arc<LiveKey>>>,
    pub keys_by_hash: HashMap<String, Arc<LiveKey>>,
    revoked: HashSet<(Tenant, String)>,
}

impl State {
    pub fn ever_had(&self, tenant: &Tenant, id: &str) -> bool {
        self.keys.get(tenant).is_some_and(|keys| keys.contains_key(id))
            || self.revoked.contains(&(tenant.clone(), id.into()))
    }

    fn apply(&mut self, fact: Fact) {
        match fact {
            Fact::Collection(collection) => {
                Arc::make_mut(&mut self.collections)
                    .insert(collection.name.clone(), collection.into());
            }
            Fact::Key(key) if self.ever_had(&key.tenant, &key.id) => {}
            Fact::Key(key) => {
                let key = Arc::new(LiveKey { key, revoked: CancellationToken::new() });
                self.keys_by_hash.insert(key.hash.clone(), Arc::clone(&key));
                self.keys.entry(key.tenant.clone()).or_default().insert(key.id.clone(), key);
            }
            Fact::Revocation { tenant, id } => {
                if let Some(key) = self.keys.get_mut(&tenant).and_then(|keys| keys.remove(&id)) {
                    self.keys_by_hash.remove(&key.hash);
                    key.revoked.cancel();
                }
                self.revoked.insert((tenant, id));
            }
        }
    }
}

pub struct Keeper(pub Arc<RwLock<State>>);

impl Sink for Keeper {
    fn apply(&mut self, entries: Vec<Entry>) -> scrollgate_log::Result<()> {
        for entry in entries {
            if let Some(fact) = entry.read(format::from_json_record) {
                self.0.write().apply(fact);
            }
        }
        Ok(())
    }

    fn restart(&mut self, _: &Partition) {
        let old = std::mem::take(&mut *self.0.write());
        old.keys_by_hash.values().for_each(|key| key.revoked.cancel());
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_protocol::{Period, Timestamp};

    use super::*;
    use crate::KeyTerms;

    fn facts() -> [Fact; 3] {
        let (tenant, id): (Tenant, _) = ("acme".parse().unwrap(), String::from("key_1"));
        let collection = Collection {
            name: "users".parse().unwrap(),
            incarnation: 1,
            id_field: "id".into(),
            history: Period::hours(1),
            tombstone_retention: Period::forever(),
        };
        let terms = KeyTerms {
            label: Some("CRM".into()),
            collections: Some([collection.name.clone()].into()),
            expires_at: Some(Timestamp(2000)),
        };
        let (hash, created_at) = ("ab".into(), Timestamp(1000));
        let key = Key { id: id.clone(), tenant: tenant.clone(), hash, created_at, terms };
        [Fact::Collection(collection), Fact::Key(key), Fact::Revocation { tenant, id }]
    }

    #[test]
    fn stored_format() {
        let stored = facts().map(|fact| {
            let record = fact.to_record();
            assert_eq!(format::from_json_record::<Fact>(&record).unwrap(), fact);
            let value = record.value.unwrap();
            format!("{:?} {:?} {}", record.key, record.header, String::from_utf8_lossy(&value))
        });
        insta::assert_snapshot!(stored.join("\n"));
    }

    #[test]
    fn a_revocation_wins_in_any_order() {
        let [_, key, revocation] = facts();
        for order in [[&key, &revocation, &key], [&revocation, &key, &key]] {
            let mut state = State::default();
            order.into_iter().for_each(|fact| state.apply(fact.clone()));
            assert!(state.keys_by_hash.is_empty());
        }
    }
}
