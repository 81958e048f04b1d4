//! An HTTP/1.1 listener that limits the number of connections, disconnects slow clients, and drains
//! on shutdown.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::Body,
    http::header::CONNECTION,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use hyper::{Method, Request, Version, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus::{IntGauge, IntGaugeVec, register_int_gauge_vec};
use scrollgate_protocol::limits::KIB;
use scrollgate_web::{ClientTimeout, Problem};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, lookup_host},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use super::{
    direct_reads::DirectReads,
    stream_handover::{Handover, Socket},
    unread_body::{BodyWatch, WatchedBody},
};

/// The length of the kernel's accept queue. It is large because all of a gateway's readers
/// reconnect at the same time when that gateway stops.
const ACCEPT_BACKLOG: u32 = 4096;
/// How long a client has, after connecting, to send the headers of its first request.
/// `--client-timeout` applies instead if it is shorter.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client has, after a response, to send the headers of its next request. It exceeds the
/// 60 s that most load balancers use, because the load balancer must be the one to close an idle
/// connection. Otherwise it could send a request on a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How many connections beyond `--max-connections` may be open at a time to receive a 503. Any
/// further connections are closed without a response.
const MAX_OVERFLOW_CONNECTIONS: usize = 128;
/// How long a connection beyond `--max-connections` is kept open to receive its 503.
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(1);
/// The size limit of a connection's read buffer and of its write buffer. It also limits the size of
/// a request's headers.
const BUFFER_BYTES: usize = 256 * KIB;
/// How much of a response the kernel accepts beyond what it can send at once. By default it accepts up
/// to 4 MiB for each client that has stopped reading, and no tenant's memory limit would count that.
#[cfg(target_os = "linux")]
const UNSENT_SOCKET_BYTES: u32 = 128 * KIB as u32;

static CONNECTIONS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    register_int_gauge_vec!("scrollgate_connections", "Open connections.", &["listener"])
        .expect("the name is unique")
});

/// A bound TCP socket, on which [`Listener::serve`] serves HTTP.
pub struct Listener {
    socket: TcpListener,
    open_connections: IntGauge,
}

/// The limits and the shutdown signal of a listener.
#[derive(Clone)]
pub struct ListenerSettings {
    pub max_connections: usize,
    /// How long to wait for a client that is neither sending its request nor reading the response.
    pub client_timeout: Duration,
    /// Cancelled when the process begins to shut down.
    pub draining: CancellationToken,
}

/// A router that can be replaced once. It lets a listener respond while the node is starting, and
/// then switch to the node's routes, including on connections that are already open.
pub struct StagedRouter {
    initial: Router,
    replacement: OnceLock<(Router, Option<DirectReads>)>,
}

impl StagedRouter {
    pub fn new(initial: Router) -> Arc<Self> {
        Arc::new(Self { initial, replacement: OnceLock::new() })
    }

    /// Sends all later requests to `router`, except those that `direct_reads` accepts. Only the first call
    /// has an effect.
    pub fn switch_to(&self, router: Router, direct_reads: Option<DirectReads>) {
        let _ = self.replacement.set((router, direct_reads));
    }

    fn respond(
        &self,
        mut request: Request<WatchedBody>,
        client_timeout: Duration,
    ) -> impl Future<Output = Response> + use<> {
        let router = match self.replacement.get() {
            Some((_, Some(direct_reads))) if direct_reads.accepts(&request) => {
                return direct_reads.serve(request.into_parts().0).left_future();
            }
            Some((router, _)) => router,
            None => &self.initial,
        };
        request.extensions_mut().insert(ClientTimeout(client_timeout));
        router.clone().oneshot(request).map(|Ok(response)| response).right_future()
    }
}

