//! Every route, with every kind of credential.

use std::collections::BTreeSet;

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Call, INGEST_TOKEN, Mock};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    openapi::operations,
    provider::{Provider, Signer, in_seconds, now, publish},
};

/// The status for each credential, and for `own` and `admin` whether acme's data shows (`+`).
/// No other may ever show it. Paths and bodies name acme, its `users`, and a key or hint of its own.
const TABLE: &str = "
                                                          own  none other scope expired revoked ingest admin
    public  GET    /openapi.json                          200  200  200   200   200     200     200    200
    public  GET    /feed                                  200+ 401  200   200   401     401     401    401
    public  GET    /feed/{collection}                     200+ 401  200   404   401     401     401    401
    public  GET    /feed/{collection}/digests             200+ 401  200   404   401     401     401    401
    public  GET    /feed/{collection}/objects             200+ 401  200   404   401     401     401    401
    public  POST   /hints                                 201+ 401  201   404   401     401     401    401
    public  GET    /hints                                 200+ 401  200   200   401     401     401    401
    public  DELETE /hints/{id}                            204  401  404   404   401     401     401    401
    public  POST   /sources/{name}                        404  404  404   404   404     404     404    404
    private GET    /admin/sources                         401  401  401   401   401     401     401    200
    private GET    /healthz                               200  200  200   200   200     200     200    200
    private GET    /readyz                                200  200  200   200   200     200     200    200
    private GET    /metrics                               200  200  200   200   200     200     200    200
    private GET    /console                               200  200  200   200   200     200     200    200
    private GET    /console/{file}                        200  200  200   200   200     200     200    200
    private GET    /admin/lanes                           401  401  401   401   401     401     401    200
    private POST   /ingest                                401  401  401   401   401     401     200    200
    private GET    /admin/collections                     401  401  401   401   401     401     401    200
    private GET    /admin/collections/{name}              401  401  401   401   401     401     401    200
    private PUT    /admin/collections/{name}              401  401  401   401   401     401     401    200
    private DELETE /admin/collections/{name}              401  401  401   401   401     401     401    409+
    private GET    /admin/damage                          401  401  401   401   401     401     401    200
    private GET    /admin/export                          401  401  401   401   401     401     401    200+
    private POST   /admin/import                          401  401  401   401   401     401     401    400
    private POST   /admin/ingest                          401  401  401   401   401     401     401    200
    private GET    /admin/rejects                         401  401  401   401   401     401     401    200
    private GET    /admin/tenants                         401  401  401   401   401     401     401    200+
    private GET    /admin/tenants/{tenant}/feed           401  401  401   401   401     401     401    200+
    private GET    /admin/tenants/{tenant}/feed/{collection} 401 401 401  401   401     401     401    200+
    private GET    /admin/tenants/{tenant}/feed/{collection}/digests 401 401 401 401 401 401    401    200+
    private GET    /admin/tenants/{tenant}/feed/{collection}/objects 401 401 401 401 401 401    401    200+
    private POST   /admin/tenants/{tenant}/keys           401  401  401   401   401     401     401    201
    private GET    /admin/tenants/{tenant}/keys           401  401  401   401   401     401     401    200
    private DELETE /admin/tenants/{tenant}/keys/{id}      401  401  401   401   401     401     401    204
    private POST   /admin/tenants/{tenant}/hints          401  401  401   401   401     401     401    201+
    private GET    /admin/tenants/{tenant}/hints          401  401  401   401   401     401     401    200+
    private DELETE /admin/tenants/{tenant}/hints/{id}     401  401  401   401   401     401     401    204
    private PUT    /admin/tenants/{tenant}/feed/{collection}/state 401 401 401 401 401  401     401    400
    private DELETE /admin/tenants/{tenant}/feed/{collection} 401 401 401  401   401     401     401    202
    private DELETE /admin/tenants/{tenant}                401  401  401   401   401     401     401    202
";

