//! A table of personal data, which the provider sends to `POST /ingest`. Its collection has a projection,
//! and half of its deletes are erasures.

use std::time::{Duration, Instant};

use rand::{rngs::StdRng, seq::IndexedRandom};
use reqwest::Method;
use scrollgate_harness::Call;
use serde_json::{Value, json};

use super::{
    Upstream,
    follower::{Erasure, Erasures},
    table::{Ownership, RowChange, Rows, Table},
};
use crate::deployment::Deployment;

pub const COLLECTION: &str = "people";
pub const PROJECTION: &str = "basic";

/// With a history that never ends, only an erasure can remove a superseded change.
pub const CONFIG: &str = r#"
[collections.people]
history = "forever"

[collections.people.projections.basic]
exclude = ["/email"]
where = { "/status" = ["active"] }
"#;

/// Returns what [`PROJECTION`] shows of a row.
pub fn project(row: &Value) -> Option<Value> {
    let mut members = row.as_object()?.clone();
    members.remove("email");
    (row["status"] == "active").then_some(Value::Object(members))
}

pub struct People {
    table: Table,
    /// The request that has not been answered with 200 yet. Its versions make it safe to repeat.
    unconfirmed: Vec<RowChange>,
    erasures: Erasures,
}

impl People {
    pub fn new(erasures: Erasures) -> Self {
        Self { table: Table::new(Ownership::ById), unconfirmed: Vec::new(), erasures }
    }
}

fn is_erasure(change: &RowChange) -> bool {
    change.after.is_none() && change.revision.is_multiple_of(2)
}

fn encode(change: &RowChange) -> String {
    let mut line =
        json!({ "tenant": change.tenant, "object_id": change.id, "version": change.revision });
    match &change.after {
        Some(row) => line["object"] = row.clone(),
        None => line["operation"] = "delete".into(),
    }
    if is_erasure(change) {
        line["erase"] = true.into();
    }
    format!("{line}\n")
}

impl Upstream for People {
    fn change(&mut self, random: &mut StdRng) -> usize {
        self.unconfirmed = self.table.change(10, random);
        self.unconfirmed.len()
    }

    fn deliver(&mut self, deployment: &Deployment) -> Result<bool, String> {
        if self.unconfirmed.is_empty() {
            return Ok(true);
        }
        let worker = deployment.workers.choose(&mut rand::rng()).unwrap();
        let path = format!("/ingest?collection={COLLECTION}");
        let body = String::from_iter(self.unconfirmed.iter().map(encode));
        let request = worker.private_request(Method::POST, &path).body(body);
        let Ok(reply) = request.timeout(Duration::from_secs(15)).try_reply() else {
            return Ok(false);
        };
        match reply.status {
            200 => {}
            202 | 429 | 503 => return Ok(false),
            _ => return Err(format!("answers: a write got {}", reply.text())),
        }
        for change in self.unconfirmed.drain(..).filter(is_erasure) {
            let erasure = Erasure { revision: change.revision, confirmed_at: Instant::now() };
            self.erasures.lock().insert(change.id, erasure);
        }
        Ok(true)
    }

    fn rows(&self) -> Option<Rows> {
        Some(self.table.rows.clone())
    }
}
