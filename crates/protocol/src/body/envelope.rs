//! The members of one change, and the rules for each.

use std::{fmt::Display, str::FromStr};

use super::Defaults;
use crate::{
    Change, CollectionName, Feed, InvalidName, Object, ObjectId, SpelledVersion,
    json::{self, Parser, Scalar, Value, excerpt},
    limits,
};

/// Why a change cannot be taken.
pub(super) struct Refusal {
    pub detail: String,
    pub over_limit: bool,
}

impl Refusal {
    pub fn over_limit(detail: &str) -> Self {
        Self { detail: detail.into(), over_limit: true }
    }
}

impl From<String> for Refusal {
    fn from(detail: String) -> Self {
        Self { detail, over_limit: false }
    }
}

impl From<&str> for Refusal {
    fn from(detail: &str) -> Self {
        String::from(detail).into()
    }
}

impl From<json::Error> for Refusal {
    fn from(error: json::Error) -> Self {
        let over_limit = matches!(error, json::Error::TooDeep | json::Error::TooLarge);
        Self { detail: error.to_string(), over_limit }
    }
}

/// One change as it was written. It is reused from change to change, for its buffers.
#[derive(Default)]
pub(super) struct Envelope<'a> {
    members: Members<'a>,
    object: Value<'a>,
    meta: Value<'a>,
    scratch: Value<'a>,
}

/// `None` is a member that has not been seen.
#[derive(Default)]
struct Members<'a> {
    tenant: Option<Scalar<'a>>,
    collection: Option<Scalar<'a>>,
    operation: Option<Scalar<'a>>,
    object: Option<Scalar<'a>>,
    object_id: Option<Scalar<'a>>,
    version: Option<Scalar<'a>>,
    revision: Option<Scalar<'a>>,
    meta: Option<Scalar<'a>>,
    first_unknown: Option<String>,
}

impl<'a> Envelope<'a> {
    pub fn read(&mut self, parser: &mut Parser<'a>, bare: bool) -> Result<(), json::Error> {
        let Self { members, object, meta, scratch } = self;
        *members = Members::default();
        if bare {
            // A null here is a wrong value, not a member left out.
            let is_object = parser.read(object)? == Scalar::Object;
            members.object = Some(if is_object { Scalar::Object } else { Scalar::Other });
            return Ok(());
        }
        parser.members(|parser, key| {
            let (member, buffer) = match key {
                "tenant" => (&mut members.tenant, &mut *scratch),
                "collection" => (&mut members.collection, &mut *scratch),
                "operation" => (&mut members.operation, &mut *scratch),
                "object" => (&mut members.object, &mut *object),
                "object_id" => (&mut members.object_id, &mut *scratch),
                "version" => (&mut members.version, &mut *scratch),
                "revision" => (&mut members.revision, &mut *scratch),
                "meta" => (&mut members.meta, &mut *meta),
                unknown => {
                    members.first_unknown.get_or_insert_with(|| excerpt(unknown));
                    return parser.read(scratch).map(drop);
                }
            };
            match member.replace(parser.read(buffer)?) {
                Some(_) => Err(json::Error::RepeatedKey(key.into())),
                None => Ok(()),
            }
        })
    }

