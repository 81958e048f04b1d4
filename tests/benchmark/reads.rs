//! The `reads` and `accounts` parts: the throughput of pages, and of polls that find no change.
//!
//! The gateway's responses are recorded once and stored in the peers. The peers then serve the same
//! bytes without having to compute them.

use std::fs;

use scrollgate_harness::{Broker, Call, Node, client};
use serde_json::json;

use crate::{
    deployment::{BATCH_SIZE, Deployment, batch_ids},
    http::{bearer_header, calls_per_second, request},
    measure::{median_of_runs, print_comparison},
    peers, wrk,
};

pub const TENANTS: u32 = 100;
pub const PAGES_PER_TENANT: u32 = 3;

/// The text of a request, and the response body that it must return.
pub struct Exchange {
    request: String,
    response: String,
}

/// The exchanges of reading one feed of every tenant to its end.
#[derive(Default)]
pub struct Recording {
    /// The full pages.
    pub pages: Vec<Exchange>,
    /// For each tenant, the request after its last page, which finds no change.
    pub polls: Vec<Exchange>,
}

/// Reads `feed` to its end with each of the keys, and records the exchanges.
pub fn record(gateway: &Node, keys: &[String], feed: &str) -> Recording {
    let mut recording = Recording::default();
    for key in keys {
        let mut cursor = String::new();
        for page in 0..=PAGES_PER_TENANT {
            let path = format!("/{feed}?cursor={cursor}");
            let reply = gateway.feed(key, &path).expect(200);
            let lines = reply.lines();
            let changes = lines.iter().filter(|line| line["operation"] == "upsert").count();
            assert_eq!(changes, if page < PAGES_PER_TENANT { BATCH_SIZE as usize } else { 0 });
            cursor = lines.last().unwrap()["cursor"].as_str().unwrap().into();
            let request = request(&format!("GET /feed{path}"), &bearer_header(key), "");
            let exchange = Exchange { request, response: reply.text().into() };
            if page < PAGES_PER_TENANT {
                recording.pages.push(exchange);
            } else {
                recording.polls.push(exchange);
            }
        }
    }
    recording
}

/// Records a poll at the end of `feed`.
pub fn record_empty_poll(gateway: &Node, key: &str, feed: &str) -> Exchange {
    let end = gateway.feed(key, &format!("/{feed}?cursor=now")).expect(200);
    let target = format!("GET /feed/{feed}?cursor={}", end.json()["cursor"].as_str().unwrap());
    Exchange { request: request(&target, &bearer_header(key), ""), response: end.text().into() }
}

/// Stores each response in a peer, by calling `store` with a name and the body. Returns the
/// exchanges that fetch those responses from the peer.
fn copy_to_peer(exchanges: &[Exchange], prefix: &str, store: impl Fn(&str, &str)) -> Vec<Exchange> {
    let mut copies = Vec::new();
    for (number, Exchange { response, .. }) in exchanges.iter().enumerate() {
        let name = format!("{prefix}-{number}");
        store(&name, response);
        let request = request(&format!("GET /{name}"), "", "");
        copies.push(Exchange { request, response: response.clone() });
    }
    copies
}

/// Sends the recorded requests repeatedly, validates the responses, and returns the requests per
/// second.
pub fn replay(url: &str, connections: usize, exchanges: &[Exchange]) -> f64 {
    calls_per_second(url, connections, async |connection, number| {
        // The stride of 7 visits every exchange, and sends consecutive calls to different tenants.
        let Exchange { request, response: expected } = &exchanges[number * 7 % exchanges.len()];
        let actual = connection.call(request).await;
        // Compare only the length and the last 1,000 bytes, because comparing whole pages would
        // cost as much CPU as serving them.
        let tail = &expected.as_bytes()[expected.len().saturating_sub(1_000)..];
        assert!(actual.len() == expected.len() && actual.ends_with(tail));
    })
}

/// Does the same as [`replay`] with wrk, which checks only the status of each response.
fn replay_with_wrk(url: &str, connections: usize, exchanges: &[Exchange]) -> f64 {
    let requests: Vec<_> = exchanges.iter().map(|exchange| &*exchange.request).collect();
    wrk::requests_per_second(url, connections, &requests)
}

