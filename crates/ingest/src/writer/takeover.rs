//! Taking a lane over: fence the last writer, learn what it left, and say so in a position.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use scrollgate_log::{Background, Lane, Topic, format::Position};
use scrollgate_protocol::{CollectionName, Timestamp};
use scrollgate_view::{Status, Tip};

use super::{Halt, Inbox, Writer, hanging, wait};
use crate::Services;

/// All that the lane's partitions hold, with no transaction open.
struct Inheritance {
    status: Status,
    tips: BTreeMap<CollectionName, Tip>,
}

impl<'a> Writer<'a> {
    pub fn take_over(
        services: &'a Services,
        lane: Lane,
        background: &'a Background,
    ) -> Result<Self, Halt> {
        let reader = services.log.reader()?;
        let mut transactor = hanging::fence(services, lane, background)?;
        let inheritance = wait(background, Inheritance::learn(services, lane))?;
        let (position, damaged) = inheritance.resume(lane);
        for (collection, tip) in &inheritance.tips {
            transactor.expect_from(Topic::Feed(collection.clone()), tip.next_offset);
        }

        let partition = Topic::Inbox.partition(lane);
        let (end, _) = wait(background, async { Ok(services.log.end(&partition).await?) })?;
        // A reader would just wait at the end of an inbox that is new and still short.
        if position.inbox.is_some_and(|last| last.offset >= end) {
            return Err(Halt::InboxRecreated);
        }
        let inbox = Inbox::resume(reader, lane, position.inbox)?;
        // Where every commit spends the transactor, one that says nothing new would be all it ever did.
        if !inheritance.has_said(&position) {
            let offset = transactor.commit(vec![(Topic::Positions, position.to_record())])?;
            if transactor.is_spent() {
                return Err(Halt::Spent);
            }
            let shown =
                services.view.wait_for(lane, |status| status.settled && status.applied_to > offset);
            wait(background, async { Ok(shown.await) })?;
        }
        tracing::debug!(lane, sequence = position.sequence, "took a lane over");
        let (layers, known_empty) = (VecDeque::new(), BTreeSet::new());
        Ok(Self {
            services,
            background,
            lane,
            inbox,
            transactor,
            position,
            layers,
            damaged,
            known_empty,
            sweep: None,
            next_sweep_at: Instant::now(),
        })
    }
}

impl Inheritance {
    async fn learn(services: &Services, lane: Lane) -> Result<Self, Halt> {
        let Services { log, control, view, .. } = services;
        // A watermark could come from a deposed leader, and hide the last writer's last commits.
        let end = log.probe(&Topic::Positions.partition(lane)).await?;
        view.wait_for(lane, |status| status.applied_to >= end).await;

        // Only a write proves that a partition is gone, and not just out of sight.
        let mut proved = BTreeSet::new();
        loop {
            let status = view.drain(lane).await;
            let tips = view.read(|snapshot| Ok(snapshot.tips(lane)?))?;
            let Some(name) = status.short.keys().find(|name| !proved.contains(*name)) else {
                return Ok(Self { status, tips });
            };
            let history = control.collections().get(name).map(|known| known.history.duration());
            log.keep_history(name, history.unwrap_or_default()).await?;
            let end = log.probe(&Topic::Feed(name.clone()).partition(lane)).await?;
            view.wait_for(lane, |status| status.short.get(name).is_none_or(|&read| read >= end))
                .await;
            proved.insert(name.clone());
        }
    }

    fn has_said(&self, position: &Position) -> bool {
        let is_same =
            |last: &Position| *position == Position { time: position.time, ..last.clone() };
        self.status.settled && self.status.position.as_deref().is_some_and(is_same)
    }

    /// The position to go on from, and the collections that are damaged.
    fn resume(&self, lane: Lane) -> (Position, BTreeSet<CollectionName>) {
        let minted = || Position { generation: rand::random(), ..Position::default() };
        let mut position = self.status.position.as_deref().cloned().unwrap_or_else(minted);
        position.time = position.time.max(Timestamp::now());
        for (collection, tip) in &self.tips {
            position.sequence = position.sequence.max(tip.lane_sequence);
            if !self.status.short.contains_key(collection) {
                position.marks.insert(collection.clone(), tip.mark);
            }
        }
        let mut damaged = BTreeSet::new();
        for collection in self.status.short.keys().cloned() {
            if self.tips.contains_key(&collection) {
                tracing::error!(lane, %collection, "a partition has lost its last records; withholding it");
                damaged.insert(collection);
            } else {
                tracing::warn!(lane, %collection, "a partition is gone; its feeds start again, empty");
                position.sequence += 1;
                position.marks.remove(&collection);
                position.lost_at.insert(collection, position.sequence);
            }
        }
        (position, damaged)
    }
}
