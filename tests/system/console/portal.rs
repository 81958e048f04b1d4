//! The tenant portal's page.

use std::{os::unix::fs::symlink, path::Path, process::Command};

use reqwest::Method;
use scrollgate_harness::{
    Browser, Call, Mock, MockResponse, Process, assert_mentions, repository, scrollgate,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{MARKUP, Site, User};
use crate::{acme::upserts, auth_fixture::in_seconds};

in_both_browsers!(a_tenant_can_do_every_task_in_another_sites_frame);

fn create_link(site: &Site, tenant: &str, settings: &Value) -> String {
    let request = site.admin(Method::POST, &format!("/tenants/{tenant}/portal")).json(settings);
    request.expect(201).json()["url"].as_str().unwrap().into()
}

/// Makes `app` serve a page that embeds `link`, and opens it under another host name than the portal's.
fn open_in_frame(browser: &Browser, app: &Mock, link: &str) {
    let page = format!("<iframe src='{link}' width=1200 height=800></iframe>");
    app.set_handler(move |_| MockResponse::ok(&page).with_header("content-type", "text/html"));
    browser.open(&app.url("/").replace("127.0.0.1", "localhost"));
    browser.enter_frame("//iframe");
}

fn a_tenant_can_do_every_task_in_another_sites_frame(browser: &Browser) {
    let app = Mock::always(404);
    // Yellow is unreadable on white, and so is white on it.
    let site = Site::start(&format!(
        "[portal]\nname = '{MARKUP}'\ncolor = '#ff0'\nframe_origins = ['http://localhost:{}']\n\
         logo = 'data:image/svg+xml,<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"9\" height=\"9\"/>'",
        app.address.port()
    ));
    site.put_collection("users", json!({ "schema": { "description": "A person" } }));
    site.put_collection("hidden", json!({}));
    site.write(upserts(0..3, 0));
    let link = create_link(&site, "acme", &json!({ "collections": ["users"] }));
    open_in_frame(browser, &app, &link);

    browser.see(MARKUP);
    browser.wait_for("document.querySelector('.brand img').naturalWidth === 9");
    browser.see_row(&["users", "ready", "3"]);
    browser.see_no("hidden");
    assert_colours_are_readable(browser);
    read_a_collection(browser, &site);
    let key = create_a_key_with_the_keyboard(browser, &site);
    check_a_consumer(browser, &site, &key);
    add_and_remove_an_endpoint(browser);

    let urls = "[location.href, ...performance.getEntriesByType('resource').map((it) => it.name)]";
    assert!(!browser.evaluate(urls).to_string().contains("sgk_"));
    browser.run_script("window.isOld = true; location.reload()", json!([]));
    browser.wait_for("!window.isOld");
    browser.choose("Keys");
    browser.click("//tr[td='warehouse']//button");
    browser.choose("Revoke the key");
    browser.see_no("warehouse");
    site.feed(&key, "/users").expect(401);

    use_a_phone(browser, &link);
    follow_other_links(browser, &site);
}

/// Computes WCAG's contrast ratio from the colours that the browser draws, in both themes.
fn assert_colours_are_readable(browser: &Browser) {
    let script = "
        const luminance = (color) => color.match(/[\\d.]+/g).slice(0, 3)
            .map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4)
            .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
        return ['dark', 'light'].flatMap((theme) => ['.primary', 'nav [aria-current]'].map((selector) => {
            document.documentElement.dataset.theme = theme;
            const { color, backgroundColor } = getComputedStyle(document.querySelector(selector));
            const ratio = luminance(color) / luminance(backgroundColor);
            return Math.max(ratio, 1 / ratio) >= 4.45 && backgroundColor;
        }))";
    let yellow = "rgb(255, 255, 0)";
    let backgrounds = json!([yellow, "rgb(32, 37, 46)", yellow, "rgb(241, 243, 246)"]);
    assert_eq!(browser.run_script(script, json!([])), backgrounds);
}

