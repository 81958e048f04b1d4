//! Formatting of the lines in a feed response: changes and checkpoints.
//!
//! When a writer applies a change, it calls [`render`] once to format the change as JSON without a
//! cursor. The log and the view store those bytes. To serve the change, [`Framing::write_change`]
//! only has to insert the cursor and copy the bytes.

use std::fmt;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Change, CollectionName, Cursor, Feed, Origin, Tally, Version, json, limits};

// Every rendered change starts with one of these prefixes. `Framing::write_change` relies on their
// having the same length.
const UPSERT_PREFIX: &[u8] = br#"{"operation":"upsert","#;
const DELETE_PREFIX: &[u8] = br#"{"operation":"delete","#;

/// Returns whether the bytes start like an upsert or a delete that [`render`] produced.
pub fn is_change(rendered: &[u8]) -> bool {
    rendered.starts_with(UPSERT_PREFIX) || is_delete(rendered)
}

/// Returns whether a rendered change is a delete.
#[inline]
pub fn is_delete(rendered: &[u8]) -> bool {
    rendered.starts_with(DELETE_PREFIX)
}

/// The content of a checkpoint line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Checkpoint {
    /// The count and checksum of a single feed.
    Feed(Tally),
    /// The count and checksum of each collection in an account.
    Account(Vec<(CollectionName, Tally)>),
}

