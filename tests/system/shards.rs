//! Sharded gateways on Kafka. There are two shards, and each gateway forwards the requests for
//! tenants that the other one holds.

use std::{process::Command, thread};

use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Browser, Call, Kafka, Mock, Node, Process, Replica, Signal, free_ports, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{field_values, upserts};

/// One tenant for each shard. With 4 lanes, the partitioner of Kafka's Java client assigns these
/// names to lanes 0 and 3, which belong to shards 0 and 1.
const TENANTS: [&str; 2] = ["21", "abc"];

/// One worker and two gateways. Gateway n holds `TENANTS[n]`, whose key is `keys[n]`.
pub struct ShardedDeployment {
    kafka: Kafka,
    pub worker: Node,
    pub gateways: [Node; 2],
    pub keys: [String; 2],
}

/// Makes a gateway the shard with this index. `urls` lists the private URLs of all shards.
pub fn configure_shard(serve: &mut Command, index: usize, urls: &[String]) {
    serve.env("SCROLLGATE_SHARD", index.to_string()).env("SCROLLGATE_SHARDS", urls.join(","));
}

impl ShardedDeployment {
    /// Starts the worker and the gateways of a deployment without collections.
    pub fn start_nodes(kafka: &Kafka) -> (Node, [Node; 2]) {
        let port = free_ports();
        let worker = kafka.node("ingest");
        let urls = [port, port + 1].map(|port| format!("http://127.0.0.1:{port}"));
        let gateways = [0, 1].map(|index| {
            let node = Node::start(|serve| {
                serve.env("SCROLLGATE_PRIVATE_LISTEN", &urls[index]["http://".len()..]);
                configure_shard(
                    serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
                    index,
                    &urls,
                );
                kafka.configure(serve, "gateway");
            });
            node.ready()
        });
        (worker, gateways)
    }

    /// Starts the deployment, and writes three objects for tenant 0 and four for tenant 1.
    pub fn start() -> Self {
        let kafka = Kafka::shared();
        let (worker, gateways) = Self::start_nodes(&kafka);
        gateways[0].put_collection("users", json!({}));
        let deployment = Self {
            keys: TENANTS.map(|tenant| gateways[0].new_key(tenant)),
            kafka,
            worker,
            gateways,
        };
        for tenant in 0..2 {
            deployment.write(tenant, upserts(0..3 + tenant as u32, 0));
        }
        deployment
    }

    /// Writes changes for the tenant with this index in [`TENANTS`].
    pub fn write(&self, tenant: usize, changes: Value) {
        self.worker
            .ingest(&format!("collection=users&tenant={}", TENANTS[tenant]), changes.to_string())
            .expect(200);
    }
}

