//! Snapshots: a node with an empty disk loads them, and then serves exactly what the log has.

mod stores;
mod unusable;

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    time::{SystemTime, UNIX_EPOCH},
};

use reqwest::Method;
use scrollgate_harness::{Browser, Call, Kafka, Node, Process, Signal, serve, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    acme::{Acme, delete, upserts},
    console::User,
};

const LOADED: &str = "scrollgate_snapshots_loaded_total";
const IGNORED: &str = "scrollgate_snapshots_ignored_total";
/// The records that a node has read from the log since it started.
const APPLIED: &str = "scrollgate_view_applied_changes_total";

/// A directory of snapshots.
struct Store(TempDir);

impl Deref for Store {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

impl Store {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Makes a node with one lane use this store. At the default interval, a node saves nothing in its
    /// first 30 s.
    fn configure(&self, serve: &mut Command) {
        serve.env("SCROLLGATE_SNAPSHOTS", format!("file://{}", self.display()));
        serve.env("SCROLLGATE_LANES", "1");
    }

    fn embedded_node(&self) -> Acme {
        Acme::on(Node::start(|serve| self.configure(serve)).ready())
    }

    fn kafka_node(&self, kafka: &Kafka, roles: &str) -> Node {
        let node = Node::start(|serve| {
            kafka.configure(serve, roles);
            self.configure(serve);
        });
        node.ready()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&**self).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// Returns the directory of each complete snapshot, oldest first.
    fn snapshots(&self) -> Vec<PathBuf> {
        let mut names = self.names();
        names.sort_by_key(|name| time_of(name));
        let complete = names.iter().filter_map(|name| name.strip_suffix(".manifest"));
        complete.map(|name| self.join(name)).collect()
    }

