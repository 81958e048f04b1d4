//! The provider's commands. They call a server's private listener.

mod api;
mod backup;
mod collection;
mod key;
mod push;
mod reconcile;
mod split;

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Url;
use serde_json::Value;

use crate::{config, output::Output};
pub use api::Api;
pub use backup::{Export, Import};
pub use collection::CollectionCommand;
pub use key::KeyCommand;
pub use push::Push;
pub use reconcile::Reconcile;

#[derive(Args)]
struct Common {
    /// The server's private listener
    #[arg(long, global = true, env = "SCROLLGATE_URL", default_value = "http://127.0.0.1:8081")]
    url: Url,

    #[command(flatten)]
    output: Output,
}

impl Common {
    /// Uses the first token in the first of `variables` that has one.
    fn api(&self, variables: &[&str]) -> Result<Api> {
        let lists = variables.iter().map(|variable| config::tokens_in(variable));
        let token = lists.collect::<Result<Vec<_>>>()?.into_iter().flatten().next();
        let token = token.with_context(|| {
            format!(
                "set {}; a server without tokens keeps its own in tokens.env in its data directory",
                variables[0]
            )
        })?;
        Api::new(self.url.clone(), token)
    }
}

/// The member `title`, followed by `name=value` for those of `members` that are set.
fn describe(item: &Value, title: &str, members: &[&str]) -> String {
    let set = members.iter().filter(|&&name| !item[name].is_null());
    let title = item[title].as_str().unwrap_or_default().to_owned();
    set.fold(title, |line, &name| format!("{line}  {name}={}", item[name]))
}
