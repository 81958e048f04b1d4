//! The SQLite implementation of [`Database`].

use std::{
    fs::{File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rusqlite::{
    Connection, OpenFlags, Params, Rows, TransactionBehavior::Immediate, params_from_iter,
    types::ValueRef,
};

use super::{
    Database, Dialect, OpenMode, RowCallback, TransactionMode, WRITE_COUNTS_TABLE, WriteMarkers,
};

/// How long to wait for SQLite's single write lock. The mirror of another table, or a repair, may
/// be holding it.
const BUSY_TIMEOUT: Duration = Duration::from_mins(5);
/// The page size of a new file. Every page costs several system calls on its way through the journal,
/// so a bootstrap is faster with larger pages than SQLite's 4 KiB.
const PAGE_BYTES: u32 = 16_384;
/// The limit of the page cache, which holds a whole batch. SQLite would otherwise write pages to the
/// journal early, and go over the journal again at the commit.
const CACHE_KIB: i32 = 16_384;

/// Selects the triggers that count writes. A table has one for each of [`COUNTED_EVENTS`].
const COUNTING_TRIGGERS: &str =
    "FROM sqlite_schema WHERE type = 'trigger' AND name GLOB '_scrollgate_count_*'";
const COUNTED_EVENTS: [&str; 3] = ["insert", "update", "delete"];

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
    /// The inode of the file that the connection has open.
    inode: u64,
    /// The [`data_version`] when the connection was opened, if the database was empty then.
    version_when_empty: Option<i64>,
    /// Whether the database had write counters when the current write transaction began.
    has_write_counters: bool,
    /// The lock files that this connection holds. Closing a file releases its lock.
    locks: Vec<File>,
    tenant: Option<String>,
}

impl Sqlite {
    pub fn open(path: &Path, mode: OpenMode) -> Result<Self> {
        let open = || {
            let connection = match mode {
                OpenMode::RelayState => connect_to_relay_state(path)?,
                _ => connect(path, mode)?,
            };
            // The version is read first, so that it reveals a table that is created after the check.
            let version = data_version(&connection)?;
            let is_empty = !connection.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
            anyhow::Ok(Self {
                version_when_empty: is_empty.then_some(version),
                connection,
                path: path.canonicalize()?,
                inode: path.metadata()?.ino(),
                has_write_counters: false,
                locks: Vec::new(),
                tenant: None,
            })
        };
        open().with_context(|| path.display().to_string())
    }

    /// Returns the condition that selects one row, given the parameters of [`Self::with_tenant`].
    fn key_condition(&self) -> &'static str {
        if self.tenant.is_some() { "tenant = ?1 AND id = ?2" } else { "id = ?1" }
    }

    /// Returns a statement's parameters: the selected tenant if there is one, and then `values`.
    fn with_tenant<'a, const N: usize>(&'a self, values: [&'a str; N]) -> impl Params + 'a {
        params_from_iter(self.tenant.as_deref().into_iter().chain(values))
    }
}

fn connect(path: &Path, mode: OpenMode) -> Result<Connection> {
    // A `Connection` cannot be shared between threads, so it needs no mutex.
    let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    flags.set(OpenFlags::SQLITE_OPEN_CREATE, mode == OpenMode::CreateIfMissing);
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    if mode == OpenMode::CreateIfMissing {
        // This has no effect on an existing database.
        connection.pragma_update(None, "page_size", PAGE_BYTES)?;
    }
    // In WAL mode, readers and the mirror never wait for each other.
    connection.pragma_update(None, "journal_mode", "WAL")?;
    // With NORMAL, a power failure can lose the latest transactions, but never part of one.
    // The cursor is lost together with its rows, so the mirror reads those changes again.
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    // A negative size is in KiB.
    connection.pragma_update(None, "cache_size", -CACHE_KIB)?;
    Ok(connection)
}

/// Returns a number that changes whenever another connection commits a change to the database.
fn data_version(connection: &Connection) -> Result<i64> {
    Ok(connection.pragma_query_value(None, "data_version", |row| row.get(0))?)
}

/// Opens one of a relay's two connections to its state file.
pub fn connect_to_relay_state(path: &Path) -> Result<Connection> {
    let mut connection = connect(path, OpenMode::MustExist)?;
    // An event that has been sent must keep its id, and not be repeated, after a power failure.
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "secure_delete", "ON")?;
    connection.busy_handler(Some(wait_for_lock))?;
    Ok(connection)
}

/// Waits without a limit. SQLite's own handler sleeps for up to 100 ms, in which time the relay's other
/// connection would have taken the lock again.
fn wait_for_lock(attempts: i32) -> bool {
    if attempts % 60_000 == 10_000 {
        tracing::warn!("waiting for a long transaction in the state file to end");
    }
    thread::sleep(Duration::from_millis(1));
    true
}

