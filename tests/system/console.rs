//! The console, in Chromium.

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Browser, Call, Mock, Node};
use serde_json::json;

use crate::{
    acme::{Acme, upserts},
    proxy::nginx_before,
};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[track_caller]
fn sees(browser: &Browser, text: &str) {
    browser.until(&format!("document.body.innerText.includes({})", json!(text)));
}

fn submit(browser: &Browser, field: &str, text: &str) {
    browser.type_into(&format!("//input[@placeholder='{field}']"), &format!("{text}\n"));
}

#[test]
#[ignore = "needs Chromium and nginx; use tests/run"]
fn an_operator_can_see_and_do_everything_behind_a_path_prefix() {
    let node =
        Node::start(|serve| _ = serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"));
    let (acme, receiver) = (Acme::on(node.ready()), Mock::always(410));
    let (nginx, browser) = (nginx_before(&acme), Browser::start());
    browser.open(&format!("{}/private/console", nginx.url));
    submit(&browser, "Admin token", "wrong");
    sees(&browser, "admin token");
    submit(&browser, "Admin token", ADMIN_TOKEN);
    ["No damage", "Caught up", "verified", "users"].iter().for_each(|text| sees(&browser, text));
    browser.until("document.querySelector('polyline.good')?.points.length");
    acme.write(upserts(0..1_234, 0));
    sees(&browser, "1,234");
    browser.until(
        "[...document.querySelector('polyline.good').points].some((point) => point.y === 0)",
    );

    let tenant = format!("a?b#{MARKUP}");
    let write = |body: String| {
        acme.ingest("collection=users", format!(r#"{{"tenant":"{tenant}",{body}}}"#))
    };
    write(format!(r#""version":1,"object":{{"id":"{MARKUP}","n":820982911946154508}}"#))
        .expect(200);
    write(format!(r#""object":{{"id":"{MARKUP}"}}"#)).expect(409);
    let path = format!("/tenants/{}/hints", tenant.replace('#', "%23").replace('?', "%3F"));
    acme.admin(Method::POST, &path).json(&json!({ "url": receiver.url("/hint") })).expect(201);

    browser.click("//a[.='Tenants']");
    browser.click("//a[starts-with(., 'a?b')]");
    sees(&browser, "Waiting for the next change");
    sees(&browser, &receiver.url("/hint"));
    write(format!(r#""object":{{"id":2,"note":"{MARKUP}"}}"#)).expect(200);
    sees(&browser, &format!(r#"{{"id":2,"note":"{MARKUP}"}}"#));
    submit(&browser, "Object id", MARKUP);
    sees(&browser, r#""n":820982911946154508}"#);

    submit(&browser, "Label", MARKUP);
    let key = browser.until("document.querySelector('.secret code')?.textContent");
    let read = || acme.feed(key.as_str().unwrap(), "/users");
    assert_eq!(read().expect(200).lines().len(), 3);
    browser.click("//button[.='Revoke']");
    browser.accept_dialog();
    sees(&browser, "no keys");
    read().expect(401);
    assert_eq!(browser.until("[document.querySelectorAll('main img').length]"), json!([0]));

    browser.click("//a[.='Rejects →']");
    sees(&browser, "version_mismatch");
    let elsewhere = "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(origin + '/private/'))";
    assert_eq!(browser.until(elsewhere), json!([]));
    browser.click("//button[.='Sign out']");
    sees(&browser, "Sign in");
    assert_eq!(browser.until("[sessionStorage.length]"), json!([0]));
}
