//! Operators' roles, events, and the portal's routes. This file has the shared fixture, and the tests of
//! roles.

mod events;
mod kafka;
mod portal;
mod tenant_alias;

use std::{fs, process::Command};

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{ADMIN_TOKEN, Call, INGEST_TOKEN, Mock, Node, Process};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    openapi::operations,
};

const SUPPORT_TOKEN: &str = "helpdesk-secret";
const ADA_TOKEN: &str = "ada-secret";

const OPERATORS: &str = r#"
    [operators.helpdesk]
    token_env = "HELPDESK_TOKEN"
    role = "support"

    [operators.ada]
    token_env = "ADA_TOKEN"
    role = "admin"
"#;

/// Gives a node a configuration file with `extra` and the two operators, and lets it send hints to mocks.
fn configure(serve: &mut Command, extra: &str) {
    let file = serve.get_current_dir().unwrap().join("config.toml");
    fs::write(&file, format!("{extra}\n{OPERATORS}")).unwrap();
    serve.env("SCROLLGATE_CONFIG", file).envs([
        ("HELPDESK_TOKEN", SUPPORT_TOKEN),
        ("ADA_TOKEN", &format!("previous, {ADA_TOKEN}")),
        ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
    ]);
}

fn start(extra_config: &str) -> Acme {
    Acme::on(Node::start(|serve| configure(serve, extra_config)).ready())
}

/// Splits a request such as `GET /feed` into its method and its path.
fn split(request: &str) -> (Method, &str) {
    let (method, path) = request.split_once(' ').unwrap();
    (method.parse().unwrap(), path)
}

fn private(node: &Node, token: &str, request: &str) -> RequestBuilder {
    let (method, path) = split(request);
    node.private(method, path).bearer_auth(token)
}

fn public(node: &Node, token: &str, request: &str) -> RequestBuilder {
    let (method, path) = split(request);
    node.public(method, path).bearer_auth(token)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

#[track_caller]
fn portal_token(node: &Node, tenant: &str, settings: Value) -> String {
    let link = node.admin(Method::POST, &format!("/tenants/{tenant}/portal")).json(&settings);
    text(&link.expect(201).json()["token"])
}

/// Returns the events, oldest first, each as `actor action tenant target` with `-` for `null`.
#[track_caller]
fn events(node: &Node, query: &str) -> Vec<String> {
    let list = node.admin(Method::GET, &format!("/events{query}")).expect(200).json();
    let describe = |event: &Value| {
        let fields = ["actor", "action", "tenant", "target"];
        fields.map(|field| event[field].as_str().unwrap_or("-")).join(" ")
    };
    list["events"].as_array().unwrap().iter().rev().map(describe).collect()
}

#[test]
fn support_can_use_exactly_the_admin_routes_that_only_read() {
    let acme = start("");
    let before = events(&acme, "");
    for (method, pattern) in operations(&acme) {
        if !pattern.starts_with("/admin") && pattern != "/ingest" {
            continue;
        }
        let path = pattern.replace("{tenant}", "acme").replace("{collection}", "users");
        let path = path.replace("{name}", "users").replace(['{', '}'], "");
        let reply = acme.private(method.clone(), &path).bearer_auth(SUPPORT_TOKEN).reply();
        if method == Method::GET && pattern != "/admin/export" {
            assert!([200, 400, 404].contains(&reply.status), "{path}: {}", reply.text());
        } else {
            reply.expect_problem(403, "forbidden", "support");
        }
    }
    private(&acme, SUPPORT_TOKEN, "HEAD /admin/export").expect(403);
    // A refused upload gets its response, and not a reset connection.
    private(&acme, SUPPORT_TOKEN, "POST /ingest").body(vec![b' '; 8 << 20]).expect(403);
    for event in &events(&acme, "")[before.len()..] {
        assert!(event.contains(".read ") || event.contains(".list "), "{event}");
    }

    for (token, name, role) in [
        (SUPPORT_TOKEN, "helpdesk", "support"),
        (ADA_TOKEN, "ada", "admin"),
        (ADMIN_TOKEN, "admin", "admin"),
    ] {
        let caller = private(&acme, token, "GET /admin/whoami").expect(200).json();
        assert_eq!(caller, json!({ "name": name, "role": role }));
        public(&acme, token, "GET /feed").expect(401);
    }
    private(&acme, INGEST_TOKEN, "GET /admin/whoami").expect(401);
    private(&acme, ADA_TOKEN, "GET /admin/export").expect(200);
    let write = private(&acme, ADA_TOKEN, "POST /ingest?tenant=acme&collection=users");
    write.json(&upserts(0..1, 0)).expect(200);
}

#[test]
fn support_sees_only_the_origin_of_a_hint_url() {
    let acme = start("");
    let receiver = Mock::always(204);
    let url = receiver.url("/hooks/s3cret?token=s3cret");
    public(&acme, &acme.key, "POST /hints").json(&json!({ "url": url })).expect(201);
    let list = |token| private(&acme, token, "GET /admin/tenants/acme/hints").expect(200);
    assert_eq!(list(ADA_TOKEN).json()["hints"][0]["url"], url);
    let seen = list(SUPPORT_TOKEN);
    assert_eq!(seen.json()["hints"][0]["url"], receiver.url("/…"));
    assert!(!seen.text().contains("s3cret"));
}

#[test]
fn a_node_does_not_start_with_a_missing_or_shared_operator_token() {
    let operator = |name| format!("[operators.{name:?}]\ntoken_env = 'OTHER'\nrole = 'support'");
    for (name, token, cause) in [
        ("zoe", None, "operators.zoe: the variable OTHER is not set"),
        ("zoe", Some(" , "), "OTHER is not set, or is empty"),
        ("zoe", Some(ADMIN_TOKEN), "also belongs to `admin`"),
        ("zoe", Some(INGEST_TOKEN), "also belongs to `ingest`"),
        ("zoe", Some(ADA_TOKEN), "also belongs to `ada`"),
        ("admin", Some("unique"), "another actor"),
        ("portal:1", Some("unique"), "a name must be"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let mut serve = scrollgate_harness::serve();
        configure(serve.current_dir(&directory), &operator(name));
        serve.envs(token.map(|token| ("OTHER", token)));
        let output = Process::run(&mut serve).failure(cause);
        assert!(!output.stderr.contains("-secret"), "{}", output.stderr);
    }
}
