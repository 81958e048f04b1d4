//! `scrollgate serve`: binds the listeners, starts the node, and shuts both down in order. The
//! crate's overview in `main.rs` describes the steps.

mod allocator;
mod data_dir;
mod deployment;
mod direct_reads;
mod guard;
mod import_gate;
mod listener;
mod node;
mod openapi;
mod operations;
mod placement;
mod routes;
mod startup;
mod stream_handover;
mod unread_body;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use scrollgate_gateway::PublicUrl;
use scrollgate_runtime::TaskGroup;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
pub use data_dir::{DataDir, embedded_log_in, new_token};
use listener::{Listener, ListenerSettings, StagedRouter};
use node::Node;
use routes::Routes;
use startup::{Startup, log_readiness};

/// How long shutdown waits for the public listener's connections to close. Only a client that has
/// stopped reading its response needs longer.
const PUBLIC_DRAIN_TIMEOUT: Duration = Duration::from_secs(6);
/// How long shutdown waits for the private listener's connections to close. It is longer than the
/// 10 s that a write may wait for its outcome.
const PRIVATE_DRAIN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long shutdown then waits for the task group's threads and tasks to end.
const TASK_STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// A server that has locked its data directory and bound its listeners, but is not running yet.
pub struct Server {
    config: Config,
    data_dir: DataDir,
    public: Listener,
    private: Listener,
}

impl Server {
    /// Locks the data directory and binds both listeners.
    pub async fn bind(config: Config) -> Result<Self> {
        // Raise the soft limit on open files to the hard limit. The usual soft limit of 1,024 is
        // far below the default of `--max-connections`.
        rlimit::increase_nofile_limit(u64::MAX)?;
        Ok(Self {
            data_dir: DataDir::lock(&config.data_dir)?,
            public: Listener::bind("public", &config.listen, "--listen").await?,
            private: Listener::bind("private", &config.private_listen, "--private-listen").await?,
            config,
        })
    }

    /// Returns the bound addresses of the public and the private listener, in that order.
    pub fn addresses(&self) -> Result<(SocketAddr, SocketAddr)> {
        Ok((self.public.address()?, self.private.address()?))
    }

    /// Starts the node and serves requests until SIGTERM or SIGINT arrives, start-up fails, or a
    /// thread or task fails. Then shuts down gracefully, and returns the failure if there was one.
    pub async fn run(self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (public_address, private_address) = self.addresses()?;
        let Self { config, data_dir, public, private } = self;
        let public_url =
            config.public_url.clone().unwrap_or_else(|| PublicUrl::of_listener(public_address));
        let startup = Startup::new(data_dir.load_tokens(&config)?);
        tracing::info!(public = %public_address, private = %private_address, "listening");

        let tasks = TaskGroup::new();
        allocator::start_releasing_free_memory(&tasks);
        // Cancelled when shutdown begins.
        let draining = CancellationToken::new();
        let startup_routes = Routes::while_starting(&config, &startup);
        let public_router = StagedRouter::new(startup_routes.public);
        let private_router = StagedRouter::new(startup_routes.private);
        let settings = ListenerSettings {
            max_connections: config.max_connections as usize,
            client_timeout: config.client_timeout.0,
            draining: draining.clone(),
        };
        let public_task = tokio::spawn(public.serve(Arc::clone(&public_router), settings.clone()));
        let private_task = tokio::spawn(private.serve(Arc::clone(&private_router), settings));
        let mut gateway: Option<Arc<scrollgate_gateway::Gateway>> = None;
        // This future completes only if start-up fails. It runs inside the `select!`, so that a
        // signal can interrupt a slow start.
        let start_node = async {
            let node = Arc::new(
                Node::start(&config, public_url, &data_dir, &startup, &draining, &tasks).await?,
            );
            gateway.clone_from(&node.gateway);
            let routes = Routes::for_node(&node, &startup, &config);
            public_router.switch_to(routes.public, routes.direct_reads);
            private_router.switch_to(routes.private, None);
            log_readiness(|| node.check_ready()).await
        };
        let result = tokio::select! {
            start_failure = start_node => start_failure,
            failure = tasks.first_failure() => Err(anyhow!(failure)),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };

        tracing::info!("draining");
        draining.cancel();
        let _ = tokio::join!(
            timeout(PUBLIC_DRAIN_TIMEOUT, public_task),
            timeout(PRIVATE_DRAIN_TIMEOUT, private_task)
        );
        if let Some(gateway) = gateway {
            gateway.save_consumers().await;
        }
        // Stop the tasks last, because the requests in progress need the writers and the view.
        tasks.stop();
        let _ = timeout(TASK_STOP_TIMEOUT, tasks.join()).await;
        result
    }
}
