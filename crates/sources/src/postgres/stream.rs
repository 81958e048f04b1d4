//! Applies the replication stream to the feeds, in whole database transactions.

use std::{collections::HashMap, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use pg_walstream::{LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData};
use pgwire_replication::protocol::{ReplicationCopyData, pg_to_unix_timestamp};
use scrollgate_protocol::Timestamp;

use super::{
    catalog::{Catalog, Lsn, Oid},
    part::{Interruption, Part, claim_collections},
    progress::{StreamPoint, TransactionId},
    relations::Relation,
    replay::Replay,
    replication::{Receiver, ReplicationConnection},
    requirements,
    router::Router,
    schedule::{Pending, Schedule},
    schema::{Schema, TableIndex, ensure_nothing_missing},
};
use crate::{
    context::SourceTransaction,
    status::{NeedsOperator, WaitReason},
};

/// Streams until the part is stopped, or until the catalog changes or a table needs a snapshot.
pub fn run(
    part: &mut Part,
    catalog: &Catalog,
    schema: &Schema,
    replication: ReplicationConnection,
) -> Result<()> {
    let confirmed =
        catalog.slot(&part.slot).and_then(|slot| slot.confirmed_lsn).unwrap_or_default();
    part.wait(part.database.release_slot(&part.slot))?;
    let mut stream = Stream {
        schema,
        receiver: part.wait(replication.start(&part.slot, &part.settings.publication))?,
        parser: LogicalReplicationParser::with_protocol_version(1),
        relations: HashMap::new(),
        router: Router::new(part, schema)?,
        replay: Some(Replay::new(part.progress.position.point, confirmed)),
        point: part.progress.position.point,
        transaction: None,
        has_changes: false,
        has_made_progress: false,
        schedule: Schedule::new(Instant::now()),
        pending_transactions: 0,
        checked_lsn: catalog.server.lsn,
    };
    match stream.run(part).map_err(anyhow::Error::downcast) {
        Ok(()) | Err(Ok(Interruption::Changed)) => return Ok(()),
        Err(Ok(Interruption::Resync(table, reason))) => {
            part.progress.invalidate(schema, table, reason)
        }
        Err(Ok(Interruption::ResyncAll(reason))) => part.progress.invalidate_all(reason),
        Err(Err(error)) => return Err(error),
    }
    part.commit(SourceTransaction::default())
}

struct Stream<'a> {
    schema: &'a Schema,
    receiver: Receiver,
    parser: LogicalReplicationParser,
    relations: HashMap<Oid, Relation>,
    router: Router<'a>,
    /// Set while the server repeats what the feeds already have.
    replay: Option<Replay>,
    /// The point up to which the router has received the stream.
    point: StreamPoint,
    /// The transaction that is being received.
    transaction: Option<TransactionId>,
    /// Whether that transaction has changed any table of the publication.
    has_changes: bool,
    /// False until the stream has got somewhere. A part that stops at the same change on every retry
    /// must not appear to be running in between.
    has_made_progress: bool,
    schedule: Schedule,
    /// The number of transactions with changes that have been received since the last commit.
    pending_transactions: usize,
    /// Where the server's WAL ended when the catalog was last read.
    checked_lsn: Lsn,
}

fn timestamp_of(server_micros: i64) -> Timestamp {
    Timestamp((pg_to_unix_timestamp(server_micros) / 1000).max(0).cast_unsigned())
}

