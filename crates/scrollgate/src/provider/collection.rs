use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use scrollgate_protocol::{CollectionName, Period};
use serde_json::{Value, json};

use super::{Common, describe};
use crate::config::ADMIN_TOKEN;

#[derive(Args)]
pub struct CollectionCommand {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Action {
    /// Make a collection, or change the settings that are given
    #[command(visible_alias = "create")]
    Put {
        name: CollectionName,
        /// The member that holds an object's id [new collection: id]
        #[arg(long, value_name = "MEMBER")]
        id_field: Option<String>,
        /// How long every change stays readable, such as 30d or forever [new collection: 1h]
        #[arg(long, value_name = "DURATION")]
        history: Option<Period>,
        /// How long deletes stay; at least twice the history [new collection: forever]
        #[arg(long, value_name = "DURATION")]
        tombstone_retention: Option<Period>,
        /// Hold all of its feeds back while you fill them, or let them go [new collection: false]
        #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
        loading: Option<bool>,
        /// Allow a shorter duration, which destroys data
        #[arg(long)]
        confirm: bool,
    },
    /// Show a collection's settings
    Get { name: CollectionName },
    /// Remove a collection that has no live objects
    #[command(visible_alias = "delete")]
    Remove { name: CollectionName },
    /// List the collections
    List,
}

impl CollectionCommand {
    pub async fn run(self) -> Result<()> {
        let api = self.common.api(&[ADMIN_TOKEN])?;
        let request = match self.action {
            Action::Put { name, id_field, history, tombstone_retention, loading, confirm } => api
                .request(Method::PUT, &["admin", "collections", &name])
                .query(&[("confirm", confirm)])
                .json(&json!({ "id_field": id_field, "history": history, "tombstone_retention": tombstone_retention, "loading": loading })),
            Action::Get { name } => api.request(Method::GET, &["admin", "collections", &name]),
            Action::Remove { name } => {
                api.call(api.request(Method::DELETE, &["admin", "collections", &name])).await?;
                return self.common.output.report(&json!({ "removed": name }), [format!("removed {name}")]);
            }
            Action::List => {
                let all = api.list(&["admin", "collections"]).await?;
                return self
                    .common
                    .output
                    .report(&json!({ "collections": all }), all.iter().map(line));
            }
        };
        let collection = api.call(request).await?;
        self.common.output.report(&collection, [line(&collection)])
    }
}

fn line(collection: &Value) -> String {
    describe(collection, "name", &["id_field", "history", "tombstone_retention", "loading"])
}
