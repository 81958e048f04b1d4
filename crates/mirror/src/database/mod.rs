//! What SQLite and PostgreSQL do differently. All values are text, and parameters are `$1`, `$2`, ….

mod postgres;
mod sqlite;

use std::{path::PathBuf, str::FromStr};

use anyhow::{Result, bail};

/// It has no `Debug`, because a URL may hold a password.
#[derive(Clone)]
pub enum Target {
    Sqlite(PathBuf),
    Postgres(String),
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("sqlite", path)) if !path.is_empty() => {
                Ok(Self::Sqlite(path.strip_prefix("//").unwrap_or(path).into()))
            }
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(text.into())),
            _ => bail!("--into must be sqlite:FILE or postgres://USER@HOST/DATABASE"),
        }
    }
}

impl Target {
    pub(crate) fn open(&self, may_create: bool) -> Result<Box<dyn Database>> {
        Ok(match self {
            Self::Sqlite(path) => Box::new(sqlite::Sqlite::open(path, may_create)?),
            Self::Postgres(url) => Box::new(postgres::Postgres::connect(url)?),
        })
    }
}

#[derive(Clone, Copy)]
pub enum Intent {
    /// Every statement sees the same rows.
    Read,
    Write,
}

/// Takes a row's two columns.
pub type EachRow<'a> = &'a mut dyn FnMut(&str, &str) -> Result<()>;

/// Tables are given as [`Database::quote`] spells them.
pub trait Database {
    /// `name` must hold no quote.
    fn quote(&self, name: &str) -> String;

    fn exists(&mut self, name: &str) -> Result<bool>;

    /// Keeps other mirrors off the table until this process ends. Says whether it was free.
    fn lock(&mut self, name: &str) -> Result<bool>;

    fn begin(&mut self, intent: Intent) -> Result<()>;

    /// Gives the number of rows changed.
    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64>;

    /// The rows come one at a time, however many they are.
    fn query(&mut self, sql: &str, parameters: &[&str], each: EachRow) -> Result<()>;

    fn get(&mut self, table: &str, ids: &[&str], each: EachRow) -> Result<()>;

    fn upsert(&mut self, table: &str, rows: &[(&str, &str)]) -> Result<()>;

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()>;
}

/// Updates in place, which leaves rows that refer to this one alone.
const ON_CONFLICT: &str = "ON CONFLICT (id) DO UPDATE SET object = excluded.object";
