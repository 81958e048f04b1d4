//! The checker. It sees only the history, and shares no code with the product.

mod model;
mod reading;

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::history::{Answer, Episode, History, MARK, Request, Story};
use model::Model;
use reading::Replica;

/// Each begins with the name of the promise that was broken.
type Finding = String;

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    pub lines: usize,
    pub checkpoints: usize,
    /// Those that were old, within the limit that the promise of freshness states.
    pub excused: usize,
}

#[derive(Deserialize)]
struct Line<'a> {
    cursor: &'a str,
    operation: &'a str,
    collection: Option<&'a str>,
    #[serde(default)]
    object_id: &'a str,
    #[serde(default)]
    sequence: usize,
    #[serde(default)]
    time: &'a str,
    version: Option<&'a str>,
    meta: Option<Meta>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

#[derive(Deserialize, Clone, Copy)]
struct Meta {
    request: u64,
}

/// What one tenant's readers are held to.
struct Truth<'a> {
    model: Model<'a>,
    /// In the order in which they were decided.
    requests: Vec<&'a Request>,
    episodes: &'a [Episode],
    /// When each change was written, by collection and sequence, as the first to read it was told.
    times: HashMap<(usize, usize), &'a str>,
}

pub fn check(history: &History) -> Verdict {
    let mut verdict = Verdict { findings: history.incidents.clone(), ..Verdict::default() };
    for story in &history.stories {
        let findings = check_story(story, &history.episodes, &mut verdict);
        let first_few = findings.iter().take(4).map(|it| format!("{it:.300} ({})", story.tenant));
        verdict.findings.extend(first_few);
    }
    verdict
}

fn check_story(story: &Story, episodes: &[Episode], verdict: &mut Verdict) -> Vec<Finding> {
    if story.ledger.is_empty() {
        return vec!["recovery: without the ledger, nothing else can be checked".into()];
    }
    let order = order_of_requests(&story.ledger);
    let mut findings = Vec::from_iter(check_order(story, &order).err());
    let mut truth =
        Truth { model: Model::new(), requests: Vec::new(), episodes, times: HashMap::new() };
    let mut wrong_answer = None;
    for (&number, request) in order.iter().filter_map(|it| story.requests.get_key_value(it)) {
        let expected = truth.model.decide(number, &request.changes);
        truth.requests.push(request);
        if let Answer::Decided(body) = &request.answer
            && outcomes(body) != expected
        {
            wrong_answer
                .get_or_insert(format!("outcomes: request {number} got {body}, not {expected}"));
        }
    }
    findings.extend(wrong_answer);
    for reading in &story.readings {
        let checked = Replica::new(reading.feed).follow(&reading.responses, &mut truth, verdict);
        findings.extend(checked.err().map(|it| format!("{it}, for the {}", reading.reader)));
    }
    if !story.mirrored.iter().all(|tables| truth.model.has_stood_at(tables)) {
        findings.push("mirror: its tables were not as any request left them".into());
    }
    findings
}

fn outcomes(body: &Value) -> Value {
    let rejected: Vec<_> =
        body["rejected"].as_array().unwrap().iter().map(|it| &it["index"]).collect();
    json!([[body["applied"], body["unchanged"], body["stale"]], rejected])
}

fn order_of_requests(ledger: &str) -> Vec<u64> {
    let lines = ledger.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
    let begins =
        |line: &Line| line.object_id == MARK && line.object.unwrap().get().contains("begun");
    lines.filter(begins).map(|line| line.meta.unwrap().request).collect()
}

/// Each acknowledged request took effect once, and before any that was sent after its answer.
fn check_order(story: &Story, order: &[u64]) -> Result<(), Finding> {
    let (mut decided, mut last_sent_at) = (BTreeSet::new(), None);
    for number in order {
        let request = story.requests.get(number).filter(|it| it.answer != Answer::Refused);
        let request = request.ok_or(format!("once: request {number} was refused or never sent"))?;
        if !decided.insert(number) {
            return Err(format!("once: request {number} took effect twice"));
        } else if request.is_acknowledged() && Some(request.answered_at) < last_sent_at {
            return Err(format!("order: request {number} took effect after a later one"));
        }
        last_sent_at = last_sent_at.max(Some(request.sent_at));
    }
    let mut requests = story.requests.iter();
    match requests.find(|(number, it)| it.is_acknowledged() && !decided.contains(number)) {
        Some((number, _)) => Err(format!("once: request {number} was acknowledged, and is lost")),
        None => Ok(()),
    }
}
