//! Names, creates and drops the tables of a feed or an account, and stores their cursors.
//!
//! The table names and the contents of the cursors table are a stored format. They must stay
//! compatible with existing databases.

mod tenants;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use scrollgate_client::Feed;
use scrollgate_protocol::{ACCOUNT, CollectionName, Digest};

use crate::{
    DatabaseTarget, Reports,
    columns::Views,
    database::{Database, OpenMode, TransactionMode},
    relay::QueueWriter,
};

/// The version of the stored format, which is saved in each row of the cursors table.
const FORMAT: &str = "1";
/// The table that lists the mirrored tables and their cursors. A collection's name cannot start
/// with an underscore, so it cannot conflict with this name.
///
/// | row for | `name` | `cursor` |
/// | --- | --- | --- |
/// | the table of a single feed | the table's name | the feed's cursor |
/// | an account | the slot's name for `_all`, which is not a table | the account's cursor |
/// | a table of an account | the table's name | the `name` of the account's row, `/` and the collection |
pub const CURSORS_TABLE: &str = "_scrollgate_cursors";

/// One of the three copies of a feed or account that a database can hold. Each has its own tables
/// and its own cursor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// The tables that users query. They are named after their collections.
    Live,
    /// The tables of a rebuild that is in progress.
    Next,
    /// The rows that were live before the last switch. They are kept for a rollback.
    Old,
}

impl Slot {
    /// Returns the unquoted name of a collection's table in this slot.
    ///
    /// PostgreSQL truncates names to 63 bytes, and a collection's name alone can be that long. The
    /// prefixed names therefore use only its first 32 characters, and add a 32-bit hash of the
    /// whole name to keep them distinct.
    fn table_name(self, collection: &str) -> String {
        let hash = Digest::of_id(collection).0 >> 96;
        match self {
            Self::Live => collection.into(),
            Self::Next => format!("_scrollgate_next_{collection:.32}_{hash:08x}"),
            Self::Old => format!("_scrollgate_old_{collection:.32}_{hash:08x}"),
        }
    }

    /// Returns the name to use if [`Self::table_name`] is the same for two collections.
    fn fallback_table_name(self, collection: &str) -> String {
        let hash = Digest::of_id(collection);
        match self {
            Self::Live => collection.into(),
            Self::Next => format!("_scrollgate_next_{hash}"),
            Self::Old => format!("_scrollgate_old_{hash}"),
        }
    }
}

/// A database connection, through which the tables of one feed or account are accessed.
pub struct Tables {
    pub database: Box<dyn Database>,
    /// The collection's name, or `_all` for an account.
    pub feed_name: String,
    /// How long the rows of [`Slot::Old`] are kept.
    pub keep_old: Duration,
    /// The quoted name of [`CURSORS_TABLE`].
    cursors_table: String,
    /// The results of [`Slot::fallback_table_name`] that are in use.
    fallback_names: BTreeSet<String>,
    /// The selected tenant, if the tables have a `tenant` column. See [`Self::select_tenant`].
    pub tenant: Option<String>,
    /// Set if checkpoints are reported to the provider.
    pub reports: Option<Reports>,
    /// Set if each live table has a view with typed columns.
    pub views: Option<Views>,
    /// Set if the tables are a relay's, whose changes also go into its queue.
    pub queue: Option<QueueWriter>,
}

impl Tables {
    pub fn open(target: &DatabaseTarget, feed_name: &str, mode: OpenMode) -> Result<Self> {
        if feed_name != ACCOUNT {
            feed_name
                .parse::<CollectionName>()
                .context("the URL must end in /feed/COLLECTION or /feed/_all")?;
        }
        let database = target.open(mode)?;
        Ok(Self {
            cursors_table: database.quote(CURSORS_TABLE),
            database,
            feed_name: feed_name.into(),
            keep_old: Duration::MAX,
            fallback_names: BTreeSet::new(),
            tenant: None,
            reports: None,
            views: None,
            queue: None,
        })
    }

    pub fn is_account(&self) -> bool {
        self.feed_name == ACCOUNT
    }

