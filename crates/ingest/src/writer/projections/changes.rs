//! Turns a change to an original feed into the changes to its projected feeds.

use scrollgate_log::format::{FeedEvent, RejectRecord, original_incarnation};
use scrollgate_protocol::{Change, ObjectId, Origin, line};
use scrollgate_view::{Error, FeedId, LatestChange};

use crate::{
    erasure, guard,
    writer::builder::{AfterEmptying, TransactionBuilder},
};

/// The parts of an applied change that can reach a projected feed. The version is not among them, because
/// it would show how often, or when, hidden members have changed.
pub struct OriginalChange<'a> {
    pub id: &'a ObjectId,
    /// The object as compact JSON, or `None` for a delete.
    pub object: Option<&'a str>,
    pub meta: Option<&'a str>,
    pub erases: bool,
    pub origin: Option<Origin>,
    pub traceparent: Option<&'a String>,
}

impl TransactionBuilder<'_> {
    /// Returns the projected feeds that this transaction must keep in step with the feed `original`.
    pub fn projected_feeds(&self, original: &FeedId) -> Vec<FeedId> {
        let entries = &self.transaction.commit_record.projections;
        let first = entries.partition_point(|entry| entry.collection < original.feed.collection);
        entries[first..]
            .iter()
            .take_while(|entry| entry.collection == original.feed.collection)
            .filter(|entry| original_incarnation(entry.incarnation) == original.incarnation)
            .map(|entry| FeedId { feed: original.feed.clone(), incarnation: entry.incarnation })
            .collect()
    }

    /// Empties the projected feeds of `original`. One that has never had a record is left without any.
    pub fn empty_projected_feeds(&mut self, original: &FeedId) -> Result<(), Error> {
        for id in self.projected_feeds(original) {
            let feed = self.feed_mut(&id)?;
            if feed.sequence > 0 || feed.horizon.loading {
                self.empty_feed(&id, AfterEmptying::NotLoading)?;
            }
        }
        Ok(())
    }

    /// Adds a change to the projected feed `feed_id`, unless its readers would see no difference.
    pub fn project(&mut self, feed_id: &FeedId, original: &OriginalChange) -> Result<(), Error> {
        let collection = self.context.collections.get(&feed_id.feed.collection);
        let projection = collection.and_then(|found| found.projection_at(feed_id.incarnation));
        let projection = projection.expect("the builder keeps only current projections").clone();
        let projected = original.object.map(|text| projection.projector().apply(original.id, text));
        let object = projected.transpose().unwrap_or_else(|error| {
            let detail = format!("the object is left out, because after `rename` {error}");
            self.report_gap(feed_id, Some(original.id), &detail);
            None
        });
        let object = object.flatten();

        let (snapshot, overlays) = (self.context.snapshot, self.context.overlays);
        let (lane_sequence, time) = (self.next_lane_sequence(), self.now());
        let feed = self.feed_mut(feed_id)?;
        let stored = feed.latest_change(snapshot, overlays, feed_id, original.id)?;
        let old_content = stored.and_then(|stored| stored.state.content);
        // The `meta` of a change to an object that the readers cannot see is hidden with the object.
        let is_visible = object.is_some() || (original.object.is_none() && old_content.is_some());
        let meta = original.meta.filter(|_| is_visible && projection.definition.meta);
        let change = Change {
            feed: feed_id.feed.clone(),
            id: original.id.clone(),
            version: None,
            revision: 0,
            meta: meta.map(Into::into),
            object,
        };
        let mut state = guard::state_after(stored.as_ref(), &change);
        // A reader may have the object from an earlier definition. Without `where`, its id is no secret.
        let hides_no_ids = projection.definition.r#where.is_empty();
        let erases = original.erases && stored.as_ref().map_or(hides_no_ids, has_data_to_erase);
        if erases {
            erasure::record(&mut state, &change, lane_sequence);
        } else if state.content == old_content {
            return Ok(());
        }

        feed.sequence += 1;
        feed.tally.replace(old_content.map(|content| content.digest), state.digest());
        feed.objects.insert(change.id.clone(), LatestChange { state, lane_sequence, time });
        let (sequence, mark) = (feed.sequence, erasure::mark(&state, lane_sequence));
        // During a fill, another origin would mark the objects whose hidden members changed meanwhile.
        let origin =
            if self.is_filling(feed_id) { Some(Origin::Backfill) } else { original.origin };
        let line =
            line::render_marked(&change, sequence, &self.formatted_time, origin, mark).into();
        let traceparent = original.traceparent.cloned();
        self.transaction.projected_changes += 1;
        self.add_feed_record(feed_id, FeedEvent::Change { id: change.id, state, traceparent, line })
    }

    /// Tells the operator, through the rejects topic, that something is missing from a projected feed.
    pub(super) fn report_gap(&mut self, feed_id: &FeedId, id: Option<&ObjectId>, detail: &str) {
        let collection = self.context.collections.get(&feed_id.feed.collection);
        let mut projections = collection.into_iter().flat_map(|found| &found.projections);
        let found = projections.find(|(_, stored)| stored.incarnation == feed_id.incarnation);
        let detail = format!("projection {}: {detail}", found.map_or("", |(name, _)| name));
        self.transaction.projection_failures += 1;
        self.add_reject(RejectRecord {
            tenant: Some(feed_id.feed.tenant.clone()),
            collection: Some(feed_id.feed.collection.clone()),
            object_id: id.cloned(),
            code: "projection_failed".into(),
            detail,
            ..RejectRecord::default()
        });
    }
}

/// Returns whether a projected feed holds more about an id than an erasure without `meta`.
fn has_data_to_erase(stored: &LatestChange) -> bool {
    stored.state.erasure.is_none_or(|erasure| {
        erasure.lane_sequence != stored.lane_sequence || erasure.meta_hash != 0
    })
}
