//! Requests, and what tests ask of their answers.

use std::{
    io::{BufRead, BufReader},
    sync::LazyLock,
};

use reqwest::{
    blocking::{Client, RequestBuilder, Response},
    header::HeaderMap,
};
use serde_json::Value;

use crate::{PATIENCE, assert_mentions};

pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> =
        LazyLock::new(|| Client::builder().no_proxy().no_zstd().timeout(PATIENCE).build().unwrap());
    &CLIENT
}

pub trait Call: Sized {
    /// For a server that may be down.
    fn try_reply(self) -> reqwest::Result<Reply>;

    /// Returns with the headers of a 200, and leaves the body to be read.
    fn open(self) -> Lines;

    #[track_caller]
    fn reply(self) -> Reply {
        self.try_reply().unwrap()
    }

    #[track_caller]
    fn expect(self, status: u16) -> Reply {
        self.reply().expect(status)
    }

    #[track_caller]
    fn problem(self, status: u16, code: &str, detail: &str) -> Reply {
        self.reply().problem(status, code, detail)
    }
}

impl Call for RequestBuilder {
    fn try_reply(self) -> reqwest::Result<Reply> {
        let response = self.send()?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Reply { status, headers, body: response.bytes()?.into() })
    }

    #[track_caller]
    fn open(self) -> Lines {
        let response = self.send().unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text());
        Lines(BufReader::new(response))
    }
}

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

    #[track_caller]
    pub fn problem(self, status: u16, code: &str, detail: &str) -> Self {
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

    /// The query of the next page, with its `?`.
    pub fn next(&self) -> Option<&str> {
        let link = self.header("link")?;
        Some(link.strip_prefix('<').and_then(|link| link.strip_suffix(r#">; rel="next""#)).unwrap())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A response that is still coming.
pub struct Lines(BufReader<Response>);

impl Lines {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.get_ref().headers().get(name).map(|value| value.to_str().unwrap())
    }

    /// `None` at the end, which must come between lines.
    #[track_caller]
    pub fn text(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        assert_eq!(line.pop()?, '\n', "the stream ended within a line");
        Some(line)
    }

    /// The lines up to and with the next checkpoint.
    #[track_caller]
    pub fn until_checkpoint(&mut self) -> Vec<Value> {
        let mut lines = Vec::<Value>::new();
        while lines.last().is_none_or(|line| line["operation"] != "checkpoint") {
            lines.push(serde_json::from_str(&self.text().expect("the stream has ended")).unwrap());
        }
        lines
    }

    /// Passes over heartbeats.
    #[track_caller]
    pub fn next_changes(&mut self) -> Vec<Value> {
        crate::eventually("a change", || Some(self.until_checkpoint()).filter(|all| all.len() > 1))
    }

    #[track_caller]
    pub fn wait_for_end(&mut self) {
        crate::wait_until("the stream's end", || self.text().is_none());
    }
}
