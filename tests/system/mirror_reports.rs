//! The reports that the `client` crate, `mirror` and `relay` send after their checkpoints.

use std::{process::Command, time::Duration};

use reqwest::Method;
use scrollgate_client::{Digest, Feed, Report, Tally};
use scrollgate_harness::{
    Call, Database, Mock, MockResponse, Node, Process, Signal, TEST_TIMEOUT, checksum, scrollgate,
    wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::upserts,
    mirror_fixture::{MirrorFixture, start_following},
};

/// Waits until the consumers, each as `tenant/collection copy changes_behind`, are the expected ones.
#[track_caller]
fn wait_for_consumers(node: &Node, expected: &[&str]) {
    wait_until(&format!("{expected:?}"), || {
        let list = node.admin(Method::GET, "/consumers").reply().json();
        let found = list["consumers"].as_array().into_iter().flatten().map(|entry| {
            let [tenant, collection, copy] =
                ["tenant", "collection", "copy"].map(|field| entry[field].as_str().unwrap());
            format!("{tenant}/{collection} {copy} {}", entry["changes_behind"])
        });
        found.eq(expected.iter().copied())
    });
}

#[test]
fn a_reporter_limits_its_rate_but_sends_each_new_verdict_and_the_last_report() {
    let gateway = Mock::always(204);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _context = runtime.enter();
    let feed = Feed::new(&gateway.url("/feed/users"), "key").unwrap().for_tenant("a b");
    let reporter = feed.reporter();
    let tally = |count| Tally { count, checksum: Digest(10) };
    let record = |cursor, own| reporter.record(Report::of_feed(cursor, tally(own), tally(1)));
    record("first", 1);
    gateway.request(0);
    record("limited", 1);
    std::thread::sleep(Duration::from_millis(100));
    record("wrong", 2);
    gateway.request(1);
    record("last", 3);
    runtime.block_on(reporter.close());

    let requests = gateway.received();
    let bodies = requests.iter().map(|request| serde_json::from_slice(&request.body).unwrap());
    let checksum = format!("{:0>32}", "a");
    let expected = [("first", 1), ("wrong", 2), ("last", 3)].map(|(cursor, count)| {
        let expected = json!({ "count": 1, "checksum": checksum });
        json!({ "cursor": cursor, "count": count, "checksum": checksum, "expected": expected })
    });
    assert_eq!(bodies.collect::<Vec<Value>>(), expected);
    assert_eq!(requests[0].uri, "/feed/users/report");
    assert_eq!(requests[0].header("scrollgate-tenant"), "a%20b");
}

#[test]
fn a_mirror_reports_whether_its_copy_is_right() {
    for feed in ["users", "_all?collections=users"] {
        let fixture = MirrorFixture::new(Database::sqlite());
        let MirrorFixture { acme, database } = &fixture;
        acme.put_collection("teams", json!({}));
        let run = |arguments| Process::run(&mut fixture.command_for(feed, arguments));
        run("mirror").success();
        wait_for_consumers(acme, &["acme/users verified 0"]);
        database.query("DELETE FROM users WHERE id = '1'");
        run("mirror").failure("the feed's checkpoint has");
        wait_for_consumers(acme, &["acme/users wrong 0"]);
        run("mirror --rebuild").success();
        wait_for_consumers(acme, &["acme/users verified 0"]);
    }
}

#[test]
fn a_following_mirror_reports_a_foreign_write_before_it_exits() {
    let fixtures = [(); 2].map(|()| MirrorFixture::new(Database::sqlite()));
    let mirrors = fixtures.each_ref().map(MirrorFixture::follow);
    fixtures[0].database.query("DELETE FROM users WHERE id = '1'");
    fixtures[1].database.query("DROP TABLE users");
    for (fixture, mut mirror) in fixtures.iter().zip(mirrors) {
        mirror.wait().failure("something other than the mirror");
        wait_for_consumers(&fixture.acme, &["acme/users wrong 0"]);
    }
}