/// Moves the pages of a relay's journal into its state file, and empties the journal. Does not wait if
/// another connection is using it.
pub fn truncate_journal(connection: &mut Connection) -> Result<()> {
    connection.busy_timeout(Duration::ZERO)?;
    let truncated = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    connection.busy_handler(Some(wait_for_lock))?;
    Ok(truncated?)
}

/// Returns the name under which a table is stored. SQLite reserves the names that start with
/// `sqlite_`, so those get a leading underscore, which no collection's name has.
fn stored_name(name: &str) -> String {
    if name.starts_with("sqlite_") { format!("_{name}") } else { name.into() }
}

fn create_write_counts_table(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch(&format!(
        "CREATE TABLE IF NOT EXISTS {WRITE_COUNTS_TABLE} (
            name TEXT PRIMARY KEY,
            writes INTEGER NOT NULL DEFAULT 0,
            is_exempt INTEGER NOT NULL DEFAULT 0
        )"
    ))?)
}

impl Database for Sqlite {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn quote(&self, name: &str) -> String {
        format!("\"{}\"", stored_name(name))
    }

    fn exists(&mut self, name: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM sqlite_schema WHERE name = ? COLLATE NOCASE AND type <> 'trigger'";
        Ok(self.connection.prepare(sql)?.exists([stored_name(name)])?)
    }

    /// SQLite has no advisory locks, so this locks a file next to the database.
    fn try_lock(&mut self, name: &str) -> Result<bool> {
        let file = File::create(self.path.with_added_extension(format!("{name}.lock")))?;
        match file.try_lock() {
            Ok(()) => self.locks.push(file),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        Ok(true)
    }

    /// The lock cannot be lost, but the file that it protects can. SQLite would keep writing to a
    /// deleted file, which no reader can open.
    fn renew_lock(&mut self) -> Result<()> {
        ensure!(
            self.path.metadata().is_ok_and(|file| file.ino() == self.inode),
            "{} was deleted or replaced while it was in use; run the command again",
            self.path.display()
        );
        Ok(())
    }

    /// A database that was not empty never qualifies, because it may have triggers or foreign keys through
    /// which this connection's own writes change other rows.
    fn has_only_own_writes(&mut self) -> Result<bool> {
        Ok(self.version_when_empty == Some(data_version(&self.connection)?))
    }

    fn create_write_counter(&mut self, name: &str) -> Result<()> {
        let table = self.quote(name);
        let transaction = self.connection.transaction_with_behavior(Immediate)?;
        create_write_counts_table(&transaction)?;
        let sql = format!("INSERT OR IGNORE INTO {WRITE_COUNTS_TABLE} (name) VALUES (?)");
        transaction.execute(&sql, [name])?;
        for event in COUNTED_EVENTS {
            let trigger = format!("\"_scrollgate_count_{event}_{name}\"");
            transaction.execute_batch(&format!(
                "DROP TRIGGER IF EXISTS {trigger};
                 CREATE TRIGGER {trigger} AFTER {event} ON {table} BEGIN
                    UPDATE {WRITE_COUNTS_TABLE} SET writes = writes + 1
                    WHERE name = '{name}' AND NOT is_exempt;
                 END"
            ))?;
        }
        Ok(transaction.commit()?)
    }

    /// The schema version covers what the triggers miss, such as a restore from a backup.
    fn write_markers(&mut self) -> Result<WriteMarkers> {
        let schema_version: i64 =
            self.connection.pragma_query_value(None, "schema_version", |row| row.get(0))?;
        // `ltrim` reverses `stored_name`.
        let sql = format!(
            "SELECT name, '{schema_version}/' || writes FROM {WRITE_COUNTS_TABLE} WHERE name IN
             (SELECT ltrim(tbl_name, '_') {COUNTING_TRIGGERS} GROUP BY tbl_name HAVING count(*) = {})",
            COUNTED_EVENTS.len()
        );
        let mut statement = self.connection.prepare(&sql)?;
        let markers = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(markers.collect::<Result<_, _>>()?)
    }

    fn exempt_from_count(&mut self, name: Option<&str>) -> Result<()> {
        if self.has_write_counters {
            let sql = format!(
                "UPDATE {WRITE_COUNTS_TABLE} SET is_exempt = (name = $1) WHERE is_exempt OR name = $1"
            );
            self.execute(&sql, &[name.unwrap_or_default()])?;
        }
        Ok(())
    }

    fn begin(&mut self, mode: TransactionMode) -> Result<()> {
        if matches!(mode, TransactionMode::Read) {
            return Ok(self.connection.execute_batch("BEGIN")?);
        }
        self.connection.execute_batch("BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON")?;
        self.has_write_counters =
            self.connection.prepare_cached(&format!("SELECT 1 {COUNTING_TRIGGERS}"))?.exists([])?;
        if self.has_write_counters {
            // If someone had dropped the triggers' table, every write would fail.
            create_write_counts_table(&self.connection)?;
        }
        Ok(())
    }

    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        Ok(self.connection.prepare_cached(sql)?.execute(params_from_iter(parameters))? as u64)
    }

