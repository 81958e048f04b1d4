//! Reads what a node must know about an existing log before it starts. Every function blocks.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    time::{Duration, Instant},
};

use scrollgate_protocol::limits::MIB;

use crate::{
    Entry, Error, Lane, Offset, Partition, ReadOnlyLog, Result, Topic,
    format::{CommitRecord, Deployment, FeedRecord, SequenceGap},
    lane_of,
};

const POLL_TIMEOUT: Duration = Duration::from_millis(5);
/// A scan fails if it gets no record for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How many offsets at the end of a partition are searched for a commit record first.
const RECENT_OFFSETS: Offset = 64;
/// How many offsets of each feed partition are checked for tenants that are in the wrong lane.
const SAMPLED_OFFSETS: Offset = 1_000;

/// Returns the last commit record of each lane below `lanes` that has one.
pub fn last_commits(log: &dyn ReadOnlyLog, lanes: Lane) -> Result<BTreeMap<Lane, CommitRecord>> {
    let mut commits = BTreeMap::new();
    let mut ranges = readable_ranges(log, Topic::Positions.partitions(lanes))?;
    // Probes follow the last commit record of an idle lane, so it may be far from the end.
    for offsets in [RECENT_OFFSETS, Offset::MAX] {
        let last_offsets =
            |range: &Range<Offset>| range.end.saturating_sub(offsets).max(range.start)..range.end;
        let ends = ranges.iter().map(|(partition, range)| (partition.clone(), last_offsets(range)));
        scan(log, ends.collect(), |entry| {
            if let Ok(commit) = CommitRecord::from_record(&entry.record) {
                commits.insert(entry.partition.lane, commit);
            }
            ControlFlow::<()>::Continue(())
        })?;
        ranges.retain(|partition, range| {
            !commits.contains_key(&partition.lane) && range.end - range.start > offsets
        });
    }
    Ok(commits)
}

/// What a lane's `positions` partition shows of the lane's past.
pub struct LaneHistory {
    /// Every gap, with the offset of its record.
    pub gaps: Vec<(Offset, SequenceGap)>,
    /// The offset at which the partition ends.
    pub end: Offset,
    /// The lane sequence of the last commit record, or 0 if there is none.
    pub sequence: u64,
}

/// Reads the lane's whole `positions` partition.
pub fn lane_history(log: &dyn ReadOnlyLog, lane: Lane) -> Result<LaneHistory> {
    let ranges = readable_ranges(log, [Topic::Positions.partition(lane)])?;
    let end = ranges.values().next().map_or(0, |range| range.end);
    let (mut gaps, mut last_commit) = (Vec::new(), None);
    scan(log, ranges, |entry| {
        if !SequenceGap::is_gap(&entry.record) {
            last_commit = Some(entry.record);
        } else if let Ok(gap) = SequenceGap::from_record(&entry.record) {
            gaps.push((entry.offset, gap));
        }
        ControlFlow::<()>::Continue(())
    })?;
    let last_commit = last_commit.and_then(|record| CommitRecord::from_record(&record).ok());
    Ok(LaneHistory { gaps, end, sequence: last_commit.map_or(0, |commit| commit.sequence) })
}

/// Returns the number of lanes that the log has been written with. Returns `None` if the log does not
/// show it, in which case nothing in the log contradicts `assumed`.
///
/// `partitions` is the partition count of the positions topic.
pub(crate) fn stored_lanes(
    log: &dyn ReadOnlyLog,
    partitions: Lane,
    assumed: Lane,
) -> Result<Option<Lane>> {
    let deployment = scan(log, readable_ranges(log, Topic::Control.partitions(1))?, |entry| {
        match Deployment::from_record(&entry.record) {
            Ok(deployment) if entry.record.key == Deployment::KEY => ControlFlow::Break(deployment),
            _ => ControlFlow::Continue(()),
        }
    })?;
    if let Some(deployment) = deployment {
        return Ok(Some(deployment.lanes));
    }
    let commits = last_commits(log, partitions)?;
    if let Some(lanes) = commits.values().find_map(|commit| commit.lanes) {
        return Ok(Some(lanes));
    }

    // Format level 1 does not store the number, but every lane gets a commit record when its first
    // writer starts. The highest lanes may just not have had a writer yet, so a lower number than
    // `assumed` counts only if the tenants' records confirm that `assumed` is wrong.
    let Some(in_use) = commits.keys().last().map(|highest| highest + 1) else { return Ok(None) };
    let is_certain = in_use >= assumed || has_tenant_in_other_lane(log, &commits, assumed)?;
    Ok(is_certain.then_some(in_use))
}

/// Returns whether a sample of the feed records has a tenant that `lanes` would put in another lane.
fn has_tenant_in_other_lane(
    log: &dyn ReadOnlyLog,
    commits: &BTreeMap<Lane, CommitRecord>,
    lanes: Lane,
) -> Result<bool> {
    let partitions = commits.iter().flat_map(|(&lane, commit)| {
        commit.last_records.keys().map(move |name| Topic::Feed(name.clone()).partition(lane))
    });
    let mut ranges = readable_ranges(log, partitions)?;
    for range in ranges.values_mut() {
        range.end = range.end.min(range.start + SAMPLED_OFFSETS);
    }
    let found = scan(log, ranges, |entry| match FeedRecord::from_record(&entry.record) {
        Ok(record) if lane_of(&record.tenant, lanes) != entry.partition.lane => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    })?;
    Ok(found.is_some())
}

/// Returns the offsets that can be read now in each of the partitions.
pub fn readable_ranges(
    log: &dyn ReadOnlyLog,
    partitions: impl IntoIterator<Item = Partition>,
) -> Result<BTreeMap<Partition, Range<Offset>>> {
    let with_range = |partition| log.readable_range(&partition).map(|range| (partition, range));
    partitions.into_iter().map(with_range).collect()
}

/// Passes the records in `ranges` to `visit` until that breaks, and returns the value that it broke
/// with. `visit` may also get records beyond the end of a range.
pub fn scan<T>(
    log: &dyn ReadOnlyLog,
    mut ranges: BTreeMap<Partition, Range<Offset>>,
    mut visit: impl FnMut(Entry) -> ControlFlow<T>,
) -> Result<Option<T>> {
    ranges.retain(|_, range| !range.is_empty());
    if ranges.is_empty() {
        // A Kafka reader costs threads and connections.
        return Ok(None);
    }
    let mut reader = log.reader()?;
    for (partition, range) in &ranges {
        reader.assign(partition, range.start)?;
    }
    let mut progressed_at = Instant::now();
    while let Some(unfinished) = ranges.keys().next() {
        let polled = reader.poll(POLL_TIMEOUT, MIB)?;
        if !polled.entries.is_empty() {
            progressed_at = Instant::now();
        } else if progressed_at.elapsed() > STALL_TIMEOUT || !polled.out_of_range.is_empty() {
            return Err(Error::unavailable("read a partition to its end", unfinished.to_string()));
        }
        if let ControlFlow::Break(found) = polled.entries.into_iter().try_for_each(&mut visit) {
            return Ok(Some(found));
        }
        ranges.retain(|partition, range| reader.next_offset(partition) < range.end);
    }
    Ok(None)
}
