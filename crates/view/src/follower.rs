//! The thread that reads the log, and alone writes the view.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use scrollgate_control::{Collections, Control};
use scrollgate_log::{
    Background, Entry, Lane, Log, Partition, Reader, Result, Topic,
    format::{FeedRecord, Position},
};
use scrollgate_protocol::limits::{self, MIB};
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::{
    Keep, Status, View,
    lane::{Assembly, Moment},
    metrics::METRICS,
    strand::Held,
    survey::{self, Goal, Question},
    tables::{LaneState, Scribe},
    traced::Traced,
};

const PATIENCE: Duration = Duration::from_millis(20);
const POLL_BYTES: usize = 2 * MIB;
/// Past this, the fullest lane is applied in pieces, and cannot be read meanwhile.
const HELD_BYTES: usize = 128 * MIB;
const SURVEY_EVERY: Duration = Duration::from_secs(1);
/// While somebody waits for a survey.
const HURRIED_SURVEY_EVERY: Duration = Duration::from_millis(20);

pub struct Follower {
    view: Arc<View>,
    log: Arc<dyn Log>,
    control: Arc<Control>,
    collections: Collections,
    reader: Box<dyn Reader>,
    scribe: Scribe,
    lanes: Vec<Followed>,
    survey: Option<oneshot::Receiver<Vec<Option<Goal>>>>,
    surveyed_at: Instant,
}

struct Followed {
    lane: Lane,
    assembly: Assembly,
    /// The oldest and the newest that are not reached. A lane that lags reaches only old goals, and
    /// one whose partition has shrunk only new ones.
    goals: Vec<Goal>,
    stored: LaneState,
    last_confirmed_at: Instant,
}

impl Follower {
    pub fn new(
        view: &Arc<View>,
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        keep: Keep,
    ) -> Result<Self> {
        let scribe = view.store.write(|txn| Scribe::open(txn, log.id(), log.lanes(), keep))?;
        let mut reader = log.reader()?;
        let mut lanes = Vec::new();
        for lane in 0..log.lanes() {
            let tips =
                view.store.read(|rows| crate::Snapshot::new(rows, log.lanes()).tips(lane))?;
            reader.assign(&Topic::Positions.partition(lane), 0)?;
            for (collection, tip) in &tips {
                reader.assign(&Topic::Feed(collection.clone()).partition(lane), tip.next_offset)?;
            }
            lanes.push(Followed {
                lane,
                assembly: Assembly::new(tips),
                goals: Vec::new(),
                stored: LaneState::default(),
                last_confirmed_at: Instant::now(),
            });
        }
        Ok(Self {
            view: Arc::clone(view),
            log: Arc::clone(log),
            control: Arc::clone(control),
            collections: Collections::default(),
            reader,
            scribe,
            lanes,
            survey: None,
            surveyed_at: Instant::now(),
        })
    }

    pub fn run(mut self, background: &Background) -> Result<()> {
        while !background.is_stopping() {
            self.read()?;
            self.collect_survey();
            self.assemble()?;
            self.write()?;
            self.start_survey()?;
        }
        Ok(self.view.store.seal()?)
    }

    fn read(&mut self) -> Result<()> {
        // A survey takes about a millisecond, and its answer does not end the poll.
        let patience = if self.survey.is_some() { PATIENCE / 10 } else { PATIENCE };
        let polled = self.reader.poll(patience, POLL_BYTES)?;
        for entry in &polled.entries {
            let Entry { partition, offset, .. } = entry;
            let assembly = &mut self.lanes[partition.lane as usize].assembly;
            if let Topic::Feed(collection) = &partition.topic {
                if let Some(record) = entry.read(FeedRecord::from_record) {
                    assembly.receive_record(collection, Held { offset: *offset, record });
                }
            } else if let Some(position) = entry.read(Position::from_record) {
                assembly.receive_position(*offset, position);
            }
        }
        polled.out_of_range.into_iter().for_each(|partition| self.restart(partition));
        Ok(())
    }

    fn restart(&mut self, partition: Partition) {
        tracing::warn!(%partition, "a partition has lost records; reading it from its start");
        if partition.topic == Topic::Positions {
            self.view.lanes[partition.lane as usize].0.restart();
        }
        self.lanes[partition.lane as usize].assembly.restart(partition.topic);
    }

    fn start_survey(&mut self) -> Result<()> {
        let waits =
            |lane: &Followed| lane.assembly.confirmed_at().is_none() && lane.goals.len() < 2;
        let hurried =
            self.view.survey_wanted.load(Ordering::SeqCst) || self.lanes.iter().any(waits);
        let pause = if hurried { HURRIED_SURVEY_EVERY } else { SURVEY_EVERY };
        let due = self.survey.is_none() && self.surveyed_at.elapsed() >= pause;
        if due {
            self.view.survey_wanted.store(false, Ordering::SeqCst);
        }
        // Whoever asked for this survey knows of no collection that it leaves out.
        self.follow_collections()?;
        if !due {
            return Ok(());
        }
        self.surveyed_at = Instant::now();
        let questions = self.lanes.iter().map(|lane| lane.question(&*self.reader)).collect();
        let survey = survey::survey(Arc::clone(&self.log), questions);
        let (answer, answered) = oneshot::channel();
        tokio::spawn(async move {
            let failed = |error: &_| tracing::debug!(%error, "could not survey the log");
            let _ = answer.send(survey.await.inspect_err(failed).unwrap_or_default());
        });
        self.survey = Some(answered);
        Ok(())
    }

