//! A seeded simulation of one lane, which checks what readers receive against a simple model.
//!
//! It runs the real takeover, writer, follower, rebuilder, read barrier and feed scan in a single
//! thread, on a simulated log and simulated clocks. The seed decides the events, the faults, and which
//! records each poll returns. Kafka's client, stale leaders, direct writes, snapshots and HTTP are left
//! to the system tests and the fault campaign.
//!
//! - [`world`] holds the deployment, and has the provider's and the gateways' events.
//! - [`log`] has the simulated brokers, and [`client`] implements the `Log` trait on them.
//! - [`process`] runs a process's loops without threads, and [`node`] adds a view to it.
//! - [`worker`] runs the writers, and moves the lane between them.
//! - [`recovery`] has the crashes, failed commits and damage.
//! - [`model`] tracks what the provider has written.
//! - [`projections`] adds projections and private collections to the model and the events.
//! - [`erasure`] tracks what the provider has erased.
//! - [`reader`] reads as a tenant would, and has the assertions.
//! - [`scenarios`] has scripted tests. This file has the random ones.
//!
//! A failing test prints its seed last. `SIMULATION_SEEDS=17..18` replays seed 17, and a larger range
//! makes a longer search.

mod client;
mod erasure;
mod log;
mod model;
mod node;
mod process;
mod projections;
mod reader;
mod recovery;
mod scenarios;
mod worker;
mod world;

use std::{env, ops::Range, panic::catch_unwind};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use node::Cache;
use reader::{ReadMode, SimulatedReader};
use worker::Tombstones;
use world::{ChangeKind, World};

const TENANTS: [&str; 2] = ["acme", "other"];
const COLLECTIONS: [&str; 2] = ["users", "teams"];
const IDS: [&str; 4] = ["a", "b", "c", "d"];
const GATEWAYS: usize = 3;
const SEEDS: u64 = 80;
/// How many seeds may be needed to detect a [`Sabotage`].
const MAX_SABOTAGE_SEEDS: u64 = 400;
const EVENTS_PER_SEED: usize = 250;

/// A safety mechanism to disable, in order to show that the assertions detect its absence.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sabotage {
    None,
    /// Requests drop the floor from their cursors.
    NoFloor,
    /// Gateways do not catch up at a read barrier, unless the barrier needs a probe.
    NoFreshnessWait,
    /// Gateways apply feed records as they arrive, without waiting for the whole transaction.
    PartialTransactions,
    /// Gateways keep their read leases after an erasure has been acknowledged.
    EndlessReadLease,
    /// A projection's fill is marked as complete without reading any record.
    NoFill,
    /// A takeover does not fence the lane's previous writer.
    NoFencing,
    /// A hanging transaction is aborted, whatever the takeover has inferred.
    HangingAborted,
}

