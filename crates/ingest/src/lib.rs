//! The ingest role: accepts changes over HTTP, decides them, and writes them to the feed topics.
//!
//! A change passes through two stages, which may run on different workers:
//!
//! 1. The [`Intake`] serves `POST /ingest` (see [`routes`]). It validates the changes and appends
//!    them to the inbox topic, which makes them durable.
//! 2. The *writer* of the tenant's lane reads the inbox and *decides* each change: applied,
//!    unchanged, stale or rejected. It commits the applied changes to the feed topics, together with
//!    a receipt that carries the outcomes back to the waiting request. An [`IngestWorker`] runs the
//!    writers of the lanes that are assigned to this process.
//!
//! # Where to look
//!
//! | question | answer |
//! | --- | --- |
//! | How is a request handled? | `ingest` in `intake/route.rs` |
//! | When does a batch skip the inbox? | `direct.rs` |
//! | Where is a stale write detected? | `decide` in `guard.rs` |
//! | When does an erasure apply? | `decide` in `erasure.rs` |
//! | How do inbox records become a transaction? | `writer/mod.rs`, then `writer/builder.rs` |
//! | What happens when a writer loses its lane? | the overview and `keep_writing` in `lanes.rs` |
//! | Which workers store and write a lane? | `placement/mod.rs`, then `placement/planner.rs` |
//! | How does the next writer resume? | `take_over` in `writer/takeover.rs` |
//! | How are projected feeds written? | `writer/projections/mod.rs` |
//! | How are old deletes and emptied feeds removed? | `writer/retention.rs` |
//!
//! # Threads and tasks
//!
//! - The `placement` thread decides which lanes this worker stores and writes. On Kafka, the `workers`
//!   tailer and the `heartbeat` thread connect it to the other workers.
//! - The `lanes` thread follows that assignment, and starts and stops the writers.
//! - Each assigned lane has a writer thread, named `lane N`.
//! - The `maintenance` task updates the lanes' metrics, trims the inbox and maintains the feed topics.
//! - The `receipts` tailer reads the receipts topic for the requests that wait in this process.
//! - Requests run on the HTTP server's tasks, and use tokio's blocking pool to decompress bodies and
//!   to parse large ones.
//!
//! # Invariants
//!
//! - Only one writer can commit to a lane at a time. The assignment only suggests an owner. The
//!   lane's transactional id enforces it, because each takeover fences the previous writer.
//! - A stale change never reaches a feed topic, where compaction would keep it instead of the newer
//!   one.
//! - A transaction holds its feed records, its receipts and the lane's commit record, which names the
//!   last inbox record that was decided. The next writer resumes after that record.
//! - A writer never continues after an error, because the outcome of its last transaction is then
//!   unknown. Its state is dropped, and a new takeover recovers the state from the log.

mod direct;
mod erasure;
mod guard;
mod intake;
mod lanes;
mod maintenance;
mod metrics;
mod placement;
mod writer;

use std::sync::{Arc, LazyLock};

use scrollgate_log::Lane;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;

use direct::DirectWrites;
pub use intake::{Intake, admin_routes, routes};
use lanes::LaneSupervisor;
use placement::Placement;
pub use placement::{PlacementSettings, load_worker_id};

/// A handle to this process's writers. They run until the [`TaskGroup`] that they were started in
/// stops.
#[derive(Clone)]
pub struct IngestWorker {
    lanes: Arc<LaneSupervisor>,
    placement: Arc<Placement>,
}

impl IngestWorker {
    /// Starts the receipts tailer, the writers and the maintenance task.
    ///
    /// `placement` is `None` for the embedded log. A failed call leaves nothing running, so it can be retried.
    pub async fn start(
        services: Services,
        intake: &Intake,
        placement: Option<PlacementSettings>,
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<Self> {
        // Register the metrics, so that they are exported before their first update.
        LazyLock::force(&metrics::METRICS);
        let receipts = intake.receipts().await?.clone();
        let new_direct = || Arc::new(DirectWrites::new(services.log.lanes(), receipts));
        let direct = Arc::clone(intake.direct.get_or_init(new_direct));
        let (placement, assignment) = Placement::start(&services, placement, tasks);
        intake.cursor_checks.get_or_init(|| Arc::clone(&placement.cursor_checks));
        let lanes = LaneSupervisor::start(services.clone(), assignment, direct, tasks);
        tasks.spawn("maintenance", maintenance::run(services, Arc::clone(&lanes)));
        Ok(Self { lanes, placement })
    }

    /// Returns whether the lane is assigned to this worker.
    ///
    /// The assignment can be out of date, so two workers may both get `true` for a while. Work that
    /// must be exclusive needs fencing as well.
    pub fn owns(&self, lane: Lane) -> bool {
        self.lanes.owns(lane)
    }

    /// Checks that this worker has taken over the lanes that it was first assigned, and that no lane's
    /// latest takeover has failed. The error says what the worker is waiting for.
    pub fn check_ready(&self) -> Result<(), String> {
        self.placement.check_ready()?;
        self.lanes.check_ready()
    }
}