impl Checkpoint {
    /// Appends the checkpoint's JSON fields, without the enclosing braces. It avoids `write!`, which
    /// would be a large part of the cost of polling an account with many collections.
    fn write_fields(&self, out: &mut Vec<u8>) {
        match self {
            Self::Feed(tally) => write_tally(out, tally),
            Self::Account(feeds) => {
                out.extend_from_slice(br#""feeds":["#);
                for (index, (name, tally)) in feeds.iter().enumerate() {
                    if index > 0 {
                        out.push(b',');
                    }
                    out.extend_from_slice(br#"{"collection":""#);
                    out.extend_from_slice(name.as_bytes());
                    out.extend_from_slice(br#"","#);
                    write_tally(out, tally);
                    out.push(b'}');
                }
                out.push(b']');
            }
        }
    }
}

fn write_tally(out: &mut Vec<u8>, Tally { count, checksum }: &Tally) {
    let hex_digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    let hex = checksum.0.to_be_bytes().map(|byte| [hex_digit(byte >> 4), hex_digit(byte & 15)]);
    out.extend_from_slice(br#""count":"#);
    out.extend_from_slice(itoa::Buffer::new().format(*count).as_bytes());
    out.extend_from_slice(br#","checksum":""#);
    out.extend_from_slice(hex.as_flattened());
    out.push(b'"');
}

/// Formats the checkpoint's JSON fields, without the enclosing braces.
impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = Vec::new();
        self.write_fields(&mut fields);
        f.write_str(&String::from_utf8_lossy(&fields))
    }
}

/// What a line says about the erasure of its object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErasureMark {
    /// `"erase":true`: this delete erases the object.
    Erases,
    /// `"previously_erased":true`: an earlier change erased the object. A reader may have missed
    /// that change, because this one supersedes it.
    PreviouslyErased,
}

/// Formats a change as the JSON object that readers receive, but without the `cursor` field.
///
/// `sequence` is the change's number within its feed. `time` must be in RFC 3339 format.
pub fn render(change: &Change, sequence: u64, time: &str, origin: Option<Origin>) -> String {
    render_marked(change, sequence, time, origin, None)
}

/// Does the same as [`render`] for an object that may have been erased.
pub fn render_marked(
    change: &Change,
    sequence: u64,
    time: &str,
    origin: Option<Origin>,
    mark: Option<ErasureMark>,
) -> String {
    let object = change.object.as_ref().map(|object| object.text.as_str());
    let id = json::escape(&change.id);
    // 160 bytes is an estimate for the field names and the short values.
    let mut line = String::with_capacity(160 + id.len() + object.map_or(0, str::len));
    line.extend([r#"{"operation":""#, change.operation(), r#"","object_id":""#]);
    line.push_str(&json::escape_line_separators(&id));
    line.extend([r#"","sequence":"#, itoa::Buffer::new().format(sequence)]);
    line.extend([r#","time":""#, time, "\""]);
    if let Some(version) = &change.version {
        line.extend([r#","version":""#, &json::escape(&version.spelling), "\""]);
    }
    match origin {
        Some(Origin::Backfill) => line.push_str(r#","origin":"backfill""#),
        Some(Origin::Repair) => line.push_str(r#","origin":"repair""#),
        None => {}
    }
    match mark {
        Some(ErasureMark::Erases) => line.push_str(r#","erase":true"#),
        Some(ErasureMark::PreviouslyErased) => line.push_str(r#","previously_erased":true"#),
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

/// Returns the `sequence` of a change that [`render`] formatted.
pub fn sequence_of(rendered: &[u8]) -> Option<u64> {
    const FIELD: &[u8] = br#","sequence":"#;
    // Only the id comes before the field, and every quotation mark within the id is escaped.
    let start = rendered.windows(FIELD.len()).position(|text| text == FIELD)? + FIELD.len();
    let digits = rendered[start..].split(|&byte| byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// How lines are delimited in a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// Newline-delimited JSON.
    Ndjson,
    /// One event per line. The event's `id` is the cursor, and its `data` is the line.
    ServerSentEvents,
}

impl Framing {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Ndjson => "application/x-ndjson",
            Self::ServerSentEvents => "text/event-stream",
        }
    }

    /// Appends the line for a change that [`render`] formatted, inserting the cursor.
    ///
    /// Pass `collection` when serving an account, whose lines also have a `collection` field.
    #[inline]
    pub fn write_change(
        self,
        out: &mut Vec<u8>,
        cursor: &Cursor,
        collection: Option<&str>,
        rendered: &[u8],
    ) {
        let (operation, rest) = rendered.split_at(DELETE_PREFIX.len());
        self.begin_line(out, cursor);
        // Skip the opening brace, which `begin_line` has already written.
        out.extend_from_slice(&operation[1..]);
        if let Some(name) = collection {
            out.extend_from_slice(br#""collection":""#);
            out.extend_from_slice(name.as_bytes());
            out.extend_from_slice(br#"","#);
        }
        out.extend_from_slice(rest);
        self.end_line(out);
    }

    /// Appends a checkpoint line.
    pub fn write_checkpoint(self, out: &mut Vec<u8>, cursor: &Cursor, checkpoint: &Checkpoint) {
        self.begin_line(out, cursor);
        out.extend_from_slice(br#""operation":"checkpoint","#);
        checkpoint.write_fields(out);
        out.push(b'}');
        self.end_line(out);
    }

    /// Appends the start of a line, up to and including the comma after the `cursor` field.
    #[inline]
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

    #[inline]
    fn end_line(self, out: &mut Vec<u8>) {
        match self {
            Self::Ndjson => out.push(b'\n'),
            Self::ServerSentEvents => out.extend_from_slice(b"\n\n"),
        }
    }
}

/// The parsed fields of a change that [`render`] formatted. An export uses them to convert stored
/// lines back into changes.
#[derive(Deserialize)]
pub struct Rendered<'a> {
    pub object_id: String,
    version: Option<String>,
    #[serde(default)]
    erase: bool,
    #[serde(borrow)]
    meta: Option<&'a RawValue>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

impl<'a> Rendered<'a> {
    /// Parses the output of [`render`].
    pub fn read(line: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(line)
    }

    /// Returns the object's JSON text, or `None` for a delete.
    pub fn object(&self) -> Option<&'a str> {
        self.object.map(RawValue::get)
    }

    /// Returns the JSON text of `meta`, if the change has one.
    pub fn meta(&self) -> Option<&'a str> {
        self.meta.map(RawValue::get)
    }

    /// Appends the change in the format that `/ingest` accepts, so that importing it recreates the
    /// same stored state.
    ///
    /// The caller supplies the stored `version` and `revision`, because a rendered change shows
    /// neither its revision nor a version that it inherited from an earlier change.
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
                json::quote(&self.version.clone().unwrap_or_else(|| format_time(nanos))).to_string()
            }
        });
        let meta = self.meta.map(|meta| unescape_if_over_limit(limits::META_BYTES, meta.get()));
        let object =
            self.object.map(|object| unescape_if_over_limit(limits::OBJECT_BYTES, object.get()));
        let operation = object.is_none().then(|| r#""delete""#.to_owned());
        for (name, value) in
            [("version", version), ("meta", meta), ("object", object), ("operation", operation)]
        {
            if let Some(value) = value {
                change.extend([",\"", name, "\":", &value]);
            }
        }
        if self.erase {
            change.push_str(r#","erase":true"#);
        }
        out.extend_from_slice(change.as_bytes());
        out.extend_from_slice(b"}\n");
    }
}

/// Formats nanoseconds since 1970 in RFC 3339.
fn format_time(nanos: i128) -> String {
    let (seconds, rest) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    chrono::DateTime::from_timestamp(seconds as i64, rest as u32).unwrap_or_default().to_rfc3339()
}

/// Returns `json` in a form that passes the size check of `/ingest` again.
///
/// The provider's text was within `limit`, but [`json::escape_line_separators`] may have made it
/// longer. If the text exceeds the limit, this function reverses that escaping.
fn unescape_if_over_limit(limit: usize, json: &str) -> String {
    if json.len() <= limit { json.into() } else { json::unescape_line_separators(json).into() }
}
