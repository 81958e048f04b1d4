//! `mirror --all-tenants`, and the tenant's commands with `--tenant`.

use std::{collections::BTreeSet, fs, process::Command};

use reqwest::Method;
use scrollgate_harness::{
    Call, Database, Mock, MockResponse, Node, Process, assert_mentions, scrollgate, wait_until,
};
use serde_json::{Value, json};

use super::{
    ODD, Partner, assert_exits_with_2, encode, erase_tenant, start_node, write, write_user,
};
use crate::{
    acme::{delete, upserts},
    mirror_fixture::differing_ids,
};

macro_rules! on_both_databases {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn sqlite() {
                super::$test(&super::Database::sqlite());
            }

            #[test]
            #[ignore = "needs PostgreSQL; use tests/run"]
            fn postgres() {
                super::$test(&super::Database::postgres());
            }
        }
    )*};
}

on_both_databases!(
    a_following_mirror_gains_and_loses_tenants,
    one_tenant_is_verified_repaired_and_rebuilt_without_touching_the_others
);

impl Partner<'_> {
    fn command(&self, feed: &str, arguments: &[&str]) -> Command {
        let mut command = scrollgate();
        command.args(arguments).arg(self.node.public_url() + "/feed/" + feed);
        command.env("SCROLLGATE_KEY", &self.key);
        command
    }

    fn command_into(&self, database: &Database, feed: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(feed, arguments);
        command.args(["--into", &database.target(), "--json"]);
        command
    }
}

/// Returns each row of a table as `tenant/id/note`, or nothing if the table does not exist yet.
fn rows(database: &Database, table: &str) -> BTreeSet<String> {
    let rows = database.try_query(&format!("SELECT tenant, id, object FROM {table}"));
    let describe = |row: Vec<String>| {
        let object: Value = serde_json::from_str(&row[2]).unwrap();
        format!("{}/{}/{}", row[0], row[1], object["note"].as_str().unwrap_or_default())
    };
    rows.unwrap_or_default().into_iter().map(describe).collect()
}

fn set_of(rows: &[&str]) -> BTreeSet<String> {
    rows.iter().map(|row| row.replace("ODD", ODD)).collect()
}

fn set_loading(node: &Node, tenant: &str, loading: bool) {
    let path = format!("/tenants/{}/feed/users/state", encode(tenant));
    node.admin(Method::PUT, &path).json(&json!({ "loading": loading })).expect(202);
}

