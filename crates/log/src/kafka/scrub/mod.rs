//! Makes Kafka remove the bytes of erased records.
//!
//! Kafka's log cleaner cannot remove some superseded records and keep others. So a *rewrite* copies the
//! records that must stay to a staging topic, deletes the feed topic, creates it again, and copies them
//! back. Cursors contain no offsets, so they stay valid, and views take the missing records for the
//! result of compaction. No node may run meanwhile, which the [`journal`] enforces.

mod admin;
mod appender;
pub(super) mod journal;

use scrollgate_protocol::CollectionName;

use super::{ReadOnlyKafkaLog, Settings, probe_record};
use crate::{
    Error, Offset, ReadOnlyLog, Record, Result, Topic,
    erased::{self, Erasures, Remains},
    format::{Batch, BatchId, WriteMode},
    inspect,
};
use admin::{RewriteAdmin, TopicLayout};
use appender::Appender;
use journal::Progress;

/// The operations of `scrollgate scrub` on Kafka. They block, and need a tokio runtime.
pub struct Scrubber {
    settings: Settings,
    admin: RewriteAdmin,
}

impl Scrubber {
    /// Connects to an existing log. `settings.lanes` is ignored.
    pub fn open(settings: Settings) -> Result<Self> {
        let lanes = ReadOnlyKafkaLog::open(settings.clone())?.lanes;
        let settings = Settings { lanes, ..settings };
        Ok(Self { admin: RewriteAdmin::new(&settings)?, settings })
    }

    /// Creates new clients, which remember nothing about a topic that has since been replaced.
    fn connect(&self) -> Result<ReadOnlyKafkaLog> {
        ReadOnlyKafkaLog::new(self.settings.clone())
    }

    fn staging_topic(&self) -> Topic {
        Topic::External(format!("{}.rewrite-staging", self.settings.prefix))
    }

    /// Returns the erased records that remain, and appends an empty record to each partition that may
    /// hold erased bytes. Nodes may be running.
    ///
    /// Kafka removes bytes only from closed segments, and closes a segment only during an append.
    pub fn close_idle_segments(&self) -> Result<Vec<Remains>> {
        let log = self.connect()?;
        journal::revision(&log)?;
        let found = erased::find(&log)?;
        let feeds = found.iter().map(|remains| Topic::Feed(remains.collection.clone()));
        let mut appender = Appender::new(&self.settings)?;
        for topic in feeds.chain([Topic::Inbox, Topic::Rejects]) {
            for (partition, range) in inspect::readable_ranges(&log, topic.partitions(log.lanes))? {
                // The inbox is trimmed up to its last decided record, and a probe is never decided.
                let record = if topic == Topic::Inbox { empty_batch() } else { probe_record() };
                if range.end > 0 {
                    appender.push(&partition, &record)?;
                }
            }
        }
        appender.flush()?;
        Ok(found)
    }

    /// Rewrites each feed topic that has erased records, and returns what those topics had. It first
    /// appends `event` to the events topic, and completes a rewrite that was interrupted.
    pub fn rewrite(&self, event: &crate::format::EventRecord) -> Result<Vec<Remains>> {
        let log = self.connect()?;
        if inspect::last_commits(&log, log.lanes)?.values().all(|commit| commit.lanes.is_none()) {
            return Err(Error::Misconfigured(
                "a rewrite needs format level 2; run `scrollgate upgrade`, and then write a change"
                    .into(),
            ));
        }
        self.admin.ensure_nodes_are_stopped()?;
        let mut appender = Appender::new(&self.settings)?;
        appender.push(&Topic::Events.partition(0), &event.to_record())?;
        appender.flush()?;
        let journal = journal::partition(&log).topic;
        if log.watermarks.partition_count(&journal.to_string())?.is_none() {
            self.admin
                .create(&journal, &self.admin.layout(&Topic::Control)?.keeping_everything())?;
        }
        match journal::read(&self.connect()?)? {
            (_, Progress::Restoring { collection, layout, records }) => {
                self.restore(&collection, &layout, &records)?;
            }
            _ => self.record(&Progress::Staging)?,
        }
        let found = erased::find(&self.connect()?).or_else(|error| self.give_up(error))?;
        for Remains { collection, .. } in &found {
            let (layout, records) = self.stage(collection).or_else(|error| self.give_up(error))?;
            self.record(&Progress::Restoring {
                collection: collection.clone(),
                layout: layout.clone(),
                records: records.clone(),
            })?;
            self.restore(collection, &layout, &records)?;
        }
        self.finish()?;
        Ok(found)
    }

