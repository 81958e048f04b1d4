//! Takes a lane over: fences the previous writer, and recovers the lane's state from the log.
//!
//! The same steps run when a lane moves to this worker, and after every error of its writer.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    time::Instant,
};

use scrollgate_log::{
    Lane, Offset, Topic,
    format::{CommitRecord, SequenceGap},
};
use scrollgate_protocol::{CollectionName, Timestamp};
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;
use scrollgate_view::{LaneStatus, PartitionHead, RecordLoss};

use super::{
    ProjectionWork, Writer, ensure_partition, error::WriterError, hanging, inbox::InboxReader, wait,
};

/// The state of a lane after fencing, when no transaction is open and the view has applied
/// everything in the lane's partitions.
struct RecoveredState {
    status: LaneStatus,
    /// The last record of each feed partition that has one.
    partition_heads: BTreeMap<CollectionName, PartitionHead>,
}

/// The state that a new writer starts from.
struct ResumePoint {
    commit_record: CommitRecord,
    /// The gap to write before the commit record, if records have been lost.
    gap: Option<SequenceGap>,
    /// The partitions that have lost records, and whose feeds are therefore not served.
    losses: BTreeMap<CollectionName, RecordLoss>,
}

impl<'a> Writer<'a> {
    /// Becomes the lane's only writer, and continues from the lane's last committed transaction.
    ///
    /// 1. Fence the previous writer, and end any transaction that it left open.
    /// 2. Wait until the view has applied everything that was committed.
    /// 3. Position the inbox reader after the last decided record.
    /// 4. Write a new commit record if the last one is missing or does not match the feed partitions.
    ///
    /// `own_sequence` comes from this process's previous writer of the lane. If the lane still ends there,
    /// nothing has been lost, and the new writer needs no gap.
    pub fn take_over(
        services: &'a Services,
        lane: Lane,
        own_sequence: Option<u64>,
        tasks: &'a TaskGroup,
    ) -> Result<Self, WriterError> {
        let reader = services.log.reader()?;
        let mut producer = hanging::fence(services, lane, tasks)?;
        let recovered = wait(tasks, RecoveredState::load(services, lane))?;
        // The previous writer may have known of projections that this node has not read yet. This writer
        // would stop maintaining them, and then have to fill them again.
        if recovered.status.last_commit.as_ref().is_some_and(|last| !last.projections.is_empty()) {
            wait(tasks, async { Ok(services.control.catch_up().await?) })?;
        }
        let stored_lanes = (services.control.level() >= 2).then(|| services.log.lanes());
        let ResumePoint { commit_record, gap, losses } =
            recovered.resume_point(lane, stored_lanes, tasks.now());
        let own_sequence = Some(commit_record.sequence)
            .filter(|&sequence| gap.is_some() || own_sequence == Some(sequence));
        // Kafka lets a producer continue into a recreated topic. These offsets let it detect that.
        for (collection, head) in &recovered.partition_heads {
            producer.set_min_offset(Topic::Feed(collection.clone()), head.next_offset);
        }

        let inbox = InboxReader::resume(
            reader,
            lane,
            commit_record.inbox,
            inbox_range(services, lane, tasks)?,
        )?;

        // Skip the commit if the log already has this state. A slow commit forces another takeover, so
        // on a slow cluster an unconditional commit here would loop without ever reaching the inbox.
        if !recovered.is_committed(&commit_record) {
            let records = gap.iter().map(SequenceGap::to_record).chain([commit_record.to_record()]);
            let offset =
                producer.commit(records.map(|record| (Topic::Positions, record)).collect())?;
            if producer.needs_reinit() {
                return Err(WriterError::ProducerNeedsReinit);
            }
            let applied =
                services.view.wait_for(lane, |status| status.settled && status.applied_to > offset);
            wait(tasks, async { Ok(applied.await) })?;
        }
        tracing::debug!(lane, sequence = commit_record.sequence, "took a lane over");
        Ok(Self {
            services,
            tasks,
            lane,
            inbox,
            producer,
            own_sequence,
            applied_sequence: commit_record.sequence,
            last_commit: commit_record,
            overlays: VecDeque::new(),
            unwritable: losses.keys().cloned().collect(),
            losses,
            checked_collections: BTreeSet::new(),
            retention_pass: None,
            next_retention_pass_at: Instant::now(),
            projections: ProjectionWork::default(),
        })
    }
}

/// Returns the offsets that the lane's inbox partition has.
fn inbox_range(
    services: &Services,
    lane: Lane,
    tasks: &TaskGroup,
) -> Result<Range<Offset>, WriterError> {
    let partition = Topic::Inbox.partition(lane);
    wait(tasks, async {
        let start =
            services.log.low_watermarks(std::slice::from_ref(&partition)).await?.remove(0)?;
        let (end, _) = services.log.high_watermark(&partition).await?;
        Ok(start..end)
    })
}

