//! What a credential may not see must leave no trace in its lines, cursors and hints.

use reqwest::Method;
use scrollgate_harness::{Call, Kafka, Mock, Node, Signal, wait_until};
use serde_json::{Value, json};

use crate::acme::{Acme, delete, field_values, upserts};

/// Changes a collection's settings, and waits until its projections are filled.
fn put(node: &Node, collection: &str, settings: Value) {
    node.put_collection(collection, settings);
    let list = || node.admin(Method::GET, &format!("/collections/{collection}/projections"));
    wait_until("the fills", || !list().expect(200).text().contains(r#""loading":true"#));
}

fn write(node: &Node, collection: &str, changes: Value) {
    node.ingest(&format!("tenant=acme&collection={collection}"), changes.to_string()).expect(200);
}

/// Removes a collection that has no live objects, and waits until the writer has emptied its feeds.
fn remove(acme: &Acme, collection: &str) {
    let applied = || acme.metric("scrollgate_view_applied_changes_total");
    let before = applied();
    acme.admin(Method::DELETE, &format!("/collections/{collection}")).expect(204);
    wait_until("the feeds to be emptied", || applied() > before);
}

fn account_cursor(node: &Node, key: &str) -> String {
    let list = node.public(Method::GET, "/tenants").bearer_auth(key).expect(200).json();
    list["tenants"][0]["cursor"].as_str().unwrap().to_owned()
}

#[test]
fn a_new_order_of_members_reveals_no_hidden_change_beside_a_long_number() {
    let acme = Acme::embedded();
    put(&acme, "users", json!({ "projections": { "v1": { "exclude": ["/email"] } } }));
    let (_, key) = acme.create_key(json!({ "projection": "v1" }));
    for object in [
        r#"{"id":1,"account":820982911946154508,"rate":0.10000000000000000001,"email":"a"}"#,
        r#"{"rate":0.10000000000000000001,"email":"b","account":820982911946154508,"id":1}"#,
        r#"{"rate":0.10000000000000000002,"email":"b","account":820982911946154508,"id":1}"#,
    ] {
        assert_eq!(acme.post("&format=objects", object).expect(200).json()["applied"], 1);
    }
    let page = acme.feed(&key, "/users").expect(200);
    assert_eq!(field_values(&page.lines(), "sequence"), json!([1, 2, null]));
    assert!(page.text().contains("0.10000000000000000002"));
}

#[test]
fn hidden_changes_alter_no_field_of_a_line_but_its_cursor() {
    let acme = Acme::embedded();
    let definition = json!({ "exclude": ["/email"], "where": { "/plan": ["free", "pro"] } });
    put(&acme, "users", json!({ "projections": { "v1": definition } }));
    let user = |id: u32, plan: &str, version: u32| {
        let object = json!({ "id": id, "plan": plan, "email": version });
        json!({ "object": object, "version": version, "meta": { "n": version } })
    };
    let erasure = json!({ "operation": "delete", "object_id": 2, "erase": true });
    // Only the tenant `busy` gets the second request of each step.
    let steps = [
        (user(1, "free", 1), json!([user(1, "free", 2), user(2, "trial", 1)])),
        (user(1, "pro", 3), json!([user(1, "pro", 4), erasure])),
        (user(2, "pro", 5), json!([user(3, "trial", 1), delete(3)])),
        (delete(1), user(1, "trial", 9)),
    ];
    let [quiet, busy] = ["quiet", "busy"].map(|tenant| {
        let request = acme.admin(Method::POST, &format!("/tenants/{tenant}/keys"));
        let key = request.json(&json!({ "projection": "v1" })).expect(201).json()["key"].take();
        let read = || acme.feed(key.as_str().unwrap(), "/users").expect(200).lines();
        let query = format!("tenant={tenant}&collection=users");
        for (visible, hidden) in &steps {
            acme.ingest(&query, visible.to_string()).expect(200);
            if tenant == "busy" {
                let before = read();
                let repair = acme.admin(Method::POST, &format!("/ingest?{query}&mode=repair"));
                repair.json(hidden).expect(200);
                assert_eq!(read(), before);
            }
        }
        let mut lines = read();
        for line in &mut lines {
            (line["cursor"], line["time"]) = (Value::Null, Value::Null);
        }
        lines
    });
    assert_eq!((quiet.len(), quiet), (5, busy));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn the_origin_does_not_show_which_objects_had_hidden_changes_during_a_fill() {
    let kafka = Kafka::shared();
    let (worker, acme) = (kafka.node("ingest"), Acme::on(kafka.node("gateway")));
    let write = |changes: Value| {
        let request = acme.admin(Method::POST, "/ingest?tenant=acme&collection=users");
        request.json(&changes).reply().status
    };
    wait_until("the first write", || write(upserts(0..3, 0)) == 200);
    // The next writer finds the projection and the change together, so it decides that before the fill.
    worker.stop(Signal::SIGTERM);
    acme.put_collection("users", json!({ "projections": { "v1": { "exclude": ["/padding"] } } }));
    assert_eq!(write(upserts(1..2, 1)), 202);
    worker.resume();
    put(&acme, "users", json!({}));
    let (_, key) = acme.create_key(json!({ "projection": "v1" }));
    let lines = acme.feed(&key, "/users").expect(200).lines();
    assert_eq!(field_values(&lines, "origin"), json!(["backfill", "backfill", "backfill", null]));
}

#[test]
fn nothing_that_happens_to_a_hidden_collection_moves_or_expires_an_accounts_cursor() {
    let acme = Acme::embedded();
    put(&acme, "users", json!({ "projections": { "v1": {} } }));
    put(&acme, "other", json!({ "projections": { "v2": {} } }));
    for name in ["retired", "people"] {
        put(&acme, name, json!({ "projections": { "v1": {} } }));
    }
    for name in ["users", "other", "retired", "people"] {
        write(&acme, name, json!([{ "object": { "id": 1 } }, delete(1)]));
    }
    put(&acme, "retired", json!({ "projections": { "v1": null } }));
    put(&acme, "people", json!({ "private": true }));
    let [projected, scoped, named] = [
        json!({ "projection": "v1" }),
        json!({ "projection": "v1", "collections": ["users", "other", "retired"] }),
        json!({ "projection": "v1", "collections": ["people"] }),
    ]
    .map(|settings| acme.create_key(settings).1);
    let assert_unnoticed = |keys: &[&String], change: &dyn Fn()| {
        let cursors = Vec::from_iter(keys.iter().map(|key| account_cursor(&acme, key)));
        change();
        for (key, cursor) in keys.iter().zip(cursors) {
            assert_eq!(account_cursor(&acme, key), cursor);
            acme.feed(key, &format!("/_all?cursor={cursor}")).expect(200);
        }
    };

    assert_unnoticed(&[&acme.key, &projected, &scoped], &|| {
        put(&acme, "people", json!({ "projections": { "v1": { "exclude": ["/email"] } } }));
        let cursor = account_cursor(&acme, &named);
        write(&acme, "people", json!([{ "object": { "id": 2 } }, delete(2)]));
        remove(&acme, "people");
        // A credential that could see the collection has missed its last changes.
        acme.feed(&named, &format!("/_all?cursor={cursor}")).expect(410);
        put(&acme, "people", json!({ "private": true }));
    });
    assert_unnoticed(&[&projected, &scoped], &|| {
        remove(&acme, "other");
        remove(&acme, "retired");
        acme.restart();
    });
}

#[test]
fn a_projections_endpoint_gets_a_hint_when_the_projection_or_its_collection_goes() {
    let allow = ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
    let acme = Acme::on(Node::start(|serve| _ = serve.envs([allow])).ready());
    for name in ["redefined", "undefined", "removed"] {
        put(&acme, name, json!({ "projections": { "v1": {} } }));
    }
    put(&acme, "hidden", json!({ "projections": { "v2": {} } }));
    put(&acme, "secret", json!({ "private": true, "projections": { "v1": {} } }));
    for name in ["redefined", "undefined", "removed", "hidden", "secret"] {
        write(&acme, name, json!([{ "object": { "id": 1 } }, delete(1)]));
    }
    let (_, key) = acme.create_key(json!({ "projection": "v1" }));
    let receiver = Mock::always(204);
    let request = acme.public(Method::POST, "/hints").bearer_auth(&key);
    request.json(&json!({ "url": receiver.url("/") })).expect(201);
    let hinted = |since: usize, name: &str| {
        let hints = receiver.received().into_iter().skip(since);
        hints.into_iter().any(|hint| hint.header("scrollgate-collections").contains(name))
    };
    // A hint for this collection alone shows that no hint for the earlier changes is pending.
    put(&acme, "marker", json!({ "projections": { "v1": {} } }));
    wait_until("the earlier hints", || {
        let seen = receiver.count();
        write(&acme, "marker", json!({ "object": { "id": seen } }));
        receiver.request(seen).header("scrollgate-collections") == "marker"
    });

    let seen = receiver.count();
    remove(&acme, "hidden");
    put(&acme, "secret", json!({ "projections": { "v1": null } }));
    remove(&acme, "secret");
    put(&acme, "redefined", json!({ "projections": { "v1": { "exclude": ["/email"] } } }));
    put(&acme, "undefined", json!({ "projections": { "v1": null } }));
    remove(&acme, "removed");
    for name in ["redefined", "undefined", "removed"] {
        wait_until(name, || hinted(seen, name));
    }
    assert!(!hinted(0, "hidden") && !hinted(0, "secret"));
}
