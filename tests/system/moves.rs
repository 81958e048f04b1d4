//! Exports and imports that keep cursors valid.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Process, ProcessOutput, Replica, S3Server, Signal, assert_mentions,
    eventually, scrollgate, wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, delete, field_values, upserts},
    retention::shorten_retention,
    shards::ShardedDeployment,
};

/// They are spread over the lanes, so a move separates some and brings others together.
const TENANTS: [&str; 5] = ["acme", "21", "abc", "foobar", "half"];

/// Runs a command in `directory`, so that its arguments can be plain file names.
pub fn run(node: &Node, directory: &Path, arguments: &str) -> ProcessOutput {
    Process::run(node.command(&Vec::from_iter(arguments.split(' '))).current_dir(directory))
}

pub fn start_awaiting(lanes: &str, configure: impl FnOnce(&mut Command)) -> Node {
    let node =
        Node::start(|serve| configure(serve.arg("--await-import").env("SCROLLGATE_LANES", lanes)));
    node.wait_until_unready("waiting for an import");
    wait_until("the chart's readiness probe", || {
        node.private(Method::GET, "/readyz?ignore_import=true").reply().status == 200
    });
    node
}

/// Makes the same changes for every tenant, and keeps the objects that `users` must then have.
#[derive(Default)]
struct Writer {
    users: BTreeMap<String, Value>,
    round: u32,
}

impl Writer {
    /// Updates the object 0, and adds one. Every other round also deletes one.
    fn write(&mut self, node: &Node) {
        self.round += 1;
        let round = self.round;
        let mut changes = Vec::new();
        for id in [0, round] {
            let object = json!({ "id": id, "round": round, "secret": round });
            changes.push(json!({ "version": round, "object": object }));
            self.users.insert(id.to_string(), object);
        }
        if round.is_multiple_of(2) {
            changes.push(delete(round - 1));
            self.users.remove(&(round - 1).to_string());
        }
        changes.push(json!({ "collection": "teams", "object": { "id": round } }));
        for tenant in TENANTS {
            let query = format!("tenant={tenant}&collection=users");
            node.ingest(&query, json!(changes).to_string()).retry_on(&[202, 503]).expect(200);
        }
    }
}

