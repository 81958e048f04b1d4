//! Proof that a local copy of a partition has all that was acknowledged before now.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_protocol::limits;
use tokio::sync::{Mutex, watch};

use crate::{Log, Offset, Partition, Result};

/// How long after a successful probe the partition's leader is believed without another.
const LEADER_TRUSTED: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this node could not confirm within 5 s that it has caught up with the log")]
pub struct NotFresh;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// Cheap, but for up to 2 s a deposed leader can give an old one.
    Watermark,
    /// Certain.
    Probe,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    /// Counts the times that the copy began again. It makes offsets of two lives incomparable.
    life: u64,
    offset: Offset,
}

#[derive(Clone, Copy)]
struct Answer {
    asked_at: Instant,
    proof: Proof,
    goal: Result<Progress, NotFresh>,
}

#[derive(Default)]
struct Questions {
    last: Option<Answer>,
    probed_at: Option<Instant>,
    known_end: Offset,
}

pub struct Freshness {
    log: Arc<dyn Log>,
    partition: Partition,
    progress: watch::Sender<Progress>,
    questions: Arc<Mutex<Questions>>,
}

impl Freshness {
    pub fn new(log: Arc<dyn Log>, partition: Partition) -> Self {
        Self { log, partition, progress: watch::Sender::default(), questions: Arc::default() }
    }

    /// Notes that everything below `offset` has been applied.
    pub fn advance(&self, offset: Offset) {
        self.progress.send_if_modified(|now| std::mem::replace(&mut now.offset, offset) != offset);
    }

    /// Notes that the partition is being read from its start again.
    pub fn restart(&self) {
        self.progress.send_modify(|now| *now = Progress { life: now.life + 1, offset: 0 });
    }

    pub fn applied_to(&self) -> Offset {
        self.progress.borrow().offset
    }

    /// Waits until the copy has all that was acknowledged before this call, for up to 5 s.
    pub async fn catch_up(&self, proof: Proof) -> Result<(), NotFresh> {
        let caught_up = async {
            loop {
                let goal = self.ask(proof).await?;
                let mut progress = self.progress.subscribe();
                let reached = |now: &Progress| (now.life, now.offset) >= (goal.life, goal.offset);
                if progress.wait_for(reached).await.is_ok_and(|now| now.life == goal.life) {
                    return Ok(());
                }
            }
        };
        tokio::time::timeout(limits::FRESHNESS_WAIT, caught_up).await.unwrap_or(Err(NotFresh))
    }

    /// Callers share one question, but never one that was under way when they came: its answer
    /// may be older than a write that they know of.
    async fn ask(&self, proof: Proof) -> Result<Progress, NotFresh> {
        let arrived_at = Instant::now();
        let mut questions = Arc::clone(&self.questions).lock_owned().await;
        if let Some(last) = questions.last.filter(|l| l.asked_at > arrived_at && l.proof >= proof) {
            return last.goal;
        }
        let (log, partition) = (Arc::clone(&self.log), self.partition.clone());
        let applied = *self.progress.borrow();
        // A task of its own finishes the question for the others, should this caller go away.
        let question = tokio::spawn(async move {
            let asked_at = Instant::now();
            let goal = match questions.find_end(&*log, &partition, proof, applied.offset).await {
                // A partition that ends below what was read from it has been recreated.
                Ok(end) => Ok(Progress {
                    life: applied.life + u64::from(end < applied.offset),
                    offset: end,
                }),
                Err(error) => {
                    tracing::debug!(%partition, %error, "could not learn where a partition ends");
                    Err(NotFresh)
                }
            };
            questions.last = Some(Answer { asked_at, proof, goal });
            goal
        });
        question.await.unwrap_or(Err(NotFresh))
    }
}

impl Questions {
    async fn find_end(
        &mut self,
        log: &dyn Log,
        partition: &Partition,
        proof: Proof,
        applied: Offset,
    ) -> Result<Offset> {
        let trusted = self.probed_at.is_some_and(|at| at.elapsed() < LEADER_TRUSTED);
        if proof == Proof::Watermark
            && trusted
            && let Ok(ends) = log.ends(std::slice::from_ref(partition)).await
            && let [Ok(end)] = ends[..]
            && end >= self.known_end.max(applied)
        {
            self.known_end = end;
            return Ok(end);
        }
        let probed_at = Instant::now();
        self.known_end = log.probe(partition).await?;
        self.probed_at = Some(probed_at);
        Ok(self.known_end)
    }
}
