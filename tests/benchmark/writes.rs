//! The `writes` part: the throughput of durable, versioned writes, on Kafka and on the embedded
//! log. The baseline is the PostgreSQL table that a provider would otherwise keep.

use scrollgate_harness::{Broker, INGEST_TOKEN, Node};
use serde_json::{Value, json};

use crate::{
    deployment::{
        BATCH_SIZE, BATCH_WRITERS, Deployment, batch_ids, in_parallel, object, post_batch,
        start_node, wait_until_caught_up,
    },
    http::{bearer_header, calls_per_second, request},
    measure::{elapsed_seconds, median_of_runs, print_comparison},
    postgres_table::PostgresTable,
};

/// Every run writes the same objects with a higher version, so all runs but the warm-up are updates.
pub const BATCHES_PER_RUN: u32 = 160;
pub const BATCH_TENANTS: u32 = 100;
/// The number of connections that send single writes concurrently.
pub const CONNECTIONS: usize = 256;
pub const SINGLE_WRITE_TENANTS: usize = 10_000;
/// Each run of single writes has its own range of this many ids, so that every write creates a new
/// object. It is larger than the ids of all batches, and than any run's number of single writes.
const IDS_PER_RUN: u32 = 1_000_000;

/// Returns the body of each batch. Every version of an object has different content.
fn batch_bodies(version: u32) -> Vec<String> {
    let line = |id: u32| {
        let object = object(id).replacen(r#""seats":42"#, &format!(r#""seats":{version}"#), 1);
        let tenant = id / BATCH_SIZE % BATCH_TENANTS;
        format!("{{\"tenant\":\"{tenant}\",\"version\":{version},\"object\":{object}}}\n")
    };
    (0..BATCHES_PER_RUN).map(|batch| batch_ids(batch).map(line).collect()).collect()
}

/// Writes the batches, and returns the changes per second. The time includes the wait until the node
/// can serve them all.
fn batch_rate(node: &Node, bodies: &[String]) -> f64 {
    let seconds = elapsed_seconds(|| {
        in_parallel(BATCH_WRITERS, 0..BATCHES_PER_RUN, |batch| {
            post_batch(node, &bodies[batch as usize]);
        });
        wait_until_caught_up(node);
    });
    f64::from(BATCHES_PER_RUN * BATCH_SIZE) / seconds
}

/// Writes one object per request for 10,000 tenants, and returns the requests per second. It then
/// waits for the view, so that a backlog does not slow down the next measurement.
fn single_write_rate(node: &Node, first_id: u32) -> f64 {
    let token = bearer_header(INGEST_TOKEN);
    let rate = calls_per_second(&node.private_url(), CONNECTIONS, async |connection, number| {
        let tenant = number % SINGLE_WRITE_TENANTS;
        let target = format!("POST /ingest?collection=things&tenant={tenant}");
        let body = format!(r#"{{"version":1,"object":{}}}"#, object(first_id + number as u32));
        let response = connection.call(&request(&target, &token, &body)).await;
        assert_eq!(serde_json::from_slice::<Value>(response).unwrap()["applied"], 1);
    });
    wait_until_caught_up(node);
    rate
}

/// Loads the broker through a deployment that is not measured. One warm-up run is too short for a new
/// JVM, whose compiler would otherwise take a large share of the cores from the measured runs.
fn warm_up(broker: &Broker) {
    let node = Deployment::in_one_process(broker).gateway;
    for run in 1..=5 {
        single_write_rate(&node, run * IDS_PER_RUN);
    }
    batch_rate(&node, &batch_bodies(1));
}

pub fn run(broker: &Broker) {
    warm_up(broker);
    let node = Deployment::in_one_process(broker).gateway;
    let embedded = start_node(|_| {});
    embedded.put_collection("things", json!({}));
    let table = PostgresTable::start();

    let [on_kafka, on_embedded, on_postgres] = median_of_runs(|run| {
        let version = run as u32 + 1;
        let bodies = batch_bodies(version);
        [batch_rate(&node, &bodies), batch_rate(&embedded, &bodies), table.batch_rate(version)]
    });
    print_comparison("updates/s in batches, on Kafka", on_kafka, "PostgreSQL", on_postgres)
        .target_at_least(1.0);
    print_comparison("updates/s in batches, embedded", on_embedded, "PostgreSQL", on_postgres)
        .target_at_least(1.5);

    let [on_kafka, on_embedded, on_postgres] = median_of_runs(|run| {
        let first_id = (run as u32 + 1) * IDS_PER_RUN;
        [
            single_write_rate(&node, first_id),
            single_write_rate(&embedded, first_id),
            table.single_write_rate(first_id),
        ]
    });
    print_comparison("single writes/s, on Kafka", on_kafka, "PostgreSQL", on_postgres)
        .target_at_least(0.6);
    print_comparison("single writes/s, embedded", on_embedded, "PostgreSQL", on_postgres);
}