    fn record(&self, progress: &Progress) -> Result<()> {
        let mut appender = Appender::new(&self.settings)?;
        appender.push(&journal::partition(&self.connect()?), &progress.to_record())?;
        appender.flush()
    }

    fn finish(&self) -> Result<()> {
        let deleted = self.admin.delete(&self.staging_topic());
        self.record(&Progress::Finished).and(deleted)
    }

    /// Lets nodes start again after an error that has left every feed topic intact.
    fn give_up<T>(&self, error: Error) -> Result<T> {
        if let Err(error) = self.finish() {
            tracing::warn!("{error}");
        }
        Err(error)
    }

    /// Copies the records that must stay to the staging topic. Returns the feed topic's layout, and
    /// the number of records that were copied in each lane.
    fn stage(&self, collection: &CollectionName) -> Result<(TopicLayout, Vec<u64>)> {
        let (feed, staging) = (Topic::Feed(collection.clone()), self.staging_topic());
        let log = self.connect()?;
        let ends = self.ends(&feed)?;
        for (partition, &end) in feed.partitions(log.lanes).iter().zip(&ends) {
            // A copy would hide the loss of the first records, or drop those of an open transaction.
            if log.readable_range(partition)? != (0..end) {
                return Err(Error::Misconfigured(format!(
                    "{partition} has lost records or has an open transaction, so it was not \
                     rewritten; start the nodes, check /admin/topics, and stop them with SIGTERM"
                )));
            }
        }
        let layout = self.admin.layout(&feed)?;
        // Deleting here also shows that the ACLs allow it, before the feed topic is at stake.
        self.admin.delete(&staging)?;
        self.admin.create(&staging, &layout.keeping_everything())?;
        let erasures = Erasures::read(&log, &feed)?;
        let records = self.copy(&feed, &staging, |record| erasures.erased_at(record).is_none())?;
        self.admin.ensure_nodes_are_stopped()?;
        if self.ends(&feed)? != ends {
            return Err(Error::Misconfigured(format!(
                "{feed} was written to during the rewrite, so it was left as it is; stop all nodes"
            )));
        }
        Ok((layout, records))
    }

    /// Replaces the feed topic with the staging topic's records. It can be repeated until it succeeds.
    fn restore(
        &self,
        collection: &CollectionName,
        layout: &TopicLayout,
        records: &[u64],
    ) -> Result<()> {
        let (feed, staging) = (Topic::Feed(collection.clone()), self.staging_topic());
        if self.ends(&staging)? != records {
            return Err(Error::Truncated(staging.to_string()));
        }
        self.admin.delete(&feed)?;
        self.admin.create(&feed, layout)?;
        if self.copy(&staging, &feed, |_| true)? != records {
            return Err(Error::Truncated(staging.to_string()));
        }
        self.record(&Progress::Staging)
    }

    /// Copies the records that `keeps` selects into an empty topic. Returns their number in each lane.
    fn copy(&self, from: &Topic, to: &Topic, keeps: impl Fn(&Record) -> bool) -> Result<Vec<u64>> {
        let mut appender = Appender::new(&self.settings)?;
        let mut copied = vec![0; self.settings.lanes as usize];
        erased::for_each_entry(&self.connect()?, from, |entry| {
            if keeps(&entry.record) {
                appender.push(&to.partition(entry.partition.lane), &entry.record)?;
                copied[entry.partition.lane as usize] += 1;
            }
            Ok(())
        })?;
        appender.flush()?;
        // Without transactions, each record takes exactly one offset.
        if self.ends(to)? != copied {
            return Err(Error::unavailable("copy a topic", format!("{to} has the wrong length")));
        }
        Ok(copied)
    }

    fn ends(&self, topic: &Topic) -> Result<Vec<Offset>> {
        let log = self.connect()?;
        topic.partitions(log.lanes).iter().map(|partition| log.end(partition)).collect()
    }
}

fn empty_batch() -> Record {
    let batch = Batch {
        id: BatchId(rand::random()),
        mode: WriteMode::Versioned,
        wants_receipt: false,
        traceparent: None,
        changes: Vec::new(),
    };
    batch.to_record()
}
