//! Pooling questions about where partitions end, so that all lanes share one request to each broker.

use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

use rdkafka::Offset as KafkaOffset;
use tokio::sync::{mpsc, oneshot};

use super::client::Watermarks;
use crate::{Offset, Partition};

/// After this each asks alone, so that one dead leader holds up only its own partitions.
const PATIENCE: Duration = Duration::from_millis(100);
const WAITING: usize = 4096;

pub struct Pool(mpsc::Sender<(Partition, oneshot::Sender<Offset>)>);

impl Pool {
    pub fn start(watermarks: Arc<Watermarks>) -> Self {
        let (questions, mut waiting) =
            mpsc::channel::<(Partition, oneshot::Sender<Offset>)>(WAITING);
        thread::spawn(move || {
            let mut round = Vec::new();
            // Only those that came before a request are answered by it.
            while waiting.blocking_recv_many(&mut round, WAITING) > 0 {
                let partitions: BTreeSet<_> =
                    round.iter().map(|(partition, _)| partition.clone()).collect();
                let partitions = Vec::from_iter(partitions);
                let ends =
                    watermarks.ask(&partitions, KafkaOffset::End, PATIENCE).unwrap_or_default();
                for (partition, answer) in round.drain(..) {
                    if let Some(&Ok(end)) =
                        partitions.binary_search(&partition).ok().and_then(|at| ends.get(at))
                    {
                        let _ = answer.send(end);
                    }
                }
            }
        });
        Self(questions)
    }

    /// `None` if the caller has to ask alone.
    pub async fn end(&self, partition: &Partition) -> Option<Offset> {
        let (answer, answered) = oneshot::channel();
        self.0.try_send((partition.clone(), answer)).ok()?;
        answered.await.ok()
    }
}
