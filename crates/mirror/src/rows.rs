//! Reading, changing, comparing and copying the rows of a slot's tables.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use scrollgate_protocol::{Digest, Tally};

use crate::{
    database::EachRow,
    progress,
    table::{Slot, Tables},
};

/// By id, the object's text, or `None` to delete it.
pub type Changes = BTreeMap<String, Option<String>>;
/// By collection.
pub type Tallies = BTreeMap<String, Tally>;

/// A row that is not even JSON gets a digest too, so that it is named as different.
pub fn digest(id: &str, object: &str) -> Digest {
    Digest::of_text(id, object).unwrap_or_else(|_| Digest::of(&[id.as_bytes(), object.as_bytes()]))
}

impl Tables {
    pub fn scan(&mut self, slot: Slot, collection: &str, each: EachRow) -> Result<()> {
        let (rows, sql) = (
            progress("reading rows", None),
            format!("SELECT id, object FROM {}", self.sql(slot, collection)),
        );
        self.database.query(&sql, &[], &mut |id, object| {
            rows.inc(1);
            each(id, object)
        })
    }

    pub fn tally(&mut self, slot: Slot, collection: &str) -> Result<Tally> {
        let mut tally = Tally::default();
        self.scan(slot, collection, &mut |id, object| {
            tally.replace(None, Some(digest(id, object)));
            Ok(())
        })?;
        Ok(tally)
    }

    pub fn counts(&mut self, slot: Slot) -> Result<BTreeMap<String, u64>> {
        let mut counts = BTreeMap::new();
        for collection in self.collections(slot)? {
            let sql =
                format!("SELECT CAST(count(*) AS TEXT), '' FROM {}", self.sql(slot, &collection));
            let count = counts.entry(collection).or_default();
            self.database
                .query(&sql, &[], &mut |text, _| Ok(text.parse().map(|it| *count = it)?))?;
        }
        Ok(counts)
    }

    /// Also brings `tally` up to date.
    pub fn apply(
        &mut self,
        slot: Slot,
        collection: &str,
        changes: &Changes,
        tally: &mut Tally,
    ) -> Result<()> {
        let (table, ids) =
            (self.sql(slot, collection), Vec::from_iter(changes.keys().map(String::as_str)));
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

    pub fn clear(&mut self, slot: Slot, collection: &str) -> Result<()> {
        self.run(&format!("DELETE FROM {}", self.sql(slot, collection)))
    }

    /// Each collection of either slot, with what to select from in each. A missing table is empty.
    fn pair(&mut self, slots: [Slot; 2]) -> Result<BTreeMap<String, [Option<String>; 2]>> {
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for (side, slot) in slots.into_iter().enumerate() {
            for collection in self.collections(slot)? {
                let table = self.sql(slot, &collection);
                pairs.entry(collection).or_default()[side] = Some(table);
            }
        }
        Ok(pairs)
    }

    /// Gives each id in which the live tables differ, with `missing`, `extra` or `different`.
    pub fn differences(&mut self, from: Slot, each: EachRow) -> Result<()> {
        for (collection, tables) in self.pair([Slot::Live, from])? {
            let [live, right] = tables.map(|table| table.unwrap_or_else(|| NO_ROWS.into()));
            let sql = format!(
                "SELECT r.id, CASE WHEN l.id IS NULL THEN 'missing' ELSE 'different' END
                 FROM {right} r LEFT JOIN {live} l ON l.id = r.id WHERE l.object IS DISTINCT FROM r.object
                 UNION ALL
                 SELECT id, 'extra' FROM {live} l WHERE NOT EXISTS (SELECT 1 FROM {right} r WHERE r.id = l.id)"
            );
            let collection = self.is_account().then_some(&*collection);
            self.database
                .query(&sql, &[], &mut |id, how| each(&crate::label(collection, id), how))?;
        }
        Ok(())
    }

    /// Makes `to` a copy of `from`, cursor included. It changes only the rows that differ, and never
    /// replaces a table, so that views, indexes and grants on it stay.
    pub fn copy(&mut self, from: Slot, to: Slot) -> Result<()> {
        let cursor = self.cursor(from)?.context("the table to copy is gone")?;
        match self.hold_cursor(to)? {
            Some(old) => self.move_cursor(to, &old, &cursor)?,
            None => self.create(to, &cursor)?,
        }
        for (collection, [source, target]) in self.pair([from, to])? {
            if target.is_none() {
                self.add(to, &collection)?;
            }
            let (from, to) = (source.unwrap_or_else(|| NO_ROWS.into()), self.sql(to, &collection));
            self.run(&format!(
                "DELETE FROM {to} AS t WHERE NOT EXISTS (SELECT 1 FROM {from} f WHERE f.id = t.id)"
            ))?;
            self.run(&format!(
                "INSERT INTO {to} (id, object) SELECT id, object FROM {from} f
                 WHERE NOT EXISTS (SELECT 1 FROM {to} t WHERE t.id = f.id AND t.object = f.object)
                 ON CONFLICT (id) DO UPDATE SET object = excluded.object"
            ))?;
        }
        Ok(())
    }
}

const NO_ROWS: &str = "(SELECT '' AS id, '' AS object WHERE 1 = 0)";
