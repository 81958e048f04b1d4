//! Batching of high watermark requests, so that all lanes share one request to each broker.

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rdkafka::Offset as KafkaOffset;
use tokio::sync::{mpsc, oneshot};

use super::watermarks::OffsetClient;
use crate::{Offset, Partition};

/// The timeout of a batched request. After it, each caller makes a request of its own, so that a
/// dead leader delays only the callers that need its partitions.
const BATCH_TIMEOUT: Duration = Duration::from_millis(100);
/// The capacity of the queue, and so the size of the largest batch.
const MAX_QUEUED_REQUESTS: usize = 4096;
/// The shortest interval between requests on a busy node. It keeps the node's load on Kafka from growing
/// with the node's own load.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// The interval while the node or the broker is short of CPU time.
const MAX_INTERVAL: Duration = Duration::from_millis(6);
/// The number of requests that may be sent without an interval after an idle period.
const BURST: u32 = 10;

/// A partition, and the channel for its high watermark and the time of the request to Kafka. If the
/// request fails, the channel is dropped without a reply.
type WatermarkRequest = (Partition, oneshot::Sender<(Offset, Instant)>);

/// The handle of a thread that combines concurrent high watermark requests. The thread ends when
/// the handle is dropped.
pub struct WatermarkBatcher(mpsc::Sender<WatermarkRequest>);

impl WatermarkBatcher {
    pub fn start(watermarks: Arc<OffsetClient>) -> Self {
        let (sender, mut receiver) = mpsc::channel::<WatermarkRequest>(MAX_QUEUED_REQUESTS);
        thread::spawn(move || {
            let mut pacer = Pacer::new(Instant::now());
            let mut batch = Vec::new();
            // A batch is complete before it is sent, so no caller receives a watermark that was
            // requested before the caller arrived.
            while receiver.blocking_recv_many(&mut batch, MAX_QUEUED_REQUESTS) > 0 {
                let partitions: BTreeSet<_> =
                    batch.iter().map(|(partition, _)| partition.clone()).collect();
                let partitions = Vec::from_iter(partitions);
                let requested_at = Instant::now();
                let ends = watermarks
                    .fetch_once(&partitions, KafkaOffset::End, BATCH_TIMEOUT)
                    .unwrap_or_default();
                let took = requested_at.elapsed();
                for (partition, reply) in batch.drain(..) {
                    if let Some(&Ok(end)) =
                        partitions.binary_search(&partition).ok().and_then(|index| ends.get(index))
                    {
                        let _ = reply.send((end, requested_at));
                    }
                }
                // Pause after the request, so that callers who arrive during the pause share the
                // next one.
                thread::sleep(pacer.pause_after(took, Instant::now()));
            }
        });
        Self(sender)
    }

    /// Returns the partition's high watermark, and an instant from just before it was requested.
    ///
    /// Returns `None` if the queue is full or the batched request failed for this partition. The
    /// caller must then make a request of its own.
    pub async fn high_watermark(&self, partition: &Partition) -> Option<(Offset, Instant)> {
        let (reply, response) = oneshot::channel();
        self.0.try_send((partition.clone(), reply)).ok()?;
        response.await.ok()
    }
}

/// Decides how long to pause between requests.
///
/// A request takes longer than the fastest recent one if it has to wait for a CPU. The callers then gain
/// more from the CPU time that fewer requests save than they lose by waiting, so the interval grows.
struct Pacer {
    fastest: Duration,
    /// A moving average of how much longer than `fastest` the requests have taken.
    queueing: Duration,
    /// When the next request is due. It lies in the past while a burst is allowed.
    due_at: Instant,
}

impl Pacer {
    fn new(now: Instant) -> Self {
        Self { fastest: BATCH_TIMEOUT, queueing: Duration::ZERO, due_at: now }
    }

    /// Returns the pause after a request that `took` this long.
    fn pause_after(&mut self, took: Duration, now: Instant) -> Duration {
        // The minimum creeps up, so that it follows a move to a more distant broker.
        self.fastest = took.min(self.fastest + Duration::from_micros(1));
        self.queueing = (7 * self.queueing + (took - self.fastest).min(MAX_INTERVAL)) / 8;
        let interval = (4 * self.queueing).clamp(MIN_INTERVAL, MAX_INTERVAL);
        let earliest = now.checked_sub(BURST * interval).unwrap_or(now);
        self.due_at = self.due_at.max(earliest) + interval;
        self.due_at.saturating_duration_since(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_between_requests_grows_only_while_they_are_slower_than_usual() {
        let mut now = Instant::now();
        let mut pacer = Pacer::new(now);
        // Makes requests of this duration for a while, and returns the last interval.
        let mut interval_with = |micros| {
            let took = Duration::from_micros(micros);
            let intervals = (0..100).map(|_| {
                let pause = pacer.pause_after(took, now + took);
                now += took + pause;
                took + pause
            });
            intervals.collect::<Vec<_>>()[99]
        };
        assert_eq!(interval_with(1_000), MIN_INTERVAL);
        assert_eq!(interval_with(4_000), MAX_INTERVAL);
        assert_eq!(interval_with(1_000), MIN_INTERVAL);

        now += Duration::from_secs(1);
        let pauses = (0..2 * BURST).map(|_| pacer.pause_after(Duration::ZERO, now));
        assert_eq!(pauses.take_while(Duration::is_zero).count(), BURST as usize);
    }
}
