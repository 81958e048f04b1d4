//! The benchmark: measures scrollgate, and compares it with other servers (its *peers*) that do
//! similar work. docs/performance.md has the commands, the method and the results.
//!
//! The benchmark starts one Kafka broker, and then runs its *parts* one after another. Name parts
//! as arguments to run only those. Each part starts its own scrollgate processes and peers, and
//! prints its results, with their targets. `BENCH_SHORT=1` makes the parts shorter and less accurate.
//!
//! | part | module | what it measures |
//! | --- | --- | --- |
//! | `reads` | [`reads`] | pages and empty polls per second, against nginx and Durable Streams |
//! | `accounts` | [`reads`] | empty polls of an account with many collections, and bootstraps after many updates |
//! | `consumers` | [`consumers`] | pages and empty polls per second, against a gateway that tracks no consumers |
//! | `writes` | [`writes`] | batched and single writes per second, against PostgreSQL |
//! | `collections` | [`collections`] | the CPU time of one write with 500 collections, against 50 |
//! | `projections` | [`projections`] | writes, disk space and pages with one projection, against none |
//! | `delays` | [`delays`] | latency from a write to its readers, against Kafka alone |
//! | `streams` | [`scale`] | the gateway's memory and the broker's CPU with 10,000 streams |
//! | `growth` | [`scale`] | bootstrap time, memory and cold starts as a lane grows |
//! | `crowd` | [`crowd`] | latency during a backfill, hints, and takeovers |
//! | `mirror` | [`mirror`] | a mirror's bootstrap into SQLite, against `sqlite3 .import` |
//! | `standby` | [`standby`] | the share of the data that each of four workers stores, and takeovers by a standby |
//! | `replicated` | [`delays`] | latency from a write to its reader on three brokers, against Kafka alone |
//! | `postgres` | [`postgres_source`] | the PostgreSQL source's snapshot and stream, against Debezium |
//! | `python` | [`python_client`] | a verified bootstrap with the Python package, against only parsing |
//! | `typescript` | [`typescript_client`] | the same with the npm package |
//! | `move` | [`moves`] | the pause in writes during a move to another number of lanes |
//! | `large` | [`scale`] | loading and reading 10 million objects |
//! | `snapshots` | [`snapshots`] | cold starts from snapshots, against cold starts from Kafka |
//!
//! The parts share [`deployment`] (scrollgate and its test data), [`peers`], [`http`] (the load
//! generator) and [`measure`] (timing and printing).
//!
//! Responses are validated, so that a fast error is never counted as throughput. No result is
//! asserted, because the figures depend on the machine.

mod bare_hop;
mod collections;
mod consumers;
mod crowd;
mod delays;
mod deployment;
mod http;
mod measure;
mod mirror;
mod moves;
mod peers;
mod postgres_source;
mod postgres_table;
mod projections;
mod python_client;
mod reads;
mod scale;
mod snapshots;
mod standby;
mod typescript_client;
mod writes;
mod wrk;

use std::env;

use scrollgate_harness::Broker;

/// Runs one part on the shared broker, and prints its results.
type Part = fn(&Broker);

const PARTS: [(&str, Part); 19] = [
    ("reads", reads::pages_and_polls),
    ("accounts", reads::accounts),
    ("consumers", consumers::run),
    ("writes", writes::run),
    ("collections", collections::run),
    ("projections", projections::run),
    ("delays", delays::single_broker),
    ("streams", scale::streams),
    ("growth", scale::growth),
    ("crowd", crowd::run),
    ("mirror", mirror::run),
    ("standby", standby::run),
    ("replicated", delays::replicated),
    ("postgres", postgres_source::run),
    ("python", python_client::run),
    ("typescript", typescript_client::run),
    ("move", moves::run),
    ("large", scale::large),
    ("snapshots", snapshots::run),
];

fn main() {
    // `cargo bench` adds `--bench` to the arguments.
    let selected: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let known = PARTS.map(|(name, _)| name);
    assert!(
        selected.iter().all(|name| known.contains(&&**name)),
        "unknown part; the parts are {known:?}"
    );
    // The `streams` part opens 10,000 connections. Child processes inherit the raised limit.
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let broker = Broker::start();
    for (name, run) in PARTS {
        if selected.is_empty() || selected.iter().any(|wanted| wanted == name) {
            println!("== {name}");
            run(&broker);
        }
    }
}
