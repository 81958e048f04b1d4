//! What the console shows while parts of a deployment are down, and how it recovers.

use reqwest::Method;
use scrollgate_harness::{Browser, Call, Signal};
use serde_json::json;

use super::{Site, User};
use crate::{acme::upserts, moves::start_awaiting, shards::ShardedDeployment};

const STALE: &str = "Some data on this page is stale";

in_both_browsers!(the_console_reports_an_outage_and_recovers);

fn the_console_reports_an_outage_and_recovers(browser: &Browser) {
    let site = Site::start("");
    browser.sign_in(&site.console_url("tenant?tenant=acme"));
    browser.see("Waiting for the next change");

    // The write goes to another port, so that the page cannot have reconnected before it.
    let address = site.private_url().replace("http://", "");
    site.stop(Signal::SIGKILL);
    browser.see(STALE);
    browser.see("reconnecting");
    site.reconfigure(|serve| _ = serve.env("SCROLLGATE_PRIVATE_LISTEN", "127.0.0.1:0"));
    site.resume();
    site.write_until_decided(&json!({ "object": { "id": "missed" } }));
    site.reconfigure(|serve| _ = serve.env("SCROLLGATE_PRIVATE_LISTEN", &address));
    site.restart();
    browser.see_row(&["1", "", "upsert", "missed"]);
    browser.see_no(STALE);

    // An expired cursor cannot be resumed, and the tail must say so.
    site.admin(Method::DELETE, "/tenants/acme/feed/users").expect(202);
    browser.see("Changes may be missing");

    site.stop(Signal::SIGKILL);
    browser.choose("Overview");
    browser.see("cannot be reached");
    site.resume();
    browser.see("No damage");
    browser.see_no("cannot be reached");

    site.signal(Signal::SIGSTOP);
    browser.see(&format!("{STALE}. The server is not answering"));
    browser.wait_for("document.querySelector('.figure .good').closest('.stale')");
    site.signal(Signal::SIGCONT);
    browser.see_no(STALE);

    site.reconfigure(|serve| _ = serve.env("SCROLLGATE_ADMIN_TOKEN", "a-new-secret"));
    site.restart();
    browser.see("The server no longer accepts your token");
    browser.fill("Token", "a-new-secret\n");
    browser.see("No damage");
}

/// A browser has six connections to a server, so the seventh tail would wait if each tail held one.
#[test]
#[ignore = "needs Chromium and nginx; use tests/run"]
fn seven_live_tails_work_at_once() {
    let site = Site::start("");
    let browser = Browser::start();
    let url = site.console_url("tenant?tenant=acme");
    browser.sign_in(&url);
    // A window that a page opens has a copy of its token, and stays visible.
    let open = "window.others = [1, 2, 3, 4, 5, 6].map(() => open(arguments[0], '', 'popup'))";
    browser.run_script(&format!("{open}; return null"), json!([url]));
    let all_show = |text: &str| {
        browser.wait_for(&format!(
            "[window, ...others].every((it) => it.document.body?.innerText.includes('{text}'))"
        ))
    };
    all_show("Waiting for the next change");
    site.write(json!({ "object": { "id": "for everyone" } }));
    all_show("for everyone");
}

#[test]
#[ignore = "needs Kafka and Chromium; use tests/run"]
fn the_overview_shows_stopped_workers_the_backlog_and_a_missing_shard() {
    let ShardedDeployment { worker, gateways: [up, down], .. } = &ShardedDeployment::start();
    // One of the two gateways has to forward a tenant whose name is special in a path.
    for gateway in [up, down] {
        gateway
            .admin(Method::GET, "/tenant/feed/users")
            .header("scrollgate-tenant", "..")
            .expect(200);
    }
    let browser = Browser::start();
    browser.sign_in(&(up.private_url() + "/console"));
    browser.wait_for("/Caught up\\s+Workers\\s+1\\s+Backlog\\s+0 /.test(document.body.innerText)");

    // The only worker has no standby.
    browser.wait_for("/verified\\s+none/.test(document.body.innerText)");

    worker.stop(Signal::SIGTERM);
    browser.see("No ingest worker is running");
    browser.see_no("Caught up");
    // The tenant `abc` is in lane 3, which the other shard holds.
    for id in 0..2 {
        let write = up.admin(Method::POST, "/ingest?tenant=abc&collection=users");
        write.header("prefer", "respond-async").json(&upserts(id..id + 1, 1)).expect(202);
    }
    browser.see("2 batches");
    browser.see_row(&["3", "4", "2"]);
    worker.resume();
    browser.see("0 batches");
    browser.see_no("No ingest worker");

    down.signal(Signal::SIGSTOP);
    browser.see("Shard 1 is not answering");
    browser.see_row(&["3", "unknown", "unknown", "shard 1 missing", "unknown"]);
    browser.see_no("No damage");
    down.signal(Signal::SIGCONT);
    browser.see("No damage");
}

#[test]
#[ignore = "needs Chromium; use tests/run"]
fn the_overview_shows_a_pending_import_and_the_last_backup() {
    let node = start_awaiting("1", |serve| _ = serve.arg("--backup-max-age=30h"));
    let browser = Browser::start();
    browser.sign_in(&(node.private_url() + "/console"));
    browser.see("Waiting for an import");
    browser.wait_for("/Last backup\\s+None/.test(document.body.innerText)");

    node.admin(Method::POST, "/restore").json(&json!({ "step": "release" })).expect(200);
    browser.see_no("Waiting for an import");
    // A time in the future counts as now.
    for (time, tone) in [("2020-01-01T00:00:00Z", "late"), ("2200-01-01T00:00:00Z", "neutral")] {
        node.admin(Method::POST, "/backup/saved").json(&json!({ "time": time })).expect(204);
        browser.wait_for(&format!(
            "[...document.querySelectorAll('.figure .{tone}')].some((it) => it.textContent.endsWith(' ago'))"
        ));
    }
}
