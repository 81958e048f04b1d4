//! Follows one tenant's feed of a source, and checks each line as it arrives.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use scrollgate_harness::{Call, client, digest};
use serde_json::Value;

use super::{people, table::Rows};
use crate::deployment::Deployment;

pub struct Erasure {
    /// The erasure removes all lower revisions of its row.
    pub revision: u64,
    /// When it was answered with 200.
    pub confirmed_at: Instant,
}

/// The last confirmed erasure of each id.
pub type Erasures = Arc<Mutex<HashMap<String, Erasure>>>;

/// What the followers of one source must check their lines against, besides their own copies.
#[derive(Default)]
pub struct Expectations {
    pub erasures: Erasures,
    /// Set from a fault that can take a row back to an earlier revision until the end of its episode.
    pub may_go_back: AtomicBool,
    /// Set from a restore of the log until the end of its episode.
    pub may_expire: AtomicBool,
}

#[derive(Clone)]
pub struct Subscription {
    pub collection: &'static str,
    pub tenant: &'static str,
    pub key: String,
    pub is_projected: bool,
}

pub struct Follower {
    pub subscription: Subscription,
    cursor: String,
    objects: Rows,
    checksum: u128,
    /// The last revision that arrived for each id, including the ids that have been deleted since.
    revisions: HashMap<String, u64>,
}

impl Follower {
    /// Returns a follower that starts at the beginning of the feed.
    pub fn new(subscription: Subscription) -> Self {
        let (cursor, objects, revisions) = Default::default();
        Self { subscription, cursor, objects, checksum: 0, revisions }
    }

    /// Reads pages from random gateways. Returns whether it has reached a checkpoint, or a finding.
    pub fn catch_up(
        &mut self,
        deployment: &Deployment,
        expectations: &Expectations,
    ) -> Result<bool, String> {
        loop {
            let Subscription { collection, key, .. } = &self.subscription;
            let gateway = deployment.gateways.choose(&mut rand::rng()).unwrap();
            let url = gateway.public_url(&format!("/feed/{collection}?cursor={}", self.cursor));
            let request = client().get(url).bearer_auth(key).timeout(Duration::from_secs(6));
            let requested_at = Instant::now();
            let Ok(reply) = request.try_reply() else { return Ok(false) };
            match reply.status {
                200 => {}
                429 | 503 => return Ok(false),
                410 if expectations.may_expire.load(SeqCst) => {
                    *self = Self::new(self.subscription.clone());
                    return Ok(false);
                }
                _ => return Err(format!("answers: {}", reply.text())),
            }
            let lines = reply.lines();
            for line in &lines {
                self.apply(line, requested_at, expectations)
                    .map_err(|finding| format!("{finding}: {line}"))?;
            }
            match lines.last() {
                Some(line) if line["operation"] != "checkpoint" => {}
                last => return Ok(last.is_some()),
            }
        }
    }

    fn apply(
        &mut self,
        line: &Value,
        requested_at: Instant,
        expectations: &Expectations,
    ) -> Result<(), &'static str> {
        let cursor = line["cursor"].as_str().ok_or("lines: no cursor")?;
        let is_checkpoint = line["operation"] == "checkpoint";
        if cursor < self.cursor.as_str() || (cursor == self.cursor && !is_checkpoint) {
            return Err("cursors: a cursor did not rise");
        }
        self.cursor = cursor.into();
        if is_checkpoint {
            let matches = line["count"] == self.objects.len()
                && line["checksum"] == format!("{:032x}", self.checksum);
            return matches.then_some(()).ok_or("checkpoints: the copy does not match");
        }
        let id = line["object_id"].as_str().ok_or("lines: no id")?;
        if let Some(old) = self.objects.remove(id) {
            self.checksum = self.checksum.wrapping_sub(digest(id, &old));
        }
        if line["operation"] == "delete" {
            return Ok(());
        }
        let object = &line["object"];
        let revision = object["revision"].as_u64().ok_or("lines: no revision")?;
        if object["tenant"] != self.subscription.tenant {
            return Err("visibility: another tenant's row");
        }
        if self.subscription.is_projected && people::project(object).as_ref() != Some(object) {
            return Err("visibility: the projection hides this");
        }
        let is_erased =
            |erasure: &Erasure| revision < erasure.revision && erasure.confirmed_at < requested_at;
        if expectations.erasures.lock().get(id).is_some_and(is_erased) {
            return Err("erasure: this revision has been erased");
        }
        let previous = self.revisions.insert(id.into(), revision);
        if previous >= Some(revision) && !expectations.may_go_back.load(SeqCst) {
            return Err("order: this or a later revision has already arrived");
        }
        self.checksum = self.checksum.wrapping_add(digest(id, object));
        self.objects.insert(id.into(), object.clone());
        Ok(())
    }

    /// Describes the first difference between the copy and its tenant's share of `rows`.
    pub fn difference(&self, rows: &Rows) -> Option<String> {
        let Subscription { tenant, is_projected, .. } = self.subscription;
        rows.keys().chain(self.objects.keys()).find_map(|id| {
            let row = rows.get(id).filter(|row| row["tenant"] == tenant);
            let expected = if is_projected { row.and_then(people::project) } else { row.cloned() };
            let [found, expected] = [self.objects.get(id), expected.as_ref()];
            let text = |object: Option<&Value>| object.map_or("nothing".into(), Value::to_string);
            (found != expected)
                .then(|| format!("{tenant} has {} for {id}, not {}", text(found), text(expected)))
        })
    }
}

#[test]
fn a_follower_reports_each_kind_of_wrong_line_and_a_lost_row() {
    use serde_json::json;

    let row = json!({ "tenant": "a", "revision": 5, "status": "active" });
    let upsert = |cursor: &str, id: &str, member: &str, value: Value| {
        let mut object = row.clone();
        object[member] = value;
        json!({ "cursor": cursor, "operation": "upsert", "object_id": id, "object": object })
    };
    let expectations = Expectations::default();
    let erasure = Erasure { revision: 7, confirmed_at: Instant::now() };
    expectations.erasures.lock().insert("erased".into(), erasure);
    let requested_at = Instant::now() + Duration::from_secs(1);
    let with_one_row = || {
        let key = String::new();
        let mut follower =
            Follower::new(Subscription { collection: "c", tenant: "a", key, is_projected: true });
        follower
            .apply(&upsert("1", "x", "revision", json!(5)), requested_at, &expectations)
            .unwrap();
        follower
    };
    for (line, prefix) in [
        (upsert("1", "x", "revision", json!(6)), "cursors:"),
        (upsert("2", "x", "revision", json!(5)), "order:"),
        (upsert("2", "y", "tenant", json!("b")), "visibility:"),
        (upsert("2", "y", "email", json!("a@example.com")), "visibility:"),
        (upsert("2", "y", "status", json!("closed")), "visibility:"),
        (upsert("2", "erased", "revision", json!(6)), "erasure:"),
        (json!({ "cursor": "1", "operation": "checkpoint", "count": 1 }), "checkpoints:"),
    ] {
        let finding = with_one_row().apply(&line, requested_at, &expectations).unwrap_err();
        assert!(finding.starts_with(prefix), "{line} gave {finding}");
    }

    let rows = |ids: &[&str]| Rows::from_iter(ids.iter().map(|id| (id.to_string(), row.clone())));
    assert_eq!(with_one_row().difference(&rows(&["x"])), None);
    assert!(with_one_row().difference(&rows(&["x", "lost"])).is_some());
    assert!(with_one_row().difference(&rows(&[])).is_some());
}
