//! Sends HTTP requests, and makes assertions about the responses.

use std::{
    io::{BufRead, BufReader},
    sync::LazyLock,
};

use reqwest::{
    blocking::{Client, RequestBuilder, Response},
    header::HeaderMap,
};
use serde_json::Value;

use crate::{TEST_TIMEOUT, assert_mentions, eventually};

/// Returns the shared HTTP client. It ignores proxy variables and does not decompress responses.
pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        Client::builder().no_proxy().no_zstd().timeout(TEST_TIMEOUT).build().unwrap()
    });
    &CLIENT
}

/// Adds methods to reqwest's [`RequestBuilder`] that send the request and check the response.
pub trait Call: Sized {
    /// Sends the request, and returns a network error instead of panicking. Use this method if the
    /// server may be down.
    fn try_reply(self) -> reqwest::Result<Reply>;

    /// Sends the request, and returns as soon as the response headers arrive, so that the body can
    /// be read line by line. Asserts that the status is 200.
    fn open(self) -> LineStream;

    /// Repeats the request while the response has one of these statuses, and returns the first other
    /// response. Use this method for the statuses that a stalled machine can cause, such as 202 and 503.
    fn retry_on(self, statuses: &[u16]) -> Reply;

    /// Sends the request, and reads the whole response, whatever its status.
    #[track_caller]
    fn reply(self) -> Reply {
        self.try_reply().unwrap()
    }

    /// Sends the request, and asserts the status of the response.
    #[track_caller]
    fn expect(self, status: u16) -> Reply {
        self.reply().expect(status)
    }

    /// Sends the request, and checks the response with [`Reply::expect_problem`].
    #[track_caller]
    fn expect_problem(self, status: u16, code: &str, detail: &str) -> Reply {
        self.reply().expect_problem(status, code, detail)
    }
}

impl Call for RequestBuilder {
    fn try_reply(self) -> reqwest::Result<Reply> {
        let response = self.send()?;
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        Ok(Reply { status, headers, body: response.bytes()?.into() })
    }

    #[track_caller]
    fn open(self) -> LineStream {
        let response = self.send().unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text());
        LineStream(BufReader::new(response))
    }

    #[track_caller]
    fn retry_on(self, statuses: &[u16]) -> Reply {
        eventually(&format!("a status other than {statuses:?}"), || {
            let reply = self.try_clone().expect("the body is not a stream").reply();
            (!statuses.contains(&reply.status)).then_some(reply)
        })
    }
}

/// A response that has been read completely.
pub struct Reply {
    pub status: u16,
    headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{:.500}", String::from_utf8_lossy(&self.body));
        self
    }

    /// Asserts that the response is an `application/problem+json` error with this status and code,
    /// and that its `detail` field contains `detail`.
    #[track_caller]
    pub fn expect_problem(self, status: u16, code: &str, detail: &str) -> Self {
        let reply = self.expect(status);
        let problem = reply.json();
        assert_eq!(reply.header("content-type"), Some("application/problem+json"));
        assert_eq!((&problem["status"], &problem["code"]), (&status.into(), &code.into()));
        assert_mentions(problem["detail"].as_str().unwrap(), detail);
        reply
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Returns the query string of the next page, including its `?`, from the `Link` header.
    pub fn next_page(&self) -> Option<&str> {
        let link = self.header("link")?;
        Some(link.strip_prefix('<').and_then(|link| link.strip_suffix(r#">; rel="next""#)).unwrap())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Parses the body as newline-delimited JSON.
    pub fn lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A streaming response, whose body is read line by line as it arrives.
pub struct LineStream(BufReader<Response>);

impl LineStream {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.get_ref().headers().get(name).map(|value| value.to_str().unwrap())
    }

    /// Returns the next line without its newline, or `None` at the end of the stream. Panics if the
    /// stream ends in the middle of a line.
    #[track_caller]
    pub fn next_line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        assert_eq!(line.pop()?, '\n', "the stream ended within a line");
        Some(line)
    }

    /// Returns the lines up to and including the next checkpoint.
    #[track_caller]
    pub fn until_checkpoint(&mut self) -> Vec<Value> {
        let mut lines = Vec::<Value>::new();
        while lines.last().is_none_or(|line| line["operation"] != "checkpoint") {
            lines.push(
                serde_json::from_str(&self.next_line().expect("the stream has ended")).unwrap(),
            );
        }
        lines
    }

    /// Returns the next changes and the checkpoint after them. Skips heartbeats, which are
    /// checkpoints with no change before them.
    #[track_caller]
    pub fn next_changes(&mut self) -> Vec<Value> {
        eventually("a change", || Some(self.until_checkpoint()).filter(|all| all.len() > 1))
    }

    /// Discards lines until the server ends the stream.
    #[track_caller]
    pub fn wait_for_end(&mut self) {
        crate::wait_until("the stream's end", || self.next_line().is_none());
    }
}
