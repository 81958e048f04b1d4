//! A lane's writer. It decides what waits in the inbox, and commits the changes, the receipts and
//! the lane's position in one transaction. What arrives during a commit makes the next.

mod draft;
mod inbox;
mod takeover;

use std::{
    collections::{BTreeSet, VecDeque},
    convert::Infallible,
    time::Duration,
};

use scrollgate_log::{Background, Lane, NotFresh, Transactor, format::Position};
use scrollgate_protocol::CollectionName;
use scrollgate_view::Status;

use crate::{Services, metrics::METRICS};
use draft::{Draft, Layer, Transaction};
use inbox::{Inbox, Item};

/// The most transactions that the writer runs ahead of the view.
const LAYERS: usize = 8;
/// Any wait that lasts this long ends in a new takeover, which makes no assumptions.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// Why a writer ends. Its tentative state goes with it.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error("the lane has moved, or the process is stopping")]
    Stopping,
    #[error("the transactor is spent")]
    Spent,
    #[error("the lane's topics no longer hold what its writer left")]
    LogChanged,
    #[error(
        "the inbox has been recreated, so changes that were answered with 202 may be lost, and this \
         lane has stopped; to go on, stop all workers, delete the positions topic, and start them"
    )]
    InboxRecreated,
    #[error("this worker has not caught up with the log in time")]
    Behind,
    #[error(transparent)]
    Log(#[from] scrollgate_log::Error),
}

impl From<NotFresh> for Halt {
    fn from(_: NotFresh) -> Self {
        Self::Behind
    }
}

impl From<scrollgate_view::Error> for Halt {
    fn from(error: scrollgate_view::Error) -> Self {
        match error {
            scrollgate_view::Error::Store(error) => Self::Log(error.into()),
            _ => Self::Behind,
        }
    }
}

pub struct Writer<'a> {
    services: &'a Services,
    background: &'a Background,
    lane: Lane,
    inbox: Inbox,
    transactor: Box<dyn Transactor>,
    position: Position,
    /// Commits that the view may not have yet, oldest first.
    layers: VecDeque<Layer>,
    /// Collections whose partition has lost its last records. They take no changes.
    damaged: BTreeSet<CollectionName>,
    /// Collections without a record in this lane, whose partition is known to be empty.
    known_empty: BTreeSet<CollectionName>,
}

/// Lets the writer's thread wait for `future`.
fn wait<T>(
    background: &Background,
    future: impl Future<Output = Result<T, Halt>>,
) -> Result<T, Halt> {
    let bounded = async { tokio::time::timeout(LONGEST_WAIT, future).await };
    background.block_on(bounded).ok_or(Halt::Stopping)?.unwrap_or(Err(Halt::Behind))
}

impl Writer<'_> {
    /// Also says whether it committed anything.
    pub fn run(mut self) -> (Halt, bool) {
        let first = self.position.inbox;
        let Err(halt) = self.decide_until_halted();
        (halt, self.position.inbox != first)
    }

    fn decide_until_halted(&mut self) -> Result<Infallible, Halt> {
        loop {
            let mut items = self.inbox.next()?;
            if self.background.is_stopping() {
                return Err(Halt::Stopping);
            }
            if self.contradicts(&self.services.view.status(self.lane).borrow()) {
                return Err(Halt::LogChanged);
            }
            if !items.is_empty() {
                let _spans: Vec<_> =
                    items.iter_mut().filter_map(|it| it.trace(self.lane)).collect();
                self.meet_new_collections(&items)?;
                let transaction = self.decide(&items)?;
                self.commit(transaction)?;
            }
            self.drop_applied_layers();
        }
    }

    /// Whether the view has found something that this writer does not know of.
    fn contradicts(&self, status: &Status) -> bool {
        if status.settled { !status.short.keys().eq(&self.damaged) } else { status.drained }
    }

    fn wait_for_view(&self, sequence: u64) -> Result<(), Halt> {
        let has_it = |status: &Status| {
            status.settled && status.position.as_ref().map_or(0, |at| at.sequence) >= sequence
        };
        let status = self.services.view.wait_for(self.lane, |s| has_it(s) || self.contradicts(s));
        let status = wait(self.background, async { Ok(status.await) })?;
        if self.contradicts(&status) { Err(Halt::LogChanged) } else { Ok(()) }
    }

    fn drop_applied_layers(&mut self) {
        let status = self.services.view.status(self.lane);
        let applied = status.borrow().position.as_ref().map_or(0, |position| position.sequence);
        self.layers.retain(|layer| layer.sequence > applied);
    }

    /// A partition that the position does not name could hold records all the same.
    fn meet_new_collections(&mut self, items: &[Item]) -> Result<(), Halt> {
        let Services { log, control, view } = self.services;
        let changes = items.iter().flat_map(|item| &item.batch).flat_map(|batch| &batch.changes);
        let names = changes.map(|queued| &queued.change.feed.collection);
        let known = control.collections();
        let is_new = |name: &&CollectionName| {
            let met = self.position.marks.contains_key(*name) || self.known_empty.contains(*name);
            !met || !known.contains_key(*name)
        };
        let new: BTreeSet<_> = names.filter(is_new).cloned().collect();
        if new.is_empty() {
            return Ok(());
        }
        let status = wait(self.background, async {
            control.catch_up().await?;
            let collections = control.collections();
            for collection in new.iter().filter_map(|name| collections.get(name)) {
                log.keep_history(&collection.name, collection.history.duration()).await?;
            }
            Ok(view.drain(self.lane).await)
        })?;
        if self.contradicts(&status) {
            return Err(Halt::LogChanged);
        }
        self.known_empty
            .extend(new.into_iter().filter(|name| control.collections().contains_key(name)));
        Ok(())
    }

    fn decide(&mut self, items: &[Item]) -> Result<Transaction, Halt> {
        if self.layers.len() >= LAYERS {
            self.wait_for_view(self.layers[0].sequence)?;
            self.drop_applied_layers();
        }
        loop {
            let decided = self.services.view.read(|snapshot| {
                if snapshot.short(self.lane)? != self.damaged {
                    return Ok(None);
                }
                let mut draft = Draft::new(self.services, snapshot, &self.layers, &self.position);
                items.iter().try_for_each(|item| draft.decide(item))?;
                Ok(Some(draft.finish()))
            });
            match decided {
                Err(scrollgate_view::Error::Unsettled) => {
                    self.wait_for_view(self.position.sequence)?
                }
                decided => return decided?.ok_or(Halt::LogChanged),
            }
        }
    }

    fn commit(&mut self, transaction: Transaction) -> Result<(), Halt> {
        let Transaction { records, outcomes, layer, position } = transaction;
        METRICS.commit_seconds.observe_closure_duration(|| self.transactor.commit(records))?;
        outcomes.into_iter().for_each(|outcome| METRICS.count(outcome));
        if position.sequence > self.position.sequence {
            self.layers.push_back(layer);
        }
        self.position = position;
        if self.transactor.is_spent() { Err(Halt::Spent) } else { Ok(()) }
    }
}
