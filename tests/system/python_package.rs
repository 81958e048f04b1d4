//! The Python package as a user installs it. The tests themselves are in `clients/python/tests`.

use std::{fs, process::Command};

use scrollgate_harness::{
    ADMIN_TOKEN, INGEST_TOKEN, Kafka, Process, assert_mentions, repository, wait_until,
};
use serde_json::json;
use tempfile::TempDir;

#[test]
fn the_readme_shows_the_postgres_store_that_is_tested() {
    let read = |path| fs::read_to_string(repository().join("clients/python").join(path)).unwrap();
    assert_mentions(&read("README.md"), &read("examples/postgres_store.py"));
}

#[test]
#[ignore = "needs Kafka and Python packages; use tests/run"]
fn the_built_wheel_passes_its_tests_outside_the_checkout() {
    let package = repository().join("clients/python");
    let directory = TempDir::new().unwrap();
    let python = |arguments: &str| {
        let mut command = Command::new("python3");
        command.args(arguments.split(' ')).current_dir(&directory).env("PYTHONPATH", "installed");
        command
    };
    // pip builds the wheel, and installs that. Its dependencies are among the tests' requirements.
    let install = "-m pip install --no-index --no-deps --no-build-isolation --target installed";
    Process::run(python(install).arg(&package)).success();
    for file in fs::read_dir(package.join("tests")).unwrap().map(Result::unwrap) {
        if file.path().is_file() {
            fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
        }
    }

    let node = Kafka::shared().node("ingest,gateway");
    node.put_collection("customers", json!({}));
    // The first write may get a 202 while the lanes' writers are starting.
    wait_until("every lane's writer", || {
        let changes = (0..50).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
        let changes = serde_json::Value::from_iter(changes).to_string();
        node.ingest("collection=customers", changes).send().unwrap().status() == 200
    });
    // Each file gets its own process, and so its own time limit.
    for file in ["checksum", "client", "package", "producer", "retry"] {
        let mut tests = python(&format!("-m unittest test_{file}"));
        tests.env("TEST_PUBLIC_URL", node.public_url()).env("TEST_PRIVATE_URL", node.private_url());
        tests.env("TEST_ADMIN_TOKEN", ADMIN_TOKEN).env("TEST_INGEST_TOKEN", INGEST_TOKEN);
        Process::run(&mut tests).success();
    }
}
