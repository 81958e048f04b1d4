//! JWTs, forward authentication, and reading from a browser.

use reqwest::Method;
use scrollgate_harness::{Answer, Browser, Call, Mock, Signal, wait_until};
use serde_json::json;

use crate::{
    acme::{Acme, upserts},
    provider::{Provider, Signer, in_seconds, now, publish},
};

#[test]
fn a_jwt_is_checked_in_every_part() {
    let Provider { acme, signer, jwks, forward: _forward, .. } = Provider::start(|_| {});
    let (rsa, hmac) = (Signer::rsa("rsa"), Signer::hmac("hmac"));
    publish(&jwks, &[&signer, &rsa, &hmac]);
    acme.write(json!([{ "object": { "id": 1 } }, { "tenant": 42, "object": { "id": 2 } }]));
    let read = |token: &str| acme.feed(token, "/users");
    for (claims, id) in [
        (json!({}), "1"),
        (json!({ "org": 42 }), "2"),
        (json!({ "aud": ["api", "feeds"], "feeds": ["users", "write:users"] }), "1"),
    ] {
        for signer in [&signer, &rsa] {
            assert_eq!(read(&signer.token(claims.clone())).expect(200).lines()[0]["object_id"], id);
        }
    }
    for (claims, detail) in [
        (json!({ "iss": "them" }), "issuer"),
        (json!({ "iss": null }), "issuer"),
        (json!({ "aud": "api" }), "audience"),
        (json!({ "aud": null }), "`aud`"),
        (json!({ "exp": now() - 2 }), "expired"),
        (json!({ "exp": null }), "`exp`"),
        (json!({ "nbf": now() + 300 }), "not valid yet"),
        (json!({ "org": null }), "`org`"),
        (json!({ "org": "" }), "`org`"),
        (json!({ "feeds": "users" }), "`feeds`"),
    ] {
        read(&signer.token(claims)).problem(401, "unauthorized", detail);
    }
    read(&signer.token(json!({ "feeds": [] }))).expect(404);
    read(&hmac.token(json!({}))).problem(401, "unauthorized", "algorithm");
    read(&Signer::ec("first").token(json!({}))).problem(401, "unauthorized", "not signed");
    let token = signer.token(json!({}));
    read(&format!("eyJhbGciOiJub25lIn0.{}.", token.split('.').nth(1).unwrap())).expect(401);
}

#[test]
fn signing_keys_rotate_and_a_withdrawn_one_ends_its_streams() {
    let Provider { acme, signer, jwks, forward: _forward, .. } = Provider::start(|_| {});
    let (old, next) = (signer.token(json!({})), Signer::ec("next"));
    let mut stream = acme.feed(&old, "/users").header("prefer", "stream").open();

    jwks.switch_to(|_| Answer::status(500));
    acme.feed(&next.token(json!({})), "/users").problem(503, "unavailable", "signing keys");
    acme.feed(&signer.token(json!({ "jti": 2 })), "/users").expect(200);

    publish(&jwks, &[&next]);
    acme.feed(&next.token(json!({})), "/users").expect(200);
    stream.wait_for_end();
    for _ in 0..50 {
        acme.feed(&old, "/users").expect(401);
    }
    assert!(jwks.received().len() < 25);
}

