//! Reading Debezium's messages, as Kafka Connect's JSON converter writes them.

use anyhow::{Context, Result, bail, ensure};
use scrollgate_protocol::Tenant;

use super::columns::{Schema, is_unavailable};
use crate::{
    json::{self, Fields, Members, Owner},
    status::Stopped,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Upsert {
        id: String,
        tenant: Tenant,
        object: String,
    },
    Delete {
        id: String,
    },
    /// It is about no row.
    Nothing,
}

/// With every column. `tenant` is spelled as in the settings.
pub fn read(key: &[u8], value: &[u8], tenant: &str) -> Result<Message> {
    read_with(key, value, &tenant.to_owned().try_into()?, &Fields::default())
}

/// Takes off the `{schema, payload}` wrapper, if there is one.
fn unwrap(bytes: &[u8]) -> Result<(Schema, &str)> {
    let text = serde_json::from_slice::<&serde_json::value::RawValue>(bytes)
        .context("it is not JSON")?
        .get();
    let members = json::members(text).unwrap_or_default();
    match (members.get("schema"), members.get("payload"), members.len()) {
        (Some(schema), Some(payload), 2) if schema.starts_with(['{', 'n']) => {
            let schema: Option<Schema> =
                serde_json::from_str(schema).context("its schema cannot be read")?;
            Ok((schema.unwrap_or_default(), payload))
        }
        (None, Some(payload), 1) if payload.starts_with('{') => Ok((Schema::default(), payload)),
        _ => Ok((Schema::default(), text)),
    }
}

pub(crate) fn read_with(
    key: &[u8],
    value: &[u8],
    owner: &Owner,
    fields: &Fields,
) -> Result<Message> {
    let (schema, payload) = unwrap(value)?;
    if payload == "null" {
        return Ok(Message::Nothing);
    }
    let envelope = json::members(payload).unwrap_or_default();
    // Before the key, which a truncate lacks just as a table without a primary key does.
    match envelope.get("op").and_then(|op| json::string(op)).as_deref() {
        Some("r" | "c" | "u") => {}
        Some("d") => return Ok(Message::Delete { id: id_of(key)? }),
        Some("m") => return Ok(Message::Nothing),
        Some("t") => bail!(Stopped(
            "the table was truncated, and Debezium does not say which rows went; empty its feeds"
                .into()
        )),
        Some(_) => bail!("its `op` is unknown"),
        None => bail!(
            "it has no `op`, so it is not a Debezium envelope; remove transforms such as ExtractNewRecordState"
        ),
    }
    let (id, row) = (
        id_of(key)?,
        envelope
            .get("after")
            .filter(|row| row.starts_with('{'))
            .context("it has no row in `after`")?,
    );
    let published = fields.pick(row)?;
    let tenant_column = if let Owner::At(pointer) = owner {
        pointer.find(row).map(|it| (&pointer.0, it))
    } else {
        None
    };
    let mut columns = published.iter().map(|(name, value)| (name, *value)).chain(tenant_column);
    if let Some((name, _)) = columns.find(|(_, value)| is_unavailable(value)) {
        bail!(Stopped(format!(
            "Debezium left out the unchanged large column {name}; set REPLICA IDENTITY FULL on the table and \
             touch the row, or leave the column out of `fields`"
        )));
    }
    Ok(Message::Upsert {
        id,
        tenant: owner.of(row)?,
        object: json::object(convert(schema.field("after"), published)?),
    })
}

fn convert(schema: &Schema, row: Members) -> Result<Vec<(String, String)>> {
    let column = |(name, value): (String, &str)| {
        let value =
            schema.field(&name).convert(value).with_context(|| format!("the column {name}"))?;
        Ok((name, value))
    };
    row.into_iter().map(column).collect()
}

/// The key's one value, or a JSON array of several.
fn id_of(key: &[u8]) -> Result<String> {
    let no_key = || {
        Stopped("the table has no primary key, so its rows have no ids; give it one, or set message.key.columns".into())
    };
    ensure!(!key.is_empty(), no_key());
    let (schema, payload) = unwrap(key).context("its key")?;
    ensure!(payload != "null", no_key());
    let values = match json::members(payload) {
        Some(columns) => convert(&schema, columns)?.into_iter().map(|(_, value)| value).collect(),
        None => vec![payload.to_owned()],
    };
    let compact = |value: &String| {
        Some(json::string(value).map_or(json::scalar(value)?, |text| {
            scrollgate_protocol::json::quote(&text).to_string()
        }))
    };
    match &values[..] {
        [] => None,
        [one] => json::scalar(one),
        several => several
            .iter()
            .map(compact)
            .collect::<Option<Vec<_>>>()
            .map(|all| format!("[{}]", all.join(","))),
    }
    .context("its key has a column that is neither a string nor a number")
}
