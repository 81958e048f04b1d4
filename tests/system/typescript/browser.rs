//! The installed tarball in real browsers, reading from another origin.

use std::fs;

use reqwest::Method;
use scrollgate_harness::{Browser, Call, Mock, MockResponse, Node, wait_until};
use serde_json::json;

use super::package::Project;
use crate::{
    acme::Acme,
    loading_and_deletion::{empty_feed, finish_loading},
};

/// Follows a replica, and shows its state in `window.seen`. The first credential is refused.
const PAGE_SCRIPT: &str = r#"
    const [module, url, key] = arguments;
    const seen = (window.seen = {});
    window.controller = new AbortController();
    import(module).then(async ({ Client, stringifyJson }) => {
      const keys = ["sgk_expired", key];
      const onRetry = (error) => (seen.retried = [error.name, error.retryAfter > 0].join());
      const client = new Client(url, async () => keys.shift(), { tenant: "acme", onRetry });
      const replica = client.replica("users");
      await replica.sync();
      for await (const _ of replica.follow({ signal: controller.signal })) {
        seen.objects = stringifyJson([...replica.objects.values()]);
      }
    }).catch((error) => (seen.error = error.name));
"#;

#[test]
#[ignore = "needs Chromium, Firefox and Node packages; use tests/run"]
fn a_page_keeps_a_verified_replica_with_and_without_a_bundler() {
    let project = Project::install();
    project.bundle();
    let root = project.path("");
    let site = Mock::start(move |request| {
        match fs::read_to_string(root.join(request.uri.path().trim_start_matches('/'))) {
            Ok(script) => MockResponse::ok(script).with_header("content-type", "text/javascript"),
            Err(_) => MockResponse::ok("<!doctype html>").with_header("content-type", "text/html"),
        }
    });

    let cases: [(fn() -> Browser, _); 2] = [
        (Browser::start, "/node_modules/scrollgate/dist/esm/index.js"),
        (Browser::firefox, "/bundle.js"),
    ];
    for (start_browser, module) in cases {
        let browser = start_browser();
        let node = Node::start(|serve| _ = serve.env("SCROLLGATE_CORS_ORIGINS", site.url("")));
        let acme = Acme::on(node.ready());
        let write = |object: &str| acme.post("&format=objects", object.to_owned()).expect(200);
        let wait_for = |name: &str, value: &str| {
            browser.wait_for(&format!("seen.{name} === {} || seen.error", json!(value)));
            let seen = browser.run_script("return seen", json!([]));
            assert_eq!(seen[name], value, "{seen}");
        };

        // The page can read the status and `Retry-After` of an error.
        let first = r#"{"id":"é😀","n":820982911946154508,"a":[10.5]}"#;
        write(first);
        acme.put_collection("users", json!({ "loading": true }));
        browser.open(&site.url("/"));
        browser.run_script(PAGE_SCRIPT, json!([module, acme.public_url(), acme.key]));
        wait_for("retried", "FeedLoadingError,true");
        acme.put_collection("users", json!({ "loading": false }));
        wait_for("objects", &format!("[{first}]"));

        wait_until("the page's report", || {
            let consumers = acme.admin(Method::GET, "/consumers").reply();
            consumers.status == 200 && consumers.json()["consumers"][0]["copy"] == "verified"
        });

        write(r#"{"id":2}"#);
        wait_for("objects", &format!(r#"[{first},{{"id":2}}]"#));
        empty_feed(&acme);
        wait_until("the feed to be emptied", || acme.users("").reply().status == 503);
        write(r#"{"id":3}"#);
        finish_loading(&acme);
        wait_for("objects", r#"[{"id":3}]"#);

        browser.run_script("controller.abort()", json!([]));
        wait_for("error", "AbortError");
    }
}
