//! `export` and `import`.

use std::{fs, path::Path};

use reqwest::Method;
use scrollgate_harness::{Call, Ended, Kafka, Mock, Node, Process, Replica, Signal, repository};
use serde_json::{Value, json};

use crate::acme::{Acme, upserts};

fn run(node: &Node, verb: &str, file: &Path) -> Ended {
    Process::run(node.command(&[verb]).arg(file))
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn all_moves_from_the_embedded_log_to_kafka_with_other_lanes() {
    let allow = ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
    let (old, receiver) =
        (Acme::on(Node::start(|serve| _ = serve.envs([allow])).ready()), Mock::always(204));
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
    let (revoked, revoked_key) = old.key_with(json!({}));
    old.admin(Method::DELETE, &format!("/tenants/acme/keys/{revoked}")).expect(204);
    old.public(Method::POST, "/hints")
        .bearer_auth(&old.key)
        .json(&json!({ "url": receiver.url("/") }))
        .expect(201);
    receiver.request(0);
    let (before, file) = (old.replica(), old.data_dir().join("export"));
    run(&old, "export", &file).success();
    old.stop(Signal::SIGTERM).success();

    let (kafka, hints_before) = (Kafka::shared(), receiver.received().len());
    let start = |role| {
        Node::start(|serve| kafka.configure(serve.envs([allow, ("SCROLLGATE_LANES", "3")]), role))
            .ready()
    };
    let (worker, new) = (start("ingest"), start("gateway"));
    run(&new, "import", &file).success();
    assert_eq!(Replica::of(&new, &old.key, "users").objects, before.objects);
    new.feed(&old.key, &format!("/users?cursor={}", before.cursor)).expect(410);
    new.feed(&revoked_key, "/users").expect(401);
    new.feed(&new.new_key("half \"full\""), "/users").problem(503, "feed_loading", "");
    assert_eq!(new.admin(Method::GET, "/collections/orders").expect(200).json(), settings);
    assert_eq!(
        new.feed(&old.key, "/users/objects?id=a").expect(200).lines()[0]["meta"],
        json!({ "why": 1 })
    );
    receiver.request(hints_before);
    let late = json!([
        { "version": 5, "revision": 1, "object": { "id": "a", "n": 1 } },
        { "version": "2026-03-01T09:00:00.000000001Z", "object": { "id": "b" } },
    ]);
    assert_eq!(
        worker.ingest("tenant=acme&collection=users", late.to_string()).expect(200).json()["stale"],
        2
    );
    run(&new, "import", &file).failure("already has data");
}

/// The fixture is a stored format: it must be imported by every later release.
#[test]
fn a_kept_export_is_verified_and_a_harmed_one_is_never_served() {
    let kept = repository().join("tests/fixtures/export-1.ndjson");
    let (node, text) = (Node::embedded(), fs::read_to_string(&kept).unwrap());
    let (file, key) = (node.data_dir().join("export"), "sgk_0123");
    let import = |text: &str| {
        fs::write(&file, text).unwrap();
        run(&node, "import", &file)
    };
    import(&text[..text.rfind("{\"kind\"").unwrap()]).failure("cut short");
    import(&text.replace(r#""format":1"#, r#""format":99"#)).failure("upgrade");
    node.admin(Method::GET, "/collections/users").expect(404);
    import(&text.replace("\"pro\"", "\"free\""))
        .failure("users of acme has arrived with 1 objects");
    node.feed(key, "/users").problem(503, "feed_loading", "");

    let node = Node::embedded();
    run(&node, "import", &kept).success();
    assert_eq!(Replica::of(&node, key, "users").objects["cus_123"]["plan"], "pro");
    run(&node, "export", &file).success();
    let after_start = |text: &str| {
        text.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    };
    assert_eq!(after_start(&fs::read_to_string(&file).unwrap()), after_start(&text));
}
