use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use reqwest::Url;
use scrollgate_protocol::{CollectionName, Period, Tenant};
use serde::Deserialize;

use super::signature::Scheme;
use crate::json::{Fields, Owner, Pointer};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub tenant: Owner,
    /// To sweep before any webhook has named them.
    #[serde(default)]
    pub tenants: Vec<Tenant>,
    pub api_url: Url,
    pub api_key_env: String,
    #[serde(default = "bearer")]
    pub headers: BTreeMap<String, String>,
    pub webhook_secret_env: String,
    pub signature: Scheme,
    /// A JSON Pointer into the event, or a header's name.
    pub event_type: String,
    pub paging: Paging,
    #[serde(default = "default_rate")]
    pub requests_per_second: f64,
    #[serde(default = "default_sweep")]
    pub sweep_every: Period,
    pub types: BTreeMap<String, Kind>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Paging {
    Link,
    StartingAfter,
}

/// One type of object.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    pub collection: CollectionName,
    /// The event types that are about it. One may end in `*`. The default is its own name.
    pub events: Option<Vec<String>>,
    pub event_id: Pointer,
    #[serde(default = "default_id")]
    pub id: Pointer,
    pub fetch: String,
    #[serde(default)]
    pub object: Pointer,
    pub list: Vec<String>,
    #[serde(default)]
    pub items: Pointer,
    #[serde(default = "default_gone")]
    pub gone_statuses: Vec<u16>,
    pub gone_if: Option<Pointer>,
    #[serde(default)]
    pub fields: Fields,
}

pub fn bearer() -> BTreeMap<String, String> {
    [("Authorization".into(), "Bearer {key}".into())].into()
}

fn default_rate() -> f64 {
    10.0
}

fn default_sweep() -> Period {
    Period::hours(6)
}

fn default_id() -> Pointer {
    Pointer("/id".into())
}

fn default_gone() -> Vec<u16> {
    vec![404, 410]
}

impl Settings {
    pub fn parse(table: toml::Table) -> Result<Self> {
        let settings: Self = crate::settings::parse(table)?;
        ensure!(
            ["http", "https"].contains(&settings.api_url.scheme()),
            "api_url: it must start with https:// or http://"
        );
        ensure!(
            settings.requests_per_second >= 0.01,
            "requests_per_second: it must be at least 0.01"
        );
        ensure!(!settings.types.is_empty(), "types: name at least one");
        let mut collections = BTreeSet::new();
        for (name, Kind { collection, fetch, list, gone_statuses, .. }) in &settings.types {
            ensure!(name.len() <= 128, "types.{name}: the name is over 128 bytes");
            ensure!(
                collections.insert(collection),
                "types.{name}.collection: another type fills {collection}"
            );
            ensure!(
                fetch.starts_with('/') && fetch.contains("{id}"),
                "types.{name}.fetch: it must start with a slash, and hold {{id}}"
            );
            ensure!(
                !list.is_empty() && list.iter().all(|path| path.starts_with('/')),
                "types.{name}.list: it needs paths that start with a slash"
            );
            let is_error = |status| [200, 401, 403, 429].contains(status) || *status >= 500;
            ensure!(
                !gone_statuses.iter().any(is_error),
                "types.{name}.gone_statuses: that would turn an outage into deletes"
            );
        }
        Ok(settings)
    }

    /// The types that an event is about.
    pub fn types_for<'a>(&'a self, event: &str) -> impl Iterator<Item = (&'a String, &'a Kind)> {
        let fits = move |pattern: &String| {
            pattern.strip_suffix('*').map_or(event == pattern, |start| event.starts_with(start))
        };
        self.types.iter().filter(move |(name, kind)| {
            kind.events.as_deref().unwrap_or(std::slice::from_ref(name)).iter().any(fits)
        })
    }
}
