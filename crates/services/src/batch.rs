//! Encoding changes and commands as inbox records.

use scrollgate_control::Catalog;
use scrollgate_log::{
    Lane, Partition, Record, Topic,
    format::{Batch, BatchId, QueuedChange, WriteMode},
};
use scrollgate_protocol::{Change, Tenant, json, limits::MIB};

/// The limits of one batch. A batch is decided in one transaction, so a request within both limits
/// is never split by a checkpoint.
const BATCH_CHANGES: usize = 1_000;
const BATCH_BYTES: usize = 4 * MIB;
/// The number of changes in a batch of groups. It is higher than [`BATCH_CHANGES`], because one change
/// in a database can cause several in the feeds.
const GROUPED_BATCH_CHANGES: usize = 5_000;
/// The limit on a batch's [`output_bytes`]. It bounds the writer's transaction if a collection has many
/// projections, and gives way only to the promise that a small request or a group is not split.
const BATCH_OUTPUT_BYTES: usize = 16 * MIB;
/// A request of up to this size, and of up to [`BATCH_CHANGES`], is never split.
const UNSPLIT_REQUEST_BYTES: usize = MIB;

/// Estimates the bytes that the writer commits for a change, which each projection can repeat.
fn output_bytes(queued: &QueuedChange, catalog: &Catalog) -> usize {
    let collection = catalog.get(&queued.change.feed.collection);
    queued.size() * (1 + collection.map_or(0, |collection| collection.projections.len()))
}

/// Returns a lower bound of the bytes that a change took in its request.
fn min_request_bytes(Change { object, meta, .. }: &Change) -> usize {
    let texts = object.iter().map(|object| &object.text).chain(meta);
    texts.map(|text| json::unescape_line_separators(text).len()).sum()
}

/// How the writer should treat the changes of a batch.
#[derive(Clone)]
pub struct BatchOptions {
    pub mode: WriteMode,
    /// Whether the writer should report the outcomes in the receipts topic.
    pub wants_receipt: bool,
    /// The trace that the writer's span should join.
    pub traceparent: Option<String>,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self { mode: WriteMode::Versioned, wants_receipt: false, traceparent: None }
    }
}

impl BatchOptions {
    pub(crate) fn new_batch(&self, changes: Vec<QueuedChange>) -> Batch {
        let Self { mode, wants_receipt, traceparent } = self.clone();
        Batch { id: BatchId(rand::random()), mode, wants_receipt, traceparent, changes }
    }
}

/// A batch or a command, ready to be written to one lane's inbox.
pub struct EncodedRecord {
    pub(crate) lane: Lane,
    pub(crate) record: Record,
}

