//! Decides which tables need a snapshot, because the stream may lack some of their changes.
//!
//! The checks here compare the stored progress with the server. `stream` finds the remaining causes,
//! which only the stream shows.

use anyhow::Result;

use super::{
    catalog::{Catalog, TableKind},
    database::LOCK_WAIT,
    index::{self, RowIndex},
    part::Part,
    progress::{DatabaseId, ResyncRequest},
    replication::ReplicationConnection,
    requirements,
    router::COMMIT_BYTES,
    schema::{Schema, Table},
    snapshot::{self, Match},
};
use crate::{context::SourceTransaction, repair};

/// Updates the part's progress, so that it lists only the tables that the stream can keep up to date.
/// Fails, and changes nothing, if the database looks like the wrong one.
pub fn check_progress(
    part: &mut Part,
    catalog: &Catalog,
    schema: &Schema,
    server: &ReplicationConnection,
) -> Result<()> {
    let request = part.resync_request()?;
    let was_repaired = repair::has_markers(part.context)?;
    let database =
        DatabaseId { system_id: server.system_id.clone(), oid: catalog.server.database_oid };
    let is_new_database = part.progress.position.database.as_ref() != Some(&database);
    let reason = match is_new_database {
        true => Some("the URL leads to another database"),
        false => reason_to_resync_all(part, catalog, server, request, was_repaired),
    };
    // A copy of the server, such as a staging system that was made from its disk, differs only in its address.
    let address = part.database.address();
    let has_moved = address != part.progress.position.address;
    if (is_new_database || (has_moved && reason.is_some()))
        && !request.is_some_and(|request| request.is_confirmed)
    {
        let had_database = part.progress.position.database.is_some();
        let comparison = if is_new_database && had_database { Match::Objects } else { Match::Ids };
        snapshot::ensure_right_database(part, catalog, schema, comparison)?;
    }
    if let Some(reason) = reason {
        part.progress.invalidate_all(reason);
    }
    for table in 0..schema.tables.len() {
        check_table(part, catalog, schema, table)?;
    }
    // The slot would repeat the changes from before a partition was attached. A new slot starts after them.
    let is_stale = |table: &&Table| !part.progress.tables.synced.contains_key(&table.collection);
    if catalog.overlooks_attached_partitions()
        && schema.tables.iter().filter(is_stale).any(Table::is_partitioned)
    {
        part.progress.tables.synced.clear();
    }
    forget_removed_tables(part, schema)?;

    if reason.is_some() || has_moved || part.progress.have_tables_changed() {
        let position = &mut part.progress.position;
        position.database = Some(database);
        position.address = address;
        position.timeline = server.timeline;
        position.is_partial = false;
        position.resync_id = request.map_or(position.resync_id, |request| request.id);
        let mut transaction = SourceTransaction::default();
        if was_repaired {
            repair::delete_markers(part.context, &mut transaction)?;
        }
        part.commit(transaction)?;
    }
    Ok(())
}

fn reason_to_resync_all(
    part: &Part,
    catalog: &Catalog,
    server: &ReplicationConnection,
    request: Option<ResyncRequest>,
    was_repaired: bool,
) -> Option<&'static str> {
    let position = &part.progress.position;
    let slot = catalog.slot(&part.slot);
    Some(if request.is_some() {
        "an operator has asked for it"
    } else if server.timeline != position.timeline {
        // A standby may lack the last transactions that we have published, even if it has the slot.
        "the server has failed over, or was recovered to a point in time"
    } else if catalog.server.lsn < position.point.lsn {
        "the server was restored from a backup"
    } else if slot.is_none() {
        "the replication slot is gone"
    } else if slot.is_some_and(|slot| !slot.is_usable) {
        "the server has invalidated the replication slot"
    } else if slot
        .and_then(|slot| slot.confirmed_lsn)
        .is_none_or(|confirmed| confirmed > position.point.lsn)
    {
        "the replication slot was advanced or created again, or scrollgate's log was restored"
    } else if position.is_partial {
        "a worker stopped while it was writing a large transaction"
    } else if was_repaired {
        "Kafka left one of the source's transactions hanging"
    } else {
        return None;
    })
}

