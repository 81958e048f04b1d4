//! The records of the consumers topic, which is compacted. This is a stored format.
//!
//! A key has four parts, separated by zero bytes: the tenant, the key id, the [`Kind`] and the collection.
//! So a reader's records are adjacent in the index. A position and a verdict have separate records, so that
//! a gateway that saves one cannot overwrite another gateway's update of the other.
//!
//! The first release never reads this topic, so the records have version 1 and are written at every level.

use std::collections::BTreeMap;

use scrollgate_control::{CollectionScope, Grant, ProjectionName};
use scrollgate_log::{
    Record,
    format::{Incarnation, json_record},
};
use scrollgate_protocol::{ACCOUNT, CollectionName, Cursor, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

/// One credential of one tenant.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Reader {
    pub tenant: Tenant,
    /// A key's id, or a name from [`Access::consumer_id`](crate::access::Access::consumer_id).
    pub key_id: String,
}

impl Reader {
    /// Returns the text with which the keys of the reader's records start.
    pub fn key_prefix(&self) -> String {
        format!("{}\0{}\0", self.tenant, self.key_id)
    }

    /// Returns whether the credential is a JWT or a forward credential.
    pub fn is_external(&self) -> bool {
        matches!(self.without_name(), "jwt" | "forward")
    }

    /// Returns whether the key id has a name that the provider chose, as in `jwt:warehouse`.
    pub fn has_name(&self) -> bool {
        self.is_external() && self.key_id.contains(':')
    }

    /// Returns the key id up to its first colon.
    pub fn without_name(&self) -> &str {
        self.key_id.split_once(':').map_or(&self.key_id, |(kind, _)| kind)
    }
}

