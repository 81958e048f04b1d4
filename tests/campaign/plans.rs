//! The runs that each seed of the full campaign stands for.

use std::iter;

use rand::{
    SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use crate::{
    deployment::{Profile, Topology},
    faults::{
        FAULTS, Fault,
        FaultKind::{self, Broker, Exclusive, External, KafkaNode, Process, Restore},
    },
    parse_plan,
    run::{Plan, Setup},
};

/// The number of episodes with two faults of the deployment in a plan on Kafka.
const PAIRS: usize = 15;
/// A run's history is kept in memory, so the embedded log gets many runs of a million changes each.
const EMBEDDED_RUNS: u64 = 9;
/// How many times one of those runs injects each fault that applies there.
const EMBEDDED_REPEATS: usize = 5;

const CHANGES_PER_KAFKA_EPISODE: usize = 10_000;
const CHANGES_PER_EMBEDDED_EPISODE: usize = 25_000;

/// The first release is only run and replaced. The other faults hit today's binary, at both format levels.
const UPGRADE_PLAN: &str = "
    rolling upgrade + kill -9 of the mirror, kill -9 of a worker + wiped cache, rolling rollback,
    rolling upgrade, late EndTxn + power failure, worker that wakes after its lanes moved,
    rolling rollback + kill -9 of the mirror, rolling upgrade, kill -9 of a leader + clock jump,
    raised format level, kill -9 of a worker + wiped cache, rolling restart of scrollgate";

pub struct Run {
    pub setup: Setup,
    pub seed: u64,
    pub plan: Plan,
}

/// Returns the runs of a seed. The seed modulo 5 selects the kind of deployment.
pub fn runs(seed: u64) -> Vec<Run> {
    let random = &mut StdRng::seed_from_u64(seed);
    let on_kafka = |topology, profile, plan| {
        let setup = Setup { topology, profile, changes_per_episode: CHANGES_PER_KAFKA_EPISODE };
        vec![Run { setup, seed, plan }]
    };
    match seed % 5 {
        1 | 4 => on_kafka(Topology::Replicas, Profile::All, kafka_plan(random)),
        2 => on_kafka(Topology::Shards, Profile::All, kafka_plan(random)),
        3 => on_kafka(Topology::Replicas, Profile::Upgrade, parse_plan(UPGRADE_PLAN)),
        _ => {
            let setup = Setup {
                topology: Topology::Embedded,
                profile: Profile::All,
                changes_per_episode: CHANGES_PER_EMBEDDED_EPISODE,
            };
            let run =
                |n| Run { setup, seed: seed * EMBEDDED_RUNS + n, plan: embedded_plan(random) };
            (0..EMBEDDED_RUNS).map(run).collect()
        }
    }
}

fn faults_of(kinds: &[FaultKind]) -> Vec<&'static Fault> {
    FAULTS.iter().filter(|fault| kinds.contains(&fault.kind)).collect()
}

/// Returns every fault alone, and [`PAIRS`] random pairs.
fn kafka_plan(random: &mut StdRng) -> Plan {
    // Only the first fault of a pair may be a broker fault, so a pair never stops two brokers.
    let first = faults_of(&[Process, KafkaNode, Broker]);
    let second = faults_of(&[Process, KafkaNode]);
    let random_pair = || [&first, &second].map(|faults| *faults.choose(random).unwrap());
    let pairs = iter::repeat_with(random_pair)
        .filter(|[one, other]| one.name != other.name)
        .take(PAIRS)
        .map(Vec::from);
    let alone = faults_of(&[Process, KafkaNode, Broker, Exclusive, Restore]);
    let plan = alone.into_iter().map(|fault| vec![fault]).chain(pairs).collect();
    shuffle_and_add_external_faults(plan, random)
}

/// Returns each fault that needs no Kafka, [`EMBEDDED_REPEATS`] times.
fn embedded_plan(random: &mut StdRng) -> Plan {
    let faults = faults_of(&[Process, Restore]).repeat(EMBEDDED_REPEATS);
    shuffle_and_add_external_faults(faults.into_iter().map(|fault| vec![fault]).collect(), random)
}

/// Adds a fault of PostgreSQL or of a tenant's program to each episode, except to a restore.
fn shuffle_and_add_external_faults(mut plan: Plan, random: &mut StdRng) -> Plan {
    plan.shuffle(random);
    let episodes = plan.iter_mut().filter(|episode| episode[0].kind != Restore);
    for (episode, fault) in episodes.zip(faults_of(&[External]).into_iter().cycle()) {
        episode.push(fault);
    }
    plan
}

/// The aim is stated in docs/guarantees.md, and adding or moving a fault changes these sums.
#[test]
fn the_first_five_seeds_plan_a_thousand_faults_over_ten_million_changes() {
    let runs = Vec::from_iter((1..=5).flat_map(runs));
    let faults = Vec::from_iter(runs.iter().flat_map(|run| run.plan.concat()));
    let changes: usize =
        runs.iter().map(|run| run.plan.len() * run.setup.changes_per_episode).sum();
    assert!(faults.len() >= 1_000, "only {} faults", faults.len());
    assert!(changes >= 10_000_000, "only {changes} changes");
    for Fault { name, .. } in FAULTS {
        assert!(faults.iter().any(|fault| fault.name == *name), "no plan has {name}");
    }
}
