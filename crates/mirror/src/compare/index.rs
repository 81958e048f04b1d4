//! Digests in the order of the `digests` route, and the walk down its prefixes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rusqlite::{Connection, params};
use scrollgate_client::{Bucket, Feed, Line, Lines};
use scrollgate_protocol::{Digest, Tally};

use super::{Difference, Suspects, scratch};
use crate::{label, next_line, rows::digest, wait};

pub struct Index(Connection);

/// The feed's changes that the index does not have yet.
struct Backlog<'a> {
    feed: &'a Feed,
    /// The one that is compared, if the feed is an account.
    collection: Option<&'a str>,
    applied_to: String,
    lines: Lines,
    ahead: Option<Line>,
}

impl Index {
    pub fn new() -> Result<Self> {
        scratch("CREATE TABLE objects (hash BLOB PRIMARY KEY, id, digest) WITHOUT ROWID").map(Self)
    }

    /// `None` removes the id.
    pub fn set(&self, id: &str, digest: Option<Digest>) -> Result<()> {
        let hash = Digest::of_id(id).0.to_be_bytes();
        match digest.map(|digest| digest.0.to_be_bytes()) {
            Some(digest) => self
                .0
                .prepare_cached("REPLACE INTO objects VALUES (?, ?, ?)")?
                .execute(params![hash, id, digest])?,
            None => self.0.prepare_cached("DELETE FROM objects WHERE hash = ?")?.execute([hash])?,
        };
        Ok(())
    }

    /// The index must stand at `cursor`. Among the suspects can be ids that have changed since.
    pub fn compare(
        self,
        feed: &Feed,
        collection: Option<&str>,
        cursor: &str,
        suspects: &Suspects,
    ) -> Result<()> {
        let (own, mut prefixes) =
            (feed.sibling(collection.unwrap_or(feed.collection())), vec![String::new()]);
        let mut backlog = Backlog {
            feed,
            collection,
            applied_to: cursor.into(),
            lines: feed.catch_up(cursor),
            ahead: None,
        };
        while let Some(prefix) = prefixes.pop() {
            let theirs = wait(own.digests(&prefix))?;
            // Otherwise every live write would send the walk down its prefix.
            match collection {
                None => backlog.apply_up_to(&theirs.cursor, &self)?,
                // An account's cursors cannot be compared with a feed's.
                Some(_) => backlog.apply_all(&self)?,
            }
            let (mut objects, mut sums) = (BTreeMap::new(), BTreeMap::new());
            for bucket in theirs.buckets {
                match bucket {
                    Bucket::Object { object_id, digest } => drop(objects.insert(object_id, digest)),
                    Bucket::Prefix { prefix, tally } => drop(sums.insert(prefix, tally)),
                }
            }
            if sums.is_empty() {
                self.compare_objects(&prefix, objects, |id, how| {
                    suspects.add(&label(collection, id), how)
                })?;
            } else {
                prefixes.extend(self.differing_prefixes(&prefix, &sums)?);
            }
        }
        Ok(())
    }

    fn each_under(
        &self,
        prefix: &str,
        mut each: impl FnMut(u128, &str, Digest) -> Result<()>,
    ) -> Result<()> {
        let (first, last) =
            Digest::starting_with(prefix).context("the prefix is too long")?.into_inner();
        let mut statement =
            self.0.prepare_cached("SELECT * FROM objects WHERE hash BETWEEN ? AND ?")?;
        let mut rows = statement.query([first.to_be_bytes(), last.to_be_bytes()])?;
        while let Some(row) = rows.next()? {
            let number = |column| row.get(column).map(u128::from_be_bytes);
            each(number(0)?, row.get_ref(1)?.as_str()?, Digest(number(2)?))?;
        }
        Ok(())
    }

    fn differing_prefixes(
        &self,
        prefix: &str,
        theirs: &BTreeMap<String, Tally>,
    ) -> Result<Vec<String>> {
        let mut ours = [Tally::default(); 256];
        self.each_under(prefix, |hash, _, digest| {
            ours[usize::from(hash.to_be_bytes()[prefix.len() / 2])].replace(None, Some(digest));
            Ok(())
        })?;
        let longer =
            (0..).zip(ours).map(|(byte, ours): (u16, _)| (format!("{prefix}{byte:02x}"), ours));
        let differs = |(prefix, ours): &(String, Tally)| {
            theirs.get(prefix).copied().unwrap_or_default() != *ours
        };
        Ok(longer.filter(differs).map(|(prefix, _)| prefix).collect())
    }

    fn compare_objects(
        &self,
        prefix: &str,
        mut theirs: BTreeMap<String, Digest>,
        suspect: impl Fn(&str, Difference) -> Result<()>,
    ) -> Result<()> {
        self.each_under(prefix, |_, id, ours| match theirs.remove(id) {
            None => suspect(id, Difference::Extra),
            Some(theirs) if theirs != ours => suspect(id, Difference::Different),
            Some(_) => Ok(()),
        })?;
        theirs.keys().try_for_each(|id| suspect(id, Difference::Missing))
    }
}

impl Backlog<'_> {
    fn apply(&mut self, line: Line, index: &Index) -> Result<()> {
        if let Some((id, object)) = line.change().filter(|_| line.collection() == self.collection) {
            index.set(id, object.map(|object| digest(id, object)))?;
        }
        self.applied_to = line.cursor;
        Ok(())
    }

    fn apply_all(&mut self, index: &Index) -> Result<()> {
        let mut lines = self.feed.catch_up(&self.applied_to);
        while let Some(line) = next_line(&mut lines)? {
            self.apply(line, index)?;
        }
        Ok(())
    }

    fn apply_up_to(&mut self, cursor: &str, index: &Index) -> Result<()> {
        while *self.applied_to < *cursor {
            let line = match self.ahead.take() {
                Some(line) => Some(line),
                None => next_line(&mut self.lines)?,
            };
            match line {
                None => self.lines = self.feed.catch_up(&self.applied_to),
                Some(line) if *line.cursor > *cursor => {
                    self.ahead = Some(line);
                    break;
                }
                Some(line) => self.apply(line, index)?,
            }
        }
        Ok(())
    }
}
