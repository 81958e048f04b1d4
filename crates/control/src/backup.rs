//! The file formats of an export. Exports are kept as backups, so every version must remain readable.
//! [`with_cursors`] is version 3, and this module has versions 1 and 2, which do not keep cursors.
//!
//! Such an export has one JSON object on each line, in this order:
//!
//! 1. a `start` line
//! 2. a `collection` line for each collection
//! 3. for each feed, its changes and then a `feed` line
//! 4. a `key` line for each key, and a `partner_key` line for each partner key
//! 5. an `endpoint` line for each hint endpoint
//! 6. an `end` line
//!
//! These names are the values of the `kind` field. A change has no `kind`, and is in the format that
//! `/ingest` accepts.

pub mod with_cursors;

use std::sync::Arc;

use scrollgate_protocol::{CollectionName, Feed, Tally, Tenant, Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{ActiveKey, Catalog, Collection, Endpoint, Key, PartnerKey};

/// The latest version without cursors. The `start` line states the version that a file needs.
pub const FORMAT: u32 = 2;

/// The lines of one version of the format, other than its changes.
pub trait JsonLine: Serialize + DeserializeOwned {
    /// How a change starts in that version.
    const CHANGE_PREFIX: &'static [u8];

    /// Parses a line. Returns `None` for a change.
    fn read(line: &[u8]) -> serde_json::Result<Option<Self>> {
        if line.starts_with(Self::CHANGE_PREFIX) {
            Ok(None)
        } else {
            serde_json::from_slice(line).map(Some)
        }
    }

    /// Appends the line and a newline to `out`.
    fn write_to(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("stored types have only string keys");
        out.push(b'\n');
    }
}

/// Any line of an export other than a change.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ExportLine {
    Start {
        format: u32,
        time: Timestamp,
    },
    Collection(Collection),
    /// Follows a feed's changes, and has the count and checksum that they must add up to.
    Feed {
        tenant: Tenant,
        collection: CollectionName,
        count: u64,
        checksum: String,
        loading: bool,
    },
    Key(Key),
    PartnerKey(PartnerKey),
    Endpoint(Endpoint),
    /// Shows that the export is complete.
    End,
    /// Replaces the `end` line if the export failed after it had begun.
    Failure {
        detail: String,
    },
}

impl ExportLine {
    /// Returns the first line. The first release ignores fields that it does not know, so an export with a
    /// restriction that it would drop gets version 2, which it refuses.
    pub fn start(collections: &Catalog, keys: &[Arc<ActiveKey>]) -> Self {
        let is_restricted = |collection: &Arc<Collection>| {
            collection.schema.is_some() || collection.private || !collection.projections.is_empty()
        };
        let needs_latest = collections.values().any(is_restricted)
            || keys.iter().any(|active| active.key.options.format_level() > 1);
        Self::Start { format: if needs_latest { FORMAT } else { 1 }, time: Timestamp::now() }
    }

    pub fn feed(Feed { tenant, collection }: Feed, tally: Tally, loading: bool) -> Self {
        Self::Feed {
            tenant,
            collection,
            count: tally.count,
            checksum: tally.checksum.to_string(),
            loading,
        }
    }
}

impl JsonLine for ExportLine {
    const CHANGE_PREFIX: &'static [u8] = br#"{"tenant":"#;
}
