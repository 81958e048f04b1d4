//! Checks that `/openapi.json` is consistent, and that the node serves every operation in it.

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Call, Node};
use serde_json::Value;

use crate::acme::Acme;

fn document(node: &Node) -> Value {
    node.public(Method::GET, "/openapi.json").expect(200).json()
}

/// Returns the method and path of every operation in the node's OpenAPI document.
pub fn operations(node: &Node) -> Vec<(Method, String)> {
    let mut operations = Vec::new();
    for (path, methods) in document(node)["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            operations.push((method.to_uppercase().parse().unwrap(), path.clone()));
        }
    }
    operations
}

#[test]
fn every_documented_operation_exists_and_rejects_unknown_parameters() {
    let acme = Acme::embedded();
    // A portal token may use every public route.
    let portal = acme.admin(Method::POST, "/tenants/acme/portal").expect(201).json();
    for (method, path) in operations(&acme) {
        let path = format!("{}?surprise=1", path.replace(['{', '}'], ""));
        let public_prefixes = [
            "/consumers",
            "/feed",
            "/hints",
            "/keys",
            "/openapi",
            "/portal",
            "/sources",
            "/tenants",
        ];
        let request = if public_prefixes.iter().any(|prefix| path.starts_with(prefix)) {
            acme.public(method, &path).bearer_auth(portal["token"].as_str().unwrap())
        } else {
            acme.private(method, &path).bearer_auth(ADMIN_TOKEN)
        };
        request.expect_problem(400, "invalid_request", "surprise");
    }
}

#[test]
fn every_ref_in_the_document_resolves() {
    let document = document(&Node::embedded());
    let text = document.to_string();
    let references: Vec<_> = text.split(r##""$ref":"#"##).skip(1).collect();
    assert!(!references.is_empty());
    for reference in references {
        let (pointer, _) = reference.split_once('"').unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
}
