//! Removes every trace of erased records from the file of an embedded log.

use std::{path::Path, sync::Arc};

use scrollgate_protocol::Timestamp;

use super::{
    ReadOnlyEmbeddedLog,
    partition::PartitionWriter,
    tables::{RECORDS, partition_key, record_key},
};
use crate::{
    ReadOnlyLog, Result, Topic,
    erased::{self, Erasures, Remains},
    format::EventRecord,
    inspect,
};

/// The number of records that one transaction deletes.
const BATCH_RECORDS: usize = 2_000;

/// Deletes the erased records and the decided inbox records, and replaces the log's file with one that
/// has no free pages. Returns what the feed topics had. The caller must hold the data directory's lock.
///
/// All other records keep their offsets. Each step leaves a valid log, so an interruption does no harm.
///
/// `event` is appended to the events topic first.
pub fn rewrite(directory: &Path, event: &EventRecord) -> Result<Vec<Remains>> {
    let log = ReadOnlyEmbeddedLog::open(directory)?;
    let store = &log.shared.store;
    store.write(|txn| {
        let mut events = PartitionWriter::open(txn.rows(), &Topic::Events.partition(0))?;
        events.append(txn, event.to_record(), Timestamp::now())?;
        events.save(txn, Timestamp::now())
    })?;
    let delete = |keys: &mut Vec<Vec<u8>>| {
        store.write(|txn| keys.drain(..).try_for_each(|key| txn.delete(RECORDS, &key)))
    };
    let found = erased::find(&log)?;
    for Remains { collection, .. } in &found {
        let topic = Topic::Feed(collection.clone());
        let erasures = Erasures::read(&log, &topic)?;
        let mut keys = Vec::new();
        erased::for_each_entry(&log, &topic, |entry| {
            if erasures.erased_at(&entry.record).is_some() {
                keys.push(record_key(&partition_key(&entry.partition), entry.offset));
            }
            if keys.len() == BATCH_RECORDS {
                delete(&mut keys)?;
            }
            Ok(())
        })?;
        delete(&mut keys)?;
    }
    // A running server keeps each lane's last decided batch, which can hold an erased object.
    for (lane, commit) in inspect::last_commits(&log, log.lanes())? {
        let Some(decided) = commit.inbox else { continue };
        store.write(|txn| {
            let mut inbox = PartitionWriter::open(txn.rows(), &Topic::Inbox.partition(lane))?;
            inbox.trim(txn, decided.offset + 1)?;
            inbox.save(txn, Timestamp::now())
        })?;
    }
    Arc::into_inner(log.shared).expect("every reader has been dropped").store.rewrite()?;
    Ok(found)
}
