//! A tenant's copy of a feed or of its whole account, as tables in SQLite or PostgreSQL: keeping it, rebuilding it,
//! verifying it and repairing it.
//!
//! Every call blocks, and needs a tokio runtime that runs elsewhere.

pub mod compare;
mod database;
mod rebuild;
mod rows;
mod sync;
mod table;
mod verify;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use scrollgate_client::{Error, Feed, Line, Lines};

pub use database::Target;
pub use rebuild::Mirror;
pub use rows::Tallies;
pub use verify::verify;

/// The copy is known to differ from its feed, as opposed to any failure to find out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Differs(pub String);

fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(future)
}

fn next_line(lines: &mut Lines) -> Result<Option<Line>, Error> {
    wait(lines.next()).transpose()
}

/// How reports name an object. In an account that takes its collection too.
fn label(collection: Option<&str>, id: &str) -> String {
    collection.map_or_else(|| id.into(), |collection| format!("{collection}/{id}"))
}

/// Counts on standard error, if that is a terminal.
pub fn progress(doing: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => {
            (ProgressBar::new(total), "{msg} {wide_bar} {human_pos}/{human_len}  {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

/// A cursor names its tenant and its collection, so the gateway can tell. Says whether it has expired.
fn check_owner(feed: &Feed, cursor: &str) -> Result<bool> {
    match next_line(&mut feed.catch_up(cursor)) {
        Ok(_) => Ok(false),
        Err(Error::Expired(_)) => Ok(true),
        Err(Error::Refused(problem)) if problem.code == "invalid_cursor" => bail!(
            "{} in this database is a copy of another feed; use that feed's key, or another database",
            feed.collection()
        ),
        Err(error) => Err(error.into()),
    }
}
