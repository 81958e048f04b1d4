//! A child process that is restarted when it exits, as an orchestrator would do, and whose crashes
//! and logged errors are recorded as incidents.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use parking_lot::Mutex;
use scrollgate_harness::{Process, ProcessOutput, Signal};

/// A server or a tenant's program, across all of its restarts.
pub struct SupervisedProcess {
    pub name: String,
    command: Mutex<Command>,
    /// `None` after [`Self::stop`], so that the supervisor thread does not restart the process.
    process: Mutex<Option<Process>>,
    /// Set while a fault gives the process a valid reason to log errors and to exit.
    may_fail: AtomicBool,
    /// How many times the process has exited without being stopped, and has been restarted.
    pub unprompted_exits: AtomicUsize,
    /// How many times the process has been started again after [`Self::stop`].
    prompted_restarts: AtomicUsize,
    incidents: Mutex<Vec<String>>,
}

/// How a process came to end, which determines whether its exit code is checked.
#[derive(PartialEq)]
enum Termination {
    /// The process exited, either unprompted or after SIGTERM. Its exit code should be 0.
    Exited,
    /// The campaign killed the process, so it has no exit code.
    Killed,
}

impl SupervisedProcess {
    pub fn start(name: &str, mut command: Command) -> Self {
        Self {
            name: name.into(),
            process: Some(Process::start(&mut command)).into(),
            command: command.into(),
            may_fail: false.into(),
            unprompted_exits: 0.into(),
            prompted_restarts: 0.into(),
            incidents: Mutex::default(),
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().as_ref().unwrap().signal(signal);
    }

    /// Sends `signal` and waits for the process to end. It stays down until [`Self::start_again`].
    pub fn stop(&self, signal: Signal) {
        let mut process = self.process.lock().take().unwrap();
        process.signal(signal);
        let termination =
            if signal == Signal::SIGTERM { Termination::Exited } else { Termination::Killed };
        self.record_end(&process.wait(), termination);
    }

    /// Starts the process after [`Self::stop`]. Does not wait for it to be ready.
    pub fn start_again(&self) {
        self.prompted_restarts.fetch_add(1, SeqCst);
        *self.process.lock() = Some(Process::start(&mut self.command.lock()));
    }

    /// Replaces the command for all later starts.
    pub fn set_command(&self, command: Command) {
        *self.command.lock() = command;
    }

    pub fn restarts(&self) -> usize {
        self.prompted_restarts.load(SeqCst) + self.unprompted_exits.load(SeqCst)
    }

    /// Returns what the process has logged since it last started.
    pub fn log(&self) -> String {
        self.process.lock().as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// Restarts the process if it has exited unprompted. The supervisor thread polls this.
    pub fn restart_if_exited(&self) {
        let mut process = self.process.lock();
        if let Some(ended) = process.as_mut().and_then(Process::try_wait) {
            self.record_end(&ended, Termination::Exited);
            self.unprompted_exits.fetch_add(1, SeqCst);
            *process = Some(Process::start(&mut self.command.lock()));
        }
    }

    /// Stops treating logged errors and failed exits as incidents, until [`Self::forbid_failures`].
    /// The log so far is checked first, so that earlier errors are still reported.
    pub fn allow_failures(&self) {
        self.check_log(&self.log());
        self.may_fail.store(true, SeqCst);
    }

    /// Treats logged errors and failed exits as incidents again.
    pub fn forbid_failures(&self) {
        self.may_fail.store(false, SeqCst);
    }

    /// Records an `alarms:` incident for the first panic or error in `log`. A panic counts even
    /// while failures are allowed.
    fn check_log(&self, log: &str) {
        let may_fail = self.may_fail.load(SeqCst);
        // The level follows the time. Later in a line, `ERROR` can be part of PostgreSQL's message.
        let is_error =
            |line: &str| line.split_whitespace().take(2).any(|word| word.contains("ERROR"));
        let is_alarm = |line: &&str| line.contains("panicked") || (!may_fail && is_error(line));
        if let Some(line) = log.lines().find(is_alarm) {
            self.incidents.lock().push(format!("alarms: {} logged {line}", self.name));
        }
    }

    /// Checks the log and the exit code of a process that has ended, and saves the log.
    fn record_end(
        &self,
        ProcessOutput { code, stderr, .. }: &ProcessOutput,
        termination: Termination,
    ) {
        self.check_log(stderr);
        if termination == Termination::Exited && *code != Some(0) && !self.may_fail.load(SeqCst) {
            let last_line = stderr.lines().last().unwrap_or_default();
            let incident = format!("crashes: {} ended with {code:?} after {last_line}", self.name);
            self.incidents.lock().push(incident);
        }
        super::save_log(&self.name, stderr);
    }

    /// Kills the process at the end of a run, and returns all of its incidents.
    pub fn finish(&self) -> Vec<String> {
        self.stop(Signal::SIGKILL);
        std::mem::take(&mut self.incidents.lock())
    }
}
