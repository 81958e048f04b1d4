//! The fault campaign: runs scrollgate as real processes, injects faults while clients write and
//! read, and then checks everything that the clients sent and received. docs/guarantees.md lists
//! the guarantees that are checked, and the commands that run the campaign.
//!
//! # One run
//!
//! 1. [`deployment`] starts the processes: either three brokers, two workers and two gateways, or
//!    one node on the embedded log. A supervisor thread restarts any node or consumer that exits.
//! 2. [`clients`] starts the writer and reader threads of eight tenants, and their mirrors, relay
//!    and libraries. The clients record their requests and responses in a [`History`]. [`sources`]
//!    adds the workloads that are compared with a provider's database instead of the model.
//! 3. [`run`] works through a [`Plan`], which is a list of *episodes*. An episode injects one of
//!    the [`faults`], or several at once, and then waits for the deployment to recover.
//! 4. [`check`] replays the recorded requests against a model of the protocol, and compares every
//!    response with the model. Each violation is a *finding*, and any finding fails the test.
//! 5. [`report`] prints the totals and the recovery times.
//!
//! The full campaign has many runs. [`plans`] derives them from seeds, and [`totals`] adds them up.
//!
//! [`tampering`] tests the checker by editing a history that has passed. [`planted_bugs`] tests the
//! whole campaign by switching on a bug in the product.
//!
//! # Invariants
//!
//! - The checker uses only the history, and shares no code with the product, so a bug in the
//!   product cannot also change the expected values.
//! - A seed fixes the faults and the random numbers of the writers, but not their timing, so a
//!   failure may not repeat with the same seed.

mod check;
mod clients;
mod deployment;
mod faults;
mod history;
mod plans;
mod planted_bugs;
mod report;
mod run;
mod sources;
mod tampering;
mod totals;

use std::env;

use parking_lot::Mutex;

use deployment::{Profile, Topology};
use faults::{FAULTS, Fault, ROLLING_RESTART};
use history::History;
use report::Report;
use run::{Plan, Setup};
use totals::SavedReports;

fn fault_named(name: &str) -> &'static Fault {
    let fault = FAULTS.iter().find(|fault| fault.name == name);
    fault.unwrap_or_else(|| panic!("no fault is named {name:?}; see FAULTS in faults.rs"))
}

/// Parses a plan such as `slow commits, frozen worker + wiped cache`. Commas separate the
/// episodes, and a plus sign joins faults that are injected together.
fn parse_plan(text: &str) -> Plan {
    let parse_episode =
        |episode: &str| episode.split('+').map(str::trim).map(fault_named).collect();
    text.split(',').map(parse_episode).collect()
}

/// Calls [`run_and_check_with`] for [`Profile::Core`] and a light load.
fn run_and_check(topology: Topology, seed: u64, plan: &Plan, report: &mut Report) -> History {
    let setup = Setup { topology, profile: Profile::Core, changes_per_episode: 0 };
    run_and_check_with(setup, seed, plan, report)
}

/// Runs the plan, checks its history, and prints the updated report. Panics on any finding.
fn run_and_check_with(setup: Setup, seed: u64, plan: &Plan, report: &mut Report) -> History {
    // Each run needs the whole machine, so the tests in this file must not run in parallel.
    static ONE_RUN_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_RUN_AT_A_TIME.lock();
    println!("{setup:?}, seed {seed}");
    let history = run::run(setup, seed, plan);
    let result = check::check(&history);
    report.add(setup.topology, &history, &result);
    println!("{report}");
    let findings = result.findings.join("\n");
    let logs = deployment::log_directory();
    assert!(
        findings.is_empty(),
        "the checker has findings (the logs are in {}):\n{findings}",
        logs.display()
    );
    history
}

#[test]
#[ignore = "needs PostgreSQL, Python, Node and user namespaces; use tests/run"]
fn the_embedded_log_passes_and_a_tampered_history_does_not() {
    let plan = parse_plan(
        "kill -9 of a worker + failover of PostgreSQL, full disk + kill -9 of the relay,
         power failure + kill -9 of the mirror, clock jump + kill -9 of the Python client,
         restored log, damaged snapshot + kill -9 of the TypeScript client",
    );
    let setup =
        Setup { topology: Topology::Embedded, profile: Profile::All, changes_per_episode: 0 };
    let history = run_and_check_with(setup, 1, &plan, &mut Report::default());
    tampering::assert_each_is_detected(&history);
}

/// Runs a short plan by default. Environment variables select something else:
///
/// - `CAMPAIGN_SEEDS`, a list such as `1,2,3`, runs the [`plans::runs`] of each seed, and prints the
///   totals of all saved runs. The list may be empty. The other variables are then ignored.
/// - `CAMPAIGN_PLAN` replaces the short plan, in the syntax of [`parse_plan`].
/// - `CAMPAIGN_WORKLOADS`, which is `all` or `upgrade`, gives that plan another [`Profile`].
#[test]
#[ignore = "needs Java, Maven and user namespaces; use tests/run"]
fn three_brokers_pass() {
    let Ok(seeds) = env::var("CAMPAIGN_SEEDS") else {
        let short_plan = format!(
            "{ROLLING_RESTART}, transaction that begins after its lane moved, slow commits,
             late EndTxn + corrupted cache,
             kill -9 of a worker + wiped cache,
             leader that wakes deposed + kill -9 of a gateway"
        );
        let plan = parse_plan(&env::var("CAMPAIGN_PLAN").unwrap_or(short_plan));
        let profile = match env::var("CAMPAIGN_WORKLOADS").as_deref() {
            Err(_) => Profile::Core,
            Ok("all") => Profile::All,
            Ok("upgrade") => Profile::Upgrade,
            Ok(other) => panic!("CAMPAIGN_WORKLOADS must be `all` or `upgrade`, not {other:?}"),
        };
        let setup = Setup { topology: Topology::Replicas, profile, changes_per_episode: 0 };
        run_and_check_with(setup, 1, &plan, &mut Report::default());
        return;
    };
    let saved = SavedReports::open();
    for seed in seeds.split_terminator(',') {
        let seed: u64 = seed.parse().expect("CAMPAIGN_SEEDS is a list of numbers");
        for (index, run) in plans::runs(seed).iter().enumerate() {
            saved.replace(&format!("seed-{seed}-run-{index}"), |report| {
                run_and_check_with(run.setup, run.seed, &run.plan, report);
            });
        }
    }
    saved.print_totals();
}