impl Stream<'_> {
    fn run(&mut self, part: &mut Part) -> Result<()> {
        while !part.context.tasks.is_stopping() {
            let wait = self.schedule.poll_timeout(Instant::now());
            if let Some(mut chunk) = part.context.block_on(self.receiver.next(wait))?? {
                for message in chunk.messages.drain(..) {
                    self.receive(part, message)?;
                }
            }
            if self.transaction.is_none() && self.replay.is_none() {
                if self.schedule.is_commit_due(self.pending(part), Instant::now()) {
                    self.commit(part)?;
                }
                self.end_loading(part)?;
            }
            if self.schedule.is_check_due(Instant::now()) {
                self.check_catalog(part)?;
                let started = Instant::now();
                self.report(part)?;
                self.schedule.record_check(started, Instant::now());
            }
        }
        Ok(())
    }

    fn pending(&self, part: &Part) -> Pending {
        Pending {
            has_changes: !self.router.is_empty(),
            has_moved: self.point.lsn > part.progress.position.point.lsn,
            has_backlog: self.receiver.has_backlog(),
            is_awaited: !part.progress.tables.loading.is_empty(),
        }
    }

    fn receive(&mut self, part: &mut Part, message: ReplicationCopyData) -> Result<()> {
        match message {
            ReplicationCopyData::XLogData { data, .. } => {
                let parsed = self
                    .parser
                    .parse_wal_message_bytes(data)
                    .context("cannot decode the replication stream")?;
                self.apply(part, parsed.message)
            }
            // The server has sent every transaction that committed before `wal_end`.
            ReplicationCopyData::KeepAlive { wal_end, server_time_micros, .. }
                if self.transaction.is_none() =>
            {
                self.check_replay(wal_end.0)?;
                if self.replay.is_none() {
                    self.point.lsn = self.point.lsn.max(wal_end.0);
                    if wal_end.0 >= self.checked_lsn {
                        self.point.time = timestamp_of(server_time_micros);
                        self.has_made_progress = true;
                    }
                }
                Ok(())
            }
            ReplicationCopyData::KeepAlive { .. } => Ok(()),
        }
    }

    fn check_replay(&mut self, lsn: Lsn) -> Result<()> {
        if let Some(replay) = &self.replay
            && replay.has_ended(lsn)?
        {
            self.replay = None;
            self.receiver.confirm(self.point.lsn);
        }
        Ok(())
    }

    fn apply(&mut self, part: &mut Part, message: Message) -> Result<()> {
        match message {
            Message::Begin { final_lsn, timestamp, xid } => {
                self.check_replay(final_lsn)?;
                self.transaction = Some(TransactionId { lsn: final_lsn, xid, time: timestamp });
                self.has_changes = false;
            }
            Message::Commit { end_lsn, .. } => self.end_transaction(part, end_lsn)?,
            Message::Relation { relation_id, columns, .. } => {
                // The server describes a table again after any change to its definition. Checking now
                // keeps the changes that follow a migration from being published before its resync.
                if self.transaction.is_some_and(|transaction| transaction.lsn >= self.checked_lsn) {
                    self.check_catalog(part)?;
                }
                self.relations.extend(
                    Relation::new(self.schema, relation_id, &columns).map(|new| (relation_id, new)),
                );
            }
            Message::Insert { relation_id, tuple } => {
                self.change_row(part, relation_id, Some(None), Some(&tuple))?
            }
            Message::Update { relation_id, old_tuple, new_tuple, key_type } => {
                let old = old_tuple.as_ref().filter(|_| key_type == Some('O'));
                self.change_row(part, relation_id, old.map(Some), Some(&new_tuple))?;
            }
            Message::Delete { relation_id, old_tuple, key_type } => {
                self.change_row(
                    part,
                    relation_id,
                    (key_type == 'O').then_some(Some(&old_tuple)),
                    None,
                )?;
            }
            Message::Truncate { relation_ids, .. } => {
                self.has_changes = true;
                let mut tables =
                    relation_ids.iter().filter_map(|&oid| self.schema.table_of_leaf(oid));
                if let Some(table) = tables.find(|&table| self.is_new(part, table)) {
                    bail!(Interruption::Resync(table, "it was truncated"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns whether the table's feeds lack the current transaction.
    fn is_new(&self, part: &Part, table: TableIndex) -> bool {
        let synced = &part.progress.tables.synced[&self.schema.tables[table].collection];
        self.replay.is_none()
            && self.transaction.is_some_and(|transaction| transaction.lsn >= synced.snapshot_lsn)
    }

    /// `old` is `Some(None)` for an insert, and `None` if the server did not send the whole old row.
    fn change_row(
        &mut self,
        part: &mut Part,
        oid: Oid,
        old: Option<Option<&TupleData>>,
        new: Option<&TupleData>,
    ) -> Result<()> {
        self.has_changes = true;
        let Some(relation) =
            self.relations.get(&oid).filter(|relation| self.is_new(part, relation.table))
        else {
            return Ok(());
        };
        let Some(old) = old else {
            let catalog = part.read_catalog()?;
            let leaves = catalog.tables.iter().flat_map(|table| &table.leaves);
            let lacking = leaves.filter(|leaf| leaf.oid == oid && !leaf.has_full_identity);
            let missing: Vec<_> =
                lacking.map(|leaf| requirements::full_identity(&leaf.sql_name)).collect();
            ensure_nothing_missing(&catalog, &missing)?;
            bail!(Interruption::Resync(
                relation.table,
                "it was changed while it lacked REPLICA IDENTITY FULL"
            ));
        };
        let old_values = old.map(|old| relation.values(old, None)).transpose()?;
        let new_values = new.map(|new| relation.values(new, old)).transpose()?;
        if old_values == new_values {
            return Ok(());
        }
        let (index, table) = (relation.table, &self.schema.tables[relation.table]);
        if !new_values.as_ref().is_none_or(|values| table.knows_labels(values)) {
            // A label that has only been added shows up as a change to the catalog.
            self.check_catalog(part)?;
            bail!(Interruption::Resync(index, "an enum's label has been renamed"));
        }
        let new = new_values.map(|values| table.read(&values));
        self.router.apply(part, index, old_values.map(|values| table.identify(&values)), new)
    }

    fn end_transaction(&mut self, part: &mut Part, end_lsn: Lsn) -> Result<()> {
        let transaction =
            self.transaction.take().context("the stream has a commit without a begin")?;
        // PostgreSQL 14 also sends the transactions that changed none of the publication's tables.
        let with_changes = self.has_changes.then_some(transaction);
        if let Some(replay) = &mut self.replay {
            return with_changes
                .map_or(Ok(()), |transaction| replay.check_transaction(transaction));
        }
        self.router.outgoing.end_transaction();
        self.pending_transactions += usize::from(self.has_changes);
        self.point = StreamPoint {
            lsn: end_lsn,
            time: timestamp_of(transaction.time),
            last_transaction: with_changes.or(self.point.last_transaction),
        };
        let is_overdue = self.schedule.is_commit_overdue(self.pending(part), Instant::now());
        if self.router.is_full() || is_overdue {
            self.commit(part)?;
        }
        Ok(())
    }

    /// Makes the received transactions durable, and only then lets the server forget them.
    fn commit(&mut self, part: &mut Part) -> Result<()> {
        if !self.router.is_empty() {
            // The rows may have been written after a change of schema that this part has not seen yet.
            part.context.catch_up_with_settings()?;
            let collections = part.context.resources.services.control.catalog();
            ensure!(self.schema.enforces_same_as(&collections), Interruption::Changed);
        }
        part.progress.position.point = self.point;
        let started = Instant::now();
        self.router.commit(part)?;
        let transactions = std::mem::take(&mut self.pending_transactions);
        self.schedule.record_commit(transactions, started, Instant::now());
        self.receiver.confirm(self.point.lsn);
        self.has_made_progress = true;
        self.end_loading(part)
    }

    /// Lets tenants read the snapshotted collections, once all other tables have caught up with them.
    fn end_loading(&mut self, part: &mut Part) -> Result<()> {
        let (tables, lsn) = (&part.progress.tables, part.progress.position.point.lsn);
        if tables.loading.is_empty()
            || tables.synced.values().any(|synced| lsn < synced.snapshot_lsn)
        {
            return Ok(());
        }
        part.set_loading(&tables.loading, false)?;
        part.progress.tables.loading.clear();
        part.commit(SourceTransaction::default())
    }

    /// Fails with [`Interruption::Changed`] if the tables are no longer as they were at the start.
    fn check_catalog(&mut self, part: &mut Part) -> Result<()> {
        let started = Instant::now();
        claim_collections(part.context, part.settings)?;
        let catalog = part.read_catalog()?;
        let current = part.resolve(&catalog)?;
        let mut tables = current.tables.iter().zip(&self.schema.tables);
        ensure!(
            tables.all(|(current, earlier)| current.fingerprint == earlier.fingerprint)
                && part.resync_request()?.is_none(),
            Interruption::Changed
        );
        self.schedule.record_check(started, Instant::now());
        self.checked_lsn = catalog.server.lsn;
        Ok(())
    }

    fn report(&mut self, part: &mut Part) -> Result<()> {
        let is_catching_up = !part.progress.tables.loading.is_empty();
        part.reporter
            .postgres()
            .set_waiting(is_catching_up.then_some(WaitReason::Stream), Vec::new());
        match self.router.first_blocked_row()? {
            Some(row) => {
                let message = format!(
                    "{}. The tenant {} gets 503 for this collection until the row is changed or deleted, \
                     and all other feeds continue. To leave such rows out, set on_error = \"skip\"",
                    row.detail, row.tenant
                );
                part.reporter.report_error(&NeedsOperator(message).into());
            }
            None if self.has_made_progress => part.reporter.report_running(),
            None => part.reporter.publish_if_due(),
        }
        Ok(())
    }
}
