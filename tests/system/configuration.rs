//! Flags, variables, the file and the tokens.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Call, Ended, INGEST_TOKEN, Kafka, Node, Process, Signal, assert_mentions,
    scrollgate,
};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

/// Runs a `serve` that is expected to end by itself.
fn refused(adjust: impl FnOnce(&mut Command) -> &mut Command) -> Ended {
    let (directory, mut serve) = (TempDir::new().unwrap(), scrollgate());
    serve.args(["serve", "--listen", "127.0.0.1:0", "--private-listen", "127.0.0.1:0"]);
    Process::run(adjust(serve.current_dir(&directory)))
}

#[test]
fn flags_win_over_variables_and_variables_over_the_file() {
    let config = file("\u{feff}roles = [\"gateway\"]\r\nlanes = 1\r\ndata_dir = \"from-file\"\r\n");
    let node = Node::start(|serve| {
        serve.env("SCROLLGATE_CONFIG", config.path()).env("SCROLLGATE_LANES", "2");
        serve.env("SCROLLGATE_DATA_DIR", "from-variable").args(["--data-dir", "scrollgate-data"]);
    });
    node.wait_until_ready();
    assert!(node.data_dir().join("log").exists());
    assert_eq!(node.metric("scrollgate_view_settled"), 2.0);
    node.ingest("", "").problem(404, "not_found", "no such route");
}

#[test]
fn the_files_collections_are_made_but_never_shortened() {
    let config = file("[collections.orders]\nid_field = \"no\"\nhistory = \"2h\"\n");
    let node = Node::start(|serve| _ = serve.arg("--config").arg(config.path())).ready();
    let orders = || node.admin(Method::GET, "/collections/orders").expect(200).json();
    assert_eq!([&orders()["id_field"], &orders()["history"]], ["no", "2h"]);

    node.put_collection("orders", json!({ "history": "30d" }));
    node.stop(Signal::SIGTERM).success();
    node.resume();
    assert_eq!(orders()["history"], "30d");
}

#[test]
fn bad_settings_stop_the_start() {
    for (text, message) in [
        ("\nlane = 3", "line 2: unknown field `lane`"),
        ("lanes = 0", "lanes must be"),
        ("roles = \"reader\"", "neither ingest nor gateway"),
        ("kafka = \"\"", "kafka is empty"),
        ("topic_prefix = \"a b\"", "topic_prefix"),
        (
            "[collections.users]\nhistory = '2h'\ntombstone_retention = '3h'",
            "collections.users: tombstone_retention",
        ),
        ("cors_origins = \"app.example.com\"", "is not an origin"),
        ("hints_allow_networks = [\"10.0.0.0\"]", "is not a CIDR range"),
        ("[auth.jwt]\njwks_url = \"http://127.0.0.1:1\"", "missing field `issuer`"),
        ("[auth.forward]\nurl = \"localhost:1\"", "must start with https://"),
    ] {
        let config = file(text);
        refused(|serve| serve.arg("--config").arg(config.path())).failure(message);
    }
    refused(|serve| serve.env("SCROLLGATE_SHARDS", "http://a"))
        .failure("shard and shards go together");
    refused(|serve| serve.args(["--config", "missing.toml"])).failure("missing.toml");
}

#[test]
fn a_first_start_without_tokens_makes_and_keeps_them() {
    let node = Node::start(|serve| {
        serve.env_remove("SCROLLGATE_ADMIN_TOKEN").env_remove("SCROLLGATE_INGEST_TOKEN");
    });
    let path = node.data_dir().join("tokens.env");
    assert_mentions(&node.log(), path.to_str().unwrap());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let text = fs::read_to_string(&path).unwrap();
    let token = text.lines().find_map(|line| line.strip_prefix("export SCROLLGATE_ADMIN_TOKEN="));
    assert!(!node.stop(Signal::SIGKILL).stderr.contains(token.unwrap()));

    node.resume();
    let list = |token| node.private(Method::GET, "/admin/collections").bearer_auth(token);
    list(token.unwrap()).expect(200);
    list("").expect(401);
}

#[test]
fn tokens_rotate_and_an_unset_one_opens_nothing() {
    let node = Node::start(|serve| {
        serve.env("SCROLLGATE_ADMIN_TOKEN", "").env("SCROLLGATE_INGEST_TOKEN", "old, new,");
    });
    node.wait_until_ready();
    for (token, status) in [("old", 200), ("new", 200), ("", 401)] {
        node.private(Method::POST, "/ingest").bearer_auth(token).expect(status);
        node.private(Method::GET, "/admin/collections").bearer_auth(token).expect(401);
    }
}

#[test]
fn no_secret_reaches_the_most_detailed_log() {
    let node = Node::start(|serve| _ = serve.env("SCROLLGATE_LOG", "trace")).ready();
    let key = node.new_key("acme");
    node.feed(&key, "/nothing").expect(404);
    node.ingest("", "{").expect(400);
    let log = node.stop(Signal::SIGTERM).stderr;
    assert!([&key, ADMIN_TOKEN, INGEST_TOKEN].iter().all(|secret| !log.contains(secret)));
}

#[test]
fn a_directory_has_one_process_and_one_number_of_lanes() {
    let node = Node::embedded();
    let second = || refused(|serve| serve.arg("--data-dir").arg(node.data_dir()));
    second().failure("another scrollgate is using");
    assert!(node.is_ready());
    node.stop(Signal::SIGTERM).success();
    second().failure("start with --lanes 4");
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn topics_that_do_not_fit_stop_the_start() {
    let kafka = Kafka::shared();
    kafka.node("gateway");
    let start = |adjust: &[&str]| {
        refused(|serve| {
            kafka.configure(serve, "gateway");
            serve.args(adjust)
        })
    };
    start(&[]).failure("start with --lanes 4");

    kafka.create("feed.users", 4, &[("cleanup.policy", "delete")]);
    let config = file("lanes = 4\n[collections.users]");
    start(&["--config", config.path().to_str().unwrap()]).failure("set cleanup.policy=compact");
}
