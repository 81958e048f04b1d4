//! A collection's tables and their cursors. How they lie in the database is a stored format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use scrollgate_protocol::{CollectionName, Digest, Tally};

use crate::{
    Target,
    database::{Database, EachRow, Intent},
    progress,
};

const FORMAT: &str = "1";
/// No collection's name starts with an underscore, so none can clash.
const CURSORS: &str = "_scrollgate_cursors";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// The table that is named after the collection.
    Live,
    /// A rebuild that is under way.
    Next,
    /// What the last switch replaced.
    Old,
}

/// By id, the object's text, or `None` to delete it.
pub type Changes = BTreeMap<String, Option<String>>;

/// A row that is not even JSON gets a digest too, so that it is named as different.
pub fn digest(id: &str, object: &str) -> Digest {
    Digest::of_text(id, object).unwrap_or_else(|_| Digest::of(&[id.as_bytes(), object.as_bytes()]))
}

pub struct Tables {
    database: Box<dyn Database>,
    pub collection: CollectionName,
    cursors: String,
}

impl Tables {
    pub fn open(target: &Target, collection: &str, may_create: bool) -> Result<Self> {
        let collection = collection.parse().context("the URL must end in /feed/COLLECTION")?;
        let database = target.open(may_create)?;
        Ok(Self { cursors: database.quote(CURSORS), database, collection })
    }

    /// PostgreSQL cuts names at 63 bytes, which a collection's may have, so the others have a hash.
    fn name(&self, slot: Slot) -> String {
        let hash = Digest::of_id(&self.collection).0 >> 96;
        match slot {
            Slot::Live => self.collection.to_string(),
            Slot::Next => format!("_scrollgate_next_{:.32}_{hash:08x}", self.collection),
            Slot::Old => format!("_scrollgate_old_{:.32}_{hash:08x}", self.collection),
        }
    }

    fn sql(&self, slot: Slot) -> String {
        self.database.quote(&self.name(slot))
    }

    fn run(&mut self, sql: &str) -> Result<()> {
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

    /// Becomes the one mirror of the collection's table.
    pub fn claim(&mut self) -> Result<()> {
        let name = self.name(Slot::Live);
        ensure!(self.database.lock(&name)?, "another mirror is keeping the table {name}");
        if self.database.exists(&name)? && self.cursor(Slot::Live)?.is_none() {
            bail!("the table {name} was not made by a mirror; drop it, or use another database");
        }
        let columns = "name TEXT PRIMARY KEY, format TEXT NOT NULL, cursor TEXT NOT NULL";
        let created = self.run(&format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.cursors));
        // In PostgreSQL, all but one of the mirrors that create it at the same moment fail.
        if self.database.exists(CURSORS)? { Ok(()) } else { created }
    }

