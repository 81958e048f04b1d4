//! Version 3 of the export format, which keeps cursors valid. It needs format level 2.
//!
//! A file has one JSON object on each line, in this order:
//!
//! 1. a `start` line
//! 2. possibly a `reset_sources` line, and `record` lines with the progress of sources, the consumers and the events
//! 3. groups of a `feed` line, some of that feed's changes, and possibly a `checkpoint` line
//! 4. `record` lines, with the collections, keys and hint endpoints, and the exported lanes
//! 5. an `end` line
//!
//! These names are the values of the `kind` field. A change has no `kind`. A feed can have several
//! groups, whose changes are in order.

use scrollgate_log::{
    Offset,
    format::{
        ContentHashes, Coverage, Erasure, ExportId, ImportedChange, Incarnation, ObjectState,
    },
};
use scrollgate_protocol::{
    CollectionName, Digest, Epoch, Tenant, Timestamp, Version,
    limits::MIB,
    line::{self, Rendered},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::JsonLine;

pub const FORMAT: u32 = 3;
/// No valid line is longer than this.
pub const MAX_LINE_BYTES: usize = 8 * MIB;

/// Any line other than a change. It does not implement `Debug`, because a record can hold a secret.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Line {
    Start(Start),
    /// Deletes the progress of sources that earlier files have brought. This file has all of it again.
    ResetSources,
    /// A record of a topic that does not hold feeds. One without a value is a tombstone.
    Record {
        topic: RecordTopic,
        key: String,
        value: Option<String>,
    },
    Feed(FeedHeader),
    /// What the feed of the last `feed` line must add up to at this point.
    Checkpoint {
        sequence: u64,
        count: u64,
        checksum: String,
    },
    End(End),
    /// Replaces the `end` line if the export failed after it had begun.
    Failure {
        detail: String,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Start {
    pub format: u32,
    pub time: Timestamp,
    pub id: ExportId,
    /// Set if the file has only the changes since another export.
    pub since: Option<ExportId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordTopic {
    Control,
    State,
    Consumers,
    Events,
}

/// Names the feed that the following lines belong to.
#[derive(Clone, Serialize, Deserialize)]
pub struct FeedHeader {
    pub tenant: Tenant,
    pub collection: CollectionName,
    pub incarnation: Incarnation,
    pub epoch: Epoch,
    pub emptied_at: u64,
    pub purged_to: u64,
    pub loading: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    /// The projections that every lane maintains. One has a `fill` if any lane was still filling it.
    pub projections: Vec<Coverage>,
    pub next: ResumePoint,
    /// The hash of all earlier lines, in hexadecimal.
    pub sha256: String,
}

/// How far an export has read, so that the next one can continue from there.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ResumePoint {
    pub id: ExportId,
    /// When the export began.
    pub time: Timestamp,
    pub lanes: Vec<LanePoint>,
    /// These have an offset for each of the topic's partitions.
    pub control: Vec<Offset>,
    pub state: Vec<Offset>,
    pub consumers: Vec<Offset>,
    pub events: Vec<Offset>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LanePoint {
    /// The export has the lane's changes up to this lane sequence.
    pub position: u64,
    /// A hash of everything that the meaning of `position` depends on.
    pub identity: u64,
}

impl JsonLine for Line {
    const CHANGE_PREFIX: &'static [u8] = br#"{"position":"#;
}

/// The hashes of the object are left out. An import computes them, and so verifies the object.
#[derive(Serialize, Deserialize)]
struct ChangeLine<'a> {
    position: u64,
    time: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    version: Option<StoredVersion>,
    revision: u32,
    /// The fields of an [`Erasure`], in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    erasure: Option<(u64, Option<StoredVersion>, u64)>,
    #[serde(borrow)]
    line: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredVersion {
    Integer(u64),
    Nanoseconds(i128),
}

impl From<Version> for StoredVersion {
    fn from(version: Version) -> Self {
        match version {
            Version::Integer(number) => Self::Integer(number),
            Version::Time(nanos) => Self::Nanoseconds(nanos),
        }
    }
}

impl From<StoredVersion> for Version {
    fn from(version: StoredVersion) -> Self {
        match version {
            StoredVersion::Integer(number) => Self::Integer(number),
            StoredVersion::Nanoseconds(nanos) => Self::Time(nanos),
        }
    }
}

/// Appends a change and a newline to `out`. `line` is its stored line, and `state` is that of its id.
pub fn write_change(
    out: &mut Vec<u8>,
    (position, time): (u64, Timestamp),
    state: &ObjectState,
    line: &[u8],
) -> serde_json::Result<()> {
    let change = ChangeLine {
        position,
        time,
        version: state.version.map(Into::into),
        revision: state.revision,
        erasure: state
            .erasure
            .map(|it| (it.lane_sequence, it.version.map(Into::into), it.meta_hash)),
        line: serde_json::from_slice(line)?,
    };
    serde_json::to_writer(&mut *out, &change)?;
    out.push(b'\n');
    Ok(())
}

/// Reverses [`write_change`]. Returns `None` if the text is not a valid change.
pub fn read_change(text: &[u8]) -> Option<ImportedChange> {
    let ChangeLine { position, time, version, revision, erasure, line } =
        serde_json::from_slice(text).ok()?;
    let line = line.get().as_bytes();
    let rendered = Rendered::read(line).ok()?;
    if !line::is_change(line) || line::is_delete(line) != rendered.object().is_none() {
        return None;
    }
    let content = match rendered.object() {
        Some(object) => Some(ContentHashes {
            digest: Digest::of_text(&rendered.object_id, object).ok()?,
            fingerprint: Digest::of(&[object.as_bytes()]),
        }),
        None => None,
    };
    Some(ImportedChange {
        id: rendered.object_id.parse().ok()?,
        position,
        sequence: line::sequence_of(line)?,
        time,
        state: ObjectState { content, version: version.map(Into::into), revision, erasure: None },
        erasure: erasure.map(|(lane_sequence, version, meta_hash)| Erasure {
            lane_sequence,
            version: version.map(Into::into),
            meta_hash,
        }),
        line: line.to_vec().into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_format() {
        let erasure =
            Erasure { lane_sequence: 7, version: Some(Version::Integer(1)), meta_hash: 0 };
        let version = Some(Version::Time(1 << 70));
        let state = ObjectState { content: None, version, revision: 2, erasure: Some(erasure) };
        let stored = br#"{"operation":"delete","object_id":"a","sequence":3,"time":"T"}"#;
        let mut out = Vec::new();
        write_change(&mut out, (9, Timestamp(0)), &state, stored).unwrap();
        let change = read_change(&out).unwrap();
        assert_eq!(ObjectState { erasure: change.erasure, ..change.state }, state);
        assert_eq!((change.position, change.sequence, &change.line[..]), (9, 3, &stored[..]));

        let lanes = vec![LanePoint { position: 9, identity: 4 }];
        for line in [
            Line::Start(Start { format: FORMAT, time: Timestamp(0), id: 2, since: Some(1) }),
            Line::ResetSources,
            Line::Record { topic: RecordTopic::State, key: "k".into(), value: Some("1".into()) },
            Line::Feed(FeedHeader {
                tenant: "acme".parse().unwrap(),
                collection: "users".parse().unwrap(),
                incarnation: 1,
                epoch: Epoch::START,
                emptied_at: 5,
                purged_to: 6,
                loading: false,
            }),
            Line::Checkpoint { sequence: 3, count: 0, checksum: "00".into() },
            Line::End(End {
                projections: Vec::new(),
                next: ResumePoint { id: 2, lanes, control: vec![8], ..ResumePoint::default() },
                sha256: "ab".into(),
            }),
        ] {
            let start = out.len();
            line.write_to(&mut out);
            assert!(Line::read(&out[start..]).unwrap().is_some());
        }
        insta::assert_snapshot!(String::from_utf8(out).unwrap().trim_end(), @r#"
        {"position":9,"time":"1970-01-01T00:00:00.000Z","version":{"nanoseconds":1180591620717411303424},"revision":2,"erasure":[7,{"integer":1},0],"line":{"operation":"delete","object_id":"a","sequence":3,"time":"T"}}
        {"kind":"start","format":3,"time":"1970-01-01T00:00:00.000Z","id":2,"since":1}
        {"kind":"reset_sources"}
        {"kind":"record","topic":"state","key":"k","value":"1"}
        {"kind":"feed","tenant":"acme","collection":"users","incarnation":1,"epoch":0,"emptied_at":5,"purged_to":6,"loading":false}
        {"kind":"checkpoint","sequence":3,"count":0,"checksum":"00"}
        {"kind":"end","projections":[],"next":{"id":2,"time":"1970-01-01T00:00:00.000Z","lanes":[{"position":9,"identity":4}],"control":[8],"state":[],"consumers":[],"events":[]},"sha256":"ab"}
        "#);
    }
}