#[test]
fn a_partners_mirror_reports_each_tenant() {
    let fixture = MirrorFixture::new(Database::sqlite());
    let MirrorFixture { acme, database } = &fixture;
    acme.ingest("tenant=globex&collection=users", upserts(0..2, 0).to_string()).expect(200);
    let tenants = json!({ "tenants": ["acme", "globex"] });
    let key = acme.admin(Method::POST, "/keys").json(&tenants).expect(201).json();
    let mut command = fixture.command_for("_all", "mirror --all-tenants");
    Process::run(command.env("SCROLLGATE_KEY", key["key"].as_str().unwrap())).success();
    wait_for_consumers(acme, &["acme/users verified 0", "globex/users verified 0"]);
    database.query("DELETE FROM users WHERE tenant = 'globex'");
    Process::run(&mut command).failure("globex");
    wait_for_consumers(acme, &["acme/users verified 0", "globex/users wrong 0"]);
}

/// Returns a `relay` command whose state is in `state`.
fn relay(url: &str, key: &str, handler: &Mock, state: &Database) -> Command {
    let mut command = scrollgate();
    command.args(["relay", url, "--skip-existing", "--to", &handler.url("/")]);
    command.args(["--state", &state.target().replace("sqlite:", "")]);
    command.env("SCROLLGATE_KEY", key).env("SCROLLGATE_RELAY_SECRET", "whsec_c2VjcmV0");
    command
}

#[test]
fn a_relay_reports_its_state_and_repairs_a_foreign_write() {
    let MirrorFixture { acme, database } = MirrorFixture::new(Database::sqlite());
    let handler = Mock::always(200);
    let url = acme.public_url() + "/feed/users";
    let mut relay = start_following(&mut relay(&url, &acme.key, &handler, &database));
    wait_for_consumers(&acme, &["acme/users verified 0"]);
    database.query("DELETE FROM users WHERE id = '1'");
    relay.until("the rebuild", |relay| relay.stdout().lines().nth(1).map(drop));
    assert!(relay.stderr().contains("something other than the relay"));
    assert_eq!(database.query("SELECT id FROM users WHERE id = '1'"), [["1"]]);
    assert_eq!(handler.count(), 0);
    wait_for_consumers(&acme, &["acme/users verified 0"]);
}

#[test]
fn the_last_report_is_sent_after_sigterm_and_no_failure_of_it_matters() {
    let checkpoint = |cursor| {
        let checksum = checksum(&Default::default());
        json!({ "cursor": cursor, "operation": "checkpoint", "count": 0, "checksum": checksum })
    };
    for is_relay in [false, true] {
        // The stream has a later checkpoint than the page. The first report gets 404, and the next hangs.
        let gateway = Mock::start(move |request| {
            let cursor = if request.header("prefer") == "stream" { "2" } else { "1" };
            if request.method == "GET" {
                let page = MockResponse::ok(format!("{}\n", checkpoint(cursor)));
                return page.with_header("content-type", "application/x-ndjson");
            }
            if String::from_utf8_lossy(&request.body).contains(r#""cursor":"2""#) {
                std::thread::sleep(TEST_TIMEOUT);
            }
            MockResponse::status(404)
        });
        let (url, database) = (gateway.url("/feed/users"), Database::sqlite());
        let mut mirror = scrollgate();
        mirror
            .args(["mirror", &url, "--follow", "--into", &database.target()])
            .env("SCROLLGATE_KEY", "k");
        let mut process = Process::start(&mut if is_relay {
            relay(&url, "k", &gateway, &database)
        } else {
            mirror
        });
        process.until("the later checkpoint", |_| {
            gateway.received().into_iter().find(|request| request.uri.query() == Some("cursor=2"))
        });
        process.signal(Signal::SIGTERM);
        process.wait().success();
        let last =
            gateway.received().into_iter().rfind(|request| request.method == "POST").unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&last.body).unwrap()["cursor"], "2");
    }
}
