//! History, purged deletes, and what they do to the disk.

use std::fs;

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Process, Replica, Signal, eventually, scrollgate, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{Acme, each, upserts};

on_both_logs!(
    superseded_changes_leave_after_their_history,
    a_purge_expires_only_readers_that_missed_a_delete
);

pub fn shorten(acme: &Acme, settings: Value) {
    acme.admin(Method::PUT, "/collections/users").json(&settings).problem(
        400,
        "invalid_request",
        "confirm",
    );
    acme.admin(Method::PUT, "/collections/users?confirm=true").json(&settings).expect(200);
}

pub fn delete(id: u32) -> Value {
    json!({ "operation": "delete", "object_id": id })
}

fn superseded_changes_leave_after_their_history(acme: &Acme) {
    acme.put_collection("ledger", json!({ "history": "forever" }));
    acme.write(upserts(0..2, 0));
    let mut early = acme.replica();
    for round in 1..4 {
        acme.write(upserts(0..1, round));
        acme.write(json!({ "collection": "ledger", "object": { "id": 1, "round": round } }));
    }
    assert_eq!(acme.replica().changes_read, 5);

    shorten(acme, json!({ "history": "1s" }));
    wait_until("the view to drop them", || {
        acme.metric("scrollgate_view_pruned_changes_total") == 3.0
    });
    assert_eq!(each(&acme.users("").expect(200).lines(), "sequence"), json!([2, 5, null]));
    early.sync(acme, &acme.key, "users");
    assert_eq!(early.changes_read, 3);
    assert_eq!(Replica::of(acme, &acme.key, "ledger").changes_read, 3);
}

fn a_purge_expires_only_readers_that_missed_a_delete(acme: &Acme) {
    acme.write(upserts(0..3, 0));
    let behind = acme.replica();
    acme.write(json!({ "operation": "delete", "object_id": 0, "version": 9 }));
    let mut current = acme.replica();
    let late = json!({ "version": 1, "object": { "id": 0 } });
    assert_eq!(acme.write(late.clone())["stale"], 1);

    shorten(acme, json!({ "history": "1s", "tombstone_retention": "2s" }));
    let resume = || acme.users(&format!("?cursor={}", behind.cursor));
    wait_until("the purge", || resume().reply().status == 410);
    resume().problem(410, "cursor_expired", "tombstone_retention less its history");
    current.sync(acme, &acme.key, "users");

    // Every line of this bootstrap is below the horizon.
    let mut fresh = Replica::default();
    while !fresh
        .apply(&acme.users(&format!("?limit=1&cursor={}", fresh.cursor)).expect(200).lines())
    {}
    assert_eq!((fresh.changes_read, &fresh.cursor), (2, &current.cursor));
    assert_eq!(acme.write(late)["applied"], 1);
}

#[test]
fn a_key_with_history_from_gets_the_state_and_every_delete() {
    let acme = Acme::embedded();
    acme.write(json!([{ "object": { "id": 1 } }, { "object": { "id": 2 } }, delete(2), { "object": { "id": 1, "n": 1 } }]));
    let sequences = |from: &Value| {
        let key = acme.key_with(json!({ "history_from": from })).1;
        each(&acme.feed(&key, "/users").expect(200).lines(), "sequence")
    };
    let time = acme.users("").expect(200).lines()[0]["time"].take();
    assert_eq!(sequences(&time), json!([1, 2, 3, 4, null]));
    assert_eq!(sequences(&json!("2999-01-01T00:00:00Z")), json!([3, 4, null]));
}

#[test]
fn under_endless_updates_the_disk_levels_off() {
    let acme = Acme::embedded();
    shorten(&acme, json!({ "history": "0s" }));
    let bytes = || {
        ["log", "view.cache"]
            .map(|it| fs::metadata(acme.data_dir().join(it).join("data.mdb")).unwrap().len())
    };
    let mut sizes = Vec::new();
    // 1.5 MB a round, and so 90 MB in all, for each of the inbox, the feed and the view.
    for round in 0..60 {
        acme.write(upserts(0..15, 100_000 + round));
        wait_until("the pruning", || {
            acme.metric("scrollgate_view_pruned_changes_total") >= 15.0 * round as f64 - 30.0
        });
        sizes.push(bytes());
    }
    assert!(bytes().iter().all(|&size| size < 45_000_000), "{sizes:?}");
    acme.stop(Signal::SIGKILL);
    fs::remove_dir_all(acme.data_dir().join("view.cache")).unwrap();
    acme.resume();
    assert_eq!(acme.replica().objects.len(), 15);
}

