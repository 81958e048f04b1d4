//! Derives the settings with which a worker on Kafka shares the lanes with other workers.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use scrollgate_ingest::{PlacementSettings, load_worker_id};
use scrollgate_sources::{Source, SourceName};
use scrollgate_store::DiskFull;

use super::DataDir;
use crate::config::{Config, Role};

/// Returns `None` for a node that is not a worker, and for the embedded log.
pub fn settings(
    config: &Config,
    sources: &BTreeMap<SourceName, Source>,
    data_dir: &DataDir,
) -> Result<Option<PlacementSettings>> {
    if !config.has_role(Role::Ingest) {
        return Ok(None);
    }
    let Some(kafka) = config.kafka_settings()? else { return Ok(None) };
    let id_file = data_dir.worker_id_file();
    let id = load_worker_id(&id_file)
        .map_err(|error| match DiskFull::from_error(&config.data_dir, &error) {
            Some(disk_full) => anyhow::Error::from(disk_full),
            None => error.into(),
        })
        .with_context(|| id_file.display().to_string())?;
    Ok(Some(PlacementSettings {
        id,
        id_file,
        session_timeout: kafka.properties.session_timeout(),
        standby_delay: config.standby_delay.0,
        reads_every_lane: sources.values().any(Source::reads_view),
    }))
}