    /// `None` unless the slot has a table.
    pub fn cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let (name, mut found) = (self.name(slot), None);
        if self.database.exists(CURSORS)? && self.database.exists(&name)? {
            let sql = format!("SELECT format, cursor FROM {} WHERE name = $1", self.cursors);
            self.database.query(&sql, &[&name], &mut |format, cursor| {
                ensure!(format == FORMAT, "a newer scrollgate keeps the table {name}; upgrade");
                found = Some(cursor.into());
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// Also keeps other writers of the slot waiting until the transaction ends.
    pub fn hold_cursor(&mut self, slot: Slot) -> Result<Option<String>> {
        let sql = format!("UPDATE {} SET cursor = cursor WHERE name = $1", self.cursors);
        self.database.execute(&sql, &[&self.name(slot)])?;
        self.cursor(slot)
    }

    /// Fails if the cursor is not `from`, which holds even where the lock did not.
    pub fn move_cursor(&mut self, slot: Slot, from: &str, to: &str) -> Result<()> {
        let sql =
            format!("UPDATE {} SET cursor = $1 WHERE name = $2 AND cursor = $3", self.cursors);
        let moved = self.database.execute(&sql, &[to, &self.name(slot), from])?;
        ensure!(moved == 1, "something else has moved the cursor of {}", self.collection);
        Ok(())
    }

    /// Makes an empty table, in place of any other.
    pub fn create(&mut self, slot: Slot, cursor: &str) -> Result<()> {
        self.remove(slot)?;
        self.run(&format!(
            "CREATE TABLE {} (id TEXT NOT NULL PRIMARY KEY, object TEXT NOT NULL)",
            self.sql(slot)
        ))?;
        let sql =
            format!("INSERT INTO {} (name, format, cursor) VALUES ($1, $2, $3)", self.cursors);
        self.database.execute(&sql, &[&self.name(slot), FORMAT, cursor]).map(drop)
    }

    pub fn remove(&mut self, slot: Slot) -> Result<()> {
        self.run(&format!("DROP TABLE IF EXISTS {}", self.sql(slot)))?;
        let sql = format!("DELETE FROM {} WHERE name = $1", self.cursors);
        self.database.execute(&sql, &[&self.name(slot)]).map(drop)
    }

    pub fn scan(&mut self, slot: Slot, each: EachRow) -> Result<()> {
        let rows = progress("reading rows", None);
        self.database.query(
            &format!("SELECT id, object FROM {}", self.sql(slot)),
            &[],
            &mut |id, object| {
                rows.inc(1);
                each(id, object)
            },
        )
    }

    pub fn tally(&mut self, slot: Slot) -> Result<Tally> {
        let mut tally = Tally::default();
        self.scan(slot, &mut |id, object| {
            tally.replace(None, Some(digest(id, object)));
            Ok(())
        })?;
        Ok(tally)
    }

    pub fn count(&mut self, slot: Slot) -> Result<u64> {
        let (sql, mut count) =
            (format!("SELECT CAST(count(*) AS TEXT), '' FROM {}", self.sql(slot)), 0);
        self.database.query(&sql, &[], &mut |text, _| Ok(text.parse().map(|it| count = it)?))?;
        Ok(count)
    }

    /// Also brings `tally` up to date.
    pub fn apply(&mut self, slot: Slot, changes: &Changes, tally: &mut Tally) -> Result<()> {
        let (table, ids) = (self.sql(slot), Vec::from_iter(changes.keys().map(String::as_str)));
        let mut deletes = Vec::new();
        self.database.get(&table, &ids, &mut |id, old| {
            tally.replace(Some(digest(id, old)), None);
            deletes.extend(changes.get_key_value(id).filter(|it| it.1.is_none()).map(|it| &**it.0));
            Ok(())
        })?;
        let upserts = changes.iter().filter_map(|(id, new)| Some((id.as_str(), new.as_deref()?)));
        let upserts: Vec<_> = upserts.collect();
        upserts.iter().for_each(|(id, new)| tally.replace(None, Some(digest(id, new))));
        if !deletes.is_empty() {
            self.database.delete(&table, &deletes)?;
        }
        self.database.upsert(&table, &upserts)
    }

    /// Gives each id in which the live table differs, with `missing`, `extra` or `different`.
    pub fn differences(&mut self, from: Slot, each: EachRow) -> Result<()> {
        let (live, right) = (self.sql(Slot::Live), self.sql(from));
        let sql = format!(
            "SELECT r.id, CASE WHEN l.id IS NULL THEN 'missing' ELSE 'different' END
             FROM {right} r LEFT JOIN {live} l ON l.id = r.id WHERE l.object IS DISTINCT FROM r.object
             UNION ALL
             SELECT id, 'extra' FROM {live} l WHERE NOT EXISTS (SELECT 1 FROM {right} r WHERE r.id = l.id)"
        );
        self.database.query(&sql, &[], each)
    }

    /// Makes `to` a copy of `from`, cursor included. It changes only the rows that differ, and never
    /// replaces the table, so that views, indexes and grants on it stay.
    pub fn copy(&mut self, from: Slot, to: Slot) -> Result<()> {
        let cursor = self.cursor(from)?.context("the table to copy is gone")?;
        match self.hold_cursor(to)? {
            Some(old) => self.move_cursor(to, &old, &cursor)?,
            None => self.create(to, &cursor)?,
        }
        let (from, to) = (self.sql(from), self.sql(to));
        self.run(&format!(
            "DELETE FROM {to} AS t WHERE NOT EXISTS (SELECT 1 FROM {from} f WHERE f.id = t.id)"
        ))?;
        self.run(&format!(
            "INSERT INTO {to} (id, object) SELECT id, object FROM {from} f
             WHERE NOT EXISTS (SELECT 1 FROM {to} t WHERE t.id = f.id AND t.object = f.object)
             ON CONFLICT (id) DO UPDATE SET object = excluded.object"
        ))
    }
}
