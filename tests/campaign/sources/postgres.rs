//! A PostgreSQL table, which the `postgres` source reads.

use postgres::{Client, NoTls};
use rand::rngs::StdRng;
use scrollgate_harness::{Database, Process, scrollgate};

use super::{
    Upstream,
    table::{Ownership, RowChange, Rows, Table},
};

pub const COLLECTION: &str = "invoices";

pub struct PostgresTable {
    database: Database,
    /// `None` after an error, until the server can be reached again.
    connection: Option<Client>,
    /// This only generates the changes. The database has the expected rows, because a transaction can
    /// fail, and a failover can lose it.
    generator: Table,
}

impl PostgresTable {
    /// Creates the table, and returns it with the configuration that `scrollgate init` prints.
    pub fn create(database: Database) -> (Self, String) {
        database.query(&format!(
            "CREATE TABLE {COLLECTION} \
             (id text PRIMARY KEY, tenant text, revision int, status text, email text)"
        ));
        let mut init = scrollgate();
        init.args(["init", &database.target(), "--tenant-column", "tenant", "--apply"]);
        let config = Process::run(&mut init).success();
        (Self { database, connection: None, generator: Table::new(Ownership::Changing) }, config)
    }
}

fn statement(RowChange { id, after, .. }: &RowChange) -> String {
    match after {
        Some(row) => format!(
            "INSERT INTO {COLLECTION} SELECT * FROM json_populate_record(NULL::{COLLECTION}, '{row}') \
             ON CONFLICT (id) DO UPDATE SET (tenant, revision, status, email) = \
             (excluded.tenant, excluded.revision, excluded.status, excluded.email);"
        ),
        None => format!("DELETE FROM {COLLECTION} WHERE id = '{id}';"),
    }
}

impl Upstream for PostgresTable {
    fn change(&mut self, random: &mut StdRng) -> usize {
        let connect = || Client::connect(&self.database.target(), NoTls).ok();
        let Some(mut connection) = self.connection.take().or_else(connect) else { return 0 };
        let changes = self.generator.change(20, random);
        // The statements of one query form one transaction.
        if connection.batch_execute(&String::from_iter(changes.iter().map(statement))).is_err() {
            return 0;
        }
        self.connection = Some(connection);
        changes.len()
    }

    fn rows(&self) -> Option<Rows> {
        let query = format!("SELECT id, to_jsonb(t)::text FROM {COLLECTION} t");
        let rows = self.database.try_query(&query).ok()?;
        Some(rows.into_iter().map(|row| (row[0].clone(), row[1].parse().unwrap())).collect())
    }
}
