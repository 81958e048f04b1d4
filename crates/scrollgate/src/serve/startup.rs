//! What a node reports while it is not ready.

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use scrollgate_control::Control;
use scrollgate_services::{EventLog, TopicMonitor};
use scrollgate_web::{Problem, Tokens};

/// How often a running node checks whether it is ready, in order to log the reason if it is not.
const READINESS_LOG_INTERVAL: Duration = Duration::from_secs(2);

/// The state of the routes that work before the node has started.
pub struct Startup {
    pub tokens: Tokens,
    /// Set as soon as the node has connected to the log. A node waits at that point if the control topic
    /// has lost records, and the routes that repair it need these.
    pub connected: OnceLock<Connection>,
    waiting_for: Mutex<String>,
}

/// The components that exist as soon as the node has connected to the log.
#[derive(Clone)]
pub struct Connection {
    pub control: Arc<Control>,
    pub topics: Arc<TopicMonitor>,
    pub events: Arc<EventLog>,
}

impl Startup {
    pub fn new(tokens: Tokens) -> Arc<Self> {
        let waiting_for = Mutex::new("connecting to the log".into());
        Arc::new(Self { tokens, connected: OnceLock::new(), waiting_for })
    }

    /// Fails with [`Self::problem`] until the node has connected to the log.
    pub fn connection(&self) -> Result<&Connection, Problem> {
        self.connected.get().ok_or_else(|| self.problem())
    }

    /// Records why the start is delayed, and logs the reason if it is new.
    pub fn report_delay(&self, reason: impl Display) {
        let reason = reason.to_string();
        if std::mem::replace(&mut *self.waiting_for.lock(), reason.clone()) != reason {
            tracing::info!("not ready: {reason}");
        }
    }

    /// Returns the 503 response that the private listener gives until the node has started.
    pub fn problem(&self) -> Problem {
        Problem::retry_later(format_args!("this node is starting: {}", self.waiting_for.lock()))
    }
}

/// Logs the reason whenever `check_ready` fails for a new one, and logs the recovery. This never returns.
pub async fn log_readiness(check_ready: impl Fn() -> Result<(), String>) -> ! {
    let mut logged = Ok(());
    let mut was_ready = false;
    loop {
        tokio::time::sleep(READINESS_LOG_INTERVAL).await;
        let current = check_ready();
        match &current {
            _ if current == logged => {}
            Ok(()) => tracing::info!("ready"),
            // Every start takes a while, so only the loss of readiness is a warning.
            Err(reason) if was_ready => tracing::warn!("not ready: {reason}"),
            Err(reason) => tracing::info!("not ready: {reason}"),
        }
        was_ready |= current.is_ok();
        logged = current;
    }
}
