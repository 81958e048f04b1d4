//! The methods of [`Tables`] that read, change, compare and copy rows.

use std::{
    collections::BTreeMap,
    thread::{self, ScopedJoinHandle},
};

use anyhow::{Context, Result};
use scrollgate_protocol::{Digest, Tally};

use crate::{
    database::{ON_CONFLICT, ON_TENANT_CONFLICT, RowCallback},
    progress,
    tables::{Slot, Tables},
};

/// Changes to one table. Maps an id to the object's new JSON text, or to `None` for a delete.
pub type Changes = BTreeMap<String, Option<String>>;
/// The count and checksum of each table, by collection name.
pub type Tallies = BTreeMap<String, Tally>;

/// Hashing a row takes as long as writing it, so from this many rows on, another thread does it meanwhile.
const MIN_ROWS_FOR_THREAD: usize = 100;
/// A subquery without rows, which is used in place of a table that does not exist.
const NO_ROWS: &str = "(SELECT '' AS id, '' AS object WHERE 1 = 0)";

/// Returns a row's digest. A row that is not valid JSON is hashed as raw bytes, so that it is
/// reported as different instead of causing an error.
pub fn digest(id: &str, object: &str) -> Digest {
    Digest::of_text(id, object).unwrap_or_else(|_| Digest::of(&[id.as_bytes(), object.as_bytes()]))
}

impl Tables {
    /// Calls `on_row` with the id and object of every row in a table.
    pub fn scan(&mut self, slot: Slot, collection: &str, on_row: RowCallback) -> Result<()> {
        let bar = progress("reading rows", None);
        let sql = format!("SELECT id, object FROM {} r", self.selected_rows(slot, collection));
        self.database.query(&sql, self.tenant.as_deref().as_slice(), &mut |id, object| {
            bar.inc(1);
            if let Some(views) = &mut self.views {
                views.observe(collection, object);
            }
            on_row(id, object)
        })
    }

    /// Computes a table's count and checksum by reading all of its rows.
    pub fn compute_tally(&mut self, slot: Slot, collection: &str) -> Result<Tally> {
        let mut tally = Tally::default();
        self.scan(slot, collection, &mut |id, object| {
            tally.replace(None, Some(digest(id, object)));
            Ok(())
        })?;
        Ok(tally)
    }

    /// Returns the number of rows in each table of a slot, by collection name.
    pub fn row_counts(&mut self, slot: Slot) -> Result<BTreeMap<String, u64>> {
        let mut counts = BTreeMap::new();
        for collection in self.collections(slot)? {
            // `Database::query` expects exactly two text columns.
            let sql = format!(
                "SELECT CAST(count(*) AS TEXT), '' FROM {} r",
                self.selected_rows(slot, &collection)
            );
            let count = counts.entry(collection).or_default();
            self.database.query(&sql, self.tenant.as_deref().as_slice(), &mut |text, _| {
                *count = text.parse()?;
                Ok(())
            })?;
        }
        Ok(counts)
    }

    /// Writes `changes` to a table. Updates `tally` by subtracting the digests of the old rows and
    /// adding those of the new ones.
    pub fn apply_changes(
        &mut self,
        slot: Slot,
        collection: &str,
        changes: &Changes,
        tally: &mut Tally,
    ) -> Result<()> {
        let hash = || {
            let upserts = changes.iter().filter_map(|(id, new)| Some((id, new.as_ref()?)));
            Vec::from_iter(upserts.map(|(id, new)| digest(id, new)))
        };
        let new_digests = thread::scope(|scope| {
            let hashing = (changes.len() >= MIN_ROWS_FOR_THREAD).then(|| scope.spawn(hash));
            self.write_changes(slot, collection, changes, tally)?;
            let join = |thread: ScopedJoinHandle<_>| thread.join().expect("hashing does not panic");
            anyhow::Ok(hashing.map_or_else(hash, join))
        })?;
        for new in new_digests {
            tally.replace(None, Some(new));
        }
        Ok(())
    }

