//! Verifying the hints that a real node sends.

use reqwest::Method;
use scrollgate_harness::{Call, Mock, Node};
use serde_json::{Value, json};

use super::{Driver, Library};
use crate::acme::Acme;

/// The example of the Standard Webhooks specification. Its signature is right, but it is years old.
fn old_hint() -> Value {
    json!({
        "body": r#"{"test": 2432232314}"#,
        "secrets": [OTHER_SECRET],
        "headers": {
            "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
            "webhook-timestamp": "1614265330",
            "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
        },
    })
}

const OTHER_SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

/// Adds an endpoint, and returns the `verify_hint` command for its first hint.
fn first_hint(acme: &Acme, key: &str, mut endpoint: Value) -> Value {
    let receiver = Mock::always(204);
    endpoint["url"] = receiver.url("/hint").into();
    let request = acme.public(Method::POST, "/hints").bearer_auth(key).json(&endpoint);
    let secret = request.expect(201).json()["secret"].take();
    let hint = receiver.request(0);
    let headers = hint.headers.keys().map(|name| (name.as_str(), hint.header(name.as_str())));
    let body = str::from_utf8(&hint.body).unwrap();
    json!({ "body": body, "headers": Value::from_iter(headers), "secrets": [secret] })
}

pub fn only_a_signed_hint_verifies(library: Library) {
    let node =
        Node::start(|serve| _ = serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"));
    let acme = Acme::on(node.ready());
    let driver = Driver::start(library);
    let hint = first_hint(&acme, &acme.key, json!({}));
    let verified = json!({ "collections": ["users"], "tenant": null });
    assert_eq!(driver.call("verify_hint", hint.clone()), verified);

    let with = |pointer: &str, value: Value| {
        let mut changed = hint.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        changed
    };
    // During a rotation, there are two secrets or two signatures.
    let signature = hint["headers"]["webhook-signature"].as_str().unwrap();
    driver.call("verify_hint", with("/secrets", json!([OTHER_SECRET, hint["secrets"][0]])));
    let both = format!("v1,AAAA v2,other {signature}");
    driver.call("verify_hint", with("/headers/webhook-signature", both.into()));

    for invalid in [
        with("/secrets", json!([OTHER_SECRET])),
        with("/body", "{}".into()),
        with("/headers/webhook-id", "msg_other".into()),
        with("/headers/webhook-timestamp", "soon".into()),
        with("/headers/webhook-signature", "v1,not base64".into()),
        with("/headers/webhook-signature", signature.replace("v1,", "v2,").into()),
        with("/headers", json!({})),
        old_hint(),
    ] {
        driver.call_failing("verify_hint", invalid, "InvalidHintError");
    }

    let partner = acme.admin(Method::POST, "/keys").json(&json!({ "tenants": ["Müller 100%"] }));
    let partner = partner.expect(201).json();
    for endpoint in [json!({}), json!({ "body": "json" })] {
        let hint = first_hint(&acme, partner["key"].as_str().unwrap(), endpoint);
        assert_eq!(driver.call("verify_hint", hint)["tenant"], "Müller 100%");
    }
}
