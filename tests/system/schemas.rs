//! Schemas of collections: setting them, enforcing them, warnings, the tenants' route and the commands.

use std::fs;

use reqwest::Method;
use scrollgate_harness::{Call, Kafka, Mock, Node, Process, Signal, assert_mentions, wait_until};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, delete, field_values},
    shards::ShardedDeployment,
    sources::configure,
};

on_both_logs!(
    a_schema_can_have_1_mib_and_survives_a_restart,
    in_warn_mode_an_object_is_applied_counted_and_listed
);

fn schema() -> Value {
    json!({ "required": ["plan"], "properties": { "plan": { "enum": ["free", "pro"] } } })
}

fn user(id: u32, plan: &str) -> Value {
    json!({ "object": { "id": id, "plan": plan } })
}

fn put(node: &Node, settings: &Value) -> reqwest::blocking::RequestBuilder {
    node.admin(Method::PUT, "/collections/users").json(settings)
}

#[test]
fn an_enforced_schema_refuses_the_whole_request_until_it_is_removed() {
    let acme = Acme::embedded();
    acme.users("/schema").expect_problem(404, "not_found", "no schema");
    let settings = acme.put_collection("users", json!({ "schema": schema() }));
    assert_eq!((&settings["schema"], &settings["schema_mode"]), (&schema(), &json!("enforce")));
    acme.put_collection("users", json!({ "history": "2h" }));
    assert_eq!(acme.users("/schema").expect(200).json(), schema());

    let tricky = json!({ "object": { "id": 9, "note": "}\"\\{\n", "plan": "pro" } });
    let lines =
        format!("{tricky}\n\n{}\n{}\n{{\"object\":\n{{\"id\":3}}}}", user(1, "gold"), delete(2));
    let array =
        format!("[{tricky},\n\n{},\n{},\n{{\"object\":{{\"id\":3}}}}]", user(1, "gold"), delete(2));
    for (query, body) in
        [("", &lines), ("", &array), ("&mode=backfill", &lines), ("&mode=repair", &lines)]
    {
        let path = format!("/ingest?tenant=acme&collection=users{query}");
        for request in [acme.admin(Method::POST, &path), acme.post("", "")] {
            let reply =
                request.body(body.clone()).expect_problem(400, "invalid_request", "line 3:");
            let problem = reply.json();
            assert_mentions(problem["detail"].as_str().unwrap(), "/plan");
            let errors = problem["errors"].as_array().unwrap();
            let found = ["index", "line", "pointer"].map(|field| field_values(errors, field));
            assert_eq!(found, [json!([1, 3]), json!([3, 5]), json!(["/plan", "/plan"])]);
        }
    }
    let file = acme.data_dir().join("changes.ndjson");
    fs::write(&file, &lines).unwrap();
    let push =
        Process::run(acme.command(&["push", "--tenant=acme", "--collection=users"]).arg(file));
    assert_mentions(&push.failure("changes.ndjson:3:").stderr, "/plan");
    assert!(acme.replica().objects.is_empty());

    acme.write(json!([user(1, "pro"), delete(2)]));
    assert_eq!(acme.put_collection("users", json!({ "schema": null })).get("schema"), None);
    acme.write(user(1, "gold"));
    acme.users("/schema").expect(404);
}

#[test]
fn an_unusable_schema_changes_nothing_and_fetches_nothing() {
    let acme = Acme::embedded();
    let server = Mock::always(200);
    let file = acme.data_dir().join("other.json");
    fs::write(&file, "{}").unwrap();
    for (settings, cause) in [
        (json!({ "schema": { "$ref": server.url("/other.json") } }), "nothing is fetched"),
        (
            json!({ "schema": { "$ref": format!("file://{}", file.display()) } }),
            "nothing is fetched",
        ),
        (json!({ "schema": { "$schema": server.url("/dialect") } }), "2020-12"),
        (json!({ "schema": { "type": "text" } }), "/type"),
        (json!({ "schema": "{" }), "not valid JSON"),
        (json!({ "schema": {}, "schema_mode": "off" }), "schema_mode"),
    ] {
        put(&acme, &settings).expect_problem(400, "invalid_request", cause);
    }
    assert!(server.received().is_empty());
    acme.users("/schema").expect(404);
}

