//! Portal tokens, and the keys and hint endpoints that they create.

use std::{io::Write, net::TcpStream};

use data_encoding::BASE64URL_NOPAD;
use reqwest::Method;
use scrollgate_harness::{Call, Mock, Node, Process, eventually, repository, wait_until};
use serde_json::{Value, json};

use super::{events, portal_token, public, start, text};
use crate::{
    acme::{Acme, field_values, upserts},
    auth_fixture::{in_seconds, now},
};

fn listed(node: &Node, token: &str, path: &str, list: &str, field: &str) -> Value {
    let reply = public(node, token, &format!("GET {path}")).expect(200).json();
    field_values(reply[list].as_array().unwrap(), field)
}

fn collections(node: &Node, token: &str) -> Value {
    listed(node, token, "/feed", "feeds", "collection")
}

#[track_caller]
fn create_key(node: &Node, token: &str, settings: Value) -> Value {
    public(node, token, "POST /keys").json(&settings).expect(201).json()
}

/// Starts a node with the collections `users`, `teams` and the private `salaries`. Only `users` has the
/// projection `basic`.
fn start_with_collections() -> Acme {
    let acme = start("");
    acme.put_collection(
        "users",
        json!({ "projections": { "basic": { "exclude": ["/padding"] } } }),
    );
    acme.put_collection("teams", json!({}));
    acme.put_collection("salaries", json!({ "private": true }));
    acme
}

#[test]
fn a_portal_link_has_the_public_url_and_lasts_an_hour() {
    let acme = start("");
    let link = acme.admin(Method::POST, "/tenants/acme/portal").expect(201).json();
    let token = text(&link["token"]);
    assert_eq!(link["url"], format!("{}/portal#token={token}", acme.public_url()));
    let expiry = chrono::DateTime::parse_from_rfc3339(&text(&link["expires_at"])).unwrap();
    assert!((3500..=3601).contains(&(expiry.timestamp() - now().cast_signed())), "{link}");
    for expires_at in [in_seconds(-1), in_seconds(8 * 86_400)] {
        let request = acme.admin(Method::POST, "/tenants/acme/portal");
        request.json(&json!({ "expires_at": expires_at })).expect_problem(
            400,
            "invalid_request",
            "7 days",
        );
    }

    // The documented settings apply after a restart, which the token survives.
    let page = std::fs::read_to_string(repository().join("docs/portal.md")).unwrap();
    let settings = page.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    acme.reconfigure(|serve| super::configure(serve, settings));
    acme.restart();
    let session = json!({
        "tenant": "acme",
        "collections": null,
        "projection": null,
        "expires_at": link["expires_at"],
        "public_url": "https://example.com/feeds",
        "branding": { "name": "Example Data", "logo": "https://example.com/logo.svg", "color": "#0b6bcb" },
    });
    assert_eq!(public(&acme, &token, "GET /portal/session").expect(200).json(), session);
    let command = &mut acme.command(&["portal", "--tenant=acme", "--collections=users"]);
    let url = Process::run(command).success();
    let narrow = url.trim().strip_prefix("https://example.com/feeds/portal#token=").unwrap();
    let session = public(&acme, narrow, "GET /portal/session").expect(200).json();
    assert_eq!(session["collections"], json!(["users"]));

    // A token is not a key.
    let keys = acme.admin(Method::GET, "/tenants/acme/keys").expect(200).json();
    assert_eq!(keys["keys"].as_array().unwrap().len(), 1);
    assert!(!acme.admin(Method::GET, "/export").expect(200).text().contains("portal"));
}

#[test]
fn a_portal_token_is_refused_once_altered_expired_or_erased() {
    let acme = start("");
    let token = portal_token(&acme, "acme", json!({}));
    let (claims, signature) = token.strip_prefix("sgk_portal_").unwrap().split_once('.').unwrap();
    let claims = String::from_utf8(BASE64URL_NOPAD.decode(claims.as_bytes()).unwrap()).unwrap();
    let altered = BASE64URL_NOPAD.encode(claims.replace("acme", "other").as_bytes());
    for wrong in [&format!("sgk_portal_{altered}.{signature}"), &token[..token.len() - 4]] {
        public(&acme, wrong, "GET /keys").expect(401);
    }

    let open_stream = |token: &str| acme.feed(token, "/users").header("prefer", "stream").open();
    // On a loaded machine, a short token can expire before its stream has opened.
    let (brief, response) = eventually("a stream with a brief token", || {
        let link = acme.admin(Method::POST, "/tenants/acme/portal");
        let link = link.json(&json!({ "expires_at": in_seconds(2) })).reply().json();
        let brief = link["token"].as_str()?.to_owned();
        let response = acme.feed(&brief, "/users").header("prefer", "stream").reply();
        (response.status == 200).then_some((brief, response))
    });
    assert_eq!(response.lines()[0]["operation"], "checkpoint");
    public(&acme, &brief, "POST /keys").expect(401);

    // This request for a key is authenticated before the erasure, and complete only after it.
    let mut slow = TcpStream::connect(&acme.public_url()["http://".len()..]).unwrap();
    let head = format!("POST /keys HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {token}\r\n");
    write!(slow, "{head}content-length: 2\r\n\r\n{{").unwrap();
    let is_pending = || events(&acme, "").iter().any(|it| it.ends_with("key.create acme -"));
    wait_until("the request to begin", is_pending);

    let neighbour = portal_token(&acme, "other", json!({}));
    let mut stream = open_stream(&token);
    acme.admin(Method::DELETE, "/tenants/acme").expect(202);
    stream.wait_for_end();
    slow.write_all(b"}").unwrap();
    wait_until("the request to be refused", || !is_pending());
    acme.restart();
    public(&acme, &token, "GET /keys").expect(401);
    public(&acme, &neighbour, "GET /keys").expect(200);
    assert_eq!(
        listed(&acme, &portal_token(&acme, "acme", json!({})), "/keys", "keys", "id"),
        json!([])
    );
}

