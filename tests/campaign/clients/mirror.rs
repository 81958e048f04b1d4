//! `scrollgate mirror`, following one tenant's account.

use scrollgate_harness::{Database, scrollgate};

use super::Tenant;
use crate::{
    history::{ACCOUNT, LEDGER, MARK, Tables},
    rig::{Rig, Supervised},
};

pub struct Mirror<'a> {
    pub process: Supervised,
    tenant: &'a Tenant,
    database: Database,
}

impl<'a> Mirror<'a> {
    pub fn start(tenant: &'a Tenant, rig: &Rig) -> Self {
        let (database, mut mirror) = (Database::sqlite(), scrollgate());
        let url = rig.gateways.last().unwrap().public_url(&format!("/feed/{ACCOUNT}"));
        mirror.args(["mirror", &url, "--follow", "--into", &database.target()]);
        mirror.env("SCROLLGATE_KEY", &tenant.key);
        Self { process: Supervised::start("mirror", mirror), tenant, database }
    }

    /// Adds its tables to the history. Gives the number of the request at which they stand.
    pub fn look(&self) -> Option<u64> {
        let both = "SELECT '0', id, object FROM ledger UNION ALL SELECT '1', id, object FROM churn";
        let mut tables = Tables::default();
        for row in self.database.try_query(both).ok()? {
            tables[row[0].parse::<usize>().unwrap()].insert(row[1].clone(), row[2].clone());
        }
        let mark = tables[LEDGER].get(MARK).map(|it| it.parse::<serde_json::Value>().unwrap());
        self.tenant.story.lock().mirrored.push(tables);
        mark?["done"].as_u64()
    }
}