fn a_following_mirror_gains_and_loses_tenants(database: &Database) {
    let node = start_node();
    set_loading(&node, "loading", true);
    for tenant in [ODD, "added", "erased", "loading", "removed"] {
        write_user(&node, tenant, 1, "first");
    }
    let partner = Partner::new(&node, &[ODD, "erased", "loading", "removed"]);
    let arguments = ["mirror", "--all-tenants", "--follow"];
    let mut mirror = Process::start(&mut partner.command_into(database, "_all", &arguments));
    let mut wait_for = |table, expected: &[&str]| {
        mirror.until("the rows", |_| (rows(database, table) == set_of(expected)).then_some(()));
    };
    wait_for("users", &["ODD/1/first", "erased/1/first", "removed/1/first"]);

    node.put_collection("teams", json!({}));
    for tenant in [ODD, "removed"] {
        write(&node, tenant, "teams", json!({ "object": { "id": 7 } }));
    }
    write_user(&node, ODD, 1, "second");
    write(&node, "removed", "users", delete(1));
    set_loading(&node, "loading", false);
    wait_for("users", &["ODD/1/second", "erased/1/first", "loading/1/first"]);
    wait_for("teams", &["ODD/7/", "removed/7/"]);

    partner.set_tenants(&[ODD, "added", "erased", "loading"]);
    erase_tenant(&node, "erased");
    wait_for("users", &["ODD/1/second", "added/1/first", "loading/1/first"]);
    wait_for("teams", &["ODD/7/"]);

    if matches!(database, Database::Postgres(_)) {
        database.query(
            "SELECT pg_terminate_backend(pid)::text FROM pg_stat_activity
             WHERE datname = current_database() AND pid <> pg_backend_pid()",
        );
        write_user(&node, "added", 1, "second");
        wait_for("users", &["ODD/1/second", "added/1/second", "loading/1/first"]);
    }

    // The sum over all tenants stays the same, so only a check of each tenant notices this.
    database.query("UPDATE teams SET tenant = 'added'");
    let ended =
        mirror.wait().failure("something other than the mirror has changed the table teams");
    assert_mentions(&ended.stdout, r#""removed":true"#);
}

fn one_tenant_is_verified_repaired_and_rebuilt_without_touching_the_others(database: &Database) {
    let node = start_node();
    for tenant in [ODD, "b"] {
        write_user(&node, tenant, 1, tenant);
        write_user(&node, tenant, 2, "");
    }
    let partner = Partner::new(&node, &[ODD, "b"]);
    let run =
        |arguments: &[&str]| Process::run(&mut partner.command_into(database, "users", arguments));
    assert_eq!(run(&["mirror", "--all-tenants"]).success().lines().count(), 2);
    let correct = set_of(&["ODD/1/ODD", "ODD/2/", "b/1/b", "b/2/"]);
    assert_eq!(rows(database, "users"), correct);
    assert_exits_with_2(run(&["verify"]), "--tenant");
    assert_exits_with_2(run(&["mirror"]), "--all-tenants");

    let damage =
        || database.query("UPDATE users SET object = '{}' WHERE tenant <> 'b' AND id = '1'");
    let one_difference = json!([[], [], ["1"]]);
    damage();
    run(&["mirror", "--all-tenants"]).failure("1 of 2 tenants");
    run(&["verify", "--tenant", "b"]).success();
    assert_eq!(differing_ids(run(&["verify", "--tenant", ODD]), 1), one_difference);
    run(&["verify", "--tenant", ODD, "--repair"]).success();
    assert_eq!(rows(database, "users"), correct);

    damage();
    let damaged = rows(database, "users");
    assert_eq!(differing_ids(run(&["mirror", "--tenant", ODD, "--rebuild"]), 0), one_difference);
    assert_eq!(rows(database, "users"), correct);
    assert_exits_with_2(run(&["mirror", "--tenant", "b", "--rollback"]), "nothing to roll back");
    run(&["mirror", "--tenant", ODD, "--rollback"]).success();
    assert_eq!(rows(database, "users"), damaged);
    run(&["mirror", "--all-tenants", "--rebuild"]).success();
    assert_eq!(rows(database, "users"), correct);

    // An erased object and a removed tenant also leave the saved rows, and nothing else does.
    let saved = database.query("SELECT name FROM _scrollgate_cursors WHERE name LIKE '%_old_%'");
    write(&node, "b", "users", json!({ "operation": "delete", "object_id": 1, "erase": true }));
    run(&["mirror", "--all-tenants"]).success();
    assert_eq!(rows(database, &saved[0][0]), set_of(&["ODD/1/", "ODD/2/", "b/2/"]));
    partner.set_tenants(&["b"]);
    run(&["mirror", "--all-tenants"]).success();
    for table in ["users", &saved[0][0]] {
        assert_eq!(rows(database, table), set_of(&["b/2/"]));
    }

    let wrong_key = Partner::new(&node, &["c"]);
    assert_exits_with_2(
        Process::run(&mut wrong_key.command_into(database, "users", &["mirror", "--all-tenants"])),
        "none of the 1 tenants",
    );
    assert_eq!(rows(database, "users"), set_of(&["b/2/"]));
}

#[test]
fn many_tenants_need_few_connections_and_one_that_is_held_stops_no_other() {
    let node = start_node();
    let names: Vec<_> = (0..60).map(|number| format!("t{number}")).collect();
    let changes = names.iter().map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    write(&node, "t0", "users", changes.collect());
    write(&node, "t0", "users", upserts(2..4, 0));
    let partner = Partner::with_settings(&node, json!({ "tenants": names }));
    let database = Database::sqlite();
    let arguments = ["mirror", "--all-tenants", "--follow"];
    let mut mirror = Process::start(&mut partner.command_into(&database, "users", &arguments));
    mirror.until("every tenant", |mirror| (mirror.stdout().lines().count() == 60).then_some(()));
    // The mirror keeps the connections of 16 prefetched pages, and those of its reports.
    assert!(node.metric(r#"scrollgate_connections{listener="public"}"#) <= 30.0);
    assert!(fs::read_dir(format!("/proc/{}/fd", mirror.id())).unwrap().count() < 55);

    // Both cursors expire. The new feed of t0 is too small for an automatic rebuild.
    for tenant in ["t0", "t1"] {
        node.admin(Method::DELETE, &format!("/tenants/{tenant}/feed/users")).expect(202);
        write_user(&node, tenant, 9, "new");
        set_loading(&node, tenant, false);
    }
    mirror.until("the refusal", |mirror| mirror.stderr().find("--rebuild confirms"));
    write_user(&node, "t2", 9, "new");
    wait_until("the other tenants", || {
        set_of(&["t0/3/", "t1/9/new", "t2/9/new"]).is_subset(&rows(&database, "users"))
    });
    assert!(!rows(&database, "users").contains("t1/1/"));
}

#[test]
fn tail_and_a_plain_mirror_read_one_of_a_partners_tenants() {
    let node = start_node();
    write_user(&node, ODD, 1, "wanted");
    write_user(&node, "b", 1, "unwanted");
    let partner = Partner::new(&node, &[ODD, "b"]);
    let mut tail = Process::start(&mut partner.command("users", &["tail", "--tenant", ODD]));
    tail.until("the change", |tail| tail.stdout().find(r#""wanted""#));
    Process::run(&mut partner.command("users", &["tail"])).failure("Scrollgate-Tenant");

    let database = Database::sqlite();
    let run = |feed, arguments: &[&str]| {
        Process::run(&mut partner.command_into(&database, feed, arguments))
    };
    run("users", &["mirror", "--tenant", ODD]).success();
    run("users", &["verify", "--tenant", ODD]).success();
    assert_eq!(database.objects("users")["1"]["note"], "wanted");
    assert_exits_with_2(run("users", &["mirror", "--tenant", "b"]), "another feed");
    assert_exits_with_2(run("users", &["mirror", "--all-tenants"]), "no tenant column");
    assert_exits_with_2(run("typo", &["mirror", "--all-tenants"]), "no such collection");

    partner.set_tenants(&["b"]);
    tail.wait().failure("no such tenant");
}

#[test]
fn a_mirror_requests_the_first_pages_of_16_tenants_at_once() {
    let page = |line: Value| {
        MockResponse::ok(format!("{line}\n")).with_header("content-type", "application/x-ndjson")
    };
    // Each tenant has two pages, and no objects.
    let gateway = Mock::start(move |request| match (request.uri.path(), request.uri.query()) {
        ("/tenants", _) => {
            let entry = |number| json!({ "tenant": format!("t{number:02}"), "cursor": "2" });
            MockResponse::ok(json!({ "tenants": Vec::from_iter((0..20).map(entry)) }))
        }
        (_, Some("cursor=")) => page(json!({ "cursor": "1", "operation": "unknown" })),
        _ => page(json!({
            "cursor": "2", "operation": "checkpoint", "count": 0, "checksum": "0".repeat(32),
        })),
    });
    let database = Database::sqlite();
    let mut mirror = scrollgate();
    mirror.args(["mirror", &gateway.url("/feed/users"), "--all-tenants", "--into"]);
    let report = Process::run(mirror.arg(database.target()).env("SCROLLGATE_KEY", "key")).success();
    assert_eq!(report.matches("verified 0 objects").count(), 20);
    let queries = gateway.received().into_iter().filter_map(|it| Some(it.uri.query()?.to_owned()));
    let before_second_page = queries.take_while(|query| query != "cursor=1");
    assert_eq!(before_second_page.filter(|query| query == "cursor=").count(), 16);
}
