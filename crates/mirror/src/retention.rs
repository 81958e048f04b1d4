//! Deletes the rows that a switch has saved for a rollback, once they are older than `--keep-old`.
//!
//! Not every erasure can reach them. A feed says nothing about an object that it lost when it was emptied,
//! or that a projection's `where` no longer lets through. So a time limit is what removes such an object.

use std::time::Duration;

use anyhow::{Context, Result};
use scrollgate_protocol::{Digest, Timestamp};

use crate::{
    database::TransactionMode,
    tables::{Slot, Tables},
};

impl Tables {
    /// Returns the name of the table that has the time of each tenant's last switch. A database without
    /// a `tenant` column uses the empty name.
    fn saved_times_table(&self) -> String {
        format!("_scrollgate_saved_{}", Digest::of_id(&self.feed_name))
    }

    /// Records that the old slot has been filled just now.
    pub fn note_saved_rows(&mut self) -> Result<()> {
        let table = self.database.quote(&self.saved_times_table());
        self.execute(&format!(
            "CREATE TABLE IF NOT EXISTS {table} (tenant TEXT PRIMARY KEY, saved_at TEXT NOT NULL)"
        ))?;
        let sql = format!(
            "INSERT INTO {table} (tenant, saved_at) VALUES ($1, $2)
             ON CONFLICT (tenant) DO UPDATE SET saved_at = excluded.saved_at"
        );
        let tenant = self.tenant.as_deref().unwrap_or_default();
        self.database.execute(&sql, &[tenant, &Timestamp::now().to_string()]).map(drop)
    }

    /// Deletes the saved rows that are older than [`Self::keep_old`], for all tenants. Must be called
    /// outside a transaction.
    pub fn expire_saved_rows(&mut self) -> Result<()> {
        if self.keep_old == Duration::MAX {
            return Ok(());
        }
        let name = self.saved_times_table();
        if !self.database.exists(&name)? {
            // The first release did not record the time, so it counts from now.
            if self.cursor(Slot::Old)?.is_some() {
                self.transaction(TransactionMode::Write, Self::note_saved_rows)?;
            }
            return Ok(());
        }
        let table = self.database.quote(&name);
        let cutoff = Timestamp::now().less(self.keep_old).to_string();
        let mut expired = Vec::new();
        let select = format!("SELECT tenant, saved_at FROM {table} WHERE saved_at <= $1");
        self.database.query(&select, &[&cutoff], &mut |tenant, _| {
            expired.push(tenant.to_owned());
            Ok(())
        })?;
        let selected = self.tenant.clone();
        let delete = format!("DELETE FROM {table} WHERE tenant = $1");
        for tenant in expired {
            if selected.is_some() {
                self.select_tenant(&tenant);
            }
            self.transaction(TransactionMode::Write, |tables| {
                tables.drop_slot(Slot::Old)?;
                tables.database.execute(&delete, &[&tenant])
            })
            .context("cannot delete the rows that are older than --keep-old")?;
        }
        if let Some(tenant) = selected {
            self.select_tenant(&tenant);
        }
        Ok(())
    }
}
