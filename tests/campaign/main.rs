//! The fault campaign: real processes under traffic and faults, and then a check of all that the
//! clients saw. docs/guarantees.md has the method.

mod check;
mod clients;
mod faults;
mod history;
mod report;
mod rig;
mod run;
mod tampering;

use std::env;

use parking_lot::Mutex;
use rand::{
    SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use faults::{FAULTS, Fault, ROLLING_RESTART, Reach};
use history::History;
use report::Report;
use rig::Shape;
use run::Plan;

const PAIRS: usize = 14;

fn named(name: &str) -> &'static Fault {
    FAULTS.iter().find(|fault| fault.name == name).unwrap_or_else(|| panic!("no fault is {name:?}"))
}

/// Episodes are set apart by commas, and faults that strike together by plus signs.
fn plan(text: &str) -> Plan {
    text.split(',').map(|episode| episode.split('+').map(str::trim).map(named).collect()).collect()
}

/// Every fault alone, and some in pairs.
fn full_plan(shape: Shape, random: &mut StdRng) -> Plan {
    let reaching =
        |reaches: &[Reach]| Vec::from_iter(FAULTS.iter().filter(|it| reaches.contains(&it.reach)));
    if shape == Shape::Embedded {
        return reaching(&[Reach::Process]).repeat(8).into_iter().map(|it| vec![it]).collect();
    }
    let light = reaching(&[Reach::Process, Reach::Node]);
    let any = reaching(&[Reach::Process, Reach::Node, Reach::Broker]);
    let pairs = std::iter::repeat_with(|| [&any, &light].map(|all| *all.choose(random).unwrap()));
    let pairs = pairs.filter(|[one, other]| one.name != other.name).take(PAIRS).map(Vec::from);
    let mut plan: Plan = FAULTS.iter().map(|fault| vec![fault]).chain(pairs).collect();
    plan.shuffle(random);
    plan
}

fn pass(shape: Shape, seed: u64, plan: &Plan, report: &mut Report) -> History {
    // Each run needs the whole machine.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    println!("{shape:?}, seed {seed}");
    let history = run::run(shape, seed, plan);
    let verdict = check::check(&history);
    report.add(shape, &history, &verdict);
    println!("{report}");
    let (findings, logs) = (verdict.findings.join("\n"), rig::logs());
    assert!(findings.is_empty(), "found, with the logs in {}:\n{findings}", logs.display());
    history
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn the_embedded_log_passes_and_a_tampered_history_does_not() {
    let plan = plan("kill -9 of a worker, full disk, kill -9 of the mirror");
    tampering::each_is_found(&pass(Shape::Embedded, 1, &plan, &mut Report::default()));
}

/// `CAMPAIGN_SEEDS` asks for a full plan for each of its seeds, and `CAMPAIGN_PLAN` for that one.
#[test]
#[ignore = "needs Java, Maven and user namespaces; use tests/run"]
fn three_brokers_pass() {
    let mut report = Report::default();
    let Ok(seeds) = env::var("CAMPAIGN_SEEDS") else {
        let short = format!(
            "{ROLLING_RESTART}, transaction that begins after its lane moved, slow commits,
             late EndTxn + corrupted cache,
             kill -9 of a worker + wiped cache,
             leader that wakes deposed + kill -9 of a gateway"
        );
        pass(Shape::Replicas, 1, &plan(&env::var("CAMPAIGN_PLAN").unwrap_or(short)), &mut report);
        return;
    };
    for seed in seeds.split(',').map(|seed| seed.parse().unwrap()) {
        let shape = match seed % 5 {
            0 => Shape::Embedded,
            1 | 3 => Shape::Replicas,
            _ => Shape::Shards,
        };
        pass(shape, seed, &full_plan(shape, &mut StdRng::seed_from_u64(seed)), &mut report);
    }
}
