//! The `scrollgate` command.

mod audit;
mod config;
mod demo;
mod output;
mod provider;
mod serve;
mod tenant;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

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
    /// Print a feed's stream, reconnecting as needed
    Tail(tenant::Tail),
    /// Keep a verified copy of a feed in SQLite or PostgreSQL
    Mirror(tenant::Mirror),
    /// Name the rows in which a mirror's table differs from its feed
    Verify(tenant::Verify),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let is_check = matches!(
        command,
        Command::Reconcile(_) | Command::Audit(_) | Command::Mirror(_) | Command::Verify(_)
    );
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("scrollgate: {error:#}");
            output::exit_code(&error, is_check)
        }
    }
}

fn run(command: Command) -> Result<()> {
    let filter = EnvFilter::builder().with_env_var("SCROLLGATE_LOG");
    let filter = filter.with_default_directive(LevelFilter::INFO.into()).from_env();
    tracing_subscriber::fmt()
        .with_env_filter(filter.context("SCROLLGATE_LOG")?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .init();

    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(flags) => serve::Server::bind(flags.resolve()?).await?.run().await,
            Command::Demo(demo) => demo.run().await,
            Command::Collection(command) => command.run().await,
            Command::Key(command) => command.run().await,
            Command::Push(push) => push.run().await,
            Command::Reconcile(reconcile) => reconcile.run().await,
            Command::Audit(audit) => audit.run().await,
            Command::Tail(tail) => tail.run().await,
            Command::Mirror(mirror) => mirror.run().await,
            Command::Verify(verify) => verify.run().await,
        }
    });
    // A call to Kafka, or a read of standard input, may never return.
    runtime.shutdown_background();
    outcome
}
