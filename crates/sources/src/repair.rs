//! Fences a part's previous producer, and repairs its last transaction if Kafka has left that
//! [hanging](scrollgate_log::hanging).
//!
//! Nothing shows whether Kafka committed or aborted a hanging transaction. So the repair commits its
//! changes and rejects, and aborts its state entries, after which the source at worst repeats changes.
//!
//! The repair is itself a transaction. If it fails, Kafka aborts the hanging changes with it, although
//! their state entries may have been committed. Nothing in the inbox shows that afterwards. So each repair
//! first appends a *repair marker*, which is the state entry `repair/RANDOM` with the value `{}`. This is a
//! stored format. A takeover that finds a marker applies the source's [`Recovery`].

use std::time::Duration;

use anyhow::Result;
use scrollgate_log::{
    Record, Topic, TransactionalProducer, format,
    hanging::{self, TransactionResult},
};
use serde::de::IgnoredAny;

use crate::{
    context::{SourceContext, SourceTransaction, state_record_key},
    lane_of_part,
};

const MARKER_PREFIX: &str = "repair/";
/// How many markers are read, and deleted, at once.
const MAX_MARKERS: usize = 10_000;
/// How long an open transaction must block a partition before it is repaired. Other parts write to the same
/// partitions, and a needless repair could cause a resync or repeated changes.
const MIN_BLOCKED_TIME: Duration = Duration::from_secs(2);

/// How a kind of source recovers when its state entries may not match the changes in the inbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    /// The takeover [rolls back](crate::undo) the state entries of the last transaction, and the source
    /// reads that input again. Repeating changes is harmless, so a successful repair deletes its marker.
    RollBack,
    /// The source can neither lose nor repeat changes, so every repair leaves its marker. The connector
    /// calls [`delete_markers`] in the transaction that records its need for a resync.
    Resync,
}

/// Returns a new producer for the part, once its earlier producers are fenced and what they left hanging
/// has been ended.
///
/// A marker is durable before its repair begins, and fencing ends any repair that is in progress. So state
/// entries that are loaded after this call include the marker of every repair that has failed.
pub fn fence(context: &SourceContext) -> Result<Box<dyn TransactionalProducer>> {
    let (name, part) = (&context.name, context.part);
    let log = &*context.resources.services.log;
    let new_producer = || log.take_over_source(&format!("{name}.{part}"));
    let mut producer = new_producer()?;

    let lane = lane_of_part(name, part, log.lanes());
    let state = Topic::State.partition(lane);
    let mut partitions = Topic::Inbox.partitions(log.lanes());
    partitions.extend([Topic::Rejects.partition(lane), state.clone()]);
    let blocked = context.block_on(hanging::blocked_for(log, &partitions, MIN_BLOCKED_TIME))??;
    if blocked.is_empty() {
        return Ok(producer);
    }
    let blocked = context.block_on(hanging::blocked_but_writable(log, &blocked))??;
    if blocked.is_empty() {
        return Ok(producer);
    }

    // An append is not fenced. With a fixed key, a former owner could delete its successor's marker.
    let key = format!("{MARKER_PREFIX}{:016x}", rand::random::<u64>());
    let key = state_record_key(name, part, &key);
    let marker = format::json_record(key.clone(), &serde_json::Map::new());
    context.block_on(log.append(&state, marker))??;
    tracing::warn!(source = %name, part, ?blocked, "repairing a transaction that may be hanging");

    let (blocked_state, blocked_outputs): (Vec<_>, Vec<_>) =
        blocked.into_iter().partition(|partition| *partition == state);
    for (partitions, result) in
        [(blocked_outputs, TransactionResult::Commit), (blocked_state, TransactionResult::Abort)]
    {
        if !partitions.is_empty() {
            producer.end_hanging(&partitions, result)?;
            producer = new_producer()?;
        }
    }
    if context.recovery == Recovery::RollBack {
        context.block_on(log.append(&state, Record::tombstone(key)))??;
    }
    Ok(producer)
}

/// Returns whether the part has a repair marker.
pub fn has_markers(context: &SourceContext) -> Result<bool> {
    Ok(!context.list_state::<IgnoredAny>(MARKER_PREFIX, 1)?.is_empty())
}

/// Adds the deletion of the part's repair markers to the transaction.
pub fn delete_markers(context: &SourceContext, transaction: &mut SourceTransaction) -> Result<()> {
    for (key, _) in context.list_state::<IgnoredAny>(MARKER_PREFIX, MAX_MARKERS)? {
        transaction.delete_state(key);
    }
    Ok(())
}
