//! Exports all of a lane's feeds at one position, without holding a snapshot while the client reads.
//!
//! The lane is read in *passes*. Each pass takes the lane's position at its start, and writes the changes
//! between the previous pass's position and its own, in steps of one snapshot each. A change that is
//! superseded meanwhile may be left out, because a later pass has its successor. The passes get shorter,
//! and the first one that fits in a single step ends the export, at that snapshot's position.
//!
//! An export of recent changes is the same, except that its first pass starts at the earlier export's
//! position.

use std::{num::NonZeroU32, sync::Arc};

use scrollgate_control::{
    AncestorLane, Catalog,
    backup::{
        JsonLine,
        with_cursors::{FeedHeader, LanePoint, Line, write_change},
    },
};
use scrollgate_log::{
    Lane, ReadBarrier, Topic,
    format::{Coverage, SequenceGap, original_incarnation},
};
use scrollgate_protocol::{Digest, Epoch, Timestamp, limits::MIB, line::Rendered};
use scrollgate_runtime::BoxError;
use scrollgate_view::{Error, FeedId, FeedState, LaneState, Snapshot, SupersededFilter};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::{AWAITS_IMPORT, BackupWriter};
use crate::admin::restore::MAX_BODY_BYTES;

/// A step ends once it has written this much.
const STEP_BYTES: usize = 2 * MIB;
/// What a skipped line counts towards [`STEP_BYTES`], so that a step's duration is bounded too.
const SKIPPED_LINE_BYTES: usize = 64;
const MAX_PASSES: usize = 200;
/// A lane's gaps are imported in one request, whose limit includes the escaping.
const MAX_GAP_BYTES: usize = MAX_BODY_BYTES / 2;

pub const OTHER_DEPLOYMENT: &str = "the earlier export is of another deployment, or this one has lost \
                                    changes since then; make a full export";

/// What the rest of the export needs to know about a lane.
#[derive(Serialize, Deserialize)]
pub struct LaneSummary {
    pub point: LanePoint,
    pub ancestor: AncestorLane,
    pub projections: Vec<Coverage>,
}

/// Writes the changes in the range `from + 1..=to`.
struct Pass {
    from: u64,
    to: u64,
    /// The next step starts at the first feed whose key is at least this.
    next_feed_key: Vec<u8>,
    /// Set if the last step ended within that feed.
    within_feed: Option<FeedProgress>,
}

#[derive(Clone, Copy)]
struct FeedProgress {
    after: u64,
    /// As in a bootstrap, superseded changes up to here are left out, so deletes up to here may be purged.
    floor: u64,
}

/// One snapshot's share of a pass.
struct Step<'a, 's> {
    lane: Lane,
    snapshot: Snapshot<'s>,
    catalog: &'a Catalog,
    out: &'a mut Vec<u8>,
    skipped_lines: usize,
}

impl BackupWriter {
    pub(super) fn write_lane(
        &mut self,
        lane: Lane,
        since: Option<LanePoint>,
    ) -> Result<LaneSummary, BoxError> {
        let gateway = Arc::clone(&self.gateway);
        let (runtime, log) = (Handle::current(), &gateway.services.log);
        // A change that was answered with 202 may still be in the inbox.
        let (inbox_end, _) = runtime.block_on(log.high_watermark(&Topic::Inbox.partition(lane)))?;
        if gateway.view.backlog(lane, inbox_end) != Some(0) {
            runtime.block_on(gateway.services.inbox.flush_lane(lane))?;
        }

        let (mut reached, mut pass, mut passes) = (since, None::<Pass>, 0);
        while passes < MAX_PASSES {
            self.flush()?;
            // The barrier keeps a change out of the export once its erasure has been acknowledged.
            runtime.block_on(async {
                let lane_barrier = gateway.view.catch_up(lane, ReadBarrier::Watermark);
                tokio::try_join!(lane_barrier, gateway.control.catch_up())
            })?;
            let catalog = gateway.control.complete_catalog()?;
            if gateway.control.awaits_import() {
                return Err(AWAITS_IMPORT.into());
            }
            let out = &mut self.buffer;
            let mut run_step = |snapshot: Snapshot<'_>, state: LaneState| {
                let mut step =
                    Step { lane, snapshot, catalog: &catalog, out: &mut *out, skipped_lines: 0 };
                let point = step.locate(&state, log.id(), reached)?;
                let is_first_step = pass.is_none();
                let current = pass.get_or_insert_with(|| Pass {
                    from: reached.map_or(0, |reached| reached.position),
                    to: point.position,
                    next_feed_key: Vec::new(),
                    within_feed: None,
                });
                reached = Some(LanePoint { position: current.to, ..point });
                if !step.advance(current)? {
                    return Ok(None);
                }
                (pass, passes) = (None, passes + 1);
                is_first_step.then(|| step.summary(state, point, log.lanes())).transpose()
            };
            let result = gateway.view.read(|snapshot| {
                let result: Result<_, BoxError> = run_step(snapshot, snapshot.lane(lane)?);
                Ok(result)
            });
            match result {
                Ok(Ok(Some(summary))) => return Ok(summary),
                Ok(Ok(None)) | Err(Error::Unsettled) => {}
                Ok(Err(error)) => return Err(error),
                Err(error) => return Err(error.into()),
            }
        }
        Err(format!(
            "lane {lane} is being written faster than the export is being read; try again when there \
             are fewer writes, or closer to the gateway"
        )
        .into())
    }
}

