//! `scrollgate export` and `scrollgate import` with files that keep no cursors. `moves` tests the others.

use std::{fs, path::Path};

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Mock, Node, Process, ProcessOutput, Replica, Signal, repository,
};
use serde_json::{Value, json};

use crate::acme::{Acme, upserts};

/// Runs `scrollgate export` or `scrollgate import` with this file.
fn run_command(node: &Node, verb: &str, file: &Path) -> ProcessOutput {
    let flag = (verb == "export").then_some("--without-cursors");
    Process::run(node.command(&[verb]).args(flag).arg(file))
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn an_export_moves_everything_from_the_embedded_log_to_kafka_with_a_different_lane_count() {
    // Fill the old deployment with every kind of state, including awkward values, and export it.
    let allow_loopback_hints = ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
    let old = Acme::on(Node::start(|serve| _ = serve.envs([allow_loopback_hints])).ready());
    let receiver = Mock::always(204);
    let settings = old.put_collection(
        "orders",
        json!({ "id_field": "no", "history": "2d", "tombstone_retention": "9d" }),
    );
    old.write(upserts(0..3_000, 1_000));
    let separators =
        format!(r#"{{"object":{{"id":"big","a":"\\u2028{}"}}}}"#, "\u{2028}".repeat(340_000));
    old.post("", separators).expect(200);
    old.write(json!([
        { "version": 5, "revision": 2, "meta": { "why": 1 }, "object": { "id": "a" } },
        { "version": "2026-03-01T10:00:00.000000001+01:00", "object": { "id": "b" } },
        { "operation": "delete", "object_id": "b" },
        { "tenant": "half \"full\"", "object": { "id": 1 } },
    ]));
    old.admin(Method::PUT, "/tenants/half \"full\"/feed/users/state")
        .json(&json!({ "loading": true }))
        .expect(202);
    old.write(json!({ "tenant": "half \"full\"", "object": { "id": 2 } }));
    let (revoked, revoked_key) = old.create_key(json!({}));
    old.admin(Method::DELETE, &format!("/tenants/acme/keys/{revoked}")).expect(204);
    old.public(Method::POST, "/hints")
        .bearer_auth(&old.key)
        .json(&json!({ "url": receiver.url("/") }))
        .expect(201);
    receiver.request(0);
    let before = old.replica();
    let file = old.data_dir().join("export");
    run_command(&old, "export", &file).success();
    old.stop(Signal::SIGTERM).success();

    // Import into a deployment with three lanes instead of four.
    let kafka = Kafka::shared();
    let hints_before = receiver.received().len();
    let start = |role| {
        Node::start(|serve| {
            kafka.configure(serve.envs([allow_loopback_hints, ("SCROLLGATE_LANES", "3")]), role)
        })
        .ready()
    };
    let worker = start("ingest");
    let new = start("gateway");
    run_command(&new, "import", &file).success();
    assert_eq!(Replica::bootstrap(&new, &old.key, "users").objects, before.objects);
    new.feed(&old.key, &format!("/users?cursor={}", before.cursor)).expect(410);
    new.feed(&revoked_key, "/users").expect(401);
    new.feed(&new.new_key("half \"full\""), "/users").expect_problem(503, "feed_loading", "");
    assert_eq!(new.admin(Method::GET, "/collections/orders").expect(200).json(), settings);
    assert_eq!(
        new.feed(&old.key, "/users/objects?id=a").expect(200).lines()[0]["meta"],
        json!({ "why": 1 })
    );
    receiver.request(hints_before);
    // The versions survived too, including the version of the deleted object.
    let stale_changes = json!([
        { "version": 5, "revision": 1, "object": { "id": "a", "n": 1 } },
        { "version": "2026-03-01T09:00:00.000000001Z", "object": { "id": "b" } },
    ]);
    assert_eq!(
        worker.ingest("tenant=acme&collection=users", stale_changes.to_string()).expect(200).json()
            ["stale"],
        2
    );
    run_command(&new, "import", &file).failure("already has data");
}

/// The fixture pins a stored format: every later release must be able to import it.
#[test]
fn a_stored_export_imports_and_a_corrupted_one_is_never_served() {
    let fixture = repository().join("tests/fixtures/export-1.ndjson");
    let node = Node::embedded();
    let text = fs::read_to_string(&fixture).unwrap();
    let file = node.data_dir().join("export");
    let key = "sgk_0123";
    let import = |text: &str| {
        fs::write(&file, text).unwrap();
        run_command(&node, "import", &file)
    };
    import(&text[..text.rfind("{\"kind\"").unwrap()]).failure("cut short");
    import(&text.replace(r#""format":1"#, r#""format":99"#)).failure("upgrade");
    node.admin(Method::GET, "/collections/users").expect(404);
    import(&text.replace("\"pro\"", "\"free\""))
        .failure("users of acme has arrived with 1 objects");
    node.feed(key, "/users").expect_problem(503, "feed_loading", "");

    // The unmodified file imports, and exporting it again produces the same lines.
    let node = Node::start(|serve| _ = serve.arg("--await-import"));
    node.wait_until_unready("waiting for an import");
    run_command(&node, "import", &fixture).success();
    assert_eq!(Replica::bootstrap(&node, key, "users").objects["cus_123"]["plan"], "pro");
    run_command(&node, "export", &file).success();
    let lines_after_header = |text: &str| {
        text.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    };
    assert_eq!(lines_after_header(&fs::read_to_string(&file).unwrap()), lines_after_header(&text));
}
