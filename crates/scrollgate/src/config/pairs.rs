//! Settings that are passed on to Kafka by name.

use std::{collections::BTreeMap, fs, str::FromStr};

use anyhow::{Context, Result};
use secrecy::SecretString;
use serde::Deserialize;
use toml::{Table, Value};

/// `NAME=VALUE;NAME=VALUE`, or in the file a table. Semicolons, because values may hold commas.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Table")]
pub struct Pairs(pub BTreeMap<String, String>);

impl FromStr for Pairs {
    type Err = std::convert::Infallible;

    /// It never fails, because clap would repeat the text, which can hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pairs = text.split([';', '\n']).filter(|pair| !pair.trim().is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or(("", "")));
        Ok(Self(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect()))
    }
}

impl From<Table> for Pairs {
    /// A dotted name without quotes is a nested table to TOML.
    fn from(table: Table) -> Self {
        let pairs = table.into_iter().flat_map(|(name, value)| match value {
            Value::Table(inner) => {
                let inner = Self::from(inner).0.into_iter();
                inner.map(|(rest, value)| (format!("{name}.{rest}"), value)).collect()
            }
            Value::String(text) => vec![(name, text)],
            other => vec![(name, other.to_string())],
        });
        Self(pairs.collect())
    }
}

impl Pairs {
    pub fn are_named(&self) -> bool {
        !self.0.contains_key("")
    }

    /// A value of `file:PATH` stands for that file's text.
    pub fn secrets(&self) -> Result<BTreeMap<String, SecretString>> {
        let read = |(name, value): (&String, &String)| {
            let Some(path) = value.strip_prefix("file:") else {
                return Ok((name.clone(), value.as_str().into()));
            };
            let text = fs::read_to_string(path).with_context(|| format!("{name}: {path}"))?;
            let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            Ok((name.clone(), text.into()))
        };
        self.0.iter().map(read).collect()
    }
}