fn read_a_collection(browser: &Browser, site: &Site) {
    browser.choose("users");
    browser.see("A person");
    browser.see("Waiting for the next change");
    site.post("", r#"{"version":77,"object":{"id":"u","n":820982911946154508}}"#).expect(200);
    browser.see_row(&["4", "", "upsert", "u", r#"{"id":"u","n":820982911946154508}"#]);
    browser.fill("Object id", "u\n");
    browser.wait_for(
        "/Version\\s+77[^]*820982911946154508/.test(document.querySelector('.result').innerText)",
    );
}

fn create_a_key_with_the_keyboard(browser: &Browser, site: &Site) -> String {
    browser.choose("Keys");
    browser.see("no keys yet");
    // The page's heading has the focus, and the button is next.
    browser.press("\t\nwarehouse\n");
    let key = browser.secret(1);
    site.feed(&key, "/hidden").expect(404);
    browser.choose("Copy");
    browser.see("Copied");
    key
}

fn check_a_consumer(browser: &Browser, site: &Site, key: &str) {
    let checkpoint = site.feed(key, "/users").expect(200).lines().pop().unwrap();
    let [cursor, count, checksum] = ["cursor", "count", "checksum"].map(|name| &checkpoint[name]);
    let report = json!({ "cursor": cursor, "count": count, "checksum": checksum });
    site.public(Method::POST, "/feed/users/report").bearer_auth(key).json(&report).expect(204);
    site.write(upserts(0..2, 1));
    browser.choose("Consumers");
    browser.see_row(&["warehouse", "users", "20", "2 changes", "verified"]);
}

fn add_and_remove_an_endpoint(browser: &Browser) {
    let receiver = Mock::always(204);
    browser.choose("Hint endpoints");
    browser.choose("Add an endpoint");
    browser.fill("URL", &format!("{}\n", receiver.url("/")));
    browser.see_row(&[&receiver.url("/"), "users", "active", "20", "HTTP 204"]);
    browser.choose("Remove");
    browser.choose("Remove the endpoint");
    browser.see("no endpoints");
}

fn use_a_phone(browser: &Browser, link: &str) {
    browser.open(link);
    browser.use_phone_width();
    for page in ["Collections", "users", "Consumers", "Keys", "Hint endpoints", "Connect"] {
        browser.choose(page);
        browser.wait_for(&format!("document.querySelector('h1').textContent === '{page}'"));
        browser.assert_readable();
    }
    browser.reload();
    browser.see("Read a feed");
}

/// A link that differs only in its fragment does not load the page again.
fn follow_other_links(browser: &Browser, site: &Site) {
    browser.open(&create_link(site, "globex", &json!({})));
    browser.see("globex");
    browser.see_row(&["users", "ready", "0"]);
    browser.open(&create_link(site, "globex", &json!({ "expires_at": in_seconds(4) })));
    browser.see("This link has expired");
    browser.see_no("globex");
}

#[test]
#[ignore = "needs Chromium, nginx, Python and Node; use tests/run"]
fn every_snippet_runs_as_it_is_copied() {
    let site = Site::start("");
    site.write(upserts(0..3, 0));
    site.put_collection("teams", json!({}));
    let browser = Browser::start();
    browser.open(&create_link(&site, "acme", &json!({})));
    browser.choose("Connect");
    browser.click("//option[.='users']");
    browser.see("/feed/users");
    browser.choose("Create a key");
    browser.choose("Create");
    let export = browser.secret(1);
    let key = export.strip_prefix("export SCROLLGATE_KEY=").unwrap();

    let directory = TempDir::new().unwrap();
    let install = |target: &Path, name: &str| {
        let link = directory.path().join(name);
        std::fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(target, link).unwrap();
    };
    install(scrollgate().get_program().as_ref(), "bin/scrollgate");
    install(&repository().join("clients/python/src/scrollgate"), "scrollgate");
    install(&repository().join("clients/typescript"), "node_modules/scrollgate");
    let path = format!("bin:{}", std::env::var("PATH").unwrap());
    let listen = "window.addEventListener('copy', (event) => window.copied = event.clipboardData.getData('text/plain'))";
    browser.run_script(listen, json!([]));
    for (name, interpreter, expected) in [
        ("curl", &["sh", "-c"][..], r#""operation":"checkpoint","count":3"#),
        ("mirror", &["sh", "-c"], "verified 3 objects"),
        ("Python", &["python3", "-B", "-c"], "3 objects, verified"),
        ("TypeScript", &["node", "--input-type=module", "--eval"], "3 objects, verified"),
    ] {
        browser.choose(&format!("Copy {name}"));
        let mut command = Command::new(interpreter[0]);
        command.args(&interpreter[1..]).arg(browser.evaluate("copied").as_str().unwrap());
        command.current_dir(&directory).env("SCROLLGATE_KEY", key).env("PATH", &path);
        assert_mentions(&Process::run(&mut command).success(), expected);
    }
}
