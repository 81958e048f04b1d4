//! Takes a connection away from hyper once the headers of a feed's stream have been sent.
//!
//! hyper keeps a read buffer and a write buffer for as long as a connection is open, and they would be
//! most of an idle stream's memory. A stream needs neither, because its chunks are complete and it is
//! its connection's last response.
//!
//! 1. [`Handover::intercept`] replaces the stream's body with a placeholder that has no data.
//! 2. hyper buffers the headers, polls the placeholder, and flushes the [`Socket`].
//! 3. [`Handover::take_body`] then returns the real body. The listener drops hyper's connection, and
//!    calls [`Socket::send_stream`].

use std::{
    convert::Infallible,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    http::{HeaderValue, header::CONNECTION},
    response::Response,
};
use futures_util::{StreamExt, stream};
use hyper::body::Buf;
use parking_lot::Mutex;
use scrollgate_gateway::NO_BUFFERING;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};
use tokio_io_timeout::TimeoutWriter;

const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// Passes a stream's body from a connection's service to its task. Clones share their state.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<Option<WaitingBody>>>);

/// The body of a stream whose headers hyper has buffered.
struct WaitingBody {
    body: Body,
    are_headers_sent: bool,
}

impl Handover {
    /// Starts the handover if the response is a stream, and otherwise returns it unchanged.
    ///
    /// The request must be a `GET` in HTTP/1.1, so that hyper announces a chunked body.
    pub fn intercept(self, mut response: Response) -> Response {
        if !response.headers().contains_key(NO_BUFFERING) {
            return response;
        }
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        response.map(|body| {
            Body::from_stream(stream::once(async move {
                *self.0.lock() = Some(WaitingBody { body, are_headers_sent: false });
                std::future::pending::<Result<Bytes, Infallible>>().await
            }))
        })
    }

    /// Returns the stream's body once hyper has nothing left to send. Call this after each poll of the
    /// connection.
    pub fn take_body(&self) -> Option<Body> {
        self.0.lock().take_if(|waiting| waiting.are_headers_sent).map(|waiting| waiting.body)
    }
}

/// A connection's socket. A write fails if the client has not accepted any data for too long.
pub struct Socket {
    io: Pin<Box<TimeoutWriter<TcpStream>>>,
    handover: Handover,
}

impl Socket {
    pub fn new(stream: TcpStream, write_timeout: Duration, handover: Handover) -> Self {
        let mut io = TimeoutWriter::new(stream);
        io.set_timeout(Some(write_timeout));
        Self { io: Box::pin(io), handover }
    }

    /// Sends `body` in the chunked transfer coding, and closes the connection.
    ///
    /// The next chunk is requested only when the previous one has been written. If the body fails, the
    /// last chunk is left out, so that the client cannot mistake the response for a complete one.
    pub async fn send_stream(mut self, body: Body) -> io::Result<()> {
        let mut chunks = body.into_data_stream();
        loop {
            let chunk = tokio::select! {
                chunk = chunks.next() => chunk,
                // A client that has left must not count against its tenant's quota until the next write.
                closed = self.wait_until_closed() => return closed,
            };
            let Some(chunk) = chunk.transpose().map_err(io::Error::other)? else { break };
            // An empty chunk would end the response.
            if !chunk.is_empty() {
                let size = Bytes::from(format!("{:X}\r\n", chunk.len()));
                self.io.write_all_buf(&mut size.chain(chunk).chain(&b"\r\n"[..])).await?;
            }
        }
        self.io.write_all(LAST_CHUNK).await?;
        self.io.shutdown().await
    }

    /// Discards whatever the client sends, until it closes the connection.
    async fn wait_until_closed(&mut self) -> io::Result<()> {
        while self.io.read(&mut [0; 128]).await? > 0 {}
        Ok(())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    /// hyper flushes the socket only after it has written everything that it had buffered.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.io.as_mut().poll_flush(context))?;
        if let Some(waiting) = &mut *self.handover.0.lock() {
            waiting.are_headers_sent = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(context)
    }
}
