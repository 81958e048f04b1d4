//! Rebuilds feeds that do not match their writer's checksum, while all other feeds are still served.
//!
//! The feed's partition is read again from its start into a *shadow copy*: a second set of rows under
//! another feed number. Once the shadow copy has caught up, it replaces the original in one
//! transaction.
//!
//! Compaction may have removed a record because of a later one that the view has not applied yet. The
//! shadow copy then has a state that never existed. So after a job has skipped records, it keeps
//! following the view until the lane has caught up with a watermark poll that began after the skip.
//!
//! A feed is rebuilt once. If it still does not match, the damage is in the log, and the feed is
//! *quarantined*: it is not rebuilt again for as long as the mismatch lasts. The set of quarantined
//! feeds is kept only in memory, so a restart causes one more attempt.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use scrollgate_log::{Lane, Log, Offset, Partition, Reader, Result, Topic, format::FeedRecord};
use scrollgate_protocol::{CollectionName, Feed, limits::MIB};
use scrollgate_store::{Store, Transaction};

use crate::{
    FeedId, FeedState,
    buffer::{Continuity, PartitionBuffer},
    metrics::METRICS,
    records::{BufferedRecord, group_by_feed},
    tables::{MismatchStage, ViewWriter},
};

/// The approximate limit on the records that one step reads, which keeps the follower responsive.
const STEP_BYTES: usize = MIB;

/// Rebuilds the mismatched feeds of one partition at a time.
#[derive(Default)]
pub struct Rebuilder {
    job: Option<RebuildJob>,
    quarantined: HashMap<Lane, HashSet<FeedId>>,
}

/// Reads one partition again, from its start up to the last record that the view has applied.
struct RebuildJob {
    collection: CollectionName,
    partition: Partition,
    /// A separate reader, so that the follower's reader keeps its offset in the partition.
    reader: Box<dyn Reader>,
    /// Detects duplicate and missing records. Between steps, it holds those records of the last read
    /// that the view has not applied yet.
    buffer: PartitionBuffer,
    /// When the job last found that records were missing from the partition.
    skipped_at: Option<Instant>,
    /// The view's offset in the partition when the job last found the view's last record missing.
    missing_end: Offset,
    /// The state of each feed's shadow copy. Only the copies' rows are in the store.
    shadows: HashMap<FeedId, FeedState>,
}

impl Rebuilder {
    /// Returns whether a rebuild is in progress.
    pub fn is_busy(&self) -> bool {
        self.job.is_some()
    }

    /// Abandons the job for `lane`, if there is one. Call this while the lane is not settled: its partitions
    /// may be reread, and the job would also hold up the rebuilds of all other lanes.
    pub fn cancel(&mut self, lane: Lane) {
        self.job.take_if(|job| job.partition.lane == lane);
    }

    /// Drops all state for a lane that is no longer followed.
    pub fn forget(&mut self, lane: Lane) {
        self.cancel(lane);
        self.quarantined.remove(&lane);
    }

    pub fn quarantined_count(&self, lane: Lane) -> usize {
        self.quarantined.get(&lane).map_or(0, HashSet::len)
    }

    /// Does a bounded amount of work for `lane`, which must be settled: starts a job, or continues
    /// the current job if it belongs to this lane. Returns the job's feeds when it finishes.
    ///
    /// The store must contain everything that the lane had committed at `confirmed_at`.
    pub fn step(
        &mut self,
        lane: Lane,
        confirmed_at: Option<Instant>,
        log: &dyn Log,
        store: &Store,
        writer: &mut ViewWriter,
    ) -> Result<Vec<Feed>> {
        let quarantined = self.quarantined.entry(lane).or_default();
        // A feed leaves quarantine once it matches again, for example because it has been emptied.
        quarantined.retain(|id| writer.mismatches(lane).contains(id));

        let Some(job) = &mut self.job else {
            // Pick any feed that needs a rebuild, together with all such feeds in its partition.
            let mut candidates = writer.mismatches(lane).difference(quarantined).peekable();
            if let Some(collection) = candidates.peek().map(|id| id.feed.collection.clone()) {
                let ids: Vec<_> =
                    candidates.filter(|id| id.feed.collection == collection).collect();
                let reader = log.reader()?;
                let job = store
                    .write(|txn| RebuildJob::start(txn, writer, reader, collection, lane, &ids))?;
                self.job = Some(job);
            }
            return Ok(Vec::new());
        };
        if job.partition.lane != lane {
            return Ok(Vec::new());
        }
        let is_finished = store.write(|txn| job.read_batch(txn, writer, confirmed_at))?;
        if !is_finished {
            return Ok(Vec::new());
        }

        let shadows = self.job.take().map(|job| job.shadows).unwrap_or_default();
        store.write(|txn| {
            for (id, shadow) in &shadows {
                promote_shadow(txn, writer, id, shadow)?;
                if writer.mismatches(lane).contains(id) {
                    writer.record_mismatch(txn, id, MismatchStage::AfterRebuild)?;
                    quarantined.insert(id.clone());
                }
            }
            Ok(shadows.into_keys().map(|id| id.feed).collect())
        })
    }
}

