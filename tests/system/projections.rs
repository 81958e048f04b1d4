//! Projections and private collections: what each credential sees, through every route that reads.

use std::{
    collections::BTreeMap, fs, sync::atomic::AtomicBool, sync::atomic::Ordering::SeqCst, thread,
};

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{
    Call, Kafka, Mock, Node, Process, Replica, Signal, assert_mentions, checksum, eventually,
    scrollgate, wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, delete, field_values, upserts},
    auth_fixture::AuthFixture,
    shards::ShardedDeployment,
};

fn projection(node: &Node, method: Method, name: &str) -> RequestBuilder {
    node.admin(method, &format!("/collections/users/projections/{name}"))
}

fn wait_until_filled(node: &Node, name: &str) {
    let is_filled = || projection(node, Method::GET, name).expect(200).json()["loading"] == false;
    wait_until("the projection to be filled", is_filled);
}

/// Defines a projection of `users`, waits until it is filled, and returns a new key with it.
fn define(acme: &Acme, name: &str, definition: Value) -> String {
    projection(acme, Method::PUT, name).json(&definition).expect(200);
    wait_until_filled(acme, name);
    acme.create_key(json!({ "projection": name })).1
}

fn user(id: u32, status: &str, email: &str) -> Value {
    json!({ "object": { "id": id, "status": status, "plan": "pro", "email": email } })
}

fn active_users() -> Value {
    json!({ "include": ["/id", "/plan"], "rename": { "/plan": "/tier" }, "where": { "/status": ["active"] } })
}

/// Returns the collections that `GET /feed` lists for a credential.
fn listed(node: &Node, key: &str) -> Value {
    field_values(node.feed(key, "").expect(200).json()["feeds"].as_array().unwrap(), "collection")
}

#[test]
fn a_projected_feed_has_a_line_only_for_a_visible_change() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    let key = define(&acme, "v1", active_users());
    let with_meta = define(&acme, "meta", json!({ "exclude": ["/email"], "meta": true }));
    let mut first = user(1, "active", "secret");
    (first["version"], first["meta"]) = (7.into(), json!({ "by": "secret" }));
    acme.write(json!([first, user(2, "closed", "secret"), user(3, "active", "secret")]));
    let mut replica = Replica::bootstrap(&acme, &key, "users");
    let expected = |ids: &[u32]| -> BTreeMap<_, _> {
        ids.iter().map(|id| (id.to_string(), json!({ "id": id, "tier": "pro" }))).collect()
    };
    assert_eq!(replica.objects, expected(&[1, 3]));
    assert_eq!(acme.feed(&with_meta, "/users").expect(200).lines()[0]["meta"]["by"], "secret");

    // Hidden changes move neither the feed's cursor nor the account's.
    let account = acme.feed(&key, "/_all").expect(200).text().to_owned();
    acme.write(json!([user(3, "active", "another secret"), delete(2), user(4, "closed", "")]));
    let cursor = replica.cursor.clone();
    replica.sync(&acme, &key, "users");
    assert_eq!((&replica.cursor, replica.changes_read), (&cursor, 2));
    assert_eq!(acme.feed(&key, "/_all").expect(200).text(), account);

    acme.write(json!([user(3, "closed", "secret"), user(4, "active", "secret")]));
    let lines = acme.feed(&key, &format!("/users?cursor={cursor}")).expect(200).lines();
    assert_eq!(field_values(&lines, "operation"), json!(["delete", "upsert", "checkpoint"]));
    assert_eq!(field_values(&lines, "sequence"), json!([3, 4, null]));
    replica.apply(&lines);
    assert_eq!(replica.objects, expected(&[1, 4]));

    for path in ["", "/users", "/_all", "/users/digests", "/users/objects?id=1&id=2&id=3"] {
        let reply = acme.feed(&key, path).expect(200);
        for hidden in ["secret", "email", "status", "version", "teams"] {
            assert!(!reply.text().contains(hidden), "{path}: {}", reply.text());
        }
    }
    assert_mentions(acme.feed(&key, "").expect(200).text(), &checksum(&replica.objects));
    for path in ["/teams", "/teams/digests", "/teams/objects?id=1", "/_all?collections=teams"] {
        acme.feed(&key, path).expect_problem(404, "not_found", "no such collection");
    }
    acme.users(&format!("?cursor={cursor}")).expect(410);

    let database = acme.data_dir().join("copy.db");
    for command in ["mirror", "verify"] {
        let mut run = scrollgate();
        run.arg(command).arg(acme.public_url() + "/feed/users").env("SCROLLGATE_KEY", &key);
        Process::run(run.arg("--into").arg(format!("sqlite:{}", database.display()))).success();
    }
    let tenants = acme.admin(Method::GET, "/tenants").expect(200).json();
    assert_eq!(tenants["tenants"][0]["feeds"], json!([{ "collection": "users", "count": 3 }]));
}

