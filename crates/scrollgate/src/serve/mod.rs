//! `scrollgate serve`: bind, start the roles, serve, drain.

mod data_dir;
mod node;
mod routes;

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use axum::{Router, serve::ListenerExt};
use scrollgate_log::Background;
use tokio::{
    net::{TcpListener, TcpSocket, lookup_host},
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use data_dir::DataDir;
pub use data_dir::new_token;
use node::Node;
use routes::Routes;

/// Only a reader that has stopped reading needs longer.
const PUBLIC_DRAIN: Duration = Duration::from_secs(6);
/// Lets a write wait out its 10 s.
const PRIVATE_DRAIN: Duration = Duration::from_secs(15);
const BACKGROUND_DRAIN: Duration = Duration::from_secs(5);
/// Every reader of a gateway that goes away reconnects at once.
const ACCEPT_BACKLOG: u32 = 4096;

pub struct Server {
    config: Config,
    data_dir: DataDir,
    public: TcpListener,
    private: TcpListener,
}

impl Server {
    pub async fn bind(config: Config) -> Result<Self> {
        Ok(Self {
            data_dir: DataDir::claim(&config.data_dir)?,
            public: listen(&config.listen, "--listen").await?,
            private: listen(&config.private_listen, "--private-listen").await?,
            config,
        })
    }

    /// The public one, and the private one.
    pub fn addresses(&self) -> Result<(SocketAddr, SocketAddr)> {
        Ok((self.public.local_addr()?, self.private.local_addr()?))
    }

    /// Runs until SIGTERM or SIGINT, or until a part fails.
    pub async fn run(self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (public_address, private_address) = self.addresses()?;
        let Self { config, data_dir, public, private } = self;
        let tokens = Arc::new(data_dir.tokens(&config)?);
        tracing::info!(public = %public_address, private = %private_address, "listening");

        let (background, draining) = (Background::start(), CancellationToken::new());
        let routes = Arc::new(OnceLock::new());
        let (early_public, early_private) = routes::once_started(&routes);
        let public = tokio::spawn(serve(public, early_public, draining.clone()));
        let private = tokio::spawn(serve(private, early_private, draining.clone()));
        let start = async {
            let node = Node::start(&config, &data_dir, tokens, &draining, &background).await?;
            routes.get_or_init(|| Routes::of(node));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            failed = start => failed,
            failure = background.failure() => Err(anyhow!(failure)),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };

        tracing::info!("draining");
        draining.cancel();
        let _ = tokio::join!(timeout(PUBLIC_DRAIN, public), timeout(PRIVATE_DRAIN, private));
        // Only now, because the requests under way needed the writers and the view.
        background.stop();
        let _ = timeout(BACKGROUND_DRAIN, background.ended()).await;
        outcome
    }
}

async fn listen(address: &str, flag: &str) -> Result<TcpListener> {
    let listener = async {
        let address = lookup_host(address).await?.next().context("it names no address")?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        anyhow::Ok(socket.listen(ACCEPT_BACKLOG)?)
    };
    listener
        .await
        .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))
}

async fn serve(listener: TcpListener, router: Router, draining: CancellationToken) {
    // Otherwise a stream's line can wait 40 ms for the last one's acknowledgement.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let server = axum::serve(listener, router.into_make_service());
    let _ = server.with_graceful_shutdown(draining.cancelled_owned()).await;
}
