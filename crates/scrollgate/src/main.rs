//! The `scrollgate` command.

mod audit;
mod config;
mod demo;
mod output;
mod provider;
mod serve;
mod telemetry;
mod tenant;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use telemetry::{LogFormat, Telemetry};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Gives each of your customers an ordered, verifiable feed of their data.
#[derive(Parser)]
#[command(name = "scrollgate", version)]
enum Command {
    /// Run the server
    Serve(config::Flags),
    /// Run a throw-away server with sample changes, and print curl lines to try
    Demo(demo::Demo),
    /// Make, change and list collections
    Collection(provider::CollectionCommand),
    /// Make, list and revoke tenants' keys
    Key(provider::KeyCommand),
    /// Send a file of changes, of any size
    Push(provider::Push),
    /// Compare a feed with an export from your own database
    Reconcile(provider::Reconcile),
    /// Recompute every feed's checkpoint from the objects in the log
    Audit(audit::Audit),
    /// Write all collections, feeds, keys and hint endpoints to a file
    Export(provider::Export),
    /// Read such a file into another deployment, and verify every feed
    Import(provider::Import),
    #[command(hide = true)]
    CheckCache { directory: std::path::PathBuf },
    /// Print a feed's stream, reconnecting as needed
    Tail(tenant::Tail),
    /// Keep a verified copy of a feed in SQLite or PostgreSQL
    Mirror(tenant::Mirror),
    /// Name the rows in which a mirror's table differs from its feed
    Verify(tenant::Verify),
}

fn main() -> ExitCode {
    // Started by librdkafka, OpenSSL would free its state at exit, under threads that still use it.
    openssl::init();
    let command = Command::parse();
    let is_check = matches!(
        command,
        Command::Reconcile(_) | Command::Audit(_) | Command::Mirror(_) | Command::Verify(_)
    );
    let mut format = LogFormat::Text;
    let Err(error) = run(command, &mut format) else { return ExitCode::SUCCESS };
    match format {
        LogFormat::Text => eprintln!("scrollgate: {error:#}"),
        LogFormat::Json => tracing::error!("{error:#}"),
    }
    output::exit_code(&error, is_check)
}

/// Sets `format` once the log is being written in it.
fn run(command: Command, format: &mut LogFormat) -> Result<()> {
    if let Command::Serve(flags) = command {
        let config = flags.resolve()?;
        let _telemetry = Telemetry::start(config.log_format, true)?;
        *format = config.log_format;
        config::warn_of_unknown_variables();
        return block_on(async { serve::Server::bind(config).await?.run().await });
    }
    let _telemetry = Telemetry::start(LogFormat::Text, false)?;
    match command {
        Command::Serve(_) => unreachable!("it has returned above"),
        Command::Demo(demo) => block_on(demo.run()),
        Command::Collection(command) => block_on(command.run()),
        Command::Key(command) => block_on(command.run()),
        Command::Push(push) => block_on(push.run()),
        Command::Reconcile(reconcile) => block_on(reconcile.run()),
        Command::Audit(audit) => block_on(audit.run()),
        Command::Export(export) => block_on(export.run()),
        Command::Import(import) => block_on(import.run()),
        Command::CheckCache { directory } => Ok(scrollgate_store::Store::check(&directory)?),
        Command::Tail(tail) => block_on(tail.run()),
        Command::Mirror(mirror) => block_on(mirror.run()),
        Command::Verify(verify) => block_on(verify.run()),
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A call to Kafka, or a read of standard input, may never return.
    runtime.shutdown_background();
    outcome
}
