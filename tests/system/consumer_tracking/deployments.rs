//! Consumers with several gateways, with shards, with mistakes in the topic, and at format level 1.

use std::collections::BTreeMap;

use reqwest::Method;
use scrollgate_harness::{Call, Kafka, Node, Release, Replica, assert_mentions, wait_until};
use scrollgate_protocol::Cursor;
use serde_json::json;

use super::{admin_list, post_report, read, report_of, wait_for, wait_for_list, wrong_report_of};
use crate::{
    acme::{Acme, upserts},
    shards::ShardedDeployment,
};

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn gateways_agree_on_a_consumer_that_moves_between_them() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let other = kafka.node("gateway");
    let gateways = [&acme.node, &other];
    acme.write(upserts(0..6, 0));
    let (id, key) = acme.create_key(json!({}));
    let mut copy = Replica::default();
    for gateway in gateways.iter().cycle().take(6) {
        let page = gateway.feed(&key, &format!("/users?limit=1&cursor={}", copy.cursor));
        copy.apply(&page.expect(200).lines());
    }
    for gateway in gateways {
        wait_for(gateway, "changes_behind", json!([[1]]));
    }
    post_report(&other, &key, "users", &wrong_report_of(&copy)).expect(204);
    post_report(&acme, &key, "users", &report_of(&copy)).expect(204);
    wait_for(&acme, "changes_behind copy", json!([[0, "verified"]]));
    wait_for(&other, "changes_behind copy", json!([[0, "verified"]]));
    other.wipe();
    wait_for(&other, "key_id changes_behind copy", json!([[id, 0, "verified"]]));

    // Tombstones let compaction remove a revoked key's position and verdict.
    acme.admin(Method::DELETE, &format!("/tenants/acme/keys/{id}")).expect(204);
    wait_until("the tombstones", || {
        let records = kafka.records("consumers").into_iter().filter(|record| record.key != "probe");
        let latest: BTreeMap<_, _> = records.map(|record| (record.key, record.value)).collect();
        latest.len() == 2 && latest.values().all(Option::is_none)
    });
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_consumer_that_is_ahead_of_this_gateways_view_is_not_behind() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    acme.write(upserts(0..3, 0));
    let first = read(&acme, &acme.key, "/users?limit=1");
    read(&acme, &acme.key, &format!("/users?cursor={first}"));
    wait_for(&acme, "changes_behind", json!([[2]]));

    // Write the record of a gateway that has already served a later change.
    let records = kafka.records("consumers");
    let mut record = records.into_iter().rfind(|record| record.key != "probe").unwrap();
    let mut value: serde_json::Value = serde_json::from_str(&record.value.unwrap()).unwrap();
    let first: Cursor = first.parse().unwrap();
    let position = &mut value["state"]["position"];
    position["cursor"] = json!(Cursor { after: first.after + 100, ..first }.to_string());
    position["marks"] = json!({});
    record.value = Some(value.to_string());
    kafka.produce("consumers", &record);
    wait_for(&acme, "changes_behind seconds_behind", json!([[0, 0]]));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn every_shard_lists_all_consumers_and_accepts_every_report() {
    let ShardedDeployment { gateways, keys, .. } = &ShardedDeployment::start();
    // Each tenant uses the gateway that does not hold it.
    let copies =
        [0, 1].map(|tenant| Replica::bootstrap(&gateways[1 - tenant], &keys[tenant], "users"));
    post_report(&gateways[1], &keys[0], "users", &report_of(&copies[0])).expect(204);
    post_report(&gateways[0], &keys[1], "users", &wrong_report_of(&copies[1])).expect(204);
    post_report(&gateways[0], &keys[1], "users", &report_of(&copies[0])).expect(400);
    let link = gateways[0].admin(Method::POST, "/tenants/abc/portal").expect(201).json();

    for gateway in gateways {
        wait_for(gateway, "tenant copy", json!([["21", "verified"], ["abc", "wrong"]]));
        wait_for_list(|| admin_list(gateway, "?tenant=abc"), "tenant", json!([["abc"]]));
        let own = || {
            gateway.public(Method::GET, "/consumers").bearer_auth(link["token"].as_str().unwrap())
        };
        wait_for_list(own, "tenant", json!([["abc"]]));

        let first = admin_list(gateway, "?limit=1").expect(200);
        let second = admin_list(gateway, first.next_page().unwrap()).expect(200);
        assert_eq!(second.next_page(), None);
        for (page, tenant) in [(first.json(), "21"), (second.json(), "abc")] {
            assert_eq!(page["consumers"][0]["tenant"], tenant);
            assert_eq!(page.as_object().unwrap().len(), 1);
        }
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_wrong_or_deleted_topic_affects_no_read_and_tracking_resumes() {
    let kafka = Kafka::shared();
    kafka.create("consumers", 4, &[("cleanup.policy", "delete")]);
    let acme = Acme::on(kafka.node("ingest,gateway"));
    acme.write(upserts(0..2, 0));
    post_report(&acme, &acme.key, "users", &report_of(&acme.replica())).expect(204);
    wait_until("the cause", || admin_list(&acme, "").expect(503).text().contains("cleanup.policy"));
    assert_mentions(&acme.log(), "consumers are not being tracked");
    assert_eq!(acme.metric("scrollgate_consumer_tracking_up"), 0.0);
    let faults = || acme.admin(Method::GET, "/topics").expect(200).json()["faults"].take();
    wait_until("the fault", || faults()[0]["topic"] == kafka.name("consumers"));
    acme.admin(Method::DELETE, "/tenants/other").expect(202);

    kafka.set("consumers", &[("cleanup.policy", "compact")]);
    wait_for(&acme, "changes_behind copy", json!([[0, "verified"]]));
    assert_eq!(acme.metric("scrollgate_consumer_tracking_up"), 1.0);
    wait_until("the fault to end", || faults() == json!([]));

    kafka.delete("consumers");
    acme.write(upserts(2..3, 0));
    assert_eq!(acme.replica().objects.len(), 3);
    wait_until("the topic to be created again", || kafka.partitions("consumers") == 4);
    read(&acme, &acme.key, "/users");
    wait_for(&acme, "changes_behind", json!([[3]]));
}

#[test]
#[ignore = "needs the first release; use tests/run"]
fn consumers_are_tracked_at_level_1_and_the_first_release_still_opens_the_log() {
    let acme = Acme::on(Node::start(|serve| _ = Release::First.select(serve)).ready());
    acme.write(upserts(0..2, 0));
    Release::Current.replace(&acme);
    post_report(&acme, &acme.key, "users", &report_of(&acme.replica())).expect(204);
    wait_for(&acme, "changes_behind copy", json!([[0, "verified"]]));

    Release::First.replace(&acme);
    acme.write(upserts(2..3, 0));
    assert_eq!(acme.replica().objects.len(), 3);
    Release::Current.replace(&acme);
    wait_for(&acme, "changes_behind copy", json!([[1, "verified"]]));
}
