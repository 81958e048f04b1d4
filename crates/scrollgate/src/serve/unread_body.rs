//! Adds `Connection: close` to a response whose handler has dropped the request's body before its end.
//!
//! hyper closes such a connection unless the rest of the body has already arrived, but it may decide that
//! only after it has sent the response's headers. A client would then reuse a connection that is closing.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use axum::{
    http::{HeaderValue, header::CONNECTION},
    response::Response,
};
use hyper::{
    Request,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
};

/// Learns whether a request's body was dropped unread. It is empty for a request without a body.
pub struct BodyWatch(Option<Arc<AtomicBool>>);

impl BodyWatch {
    pub fn start(request: Request<Incoming>) -> (Request<WatchedBody>, Self) {
        let is_dropped = (!request.body().is_end_stream()).then(Arc::<AtomicBool>::default);
        let request = request.map(|body| WatchedBody { body, is_dropped: is_dropped.clone() });
        (request, Self(is_dropped))
    }

    /// A body that is still being [discarded](scrollgate_web::discard_body) keeps its connection open.
    pub fn close_if_unread(self, response: &mut Response) {
        if self.0.is_some_and(|is_dropped| is_dropped.load(Ordering::Relaxed)) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

/// A request's body, which tells its [`BodyWatch`] if it is dropped before its end.
pub struct WatchedBody {
    body: Incoming,
    /// `None` once the body has ended.
    is_dropped: Option<Arc<AtomicBool>>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() || self.body.is_end_stream() {
            self.is_dropped = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        if let Some(is_dropped) = &self.is_dropped {
            is_dropped.store(true, Ordering::Relaxed);
        }
    }
}
