//! An account's references hold at every checkpoint, and in its mirror at every moment.

use std::{
    collections::BTreeMap,
    process::Command,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use reqwest::Method;
use scrollgate_harness::{
    Call, Database, Kafka, Node, PATIENCE, Process, Signal, checksum, wait_until,
};
use serde_json::{Value, json};

use crate::copy::{Copy, ids, on_both_databases};

on_both_databases!(
    no_reader_of_the_database_ever_finds_an_orphan,
    verify_names_and_repairs_rows_of_any_table
);

/// One request that replaces a family: a user, and members that refer to it. The children come first.
fn family(slot: u32, version: u32) -> Value {
    let user = |version| format!("{slot}-{version}");
    let member = |n| json!({ "collection": "members", "version": version, "object": { "id": format!("{slot}/{n}"), "user": user(version) } });
    let users = [
        json!({ "collection": "users", "version": version, "operation": "delete", "object_id": user(version - 1) }),
        json!({ "collection": "users", "version": version, "object": { "id": user(version) } }),
    ];
    (0..3).map(member).chain(users).collect()
}

/// Runs `job` beside others, which are repeated until it has ended.
fn beside<T>(others: &[&(dyn Fn(u32) + Sync)], job: impl FnOnce() -> T) -> T {
    let (done, started) = (&AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for other in others {
            // A job that fails never says that it is done.
            let rounds =
                (1..).take_while(move |_| !done.load(Relaxed) && started.elapsed() < 2 * PATIENCE);
            scope.spawn(move || {
                for round in rounds {
                    other(round);
                    thread::sleep(Duration::from_millis(10));
                }
            });
        }
        let result = job();
        done.store(true, Relaxed);
        result
    })
}

fn write(worker: &Node, changes: &Value) {
    let post = || worker.ingest("tenant=acme", changes.to_string()).try_reply();
    wait_until("a write", || post().is_ok_and(|reply| reply.status == 200));
}

#[derive(Default)]
struct Account {
    cursor: String,
    tables: BTreeMap<String, BTreeMap<String, Value>>,
}

