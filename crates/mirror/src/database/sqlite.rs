use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use rusqlite::{Connection, OpenFlags, params_from_iter, types::ValueRef};

use super::{Database, EachRow, Intent, ON_CONFLICT};

/// Another table's mirror, or a repair, may be writing.
const BUSY_TIMEOUT: Duration = Duration::from_mins(5);

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
    locks: Vec<File>,
}

impl Sqlite {
    pub fn open(path: &Path, may_create: bool) -> Result<Self> {
        let open = || {
            let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
            flags.set(OpenFlags::SQLITE_OPEN_CREATE, may_create);
            let connection = Connection::open_with_flags(path, flags)?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            // Readers and the mirror then never wait for each other.
            connection.pragma_update(None, "journal_mode", "WAL")?;
            // A power cut can lose the last commits, but only whole, and they are read again.
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            anyhow::Ok(Self { connection, path: path.canonicalize()?, locks: Vec::new() })
        };
        open().with_context(|| path.display().to_string())
    }
}

impl Database for Sqlite {
    fn quote(&self, name: &str) -> String {
        format!("\"{name}\"")
    }

    fn exists(&mut self, name: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM sqlite_schema WHERE name = ? COLLATE NOCASE";
        Ok(self.connection.prepare(sql)?.exists([name])?)
    }

    fn lock(&mut self, name: &str) -> Result<bool> {
        let file = File::create(self.path.with_added_extension(format!("{name}.lock")))?;
        match file.try_lock() {
            Ok(()) => self.locks.push(file),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        Ok(true)
    }

    fn begin(&mut self, intent: Intent) -> Result<()> {
        Ok(self.connection.execute_batch(match intent {
            Intent::Read => "BEGIN",
            Intent::Write => "BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON",
        })?)
    }

    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        Ok(self.connection.prepare_cached(sql)?.execute(params_from_iter(parameters))? as u64)
    }

    fn query(&mut self, sql: &str, parameters: &[&str], each: EachRow) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(params_from_iter(parameters))?;
        while let Some(row) = rows.next()? {
            // Anything can be put into any column here, and a damaged row must still be named.
            let text = |value| match value {
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes),
                _ => "".into(),
            };
            each(&text(row.get_ref(0)?), &text(row.get_ref(1)?))?;
        }
        Ok(())
    }

    fn get(&mut self, table: &str, ids: &[&str], each: EachRow) -> Result<()> {
        let sql = format!("SELECT id, object FROM {table} WHERE id = $1");
        ids.iter().try_for_each(|id| self.query(&sql, &[id], each))
    }

    fn upsert(&mut self, table: &str, rows: &[(&str, &str)]) -> Result<()> {
        let sql = format!("INSERT INTO {table} (id, object) VALUES ($1, $2) {ON_CONFLICT}");
        rows.iter().try_for_each(|(id, object)| self.execute(&sql, &[id, object]).map(drop))
    }

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()> {
        let sql = format!("DELETE FROM {table} WHERE id = $1");
        ids.iter().try_for_each(|id| self.execute(&sql, &[id]).map(drop))
    }
}
