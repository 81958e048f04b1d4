//! Changes that the replication stream does not carry. After each, the feeds must get exactly the
//! difference, and every cursor must stay valid.

use reqwest::Method;
use scrollgate_harness::{Call, PostgresServer, Process, Replica, assert_mentions, wait_until};
use serde_json::json;

use super::fixture::{Log, Provider, init};
use crate::sources::wait_for_status;

fn changes_to_tables_heal(provider: &Provider) {
    for (lines, sql) in [
        (5, "TRUNCATE taxes; INSERT INTO taxes VALUES (1, 1, 1)"),
        (3, "ALTER TABLE invoices ALTER total TYPE numeric(12, 2) USING CASE WHEN id <= 3 THEN total + 1 ELSE total END"),
        (6, "ALTER TABLE invoices ALTER total TYPE text"),
        (6, "ALTER TABLE lines DROP memo; ALTER TABLE lines ADD memo text DEFAULT 'new'"),
        (6, "ALTER TABLE invoices RENAME total TO old; ALTER TABLE invoices RENAME note TO total; ALTER TABLE invoices RENAME old TO note"),
        (2, "CREATE TABLE events_2 (LIKE events); INSERT INTO events_2 VALUES (200, 'a'), (201, 'b');
             ALTER TABLE events ATTACH PARTITION events_2 FOR VALUES FROM (200) TO (300)"),
        // The new partition did not inherit REPLICA IDENTITY FULL.
        (2, "UPDATE events SET account_id = 'b' WHERE id = 200"),
        (1, "ALTER TABLE events DETACH PARTITION events_2; DELETE FROM events_2 WHERE id = 200;
             ALTER TABLE events ATTACH PARTITION events_2 FOR VALUES FROM (200) TO (300)"),
        (1, "TRUNCATE events_2"),
        (3, "DROP TABLE events_1"),
        (2, "ALTER TABLE events_0 REPLICA IDENTITY DEFAULT; UPDATE events SET account_id = 'b' WHERE id = 30;
             ALTER TABLE events_0 REPLICA IDENTITY FULL"),
        (1, "ALTER PUBLICATION scrollgate DROP TABLE lines; DELETE FROM lines WHERE invoice_id = 6; ALTER PUBLICATION scrollgate ADD TABLE lines"),
        (1, "ALTER PUBLICATION scrollgate SET (publish = 'insert'); DELETE FROM events WHERE id = 60;
             ALTER PUBLICATION scrollgate SET (publish = 'insert, update, delete, truncate')"),
        (2, "CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE events ALTER note TYPE mood USING 'sad'"),
        (2, "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'"),
        (1, "ALTER TYPE mood ADD VALUE 'typo'; COMMIT; UPDATE events SET note = 'typo' WHERE id = 30; ALTER TYPE mood RENAME VALUE 'typo' TO 'fixed'"),
        // The entries that link children to their parents have survived all of that.
        (6, "UPDATE invoices SET account_id = 'b' WHERE id = 1"),
    ] {
        provider.expect_lines(lines, sql);
    }
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn changes_to_tables_heal_on_the_oldest_postgres() {
    changes_to_tables_heal(&Provider::standard(PostgresServer::oldest(), Log::Embedded));
}

#[test]
#[ignore = "needs PostgreSQL and Kafka; use tests/run"]
fn changes_to_tables_heal_on_the_newest_postgres_and_kafka() {
    changes_to_tables_heal(&Provider::standard(PostgresServer::newest(), Log::Kafka));
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn harmless_changes_cause_no_resync() {
    let provider = Provider::standard(PostgresServer::newest(), Log::Embedded);
    provider.sql("CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (200) TO (300); CREATE INDEX ON lines (amount)");
    provider.sql("VACUUM ANALYZE");
    wait_until("the partition's replica identity", || {
        provider.sql("SELECT relreplident::text FROM pg_class WHERE relname = 'events_2'")[0][0]
            == "f"
    });
    provider.expect_lines(1, "INSERT INTO events VALUES (200, 'a')");
    provider.server.restart();
    provider.expect_lines(1, "DELETE FROM events WHERE id = 200");
    provider.server.crash();
    provider.server.restart();
    provider.expect_lines(1, "UPDATE invoices SET total = 0 WHERE id = 1");

    provider.sql("ALTER TABLE invoices ADD secret text DEFAULT 'x'; UPDATE invoices SET total = 1, secret = 'y' WHERE id = 1");
    provider.converge_to(
        "a",
        "invoices",
        "SELECT id::text, (to_jsonb(t) - 'secret')::text FROM invoices t WHERE account_id = 'a'",
    );
    assert_eq!(provider.resyncs(), 0.0);
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn what_the_stream_cannot_deliver_is_found_by_a_snapshot() {
    let provider = Provider::standard(PostgresServer::newest(), Log::Embedded);
    provider.sql("ALTER PUBLICATION scrollgate ADD TABLE events_0 WHERE (id > 50); INSERT INTO events VALUES (1, 'a')");
    provider.expect_stop("has a row filter or a column list for public.events_0");
    provider.expect_lines(1, "ALTER PUBLICATION scrollgate DROP TABLE events_0");

    // The column is not published, but the server sends it, as 140 MB of hexadecimal digits.
    provider.sql("ALTER TABLE invoices ADD scan bytea; INSERT INTO invoices VALUES (7, 'a', 0, '', repeat('x', 70000000)::bytea)");
    let invoices = "SELECT id::text, to_jsonb(t)::text FROM (SELECT id, account_id, total, note FROM invoices) t WHERE account_id = 'a'";
    provider.converge_to("a", "invoices", invoices);
    assert_mentions(&provider.worker().log(), "larger than 128 MiB");
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn a_slot_that_was_lost_heals() {
    let provider = Provider::standard(PostgresServer::oldest(), Log::Embedded);
    let slot = provider.status_when(|_| true)["postgres"]["slot"].as_str().unwrap().to_owned();
    let drop_slot = format!("SELECT pg_drop_replication_slot('{slot}')::text");
    let create_slot =
        format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')::text");
    let advance_slot =
        format!("SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())::text");
    let switch_wal = "CREATE TEMPORARY TABLE filler (); SELECT pg_switch_wal()::text";
    let invalidate_slot = [
        "ALTER SYSTEM SET max_slot_wal_keep_size = 0",
        "SELECT pg_reload_conf()::text",
        switch_wal,
        switch_wal,
        "CHECKPOINT",
        "ALTER SYSTEM RESET ALL",
        "SELECT pg_reload_conf()::text",
    ];
    for (accident, reason) in [
        (&[&*drop_slot][..], "the replication slot is gone"),
        (&[&drop_slot, &create_slot], "advanced or created again"),
        (&[&advance_slot], "advanced or created again"),
        (&invalidate_slot, "invalidated the replication slot"),
    ] {
        provider.while_stopped(|| {
            wait_until("the slot", || provider.sql("SELECT '' FROM pg_replication_slots WHERE active").is_empty());
            provider.sql("UPDATE invoices SET total = total + 1 WHERE id = 1; DELETE FROM taxes WHERE id = (SELECT min(id) FROM taxes)");
            accident.iter().for_each(|sql| _ = provider.superuser_sql(sql));
        });
        assert_eq!(provider.converge(), 2, "{reason}");
        assert_mentions(&provider.worker().log(), reason);
    }
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn a_resync_or_a_new_configuration_writes_only_the_difference() {
    let provider = Provider::standard(PostgresServer::newest(), Log::Embedded);
    provider.resync();
    assert_eq!(provider.converge(), 0);

    // Another writer has given the object a version, which must not make the source's changes stale.
    let foreign = json!([{ "version": 9, "object": { "id": 1 } }, { "object": { "id": 99 } }]);
    provider.gateway.ingest("tenant=a&collection=invoices", foreign.to_string()).expect(200);
    // A repair would publish whole rows, including the columns that the source leaves out.
    wait_for_status(&provider.gateway, |_| true);
    let since = format!(
        "--since={}",
        Replica::bootstrap(&provider.gateway, &provider.gateway.new_key("a"), "invoices").cursor
    );
    let repair =
        ["reconcile", "/dev/null", "--tenant=a", "--collection=invoices", "--repair", &since];
    assert_mentions(
        &Process::run(&mut provider.gateway.command(&repair)).stderr,
        "run `scrollgate resync app` instead",
    );
    Process::run(&mut provider.gateway.command(&["resync", "app"])).success();
    assert_eq!(provider.converge(), 4);
    provider.gateway.admin(Method::POST, "/sources/other/resync").expect_problem(
        404,
        "not_found",
        "no PostgreSQL source",
    );

    provider.restart_with(&provider.config.replace(r#""total", "note""#, r#""total""#));
    provider.converge_to(
        "a",
        "invoices",
        "SELECT id::text, (to_jsonb(t) - 'note')::text FROM invoices t WHERE account_id = 'a'",
    );
    assert_eq!(provider.resyncs(), 1.0);

    provider.sql("CREATE TABLE notes (id int PRIMARY KEY, tax_id int REFERENCES taxes); INSERT INTO notes VALUES (1, 1), (4, 4)");
    provider.restart_with(&init(&provider.database.target(), &["--apply"]).success());
    provider.converge_to(
        "b",
        "notes",
        "SELECT id::text, to_jsonb(t)::text FROM notes t WHERE id = 4",
    );
    provider.converge();

    // While the table is not configured, its rows change unnoticed.
    let with_notes = init(&provider.database.target(), &[]).success();
    provider.restart_with(&provider.config);
    provider
        .expect_lines(1, "UPDATE notes SET tax_id = 5; UPDATE invoices SET total = 0 WHERE id = 1");
    provider.restart_with(&with_notes);
    provider.converge_to("b", "notes", "SELECT id::text, to_jsonb(t)::text FROM notes t");
    provider.converge_to("a", "notes", "SELECT '', '' WHERE false");
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn the_source_stops_and_names_what_it_cannot_heal() {
    let provider = Provider::standard(PostgresServer::oldest(), Log::Embedded);
    let detached = "CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (200) TO (300); GRANT ALL ON events_2 TO app;
                    INSERT INTO events VALUES (200, 'a')";
    provider.superuser_sql(detached);
    assert_eq!(provider.converge(), 1);
    for (accident, cause, remedy, lines) in [
        (
            "ALTER TABLE invoices RENAME note TO remark",
            "it has no column note",
            "ALTER TABLE invoices RENAME remark TO note",
            0,
        ),
        (
            "ALTER TABLE taxes RENAME TO levies",
            "taxes of the database app: it does not exist",
            "ALTER TABLE levies RENAME TO taxes",
            0,
        ),
        (
            "ALTER TABLE lines REPLICA IDENTITY DEFAULT",
            "ALTER TABLE public.lines REPLICA IDENTITY FULL",
            "ALTER TABLE lines REPLICA IDENTITY FULL",
            0,
        ),
        // The source's role does not own this partition, so it cannot set the replica identity itself.
        (
            "UPDATE events SET account_id = 'b' WHERE id = 200",
            "ALTER TABLE public.events_2 REPLICA IDENTITY FULL",
            "ALTER TABLE events_2 REPLICA IDENTITY FULL",
            2,
        ),
        (
            "ALTER TABLE invoices ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; TRUNCATE taxes",
            "row-level security on public.invoices",
            "ALTER ROLE app BYPASSRLS",
            6,
        ),
    ] {
        provider.superuser_sql(accident);
        provider.expect_stop(cause);
        assert_eq!(provider.read("a", "invoices").unwrap().len(), 3, "{accident}");
        provider.superuser_sql(remedy);
        provider.status_when(|status| status["state"] == "running");
        assert_eq!(provider.converge(), lines, "{accident}");
    }
}