impl EncodedRecord {
    pub fn size(&self) -> usize {
        self.record.size()
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Returns the record and its destination, for a caller that commits it in a transaction of its
    /// own instead of calling [`Inbox::append`](crate::Inbox::append).
    pub fn into_parts(self) -> (Partition, Record) {
        (Topic::Inbox.partition(self.lane), self.record)
    }
}

/// An encoded batch, with what its sender needs to pace it and to match its receipt.
pub struct EncodedBatch {
    pub id: BatchId,
    pub record: EncodedRecord,
    /// The tenant of the batch's first change. Later changes may be for other tenants of the lane.
    pub first_tenant: Tenant,
    /// For each change in the batch, its index among all the changes that were encoded together.
    pub indexes: Vec<usize>,
}

/// Splits one lane's changes, each paired with its index, into batches within the limits.
pub(crate) fn encode_batches(
    lane: Lane,
    changes: Vec<(usize, QueuedChange)>,
    options: &BatchOptions,
    catalog: &Catalog,
) -> Vec<EncodedBatch> {
    let all = || changes.iter().map(|(_, queued)| queued);
    let ignores_output_limit = changes.len() <= BATCH_CHANGES
        && (all().map(|queued| output_bytes(queued, catalog)).sum::<usize>() <= BATCH_OUTPUT_BYTES
            || all().map(|queued| min_request_bytes(&queued.change)).sum::<usize>()
                <= UNSPLIT_REQUEST_BYTES);
    let mut changes = changes.into_iter().peekable();
    let mut batches = Vec::new();
    while changes.peek().is_some() {
        let (mut bytes, mut output) = (0, 0);
        let mut fits = |(_, queued): &(usize, QueuedChange)| {
            let is_first = bytes == 0;
            bytes += queued.size();
            output += if ignores_output_limit { 0 } else { output_bytes(queued, catalog) };
            is_first || (bytes <= BATCH_BYTES && output <= BATCH_OUTPUT_BYTES)
        };
        let taken = std::iter::from_fn(|| changes.next_if(&mut fits)).take(BATCH_CHANGES);
        let (indexes, changes) = taken.unzip();
        let batch = options.new_batch(changes);
        batches.push(EncodedBatch {
            id: batch.id,
            record: EncodedRecord { lane, record: batch.to_record() },
            first_tenant: batch.changes[0].change.feed.tenant.clone(),
            indexes,
        });
    }
    batches
}

/// Returns whether a group of this many changes and bytes is always decided in one transaction.
pub fn fits_in_batch(changes: usize, bytes: usize) -> bool {
    changes <= GROUPED_BATCH_CHANGES && bytes <= BATCH_BYTES
}

/// Packs one lane's groups of changes into batches. Only a group that is too large for a batch is split.
pub(crate) fn encode_groups(
    lane: Lane,
    groups: Vec<Vec<QueuedChange>>,
    options: &BatchOptions,
    catalog: &Catalog,
) -> Vec<EncodedRecord> {
    let mut batches: Vec<Vec<QueuedChange>> = Vec::new();
    let (mut batch_bytes, mut batch_output) = (0, 0);
    for group in groups {
        let group_bytes = group.iter().map(QueuedChange::size).sum();
        let is_whole = fits_in_batch(group.len(), group_bytes);
        let pieces: Vec<_> = match is_whole {
            true => vec![(group_bytes, group)],
            false => group.into_iter().map(|change| (change.size(), vec![change])).collect(),
        };
        for (bytes, changes) in pieces {
            let output: usize = changes.iter().map(|queued| output_bytes(queued, catalog)).sum();
            match batches.last_mut() {
                Some(batch)
                    if fits_in_batch(batch.len() + changes.len(), batch_bytes + bytes)
                        && batch_output + output <= BATCH_OUTPUT_BYTES =>
                {
                    batch.extend(changes);
                    batch_bytes += bytes;
                    batch_output += output;
                }
                _ => {
                    batches.push(changes);
                    (batch_bytes, batch_output) = (bytes, output);
                }
            }
        }
    }
    let encode = |changes| EncodedRecord { lane, record: options.new_batch(changes).to_record() };
    batches.into_iter().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use scrollgate_control::{CollectionSettings, Projection, ShorteningPolicy};
    use scrollgate_protocol::{Feed, Object, limits::KIB};

    use super::*;

    /// Returns a catalog in which `users` has this many projections.
    fn catalog_with(projections: usize) -> Catalog {
        let define = |number| (format!("p{number}").parse().unwrap(), Some(Projection::default()));
        let settings = CollectionSettings {
            projections: Some((0..projections).map(define).collect()),
            ..CollectionSettings::default()
        };
        let mut catalog = Catalog::default();
        let users = settings.apply(&"users".parse().unwrap(), &catalog, ShorteningPolicy::Refuse);
        catalog.put(users.unwrap());
        catalog
    }

    /// Returns changes whose objects take 100 KiB in a request, and consist of `character`.
    fn changes(count: usize, character: &str) -> Vec<QueuedChange> {
        let text = format!(r#"{{"text":"{}"}}"#, character.repeat(100 * KIB / character.len()));
        let change = Change {
            feed: Feed { tenant: "acme".parse().unwrap(), collection: "users".parse().unwrap() },
            id: "1".parse().unwrap(),
            version: None,
            revision: 0,
            meta: None,
            object: Some(Object::new("1", &json::Value::parse(&text).unwrap())),
        };
        vec![QueuedChange { incarnation: 1, change, erase: false }; count]
    }

    #[test]
    fn many_projections_make_batches_smaller_but_split_no_small_request() {
        let batch_lengths = |changes: Vec<_>, projections| {
            let (changes, options) = (changes.into_iter().enumerate().collect(), <_>::default());
            let batches = encode_batches(0, changes, &options, &catalog_with(projections));
            Vec::from_iter(batches.iter().map(|batch| batch.indexes.len()))
        };
        assert_eq!(batch_lengths(changes(40, "x"), 3), [40]);
        assert_eq!(batch_lengths(changes(40, "x"), 16), [9, 9, 9, 9, 4]);
        // This character is stored as an escape, which is three times as long.
        assert_eq!(batch_lengths(changes(10, "\u{85}"), 16), [10]);
    }

    #[test]
    fn many_projections_separate_groups_but_split_none() {
        let batch_count = |groups, projections| {
            encode_groups(0, groups, &BatchOptions::default(), &catalog_with(projections)).len()
        };
        assert_eq!(batch_count(vec![changes(20, "x"); 2], 0), 1);
        assert_eq!(batch_count(vec![changes(20, "x"); 2], 16), 2);
    }
}
