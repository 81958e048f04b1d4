//! Putting a lane's transactions back together. No I/O.
//!
//! A commit becomes visible partition by partition. So records are held back until a position has
//! been read, and every record that it names, and are then let through together.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use scrollgate_log::{
    Entry, Offset, Topic,
    format::{FeedRecord, Mark, Position},
};
use scrollgate_protocol::CollectionName;

use crate::{
    Status, Tip,
    strand::{Fit, Held, Strand},
};

/// Bounds the positions that wait, by the marks in them. Each position covers all before it, so
/// leaving some out only makes a step larger.
const WAITING_MARKS: usize = 20_000;

/// What to do to the store, in this order and in one transaction.
#[derive(Default)]
pub struct Step {
    pub forget: BTreeSet<CollectionName>,
    pub apply: Vec<(CollectionName, Vec<Held>)>,
}

/// How far a lane had been read when a survey began.
#[derive(Clone, Copy)]
pub struct Moment {
    pub at: Instant,
    pub positions_read_to: Offset,
    pub highest_seen: u64,
}

pub struct Assembly {
    strands: BTreeMap<CollectionName, Strand>,
    held_bytes: usize,
    waiting: VecDeque<(Offset, Arc<Position>)>,
    applied: Option<(Offset, Arc<Position>)>,
    applied_to: Offset,
    short: BTreeSet<CollectionName>,
    settled: bool,
    confirmed_at: Option<Instant>,
    /// Surveys from before this time say nothing about the copy as it is now.
    changed_at: Instant,
    step: Step,
    /// Topics to read from their start. Until then, what comes from them is ignored.
    rewinds: BTreeSet<Topic>,
}

impl Assembly {
    pub fn new(tips: BTreeMap<CollectionName, Tip>) -> Self {
        Self {
            strands: tips.into_iter().map(|(name, tip)| (name, Strand::resuming_at(tip))).collect(),
            held_bytes: 0,
            waiting: VecDeque::new(),
            applied: None,
            applied_to: 0,
            short: BTreeSet::new(),
            settled: false,
            confirmed_at: None,
            changed_at: Instant::now(),
            step: Step::default(),
            rewinds: BTreeSet::new(),
        }
    }

    pub fn collections(&self) -> impl Iterator<Item = &CollectionName> {
        self.strands.keys()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn confirmed_at(&self) -> Option<Instant> {
        self.confirmed_at
    }

    pub fn has_changed_since(&self, time: Instant) -> bool {
        self.changed_at >= time
    }

    pub fn highest_seen(&self) -> u64 {
        self.strands
            .values()
            .filter_map(|strand| Some(strand.seen?.lane_sequence))
            .max()
            .unwrap_or(0)
    }

    pub fn follow(&mut self, collection: &CollectionName) {
        if !self.strands.contains_key(collection) {
            self.strands.insert(collection.clone(), Strand::default());
            self.rewinds.insert(Topic::Feed(collection.clone()));
            self.changed_at = Instant::now();
        }
    }

    pub fn receive(&mut self, entry: &Entry) {
        if let Topic::Feed(collection) = &entry.partition.topic {
            if let Some(record) = entry.read(FeedRecord::from_record) {
                self.receive_record(collection, Held { offset: entry.offset, record });
            }
        } else if let Some(position) = entry.read(Position::from_record) {
            self.receive_position(entry.offset, position);
        }
    }

    fn receive_position(&mut self, offset: Offset, position: Position) {
        position.marks.keys().for_each(|collection| self.follow(collection));
        for (collection, &lost_at) in &position.lost_at {
            if let Some(strand) = self.strands.get_mut(collection)
                && strand.lost_at < lost_at
            {
                strand.lost_at = lost_at;
                if strand.seen.is_some_and(|seen| seen.lane_sequence < lost_at) {
                    self.restart(Topic::Feed(collection.clone()));
                }
            }
        }
        if self.waiting.len() * (1 + position.marks.len()) > WAITING_MARKS {
            self.waiting.pop_back();
        }
        self.waiting.push_back((offset, position.into()));
    }

    fn receive_record(&mut self, collection: &CollectionName, held: Held) {
        let topic = || Topic::Feed(collection.clone());
        if !self.rewinds.is_empty() && self.rewinds.contains(&topic()) {
            return;
        }
        let strand = self.strand(collection);
        match strand.fit(&held.record) {
            Fit::Next => {}
            // What is missing was superseded, maybe by records that are not read yet.
            Fit::AfterGap => self.unsettle(),
            // A recreated topic is followed silently at the old offset.
            Fit::Break | Fit::Repeat if held.offset > strand.break_at => {
                strand.break_at = held.offset;
                return self.restart(topic());
            }
            // The break is still there on a second reading, so the partition holds both lives.
            Fit::Break => self.forget(collection),
            Fit::Repeat => {
                return tracing::warn!(%collection, offset = held.offset, "skipping a copy of an older record");
            }
        }
        self.held_bytes += held.size();
        self.strand(collection).hold(held);
    }

    /// Forgets what was read from a topic, to read it again.
    pub fn restart(&mut self, topic: Topic) {
        if let Topic::Feed(collection) = &topic {
            self.forget(collection);
        } else {
            (self.applied, self.applied_to) = (None, 0);
            self.waiting.clear();
            self.unsettle();
        }
        self.rewinds.insert(topic);
    }

    fn forget(&mut self, collection: &CollectionName) {
        self.held_bytes -= self.strand(collection).forget().iter().map(Held::size).sum::<usize>();
        self.step.apply.retain(|(name, _)| name != collection);
        self.step.forget.insert(collection.clone());
        if let Some(applied) = self.applied.take() {
            self.applied_to = applied.0;
            self.waiting.push_front(applied);
        }
        self.unsettle();
    }

    fn strand(&mut self, collection: &CollectionName) -> &mut Strand {
        self.strands.get_mut(collection).expect("only followed collections are read")
    }

    /// The lane cannot be read again until a later survey has been reached.
    pub fn unsettle(&mut self) {
        (self.settled, self.confirmed_at, self.changed_at) = (false, None, Instant::now());
    }

    /// Lets through all that is held, although no position covers it.
    pub fn spill(&mut self) {
        self.release(u64::MAX);
        self.unsettle();
    }

    /// Lets through the newest position whose records have all been read.
    pub fn assemble(&mut self, positions_read_to: Offset) {
        let is_complete = |position: &Position| {
            self.missing(position).all(|(name, mark)| self.strands[name].excused == Some(*mark))
        };
        let newest = self.waiting.iter().rposition(|(_, position)| is_complete(position));
        if let Some((offset, position)) = newest.and_then(|i| self.waiting.drain(..=i).next_back())
        {
            self.short = self.missing(&position).map(|(name, _)| name.clone()).collect();
            (self.applied, self.applied_to) = (Some((offset, position)), offset + 1);
        }
        // Tombstones can also come after the position that covers them.
        if let Some(sequence) = self.applied.as_ref().map(|(_, position)| position.sequence) {
            self.release(sequence);
        }
        // With a position waiting, the cleaner may have removed others just before it.
        if self.waiting.is_empty() && !self.rewinds.contains(&Topic::Positions) {
            self.applied_to = positions_read_to;
        }
        if !self.settled && self.confirmed_at.is_some() {
            self.settled = match &self.applied {
                Some((_, position)) => {
                    self.strands.values().all(|s| s.released <= position.sequence)
                }
                None => self.waiting.is_empty() && self.highest_seen() == 0,
            };
        }
    }

    fn missing<'p>(
        &self,
        position: &'p Position,
    ) -> impl Iterator<Item = (&'p CollectionName, &'p Mark)> {
        position.marks.iter().filter(|(name, mark)| !self.strands[*name].has_reached(mark))
    }

