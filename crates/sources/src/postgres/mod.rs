//! The source that follows a PostgreSQL database through logical replication. It has one part.
//!
//! Each run of the part goes through these steps, and starts again whenever something changes:
//!
//! 1. `catalog` reads what the server has, and `schema` resolves the settings against it.
//! 2. `healing` compares that with the stored `progress`, and finds the tables that need a snapshot.
//! 3. If there are any, `snapshot` writes the differences between their rows and their feeds.
//! 4. Otherwise `stream` applies the replication stream, and checks the catalog every second.
//!
//! Both convert rows with `values`, and pass them to the `router`. That finds each row's tenant through
//! the `index`, and queues the changes in `outgoing`.
//!
//! # Invariants
//!
//! - A position is confirmed to the server only after it has been committed to the log, together with
//!   all changes before it.
//! - While a collection is not loading, its feeds equal its table as it was between two transactions. That
//!   point is the same for all of a tenant's feeds, unless a transaction is too large for one batch.
//! - A table is marked as needing a snapshot before its slot is dropped, so a crash cannot hide a gap.

mod catalog;
mod database;
mod healing;
mod index;
pub mod init;
mod outgoing;
mod part;
mod progress;
mod relations;
mod replay;
mod replication;
mod requirements;
mod router;
mod schedule;
mod schema;
mod settings;
mod snapshot;
mod stream;
mod values;

use std::env;

use anyhow::{Context, Result};
use scrollgate_pgconnect::Parameters;
use scrollgate_protocol::Digest;

use crate::{
    SourceName, WorkerResources,
    context::SourceContext,
    repair::Recovery,
    runner::Connector,
    status::{PostgresStatus, StatusReporter, WaitReason},
};
use database::Database;
use part::Part;
use progress::Progress;
pub use progress::{RESYNC_KEY, ResyncRequest};
use replication::ReplicationConnection;
pub use settings::PostgresSettings;
pub use values::JsonFormat;

/// The number of a PostgreSQL source's only part.
pub const POSTGRES_PART: u32 = 0;

pub struct PostgresConnector {
    settings: PostgresSettings,
    parameters: Parameters,
    slot: String,
}

impl PostgresConnector {
    /// Fails if the URL is missing from the environment, or is malformed.
    pub fn new(name: &SourceName, settings: &PostgresSettings, log_id: &str) -> Result<Self> {
        let variable = &settings.url_env;
        let url = env::var(variable).ok().filter(|url| !url.trim().is_empty());
        let url = url
            .with_context(|| format!("url_env: the environment variable {variable} is not set"))?;
        let parameters = Parameters::resolve(url.trim())
            .with_context(|| format!("url_env: {variable} is invalid"))?;
        Ok(Self { settings: settings.clone(), parameters, slot: slot_name(name, log_id) })
    }

    fn connect<'a>(
        &'a self,
        context: &'a mut SourceContext,
        reporter: &'a mut StatusReporter,
    ) -> Result<Part<'a>> {
        part::claim_collections(context, &self.settings)?;
        reporter.postgres().set_waiting(Some(WaitReason::Connection), Vec::new());
        let database = context.block_on(Database::connect(&self.parameters))??;
        reporter.postgres().set_waiting(None, Vec::new());
        let progress = Progress::load(context)?;
        Ok(Part {
            settings: &self.settings,
            context,
            reporter,
            database,
            slot: self.slot.clone(),
            progress,
        })
    }
}

/// Returns the name of a source's replication slot. It depends on the log, so that two deployments can
/// follow one server. Changing this function would cause a resync, and leave the old slots behind.
fn slot_name(source: &SourceName, log_id: &str) -> String {
    let hash = Digest::of(&[log_id.as_bytes(), b"/", source.as_bytes()]).to_string();
    format!("{}{hash:.12}", slot_prefix(source))
}

fn slot_prefix(source: &SourceName) -> String {
    format!("scrollgate_{:.32}_", source.replace('-', "_"))
}

impl Connector for PostgresConnector {
    fn check_collections(&self, resources: &WorkerResources) -> Result<()> {
        self.settings
            .collections()
            .try_for_each(|collection| resources.ensure_collection_exists(collection))
    }

    fn postgres_status(&self) -> Option<PostgresStatus> {
        let collections = self.settings.collections().map(ToString::to_string).collect();
        Some(PostgresStatus { slot: self.slot.clone(), collections, ..PostgresStatus::default() })
    }

    fn recovery(&self) -> Recovery {
        Recovery::Resync
    }

    fn part_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn run_part(
        &self,
        _: u32,
        context: &mut SourceContext,
        reporter: &mut StatusReporter,
    ) -> Result<()> {
        reporter.postgres().snapshot = None;
        reporter.publish_if_due();
        let part = &mut self.connect(context, reporter)?;
        let catalog = part.read_catalog()?;
        let other_slots = catalog
            .slots
            .iter()
            .filter(|slot| slot.active_pid.is_none() && !slot.name.starts_with(&self.slot));
        part.reporter.postgres().other_inactive_slots =
            other_slots.map(|slot| slot.name.clone()).collect();
        let schema = part.resolve(&catalog)?;
        let replication = part.wait(ReplicationConnection::open(&part.database.endpoint))?;
        healing::check_progress(part, &catalog, &schema, &replication)?;
        healing::prepare_partitions(part, &catalog);

        let is_stale = |&table: &usize| {
            !part.progress.tables.synced.contains_key(&schema.tables[table].collection)
        };
        let stale: Vec<_> = (0..schema.tables.len()).filter(is_stale).collect();
        match stale.is_empty() {
            true => stream::run(part, &catalog, &schema, replication),
            false => snapshot::run(part, &catalog, &schema, &stale, replication),
        }
    }
}
