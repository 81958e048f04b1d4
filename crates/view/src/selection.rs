//! Which lanes a view copies. A gateway's lanes are fixed, but a worker starts and stops following
//! lanes while it runs. `follower/lane_changes.rs` carries the changes out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use scrollgate_log::{Lane, Offset, format::CopyState};
use tokio::sync::watch;

use crate::{CopySource, LaneStatus, View};

/// A copy is warm if it has everything that the log had this long ago.
const WARM_AGE: Duration = Duration::from_secs(5);

/// The lanes that a view starts with.
pub struct LaneSelection {
    /// The lanes that the view always copies, in ascending order.
    pub fixed: Vec<Lane>,
    /// A worker's view also copies the lanes that are passed to [`View::follow`], and reads the commit
    /// records of all others.
    pub is_worker: bool,
    /// Where to look for a lane before reading it from the start of the log.
    pub copy_source: Option<Arc<dyn CopySource>>,
}

/// What the follower and the rest of the process tell each other about the choice of lanes.
pub struct SharedSelection {
    pub is_worker: bool,
    pub copy_source: Option<Arc<dyn CopySource>>,
    /// The lanes to copy, including the fixed ones.
    pub wanted: watch::Sender<BTreeSet<Lane>>,
    /// The lanes that are being copied. A copy that has ever caught up is [`CopyState::Behind`] here,
    /// and the lane's status shows whether it is warm.
    pub copies: Mutex<BTreeMap<Lane, CopyState>>,
    /// For each lane that is neither fixed nor settled, the last decided inbox offset according to
    /// the newest commit record that has been read.
    pub decided: Vec<watch::Sender<Option<Offset>>>,
}

impl SharedSelection {
    pub fn new(selection: &LaneSelection, lanes: Lane) -> Self {
        Self {
            is_worker: selection.is_worker,
            copy_source: selection.copy_source.clone(),
            wanted: watch::Sender::new(selection.fixed.iter().copied().collect()),
            copies: Mutex::default(),
            decided: (0..lanes).map(|_| watch::Sender::default()).collect(),
        }
    }
}

impl View {
    /// Makes the view copy `lanes` besides its fixed ones, and delete its copies of all others. The
    /// change takes effect shortly after the call. Until the first call, a worker's view follows the
    /// lanes that it has stored.
    pub fn follow(&self, mut lanes: BTreeSet<Lane>) {
        lanes.retain(|&lane| lane < self.lanes());
        lanes.extend(self.followed());
        self.selection.wanted.send_if_modified(|wanted| {
            let is_modified = *wanted != lanes;
            *wanted = lanes;
            is_modified
        });
    }

    /// Returns the state of each copy that the view has, and has not been told to delete.
    pub fn copies(&self) -> BTreeMap<Lane, CopyState> {
        let mut copies = self.selection.copies.lock().clone();
        copies.retain(|lane, _| self.selection.wanted.borrow().contains(lane));
        for (&lane, state) in &mut copies {
            let confirmed_at = self.lanes[lane as usize].status.borrow().confirmed_at;
            if confirmed_at.is_some_and(|time| time.elapsed() < WARM_AGE) {
                *state = CopyState::Warm;
            }
        }
        copies
    }

    /// Returns the lanes that readiness depends on: the fixed ones, and those that have caught up once.
    /// A worker that is loading one more lane can still do all of its work.
    pub fn established(&self) -> Vec<Lane> {
        let copies = self.selection.copies.lock();
        let has_caught_up = |lane| copies.get(&lane) >= Some(&CopyState::Behind);
        (0..self.lanes()).filter(|&lane| self.is_fixed(lane) || has_caught_up(lane)).collect()
    }

    pub fn is_fixed(&self, lane: Lane) -> bool {
        self.followed().binary_search(&lane).is_ok()
    }

    /// Returns whether the view reads the lane's commit records, with or without a copy of the lane.
    pub fn reads_commits_of(&self, lane: Lane) -> bool {
        self.selection.is_worker || self.is_fixed(lane)
    }

    /// Returns the number of undecided offsets in the lane's inbox, which ends at `inbox_end`, or
    /// `None` if the view cannot tell.
    pub fn backlog(&self, lane: Lane, inbox_end: Offset) -> Option<u64> {
        let read = *self.selection.decided[lane as usize].borrow();
        let status = self.lanes[lane as usize].status.borrow();
        if status.settled {
            return Some(status.backlog(inbox_end));
        }
        read.map(|last| inbox_end.saturating_sub(last + 1))
    }

    /// Waits, without a timeout, until the lane's writer has decided the inbox record at `offset`. The
    /// view must [read the lane's commit records](Self::reads_commits_of), but needs no copy of it.
    pub async fn wait_until_decided(&self, lane: Lane, offset: Offset) {
        let applied =
            self.wait_for(lane, |status: &LaneStatus| status.last_decided() >= Some(offset));
        let mut decided = self.selection.decided[lane as usize].subscribe();
        let read = async { drop(decided.wait_for(|&last| last >= Some(offset)).await) };
        tokio::select! {
            _ = applied => {}
            () = read => {}
        }
    }
}