#[test]
fn only_a_new_definition_expires_a_projections_cursors() {
    let acme = Acme::embedded();
    acme.write(json!([user(1, "active", "a"), user(2, "closed", "b")]));
    let key = define(&acme, "v1", active_users());
    let cursor_of = |feed: &str| {
        let checkpoint = acme.feed(&key, &format!("/{feed}?cursor=now")).expect(200).json();
        format!("/{feed}?cursor={}", checkpoint["cursor"].as_str().unwrap())
    };
    let paths = ["users", "_all"].map(cursor_of);
    let statuses = || paths.each_ref().map(|path| acme.feed(&key, path).reply().status);
    let mut stream = acme.feed(&key, "/users").header("prefer", "stream").open();
    define(&acme, "v1", active_users());
    define(&acme, "other", json!({}));
    assert_eq!(statuses(), [200, 200]);

    define(&acme, "v1", json!({ "exclude": ["/email"] }));
    assert_eq!(statuses(), [410, 410]);
    stream.wait_for_end();
    assert_eq!(Replica::bootstrap(&acme, &key, "users").objects.len(), 2);

    let account = cursor_of("_all");
    projection(&acme, Method::DELETE, "v1").expect(204);
    acme.feed(&key, "/users").expect(404);
    acme.feed(&key, &account).expect(410);
    for method in [Method::GET, Method::DELETE] {
        projection(&acme, method, "v1").expect_problem(404, "not_found", "no such projection");
    }
    let put = |definition: Value| projection(&acme, Method::PUT, "v1").json(&definition);
    put(json!({ "exclude": ["email"] })).expect_problem(400, "invalid_request", "JSON Pointer");
    put(json!({ "exlude": ["/email"] })).expect_problem(400, "invalid_request", "exlude");
    acme.admin(Method::PUT, "/collections/none/projections/v1").json(&json!({})).expect(404);
}