fn a_schema_can_have_1_mib_and_survives_a_restart(acme: &Acme) {
    let of_size = |bytes: usize| {
        let mut schema = schema();
        schema["description"] = "".into();
        schema["description"] = "x".repeat(bytes - schema.to_string().len()).into();
        json!({ "schema": schema })
    };
    put(acme, &of_size((1 << 20) + 1)).expect_problem(413, "too_large", "1 MiB");
    put(acme, &of_size(1 << 20)).expect(200);
    acme.restart();
    assert_eq!(acme.users("/schema").expect(200).text().len(), 1 << 20);
    acme.post("", user(1, "gold").to_string()).expect(400);
    let list = acme.admin(Method::GET, "/collections").expect(200);
    assert!(list.text().len() < 1_000 && list.text().contains("enforce"));
}

fn in_warn_mode_an_object_is_applied_counted_and_listed(acme: &Acme) {
    acme.put_collection("users", json!({ "schema": schema(), "schema_mode": "warn" }));
    let listed = || {
        let rejects =
            acme.admin(Method::GET, "/rejects?tenant=acme&limit=10000").expect(200).json();
        rejects["rejects"].as_array().unwrap().clone()
    };
    assert_eq!(acme.write(json!([user(1, "pro"), user(2, "gold")]))["applied"], 2);
    assert_eq!(acme.metric("scrollgate_schema_warnings_total"), 1.0);
    let [warning] = &listed()[..] else { panic!("{:?}", listed()) };
    assert_eq!([&warning["code"], &warning["object_id"]], ["schema_warning", "2"]);
    assert_mentions(warning["detail"].as_str().unwrap(), "/plan");

    acme.write((3..1_203).map(|id| user(id, "gold")).collect());
    assert_eq!(acme.metric("scrollgate_schema_warnings_total"), 1_201.0);
    assert_eq!(listed().len(), 1_000);

    acme.put_collection("users", json!({ "schema_mode": "enforce" }));
    acme.post("", user(2, "gold").to_string()).expect(400);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_worker_that_missed_the_new_schema_still_enforces_it() {
    let kafka = Kafka::shared();
    let (worker, gateway) = (kafka.node("ingest"), Acme::on(kafka.node("gateway")));
    let write = || worker.ingest("tenant=acme&collection=users", user(1, "gold").to_string());
    for (schema, is_refused) in [(schema(), true), (Value::Null, false)] {
        worker.signal(Signal::SIGSTOP);
        gateway.put_collection("users", json!({ "schema": schema }));
        worker.signal(Signal::SIGCONT);
        let status = write().reply().status;
        assert!(if is_refused { status == 400 } else { status < 300 }, "{status}");
    }
}

#[test]
fn a_key_with_a_projection_gets_the_projected_schema() {
    let acme = Acme::embedded();
    let mut document = schema();
    document["properties"]["email"] = json!({ "type": "string" });
    acme.put_collection("users", json!({ "schema": document }));
    let (_, key) = acme.create_key(json!({ "projection": "v1" }));
    acme.feed(&key, "/users/schema").expect_problem(404, "not_found", "no such collection");

    let define = |definition: Value| {
        acme.admin(Method::PUT, "/collections/users/projections/v1").json(&definition).expect(200);
        acme.feed(&key, "/users/schema").expect(200).json()
    };
    assert_eq!(define(json!({})), document);
    assert_eq!(
        define(json!({ "exclude": ["/email"], "rename": { "/plan": "/tier" } })),
        json!({
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "required": ["tier"],
            "properties": { "tier": { "enum": ["free", "pro"] } },
        })
    );
    acme.put_collection("users", json!({ "private": true }));
    acme.users("/schema").expect_problem(404, "not_found", "no such collection");
}

#[test]
fn collection_check_lists_the_live_objects_that_fail_a_schema() {
    let acme = Acme::embedded();
    acme.write(json!([user(1, "gold"), user(2, "gold"), user(3, "pro"), user(4, "pro")]));
    acme.write(json!([user(1, "pro"), delete(2), user(3, "gold")]));
    acme.write(json!({ "tenant": "other", "object": { "id": 5 } }));
    let file = acme.data_dir().join("schema.json");
    fs::write(&file, format!("{:#}", schema())).unwrap();
    let flag = format!("--schema={}", file.display());
    let run = |arguments: &[&str]| Process::run(acme.command(&["collection"]).args(arguments));
    let without_schema = run(&["check", "users"]);
    assert_eq!(without_schema.code, Some(2));
    assert_mentions(&without_schema.stderr, "has no schema");

    let tried = run(&["check", "users", &flag, "--json"]).failure("2 of 4 objects");
    let report: Value = serde_json::from_str(&tried.stdout).unwrap();
    let failures = report["failures"].as_array().unwrap();
    let found = ["tenant", "object_id", "pointer"].map(|field| field_values(failures, field));
    assert_eq!(found, [json!(["acme", "other"]), json!(["3", "5"]), json!(["/plan", "/plan"])]);

    assert_mentions(&run(&["put", "users", &flag, "--schema-mode=warn"]).success(), "warn");
    run(&["put", "users", "--history=2h"]).success();
    assert_mentions(&run(&["check", "users"]).failure("2 of 4").stdout, r#"tenant="acme"  id="3""#);
    acme.write(json!([delete(3), { "tenant": "other", "object": { "id": 5, "plan": "free" } }]));
    assert_mentions(&run(&["check", "users"]).success(), "all 3 objects");
    run(&["put", "users", "--no-schema"]).success();
    acme.users("/schema").expect(404);
}

#[test]
fn an_import_restores_the_schema_and_the_objects_from_before_it() {
    let old = Acme::embedded();
    old.write(user(1, "gold"));
    let settings = old.put_collection("users", json!({ "schema": schema() }));
    let file = old.data_dir().join("export");
    Process::run(old.command(&["export", "--without-cursors"]).arg(&file)).success();
    // The first release refuses this format. It would otherwise import the file without the schema.
    assert_mentions(&fs::read_to_string(&file).unwrap(), r#""format":2"#);

    let new = Acme { node: Node::embedded(), key: old.key.clone() };
    Process::run(new.command(&["import"]).arg(&file)).success();
    assert_eq!(new.admin(Method::GET, "/collections/users").expect(200).json(), settings);
    assert_eq!(new.replica().objects, old.replica().objects);
    new.post("", user(2, "gold").to_string()).expect(400);
}

#[test]
fn the_configuration_file_takes_a_schema_as_a_table_or_as_json() {
    let config = format!(
        "[collections.users]\nschema = '{}'\n[collections.teams]\nschema_mode = 'warn'\nschema.minProperties = 2",
        schema()
    );
    let acme = Acme::on(Node::start(|serve| configure(serve, &config)).ready());
    acme.post("", user(1, "gold").to_string()).expect(400);
    assert_eq!(
        acme.feed(&acme.key, "/teams/schema").expect(200).json(),
        json!({ "minProperties": 2 })
    );

    let directory = tempfile::tempdir().unwrap();
    let mut serve = scrollgate_harness::serve();
    configure(serve.current_dir(&directory), "[collections.users]\nschema.type = 'text'");
    Process::run(&mut serve).failure("collections.users: the schema cannot be used");
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_schema_is_checked_served_and_enforced_across_shards() {
    let deployment = ShardedDeployment::start();
    let [first, second] = &deployment.gateways;
    first.put_collection("users", json!({ "schema": schema(), "schema_mode": "warn" }));
    deployment.write(0, user(7, "gold"));
    deployment.write(1, json!([user(7, "gold"), user(8, "pro")]));
    for gateway in [first, second] {
        let check = Process::run(&mut gateway.command(&["collection", "check", "users", "--json"]));
        assert_eq!(check.code, Some(1), "{check:?}");
        let report: Value = serde_json::from_str(&check.stdout).unwrap();
        assert_eq!(report["checked"], 10);
        assert_eq!(report["failures"].as_array().unwrap().len(), 9);
        wait_until("both shards' warnings", || {
            let rejects = gateway.admin(Method::GET, "/rejects").expect(200);
            rejects.text().matches("schema_warning").count() == 2
        });
        for key in &deployment.keys {
            assert_eq!(gateway.feed(key, "/users/schema").expect(200).json(), schema());
        }
    }
    second.put_collection("users", json!({ "schema_mode": "enforce" }));
    for tenant in ["21", "abc"] {
        let request =
            first.admin(Method::POST, &format!("/ingest?tenant={tenant}&collection=users"));
        request.json(&user(9, "gold")).expect_problem(400, "invalid_request", "/plan");
    }
}