/// Cursors, each with the key and the feed that it was issued for.
struct Cursors(Vec<(String, &'static str, String)>);

impl Cursors {
    /// Takes a cursor from the middle of a bootstrap and one from the end, of a feed and of the account.
    fn take(node: &Node, keys: &[String]) -> Self {
        let mut cursors = Vec::new();
        for key in keys {
            for (feed, query) in [
                ("users", "limit=1"),
                ("users", "cursor=now"),
                ("_all", "limit=1"),
                ("_all", "cursor=now"),
            ] {
                let lines = node.feed(key, &format!("/{feed}?{query}")).expect(200).lines();
                cursors.push((key.clone(), feed, lines[0]["cursor"].as_str().unwrap().to_owned()));
            }
        }
        Self(cursors)
    }

    /// Returns the status for each cursor, and the lines if that is 200.
    fn read(&self, node: &Node) -> Vec<(u16, Vec<Value>)> {
        let read = |(key, feed, cursor): &(String, &str, String)| {
            let reply = node.feed(key, &format!("/{feed}?cursor={cursor}")).retry_on(&[503]);
            if reply.status == 200 {
                (200, reply.lines())
            } else if reply.status == 410 {
                (410, Vec::new())
            } else {
                panic!("{}", reply.text())
            }
        };
        self.0.iter().map(read).collect()
    }

    fn assert_checkpoints_expired(&self, node: &Node) {
        for (key, feed, cursor) in self.0.iter().skip(1).step_by(2) {
            node.feed(key, &format!("/{feed}?cursor={cursor}")).expect(410);
        }
    }
}

/// Moves a deployment to fewer lanes in two steps, and from there to more lanes.
fn cursors_survive_two_moves(configure_second: impl FnOnce(&mut Command)) {
    let files = tempfile::tempdir().unwrap();
    let files = files.path();
    let old = Node::embedded();
    old.put_collection("users", json!({ "projections": { "basic": { "exclude": ["/secret"] } } }));
    old.put_collection("teams", json!({}));
    old.put_collection("plans", json!({}));
    let projected =
        old.admin(Method::POST, "/tenants/acme/keys").json(&json!({ "projection": "basic" }));
    let projected = projected.expect(201).json()["key"].as_str().unwrap().to_owned();
    let mut keys = Vec::from_iter(TENANTS.map(|tenant| old.new_key(tenant)));
    keys.push(projected.clone());
    let mut writer = Writer::default();
    writer.write(&old);
    wait_until("the projection", || old.feed(&projected, "/users").reply().status == 200);
    let mut replicas =
        Vec::from_iter(keys.iter().map(|key| Replica::bootstrap(&old, key, "users")));
    old.ingest("tenant=21&collection=plans", upserts(0..1, 0).to_string()).expect(200);
    let early = Cursors::take(&old, &keys);
    // The restart leaves a gap in each lane.
    old.restart();
    writer.write(&old);
    run(&old, files, "export full").success();

    let second = start_awaiting("3", configure_second);
    run(&second, files, "import full --keep-waiting").success();
    assert_eq!(second.admin(Method::GET, "/lanes").expect(200).json()["awaits_import"], true);
    second.feed(&keys[0], "/users").expect_problem(503, "unavailable", "waiting for an import");
    second.ingest("tenant=acme&collection=users", upserts(0..1, 0).to_string()).expect(503);

    // The last step has changes of every kind. Emptying a feed expires its tenant's account cursors.
    let middle = Cursors::take(&old, &keys);
    writer.write(&old);
    let erasure = json!({ "operation": "delete", "object_id": 2, "erase": true });
    old.ingest("tenant=abc&collection=teams", erasure.to_string()).expect(200);
    old.admin(Method::DELETE, "/tenants/21/feed/plans").expect(202);
    old.admin(Method::PUT, "/tenants/21/feed/plans/state")
        .json(&json!({ "loading": false }))
        .expect(202);
    let revoked = old.admin(Method::POST, "/tenants/acme/keys").json(&json!({})).expect(201).json();
    old.admin(Method::DELETE, &format!("/tenants/acme/keys/{}", revoked["id"].as_str().unwrap()))
        .expect(204);
    let late_key = old.new_key("acme");
    run(&old, files, "export rest --since full").success();
    assert!(!fs::read_to_string(files.join("rest")).unwrap().contains(r#""round":1"#));
    let expected = [early.read(&old), middle.read(&old)];
    let expired = expected[0].iter().filter(|(status, _)| *status == 410).count();
    assert_eq!(expired, 2, "the two account cursors of the tenant 21");
    Writer { users: BTreeMap::new(), round: 100 }.write(&old);
    let too_late = Cursors::take(&old, &keys);

    run(&second, files, "import rest").success();
    second.wait_until_ready();
    assert_eq!([early.read(&second), middle.read(&second)], expected);
    second.feed(revoked["key"].as_str().unwrap(), "/users").expect(401);
    second.feed(&late_key, "/users").expect(200);
    let events = second.admin(Method::GET, "/events").expect(200).json();
    let actions = field_values(events["events"].as_array().unwrap(), "action");
    assert_eq!(actions.to_string().matches("key.revoke").count(), 1);
    let stale = json!({ "version": 1, "object": { "id": 0 } }).to_string();
    let reply = second.ingest("tenant=acme&collection=users", stale).retry_on(&[202, 503]);
    assert_eq!(reply.expect(200).json()["stale"], 1);
    for _ in 0..3 {
        too_late.assert_checkpoints_expired(&second);
        writer.write(&second);
    }
    run(&second, files, "import full").failure("already has data");

    let in_second = Cursors::take(&second, &keys);
    writer.write(&second);
    run(&second, files, "export other --since rest").failure("another deployment");
    run(&second, files, "export second").success();
    let third = start_awaiting("7", |_| {});
    run(&third, files, "import rest").failure("in the order of their exports");
    run(&third, files, "import second").success();
    for cursors in [&early, &middle, &in_second] {
        assert_eq!(cursors.read(&third), cursors.read(&second));
    }
    writer.write(&third);
    // A new cache is built from the imported records.
    third.stop(Signal::SIGTERM).success();
    fs::remove_dir_all(third.data_dir().join("view.cache")).unwrap();
    third.resume();
    too_late.assert_checkpoints_expired(&third);
    // These readers have slept through both moves. A replica checks that its cursors rise.
    for (replica, key) in replicas.iter_mut().zip(&keys) {
        replica.sync(&third, key, "users");
        let mut users = writer.users.clone();
        for user in users.values_mut().filter(|_| *key == projected) {
            user.as_object_mut().unwrap().remove("secret");
        }
        assert_eq!(replica.objects, users);
    }
    Process::run(scrollgate().args(["audit", "--data-dir"]).arg(third.data_dir())).success();
}

#[test]
fn cursors_survive_moves_between_embedded_logs() {
    cursors_survive_two_moves(|_| {});
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn cursors_survive_moves_to_kafka_and_back() {
    let kafka = Kafka::shared();
    cursors_survive_two_moves(|serve| kafka.configure(serve, "ingest,gateway"));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn cursors_survive_a_move_between_sharded_deployments() {
    let files = tempfile::tempdir().unwrap();
    let old = ShardedDeployment::start();
    let mut replicas =
        old.keys.each_ref().map(|key| Replica::bootstrap(&old.gateways[0], key, "users"));
    run(&old.gateways[0], files.path(), "export full").success();
    (0..2).for_each(|tenant| old.write(tenant, delete(0)));
    run(&old.gateways[1], files.path(), "export rest --since full").success();

    let kafka = Kafka::shared();
    let (_worker, gateways) = ShardedDeployment::start_nodes(&kafka);
    run(&gateways[0], files.path(), "import full --keep-waiting").success();
    run(&gateways[1], files.path(), "import rest").success();
    let expected = [&["1", "2"][..], &["1", "2", "3"]];
    for ((replica, key), ids) in replicas.iter_mut().zip(&old.keys).zip(expected) {
        wait_until("the import's end", || gateways[0].feed(key, "/users").reply().status == 200);
        replica.sync(&gateways[0], key, "users");
        assert_eq!(Vec::from_iter(replica.objects.keys()), ids);
    }
}

#[test]
fn cursors_from_before_a_purge_or_the_removal_of_a_collection_stay_expired() {
    let files = tempfile::tempdir().unwrap();
    let old = Acme::embedded();
    let now = |feed: &str| {
        let lines = old.feed(&old.key, &format!("/{feed}?cursor=now")).expect(200).lines();
        format!("/{feed}?cursor={}", lines[0]["cursor"].as_str().unwrap())
    };
    let status = |node: &Node, path: &str| node.feed(&old.key, path).reply().status;
    old.put_collection("teams", json!({}));
    old.write(upserts(0..3, 0));
    let before_delete = now("users");
    run(&old, files.path(), "export early").success();
    old.write(delete(0));
    // This cursor is beyond the delete, so only the removal expires it.
    old.write(json!({ "collection": "teams", "object": { "id": 1 } }));
    let before_removal = now("_all");
    old.write(json!({ "collection": "teams", "operation": "delete", "object_id": "1" }));
    let mut replica = old.replica();
    old.admin(Method::DELETE, "/collections/teams").expect(204);
    shorten_retention(&old, json!({ "history": "0s", "tombstone_retention": "1s" }));
    wait_until("the purge", || status(&old, &before_delete) == 410);
    run(&old, files.path(), "export rest --since early").failure("deletes were purged");
    // The writer empties the removed collection's feed later, which expires account cursors once more.
    let after_removal = eventually("a cursor that is valid at the export", || {
        let cursor = now("_all");
        run(&old, files.path(), "export full").success();
        (status(&old, &cursor) == 200).then_some(cursor)
    });

    let new = Node::embedded();
    run(&new, files.path(), "import full").success();
    new.ingest("tenant=acme&collection=users", upserts(3..4, 0).to_string()).expect(200);
    let statuses = [before_delete, before_removal, after_removal].map(|path| status(&new, &path));
    assert_eq!(statuses, [410, 410, 200]);
    replica.sync(&new, &old.key, "users");
    assert_eq!(Vec::from_iter(replica.objects.keys()), ["1", "2", "3"]);
    new.put_collection("teams", json!({}));
    assert!(Replica::bootstrap(&new, &old.key, "teams").objects.is_empty());
}

#[test]
fn an_export_during_writes_has_each_tenant_at_one_position() {
    let acme = Acme::embedded();
    for name in ["aa", "zz"] {
        acme.put_collection(name, json!({}));
    }
    // The feed between the two takes several snapshots to export.
    for start in [0, 1_000] {
        acme.write(upserts(start..start + 1_000, 4_000));
    }
    let write_both = |n: u32| {
        acme.write(json!(
            ["aa", "zz"].map(|name| json!({ "collection": name, "object": { "id": 1, "n": n } }))
        ))
    };
    write_both(0);
    let files = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        let export = scope.spawn(|| run(&acme, files.path(), "export full").success());
        for n in (1..20_000).take_while(|_| !export.is_finished()) {
            write_both(n);
        }
    });
    let new = Node::embedded();
    let text = fs::read_to_string(files.path().join("full")).unwrap();
    fs::write(files.path().join("damaged"), text.replacen("xxx", "xyx", 1)).unwrap();
    run(&new, files.path(), "import damaged").failure("does not match its checksum");
    run(&new, files.path(), "import full").success();
    let [first, last] = ["aa", "zz"].map(|name| Replica::bootstrap(&new, &acme.key, name).objects);
    assert_eq!(first, last);
    assert_eq!(Replica::bootstrap(&new, &acme.key, "users").objects.len(), 2_000);
}

#[test]
fn a_collection_that_is_loading_at_any_moment_of_an_export_is_not_exported_as_complete() {
    let acme = Acme::embedded();
    let set_loading = |name: &str, states: &[bool]| {
        for loading in states {
            acme.put_collection(name, json!({ "loading": loading }));
        }
    };
    set_loading("ended_before", &[true, false]);
    set_loading("ended_during", &[true]);
    set_loading("reloaded", &[true, false]);
    // The connection cannot buffer this feed, so an export stays in its lane until the test reads on.
    for start in (0..60).step_by(10) {
        acme.write(upserts(start..start + 10, 400_000));
    }
    let mut without_cursors = acme.admin(Method::GET, "/export").open();
    let mut export = acme.admin(Method::POST, "/backup").json(&json!({})).open();
    while !export.next_line().unwrap().starts_with(r#"{"kind":"feed""#) {}
    set_loading("ended_during", &[false]);
    set_loading("reloaded", &[true, false]);
    set_loading("created", &[true, false]);

    let mut loading = BTreeMap::new();
    while let Some(line) = export.next_line() {
        if line.starts_with(r#"{"kind":"record","topic":"control","key":"collection/"#) {
            let record: Value = serde_json::from_str(&line).unwrap();
            let collection: Value =
                serde_json::from_str(record["value"].as_str().unwrap()).unwrap();
            loading.insert(
                collection["name"].as_str().unwrap().to_owned(),
                collection["loading"].clone(),
            );
        }
    }
    let expected = json!({
        "users": false, "ended_before": false, "ended_during": true, "reloaded": true, "created": true,
    });
    assert_eq!(json!(loading), expected);
    // This format has its collections at the start, so the export can only fail.
    let last = std::iter::from_fn(|| without_cursors.next_line()).last().unwrap();
    assert_mentions(&last, "reloaded was loading or was removed during the export");
}

#[test]
fn reset_sources_deletes_earlier_progress_and_only_a_complete_import_can_be_exported() {
    let files = tempfile::tempdir().unwrap();
    let files = files.path();
    let lines_of = |file: &str| -> Vec<Value> {
        let text = fs::read_to_string(files.join(file)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    run(&Node::embedded(), files, "export full").success();
    let new = start_awaiting("3", |_| {});
    run(&new, files, "export empty").failure("waiting for an import");
    run(&new, files, "import full --keep-waiting").success();
    run(&new, files, "export partial --without-cursors").failure("waiting for an import");

    let entry = |key: &str| json!({ "kind": "record", "topic": "state", "key": format!("source/shop/{key}"), "value": "1" });
    let path = format!("/restore/lines?id={}", lines_of("full")[0]["id"]);
    for part in [
        [entry("0/deleted"), entry("1/deleted"), entry("0/repeated")],
        [json!({ "kind": "reset_sources" }), entry("0/repeated"), entry("1/added")],
    ] {
        let body = part.map(|line| line.to_string()).join("\n");
        new.admin(Method::POST, &path).body(body).expect(204);
    }
    run(&new, files, "import full").success();

    run(&new, files, "export full --since full").failure("would replace");
    run(&new, files, "export again").success();
    let mut entries = BTreeMap::new();
    for line in lines_of("again").into_iter().filter(|line| line["topic"] == "state") {
        entries.insert(line["key"].as_str().unwrap().to_owned(), line["value"].clone());
    }
    entries.retain(|_, value| !value.is_null());
    assert_eq!(Vec::from_iter(entries.keys()), ["source/shop/0/repeated", "source/shop/1/added"]);
}

#[test]
fn an_import_into_a_deployment_with_data_changes_nothing() {
    let (old, used) = (Acme::embedded(), Acme::embedded());
    used.write(upserts(0..1, 0));
    let files = tempfile::tempdir().unwrap();
    run(&old, files.path(), "export full").success();
    run(&used, files.path(), "import full").failure("already has data");
    used.write(upserts(1..2, 0));
    assert_eq!(used.replica().objects.len(), 2);
    used.feed(&old.key, "/users").expect(401);
}

#[test]
#[ignore = "needs SeaweedFS; use tests/run"]
fn a_backup_goes_to_an_object_store_and_sets_the_time_of_the_last_backup() {
    let mut store = S3Server::start();
    let acme = Acme::embedded();
    let with_store = |node: &Node, store: &S3Server, arguments: &[&str]| {
        let mut command = node.command(arguments);
        store.configure(&mut command);
        Process::run(&mut command)
    };
    acme.write(upserts(0..3, 0));
    let mut replica = acme.replica();
    assert_eq!(acme.metric("scrollgate_backup_timestamp_seconds"), 0.0);
    with_store(&acme, &store, &["export", "s3://bucket/backups/"]).success();
    assert!(acme.metric("scrollgate_backup_timestamp_seconds") > 0.0);
    assert!(acme.admin(Method::GET, "/lanes").expect(200).json()["backup_age_seconds"].is_number());
    let full = format!("s3://bucket/{}", store.objects().remove(0));
    assert_mentions(&full, "s3://bucket/backups/scrollgate-");
    acme.write(delete(1));
    with_store(&acme, &store, &["export", "s3://bucket/rest", "--since", &full]).success();

    // A later file also applies to a completed import, as long as nothing has been written.
    let new = Node::embedded();
    with_store(&new, &store, &["import", "s3://bucket/none"]).failure("does not exist");
    for file in [&*full, "s3://bucket/rest"] {
        with_store(&new, &store, &["import", file]).success();
    }
    replica.sync(&new, &acme.key, "users");
    assert_eq!(Vec::from_iter(replica.objects.keys()), ["0", "2"]);
}
