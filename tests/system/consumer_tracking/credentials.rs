//! Which credentials are consumers, what they are called, and which of them the portal shows.

use reqwest::Method;
use scrollgate_harness::{Call, Node, Replica, eventually, wait_until};
use serde_json::{Value, json};

use super::{
    admin_list, post_report, read, report_of, try_list, wait_for, wait_for_list, wrong_report_of,
};
use crate::{
    acme::{Acme, upserts},
    auth_fixture::{AuthFixture, now},
};

fn portal_token(node: &Node, tenant: &str, settings: Value) -> String {
    let link = node.admin(Method::POST, &format!("/tenants/{tenant}/portal")).json(&settings);
    link.expect(201).json()["token"].as_str().unwrap().into()
}

#[test]
fn jwts_and_forward_credentials_have_stable_names_and_go_with_their_tenant() {
    let auth = AuthFixture::start(|_| {});
    let AuthFixture { acme, signer, .. } = &auth;
    acme.write(upserts(0..1, 0));
    for credential in [
        signer.token(json!({ "sub": "warehouse" })),
        signer.token(json!({ "sub": "warehouse", "exp": now() + 900 })),
        signer.token(json!({ "sub": "line\nbreak" })),
        auth.session(json!({ "tenant": "acme" })),
        auth.session(json!({ "tenant": "acme", "consumer": { "unusable": true } })),
        auth.session(json!({ "tenant": "acme", "consumer": 7 })),
    ] {
        let copy = Replica::bootstrap(acme, &credential, "users");
        post_report(acme, &credential, "users", &wrong_report_of(&copy)).expect(204);
    }
    read(acme, &signer.token(json!({ "org": "other" })), "/users");
    let names = ["forward", "forward:7", "jwt", "jwt:warehouse"];
    let expected = Value::from_iter(names.map(|name| json!([name, "wrong"])));
    wait_for_list(|| admin_list(acme, "?tenant=acme"), "key_id copy", expected);
    wait_until("the metric", || acme.metric("scrollgate_consumers_wrong") == 4.0);

    acme.admin(Method::DELETE, "/tenants/acme").expect(202);
    wait_for(acme, "tenant key_id", json!([["other", "jwt"]]));
    wait_until("the metric", || acme.metric("scrollgate_consumers_wrong") == 0.0);
}

#[test]
fn a_tenant_has_at_most_100_named_credentials() {
    let AuthFixture { acme, signer, .. } = &AuthFixture::start(|_| {});
    for number in 0..110 {
        read(acme, &signer.token(json!({ "sub": format!("user-{number}") })), "/users");
    }
    let all = eventually("the shared entry", || {
        try_list(admin_list(acme, "")).filter(|all| all.len() > 100)
    });
    assert_eq!((all.len(), &all[0]["key_id"]), (101, &json!("jwt")));
}

#[test]
fn a_partner_key_is_listed_for_each_tenant_until_it_loses_that_tenant() {
    let acme = Acme::embedded();
    acme.write(upserts(0..2, 0));
    let partner = acme.admin(Method::POST, "/keys").json(&json!({ "tenants": ["acme", "b", "c"] }));
    let partner = partner.expect(201).json();
    let [id, key] = ["id", "key"].map(|field| partner[field].as_str().unwrap());
    for tenant in ["acme", "b"] {
        acme.feed(key, "/users").header("scrollgate-tenant", tenant).expect(200);
    }
    wait_for(&acme, "tenant key_id changes_behind", json!([["acme", id, 2], ["b", id, 0]]));
    let token = portal_token(&acme, "acme", json!({}));
    assert_eq!(try_list(acme.public(Method::GET, "/consumers").bearer_auth(token)), Some(vec![]));

    acme.admin(Method::PATCH, &format!("/keys/{id}"))
        .json(&json!({ "tenants": ["b"] }))
        .expect(200);
    wait_for(&acme, "tenant", json!([["b"]]));
}

#[test]
fn the_portal_shows_only_what_its_token_can_see_and_is_no_consumer_itself() {
    let acme = Acme::embedded();
    acme.put_collection("teams", json!({}));
    acme.put_collection("secrets", json!({ "private": true }));
    let projection = |method| acme.admin(method, "/collections/users/projections/ids");
    projection(Method::PUT).json(&json!({ "include": ["/id"] })).expect(200);
    wait_until("the fill", || projection(Method::GET).expect(200).json()["loading"] == false);
    acme.write(upserts(0..2, 0));

    let scopes = [
        json!({}),
        json!({ "collections": ["teams"] }),
        json!({ "projection": "ids" }),
        json!({ "collections": ["secrets"] }),
    ];
    let tokens = scopes.clone().map(|scope| portal_token(&acme, "acme", scope));
    let copy = Replica::bootstrap(&acme, &tokens[0], "users");
    post_report(&acme, &tokens[0], "users", &wrong_report_of(&copy)).expect(204);
    acme.admin(Method::GET, "/tenants/acme/feed/users").expect(200);
    let [all, teams, projected, secrets] = scopes.map(|scope| {
        let (id, key) = acme.create_key(scope.clone());
        read(&acme, &key, "/_all?cursor=now");
        if scope["projection"] == "ids" {
            let copy = Replica::bootstrap(&acme, &key, "users");
            post_report(&acme, &key, "users", &report_of(&copy)).expect(204);
        }
        id
    });
    read(&acme, &acme.new_key("other"), "/teams");
    // The projection hides this change.
    acme.write(upserts(0..1, 1));

    let fields = "key_id collection changes_behind copy";
    let rows = [
        json!([all, "teams", 0, "unknown"]),
        json!([all, "users", 1, "unknown"]),
        json!([teams, "teams", 0, "unknown"]),
        json!([projected, "users", 0, "verified"]),
        json!([secrets, "secrets", 0, "unknown"]),
    ];
    wait_for_list(|| admin_list(&acme, "?tenant=acme"), fields, json!(rows));
    let own = |token: &str, query: &str| {
        acme.public(Method::GET, &format!("/consumers{query}")).bearer_auth(token)
    };
    for (token, visible) in tokens.iter().zip([&rows[..4], &rows[2..3], &rows[3..4], &rows[4..]]) {
        wait_for_list(|| own(token, ""), fields, json!(visible));
    }
    own(&tokens[0], "?tenant=other").expect(404);
    own(&acme.key, "").expect_problem(403, "forbidden", "portal token");

    acme.put_collection("teams", json!({ "private": true }));
    let visible = json!([[all, "users"], [projected, "users"]]);
    wait_for_list(|| own(&tokens[0], ""), "key_id collection", visible);
}
