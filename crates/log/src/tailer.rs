//! Background reading of topics whose records can be applied independently of other topics:
//! control, receipts, rejects and state.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use scrollgate_protocol::limits::MIB;
use scrollgate_runtime::TaskGroup;

use crate::{
    Entry, FreshnessTracker, Log, NotCaughtUp, Offset, Partition, ReadBarrier, Reader, Result,
    with_freshness_timeout,
};

/// The longest that one poll waits, and so how soon the thread notices a request to stop.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// The approximate size of the largest batch that a sink receives.
const POLL_BYTES: usize = 4 * MIB;

/// Receives the records that a [`TopicTailer`] reads. Its methods run on the tailer's thread.
pub trait RecordSink: Send + 'static {
    /// Applies a non-empty batch of records. An error fails the task group, which stops the
    /// process.
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()>;

    /// Called when the reader's offset no longer exists in `partition`, just before the partition
    /// is read again from its start.
    fn restart(&mut self, _partition: &Partition) {}
}

/// Follows a fixed set of partitions on a thread, and passes their records to a [`RecordSink`].
///
/// The thread runs until its task group stops, even if this handle is dropped.
pub struct TopicTailer {
    partitions: Arc<[(Partition, FreshnessTracker)]>,
}

impl TopicTailer {
    /// Starts a thread called `name`, which reads each partition in `from`, beginning at the offset
    /// that is paired with it.
    pub fn start(
        name: &str,
        log: &Arc<dyn Log>,
        from: impl IntoIterator<Item = (Partition, Offset)>,
        mut sink: impl RecordSink,
        tasks: &TaskGroup,
    ) -> Result<Self> {
        let mut reader = log.reader()?;
        let mut partitions = Vec::new();
        for (partition, offset) in from {
            reader.assign(&partition, offset)?;
            partitions.push((partition.clone(), FreshnessTracker::new(Arc::clone(log), partition)));
        }
        let tailer = Self { partitions: partitions.into() };
        let partitions = Arc::clone(&tailer.partitions);
        tasks.spawn_loop(name, move |tasks| step(&mut *reader, &partitions, &mut sink, tasks));
        Ok(tailer)
    }

    /// Starts a tailer for the workers topic. It begins far enough back to get a report from every worker.
    pub async fn of_workers(
        log: &Arc<dyn Log>,
        sink: impl RecordSink,
        tasks: &TaskGroup,
    ) -> Result<Self> {
        const RECENT_RECORDS: Offset = 500;
        let partitions = [crate::Topic::Workers.partition(0)];
        let start = log.low_watermarks(&partitions).await?.remove(0)?;
        let end = log.high_watermarks(&partitions).await?.remove(0)?;
        let from = end.saturating_sub(RECENT_RECORDS).max(start);
        Self::start("workers", log, partitions.map(|partition| (partition, from)), sink, tasks)
    }

    /// Waits up to 5 s until the sink has applied every record that was acknowledged before this
    /// call. This uses a [`ReadBarrier::Watermark`].
    pub async fn catch_up(&self) -> Result<(), NotCaughtUp> {
        // Every poll of a feed waits for the control topic, whose one partition needs no join.
        if let [(_, freshness)] = &*self.partitions {
            return with_freshness_timeout(freshness.catch_up(ReadBarrier::Watermark)).await;
        }
        let waits =
            self.partitions.iter().map(|(_, freshness)| freshness.catch_up(ReadBarrier::Watermark));
        with_freshness_timeout(async { futures_util::future::try_join_all(waits).await.map(drop) })
            .await
    }
}

/// Runs one iteration of the tailer's thread.
fn step(
    reader: &mut dyn Reader,
    partitions: &[(Partition, FreshnessTracker)],
    sink: &mut impl RecordSink,
    tasks: &TaskGroup,
) -> Result<ControlFlow<()>> {
    if tasks.is_stopping() {
        return Ok(ControlFlow::Break(()));
    }
    let polled = reader.poll(POLL_TIMEOUT, POLL_BYTES)?;
    if !polled.entries.is_empty() {
        sink.apply(polled.entries)?;
    }
    for (partition, freshness) in partitions {
        if polled.out_of_range.contains(partition) {
            tracing::warn!(%partition, "a partition has lost records; reading it from its start");
            freshness.restart();
            sink.restart(partition);
            reader.assign(partition, 0)?;
        }
        freshness.advance(reader.next_offset(partition));
    }
    Ok(ControlFlow::Continue(()))
}
