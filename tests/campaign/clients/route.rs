//! Which server a client turns to next.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use reqwest::blocking::{RequestBuilder, Response};

use super::Tenant;
use crate::rig::Server;

pub struct Route<'a> {
    servers: &'a [Arc<Server>],
    /// Without one, it takes any.
    home: Option<usize>,
    /// The server and the start of the last attempt, if that failed.
    failure: Option<(usize, Instant)>,
    /// Whether the last attempt got 429, and so did nothing.
    pub is_refused: bool,
}

impl<'a> Route<'a> {
    pub fn new(servers: &'a [Arc<Server>], home: Option<usize>) -> Self {
        Self { servers, home, failure: None, is_refused: false }
    }

    /// Makes one attempt. After a failure, the next goes to the other server.
    pub fn attempt<T>(
        &mut self,
        tenant: &Tenant,
        request: impl FnOnce(&Server) -> RequestBuilder,
        read: impl FnOnce(Response) -> Option<T>,
    ) -> Option<T> {
        let first = self.home.unwrap_or_else(|| rand::random_range(0..2));
        let wanted = self.failure.map_or(first, |(failed, _)| failed + 1) % self.servers.len();
        let index = (wanted + usize::from(self.servers[wanted].is_rolling.load(SeqCst)))
            % self.servers.len();
        let began_at = Instant::now();
        self.is_refused = false;
        let outcome = request(&self.servers[index]).send().ok().and_then(|response| {
            match response.status().as_u16() {
                200 | 202 | 409 => return read(response),
                429 => self.is_refused = true,
                503 => {}
                _ => tenant.incident(format!("answers: {:?}", response.text())),
            }
            None
        });
        let earlier =
            std::mem::replace(&mut self.failure, outcome.is_none().then_some((index, began_at)));
        if let Some((_, first_began_at)) = earlier.filter(|_| outcome.is_none()) {
            tenant.failed_retries.lock().push(first_began_at);
            thread::sleep(Duration::from_millis(200));
        }
        outcome
    }
}
