//! Keeps a repair from publishing what the source of its collection leaves out. An export from a database
//! often has whole rows, and a published field cannot be taken back from the tenants' copies.

use anyhow::{Context, Result, bail};
use scrollgate_sources::json::parse_object;
use serde_json::Value;

/// Fails if a PostgreSQL source fills the collection. `statuses` is the list of `GET /admin/sources`.
pub fn refuse_postgres_source(statuses: &[Value], collection: &str) -> Result<()> {
    let fills_collection = |status: &&Value| {
        status["postgres"]["collections"]
            .as_array()
            .is_some_and(|all| all.contains(&collection.into()))
    };
    if let Some(name) = statuses.iter().find(fills_collection).and_then(|it| it["name"].as_str()) {
        bail!(
            "the PostgreSQL source {name} fills {collection}, and a repair could publish columns that it \
             leaves out; run `scrollgate resync {name}` instead, or add --all-fields if tenants may see \
             everything in the export"
        );
    }
    Ok(())
}

/// The fields that the sources of a collection publish. It is empty if none of them has a `fields` setting.
#[derive(Default)]
pub struct PublishedFields(Vec<Value>);

impl PublishedFields {
    pub fn new(statuses: &[Value], collection: &str) -> Self {
        let lists = statuses.iter().filter_map(|status| status["fields"][collection].as_array());
        Self(lists.flatten().cloned().collect())
    }

    /// Fails if the object has a field that the sources leave out.
    pub fn check(&self, id: &str, object: &str) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let fields =
            parse_object(object).context("the export has a value that is not an object")?;
        if let Some(name) = fields.keys().find(|name| !self.0.iter().any(|it| it == name.as_str()))
        {
            bail!(
                "the object {id:?} has the field {name:?}, which the source's `fields` leaves out, so nothing \
                 was sent; remove it from the export, or add --all-fields if tenants may see it"
            );
        }
        Ok(())
    }
}
