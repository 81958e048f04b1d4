use std::{env, fs, time::Duration};

use anyhow::{Context, Result};
use native_tls::{Certificate, TlsConnector};
use postgres::{
    Client, Config, RowIter, error::SqlState, fallible_iterator::FallibleIterator, types::ToSql,
};
use postgres_native_tls::MakeTlsConnector;
use scrollgate_protocol::Digest;

use super::{Database, EachRow, Intent, ON_CONFLICT};

pub struct Postgres {
    client: Client,
    /// Quoted. Unqualified, a collection named `pg_class` would mean the catalog's table.
    schema: String,
}

/// The driver knows neither `sslrootcert` nor the `verify-` modes, so they are taken out here.
fn configure(url: &str) -> Result<(Config, TlsConnector)> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut tls, mut verifies, mut kept) = (TlsConnector::builder(), false, Vec::new());
    for pair in query.split('&') {
        match url::form_urlencoded::parse(pair.as_bytes()).next() {
            Some((name, mode)) if name == "sslmode" && mode.starts_with("verify-") => {
                tls.danger_accept_invalid_hostnames(mode == "verify-ca");
                verifies = true;
                kept.push("sslmode=require");
            }
            Some((name, path)) if name == "sslrootcert" && path != "system" => {
                let pem = fs::read(&*path).with_context(|| path.to_string())?;
                for certificate in Certificate::stack_from_pem(&pem)? {
                    tls.add_root_certificate(certificate).disable_built_in_roots(true);
                }
                verifies = true;
            }
            Some((name, _)) if name == "sslrootcert" => verifies = true,
            Some(_) => kept.push(pair),
            None => {}
        }
    }
    let mut config: Config = format!("{base}?{}", kept.join("&")).parse()?;
    if let (None, Ok(password)) = (config.get_password(), env::var("PGPASSWORD")) {
        config.password(password);
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(10));
    }
    // As in libpq, `prefer` and `require` only encrypt.
    Ok((config, tls.danger_accept_invalid_certs(!verifies).build()?))
}

impl Postgres {
    pub fn connect(url: &str) -> Result<Self> {
        let connect = || {
            let (config, tls) = configure(url)?;
            let mut client = config.connect(MakeTlsConnector::new(tls))?;
            let schema = client.query_one("SELECT quote_ident(current_schema())", &[])?.get(0);
            let schema = Option::context(schema, "no schema in its search_path exists")?;
            anyhow::Ok(Self { client, schema })
        };
        connect().context("cannot use the PostgreSQL database")
    }
}

fn read(mut rows: RowIter, each: EachRow) -> Result<()> {
    while let Some(row) = rows.next()? {
        let text = |column| row.try_get::<_, Option<&str>>(column).map(Option::unwrap_or_default);
        each(text(0)?, text(1)?)?;
    }
    Ok(())
}

impl Database for Postgres {
    fn quote(&self, name: &str) -> String {
        format!("{}.\"{name}\"", self.schema)
    }

    fn exists(&mut self, name: &str) -> Result<bool> {
        let sql = "SELECT to_regclass($1) IS NOT NULL";
        Ok(self.client.query_one(sql, &[&self.quote(name)])?.get(0))
    }

    /// It waits a moment, because the server may not have noticed a killed mirror's end yet.
    fn lock(&mut self, name: &str) -> Result<bool> {
        let key = Digest::of(&[b"scrollgate", self.quote(name).as_bytes()]).0 as i64;
        let mut transaction = self.client.transaction()?;
        transaction.batch_execute("SET LOCAL lock_timeout = '3s'")?;
        match transaction.execute("SELECT pg_advisory_lock($1)", &[&key]) {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(false),
            locked => Ok(locked.map(|_| true)?),
        }
    }

    fn begin(&mut self, intent: Intent) -> Result<()> {
        Ok(self.client.batch_execute(match intent {
            Intent::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Intent::Write => "BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL DEFERRED",
        })?)
    }

    fn execute(&mut self, sql: &str, parameters: &[&str]) -> Result<u64> {
        Ok(self.client.execute(
            sql,
            &parameters.iter().map(|it| it as &(dyn ToSql + Sync)).collect::<Vec<_>>(),
        )?)
    }

    fn query(&mut self, sql: &str, parameters: &[&str], each: EachRow) -> Result<()> {
        read(self.client.query_raw(sql, parameters)?, each)
    }

    fn get(&mut self, table: &str, ids: &[&str], each: EachRow) -> Result<()> {
        // A subquery uses the index, where a join would scan a table whose statistics are behind.
        let sql = format!(
            "SELECT * FROM (SELECT wanted, (SELECT object FROM {table} WHERE id = wanted) AS object
             FROM unnest($1::text[]) AS wanted OFFSET 0) AS found WHERE object IS NOT NULL"
        );
        read(self.client.query_raw(&sql, [ids])?, each)
    }

    fn upsert(&mut self, table: &str, rows: &[(&str, &str)]) -> Result<()> {
        let (ids, objects): (Vec<&str>, Vec<&str>) = rows.iter().copied().unzip();
        let sql = format!(
            "INSERT INTO {table} (id, object) SELECT * FROM unnest($1::text[], $2::text[]) {ON_CONFLICT}"
        );
        Ok(self.client.execute(&sql, &[&ids, &objects]).map(drop)?)
    }

    fn delete(&mut self, table: &str, ids: &[&str]) -> Result<()> {
        let sql = format!("DELETE FROM {table} WHERE id = ANY($1)");
        Ok(self.client.execute(&sql, &[&ids]).map(drop)?)
    }
}
