//! The shim as the docs configure it for GitHub, and the other signature schemes.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use data_encoding::{BASE64, HEXLOWER};
use openssl::{hash::MessageDigest, pkey::PKey, sign::Signer};
use reqwest::Method;
use scrollgate_harness::{Answer, Call, Mock, Node, Replica, wait_until};
use serde_json::json;

use super::{configure, documented, status};

pub fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    Signer::new(MessageDigest::sha256(), &PKey::hmac(key).unwrap())
        .unwrap()
        .sign_oneshot_to_vec(text.as_bytes())
        .unwrap()
}

pub fn start(api: &Mock, scheme: &str, secret: &str) -> Node {
    let config = documented("shim.md", "github")
        .replace("https://api.github.com", &api.url(""))
        .replace("1.3", "20");
    let config = config.replace("signature = \"github\"", &format!("signature = '{scheme}'"));
    Node::start(|serve| {
        configure(
            serve.env("GITHUB_TOKEN", "t").env("GITHUB_WEBHOOK_SECRET", secret),
            &format!("[collections.issues]{config}"),
        )
    })
    .ready()
}

fn event(number: u64) -> String {
    json!({ "repository": { "full_name": "example/app" }, "issue": { "number": number } })
        .to_string()
}

#[test]
fn issues_are_listed_by_link_and_only_what_is_gone_is_deleted() {
    const LARGE: u64 = 9_007_199_254_740_993;
    let (issue, requests) = (
        |number: u64| json!({ "number": number, "title": "t", "user": "private" }),
        AtomicU32::new(0),
    );
    let api = Mock::start(move |request| {
        match (requests.fetch_add(1, Relaxed), &*request.uri.to_string()) {
            (0, _) => Answer::status(403).with("retry-after", "1.0"),
            (_, "/repos/example/app/issues?state=all&per_page=100") => {
                Answer::ok(json!([issue(1), issue(2)]))
                    .with("link", r#"</last>; rel="last", </second?a=b,c>; rel="next""#)
            }
            (_, "/second?a=b,c") => Answer::ok(json!([issue(3)])),
            (_, "/repos/example/app/issues/1") => Answer::status(410),
            (_, "/repos/example/app/issues/9007199254740993") => Answer::ok(issue(LARGE)),
            _ => Answer::status(404),
        }
    });
    let node = start(&api, "github", "secret");
    let key = node.new_key("example%2Fapp");
    let has = |ids: &[&str]| {
        node.feed(&key, "/issues").reply().status == 200
            && Replica::of(&node, &key, "issues").objects.keys().eq(ids)
    };
    api.request(0);
    wait_until("the first sweep", || has(&["1", "2", "3"]));
    assert_eq!(
        Replica::of(&node, &key, "issues").objects["1"],
        json!({ "number": 1, "title": "t" })
    );
    let gaps: Vec<_> = api.received().windows(2).map(|pair| pair[1].at - pair[0].at).collect();
    assert!(gaps[0] >= Duration::from_secs(1), "{gaps:?}");

    let send = |number| {
        let signature = format!("sha256={}", HEXLOWER.encode(&hmac(b"secret", &event(number))));
        let request = node.public(Method::POST, "/sources/github").body(event(number));
        request
            .header("x-github-event", "issues")
            .header("x-hub-signature-256", signature)
            .expect(200);
    };
    [2, 1].into_iter().for_each(send);
    wait_until("the delete", || has(&["2", "3"]));
    status(&node, |it| it["last_error"] == "fetching the issue 2 of example/app: it answered 404");
    send(LARGE);
    wait_until("the large id", || {
        node.feed(&key, "/issues").reply().text().contains(&format!(r#""object_id":"{LARGE}""#))
    });
}

#[test]
fn a_next_page_on_another_host_is_not_sent_the_key() {
    let elsewhere = Mock::always(200);
    let link = format!(r#"<{}>; rel="next""#, elsewhere.url("/"));
    let api = Mock::start(move |_| Answer::ok("[]").with("link", &link));
    status(&start(&api, "github", "secret"), |it| {
        it["last_error"].as_str().is_some_and(|it| it.contains("another host"))
    });
    assert!(elsewhere.received().is_empty());
}

#[test]
fn standard_webhooks_decodes_its_secret_and_shopify_does_not() {
    let (api, body, secret) = (Mock::start(|_| Answer::ok("[]")), event(1), "whsec_c2VjcmV0");
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for (scheme, header, prefix, signed, right, wrong) in [
        (
            "standard_webhooks",
            "webhook-signature",
            "v1,AAAA v1,",
            format!("m.{time}.{body}"),
            "secret",
            secret,
        ),
        ("shopify", "x-shopify-hmac-sha256", "", body.clone(), secret, "secret"),
    ] {
        let node = start(&api, scheme, secret);
        let post = || {
            node.public(Method::POST, "/sources/github")
                .header("webhook-id", "m")
                .header("webhook-timestamp", time)
        };
        for (key, status) in [(right, 200), (wrong, 401)] {
            post()
                .header(
                    header,
                    format!("{prefix}{}", BASE64.encode(&hmac(key.as_bytes(), &signed))),
                )
                .body(body.clone())
                .expect(status);
        }
        post().problem(401, "unauthorized", "missing");
    }
}
