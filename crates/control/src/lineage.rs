//! What a deployment knows about the deployments that its data was imported from, so that it can tell which
//! of their cursors are still valid. These are stored formats of level 2.
//!
//! An imported change keeps its lane sequence, and each deployment continues above the highest one that it
//! has imported. So a tenant's sequences fall into consecutive ranges: one for each *ancestor*, oldest
//! first, and then the deployment's own. The ancestor whose range has a cursor decides whether it is valid.

use std::{collections::BTreeMap, num::NonZeroU32, sync::Arc};

use scrollgate_log::{Lane, format::SequenceGap, lane_of};
use scrollgate_protocol::{CollectionName, Tenant};
use serde::{Deserialize, Serialize};

/// One lane of an exported deployment, as it was at the export.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AncestorLane {
    /// The number of ancestors that the exported deployment had itself.
    pub depth: u32,
    /// The exported deployment's number of lanes.
    pub lanes: NonZeroU32,
    pub lane: Lane,
    /// The export has the lane's changes up to this lane sequence.
    pub position: u64,
    pub generation: u64,
    /// In ascending order.
    pub gaps: Vec<SequenceGap>,
    /// See [`CommitRecord::lost_at`](scrollgate_log::format::CommitRecord::lost_at).
    pub lost_at: BTreeMap<CollectionName, u64>,
}

/// The lanes of all ancestors, by depth and lane. It is empty if nothing has been imported.
#[derive(Debug, Clone, Default)]
pub struct Lineage(BTreeMap<u32, BTreeMap<Lane, Arc<AncestorLane>>>);

impl Lineage {
    /// Adds a lane, unless a later export of it is known.
    pub(crate) fn insert(&mut self, new: Arc<AncestorLane>) {
        let lanes = self.0.entry(new.depth).or_default();
        if lanes.get(&new.lane).is_none_or(|old| old.position <= new.position) {
            lanes.insert(new.lane, new);
        }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<AncestorLane>> {
        self.0.values().flat_map(BTreeMap::values)
    }

    /// Returns the number of ancestors.
    pub fn depth(&self) -> u32 {
        self.0.len() as u32
    }

    /// Returns whether there is an ancestor, and none lacks a lane.
    pub fn is_complete(&self) -> bool {
        let has_all_lanes =
            |it: &Arc<AncestorLane>| self.0[&it.depth].len() == it.lanes.get() as usize;
        !self.0.is_empty() && self.all().all(has_all_lanes)
    }

    /// Returns a lane sequence that no imported change exceeds, and that is below all of the deployment's
    /// own changes.
    pub fn highest_position(&self) -> u64 {
        self.all().map(|lane| lane.position).max().unwrap_or(0)
    }

    /// Iterates over the tenant's lane in each ancestor, oldest first.
    fn lanes_of<'a>(&'a self, tenant: &'a Tenant) -> impl Iterator<Item = &'a AncestorLane> {
        self.0.values().filter_map(move |lanes| {
            let count = lanes.values().next()?.lanes.get();
            lanes.get(&lane_of(tenant, count)).map(Arc::as_ref)
        })
    }

    /// Returns whether a cursor with this lane sequence comes from changes that an ancestor had lost, or
    /// made after its export. Returns `None` if the sequence is beyond all ancestors, so that the
    /// deployment's own gaps decide. `collection` is `None` for an account.
    pub fn is_lost(
        &self,
        tenant: &Tenant,
        collection: Option<&CollectionName>,
        sequence: u64,
    ) -> Option<bool> {
        let lane = self.lanes_of(tenant).find(|lane| sequence <= lane.position)?;
        let next_gap = lane.gaps.get(lane.gaps.partition_point(|gap| gap.up_to < sequence));
        Some(next_gap.is_some_and(|gap| gap.contains(collection, sequence)))
    }

    /// Returns the generation on which the epoch of the tenant's account depends, given that of its lane.
    ///
    /// An import sets every lane's generation to 0, so the result is the oldest ancestor's generation. It
    /// changes if any of the later lanes has lost its commit records, and so got a random generation.
    pub fn account_generation(&self, tenant: &Tenant, own: u64) -> u64 {
        self.lanes_of(tenant).fold(own, |combined, lane| combined ^ lane.generation)
    }

    /// Iterates over the partitions that the tenant's earlier lanes have lost.
    pub fn losses<'a>(
        &'a self,
        tenant: &'a Tenant,
    ) -> impl Iterator<Item = (&'a CollectionName, &'a u64)> {
        self.lanes_of(tenant).flat_map(|lane| &lane.lost_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_of_sequences_is_decided_by_its_own_ancestor() {
        let mut lineage = Lineage::default();
        // The second deployment skipped everything up to 200, including what the first wrote after 120.
        for (depth, position, gaps) in
            [(0, 120, [(0, 100), (105, 110)]), (1, 230, [(0, 200), (210, 220)])]
        {
            let gaps =
                gaps.map(|(after, up_to)| SequenceGap { after, up_to, survivors: [].into() });
            lineage.insert(Arc::new(AncestorLane {
                depth,
                lanes: NonZeroU32::MIN,
                lane: 0,
                position,
                generation: 0,
                gaps: gaps.into(),
                lost_at: BTreeMap::new(),
            }));
        }
        let tenant = "acme".parse().unwrap();
        let valid = (0..=230).filter(|&at| lineage.is_lost(&tenant, None, at) == Some(false));
        let expected = [0..=0, 101..=105, 111..=120, 201..=210, 221..=230].into_iter().flatten();
        assert_eq!(Vec::from_iter(valid), Vec::from_iter(expected));
        assert_eq!(lineage.is_lost(&tenant, None, 231), None);
    }
}
