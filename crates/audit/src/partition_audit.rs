//! The audit of one feed partition. Each record is checked as it is read. At the end, each feed's
//! live objects are added up and compared with its last checkpoint.

use std::collections::{BTreeMap, HashMap};

use scrollgate_log::{
    Entry, Lane, Offset,
    format::{FeedEvent, FeedRecord, Incarnation, PartitionSequence, RecordMetadata, is_projected},
    lane_of,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::{Finding, MAX_FINDINGS, Report, digest};

/// The fields of a change's line that the audit checks.
#[derive(Deserialize)]
struct ChangeLine<'a> {
    operation: &'a str,
    object_id: String,
    sequence: u64,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

/// The state of one feed after the records that have been read so far.
#[derive(Default)]
struct AuditedFeed {
    /// The live objects, by id.
    objects: HashMap<String, LiveObject>,
    /// The count in the feed's last record that is not a tombstone.
    recorded_count: u64,
    /// The checksum in the same record.
    recorded_checksum: u128,
}

struct LiveObject {
    /// The lane sequence of the object's last upsert.
    lane_sequence: u64,
    digest: u128,
}

/// What a finding refers to. For a record, the tenant and the id are those that its key claims.
#[derive(Clone, Default)]
struct FindingLocation {
    tenant: Option<String>,
    id: Option<String>,
    offset: Option<Offset>,
}

/// A change whose line contradicts its key or its header.
struct InconsistentChange {
    detail: &'static str,
    /// The digest in the record's header, which is `None` for a delete.
    recorded_digest: Option<u128>,
}

/// The audit of one collection's partition in one lane.
pub struct PartitionAudit {
    collection: String,
    lane: Lane,
    /// The number of lanes in the log.
    lanes: Lane,
    /// The partition's feeds, by tenant and incarnation.
    feeds: BTreeMap<(String, Incarnation), AuditedFeed>,
    /// The last change or horizon record that was accepted.
    last_record: Option<(RecordMetadata, FindingLocation)>,
    /// Whether record numbers have been skipped since the last call to [`Self::take_gap`].
    has_gap: bool,
    findings: Vec<Finding>,
}

impl PartitionAudit {
    pub fn new(collection: String, lane: Lane, lanes: Lane) -> Self {
        Self {
            collection,
            lane,
            lanes,
            feeds: BTreeMap::new(),
            last_record: None,
            has_gap: false,
            findings: Vec::new(),
        }
    }

    fn add_finding(&mut self, location: FindingLocation, detail: impl Into<String>) {
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(Finding {
                tenant: location.tenant,
                collection: self.collection.clone(),
                object_id: location.id,
                lane: self.lane,
                offset: location.offset,
                detail: detail.into(),
            });
        }
    }

    /// Checks the partition's next record, and applies it to its feed. A record that is malformed,
    /// out of order or in the wrong lane is reported and not applied.
    pub fn check_record(&mut self, Entry { offset, record, .. }: &Entry) {
        // Parse the key separately, so that even a malformed record's finding can name its object.
        let key = serde_json::from_slice::<(String, IgnoredAny, String)>(&record.key).ok();
        let (tenant, id) = key.map(|(tenant, _, id)| (tenant, id)).unzip();
        let location = FindingLocation { tenant, id, offset: Some(*offset) };
        let Ok(record) = FeedRecord::from_record(record) else {
            self.add_finding(location, "the record was not written by scrollgate");
            return;
        };

        let metadata = record.metadata;
        let previous = self.last_record.as_ref().map(|(previous, _)| *previous);
        // A tombstone repeats the number of the record before it.
        let increment = u64::from(!matches!(record.event, FeedEvent::Tombstone { .. }));
        let expected_number = previous.map_or(0, |previous| previous.number) + increment;
        if previous.is_some_and(|previous| {
            previous.generation != metadata.generation || metadata.number < expected_number
        }) {
            let detail = "the record is out of order: it has another generation than the record \
                          before it, or its number is too low";
            self.add_finding(location, detail);
            return;
        }
        if lane_of(&record.tenant, self.lanes) != self.lane {
            self.add_finding(location, "the record is not in its tenant's lane");
            return;
        }
        self.has_gap |= metadata.number != expected_number;

        let digest = match verify_change(&record) {
            Ok(digest) => digest,
            Err(InconsistentChange { detail, recorded_digest }) => {
                self.add_finding(location.clone(), detail);
                // Continue with the recorded digest. Otherwise the same record would cause a second
                // finding, for the feed's checksum.
                recorded_digest
            }
        };
        let feed = self.feeds.entry((record.tenant.to_string(), record.incarnation)).or_default();
        match (&record.event, digest) {
            (FeedEvent::Change { id, .. }, Some(digest)) => {
                let object = LiveObject { lane_sequence: record.position(), digest };
                feed.objects.insert(id.to_string(), object);
            }
            (FeedEvent::Change { id, .. }, None) => {
                feed.objects.remove(&**id);
            }
            (FeedEvent::Horizon(horizon), _) => {
                feed.objects.retain(|_, object| object.lane_sequence > horizon.emptied_at);
            }
            (FeedEvent::Epoch(_), _) => {}
            (FeedEvent::Tombstone { id }, _) => {
                feed.objects.remove(&**id);
                // A tombstone does not change the checkpoint, and commit records do not name it.
                return;
            }
        }
        feed.recorded_count = metadata.tally.count;
        feed.recorded_checksum = metadata.tally.checksum.0;
        self.last_record = Some((metadata, location));
    }

    /// Returns whether the records that were checked since the last call had a gap in their numbers.
    pub fn take_gap(&mut self) -> bool {
        std::mem::take(&mut self.has_gap)
    }

    /// Checks the end of the partition and each feed's checkpoint, and adds the results to `report`.
    ///
    /// `committed_before` and `committed_after` are the partition's last record according to the
    /// lane's commit record, before and after the partition was read. The writer may have continued
    /// meanwhile, so the last record that was read can be anywhere between the two.
    pub fn finish(
        mut self,
        committed_before: Option<PartitionSequence>,
        committed_after: Option<PartitionSequence>,
        report: &mut Report,
    ) {
        let (last, last_location) = self.last_record.take().unzip();
        let last_number = last.map_or(0, |last| last.number);
        // Numbers from another generation cannot be compared, so they count as 0.
        let comparable_number = |committed: Option<PartitionSequence>| {
            committed
                .filter(|committed| last.is_none_or(|last| last.generation == committed.generation))
                .map_or(0, |committed| committed.number)
        };
        if last_number < comparable_number(committed_before) {
            let lost = comparable_number(committed_before) - last_number;
            let detail = format!("the partition has lost its last {lost} records");
            self.add_finding(FindingLocation::default(), detail);
        } else if last_number > comparable_number(committed_after) {
            let detail = "the record is not covered by the lane's last commit record";
            self.add_finding(last_location.unwrap_or_default(), detail);
        }

        for ((tenant, incarnation), feed) in std::mem::take(&mut self.feeds) {
            let AuditedFeed { objects, recorded_count, recorded_checksum } = feed;
            let count = objects.len() as u64;
            let checksum =
                objects.into_values().map(|object| object.digest).fold(0, u128::wrapping_add);
            if count != recorded_count || checksum != recorded_checksum {
                let place = if is_projected(incarnation) { "in a projected feed, " } else { "" };
                let detail = format!(
                    "{place}the log holds {count} objects with checksum {checksum:032x}, \
                     but the checkpoint has {recorded_count} with {recorded_checksum:032x}"
                );
                let location = FindingLocation { tenant: Some(tenant), ..Default::default() };
                self.add_finding(location, detail);
            }
            if is_projected(incarnation) {
                report.projected_feeds += 1;
            } else {
                report.feeds += 1;
                report.objects += count;
            }
        }
        report.findings.append(&mut self.findings);
    }
}

/// Checks that a change's line agrees with the record's key and header, and returns the digest that
/// is recomputed from the line. Returns `Ok(None)` for a delete, a horizon or a tombstone.
fn verify_change(record: &FeedRecord) -> Result<Option<u128>, InconsistentChange> {
    let FeedEvent::Change { id, state, line, .. } = &record.event else { return Ok(None) };
    let recorded_digest = state.digest().map(|digest| digest.0);
    let inconsistent = |detail| Err(InconsistentChange { detail, recorded_digest });
    let Ok(line) = serde_json::from_slice::<ChangeLine>(line) else {
        return inconsistent("the record's value is not a valid change");
    };
    if line.object_id != **id || line.sequence != record.metadata.sequence {
        return inconsistent(
            "the object_id or sequence in the record's value does not match its key and header",
        );
    }
    let digest_matches = match (line.operation, line.object) {
        ("upsert", Some(object)) => digest::of(&line.object_id, object.get())
            .is_ok_and(|digest| Some(digest) == recorded_digest),
        ("delete", None) => recorded_digest.is_none(),
        _ => false,
    };
    if !digest_matches {
        return inconsistent("the object does not match the digest in the record's header");
    }
    Ok(recorded_digest)
}
