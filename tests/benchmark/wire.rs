//! An HTTP client that does next to nothing. It shares the cores with the servers, so a heavier one
//! would hide their differences.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use scrollgate_harness::PATIENCE;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

/// `line` is the method and the path. Each of `headers` ends with CRLF.
pub fn request(line: &str, headers: &str, body: &str) -> String {
    let length = body.len();
    format!("{line} HTTP/1.1\r\nhost: benchmark\r\ncontent-length: {length}\r\n{headers}\r\n{body}")
}

pub fn bearer(token: &str) -> String {
    format!("authorization: Bearer {token}\r\n")
}

pub struct Connection {
    socket: BufReader<TcpStream>,
    line: String,
    body: Vec<u8>,
}

impl Connection {
    pub async fn to(url: &str) -> Self {
        let socket = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::new(socket), line: String::new(), body: Vec::new() }
    }

    async fn line(&mut self) -> &str {
        self.line.clear();
        assert_ne!(self.socket.read_line(&mut self.line).await.unwrap(), 0, "the server hung up");
        self.line.trim_end()
    }

    /// Reads the head of a 2xx answer, and gives its length unless it is chunked.
    pub async fn send(&mut self, request: &str) -> Option<usize> {
        self.socket.write_all(request.as_bytes()).await.unwrap();
        let status = self.line().await;
        assert!(status.starts_with("HTTP/1.1 2"), "{status} for {:?}", request.lines().next());
        let mut length = Some(0);
        while let Some((name, value)) = self.line().await.split_once(": ") {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.parse().unwrap());
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                length = None;
            }
        }
        length
    }

    async fn fill(&mut self, from: usize, to: usize) {
        self.body.resize(self.body.len().max(to), 0);
        self.socket.read_exact(&mut self.body[from..to]).await.unwrap();
    }

    pub async fn call(&mut self, request: &str) -> &[u8] {
        if let Some(length) = self.send(request).await {
            self.fill(0, length).await;
            return &self.body[..length];
        }
        let mut filled = 0;
        loop {
            let size = usize::from_str_radix(self.line().await, 16).unwrap();
            self.fill(filled, filled + size).await;
            self.line().await;
            filled += size;
            if size == 0 {
                return &self.body[..filled];
            }
        }
    }

    /// Reads a stream up to the line that has `text`.
    pub async fn until(&mut self, text: &str) {
        timeout(PATIENCE, async { while !self.line().await.contains(text) {} }).await.unwrap();
    }
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn block_on<T>(job: impl Future<Output = T>) -> T {
    runtime().block_on(job)
}

/// Calls a second. `call` gets each number once.
pub fn rate(url: &str, connections: usize, call: impl AsyncFn(&mut Connection, usize)) -> f64 {
    const RUN: Duration = Duration::from_secs(3);
    let (calls, started) = (Cell::new(0), Instant::now());
    block_on(join_all((0..connections).map(async |_| {
        let mut connection = Connection::to(url).await;
        while started.elapsed() < RUN {
            call(&mut connection, calls.replace(calls.get() + 1)).await;
        }
    })));
    calls.get() as f64 / started.elapsed().as_secs_f64()
}