    /// Writes `changes` to a table, and subtracts the digests of the old rows from `tally`.
    fn write_changes(
        &mut self,
        slot: Slot,
        collection: &str,
        changes: &Changes,
        tally: &mut Tally,
    ) -> Result<()> {
        let table = self.quoted_name(slot, collection);
        let deletes = changes.iter().filter(|(_, new)| new.is_none());
        let deletes = Vec::from_iter(deletes.map(|(id, _)| id.as_str()));
        let upserts = changes.iter().filter_map(|(id, new)| Some((id.as_str(), new.as_deref()?)));
        let upserts: Vec<_> = upserts.collect();
        if let Some(views) = &mut self.views {
            for (_, new) in &upserts {
                views.observe(collection, new);
            }
        }
        let mut subtract = |id: &str, old: &str| {
            tally.replace(Some(digest(id, old)), None);
            Ok(())
        };
        self.database.exempt_from_count(Some(&self.table_name(slot, collection)))?;
        if !deletes.is_empty() {
            self.database.get_rows(&table, &deletes, &mut subtract)?;
            self.database.delete(&table, &deletes)?;
        }
        self.database.upsert(&table, &upserts, &mut subtract)?;
        self.database.exempt_from_count(None)
    }

    /// Deletes all rows of a table.
    pub fn clear(&mut self, slot: Slot, collection: &str) -> Result<()> {
        let filter = if self.tenant.is_some() { "WHERE tenant = $1" } else { "" };
        let sql = format!("DELETE FROM {} {filter}", self.quoted_name(slot, collection));
        self.execute_for_tenant(&sql)
    }

    /// Executes a statement whose parameter is the selected tenant, if there is one.
    fn execute_for_tenant(&mut self, sql: &str) -> Result<()> {
        self.database.execute(sql, self.tenant.as_deref().as_slice()).map(drop)
    }

    /// Maps each collection that is in either slot to its [rows](Self::selected_rows) in the two. An
    /// entry is `None` if that slot has no table for the collection.
    fn pair_tables(&mut self, slots: [Slot; 2]) -> Result<BTreeMap<String, [Option<String>; 2]>> {
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for (side, slot) in slots.into_iter().enumerate() {
            for collection in self.collections(slot)? {
                let table = self.selected_rows(slot, &collection);
                pairs.entry(collection).or_default()[side] = Some(table);
            }
        }
        Ok(pairs)
    }

    /// Compares the live tables with those in `reference`. For each row that differs, calls
    /// `on_row` with its [label](crate::label) and with `missing`, `extra` or `different`, which
    /// describes the live row.
    pub fn for_each_difference(&mut self, reference: Slot, on_row: RowCallback) -> Result<()> {
        for (collection, tables) in self.pair_tables([Slot::Live, reference])? {
            let [live, expected] = tables.map(|table| table.unwrap_or_else(|| NO_ROWS.into()));
            let sql = format!(
                "SELECT r.id, CASE WHEN l.id IS NULL THEN 'missing' ELSE 'different' END
                 FROM {expected} r LEFT JOIN {live} l ON l.id = r.id WHERE l.object IS DISTINCT FROM r.object
                 UNION ALL
                 SELECT id, 'extra' FROM {live} l WHERE NOT EXISTS (SELECT 1 FROM {expected} r WHERE r.id = l.id)"
            );
            let collection = self.is_account().then_some(&*collection);
            self.database.query(
                &sql,
                self.tenant.as_deref().as_slice(),
                &mut |id, difference| on_row(&crate::label(collection, id), difference),
            )?;
        }
        Ok(())
    }

    /// Copies the rows and the cursor of slot `from` to slot `to`. Only the rows that differ are
    /// written, and existing tables are not replaced, so their views, indexes and grants are kept.
    pub fn copy_slot(&mut self, from: Slot, to: Slot) -> Result<()> {
        let cursor = self.cursor(from)?.context("the table to copy no longer exists")?;
        match self.lock_cursor(to)? {
            Some(old) => self.move_cursor(to, &old, &cursor)?,
            None => self.create_slot(to, &cursor)?,
        }
        for (collection, [source, target]) in self.pair_tables([from, to])? {
            if target.is_none() {
                self.add_collection(to, &collection)?;
            }
            let source = source.unwrap_or_else(|| NO_ROWS.into());
            let target = self.quoted_name(to, &collection);
            let (column, value, filter, on_conflict) = match self.tenant {
                Some(_) => ("tenant,", "$1,", "t.tenant = $1 AND", ON_TENANT_CONFLICT),
                None => ("", "", "", ON_CONFLICT),
            };
            self.execute_for_tenant(&format!(
                "DELETE FROM {target} AS t
                 WHERE {filter} NOT EXISTS (SELECT 1 FROM {source} f WHERE f.id = t.id)"
            ))?;
            self.execute_for_tenant(&format!(
                "INSERT INTO {target} AS target ({column} id, object)
                 SELECT {value} id, object FROM {source} f WHERE NOT EXISTS
                 (SELECT 1 FROM {target} t WHERE {filter} t.id = f.id AND t.object = f.object)
                 {on_conflict}"
            ))?;
        }
        Ok(())
    }
}