#[test]
fn a_key_from_the_portal_is_never_wider_than_its_token() {
    let acme = start_with_collections();
    acme.write(upserts(0..1, 5));
    let token = |settings| portal_token(&acme, "acme", settings);
    let (whole, named, projected) = (
        token(json!({})),
        token(json!({ "collections": ["salaries", "users"] })),
        token(json!({ "projection": "basic" })),
    );
    for (token, settings, readable) in [
        (&whole, json!({}), json!(["teams", "users"])),
        (&whole, json!({ "collections": ["teams"] }), json!(["teams"])),
        (&whole, json!({ "projection": "basic" }), json!(["users"])),
        (&named, json!({ "collections": null }), json!(["salaries", "users"])),
        (&named, json!({ "collections": ["salaries"] }), json!(["salaries"])),
        (&projected, json!({ "projection": null }), json!(["users"])),
    ] {
        let key = create_key(&acme, token, settings.clone());
        assert_eq!(collections(&acme, &text(&key["key"])), readable, "{settings}");
    }
    let key = text(&create_key(&acme, &projected, json!({}))["key"]);
    wait_until("the projection", || acme.feed(&key, "/users").reply().status == 200);
    assert_eq!(acme.feed(&key, "/users").expect(200).lines()[0]["object"], json!({ "id": 0 }));

    for (token, settings) in [
        (&whole, json!({ "collections": ["salaries"] })),
        (&whole, json!({ "collections": ["users", "later"] })),
        (&named, json!({ "collections": ["teams"] })),
        (&projected, json!({ "projection": "other" })),
    ] {
        public(&acme, token, "POST /keys").json(&settings).expect_problem(
            403,
            "forbidden",
            "wider",
        );
    }
    for settings in [json!({ "tenants": ["other"] }), json!({ "omits_private": false })] {
        public(&acme, &whole, "POST /keys").json(&settings).expect(400);
    }
}

#[test]
fn a_key_from_the_portal_loses_a_collection_that_becomes_private_even_after_an_import() {
    let acme = start("");
    let token = portal_token(&acme, "acme", json!({}));
    let made = create_key(&acme, &token, json!({ "collections": ["users"] }));
    let key = text(&made["key"]);
    let receiver = Mock::always(204);
    public(&acme, &key, "POST /hints").json(&json!({ "url": receiver.url("/") })).expect(201);
    let export = acme.admin(Method::GET, "/export").expect(200).lines();
    assert_eq!(export[0]["format"], 2, "the first release must refuse this export");
    let line_of = |kind: &str| export.iter().rfind(|line| line["kind"] == kind).unwrap();
    assert_eq!(line_of("endpoint")["terms"]["omits_private"], true);

    let copy = Acme::embedded();
    let key_line = export.iter().find(|line| line["id"] == made["id"]).unwrap();
    copy.admin(Method::POST, "/import").json(key_line).expect(204);
    for node in [&acme, &copy] {
        let mut stream = node.feed(&key, "/users").header("prefer", "stream").open();
        node.put_collection("users", json!({ "private": true }));
        node.write(upserts(0..1, 0));
        while let Some(line) = stream.next_line() {
            assert!(line.contains("checkpoint"), "{line}");
        }
        node.feed(&key, "/users").expect(404);
        assert_eq!(node.feed(&key, "/_all").expect(200).lines().len(), 1);
    }
    // The tenant can still revoke the key.
    public(&acme, &token, &format!("DELETE /keys/{}", text(&made["id"]))).expect(204);
}

