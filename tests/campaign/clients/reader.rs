//! A tenant's reader. It keeps what it is told, and leaves the judging to the checker.

use std::{
    io::{BufRead, BufReader},
    sync::atomic::Ordering::SeqCst,
    time::Instant,
};

use reqwest::blocking::RequestBuilder;
use scrollgate_harness::client;

use super::{Tenant, route::Route};
use crate::{
    history::{Reading, Response},
    rig::Server,
};

pub struct Reader<'a> {
    tenant: &'a Tenant,
    route: Route<'a>,
    reading: Reading,
    cursor: String,
}

/// The text between the last `before` and the next `after`.
fn last_between<'a>(text: &'a str, before: &str, after: char) -> Option<&'a str> {
    Some(text.rsplit_once(before)?.1.split_once(after)?.0)
}

impl<'a> Reader<'a> {
    pub fn new(
        tenant: &'a Tenant,
        route: Route<'a>,
        reader: &'static str,
        feed: &'static str,
    ) -> Self {
        let reading = Reading { reader, feed, responses: Vec::new() };
        Self { tenant, route, reading, cursor: String::new() }
    }

    fn request(
        &self,
        limit: u32,
        prefer: &'static str,
    ) -> impl FnOnce(&Server) -> RequestBuilder + use<'a> {
        let path = format!("/feed/{}?limit={limit}&cursor={}", self.reading.feed, self.cursor);
        let key = &self.tenant.key;
        move |gateway| {
            client().get(gateway.public_url(&path)).bearer_auth(key).header("prefer", prefer)
        }
    }

    fn take(&mut self, lines: &str) {
        self.reading.responses.last_mut().unwrap().lines.push_str(lines);
        if let Some(cursor) = last_between(lines, r#"{"cursor":""#, '"') {
            self.cursor = cursor.into();
        }
        let seen = last_between(lines, r#""request":"#, '}').map(|it| it.parse().unwrap());
        if let Some((seen, progress)) = seen.zip(self.tenant.seen.get(self.reading.reader)) {
            progress.fetch_max(seen, SeqCst);
        }
    }

    /// Says whether the page came, and had a checkpoint.
    pub fn page(&mut self, prefer: &'static str) -> bool {
        let (asked_at, request) =
            (Instant::now(), self.request(rand::random_range(20..2_000), prefer));
        let Some(lines) = self.route.attempt(self.tenant, request, |it| it.text().ok()) else {
            return false;
        };
        self.reading.responses.push(Response { asked_at, lines: String::new() });
        self.take(&lines);
        lines.lines().last().is_some_and(|line| line.contains(r#""checkpoint""#))
    }

    /// Reads one stream, for as long as `goes_on` says so.
    pub fn stream(&mut self, goes_on: impl Fn() -> bool) {
        let (asked_at, request) = (Instant::now(), self.request(1_000, "stream"));
        let Some(body) = self.route.attempt(self.tenant, request, Some) else { return };
        self.reading.responses.push(Response { asked_at, lines: String::new() });
        let (mut body, mut line) = (BufReader::new(body), String::new());
        while goes_on() && body.read_line(&mut line).is_ok() && line.ends_with('\n') {
            self.take(&std::mem::take(&mut line));
        }
    }

    pub fn finish(self) -> String {
        let lines = self.reading.responses.iter().map(|it| &*it.lines).collect();
        self.tenant.story.lock().readings.push(self.reading);
        lines
    }
}
