//! Applies the steps of an import to a lane. [`ImportRecord`] describes them.
//!
//! While a lane is open for an import, its writer rejects other changes, and runs no retention pass and no
//! projection. Any of those would write a record with one of the lane's own sequences, and a later imported
//! change could then not be placed after it.

use scrollgate_log::{
    Lane, Topic,
    format::{
        Coverage, ExportId, FeedEvent, FillProgress, Horizon, ImportProgress, ImportRecord,
        ImportStep, ImportedChange, ImportedFeed, ObjectState, SequenceGap,
    },
};
use scrollgate_protocol::{Epoch, Tally};
use scrollgate_view::{Error, FeedId, LatestChange};

use super::{
    Writer, WriterError,
    builder::TransactionBuilder,
    projections::{ProjectionWork, fill},
    wait,
};

impl Writer<'_> {
    /// The last step of an import depends on the imported collections, and on where their partitions end.
    pub(super) fn prepare_to_finish_import(&mut self) -> Result<(), WriterError> {
        let control = &self.services.control;
        wait(self.tasks, async { Ok(control.catch_up().await?) })?;
        self.projections = ProjectionWork::default();
        self.wait_for_view(self.last_commit.sequence)
    }
}

impl TransactionBuilder<'_> {
    pub(super) fn import(&mut self, record: &ImportRecord) -> Result<(), Error> {
        let ImportRecord { export, step, .. } = record;
        let commit = &mut self.transaction.commit_record;
        let is_current = commit.import.as_ref().is_some_and(|it| it.export == Some(*export));
        let is_open = is_current && commit.is_importing();
        match step {
            // A late copy of the record must not open the lane again.
            ImportStep::Open if !is_current && commit.accepts_import() => self.open_import(*export),
            ImportStep::Cancel if is_open => {
                let progress = self.import_progress();
                (progress.export, progress.is_open) = (None, false);
            }
            ImportStep::Feeds(feeds) if is_open => {
                feeds.iter().try_for_each(|feed| self.import_feed(feed))?;
            }
            ImportStep::Finish { highest_position, projections, lane } if is_open => {
                self.finish_import(*lane, *highest_position, projections)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn import_progress(&mut self) -> &mut ImportProgress {
        self.transaction.commit_record.import.get_or_insert_default()
    }

    fn open_import(&mut self, export: ExportId) {
        let progress = self.import_progress();
        (progress.export, progress.is_open) = (Some(export), true);
    }

    fn fail_import(&mut self, FeedId { feed, .. }: &FeedId, problem: &str) {
        let failure = || format!("{} of {} {problem}", feed.collection, feed.tenant);
        self.import_progress().failure.get_or_insert_with(failure);
    }

    fn import_feed(&mut self, imported: &ImportedFeed) -> Result<(), Error> {
        let ImportedFeed { feed, incarnation, epoch, horizon, changes, checkpoint } = imported;
        let id = FeedId { feed: feed.clone(), incarnation: *incarnation };
        if self.context.unwritable.contains(&feed.collection) || self.feed_mut(&id)?.is_damaged() {
            self.fail_import(&id, "cannot be written, because it or its topic is damaged");
            return Ok(());
        }
        let stored = self.feed_mut(&id)?;
        if horizon.emptied_at < stored.horizon.emptied_at {
            // This is a repeat from before the feed was emptied.
            return Ok(());
        }
        if *epoch != Epoch::START && stored.epoch != *epoch {
            stored.epoch = *epoch;
            self.add_feed_record(&id, FeedEvent::Epoch(*epoch))?;
        }
        let stored = self.feed_mut(&id)?;
        if horizon.emptied_at > stored.horizon.emptied_at {
            stored.tally = Tally::default();
        }
        self.update_horizon(&id, |old| {
            *old = Horizon { purged_to: old.purged_to.max(horizon.purged_to), ..*horizon };
        })?;
        for change in changes {
            self.import_change(&id, change)?;
        }

        let Some((sequence, tally)) = *checkpoint else { return Ok(()) };
        let stored = self.feed_mut(&id)?;
        if stored.sequence <= sequence && stored.tally != tally {
            let problem =
                format!("has arrived with {}, but was exported with {tally}", stored.tally);
            self.fail_import(&id, &problem);
        } else if stored.sequence < sequence {
            // The feed's last changes have been purged or emptied, but the next one must count on from them.
            stored.sequence = sequence;
            let horizon = stored.horizon;
            self.add_feed_record(&id, FeedEvent::Horizon(horizon))?;
        }
        Ok(())
    }

    fn import_change(&mut self, feed_id: &FeedId, change: &ImportedChange) -> Result<(), Error> {
        let ImportedChange { id, position, sequence, time, state, erasure, line } = change.clone();
        let (snapshot, overlays) = (self.context.snapshot, self.context.overlays);
        let feed = self.feed_mut(feed_id)?;
        if sequence <= feed.sequence {
            // This is a repeat.
            return Ok(());
        }
        let state = ObjectState { erasure, ..state };
        let old = feed.latest_change(snapshot, overlays, feed_id, &id)?;
        feed.sequence = sequence;
        feed.tally.replace(old.and_then(|old| old.state.digest()), state.digest());
        feed.objects.insert(id.clone(), LatestChange { state, lane_sequence: position, time });
        let event = FeedEvent::Change { id, state, traceparent: None, line };
        self.add_record(feed_id, event, Some((position, time)))
    }

    /// The snapshot must include everything that the writer has committed.
    fn finish_import(
        &mut self,
        lane: Lane,
        highest_position: u64,
        projections: &[Coverage],
    ) -> Result<(), Error> {
        let heads = self.context.snapshot.partition_heads(lane)?;
        let mut projections = projections.to_vec();
        projections.retain(|entry| fill::is_current(entry, &self.context.collections));
        projections.sort_by_key(|entry| (entry.collection.clone(), entry.incarnation));
        for entry in &mut projections {
            // An unfinished fill starts again. It writes only what the projected feeds lack.
            entry.fill = entry.fill.and(heads.get(&entry.collection)).map(|head| FillProgress {
                ends_at: head.lane_sequence,
                ..FillProgress::default()
            });
        }

        // The lane continues at a random distance above every imported position. A cursor for a change that
        // the exported deployment has made since is then in a gap, or beyond the lane's end.
        self.pending_gap = None;
        let transaction = &mut self.transaction;
        let commit = &mut transaction.commit_record;
        let above = commit.sequence.max(highest_position);
        let gap = SequenceGap {
            after: commit.sequence,
            ..SequenceGap::new(above, [].into(), rand::random())
        };
        transaction.records.push((Topic::Positions, gap.to_record()));
        commit.skip(&gap);
        // See `Lineage::account_generation`.
        commit.generation = 0;
        commit.projections = projections;
        let finished_at = Some(commit.sequence);
        transaction.overlay.gap = Some(gap);
        let progress = self.import_progress();
        (progress.is_open, progress.finished_at) = (false, finished_at);
        Ok(())
    }
}
