//! Tables that hold all of a partner's tenants.
//!
//! They have a `tenant` column, and each tenant has its own cursor in each slot. [`Tables`] works on
//! one selected tenant at a time, so the code that mirrors, rebuilds and verifies a feed sees only that
//! tenant's rows. The tables stay when a tenant leaves a slot, because the other tenants share them.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::{CURSORS_TABLE, FORMAT, Slot, Tables};

/// The format of these tables' rows in [`CURSORS_TABLE`]. A release that does not know the `tenant`
/// column refuses it. The row of a feed or an account has an empty cursor.
const TENANTS_FORMAT: &str = "2";
/// The format of a relay's rows. Every mirror refuses it, because the relay would send no events for the
/// changes that a mirror had applied.
const RELAY_FORMAT: &str = "relay";
/// The table with each tenant's cursors. Its `name` is that of the slot's row in [`CURSORS_TABLE`].
const TENANT_CURSORS_TABLE: &str = "_scrollgate_tenants";

/// Fails unless the format that was found for the table `name` is the expected one.
pub(super) fn check_format(name: &str, found: &str, expected: &str) -> Result<()> {
    match found {
        _ if found == expected => Ok(()),
        RELAY_FORMAT => bail!("{name} in this database is a relay's state; use another database"),
        TENANTS_FORMAT => bail!(
            "{name} in this database holds several tenants; pass --all-tenants to `mirror`, or \
             choose one with --tenant"
        ),
        FORMAT => bail!(
            "{name} in this database is a copy of one tenant, and has no tenant column; use another \
             database for --all-tenants"
        ),
        _ => bail!("a newer scrollgate wrote the table {name}; upgrade"),
    }
}

impl Tables {
    /// Limits all further work to one tenant, in tables that have a `tenant` column.
    pub fn select_tenant(&mut self, tenant: &str) {
        self.tenant = Some(tenant.into());
        self.database.select_tenant(tenant);
    }

    /// Selects `tenant` if the feed's tables have a `tenant` column. Any other tables hold one tenant.
    pub fn select_tenant_if_shared(&mut self, tenant: Option<&str>) -> Result<()> {
        let Some(tenant) = tenant else { return Ok(()) };
        let mut is_shared = false;
        if self.database.exists(CURSORS_TABLE)? {
            let sql = format!("SELECT format, cursor FROM {} WHERE name = $1", self.cursors_table);
            self.database.query(&sql, &[&self.feed_name], &mut |format, _| {
                is_shared = format == TENANTS_FORMAT;
                Ok(())
            })?;
        }
        if is_shared {
            self.select_tenant(tenant);
        }
        Ok(())
    }

