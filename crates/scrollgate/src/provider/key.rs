use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde_json::json;

use super::{Common, describe};
use crate::config::ADMIN_TOKEN;

#[derive(Args)]
pub struct KeyCommand {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Action {
    /// Make a key and print it. It is shown only this once
    Create {
        #[arg(long)]
        tenant: Tenant,
        /// A note on what the key is for
        #[arg(long)]
        label: Option<String>,
        /// What it may read [default: every collection]
        #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
        collections: Option<Vec<CollectionName>>,
        /// In RFC 3339, such as 2027-03-01T00:00:00Z
        #[arg(long, value_name = "TIME")]
        expires_at: Option<Timestamp>,
        /// Show older changes only while they are the latest for their id
        #[arg(long, value_name = "TIME")]
        history_from: Option<Timestamp>,
    },
    /// List a tenant's keys
    List {
        #[arg(long)]
        tenant: Tenant,
    },
    /// Revoke a key, and end its streams
    Revoke {
        #[arg(long)]
        tenant: Tenant,
        /// The key's id, as `key list` shows it
        id: String,
    },
}

impl KeyCommand {
    pub async fn run(self) -> Result<()> {
        let Self { action, common } = self;
        let api = common.api(&[ADMIN_TOKEN])?;
        match action {
            Action::Create { tenant, label, collections, expires_at, history_from } => {
                let terms = json!({ "label": label, "collections": collections, "expires_at": expires_at, "history_from": history_from });
                let request = api.request(Method::POST, &["admin", "tenants", &tenant, "keys"]);
                let key = api.call(request.json(&terms)).await?;
                common.output.report(&key, [describe(&key, "key", &[])])
            }
            Action::List { tenant } => {
                let keys = api.list(&["admin", "tenants", &tenant, "keys"]).await?;
                let members = ["created_at", "expires_at", "history_from", "label", "collections"];
                common.output.report(
                    &json!({ "keys": keys }),
                    keys.iter().map(|key| describe(key, "id", &members)),
                )
            }
            Action::Revoke { tenant, id } => {
                api.call(api.request(Method::DELETE, &["admin", "tenants", &tenant, "keys", &id]))
                    .await?;
                common.output.report(&json!({ "revoked": id }), [format!("revoked {id}")])
            }
        }
    }
}
