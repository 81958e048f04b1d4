//! Taking other people's JSON apart without respelling its numbers or reordering its keys.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use scrollgate_protocol::{Tenant, json::quote};
use serde::Deserialize;
use serde_json::value::RawValue;

/// Each value is JSON text.
pub type Members<'a> = IndexMap<String, &'a str>;

pub fn members(json: &str) -> Option<Members<'_>> {
    let raw: IndexMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    Some(raw.into_iter().map(|(name, value)| (name, value.get())).collect())
}

pub fn items(json: &str) -> Option<Vec<&str>> {
    Some(
        serde_json::from_str::<Vec<&RawValue>>(json).ok()?.into_iter().map(RawValue::get).collect(),
    )
}

pub fn string(json: &str) -> Option<String> {
    serde_json::from_str(json).ok()
}

/// A string's text, or a number's or a boolean's spelling.
pub fn scalar(json: &str) -> Option<String> {
    string(json).or_else(|| (!json.starts_with(['{', '[', 'n', '"'])).then(|| json.into()))
}

pub fn object(members: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> String {
    let members = members
        .into_iter()
        .map(|(name, value)| format!("{}:{}", quote(name.as_ref()), value.as_ref()));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

/// The members to publish. One that an object lacks is left out.
#[derive(Clone, Default, Deserialize)]
pub struct Fields(Option<Vec<String>>);

impl Fields {
    pub fn are_given(&self) -> bool {
        self.0.is_some()
    }

    pub fn pick<'a>(&self, json: &'a str) -> Result<Members<'a>> {
        let mut members = members(json).context("it is not a JSON object")?;
        members.retain(|name, _| self.0.as_ref().is_none_or(|fields| fields.contains(name)));
        Ok(members)
    }
}

/// A JSON Pointer. The empty one is the whole.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Pointer(pub String);

impl TryFrom<String> for Pointer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        (text.is_empty() || text.starts_with('/'))
            .then_some(Self(text))
            .ok_or("a JSON Pointer starts with a slash")
    }
}

impl Pointer {
    pub fn find<'a>(&self, json: &'a str) -> Option<&'a str> {
        self.0.split('/').skip(1).try_fold(json.trim(), |json, step| match json.starts_with('[') {
            true => items(json)?.get(step.parse::<usize>().ok()?).copied(),
            false => members(json)?.get(&step.replace("~1", "/").replace("~0", "~")).copied(),
        })
    }

    pub fn name<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(
        &self,
        json: &str,
    ) -> Result<T> {
        let Some(text) = self.find(json).and_then(scalar) else {
            bail!("it has no string or number at {}", self.0)
        };
        text.parse().with_context(|| format!("at {}", self.0))
    }
}

/// One tenant's name, or with a slash first where to find each one's.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub enum Owner {
    Always(Tenant),
    At(Pointer),
}

impl TryFrom<String> for Owner {
    type Error = scrollgate_protocol::InvalidName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.starts_with('/') {
            Ok(Self::At(Pointer(text)))
        } else {
            text.parse().map(Self::Always)
        }
    }
}

impl Owner {
    pub fn of(&self, json: &str) -> Result<Tenant> {
        match self {
            Self::Always(tenant) => Ok(tenant.clone()),
            Self::At(pointer) => pointer.name(json),
        }
    }
}
