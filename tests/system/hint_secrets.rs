//! Hint endpoints that are added with a secret of the caller's own.

use std::process::Command;

use data_encoding::BASE64;
use reqwest::Method;
use scrollgate_harness::{Call, Mock, MockRequest, Node, Process, ProcessOutput};
use serde_json::{Value, json};

use crate::acme::Acme;

fn start_with_debug_log() -> Acme {
    let settings =
        [("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"), ("SCROLLGATE_LOG", "debug")];
    Acme::on(Node::start(|serve| _ = serve.envs(settings)).ready())
}

/// Returns the base64 of a key of this size. It contains both `+` and `/`.
fn base64_key(bytes: usize) -> String {
    let key = [0xfb, 0xff].into_iter().chain(bytes as u8..).take(bytes);
    BASE64.encode(&Vec::from_iter(key))
}

fn verify_with_reference_library(secret: &str, hint: &MockRequest) -> ProcessOutput {
    let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
    let headers: Value = names.iter().map(|&name| (name, hint.header(name))).collect();
    let script = format!(
        "from standardwebhooks import Webhook\n\
         Webhook({secret:?}).verify('', {headers}, json_parse=False)"
    );
    Process::run(Command::new("python3").args(["-c", &script]))
}

#[test]
#[ignore = "needs Python packages; use tests/run"]
fn a_tenant_a_partner_and_the_provider_can_choose_the_secret() {
    let acme = start_with_debug_log();
    let partner = acme.admin(Method::POST, "/keys").json(&json!({ "tenants": ["acme"] }));
    let partner = partner.expect(201).json()["key"].take();
    let public = |method, key: &str| acme.public(method, "/hints").bearer_auth(key);
    let as_tenant = |method| public(method, &acme.key);
    let as_partner = |method| public(method, partner.as_str().unwrap());
    let as_partner_for_one = |method| as_partner(method).header("scrollgate-tenant", "acme");
    let as_provider = |method| acme.admin(method, "/tenants/acme/hints");
    let callers: [(&dyn Fn(Method) -> _, _); 4] =
        [(&as_tenant, 24), (&as_partner, 32), (&as_partner_for_one, 49), (&as_provider, 64)];
    for (request, bytes) in callers {
        let (receiver, key) = (Mock::always(204), base64_key(bytes));
        let secret = format!("whsec_{key}");
        let endpoint = json!({ "url": receiver.url("/"), "secret": secret });
        let added = request(Method::POST).json(&endpoint).expect(201).json();
        assert_eq!(added["secret"], secret);

        let hint = receiver.request(0);
        verify_with_reference_library(&secret, &hint).success();
        verify_with_reference_library("whsec_AAAA", &hint).failure("No matching signature");

        let list = request(Method::GET).expect(200);
        assert!(list.text().contains(added["id"].as_str().unwrap()));
        let events = acme.admin(Method::GET, "/events").expect(200);
        for text in [list.text(), events.text(), &acme.log()] {
            assert!(!text.contains(&key), "{text}");
        }
    }
}

#[test]
fn a_secret_in_another_format_is_refused_without_being_repeated() {
    let acme = start_with_debug_log();
    let receiver = Mock::always(204);
    let key = base64_key(32);
    for secret in [
        String::new(),
        "whsec_".into(),
        key.clone(),
        format!("whsk_{key}"),
        format!("whsec_whsec_{key}"),
        format!("whsec_{}", base64_key(23)),
        format!("whsec_{}", base64_key(65)),
        format!("whsec_{key}\n"),
        format!("whsec_{key}AAAA"),
        format!("whsec_{}", key.trim_end_matches('=')),
        format!("whsec_{}", key.replace('+', "-").replace('/', "_")),
    ] {
        let endpoint = json!({ "url": receiver.url("/"), "secret": secret });
        let request = acme.public(Method::POST, "/hints").bearer_auth(&acme.key).json(&endpoint);
        let refusal = request.expect_problem(400, "invalid_request", "24 to 64 random bytes");
        assert!(!refusal.text().contains(&key[4..20]));
    }
    assert!(!acme.log().contains(&key[4..20]));
    let list = acme.admin(Method::GET, "/tenants/acme/hints").expect(200);
    assert_eq!(list.json()["hints"], json!([]));
}
