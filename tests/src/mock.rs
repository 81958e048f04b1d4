//! An HTTP server on loopback that stands for somebody else's, and remembers what it was asked.

use std::{net::SocketAddr, sync::Arc, thread, time::Instant};

use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{AppendHeaders, IntoResponse},
};
use parking_lot::Mutex;
use tokio::{net::TcpSocket, runtime::Runtime};

use crate::eventually;

#[derive(Debug, Clone)]
pub struct Received {
    pub at: Instant,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Received {
    /// Empty if it is missing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: String::new() }
    }

    pub fn ok(body: impl ToString) -> Self {
        Self { body: body.to_string(), ..Self::status(200) }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

type Handler = Arc<dyn Fn(&Received) -> Answer + Send + Sync>;

pub struct Mock {
    pub address: SocketAddr,
    handler: Arc<Mutex<Handler>>,
    received: Arc<Mutex<Vec<Received>>>,
    runtime: Option<Runtime>,
}

impl Mock {
    /// `handler` may block.
    pub fn start(handler: impl Fn(&Received) -> Answer + Send + Sync + 'static) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.unwrap();
        let _context = runtime.enter();
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap();
        let handler: Arc<Mutex<Handler>> = Arc::new(Mutex::new(Arc::new(handler)));
        let received = Arc::<Mutex<Vec<_>>>::default();
        let (current, record) = (Arc::clone(&handler), Arc::clone(&received));
        let router = Router::new().fallback(async move |method, uri, headers, body| {
            let request = Received { at: Instant::now(), method, uri, headers, body };
            let handler = Arc::clone(&current.lock());
            record.lock().push(request.clone());
            let answer = tokio::task::spawn_blocking(move || handler(&request)).await.unwrap();
            let mut response =
                (StatusCode::from_u16(answer.status).unwrap(), answer.body).into_response();
            response.headers_mut().clear();
            (AppendHeaders(answer.headers), response)
        });
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { address, handler, received, runtime: Some(runtime) }
    }

    pub fn always(status: u16) -> Self {
        Self::start(move |_| Answer::status(status))
    }

    /// It takes requests, and answers none.
    pub fn silent() -> Self {
        Self::start(|_| {
            thread::sleep(crate::PATIENCE);
            Answer::status(504)
        })
    }

    pub fn switch_to(&self, handler: impl Fn(&Received) -> Answer + Send + Sync + 'static) {
        *self.handler.lock() = Arc::new(handler);
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.received.lock().len()
    }

    /// Waits for the request with this index.
    #[track_caller]
    pub fn request(&self, index: usize) -> Received {
        eventually("a request", || self.received.lock().get(index).cloned())
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}