#[test]
#[ignore = "needs Kafka and Chromium; use tests/run"]
fn every_gateway_serves_every_tenant() {
    let deployment = ShardedDeployment::start();
    let ShardedDeployment { gateways, keys, .. } = &deployment;
    for (tenant, key) in keys.iter().enumerate() {
        let owner = &gateways[tenant];
        let forwarder = &gateways[1 - tenant];
        for path in [
            "",
            "/users",
            "/users?limit=1",
            "/users?since=2020-01-01T00:00:00%2B02:00&limit=1",
            "/_all?since=2020-01-01T00:00:00+02:00",
            "/_all?format=json",
            "/users/digests",
            "/users/objects?id=1",
            "/users?cursor=x",
        ] {
            let on_behalf = forwarder
                .admin(Method::GET, &format!("/tenants/{}/feed{path}", TENANTS[tenant]))
                .reply();
            let [direct, forwarded] =
                [owner, forwarder].map(|gateway| gateway.feed(key, path).reply());
            assert_eq!(
                (direct.status, direct.text(), direct.next_page()),
                (forwarded.status, forwarded.text(), forwarded.next_page())
            );
            assert_eq!(on_behalf.text(), direct.text());
        }
        // Each gateway has applied only the changes of its own tenant.
        assert_eq!(owner.metric("scrollgate_view_applied_changes_total"), 3.0 + tenant as f64);
        assert_eq!(
            forwarder
                .feed(key, "/users")
                .header("accept-encoding", "gzip")
                .reply()
                .header("content-encoding"),
            Some("gzip")
        );
        let page = forwarder.admin(Method::GET, "/tenants?limit=1").expect(200);
        let rest = forwarder
            .admin(Method::GET, &format!("/tenants{}", page.next_page().unwrap()))
            .expect(200);
        assert_eq!(
            [&page, &rest].map(|reply| reply.json()["tenants"][0]["tenant"].take()),
            TENANTS
        );
        assert_eq!(rest.next_page(), None);
    }

    // Hints and streams work through the gateway that does not hold the tenant.
    let forwarder = &gateways[0];
    let receiver = Mock::always(204);
    forwarder
        .public(Method::POST, "/hints")
        .bearer_auth(&keys[1])
        .json(&json!({ "url": receiver.url("/") }))
        .expect(201);
    receiver.request(0);
    let mut stream = forwarder.feed(&keys[1], "/_all").header("prefer", "stream").open();
    stream.until_checkpoint();
    deployment.write(1, upserts(9..10, 0));
    assert_eq!(stream.next_changes()[0]["object_id"], "9");
    receiver.request(1);

    // The console, the export and the admin routes cover both shards.
    let browser = Browser::start();
    browser.open(&(forwarder.private_url() + "/console"));
    browser.type_into("//input", &format!("{ADMIN_TOKEN}\n"));
    browser.wait_for("document.body.innerText.match(/verified/g)?.length === 4");
    let file = forwarder.data_dir().join("export");
    assert!(
        Process::run(forwarder.command(&["export"]).arg(&file))
            .success()
            .contains("2 feeds with 8 objects")
    );
    let repair = forwarder
        .admin(Method::POST, "/ingest?tenant=abc&collection=users&mode=repair")
        .json(&upserts(0..1, 1));
    assert_eq!(repair.expect(200).json()["applied"], 1);
    forwarder.admin(Method::DELETE, "/tenants/21").expect(202);
    forwarder.admin(Method::DELETE, "/collections/users").expect_problem(409, "not_empty", "abc");
    forwarder.stop(Signal::SIGTERM).success();
    stream.wait_for_end();
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_shard_that_is_down_or_misconfigured_affects_only_its_own_tenants() {
    let deployment = ShardedDeployment::start();
    let ShardedDeployment { gateways: [up, down], keys, kafka, .. } = &deployment;
    let mut replica = Replica::bootstrap(up, &keys[1], "users");
    let urls = [up, down].map(Node::private_url);
    let mut stream = up.feed(&keys[1], "/users").header("prefer", "stream").open();
    down.stop(Signal::SIGKILL);
    stream.wait_for_end();
    let expect_unavailable =
        || up.feed(&keys[1], "/users").expect_problem(503, "unavailable", "shard 1");
    assert!(expect_unavailable().header("retry-after").is_some());
    up.admin(Method::GET, "/tenants").expect(503);
    let lanes = up.admin(Method::GET, "/lanes").expect(200).json();
    assert_eq!(
        field_values(lanes["lanes"].as_array().unwrap(), "settled"),
        json!([true, false, true, false])
    );
    assert!(up.is_ready() && Replica::bootstrap(up, &keys[0], "users").objects.len() == 3);

    // Misconfigure the second gateway as shard 0, so that each gateway treats the other as shard 1.
    // The request must fail, and must not be forwarded in a loop.
    down.reconfigure(|serve| configure_shard(serve, 0, &[urls[1].clone(), urls[0].clone()]));
    down.resume();
    expect_unavailable();
    assert_eq!(down.metric("scrollgate_forwarded_requests_total"), 0.0);

    // The cursor also works on a gateway that is not sharded.
    deployment.write(1, upserts(9..10, 0));
    replica.sync(&kafka.node("gateway"), &keys[1], "users");
    assert_eq!(replica.changes_read, 5);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_stalled_reader_applies_backpressure_through_the_forwarding_gateway() {
    let deployment = ShardedDeployment::start();
    let ShardedDeployment { gateways: [forwarder, owner], keys, .. } = &deployment;
    for part in 0..4 {
        deployment.write(1, upserts(100 + part * 25..125 + part * 25, 1_000_000));
    }
    let mut stream = forwarder.feed(&keys[1], "/users").header("prefer", "stream").open();
    let served = || owner.metric("scrollgate_served_changes_total");
    wait_until("the stream to stall", || {
        let before = served();
        thread::sleep(std::time::Duration::from_secs(1));
        before == served()
    });
    assert!(served() < 50.0, "{}", served());
    assert_eq!(stream.until_checkpoint().len(), 105);
}
