//! The methods of [`Tables`] through which a relay's mirror adds events to the queue. They do nothing
//! for any other mirror.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use scrollgate_client::{Change, Event, Line};
use scrollgate_protocol::{Cursor, Timestamp};
use serde_json::{json, value::RawValue};
use tokio::sync::Notify;

use crate::tables::{Slot, Tables};

/// The settings with which a mirror fills a relay's queue.
pub struct QueueWriter {
    /// Tells the dispatcher that more events may be sent.
    pub wake: Arc<Notify>,
    pub max_bytes: u64,
    pub fingerprint: String,
    pub is_rebuild_requested: bool,
}

/// The condition for the events that no checkpoint has verified yet.
const IS_UNVERIFIED: &str = "number > (SELECT verified_through FROM _relay)";
/// The condition for the rows of one object, whose collection and id are the first two parameters.
const OF_OBJECT: &str = "collection = $1 AND id = $2";

/// Returns whether a line is from before the relay was first started. After a change of epoch, cursors
/// cannot be compared, and the whole bootstrap counts as existing data.
fn is_existing(line: &str, first_cursor: &str) -> bool {
    !matches!((line.parse::<Cursor>(), first_cursor.parse::<Cursor>()), (Ok(line), Ok(first))
        if line.epoch == first.epoch && line.after > first.after)
}

