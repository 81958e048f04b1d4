//! `kind = "stripe"`, as the shim's settings.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use toml::{Table, Value, toml};

/// Any of the shim's own keys wins over the preset.
pub fn expand(mut given: Table) -> Result<Table> {
    let collections = given.remove("collections").context("missing field `collections`")?;
    let collections: BTreeMap<String, scrollgate_protocol::CollectionName> = collections
        .try_into()
        .map_err(|error: toml::de::Error| anyhow::anyhow!("collections: {}", error.message()))?;
    let mut headers = super::settings::bearer();
    if given.get("tenant").and_then(Value::as_str) == Some("/account") {
        headers.insert("Stripe-Account".into(), "{tenant}".into());
    }
    let mut types: Table = collections
        .iter()
        .map(|(name, collection)| (name.clone(), kind(name, collection).into()))
        .collect();
    if let Some(Value::Table(own)) = given.remove("types") {
        for (name, keys) in own {
            match (types.get_mut(&name), keys) {
                (Some(Value::Table(preset)), Value::Table(keys)) => preset.extend(keys),
                (_, keys) => _ = types.insert(name, keys),
            }
        }
    }
    let mut table = toml! {
        api_url = "https://api.stripe.com"
        signature = "stripe"
        // An event's own name does not give the type.
        event_type = "/data/object/object"
        paging = "starting_after"
        requests_per_second = 20
    };
    table.extend([("headers".into(), headers.into()), ("types".into(), types.into())]);
    table.extend(given);
    Ok(table)
}

fn kind(name: &str, collection: &str) -> Table {
    let stem = name.replace('.', "/");
    let path =
        stem.strip_suffix('y').map_or(format!("/v1/{stem}s"), |stem| format!("/v1/{stem}ies"));
    // These lists hide some objects unless asked.
    let queries: &[&str] = match name {
        "subscription" => &["&status=all"],
        "price" => &["&active=true", "&active=false"],
        _ => &[""],
    };
    let list: Vec<_> = queries.iter().map(|query| format!("{path}?limit=100{query}")).collect();
    let fetch = format!("{path}/{{id}}");
    toml! {
        collection = collection
        event_id = "/data/object/id"
        fetch = fetch
        list = list
        items = "/data"
        gone_statuses = [404]
        gone_if = "/deleted"
    }
}