/// Runs one random sequence of events, and then has every reader read to a checkpoint.
fn run_with(seed: u64, sabotage: Sabotage, has_projections: bool) {
    // The test runner shows this only if the test fails.
    println!("seed {seed}");
    let random = &mut StdRng::seed_from_u64(seed);
    let mut world = World::seeded(random.random(), GATEWAYS, sabotage);
    let mut readers = Vec::new();
    for feed in ["users", "users", "teams", "_all", "_all"] {
        readers.push(SimulatedReader::new(TENANTS[0], feed));
    }
    for feed in ["users", "_all"] {
        readers.push(SimulatedReader::new(TENANTS[1], feed));
    }
    // One reader of a feed and one reader of an account have a key with `history_from`.
    readers[1].history_from = world.time_after(50);
    readers[4].history_from = world.time_after(50);
    if has_projections {
        world.define_projection("users", projections::DEFINITIONS[1]);
        for feed in ["users", "users", "teams", "_all", "_all"] {
            readers.push(SimulatedReader::projected(TENANTS[0], feed));
        }
        readers.push(SimulatedReader::projected(TENANTS[1], "_all"));
    }
    let reader_count = readers.len();

    for _ in 0..EVENTS_PER_SEED {
        world.random_fault(random);
        if has_projections {
            world.random_projection_event(random);
        }
        let tenant = TENANTS[usize::from(random.random_bool(0.2))];
        let collection = COLLECTIONS[random.random_range(0..2)];
        let gateway = random.random_range(0..GATEWAYS);
        // The width of each range is the event's probability, in per cent.
        match random.random_range(0..100) {
            0..4 => {
                let id = *IDS.choose(random).unwrap();
                world.write(tenant, &[(collection, id, ChangeKind::Erase)]);
            }
            4..22 => {
                let random_change = |_| {
                    let collection = *COLLECTIONS.choose(random).unwrap();
                    let id = *IDS.choose(random).unwrap();
                    let is_upsert = random.random_bool(0.6);
                    (
                        collection,
                        id,
                        if is_upsert { ChangeKind::Upsert } else { ChangeKind::Delete },
                    )
                };
                let changes: Vec<_> = (0..3).map(random_change).collect();
                world.write(tenant, &changes);
            }
            22..54 => {
                let reader = &mut readers[random.random_range(0..reader_count)];
                let limit = random.random_range(1..4);
                let mode = if random.random_bool(0.4) { ReadMode::Stream } else { ReadMode::Page };
                reader.read(&mut world, gateway, limit, mode);
            }
            54..68 => {
                let topic_index = random.random_range(0..4);
                let max_records = random.random_range(1..12);
                world.deliver(gateway, topic_index, max_records);
            }
            68..74 => world.advance_clock(*[3, 3, 12, 25, 70, -15].choose(random).unwrap()),
            74..79 => world.run_retention_pass(Tombstones::Written),
            79..83 => world.compact(random.random_range(0.3..1.3)),
            83..86 => world.prune(gateway),
            86..88 => world.restart_gateway(gateway, Cache::Wiped),
            88 => world.take_over(),
            89 => world.empty(tenant, collection),
            90 if random.random_bool(0.3) => world.erase(tenant),
            90 => world.set_loading(tenant, collection, true),
            91 if random.random_bool(0.5) => world.recreate_collection(collection),
            91 => world.configure(
                collection,
                &format!(r#"{{"history":"{}s"}}"#, [10, 20].choose(random).unwrap()),
            ),
            92 => world.configure(collection, r#"{"loading":true}"#),
            93..95 => readers[random.random_range(0..reader_count)].restart(),
            _ => world.finish_loading(),
        }
    }
    world.finish_loading();
    world.finish_rebuilds();
    if has_projections {
        world.publish_all_projections();
    }
    for reader in &mut readers {
        reader.read_to_checkpoint(&mut world);
    }
}

/// Returns the range in `SIMULATION_SEEDS`, or else the first `count` seeds.
fn seeds(count: u64) -> Range<u64> {
    let Ok(range) = env::var("SIMULATION_SEEDS") else { return 0..count };
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is a range such as 17..18");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Asserts that with `sabotage`, some seed fails an assertion whose message contains `expected`. Other
/// seeds may fail another assertion first.
fn assert_detects(sabotage: Sabotage, expected: &str) {
    let is_detected = (0..MAX_SABOTAGE_SEEDS).any(|seed| {
        let result = catch_unwind(|| run_with(seed, sabotage, sabotage == Sabotage::NoFill));
        result.is_err_and(|panic| {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref::<&str>().copied());
            message.is_some_and(|message| message.contains(expected))
        })
    });
    assert!(is_detected, "no seed failed with {expected:?}");
}

#[test]
fn every_reader_ends_equal_to_the_model() {
    seeds(SEEDS).for_each(|seed| run_with(seed, Sabotage::None, false));
}

#[test]
fn simulation_fails_without_the_floor() {
    assert_detects(Sabotage::NoFloor, "410 although");
}

#[test]
fn simulation_fails_without_the_freshness_wait() {
    assert_detects(Sabotage::NoFreshnessWait, "is not fresh");
}

#[test]
fn simulation_fails_when_partitions_are_applied_one_by_one() {
    assert_detects(Sabotage::PartialTransactions, "a checkpoint");
}

#[test]
fn simulation_fails_when_read_leases_outlast_an_erasure() {
    assert_detects(Sabotage::EndlessReadLease, "an erased change was served");
}