    /// Makes a change of what was last read.
    pub fn change<'c>(
        &mut self,
        defaults: &Defaults,
        id_field: impl Fn(&CollectionName) -> Option<&'c str>,
    ) -> Result<Change, Refusal> {
        let members = std::mem::take(&mut self.members);
        if let Some(unknown) = members.first_unknown {
            return Err(format!(
                "a change has no member {unknown:?}; put the object's own members in `object`, \
                 or send bare objects with format=objects (push --objects)"
            )
            .into());
        }
        let tenant = name("`tenant`", members.tenant)?
            .or_else(|| defaults.tenant.clone())
            .ok_or("`tenant` is missing; give it in the change, or as ?tenant= (push --tenant)")?;
        let collection = name("`collection`", members.collection)?
            .or_else(|| defaults.collection.clone())
            .ok_or(
                "`collection` is missing; give it in the change, \
                 or as ?collection= (push --collection)",
            )?;
        let id_field = id_field(&collection).ok_or_else(|| {
            format!(
                "there is no collection \"{collection}\"; \
                 create it with PUT /admin/collections/{collection}"
            )
        })?;

        let object = is_object("object", members.object)?.then_some(&self.object);
        let is_upsert = is_upsert(members.operation, object.is_some())?;
        let id: ObjectId = match name("`object_id`", members.object_id)? {
            Some(id) => id,
            None => name(
                format_args!("the object's {id_field:?}"),
                object.map(|object| object.member(id_field)),
            )?
            .ok_or_else(|| {
                format!(
                    "the id is missing: there is no `object_id`, and no {id_field:?} in the object"
                )
            })?,
        };
        Ok(Change {
            feed: Feed { tenant, collection },
            version: version(members.version)?,
            revision: revision(members.revision)?.unwrap_or(defaults.revision),
            meta: is_object("meta", members.meta)?.then(|| meta(&self.meta)).transpose()?,
            object: object.filter(|_| is_upsert).map(|object| Object::new(&id, object)),
            id,
        })
    }
}

fn name<T: FromStr<Err = InvalidName>>(
    what: impl Display,
    member: Option<Scalar>,
) -> Result<Option<T>, Refusal> {
    let parsed = match member.unwrap_or_default() {
        Scalar::Null => return Ok(None),
        Scalar::String(text) => text.parse(),
        Scalar::Integer(digits) => digits.parse(),
        _ => return Err(format!("{what} must be a string or an integer").into()),
    };
    parsed.map(Some).map_err(|rule| format!("{what} is invalid: {rule}").into())
}

fn is_object(what: &str, member: Option<Scalar>) -> Result<bool, Refusal> {
    match member.unwrap_or_default() {
        Scalar::Null => Ok(false),
        Scalar::Object => Ok(true),
        _ => Err(format!("`{what}` must be a JSON object").into()),
    }
}

fn is_upsert(operation: Option<Scalar>, has_object: bool) -> Result<bool, Refusal> {
    match operation.unwrap_or_default() {
        Scalar::String(name) if name == "delete" => Ok(false),
        Scalar::String(name) if name == "upsert" && has_object => Ok(true),
        Scalar::String(name) if name == "upsert" => Err("an upsert needs an `object`".into()),
        Scalar::Null if has_object => Ok(true),
        Scalar::Null => Err(r#"a change needs an `object`, or "operation":"delete""#.into()),
        _ => Err(r#"`operation` must be "upsert" or "delete""#.into()),
    }
}

fn version(member: Option<Scalar>) -> Result<Option<SpelledVersion>, Refusal> {
    let version = match member.unwrap_or_default() {
        Scalar::Null => return Ok(None),
        Scalar::Integer(digits) => SpelledVersion::integer(digits),
        Scalar::String(text) => SpelledVersion::time(&text),
        _ => None,
    };
    version.map(Some).ok_or_else(|| {
        "`version` must be an integer from 0 to 2^64 - 1, without quotes, \
         or an RFC 3339 time such as \"2026-03-01T09:30:00Z\""
            .into()
    })
}

fn revision(member: Option<Scalar>) -> Result<Option<u32>, Refusal> {
    let revision = match member.unwrap_or_default() {
        Scalar::Null => return Ok(None),
        Scalar::Integer(digits) => digits.parse().ok(),
        _ => None,
    };
    revision.map(Some).ok_or_else(|| "`revision` must be an integer from 0 to 2^32 - 1".into())
}

fn meta(meta: &Value) -> Result<String, Refusal> {
    if meta.compact().len() > limits::META_BYTES {
        return Err(Refusal::over_limit("`meta` is larger than the limit of 4 KiB"));
    }
    Ok(json::escape_line_separators(meta.compact()).into_owned())
}
