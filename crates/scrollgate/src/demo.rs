//! `scrollgate demo`: a server on a throw-away directory, with a made-up provider writing to it.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};
use clap::Args;
use rand::seq::IndexedRandom;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    config::{Config, PRIVATE_ADDRESS, PUBLIC_ADDRESS},
    provider::Api,
    serve::{Server, new_token},
};

const CUSTOMERS: u64 = 8;
const PLANS: [&str; 3] = ["free", "pro", "enterprise"];

#[derive(Args)]
pub struct Demo {
    /// The address for tenants
    #[arg(long, env = "SCROLLGATE_LISTEN", default_value = PUBLIC_ADDRESS, value_name = "HOST:PORT")]
    listen: String,
    /// The address for /ingest and /admin
    #[arg(long, env = "SCROLLGATE_PRIVATE_LISTEN", default_value = PRIVATE_ADDRESS, value_name = "HOST:PORT")]
    private_listen: String,
}

impl Demo {
    pub async fn run(self) -> Result<()> {
        let (directory, token) = (tempfile::tempdir()?, new_token());
        let config = Config {
            listen: self.listen,
            private_listen: self.private_listen,
            data_dir: directory.path().into(),
            admin_tokens: vec![token.as_str().into()],
            ..Config::default()
        };
        let server = Server::bind(config).await?;
        let (public, private) = server.addresses()?;
        tokio::select! {
            ended = server.run() => ended,
            Err(error) = provide(public, private, &token) => Err(error),
        }
    }
}

async fn provide(public: SocketAddr, private: SocketAddr, token: &str) -> Result<Infallible> {
    let api = Api::new(format!("http://{private}").parse()?, token.into())?;
    let while_starting =
        ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(200);
    for name in ["customers", "subscriptions"] {
        let make = || api.call(api.request(Method::PUT, &["admin", "collections", name]));
        make.retry(while_starting).await?;
    }
    let key = api.call(api.request(Method::POST, &["admin", "tenants", "acme", "keys"])).await?;
    let key = key["key"].as_str().context("the answer has no key")?;
    let write = |changes: Value| api.call(api.request(Method::POST, &["ingest"]).json(&changes));
    write((1..=CUSTOMERS).flat_map(|number| upserts(number, 0)).collect()).await?;

    println!(
        r#"
The tenant acme has customers and their subscriptions, and one of each changes every second.

Read a page. It ends with a checkpoint: the count and checksum of the live objects.

  curl -s -H 'Authorization: Bearer {key}' http://{public}/feed/customers

Follow the stream.

  curl -sN -H 'Authorization: Bearer {key}' -H 'Prefer: stream' http://{public}/feed/customers

Read the whole account, in which no subscription lacks its customer at a checkpoint.

  curl -s -H 'Authorization: Bearer {key}' http://{public}/feed/_all

Keep it as a verified local database.

  SCROLLGATE_KEY={key} scrollgate mirror http://{public}/feed/_all --into sqlite:acme.db

Write a change, as the provider would.

  curl -s -H 'Authorization: Bearer {token}' http://{private}/ingest -d '{{"tenant":"acme","collection":"customers","object":{{"id":"cus_mine","plan":"pro"}}}}'

See the console at http://{private}/console, and sign in with {token}

Ctrl-C ends the demo and removes its data.
"#
    );
    let mut version = 0;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        version += 1;
        let mut changes = upserts(rand::random_range(1..=CUSTOMERS), version);
        if version % 5 == 0 {
            changes.iter_mut().for_each(|change| change["operation"] = "delete".into());
        }
        // It fails only while the server drains, or after a visitor has written a higher version.
        let _ = write(json!(changes)).await;
    }
}

/// A customer and its subscription.
fn upserts(number: u64, version: u64) -> [Value; 2] {
    let (plan, seats) = (PLANS.choose(&mut rand::rng()), rand::random_range(1..100));
    let customer = json!({ "id": format!("cus_{number}"), "seats": seats });
    let subscription =
        json!({ "id": format!("sub_{number}"), "customer": customer["id"], "plan": plan });
    [("customers", customer), ("subscriptions", subscription)].map(|(collection, object)| {
        json!({ "tenant": "acme", "collection": collection, "version": version, "object": object })
    })
}
