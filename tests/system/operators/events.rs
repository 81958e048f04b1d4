//! Which requests are recorded as events, and how events are listed and kept.

use std::{io::Write, net::TcpStream};

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Call, INGEST_TOKEN, Mock, Node, Process, Signal, scrollgate, wait_until,
};
use serde_json::{Value, json};

use super::{ADA_TOKEN, SUPPORT_TOKEN, configure, events, private, start, text};
use crate::acme::{Acme, upserts};

#[test]
fn every_change_is_recorded_with_its_actor_and_without_secrets() {
    let acme = Node::start(|serve| configure(serve.arg("--log-format=json"), "")).ready();
    let receiver = Mock::always(204);
    let ada = |request: &str, body: Value, status| {
        private(&acme, ADA_TOKEN, request).json(&body).expect(status)
    };
    ada("PUT /admin/collections/users", json!({}), 200);
    ada("PUT /admin/collections/users/projections/basic", json!({}), 200);
    let key = ada("POST /admin/tenants/a%2Fb/keys", json!({ "label": "s3cret" }), 201).json();
    let partner = ada("POST /admin/keys", json!({ "tenants": ["acme"] }), 201).json();
    let endpoint = json!({ "url": receiver.url("/s3cret") });
    let hint = ada("POST /admin/tenants/acme/hints", endpoint, 201).json();
    let [key_id, partner_id, hint_id] = [&key, &partner, &hint].map(|made| text(&made["id"]));
    let object = json!({ "object": { "id": "s3cret" } });
    let erasure = json!({ "operation": "delete", "object_id": "s3cret", "erase": true });
    let target = "tenant=acme&collection=users";
    for token in [INGEST_TOKEN, ADMIN_TOKEN, ADA_TOKEN] {
        private(&acme, token, &format!("POST /ingest?{target}")).json(&object).expect(200);
    }
    ada(&format!("POST /admin/ingest?{target}&mode=repair"), object, 200);
    acme.ingest(target, erasure.to_string()).expect(200);
    let export = private(&acme, ADA_TOKEN, "GET /admin/export").expect(200);
    acme.admin(Method::GET, "/export").expect(200);
    let key_line = export.lines().into_iter().find(|line| line["kind"] == "key").unwrap();
    ada("POST /admin/import", key_line, 204);
    ada(&format!("DELETE /admin/tenants/a%2Fb/keys/{key_id}"), json!({}), 204);
    ada("DELETE /admin/tenants/acme/feed/users", json!({}), 202);
    ada("DELETE /admin/tenants/acme", json!({}), 202);

    // Requests that are refused have changed nothing.
    ada("PUT /admin/collections/users", json!({ "surprise": 1 }), 400);
    ada(&format!("DELETE /admin/tenants/acme/keys/{}", text(&key["key"])), json!({}), 404);
    private(&acme, "wrong", "DELETE /admin/tenants/acme").expect(401);

    let expected = [
        "ada collection.put - users",
        "ada projection.put - users/basic",
        &format!("ada key.create a/b {key_id}"),
        &format!("ada partner_key.create - {partner_id}"),
        &format!("ada hint.add acme {hint_id}"),
        "ada feed.write acme users",
        "ada feed.repair acme users",
        "ingest object.erase acme users",
        "ada deployment.export - -",
        "admin deployment.export - -",
        &format!("ada deployment.import a/b {key_id}"),
        &format!("ada key.revoke a/b {key_id}"),
        "ada feed.empty acme users",
        "ada tenant.erase acme -",
    ];
    assert_eq!(events(&acme, ""), expected);
    assert_eq!(events(&acme, "?tenant=a%2Fb"), [expected[2], expected[10], expected[11]]);
    assert_eq!(acme.metric("scrollgate_events_total"), expected.len() as f64);

    // The log lines say the same.
    let log = acme.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let logged = lines.filter(|line| line["message"] == "event").map(|line| {
        ["actor", "action", "tenant", "target"].map(|it| line[it].as_str().unwrap_or("-")).join(" ")
    });
    assert_eq!(logged.collect::<Vec<_>>(), expected);
    for secret in ["s3cret", "sgk_", "whsec_", ADA_TOKEN] {
        assert!(!log.contains(secret), "{secret} is in {log}");
    }

    acme.restart();
    assert_eq!(events(&acme, ""), expected);
}

#[test]
fn a_writes_event_names_what_its_changes_name_and_not_its_defaults() {
    let acme = start("");
    acme.put_collection("teams", json!({}));
    let change = |tenant, collection| json!({ "tenant": tenant, "collection": collection, "object": { "id": 1 } });
    for (changes, expected) in [
        (json!([change("other", "teams")]), "ada feed.write other teams"),
        (json!([change("other", "teams"), change("other", "users")]), "ada feed.write other -"),
        (json!([change("acme", "users"), change("other", "users")]), "ada feed.write - users"),
    ] {
        let write = private(&acme, ADA_TOKEN, "POST /ingest?tenant=acme&collection=users");
        write.json(&changes).expect(200);
        assert_eq!(events(&acme, "?limit=1"), [expected]);
    }
    assert_eq!(events(&acme, "?tenant=other").len(), 2);
    assert!(events(&acme, "?tenant=acme").iter().all(|event| !event.contains("feed.write")));
}