#[test]
fn the_portal_shows_and_revokes_only_the_keys_that_it_could_have_made() {
    let acme = start_with_collections();
    let keys = [
        ("users", json!({ "collections": ["users"] })),
        ("salaries", json!({ "collections": ["salaries"] })),
        ("later", json!({ "collections": ["later"] })),
        ("basic", json!({ "projection": "basic" })),
    ]
    .map(|(label, mut settings)| {
        settings["label"] = label.into();
        (label, acme.create_key(settings))
    });
    let partner = acme.admin(Method::POST, "/keys").json(&json!({ "tenants": ["acme"] }));
    let partner = partner.expect(201).json();
    for (tenant, settings, labels) in [
        ("acme", json!({}), json!([null, "users", "basic"])),
        ("acme", json!({ "collections": ["salaries", "users"] }), json!(["users", "salaries"])),
        ("acme", json!({ "projection": "basic" }), json!(["basic"])),
        ("other", json!({}), json!([])),
    ] {
        let token = portal_token(&acme, tenant, settings);
        assert_eq!(listed(&acme, &token, "/keys", "keys", "label"), labels);
        let hidden =
            keys.iter().filter(|(label, _)| !labels.as_array().unwrap().contains(&json!(label)));
        for id in hidden.map(|(_, (id, _))| id).chain([&text(&partner["id"])]) {
            public(&acme, &token, &format!("DELETE /keys/{id}")).expect(404);
        }
    }

    let (_, (id, secret)) = &keys[0];
    for credential in [secret, &text(&partner["key"])] {
        for request in ["GET /keys", "POST /keys", &format!("DELETE /keys/{id}")] {
            public(&acme, credential, request).expect_problem(403, "forbidden", "portal token");
        }
    }
    public(&acme, &portal_token(&acme, "acme", json!({})), &format!("DELETE /keys/{id}"))
        .expect(204);
    for (index, (_, (_, secret))) in keys.iter().enumerate() {
        acme.feed(secret, "").expect(if index == 0 { 401 } else { 200 });
    }
}

#[test]
fn keys_and_hint_endpoints_outlive_the_portal_token_that_made_them() {
    let acme = start_with_collections();
    let receiver = Mock::always(204);
    let endpoint = |collections| json!({ "url": receiver.url("/"), "collections": collections });
    let (token, key, hint) = eventually("both to be made in time", || {
        let settings = json!({ "collections": ["users"], "expires_at": in_seconds(3) });
        let link = acme.admin(Method::POST, "/tenants/acme/portal").json(&settings).reply().json();
        let token = link["token"].as_str()?.to_owned();
        let key = public(&acme, &token, "POST /keys").reply().json()["key"].as_str()?.to_owned();
        let hint = public(&acme, &token, "POST /hints").json(&endpoint(json!(null))).reply();
        (hint.status == 201).then(|| (token, key, hint.json()))
    });
    assert_eq!(hint["collections"], json!(["users"]));
    receiver.request(0);
    wait_until("the token to expire", || acme.feed(&token, "").reply().status == 401);
    acme.feed(&key, "/users").expect(200);
    acme.write(upserts(0..1, 0));
    receiver.request(1);

    let teams = portal_token(&acme, "acme", json!({ "collections": ["teams"] }));
    public(&acme, &teams, "POST /hints").json(&endpoint(json!(["users"]))).expect(404);
    assert_eq!(listed(&acme, &teams, "/hints", "hints", "id"), json!([]));
    let later = portal_token(&acme, "acme", json!({ "collections": ["users"] }));
    assert_eq!(listed(&acme, &later, "/hints", "hints", "id"), json!([hint["id"]]));
    public(&acme, &later, &format!("DELETE /hints/{}", text(&hint["id"]))).expect(204);
}

#[test]
fn actions_in_the_portal_are_recorded_but_cannot_flood_the_events() {
    let acme = start("");
    let token = portal_token(&acme, "loop", json!({}));
    for _ in 0..3 {
        public(&acme, &token, "GET /portal/session").expect(200);
        public(&acme, &token, "GET /feed/users").expect(200);
    }
    let browser_tail = acme.public(Method::GET, &format!("/feed/_all?access_token={token}"));
    browser_tail.header("accept", "text/event-stream").open();
    let id = text(&create_key(&acme, &token, json!({}))["id"]);
    public(&acme, &token, &format!("DELETE /keys/{id}")).expect(204);
    let recorded = events(&acme, "?tenant=loop");
    let session = recorded[0].strip_prefix("admin portal.create loop ").unwrap();
    let expected = [
        "portal.open loop -",
        "feed.read loop users",
        "feed.read loop _all",
        &format!("key.create loop {id}"),
        &format!("key.revoke loop {id}"),
    ];
    assert_eq!(recorded[1..], expected.map(|event| format!("portal:{session} {event}")));

    let attempts = (0..300).map(|_| public(&acme, &token, "POST /keys").reply().status);
    let statuses: Vec<_> = attempts.take_while(|&status| status != 429).collect();
    assert_eq!(statuses.iter().filter(|&&status| status == 201).count(), 100);
    assert!((198..210).contains(&statuses.len()), "{statuses:?}");
    assert_eq!(events(&acme, "?tenant=loop").len(), recorded.len() + 100);
    // The limit is neither on reading, nor on another tenant.
    public(&acme, &token, "GET /keys").expect(200);
    create_key(&acme, &portal_token(&acme, "acme", json!({})), json!({}));
}
