//! `scrollgate events`, which lists what operators and the portal's users have done.

use anyhow::Result;
use clap::Args;
use scrollgate_protocol::Tenant;
use serde_json::json;

use super::{CommonArgs, format_item};
use crate::config::ADMIN_TOKEN;

/// The arguments of `scrollgate events`.
#[derive(Args)]
pub struct Events {
    /// List only the events that concern this tenant
    #[arg(long)]
    tenant: Option<Tenant>,
    /// The number of events to list
    #[arg(long, default_value = "100", value_name = "N")]
    limit: std::num::NonZeroUsize,
    #[command(flatten)]
    common: CommonArgs,
}

impl Events {
    pub async fn run(self) -> Result<()> {
        let Self { tenant, limit, common } = self;
        let page_size = limit.to_string();
        let mut query = vec![("limit", &*page_size)];
        query.extend(tenant.as_deref().map(|tenant| ("tenant", tenant)));
        let api = common.client(&[ADMIN_TOKEN])?;
        let events = api.list_up_to(&["admin", "events"], &query, limit.get()).await?;
        let fields = ["actor", "action", "tenant", "target"];
        let lines = events.iter().map(|event| format_item(event, "time", &fields));
        common.output.report(&json!({ "events": events }), lines)
    }
}
