//! Ids that seem to differ, and the report of those that do.

use std::str::FromStr;

use anyhow::{Result, bail};
use rusqlite::Connection;
use scrollgate_client::Feed;
use serde::Serialize;

use super::scratch;
use crate::{label, next_line};

/// Bounds a report's memory.
const LISTED: u32 = 100_000;

/// Said of the copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Difference {
    Missing,
    Extra,
    Different,
}

impl Difference {
    const ALL: [Self; 3] = [Self::Missing, Self::Extra, Self::Different];

    fn word(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Extra => "extra",
            Self::Different => "different",
        }
    }
}

impl FromStr for Difference {
    type Err = anyhow::Error;

    fn from_str(word: &str) -> Result<Self> {
        let Some(difference) = Self::ALL.into_iter().find(|it| it.word() == word) else {
            bail!("{word} is no kind of difference")
        };
        Ok(difference)
    }
}

pub struct Suspects(Connection);

impl Suspects {
    pub fn new() -> Result<Self> {
        scratch("CREATE TABLE suspects (how, id, PRIMARY KEY (id)) WITHOUT ROWID").map(Self)
    }

    pub fn add(&self, id: &str, how: Difference) -> Result<()> {
        self.0.prepare_cached("REPLACE INTO suspects VALUES (?, ?)")?.execute([how.word(), id])?;
        Ok(())
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(!self.0.prepare("SELECT 1 FROM suspects")?.exists([])?)
    }

    /// Lag is not damage, so this lets off every id that has changed after `cursor`.
    pub fn excuse_changes(&self, feed: &Feed, cursor: &str) -> Result<()> {
        if self.is_empty()? {
            return Ok(());
        }
        let mut lines = feed.catch_up(cursor);
        while let Some(line) = next_line(&mut lines)? {
            if let Some((id, _)) = line.change() {
                self.0
                    .prepare_cached("DELETE FROM suspects WHERE id = ?")?
                    .execute([label(line.collection(), id)])?;
            }
        }
        Ok(())
    }

    pub fn count(&self, how: Difference) -> Result<u64> {
        let sql = "SELECT count(*) FROM suspects WHERE how = ?";
        Ok(self.0.query_row(sql, [how.word()], |row| row.get(0)).map(i64::unsigned_abs)?)
    }

    pub fn each(&self, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let mut statement = self.0.prepare("SELECT id FROM suspects")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            each(row.get_ref(0)?.as_str()?)?;
        }
        Ok(())
    }

    pub fn report(&self) -> Result<Report> {
        let mut statement =
            self.0.prepare("SELECT id FROM suspects WHERE how = ? ORDER BY id LIMIT ?")?;
        let [missing, extra, different] = Difference::ALL.map(|how| {
            statement.query_map((how.word(), LISTED), |row| row.get(0))?.collect::<Result<_, _>>()
        });
        let count = Difference::ALL.into_iter().map(|how| self.count(how)).sum::<Result<_>>()?;
        Ok(Report {
            missing: missing?,
            extra: extra?,
            different: different?,
            count,
            repaired: false,
        })
    }
}

/// Each list is sorted, and holds at most 100,000 ids.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    pub missing: Vec<String>,
    pub extra: Vec<String>,
    pub different: Vec<String>,
    /// All ids that differ, listed or not.
    #[serde(rename = "differences")]
    pub count: u64,
    pub repaired: bool,
}

impl Report {
    pub fn agrees(&self) -> bool {
        self.count == 0
    }

    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.missing.iter().chain(&self.extra).chain(&self.different).map(String::as_str)
    }

    /// One for each id.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let lists = Difference::ALL.into_iter().zip([&self.missing, &self.extra, &self.different]);
        lists.flat_map(|(how, ids)| ids.iter().map(move |id| format!("{:<9} {id}", how.word())))
    }
}
