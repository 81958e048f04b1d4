//! `scrollgate consumers`, which shows who is behind and whose copy is wrong.

use anyhow::Result;
use clap::Args;
use scrollgate_protocol::{Period, Tenant};
use serde_json::json;

use super::{CommonArgs, format_item};
use crate::config::ADMIN_TOKEN;

/// The arguments of `scrollgate consumers`.
#[derive(Args)]
pub struct Consumers {
    /// List only this tenant's consumers
    #[arg(long)]
    tenant: Option<Tenant>,
    /// List only consumers that have an unread change of at least this age, such as 1h
    #[arg(long, value_name = "DURATION")]
    behind: Option<Period>,
    /// List only consumers whose copy is in this state
    #[arg(long, value_name = "STATE", value_parser = ["verified", "wrong", "unknown"])]
    copy: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

impl Consumers {
    pub async fn run(self) -> Result<()> {
        let Self { tenant, behind, copy, common } = self;
        let behind = behind.map(|age| age.to_string());
        let filters = [
            ("tenant", tenant.as_deref()),
            ("behind", behind.as_deref()),
            ("copy", copy.as_deref()),
        ];
        let query: Vec<_> =
            filters.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let api = common.client(&[ADMIN_TOKEN])?;
        let consumers = api.list_up_to(&["admin", "consumers"], &query, usize::MAX).await?;
        let fields =
            ["key_id", "collection", "changes_behind", "seconds_behind", "copy", "last_read"];
        common.output.report(
            &json!({ "consumers": consumers }),
            consumers.iter().map(|consumer| format_item(consumer, "tenant", &fields)),
        )
    }
}
