//! From a write until live readers have it.

use std::{thread, time::Instant};

use futures_util::future::{join, join_all};
use scrollgate_harness::{Broker, Call, INGEST_TOKEN, Kafka, client};

use crate::{
    deployment::{Deployment, in_parallel, object},
    figures::{Delays, compare, medians},
    hop, peers,
    wire::{Connection, bearer, request, runtime},
};

pub fn stream_request(key: &str) -> String {
    request("GET /feed/things?cursor=now", &(bearer(key) + "prefer: stream\r\n"), "")
}

/// Until the last of the readers has the object. `open` and `write` are each a URL and a request.
fn to_readers(
    readers: usize,
    open: (&str, &str),
    write: (&str, impl Fn(&str) -> String),
) -> Delays {
    let runtime = runtime();
    let connect = async || {
        let mut stream = Connection::to(open.0).await;
        stream.send(open.1).await;
        stream
    };
    let mut streams: Vec<_> = (0..readers).map(|_| runtime.block_on(connect())).collect();
    let mut writer = runtime.block_on(Connection::to(write.0));
    Delays::of(|round| {
        let (post, id) = (write.1(&object(round)), format!("cus_{round:08}"));
        let started = Instant::now();
        let arrival = async {
            join_all(streams.iter_mut().map(|stream| stream.until(&id))).await;
            started.elapsed()
        };
        runtime.block_on(join(writer.call(&post), arrival)).1
    })
}

fn through_scrollgate(Deployment { worker, gateway, .. }: &Deployment, readers: usize) -> Delays {
    let tenant = rand::random::<u64>().to_string();
    let line = format!("POST /ingest?collection=things&format=objects&tenant={tenant}");
    let write = |object: &str| request(&line, &bearer(INGEST_TOKEN), object);
    let open = stream_request(&gateway.new_key(&tenant));
    to_readers(readers, (&gateway.public_url(), &open), (&worker.private_url(), write))
}

fn through_durable_streams(readers: usize) -> Delays {
    let server = peers::durable_streams();
    client().put(format!("{}/live", server.url)).header("content-type", "text/plain").expect(201);
    let write = |object: &str| request("POST /live", "content-type: text/plain\r\n", object);
    let open = request("GET /live?offset=now&live=sse", "", "");
    to_readers(readers, (&server.url, &open), (&server.url, write))
}

pub fn measure(broker: &Broker) {
    let deployment = Deployment::on(broker);
    let [bare, median, p95, last, durable] = medians(|_| {
        let bare = hop::measure(&Kafka::at(broker.address()));
        let (one, many) =
            (through_scrollgate(&deployment, 1), through_scrollgate(&deployment, 1_000));
        let durable = through_durable_streams(1_000);
        [bare.millis(50), one.millis(50), one.millis(95), many.millis(50), durable.millis(50)]
    });
    compare("ms from POST to stream, median", median, "a bare hop", bare);
    compare("ms from POST to stream, p95", p95, "a bare hop's median", bare);
    compare("ms to the last of 1,000, less the hop", last - bare, "Durable Streams", durable);
}

/// On three brokers of its own: idle, and while 8 connections write one change after another.
pub fn replicated(_: &Broker) {
    let brokers = Broker::cluster(3);
    let deployment = Deployment::on(&brokers);
    println!("three brokers    {}", through_scrollgate(&deployment, 1));
    thread::scope(|scope| {
        let reader = scope.spawn(|| through_scrollgate(&deployment, 1));
        in_parallel(8, 0..1_000_000, |id| {
            if !reader.is_finished() {
                let query = format!("collection=things&format=objects&tenant={}", id % 1_000);
                deployment.worker.ingest(&query, object(id)).expect(200);
            }
        });
        println!("  under load     {}", reader.join().unwrap());
    });
}
