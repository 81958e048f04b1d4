//! Keeps a tenant's copy of a feed, or of its whole account, as tables in SQLite or PostgreSQL.
//!
//! - [`Mirror`] applies a feed's changes to the tables, and rebuilds the tables if their cursor
//!   expires. It implements `scrollgate mirror`.
//! - [`PartnerMirror`] does the same for all of a partner key's tenants, in shared tables.
//! - [`Relay`] is a mirror that also sends each change to a webhook handler. It implements
//!   `scrollgate relay`.
//! - [`Reports`] tells the provider whether the tables have matched their checkpoints.
//! - [`verify()`] finds the rows that differ from the feed, and can repair them. It implements
//!   `scrollgate verify`.
//! - [`compare`] has the comparison itself, which `scrollgate reconcile` also uses.
//! - [`DatabaseTarget`] names the database.
//!
//! Internally, `batches` reads ahead, `replica` applies lines and checks checkpoints, `monitor` notices
//! other programs' writes, `tables` and `rows` contain the SQL that both databases share, and `database` hides their
//! differences. `columns` keeps the views of `mirror --columns`.
//!
//! # Threads
//!
//! All calls but [`Relay::run`] and [`Reports::close`] block. They use the current tokio runtime for HTTP requests, so call them from a
//! thread that may block while other threads drive the runtime, for example with `spawn_blocking`.
//!
//! # Invariants
//!
//! - Rows and their cursor are committed in one transaction, so the process can be killed at any
//!   point.
//! - The tables are checked against every checkpoint, in the transaction that reaches it.
//! - An account's live tables are committed only at checkpoints, where the references between its
//!   collections hold.
//! - A mirror that follows a feed stops if another program has made a table differ from the feed.
//! - Only one mirror at a time writes a feed in a database.
//! - An erased object is removed from the tables that are kept for a rebuild or a rollback too.
//! - Memory use does not grow with the size of the feed.

mod batches;
mod columns;
pub mod compare;
mod database;
mod erasures;
mod mirror;
mod monitor;
mod relay;
mod replica;
mod reports;
mod retention;
mod rows;
mod tables;
mod verify;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use scrollgate_client::{Error, Feed, Line, Lines};

pub use database::DatabaseTarget;
pub use mirror::{Mirror, PartnerMirror, TenantUpdate};
pub use relay::{Handler, Relay};
pub use reports::Reports;
pub use rows::Tallies;
pub use verify::verify;

/// The error for a check that has found a difference, as opposed to a check that could not be
/// completed. The commands exit with a different status for the two cases.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MismatchError(pub String);

/// Runs a future to completion on the current tokio runtime, blocking this thread.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(future)
}

/// Blocks until the next line arrives. Returns `None` at the end of the stream.
fn next_line(lines: &mut Lines) -> Result<Option<Line>, Error> {
    block_on(lines.next()).transpose()
}

/// Returns the name of an object in a report: `collection/id` in an account, and otherwise the id.
fn label(collection: Option<&str>, id: &str) -> String {
    collection.map_or_else(|| id.into(), |collection| format!("{collection}/{id}"))
}

/// Creates a progress bar, or a spinner with a counter if `total` is unknown. It is drawn on
/// standard error, and only if that is a terminal.
pub fn progress(message: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => {
            (ProgressBar::new(total), "{msg} {wide_bar} {human_pos}/{human_len}  {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_message(message).with_finish(ProgressFinish::AndClear)
}

/// Whether the gateway can still continue from a stored cursor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CursorStatus {
    Valid,
    Expired,
}

/// Validates a stored cursor by requesting a page from it. Fails if the cursor belongs to another
/// feed, which the gateway detects because a cursor identifies its tenant and collection.
fn validate_cursor(feed: &Feed, cursor: &str) -> Result<CursorStatus> {
    match next_line(&mut feed.catch_up(cursor)) {
        Ok(_) => Ok(CursorStatus::Valid),
        Err(Error::Expired(_)) => Ok(CursorStatus::Expired),
        Err(Error::Refused(problem)) if problem.code == "invalid_cursor" => bail!(
            "{} in this database is a copy of another feed; use that feed's key, or another database",
            feed.collection()
        ),
        Err(error) => Err(error.into()),
    }
}
