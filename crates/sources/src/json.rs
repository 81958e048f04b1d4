//! Extracts values from other systems' JSON.
//!
//! Values stay as JSON text, because parsing and serialising them again could reformat their numbers
//! and reorder their keys.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use scrollgate_protocol::{Tenant, json::quote};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of a JSON object in their original order. Each value is JSON text.
pub type RawFields<'a> = IndexMap<String, &'a str>;

/// Splits a JSON object into its fields. Returns `None` if `json` is not an object.
pub fn parse_object(json: &str) -> Option<RawFields<'_>> {
    let fields: IndexMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    Some(fields.into_iter().map(|(name, value)| (name, value.get())).collect())
}

/// Splits a JSON array into the JSON text of its items. Returns `None` if `json` is not an array.
pub fn parse_array(json: &str) -> Option<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(items.into_iter().map(RawValue::get).collect())
}

/// Returns the unescaped contents of a JSON string, or `None` if `json` is not a string.
pub fn parse_string(json: &str) -> Option<String> {
    serde_json::from_str(json).ok()
}

/// Returns the contents of a string, or a number or boolean exactly as it is written. Returns `None`
/// for an object, an array, `null` or an invalid string.
pub fn scalar_text(json: &str) -> Option<String> {
    parse_string(json).or_else(|| (!json.starts_with(['{', '[', 'n', '"'])).then(|| json.into()))
}

/// Builds a JSON object from field names and the JSON text of their values.
pub fn format_object(
    fields: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> String {
    let fields = fields
        .into_iter()
        .map(|(name, value)| format!("{}:{}", quote(name.as_ref()), value.as_ref()));
    format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
}

/// The `fields` setting: the top-level fields of an object to publish. The default is all of them.
#[derive(Clone, Default, Deserialize)]
pub struct FieldSelection(Option<Vec<String>>);

impl FieldSelection {
    pub fn selects_all(&self) -> bool {
        self.0.is_none()
    }

    /// Returns the names of the selected fields, or `None` if all are selected.
    pub fn names(&self) -> Option<Vec<String>> {
        self.0.clone()
    }

    /// Returns the selected fields of an object. A selected field that the object lacks is left out.
    pub fn select<'a>(&self, json: &'a str) -> Result<RawFields<'a>> {
        Ok(self.retain(parse_object(json).context("the value is not a JSON object")?))
    }

    /// Removes the fields that are not selected.
    pub fn retain<'a>(&self, mut fields: RawFields<'a>) -> RawFields<'a> {
        fields.retain(|name, _| self.0.as_ref().is_none_or(|selected| selected.contains(name)));
        fields
    }
}

/// A JSON Pointer (RFC 6901). The default is the empty pointer, which refers to the whole document.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct JsonPointer(pub String);

impl TryFrom<String> for JsonPointer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() || text.starts_with('/') {
            Ok(Self(text))
        } else {
            Err("a JSON Pointer must start with a slash")
        }
    }
}

impl JsonPointer {
    /// Returns the JSON text of the value that the pointer refers to.
    pub fn find<'a>(&self, json: &'a str) -> Option<&'a str> {
        self.0.split('/').skip(1).try_fold(json.trim(), |json, token| {
            if json.starts_with('[') {
                parse_array(json)?.get(token.parse::<usize>().ok()?).copied()
            } else {
                parse_object(json)?.get(&unescape(token)).copied()
            }
        })
    }

    /// Returns the name of the top-level field that the pointer refers to or into.
    pub fn first_field(&self) -> String {
        unescape(self.0.split('/').nth(1).unwrap_or_default())
    }

    /// Parses the [scalar](scalar_text) that the pointer refers to, for example as an id or a tenant.
    pub fn parse_scalar<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(
        &self,
        json: &str,
    ) -> Result<T> {
        let Some(text) = self.find(json).and_then(scalar_text) else {
            bail!("there is no string or number at {}", self.0)
        };
        text.parse().with_context(|| format!("at {}", self.0))
    }
}

/// Returns the field name for one segment of a JSON Pointer.
fn unescape(token: &str) -> String {
    token.replace("~1", "/").replace("~0", "~")
}

/// The `tenant` setting, which says which tenant a row or an event belongs to.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub enum TenantSelector {
    /// Everything belongs to this tenant.
    Fixed(Tenant),
    /// Each row or event names its tenant at this pointer. The setting starts with a slash.
    Pointer(JsonPointer),
}

impl TryFrom<String> for TenantSelector {
    type Error = scrollgate_protocol::InvalidName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.starts_with('/') {
            Ok(Self::Pointer(JsonPointer(text)))
        } else {
            text.parse().map(Self::Fixed)
        }
    }
}

impl TenantSelector {
    /// Returns the tenant of a row or an event.
    pub fn tenant_of(&self, json: &str) -> Result<Tenant> {
        match self {
            Self::Fixed(tenant) => Ok(tenant.clone()),
            Self::Pointer(pointer) => pointer.parse_scalar(json),
        }
    }

    /// Returns the tenant if the setting names a single one.
    pub fn fixed(&self) -> Option<&Tenant> {
        match self {
            Self::Fixed(tenant) => Some(tenant),
            Self::Pointer(_) => None,
        }
    }
}