    fn release(&mut self, up_to: u64) {
        let is_due = |held: &Held| held.record.stamp.lane_sequence <= up_to;
        for (collection, strand) in
            self.strands.iter_mut().filter(|(_, s)| s.held.front().is_some_and(is_due))
        {
            let released = strand.release(up_to);
            self.held_bytes -= released.iter().map(Held::size).sum::<usize>();
            self.step.apply.push((collection.clone(), released));
        }
    }

    /// Notes that every partition has been read to where it ended at a survey.
    ///
    /// What had been read before the survey was committed by then. So the rest of its transaction
    /// has been read now, or is lost.
    pub fn reach(&mut self, before: Moment, positions_end: Offset) {
        let overdue = self.waiting.iter().rfind(|(offset, _)| *offset < before.positions_read_to);
        if let Some((_, position)) = overdue.cloned() {
            for (collection, &mark) in self.missing(&position).collect::<Vec<_>>() {
                let strand = self.strand(collection);
                if strand.reread_for.replace(mark) == Some(mark) {
                    strand.excused = Some(mark);
                } else {
                    self.restart(Topic::Feed(collection.clone()));
                }
            }
        } else if self.applied_to >= positions_end {
            let is_orphan = |held: &Held| held.record.stamp.lane_sequence <= before.highest_seen;
            if self.strands.values().any(|strand| strand.held.front().is_some_and(is_orphan)) {
                // Their position is lost. The writer will name them again, once it can see them.
                self.spill();
            } else {
                self.confirmed_at = Some(before.at);
            }
        }
    }

    pub fn take_step(&mut self) -> Step {
        std::mem::take(&mut self.step)
    }

    pub fn take_rewinds(&mut self) -> BTreeSet<Topic> {
        std::mem::take(&mut self.rewinds)
    }

    pub fn status(&self, read_to: impl Fn(&CollectionName) -> Offset) -> Status {
        let short = self.short.iter().filter(|_| self.applied.is_some());
        Status {
            position: self.applied.as_ref().map(|(_, position)| Arc::clone(position)),
            applied_to: self.applied_to,
            settled: self.settled,
            confirmed_at: self.confirmed_at,
            drained: self.confirmed_at.is_some() && self.held_bytes == 0 && self.waiting.is_empty(),
            short: short.map(|name| (name.clone(), read_to(name))).collect(),
            quarantined: 0,
        }
    }
}