    pub(super) fn format(&self) -> &'static str {
        match self.tenant {
            _ if self.is_relay() => RELAY_FORMAT,
            Some(_) => TENANTS_FORMAT,
            None => FORMAT,
        }
    }

    /// Returns what to select from in order to get the `id` and `object` of the selected tenant's rows.
    /// The statement must give it an alias, and take the tenant, if there is one, as its parameter.
    pub fn selected_rows(&self, slot: Slot, collection: &str) -> String {
        let table = self.quoted_name(slot, collection);
        match self.tenant {
            Some(_) => format!("(SELECT id, object FROM {table} WHERE tenant = $1)"),
            None => table,
        }
    }

    /// Creates the table of the tenants' cursors, unless it exists.
    pub fn create_tenant_cursors(&mut self) -> Result<()> {
        let created = self.execute(&format!(
            "CREATE TABLE IF NOT EXISTS {} (name TEXT NOT NULL, tenant TEXT NOT NULL,
             cursor TEXT NOT NULL, PRIMARY KEY (name, tenant))",
            self.database.quote(TENANT_CURSORS_TABLE)
        ));
        // In PostgreSQL, the statement can fail because another feed's mirror has just run it.
        if self.database.exists(TENANT_CURSORS_TABLE)? { Ok(()) } else { created }
    }

    /// Returns the tenants that have live rows or a live cursor.
    pub fn stored_tenants(&mut self) -> Result<BTreeSet<String>> {
        let table = self.database.quote(TENANT_CURSORS_TABLE);
        let sql = format!("SELECT tenant, cursor FROM {table} WHERE name = $1");
        let mut tenants = BTreeSet::new();
        self.database.query(&sql, &[&self.feed_name], &mut |tenant, _| {
            tenants.insert(tenant.to_owned());
            Ok(())
        })?;
        Ok(tenants)
    }

    /// Executes the statement that `sql` builds from the name of the table of cursors. Its parameters
    /// are `cursors`, the slot's name and the selected tenant. They must appear in that order, because
    /// SQLite numbers them by their position.
    fn change_tenant_cursor(
        &mut self,
        slot: Slot,
        cursors: &[&str],
        sql: impl FnOnce(&str) -> String,
    ) -> Result<u64> {
        let name = self.table_name(slot, &self.feed_name);
        let tenant = self.tenant.as_deref().unwrap_or_default();
        let sql = sql(&self.database.quote(TENANT_CURSORS_TABLE));
        self.database.execute(&sql, &[cursors, &[&name, tenant]].concat())
    }

    pub(super) fn tenant_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let table = self.database.quote(TENANT_CURSORS_TABLE);
        let sql = format!("SELECT tenant, cursor FROM {table} WHERE name = $1 AND tenant = $2");
        let name = self.table_name(slot, &self.feed_name);
        let tenant = self.tenant.as_deref().unwrap_or_default();
        let mut found = None;
        self.database.query(&sql, &[&name, tenant], &mut |_, cursor| {
            found = Some(cursor.into());
            Ok(())
        })?;
        Ok(found)
    }

    pub(super) fn lock_tenant_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        self.change_tenant_cursor(slot, &[], |table| {
            format!("UPDATE {table} SET cursor = cursor WHERE name = $1 AND tenant = $2")
        })?;
        self.cursor(slot)
    }

    pub(super) fn move_tenant_cursor(&mut self, slot: Slot, from: &str, to: &str) -> Result<()> {
        let moved = self.change_tenant_cursor(slot, &[to, from], |table| {
            format!(
                "UPDATE {table} SET cursor = $1 WHERE cursor = $2 AND name = $3 AND tenant = $4"
            )
        })?;
        ensure!(moved == 1, "something else has moved the cursor of {}", self.feed_name);
        Ok(())
    }

    /// Starts the selected tenant in a slot at `cursor`, without rows.
    pub(super) fn create_tenant_slot(&mut self, slot: Slot, cursor: &str) -> Result<()> {
        if self.slot_cursor(slot)?.is_none() {
            let name = self.table_name(slot, &self.feed_name);
            // If the table has been dropped, the other tenants' cursors are for rows that are gone.
            let table = self.database.quote(TENANT_CURSORS_TABLE);
            self.database.execute(&format!("DELETE FROM {table} WHERE name = $1"), &[&name])?;
            if !self.is_account() {
                self.recreate_table(&name)?;
            }
            self.write_cursor_row(&name, "")?;
        }
        self.drop_tenant_slot(slot)?;
        self.change_tenant_cursor(slot, &[cursor], |table| {
            format!("INSERT INTO {table} (cursor, name, tenant) VALUES ($1, $2, $3)")
        })?;
        Ok(())
    }

    /// Deletes the selected tenant's rows and cursor from a slot.
    pub(super) fn drop_tenant_slot(&mut self, slot: Slot) -> Result<()> {
        // The cursor goes first, which makes a concurrent repair wait, or finish before the rows go.
        self.change_tenant_cursor(slot, &[], |table| {
            format!("DELETE FROM {table} WHERE name = $1 AND tenant = $2")
        })?;
        if self.slot_cursor(slot)?.is_some() {
            for collection in self.collections(slot)? {
                // A counted write would make a following mirror read every tenant's rows again.
                self.database.exempt_from_count(Some(&self.table_name(slot, &collection)))?;
                self.clear(slot, &collection)?;
            }
            self.database.exempt_from_count(None)?;
        }
        Ok(())
    }
}
