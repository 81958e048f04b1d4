//! The two workers, and the events that run a real [`Writer`] on them.
//!
//! A real writer's loop decides the inbox, starts projections, and advances the retention pass and the
//! fill in turn. Here each of those steps is an event of its own, so that they occur in any order.

use std::time::Instant;

use rand::RngExt;
use scrollgate_log::{
    Offset, Record, Topic,
    format::{ChangeOutcome, Receipt},
};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::Classify;

use super::{
    node::{Cache, SimulatedNode},
    process::Environment,
    world::World,
};
use crate::writer::{Writer, WriterError};

/// A step that fails this often in a row is assumed to be stuck.
const MAX_ATTEMPTS: usize = 10;
/// The most polls of the inbox, or steps of a retention pass, that one event may need.
const MAX_ITERATIONS: usize = 1_000;

/// Whether a retention pass's tombstones reach the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tombstones {
    Written,
    /// Simulates a retention pass that has not written its tombstones yet.
    Omitted,
}

type WriterSlot<'a> = Option<Writer<'a>>;

self_cell::self_cell!(
    /// A node, and the writer that borrows its services.
    struct NodeWithWriter {
        owner: SimulatedNode,
        #[not_covariant]
        dependent: WriterSlot,
    }
);

pub struct SimulatedWorker {
    cell: NodeWithWriter,
    /// What the last writer passes to the next takeover.
    own_sequence: Option<u64>,
}

impl SimulatedWorker {
    pub fn new(node: SimulatedNode) -> Self {
        Self { cell: NodeWithWriter::new(node, |_| None), own_sequence: None }
    }

    pub fn node(&self) -> &SimulatedNode {
        self.cell.borrow_owner()
    }

    fn has_writer(&self) -> bool {
        self.cell.with_dependent(|_, slot| slot.is_some())
    }

    pub fn stop_writer(&mut self) {
        self.cell.with_dependent_mut(|_, slot| *slot = None);
        self.own_sequence = None;
    }

    pub fn restart(self, environment: &mut Environment, cache: Cache) -> Self {
        Self::new(self.cell.into_owner().restart(environment, cache))
    }

    /// Runs `step` on the worker's writer, after taking the lane over if it has none. An error ends
    /// the writer.
    fn run(
        &mut self,
        step: impl FnOnce(&mut Writer<'_>) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let own_sequence = &mut self.own_sequence;
        self.cell.with_dependent_mut(|node, slot| -> Result<(), WriterError> {
            let mut writer = match slot.take() {
                Some(writer) => writer,
                None => Writer::take_over(&node.services, 0, *own_sequence, &node.process.tasks)?,
            };
            let status = node.services.view.status(0).borrow().clone();
            let result = match writer.conflicts_with_view(&status) {
                true => Err(WriterError::LogChanged),
                false => step(&mut writer),
            };
            *own_sequence = writer.own_sequence;
            result?;
            writer.drop_applied_overlays();
            *slot = Some(writer);
            Ok(())
        })
    }
}

/// Lets the writer decide its inbox up to and including `offset`.
fn decide_up_to(writer: &mut Writer<'_>, offset: Offset) -> Result<(), WriterError> {
    for _ in 0..MAX_ITERATIONS {
        if writer.last_commit.inbox.is_some_and(|last| last.offset >= offset) {
            return Ok(());
        }
        if writer.inbox.wait_for_entries(1)? {
            let mut entries = writer.inbox.take_entries(1);
            writer.decide_and_commit(&mut entries)?;
        }
    }
    panic!("the writer never read an inbox record");
}

impl World {
    /// Returns the index of the worker that the lane is not assigned to.
    pub fn standby(&self) -> usize {
        1 - self.owner
    }

