//! Lets a test run a process's loops in a single thread, in an order and at times that it chooses.

use std::{ops::ControlFlow, pin::Pin};

use scrollgate_protocol::Timestamp;

use crate::{BoxError, TaskGroup};

/// One iteration of a loop that was passed to [`TaskGroup::spawn_loop`].
pub type LoopStep = Box<dyn FnMut(&TaskGroup) -> Result<ControlFlow<()>, BoxError> + Send>;

/// Replaces the threads and the wall clock of a [simulated](TaskGroup::simulated) task group.
pub trait Simulator: Send + Sync {
    fn now(&self) -> Timestamp;

    /// Takes over a loop that would otherwise get a thread.
    fn add_loop(&self, step: LoopStep);

    /// Runs the loops of `tasks`, and the tokio runtime, until `future` completes.
    fn block_on(&self, tasks: &TaskGroup, future: Pin<&mut dyn Future<Output = ()>>);
}