/// For each column, a key, a JWT and a forwarded token, where it has such.
fn credentials(provider: &Provider) -> [Vec<String>; 8] {
    let Provider { acme, signer, jwks, .. } = provider;
    let of = |tenant: &str, terms: Value, claims: Value| {
        let key = acme.admin(Method::POST, &format!("/tenants/{tenant}/keys")).json(&terms);
        let mut answer = terms.clone();
        answer["tenant"] = tenant.into();
        let key = key.expect(201).json()["key"].as_str().unwrap().to_owned();
        vec![key, signer.token(claims), provider.session(answer)]
    };
    let ((id, key), withdrawn) = (acme.key_with(json!({})), Signer::ec("withdrawn"));
    acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{id}")).expect(204);
    publish(jwks, &[signer]);
    [
        of("acme", json!({}), json!({})),
        vec![String::new(), "garbage".into()],
        of("other", json!({}), json!({ "org": "other" })),
        of("acme", json!({ "collections": ["teams"] }), json!({ "feeds": ["teams"] })),
        of("acme", json!({ "expires_at": in_seconds(-1) }), json!({ "exp": now() - 1 })),
        vec![key, withdrawn.token(json!({})), "session-that-has-ended".into()],
        vec![INGEST_TOKEN.into()],
        vec![ADMIN_TOKEN.into()],
    ]
}

/// Stands for the route's parameters. What a route removes is made afresh.
fn path_for(acme: &Acme, pattern: &str, hint: &Value) -> String {
    let path = pattern.replace("{tenant}", "acme").replace("{collection}", "users");
    let path = path.replace("{file}", "main.js");
    let id = match pattern.rsplit('/').nth(1) {
        Some("keys") => acme.key_with(json!({})).0,
        _ => hint["id"].as_str().unwrap().into(),
    };
    path.replace("{name}", "users").replace("{id}", &id).replace("/objects", "/objects?id=0")
}

#[test]
fn every_route_answers_every_credential_as_the_table_says() {
    let provider =
        Provider::start(|serve| _ = serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"));
    let (acme, receiver) = (&provider.acme, Mock::always(204));
    acme.put_collection("teams", json!({}));
    acme.write(upserts(0..1, 0));
    let checksum = acme.users("").expect(200).lines()[1]["checksum"].take();
    let (credentials, mut routes) = (credentials(&provider), BTreeSet::new());
    let endpoint = |path| json!({ "url": receiver.url(path), "collections": ["users"] });

    for row in TABLE.lines().skip(2) {
        let row: Vec<_> = row.split_whitespace().collect();
        let [listener, method, pattern, ref cells @ ..] = row[..] else { panic!("{row:?}") };
        let method: Method = method.parse().unwrap();
        routes.insert(format!("{method} {pattern}"));
        assert_eq!(cells.len(), credentials.len());
        for (cell, token) in cells
            .iter()
            .zip(&credentials)
            .flat_map(|(cell, all)| all.iter().map(move |it| (cell, it)))
        {
            let hint = acme.admin(Method::POST, "/tenants/acme/hints").json(&endpoint("/acme"));
            let hint = hint.expect(201).json();
            let path = path_for(acme, pattern, &hint);
            let [public, private] =
                [acme.public(method.clone(), &path), acme.private(method.clone(), &path)];
            let (request, elsewhere) =
                if listener == "public" { (public, private) } else { (private, public) };
            elsewhere.bearer_auth(token).problem(404, "not_found", "no such route");

            let request = if token.is_empty() { request } else { request.bearer_auth(token) };
            let own_path = if cell.ends_with('+') { "/acme" } else { "/other" };
            let request =
                if path.ends_with("/hints") { request.json(&endpoint(own_path)) } else { request };
            let reply = request.reply();
            // The quote and the slash tell the tenant from the examples in the OpenAPI document.
            let marks = ["acme\"", "of \\\"acme", "/acme", checksum.as_str().unwrap()];
            let shows = marks.iter().any(|mark| reply.text().contains(mark));
            let found = format!("{}{}", reply.status, if shows { "+" } else { "" });
            assert_eq!(found, *cell, "{method} {path} with {token}: {}", reply.text());
            acme.admin(
                Method::DELETE,
                &format!("/tenants/acme/hints/{}", hint["id"].as_str().unwrap()),
            )
            .reply();
        }
    }
    let documented = operations(acme).into_iter().map(|(method, path)| format!("{method} {path}"));
    assert_eq!(routes, documented.collect());
}
