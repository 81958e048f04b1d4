//! Starts a projection in a lane, and projects the objects that the lane already has.

use foldhash::HashSet;
use scrollgate_control::Catalog;
use scrollgate_log::{
    Lane, Offset,
    format::{Coverage, FeedEvent, FeedRecord, FillProgress, Incarnation, original_incarnation},
};
use scrollgate_protocol::{CollectionName, Digest, Feed, Origin, line::Rendered};
use scrollgate_view::{Error, FeedId};

use super::changes::OriginalChange;
use crate::writer::builder::{AfterEmptying, TransactionBuilder};

/// The maximum number of feeds that one call of [`TransactionBuilder::start_projections`] empties.
const MAX_EMPTIED_FEEDS: usize = 3_000;

/// Returns whether the catalog has the definition that the entry stands for.
pub fn is_current(entry: &Coverage, catalog: &Catalog) -> bool {
    let collection = catalog.get(&entry.collection);
    let projection = collection.and_then(|collection| collection.projection_at(entry.incarnation));
    projection.is_some_and(|projection| projection.token == entry.token)
}

/// Searches a commit record's entries, which are sorted by collection and incarnation.
pub(super) fn position(
    entries: &[Coverage],
    collection: &CollectionName,
    incarnation: Incarnation,
) -> Result<usize, usize> {
    entries.binary_search_by_key(&(collection, incarnation), |entry| {
        (&entry.collection, entry.incarnation)
    })
}

/// Returns a new entry for each of the catalog's projections that has none in `entries`.
pub(super) fn missing_entries(entries: &[Coverage], catalog: &Catalog) -> Vec<Coverage> {
    let all = catalog.values().flat_map(|collection| {
        collection.projections.values().map(|projection| Coverage {
            collection: collection.name.clone(),
            incarnation: projection.incarnation,
            token: projection.token,
            fill: None,
        })
    });
    all.filter(|new| position(entries, &new.collection, new.incarnation).is_err()).collect()
}

impl TransactionBuilder<'_> {
    /// Adds an entry to the commit record for each new projection. The snapshot must include everything
    /// that the writer has committed.
    ///
    /// A projection's feeds can already have records if the log has lost a commit record or a definition.
    /// Those feeds may have missed changes, so they are emptied first, in as many calls as that takes.
    pub fn start_projections(&mut self, lane: Lane) -> Result<(), Error> {
        let snapshot = self.context.snapshot;
        let entries = &self.transaction.commit_record.projections;
        let mut new_entries = missing_entries(entries, &self.context.collections);
        new_entries.retain(|entry| !self.context.unwritable.contains(&entry.collection));
        let starting: HashSet<_> =
            new_entries.iter().map(|entry| (entry.collection.clone(), entry.incarnation)).collect();
        let mut in_use = HashSet::default();
        let mut emptied = 0;
        for feed in snapshot.feeds_in_lane(lane, b"")? {
            let (id, state) = feed?;
            let kind = (id.feed.collection.clone(), id.incarnation);
            if state.is_unused() {
                continue;
            } else if !starting.contains(&kind) {
                in_use.insert(kind);
            } else if emptied == MAX_EMPTIED_FEEDS {
                return Ok(());
            } else {
                self.empty_feed(&id, AfterEmptying::NotLoading)?;
                emptied += 1;
            }
        }
        let heads = snapshot.partition_heads(lane)?;
        let entries = &mut self.transaction.commit_record.projections;
        for mut entry in new_entries {
            let original = (entry.collection.clone(), original_incarnation(entry.incarnation));
            entry.fill =
                heads.get(&entry.collection).filter(|_| in_use.contains(&original)).map(|head| {
                    FillProgress { ends_at: head.lane_sequence, ..FillProgress::default() }
                });
            entries.push(entry);
        }
        entries.sort_by_key(|entry| (entry.collection.clone(), entry.incarnation));
        Ok(())
    }

    /// Returns whether the projected feed's projection is being filled in this lane.
    pub(super) fn is_filling(&self, FeedId { feed, incarnation }: &FeedId) -> bool {
        let entries = &self.transaction.commit_record.projections;
        position(entries, &feed.collection, *incarnation).is_ok_and(|at| entries[at].fill.is_some())
    }

    /// Continues the fill of `entry` with the next records of its collection's partition.
    ///
    /// Only a record that is still the latest for its id is projected. Any later change has been projected
    /// when it was applied, or is further on in the partition. Compaction never removes such a record.
    pub fn fill(
        &mut self,
        entry: &Coverage,
        records: &[(Offset, FeedRecord)],
    ) -> Result<(), Error> {
        let commit = &self.transaction.commit_record;
        let Ok(index) = position(&commit.projections, &entry.collection, entry.incarnation) else {
            return Ok(());
        };
        let generation = commit.last_records.get(&entry.collection).map(|last| last.generation);
        let mut fill = commit.projections[index].fill;
        for (offset, record) in records {
            let Some(progress) = fill else { break };
            if Some(record.metadata.generation) != generation {
                continue;
            }
            if record.incarnation == original_incarnation(entry.incarnation) {
                self.fill_object(entry, record)?;
            }
            let done_to = record.metadata.lane_sequence;
            fill = (done_to < progress.ends_at).then_some(FillProgress {
                done_to,
                offset: *offset,
                ..progress
            });
        }
        self.transaction.commit_record.projections[index].fill = fill;
        Ok(())
    }

    fn fill_object(&mut self, entry: &Coverage, record: &FeedRecord) -> Result<(), Error> {
        let FeedEvent::Change { id, line, .. } = &record.event else { return Ok(()) };
        let (snapshot, overlays) = (self.context.snapshot, self.context.overlays);
        let feed = Feed { tenant: record.tenant.clone(), collection: entry.collection.clone() };
        let projected_id = FeedId { feed: feed.clone(), incarnation: entry.incarnation };
        let original_id = FeedId { feed, incarnation: record.incarnation };
        let original = self.feed_mut(&original_id)?;
        let is_damaged = original.is_damaged();
        let content = original
            .latest_change(snapshot, overlays, &original_id, id)?
            .filter(|latest| latest.lane_sequence == record.position())
            .and_then(|latest| latest.state.content);
        if content.is_none() && !is_damaged {
            return Ok(());
        }
        let parsed = Rendered::read(line).ok();
        let object = parsed.as_ref().and_then(Rendered::object).filter(|text| {
            content.is_some_and(|content| content.fingerprint == Digest::of(&[text.as_bytes()]))
        });
        if is_damaged || object.is_none() {
            return self.withhold(&projected_id);
        }
        let change = OriginalChange {
            id,
            object,
            meta: parsed.as_ref().and_then(Rendered::meta),
            erases: false,
            origin: Some(Origin::Backfill),
            traceparent: None,
        };
        self.project(&projected_id, &change)
    }

    /// Keeps a projected feed loading until its damaged original is emptied, or the projection is
    /// redefined. The feed could lack an object and still match its own checksum.
    pub(super) fn withhold(&mut self, projected_id: &FeedId) -> Result<(), Error> {
        if !self.feed_mut(projected_id)?.horizon.loading {
            self.report_gap(
                projected_id,
                None,
                "the original feed is damaged, so its projected feed stays loading; repair the feed, \
                 and then remove the projection and define it again",
            );
        }
        self.update_horizon(projected_id, |horizon| horizon.loading = true)
    }
}