    fn follow_collections(&mut self) -> Result<()> {
        let collections = self.control.collections();
        if !Arc::ptr_eq(&collections, &self.collections) {
            for lane in &mut self.lanes {
                collections.keys().for_each(|collection| lane.assembly.follow(collection));
                lane.rewind(&mut *self.reader)?;
            }
            self.collections = collections;
        }
        Ok(())
    }

    fn collect_survey(&mut self) {
        let goals = match self.survey.as_mut().map(oneshot::Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return,
            Some(answer) => answer.unwrap_or_default(),
        };
        self.survey = None;
        for (index, goal) in goals.into_iter().enumerate() {
            let lane = &mut self.lanes[index];
            let Some(mut goal) = goal else { continue };
            if !lane.assembly.has_changed_since(goal.asked.at) {
                let shrunk = std::mem::take(&mut goal.shrunk);
                lane.goals.truncate(1);
                lane.goals.push(goal);
                shrunk.iter().for_each(|topic| self.restart(topic.partition(index as Lane)));
            }
        }
    }

    fn assemble(&mut self) -> Result<()> {
        for lane in &mut self.lanes {
            lane.assemble(&mut *self.reader)?;
        }
        while self.lanes.iter().map(|lane| lane.assembly.held_bytes()).sum::<usize>() > HELD_BYTES
            && let Some(fullest) =
                self.lanes.iter_mut().max_by_key(|lane| lane.assembly.held_bytes())
        {
            fullest.assembly.spill();
        }
        Ok(())
    }

    /// Stores the lanes' steps, and only then tells of them.
    fn write(&mut self) -> Result<()> {
        let statuses: Vec<_> = self.lanes.iter().map(|lane| lane.status(&*self.reader)).collect();
        let mut steps = Vec::new();
        for (lane, status) in self.lanes.iter_mut().zip(&statuses) {
            let (step, state) = (lane.assembly.take_step(), LaneState::of(status));
            if !step.apply.is_empty() || !step.forget.is_empty() || state != lane.stored {
                steps.push((lane.lane, step, state));
            }
        }
        if !steps.is_empty() {
            let traced = Traced::begin(steps.iter().map(|(_, step, _)| step));
            let moved = self.view.store.write(|txn| self.scribe.write(txn, &steps))?;
            self.view.watchers.wake(&moved);
            self.view.moves.tell(traced.finish(moved));
        }
        for (lane, _, state) in steps {
            if std::mem::replace(&mut self.lanes[lane as usize].stored, state.clone()) != state {
                self.view.watchers.wake_where(|feed| self.view.lane_of(&feed.tenant) == lane);
            }
        }
        for (lane, status) in self.lanes.iter_mut().zip(statuses) {
            lane.publish(status, &self.view, &mut self.scribe);
        }
        Ok(())
    }
}

impl Followed {
    fn question(&self, reader: &dyn Reader) -> Question {
        let place = |topic: Topic| {
            let partition = topic.partition(self.lane);
            let read_to = reader.read_to(&partition);
            (partition, read_to)
        };
        let (positions, positions_read_to) = place(Topic::Positions);
        let highest_seen = self.assembly.highest_seen();
        Question {
            moment: Moment { at: Instant::now(), positions_read_to, highest_seen },
            positions,
            feeds: self.assembly.collections().cloned().map(Topic::Feed).map(place).collect(),
        }
    }

    fn rewind(&mut self, reader: &mut dyn Reader) -> Result<()> {
        let topics = self.assembly.take_rewinds();
        topics.iter().try_for_each(|topic| reader.assign(&topic.partition(self.lane), 0))
    }

    fn assemble(&mut self, reader: &mut dyn Reader) -> Result<()> {
        self.rewind(reader)?;
        let positions_read_to = reader.read_to(&Topic::Positions.partition(self.lane));
        self.assembly.assemble(positions_read_to);

        self.goals.retain(|goal| !self.assembly.has_changed_since(goal.asked.at));
        if let Some(index) = self.goals.iter_mut().rposition(|goal| goal.is_reached(reader)) {
            self.assembly.reach(self.goals[index].asked, self.goals[index].positions_end);
            self.assembly.assemble(positions_read_to);
            self.goals.retain(|goal| Some(goal.asked.at) > self.assembly.confirmed_at());
        }
        if self.assembly.confirmed_at().is_some_and(|at| at.elapsed() > limits::CUT_OFF) {
            tracing::warn!(
                lane = self.lane,
                "out of touch with the log for 30 s; withholding the lane"
            );
            self.assembly.unsettle();
        }
        self.rewind(reader)
    }

    fn status(&self, reader: &dyn Reader) -> Status {
        self.assembly.status(|name| reader.read_to(&Topic::Feed(name.clone()).partition(self.lane)))
    }

    fn publish(&mut self, mut status: Status, view: &View, scribe: &mut Scribe) {
        let (freshness, published) = &view.lanes[self.lane as usize];
        let applied_to = status.applied_to;
        self.last_confirmed_at = status.confirmed_at.unwrap_or(self.last_confirmed_at);
        let label = [self.lane.to_string()];
        METRICS.lag.with_label_values(&label).set(self.last_confirmed_at.elapsed().as_secs_f64());
        status.mismatched_feeds = match status.settled {
            true => scribe.report_mismatches(self.lane),
            false => published.borrow().mismatched_feeds,
        };
        if status != *published.borrow() {
            if status.settled {
                let mismatched = status.mismatched_feeds;
                METRICS.mismatched_feeds.with_label_values(&label).set(mismatched as i64);
                METRICS.short_partitions.with_label_values(&label).set(status.short.len() as i64);
            }
            METRICS.settled.with_label_values(&label).set(status.settled.into());
            published.send_replace(status);
        }
        freshness.advance(applied_to);
    }
}