#[test]
fn the_forward_endpoint_decides_and_its_failure_is_never_access() {
    let provider = Provider::start(|_| {});
    let Provider { acme, forward, .. } = &provider;
    let token = provider.session(json!({ "tenant": "acme", "plan": "pro" }));
    for _ in 0..20 {
        acme.feed(&token, "/users").expect(200);
    }
    assert!(forward.received().len() < 10);
    provider.sessions.lock().insert("Basic dXNlcjpwdw==".into(), json!({ "tenant": "acme" }));
    acme.public(Method::GET, "/feed/users").basic_auth("user", Some("pw")).expect(200);

    let elsewhere = Mock::start(|_| Answer::ok(r#"{"tenant":"acme"}"#));
    for (status, body) in [(500, ""), (403, ""), (302, ""), (200, "yes"), (200, r#"{"tenant":""}"#)]
    {
        let location = elsewhere.url("/");
        forward
            .switch_to(move |_| Answer { status, ..Answer::ok(body).with("location", &location) });
        acme.feed("new", "/users").problem(503, "unavailable", "cannot be checked");
    }
    acme.users("").expect(200);
    assert_eq!(acme.metric(r#"scrollgate_auth_failures_total{service="forward"}"#), 5.0);

    forward.switch_to(|_| Answer::ok(r#"{"tenant":"acme"}"#));
    acme.feed("sgk_revoked", "/users").expect(401);
    let Provider { acme, forward, .. } = provider;
    drop(forward);
    acme.feed("newer", "/users").expect(503);
}

#[test]
fn a_stream_ends_with_its_credential() {
    let provider = Provider::start(|_| {});
    let [revoked, narrowed, kept] = [(); 3].map(|()| provider.session(json!({ "tenant": "acme" })));
    let expiring = provider.session(json!({ "tenant": "acme", "expires_at": in_seconds(4) }));
    let jwt = provider.signer.token(json!({ "exp": now() + 4 }));
    let read = |token: &str| provider.acme.feed(token, "/users").header("prefer", "stream");
    let mut lasting = read(&kept).open();
    let ending = [(&revoked, 401), (&narrowed, 404), (&expiring, 401), (&jwt, 401)];
    let streams = ending.map(|(token, _)| read(token).open());

    provider.sessions.lock().remove(&format!("Bearer {revoked}"));
    let narrow = json!({ "tenant": "acme", "collections": ["teams"] });
    provider.sessions.lock().insert(format!("Bearer {narrowed}"), narrow);
    for (mut stream, (token, status)) in streams.into_iter().zip(ending) {
        stream.wait_for_end();
        read(token).expect(status);
    }
    provider.acme.write(upserts(0..1, 0));
    assert_eq!(lasting.next_changes()[0]["object_id"], "0");
}

#[test]
fn the_url_takes_only_a_credential_that_expires_and_only_for_events() {
    let acme = Acme::embedded();
    let (_, expiring) = acme.key_with(json!({ "expires_at": in_seconds(600) }));
    let read = |token| acme.public(Method::GET, &format!("/feed/users?access_token={token}"));
    let events = |token| read(token).header("accept", "text/event-stream");
    events(&expiring).open();
    events(&acme.key).problem(401, "unauthorized", "expires");
    read(&expiring).problem(401, "unauthorized", "text/event-stream");
    events(&expiring).bearer_auth(&acme.key).problem(400, "invalid_request", "access_token");
    let on_behalf = "/admin/tenants/acme/feed/users?access_token=admin-secret";
    acme.private(Method::GET, on_behalf).header("accept", "text/event-stream").expect(401);
}

#[test]
#[ignore = "needs Chromium; use tests/run"]
fn an_event_source_reads_from_a_listed_page_and_its_token_reaches_no_log() {
    let page =
        || Mock::start(|_| Answer::ok("<title>app</title>").with("content-type", "text/html"));
    let (listed, other) = (page(), page());
    let provider = Provider::start(|serve| {
        serve.env("SCROLLGATE_CORS_ORIGINS", listed.url("/")).env("SCROLLGATE_LOG", "trace");
    });
    let Provider { acme, signer, .. } = &provider;
    let session = provider.session(json!({ "tenant": "acme", "expires_at": in_seconds(600) }));
    acme.write(upserts(0..1, 0));
    let browser = Browser::start();
    let listen = |page: &Mock, token: &str| {
        browser.open(&page.url("/"));
        let url = format!("{}/feed/users?access_token={token}", acme.public_url());
        let script = "window.ids = []; window.source = new EventSource(arguments[0]);
            source.onmessage = (event) => ids.push(JSON.parse(event.data).object_id ?? '|')";
        browser.run(script, json!([url]));
    };

    let jwt = signer.token(json!({}));
    listen(&listed, &jwt);
    browser.until("ids.join('').startsWith('0|')");
    acme.write(upserts(1..2, 0));
    browser.until("ids.join('').endsWith('1|')");
    let script =
        "return fetch(arguments[0], { headers: { Authorization: arguments[1], Prefer: 'wait=1' } })
        .then((page) => page.headers.has('link'))";
    let url = format!("{}/feed/users?limit=1", acme.public_url());
    assert_eq!(browser.run(script, json!([url, format!("Bearer {jwt}")])), true);

    listen(&other, &session);
    browser.until("source.readyState === EventSource.CLOSED && ids.length === 0");
    wait_until("the question", || !provider.forward.received().is_empty());
    let log = acme.stop(Signal::SIGTERM).stderr;
    assert!(!log.contains(&jwt) && !log.contains(&session));
}

#[test]
fn history_from_can_come_with_a_jwt_or_from_the_forward_endpoint() {
    let provider = Provider::start(|_| {});
    (0..2).for_each(|round| _ = provider.acme.write(upserts(0..1, round)));
    let lines = |token: String| provider.acme.feed(&token, "/users").expect(200).lines().len();
    assert_eq!(lines(provider.signer.token(json!({}))), 3);
    for from in [json!(in_seconds(60)), json!(now() + 60)] {
        assert_eq!(lines(provider.signer.token(json!({ "history_from": from }))), 2);
    }
    assert_eq!(
        lines(provider.session(json!({ "tenant": "acme", "history_from": in_seconds(60) }))),
        2
    );
}
