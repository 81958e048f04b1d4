//! Rebuilding feeds that disagree with their writer, beside the old rows and while all else is served.
//!
//! Each is rebuilt once. If it disagrees even then, the damage is in the log, and it is quarantined.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use scrollgate_log::{Lane, Log, Partition, Reader, Result, Topic, format::FeedRecord};
use scrollgate_protocol::{CollectionName, Feed, limits::MIB};
use scrollgate_store::{Store, Transaction};

use crate::{
    FeedId, FeedState,
    metrics::METRICS,
    strand::{Fit, Held, Strand, by_feed},
    tables::Scribe,
};

#[derive(Default)]
pub struct Mender {
    job: Option<Job>,
    quarantined: HashMap<Lane, HashSet<FeedId>>,
}

/// Reads one partition again, up to where the view stands in it.
struct Job {
    collection: CollectionName,
    partition: Partition,
    reader: Box<dyn Reader>,
    strand: Strand,
    twins: HashMap<FeedId, FeedState>,
}

impl Mender {
    pub fn is_busy(&self) -> bool {
        self.job.is_some()
    }

    pub fn quarantined(&self, lane: Lane) -> usize {
        self.quarantined.get(&lane).map_or(0, HashSet::len)
    }

    /// Takes a small step for a lane that is settled. Gives the feeds that were switched.
    pub fn work(
        &mut self,
        lane: Lane,
        log: &dyn Log,
        store: &Store,
        scribe: &mut Scribe,
    ) -> Result<Vec<Feed>> {
        let quarantined = self.quarantined.entry(lane).or_default();
        quarantined.retain(|id| scribe.mismatches(lane).contains(id));
        let Some(job) = &mut self.job else {
            let mut new = scribe.mismatches(lane).difference(quarantined).peekable();
            if let Some(collection) = new.peek().map(|id| id.feed.collection.clone()) {
                let ids: Vec<_> = new.filter(|id| id.feed.collection == collection).collect();
                let reader = log.reader()?;
                self.job = Some(
                    store.write(|txn| Job::begin(txn, scribe, reader, collection, lane, &ids))?,
                );
            }
            return Ok(Vec::new());
        };
        if job.partition.lane != lane || !store.write(|txn| job.read(txn, scribe))? {
            return Ok(Vec::new());
        }
        let twins = self.job.take().map(|job| job.twins).unwrap_or_default();
        store.write(|txn| {
            for (id, twin) in &twins {
                switch(txn, scribe, id, twin)?;
                if scribe.mismatches(lane).contains(id) {
                    scribe.testify(txn, id, true)?;
                    quarantined.insert(id.clone());
                }
            }
            Ok(twins.into_keys().map(|id| id.feed).collect())
        })
    }
}

impl Job {
    fn begin(
        txn: &mut Transaction,
        scribe: &Scribe,
        mut reader: Box<dyn Reader>,
        collection: CollectionName,
        lane: Lane,
        ids: &[&FeedId],
    ) -> Result<Self> {
        let (partition, mut twins) =
            (Topic::Feed(collection.clone()).partition(lane), HashMap::default());
        reader.assign(&partition, 0)?;
        for &id in ids {
            scribe.testify(txn, id, false)?;
            let twin = scribe.snapshot(txn).unchecked(id)?.twin();
            // A rebuild may have been cut short.
            twin.drop_rows(txn)?;
            twins.insert(id.clone(), twin);
        }
        METRICS.rebuilds.inc_by(ids.len() as u64);
        Ok(Self { collection, partition, reader, strand: Strand::default(), twins })
    }

    /// Says whether the twins have caught up.
    fn read(&mut self, txn: &mut Transaction, scribe: &Scribe) -> Result<bool> {
        let tip = scribe.snapshot(txn).tips(self.partition.lane)?.remove(&self.collection);
        let end = tip.map_or(0, |tip| tip.next_offset);
        let polled = self.reader.poll(Duration::ZERO, MIB)?;
        for entry in polled.entries.iter().take_while(|entry| entry.offset < end) {
            if let Ok(record) = FeedRecord::from_record(&entry.record)
                && tip.is_some_and(|tip| tip.mark.generation == record.stamp.generation)
                && self.strand.fit(&record) != Fit::Repeat
            {
                self.strand.hold(Held { offset: entry.offset, record });
            }
        }
        for (id, records) in by_feed(&self.collection, &self.strand.release(u64::MAX)) {
            if let Some(twin) = self.twins.get_mut(&id) {
                scribe.apply_to(txn, twin, &records)?;
            }
        }
        Ok(!polled.out_of_range.is_empty() || self.reader.read_to(&self.partition) >= end)
    }
}

/// A twin that has not come as far has lost its last records, or is of a partition that is gone.
fn switch(txn: &mut Transaction, scribe: &mut Scribe, id: &FeedId, twin: &FeedState) -> Result<()> {
    let old = scribe.snapshot(txn).unchecked(id)?;
    let place = |state: &FeedState| (state.epoch, state.head, state.horizon);
    if place(twin) != place(&old) {
        return Ok(twin.drop_rows(txn)?);
    }
    old.drop_rows(txn)?;
    Ok(scribe.save(txn, id, twin)?)
}
