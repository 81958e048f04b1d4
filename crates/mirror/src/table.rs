//! The tables of a feed or an account, and their cursors. How they lie in the database is a stored format.

use anyhow::{Context, Result, bail, ensure};
use scrollgate_protocol::{ACCOUNT, CollectionName, Digest};

use crate::{
    Target,
    database::{Database, Intent},
};

const FORMAT: &str = "1";
/// No collection's name starts with an underscore, so none can clash.
///
/// A feed's table has a row here with its cursor. An account has such a row without a table, and the
/// row of each of its tables has `ACCOUNT'S ROW/COLLECTION` in place of a cursor.
const CURSORS: &str = "_scrollgate_cursors";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// The tables that are named after their collections.
    Live,
    /// A rebuild that is under way.
    Next,
    /// What the last switch replaced.
    Old,
}

impl Slot {
    /// PostgreSQL cuts names at 63 bytes, which a collection's may have, so the others have a hash.
    fn name(self, collection: &str) -> String {
        let hash = Digest::of_id(collection).0 >> 96;
        match self {
            Self::Live => collection.into(),
            Self::Next => format!("_scrollgate_next_{collection:.32}_{hash:08x}"),
            Self::Old => format!("_scrollgate_old_{collection:.32}_{hash:08x}"),
        }
    }
}

pub struct Tables {
    pub database: Box<dyn Database>,
    /// A collection, or `_all`.
    pub feed: String,
    cursors: String,
}

impl Tables {
    pub fn open(target: &Target, feed: &str, may_create: bool) -> Result<Self> {
        if feed != ACCOUNT {
            feed.parse::<CollectionName>()
                .context("the URL must end in /feed/COLLECTION or /feed/_all")?;
        }
        let database = target.open(may_create)?;
        Ok(Self { cursors: database.quote(CURSORS), database, feed: feed.into() })
    }

    pub fn is_account(&self) -> bool {
        self.feed == ACCOUNT
    }

    pub fn sql(&self, slot: Slot, collection: &str) -> String {
        self.database.quote(&slot.name(collection))
    }

    pub fn run(&mut self, sql: &str) -> Result<()> {
        self.database.execute(sql, &[]).map(drop)
    }

    pub fn transaction<T>(
        &mut self,
        intent: Intent,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.database.begin(intent)?;
        let done = work(self).inspect_err(|_| drop(self.run("ROLLBACK")))?;
        self.run("COMMIT").map(|()| done)
    }

    /// Becomes the one mirror of the feed in this database.
    pub fn claim(&mut self) -> Result<()> {
        let name = self.feed.clone();
        ensure!(self.database.lock(&name)?, "another mirror is keeping {name} in this database");
        if self.database.exists(&name)? && self.row(&name)?.is_none() {
            bail!("the table {name} was not made by a mirror; drop it, or use another database");
        }
        let columns = "name TEXT PRIMARY KEY, format TEXT NOT NULL, cursor TEXT NOT NULL";
        let created = self.run(&format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.cursors));
        // In PostgreSQL, all but one of the mirrors that create it at the same moment fail.
        if self.database.exists(CURSORS)? { Ok(()) } else { created }
    }

    fn row(&mut self, name: &str) -> Result<Option<String>> {
        let mut found = None;
        if self.database.exists(CURSORS)? {
            let sql = format!("SELECT format, cursor FROM {} WHERE name = $1", self.cursors);
            self.database.query(&sql, &[name], &mut |format, cursor| {
                ensure!(format == FORMAT, "a newer scrollgate keeps the table {name}; upgrade");
                found = Some(cursor.into());
                Ok(())
            })?;
        }
        Ok(found)
    }

    fn put_row(&mut self, name: &str, cursor: &str) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} (name, format, cursor) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET cursor = excluded.cursor",
            self.cursors
        );
        self.database.execute(&sql, &[name, FORMAT, cursor]).map(drop)
    }

    /// `None` unless the slot is in use.
    pub fn cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let name = slot.name(&self.feed);
        if self.is_account() || self.database.exists(&name)? { self.row(&name) } else { Ok(None) }
    }

    /// Also keeps other writers of the slot waiting until the transaction ends.
    pub fn hold_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let sql = format!("UPDATE {} SET cursor = cursor WHERE name = $1", self.cursors);
        self.database.execute(&sql, &[&slot.name(&self.feed)])?;
        self.cursor(slot)
    }

    /// Fails if the cursor is not `from`, which holds even where the lock did not.
    pub fn move_cursor(&mut self, slot: Slot, from: &str, to: &str) -> Result<()> {
        let sql =
            format!("UPDATE {} SET cursor = $1 WHERE name = $2 AND cursor = $3", self.cursors);
        let moved = self.database.execute(&sql, &[to, &slot.name(&self.feed), from])?;
        ensure!(moved == 1, "something else has moved the cursor of {}", self.feed);
        Ok(())
    }

    /// Those that have a table in the slot.
    pub fn collections(&mut self, slot: Slot) -> Result<Vec<String>> {
        if !self.is_account() {
            return Ok(vec![self.feed.clone()]);
        }
        let (prefix, mut listed) = (slot.name(ACCOUNT) + "/", Vec::new());
        let sql = format!("SELECT name, cursor FROM {} ORDER BY cursor", self.cursors);
        self.database.query(&sql, &[], &mut |_, cursor| {
            listed.extend(cursor.strip_prefix(&prefix).map(String::from));
            Ok(())
        })?;
        let mut existing = Vec::new();
        for collection in listed {
            // It goes into SQL.
            collection.parse::<CollectionName>()?;
            existing.extend(self.database.exists(&slot.name(&collection))?.then_some(collection));
        }
        Ok(existing)
    }

    /// Makes the slot empty, in place of whatever it held.
    pub fn create(&mut self, slot: Slot, cursor: &str) -> Result<()> {
        self.remove(slot)?;
        let name = slot.name(&self.feed);
        if !self.is_account() {
            self.create_table(&name)?;
        }
        self.put_row(&name, cursor)
    }

    /// Gives one of an account's collections an empty table.
    pub fn add(&mut self, slot: Slot, collection: &str) -> Result<()> {
        collection.parse::<CollectionName>().context("the feed names a bad collection")?;
        let is_ours = self.row(collection)? == Some(format!("{ACCOUNT}/{collection}"));
        ensure!(
            is_ours || !self.database.exists(collection)?,
            "the table {collection} is not this account's mirror; drop it, or use another database"
        );
        self.create_table(&slot.name(collection))?;
        self.put_row(&slot.name(collection), &format!("{}/{collection}", slot.name(ACCOUNT)))
    }

    fn create_table(&mut self, name: &str) -> Result<()> {
        let table = self.database.quote(name);
        self.run(&format!("DROP TABLE IF EXISTS {table}"))?;
        self.run(&format!(
            "CREATE TABLE {table} (id TEXT NOT NULL PRIMARY KEY, object TEXT NOT NULL)"
        ))
    }

    pub fn remove(&mut self, slot: Slot) -> Result<()> {
        let sql = format!("DELETE FROM {} WHERE name = $1", self.cursors);
        for collection in self.collections(slot)? {
            self.run(&format!("DROP TABLE IF EXISTS {}", self.sql(slot, &collection)))?;
            self.database.execute(&sql, &[&slot.name(&collection)])?;
        }
        self.database.execute(&sql, &[&slot.name(&self.feed)]).map(drop)
    }
}
