//! The provider's commands: `collection`, `key`, `push`, `reconcile`, `export` and `import`. Each
//! calls the private listener of a running server.

mod api;
mod backup_file;
mod collection;
mod confirm;
mod consumers;
mod deployment;
mod erase;
mod events;
mod export;
mod export_file;
mod export_location;
mod import;
mod input;
mod key;
mod partner_tenants;
mod portal;
mod progress;
mod projection;
mod push;
mod reconcile;
mod restore;
mod resync;
mod schema_check;
mod split;

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Url;
use serde_json::Value;

use crate::{config, output::Output};
pub use api::ApiClient;
pub use collection::CollectionCommand;
pub use confirm::ConfirmDeletes;
pub use consumers::Consumers;
pub use deployment::{Recover, Upgrade};
pub use erase::Erase;
pub use events::Events;
pub use export::Export;
pub use import::Import;
pub use key::KeyCommand;
pub use portal::Portal;
pub use projection::ProjectionCommand;
pub use push::Push;
pub use reconcile::Reconcile;
pub use resync::Resync;

/// The flags that all of the provider's commands accept.
#[derive(Args)]
struct CommonArgs {
    /// The URL of the server's private listener
    #[arg(long, global = true, env = "SCROLLGATE_URL", default_value = "http://127.0.0.1:8081")]
    url: Url,

    #[command(flatten)]
    output: Output,
}

impl CommonArgs {
    /// Creates a client for `--url`. It authenticates with the first token that it finds in the
    /// environment variables `variables`.
    fn client(&self, variables: &[&str]) -> Result<ApiClient> {
        let lists = variables.iter().map(|variable| config::tokens_from_env(variable));
        let token = lists.collect::<Result<Vec<_>>>()?.into_iter().flatten().next();
        let token = token.with_context(|| {
            format!(
                "set {}; if the server was started without tokens, it has generated \
                 them in the file tokens.env in its data directory",
                variables[0]
            )
        })?;
        ApiClient::new(self.url.clone(), token)
    }
}

/// Formats `item` as one line of a report: the value of `title_field`, followed by `name=value` for
/// each of `fields` that is not null.
fn format_item(item: &Value, title_field: &str, fields: &[&str]) -> String {
    let title = item[title_field].as_str().unwrap_or_default().to_owned();
    let present_fields = fields.iter().filter(|&&name| !item[name].is_null());
    present_fields.fold(title, |line, &name| format!("{line}  {name}={}", item[name]))
}
