//! Replicas in a database, which outlive their process.

use std::collections::BTreeMap;

use scrollgate_harness::{Database, HttpFault::*};
use serde_json::{Value, json};

use super::{Driver, Fixture, Library};
use crate::{
    acme::{delete, upserts},
    loading_and_deletion::{empty_feed, finish_loading},
};

pub fn a_postgres_store_survives_kills_and_detects_foreign_writes(library: Library) {
    check_store(library, &Database::postgres());
}

pub fn a_sqlite_store_survives_kills_and_detects_foreign_writes(library: Library) {
    check_store(library, &Database::sqlite());
}

/// Returns the rows and the cursor that another connection sees.
fn stored(database: &Database) -> (BTreeMap<String, Value>, String) {
    let cursor = database.query("SELECT cursor FROM scrollgate_cursors").concat().concat();
    (database.objects("scrollgate_objects"), cursor)
}

fn check_store(library: Library, database: &Database) {
    let mut fixture = Fixture::start(library);
    let open = |fixture: &Fixture| {
        fixture.connect(json!({}));
        fixture.call("replica", json!({ "feed": "users", "store": database.target() }));
    };
    let assert_synced = |fixture: &Fixture| {
        fixture.run("sync");
        let expected = fixture.acme.replica();
        assert_eq!(stored(database), (expected.objects, expected.cursor));
    };
    fixture.acme.write(upserts(0..5, 0));
    fixture.acme.write(json!({ "object": { "id": "'\"{é},\\", "nul": "\0" } }));
    open(&fixture);
    assert_synced(&fixture);

    // A new replica continues from the stored cursor.
    let saved = stored(database);
    fixture.acme.write(json!([delete(0), { "object": { "id": 1, "changed": true } }]));
    open(&fixture);
    let before = fixture.proxy.requests().len();
    assert_synced(&fixture);
    assert!(fixture.proxy.requests()[before].uri.to_string().contains(&saved.1));

    // The rebuild is stalled after it has written a batch, and is then killed.
    let saved = stored(database);
    empty_feed(&fixture.acme);
    fixture.acme.write(upserts(3..1_200, 1));
    finish_loading(&fixture.acme);
    fixture.proxy.inject([Split, ShortPage(1_100), StallAfterLines(0)]);
    fixture.send("sync", json!({}));
    fixture.proxy.wait_until_faults_are_used();
    assert_eq!(stored(database), saved);
    fixture.driver = Driver::start(library);
    assert_eq!(stored(database), saved);
    open(&fixture);
    assert_synced(&fixture);

    for foreign_write in [
        "UPDATE scrollgate_objects SET object = '{}' WHERE id = '5'",
        "DELETE FROM scrollgate_objects WHERE id = '5'",
    ] {
        database.query(foreign_write);
        open(&fixture);
        fixture.run_failing("sync", "ChecksumMismatchError");
        fixture.run("rebuild");
        assert_synced(&fixture);
    }

    // Rows without a cursor are replaced.
    database.query("DELETE FROM scrollgate_cursors");
    database.query("UPDATE scrollgate_objects SET id = 'stray' WHERE id = '5'");
    open(&fixture);
    assert_synced(&fixture);
}
