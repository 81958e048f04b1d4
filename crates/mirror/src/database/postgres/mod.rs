//! The PostgreSQL implementation of [`Database`].
//!
//! Behind a pooler such as PgBouncer, each transaction may run in a different server session. All
//! statements are therefore unnamed and sent in one round trip, and all settings are local to a
//! transaction.

mod lock;

use std::{error::Error as _, io};

use anyhow::{Context, Result, ensure};
use postgres::{
    Client, Config, NoTls, RowIter,
    fallible_iterator::FallibleIterator,
    types::{ToSql, Type},
};
use scrollgate_pgconnect::{Attempt, Parameters, connect, is_handshake_error};

use self::lock::Lock;
use super::{
    Database, Dialect, ON_CONFLICT, ON_TENANT_CONFLICT, RowCallback, TransactionMode,
    WRITE_COUNTS_TABLE, WriteMarkers,
};
use crate::tables::CURSORS_TABLE;

/// The name of the trigger that counts a table's writes, and of its function.
const COUNT_WRITE: &str = "_scrollgate_count_write";
/// The setting that names the table whose writes are not counted in the current transaction.
const EXEMPT_TABLE: &str = "scrollgate.exempt_table";
/// Makes the server notice a killed mirror during a long statement, and release its locks.
const CHECK_CLIENT: &str = "SET LOCAL client_connection_check_interval = '1s'";

pub struct Postgres {
    parameters: Parameters,
    client: Client,
    /// The quoted name of the current schema. Every table name is qualified with it, because a
    /// collection named `pg_class` would otherwise resolve to the system catalog's table.
    schema: String,
    /// Whether the server supports [`CHECK_CLIENT`], which depends on its version and platform.
    can_check_client: bool,
    lock: Lock,
    tenant: Option<String>,
}

/// Returns whether `error` is a failure of PostgreSQL after which a new connection may succeed.
pub fn is_temporary(error: &anyhow::Error) -> bool {
    let Some(error) = error.downcast_ref::<postgres::Error>() else { return false };
    let Some(state) = error.code() else {
        let is_transport = |cause: &(dyn std::error::Error + 'static)| {
            cause.is::<io::Error>() || cause.is::<openssl::ssl::Error>()
        };
        return error.is_closed()
            || error.source().is_some_and(is_transport)
            || is_handshake_error(error);
    };
    [
        "08",    // The connection failed. PgBouncer uses this class for all of its errors.
        "25006", // The server has become a read-only standby.
        "25P03", // The session was idle in a transaction for too long.
        "40",    // The transaction was rolled back, for example in a deadlock.
        "53300", // There are too many connections.
        "57P",   // The server is shutting down or starting, or the session was terminated.
    ]
    .iter()
    .any(|prefix| state.code().starts_with(prefix))
}

fn open_client(parameters: &Parameters) -> Result<Client> {
    let open = async |Attempt { config, tls }| match tls {
        Some(tls) => Ok(Config::from(config).connect(tls.for_driver())?),
        None => Ok(Config::from(config).connect(NoTls)?),
    };
    futures_executor::block_on(connect(parameters.clone(), open))
        .context("cannot use the PostgreSQL database")
}

/// Gives each parameter the type `text`.
fn as_text<'a>(parameters: &'a [&'a str]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    parameters.iter().map(|value| (value as _, Type::TEXT)).collect()
}

/// Gives each array the type `text[]`, and adds the tenant, if there is one, as the last parameter.
fn arrays_and_tenant<'a>(
    arrays: &'a [&'a [&'a str]],
    tenant: &'a Option<String>,
) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    let arrays = arrays.iter().map(|array| (array as _, Type::TEXT_ARRAY));
    arrays.chain(tenant.iter().map(|tenant| (tenant as _, Type::TEXT))).collect()
}

/// Runs a query that selects one text column, and returns its value in the first row, if any.
fn query_text(client: &mut Client, sql: &str, parameters: &[&str]) -> Result<Option<String>> {
    let rows = client.query_typed(sql, &as_text(parameters))?;
    Ok(rows.first().map(|row| row.try_get::<_, Option<String>>(0)).transpose()?.flatten())
}

fn table_exists(client: &mut Client, table: &str) -> Result<bool> {
    Ok(query_text(client, "SELECT to_regclass($1)::text", &[table])?.is_some())
}

