//! A `[sources.NAME]` table.

use anyhow::{Context, Result, anyhow, bail};
use scrollgate_log::kafka;
use scrollgate_protocol::CollectionName;
use serde::de::DeserializeOwned;
use toml::Table;

use crate::{shim, topic};

#[derive(Clone)]
pub enum Source {
    Topic(Box<topic::Settings>),
    Shim(Box<shim::Settings>),
}

/// An error names its key.
pub fn parse<T: DeserializeOwned>(table: Table) -> Result<T> {
    serde_path_to_error::deserialize(table).map_err(|error| match error.path().iter().count() {
        0 => anyhow!("{}", error.inner().message()),
        _ => anyhow!("{}: {}", error.path(), error.inner().message()),
    })
}

impl Source {
    /// `kafka` is the cluster that its topic would be on.
    pub fn parse(mut table: Table, kafka: Option<kafka::Settings>) -> Result<Self> {
        let kind = table.remove("kind").context("missing field `kind`")?;
        Ok(match kind.as_str() {
            Some(kind @ ("changes" | "debezium")) => {
                let kafka = kafka.context(
                    "kafka: the log is embedded, so name the brokers of this source's topic",
                )?;
                Self::Topic(topic::Settings::parse(table, kind == "debezium", kafka)?.into())
            }
            Some("shim") => Self::Shim(shim::Settings::parse(table)?.into()),
            Some("stripe") => {
                Self::Shim(shim::Settings::parse(shim::stripe::expand(table)?)?.into())
            }
            _ => bail!("kind: expected changes, debezium, shim or stripe"),
        })
    }

    /// Those that its settings name.
    pub(crate) fn collections(&self) -> Vec<&CollectionName> {
        match self {
            Self::Topic(settings) => settings.keys.collection.iter().collect(),
            Self::Shim(settings) => settings.types.values().map(|kind| &kind.collection).collect(),
        }
    }
}