    /// Returns the name of the command that keeps these tables.
    pub fn command(&self) -> &'static str {
        if self.is_relay() { "relay" } else { "mirror" }
    }

    /// Tells the user how tables that differ from the feed are corrected.
    pub fn repair_advice(&self) -> &'static str {
        match self.is_relay() {
            true => "the relay will read the feed again, and send the differences",
            false => "`scrollgate verify` lists the rows that differ, and --repair corrects them",
        }
    }

    /// Returns the client for the selected tenant, if there is one, and otherwise `feed` itself.
    pub fn of_selected_tenant(&self, feed: &Feed) -> Feed {
        self.tenant.as_ref().map_or_else(|| feed.clone(), |tenant| feed.for_tenant(tenant))
    }

    /// Returns the unquoted name of a collection's table.
    pub fn table_name(&self, slot: Slot, collection: &str) -> String {
        let fallback = slot.fallback_table_name(collection);
        if self.fallback_names.contains(&fallback) { fallback } else { slot.table_name(collection) }
    }

    /// Chooses which of its two possible names a collection's table has.
    fn use_fallback_name(&mut self, slot: Slot, collection: &str, is_used: bool) {
        let fallback = slot.fallback_table_name(collection);
        if is_used {
            self.fallback_names.insert(fallback);
        } else {
            self.fallback_names.remove(&fallback);
        }
    }

    /// Returns the name of a collection's table, quoted for use in SQL.
    pub fn quoted_name(&self, slot: Slot, collection: &str) -> String {
        self.database.quote(&self.table_name(slot, collection))
    }

    /// Executes a statement that has no parameters.
    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.database.execute(sql, &[]).map(drop)
    }

    /// Runs a query that selects one text column of at most one row. NULL is returned as an empty string.
    pub fn query_value(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<String>> {
        let mut found = None;
        let sql = format!("SELECT found.*, '' FROM ({sql}) AS found");
        self.database.query(&sql, parameters, &mut |value, _| {
            found = Some(value.into());
            Ok(())
        })?;
        Ok(found)
    }

    /// Runs `work` within the current transaction. If it fails, undoes only its changes.
    pub fn savepoint<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.execute("SAVEPOINT attempt")?;
        let result = work(self);
        if result.is_err() {
            self.execute("ROLLBACK TO SAVEPOINT attempt")?;
        }
        self.execute("RELEASE SAVEPOINT attempt")?;
        result
    }

    /// Runs `work` in a transaction. Commits if `work` succeeds, and rolls back if it fails.
    pub fn transaction<T>(
        &mut self,
        mode: TransactionMode,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.database.begin(mode)?;
        match work(self) {
            Ok(value) => {
                self.execute("COMMIT")?;
                Ok(value)
            }
            Err(error) => {
                // Report the original error, even if the rollback also fails.
                let _ = self.execute("ROLLBACK");
                Err(error)
            }
        }
    }

    /// Takes the lock that makes this process the feed's only mirror in this database, and creates
    /// the cursors table. Fails if a table with the feed's name exists that no mirror created.
    pub fn claim(&mut self) -> Result<()> {
        let name = self.feed_name.clone();
        ensure!(
            self.database.try_lock(&name)?,
            "another {} is already running for {name} in this database",
            self.command()
        );
        if let Some(views) = &mut self.views {
            views.invalidate();
        }
        if self.read_cursor_row(&name)?.is_none() && self.is_name_taken(&name)? {
            bail!(
                "the table, view or index {name} was not made by a mirror; \
                 drop or rename it, or use another database"
            );
        }
        let columns = "name TEXT PRIMARY KEY, format TEXT NOT NULL, cursor TEXT NOT NULL";
        let created =
            self.execute(&format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.cursors_table));
        // In PostgreSQL, concurrent `CREATE TABLE IF NOT EXISTS` statements can fail for all
        // mirrors but one. Ignore the error if the table exists now.
        if !self.database.exists(CURSORS_TABLE)? {
            return created;
        }
        // The mirrors of two feeds must not share the tables of their rebuilds.
        let usual_name = Slot::Next.table_name(&name);
        let mut is_shared = false;
        let sql = format!("SELECT name, cursor FROM {} WHERE name <> $1", self.cursors_table);
        self.database.query(&sql, &[&name], &mut |other, _| {
            is_shared |= Slot::Next.table_name(other) == usual_name;
            Ok(())
        })?;
        self.use_fallback_name(Slot::Next, &name, is_shared);
        self.use_fallback_name(Slot::Old, &name, is_shared);
        Ok(())
    }

    /// Returns whether something in the database prevents creating a table with this name.
    fn is_name_taken(&mut self, name: &str) -> Result<bool> {
        self.database.free_name(name)?;
        self.move_view_aside(name)?;
        self.database.exists(name)
    }

    /// Returns the `cursor` column of a row in the cursors table. Fails if the row has an unknown
    /// format.
    fn read_cursor_row(&mut self, name: &str) -> Result<Option<String>> {
        let mut found = None;
        if self.database.exists(CURSORS_TABLE)? {
            let sql = format!("SELECT format, cursor FROM {} WHERE name = $1", self.cursors_table);
            let expected = self.format();
            self.database.query(&sql, &[name], &mut |format, cursor| {
                tenants::check_format(name, format, expected)?;
                found = Some(cursor.into());
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// Inserts or updates a row in the cursors table.
    fn write_cursor_row(&mut self, name: &str, cursor: &str) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} (name, format, cursor) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET cursor = excluded.cursor",
            self.cursors_table
        );
        let format = self.format();
        self.database.execute(&sql, &[name, format, cursor]).map(drop)
    }

    /// Returns the slot's cursor, or `None` if the slot is not in use.
    pub fn cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        match self.slot_cursor(slot)? {
            Some(_) if self.tenant.is_some() => self.tenant_cursor(slot),
            cursor => Ok(cursor),
        }
    }

    /// Returns the cursor in the slot's own row, or `None` if the slot has no tables.
    fn slot_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let name = self.table_name(slot, &self.feed_name);
        if self.is_account() || self.database.exists(&name)? {
            self.read_cursor_row(&name)
        } else {
            Ok(None)
        }
    }

    /// Locks the slot's row in the cursors table, and returns the cursor as [`Self::cursor`] does.
    /// Other writers to the slot wait until the current transaction ends.
    pub fn lock_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        if self.tenant.is_some() {
            return self.lock_tenant_cursor(slot);
        }
        let sql = format!("UPDATE {} SET cursor = cursor WHERE name = $1", self.cursors_table);
        self.database.execute(&sql, &[&self.table_name(slot, &self.feed_name)])?;
        self.cursor(slot)
    }

    /// Changes the slot's cursor from `from` to `to`, and fails if it is not `from`. This detects a
    /// second mirror even if the lock from [`Self::claim`] has failed to exclude it.
    pub fn move_cursor(&mut self, slot: Slot, from: &str, to: &str) -> Result<()> {
        if self.tenant.is_some() {
            return self.move_tenant_cursor(slot, from, to);
        }
        let sql = format!(
            "UPDATE {} SET cursor = $1 WHERE name = $2 AND cursor = $3",
            self.cursors_table
        );
        let moved =
            self.database.execute(&sql, &[to, &self.table_name(slot, &self.feed_name), from])?;
        ensure!(moved == 1, "something else has moved the cursor of {}", self.feed_name);
        Ok(())
    }

    /// Returns the collections that have a table in the slot. For a single feed, the result is
    /// always the feed's own collection.
    pub fn collections(&mut self, slot: Slot) -> Result<Vec<String>> {
        if !self.is_account() {
            return Ok(vec![self.feed_name.clone()]);
        }
        let prefix = slot.table_name(ACCOUNT) + "/";
        let mut listed = Vec::new();
        let sql = format!("SELECT name, cursor FROM {} ORDER BY cursor", self.cursors_table);
        self.database.query(&sql, &[], &mut |name, cursor| {
            if let Some(collection) = cursor.strip_prefix(&prefix) {
                listed.push((collection.to_owned(), name != slot.table_name(collection)));
            }
            Ok(())
        })?;
        let mut existing = Vec::new();
        for (collection, has_fallback_name) in listed {
            // Validate the name, because it is interpolated into SQL.
            collection.parse::<CollectionName>()?;
            self.use_fallback_name(slot, &collection, has_fallback_name);
            if self.database.exists(&self.table_name(slot, &collection))? {
                existing.push(collection);
            }
        }
        Ok(existing)
    }

    /// Creates an empty slot at `cursor`, and drops whatever the slot held before.
    pub fn create_slot(&mut self, slot: Slot, cursor: &str) -> Result<()> {
        if self.tenant.is_some() {
            return self.create_tenant_slot(slot, cursor);
        }
        self.drop_slot(slot)?;
        let name = self.table_name(slot, &self.feed_name);
        if !self.is_account() {
            self.recreate_table(&name)?;
        }
        self.write_cursor_row(&name, cursor)
    }

    /// Creates an empty table for one of an account's collections. Fails if a table with the
    /// collection's name exists and does not belong to the account's mirror.
    pub fn add_collection(&mut self, slot: Slot, collection: &str) -> Result<()> {
        collection
            .parse::<CollectionName>()
            .context("the feed contains an invalid collection name")?;
        if self.tenant.is_some() && self.collections(slot)?.iter().any(|name| name == collection) {
            // The table was created for another tenant.
            return Ok(());
        }
        let is_ours = self.read_cursor_row(collection)? == Some(format!("{ACCOUNT}/{collection}"));
        let is_taken = self.is_name_taken(collection)?;
        ensure!(
            is_ours || !is_taken,
            "the table, view or index {collection} does not belong to this account's mirror; \
             drop or rename it, or use another database"
        );
        let owner = format!("{}/{collection}", slot.table_name(ACCOUNT));
        let current_owner = self.read_cursor_row(&slot.table_name(collection))?;
        self.use_fallback_name(slot, collection, current_owner.is_some_and(|other| other != owner));
        let name = self.table_name(slot, collection);
        self.recreate_table(&name)?;
        self.write_cursor_row(&name, &owner)
    }

    /// Creates an empty table, replacing any table of the same name.
    fn recreate_table(&mut self, name: &str) -> Result<()> {
        self.drop_table(name)?;
        // PostgreSQL would name the key's index `TABLE_pkey`, which may be a collection's name. The
        // name is random because a renamed table keeps its index.
        let key = format!("CONSTRAINT _scrollgate_key_{:016x} PRIMARY KEY", rand::random::<u64>());
        let columns = match self.tenant {
            None => format!("id TEXT NOT NULL {key}, object TEXT NOT NULL"),
            Some(_) => format!(
                "tenant TEXT NOT NULL, id TEXT NOT NULL, object TEXT NOT NULL, {key} (tenant, id)"
            ),
        };
        let sql = format!("CREATE TABLE {} ({columns})", self.database.quote(name));
        self.execute(&sql).with_context(|| format!("cannot create the table {name}"))
    }

    /// Drops a table if it exists. `DROP TABLE IF EXISTS` would fail in SQLite for the name of a
    /// built-in virtual table, such as `json_each`.
    fn drop_table(&mut self, name: &str) -> Result<()> {
        self.database.free_name(name)?;
        if self.database.exists(name)? {
            self.execute(&format!("DROP TABLE {}", self.database.quote(name)))?;
        }
        Ok(())
    }

    /// Drops the slot's tables, and deletes their rows from the cursors table.
    pub fn drop_slot(&mut self, slot: Slot) -> Result<()> {
        if self.tenant.is_some() {
            return self.drop_tenant_slot(slot);
        }
        let sql = format!("DELETE FROM {} WHERE name = $1", self.cursors_table);
        for collection in self.collections(slot)? {
            self.drop_table(&self.table_name(slot, &collection))?;
            self.database.execute(&sql, &[&self.table_name(slot, &collection)])?;
        }
        self.database.execute(&sql, &[&self.table_name(slot, &self.feed_name)]).map(drop)
    }
}
