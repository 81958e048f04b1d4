//! A fault-injecting proxy that sits between an HTTP client and a node.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use axum::http::{HeaderMap, HeaderName, Uri, header};
use parking_lot::Mutex;
use reqwest::{Url, blocking::Response};

use crate::{MockRequest, client, wait_until};

/// The proxy serves the node below this path, as a provider's reverse proxy might.
const PREFIX: &str = "/some/prefix";

/// What an [`HttpProxy`] does to one request or its response.
#[derive(Debug, Clone)]
pub enum HttpFault {
    /// Waits before it sends the response.
    Delay(Duration),
    /// Sends the body in pieces of 1 to 7 bytes, which split lines and characters.
    Split,
    /// Breaks the connection after this many bytes of the body, which may be compressed.
    CutAfterBytes(usize),
    /// Ends the response properly after this many lines, so that HTTP does not show the loss.
    EndAfterLines(usize),
    /// Does the same, but also sends the next line without its newline.
    EndWithinLine(usize),
    /// Goes silent after this many lines, until the client hangs up.
    StallAfterLines(usize),
    /// Replaces the first text with the second in the body.
    Replace(&'static str, &'static str),
    /// Asks the node for a page of at most this many items.
    ShortPage(usize),
    /// Forwards the request, and closes the connection instead of sending the response.
    LoseResponse,
    /// Answers with this status, header line and body, and does not forward the request.
    Answer(u16, &'static str, &'static str),
}

impl HttpFault {
    fn needs_plain_text(&self) -> bool {
        !matches!(self, Self::Delay(_) | Self::CutAfterBytes(_) | Self::ShortPage(_))
    }
}

#[derive(Default)]
struct State {
    upstream: String,
    faults: Mutex<VecDeque<HttpFault>>,
    report_fault: Mutex<Option<HttpFault>>,
    received: Mutex<Vec<MockRequest>>,
    is_stopped: AtomicBool,
}

/// Forwards requests to one listener of a node, and records them. Each connection carries one
/// request. Reports are kept apart from other requests, because a client sends them when it likes.
pub struct HttpProxy {
    address: SocketAddr,
    state: Arc<State>,
}

fn is_report(request: &MockRequest) -> bool {
    request.uri.path().ends_with("/report")
}

impl HttpProxy {
    pub fn start(upstream: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(State { upstream, ..State::default() });
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::clone(&state) };
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !state.is_stopped.load(SeqCst)) {
                let state = Arc::clone(&state);
                thread::spawn(move || state.serve(&client?));
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("http://{}{PREFIX}", self.address)
    }

    /// Applies these faults to the next requests, one to each.
    pub fn inject(&self, faults: impl IntoIterator<Item = HttpFault>) {
        self.state.faults.lock().extend(faults);
    }

    /// Waits until every injected fault has been assigned to a request.
    #[track_caller]
    pub fn wait_until_faults_are_used(&self) {
        wait_until("a request for each fault", || self.state.faults.lock().is_empty());
    }

    /// Applies this fault to every report from now on.
    pub fn fail_reports(&self, fault: HttpFault) {
        *self.state.report_fault.lock() = Some(fault);
    }

    /// Returns the requests so far that were not reports, in order of arrival.
    pub fn requests(&self) -> Vec<MockRequest> {
        self.state.received.lock().iter().filter(|request| !is_report(request)).cloned().collect()
    }

    pub fn reports(&self) -> Vec<MockRequest> {
        self.state.received.lock().iter().filter(|request| is_report(request)).cloned().collect()
    }
}

impl Drop for HttpProxy {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, SeqCst);
        // The listener's thread checks the flag when it accepts a connection.
        _ = TcpStream::connect(self.address);
    }
}

