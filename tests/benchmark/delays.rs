//! The `delays` and `replicated` parts: the latency from sending a write until the readers of open
//! streams have received it.

use std::{thread, time::Instant};

use futures_util::future::{join, join_all};
use scrollgate_harness::{Broker, Call, INGEST_TOKEN, Kafka, client};

use crate::{
    bare_hop,
    deployment::{Deployment, in_parallel, object},
    http::{Connection, bearer_header, request, runtime},
    measure::{Delays, median_of_runs, print_comparison},
    peers,
};

/// Returns the request that opens a stream at the end of the `things` feed.
pub fn stream_request(key: &str) -> String {
    request("GET /feed/things?cursor=now", &(bearer_header(key) + "prefer: stream\r\n"), "")
}

/// Measures the time from sending a write until the last of `readers` streams has the object.
///
/// Each reader opens its stream by sending `read_request` to `read_url`. `write_request` returns
/// the request that writes a given object, which is sent to `write_url`.
fn write_to_read_delays(
    readers: usize,
    read_url: &str,
    read_request: &str,
    write_url: &str,
    write_request: impl Fn(&str) -> String,
) -> Delays {
    let runtime = runtime();
    let connect = async || {
        let mut stream = Connection::open(read_url).await;
        stream.send(read_request).await;
        stream
    };
    let mut streams: Vec<_> = (0..readers).map(|_| runtime.block_on(connect())).collect();
    let mut writer = runtime.block_on(Connection::open(write_url));
    Delays::sample(|round| {
        let post = write_request(&object(round));
        let id = format!("cus_{round:08}");
        let started = Instant::now();
        let arrival = async {
            join_all(streams.iter_mut().map(|stream| stream.read_until(&id))).await;
            started.elapsed()
        };
        let (_response, delay) = runtime.block_on(join(writer.call(&post), arrival));
        delay
    })
}

/// Measures the delays on the feed of a new tenant.
fn through_scrollgate(Deployment { worker, gateway, .. }: &Deployment, readers: usize) -> Delays {
    let tenant = rand::random::<u64>().to_string();
    let target = format!("POST /ingest?collection=things&format=objects&tenant={tenant}");
    let write = |object: &str| request(&target, &bearer_header(INGEST_TOKEN), object);
    let read = stream_request(&gateway.new_key(&tenant));
    write_to_read_delays(readers, &gateway.public_url(), &read, &worker.private_url(), write)
}

/// Measures the delays on a new Durable Streams server, whose readers use server-sent events.
/// Returns `None` if it is not installed.
fn through_durable_streams(readers: usize) -> Option<Delays> {
    let server = peers::durable_streams()?;
    client().put(format!("{}/live", server.url)).header("content-type", "text/plain").expect(201);
    let write = |object: &str| request("POST /live", "content-type: text/plain\r\n", object);
    let read = request("GET /live?offset=now&live=sse", "", "");
    Some(write_to_read_delays(readers, &server.url, &read, &server.url, write))
}

/// The `delays` part. With one reader, the baseline is a [`bare_hop`] through Kafka. With 1,000
/// readers, the hop is subtracted, and the remainder is compared with Durable Streams.
pub fn single_broker(broker: &Broker) {
    let deployment = Deployment::start(broker);
    let [hop, median, p95, last_reader, durable_streams] = median_of_runs(|_| {
        let hop = bare_hop::measure(&Kafka::at(broker.address()));
        let one = through_scrollgate(&deployment, 1);
        let many = through_scrollgate(&deployment, 1_000);
        let peer = through_durable_streams(1_000);
        [
            hop.percentile_ms(50),
            one.percentile_ms(50),
            one.percentile_ms(95),
            many.percentile_ms(50),
            peer.map_or(f64::NAN, |peer| peer.percentile_ms(50)),
        ]
    });
    print_comparison("ms from POST to stream, median", median, "a bare hop", hop);
    print_comparison("ms from POST to stream, p95", p95, "a bare hop's median", hop);
    peers::print_against_durable_streams(
        "ms to the last of 1,000, less the hop",
        last_reader - hop,
        durable_streams,
    );
}

/// The `replicated` part, which starts three brokers instead of using the shared one. It measures
/// the delays when idle, against a [`bare_hop`] on the same brokers, and then while 8 connections send
/// single writes continuously.
pub fn replicated(_: &Broker) {
    let brokers = Broker::cluster(3);
    let deployment = Deployment::start(&brokers);
    let [hop, median] = median_of_runs(|_| {
        let hop = bare_hop::measure(&Kafka::at(brokers.address()));
        [hop, through_scrollgate(&deployment, 1)].map(|delays| delays.percentile_ms(50))
    });
    print_comparison("ms from POST to stream, three brokers, median", median, "a bare hop", hop)
        .target_at_most(1.3);
    thread::scope(|scope| {
        let measurement = scope.spawn(|| through_scrollgate(&deployment, 1));
        // Once the measurement has finished, the remaining ids are skipped.
        in_parallel(8, 0..1_000_000, |id| {
            if !measurement.is_finished() {
                let query = format!("collection=things&format=objects&tenant={}", id % 1_000);
                deployment.worker.ingest(&query, object(id)).expect(200);
            }
        });
        println!("  under load     {}", measurement.join().unwrap());
    });
}