#[test]
fn repeated_reads_of_a_tenants_data_are_recorded_once_for_each_operator() {
    let acme = start("");
    acme.write(upserts(0..1, 0));
    let before = events(&acme, "").len();
    for _ in 0..3 {
        for path in ["/lanes", "/tenants", "/collections", "/tenants/acme/feed/users"] {
            private(&acme, SUPPORT_TOKEN, &format!("GET /admin{path}")).expect(200);
        }
        private(&acme, SUPPORT_TOKEN, "GET /admin/tenants/acme/feed/users/objects?id=0")
            .expect(200);
        private(&acme, SUPPORT_TOKEN, "GET /admin/tenants/acme/feed/missing").expect(404);
        private(&acme, SUPPORT_TOKEN, "GET /admin/tenants/other/feed/users").expect(200);
        acme.users("").expect(200);
    }
    // The stream is recorded while it is still open.
    let stream = private(&acme, ADA_TOKEN, "GET /admin/tenants/acme/feed/users");
    let _stream = stream.header("prefer", "stream").open();
    let expected = [
        "helpdesk feed.read acme users",
        "helpdesk object.read acme users",
        "helpdesk feed.read other users",
        "ada feed.read acme users",
    ];
    assert_eq!(events(&acme, "")[before..], expected);
}

#[test]
fn a_change_has_its_event_before_it_is_made() {
    let acme = start("");
    let begin_creating_key = |tenant: &str| {
        let mut socket = TcpStream::connect(&acme.private_url()["http://".len()..]).unwrap();
        let head = format!(
            "POST /admin/tenants/{tenant}/keys HTTP/1.1\r\nhost: test\r\n\
             authorization: Bearer {ADA_TOKEN}\r\ncontent-length: 2\r\n\r\n{{"
        );
        socket.write_all(head.as_bytes()).unwrap();
        let pending = [format!("ada key.create {tenant} -")];
        wait_until("the event", || events(&acme, &format!("?tenant={tenant}")) == pending);
        socket
    };

    // The client completes its request, and leaves without the response.
    begin_creating_key("impatient").write_all(b"}").unwrap();
    wait_until("the key's id in the event", || {
        let keys = acme.admin(Method::GET, "/tenants/impatient/keys").expect(200).json();
        let event =
            keys["keys"][0]["id"].as_str().map(|id| format!("ada key.create impatient {id}"));
        event.is_some_and(|event| events(&acme, "?tenant=impatient").contains(&event))
    });

    // The client leaves in the middle of its request, so nothing is changed.
    drop(begin_creating_key("gone"));
    wait_until("the event to be withdrawn", || events(&acme, "?tenant=gone").is_empty());

    // After a crash, nobody knows whether the change was made.
    let _socket = begin_creating_key("crashed");
    acme.restart();
    assert_eq!(events(&acme, "?tenant=crashed"), ["ada key.create crashed -"]);
}

#[test]
fn events_are_listed_in_pages_and_by_the_command_until_they_expire() {
    let acme = Acme::embedded();
    let ids: Vec<_> = (0..4).map(|_| acme.create_key(json!({})).0).collect();
    let mut listed = Vec::new();
    let mut query = Some("?tenant=acme&limit=2".to_owned());
    while let Some(current) = query {
        let page = acme.admin(Method::GET, &format!("/events{current}")).expect(200);
        let items = page.json()["events"].take();
        listed.extend(items.as_array().unwrap().iter().map(|event| text(&event["target"])));
        query = page.next_page().map(Into::into);
    }
    assert_eq!(listed.len(), 5);
    assert!(listed[..4].iter().eq(ids.iter().rev()));

    let report =
        Process::run(&mut acme.command(&["events", "--tenant=acme", "--limit=1"])).success();
    let fields =
        format!(r#"actor="admin"  action="key.create"  tenant="acme"  target="{}""#, ids[3]);
    assert_eq!(report.trim().split_once("  ").unwrap().1, fields);

    acme.reconfigure(|serve| _ = serve.env("SCROLLGATE_EVENT_RETENTION", "1s"));
    acme.restart();
    wait_until("the events to expire", || events(&acme, "").is_empty());
    // A start removes the expired events from the log, so a longer retention cannot bring them back.
    acme.restart();
    acme.reconfigure(|serve| _ = serve.env_remove("SCROLLGATE_EVENT_RETENTION"));
    acme.restart();
    assert_eq!(events(&acme, ""), [""; 0]);
}

#[test]
fn changes_by_the_configuration_file_and_by_scrub_are_recorded() {
    let node = Node::start(|serve| configure(serve, "[collections.users]")).ready();
    node.restart();
    node.stop(Signal::SIGTERM).success();
    Process::run(scrollgate().args(["scrub", "--rewrite", "--data-dir"]).arg(node.data_dir()))
        .success();
    node.reconfigure(|serve| configure(serve, "[collections.users]\nhistory = '2h'"));
    node.resume();
    let put = "configuration collection.put - users";
    assert_eq!(events(&node, ""), [put, "command-line log.rewrite - -", put]);
}
