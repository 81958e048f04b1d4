//! The lines of a feed.
//!
//! A change is rendered once, without its cursor, when it is decided. The log and the view keep
//! those bytes, so serving a line is a copy.

use std::{fmt, io::Write};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Change, CollectionName, Cursor, Feed, Origin, Tally, Version, json, limits};

/// How rendered changes begin. Both are equally long.
const UPSERT: &[u8] = br#"{"operation":"upsert","#;
const DELETE: &[u8] = br#"{"operation":"delete","#;

pub fn is_change(rendered: &[u8]) -> bool {
    rendered.starts_with(UPSERT) || is_delete(rendered)
}

pub fn is_delete(rendered: &[u8]) -> bool {
    rendered.starts_with(DELETE)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Checkpoint {
    Feed(Tally),
    Account(Vec<(CollectionName, Tally)>),
}

/// Its members in a line.
impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Feed(Tally { count, checksum }) => {
                write!(f, r#""count":{count},"checksum":"{checksum}""#)
            }
            Self::Account(feeds) => {
                f.write_str(r#""feeds":["#)?;
                for (index, (name, tally)) in feeds.iter().enumerate() {
                    let comma = if index == 0 { "" } else { "," };
                    write!(f, r#"{comma}{{"collection":"{name}",{}}}"#, Self::Feed(*tally))?;
                }
                f.write_str("]")
            }
        }
    }
}

/// Renders a change as a JSON object that lacks only the cursor. `time` is in RFC 3339.
pub fn render(change: &Change, sequence: u64, time: &str, origin: Option<Origin>) -> String {
    let object = change.object.as_ref().map(|object| object.text.as_str());
    let id = json::quote(&change.id);
    let mut line = String::with_capacity(160 + id.len() + object.map_or(0, str::len));
    line.extend([r#"{"operation":""#, change.operation(), r#"","object_id":"#]);
    line.push_str(&json::escape_line_separators(&id));
    line.extend([r#","sequence":"#, itoa::Buffer::new().format(sequence)]);
    line.extend([r#","time":""#, time, "\""]);
    if let Some(version) = &change.version {
        line.extend([r#","version":"#, &json::quote(&version.spelling)]);
    }
    match origin {
        Some(Origin::Backfill) => line.push_str(r#","origin":"backfill""#),
        Some(Origin::Repair) => line.push_str(r#","origin":"repair""#),
        None => {}
    }
    if let Some(meta) = &change.meta {
        line.extend([r#","meta":"#, meta]);
    }
    if let Some(object) = object {
        line.extend([r#","object":"#, object]);
    }
    line.push('}');
    line
}

/// How lines are set apart in a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Ndjson,
    ServerSentEvents,
}

impl Framing {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Ndjson => "application/x-ndjson",
            Self::ServerSentEvents => "text/event-stream",
        }
    }

    /// Appends the line of a change that [`render`] made. An account's lines name their collection.
    pub fn write_change(
        self,
        out: &mut Vec<u8>,
        cursor: &Cursor,
        collection: Option<&str>,
        rendered: &[u8],
    ) {
        let (operation, rest) = rendered.split_at(DELETE.len());
        self.begin_line(out, cursor);
        out.extend_from_slice(&operation[1..]);
        if let Some(name) = collection {
            [r#""collection":""#, name, r#"","#]
                .iter()
                .for_each(|part| out.extend_from_slice(part.as_bytes()));
        }
        out.extend_from_slice(rest);
        self.end_line(out);
    }

    pub fn write_checkpoint(self, out: &mut Vec<u8>, cursor: &Cursor, checkpoint: &Checkpoint) {
        self.begin_line(out, cursor);
        write!(out, r#""operation":"checkpoint",{checkpoint}}}"#)
            .expect("writing to memory cannot fail");
        self.end_line(out);
    }

    fn begin_line(self, out: &mut Vec<u8>, cursor: &Cursor) {
        if self == Self::ServerSentEvents {
            out.extend_from_slice(b"id: ");
            cursor.write_to(out);
            out.extend_from_slice(b"\ndata: ");
        }
        out.extend_from_slice(br#"{"cursor":""#);
        cursor.write_to(out);
        out.extend_from_slice(br#"","#);
    }

    fn end_line(self, out: &mut Vec<u8>) {
        out.extend_from_slice(match self {
            Self::Ndjson => b"\n",
            Self::ServerSentEvents => b"\n\n",
        });
    }
}

/// A line that [`render`] made, read back.
#[derive(Deserialize)]
pub struct Rendered<'a> {
    pub object_id: String,
    version: Option<String>,
    #[serde(borrow)]
    meta: Option<&'a RawValue>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

impl<'a> Rendered<'a> {
    pub fn read(line: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(line)
    }

    /// Appends a line for `/ingest` that stores the same again.
    pub fn write_as_change(
        &self,
        out: &mut Vec<u8>,
        feed: &Feed,
        version: Option<Version>,
        revision: u32,
    ) {
        let [tenant, id] = [&*feed.tenant, &self.object_id].map(json::quote);
        let mut change = format!(
            r#"{{"tenant":{tenant},"collection":"{}","object_id":{id},"revision":{revision}"#,
            feed.collection
        );
        let version = version.map(|version| match version {
            Version::Integer(number) => number.to_string(),
            Version::Time(nanos) => {
                json::quote(&self.version.clone().unwrap_or_else(|| spell_time(nanos))).to_string()
            }
        });
        let meta = self.meta.map(|meta| within(limits::META_BYTES, meta.get()));
        let object = self.object.map(|object| within(limits::OBJECT_BYTES, object.get()));
        let operation = object.is_none().then(|| r#""delete""#.to_owned());
        for (name, value) in
            [("version", version), ("meta", meta), ("object", object), ("operation", operation)]
        {
            change.extend(value.iter().flat_map(|value| [",\"", name, "\":", value]));
        }
        out.extend_from_slice(change.as_bytes());
        out.extend_from_slice(b"}\n");
    }
}

fn spell_time(nanos: i128) -> String {
    let (seconds, rest) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    chrono::DateTime::from_timestamp(seconds as i64, rest as u32).unwrap_or_default().to_rfc3339()
}

/// Escaping the line separators may have taken the text past the limit that it came within.
fn within(limit: usize, json: &str) -> String {
    if json.len() <= limit {
        return json.into();
    }
    let unescape = |part: &str| {
        part.replace(r"\u0085", "\u{85}")
            .replace(r"\u2028", "\u{2028}")
            .replace(r"\u2029", "\u{2029}")
    };
    json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\")
}
