//! Following a topic whose records stand alone: control, receipts and rejects.

use std::{sync::Arc, time::Duration};

use scrollgate_protocol::limits::MIB;

use crate::{
    Background, Entry, Freshness, Log, NotFresh, Offset, Partition, Proof, Reader, Result, in_time,
};

const PATIENCE: Duration = Duration::from_millis(100);

/// Keeps what a [`Tail`] reads. An error stops the process.
pub trait Sink: Send + 'static {
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()>;

    /// The partition has lost records that were read, and is about to be read from its start.
    fn restart(&mut self, _partition: &Partition) {}
}

pub struct Tail {
    partitions: Arc<[(Partition, Freshness)]>,
}

impl Tail {
    /// Reads each partition from its offset on, into `sink`.
    pub fn start(
        name: &str,
        log: &Arc<dyn Log>,
        from: impl IntoIterator<Item = (Partition, Offset)>,
        sink: impl Sink,
        background: &Background,
    ) -> Result<Self> {
        let mut reader = log.reader()?;
        let mut partitions = Vec::new();
        for (partition, offset) in from {
            reader.assign(&partition, offset)?;
            partitions.push((partition.clone(), Freshness::new(Arc::clone(log), partition)));
        }
        let tail = Self { partitions: partitions.into() };
        let partitions = Arc::clone(&tail.partitions);
        background.thread(name, move |background| follow(reader, &partitions, sink, background));
        Ok(tail)
    }

    /// Waits until the sink has all that was acknowledged before this call, for up to 5 s.
    pub async fn catch_up(&self) -> Result<(), NotFresh> {
        let each = self.partitions.iter().map(|(_, copy)| copy.catch_up(Proof::Watermark));
        in_time(async { futures_util::future::try_join_all(each).await.map(drop) }).await
    }
}

fn follow(
    mut reader: Box<dyn Reader>,
    partitions: &[(Partition, Freshness)],
    mut sink: impl Sink,
    background: &Background,
) -> Result<()> {
    while !background.is_stopping() {
        let polled = reader.poll(PATIENCE, 4 * MIB)?;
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
            freshness.advance(reader.read_to(partition));
        }
    }
    Ok(())
}
