//! `scrollgate key`, which creates, lists and revokes tenants' keys and partner keys.

use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use scrollgate_control::ProjectionName;
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde_json::json;

use super::{CommonArgs, format_item, partner_tenants::PartnerTenants};
use crate::config::ADMIN_TOKEN;

/// The arguments of `scrollgate key`.
#[derive(Args)]
pub struct KeyCommand {
    #[command(subcommand)]
    action: KeyAction,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Subcommand)]
enum KeyAction {
    /// Create a key and print it. The key cannot be shown again
    Create {
        /// The tenant whose feeds the key may read
        #[arg(long, group = "PartnerTenants")]
        tenant: Option<Tenant>,
        #[command(flatten)]
        partner: PartnerTenants,
        /// A description of what the key is for
        #[arg(long)]
        label: Option<String>,
        /// The collections that the key may read [default: every collection that is not private]
        #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
        collections: Option<Vec<CollectionName>>,
        /// When the key expires, as an RFC 3339 time such as 2027-03-01T00:00:00Z
        #[arg(long, value_name = "TIME")]
        expires_at: Option<Timestamp>,
        /// Hide the history before this RFC 3339 time. An earlier change is then visible only while
        /// it is the latest change to its object
        #[arg(long, value_name = "TIME")]
        history_from: Option<Timestamp>,
        /// Make the key read this projection, and hide the collections that do not define it
        #[arg(long, value_name = "NAME")]
        projection: Option<ProjectionName>,
    },
    /// List a tenant's keys, or the partner keys
    List {
        /// The tenant whose keys to list [default: list the partner keys]
        #[arg(long)]
        tenant: Option<Tenant>,
    },
    /// Replace the tenants of a partner key
    Update {
        /// The key's id, as `key list` shows it
        id: String,
        #[command(flatten)]
        partner: PartnerTenants,
    },
    /// Revoke a key, and close the streams that use it
    Revoke {
        /// The tenant that the key belongs to. Omit it for a partner key
        #[arg(long)]
        tenant: Option<Tenant>,
        /// The key's id, as `key list` shows it
        id: String,
    },
}

/// Returns the path of a tenant's keys, or of the partner keys.
fn keys_path(tenant: Option<&str>) -> Vec<&str> {
    tenant.map_or_else(|| vec!["admin", "keys"], |tenant| vec!["admin", "tenants", tenant, "keys"])
}

impl KeyCommand {
    pub async fn run(self) -> Result<()> {
        let Self { action, common } = self;
        let api = common.client(&[ADMIN_TOKEN])?;
        match action {
            KeyAction::Create {
                tenant,
                partner,
                label,
                collections,
                expires_at,
                history_from,
                projection,
            } => {
                let mut settings = json!({
                    "label": label,
                    "collections": collections,
                    "expires_at": expires_at,
                    "history_from": history_from,
                });
                // An older server would refuse this field even if it were `null`.
                if let Some(projection) = projection {
                    settings["projection"] = json!(projection);
                }
                if tenant.is_none() {
                    settings["tenants"] = json!(partner.read()?);
                }
                let request = api.request(Method::POST, &keys_path(tenant.as_deref()));
                let key = api.call(request.json(&settings)).await?;
                common.output.report(&key, [format_item(&key, "key", &[])])
            }
            KeyAction::List { tenant } => {
                let keys = api.list(&keys_path(tenant.as_deref())).await?;
                let fields = [
                    "created_at",
                    "expires_at",
                    "history_from",
                    "label",
                    "tenants",
                    "collections",
                    "projection",
                ];
                common.output.report(
                    &json!({ "keys": keys }),
                    keys.iter().map(|key| format_item(key, "id", &fields)),
                )
            }
            KeyAction::Update { id, partner } => {
                let request = api.request(Method::PATCH, &["admin", "keys", &id]);
                let key = api.call(request.json(&json!({ "tenants": partner.read()? }))).await?;
                let count = key["tenants"].as_array().map_or(0, Vec::len);
                common.output.report(&key, [format!("{id} has {count} tenants")])
            }
            KeyAction::Revoke { tenant, id } => {
                let path = [keys_path(tenant.as_deref()), vec![&id]].concat();
                api.call(api.request(Method::DELETE, &path)).await?;
                common.output.report(&json!({ "revoked": id }), [format!("revoked {id}")])
            }
        }
    }
}