/// Writes to the feed of `acme` until the topic has no record left that is `unwanted`.
pub fn wait_for_cleaner(kafka: &Kafka, acme: &Acme, unwanted: impl Fn(&str, Option<&str>) -> bool) {
    wait_until("the cleaner", || {
        acme.write(json!({ "object": { "id": "tick", "n": rand::random::<u32>() } }));
        !kafka
            .records("feed.users")
            .iter()
            .any(|record| unwanted(&record.key, record.value.as_deref()))
    });
}

fn one_lane(kafka: &Kafka, roles: &str) -> Acme {
    Acme::on(
        Node::start(|serve| kafka.configure(serve.env("SCROLLGATE_LANES", "1"), roles)).ready(),
    )
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn purged_and_erased_data_leaves_kafka_and_raises_no_alarm() {
    let kafka = Kafka::shared();
    let [acme, away] = ["ingest,gateway", "gateway"].map(|roles| one_lane(&kafka, roles));
    acme.write(upserts(0..3, 0));
    acme.ingest("tenant=erased&collection=users", upserts(0..7_000, 0).to_string()).expect(200);
    away.replica();
    away.stop(Signal::SIGTERM).success();

    shorten(&acme, json!({ "history": "0s", "tombstone_retention": "1s" }));
    assert_eq!(kafka.settings("feed.users")["min.compaction.lag.ms"], "0");
    kafka.compact_eagerly("feed.users", &[]);
    acme.write(delete(0));
    acme.admin(Method::DELETE, "/tenants/erased").expect(202);
    // The next writer must finish the tombstones.
    acme.wipe();
    wait_for_cleaner(&kafka, &acme, |key, value| {
        value.is_some() && (key == r#"["acme",1,"0"]"# || key.starts_with(r#"["erased",1,"#))
    });

    acme.put_collection("users", json!({ "history": "1h", "tombstone_retention": "forever" }));
    away.resume();
    acme.wipe();
    for node in [&acme, &away] {
        assert!(node.replica().objects.keys().eq(["1", "2", "tick"]));
        assert_eq!(node.admin(Method::GET, "/damage").expect(200).json(), json!({ "damage": [] }));
    }
    Process::run(scrollgate().args([
        "audit",
        "--kafka",
        &kafka.brokers,
        "--topic-prefix",
        &kafka.prefix,
    ]))
    .success();
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_view_that_missed_a_tombstone_is_rebuilt_beside_the_old_one() {
    let kafka = Kafka::shared();
    let [acme, away] = ["ingest,gateway", "gateway"].map(|roles| one_lane(&kafka, roles));
    acme.write(upserts(0..3, 0));
    away.replica();
    away.stop(Signal::SIGTERM).success();

    shorten(&acme, json!({ "history": "0s", "tombstone_retention": "1s" }));
    kafka.compact_eagerly("feed.users", &[("delete.retention.ms", "1000")]);
    acme.write(delete(0));
    wait_for_cleaner(&kafka, &acme, |key, _| key == r#"["acme",1,"0"]"#);

    away.resume();
    let evidence = eventually("the rebuild", || {
        let damage = away.admin(Method::GET, "/damage").expect(200).json();
        damage["damage"].get(0).filter(|it| it["state"] == "ended").cloned()
    });
    assert_eq!(
        (&evidence["recorded"]["count"], &evidence["found"]["count"]),
        (&json!(3), &json!(4))
    );
    assert_eq!(away.replica().objects, acme.replica().objects);
    assert_eq!(away.metric("scrollgate_view_rebuilds_total"), 1.0);
    assert_eq!(away.metric("scrollgate_view_mismatched_feeds"), 0.0);
}

#[test]
fn a_corrupt_cache_is_discarded_without_an_operator() {
    let acme = Acme::embedded();
    acme.write(upserts(0..500, 200));
    let (objects, path) = (acme.replica().objects, acme.data_dir().join("view.cache/data.mdb"));
    let harms: [fn(&mut Vec<u8>); 4] = [
        |file| file.fill(0xa5),
        |file| file.truncate(file.len() / 2),
        |file| file.chunks_mut(4096).skip(2).for_each(|page| page[..200].fill(0x7f)),
        |file| (1..file.len()).for_each(|at| file[at] ^= u8::from(file[at - 1..=at] == *b"xx")),
    ];
    for (harm, signal) in
        harms.into_iter().zip([Signal::SIGTERM, Signal::SIGKILL].into_iter().cycle())
    {
        acme.stop(signal);
        let mut file = fs::read(&path).unwrap();
        harm(&mut file);
        fs::write(&path, file).unwrap();
        acme.resume();
        assert_eq!(acme.replica().objects, objects);
    }
    acme.stop(Signal::SIGKILL);
    acme.resume();
    assert_eq!(
        acme.metric("scrollgate_view_applied_changes_total"),
        0.0,
        "a sound cache was discarded"
    );
}
