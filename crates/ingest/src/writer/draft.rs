//! Deciding batches, and turning them into the records of one transaction. No I/O but the view.

use std::collections::VecDeque;

use foldhash::HashMap;
use scrollgate_control::Collections;
use scrollgate_log::{
    Record, Topic,
    format::{
        Batch, FeedRecord, Mark, Outcome, Position, Queued, Receipt, Reject, Rejection, Stamp,
    },
};
use scrollgate_protocol::{Change, Epoch, Feed, ObjectId, Tally, Timestamp, line};
use scrollgate_view::{Error, FeedState, Latest, Snapshot};

use super::Item;
use crate::{Services, guard};

/// What one transaction changed. It lies over the view until the view has it too.
#[derive(Default)]
pub struct Layer {
    /// The lane sequence after it.
    pub sequence: u64,
    feeds: HashMap<Feed, OpenFeed>,
}

struct OpenFeed {
    in_view: FeedState,
    epoch: Epoch,
    sequence: u64,
    tally: Tally,
    objects: HashMap<ObjectId, Latest>,
}

pub struct Transaction {
    pub records: Vec<(Topic, Record)>,
    pub outcomes: Vec<Outcome>,
    pub layer: Layer,
    pub position: Position,
}

pub struct Draft<'a> {
    log_id: &'a str,
    collections: Collections,
    snapshot: Snapshot<'a>,
    older: &'a VecDeque<Layer>,
    /// The position's time, as lines spell it.
    time: String,
    made: Transaction,
}

impl<'a> Draft<'a> {
    pub fn new(
        services: &'a Services,
        snapshot: Snapshot<'a>,
        older: &'a VecDeque<Layer>,
        last: &Position,
    ) -> Self {
        let position = Position { time: last.time.max(Timestamp::now()), ..last.clone() };
        Self {
            log_id: services.log.id(),
            collections: services.control.collections(),
            snapshot,
            older,
            time: position.time.to_string(),
            made: Transaction {
                records: Vec::new(),
                outcomes: Vec::new(),
                layer: Layer::default(),
                position,
            },
        }
    }

    pub fn decide(&mut self, item: &Item) -> Result<(), Error> {
        self.made.position.inbox = Some(item.mark);
        let batch = match &item.batch {
            Ok(batch) => batch,
            Err(cause) => {
                let detail = format!("inbox offset {}: {cause}", item.mark.offset);
                self.reject(Reject {
                    code: "malformed_record".into(),
                    detail,
                    ..Reject::default()
                });
                return Ok(());
            }
        };
        let mut outcomes = Vec::with_capacity(batch.changes.len());
        for queued in &batch.changes {
            let outcome = self.decide_change(batch, queued)?;
            if let Outcome::Rejected(rejection) = outcome {
                self.reject(reject_of(&queued.change, rejection));
            }
            outcomes.push(outcome);
        }
        self.made.outcomes.extend(&outcomes);
        if batch.wants_receipt {
            self.made
                .records
                .push((Topic::Receipts, Receipt { batch: batch.id, outcomes }.to_record()));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Transaction {
        self.made.layer.sequence = self.made.position.sequence;
        self.made.records.push((Topic::Positions, self.made.position.to_record()));
        self.made
    }

    fn reject(&mut self, reject: Reject) {
        let reject = Reject { time: self.made.position.time, ..reject };
        self.made.records.push((Topic::Rejects, reject.to_record()));
    }

    fn decide_change(&mut self, batch: &Batch, queued: &Queued) -> Result<Outcome, Error> {
        let Queued { incarnation, ref change } = *queued;
        let Feed { tenant, collection } = &change.feed;
        if self.collections.get(collection).is_none_or(|known| known.incarnation != incarnation) {
            return Ok(Outcome::Rejected(Rejection::CollectionRemoved));
        }
        let Transaction { records, layer, position, .. } = &mut self.made;
        let feed = match layer.feeds.get_mut(&change.feed) {
            Some(feed) => feed,
            None => match OpenFeed::open(self.snapshot, self.older, &change.feed) {
                Err(Error::Damaged) => return Ok(Outcome::Rejected(Rejection::FeedDamaged)),
                feed => layer.feeds.entry(change.feed.clone()).or_insert(feed?),
            },
        };
        let stored = feed.latest(self.snapshot, self.older, change)?;
        let outcome = guard::decide(batch.mode, feed.epoch, stored.as_ref(), change);
        if outcome != Outcome::Applied {
            return Ok(outcome);
        }

        let minted = || Mark { incarnation, generation: rand::random(), number: 0 };
        let mark = position.marks.entry(collection.clone()).or_insert_with(minted);
        let state = guard::state_after(stored.as_ref(), change);
        mark.number += 1;
        position.sequence += 1;
        feed.sequence += 1;
        feed.tally.replace(stored.and_then(|stored| stored.state.digest()), state.digest());
        feed.objects.insert(change.id.clone(), Latest { state, lane_sequence: position.sequence });
        if feed.epoch == Epoch::START {
            feed.epoch = Epoch::of(self.log_id, incarnation, mark.generation);
        }
        let record = FeedRecord {
            tenant: tenant.clone(),
            incarnation,
            id: change.id.clone(),
            stamp: Stamp {
                generation: mark.generation,
                number: mark.number,
                lane_sequence: position.sequence,
                sequence: feed.sequence,
                time: position.time,
                tally: feed.tally,
            },
            state,
            traceparent: batch.traceparent.clone(),
            line: line::render(change, feed.sequence, &self.time, batch.mode.origin()).into(),
        };
        records.push((Topic::Feed(collection.clone()), record.into_record()));
        Ok(outcome)
    }
}

impl OpenFeed {
    fn open(snapshot: Snapshot, older: &VecDeque<Layer>, feed: &Feed) -> Result<Self, Error> {
        let in_view = snapshot.feed(feed)?;
        let (epoch, sequence, tally) = match newest_first(older, feed).next() {
            Some(newer) => (newer.epoch, newer.sequence, newer.tally),
            None => (in_view.epoch, in_view.sequence, in_view.tally),
        };
        Ok(Self { in_view, epoch, sequence, tally, objects: HashMap::default() })
    }

    fn latest(
        &self,
        snapshot: Snapshot,
        older: &VecDeque<Layer>,
        change: &Change,
    ) -> Result<Option<Latest>, Error> {
        let mut layers = std::iter::once(self).chain(newest_first(older, &change.feed));
        match layers.find_map(|feed| feed.objects.get(&change.id)) {
            Some(latest) => Ok(Some(*latest)),
            None => Ok(snapshot.latest(&self.in_view, &change.id)?),
        }
    }
}

fn newest_first<'a>(
    layers: &'a VecDeque<Layer>,
    feed: &Feed,
) -> impl Iterator<Item = &'a OpenFeed> {
    layers.iter().rev().filter_map(move |layer| layer.feeds.get(feed))
}

fn reject_of(change: &Change, rejection: Rejection) -> Reject {
    Reject {
        tenant: Some(change.feed.tenant.clone()),
        collection: Some(change.feed.collection.clone()),
        object_id: Some(change.id.clone()),
        operation: Some(change.operation().into()),
        version: change.version.as_ref().map(|version| version.spelling.clone()),
        code: rejection.code().into(),
        detail: rejection.detail().into(),
        ..Reject::default()
    }
}
