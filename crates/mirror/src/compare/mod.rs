//! Finding the ids in which a set of objects differs from a feed that keeps moving.

mod index;
mod suspects;

use anyhow::Result;
use rusqlite::Connection;

pub use index::Index;
pub use suspects::{Difference, Report, Suspects};

/// A database in a temporary file, so that memory does not grow with the feed.
pub fn scratch(schema: &str) -> Result<Connection> {
    let connection = Connection::open("")?;
    let settings = "PRAGMA journal_mode = OFF; PRAGMA cache_size = -49152; BEGIN";
    connection.execute_batch(&format!("{settings}; {schema}"))?;
    Ok(connection)
}
