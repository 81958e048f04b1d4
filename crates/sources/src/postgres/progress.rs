//! The state entries that say how far a PostgreSQL source has got. They are a stored format of level 2.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use scrollgate_protocol::{CollectionName, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    catalog::{Lsn, Oid},
    schema::{Fingerprint, Schema, TableIndex},
};
use crate::{
    context::{SourceContext, SourceTransaction},
    repair,
    status::NeedsOperator,
};

/// The version of all of a PostgreSQL source's state entries.
const VERSION: u8 = 2;
const POSITION_KEY: &str = "postgres/position";
const TABLES_KEY: &str = "postgres/tables";
/// The key of the last [`ResyncRequest`]. A gateway writes this entry.
pub const RESYNC_KEY: &str = "postgres/resync";

/// An operator's request for a resync.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ResyncRequest {
    /// A random number.
    pub id: u64,
    /// Whether the feeds may be replaced with the rows of a database that looks like another one.
    pub is_confirmed: bool,
}

/// Identifies a database. A standby and a physical backup have the same identity as their original.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DatabaseId {
    pub system_id: String,
    pub oid: Oid,
}

/// Identifies a committed transaction, even among different histories of one server.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TransactionId {
    /// The position of its commit record.
    pub lsn: Lsn,
    pub xid: u32,
    /// The time of its commit, in microseconds since 2000.
    pub time: i64,
}

/// A point in the replication stream between two transactions.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StreamPoint {
    /// The transactions that committed before this position are behind the point.
    pub lsn: Lsn,
    /// When the server's WAL ended at `lsn`, by the server's clock.
    pub time: Timestamp,
    /// The last of those transactions that the slot sent with any changes.
    pub last_transaction: Option<TransactionId>,
}

/// The entry that is written with every commit.
#[derive(Default, Serialize, Deserialize)]
pub struct Position {
    version: u8,
    /// A new random number in each commit, which shows whether another worker has committed since.
    revision: u64,
    /// The database from which the feeds were filled.
    pub database: Option<DatabaseId>,
    /// The host and the port at which that database was.
    pub address: String,
    pub timeline: u32,
    /// The feeds have everything before this point.
    pub point: StreamPoint,
    /// True between the commits of a database transaction that needs more than one.
    pub is_partial: bool,
    /// The id of the last [`ResyncRequest`] that has been acted on.
    pub resync_id: u64,
}

/// The entry that changes only around snapshots.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    /// The tables that the stream can keep up to date, by collection. All others need a snapshot.
    pub synced: BTreeMap<CollectionName, SyncedTable>,
    /// Why the last table was removed from `synced`.
    pub resync_reason: Option<String>,
    /// The collections whose loading state ends once the stream has reached their snapshots.
    pub loading: BTreeSet<CollectionName>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SyncedTable {
    pub fingerprint: Fingerprint,
    /// The table's last snapshot had the transactions before this position, so the stream skips those.
    pub snapshot_lsn: Lsn,
}

/// The part's copy of its entries. Changes to it take effect with the next [`Self::commit`].
pub struct Progress {
    pub position: Position,
    pub tables: Tables,
    committed_tables: Tables,
}

impl Progress {
    pub fn load(context: &SourceContext) -> Result<Self> {
        let position: Position = context.get_state(POSITION_KEY)?.unwrap_or_default();
        ensure!(
            position.version <= VERSION,
            NeedsOperator("a newer release wrote this source's state; upgrade this worker".into())
        );
        let tables: Tables = context.get_state(TABLES_KEY)?.unwrap_or_default();
        Ok(Self { position, committed_tables: tables.clone(), tables })
    }

    /// Marks a table and the rest of its family as needing a snapshot. They are loading from its start,
    /// because they no longer match the other tables.
    pub fn invalidate(&mut self, schema: &Schema, table: TableIndex, reason: &str) {
        let table = &schema.tables[table];
        for relative in schema.tables.iter().filter(|other| other.root == table.root) {
            self.tables.loading.insert(relative.collection.clone());
            if self.tables.synced.remove(&relative.collection).is_some() {
                self.tables.resync_reason = Some(format!("the table {}: {reason}", table.name));
            }
        }
    }

    /// Marks all tables as needing a snapshot.
    pub fn invalidate_all(&mut self, reason: &str) {
        if !self.tables.synced.is_empty() {
            self.tables.synced.clear();
            self.tables.resync_reason = Some(reason.into());
        }
    }

    pub fn have_tables_changed(&self) -> bool {
        self.tables != self.committed_tables
    }

    /// Commits the transaction together with the entries, and waits until its changes are in the view.
    pub fn commit(
        &mut self,
        context: &mut SourceContext,
        mut transaction: SourceTransaction,
    ) -> Result<()> {
        self.position.version = VERSION;
        self.position.revision = rand::random();
        transaction.put_state(POSITION_KEY.into(), &self.position);
        if self.have_tables_changed() {
            transaction.put_state(TABLES_KEY.into(), &self.tables);
            self.committed_tables = self.tables.clone();
        }
        context.commit(transaction)?;
        // A slow commit forces a takeover. Starting again after each would never finish a large snapshot.
        if context.needs_takeover() {
            context.take_over()?;
            ensure!(
                Self::load(context)?.position.revision == self.position.revision
                    && !repair::has_markers(context)?,
                "another worker has written for this source, or its last commit was lost; starting again"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_format() {
        let last_transaction = Some(TransactionId { lsn: 90, xid: 7, time: 8 });
        let position = Position {
            version: VERSION,
            revision: 1,
            database: Some(DatabaseId { system_id: "72".into(), oid: 5 }),
            address: "db:5432".into(),
            timeline: 2,
            point: StreamPoint { lsn: 100, time: Timestamp(1000), last_transaction },
            is_partial: false,
            resync_id: 3,
        };
        let fingerprint = Fingerprint {
            definition: "ab".into(),
            collection: "1/4".into(),
            publication: "6/7/8".into(),
            labels: ["9/10".into()].into(),
            leaves: [(11, "12/13".into())].into(),
            enforced_schema: None,
        };
        let lines: CollectionName = "lines".parse().unwrap();
        let tables = Tables {
            synced: [(lines.clone(), SyncedTable { fingerprint, snapshot_lsn: 50 })].into(),
            resync_reason: Some("why".into()),
            loading: [lines].into(),
        };
        let request = ResyncRequest { id: 3, is_confirmed: true };
        let entries =
            serde_json::json!({ POSITION_KEY: position, TABLES_KEY: tables, RESYNC_KEY: request });
        insta::assert_snapshot!(entries);
    }
}