impl Postgres {
    pub fn connect(url: &str) -> Result<Self> {
        let parameters = Parameters::resolve(url).context("invalid PostgreSQL settings")?;
        let mut client = open_client(&parameters)?;
        let schema = query_text(&mut client, "SELECT quote_ident(current_schema())", &[])?
            .context("cannot use the PostgreSQL database: no schema in its search_path exists")?;
        // The two statements form one transaction, which is all that the setting lasts for.
        let can_check_client = client.batch_execute(&format!("SELECT 1; {CHECK_CLIENT}")).is_ok();
        let lock = Lock::new(&schema, parameters.application_name());
        Ok(Self { parameters, client, schema, can_check_client, lock, tenant: None })
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.lock.release(&mut self.client);
    }
}

/// Passes each row to `on_row`. A NULL is passed as an empty string.
fn for_each_row(mut rows: RowIter, on_row: RowCallback) -> Result<()> {
    while let Some(row) = rows.next()? {
        let text = |column| row.try_get::<_, Option<&str>>(column).map(Option::unwrap_or_default);
        on_row(text(0)?, text(1)?)?;
    }
    Ok(())
}

impl Database for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn quote(&self, name: &str) -> String {
        format!("{}.\"{name}\"", self.schema)
    }

    fn exists(&mut self, name: &str) -> Result<bool> {
        let table = self.quote(name);
        table_exists(&mut self.client, &table)
    }

    /// Tables and indexes share a namespace, and the first release let PostgreSQL name the primary
    /// key of `orders` as `orders_pkey`.
    fn free_name(&mut self, name: &str) -> Result<()> {
        if !self.exists(name)? || !self.exists(CURSORS_TABLE)? {
            return Ok(());
        }
        let index = self.quote(name);
        let sql = format!(
            "SELECT m.name FROM pg_catalog.pg_index i
             JOIN pg_catalog.pg_class c ON c.oid = i.indrelid JOIN {} m ON m.name = c.relname::text
             WHERE i.indexrelid = to_regclass($1) AND i.indisprimary",
            self.quote(CURSORS_TABLE)
        );
        if query_text(&mut self.client, &sql, &[&index])?.is_some() {
            let suffix = rand::random::<u64>();
            let sql = format!("ALTER INDEX {index} RENAME TO _scrollgate_key_{suffix:016x}");
            self.client.batch_execute(&sql)?;
        }
        Ok(())
    }

    fn try_lock(&mut self, name: &str) -> Result<bool> {
        let table = self.quote(name);
        self.lock.try_acquire(&mut self.client, &table)
    }

    fn renew_lock(&mut self) -> Result<()> {
        self.lock.renew(&mut self.client)
    }

    fn reconnect(&mut self) -> Result<()> {
        self.client = open_client(&self.parameters)?;
        Ok(())
    }

    /// The trigger fires once per statement. Its function runs as the mirror's role, so that other
    /// roles need no privilege on the table of counts.
    fn create_write_counter(&mut self, name: &str) -> Result<()> {
        let [table, counts, function] =
            [name, WRITE_COUNTS_TABLE, COUNT_WRITE].map(|name| self.quote(name));
        let mut transaction = self.client.transaction()?;
        // The advisory lock keeps the mirrors of two feeds from creating the shared objects at once.
        transaction.batch_execute(&format!(
            "SET LOCAL lock_timeout = '1s';
             SELECT pg_advisory_xact_lock({key});
             CREATE TABLE IF NOT EXISTS {counts} (name text PRIMARY KEY, writes bigint NOT NULL);
             INSERT INTO {counts} VALUES ('{name}', 0) ON CONFLICT DO NOTHING;
             CREATE OR REPLACE FUNCTION {function}() RETURNS trigger
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
             BEGIN
                IF current_setting('{EXEMPT_TABLE}', true) IS DISTINCT FROM TG_TABLE_NAME::text
                    OR pg_trigger_depth() > 1
                THEN
                    UPDATE {counts} SET writes = writes + 1 WHERE name = TG_TABLE_NAME::text;
                END IF;
                RETURN NULL;
             EXCEPTION WHEN undefined_table THEN
                RETURN NULL;
             END $body$",
            key = lock::advisory_key(&counts),
        ))?;
        let sql = "SELECT 1 FROM pg_catalog.pg_trigger WHERE tgrelid = to_regclass($1) AND tgname::text = $2";
        if transaction.query_typed(sql, &as_text(&[&table, COUNT_WRITE]))?.is_empty() {
            transaction.batch_execute(&format!(
                "CREATE TRIGGER {COUNT_WRITE} AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table}
                 FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
            ))?;
        }
        // `ALWAYS` includes the sessions that restore data with `session_replication_role`.
        transaction
            .batch_execute(&format!("ALTER TABLE {table} ENABLE ALWAYS TRIGGER {COUNT_WRITE}"))?;
        Ok(transaction.commit()?)
    }

    /// `relfilenode` changes if the table is replaced or rewritten, and the trigger's `xmin` changes
    /// if it is disabled for a while.
    fn write_markers(&mut self) -> Result<WriteMarkers> {
        // Look for the table first, because a failed query would appear in the server's log.
        ensure!(self.exists(WRITE_COUNTS_TABLE)?, "there is no table {WRITE_COUNTS_TABLE}");
        let sql = format!(
            "SELECT w.name, concat_ws('/', c.relfilenode, t.xmin, w.writes) FROM {} w
             JOIN pg_catalog.pg_trigger t ON t.tgrelid = to_regclass($1 || '.' || quote_ident(w.name))
             JOIN pg_catalog.pg_class c ON c.oid = t.tgrelid
             WHERE t.tgname = '{COUNT_WRITE}' AND t.tgenabled = 'A'",
            self.quote(WRITE_COUNTS_TABLE)
        );
        let rows = self.client.query_typed(&sql, &as_text(&[&self.schema]))?;
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    }

    fn exempt_from_count(&mut self, name: Option<&str>) -> Result<()> {
        let sql = format!("SET LOCAL {EXEMPT_TABLE} = '{}'", name.unwrap_or_default());
        Ok(self.client.batch_execute(&sql)?)
    }

    fn begin(&mut self, mode: TransactionMode) -> Result<()> {
        let begin = match mode {
            TransactionMode::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            TransactionMode::Write => {
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL DEFERRED"
            }
        };
        let check_client = if self.can_check_client { CHECK_CLIENT } else { "" };
        self.client.batch_execute(&format!("{begin}; {check_client}"))?;
        self.lock.renew(&mut self.client).inspect_err(|_| {
            // Report the original error, even if the rollback also fails.
            let _ = self.client.batch_execute("ROLLBACK");
        })
    }

    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        Ok(self.client.execute_typed(sql, &as_text(parameters))?)
    }

    fn query(&mut self, sql: &str, parameters: &[&str], on_row: RowCallback) -> Result<()> {
        for_each_row(self.client.query_typed_raw(sql, as_text(parameters))?, on_row)
    }

    fn select_tenant(&mut self, tenant: &str) {
        self.tenant = Some(tenant.into());
    }

    fn get_rows(&mut self, table: &str, ids: &[&str], on_row: RowCallback) -> Result<()> {
        // A correlated subquery uses the primary key's index, whereas a join would scan the table
        // if its statistics were out of date. `OFFSET 0` keeps the planner from flattening the
        // query.
        let filter = if self.tenant.is_some() { "tenant = $2 AND" } else { "" };
        let sql = format!(
            "SELECT * FROM (SELECT wanted, (SELECT object FROM {table} t WHERE {filter} id = wanted) AS object
             FROM unnest($1) AS wanted OFFSET 0) AS found WHERE object IS NOT NULL"
        );
        let arrays = [ids];
        let parameters = arrays_and_tenant(&arrays, &self.tenant);
        for_each_row(self.client.query_typed_raw(&sql, parameters)?, on_row)
    }

    fn upsert(
        &mut self,
        table: &str,
        rows: &[(&str, &str)],
        on_old_row: RowCallback,
    ) -> Result<()> {
        let (ids, objects): (Vec<&str>, Vec<&str>) = rows.iter().copied().unzip();
        self.get_rows(table, &ids, on_old_row)?;
        let (column, value, on_conflict) = match self.tenant {
            Some(_) => ("tenant,", "$3,", ON_TENANT_CONFLICT),
            None => ("", "", ON_CONFLICT),
        };
        let sql = format!(
            "INSERT INTO {table} AS t ({column} id, object)
             SELECT {value} * FROM unnest($1, $2) {on_conflict}"
        );
        self.client.execute_typed(&sql, &arrays_and_tenant(&[&ids, &objects], &self.tenant))?;
        Ok(())
    }

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()> {
        let filter = if self.tenant.is_some() { "tenant = $2 AND" } else { "" };
        let sql = format!("DELETE FROM {table} WHERE {filter} id = ANY($1)");
        Ok(self.client.execute_typed(&sql, &arrays_and_tenant(&[ids], &self.tenant)).map(drop)?)
    }
}
