//! Writing to the inbox, and waiting for the lanes' writers to decide what was written.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use scrollgate_control::Control;
use scrollgate_log::{
    Error, Lane, Log, Offset, Result,
    format::{BatchId, Command, CommandAction, QueuedChange},
};
use scrollgate_protocol::{Tenant, limits};
use scrollgate_view::{LaneStatus, View};

use crate::{
    batch::{BatchOptions, EncodedBatch, EncodedRecord, encode_batches, encode_groups},
    topics::TopicMonitor,
};

/// The write side of the inbox topic.
///
/// Writing takes two steps. First encode changes or a command. Then either [`append`](Self::append)
/// each record, or commit [its parts](EncodedRecord::into_parts) in a transaction.
#[derive(Clone)]
pub struct Inbox {
    log: Arc<dyn Log>,
    control: Arc<Control>,
    view: Arc<View>,
    topics: Arc<TopicMonitor>,
}

impl Inbox {
    pub(crate) fn new(
        log: Arc<dyn Log>,
        control: Arc<Control>,
        view: Arc<View>,
        topics: Arc<TopicMonitor>,
    ) -> Self {
        Self { log, control, view, topics }
    }

    /// Groups changes into batches by lane. Each lane's batches keep the order of `changes`, and must
    /// be written in that order.
    ///
    /// Fails if the topic of one of the collections has a fault that could lose the change.
    pub fn encode_changes(
        &self,
        changes: Vec<QueuedChange>,
        options: &BatchOptions,
    ) -> Result<BTreeMap<Lane, Vec<EncodedBatch>>> {
        self.topics.check_writable(changes.iter().map(|queued| &queued.change.feed.collection))?;
        let mut by_lane = BTreeMap::<Lane, Vec<_>>::new();
        for (index, queued) in changes.into_iter().enumerate() {
            let lane = self.view.lane_of(&queued.change.feed.tenant);
            by_lane.entry(lane).or_default().push((index, queued));
        }
        let catalog = self.control.catalog();
        Ok(by_lane
            .into_iter()
            .map(|(lane, changes)| (lane, encode_batches(lane, changes, options, &catalog)))
            .collect())
    }

    /// Does the same as [`Self::encode_changes`] for groups that each have changes of one tenant. No
    /// checkpoint splits a group that [fits in a batch](crate::fits_in_batch).
    pub fn encode_groups(
        &self,
        groups: Vec<Vec<QueuedChange>>,
        options: &BatchOptions,
    ) -> Result<Vec<EncodedRecord>> {
        let changes = groups.iter().flatten();
        self.topics.check_writable(changes.map(|queued| &queued.change.feed.collection))?;
        let mut by_lane = BTreeMap::<Lane, Vec<_>>::new();
        for group in groups {
            if let Some(first) = group.first() {
                by_lane
                    .entry(self.view.lane_of(&first.change.feed.tenant))
                    .or_default()
                    .push(group);
            }
        }
        let catalog = self.control.catalog();
        let encode = |(lane, groups)| encode_groups(lane, groups, options, &catalog);
        Ok(by_lane.into_iter().flat_map(encode).collect())
    }

    /// Encodes a command, such as emptying a feed. Commands go through the inbox so that the writer
    /// applies them in order with the tenant's changes.
    pub fn encode_command(&self, tenant: Tenant, action: CommandAction) -> EncodedRecord {
        let lane = self.view.lane_of(&tenant);
        let command = Command { id: BatchId(rand::random()), tenant, action };
        EncodedRecord { lane, record: command.to_record() }
    }

    /// Returns the record's offset once it is durable. After an error it may still have been written.
    pub async fn append(&self, record: EncodedRecord) -> Result<Offset> {
        let (partition, record) = record.into_parts();
        self.log.append(&partition, record).await
    }

    /// Does the same as [`Self::append`] with [`Log::append_lingering`].
    pub async fn append_lingering(&self, record: EncodedRecord) -> Result<Offset> {
        let (partition, record) = record.into_parts();
        self.log.append_lingering(&partition, record).await
    }

    /// Waits until the lane's writer has decided the record at `offset`. If the lane is one of the
    /// view's fixed lanes, this also waits until the view has the result.
    pub async fn wait_until_decided(
        &self,
        lane: Lane,
        offset: Offset,
        timeout: Duration,
    ) -> Result<()> {
        let is_decided =
            |status: &LaneStatus| status.settled && status.last_decided() >= Some(offset);
        let decided = async {
            if self.view.is_fixed(lane) {
                self.view.wait_for(lane, is_decided).await;
            } else {
                self.view.wait_until_decided(lane, offset).await;
            }
        };
        match tokio::time::timeout(timeout, decided).await {
            Ok(()) => Ok(()),
            Err(_) => Err(Error::unavailable(
                "wait for the inbox",
                format!("lane {lane} is not deciding changes"),
            )),
        }
    }

    /// Waits until everything that is in the inbox now has been decided, in each lane whose
    /// commit records this node reads.
    pub async fn flush(&self) -> Result<()> {
        let lanes = (0..self.view.lanes()).filter(|&lane| self.view.reads_commits_of(lane));
        let flushes = Vec::from_iter(lanes.map(|lane| self.flush_lane(lane)));
        try_join_all(flushes).await.map(drop)
    }

    /// Does the same as [`Self::flush`] for one lane.
    pub async fn flush_lane(&self, lane: Lane) -> Result<()> {
        // The partition may end with a transaction marker, which no writer ever decides. An
        // empty batch provides an offset to wait for.
        let record = BatchOptions::default().new_batch(Vec::new()).to_record();
        let offset = self.append(EncodedRecord { lane, record }).await?;
        self.wait_until_decided(lane, offset, limits::OUTCOME_WAIT).await
    }
}
