//! A mirror's first bootstrap into a new SQLite file, interrupted while it has read more than it has
//! committed.

use std::{collections::BTreeMap, process::Command};

use scrollgate_harness::{Database, Mock, MockResponse, Process, checksum, scrollgate, wait_until};
use serde_json::{Value, json};

/// The mirror commits after this many lines.
const BATCH: u32 = 10_000;
/// The feed's objects. The first page has them all, but no checkpoint.
const OBJECTS: u32 = BATCH + 50;

fn objects() -> BTreeMap<String, Value> {
    (1..=OBJECTS).map(|id| (id.to_string(), json!({ "id": id }))).collect()
}

/// Returns a page with the changes after `cursor`, followed by `last_line`.
fn page(cursor: u32, last_line: &str) -> MockResponse {
    let upsert = |id: u32| {
        format!(
            r#"{{"cursor":"{id:05}","operation":"upsert","object_id":"{id}","sequence":{id},"time":"","object":{{"id":{id}}}}}"#
        ) + "\n"
    };
    let lines = String::from_iter((cursor + 1..=OBJECTS).map(upsert)) + last_line;
    MockResponse::ok(&lines).with_header("content-type", "application/x-ndjson")
}

struct PausedBootstrap {
    gateway: Mock,
    database: Database,
    command: Command,
    mirror: Process,
}

impl PausedBootstrap {
    /// Returns once the mirror has committed its first batch, and has been told to wait for 6 s.
    fn start() -> Self {
        let gateway = Mock::start(|request| match request.uri.query() {
            Some("cursor=") => page(0, ""),
            _ => MockResponse::status(429).with_header("retry-after", 6),
        });
        let database = Database::sqlite();
        let mut command = scrollgate();
        command.args(["mirror", &gateway.url("/feed/users"), "--into", &database.target()]);
        // The default would end the retries after 20 s.
        command.args(["--retry-for", "5m"]);
        let mirror = Process::start(command.env("SCROLLGATE_KEY", "k"));
        // The first request validates the cursor, and the second gets the page.
        gateway.request(2);
        wait_until("the first batch", || database.objects("users").len() == BATCH as usize);
        Self { gateway, database, command, mirror }
    }
}

/// Makes the gateway serve the rest of the feed to a reader that has a cursor.
fn serve_the_rest(gateway: &Mock) {
    let checkpoint = json!({
        "cursor": format!("{OBJECTS:05}"), "operation": "checkpoint",
        "count": OBJECTS, "checksum": checksum(&objects()),
    });
    gateway.set_handler(move |request| {
        match request.uri.query().unwrap().trim_start_matches("cursor=").parse() {
            Ok(cursor) => page(cursor, &format!("{checkpoint}\n")),
            Err(_) => MockResponse::status(400),
        }
    });
}

#[test]
fn a_killed_bootstrap_resumes_after_its_last_commit() {
    let PausedBootstrap { gateway, database, mut command, mirror } = PausedBootstrap::start();
    drop(mirror);
    serve_the_rest(&gateway);
    Process::run(&mut command).success();
    assert!(database.objects("users") == objects());
}

#[test]
fn a_bootstrap_into_a_new_file_notices_a_foreign_write() {
    let PausedBootstrap { gateway, database, mut mirror, .. } = PausedBootstrap::start();
    database.query("DELETE FROM users WHERE id = '1'");
    serve_the_rest(&gateway);
    mirror.wait().failure("has changed the table users");
}