/// The `reads` part.
pub fn pages_and_polls(broker: &Broker) {
    let deployment = Deployment::in_one_process(broker);
    let gateway = &deployment.gateway;
    let url = gateway.public_url();
    deployment
        .write_batches(0..TENANTS * PAGES_PER_TENANT, |id| (id / BATCH_SIZE % TENANTS).to_string());
    let keys: Vec<_> = (0..TENANTS).map(|tenant| gateway.new_key(&tenant.to_string())).collect();
    let Recording { pages, polls } = record(gateway, &keys, "things");
    let account_pages = record(gateway, &keys, "_all").pages;

    let nginx = peers::nginx();
    let durable_streams = peers::durable_streams();
    let save = |name: &str, text: &str| fs::write(nginx.directory.path().join(name), text).unwrap();
    let nginx_pages = copy_to_peer(&pages, "page", save);
    let nginx_polls = copy_to_peer(&polls, "poll", save);
    let durable_streams = durable_streams.map(|server| {
        let pages = copy_to_peer(&pages, "page", |name, text| {
            let put = client().put(format!("{}/{name}", server.url));
            put.header("content-type", "text/plain").body(text.to_owned()).expect(201);
        });
        (server, pages)
    });

    let [gateway_rate, nginx_rate, durable_streams_rate, account_rate] = median_of_runs(|_| {
        [
            replay(&url, 16, &pages),
            replay(&nginx.url, 16, &nginx_pages),
            durable_streams.as_ref().map_or(f64::NAN, |(peer, pages)| replay(&peer.url, 16, pages)),
            replay(&url, 16, &account_pages),
        ]
    });
    print_comparison("pages/s", gateway_rate, "nginx", nginx_rate).target_at_least(0.8);
    peers::print_against_durable_streams("pages/s", gateway_rate, durable_streams_rate);
    print_comparison("pages/s of the whole account", account_rate, "one feed", gateway_rate)
        .target_at_least(0.5);

    let [gateway_rate, nginx_rate, gateway_wrk_rate, nginx_wrk_rate] = median_of_runs(|_| {
        [
            replay(&url, 256, &polls),
            replay(&nginx.url, 256, &nginx_polls),
            replay_with_wrk(&url, 256, &polls),
            replay_with_wrk(&nginx.url, 256, &nginx_polls),
        ]
    });
    print_comparison("empty polls/s", gateway_rate, "nginx", nginx_rate);
    print_comparison("empty polls/s under wrk", gateway_wrk_rate, "nginx", nginx_wrk_rate)
        .target_at_least(0.7);
}

/// Starts a deployment in which every tenant has one object in each of `collections` collections.
/// Returns the deployment, and an empty poll of each tenant's account.
fn prepare_account_polls(broker: &Broker, collections: u32) -> (Deployment, Vec<Exchange>) {
    let deployment = Deployment::start(broker);
    let Deployment { worker, gateway, .. } = &deployment;
    let names = (1..collections).map(|number| format!("c{number}")).chain(["things".into()]);
    let changes = (0..TENANTS).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    let body = json!(changes.collect::<Vec<_>>()).to_string();
    for name in names {
        gateway.put_collection(&name, json!({}));
        worker.ingest(&format!("collection={name}"), body.clone()).expect(200);
    }
    let poll =
        |tenant: u32| record_empty_poll(gateway, &gateway.new_key(&tenant.to_string()), "_all");
    let polls = (0..TENANTS).map(poll).collect();
    (deployment, polls)
}

/// Gives a new tenant one object that has been written `updates` times. Returns its account's bootstrap.
fn prepare_bootstrap(Deployment { worker, gateway, .. }: &Deployment, updates: u32) -> Exchange {
    let tenant = format!("updated-{updates}");
    for batch in 0..updates / BATCH_SIZE {
        let objects = batch_ids(batch).map(|update| json!({ "id": 1, "update": update }));
        let body = json!(objects.collect::<Vec<_>>()).to_string();
        let query = format!("collection=things&format=objects&tenant={tenant}");
        assert_eq!(worker.ingest(&query, body).expect(200).json()["applied"], BATCH_SIZE);
    }
    let key = gateway.new_key(&tenant);
    let page = gateway.feed(&key, "/_all").expect(200);
    assert_eq!(page.lines().len(), 2);
    let request = request("GET /feed/_all", &bearer_header(&key), "");
    Exchange { request, response: page.text().into() }
}

/// The `accounts` part: compares empty polls of accounts with 25 collections and with one, and the
/// bootstraps of one object after 100,000 updates and after 10,000.
pub fn accounts(broker: &Broker) {
    let setups = [1, 25].map(|collections| prepare_account_polls(broker, collections));
    let [with_one, with_many] = median_of_runs(|_| {
        setups
            .each_ref()
            .map(|(deployment, polls)| replay(&deployment.gateway.public_url(), 256, polls))
    });
    print_comparison("empty polls/s of 25 collections", with_many, "of one", with_one)
        .target_at_least(0.9);

    let [(deployment, _), _] = &setups;
    let bootstraps = [10_000, 100_000].map(|updates| [prepare_bootstrap(deployment, updates)]);
    let url = deployment.gateway.public_url();
    let [after_few, after_many] =
        median_of_runs(|_| bootstraps.each_ref().map(|bootstrap| 1e3 / replay(&url, 1, bootstrap)));
    print_comparison("ms for a bootstrap after 100,000 updates", after_many, "10,000", after_few)
        .target_at_most(1.2);
}
