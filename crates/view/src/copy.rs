//! Copies a whole lane out of a view, and into another view that does not have it. Snapshots are built on
//! this. `tables::copy` defines the chunks of which a copy consists.
//!
//! A lane that has been loaded is in the same state as one that a node finds in its cache after a restart.
//! It is unsettled, and passes the same checks against the log before it is served.

use std::{io, sync::atomic::Ordering, time::Instant};

use scrollgate_log::{Lane, Offset};
use scrollgate_store::{Result, Store};
use tokio::sync::{
    mpsc::{self, error::TryRecvError},
    oneshot,
};

use crate::{
    Snapshot, View,
    tables::{
        ViewWriter,
        copy::{self, PartialLane},
    },
};

/// A point in a lane's history that a copy includes.
pub struct CopyPosition {
    /// The lane's `positions` partition had been applied up to this offset.
    pub offset: Offset,
    /// The lane sequence of the last commit record before `offset`.
    pub sequence: u64,
    /// The last sequence of each of the lane's gaps, in ascending order.
    pub gaps: Vec<u64>,
}

/// Why [`View::copy_lane`] failed. It may be tried again.
#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the lane is not settled")]
    Unsettled,
    #[error("the copy gave way to the view, which had to enlarge its store")]
    StoreGrowing,
    #[error(transparent)]
    Store(#[from] scrollgate_store::Error),
    #[error(transparent)]
    Output(io::Error),
}

/// What a [`CopySource`] sends to the view.
pub enum CopyEvent {
    /// A copy begins. The view discards any earlier one that has not ended.
    Begin,
    /// The copy's next chunk, exactly as [`View::copy_lane`] produced it.
    Chunk(Vec<u8>),
    /// The copy is complete. The view confirms that it has stored it.
    End(oneshot::Sender<()>),
}

/// Supplies copies of the lanes that a view starts to follow without having any of their records.
pub trait CopySource: Send + Sync {
    /// Starts to fetch a copy of `lane` that was made by a view with this [`View::copy_kind`]. This must not
    /// block. If the channel closes before [`CopyEvent::End`], the view reads the whole lane from the log.
    fn fetch(&self, lane: Lane, kind: &str) -> mpsc::Receiver<CopyEvent>;
}

impl View {
    /// Describes the log, the layout and the contents of this view. Only views of the same kind can load
    /// each other's copies.
    pub fn copy_kind(&self) -> &str {
        &self.copy_kind
    }

    /// Returns a time before which a copy of the lane would have every committed change, or `None` if the
    /// lane must not be copied.
    ///
    /// A lane without a gap is not copied, because nothing would reveal a later restore of the log. Such a
    /// lane has had no change at format level 2.
    pub fn copyable_as_of(&self, lane: Lane) -> Option<Instant> {
        let status = self.lanes[lane as usize].status.borrow();
        let has_gap = status.last_commit.as_ref().is_some_and(|commit| commit.skipped > 0);
        status.confirmed_at.filter(|_| status.settled && has_gap)
    }

    /// Passes a consistent copy of a settled lane to `output`, in chunks of a few megabytes.
    ///
    /// The view keeps running, but its store cannot reuse space until this returns. So `output` must not
    /// wait for the network.
    pub fn copy_lane(
        &self,
        lane: Lane,
        mut output: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<CopyPosition, CopyError> {
        // An update is stored before it is announced, so the rows include at least this status.
        let status = self.status(lane).borrow().clone();
        let commit = status.last_commit.filter(|_| status.settled).ok_or(CopyError::Unsettled)?;
        let result = self.store.read(|rows| {
            if !Snapshot::new(rows, self.lanes()).lane_unchecked(lane)?.settled {
                return Err(CopyError::Unsettled);
            }
            let mut chunk = Vec::new();
            copy::for_each_entry(rows, self.lanes(), lane, |entry| {
                // The follower and all readers are waiting for this transaction to end.
                if self.store.is_waiting_to_grow() {
                    return Err(CopyError::StoreGrowing);
                }
                if chunk.len() >= copy::CHUNK_BYTES {
                    output(&chunk).map_err(CopyError::Output)?;
                    chunk.clear();
                }
                Ok(entry.encode(&mut chunk)?)
            })?;
            output(&chunk).map_err(CopyError::Output)?;
            let gaps = copy::gap_ends(rows, lane)?;
            Ok(CopyPosition { offset: status.applied_to, sequence: commit.sequence, gaps })
        });
        if matches!(&result, Err(CopyError::Store(error)) if error.is_corruption()) {
            self.is_corrupt.store(true, Ordering::Relaxed);
        }
        result
    }
}

/// A lane that is waiting for its copy, or is storing it. The follower does not read the lane meanwhile.
pub struct LaneLoad {
    pub lane: Lane,
    events: mpsc::Receiver<CopyEvent>,
    /// `None` while the rows of an unfinished copy are being deleted.
    partial: Option<PartialLane>,
    /// Whether the load ends after that deletion.
    has_failed: bool,
}

impl LaneLoad {
    pub fn start(source: &dyn CopySource, lane: Lane, kind: &str) -> Self {
        let partial = Some(PartialLane::new(lane));
        Self { lane, events: source.fetch(lane, kind), partial, has_failed: false }
    }

    /// Stores the chunks that have arrived, until `deadline`. Returns whether the load is over, in which
    /// case the store has either the whole copy or nothing of the lane.
    ///
    /// One event is handled even after the deadline, so that a lane without a copy does not have to wait
    /// until the other lanes have stored theirs.
    pub fn step(
        &mut self,
        store: &Store,
        writer: &mut ViewWriter,
        deadline: Instant,
    ) -> Result<bool> {
        let mut is_first = true;
        while std::mem::take(&mut is_first) || Instant::now() < deadline {
            let Some(partial) = &mut self.partial else {
                if store.write(|txn| writer.delete_lane_rows(txn, self.lane))? {
                    if self.has_failed {
                        return Ok(true);
                    }
                    self.partial = Some(PartialLane::new(self.lane));
                }
                continue;
            };
            let is_valid = match self.events.try_recv() {
                Err(TryRecvError::Empty) => break,
                event @ (Ok(CopyEvent::Begin) | Err(TryRecvError::Disconnected)) => {
                    (self.partial, self.has_failed) = (None, event.is_err());
                    continue;
                }
                Ok(CopyEvent::Chunk(chunk)) => {
                    store.write(|txn| partial.store_chunk(txn, writer, &chunk))?
                }
                Ok(CopyEvent::End(confirmation)) => {
                    if store.write(|txn| partial.finish(txn, writer))? {
                        let _ = confirmation.send(());
                        return Ok(true);
                    }
                    false
                }
            };
            if !is_valid {
                tracing::warn!(lane = self.lane, "ignoring a snapshot: its rows are malformed");
                (self.partial, self.has_failed) = (None, true);
            }
        }
        Ok(false)
    }
}
