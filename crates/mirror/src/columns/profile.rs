//! The top-level members that a collection's objects have had, and the types of their values.

use std::{borrow::Cow, collections::BTreeSet, fmt};

use indexmap::IndexMap;
use serde::{
    Deserialize, Deserializer as _, Serialize,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// The maximum number of members that get a column. PostgreSQL allows 1,600 columns and SQLite 2,000,
/// and this leaves room to join views.
pub const MAX_COLUMNS: usize = 500;
const MAX_MEMBER_BYTES: usize = 1_024;
const MAX_SPELLINGS: usize = 4;

/// The type of a value or of a column. Its names are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    /// Only `null` has been seen. The column is text until there is another value.
    #[default]
    Unknown,
    Boolean,
    /// A number that is written as a signed 64-bit integer.
    Integer,
    Number,
    /// A string. A column of this type shows any other value as its JSON text.
    Text,
    /// An object or an array. A column of this type can show any value.
    Json,
}

impl Type {
    /// Returns the type of the value with this JSON text.
    pub fn of(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'n') => Self::Unknown,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'"') => Self::Text,
            Some(b'{' | b'[') => Self::Json,
            _ if json != "-0" && json.parse::<i64>().is_ok() => Self::Integer,
            _ => Self::Number,
        }
    }

    /// Returns the one of two types that includes the other, or `None` if they are unrelated.
    pub fn union(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Unknown, only) | (only, Self::Unknown) => Some(only),
            (Self::Integer, Self::Number) | (Self::Number, Self::Integer) => Some(Self::Number),
            _ => (self == other).then_some(self),
        }
    }

    /// Returns the narrowest type of column that shows the values of both types.
    pub fn widen(self, other: Self) -> Self {
        self.union(other).unwrap_or(Self::Text)
    }
}

/// Returns whether a member of this name can have a column.
pub fn is_usable_name(member: &str) -> bool {
    (1..=MAX_MEMBER_BYTES).contains(&member.len())
}

/// What has been seen of one member.
#[derive(Default)]
pub struct Member {
    pub value_type: Type,
    /// The member's name as JSON texts, in each way that the objects escape it.
    pub spellings: BTreeSet<String>,
}

/// Adds a spelling unless there are too many, and returns whether it is new.
pub fn add_spelling(spellings: &mut BTreeSet<String>, spelling: &str) -> bool {
    !spellings.contains(spelling)
        && spellings.len() < MAX_SPELLINGS
        && spellings.insert(spelling.into())
}

#[derive(Default)]
pub struct Profile {
    /// The members, in the order in which they first appeared.
    pub members: IndexMap<String, Member>,
    /// Whether a member has been left out, because of its name or their number.
    pub is_incomplete: bool,
}

impl Profile {
    /// Adds an object's members, and returns whether that has changed the profile.
    pub fn observe(&mut self, object: &str) -> bool {
        // A row that is not a JSON object fails the mirror's next checkpoint, so it is ignored here.
        serde_json::Deserializer::from_str(object).deserialize_map(self).unwrap_or(false)
    }

    fn observe_member(&mut self, spelling: &str, value_type: Type) -> serde_json::Result<bool> {
        let name: Cow<str> = match spelling.contains('\\') {
            true => serde_json::from_str::<String>(spelling)?.into(),
            false => spelling[1..spelling.len() - 1].into(),
        };
        let has_room = self.members.len() < MAX_COLUMNS;
        let member = match self.members.get_mut(&*name) {
            Some(member) => member,
            None if has_room && is_usable_name(&name) => {
                self.members.entry(name.into()).or_default()
            }
            None => return Ok(!std::mem::replace(&mut self.is_incomplete, true)),
        };
        let old_type = member.value_type;
        member.value_type = old_type.widen(value_type);
        Ok(add_spelling(&mut member.spellings, spelling) || member.value_type != old_type)
    }
}

impl<'de> Visitor<'de> for &mut Profile {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<bool, A::Error> {
        let mut has_changed = false;
        while let Some((name, value)) = object.next_entry::<&RawValue, &RawValue>()? {
            let observed = self.observe_member(name.get(), Type::of(value.get()));
            has_changed |= observed.map_err(serde::de::Error::custom)?;
        }
        Ok(has_changed)
    }
}
