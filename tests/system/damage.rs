//! Data in Kafka that is lost or corrupted. The damage must be detected, and must not affect other
//! feeds.

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Browser, Call, Kafka, RawRecord, Replica, Signal, eventually, wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    loading_and_deletion::{empty_feed, finish_loading},
    moves::run,
};

/// Waits until the replica's cursor has expired, and asserts that it gets no changes until then.
fn wait_for_410(acme: &Acme, replica: &Replica) {
    wait_until("410", || {
        let page = acme.users(&format!("?cursor={}", replica.cursor)).reply();
        // Until the gateway notices the loss, its view still holds everything up to the cursor. It
        // may therefore respond with a checkpoint, but with nothing else.
        assert!(page.status != 200 || page.lines().len() == 1, "{}", page.text());
        page.status == 410
    });
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_topic_recreated_under_a_running_node_expires_its_cursors() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    acme.put_collection("teams", json!({}));
    acme.write(json!({ "collection": "teams", "object": { "id": 1 } }));
    acme.write(upserts(0..5, 0));
    let old = acme.replica();
    let mut teams = Replica::bootstrap(&acme, &acme.key, "teams");

    kafka.delete("feed.users");
    wait_for_410(&acme, &old);
    // The old cursor must stay expired when the new topic grows past its position.
    acme.write_until_decided(&upserts(3..20, 0));
    wait_for_410(&acme, &old);
    assert_eq!(acme.replica().objects.len(), 17);
    teams.sync(&acme, &acme.key, "teams");
    assert_eq!(teams.changes_read, 1);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_gateway_detects_a_topic_that_was_recreated_while_it_was_offline() {
    let kafka = Kafka::shared();
    let [offline, other] = ["gateway", "ingest,gateway"].map(|roles| Acme::on(kafka.node(roles)));
    other.write(upserts(0..5, 0));
    let old = offline.replica();
    offline.stop(Signal::SIGTERM).success();
    other.stop(Signal::SIGTERM).success();

    kafka.delete("feed.users");
    other.resume();
    other.write_until_decided(&upserts(100..150, 0));
    offline.resume();
    offline.users(&format!("?cursor={}", old.cursor)).expect_problem(
        410,
        "cursor_expired",
        "read again",
    );
    assert_eq!(offline.replica().objects, other.replica().objects);
    assert_eq!(offline.replica().objects.len(), 50);
}

/// Gives acme three objects, and removes one from the topic. Returns the `round` that the object of each
/// of the tenants 0 to 39 has afterwards.
fn lose_a_record(kafka: &Kafka, acme: &Acme) -> u32 {
    let shorten = acme.admin(Method::PUT, "/collections/users?confirm=true");
    shorten.json(&json!({ "history": "0s" })).expect(200);
    kafka.compact_eagerly("feed.users", &[]);
    acme.write(upserts(0..3, 0));

    // Remove one record from the topic: write a tombstone for its key, and keep writing to other
    // tenants until compaction has run. This also shows that a plain consumer can read the records.
    let victim = kafka
        .records("feed.users")
        .into_iter()
        .find(|record| record.key == r#"["acme",1,"1"]"#)
        .unwrap();
    let line: Value = serde_json::from_str(victim.value.as_ref().unwrap()).unwrap();
    assert_eq!(line["object"]["id"], 1);
    let tombstone = RawRecord { value: None, headers: Vec::new(), ..victim };
    kafka.produce("feed.users", &tombstone);
    let mut round = 0;
    wait_until("compaction to remove the record", || {
        round += 1;
        acme.write(
            (0..40)
                .map(|tenant| json!({ "tenant": tenant, "object": { "id": 1, "round": round } }))
                .collect(),
        );
        let records = kafka.records("feed.users");
        !records.iter().any(|record| record.key == tombstone.key && record.value.is_some())
    });
    round
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_fill_withholds_only_the_projection_of_a_feed_that_lost_a_record() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    lose_a_record(&kafka, &acme);
    let fill = |name: &str| {
        acme.put_collection("users", json!({ "projections": { name: { "include": ["/id"] } } }));
        let path = format!("/collections/users/projections/{name}");
        wait_until("the fill", || {
            acme.admin(Method::GET, &path).expect(200).json()["loading"] == false
        });
        let (_, key) = acme.create_key(json!({ "projection": name }));
        acme.feed(&key, "/users").expect(503);
        let rejects = || acme.admin(Method::GET, "/rejects?tenant=acme").expect(200);
        wait_until("the report", || rejects().text().contains(&format!("projection {name}:")));

        // The records that compaction has removed from the other feeds were superseded.
        let tenants = Vec::from_iter((0..40).map(|tenant: u32| tenant.to_string()));
        let settings = json!({ "tenants": tenants, "projection": name });
        let partner = acme.admin(Method::POST, "/keys").json(&settings).expect(201).json();
        let list =
            acme.public(Method::GET, "/tenants").bearer_auth(partner["key"].as_str().unwrap());
        assert!(!list.expect(200).text().contains("loading"));
        key
    };
    // The view still has the lost record, so the original feed shows no damage at first.
    let before_wipe = fill("v1");
    acme.wipe();
    let after_wipe = fill("v2");

    empty_feed(&acme);
    acme.write(upserts(0..3, 0));
    finish_loading(&acme);
    for key in [before_wipe, after_wipe] {
        assert_eq!(Replica::bootstrap(&acme, &key, "users").objects.len(), 3);
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_fill_withholds_the_projection_of_a_feed_that_lost_an_imported_record() {
    let (kafka, old, files) = (Kafka::shared(), Acme::embedded(), tempfile::tempdir().unwrap());
    old.write(upserts(0..3, 0));
    old.ingest("tenant=21&collection=users", upserts(0..3, 0).to_string()).expect(200);
    run(&old, files.path(), "export full").success();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    run(&acme, files.path(), "import full").success();
    // So the record that is lost is an imported one.
    assert_eq!(acme.write(upserts(0..3, 0))["unchanged"], 3);
    lose_a_record(&kafka, &acme);

    acme.put_collection("users", json!({ "projections": { "v1": { "include": ["/id"] } } }));
    wait_until("the fill", || {
        acme.admin(Method::GET, "/collections/users/projections/v1").expect(200).json()["loading"]
            == false
    });
    for (tenant, status) in [("acme", 503), ("21", 200)] {
        let key = acme.admin(Method::POST, &format!("/tenants/{tenant}/keys"));
        let key = key.json(&json!({ "projection": "v1" })).expect(201).json();
        acme.feed(key["key"].as_str().unwrap(), "/users").expect(status);
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_feed_that_lost_a_record_is_quarantined_until_it_is_reloaded() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let round = lose_a_record(&kafka, &acme);

    // The view still has the lost record, so the damage appears only once the view is rebuilt.
    assert_eq!(acme.metric("scrollgate_view_mismatched_feeds"), 0.0);
    acme.wipe();
    acme.users("").expect_problem(503, "unavailable", "disagrees");
    wait_until("the mismatch metric to rise", || {
        acme.metric("scrollgate_view_mismatched_feeds") == 1.0
    });
    let damage_report =
        || acme.admin(Method::GET, "/damage").expect(200).json()["damage"][0].take();
    let found = damage_report();
    let summary = json!([
        found["tenant"],
        found["state"],
        found["recorded"]["count"],
        found["found"]["count"]
    ]);
    assert_eq!(summary, json!(["acme", "quarantined", 3, 2]));
    assert_eq!(acme.feed(&acme.key, "").expect(200).json()["feeds"][0]["damaged"], true);
    let browser = Browser::start();
    browser.open(&(acme.private_url() + "/console"));
    browser.type_into("//input", &format!("{ADMIN_TOKEN}\n"));
    browser.wait_for("/1 damaged[^]*acme\\s+users\\s+quarantined/.test(document.body.innerText)");
    let response = acme.post("", upserts(7..8, 0).to_string()).expect(409).json();
    assert_eq!(response["rejected"][0]["code"], "feed_damaged");
    // The other tenants are unaffected.
    for tenant in 0..40 {
        let replica = Replica::bootstrap(&acme, &acme.new_key(&tenant.to_string()), "users");
        assert_eq!(replica.objects["1"]["round"], round);
    }

    // Emptying and reloading the feed repairs it, and the damage report is kept.
    empty_feed(&acme);
    acme.write(upserts(0..3, 0));
    finish_loading(&acme);
    assert_eq!(acme.replica().objects.len(), 3);
    assert_eq!(
        (&damage_report()["state"], &damage_report()["found"]),
        (&"ended".into(), &found["found"])
    );
    wait_until("the mismatch metric to fall", || {
        acme.metric("scrollgate_view_mismatched_feeds") == 0.0
    });
    acme.wipe();
    assert_eq!(acme.replica().objects.len(), 3);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn malformed_records_from_another_producer_block_nothing() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let junk = |partition| RawRecord {
        partition,
        key: "junk".into(),
        value: Some("{".into()),
        ..RawRecord::default()
    };
    for topic in ["inbox", "feed.users", "positions", "receipts", "rejects", "control"] {
        for partition in 0..kafka.partitions(topic) {
            kafka.produce(topic, &junk(partition));
        }
    }
    acme.write(upserts(0..3, 0));
    assert_eq!(acme.replica().objects.len(), 3);
    let reject = eventually("a reject for each lane", || {
        acme.admin(Method::GET, "/rejects").expect(200).json()["rejects"].get(3).cloned()
    });
    assert_eq!(reject["code"], "malformed_record");
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_duplicate_of_an_older_record_is_skipped() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    for round in 0..2 {
        acme.write(upserts(0..2, round));
    }
    let mut replica = acme.replica();
    kafka.produce("feed.users", &kafka.records("feed.users")[0]);
    acme.write_until_decided(&upserts(2..3, 0));
    acme.wipe();
    replica.sync(&acme, &acme.key, "users");
    assert_eq!(replica.changes_read, 5);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_recreated_inbox_stops_its_lanes_until_the_runbook_is_followed() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    acme.write(upserts(0..1, 0));
    acme.write(upserts(1..2, 0));
    let mut replica = acme.replica();

    kafka.delete("inbox");
    kafka.create("inbox", 4, &[("retention.ms", "-1")]);
    wait_until("the error in the log", || acme.log().contains("the inbox has been recreated"));
    assert!(!acme.is_ready());

    // Follow `docs/runbook.md`: stop the workers, delete the `positions` topic, and start them
    // again.
    acme.stop(Signal::SIGTERM).success();
    kafka.delete("positions");
    acme.resume();
    acme.write(upserts(2..3, 0));
    replica.sync(&acme, &acme.key, "users");
    assert_eq!(replica.changes_read, 3);
}
