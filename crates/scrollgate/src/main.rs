//! The `scrollgate` binary: the server, and the command-line tools for providers and tenants.
//!
//! This crate parses the command line and connects the other crates to each other. [`Command`]
//! lists the subcommands. [`serve`] is the server and [`config`] holds its settings. [`provider`]
//! and [`tenant`] hold the commands that call a running server over HTTP. [`audit`] reads the log
//! directly, [`init`] inspects a PostgreSQL database, and [`demo`] runs a temporary server with sample data.
//!
//! # How a `serve` process starts
//!
//! 1. [`config::Flags::resolve`] merges the flags, the environment variables and the configuration
//!    file into a validated [`config::Config`]. [`Telemetry`] then sets up logging and tracing.
//! 2. [`serve::Server::bind`] locks the data directory, and binds the public and private listeners.
//! 3. [`serve::Server::run`] starts accepting connections. Until the next step has finished,
//!    `/healthz`, `/metrics` and the routes in `serve/deployment.rs` work. Every other route
//!    returns 503, and on the private listener it says what the node is waiting for.
//! 4. `Node::start`, in `serve/node.rs`, opens the log (Kafka or the embedded log), loads the
//!    control topic, creates the configured collections, and starts the view and the components of
//!    each role.
//! 5. The listeners switch to the routes of the node's roles, from `serve/routes.rs`. `/readyz`
//!    returns 200 once the view has caught up and, on a worker, the writers are running.
//!
//! # Threads and tasks
//!
//! Each listener has a tokio task that accepts connections, and one task for each connection. The
//! other long-running work belongs to one [`scrollgate_runtime::TaskGroup`]:
//!
//! - Every node has a thread that follows the control topic, and one that applies the feed topics
//!   to the view. One task checks the topics' settings. The embedded log adds a thread that
//!   commits its writes.
//! - A gateway follows the rejects and events topics, sends hints and tracks their outcomes. If it is
//!   configured for them, it also refreshes the JWT signing keys and removes the rate limiter's
//!   idle entries.
//! - A worker has a thread that starts and stops writers as lanes are assigned to it, and a writer
//!   thread for each of those lanes. It also follows the receipts, runs periodic maintenance, and
//!   has a thread for each source and for each part that it owns.
//!
//! # How it shuts down
//!
//! Shutdown begins on SIGTERM or SIGINT, when start-up fails, or when any member of the task group
//! fails. In the last two cases the process exits with status 1.
//!
//! 1. The listeners *drain*: they stop accepting connections, the gateway ends its streams and long
//!    polls, and the requests in progress get up to 15 s to finish.
//! 2. A gateway gets up to 3 s to save its consumers' positions. Then the task group is stopped,
//!    and gets up to 5 s to finish.
//! 3. The remaining trace spans are exported, and the process exits without waiting for any thread
//!    that is still blocked.
//!
//! # Invariants
//!
//! - Only one server process uses a data directory at a time.
//! - The task group is stopped only after the listeners have drained or timed out, because the
//!   requests in progress need the writers and the view.
//! - Reports go to standard output. Logs, progress bars and errors go to standard error.

mod audit;
mod config;
mod demo;
mod init;
mod output;
mod provider;
mod scrub;
mod serve;
mod telemetry;
mod tenant;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use telemetry::{LogFormat, Telemetry, TraceExport};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Gives each of your customers an ordered, verifiable feed of their data.
#[derive(Parser)]
#[command(name = "scrollgate", version)]
enum Command {
    /// Run the server
    Serve(config::Flags),
    /// Run a temporary server with sample changes, and print curl commands to try
    Demo(demo::Demo),
    /// Print a configuration file that publishes the tables of a PostgreSQL database
    Init(init::Init),
    /// Create, change, list and remove collections
    Collection(provider::CollectionCommand),
    /// Define, list and remove the projections of a collection
    Projection(provider::ProjectionCommand),
    /// Create, list and revoke tenants' keys
    Key(provider::KeyCommand),
    /// Print a link to a tenant's portal
    Portal(provider::Portal),
    /// List what operators and the portal's users have done, newest first
    Events(provider::Events),
    /// List the tenants' consumers, with how far behind each is and whether its copy is correct
    Consumers(provider::Consumers),
    /// Send a file of changes, of any size, to the server
    Push(provider::Push),
    /// Delete objects, and remove all of their earlier versions from every feed
    Erase(provider::Erase),
    /// Report the erased records that the log still stores, or remove them from its disks
    Scrub(scrub::Scrub),
    /// Compare a feed with an export from your own database
    Reconcile(provider::Reconcile),
    /// Check the log for damage, by recomputing every feed's checkpoint from its objects
    Audit(audit::Audit),
    /// Write all collections, feeds, keys and hint endpoints to a file or an object store
    Export(provider::Export),
    /// Load a file written by `export` into another deployment, and verify every feed
    Import(provider::Import),
    /// Raise the deployment's format level. This cannot be undone, and nodes of older releases exit
    Upgrade(provider::Upgrade),
    /// Put the control or state topic back into use after it has lost records
    Recover(provider::Recover),
    /// Let a shim publish the deletes that it is holding back
    ConfirmDeletes(provider::ConfirmDeletes),
    /// Make a PostgreSQL source compare its feeds with a new snapshot, and write the differences
    Resync(provider::Resync),
    /// Check a cache directory for corruption. `serve` runs this in a child process at start-up
    #[command(hide = true)]
    CheckCache { directory: std::path::PathBuf },
    /// Print a feed's stream, reconnecting as needed
    Tail(tenant::Tail),
    /// Keep a verified copy of a feed in SQLite or PostgreSQL
    Mirror(tenant::Mirror),
    /// Compare a mirror's table with its feed, and list the ids that differ
    Verify(tenant::Verify),
    /// Send a feed's changes to your webhook handler, in order and without missing any
    Relay(tenant::Relay),
}

