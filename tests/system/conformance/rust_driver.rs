//! The driver of the `client` crate. The crate leaves the copy to its caller, so this driver keeps
//! and verifies one, as the crate's documentation shows.

use std::{
    collections::BTreeMap,
    sync::mpsc::{Receiver, Sender},
    time::Duration,
};

use scrollgate_client::{Digest, Error, Event, Feed, Line, Lines, Tally};
use serde_json::{Value, json};

/// The type and the message of an error.
struct Failure(&'static str, String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let name = match &error {
            Error::Expired(_) => "CursorExpiredError",
            Error::Refused(problem) => match problem.status {
                400 => "InvalidRequestError",
                401 => "UnauthorizedError",
                404 => "NotFoundError",
                429 => "RateLimitedError",
                503 if problem.code == "feed_loading" => "FeedLoadingError",
                500.. => "UnavailableError",
                _ => "ApiError",
            },
            Error::Unreachable(_) => "ConnectionFailedError",
            _ => "ProtocolError",
        };
        Self(name, error.to_string())
    }
}

#[derive(Default)]
struct State {
    /// The last `client` command.
    client: Value,
    feed: Option<Feed>,
    lines: Option<Lines>,
    cursor: String,
    /// The text of each object, by collection and id. It is `None` unless reading started at the
    /// beginning of the feed.
    copy: Option<BTreeMap<String, BTreeMap<String, String>>>,
}

pub fn run(commands: Receiver<Value>, answers: &Sender<Value>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut state = State::default();
    for command in commands {
        _ = answers.send(match runtime.block_on(state.execute(&command)) {
            Ok(value) => json!({ "ok": value }),
            Err(Failure(name, message)) => json!({ "error": { "type": name, "message": message } }),
        });
    }
}

impl State {
    async fn execute(&mut self, command: &Value) -> Result<Value, Failure> {
        let text = |member: &str| command[member].as_str().unwrap_or_default();
        match text("command") {
            "client" => self.client = command.clone(),
            "follow" | "replica" => {
                let feed = self.feed(text("feed"), &command["collections"])?;
                let (cursor, since) = (text("cursor"), text("since"));
                self.lines = Some(if since.is_empty() {
                    feed.follow(cursor)
                } else {
                    feed.follow_since(since)
                });
                self.copy = (cursor.is_empty() && since.is_empty()).then(BTreeMap::new);
                self.cursor.clear();
                self.feed = Some(feed);
            }
            "read" => return Ok(self.read_to_checkpoint().await?.into()),
            "sync" => {
                self.lines = Some(self.feed.as_ref().unwrap().catch_up(&self.cursor));
                self.read_to_checkpoint().await?;
                return Ok(self.cursor.as_str().into());
            }
            "objects" => return Ok(json!(self.copy)),
            "tenants" => {
                let tenants = self.feed("_all", &Value::Null)?.tenants().await?;
                return Ok(tenants.into_iter().map(|entry| entry.tenant).collect());
            }
            "digest" => {
                let digest = Digest::of_text(text("object_id"), text("object")).unwrap();
                return Ok(digest.to_string().into());
            }
            other => panic!("the Rust driver has no command {other}"),
        }
        Ok(Value::Null)
    }

    fn feed(&self, name: &str, collections: &Value) -> Result<Feed, Error> {
        let mut url = format!("{}/feed/{name}", self.client["url"].as_str().unwrap());
        if let Some(names) = collections.as_array() {
            let names: Vec<_> = names.iter().filter_map(Value::as_str).collect();
            url += &format!("?collections={}", names.join(","));
        }
        let mut feed = Feed::new(&url, self.client["key"].as_str().unwrap())?;
        if let Some(tenant) = self.client["tenant"].as_str() {
            feed = feed.for_tenant(tenant);
        }
        if let Some(seconds) = self.client["retry_for"].as_f64() {
            feed = feed.retry_for(Duration::from_secs_f64(seconds));
        }
        if let Some(seconds) = self.client["idle_timeout"].as_f64() {
            feed = feed.reconnect_after_silence(Duration::from_secs_f64(seconds));
        }
        Ok(feed)
    }

    async fn read_to_checkpoint(&mut self) -> Result<Vec<Value>, Failure> {
        let mut read = Vec::new();
        loop {
            let line = self.lines.as_mut().unwrap().next().await.unwrap()?;
            self.cursor.clone_from(&line.cursor);
            if line.is_checkpoint() {
                self.verify(line.event)?;
                read.push(json!({ "operation": "checkpoint", "cursor": line.cursor }));
                return Ok(read);
            }
            read.extend(self.apply(&line));
        }
    }

    /// Applies a change to the copy, and describes it. Returns `None` for an unknown operation.
    fn apply(&mut self, line: &Line) -> Option<Value> {
        let (id, object) = line.change()?;
        let collection = line.collection().unwrap_or(self.feed.as_ref().unwrap().collection());
        if let Some(copy) = &mut self.copy {
            let objects = copy.entry(collection.into()).or_default();
            match object {
                Some(object) => objects.insert(id.into(), object.into()),
                None => objects.remove(id),
            };
        }
        let operation = if object.is_some() { "upsert" } else { "delete" };
        Some(json!({
            "operation": operation, "cursor": line.cursor,
            "collection": collection, "object_id": id, "object": object,
        }))
    }

    fn verify(&self, checkpoint: Event) -> Result<(), Failure> {
        let Some(copy) = &self.copy else { return Ok(()) };
        let expected = match checkpoint {
            Event::Checkpoint(tally) => {
                [(self.feed.as_ref().unwrap().collection().into(), tally)].into()
            }
            Event::AccountCheckpoint(tallies) => tallies,
            _ => unreachable!(),
        };
        for (collection, expected) in expected {
            let mut tally = Tally::default();
            for (id, object) in copy.get(&collection).into_iter().flatten() {
                tally.replace(None, Some(Digest::of_text(id, object).unwrap()));
            }
            if tally != expected {
                return Err(Failure("ChecksumMismatchError", collection));
            }
        }
        Ok(())
    }
}