/// Returns whether two JSON texts differ at most in the order of members and in string escapes. Equal
/// digests would not show that, because a digest rounds decimals.
fn is_same_json(left: &str, right: &str) -> bool {
    fn parse<'a, T: serde::Deserialize<'a>>(texts: [&'a str; 2]) -> Option<[T; 2]> {
        Some([serde_json::from_str(texts[0]).ok()?, serde_json::from_str(texts[1]).ok()?])
    }
    if left == right {
        true
    } else if let Some([left, right]) = parse::<BTreeMap<String, &RawValue>>([left, right]) {
        left.keys().eq(right.keys())
            && left.values().zip(right.values()).all(|(a, b)| is_same_json(a.get(), b.get()))
    } else if let Some([left, right]) = parse::<Vec<&RawValue>>([left, right]) {
        left.len() == right.len()
            && left.iter().zip(right).all(|(a, b)| is_same_json(a.get(), b.get()))
    } else {
        parse::<String>([left, right]).is_some_and(|[left, right]| left == right)
    }
}

impl Tables {
    pub fn is_relay(&self) -> bool {
        self.queue.is_some()
    }

    /// Queues the events for lines that `slot` is applying. `is_first_batch` says that they start a
    /// bootstrap. The caller must have started a transaction.
    pub fn queue_events(&mut self, slot: Slot, is_first_batch: bool, lines: &[Line]) -> Result<()> {
        if !self.is_relay() {
            return Ok(());
        }
        if slot == Slot::Next && is_first_batch {
            // No checkpoint will ever cover these events. The rebuild finds their changes again.
            self.execute(&format!("DELETE FROM _relay_events WHERE {IS_UNVERIFIED}"))?;
            self.execute("UPDATE _relay SET is_rebuilding = 1")?;
        }
        let skip_through =
            self.query_value("SELECT first_cursor FROM _relay WHERE is_skipping", &[])?;
        for line in lines {
            let (change, object) = match &line.event {
                Event::Upsert { change, object } => (change, Some(object.get())),
                Event::Delete { change } => (change, None),
                _ => continue,
            };
            let collection = line.collection().unwrap_or(&self.feed_name).to_owned();
            let key = [&*collection, &change.object_id];
            match &skip_through {
                Some(cursor) if is_existing(&line.cursor, cursor) => {
                    self.mark_delivered(key, object)?;
                    continue;
                }
                Some(_) if object.is_none() => self.assume_delivered(key)?,
                _ => {}
            }
            self.drop_erased_events(key, change)?;
            self.queue_event(slot, key, change, object)?;
        }
        Ok(())
    }

    /// Records that the handler has this state of an object, without an event.
    fn mark_delivered(&mut self, [collection, id]: [&str; 2], object: Option<&str>) -> Result<()> {
        let delete = format!("DELETE FROM _relay_delivered WHERE {OF_OBJECT}");
        self.database.execute(&delete, &[collection, id])?;
        if let Some(object) = object {
            let insert = "INSERT INTO _relay_delivered VALUES ($1, $2, $3)";
            self.database.execute(insert, &[collection, id, object])?;
        }
        Ok(())
    }

    /// Records a placeholder for an unknown object that was deleted while existing objects were being
    /// skipped. The handler may have the object, although the bootstrap has left it out as superseded.
    fn assume_delivered(&mut self, [collection, id]: [&str; 2]) -> Result<()> {
        let sql = format!(
            "INSERT OR IGNORE INTO _relay_delivered SELECT $1, $2, $3
             WHERE NOT EXISTS (SELECT 1 FROM _relay_events WHERE {OF_OBJECT})"
        );
        self.database.execute(&sql, &[collection, id, &json!({ "id": id }).to_string()]).map(drop)
    }

    /// If `change` reports an erasure, drops the object's queued events from before it. An event that
    /// has been started stays, because the handler may have it.
    fn drop_erased_events(&mut self, key: [&str; 2], change: &Change) -> Result<()> {
        let sql = format!("DELETE FROM _relay_events WHERE {OF_OBJECT} AND NOT is_started");
        let has_erased = if change.erase {
            self.database.execute(&sql, &key)?;
            true
        } else {
            change.previously_erased
                && self.database.execute(&format!("{sql} AND NOT follows_erasure"), &key)? > 0
        };
        if has_erased {
            self.execute("UPDATE _relay SET erasures_since_vacuum = erasures_since_vacuum + 1")?;
        }
        Ok(())
    }

    /// Queues the event for one change, unless it would tell the handler nothing.
    fn queue_event(
        &mut self,
        slot: Slot,
        key: [&str; 2],
        change: &Change,
        object: Option<&str>,
    ) -> Result<()> {
        let is_rebuild = slot == Slot::Next;
        if is_rebuild {
            // A rebuild reads history that the handler already has, so only the last line counts.
            let sql = format!("DELETE FROM _relay_events WHERE {OF_OBJECT} AND {IS_UNVERIFIED}");
            self.database.execute(&sql, &key)?;
        }
        let is_news = match object {
            None => self.expected_object(key)?.is_some(),
            Some(_) if !is_rebuild => true,
            Some(new) => self.expected_object(key)?.is_none_or(|old| !is_same_json(&old, new)),
        };
        if is_news {
            let follows_erasure = if change.erase || change.previously_erased { "1" } else { "0" };
            self.database.execute(
                "INSERT INTO _relay_events (collection, id, time, follows_erasure, object)
                 VALUES ($1, $2, $3, $4, nullif($5, ''))",
                &[key[0], key[1], &change.time, follows_erasure, object.unwrap_or_default()],
            )?;
        }
        Ok(())
    }

    /// Returns the object that the handler will have once it has accepted all queued events.
    fn expected_object(&mut self, key: [&str; 2]) -> Result<Option<String>> {
        let sql = format!(
            "SELECT coalesce(
                (SELECT ifnull(object, '') FROM _relay_events WHERE {OF_OBJECT} ORDER BY number DESC),
                (SELECT object FROM _relay_delivered WHERE {OF_OBJECT}),
                '') AS object"
        );
        Ok(self.query_value(&sql, &key)?.filter(|object| !object.is_empty()))
    }

    /// Queues a delete for each object that the handler will have, but the live table lacks. These are
    /// the deletes that no line reports, because they were purged or their collection was removed.
    pub fn queue_missing_deletes(&mut self, collection: &str) -> Result<()> {
        if !self.is_relay() {
            return Ok(());
        }
        let except_live = match self.database.exists(collection)? {
            true => format!("EXCEPT SELECT id FROM {}", self.quoted_name(Slot::Live, collection)),
            false => String::new(),
        };
        let sql = format!(
            "INSERT INTO _relay_events (collection, id, time) SELECT $1, id, $2 FROM (
                SELECT id FROM _relay_delivered WHERE collection = $1
                UNION SELECT id FROM _relay_events WHERE collection = $1 {except_live}
             ) AS missing WHERE ifnull((
                SELECT object IS NOT NULL FROM _relay_events
                WHERE collection = $1 AND id = missing.id ORDER BY number DESC
             ), 1)"
        );
        self.database.execute(&sql, &[collection, &Timestamp::now().to_string()]).map(drop)
    }

    /// Completes the events of a rebuild, whose rows have just been copied to the live slot. The caller
    /// must have started a transaction.
    pub fn finish_rebuild_events(&mut self) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        let (fingerprint, is_requested) = (queue.fingerprint.clone(), queue.is_rebuild_requested);
        let is_same_reader =
            self.query_value("SELECT fingerprint FROM _relay", &[])? == Some(fingerprint);
        let rebuilt = self.collections(Slot::Next)?;
        let mut known = Vec::new();
        self.database.query(
            "SELECT collection, '' FROM _relay_delivered UNION SELECT collection, '' FROM _relay_events",
            &[],
            &mut |collection, _| {
                known.push(collection.to_owned());
                Ok(())
            },
        )?;
        for collection in known {
            ensure!(
                is_same_reader || is_requested || rebuilt.contains(&collection),
                "the new key or URL does not read {collection}, so the handler would get a delete \
                 for each of its objects; use the old key and URL, or pass --rebuild to confirm"
            );
            self.queue_missing_deletes(&collection)?;
        }
        self.save_fingerprint()?;
        self.release_events()
    }

    /// Records that the stored cursor is valid for the current key and URL.
    pub(super) fn save_fingerprint(&mut self) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        self.database.execute("UPDATE _relay SET fingerprint = $1", &[&queue.fingerprint]).map(drop)
    }

    /// Allows all queued events to be sent, because the live tables have matched a checkpoint.
    pub fn release_events(&mut self) -> Result<()> {
        if !self.is_relay() {
            return Ok(());
        }
        self.execute(
            "UPDATE _relay SET is_skipping = 0, is_rebuilding = 0,
             verified_through = ifnull((SELECT max(number) FROM _relay_events), verified_through)",
        )
    }

    /// Tells the dispatcher about released events. Call this after their transaction.
    pub fn wake_dispatcher(&self) {
        if let Some(queue) = &self.queue {
            queue.wake.notify_one();
        }
    }

    /// Returns whether reading must pause. It never does while there are unverified events, because
    /// those cannot leave the queue until the next checkpoint has been read.
    pub fn is_queue_full(&mut self) -> Result<bool> {
        let Some(queue) = &self.queue else { return Ok(false) };
        let sql = format!(
            "SELECT feed FROM _relay WHERE queued_bytes > {}
             AND NOT EXISTS (SELECT 1 FROM _relay_events WHERE {IS_UNVERIFIED})",
            queue.max_bytes
        );
        Ok(self.query_value(&sql, &[])?.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_member_order_and_escapes_are_no_difference() {
        assert!(is_same_json(
            r#"{"a":[{"x":1,"y":"é"}],"b":2}"#,
            r#"{"b":2,"a":[{"y":"\u00e9","x":1}]}"#
        ));
        for (left, right) in [
            (r#"{"a":0.100000000000000000001}"#, r#"{"a":0.100000000000000000002}"#),
            (r#"{"a":[1,2]}"#, r#"{"a":[2,1]}"#),
            (r#"{"a":[1]}"#, r#"{"a":[1,2]}"#),
            (r#"{"a":1}"#, r#"{"b":1}"#),
            (r#"{"a":1}"#, r#"{"a":"1"}"#),
            (r#"{"a":null}"#, "{}"),
        ] {
            assert!(!is_same_json(left, right), "{left} {right}");
        }
    }
}
