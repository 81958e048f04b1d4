//! The rows that a provider's system holds, and the random changes to them.

use std::collections::BTreeMap;

use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};

/// The tenants of all sources. They are in different lanes.
pub const TENANTS: [&str; 2] = ["shop-0", "shop-1"];

/// There are many more ids than changes in an episode, so a later change seldom hides a lost one.
const IDS: usize = 1_000;

/// Rows by id. Each row names its tenant, and has a `revision` that is higher than all before it.
pub type Rows = BTreeMap<String, Value>;

/// How the rows are divided among [`TENANTS`].
#[derive(Clone, Copy)]
pub enum Ownership {
    /// The tenant at this index has all rows.
    OneTenant(usize),
    /// A row's id determines its tenant.
    ById,
    /// Any update may move a row to the other tenant.
    Changing,
}

pub struct RowChange {
    pub id: String,
    pub revision: u64,
    /// The row's tenant after an insert or an update, and before a delete.
    pub tenant: &'static str,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

pub struct Table {
    pub rows: Rows,
    ownership: Ownership,
    revision: u64,
}

impl Table {
    pub fn new(ownership: Ownership) -> Self {
        Self { rows: Rows::new(), ownership, revision: 0 }
    }

    /// Makes between one and `max_count` changes.
    pub fn change(&mut self, max_count: usize, random: &mut StdRng) -> Vec<RowChange> {
        (0..random.random_range(1..=max_count)).map(|_| self.change_one_row(random)).collect()
    }

    fn change_one_row(&mut self, random: &mut StdRng) -> RowChange {
        self.revision += 1;
        // Some changes go to a few ids, so that changes of one row also follow each other closely.
        let ids = if random.random_bool(0.2) { 6 } else { IDS };
        let number = random.random_range(0..ids);
        let (id, revision) = (format!("cus_{number:04}"), self.revision);
        let before = self.rows.remove(&id);
        if let Some(row) = &before
            && random.random_bool(0.3)
        {
            let tenant = TENANTS.into_iter().find(|&tenant| row["tenant"] == tenant).unwrap();
            return RowChange { id, revision, tenant, before, after: None };
        }
        let index = match self.ownership {
            Ownership::OneTenant(index) => index,
            Ownership::ById => number % TENANTS.len(),
            Ownership::Changing => random.random_range(0..TENANTS.len()),
        };
        let tenant = TENANTS[index];
        let status = if random.random_bool(0.7) { "active" } else { "closed" };
        let row = json!({
            "id": id,
            "tenant": tenant,
            "revision": revision,
            "status": status,
            "email": format!("{revision}@example.com"),
        });
        self.rows.insert(id.clone(), row.clone());
        RowChange { id, revision, tenant, before, after: Some(row) }
    }
}
