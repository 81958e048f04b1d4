//! Access control: calls every route with every kind of credential, and checks each status and that
//! no other tenant can see acme's data.

use std::collections::BTreeSet;

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Call, INGEST_TOKEN, Mock};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    auth_fixture::{AuthFixture, Signer, in_seconds, now, publish_keys},
    openapi::operations,
};

/// The expected status of each route for each kind of credential. The paths and bodies of the
/// requests refer to the tenant `acme`, its collection `users`, and one of its keys or hints.
///
/// A `+` means that the response contains acme's data. Without a `+` it must contain none, and only
/// the columns `own` and `admin` may ever have one, except that `scope` may see acme's own name.
///
/// - `own`: a valid credential of acme
/// - `none`: no credential, or a meaningless one
/// - `other`: a valid credential of another tenant
/// - `scope`: a credential of acme that is restricted to the collection `teams`
/// - `expired`, `revoked`: credentials of acme that are no longer valid
/// - `ingest`, `admin`: the provider's tokens
///
/// `operators` has the cases of the role `support`, of portal tokens, and of the alias `/admin/tenant`.
const ACCESS_MATRIX: &str = "
                                                          own  none other scope expired revoked ingest admin
    public  GET    /openapi.json                          200  200  200   200   200     200     200    200
    public  GET    /feed                                  200+ 401  200   200   401     401     401    401
    public  GET    /feed/{collection}                     200+ 401  200   404   401     401     401    401
    public  GET    /feed/{collection}/digests             200+ 401  200   404   401     401     401    401
    public  GET    /feed/{collection}/objects             200+ 401  200   404   401     401     401    401
    public  GET    /feed/{collection}/schema              200  401  200   404   401     401     401    401
    public  POST   /feed/{collection}/report              400  401  400   400   401     401     401    401
    public  GET    /consumers                             403  401  403   403   401     401     401    401
    public  GET    /tenants                               200+ 401  200   200+  401     401     401    401
    public  POST   /hints                                 201+ 401  201   404   401     401     401    401
    public  GET    /hints                                 200+ 401  200   200   401     401     401    401
    public  DELETE /hints/{id}                            204  401  404   404   401     401     401    401
    public  GET    /portal/session                        403  401  403   403   401     401     401    401
    public  POST   /keys                                  403  401  403   403   401     401     401    401
    public  GET    /keys                                  403  401  403   403   401     401     401    401
    public  DELETE /keys/{id}                             403  401  403   403   401     401     401    401
    public  POST   /sources/{name}                        404  404  404   404   404     404     404    404
    private GET    /admin/sources                         401  401  401   401   401     401     401    200
    private POST   /admin/sources/{name}/resync             401 401 401   401   401     401     401    404
    private POST   /admin/sources/{name}/holds/{id}/confirm 401 401 401   401   401     401     401    404
    private GET    /healthz                               200  200  200   200   200     200     200    200
    private GET    /readyz                                200  200  200   200   200     200     200    200
    private GET    /metrics                               200  200  200   200   200     200     200    200
    private GET    /console                               200  200  200   200   200     200     200    200
    private GET    /console/{directory}/{file}            200  200  200   200   200     200     200    200
    public  GET    /portal                                200  200  200   200   200     200     200    200
    public  GET    /portal/{directory}/{file}             200  200  200   200   200     200     200    200
    private GET    /admin/lanes                           401  401  401   401   401     401     401    200
    private POST   /ingest                                401  401  401   401   401     401     200    200
    private GET    /admin/collections                     401  401  401   401   401     401     401    200
    private GET    /admin/collections/{name}              401  401  401   401   401     401     401    200
    private PUT    /admin/collections/{name}              401  401  401   401   401     401     401    200
    private DELETE /admin/collections/{name}              401  401  401   401   401     401     401    409+
    private GET    /admin/collections/{name}/projections  401  401  401   401   401     401     401    200
    private PUT    /admin/collections/{name}/projections/{projection} 401 401 401 401 401 401   401    200
    private GET    /admin/collections/{name}/projections/{projection} 401 401 401 401 401 401   401    200
    private DELETE /admin/collections/{name}/projections/{projection} 401 401 401 401 401 401   401    204
    private GET    /admin/upgrade                         401  401  401   401   401     401     401    200
    private POST   /admin/upgrade                         401  401  401   401   401     401     401    200
    private GET    /admin/topics                          401  401  401   401   401     401     401    200
    private POST   /admin/topics/{topic}/recover          401  401  401   401   401     401     401    200
    private GET    /admin/damage                          401  401  401   401   401     401     401    200
    private GET    /admin/export                          401  401  401   401   401     401     401    200+
    private POST   /admin/import                          401  401  401   401   401     401     401    400
    private POST   /admin/backup                          401  401  401   401   401     401     401    200+
    private POST   /admin/backup/saved                    401  401  401   401   401     401     401    400
    private POST   /admin/restore                         401  401  401   401   401     401     401    400
    private POST   /admin/restore/lines                   401  401  401   401   401     401     401    400
    private POST   /admin/ingest                          401  401  401   401   401     401     401    200
    private POST   /admin/keys                            401  401  401   401   401     401     401    400
    private GET    /admin/keys                            401  401  401   401   401     401     401    200
    private PATCH  /admin/keys/{id}                       401  401  401   401   401     401     401    400
    private DELETE /admin/keys/{id}                       401  401  401   401   401     401     401    404
    private GET    /admin/whoami                          401  401  401   401   401     401     401    200
    private GET    /admin/events                          401  401  401   401   401     401     401    200+
    private POST   /admin/tenants/{tenant}/portal         401  401  401   401   401     401     401    201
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
    private GET    /admin/consumers                       401  401  401   401   401     401     401    200
