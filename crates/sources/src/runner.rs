//! Starts and stops the parts of a source as this worker gains and loses their lanes.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use scrollgate_ingest::IngestWorker;
use scrollgate_runtime::TaskGroup;
use scrollgate_store::DiskFull;

use crate::{
    SourceName, WorkerResources,
    context::SourceContext,
    lane_of_part,
    repair::Recovery,
    status::{PostgresStatus, StatusReporter},
};

/// How often to check which lanes this worker owns.
const OWNERSHIP_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The parts are counted again at every eighth ownership check, because partitions can be added to
/// a topic.
const CHECKS_PER_PART_COUNT: usize = 8;
/// How long a part waits after an error before it runs again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The logic of one kind of source. Its methods may block.
pub trait Connector: Send + Sync {
    /// Fails if a collection that the source's settings name has been removed.
    fn check_collections(&self, resources: &WorkerResources) -> Result<()>;

    /// Returns the collection that the source fills from Debezium's messages, if it does that.
    fn debezium_collection(&self) -> Option<String> {
        None
    }

    /// Returns the fields that the source publishes, for each collection in which it leaves the others out.
    /// Only the sources whose feeds `scrollgate reconcile` compares object by object need to implement it.
    fn selected_fields(&self) -> BTreeMap<String, Vec<String>> {
        BTreeMap::new()
    }

    /// Returns the initial status of a PostgreSQL source, if this is one.
    fn postgres_status(&self) -> Option<PostgresStatus> {
        None
    }

    /// Returns how the source recovers from the repair of a hanging transaction.
    fn recovery(&self) -> Recovery {
        Recovery::RollBack
    }

    /// Returns the number of parts that the source currently has.
    fn part_count(&self) -> Result<u32>;

    /// Reads the part's input and commits its changes, starting from the part's state entries.
    ///
    /// Runs until the part is stopped or an error occurs. It may also return when `context` needs
    /// another takeover. The runner then calls it again.
    fn run_part(
        &self,
        part: u32,
        context: &mut SourceContext,
        reporter: &mut StatusReporter,
    ) -> Result<()>;
}

/// Spawns the source's supervising thread, which keeps one thread running for each part whose lane
/// this worker owns.
pub fn start(
    name: SourceName,
    connector: Arc<dyn Connector>,
    resources: WorkerResources,
    ingest: IngestWorker,
    tasks: &TaskGroup,
) {
    tasks.spawn_thread(format!("source {name}"), move |tasks| {
        let mut running = BTreeMap::<u32, TaskGroup>::new();
        // Part 0 runs even if the topic is missing or unreachable, so that it reports the error.
        let mut part_count = 1;
        for check in (0..).take_while(|_| !tasks.is_stopping()) {
            if check % CHECKS_PER_PART_COUNT == 0 {
                part_count = connector.part_count().unwrap_or(part_count).max(1);
            }
            let lanes = resources.services.log.lanes();
            // An import brings the source's progress, so no part may start before it is complete.
            let runnable = if resources.services.control.awaits_import() { 0 } else { part_count };
            let is_owned =
                |part: u32| part < runnable && ingest.owns(lane_of_part(&name, part, lanes));
            for (_, part_tasks) in running.extract_if(.., |&part, _| !is_owned(part)) {
                part_tasks.stop();
            }
            for part in (0..part_count).filter(|&part| is_owned(part)) {
                running.entry(part).or_insert_with(|| {
                    spawn_part(name.clone(), part, Arc::clone(&connector), resources.clone(), tasks)
                });
            }
            tasks.sleep(OWNERSHIP_CHECK_INTERVAL);
        }
        Ok::<_, Infallible>(())
    });
}

/// Spawns the thread of one part, and returns the task group that stops it.
fn spawn_part(
    name: SourceName,
    part: u32,
    connector: Arc<dyn Connector>,
    resources: WorkerResources,
    tasks: &TaskGroup,
) -> TaskGroup {
    let part_tasks = tasks.child();
    part_tasks.spawn_thread(format!("source {name}/{part}"), move |part_tasks| {
        run_with_retries(&name, part, &*connector, &resources, part_tasks);
        Ok::<_, Infallible>(())
    });
    part_tasks
}

/// Runs a part until it is stopped.
///
/// Every error is reported and retried. Returning it would stop the process, which also has other
/// tenants' changes to decide.
fn run_with_retries(
    name: &SourceName,
    part: u32,
    connector: &dyn Connector,
    resources: &WorkerResources,
    tasks: &TaskGroup,
) {
    let mut reporter = StatusReporter::new(resources, name, part, tasks);
    reporter.describe(connector);
    let mut open_context = None;
    let mut has_failed_to_start = false;
    while !tasks.is_stopping() {
        let mut attempt = || {
            // The flag stays set if one of the following steps returns an error.
            let is_retry = std::mem::replace(&mut has_failed_to_start, true);
            connector.check_collections(resources)?;
            let context = match &mut open_context {
                Some(context) => context,
                None => {
                    open_context.insert(open(resources, name, part, connector.recovery(), tasks)?)
                }
            };
            if context.needs_takeover() {
                context.take_over()?;
            }
            has_failed_to_start = false;
            // An idle shim reports nothing, so it would go on showing the error that has now gone.
            if is_retry {
                reporter.report_running();
            }
            connector.run_part(part, context, &mut reporter)
        };
        if let Err(error) = attempt()
            && !tasks.is_stopping()
        {
            // After a failed write, the local store lacks state entries that have already been read
            // from the log. A new context reads them all again.
            if error.is::<scrollgate_store::Error>() {
                open_context = None;
            }
            reporter.report_error(&error);
            tasks.sleep(RETRY_DELAY);
        }
    }
}

fn open(
    resources: &WorkerResources,
    name: &SourceName,
    part: u32,
    recovery: Recovery,
    tasks: &TaskGroup,
) -> Result<SourceContext> {
    let directory = &resources.cache_directory;
    SourceContext::open(resources, name, part, recovery, tasks)
        .map_err(|error| DiskFull::from_error(directory, &*error).map_or(error, Into::into))
        .with_context(|| format!("cannot open the source's state in {}", directory.display()))
}
