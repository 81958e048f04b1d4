//! What the provider has said. It knows nothing of logs, horizons or cursors.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

/// By collection and id.
pub type Rows = BTreeMap<(String, String), u64>;

#[derive(Default)]
pub struct Model {
    pub tenants: BTreeMap<String, Account>,
    pub loading_collections: BTreeSet<String>,
    /// Counts what may expire any cursor.
    pub upheavals: u64,
    /// Counts the changes, and so gives each object a value of its own.
    pub changes: u64,
}

#[derive(Default)]
pub struct Account {
    pub rows: Rows,
    /// As they stood after each earlier request.
    pub past: Vec<Rows>,
    /// By collection, the time of each change, or 0 once it has been emptied.
    pub times: BTreeMap<String, Vec<u64>>,
    pub loading: BTreeSet<String>,
}

impl Model {
    /// Call it once for each request.
    pub fn change(&mut self, tenant: &str) -> &mut Account {
        let account = self.tenants.entry(tenant.into()).or_default();
        account.past.push(account.rows.clone());
        account
    }
}

impl Account {
    pub fn empty(&mut self, collection: &str) {
        self.rows.retain(|(name, _), _| name != collection);
        self.times.entry(collection.into()).or_default().fill(0);
    }
}

/// The count and checksum of one collection's rows.
pub fn tally(rows: &Rows, collection: &str) -> (u64, u128) {
    let rows = rows.iter().filter(|((name, _), _)| name == collection);
    rows.fold((0, 0), |(count, sum), ((_, id), value)| {
        let hash = Sha256::digest(format!(r#"["{id}",{{"v":{value}}}]"#));
        (count + 1, sum.wrapping_add(u128::from_be_bytes(hash[..16].try_into().unwrap())))
    })
}
