//! The peer of the `writes` part: a PostgreSQL table, which pgbench writes with prepared statements.
//!
//! The server builds each row from a template and never parses it, because the column is `text`. Both
//! favour PostgreSQL: scrollgate receives every object over its socket, and validates and hashes it.

use std::{fs, process::Command};

use scrollgate_harness::{PostgresServer, Process};

use crate::{
    deployment::{BATCH_SIZE, BATCH_WRITERS, object},
    measure::load_duration,
    peers,
    writes::{BATCH_TENANTS, BATCHES_PER_RUN, CONNECTIONS, SINGLE_WRITE_TENANTS},
};

/// The index on `sequence` is what a provider would need to serve the table as a feed.
const SCHEMA: &str = "
    CREATE TABLE objects (
        tenant text, collection text, id text, version bigint, sequence bigserial, object text,
        PRIMARY KEY (tenant, collection, id));
    CREATE INDEX ON objects (tenant, collection, sequence)";
/// Like scrollgate, this clause skips stale versions.
const GUARD: &str = "
    ON CONFLICT (tenant, collection, id) DO UPDATE
    SET version = excluded.version, sequence = excluded.sequence, object = excluded.object
    WHERE objects.version < excluded.version;";
const INSERT: &str = "INSERT INTO objects (tenant, collection, id, version, object)";

pub struct PostgresTable(PostgresServer);

impl PostgresTable {
    pub fn start() -> Self {
        let server = peers::postgres();
        server.database().query(SCHEMA);
        Self(server)
    }

    /// Writes the same ids for the same tenants as scrollgate's batches, and returns the rows per second.
    pub fn batch_rate(&self, version: u32) -> f64 {
        let script = format!(
            "\\set batch :round * {BATCH_WRITERS} + :client_id
             \\set tenant :batch % {BATCH_TENANTS}
             \\set first :batch * {BATCH_SIZE}
             \\set last :first + {BATCH_SIZE} - 1
             \\set round :round + 1
             {INSERT} SELECT :tenant, 'things', 'cus_' || lpad(n::text, 8, '0'), {version},
                 '{{\"id\":\"cus_' || lpad(n::text, 8, '0') || :rest
             FROM generate_series(CAST(:first AS int), CAST(:last AS int)) AS n {GUARD}"
        );
        let rounds = BATCHES_PER_RUN as usize / BATCH_WRITERS;
        let (_, rate) = self.pgbench(&script, BATCH_WRITERS, &format!("--transactions={rounds}"));
        self.assert_rows(&format!("version = {version}"), BATCHES_PER_RUN * BATCH_SIZE);
        rate * f64::from(BATCH_SIZE)
    }

    /// Creates one row in each transaction, with ids from `first_id`. Returns the rows per second.
    pub fn single_write_rate(&self, first_id: u32) -> f64 {
        let script = format!(
            "\\set id {first_id} + :round * {CONNECTIONS} + :client_id
             \\set tenant random(0, {SINGLE_WRITE_TENANTS} - 1)
             \\set round :round + 1
             {INSERT} VALUES (:tenant, 'things', 'cus_' || lpad(:id, 8, '0'), 1,
                 '{{\"id\":\"cus_' || lpad(:id, 8, '0') || :rest) {GUARD}"
        );
        let length = format!("--time={}", load_duration().as_secs());
        let (written, rate) = self.pgbench(&script, CONNECTIONS, &length);
        self.assert_rows(&format!("id >= 'cus_{first_id:08}'"), written);
        rate
    }

    /// Runs pgbench, and returns the number of transactions and their rate. The script's variable `round`
    /// starts at 0, and `rest` is the text of an object after its id.
    fn pgbench(&self, script: &str, clients: usize, length: &str) -> (u32, f64) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, script).unwrap();
        let template = object(12_345);
        let (_, rest) = template.split_once("cus_00012345").unwrap();
        let mut pgbench = Command::new("pgbench");
        pgbench.args([
            "--no-vacuum",
            "--protocol=prepared",
            "--jobs=2",
            "--define=round=0",
            length,
        ]);
        pgbench.args([format!("--client={clients}"), format!("--define=rest={rest}")]);
        pgbench.arg("--file").arg(file.path()).arg(self.0.database().target());
        let report = Process::run(&mut pgbench).success();
        let number_after = |label: &str| -> f64 {
            let (_, rest) = report.split_once(label).unwrap();
            rest.split([' ', '/', '\n']).next().unwrap().parse().unwrap()
        };
        (number_after("actually processed: ") as u32, number_after("tps = "))
    }

    fn assert_rows(&self, condition: &str, expected: u32) {
        let sql = format!("SELECT count(*)::text FROM objects WHERE {condition}");
        assert_eq!(self.0.database().query(&sql)[0][0], expected.to_string());
    }
}
