//! The [`Database`] trait, which hides the differences between SQLite and PostgreSQL.
//!
//! All values are text, and statements refer to their parameters as `$1`, `$2` and so on.

mod postgres;
mod sqlite;

use std::{collections::BTreeMap, path::PathBuf, str::FromStr};

use anyhow::{Result, bail};

pub use postgres::is_temporary;
pub use sqlite::{connect_to_relay_state, truncate_journal};

/// The table in which triggers count the writes that other programs make to each mirrored table.
const WRITE_COUNTS_TABLE: &str = "_scrollgate_writes";

/// The database that holds a mirror, parsed from `--into`.
///
/// This type does not implement `Debug`, because a URL may contain a password.
#[derive(Clone)]
pub enum DatabaseTarget {
    Sqlite(PathBuf),
    Postgres(String),
}

impl FromStr for DatabaseTarget {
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

impl DatabaseTarget {
    pub(crate) fn open(&self, mode: OpenMode) -> Result<Box<dyn Database>> {
        Ok(match self {
            Self::Sqlite(path) => Box::new(sqlite::Sqlite::open(path, mode)?),
            Self::Postgres(url) => Box::new(postgres::Postgres::connect(url)?),
        })
    }
}

/// Whether a missing SQLite file is created. A PostgreSQL database must always exist already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenMode {
    CreateIfMissing,
    MustExist,
    /// The file must exist, and is opened with [`connect_to_relay_state`].
    RelayState,
}

/// The kind of database, for SQL that the two do not share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

/// The kind of transaction to begin.
#[derive(Clone, Copy)]
pub enum TransactionMode {
    /// Every statement reads from the same snapshot.
    Read,
    /// Deferrable foreign keys are checked only at the commit, so rows can be written in any order.
    Write,
}

/// Maps a table's name to a value that changes whenever another program writes to the table or
/// replaces it.
pub type WriteMarkers = BTreeMap<String, String>;

/// A callback that receives the two columns of each row in a result.
pub type RowCallback<'a> = &'a mut dyn FnMut(&str, &str) -> Result<()>;

/// A connection to SQLite or PostgreSQL.
///
/// A `name` parameter is an unquoted table name. A `table` parameter is the result of
/// [`Database::quote`].
pub trait Database: Send {
    fn dialect(&self) -> Dialect;

    /// Quotes a table name for use in SQL. Nothing is escaped, so `name` must not contain a quote.
    fn quote(&self, name: &str) -> String;

    /// Returns whether the table exists.
    fn exists(&mut self, name: &str) -> Result<bool>;

    /// Frees `name` for a new table, if the database gave it to the primary key of a mirrored table.
    fn free_name(&mut self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Takes a lock that excludes other mirrors from the table until this value is dropped or the
    /// process ends. Returns `false` if another mirror holds the lock.
    fn try_lock(&mut self, name: &str) -> Result<bool>;

    /// Renews the lock, and fails if it has been lost. The holder calls this about once a second
    /// while it is not in a transaction.
    fn renew_lock(&mut self) -> Result<()>;

    /// Replaces the connection after an error that [`is_temporary`]. The lock must be taken again.
    fn reconnect(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns `true` only if it is certain that everything in the database was written through this
    /// connection. Must be called outside a transaction.
    fn has_only_own_writes(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Creates the triggers that count the writes to a table. Must be called outside a transaction.
    fn create_write_counter(&mut self, name: &str) -> Result<()>;

    /// Returns the markers of the tables that have working triggers. Fails if the table of counts is
    /// missing or cannot be read. Must be called outside a transaction.
    fn write_markers(&mut self) -> Result<WriteMarkers>;

    /// Stops counting this transaction's writes to one table, or with `None` counts them again. Only
    /// one table is exempt, so a foreign key that cascades into another mirrored table is noticed.
    fn exempt_from_count(&mut self, name: Option<&str>) -> Result<()>;

    /// Begins a transaction, which the caller ends by executing `COMMIT` or `ROLLBACK`.
    fn begin(&mut self, mode: TransactionMode) -> Result<()>;

    /// Executes a statement, and returns the number of rows that it changed.
    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64>;

    /// Runs a query that selects two text columns. The rows are streamed to `on_row`, so the result
    /// need not fit in memory.
    fn query(&mut self, sql: &str, parameters: &[&str], on_row: RowCallback) -> Result<()>;

    /// Makes [`Self::get_rows`], [`Self::upsert`] and [`Self::delete`] work on one tenant's rows, in
    /// tables that have a `tenant` column.
    fn select_tenant(&mut self, tenant: &str);

    /// Calls `on_row` with the id and object of each of `ids` that is in the table.
    fn get_rows(&mut self, table: &str, ids: &[&str], on_row: RowCallback) -> Result<()>;

    /// Inserts or updates rows, which are given as pairs of id and object. Calls `on_old_row` with each
    /// row that it overwrites.
    fn upsert(&mut self, table: &str, rows: &[(&str, &str)], on_old_row: RowCallback)
    -> Result<()>;

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()>;
}

/// The clause that turns an insert into an upsert. It updates the row in place instead of deleting
/// and reinserting it, so rows that refer to it through a foreign key are not affected.
///
/// The statement must give its table an alias, because the table itself may be named `excluded`.
pub const ON_CONFLICT: &str = "ON CONFLICT (id) DO UPDATE SET object = excluded.object";
/// The same clause for a table that has a `tenant` column.
pub const ON_TENANT_CONFLICT: &str =
    "ON CONFLICT (tenant, id) DO UPDATE SET object = excluded.object";
