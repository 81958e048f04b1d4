//! Tells an export which collections have been loading at any moment while it ran. The export may have only
//! a part of their objects, even if they are complete by the time that it ends.

use std::collections::BTreeSet;

use foldhash::HashMap;
use scrollgate_log::{NotCaughtUp, Offset, format::Incarnation};
use scrollgate_protocol::CollectionName;

use crate::{Control, copy::ControlCopy};

/// For each name, the incarnation whose loading state ended last, and the offset of the record that ended it.
pub type LoadingEnds = HashMap<CollectionName, (Incarnation, Offset)>;

/// A moment in this node's copy of the control topic.
pub struct LoadingMark {
    restarts: u64,
    ends: LoadingEnds,
}

impl ControlCopy {
    /// See [`Control::loaded_since`].
    pub fn loaded_since(
        &self,
        mark: &LoadingMark,
    ) -> Result<BTreeSet<(CollectionName, Incarnation)>, NotCaughtUp> {
        let state = self.trusted()?;
        if self.restarts != mark.restarts {
            return Err(NotCaughtUp("the control topic was restored during the export; try again"));
        }
        let mut loaded = BTreeSet::new();
        for (name, collection) in state.collections.iter() {
            let has_ended_since = state.loading_ends.get(name).is_some_and(|end| {
                end.0 == collection.incarnation && mark.ends.get(name) != Some(end)
            });
            if !collection.loading && !has_ended_since {
                loaded.insert((name.clone(), collection.incarnation));
            }
        }
        Ok(loaded)
    }
}

impl Control {
    /// Catches up, and marks this moment. An export calls this before it passes any lane's read barrier.
    pub async fn mark_loading(&self) -> Result<LoadingMark, NotCaughtUp> {
        self.catch_up().await?;
        let copy = self.copy.read();
        Ok(LoadingMark { restarts: copy.restarts, ends: copy.trusted()?.loading_ends.clone() })
    }

    /// Returns the live collections that have not been loading at any moment since `mark`. Does not catch up.
    pub fn loaded_since(
        &self,
        mark: &LoadingMark,
    ) -> Result<BTreeSet<(CollectionName, Incarnation)>, NotCaughtUp> {
        self.copy.read().loaded_since(mark)
    }
}
