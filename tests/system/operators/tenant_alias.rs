//! `/admin/tenant/…`, which names its tenant in a header, and the commands that use it.

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Call, INGEST_TOKEN, Node, Process};
use serde_json::json;

use super::{SUPPORT_TOKEN, events, portal_token, private, public, start, text};
use crate::{acme::upserts, openapi::operations};

#[test]
fn the_alias_admits_the_same_credentials_as_the_routes_that_it_stands_for() {
    let acme = start("");
    let portal = portal_token(&acme, "acme", json!({}));
    let routes = Vec::from_iter(operations(&acme).into_iter().filter_map(|(method, pattern)| {
        let rest = pattern.strip_prefix("/admin/tenants/{tenant}")?;
        Some((method, rest.replace("{collection}", "users").replace("{id}", "missing")))
    }));
    assert!(!routes.is_empty());
    for token in ["wrong", &acme.key, &portal, INGEST_TOKEN, SUPPORT_TOKEN, ADMIN_TOKEN] {
        for (method, rest) in &routes {
            let [original, alias] = ["/admin/tenants/other", "/admin/tenant"].map(|start| {
                let request = private(&acme, token, &format!("{method} {start}{rest}"));
                request.header("scrollgate-tenant", "other").reply().status
            });
            assert_eq!(alias, original, "{method} {rest} with {token}");
        }
    }
}

#[test]
fn the_commands_reach_a_tenant_whose_name_is_a_dot_segment_and_no_other() {
    let acme = start("");
    let run = |arguments: &[&str]| Process::run(&mut acme.command(arguments));
    let tenant_of = |secret: &str| {
        text(&public(&acme, secret, "GET /tenants").expect(200).json()["tenants"][0]["tenant"])
    };
    // Without its dot segments, this request would be `DELETE /admin/tenants/keys`.
    let bystander = acme.new_key("keys");
    run(&["key", "revoke", "--tenant=..", ".."]).failure("405");
    assert_eq!(tenant_of(&bystander), "keys");

    for name in [".", "..", "a/../acme"] {
        let key = run(&["key", "create", "--tenant", name]).success();
        assert_eq!(tenant_of(key.trim()), name);
        let link = run(&["portal", "--tenant", name]).success();
        assert_eq!(tenant_of(link.trim().split_once("#token=").unwrap().1), name);
        let list = run(&["key", "list", "--tenant", name]).success();
        let id = list.split_whitespace().next().unwrap();
        run(&["key", "revoke", "--tenant", name, id]).success();
        assert_eq!(events(&acme, "?limit=1"), [format!("admin key.revoke {name} {id}")]);
    }

    acme.ingest("tenant=..&collection=users", upserts(0..2, 0).to_string()).expect(200);
    let schema = acme.data_dir().join("schema.json");
    std::fs::write(&schema, "{}").unwrap();
    let check = run(&["collection", "check", "users", "--schema", schema.to_str().unwrap()]);
    assert_eq!(check.success().trim(), "all 2 objects match the schema");
    let export = acme.data_dir().join("export");
    run(&["export", export.to_str().unwrap()]).success();
    let copy = Node::embedded();
    Process::run(copy.command(&["import"]).arg(export)).success();

    acme.admin(Method::DELETE, "/tenant").header("scrollgate-tenant", "..").expect(202);
    assert_eq!(events(&acme, "?limit=1"), ["admin tenant.erase .. -"]);
}
