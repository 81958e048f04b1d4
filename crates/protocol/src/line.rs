//! The lines of a feed.
//!
//! A change is rendered once, without its cursor, when it is decided. The log and the view keep
//! those bytes, so serving a line is a copy.

use std::io::Write;

use crate::{Change, Cursor, Origin, Tally, json};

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

    /// Appends the line of a change that [`render`] made.
    pub fn write_change(self, out: &mut Vec<u8>, cursor: &Cursor, rendered: &[u8]) {
        self.begin_line(out, cursor);
        out.extend_from_slice(rendered.strip_prefix(b"{").unwrap_or(rendered));
        self.end_line(out);
    }

    pub fn write_checkpoint(self, out: &mut Vec<u8>, cursor: &Cursor, tally: Tally) {
        let Tally { count, checksum } = tally;
        self.begin_line(out, cursor);
        write!(out, r#""operation":"checkpoint","count":{count},"checksum":"{checksum}"}}"#)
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

/// The `object_id` of a line that [`render`] made. It does not read the rest.
pub fn object_id(rendered: &[u8]) -> Option<String> {
    const MEMBER: &[u8] = br#""object_id":"#;
    let value = &rendered[memchr::memmem::find(rendered, MEMBER)? + MEMBER.len()..];
    serde_json::Deserializer::from_slice(value).into_iter().next()?.ok()
}