#[test]
fn a_projected_feed_is_emptied_loaded_purged_and_erased_with_its_original() {
    let acme = Acme::embedded();
    let key = define(&acme, "all", json!({}));
    acme.write(upserts(0..2, 0));
    let read = |cursor: &str| acme.feed(&key, &format!("/users?cursor={cursor}")).reply().status;
    let cursor = Replica::bootstrap(&acme, &key, "users").cursor;
    acme.admin(Method::DELETE, "/tenants/acme/feed/users").expect(202);
    acme.write(upserts(1..3, 0));
    assert_eq!(read(""), 503);
    let state = acme.admin(Method::PUT, "/tenants/acme/feed/users/state");
    state.json(&json!({ "loading": false })).expect(202);
    acme.write(upserts(3..4, 0));
    assert_eq!(read(&cursor), 410);
    let replica = Replica::bootstrap(&acme, &key, "users");
    assert_eq!(Vec::from_iter(replica.objects.keys()), ["1", "2", "3"]);

    let settings = json!({ "history": "0s", "tombstone_retention": "1s" });
    acme.admin(Method::PUT, "/collections/users?confirm=true").json(&settings).expect(200);
    acme.write(delete(1));
    wait_until("the purge", || read(&replica.cursor) == 410);

    acme.admin(Method::DELETE, "/tenants/acme").expect(202);
    acme.write(upserts(9..10, 0));
    let (_, key) = acme.create_key(json!({ "projection": "all" }));
    assert_eq!(Vec::from_iter(Replica::bootstrap(&acme, &key, "users").objects.keys()), ["9"]);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_projection_covers_existing_data_during_writes_and_across_a_takeover() {
    let kafka = Kafka::shared();
    let (worker, acme) = (kafka.node("ingest"), Acme::on(kafka.node("gateway")));
    let write = |changes: Value| {
        let send = || worker.ingest("tenant=acme&collection=users", changes.to_string());
        wait_until("a write", || send().try_reply().is_ok_and(|reply| reply.status == 200));
    };
    // This is enough for a fill of about six steps.
    write(upserts(0..3_000, 4_000));
    worker.stop(Signal::SIGTERM);
    let put = projection(&acme, Method::PUT, "v1").json(&json!({ "exclude": ["/padding"] }));
    assert_eq!(put.expect(200).json()["loading"], true);
    let (_, key) = acme.create_key(json!({ "projection": "v1" }));
    acme.feed(&key, "/users").expect_problem(503, "feed_loading", "still filling");

    worker.resume();
    wait_until("the first step", || worker.metric("scrollgate_projected_changes_total") > 0.0);
    worker.stop(Signal::SIGTERM);
    let is_filled = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in (0..3_000).rev().take_while(|_| !is_filled.load(SeqCst)) {
                write(json!([delete(id), { "object": { "id": id / 2, "new": id } }]));
            }
        });
        worker.resume();
        wait_until_filled(&acme, "v1");
        is_filled.store(true, SeqCst);
    });
    let mut expected = acme.replica().objects;
    expected.values_mut().for_each(|object| _ = object.as_object_mut().unwrap().remove("padding"));
    assert_eq!(Replica::bootstrap(&acme, &key, "users").objects, expected);

    acme.wipe();
    assert_eq!(Replica::bootstrap(&acme, &key, "users").objects, expected);
    let other = acme.admin(Method::POST, "/tenants/new/keys").json(&json!({ "projection": "v1" }));
    let other = other.expect(201).json();
    assert!(Replica::bootstrap(&acme, other["key"].as_str().unwrap(), "users").objects.is_empty());
    let mut audit = scrollgate();
    audit.args(["audit", "--kafka", &kafka.brokers, "--topic-prefix", &kafka.prefix]);
    assert_mentions(&Process::run(&mut audit).success(), "and 1 projected feeds");
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_transaction_with_the_most_projections_may_exceed_the_producers_queue() {
    let kafka = Kafka::shared();
    let node = Node::start(|serve| {
        kafka.configure(serve.env("SCROLLGATE_LANES", "1"), "ingest,gateway");
        serve.env("SCROLLGATE_KAFKA_PROPERTIES", "queue.buffering.max.messages=1000");
    });
    let acme = Acme::on(node.ready());
    let projections: Value = (0..16).map(|number| (format!("p{number}"), json!({}))).collect();
    acme.put_collection("users", json!({ "projections": projections }));
    projection(&acme, Method::PUT, "more").json(&json!({})).expect_problem(
        400,
        "invalid_request",
        "at most 16",
    );
    let key = define(&acme, "p15", json!({}));
    acme.write_until_decided(&upserts(0..300, 0));
    assert_eq!(Replica::bootstrap(&acme, &key, "users").objects.len(), 300);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_projection_is_read_through_any_shard() {
    let deployment = ShardedDeployment::start();
    let [first, second] = &deployment.gateways;
    projection(first, Method::PUT, "v1").json(&json!({ "include": ["/id"] })).expect(200);
    wait_until_filled(second, "v1");
    for (tenant, count) in [("21", 3), ("abc", 4)] {
        let request = first.admin(Method::POST, &format!("/tenants/{tenant}/keys"));
        let key = request.json(&json!({ "projection": "v1" })).expect(201).json()["key"].take();
        for gateway in [first, second] {
            let objects = Replica::bootstrap(gateway, key.as_str().unwrap(), "users").objects;
            assert!(objects.into_values().eq((0..count).map(|id| json!({ "id": id }))));
        }
    }
}

#[test]
fn hints_cover_only_a_projections_visible_changes_and_no_private_collection() {
    let allow = ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
    let acme = Acme::on(Node::start(|serve| _ = serve.envs([allow])).ready());
    acme.put_collection("teams", json!({ "projections": { "v1": {} } }));
    acme.put_collection("people", json!({ "private": true, "projections": { "v1": {} } }));
    let key = define(&acme, "v1", active_users());
    acme.write(user(1, "active", "a"));
    let hints = |method, key: &str| acme.public(method, "/hints").bearer_auth(key);
    let [projected, original] = [&key, &acme.key].map(|key| {
        let receiver = Mock::always(204);
        hints(Method::POST, key).json(&json!({ "url": receiver.url("/") })).expect(201);
        assert_eq!(receiver.request(0).header("scrollgate-collections"), "teams,users");
        receiver
    });
    assert_eq!(hints(Method::GET, &key).expect(200).json()["hints"].as_array().unwrap().len(), 1);
    let choice = json!({ "url": projected.url("/"), "projection": "other" });
    hints(Method::POST, &key).json(&choice).expect_problem(400, "invalid_request", "provider");

    // Each call also changes `teams`, so that a hint is due. Returns the collections that it names.
    let next_hint = |receiver: &Mock, round: u32, change: Value| {
        let seen = receiver.count();
        let others = ["teams", "people"]
            .map(|name| json!({ "collection": name, "object": { "id": round } }));
        acme.write(json!([change, others[0], others[1]]));
        receiver.request(seen).header("scrollgate-collections").to_owned()
    };
    // The first hint can be followed by one for the changes from before the endpoint was added.
    let mut round = 0;
    eventually("a hint for `teams` alone", || {
        round += 1;
        (next_hint(&projected, round, user(1, "active", &round.to_string())) == "teams")
            .then_some(())
    });
    acme.write(user(1, "closed", "a"));
    let seen = projected.count();
    wait_until("a hint for `users`", || {
        projected.received()[seen - 1..]
            .iter()
            .any(|hint| hint.header("scrollgate-collections").contains("users"))
    });
    for hint in [projected, original].iter().flat_map(Mock::received) {
        assert!(!hint.header("scrollgate-collections").contains("people"));
    }
}

#[test]
fn a_private_collection_is_seen_only_by_credentials_that_name_it() {
    let acme = Acme::embedded();
    let account = |key: &str| {
        let checkpoint = acme.feed(key, "/_all?cursor=now").expect(200).json();
        format!("/_all?cursor={}", checkpoint["cursor"].as_str().unwrap())
    };
    acme.write(upserts(0..1, 0));
    let before = account(&acme.key);
    acme.put_collection("people", json!({ "private": true }));
    acme.write(json!({ "collection": "people", "object": { "id": 1 } }));
    assert_eq!(account(&acme.key), before);
    assert_eq!(listed(&acme, &acme.key), json!(["users"]));
    for path in ["/people", "/people/digests", "/people/objects?id=1", "/_all?collections=people"] {
        acme.feed(&acme.key, path).expect_problem(404, "not_found", "no such collection");
    }
    let (_, named) = acme.create_key(json!({ "collections": ["people", "users"] }));
    assert_eq!(Replica::bootstrap(&acme, &named, "people").objects.len(), 1);
    acme.admin(Method::GET, "/tenants/acme/feed/people").expect(200);

    // A change of the setting ends streams, and expires only the account cursors that it affects.
    let mut stream = acme.stream("").open();
    let of_named = account(&named);
    for private in [true, false] {
        let cursor = account(&acme.key);
        Process::run(&mut acme.command(&[
            "collection",
            "put",
            "users",
            "--private",
            &private.to_string(),
        ]))
        .success();
        acme.feed(&acme.key, &cursor).expect(410);
        acme.users("").expect(if private { 404 } else { 200 });
        acme.feed(&named, &of_named).expect(200);
        stream.wait_for_end();
    }
}

#[test]
fn a_jwt_or_the_forward_endpoint_can_name_a_projection() {
    let auth = AuthFixture::with_claims("tenant_claim = 'org'\nprojection_claim = 'view'", |_| {});
    let acme = &auth.acme;
    define(acme, "v1", active_users());
    acme.write(user(1, "active", "secret"));
    let session = |name: Value| auth.session(json!({ "tenant": "acme", "projection": name }));
    let jwt = |name: Value| auth.signer.token(json!({ "view": name }));
    for token in [jwt(json!("v1")), session(json!("v1"))] {
        let objects = Replica::bootstrap(acme, &token, "users").objects;
        assert_eq!(objects["1"], json!({ "id": 1, "tier": "pro" }));
    }
    for token in [jwt(json!("unknown")), session(json!("unknown"))] {
        acme.feed(&token, "/users").expect(404);
    }
    for unusable in [json!(""), json!(["v1"]), json!(false)] {
        acme.feed(&jwt(unusable.clone()), "/users").expect(401);
        acme.feed(&session(unusable), "/users").expect(503);
    }
    assert_mentions(acme.feed(&jwt(Value::Null), "/users").expect(200).text(), "secret");
}

#[test]
fn projections_come_from_the_configuration_file_and_the_command_line_and_survive_an_import() {
    let config = "[collections.users]\nprivate = true\n[collections.users.projections.basic]\nexclude = ['/email']";
    let node = Node::start(|serve| {
        fs::write(serve.get_current_dir().unwrap().join("config.toml"), config).unwrap();
        serve.args(["--config", "config.toml"]);
    });
    let old = Acme::on(node.ready());
    let run = |node: &Node, words: &str| {
        Process::run(&mut node.command(&Vec::from_iter(words.split(' ')))).success()
    };
    run(
        &old,
        r#"projection put users v1 --include /id,/plan --rename /plan=/tier --where /status=["active"]"#,
    );
    run(&old, "projection put users gone --meta");
    run(&old, "projection remove users gone");
    assert_mentions(&run(&old, "projection get users basic"), r#"exclude=["/email"]"#);
    assert_eq!(run(&old, "projection list users").lines().count(), 2);
    let key = run(&old, "key create --tenant acme --collections users --projection v1");
    old.write(json!([user(1, "active", "a"), user(2, "closed", "b")]));

    let file = old.data_dir().join("export");
    run(&old, &format!("export {}", file.display()));
    // The first release refuses this format, because it would drop the restrictions.
    assert_mentions(&fs::read_to_string(&file).unwrap(), r#""format":3"#);
    let new = Node::embedded();
    assert_mentions(&run(&new, &format!("import {}", file.display())), "1 feeds with 2 objects");
    wait_until_filled(&new, "v1");
    let objects = Replica::bootstrap(&new, key.trim(), "users").objects;
    assert_eq!(Vec::from_iter(objects.into_values()), [json!({ "id": 1, "tier": "pro" })]);
    new.feed(&old.key, "/users").expect(404);
    let settings = new.admin(Method::GET, "/collections/users").expect(200).json();
    assert_eq!(
        settings["projections"],
        json!({ "basic": { "exclude": ["/email"] }, "v1": active_users() })
    );
}

#[test]
fn an_object_that_a_projection_makes_too_large_is_left_out_and_reported() {
    let acme = Acme::embedded();
    let key =
        define(&acme, "v1", json!({ "rename": { "/padding": format!("/{}", "p".repeat(400)) } }));
    acme.write(upserts(0..2, 0));
    acme.write(upserts(1..2, (1 << 20) - 100));
    assert_eq!(Vec::from_iter(Replica::bootstrap(&acme, &key, "users").objects.keys()), ["0"]);
    let rejects = || acme.admin(Method::GET, "/rejects").expect(200);
    wait_until("the report", || rejects().text().contains("projection_failed"));
    wait_until("the metric", || acme.metric("scrollgate_projection_failures_total") == 1.0);
}
