//! The format of a relay's state file, which is a SQLite mirror with three more tables.

use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::Path};

use anyhow::{Result, ensure};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior::Immediate};
use scrollgate_protocol::Cursor;

use crate::{database::connect_to_relay_state, tables::CURSORS_TABLE};

/// The version of the stored format.
const FORMAT: i64 = 1;

const SCHEMA: &str = "
CREATE TABLE _relay (
    format INTEGER NOT NULL,
    -- The collection's name, or _all.
    feed TEXT NOT NULL,
    -- The end of the feed when this file was created.
    first_cursor TEXT NOT NULL,
    -- A hash of the URL, the key and the tenant that the cursor was last valid for.
    fingerprint TEXT NOT NULL,
    -- Whether the changes up to first_cursor are being taken without events.
    is_skipping INTEGER NOT NULL,
    -- Whether the unverified events come from a rebuild, which must therefore be finished.
    is_rebuilding INTEGER NOT NULL DEFAULT 0,
    -- The number of the last event that may be sent.
    verified_through INTEGER NOT NULL DEFAULT 0,
    queued_bytes INTEGER NOT NULL DEFAULT 0,
    erasures_since_vacuum INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE _relay_delivered (
    collection TEXT NOT NULL,
    id TEXT NOT NULL,
    -- The object that the handler last got.
    object TEXT NOT NULL,
    PRIMARY KEY (collection, id)
);
CREATE TABLE _relay_events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    webhook_id TEXT NOT NULL DEFAULT ('msg_' || lower(hex(randomblob(16)))),
    collection TEXT NOT NULL,
    id TEXT NOT NULL,
    time TEXT NOT NULL,
    -- Whether no earlier event has the same collection and id.
    is_first INTEGER NOT NULL DEFAULT 0,
    -- Whether the handler may have received the event.
    is_started INTEGER NOT NULL DEFAULT 0,
    -- Whether the change is an erasure, or comes after one.
    follows_erasure INTEGER NOT NULL DEFAULT 0,
    -- NULL for a delete.
    object TEXT
);
CREATE INDEX _relay_events_by_id ON _relay_events (collection, id);
CREATE INDEX _relay_first_events ON _relay_events (number) WHERE is_first;
CREATE TRIGGER _relay_event_added AFTER INSERT ON _relay_events BEGIN
    UPDATE _relay SET queued_bytes = queued_bytes + 256 + length(CAST(ifnull(new.object, '') AS BLOB));
    UPDATE _relay_events SET is_first = 1 WHERE NOT is_first AND number =
        (SELECT min(number) FROM _relay_events WHERE collection = new.collection AND id = new.id);
END;
CREATE TRIGGER _relay_event_removed AFTER DELETE ON _relay_events BEGIN
    UPDATE _relay SET queued_bytes = queued_bytes - 256 - length(CAST(ifnull(old.object, '') AS BLOB)),
        erasures_since_vacuum = erasures_since_vacuum + old.follows_erasure;
    UPDATE _relay_events SET is_first = 1 WHERE NOT is_first AND number =
        (SELECT min(number) FROM _relay_events WHERE collection = old.collection AND id = old.id);
END;
";

/// A file that is either empty, or the state of a relay of the right feed.
pub struct StateFile {
    connection: Connection,
    feed_name: String,
}

/// The columns of `_relay` that a relay needs at its start.
pub struct Summary {
    pub first_cursor: String,
    pub fingerprint: String,
    pub is_rebuilding: bool,
}

impl StateFile {
    /// Opens or creates the file. Fails without changing it if it has any other content.
    pub fn open(path: &Path, feed_name: &str) -> Result<Self> {
        if !path.exists() {
            // The file holds the tenant's data. SQLite gives its journal the same mode.
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        }
        Self { connection: Connection::open(path)?, feed_name: feed_name.into() }.summary()?;
        Ok(Self { connection: connect_to_relay_state(path)?, feed_name: feed_name.into() })
    }

    /// Returns `None` if the file has no state yet.
    pub fn summary(&self) -> Result<Option<Summary>> {
        let sql = "SELECT name FROM sqlite_schema WHERE tbl_name <> ? ORDER BY name <> '_relay'";
        let table = self.connection.query_row(sql, [CURSORS_TABLE], |row| row.get::<_, String>(0));
        let Some(table) = table.optional()? else { return Ok(None) };
        ensure!(table == "_relay", "it is a database that no relay has created; use another file");

        let format: i64 =
            self.connection.query_row("SELECT format FROM _relay", [], |row| row.get(0))?;
        ensure!(format == FORMAT, "a newer scrollgate wrote it; upgrade");
        let sql = "SELECT feed, first_cursor, fingerprint, is_rebuilding FROM _relay";
        let (feed, first_cursor, fingerprint, is_rebuilding): (String, _, _, _) =
            self.connection.query_row(sql, [], |row| row.try_into())?;
        ensure!(
            feed == self.feed_name,
            "it belongs to another feed, {feed}; use a separate file for each feed"
        );
        Ok(Some(Summary { first_cursor, fingerprint, is_rebuilding }))
    }

    /// Creates the tables. `first_cursor` is the feed's current end.
    pub fn create(
        &mut self,
        first_cursor: &str,
        fingerprint: &str,
        skip_existing: bool,
    ) -> Result<Summary> {
        let is_feed_empty = first_cursor.parse().is_ok_and(|end: Cursor| end.after == 0);
        let transaction = self.connection.transaction_with_behavior(Immediate)?;
        transaction.execute_batch(SCHEMA)?;
        transaction.execute(
            "INSERT INTO _relay (format, feed, first_cursor, fingerprint, is_skipping)
             VALUES (?, ?, ?, ?, ?)",
            (FORMAT, &self.feed_name, first_cursor, fingerprint, skip_existing && !is_feed_empty),
        )?;
        transaction.commit()?;
        let (first_cursor, fingerprint) = (first_cursor.into(), fingerprint.into());
        Ok(Summary { first_cursor, fingerprint, is_rebuilding: false })
    }

    pub fn into_connection(self) -> Connection {
        self.connection
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_of_the_relay_state_is_stable() {
        insta::assert_snapshot!(format!("relay_state_{FORMAT}"), SCHEMA);
    }
}
