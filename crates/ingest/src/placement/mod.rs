//! Decides which lanes this worker stores, and which of them it writes.
//!
//! Workers send heartbeats through the workers topic ([`heartbeat`]), from which each keeps a list of
//! the others ([`roster`]). The worker that has run for longest is the *leader*. It adds a *plan* to
//! its heartbeats, which gives each lane two *holders* and one *owner* ([`planner`]). Every worker then
//! does its part of the latest plan ([`coordinator`]).
//!
//! Without that topic, every worker stores every lane, and the consumer group assigns the writers. That
//! is the case on the embedded log, at format level 1, and while the topic cannot be created.
//!
//! A plan is only advice. A wrong or outdated one can delay a lane, but cannot corrupt it: a writer
//! still fences its predecessor, and decides nothing until its view has the whole lane.

mod coordinator;
mod cursor_checks;
mod heartbeat;
mod planner;
#[cfg(test)]
mod planner_tests;
mod roster;

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use scrollgate_log::{
    Assignment,
    format::{WorkerId, WorkerReport},
};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;
use tokio::sync::{Notify, watch};

use coordinator::Coordinator;
pub use cursor_checks::{CursorChecks, is_valid_in_view};
use roster::Roster;

/// How a worker on Kafka shares the lanes with the others.
#[derive(Clone, Default)]
pub struct PlacementSettings {
    pub id: WorkerId,
    /// The file that holds `id`.
    pub id_file: PathBuf,
    /// How long a worker may be silent before its lanes get other owners.
    pub session_timeout: Duration,
    /// How much longer it may be silent before its lanes get other holders.
    pub standby_delay: Duration,
    /// Whether one of the worker's sources reads the view, and so needs all lanes in order to run.
    pub reads_every_lane: bool,
}

/// The state that the parts of this module share.
pub struct Placement {
    services: Services,
    settings: PlacementSettings,
    roster: Mutex<Roster>,
    roster_changed: Notify,
    /// What the next heartbeat says. `None` until the coordinator has run.
    report: watch::Sender<Option<WorkerReport>>,
    /// Set while the workers topic cannot be used, for a reason other than an outage.
    lacks_topic: AtomicBool,
    readiness: Mutex<Result<(), String>>,
    pub cursor_checks: Arc<CursorChecks>,
}

impl Placement {
    /// Starts the threads and tasks, and returns the lanes that this worker should write. `settings` is
    /// `None` for the embedded log.
    pub fn start(
        services: &Services,
        settings: Option<PlacementSettings>,
        tasks: &TaskGroup,
    ) -> (Arc<Self>, Assignment) {
        let is_on_kafka = settings.is_some();
        let settings = settings.unwrap_or_default();
        let placement = Arc::new(Self {
            services: services.clone(),
            roster: Roster::new(&settings, Timestamp::now()).into(),
            roster_changed: Notify::new(),
            report: watch::Sender::default(),
            lacks_topic: AtomicBool::new(!is_on_kafka),
            readiness: Mutex::new(Err("this worker is starting".into())),
            cursor_checks: Arc::new(CursorChecks::new(services)),
            settings,
        });
        if is_on_kafka {
            tracing::info!(worker = placement.settings.id, "starting as a worker");
            let placement = Arc::clone(&placement);
            tasks.spawn_thread("heartbeat", move |tasks| heartbeat::run(&placement, tasks));
        }
        let (sender, assignment) = watch::channel(None);
        let coordinator = Coordinator::new(Arc::clone(&placement), sender);
        tasks.spawn_thread("placement", move |tasks| coordinator.run(tasks));
        (placement, assignment)
    }

    /// Checks that this worker has loaded its first lanes. The error says what it is waiting for.
    pub fn check_ready(&self) -> Result<(), String> {
        self.readiness.lock().clone()
    }
}

/// Returns the id in the file at `path`, and creates the file if it has no valid one.
pub fn load_worker_id(path: &Path) -> io::Result<WorkerId> {
    let stored = fs::read_to_string(path).unwrap_or_default();
    if (1..=80).contains(&stored.len()) && stored.chars().all(is_id_character) {
        return Ok(stored);
    }
    let id = new_worker_id();
    fs::write(path, &id)?;
    Ok(id)
}

/// Returns a random id. It starts with the host's name, so that an operator can find the worker.
fn new_worker_id() -> WorkerId {
    let host = env::var("HOSTNAME").or_else(|_| fs::read_to_string("/etc/hostname"));
    let host = host.unwrap_or_else(|_| "worker".into());
    let host: String = host.chars().filter(|&it| is_id_character(it)).take(63).collect();
    format!("{host}-{:08x}", rand::random::<u32>())
}

fn is_id_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '.' | '_')
}