impl Listener {
    /// Binds `address`. `name` is the listener's metric label, and `flag` is the flag that an error
    /// message tells the operator to change.
    pub async fn bind(name: &str, address: &str, flag: &str) -> Result<Self> {
        let socket = async {
            let address =
                lookup_host(address).await?.next().context("the host name has no IP address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            anyhow::Ok(socket.listen(ACCEPT_BACKLOG)?)
        };
        let error_context = || format!("cannot listen on {address}; choose another with {flag}");
        let socket = socket.await.with_context(error_context)?;
        Ok(Self { socket, open_connections: CONNECTIONS.with_label_values(&[name]) })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Accepts and serves connections until `settings.draining` is cancelled. Then closes the
    /// socket, and returns when the last connection has ended.
    pub async fn serve(self, router: Arc<StagedRouter>, settings: ListenerSettings) {
        let connection_permits = Arc::new(Semaphore::new(settings.max_connections));
        let overflow_permits = Arc::new(Semaphore::new(MAX_OVERFLOW_CONNECTIONS));
        let overflow_router = StagedRouter::new(Router::new().fallback(async || {
            ([(CONNECTION, "close")], Problem::retry_later("this node has too many connections"))
                .into_response()
        }));
        let connections = TaskTracker::new();
        while let Some(accepted) = settings.draining.run_until_cancelled(self.socket.accept()).await
        {
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    // The process has probably run out of file descriptors, so an immediate retry
                    // would fail too.
                    sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            if let Ok(permit) = Arc::clone(&connection_permits).try_acquire_owned() {
                let router = Arc::clone(&router);
                let settings = settings.clone();
                let open_connections = self.open_connections.clone();
                connections.spawn(async move {
                    open_connections.inc();
                    serve_connection(stream, router, settings).await;
                    drop(permit);
                    open_connections.dec();
                });
            } else if let Ok(permit) = Arc::clone(&overflow_permits).try_acquire_owned() {
                let connection =
                    serve_connection(stream, Arc::clone(&overflow_router), settings.clone());
                let connection = timeout(OVERFLOW_TIMEOUT, connection);
                tokio::spawn(async move {
                    let _ = connection.await;
                    drop(permit);
                });
            }
        }
        drop(self.socket);
        connections.close();
        connections.wait().await;
    }
}

/// Serves the requests of one connection until it closes or times out. On shutdown, finishes the
/// request in progress and then closes the connection.
async fn serve_connection(
    stream: TcpStream,
    router: Arc<StagedRouter>,
    settings: ListenerSettings,
) {
    let client_timeout = settings.client_timeout;
    // Disable Nagle's algorithm, which can delay a line of a feed's stream by 40 ms while the
    // previous line is unacknowledged.
    let _ = stream.set_nodelay(true);
    // Close the connection if sent data stays unacknowledged. Otherwise the kernel retransmits for
    // about 15 minutes, and a reader that has gone away counts against its tenant's stream limit
    // for all of that time.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(2 * client_timeout));
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_SOCKET_BYTES);
    // The box frees the state of the requests when a stream begins.
    if let Some((socket, body)) = Box::pin(serve_requests(stream, router, settings)).await {
        let _ = socket.send_stream(body).await;
    }
}

/// Serves requests until the connection ends, or until the headers of a feed's stream have been sent. In
/// that case, returns the socket and the stream's body.
async fn serve_requests(
    stream: TcpStream,
    router: Arc<StagedRouter>,
    ListenerSettings { client_timeout, draining, .. }: ListenerSettings,
) -> Option<(Socket, Body)> {
    // Polling a token takes its lock, which all connections would otherwise share.
    let draining = draining.child_token();
    let handover = Handover::default();
    let socket = Socket::new(stream, client_timeout, handover.clone());
    let has_received_request = AtomicBool::new(false);
    let service = service_fn(|request: Request<Incoming>| {
        has_received_request.store(true, Ordering::Relaxed);
        let has_chunks = request.method() == Method::GET && request.version() == Version::HTTP_11;
        let handover = has_chunks.then(|| handover.clone());
        let (request, body_watch) = BodyWatch::start(request);
        router.respond(request, client_timeout).map(|mut response| {
            body_watch.close_if_unread(&mut response);
            match handover {
                Some(handover) => Ok::<_, Infallible>(handover.intercept(response)),
                None => Ok(response),
            }
        })
    });
    // This future completes only if the first request does not arrive in time.
    let first_request_timeout = async {
        sleep(FIRST_REQUEST_TIMEOUT.min(client_timeout)).await;
        if has_received_request.load(Ordering::Relaxed) {
            std::future::pending::<Infallible>().await;
        }
    };
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_BYTES)
        // Without vectored writes, hyper copies a body into a buffer of its own. That would release
        // the body's memory permit before the client has read it.
        .writev(true)
        .serve_connection(TokioIo::new(socket), service);
    let body = tokio::select! {
        biased;
        () = draining.cancelled() => {
            Pin::new(&mut connection).graceful_shutdown();
            run_until_handover(&mut connection, &handover).await
        }
        body = run_until_handover(&mut connection, &handover) => body,
        () = first_request_timeout => None,
    }?;
    Some((connection.into_parts().io.into_inner(), body))
}

/// Polls hyper's connection until it ends, or until it can hand over a stream, whose body is returned.
async fn run_until_handover(
    connection: &mut (impl Future + Unpin),
    handover: &Handover,
) -> Option<Body> {
    poll_fn(|context| match Pin::new(&mut *connection).poll(context) {
        Poll::Ready(_) => Poll::Ready(None),
        Poll::Pending => handover.take_body().map_or(Poll::Pending, |body| Poll::Ready(Some(body))),
    })
    .await
}
