//! Tests that the whole campaign can fail. Each test switches on one of the bugs that the tests' build of
//! the binary contains (see `planted_bug.rs` in the runtime crate), and expects the matching finding.

use std::{cell::Cell, panic::catch_unwind, time::Duration};

use crate::{deployment::Topology, parse_plan, report::Report, run_and_check};

/// Whether a bug does any harm in a short run depends on timing, so a run may be repeated.
const ATTEMPTS: usize = 3;

thread_local! {
    /// The bug of the run that this thread controls.
    static BUG: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Returns the environment variable that switches the run's bug on in a server, if the run has one.
pub fn variable() -> Option<(&'static str, &'static str)> {
    BUG.get().map(|bug| ("SCROLLGATE_PLANTED_BUG", bug))
}

/// Shortens `timeout` in a run with a bug, because its deployment may never recover.
pub fn shortened(timeout: Duration) -> Duration {
    if BUG.get().is_some() { timeout / 3 } else { timeout }
}

/// Runs `plan` with the bug, and asserts that the checker has a finding for which `is_expected` is true.
fn assert_is_found(
    bug: &'static str,
    topology: Topology,
    plan: &str,
    is_expected: impl Fn(&str) -> bool,
) {
    let is_found = |_| {
        BUG.set(Some(bug));
        let result = catch_unwind(|| {
            drop(run_and_check(topology, 1, &parse_plan(plan), &mut Report::default()))
        });
        BUG.set(None);
        let findings = result.err().and_then(|panic| panic.downcast::<String>().ok());
        findings.is_some_and(|findings| findings.lines().any(&is_expected))
    };
    assert!((0..ATTEMPTS).any(is_found), "the campaign did not report the bug");
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn the_campaign_finds_a_missing_version_guard() {
    assert_is_found("NoVersionGuard", Topology::Embedded, "kill -9 of the mirror", |finding| {
        finding.starts_with("outcomes:") || finding.starts_with("lines:")
    });
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn the_campaign_finds_a_missing_read_barrier() {
    assert_is_found("NoReadBarrier", Topology::Embedded, "kill -9 of the mirror", |finding| {
        finding.starts_with("fresh:")
    });
}

#[test]
#[ignore = "needs Java, Maven and user namespaces; use tests/run"]
fn the_campaign_finds_missing_fencing() {
    let plan = "transaction that begins after its lane moved";
    assert_is_found("NoFencing", Topology::Replicas, plan, |finding| {
        let prefixes = ["once:", "order:", "outcomes:", "lines:", "aborted:", "checkpoints:"];
        prefixes.iter().any(|prefix| finding.starts_with(prefix))
            // A gateway that finds two writers' commit records expires the lane's account cursors.
            || finding.starts_with("answers:") && finding.contains("cursor_expired")
            || finding.starts_with("alarms:") && finding.contains("disagrees with its writer")
    });
}
