//! An operator's ordinary tasks in the console.

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Browser, Call, Mock, MockResponse, assert_mentions};
use serde_json::json;

use super::{MARKUP, SUPPORT_TOKEN, Site, User, control};
use crate::acme::upserts;

in_both_browsers!(an_operator_can_do_every_task_behind_a_path_prefix);

/// The steps share one browser, because starting it takes longer than any of them.
fn an_operator_can_do_every_task_behind_a_path_prefix(browser: &Browser) {
    let site = Site::start("");
    site.put_collection("teams", json!({ "schema": { "type": "object" }, "schema_mode": "warn" }));
    let projection = json!({ "include": ["/id"] });
    site.admin(Method::PUT, "/collections/users/projections/basic").json(&projection).expect(200);

    sign_in_at_any_of_the_addresses(browser, &site);
    watch_the_overview(browser, &site);
    open_tenants_with_unusual_names(browser, &site);
    read_objects_exactly(browser, &site);
    manage_keys(browser, &site);
    manage_hint_endpoints(browser, &site);
    manage_partner_keys(browser, &site);
    follow_rejects_consumers_and_events(browser, &site);
    let outside_prefix = "performance.getEntriesByType('resource').map((it) => it.name)
        .filter((url) => !url.startsWith(origin + '/private/'))";
    assert_eq!(browser.evaluate(outside_prefix), json!([]));
    open_a_tenants_portal(browser, &site);
    use_a_phone(browser, &site);
    read_as_support(browser, &site);
}

fn sign_in_at_any_of_the_addresses(browser: &Browser, site: &Site) {
    for path in ["/private/", "/private/console/"] {
        browser.open(&format!("{}{path}", site.nginx.url));
        browser.see("Sign in to the console");
    }
    for wrong in ["wrong", "wrong–token"] {
        browser.fill("Token", wrong);
        browser.see_no("not valid");
        browser.choose("Sign in");
        browser.see("This token is not valid");
    }
    browser.fill("Token", &format!("{ADMIN_TOKEN}\n"));
}

fn watch_the_overview(browser: &Browser, site: &Site) {
    for text in ["No damage", "Caught up", "0 batches", "verified"] {
        browser.see(text);
    }
    browser.see_row(&["teams", "id", "1h", "forever", "warn", "none"]);
    browser.see_row(&["users", "id", "1h", "forever", "none", "basic"]);
    browser.wait_for("document.querySelector('polyline.written')?.points.length");
    site.write(upserts(0..1_234, 0));
    browser.wait_for(
        "Array.from(document.querySelector('polyline.written').points).some((point) => point.y === 0)",
    );
}

fn open_tenants_with_unusual_names(browser: &Browser, site: &Site) {
    for (number, tenant) in [".", "..", &format!("a/../?#{MARKUP}")].into_iter().enumerate() {
        let change = json!({ "tenant": tenant, "object": { "id": MARKUP, "number": number } });
        site.ingest("collection=users", change.to_string()).expect(200);
        browser.choose("Tenants");
        browser.choose(tenant);
        browser.fill("Object id", &format!("{MARKUP}\n"));
        let shown = browser.wait_for("document.querySelector('.result .json')?.textContent");
        assert_eq!(shown, change["object"].to_string());
        assert_eq!(browser.evaluate("document.querySelectorAll('main img').length"), 0);
    }
}

