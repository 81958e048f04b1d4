//! The TypeScript client: its own tests, its npm tarball, and the tarball in a browser. The
//! scenarios that all clients share are in `conformance`.

mod browser;
mod package;

use std::{fs, path::PathBuf, process::Command};

use scrollgate_harness::{
    ADMIN_TOKEN, Database, INGEST_TOKEN, Node, Process, assert_mentions, repository,
};
use serde_json::json;

fn source_directory() -> PathBuf {
    repository().join("clients/typescript")
}

/// Runs one file of `clients/typescript/test` against a new node.
fn run_node_tests(file: &str, configure: impl FnOnce(&mut Command)) {
    let node = Node::embedded();
    node.put_collection("users", json!({}));
    node.put_collection("orders", json!({ "id_field": "number" }));
    let mut command = Command::new("node");
    command.arg(source_directory().join("test").join(file)).envs([
        ("TEST_PUBLIC_URL", &*node.public_url()),
        ("TEST_PRIVATE_URL", &*node.private_url()),
        ("TEST_ADMIN_TOKEN", ADMIN_TOKEN),
        ("TEST_INGEST_TOKEN", INGEST_TOKEN),
    ]);
    configure(&mut command);
    let output = Process::run(&mut command);
    assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
}

#[test]
#[ignore = "needs Node packages; use tests/run"]
fn digests_and_json_agree_with_other_implementations() {
    run_node_tests("checksum.test.mjs", |_| {});
}

#[test]
#[ignore = "needs Node packages; use tests/run"]
fn hints_are_verified() {
    run_node_tests("hint.test.mjs", |_| {});
}

#[test]
#[ignore = "needs Node packages; use tests/run"]
fn the_client_handles_signals_overlapping_calls_and_exits() {
    run_node_tests("client.test.mjs", |_| {});
}

#[test]
#[ignore = "needs Node packages; use tests/run"]
fn the_producer_handles_javascript_values_and_calls_that_are_not_awaited() {
    run_node_tests("producer.test.mjs", |_| {});
}

#[test]
#[ignore = "needs PostgreSQL and Node packages; use tests/run"]
fn the_readmes_postgres_store_keeps_a_verified_copy() {
    let read = |path| fs::read_to_string(source_directory().join(path)).unwrap();
    assert_mentions(&read("README.md"), &read("examples/postgres-store.ts"));
    let database = Database::postgres();
    run_node_tests("postgres.test.mjs", |node| _ = node.env("TEST_DATABASE", database.target()));
}