impl State {
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let request = read_request(client)?;
        self.received.lock().push(request.clone());
        let fault = match is_report(&request) {
            true => self.report_fault.lock().clone(),
            false => self.faults.lock().pop_front(),
        };
        if let Some(HttpFault::Answer(status, header, body)) = fault {
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{header}");
            let length = body.len();
            return write!(client, "{}\r\ncontent-length: {length}\r\n\r\n{body}", head.trim_end());
        }
        let response = self.forward(request, fault.as_ref()).map_err(io::Error::other)?;
        match fault {
            Some(HttpFault::LoseResponse) => return Ok(()),
            Some(HttpFault::Delay(delay)) => thread::sleep(delay),
            _ => {}
        }
        write_head(client, &response)?;
        if response.status() == 204 { Ok(()) } else { write_body(client, response, fault.as_ref()) }
    }

    fn forward(
        &self,
        request: MockRequest,
        fault: Option<&HttpFault>,
    ) -> reqwest::Result<Response> {
        let target = request.uri.to_string();
        let target = target.strip_prefix(PREFIX).unwrap_or("/outside-the-prefix");
        let mut url = Url::parse(&format!("{}{target}", self.upstream)).unwrap();
        if let Some(HttpFault::ShortPage(limit)) = fault {
            let others = url.query_pairs().into_owned().filter(|(name, _)| name != "limit");
            let others: Vec<_> = others.collect();
            let mut query = url.query_pairs_mut();
            query.clear().extend_pairs(others).append_pair("limit", &limit.to_string());
        }
        let mut headers = request.headers;
        headers.remove(header::HOST);
        if fault.is_some_and(HttpFault::needs_plain_text) {
            headers.remove(header::ACCEPT_ENCODING);
        }
        client().request(request.method, url).headers(headers).body(request.body).send()
    }
}

fn read_request(client: &TcpStream) -> io::Result<MockRequest> {
    let mut reader = BufReader::new(client);
    let lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let lines: Vec<_> = lines.collect();
    let (first, fields) = lines.split_first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let first: Vec<_> = first.split(' ').collect();
    let headers: HeaderMap = fields
        .iter()
        .map(|line| line.split_once(':').unwrap())
        .map(|(name, value)| (HeaderName::try_from(name).unwrap(), value.trim().parse().unwrap()))
        .collect();
    assert!(!headers.contains_key(header::TRANSFER_ENCODING), "the proxy needs a Content-Length");
    let length = headers.get(header::CONTENT_LENGTH).map(|value| value.to_str().unwrap());
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let (method, uri) = (first[0].parse().unwrap(), Uri::try_from(first[1]).unwrap());
    Ok(MockRequest { at: Instant::now(), method, uri, headers, body: body.into() })
}

fn write_head(mut client: &TcpStream, response: &Response) -> io::Result<()> {
    let mut head = format!("HTTP/1.1 {}\r\nconnection: close\r\n", response.status());
    if response.status() != 204 {
        head += "transfer-encoding: chunked\r\n";
    }
    for (name, value) in response.headers() {
        if !["connection", "content-length", "transfer-encoding"].contains(&name.as_str()) {
            head += &format!("{name}: {}\r\n", value.to_str().unwrap());
        }
    }
    client.write_all((head + "\r\n").as_bytes())
}

fn write_body(
    mut client: &TcpStream,
    response: Response,
    fault: Option<&HttpFault>,
) -> io::Result<()> {
    let mut body = BufReader::new(response);
    let mut bytes_sent = 0;
    for lines_sent in 0.. {
        let mut line = Vec::new();
        if body.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        match fault {
            Some(&HttpFault::CutAfterBytes(limit)) if bytes_sent + line.len() > limit => {
                return write_chunk(client, &line[..limit - bytes_sent]);
            }
            Some(&HttpFault::EndAfterLines(limit)) if lines_sent == limit => break,
            Some(&HttpFault::EndWithinLine(limit)) if lines_sent == limit => {
                write_chunk(client, line.trim_ascii_end())?;
                break;
            }
            Some(&HttpFault::StallAfterLines(limit)) if lines_sent == limit => {
                return client.read(&mut [0]).map(drop);
            }
            Some(HttpFault::Replace(from, to)) => {
                write_chunk(client, String::from_utf8_lossy(&line).replace(from, to).as_bytes())?;
            }
            Some(HttpFault::Split) => {
                for piece in line.chunks(1 + lines_sent % 7) {
                    write_chunk(client, piece)?;
                    thread::sleep(Duration::from_micros(100));
                }
            }
            _ => write_chunk(client, &line)?,
        }
        bytes_sent += line.len();
    }
    client.write_all(b"0\r\n\r\n")
}

fn write_chunk(mut client: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    // An empty chunk would end the body.
    if bytes.is_empty() {
        return Ok(());
    }
    client.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
}
