//! Keeps a view for each live table, with one typed column for each top-level member of its objects.
//!
//! A view computes its values from the `object` column, so it is never out of date, whoever writes the
//! table. Every cast in it is guarded. A value that no column can show exactly appears in the column
//! `_extra`, so a query never fails and nothing is lost.
//!
//! | module | job |
//! | --- | --- |
//! | `profile` | notes the members and types of the rows that the mirror reads and writes |
//! | `schema` | reads the members and types from a JSON Schema |
//! | `plan` | chooses each column's name and type |
//! | `catalog` | stores the columns, and chooses the view's name |
//! | `sqlite`, `postgres` | write the view's SQL |
//! | `nul` | gets `\u0000` past the databases' JSON functions |

mod catalog;
mod nul;
mod plan;
mod postgres;
mod profile;
mod schema;
mod sqlite;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use scrollgate_client::Feed;

use self::{catalog::View, profile::Profile};
use crate::{
    Tallies, block_on,
    database::{Dialect, TransactionMode, is_temporary},
    tables::{Slot, Tables},
};

/// How often a view is compared with the collection's schema, if its objects give no reason to.
const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// The time until a refresh that has failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// How long the request for a schema is retried, while the mirror waits.
const SCHEMA_RETRY_FOR: Duration = Duration::from_secs(3);

/// What a mirror knows about its views.
pub struct Views {
    feed: Feed,
    by_collection: BTreeMap<String, ViewState>,
}

#[derive(Default)]
struct ViewState {
    profile: Profile,
    /// When to refresh the view, or `None` to do so at the next opportunity.
    due: Option<Instant>,
    /// Why the last refresh has failed.
    failure: Option<String>,
    /// The warnings of the last refresh, which the next one does not repeat.
    warnings: BTreeSet<String>,
}

impl Views {
    fn is_due(&self, collection: &str) -> bool {
        let due = self.by_collection.get(collection).and_then(|state| state.due);
        due.is_none_or(|due| due <= Instant::now())
    }

    /// Notes an object that is, or will be, in a live table.
    pub fn observe(&mut self, collection: &str, object: &str) {
        let state = self.by_collection.entry(collection.into()).or_default();
        if state.profile.observe(object) {
            state.due = None;
        }
    }

    /// Makes every view due, because a transaction that changed one may have been lost.
    pub fn invalidate(&mut self) {
        self.by_collection.values_mut().for_each(|state| state.due = None);
    }
}

impl Tables {
    /// Starts to keep the views.
    pub fn keep_views(&mut self, feed: &Feed) -> Result<()> {
        if self.database.dialect() == Dialect::Postgres {
            postgres::check_encoding(self)?;
        }
        self.create_views_table()?;
        let feed = feed.clone().retry_for(SCHEMA_RETRY_FOR);
        self.views = Some(Views { feed, by_collection: BTreeMap::new() });
        Ok(())
    }

    /// Does the same as [`Self::refresh_views`], in a transaction of its own if any view is due.
    pub fn refresh_views_if_due(&mut self, live: &Tallies) -> Result<()> {
        if self.views.as_ref().is_some_and(|views| live.keys().any(|name| views.is_due(name))) {
            self.transaction(TransactionMode::Write, |tables| tables.refresh_views(live))?;
        }
        Ok(())
    }

    /// Creates or updates the views of the `live` tables that are due. The caller must have started a
    /// transaction. A view that cannot be updated does not stop the mirror, and is tried again later.
    pub fn refresh_views(&mut self, live: &Tallies) -> Result<()> {
        let Some(mut views) = self.views.take() else { return Ok(()) };
        let result = self.refresh_due_views(&mut views, live);
        self.views = Some(views);
        result
    }

    /// Does the same as [`Self::refresh_views`] for live tables whose rows the mirror has not read.
    pub fn refresh_views_from_rows(&mut self) -> Result<()> {
        if self.views.is_none() {
            return Ok(());
        }
        let mut live = Tallies::new();
        for collection in self.collections(Slot::Live)? {
            let tally = self.compute_tally(Slot::Live, &collection)?;
            live.insert(collection, tally);
        }
        self.refresh_views(&live)
    }

    fn refresh_due_views(&mut self, views: &mut Views, live: &Tallies) -> Result<()> {
        for collection in live.keys() {
            if !views.is_due(collection) {
                continue;
            }
            let feed = self.of_selected_tenant(&views.feed).sibling(collection);
            let state = views.by_collection.entry(collection.clone()).or_default();
            match self.savepoint(|tables| tables.refresh_view(&feed, &state.profile)) {
                Ok(warnings) => {
                    for warning in warnings.difference(&state.warnings) {
                        tracing::warn!("{warning}");
                    }
                    state.warnings = warnings;
                    state.failure = None;
                    state.due = Some(Instant::now() + REFRESH_INTERVAL);
                }
                Err(error) if is_temporary(&error) => return Err(error),
                Err(error) => {
                    let failure = format!("cannot update the view of {collection}: {error:#}");
                    tracing::warn!("{failure}");
                    state.failure = Some(failure);
                    state.due = Some(Instant::now() + RETRY_INTERVAL);
                    // Each of the other views could wait for the same timeout.
                    break;
                }
            }
        }
        Ok(())
    }

    /// Updates the view of `feed`'s collection, and returns what the user should know about it.
    fn refresh_view(&mut self, feed: &Feed, profile: &Profile) -> Result<BTreeSet<String>> {
        let collection = feed.collection();
        let schema = block_on(feed.schema()).context("cannot read its schema")?;
        let declared = schema.as_deref().map(schema::declared_members).unwrap_or_default();
        let dialect = self.database.dialect();
        let has_tenant = self.tenant.is_some();

        let old = self.existing_view(collection)?;
        let mut view = match &old {
            Some(old) => old.clone(),
            None => View { name: self.free_view_name(collection)?, columns: Vec::new() },
        };
        plan::update_columns(&mut view.columns, &declared, profile, dialect, has_tenant);
        let mut warnings = Vec::new();
        if old.as_ref() != Some(&view) {
            let table = self.quoted_name(Slot::Live, collection);
            match dialect {
                Dialect::Sqlite => sqlite::replace_view(self, &view, &table)?,
                Dialect::Postgres => {
                    warnings = postgres::replace_view(self, &mut view, old.as_ref(), &table)?;
                }
            }
            self.save_view(collection, &view)?;
        }
        if view.name != catalog::usual_name(collection) {
            warnings
                .push(format!("it is the view of {collection}, whose usual name is not available"));
        }
        warnings.extend(plan::warnings(&view.columns, profile));
        Ok(warnings.iter().map(|warning| format!("the view {}: {warning}", view.name)).collect())
    }

    /// Fails if the last attempt to update one of the views has failed.
    pub fn check_views(&self) -> Result<()> {
        let mut states = self.views.iter().flat_map(|views| views.by_collection.values());
        match states.find_map(|state| state.failure.as_ref()) {
            Some(failure) => bail!("the rows are up to date, but the mirror {failure}"),
            None => Ok(()),
        }
    }
}

/// Quotes any text as a column's name.
fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
