//! Supervision of the threads and tasks that run for as long as the process.

use std::{
    ops::ControlFlow,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use scrollgate_protocol::Timestamp;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{BoxError, Simulator};

/// A set of threads and tokio tasks that are stopped together. Clones refer to the same group.
///
/// An error or panic in any of them is a failure of the group. The group does not stop by itself:
/// its owner waits for [`first_failure`](Self::first_failure), and then shuts the process down with
/// [`stop`](Self::stop) and [`join`](Self::join).
#[derive(Clone)]
pub struct TaskGroup {
    runtime: Handle,
    stop: CancellationToken,
    /// Cancelled on the first failure. A group shares this and the following fields with its
    /// children.
    failed: CancellationToken,
    /// The description of the first failure.
    failure: Arc<Mutex<Option<String>>>,
    running: TaskTracker,
    simulator: Option<Arc<dyn Simulator>>,
}

impl TaskGroup {
    /// Creates an empty group. Panics if it is called outside a tokio runtime.
    #[expect(clippy::new_without_default, reason = "it panics outside a runtime")]
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            stop: CancellationToken::new(),
            failed: CancellationToken::new(),
            failure: Arc::default(),
            running: TaskTracker::new(),
            simulator: None,
        }
    }

    /// Creates a group for which `simulator` implements [`Self::spawn_loop`], [`Self::block_on`] and
    /// [`Self::now`].
    pub fn simulated(simulator: Arc<dyn Simulator>) -> Self {
        Self { simulator: Some(simulator), ..Self::new() }
    }

    /// Returns the wall-clock time. Code that a simulation runs uses this instead of [`Timestamp::now`].
    pub fn now(&self) -> Timestamp {
        self.simulator.as_ref().map_or_else(Timestamp::now, |simulator| simulator.now())
    }

    /// Creates a child group, which stops when this group stops, and can also be stopped
    /// separately. A failure in the child is a failure of this group too.
    pub fn child(&self) -> Self {
        Self { stop: self.stop.child_token(), ..self.clone() }
    }

    /// Runs `work` on a new thread, inside the tokio runtime's context. An error or panic fails the
    /// group.
    ///
    /// The thread cannot be cancelled, so `work` must return soon after [`Self::is_stopping`]
    /// becomes true.
    pub fn spawn_thread<E: Into<BoxError>>(
        &self,
        name: impl Into<String>,
        work: impl FnOnce(&Self) -> Result<(), E> + Send + 'static,
    ) {
        let name = name.into();
        let group = self.clone();
        let running = self.running.token();
        let spawned = thread::Builder::new().name(name.clone()).spawn(move || {
            let _context = group.runtime.enter();
            match catch_unwind(AssertUnwindSafe(|| work(&group))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => group.fail(format!("{name}: {}", error.into())),
                Err(_) => group.fail(format!("{name}: panicked")),
            }
            drop(running);
        });
        if let Err(error) = spawned {
            self.fail(format!("could not start a thread: {error}"));
        }
    }

    /// Does the same as [`Self::spawn_thread`] for a loop, which calls `step` until that breaks or fails.
    /// A simulation can run such a loop one step at a time.
    pub fn spawn_loop<E: Into<BoxError>>(
        &self,
        name: impl Into<String>,
        mut step: impl FnMut(&Self) -> Result<ControlFlow<()>, E> + Send + 'static,
    ) {
        if let Some(simulator) = &self.simulator {
            return simulator.add_loop(Box::new(move |tasks| step(tasks).map_err(Into::into)));
        }
        self.spawn_thread(name, move |tasks| {
            while step(tasks)?.is_continue() {}
            Ok::<_, E>(())
        });
    }

    /// Runs `work` as a tokio task, which is cancelled when the group stops. A panic fails the
    /// group.
    pub fn spawn(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        let task = self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(work));
        let group = self.clone();
        self.running.spawn(async move {
            if task.await.is_err() {
                group.fail(format!("{name}: panicked"));
            }
        });
    }

    fn fail(&self, failure: String) {
        self.failure.lock().get_or_insert(failure);
        self.failed.cancel();
    }

    /// Blocks the current thread until `future` completes, or returns `None` if the group stops
    /// first. Do not call this from async code.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let future = self.stop.run_until_cancelled(future);
        let Some(simulator) = &self.simulator else { return self.runtime.block_on(future) };
        let mut output = None;
        simulator.block_on(self, pin!(async { output = future.await }));
        output
    }

    /// Blocks the current thread for `duration`, or until the group stops.
    pub fn sleep(&self, duration: Duration) {
        self.block_on(async { tokio::time::sleep(duration).await });
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Asks the threads and tasks of this group and its children to stop, without waiting for them.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Waits until a thread or task fails, and returns a description of the first failure.
    pub async fn first_failure(&self) -> String {
        self.failed.cancelled().await;
        self.failure.lock().clone().unwrap_or_default()
    }

    /// Waits until every thread and task has ended. A parent and its children are tracked together,
    /// so this waits for all of them.
    pub async fn join(&self) {
        self.running.close();
        self.running.wait().await;
    }
}