impl Account {
    /// Says whether the page ended with a checkpoint.
    fn read(&mut self, gateway: &Node, key: &str, limit: u32) -> bool {
        let page =
            gateway.feed(key, &format!("/_all?limit={limit}&cursor={}", self.cursor)).try_reply();
        let Some(page) = page.ok().filter(|page| page.status != 503) else { return false };
        for line in page.expect(200).lines() {
            self.cursor = line["cursor"].as_str().unwrap().into();
            if let Some(feeds) = line["feeds"].as_array() {
                for feed in feeds {
                    let rows =
                        self.tables.entry(feed["collection"].as_str().unwrap().into()).or_default();
                    assert_eq!(feed["checksum"], checksum(rows));
                }
                let has_user = |member: &Value| {
                    self.tables["users"].contains_key(member["user"].as_str().unwrap())
                };
                assert!(self.tables["members"].values().all(has_user), "{:?}", self.tables);
                return true;
            }
            let rows = self.tables.entry(line["collection"].as_str().unwrap().into()).or_default();
            let id = line["object_id"].as_str().unwrap();
            match line.get("object") {
                Some(object) => rows.insert(id.into(), object.clone()),
                None => rows.remove(id),
            };
        }
        false
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn no_reference_dangles_at_any_checkpoint() {
    let kafka = Kafka::shared();
    let nodes = ["gateway", "gateway", "ingest"].map(|role| kafka.node(role));
    for name in ["users", "members"] {
        nodes[0].put_collection(name, json!({ "history": "0s" }));
        kafka.compact_eagerly(&format!("feed.{name}"), &[]);
    }
    let (key, checkpoints) = (nodes[0].new_key("acme"), AtomicU32::new(0));
    let account = parking_lot::Mutex::new(Account::default());
    let read = |round: u32| {
        let mut account = account.lock();
        if account.read(&nodes[round as usize % 2], &key, 1 + round % 41)
            && checkpoints.fetch_add(1, Relaxed).is_multiple_of(20)
        {
            *account = Account::default();
        }
    };
    let go_on = || {
        let goal = checkpoints.load(Relaxed) + 30;
        wait_until("more checkpoints", || checkpoints.load(Relaxed) >= goal);
    };
    let writer = |slot| {
        let worker = &nodes[2];
        move |version| {
            write(worker, &family(slot, version));
            thread::sleep(Duration::from_millis(80));
        }
    };
    beside(&[&writer(1), &writer(2), &read], || {
        go_on();
        wait_until("the cleaner", || {
            !kafka
                .records("feed.members")
                .iter()
                .any(|it| it.value.as_ref().unwrap().contains("\"1-1\""))
        });
        for node in &nodes {
            node.signal(Signal::SIGSTOP);
            thread::sleep(Duration::from_millis(700));
            node.signal(Signal::SIGCONT);
            go_on();
            node.stop(Signal::SIGKILL);
            node.resume();
            go_on();
        }
        nodes[1].wipe();
        go_on();
    });
}

fn command(copy: &Copy, words: &str) -> Command {
    copy.command_for("_all", words)
}

fn is_equal(Copy { acme, database }: &Copy, table: &str) -> bool {
    database.try_query(&format!("SELECT id FROM {table}")).is_ok()
        && database.objects(table)
            == scrollgate_harness::Replica::of(acme, &acme.key, table).objects
}

fn count_orphans(database: &Database) {
    let sql = "SELECT id FROM members WHERE substr(object, length(id) + 18, length(object) - length(id) - 19)
               NOT IN (SELECT id FROM users)";
    match database.try_query(sql) {
        Ok(orphans) => assert_eq!(orphans.first(), None),
        // The tables appear with the first checkpoint.
        Err(error) => assert!(format!("{error:?}").contains("members"), "{error:?}"),
    }
}

fn no_reader_of_the_database_ever_finds_an_orphan(copy: Copy) {
    let Copy { acme, database } = &copy;
    acme.put_collection("members", json!({}));
    // Their users come last, more than one of the mirror's batches later.
    let members = (0..11_000).map(|id| json!({ "collection": "members", "object": { "id": format!("m{id}"), "user": "last" } }));
    write(
        acme,
        &members.chain([json!({ "collection": "users", "object": { "id": "last" } })]).collect(),
    );
    let run = |words| Process::run(&mut command(&copy, words)).success();
    beside(&[&|version| write(acme, &family(1, version)), &|_| count_orphans(database)], || {
        let mut mirror = Process::start(&mut command(&copy, "mirror --follow"));
        mirror.until("a checkpoint", |mirror| mirror.stdout().find("checksum"));
        acme.put_collection("later", json!({}));
        acme.write(json!({ "collection": "later", "object": { "id": 1 } }));
        mirror.until("the new table", |_| is_equal(&copy, "later").then_some(()));
        drop(mirror);
        ["mirror --rebuild", "mirror --rollback", "verify"]
            .into_iter()
            .for_each(|words| _ = run(words));
    });
    run("mirror");
    assert!(["users", "members", "later"].iter().all(|table| is_equal(&copy, table)));
    assert_eq!(copy.run("mirror").code, Some(2), "a single feed's mirror took the account's table");
}

fn verify_names_and_repairs_rows_of_any_table(copy: Copy) {
    let Copy { acme, database } = &copy;
    acme.put_collection("members", json!({}));
    write(acme, &family(1, 1));
    let run = |words| Process::run(&mut command(&copy, words));
    run("mirror").success();
    let mut rows =
        database.query("SELECT name, format, cursor FROM _scrollgate_cursors WHERE name <> '_all'");
    rows.sort();
    assert_eq!(rows, [["members", "1", "_all/members"], ["users", "1", "_all/users"]]);

    database.query("DELETE FROM members WHERE id = '1/0'");
    database.query("UPDATE users SET object = '{}' WHERE id = '7'");
    beside(&[&|version| write(acme, &family(2, version))], || {
        assert_eq!(ids(run("verify --repair"), 0), json!([["members/1/0"], [], ["users/7"]]));
        run("verify").success();
    });

    acme.admin(Method::DELETE, "/tenants/acme/feed/members").expect(202);
    acme.admin(Method::DELETE, "/collections/members").expect(204);
    run("mirror").failure("the table members has");
    run("mirror --rebuild").success();
    assert!(database.objects("members").is_empty() && is_equal(&copy, "users"));
}