    fn query(&mut self, sql: &str, parameters: &[&str], on_row: RowCallback) -> Result<()> {
        visit_rows(
            self.connection.prepare_cached(sql)?.query(params_from_iter(parameters))?,
            on_row,
        )
    }

    fn select_tenant(&mut self, tenant: &str) {
        self.tenant = Some(tenant.into());
    }

    fn get_rows(&mut self, table: &str, ids: &[&str], on_row: RowCallback) -> Result<()> {
        let sql = format!("SELECT id, object FROM {table} WHERE {}", self.key_condition());
        let mut select = self.connection.prepare_cached(&sql)?;
        ids.iter().try_for_each(|id| visit_rows(select.query(self.with_tenant([id]))?, on_row))
    }

    /// Tries an insert first, so that a new row costs one statement. The two together fire the same
    /// triggers as an upsert would.
    fn upsert(
        &mut self,
        table: &str,
        rows: &[(&str, &str)],
        on_old_row: RowCallback,
    ) -> Result<()> {
        let (key, key_values, object) = match self.tenant {
            Some(_) => ("tenant, id", "?1, ?2", "?3"),
            None => ("id", "?1", "?2"),
        };
        let condition = self.key_condition();
        let prepare = |sql: String| self.connection.prepare_cached(&sql);
        let mut insert = prepare(format!(
            "INSERT INTO {table} ({key}, object) VALUES ({key_values}, {object})
             ON CONFLICT ({key}) DO NOTHING"
        ))?;
        let mut select = prepare(format!("SELECT id, object FROM {table} WHERE {condition}"))?;
        let mut update =
            prepare(format!("UPDATE {table} SET object = {object} WHERE {condition}"))?;
        for (id, object) in rows {
            if insert.execute(self.with_tenant([id, object]))? == 0 {
                visit_rows(select.query(self.with_tenant([id]))?, on_old_row)?;
                update.execute(self.with_tenant([id, object]))?;
            }
        }
        Ok(())
    }

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()> {
        let sql = format!("DELETE FROM {table} WHERE {}", self.key_condition());
        let mut delete = self.connection.prepare_cached(&sql)?;
        for id in ids {
            delete.execute(self.with_tenant([id]))?;
        }
        Ok(())
    }
}

/// Calls `on_row` with the first two columns of each row.
fn visit_rows(mut rows: Rows, on_row: RowCallback) -> Result<()> {
    while let Some(row) = rows.next()? {
        // SQLite allows a value of any type in any column. Convert it rather than fail, so that
        // a damaged row is reported as different.
        let text = |value| match value {
            // The lossy conversion is much slower, even for valid text.
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
                str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into)
            }
            _ => "".into(),
        };
        on_row(&text(row.get_ref(0)?), &text(row.get_ref(1)?))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upsert_reports_and_overwrites_only_the_selected_tenants_row() {
        let directory = tempfile::tempdir().unwrap();
        let mut database =
            Sqlite::open(&directory.path().join("db"), OpenMode::CreateIfMissing).unwrap();
        let create =
            "CREATE TABLE users (tenant TEXT, id TEXT, object TEXT, PRIMARY KEY (tenant, id))";
        database.execute(create, &[]).unwrap();
        let mut seen = Vec::new();
        let mut note = |left: &str, right: &str| {
            seen.push(format!("{left}={right}"));
            Ok(())
        };
        for (tenant, object) in [("a", "first"), ("b", "other"), ("a", "second")] {
            database.select_tenant(tenant);
            database.upsert("users", &[("1", object)], &mut note).unwrap();
        }
        database.query("SELECT tenant, object FROM users ORDER BY tenant", &[], &mut note).unwrap();
        assert_eq!(seen, ["1=first", "a=second", "b=other"]);
    }

    #[test]
    fn a_new_database_has_only_own_writes_until_another_connection_commits() {
        let directory = tempfile::tempdir().unwrap();
        let open =
            || Sqlite::open(&directory.path().join("db"), OpenMode::CreateIfMissing).unwrap();
        let mut mirror = open();
        mirror.execute("CREATE TABLE users (id TEXT PRIMARY KEY, object TEXT)", &[]).unwrap();
        mirror.upsert("users", &[("1", "{}")], &mut |_, _| Ok(())).unwrap();
        let mut other = open();
        assert!(other.exists("users").unwrap());
        assert!(mirror.has_only_own_writes().unwrap());
        assert!(!other.has_only_own_writes().unwrap());
        other.delete("users", &["1"]).unwrap();
        mirror.upsert("users", &[("2", "{}")], &mut |_, _| Ok(())).unwrap();
        assert!(!mirror.has_only_own_writes().unwrap());
    }
}