";

/// Returns the credentials for each column of the matrix. A column for a tenant has a key, a JWT
/// and a token for the forward endpoint. `partners` has the cases of partner keys.
fn credentials(auth: &AuthFixture) -> [Vec<String>; 8] {
    let AuthFixture { acme, signer, jwks, .. } = auth;
    let credentials_for = |tenant: &str, key_settings: Value, claims: Value| {
        let key = acme.admin(Method::POST, &format!("/tenants/{tenant}/keys")).json(&key_settings);
        let mut forward_response = key_settings.clone();
        forward_response["tenant"] = tenant.into();
        let key = key.expect(201).json()["key"].as_str().unwrap().to_owned();
        vec![key, signer.token(claims), auth.session(forward_response)]
    };
    let (id, key) = acme.create_key(json!({}));
    let unpublished_signer = Signer::ec("withdrawn");
    acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{id}")).expect(204);
    publish_keys(jwks, &[signer]);
    [
        credentials_for("acme", json!({}), json!({})),
        vec![String::new(), "garbage".into()],
        credentials_for("other", json!({}), json!({ "org": "other" })),
        credentials_for("acme", json!({ "collections": ["teams"] }), json!({ "feeds": ["teams"] })),
        credentials_for(
            "acme",
            json!({ "expires_at": in_seconds(-1) }),
            json!({ "exp": now() - 1 }),
        ),
        vec![key, unpublished_signer.token(json!({})), "session-that-has-ended".into()],
        vec![INGEST_TOKEN.into()],
        vec![ADMIN_TOKEN.into()],
    ]
}

/// Fills in a route's path parameters. A route may delete the key or hint that `{id}` names, so
/// each call creates a new key, and the caller passes a new `hint`.
fn path_for(acme: &Acme, pattern: &str, hint: &Value) -> String {
    let path = pattern.replace("{tenant}", "acme").replace("{collection}", "users");
    let path = path.replace("{directory}/{file}", "common/dom.js").replace("{topic}", "control");
    let path = path.replace("{projection}", "basic");
    let id = match pattern.rsplit('/').nth(1) {
        Some("keys") => acme.create_key(json!({})).0,
        _ => hint["id"].as_str().unwrap().into(),
    };
    path.replace("{name}", "users").replace("{id}", &id).replace("/objects", "/objects?id=0")
}

#[test]
fn every_route_responds_to_every_credential_as_the_matrix_specifies() {
    let auth = AuthFixture::start(|serve| {
        _ = serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32")
    });
    let acme = &auth.acme;
    let receiver = Mock::always(204);
    acme.put_collection("teams", json!({}));
    acme.put_collection("users", json!({ "schema": { "type": "object" } }));
    acme.write(upserts(0..1, 0));
    let checksum = acme.users("").expect(200).lines()[1]["checksum"].take();
    let credentials = credentials(&auth);
    let mut routes = BTreeSet::new();
    let endpoint = |path| json!({ "url": receiver.url(path), "collections": ["users"] });

    for row in ACCESS_MATRIX.lines().skip(2) {
        let row: Vec<_> = row.split_whitespace().collect();
        let [listener, method, pattern, ref cells @ ..] = row[..] else { panic!("{row:?}") };
        let method: Method = method.parse().unwrap();
        routes.insert(format!("{method} {pattern}"));
        assert_eq!(cells.len(), credentials.len());
        for (cell, token) in cells
            .iter()
            .zip(&credentials)
            .flat_map(|(cell, all)| all.iter().map(move |token| (cell, token)))
        {
            let hint = acme.admin(Method::POST, "/tenants/acme/hints").json(&endpoint("/acme"));
            let hint = hint.expect(201).json();
            let path = path_for(acme, pattern, &hint);
            let [public, private] =
                [acme.public(method.clone(), &path), acme.private(method.clone(), &path)];
            let (request, wrong_listener) =
                if listener == "public" { (public, private) } else { (private, public) };
            // Each route must exist on only one of the two listeners.
            wrong_listener.bearer_auth(token).expect_problem(404, "not_found", "no such route");

            let request = if token.is_empty() { request } else { request.bearer_auth(token) };
            let hint_path = if cell.ends_with('+') { "/acme" } else { "/other" };
            let request =
                if path.ends_with("/hints") { request.json(&endpoint(hint_path)) } else { request };
            let reply = request.reply();
            // The quote or slash in each marker keeps it from matching the examples in the OpenAPI
            // document, which also use the name acme.
            let acme_markers = ["acme\"", "of \\\"acme", "/acme", checksum.as_str().unwrap()];
            let shows_acme_data = acme_markers.iter().any(|marker| reply.text().contains(marker));
            let found = format!("{}{}", reply.status, if shows_acme_data { "+" } else { "" });
            assert_eq!(found, *cell, "{method} {path} with {token}: {}", reply.text());
            acme.admin(
                Method::DELETE,
                &format!("/tenants/acme/hints/{}", hint["id"].as_str().unwrap()),
            )
            .reply();
        }
    }

    // The matrix must cover exactly the routes in the OpenAPI document.
    let documented = operations(acme).into_iter().map(|(method, path)| format!("{method} {path}"));
    assert_eq!(routes, documented.collect());
}