    /// Runs `step` on one worker, and returns whether it succeeded.
    fn try_on_worker(
        &mut self,
        worker: usize,
        step: impl FnOnce(&mut Writer<'_>) -> Result<(), WriterError>,
    ) -> bool {
        let result = self.workers[worker].run(step);
        self.assert_decided_once();
        match result {
            Ok(()) => return true,
            Err(WriterError::ProducerNeedsReinit | WriterError::LogChanged) => {}
            Err(WriterError::Log(error)) if error.is_transient() => {}
            Err(error) => panic!("no simulated fault explains this error of a writer: {error}"),
        }
        // Let the gateways see whatever the failure has left in the log.
        for gateway in &self.gateways {
            if self.environment.random.random_bool(0.5) {
                gateway.process.tick();
            }
        }
        false
    }

    /// Runs `step` on the owner's writer, and repeats it after a new takeover until it succeeds. No
    /// transaction is hanging afterwards.
    pub fn with_writer(
        &mut self,
        mut step: impl FnMut(&mut Writer<'_>) -> Result<(), WriterError>,
    ) {
        if self.log().has_hanging_transaction() {
            // The standby has left it, and the owner may not have noticed that it is fenced.
            self.workers[self.owner].stop_writer();
        }
        for _ in 0..MAX_ATTEMPTS {
            if self.try_on_worker(self.owner, &mut step) {
                return;
            }
            if self.environment.random.random_bool(0.3) {
                self.reassign_lane();
            }
        }
        panic!("the writer keeps failing");
    }

    /// Checks that no batch has two receipts, and that every change had the outcome that the model assumes.
    fn assert_decided_once(&self) {
        let mut log = self.log();
        let mut previous = None;
        for stored in log.partition(&Topic::Receipts).readable_from(0) {
            let Receipt { inbox_offset, outcomes, .. } =
                Receipt::from_record(&stored.record).unwrap();
            assert!(previous < Some(inbox_offset), "a batch was decided twice");
            assert!(outcomes.iter().all(|outcome| *outcome == ChangeOutcome::Applied));
            previous = Some(inbox_offset);
        }
    }

    /// Appends a record to the inbox, and returns once it has been decided. A standby that still has a
    /// writer may wake up and try first.
    pub fn decide(&mut self, record: Record) {
        let offset = self.log().partition(&Topic::Inbox).append(record, Timestamp(0));
        let standby = self.standby();
        if self.workers[standby].has_writer() && self.environment.random.random_bool(0.5) {
            self.try_on_worker(standby, |writer| decide_up_to(writer, offset));
        }
        self.with_writer(|writer| decide_up_to(writer, offset));
    }

    fn reassign_lane(&mut self) {
        self.owner = self.standby();
        self.workers[self.owner].stop_writer();
    }

    /// Moves the lane to the standby. The previous owner keeps its writer, as if it had been frozen.
    pub fn take_over(&mut self) {
        self.reassign_lane();
        self.with_writer(|_| Ok(()));
    }

    /// Lets the standby fence the owner, as a worker does that was frozen during its own takeover.
    pub fn fence_owner(&mut self) {
        let owner = self.owner;
        self.take_over();
        self.owner = owner;
    }

    /// Runs a whole retention pass.
    pub fn run_retention_pass(&mut self, tombstones: Tombstones) {
        self.log().omits_tombstones = tombstones == Tombstones::Omitted;
        let (mut attempts, mut must_repeat) = (0, false);
        self.with_writer(|writer| {
            attempts += 1;
            writer.next_retention_pass_at = Instant::now();
            for _ in 0..MAX_ITERATIONS {
                writer.advance_retention_pass()?;
                if writer.retention_pass.is_none() {
                    must_repeat = writer.next_retention_pass_at <= Instant::now();
                    return Ok(());
                }
            }
            panic!("a retention pass does not end");
        });
        self.log().omits_tombstones = false;
        // A pass must be repeated if it has emptied a feed of a removed collection. An attempt that
        // failed may have done that too.
        self.model.resets += u64::from(must_repeat || attempts > 1);
    }
}
