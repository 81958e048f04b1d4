//! The routes that exist for the pages, checked without a browser.

use reqwest::Method;
use scrollgate_harness::{Call, Node, assert_mentions, free_ports};
use serde_json::json;

use crate::acme::Acme;

#[test]
fn the_pages_allow_only_their_own_code_and_no_frames_by_default() {
    let acme = Acme::embedded();
    for request in [acme.private(Method::GET, "/console"), acme.public(Method::GET, "/portal")] {
        let page = request.expect(200);
        for directive in ["default-src 'none';", "script-src 'self';", "frame-ancestors 'none';"] {
            assert_mentions(page.header("content-security-policy").unwrap(), directive);
        }
        assert_eq!(page.header("referrer-policy"), Some("no-referrer"));
    }
    acme.public(Method::GET, "/portal/admin/main.js").expect_problem(404, "not_found", "no such");
}

/// A page that has loaded retries by itself, which an error response in its place would not.
#[test]
fn the_pages_are_served_while_the_node_waits_for_kafka() {
    let node = Node::start(|serve| _ = serve.arg(format!("--kafka=127.0.0.1:{}", free_ports())));
    node.private(Method::GET, "/console/admin/main.js").expect(200);
    node.public(Method::GET, "/portal").expect(200);
    node.admin(Method::GET, "/lanes").expect(503);
}

#[test]
fn a_header_can_name_the_tenant_of_an_admin_route() {
    let acme = Acme::embedded();
    let keys = |method| acme.admin(method, "/tenant/keys");
    for (encoded, name) in [("..", ".."), ("a%2F..%2Facme", "a/../acme"), ("100%25%3F", "100%?")] {
        let request = keys(Method::POST).header("scrollgate-tenant", encoded).json(&json!({}));
        let key = request.expect(201).json()["key"].take();
        let own = acme.public(Method::GET, "/tenants").bearer_auth(key.as_str().unwrap());
        assert_eq!(own.expect(200).json()["tenants"][0]["tenant"], name);
        let events = acme.admin(Method::GET, "/events?limit=1").expect(200).json();
        assert_eq!(events["events"][0]["tenant"], name);
    }
    keys(Method::GET).expect_problem(400, "invalid_request", "Scrollgate-Tenant");
    acme.private(Method::GET, "/admin/tenant/keys").header("scrollgate-tenant", "acme").expect(401);
}