/// Which variant of [`State`] a record has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Position,
    Verdict,
    Erasure,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Position, Self::Verdict, Self::Erasure];

    fn name(self) -> &'static str {
        match self {
            Self::Position => "position",
            Self::Verdict => "verdict",
            Self::Erasure => "erasure",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RecordKey {
    pub reader: Reader,
    pub kind: Kind,
    /// `None` stands for the whole account, so that a poll of many collections updates only one record.
    pub collection: Option<CollectionName>,
}

impl RecordKey {
    /// Returns the key of a tenant's erasure, whose key id is empty.
    pub fn erasure(tenant: &Tenant) -> Self {
        let reader = Reader { tenant: tenant.clone(), key_id: String::new() };
        Self { reader, kind: Kind::Erasure, collection: None }
    }

    pub fn encode(&self) -> String {
        let collection = self.collection.as_deref().unwrap_or(ACCOUNT);
        format!("{}{}\0{collection}", self.reader.key_prefix(), self.kind.name())
    }

    /// Returns `None` if [`Self::encode`] cannot have produced the key.
    pub fn decode(key: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(key).ok()?.splitn(4, '\0');
        let reader = Reader { tenant: parts.next()?.parse().ok()?, key_id: parts.next()?.into() };
        let kind = parts.next()?;
        let kind = Kind::ALL.into_iter().find(|known| known.name() == kind)?;
        let collection = match parts.next()? {
            ACCOUNT => None,
            name => Some(name.parse().ok()?),
        };
        Some(Self { reader, kind, collection })
    }

    /// Encodes a record with this key, or a tombstone for `None`.
    pub fn to_record(&self, value: Option<&ConsumerRecord>) -> Record {
        match value {
            Some(value) => json_record(self.encode(), value),
            None => Record::tombstone(self.encode()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ConsumerRecord {
    /// When the gateway saw the read, the report or the erasure.
    pub time: Timestamp,
    pub state: State,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Position(Position),
    Verdict(Verdict),
    /// The tenant was erased, which makes all of its records up to this time obsolete.
    Erased,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// `None` if the gateway refused the cursor because it had expired.
    #[serde(with = "cursor_text")]
    pub cursor: Option<Cursor>,
    /// The collection's incarnation. An account has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<Incarnation>,
    /// What a JWT or a forward credential may read. A key's scope is in the control topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
    /// Where the cursor is in each feed that has had a change.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub marks: BTreeMap<CollectionName, Mark>,
}

impl Position {
    /// Returns whether the two differ at most in their marks, which are derived from the other fields.
    pub fn is_same_place(&self, other: &Self) -> bool {
        (self.cursor, self.incarnation, &self.scope)
            == (other.cursor, other.incarnation, &other.scope)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub collections: CollectionScope,
    pub projection: Option<ProjectionName>,
}

impl Scope {
    pub fn of(grant: &Grant) -> Self {
        Self { collections: grant.collections.clone(), projection: grant.projection.clone() }
    }

    pub fn to_grant(&self, tenant: &Tenant) -> Grant {
        let Self { collections, projection } = self.clone();
        Grant { collections, projection, ..Grant::unlimited(tenant.clone()) }
    }
}

/// What the view knew about a position in one feed. It is saved because the view drops superseded
/// changes, after which a consumer that has stopped would seem less far behind than it is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The mark holds only while the feed has this incarnation, and has not been emptied again.
    pub incarnation: Incarnation,
    pub emptied_at: u64,
    /// The `sequence` of the last change before the position.
    pub sequence: u64,
    /// The time of the first change after the position, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub behind_since: Option<Timestamp>,
}

/// The result of comparing a consumer's report with its feed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The incarnation of the feed, which is a projection's if the consumer reads one.
    pub incarnation: Incarnation,
    pub is_correct: bool,
}

mod cursor_text {
    use scrollgate_protocol::Cursor;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(cursor: &Option<Cursor>, to: S) -> Result<S::Ok, S::Error> {
        cursor.map(|cursor| cursor.to_string()).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Cursor>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        text.map(|text| text.parse().map_err(D::Error::custom)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_log::format::from_json_record;

    use super::*;

    #[test]
    fn stored_format_of_consumer_records() {
        let tenant: Tenant = "acme".parse().unwrap();
        let users: CollectionName = "users".parse().unwrap();
        let key = |key_id: &str, kind, collection: Option<&CollectionName>| RecordKey {
            reader: Reader { tenant: tenant.clone(), key_id: key_id.into() },
            kind,
            collection: collection.cloned(),
        };
        let behind_since = Some(Timestamp(500));
        let mark = Mark { incarnation: 1, emptied_at: 0, sequence: 7, behind_since };
        let in_account = Position {
            cursor: Some("1F000000010000000200000000003".parse().unwrap()),
            incarnation: None,
            scope: Some(Scope {
                collections: Some([users.clone()].into()),
                projection: "basic".parse().ok(),
            }),
            marks: [(users.clone(), mark)].into(),
        };
        let expired =
            Position { cursor: None, incarnation: Some(1), scope: None, marks: [].into() };
        let verdict = Verdict { incarnation: 1, is_correct: false };
        let stored = [
            (key("jwt:a", Kind::Position, None), State::Position(in_account)),
            (key("key_1", Kind::Position, Some(&users)), State::Position(expired)),
            (key("key_1", Kind::Verdict, Some(&users)), State::Verdict(verdict)),
            (RecordKey::erasure(&tenant), State::Erased),
        ]
        .map(|(key, state)| {
            let value = ConsumerRecord { time: Timestamp(1000), state };
            let record = key.to_record(Some(&value));
            assert_eq!(RecordKey::decode(&record.key), Some(key));
            assert_eq!(from_json_record::<ConsumerRecord>(&record).unwrap(), value);
            let json = String::from_utf8(record.value.unwrap().into()).unwrap();
            format!("{:?} {:?} {json}", record.key, record.header)
        });
        insta::assert_snapshot!(stored.join("\n"), @r#"
        b"acme\0jwt:a\0position\0_all" b"\x01" {"time":"1970-01-01T00:00:01.000Z","state":{"position":{"cursor":"1F000000010000000200000000003","scope":{"collections":["users"],"projection":"basic"},"marks":{"users":{"incarnation":1,"emptied_at":0,"sequence":7,"behind_since":"1970-01-01T00:00:00.500Z"}}}}}
        b"acme\0key_1\0position\0users" b"\x01" {"time":"1970-01-01T00:00:01.000Z","state":{"position":{"cursor":null,"incarnation":1}}}
        b"acme\0key_1\0verdict\0users" b"\x01" {"time":"1970-01-01T00:00:01.000Z","state":{"verdict":{"incarnation":1,"is_correct":false}}}
        b"acme\0\0erasure\0_all" b"\x01" {"time":"1970-01-01T00:00:01.000Z","state":"erased"}
        "#);
    }
}
