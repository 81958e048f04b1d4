//! Parses a `[sources.NAME]` table of the configuration file.

use anyhow::{Context, Result, anyhow, bail};
use scrollgate_log::kafka;
use scrollgate_protocol::CollectionName;
use serde::de::DeserializeOwned;
use toml::Table;

use crate::{
    postgres::PostgresSettings,
    shim::{ShimSettings, stripe},
    topic::{TopicFormat, TopicSettings},
};

/// The validated settings of one source.
#[derive(Clone)]
pub enum Source {
    /// The kinds `changes` and `debezium`.
    Topic(Box<TopicSettings>),
    /// The kind `postgres`.
    Postgres(PostgresSettings),
    /// The kinds `shim` and `stripe`.
    Shim(Box<ShimSettings>),
}

impl Source {
    /// Parses and validates a source's table.
    ///
    /// `kafka` is the cluster of the source's input topic, or `None` if no cluster is configured.
    /// A source without a topic ignores it.
    pub fn parse(mut table: Table, kafka: Option<kafka::Settings>) -> Result<Self> {
        let kind = table.remove("kind").context("missing field `kind`")?;
        let format = match kind.as_str() {
            Some("changes") => TopicFormat::Changes,
            Some("debezium") => TopicFormat::Debezium,
            Some("postgres") => {
                let settings: PostgresSettings = deserialize(table)?;
                return settings.validate().map(|()| Self::Postgres(settings));
            }
            Some("shim") => return Self::parse_shim(table),
            Some("stripe") => return Self::parse_shim(stripe::expand_preset(table)?),
            _ => bail!("kind: expected changes, debezium, postgres, shim or stripe"),
        };
        let kafka = kafka
            .context("kafka: the log is embedded, so name the brokers of this source's topic")?;
        Ok(Self::Topic(TopicSettings::new(deserialize(table)?, format, kafka)?.into()))
    }

    fn parse_shim(table: Table) -> Result<Self> {
        let settings: ShimSettings = deserialize(table)?;
        settings.validate()?;
        Ok(Self::Shim(settings.into()))
    }

    /// Returns the collections that the source keeps equal to tables. Nothing else may write to them,
    /// and they are loading until the source's first snapshot.
    pub fn claimed_collections(&self) -> Vec<&CollectionName> {
        if matches!(self, Self::Postgres(_)) { self.collections() } else { Vec::new() }
    }

    /// Returns the collections whose objects the source reads from the worker's view. The view of a
    /// node that is only a worker has nothing but digests for all other collections.
    pub fn collections_read_back(&self) -> Vec<&CollectionName> {
        match self {
            Self::Topic(_) => Vec::new(),
            Self::Postgres(settings) => {
                let children = settings.tables.values().filter(|table| table.parent.is_some());
                children.map(|table| &table.collection).collect()
            }
            Self::Shim(settings) => {
                let types =
                    settings.types.values().filter(|object_type| settings.reads_back(object_type));
                types.map(|object_type| &object_type.collection).collect()
            }
        }
    }

    /// Returns whether the source compares its input with the worker's view. Its rows can belong to any
    /// tenant, so the view must then have every lane.
    pub fn reads_view(&self) -> bool {
        !matches!(self, Self::Topic(settings) if settings.format == TopicFormat::Changes)
    }

    /// Returns the collections that the settings name.
    pub fn collections(&self) -> Vec<&CollectionName> {
        match self {
            Self::Topic(settings) => settings.options.collection.iter().collect(),
            Self::Postgres(settings) => settings.collections().collect(),
            Self::Shim(settings) => {
                settings.types.values().map(|object_type| &object_type.collection).collect()
            }
        }
    }
}

/// Deserialises a table. The error for an invalid value starts with the path of its key.
fn deserialize<T: DeserializeOwned>(table: Table) -> Result<T> {
    serde_path_to_error::deserialize(table).map_err(|error| match error.path().iter().count() {
        0 => anyhow!("{}", error.inner().message()),
        _ => anyhow!("{}: {}", error.path(), error.inner().message()),
    })
}