impl Step<'_, '_> {
    /// Returns where the lane ends. Fails unless it continues from `earlier`, and has all of its records.
    fn locate(
        &self,
        state: &LaneState,
        log_id: &str,
        earlier: Option<LanePoint>,
    ) -> Result<LanePoint, BoxError> {
        let mut truncated = state.truncated.iter();
        if let Some((name, loss)) = truncated.find(|(name, _)| self.catalog.contains_key(*name)) {
            return Err(format!("{name}: {}", Error::Truncated(*loss)).into());
        }
        let imported_to = self.catalog.lineage.highest_position();
        let heads = self.snapshot.partition_heads(self.lane)?;
        let ends =
            heads.values().map(|head| head.lane_sequence).chain(state.lost_at.values().copied());
        let position = ends.fold(imported_to, u64::max);
        let identity = (log_id, state.generation, &state.lost_at, self.catalog.import.export);
        // Any JSON parser keeps a number of 53 bits exact.
        let identity = (Digest::of(&[&serde_json::to_vec(&identity)?]).0 >> 75) as u64;
        if let Some(earlier) = earlier {
            let is_lost = earlier.position != imported_to
                && self.snapshot.is_in_gap(self.lane, None, earlier.position)?;
            if earlier.identity != identity || earlier.position > position || is_lost {
                return Err(OTHER_DEPLOYMENT.into());
            }
        }
        Ok(LanePoint { position, identity })
    }

    fn summary(
        &self,
        state: LaneState,
        point: LanePoint,
        lanes: Lane,
    ) -> Result<LaneSummary, BoxError> {
        let gaps = self.snapshot.lane_gaps(self.lane)?;
        check_gaps_fit(self.lane, &gaps)?;
        let ancestor = AncestorLane {
            depth: self.catalog.lineage.depth(),
            lanes: NonZeroU32::try_from(lanes)?,
            lane: self.lane,
            position: point.position,
            generation: state.generation.unwrap_or(0),
            gaps,
            lost_at: state.lost_at,
        };
        Ok(LaneSummary { point, ancestor, projections: state.projections })
    }

    fn is_full(&self) -> bool {
        self.out.len() + self.skipped_lines * SKIPPED_LINE_BYTES >= STEP_BYTES
    }