impl RebuildJob {
    /// Reports the mismatch of each feed in `ids`, and creates an empty shadow copy for it.
    fn start(
        txn: &mut Transaction,
        writer: &ViewWriter,
        mut reader: Box<dyn Reader>,
        collection: CollectionName,
        lane: Lane,
        ids: &[&FeedId],
    ) -> Result<Self> {
        let partition = Topic::Feed(collection.clone()).partition(lane);
        reader.assign(&partition, 0)?;
        let mut shadows = HashMap::default();
        for &id in ids {
            writer.record_mismatch(txn, id, MismatchStage::BeforeRebuild)?;
            let shadow = writer.snapshot(txn).feed_unchecked(id)?.new_shadow();
            // An earlier rebuild that was interrupted may have left rows behind.
            shadow.delete_rows(txn)?;
            shadows.insert(id.clone(), shadow);
        }
        METRICS.rebuilds.inc_by(ids.len() as u64);
        Ok(Self {
            collection,
            partition,
            reader,
            buffer: PartitionBuffer::default(),
            skipped_at: None,
            missing_end: 0,
            shadows,
        })
    }

    /// Applies the next batch of records to the shadow copies. Returns whether the job is finished,
    /// because it has caught up with the view or because the partition no longer has its offset.
    fn read_batch(
        &mut self,
        txn: &mut Transaction,
        writer: &ViewWriter,
        confirmed_at: Option<Instant>,
    ) -> Result<bool> {
        // The follower keeps applying records during the rebuild, so look up the head each time.
        let head =
            writer.snapshot(txn).partition_heads(self.partition.lane)?.remove(&self.collection);
        let Some(head) = head else { return Ok(true) };
        let end = head.next_offset;
        if self.buffer.records.is_empty() {
            let polled = self.reader.poll(Duration::ZERO, STEP_BYTES)?;
            if !polled.out_of_range.is_empty() {
                return Ok(true);
            }
            for entry in &polled.entries {
                // Skip the same records as the assembler: malformed records, records of another
                // generation, and duplicates.
                let Ok(record) = FeedRecord::from_record(&entry.record) else { continue };
                if record.metadata.generation != head.partition_sequence.generation {
                    continue;
                }
                match self.buffer.continuity(&record) {
                    Continuity::Next => {}
                    Continuity::AfterCompaction => self.skipped_at = Some(Instant::now()),
                    Continuity::Duplicate | Continuity::OtherGeneration => continue,
                }
                self.buffer.push(BufferedRecord { offset: entry.offset, record });
            }
        }
        let count = self.buffer.records.partition_point(|buffered| buffered.offset < end);
        let applied_by_view: Vec<_> = self.buffer.records.drain(..count).collect();
        for (id, records) in group_by_feed(&self.collection, &applied_by_view) {
            if let Some(shadow) = self.shadows.get_mut(&id) {
                writer.apply_to_feed(txn, &self.collection, shadow, &records)?;
            }
        }
        if self.reader.next_offset(&self.partition) < end {
            return Ok(false);
        }
        // A reader can pass removed records before it returns the record that follows them.
        if !self.buffer.has_read(&head.partition_sequence) && self.missing_end != end {
            self.missing_end = end;
            self.skipped_at = Some(Instant::now());
        }
        Ok(self.skipped_at.is_none() || confirmed_at > self.skipped_at)
    }
}

/// Replaces a feed with its shadow copy, provided that both end at the same point.
///
/// If they do not, the log has lost the feed's last records, or the partition has been recreated.
/// The shadow copy could then match an older checksum and hide the loss, so it is deleted instead.
fn promote_shadow(
    txn: &mut Transaction,
    writer: &mut ViewWriter,
    id: &FeedId,
    shadow: &FeedState,
) -> Result<()> {
    let original = writer.snapshot(txn).feed_unchecked(id)?;
    let ends_at_same_point = shadow.epoch == original.epoch
        && shadow.head == original.head
        && shadow.horizon == original.horizon;
    if !ends_at_same_point {
        return Ok(shadow.delete_rows(txn)?);
    }
    original.delete_rows(txn)?;
    Ok(writer.save_feed(txn, id, shadow)?)
}
