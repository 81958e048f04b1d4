//! Pooling questions about where partitions end, so that all lanes share one request to each broker.

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rdkafka::Offset as KafkaOffset;
use tokio::sync::{mpsc, oneshot};

use super::client::Watermarks;
use crate::{Offset, Partition};

/// After this each asks alone, so that one dead leader holds up only its own partitions.
const PATIENCE: Duration = Duration::from_millis(100);
const WAITING: usize = 4096;
/// The time between requests on a busy node, so that its load on Kafka does not grow with its own.
const PACE: Duration = Duration::from_millis(3);
/// A quiet node may run so far ahead of that pace.
const CREDIT: Duration = Duration::from_millis(30);

type Question = (Partition, oneshot::Sender<(Offset, Instant)>);

pub struct Pool(mpsc::Sender<Question>);

impl Pool {
    pub fn start(watermarks: Arc<Watermarks>) -> Self {
        let (questions, mut waiting) = mpsc::channel::<Question>(WAITING);
        thread::spawn(move || {
            let (mut round, mut paid_until) = (Vec::new(), Instant::now());
            // Only those that came before a request are answered by it.
            while waiting.blocking_recv_many(&mut round, WAITING) > 0 {
                let partitions: BTreeSet<_> =
                    round.iter().map(|(partition, _)| partition.clone()).collect();
                let (partitions, asked_at) = (Vec::from_iter(partitions), Instant::now());
                let ends =
                    watermarks.ask(&partitions, KafkaOffset::End, PATIENCE).unwrap_or_default();
                for (partition, answer) in round.drain(..) {
                    if let Some(&Ok(end)) =
                        partitions.binary_search(&partition).ok().and_then(|at| ends.get(at))
                    {
                        let _ = answer.send((end, asked_at));
                    }
                }
                paid_until = Instant::now().max(paid_until + PACE);
                thread::sleep(paid_until.duration_since(Instant::now()).saturating_sub(CREDIT));
            }
        });
        Self(questions)
    }

    /// `None` if the caller has to ask alone.
    pub async fn end(&self, partition: &Partition) -> Option<(Offset, Instant)> {
        let (answer, answered) = oneshot::channel();
        self.0.try_send((partition.clone(), answer)).ok()?;
        answered.await.ok()
    }
}
