//! Stores each view's name and columns, so that they stay the same from one run to the next.

use anyhow::{Context, Result, bail, ensure};
use scrollgate_protocol::Digest;

use super::{
    plan::{Column, MAX_NAME_BYTES},
    postgres, sqlite,
};
use crate::{database::Dialect, tables::Tables};

const VIEWS_TABLE: &str = "_scrollgate_views";
/// The version of the stored format, which is saved in each row of [`VIEWS_TABLE`].
const FORMAT: &str = "1";

#[derive(Clone, PartialEq, Eq)]
pub struct View {
    pub name: String,
    pub columns: Vec<Column>,
}

pub fn usual_name(collection: &str) -> String {
    format!("{collection}_columns")
}

/// Returns the name to use if the usual one is taken or too long. No collection's name starts with an
/// underscore, so no table will need it.
fn fallback_name(collection: &str) -> String {
    let name = format!("_columns_{collection}");
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    format!("{name:.54}_{:08x}", Digest::of_id(collection).0 >> 96)
}

impl Tables {
    pub(super) fn create_views_table(&mut self) -> Result<()> {
        let created = self.execute(&format!(
            "CREATE TABLE IF NOT EXISTS {} (collection TEXT PRIMARY KEY, format TEXT NOT NULL,
             name TEXT NOT NULL, columns TEXT NOT NULL)",
            self.database.quote(VIEWS_TABLE)
        ));
        // In PostgreSQL, the statement can fail because another feed's mirror has just run it.
        if self.database.exists(VIEWS_TABLE)? { Ok(()) } else { created }
    }

    /// Returns the collection's view, or `None` if it has none or the user has dropped it.
    pub(super) fn existing_view(&mut self, collection: &str) -> Result<Option<View>> {
        let table = self.database.quote(VIEWS_TABLE);
        let mut select = |column| {
            let sql = format!("SELECT {column} FROM {table} WHERE collection = $1");
            self.query_value(&sql, &[collection])
        };
        let Some(format) = select("format")? else { return Ok(None) };
        ensure!(format == FORMAT, "a newer scrollgate wrote the view of {collection}; upgrade");
        let name = select("name")?.unwrap_or_default();
        let columns = serde_json::from_str(&select("columns")?.unwrap_or_default())
            .with_context(|| format!("the row of {collection} in {VIEWS_TABLE} is damaged"))?;
        let is_ours = match self.database.dialect() {
            Dialect::Sqlite => sqlite::is_generated_view(self, &name)?,
            Dialect::Postgres => postgres::is_generated_view(self, &name)?,
        };
        Ok(is_ours.then_some(View { name, columns }))
    }

    pub(super) fn save_view(&mut self, collection: &str, view: &View) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} (collection, format, name, columns) VALUES ($1, $2, $3, $4)
             ON CONFLICT (collection) DO UPDATE SET name = excluded.name, columns = excluded.columns",
            self.database.quote(VIEWS_TABLE)
        );
        let columns = serde_json::to_string(&view.columns)?;
        self.database.execute(&sql, &[collection, FORMAT, &view.name, &columns]).map(drop)
    }

    /// Returns a name for a new view that nothing in the database has.
    pub(super) fn free_view_name(&mut self, collection: &str) -> Result<String> {
        let names = [usual_name(collection), fallback_name(collection)];
        for name in &names {
            if name.len() <= MAX_NAME_BYTES && !self.database.exists(name)? {
                return Ok(name.clone());
            }
        }
        bail!("the names {} and {} are taken; drop or rename one of them", names[0], names[1])
    }

    /// Renames the view that has this name, if there is one, because a collection needs the name for its
    /// table. Every mirror does this, whether or not it keeps the views.
    pub fn move_view_aside(&mut self, name: &str) -> Result<()> {
        let Some(collection) = name.strip_suffix("_columns") else { return Ok(()) };
        if !self.database.exists(VIEWS_TABLE)? {
            return Ok(());
        }
        let view = self.existing_view(collection)?.filter(|view| view.name == name);
        let Some(view) = view else { return Ok(()) };
        let new_name = fallback_name(collection);
        match self.database.dialect() {
            Dialect::Sqlite => sqlite::rename_view(self, name, &new_name)?,
            Dialect::Postgres => postgres::rename_view(self, name, &new_name)?,
        }
        tracing::warn!(
            "the collection {name} needs its name, so the view {name} is now {new_name}"
        );
        self.save_view(collection, &View { name: new_name, ..view })
    }
}