    /// Continues the pass, and returns whether it is finished.
    fn advance(&mut self, pass: &mut Pass) -> Result<bool, BoxError> {
        for feed in self.snapshot.feeds_in_lane(self.lane, &pass.next_feed_key)? {
            let (id, state) = feed?;
            let progress = pass.within_feed.take();
            if state.changed_at <= pass.from {
                continue;
            }
            if self.is_full() {
                (pass.next_feed_key, pass.within_feed) = (id.key(), progress);
                return Ok(false);
            }
            let name = || format!("{} of {}", id.feed.collection, id.feed.tenant);
            let written = self.write_feed(&id, &state, pass, progress);
            if let Some(progress) = written.map_err(|error| format!("{}: {error}", name()))? {
                (pass.next_feed_key, pass.within_feed) = (id.key(), Some(progress));
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes a group of the feed's lines. Returns how far it got, unless it has finished the feed.
    fn write_feed(
        &mut self,
        id: &FeedId,
        state: &FeedState,
        pass: &Pass,
        progress: Option<FeedProgress>,
    ) -> Result<Option<FeedProgress>, BoxError> {
        let (snapshot, catalog, name) = (self.snapshot, self.catalog, &id.feed.collection);
        let header = FeedHeader {
            tenant: id.feed.tenant.clone(),
            collection: name.clone(),
            incarnation: id.incarnation,
            epoch: state.epoch,
            emptied_at: state.horizon.emptied_at,
            // After the first pass, the importer has these deletes, and purges them itself.
            purged_to: if pass.from == 0 { state.horizon.purged_to } else { 0 },
            loading: state.horizon.loading,
        };
        if catalog.is_removed(name, id.incarnation) {
            // An account cursor from before the end of a removed collection's feed must stay expired.
            if catalog.is_removed(name, original_incarnation(id.incarnation)) && state.head > 0 {
                let (epoch, emptied_at) = (Epoch::START, state.head);
                let emptied =
                    FeedHeader { epoch, emptied_at, purged_to: 0, loading: false, ..header };
                Line::Feed(emptied).write_to(self.out);
            }
            return Ok(None);
        }
        if !state.checksum_matches() {
            return Err(Error::Damaged.into());
        }
        let FeedProgress { mut after, floor } = match progress {
            Some(progress) => progress,
            None if pass.from > 0 => FeedProgress { after: pass.from, floor: 0 },
            None => {
                let history = catalog.get(name).map(|found| found.history.duration());
                let cutoff = history.map_or(Timestamp(0), |history| Timestamp::now().less(history));
                let floor = snapshot.newest_line_before(state, cutoff)?;
                FeedProgress { after: 0, floor: floor.max(state.horizon.min_cursor()) }
            }
        };
        if state.horizon.purged_to > after.max(floor).max(state.horizon.emptied_at) {
            return Err(
                "deletes were purged before they could be exported; make a full export, or \
                        raise the collection's tombstone_retention"
                    .into(),
            );
        }

        Line::Feed(header).write_to(self.out);
        let filter = SupersededFilter {
            floor: floor.max(state.horizon.min_cursor()),
            deleted_floor: 0,
            history_from: Timestamp(0),
        };
        for line in snapshot.timed_lines(state, after, filter)? {
            let ((position, text), time) = line?;
            if position > pass.to {
                break;
            } else if self.is_full() {
                return Ok(Some(FeedProgress { after, floor }));
            }
            after = position;
            let Some(text) = text else {
                self.skipped_lines += 1;
                continue;
            };
            // A superseded change gets the state of its id's latest one, which replaces it in the import.
            let object_id = Rendered::read(text).or(Err(Error::Damaged))?.object_id;
            let latest = snapshot.latest(state, &object_id)?.ok_or(Error::Damaged)?;
            write_change(self.out, (position, time), &latest.state, text)?;
        }
        // A feed that has changed since the pass began gets its checkpoint in a later one.
        if state.changed_at <= pass.to {
            let (count, checksum) = (state.tally.count, state.tally.checksum.to_string());
            Line::Checkpoint { sequence: state.sequence, count, checksum }.write_to(self.out);
        }
        Ok(None)
    }
}

/// Leaving a gap out would make the importer accept cursors from changes that a restore has lost.
fn check_gaps_fit(lane: Lane, gaps: &[SequenceGap]) -> Result<(), BoxError> {
    if serde_json::to_vec(gaps)?.len() <= MAX_GAP_BYTES {
        return Ok(());
    }
    Err(format!(
        "lane {lane} has been taken over {} times, which is more than an export can describe; \
         use --without-cursors",
        gaps.len()
    )
    .into())
}

#[cfg(test)]
mod tests {
    use scrollgate_control::backup::with_cursors::RecordTopic;

    use super::*;
    use crate::admin::restore::ImportPart;

    #[test]
    fn the_gaps_of_45_000_takeovers_can_be_imported_and_more_are_refused() {
        let mut gaps = Vec::<SequenceGap>::new();
        for takeover in 0..50_000_u64 {
            let after = gaps.last().map_or(0, |last| last.up_to + 1);
            // Multiplying by a large odd number spreads the lengths over the whole range.
            gaps.push(SequenceGap::new(
                after,
                [].into(),
                takeover.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            ));
        }
        let refusal = check_gaps_fit(0, &gaps).unwrap_err().to_string();
        assert!(refusal.contains("50000 times") && refusal.contains("--without-cursors"));
        gaps.truncate(45_000);
        check_gaps_fit(0, &gaps).unwrap();

        let ancestor = AncestorLane {
            depth: 0,
            lanes: NonZeroU32::MIN,
            lane: 0,
            position: 1,
            generation: 0,
            gaps,
            lost_at: [].into(),
        };
        let record = ancestor.into_record();
        let [key, value] =
            [record.key, record.value.unwrap()].map(|it| String::from_utf8(it.to_vec()).unwrap());
        let mut line = Vec::new();
        Line::Record { topic: RecordTopic::Control, key, value: Some(value) }.write_to(&mut line);
        assert!(line.len() <= MAX_BODY_BYTES);
        assert!(ImportPart::parse(&line, 1).is_ok());
    }
}
