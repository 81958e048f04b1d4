//! `scrollgate portal`, which creates a link to a tenant's portal.

use anyhow::Result;
use clap::Args;
use reqwest::Method;
use scrollgate_control::ProjectionName;
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde_json::json;

use super::{CommonArgs, format_item};
use crate::config::ADMIN_TOKEN;

/// The arguments of `scrollgate portal`.
#[derive(Args)]
pub struct Portal {
    /// The tenant whose portal the link opens
    #[arg(long)]
    tenant: Tenant,
    /// The collections that the link may read [default: every collection that is not private]
    #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
    collections: Option<Vec<CollectionName>>,
    /// Make the link read this projection, and hide the collections that do not define it
    #[arg(long, value_name = "NAME")]
    projection: Option<ProjectionName>,
    /// When the link expires, as an RFC 3339 time within 7 days [default: in one hour]
    #[arg(long, value_name = "TIME")]
    expires_at: Option<Timestamp>,
    #[command(flatten)]
    common: CommonArgs,
}

impl Portal {
    pub async fn run(self) -> Result<()> {
        let Self { tenant, collections, projection, expires_at, common } = self;
        let api = common.client(&[ADMIN_TOKEN])?;
        let settings = json!({
            "collections": collections,
            "projection": projection,
            "expires_at": expires_at,
        });
        let request = api.request(Method::POST, &["admin", "tenants", &tenant, "portal"]);
        let link = api.call(request.json(&settings)).await?;
        common.output.report(&link, [format_item(&link, "url", &[])])
    }
}
