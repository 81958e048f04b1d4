//! Durable, versioned writes, beside the table that a provider would otherwise keep.

use std::{ops::Range, thread};

use postgres::{Client, NoTls, Statement};
use scrollgate_harness::{Broker, INGEST_TOKEN, Node};
use serde_json::{Value, json};

use crate::{
    deployment::{BATCH, Deployment, WRITERS, catch_up, fill, ids, node, object},
    figures::{compare, medians, seconds},
    peers::Postgres,
    wire::{bearer, rate, request},
};

const BATCHES: u32 = 150;
const CONNECTIONS: usize = 256;
/// Above the ids of all batches, and above any run's count of single writes.
const RUN_IDS: u32 = 1_000_000;

const SCHEMA: &str = "
    CREATE TABLE objects (
        tenant text, collection text, id text, version bigint, sequence bigserial, object jsonb,
        PRIMARY KEY (tenant, collection, id));
    CREATE INDEX ON objects (tenant, collection, sequence)";
const UPSERT: &str = "
    INSERT INTO objects (tenant, collection, id, version, object)
    SELECT $1, 'things', id, 1, object::jsonb FROM unnest($2::text[], $3::text[]) AS new (id, object)
    ON CONFLICT (tenant, collection, id) DO UPDATE
    SET version = excluded.version, sequence = excluded.sequence, object = excluded.object
    WHERE objects.version < excluded.version";

fn connect(server: &Postgres) -> (Client, Statement) {
    let mut client = Client::connect(&server.url, NoTls).unwrap();
    let upsert = client.prepare(UPSERT).unwrap();
    (client, upsert)
}

/// Rows a second. `rows` gives the tenant and the ids of each of the `statements`.
fn upsert(
    writers: &mut [(Client, Statement)],
    statements: Range<u32>,
    rows: impl Fn(u32) -> (u32, Range<u32>) + Sync,
) -> f64 {
    let (step, rows) = (writers.len(), &rows);
    let write = |first: usize, (client, upsert): &mut (Client, Statement)| {
        for (tenant, ids) in statements.clone().skip(first).step_by(step).map(rows) {
            let (ids, objects): (Vec<_>, Vec<_>) =
                ids.map(|id| (format!("cus_{id:08}"), object(id))).unzip();
            let written = client.execute(upsert, &[&tenant.to_string(), &ids, &objects]).unwrap();
            assert_eq!(written, ids.len() as u64);
        }
    };
    let seconds = seconds(|| {
        thread::scope(|scope| {
            for (first, writer) in writers.iter_mut().enumerate() {
                scope.spawn(move || write(first, writer));
            }
        });
    });
    (statements.len() * rows(0).1.len()) as f64 / seconds
}

fn in_batches(worker: &Node, gateway: &Node, batches: Range<u32>) -> f64 {
    let tenant = |id: u32| (id / BATCH % 100).to_string();
    f64::from(BATCHES * BATCH) / seconds(|| fill(worker, gateway, batches, tenant))
}

fn one_by_one(worker: &Node, gateway: &Node, first: u32) -> f64 {
    let token = bearer(INGEST_TOKEN);
    let rate = rate(&worker.private_url(), CONNECTIONS, async |connection, number| {
        let line = format!("POST /ingest?collection=things&tenant={}", number % 10_000);
        let body = format!(r#"{{"version":1,"object":{}}}"#, object(first + number as u32));
        let receipt = connection.call(&request(&line, &token, &body)).await;
        assert_eq!(serde_json::from_slice::<Value>(receipt).unwrap()["applied"], 1);
    });
    catch_up(gateway);
    rate
}

pub fn measure(broker: &Broker) {
    let (Deployment { worker, gateway, .. }, embedded) = (Deployment::on(broker), node(|_| {}));
    embedded.put_collection("things", json!({}));
    let server = Postgres::start();
    Client::connect(&server.url, NoTls).unwrap().batch_execute(SCHEMA).unwrap();
    let mut writers: Vec<_> = (0..CONNECTIONS).map(|_| connect(&server)).collect();

    let [on_kafka, on_disk, table] = medians(|run| {
        let batches = run as u32 * BATCHES..(run as u32 + 1) * BATCHES;
        [
            in_batches(&worker, &gateway, batches.clone()),
            in_batches(&embedded, &embedded, batches.clone()),
            upsert(&mut writers[..WRITERS], batches, |batch| (batch % 100, ids(batch))),
        ]
    });
    compare("changes/s in batches, on Kafka", on_kafka, "PostgreSQL", table);
    compare("changes/s in batches, embedded", on_disk, "PostgreSQL", table);

    let [on_kafka, on_disk, table] = medians(|run| {
        let first = (run as u32 + 1) * RUN_IDS;
        [
            one_by_one(&worker, &gateway, first),
            one_by_one(&embedded, &embedded, first),
            upsert(&mut writers, first..first + 30_000, |id| (id % 10_000, id..id + 1)),
        ]
    });
    compare("single writes/s, on Kafka", on_kafka, "PostgreSQL", table);
    compare("single writes/s, embedded", on_disk, "PostgreSQL", table);
}
