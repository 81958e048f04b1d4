//! Gateways in two shards, on Kafka.

use std::{process::Command, thread};

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Browser, Call, Kafka, Mock, Node, Process, Replica, Signal, free_ports, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{each, upserts};

/// With 4 lanes, Kafka's Java client puts these on lanes 0 and 3, and so in shards 0 and 1.
const TENANTS: [&str; 2] = ["21", "abc"];

struct Sharded {
    kafka: Kafka,
    worker: Node,
    gateways: [Node; 2],
    keys: [String; 2],
}

fn shard(serve: &mut Command, own: usize, urls: &[String]) {
    serve.env("SCROLLGATE_SHARD", own.to_string()).env("SCROLLGATE_SHARDS", urls.join(","));
}

impl Sharded {
    fn start() -> Self {
        let (kafka, port) = (Kafka::shared(), free_ports());
        let (worker, urls) =
            (kafka.node("ingest"), [port, port + 1].map(|it| format!("http://127.0.0.1:{it}")));
        let gateways = [0, 1].map(|own| {
            let node = Node::start(|serve| {
                serve.env("SCROLLGATE_PRIVATE_LISTEN", &urls[own]["http://".len()..]);
                shard(serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"), own, &urls);
                kafka.configure(serve, "gateway");
            });
            node.ready()
        });
        gateways[0].put_collection("users", json!({}));
        let sharded = Self {
            keys: TENANTS.map(|tenant| gateways[0].new_key(tenant)),
            kafka,
            worker,
            gateways,
        };
        (0..2).for_each(|tenant| sharded.write(tenant, upserts(0..3 + tenant as u32, 0)));
        sharded
    }

    fn write(&self, tenant: usize, changes: Value) {
        self.worker
            .ingest(&format!("collection=users&tenant={}", TENANTS[tenant]), changes.to_string())
            .expect(200);
    }
}

#[test]
#[ignore = "needs Kafka and Chromium; use tests/run"]
fn every_gateway_answers_for_every_tenant() {
    let sharded = Sharded::start();
    let Sharded { gateways, keys, .. } = &sharded;
    for (tenant, key) in keys.iter().enumerate() {
        let (near, far) = (&gateways[tenant], &gateways[1 - tenant]);
        for path in [
            "",
            "/users",
            "/users?limit=1",
            "/_all?format=json",
            "/users/digests",
            "/users/objects?id=1",
            "/users?cursor=x",
        ] {
            let on_behalf =
                far.admin(Method::GET, &format!("/tenants/{}/feed{path}", TENANTS[tenant])).reply();
            let [direct, passed] = [near, far].map(|gateway| gateway.feed(key, path).reply());
            assert_eq!(
                (direct.status, direct.text(), direct.next()),
                (passed.status, passed.text(), passed.next())
            );
            assert_eq!(on_behalf.text(), direct.text());
        }
        assert_eq!(near.metric("scrollgate_view_applied_changes_total"), 3.0 + tenant as f64);
        assert_eq!(
            far.feed(key, "/users")
                .header("accept-encoding", "gzip")
                .reply()
                .header("content-encoding"),
            Some("gzip")
        );
        let page = far.admin(Method::GET, "/tenants?limit=1").expect(200);
        let rest = far.admin(Method::GET, &format!("/tenants{}", page.next().unwrap())).expect(200);
        assert_eq!([&page, &rest].map(|it| it.json()["tenants"][0]["tenant"].take()), TENANTS);
        assert_eq!(rest.next(), None);
    }

    let (far, receiver) = (&gateways[0], Mock::always(204));
    far.public(Method::POST, "/hints")
        .bearer_auth(&keys[1])
        .json(&json!({ "url": receiver.url("/") }))
        .expect(201);
    receiver.request(0);
    let mut stream = far.feed(&keys[1], "/_all").header("prefer", "stream").open();
    stream.until_checkpoint();
    sharded.write(1, upserts(9..10, 0));
    assert_eq!(stream.next_changes()[0]["object_id"], "9");
    receiver.request(1);

    let browser = Browser::start();
    browser.open(&(far.private_url() + "/console"));
    browser.type_into("//input", &format!("{ADMIN_TOKEN}\n"));
    browser.until("document.body.innerText.match(/verified/g)?.length === 4");
    let file = far.data_dir().join("export");
    assert!(
        Process::run(far.command(&["export"]).arg(&file))
            .success()
            .contains("2 feeds with 8 objects")
    );
    let repair = far
        .admin(Method::POST, "/ingest?tenant=abc&collection=users&mode=repair")
        .json(&upserts(0..1, 1));
    assert_eq!(repair.expect(200).json()["applied"], 1);
    far.admin(Method::DELETE, "/tenants/21").expect(202);
    far.admin(Method::DELETE, "/collections/users").problem(409, "not_empty", "abc");
    far.stop(Signal::SIGTERM).success();
    stream.wait_for_end();
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_shard_that_is_down_or_disagrees_costs_only_its_own_tenants() {
    let sharded = Sharded::start();
    let Sharded { gateways: [up, down], keys, kafka, .. } = &sharded;
    let (mut replica, urls) =
        (Replica::of(up, &keys[1], "users"), [up, down].map(Node::private_url));
    let mut stream = up.feed(&keys[1], "/users").header("prefer", "stream").open();
    down.stop(Signal::SIGKILL);
    stream.wait_for_end();
    let refusal = || up.feed(&keys[1], "/users").problem(503, "unavailable", "shard 1");
    assert!(refusal().header("retry-after").is_some());
    up.admin(Method::GET, "/tenants").expect(503);
    let lanes = up.admin(Method::GET, "/lanes").expect(200).json();
    assert_eq!(
        each(lanes["lanes"].as_array().unwrap(), "settled"),
        json!([true, false, true, false])
    );
    assert!(up.is_ready() && Replica::of(up, &keys[0], "users").objects.len() == 3);

    // Each now takes the other for shard 1.
    down.reconfigure(|serve| shard(serve, 0, &[urls[1].clone(), urls[0].clone()]));
    down.resume();
    refusal();
    assert_eq!(down.metric("scrollgate_forwarded_requests_total"), 0.0);

    sharded.write(1, upserts(9..10, 0));
    replica.sync(&kafka.node("gateway"), &keys[1], "users");
    assert_eq!(replica.changes_read, 5);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_reader_that_stops_holds_the_other_shard_back() {
    let sharded = Sharded::start();
    let Sharded { gateways: [far, near], keys, .. } = &sharded;
    (0..4).for_each(|part| sharded.write(1, upserts(100 + part * 25..125 + part * 25, 1_000_000)));
    let mut stream = far.feed(&keys[1], "/users").header("prefer", "stream").open();
    let served = || near.metric("scrollgate_served_changes_total");
    wait_until("the stream to stand still", || {
        let before = served();
        thread::sleep(std::time::Duration::from_secs(1));
        before == served()
    });
    assert!(served() < 50.0, "{}", served());
    assert_eq!(stream.until_checkpoint().len(), 105);
}
