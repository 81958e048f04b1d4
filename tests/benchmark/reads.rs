//! Pages and empty polls, beside servers that are handed the same bytes ready-made.

use std::fs;

use scrollgate_harness::{Broker, Call, Node, client};
use serde_json::json;

use crate::{
    deployment::{BATCH, Deployment},
    figures::{compare, medians},
    peers,
    wire::{bearer, rate, request},
};

const TENANTS: u32 = 100;
const PAGES: u32 = 3;

/// A request and its answer.
type Exchange = (String, String);

/// Follows each tenant's cursors to the end. Gives the pages, and the polls after them.
fn record(gateway: &Node, keys: &[String], feed: &str) -> [Vec<Exchange>; 2] {
    let (mut pages, mut polls) = (Vec::new(), Vec::new());
    for key in keys {
        let mut cursor = String::new();
        for page in 0..=PAGES {
            let path = format!("/{feed}?cursor={cursor}");
            let answer = gateway.feed(key, &path).expect(200);
            let lines = answer.lines();
            let changes = lines.iter().filter(|line| line["operation"] == "upsert").count();
            assert_eq!(changes, if page < PAGES { BATCH as usize } else { 0 });
            cursor = lines.last().unwrap()["cursor"].as_str().unwrap().into();
            let request = request(&format!("GET /feed{path}"), &bearer(key), "");
            if page < PAGES { &mut pages } else { &mut polls }
                .push((request, answer.text().into()));
        }
    }
    [pages, polls]
}

/// Has a peer `keep` each answer under a name.
fn copy(exchanges: &[Exchange], kind: &str, keep: impl Fn(&str, &str)) -> Vec<Exchange> {
    let copies = exchanges.iter().enumerate().map(|(number, (_, answer))| {
        keep(&format!("{kind}-{number}"), answer);
        (request(&format!("GET /{kind}-{number}"), "", ""), answer.clone())
    });
    copies.collect()
}

fn replay(url: &str, connections: usize, exchanges: &[Exchange]) -> f64 {
    rate(url, connections, async |connection, number| {
        let (request, expected) = &exchanges[number * 7 % exchanges.len()];
        let answer = connection.call(request).await;
        // Comparing whole pages would cost as much as serving them.
        let tail = &expected.as_bytes()[expected.len().saturating_sub(1_000)..];
        assert!(answer.len() == expected.len() && answer.ends_with(tail));
    })
}

pub fn measure(broker: &Broker) {
    let deployment = Deployment::on(broker);
    let (gateway, url) = (&deployment.gateway, deployment.gateway.public_url());
    deployment.fill(0..TENANTS * PAGES, |id| (id / BATCH % TENANTS).to_string());
    let keys: Vec<_> = (0..TENANTS).map(|tenant| gateway.new_key(&tenant.to_string())).collect();
    let [pages, polls] = record(gateway, &keys, "things");
    let [account_pages, _] = record(gateway, &keys, "_all");

    let (nginx, streams) = (peers::nginx(), peers::durable_streams());
    let save = |name: &str, text: &str| fs::write(nginx.directory.path().join(name), text).unwrap();
    let (page_files, poll_files) = (copy(&pages, "page", save), copy(&polls, "poll", save));
    let page_streams = copy(&pages, "page", |name, text| {
        let put = client().put(format!("{}/{name}", streams.url));
        put.header("content-type", "text/plain").body(text.to_owned()).expect(201);
    });

    let [own, files, durable, account] = medians(|_| {
        [
            replay(&url, 16, &pages),
            replay(&nginx.url, 16, &page_files),
            replay(&streams.url, 16, &page_streams),
            replay(&url, 16, &account_pages),
        ]
    });
    compare("pages/s", own, "nginx", files);
    compare("pages/s", own, "Durable Streams", durable);
    compare("pages/s of the whole account", account, "one feed", own);

    let [own, files] =
        medians(|_| [replay(&url, 256, &polls), replay(&nginx.url, 256, &poll_files)]);
    compare("empty polls/s", own, "nginx", files);
}

/// A deployment of its own, in which every tenant has so many collections.
fn account_polls(broker: &Broker, collections: u32) -> (Deployment, Vec<Exchange>) {
    let deployment = Deployment::on(broker);
    let Deployment { worker, gateway, .. } = &deployment;
    let names = (1..collections).map(|number| format!("c{number}")).chain(["things".into()]);
    let changes = (0..TENANTS).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    let body = json!(changes.collect::<Vec<_>>()).to_string();
    for name in names {
        gateway.put_collection(&name, json!({}));
        worker.ingest(&format!("collection={name}"), body.clone()).expect(200);
    }
    let poll = |tenant: u32| {
        let key = gateway.new_key(&tenant.to_string());
        let end = gateway.feed(&key, "/_all?cursor=now").expect(200);
        let line = format!("GET /feed/_all?cursor={}", end.json()["cursor"].as_str().unwrap());
        (request(&line, &bearer(&key), ""), end.text().into())
    };
    let polls = (0..TENANTS).map(poll).collect();
    (deployment, polls)
}

pub fn accounts(broker: &Broker) {
    let sides = [1, 25].map(|collections| account_polls(broker, collections));
    let [one, all] = medians(|_| {
        sides.each_ref().map(|(it, polls)| replay(&it.gateway.public_url(), 256, polls))
    });
    compare("empty polls/s of 25 collections", all, "of one", one);
}