impl RecoveredState {
    /// Waits until the view has applied the whole lane, and reads the lane's state from it. The
    /// previous writer must already be fenced.
    async fn load(services: &Services, lane: Lane) -> Result<Self, WriterError> {
        let Services { log, view, .. } = services;
        // Find the end with a probe. A stale leader could report an old high watermark, which would
        // hide the previous writer's last commits.
        let end = log.probe(&Topic::Positions.partition(lane)).await?;
        view.wait_for(lane, |status| status.applied_to >= end).await;

        // A partition can look truncated or deleted only because its leader is stale or unreachable.
        // Confirm each one by writing a probe, and waiting until the view has read up to it.
        let mut probed = BTreeSet::new();
        loop {
            let status = view.drain(lane).await;
            let partition_heads = view.read(|snapshot| Ok(snapshot.partition_heads(lane)?))?;
            let Some(name) = status.truncated.keys().find(|name| !probed.contains(*name)) else {
                return Ok(Self { status, partition_heads });
            };
            // If the topic was deleted, it has to be created again before it can be probed.
            if ensure_partition(services, name, lane).await? {
                let end = log.probe(&Topic::Feed(name.clone()).partition(lane)).await?;
                view.wait_for(lane, |status| {
                    status.truncated.get(name).is_none_or(|truncation| truncation.read_to >= end)
                })
                .await;
            }
            probed.insert(name.clone());
        }
    }

    /// Returns whether the lane is settled at a commit record that equals `commit_record` in
    /// everything but its time.
    fn is_committed(&self, commit_record: &CommitRecord) -> bool {
        let is_same = |last: &CommitRecord| {
            *commit_record == CommitRecord { time: commit_record.time, ..last.clone() }
        };
        self.status.settled && self.status.last_commit.as_deref().is_some_and(is_same)
    }

    /// Reconciles the lane's last commit record with what the feed partitions actually hold.
    /// `stored_lanes` is the number of lanes if the log is at format level 2, and otherwise `None`.
    fn resume_point(&self, lane: Lane, stored_lanes: Option<Lane>, now: Timestamp) -> ResumePoint {
        // There is no commit record if the lane is new, or if the positions topic was deleted.
        let new_generation =
            || CommitRecord { generation: rand::random(), ..CommitRecord::default() };
        let mut commit_record =
            self.status.last_commit.as_deref().cloned().unwrap_or_else(new_generation);
        commit_record.time = commit_record.time.max(now);
        commit_record.lanes = commit_record.lanes.or(stored_lanes);
        let mut losses = self.status.losses();
        let last_committed = commit_record.sequence;
        let committed_records = commit_record.last_records.clone();
        let survivors = self.adopt_partition_heads(&mut commit_record);

        let deleted: Vec<_> = losses.extract_if(.., |_, loss| *loss == RecordLoss::Topic).collect();
        // The next commit record changes what cursors mean, so the gap cannot wait for the first change.
        let needs_gap =
            commit_record.lanes.is_some() && !(survivors.is_empty() && deleted.is_empty());
        let gap = needs_gap.then(|| SequenceGap::new(last_committed, survivors, rand::random()));
        if let Some(gap) = &gap {
            commit_record.skip(gap);
        }
        for (collection, _) in deleted {
            tracing::warn!(lane, %collection, "a partition has lost all its records; its feeds start again, empty");
            // The loss takes a lane sequence of its own, which expires earlier account cursors.
            commit_record.sequence += 1;
            commit_record.last_records.remove(&collection);
            commit_record.lost_at.insert(collection, commit_record.sequence);
        }
        // A partition that no longer ends at its commit record may have lost the projection of a change.
        let CommitRecord { projections, last_records, .. } = &mut commit_record;
        projections.retain(|entry| {
            last_records.get(&entry.collection) == committed_records.get(&entry.collection)
        });
        ResumePoint { commit_record, gap, losses }
    }

    /// Makes `commit_record` cover the records whose own commit record has been lost. Returns the last
    /// lane sequence of each collection that has such records.
    fn adopt_partition_heads(
        &self,
        commit_record: &mut CommitRecord,
    ) -> BTreeMap<CollectionName, u64> {
        let last_committed = commit_record.sequence;
        let mut survivors = BTreeMap::new();
        let mut surviving_records = 0;
        for (collection, head) in &self.partition_heads {
            if head.lane_sequence > last_committed {
                let committed =
                    commit_record.last_records.get(collection).map_or(0, |last| last.number);
                surviving_records += head.partition_sequence.number.saturating_sub(committed);
                survivors.insert(collection.clone(), head.lane_sequence);
                commit_record.sequence = commit_record.sequence.max(head.lane_sequence);
            }
            // A partition without its last records keeps its old entry, so that every view still detects that.
            if self
                .status
                .truncated
                .get(collection)
                .is_none_or(|truncation| truncation.loss != RecordLoss::Last)
            {
                commit_record.last_records.insert(collection.clone(), head.partition_sequence);
            }
        }
        // Other partitions may have lost changes from between the surviving ones. No range of sequences
        // then separates the account cursors that are still valid, so all of them have to expire.
        if surviving_records != commit_record.sequence - last_committed {
            commit_record.generation = rand::random();
        }
        survivors
    }
}
