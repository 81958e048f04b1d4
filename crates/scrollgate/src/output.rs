//! Helpers that the commands share: printing reports, choosing the exit status, and running
//! blocking work.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use scrollgate_mirror::{MismatchError, compare::Report};
use serde::Serialize;

/// The `--json` flag, which selects the format of a report.
#[derive(Clone, Copy, Args)]
pub struct Output {
    /// Print the report as JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Output {
    /// Prints a report to standard output: `json` if `--json` was given, and otherwise `lines`.
    pub fn report(
        self,
        json: &impl Serialize,
        lines: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            return Ok(writeln!(out, "{}", serde_json::to_string(json)?)?);
        }
        for line in lines {
            writeln!(out, "{line}")?;
        }
        Ok(())
    }

    /// Prints the result of a comparison. `copy` and `original` name its two sides, such as "the
    /// table" and "the feed".
    ///
    /// Returns a [`MismatchError`] if there are differences that were not repaired.
    pub fn report_differences(self, report: &Report, copy: &str, original: &str) -> Result<()> {
        let success_line = match (report.count, report.repaired) {
            (0, _) => Some(format!("{copy} agrees with {original}")),
            (count, true) => Some(format!("repaired {count} ids in {copy}")),
            (_, false) => None,
        };
        self.report(report, report.lines().chain(success_line.clone()))?;
        if success_line.is_none() {
            let count = report.count;
            let message =
                format!("{copy} differs from {original} in {count} ids; --repair corrects them");
            return Err(MismatchError(message).into());
        }
        Ok(())
    }
}

/// Returns the exit status for a command that failed with `error`.
///
/// A check (`reconcile`, `audit`, `scrub`, `mirror`, `relay`, `verify` or `collection check`) exits with 1 if it
/// found a difference, and with 2 if it could not be completed. Every other command exits with 1.
pub fn exit_code(error: &anyhow::Error, is_check: bool) -> ExitCode {
    ExitCode::from(if is_check && !error.is::<MismatchError>() { 2 } else { 1 })
}

/// Runs synchronous `work` on a blocking thread. From there it can wait for HTTP requests with
/// `Handle::block_on`, while the runtime's own threads drive them.
pub async fn run_blocking(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    tokio::task::spawn_blocking(work).await?
}