fn check_table(part: &mut Part, catalog: &Catalog, schema: &Schema, index: usize) -> Result<()> {
    let table = &schema.tables[index];
    let Some(synced) = part.progress.tables.synced.get(&table.collection) else {
        // The rows of a new child need the tenants of all their parents, and the other way round.
        if !part.progress.tables.synced.is_empty() {
            part.progress.invalidate(schema, index, "it is new");
        }
        return Ok(());
    };
    let mut reason = table.fingerprint.difference_from(&synced.fingerprint);
    for leaf in table.fingerprint.new_leaves(&synced.fingerprint) {
        let (is_empty, is_unused) = part.wait(part.database.emptiness(leaf))?;
        if !is_empty || (catalog.overlooks_attached_partitions() && !is_unused) {
            reason = reason.or(Some("it has a new partition with rows"));
        }
    }
    match reason {
        Some(reason) => part.progress.invalidate(schema, index, reason),
        None => {
            let synced = part.progress.tables.synced.entry(table.collection.clone());
            synced.and_modify(|synced| synced.fingerprint = table.fingerprint.clone());
        }
    }
    Ok(())
}

/// Drops the progress and the entries of tables that are no longer configured. Their feeds are left as
/// they are, because another source or the provider may be taking them over.
fn forget_removed_tables(part: &mut Part, schema: &Schema) -> Result<()> {
    let is_configured =
        |collection: &str| schema.tables.iter().any(|table| *table.collection == *collection);
    let tables = &mut part.progress.tables;
    tables.loading.retain(|collection| is_configured(collection));
    for (collection, _) in tables.synced.extract_if(.., |collection, _| !is_configured(collection))
    {
        tracing::warn!(
            source = %part.context.name,
            "the source no longer has a table for the collection {collection}, whose feeds will not \
             change any more; remove the collection if nothing else writes to it"
        );
    }
    let mut entries = RowIndex::new(&part.context.store)?;
    let mut after = index::ROW_PREFIX.to_owned();
    while let page = entries.page(index::ROW_PREFIX, &after)?
        && let Some(first) = page.first()
    {
        let collection = first[index::ROW_PREFIX.len()..].split('/').next().unwrap_or_default();
        let prefix = index::table_prefix(collection);
        if is_configured(collection) {
            after = format!("{prefix}\u{7f}");
            continue;
        }
        for key in page.iter().filter(|key| key.starts_with(&prefix)) {
            entries.delete(key.clone())?;
            after.clone_from(key);
        }
        if entries.bytes() > COMMIT_BYTES {
            commit_entries(part, &mut entries)?;
        }
    }
    if entries.bytes() > 0 { commit_entries(part, &mut entries) } else { Ok(()) }
}

fn commit_entries(part: &mut Part, entries: &mut RowIndex) -> Result<()> {
    let mut transaction = SourceTransaction::default();
    entries.drain_into(&mut transaction);
    part.commit(transaction)
}

/// Sets `REPLICA IDENTITY FULL` on new partitions, which do not inherit it. If that fails, the source
/// continues until the first update or delete in such a partition.
pub fn prepare_partitions(part: &Part, catalog: &Catalog) {
    let partitioned = catalog.tables.iter().filter(|table| table.kind == TableKind::Partitioned);
    for leaf in partitioned.flat_map(|table| &table.leaves) {
        if !leaf.has_full_identity && leaf.is_owned {
            let missing = requirements::full_identity(&leaf.sql_name);
            match part.wait(part.database.execute_briefly(&missing.sql, LOCK_WAIT)) {
                Ok(()) => tracing::info!(source = %part.context.name, "ran {}", missing.sql),
                Err(error) => {
                    tracing::warn!(source = %part.context.name, "{}: {error:#}", missing.problem)
                }
            }
        }
    }
}
