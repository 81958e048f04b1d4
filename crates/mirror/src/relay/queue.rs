//! The dispatcher's side of the state file: taking events from the queue, and removing them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior::Immediate};

use super::webhook::Webhook;
use crate::database::truncate_journal;

const CLEAN_UP_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a `VACUUM`, as a multiple of the time that it took. A vacuum stops all other work.
const VACUUM_PAUSE_FACTOR: u32 = 50;

/// An event's position in the queue.
pub type EventNumber = i64;

pub struct Queue {
    connection: Connection,
    next_clean_up: Instant,
    next_vacuum: Instant,
}

impl Queue {
    pub fn new(connection: Connection) -> Self {
        Self { connection, next_clean_up: Instant::now(), next_vacuum: Instant::now() }
    }

    /// Removes the `accepted` events, and starts up to `room` others that are not `in_flight`. Both are
    /// one transaction, so each event costs one write to the disk.
    pub fn advance(
        &mut self,
        accepted: &[EventNumber],
        in_flight: &BTreeSet<EventNumber>,
        room: usize,
    ) -> Result<Vec<(EventNumber, Webhook)>> {
        let transaction = self.connection.transaction_with_behavior(Immediate)?;
        for &number in accepted {
            record_delivery(&transaction, number)?;
        }
        let mut started = Vec::new();
        let mut after = 0;
        while started.len() < room
            && let Some(number) = next_sendable(&transaction, after)?
        {
            after = number;
            if !in_flight.contains(&number) {
                started.extend(start(&transaction, number)?.map(|webhook| (number, webhook)));
            }
        }
        transaction.commit()?;
        Ok(started)
    }

    /// Drops an event without sending it, at the operator's request.
    pub fn skip(&mut self, webhook_id: &str) -> Result<()> {
        let transaction = self.connection.transaction_with_behavior(Immediate)?;
        let sql = "SELECT number, follows_erasure AND object IS NULL FROM _relay_events
                   WHERE webhook_id = ?";
        match transaction.query_row(sql, [webhook_id], |row| row.try_into()).optional()? {
            None => {
                tracing::warn!("the event {webhook_id} is not in the queue, so it is not skipped")
            }
            Some((number, is_erasure)) => {
                // The file must not keep an erased object, even if the handler does.
                if is_erasure {
                    record_delivery(&transaction, number)?;
                } else {
                    remove(&transaction, number)?;
                }
                tracing::warn!("skipped the event {webhook_id}");
            }
        }
        Ok(transaction.commit()?)
    }

    /// Calls [`Self::clean_up`], unless that was done within the last second.
    pub fn clean_up_if_due(&mut self) -> Result<()> {
        if Instant::now() < self.next_clean_up { Ok(()) } else { self.clean_up() }
    }

    /// Removes the remains of deleted rows from the disk.
    ///
    /// The connections overwrite what they delete, but the journal has older versions of the pages, and
    /// a page can keep a copy of a row that has moved. Only a vacuum removes the latter.
    pub fn clean_up(&mut self) -> Result<()> {
        let sql = "SELECT erasures_since_vacuum FROM _relay";
        let erasures: i64 = self.connection.query_row(sql, [], |row| row.get(0))?;
        let started = Instant::now();
        if erasures > 0 && started >= self.next_vacuum {
            let sql = format!(
                "VACUUM; UPDATE _relay SET erasures_since_vacuum = erasures_since_vacuum - {erasures}"
            );
            if let Err(error) = self.connection.execute_batch(&sql) {
                tracing::warn!("cannot vacuum the state file after an erasure: {error}");
            }
            self.next_vacuum = Instant::now() + started.elapsed() * VACUUM_PAUSE_FACTOR;
        }
        self.next_clean_up = Instant::now() + CLEAN_UP_INTERVAL;
        truncate_journal(&mut self.connection)
    }
}

/// Returns the first event after `after` that is verified, and is the next one of its object.
fn next_sendable(connection: &Connection, after: EventNumber) -> Result<Option<EventNumber>> {
    let mut statement = connection.prepare_cached(
        "SELECT number FROM _relay_events INDEXED BY _relay_first_events
         WHERE is_first AND number > ? AND number <= (SELECT verified_through FROM _relay)
         ORDER BY number LIMIT 1",
    )?;
    Ok(statement.query_row([after], |row| row.get(0)).optional()?)
}

/// Marks an event as started, and returns its webhook. Removes the event instead if it deletes an object
/// that the handler does not have, which happens after the object's creation has been skipped.
fn start(connection: &Connection, number: EventNumber) -> Result<Option<Webhook>> {
    let mut statement = connection.prepare_cached(
        "SELECT webhook_id, collection, id, time, event.object, delivered.object
         FROM _relay_events AS event LEFT JOIN _relay_delivered AS delivered USING (collection, id)
         WHERE number = ?",
    )?;
    let (id, collection, object_id, time, object, previous): (_, String, _, String, _, _) =
        statement.query_row([number], |row| row.try_into())?;
    let webhook = Webhook::new(id, &collection, object_id, &time, object, previous);
    if webhook.is_some() {
        let sql = "UPDATE _relay_events SET is_started = 1 WHERE number = ?";
        connection.prepare_cached(sql)?.execute([number])?;
    } else {
        remove(connection, number)?;
    }
    Ok(webhook)
}

/// Records the event's object as the one that the handler has, and removes the event.
fn record_delivery(connection: &Connection, number: EventNumber) -> Result<()> {
    for sql in [
        "DELETE FROM _relay_delivered
         WHERE (collection, id) = (SELECT collection, id FROM _relay_events WHERE number = ?)",
        "INSERT INTO _relay_delivered
         SELECT collection, id, object FROM _relay_events WHERE number = ? AND object IS NOT NULL",
    ] {
        connection.prepare_cached(sql)?.execute([number])?;
    }
    remove(connection, number)
}

fn remove(connection: &Connection, number: EventNumber) -> Result<()> {
    connection.prepare_cached("DELETE FROM _relay_events WHERE number = ?")?.execute([number])?;
    Ok(())
}