fn read_objects_exactly(browser: &Browser, site: &Site) {
    browser.open(&site.console_url("tenant?tenant=acme&collection=users"));
    browser.see("Waiting for the next change");
    let (id, version) = ("a  \u{202e}bc", "18446744073709551615");
    let object = format!(r#"{{"id":"{id}","2":10.50,"1":820982911946154508,"s":"x   y}},"}}"#);
    let meta = r#"{"a":1,"object":{"not":"the object"}}"#;
    let family = "👨‍👩‍👧";
    let changes = [
        format!(r#"{{"version":{version},"meta":{meta},"object":{object}}}"#),
        format!(r#"{{"meta":{meta},"operation":"delete","object_id":"0"}}"#),
        format!(r#"{{"object":{{"id":"long","s":"{}"}}}}"#, family.repeat(100)),
    ];
    site.post("", changes.join("\n")).expect(200);

    browser.see_row(&["1235", "", "upsert", id, &object, meta]);
    browser.see("x   y");
    browser.see(&format!("{family}…"));
    let cell = |sequence, column| {
        format!(
            "[...document.querySelectorAll('tr')].find((row) => row.cells[0].textContent === '{sequence}').cells[{column}]"
        )
    };
    assert_eq!(browser.evaluate(&format!("{}.textContent", cell(1236, 4))), "");
    // The override must not reverse the `bc` that follows it.
    let edges = format!(
        "[0, 1].map((index) => {{
            const [range, text] = [new Range(), {}.querySelector('code').lastChild];
            range.setStart(text, index);
            range.setEnd(text, index + 1);
            return range.getBoundingClientRect().left;
        }})",
        cell(1235, 3)
    );
    let edges = browser.evaluate(&edges);
    assert!(edges[0].as_f64() < edges[1].as_f64(), "{edges}");

    browser.fill("Object id", &format!("{id}\n"));
    browser.see(version);
    let blocks = "[...document.querySelectorAll('.result .json')].map((it) => it.textContent)";
    assert_eq!(browser.evaluate(blocks), json!([object, meta]));
}

fn manage_keys(browser: &Browser, site: &Site) {
    let (old_id, old_key) = site.create_key(json!({ "label": "W".repeat(256) }));
    let keys = || site.admin(Method::GET, "/tenants/acme/keys").expect(200).json()["keys"].take();
    browser.choose("Create a key");
    browser.fill("Label", MARKUP);
    browser.click("//option[.='basic']");
    browser.double_click(&control("Create"));
    let key = browser.secret(1);
    assert_eq!(
        site.feed(&key, "/users/objects?id=1").expect(200).lines()[0]["object"],
        json!({ "id": 1 })
    );

    browser.choose(&format!("Revoke the key {old_id}"));
    browser.choose("Revoke the key");
    browser.see_no(&old_id);
    site.feed(&old_key, "/users").expect(401);
    assert_eq!(browser.secret(1), key);
    // The fixture's key, and one new key.
    assert_eq!(keys().as_array().unwrap().len(), 2);
    browser.see_row(&[MARKUP, "key_", "all collections projection basic"]);
    browser.choose("Dismiss");
}

fn manage_hint_endpoints(browser: &Browser, site: &Site) {
    let receiver = Mock::always(204);
    let url = receiver.url("/hint");
    browser.choose("Add an endpoint");
    browser.fill("URL", &url);
    browser.fill("Signing secret", "x\n");
    browser.wait_for("document.querySelector('dialog .notice')?.innerText.includes('whsec_')");
    browser.press("\u{e003}"); // Backspace
    browser.wait_for("!document.querySelector('dialog .notice')");
    browser.choose("Add");
    assert_mentions(&browser.secret(1), "whsec_");
    browser.see_row(&[&url, "all collections", "active", "20", "HTTP 204"]);

    receiver.set_handler(|_| MockResponse::status(410));
    site.write(upserts(1..2, 1));
    browser.see_row(&[&url, "all collections", "disabled"]);
    browser.choose("Remove");
    browser.choose("Remove the endpoint");
    browser.see("no endpoints");
    assert_eq!(
        site.admin(Method::GET, "/tenants/acme/hints").expect(200).json()["hints"],
        json!([])
    );
}

fn manage_partner_keys(browser: &Browser, site: &Site) {
    browser.choose("Partners");
    browser.choose("Create a key");
    browser.fill("Tenants", "acme\n..");
    browser.choose("All collections");
    browser.choose("Create");
    browser.see("Choose at least one collection");
    browser.choose("teams");
    browser.choose("Create");
    let key = browser.secret(1);
    browser.see_row(&["no label", "key_", ".., acme", "teams"]);
    let read = |path| site.feed(&key, path).header("scrollgate-tenant", "..").reply().status;
    assert_eq!([read("/teams"), read("/users")], [200, 404]);
    browser.choose("Revoke");
    browser.choose("Revoke the key");
    browser.see("no partner keys");
    assert_eq!(read("/teams"), 401);
}

/// Each page is open before the data that it must show exists.
fn follow_rejects_consumers_and_events(browser: &Browser, site: &Site) {
    browser.choose("Rejects");
    browser.see("Nothing was rejected");
    site.write(json!({ "version": 1, "object": { "id": "v" } }));
    site.post("", json!({ "object": { "id": "v" } }).to_string()).expect(409);
    browser.see_row(&["20", "acme", "users", "v", "", "version_mismatch"]);

    browser.choose("Consumers");
    browser.see("No consumer matches");
    let end = site.users("?cursor=now").expect(200).lines().remove(0);
    let report = json!({ "cursor": end["cursor"], "count": 0, "checksum": end["checksum"] });
    site.public(Method::POST, "/feed/users/report")
        .bearer_auth(&site.key)
        .json(&report)
        .expect(204);
    site.write(upserts(0..3, 2));
    browser.see_row(&["acme", "key_", "users", "20", "3 changes", "wrong"]);
    browser.click("//option[.='verified']");
    browser.choose("Filter");
    browser.see("No consumer matches");

    browser.choose("Events");
    browser.see_row(&["20", "admin", "hint.remove", "acme"]);
}

fn open_a_tenants_portal(browser: &Browser, site: &Site) {
    browser.open(&site.console_url("tenant?tenant=.."));
    browser.choose("Create a portal link");
    browser.choose("Create");
    let link = browser.secret(1);
    assert_eq!(browser.evaluate("document.querySelector('.secret a').href"), link);
    browser.open(&link);
    browser.see_row(&["users", "ready", "1"]);
}

fn use_a_phone(browser: &Browser, site: &Site) {
    site.create_key(json!({ "label": "W".repeat(256) }));
    browser.open(&site.console_url("tenant?tenant=acme"));
    browser.see("WWW");
    browser.assert_readable();
    browser.use_phone_width();
    browser.assert_readable();
    for page in ["Overview", "Tenants", "Consumers", "Rejects", "Events"] {
        browser.choose(page);
        browser.wait_for(&format!("document.querySelector('h1').textContent === '{page}'"));
        browser.assert_readable();
    }
}

fn read_as_support(browser: &Browser, site: &Site) {
    browser.choose("Sign out");
    assert_eq!(browser.evaluate("sessionStorage.length"), 0);
    browser.fill("Token", &format!("{SUPPORT_TOKEN}\n"));
    browser.see("helpdesk read-only");
    let buttons = "[...document.querySelectorAll('main button')].map((it) => it.textContent)";
    for (page, text, expected) in [
        ("overview", "No damage", json!([])),
        ("partners", "no partner keys", json!([])),
        ("tenant?tenant=acme", "Waiting for the next change", json!(["Pause", "Look up"])),
    ] {
        browser.open(&site.console_url(page));
        browser.see(text);
        browser.see_no("Loading…");
        assert_eq!(browser.evaluate(buttons), expected);
        assert_eq!(browser.evaluate("document.querySelector('.notice')"), json!(null));
    }
}