fn main() -> ExitCode {
    // Initialise OpenSSL before librdkafka can. If librdkafka did it, OpenSSL would free its global
    // state at exit, while other threads are still using that state.
    openssl::init();
    let command = Command::parse();
    let is_check = matches!(
        command,
        Command::Reconcile(_)
            | Command::Audit(_)
            | Command::Scrub(_)
            | Command::Mirror(_)
            | Command::Verify(_)
            | Command::Relay(_)
    ) || matches!(&command, Command::Collection(collection) if collection.is_check());
    let mut log_format = LogFormat::Text;
    let Err(error) = run(command, &mut log_format) else { return ExitCode::SUCCESS };
    match log_format {
        LogFormat::Text => eprintln!("scrollgate: {error:#}"),
        LogFormat::Json => tracing::error!("{error:#}"),
    }
    output::exit_code(&error, is_check)
}

/// Runs `command`. For `serve`, sets `log_format` as soon as logging has started, so that the
/// caller can report an error in the same format as the other log lines.
fn run(command: Command, log_format: &mut LogFormat) -> Result<()> {
    if let Command::Serve(flags) = command {
        let config = flags.resolve()?;
        let _telemetry = Telemetry::start(config.log_format, TraceExport::IfConfigured)?;
        *log_format = config.log_format;
        config::warn_of_unknown_variables(&config);
        return block_on(async { serve::Server::bind(config).await?.run().await });
    }
    let _telemetry = Telemetry::start(LogFormat::Text, TraceExport::Disabled)?;
    match command {
        Command::Serve(_) => unreachable!("`serve` is handled above"),
        Command::Demo(demo) => block_on(demo.run()),
        Command::Init(init) => block_on(init.run()),
        Command::Collection(command) => block_on(command.run()),
        Command::Projection(command) => block_on(command.run()),
        Command::Key(command) => block_on(command.run()),
        Command::Portal(portal) => block_on(portal.run()),
        Command::Events(events) => block_on(events.run()),
        Command::Consumers(consumers) => block_on(consumers.run()),
        Command::Push(push) => block_on(push.run()),
        Command::Erase(erase) => block_on(erase.run()),
        Command::Scrub(scrub) => block_on(scrub.run()),
        Command::Reconcile(reconcile) => block_on(reconcile.run()),
        Command::Audit(audit) => block_on(audit.run()),
        Command::Export(export) => block_on(export.run()),
        Command::Import(import) => block_on(import.run()),
        Command::Upgrade(upgrade) => block_on(upgrade.run()),
        Command::Recover(recover) => block_on(recover.run()),
        Command::ConfirmDeletes(confirm) => block_on(confirm.run()),
        Command::Resync(resync) => block_on(resync.run()),
        Command::CheckCache { directory } => Ok(scrollgate_store::Store::check(&directory)?),
        Command::Tail(tail) => block_on(tail.run()),
        Command::Mirror(mirror) => block_on_without_shutdown(mirror.run()),
        Command::Verify(verify) => block_on(verify.run()),
        Command::Relay(relay) => block_on_without_shutdown(relay.run()),
    }
}

/// Runs `work` to completion on a new tokio runtime.
fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // Dropping the runtime would wait for its blocking tasks, but a call to Kafka or a read of
    // standard input may never return.
    runtime.shutdown_background();
    result
}

/// Does the same as [`block_on`], but leaves the runtime running until the process exits.
///
/// After a signal, `mirror` and `relay` still have a thread that reads the feed. That thread would
/// panic if the runtime's timers were shut down.
fn block_on_without_shutdown(work: impl Future<Output = Result<()>>) -> Result<()> {
    std::mem::ManuallyDrop::new(tokio::runtime::Runtime::new()?).block_on(work)
}
