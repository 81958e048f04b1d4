use std::{collections::BTreeMap, sync::Arc};

use scrollgate_log::format::Incarnation;
use scrollgate_protocol::{CollectionName, Period};
use serde::{Deserialize, Serialize};

const ID_FIELD_BYTES: usize = 256;

pub type Collections = Arc<BTreeMap<CollectionName, Arc<Collection>>>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collection {
    pub name: CollectionName,
    pub incarnation: Incarnation,
    pub id_field: String,
    pub history: Period,
    pub tombstone_retention: Period,
}

/// Settings that are left out stay as they are.
#[derive(Debug, Clone, Default, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The member that holds an object's id. A new collection has `id`.
    pub id_field: Option<String>,
    /// Such as `90s`, `30d` or `forever`. A new collection has `1h`.
    #[schema(value_type = Option<String>)]
    pub history: Option<Period>,
    /// Only `forever` in this version.
    #[schema(value_type = Option<String>)]
    pub tombstone_retention: Option<Period>,
    /// Only `false` in this version.
    pub loading: Option<bool>,
}

/// What to do when asked for a shorter duration, which destroys data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortening {
    Refuse,
    Confirmed,
    /// Keep the longer one: a pod with an old configuration must not undo anything.
    Skip,
}

impl Settings {
    /// Refuses what no collection can have.
    pub fn check(&self) -> Result<(), String> {
        if self.loading == Some(true) {
            return Err("loading is not supported by this version; leave it out".into());
        }
        if self.tombstone_retention.as_ref().is_some_and(|period| *period != Period::forever()) {
            return Err(
                r#"this version keeps deletes for good, so tombstone_retention must be "forever""#
                    .into(),
            );
        }
        if self.id_field.as_ref().is_some_and(|field| !(1..=ID_FIELD_BYTES).contains(&field.len()))
        {
            return Err(format!("id_field must be 1 to {ID_FIELD_BYTES} bytes"));
        }
        Ok(())
    }

    pub(crate) fn apply(
        self,
        name: &CollectionName,
        old: Option<&Collection>,
        shortening: Shortening,
    ) -> Result<Collection, String> {
        self.check()?;
        let mut new = old.cloned().unwrap_or_else(|| Collection {
            name: name.clone(),
            incarnation: 1,
            id_field: "id".into(),
            history: Period::hours(1),
            tombstone_retention: Period::forever(),
        });
        if let Some(id_field) = self.id_field {
            new.id_field = id_field;
        }
        if let Some(history) = self.history {
            let shorter = old.is_some() && history.duration() < new.history.duration();
            match shortening {
                Shortening::Refuse if shorter => {
                    return Err(format!(
                        "shortening history from {} to {history} destroys older changes; \
                         repeat the call with ?confirm=true",
                        new.history
                    ));
                }
                Shortening::Skip if shorter => {}
                _ => new.history = history,
            }
        }
        Ok(new)
    }
}
