//! Sources: connections through which scrollgate fetches changes itself, from PostgreSQL, from a
//! Kafka topic, from Debezium, or from a service that offers webhooks and a list API (the *shim*).
//!
//! A source is split into *parts*: one for each partition of its input topic, or a single part if it
//! has none. Each part is assigned to a lane, and runs on the worker that owns that lane. That worker is
//! the part's *owner*.
//!
//! # Main types
//!
//! - [`Source`] is one source's validated settings, and [`start`] runs the sources on a worker.
//! - [`Webhooks`] and [`routes`] receive the shims' webhooks, and [`SignatureScheme`] verifies their
//!   signatures.
//! - [`SourceStatuses`] and [`admin_routes`] serve `/admin/sources` on a gateway.
//! - [`debezium`] decodes Debezium's messages, and [`init`] writes a PostgreSQL source's settings.
//!
//! Inside the crate, each kind of source implements `runner::Connector`, and commits its changes and
//! its progress through a `context::SourceContext`.
//!
//! # Threads
//!
//! On every worker, each source has one thread that starts and stops parts as the worker's lanes
//! change, and one thread for each part that the worker owns. A gateway starts to tail the state
//! topic when it first serves `GET /admin/sources`.
//!
//! # Invariants
//!
//! - Each part has its own Kafka transactional id, so a new owner fences the previous one.
//! - A part commits its changes and its state entries in one transaction, so a crash neither loses
//!   nor repeats a change. The exception is a hanging transaction, whose changes may be repeated, but are
//!   not lost even if its `repair` fails.
//! - A part waits until its changes have been decided before it commits more, so it cannot fill the
//!   inbox and delay other tenants.
//! - An error in a source never stops the worker. The part reports it, and retries.

mod context;
pub mod json;
mod metrics;
mod postgres;
mod repair;
mod runner;
mod settings;
mod shim;
pub mod spelling;
mod status;
mod topic;
mod undo;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use scrollgate_ingest::{IngestWorker, Intake};
use scrollgate_log::lane_of_part;
use scrollgate_protocol::CollectionName;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;

use postgres::PostgresConnector;
pub use postgres::{JsonFormat, init};
use runner::Connector;
pub use settings::Source;
use shim::Shim;
pub use shim::{
    signature::SignatureScheme,
    webhook::{Webhooks, routes},
};
pub use status::{SourceStatuses, admin_routes};
use topic::TopicConnector;
pub use topic::debezium;

/// The name of a source. It follows the same rules as the name of a collection.
pub type SourceName = CollectionName;

/// The resources of this worker that all parts of all sources share.
#[derive(Clone)]
struct WorkerResources {
    services: Services,
    /// Validates a source's changes by the same rules as `POST /ingest`.
    intake: Arc<Intake>,
    /// Each running part keeps a temporary store under this directory.
    cache_directory: Arc<Path>,
}

impl WorkerResources {
    /// Fails if a collection that a source's settings name has been removed.
    fn ensure_collection_exists(&self, collection: &CollectionName) -> Result<()> {
        ensure!(
            self.services.control.catalog().contains_key(collection),
            "the collection {collection} has been removed; create it again, or remove this source \
             from the configuration"
        );
        Ok(())
    }
}

/// Starts the threads that run this worker's parts of `sources`, and returns the state for the
/// webhook [`routes`].
///
/// Fails only for invalid configuration: if a source names a collection that has never existed, or if
/// one of its secrets is missing from the environment. Any other error, including a collection that
/// was removed, is reported in the source's status and retried.
pub fn start(
    sources: &BTreeMap<SourceName, Source>,
    services: &Services,
    (ingest, intake): (&IngestWorker, &Arc<Intake>),
    cache_directory: &Path,
    tasks: &TaskGroup,
) -> Result<Arc<Webhooks>> {
    metrics::register();
    let resources = WorkerResources {
        services: services.clone(),
        intake: Arc::clone(intake),
        cache_directory: cache_directory.into(),
    };
    let mut shims = BTreeMap::new();
    for (name, source) in sources {
        let setting = || format!("sources.{name}");
        let existing = services.control.catalog();
        for collection in source.collections() {
            ensure!(
                existing.contains_key(collection)
                    || existing.removed_names().any(|name| name == collection),
                "{}: there is no collection {collection}; add [collections.{collection}]",
                setting()
            );
        }
        let connector: Arc<dyn Connector> = match source {
            Source::Topic(settings) => Arc::new(TopicConnector::new(settings, sources)),
            Source::Postgres(settings) => Arc::new(
                PostgresConnector::new(name, settings, services.log.id()).with_context(setting)?,
            ),
            Source::Shim(settings) => {
                let shim = Arc::new(Shim::new(settings).with_context(setting)?);
                shims.insert(name.clone(), Arc::clone(&shim));
                shim
            }
        };
        runner::start(name.clone(), connector, resources.clone(), ingest.clone(), tasks);
    }
    Ok(Arc::new(Webhooks::new(shims, Arc::clone(&services.log))))
}
