//! A minimal HTTP/1.1 client and load generator. It runs on the same cores as the servers, so the
//! overhead of a full client would hide the differences between them.

use std::{cell::Cell, time::Instant};

use futures_util::future::join_all;
use scrollgate_harness::TEST_TIMEOUT;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use crate::measure::load_duration;

/// Returns the text of a request. Each line in `headers` must end with CRLF.
pub fn request(method_and_path: &str, headers: &str, body: &str) -> String {
    let length = body.len();
    format!(
        "{method_and_path} HTTP/1.1\r\nhost: benchmark\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
    )
}

/// Returns an `authorization` header line for [`request`].
pub fn bearer_header(token: &str) -> String {
    format!("authorization: Bearer {token}\r\n")
}

/// One keep-alive connection. Its buffers are reused for every response.
pub struct Connection {
    socket: BufReader<TcpStream>,
    line: String,
    body: Vec<u8>,
}

impl Connection {
    pub async fn open(url: &str) -> Self {
        let socket = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::new(socket), line: String::new(), body: Vec::new() }
    }

    /// Reads the next line, and returns it without its line ending.
    async fn read_line(&mut self) -> &str {
        self.line.clear();
        let bytes_read = self.socket.read_line(&mut self.line).await.unwrap();
        assert_ne!(bytes_read, 0, "the server closed the connection");
        self.line.trim_end()
    }

    /// Sends a request, and reads the status line and headers of the response. Panics unless the
    /// status is 2xx. Returns the length of the body, or `None` if the body is chunked.
    pub async fn send(&mut self, request: &str) -> Option<usize> {
        self.socket.write_all(request.as_bytes()).await.unwrap();
        let status = self.read_line().await;
        assert!(status.starts_with("HTTP/1.1 2"), "{status} for {:?}", request.lines().next());
        let mut length = Some(0);
        while let Some((name, value)) = self.read_line().await.split_once(": ") {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.parse().unwrap());
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                length = None;
            }
        }
        length
    }

    /// Reads bytes from the socket into `self.body[from..to]`, and grows the buffer if necessary.
    async fn read_body(&mut self, from: usize, to: usize) {
        self.body.resize(self.body.len().max(to), 0);
        self.socket.read_exact(&mut self.body[from..to]).await.unwrap();
    }

    /// Sends a request, and returns the whole body of its 2xx response.
    pub async fn call(&mut self, request: &str) -> &[u8] {
        if let Some(length) = self.send(request).await {
            self.read_body(0, length).await;
            return &self.body[..length];
        }
        // Each chunk is a line with its size in hexadecimal, the data, and a CRLF. The last chunk
        // is empty.
        let mut filled = 0;
        loop {
            let size = usize::from_str_radix(self.read_line().await, 16).unwrap();
            self.read_body(filled, filled + size).await;
            self.read_line().await;
            filled += size;
            if size == 0 {
                return &self.body[..filled];
            }
        }
    }

    /// Reads a streaming response up to and including the next line that contains `text`.
    pub async fn read_until(&mut self, text: &str) {
        timeout(TEST_TIMEOUT, async { while !self.read_line().await.contains(text) {} })
            .await
            .unwrap();
    }
}

/// Returns a runtime that runs on the calling thread only.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `job` on a new [`runtime`].
pub fn block_on<T>(job: impl Future<Output = T>) -> T {
    runtime().block_on(job)
}

/// Opens `connections` connections, and runs `call` in a loop on each of them for [`load_duration`].
/// Returns the total number of calls per second. Each call receives a unique number, counting from 0.
pub fn calls_per_second(
    url: &str,
    connections: usize,
    call: impl AsyncFn(&mut Connection, usize),
) -> f64 {
    let duration = load_duration();
    let calls = Cell::new(0);
    let started = Instant::now();
    block_on(join_all((0..connections).map(async |_| {
        let mut connection = Connection::open(url).await;
        while started.elapsed() < duration {
            let number = calls.get();
            calls.set(number + 1);
            call(&mut connection, number).await;
        }
    })));
    calls.get() as f64 / started.elapsed().as_secs_f64()
}