    /// Restarts the node with a short interval until it has saved everything that has been written, and
    /// leaves it stopped. The store then has one more snapshot than before.
    fn save(&self, node: &Node) -> PathBuf {
        let scratch = Self::new();
        let started = now_millis();
        node.stop(Signal::SIGKILL);
        node.reconfigure(|serve| {
            scratch.configure(serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", "2s"))
        });
        node.resume_without_waiting();
        wait_until("a snapshot", || !scratch.snapshots().is_empty());
        node.stop(Signal::SIGKILL);
        node.reconfigure(|serve| self.configure(serve.env_remove("SCROLLGATE_SNAPSHOT_INTERVAL")));

        let saved = scratch.snapshots().pop().unwrap();
        let name = saved.file_name().unwrap().to_str().unwrap();
        assert!(time_of(name) >= Some(started));
        for name in [name, &format!("{name}.manifest")] {
            fs::rename(scratch.join(name), self.join(name)).unwrap();
        }
        self.join(name)
    }
}

fn now_millis() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis()
}

/// Returns the time in the name of a snapshot, in milliseconds since 1970.
fn time_of(name: &str) -> Option<u128> {
    name.split('-').nth(3)?.parse().ok()
}

/// Deletes a stopped node's cache, and starts the node.
fn start_cold(node: &Node) {
    fs::remove_dir_all(node.data_dir().join("view.cache")).unwrap();
    node.resume();
}

/// Writes 6 MB to acme's `users`, which takes two parts of a snapshot.
fn write_two_parts(acme: &Acme) {
    acme.write_until_decided(&upserts(100..160, 100_000));
}

/// Returns every line of the account that `key` reads, including superseded ones.
fn account(gateway: &Node, key: &str) -> Vec<Value> {
    let mut lines: Vec<Value> = Vec::new();
    while lines.last().is_none_or(|line| line["operation"] != "checkpoint") {
        let cursor = lines.last().map_or("", |line| line["cursor"].as_str().unwrap());
        lines.extend(gateway.feed(key, &format!("/_all?cursor={cursor}")).expect(200).lines());
    }
    lines
}

#[test]
fn a_cold_start_reads_only_the_rest_of_the_log_and_serves_no_erased_line() {
    let store = Store::new();
    let acme = store.embedded_node();
    acme.put_collection(
        "teams",
        json!({ "projections": { "basic": { "exclude": ["/padding"] } } }),
    );
    let (_, projected_key) = acme.create_key(json!({ "projection": "basic" }));
    let keys = [acme.key.clone(), acme.new_key("other"), projected_key];
    let accounts = || keys.each_ref().map(|key| account(&acme, key));
    let start = acme.replica().cursor;
    write_two_parts(&acme);
    for round in 0..3 {
        acme.write(upserts(0..4, round));
        acme.write(json!({ "object": { "id": "ada", "email": format!("private-{round}") } }));
        acme.write(json!({ "tenant": "other", "object": { "id": round } }));
        acme.write(json!({ "collection": "teams", "object": { "id": round, "padding": "x" } }));
    }
    acme.write(delete(1));
    store.save(&acme);

    acme.resume();
    assert!(acme.users(&format!("?cursor={start}&limit=1000")).expect(200).lines().len() > 1);
    acme.write(json!({ "operation": "delete", "object_id": "ada", "erase": true }));
    acme.write(upserts(3..5, 9));
    let expected = accounts();
    acme.stop(Signal::SIGKILL);
    start_cold(&acme);

    assert_eq!([LOADED, IGNORED, APPLIED].map(|name| acme.metric(name)), [1.0, 0.0, 3.0]);
    assert!(accounts() == expected);
    assert!(!json!(accounts()).to_string().contains("private-"));
    // A feed that is created after the load gets rows of its own, and the loaded cache can be kept.
    acme.write(json!({ "tenant": "third", "object": { "id": 1 } }));
    acme.restart();
    assert!(accounts() == expected);
    assert_eq!(acme.replica().objects.len(), 64);
    assert_eq!([LOADED, "scrollgate_view_rebuilds_total"].map(|name| acme.metric(name)), [0.0; 2]);
}

#[test]
fn a_node_that_is_killed_during_a_load_starts_again() {
    let store = Store::new();
    let acme = store.embedded_node();
    write_two_parts(&acme);
    let expected = account(&acme, &acme.key);
    let second_part = store.save(&acme).join("000001");

    // Reading a named pipe blocks, so the load stops after its first part.
    let contents = fs::read(&second_part).unwrap();
    fs::remove_file(&second_part).unwrap();
    Process::run(Command::new("mkfifo").arg(&second_part)).success();
    let cache = acme.data_dir().join("view.cache");
    fs::remove_dir_all(&cache).unwrap();
    acme.resume_without_waiting();
    let cache_bytes = || cache.join("data.mdb").metadata().map_or(0, |file| file.len());
    wait_until("the first part", || cache_bytes() > 4_000_000);
    assert_eq!(acme.users("").reply().status, 503);
    acme.stop(Signal::SIGKILL);

    fs::remove_file(&second_part).unwrap();
    fs::write(&second_part, contents).unwrap();
    acme.resume();
    assert_eq!([LOADED, APPLIED].map(|name| acme.metric(name)), [1.0, 0.0]);
    assert!(account(&acme, &acme.key) == expected);
}

#[test]
fn old_snapshots_and_abandoned_uploads_are_removed_even_if_nothing_replaces_them() {
    let store = Store::new();
    let acme = store.embedded_node();
    acme.write(upserts(0..2, 0));
    let first = store.save(&acme);
    // This upload's node crashed, and it belongs to a lane and a log that no longer exist.
    let abandoned = store.join(format!("lane-0007-{:016}-{}-{:08}", 0, now_millis(), 0));
    fs::create_dir(&abandoned).unwrap();
    fs::write(abandoned.join("000000#1"), "rows").unwrap();
    fs::write(store.join("notes.txt"), "not a snapshot").unwrap();

    // The lane is idle, and is still saved again.
    acme.reconfigure(|serve| _ = serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", "1s"));
    acme.resume();
    wait_until("the first snapshot to be superseded", || !first.exists());
    assert!(abandoned.exists() && store.snapshots().len() >= 2);
    assert!(acme.metric("scrollgate_snapshot_age_seconds") < 90.0);
    let lanes = acme.admin(Method::GET, "/lanes").expect(200).json();
    assert!(lanes["lanes"][0]["snapshots"]["age_seconds"].as_f64().unwrap() < 90.0);

    // This node has an empty log, so it saves nothing.
    acme.stop(Signal::SIGTERM).success();
    let _other = Node::start(|serve| {
        store.configure(serve);
        serve.args(["--snapshot-interval", "1s", "--snapshot-retention", "2s"]);
    });
    wait_until("all snapshots to expire", || store.names() == ["notes.txt"]);
}

#[test]
#[ignore = "needs Chromium; use tests/run"]
fn the_console_shows_the_age_of_each_lanes_snapshot() {
    let store = Store::new();
    let acme = store.embedded_node();
    acme.write(upserts(0..2, 0));
    store.save(&acme);
    acme.resume();
    let browser = Browser::start();
    browser.sign_in(&(acme.private_url() + "/console"));
    browser.see("min old");
}

#[test]
fn invalid_snapshot_settings_are_refused_without_repeating_a_secret() {
    let directory = TempDir::new().unwrap();
    for (flags, message) in [
        ("--snapshots s3://key:hunter2@bucket", "environment variables"),
        ("--snapshots az://container?sig=hunter2", "environment variables"),
        ("--snapshots hunter2", "expected s3://"),
        ("--snapshot-retention 7h", "twice snapshot_interval"),
        ("--snapshot-retention 15d", "at most 14d"),
    ] {
        let output = Process::run(serve().current_dir(&directory).args(flags.split(' ')));
        assert!(!output.failure(message).stderr.contains("hunter2"));
    }
}
