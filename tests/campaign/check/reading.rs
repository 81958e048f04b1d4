//! Holding one reader's lines against the model.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use serde_json::{Value, value::RawValue};

use super::{Finding, Line, Truth, Verdict, model::Tally};
use crate::history::{ACCOUNT, Answer, COLLECTIONS, LEDGER, Response};

/// For so long after Kafka deposes a leader, a checkpoint may be old.
const KNOWN_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Replica<'a> {
    feed: &'static str,
    cursor: &'a str,
    digests: [HashMap<&'a str, u128>; 2],
    tallies: [Tally; 2],
    sequences: [usize; 2],
    place: usize,
    is_bootstrapped: bool,
}

fn ensure(holds: bool, finding: impl FnOnce() -> Finding) -> Result<(), Finding> {
    holds.then_some(()).ok_or_else(finding)
}

impl<'a> Replica<'a> {
    pub fn new(feed: &'static str) -> Self {
        Self { feed, ..Self::default() }
    }

    pub fn follow(
        mut self,
        responses: &'a [Response],
        truth: &mut Truth<'a>,
        verdict: &mut Verdict,
    ) -> Result<(), Finding> {
        for Response { asked_at, lines } in responses {
            for text in lines.lines() {
                let line: Line =
                    serde_json::from_str(text).map_err(|_| format!("lines: {text}"))?;
                let is_checkpoint = line.operation == "checkpoint";
                let rises =
                    line.cursor > self.cursor || is_checkpoint && line.cursor == self.cursor;
                ensure(rises, || format!("cursors: {text} follows {}", self.cursor))?;
                self.cursor = line.cursor;
                if is_checkpoint {
                    let decided = self.checkpoint(text, truth)?;
                    verdict.excused += usize::from(!truth.is_fresh(decided, *asked_at)?);
                    verdict.checkpoints += 1;
                } else {
                    self.change(&line, truth).map_err(|finding| format!("{finding}: {text}"))?;
                    verdict.lines += 1;
                }
            }
        }
        Ok(())
    }

    fn change(&mut self, line: &Line<'a>, truth: &mut Truth<'a>) -> Result<(), Finding> {
        let name = line.collection.unwrap_or(self.feed);
        let collection =
            COLLECTIONS.iter().position(|it| *it == name).ok_or("lines: no such feed")?;
        let entry = truth.model.feeds[collection].get(line.sequence.wrapping_sub(1));
        let entry = entry.ok_or("lines: no change has this sequence")?;
        let is_same = line.object_id == entry.change.id
            && line.object.map(RawValue::get) == entry.change.object.as_deref()
            && (line.operation == "delete") == line.object.is_none()
            && line.version.and_then(|it| it.parse().ok()) == entry.change.version
            && line.meta.map(|it| it.request) == Some(entry.request);
        ensure(is_same, || "lines: another change has this sequence".into())?;
        // A transaction that is aborted and made again differs in nothing else.
        let time = *truth.times.entry((collection, line.sequence)).or_insert(line.time);
        ensure(time == line.time, || format!("aborted: another reader was told {time}"))?;
        ensure(entry.place > self.place, || "order: a later change came first".into())?;
        let is_whole = collection == LEDGER && (self.is_bootstrapped || self.feed != ACCOUNT);
        let is_next = line.sequence == self.sequences[collection] + 1;
        ensure(is_next || !is_whole, || "gaps: a change within the history is left out".into())?;

        (self.place, self.sequences[collection]) = (entry.place, line.sequence);
        let old = match entry.digest {
            Some(digest) => self.digests[collection].insert(line.object_id, digest),
            None => self.digests[collection].remove(line.object_id),
        };
        self.tallies[collection].replace(old, entry.digest);
        Ok(())
    }

    /// Gives the number of requests that it covers.
    fn checkpoint(&mut self, text: &str, truth: &Truth) -> Result<usize, Finding> {
        self.is_bootstrapped = true;
        let line: Value = text.parse().unwrap();
        let own = || (0..2).filter(|&it| [COLLECTIONS[it], ACCOUNT].contains(&self.feed));
        for collection in own() {
            let mut feeds = line["feeds"].as_array().into_iter().flatten();
            let told =
                feeds.find(|it| it["collection"] == COLLECTIONS[collection]).unwrap_or(&line);
            let Tally { count, checksum } = self.tallies[collection];
            let matches = told["count"] == count && told["checksum"] == format!("{checksum:032x}");
            ensure(matches, || format!("checkpoints: {text} does not match its reader"))?;
        }
        let boundaries = &truth.model.boundaries;
        let reached =
            boundaries.partition_point(|at| own().all(|it| at.sequences[it] <= self.sequences[it]));
        let at = boundaries[reached - 1];
        let is_whole = |it: usize| {
            (at.sequences[it], at.tallies[it]) == (self.sequences[it], self.tallies[it])
        };
        ensure(own().all(is_whole), || format!("checkpoints: {text} splits a request"))?;
        Ok(reached - 1)
    }
}

impl Truth<'_> {
    /// Fails if the checkpoint is old, unless the known limit excuses that.
    fn is_fresh(&self, decided: usize, asked_at: Instant) -> Result<bool, Finding> {
        let left_out =
            self.requests[decided..].iter().filter(|it| matches!(it.answer, Answer::Decided(_)));
        // A later request cannot have been answered earlier than this one was sent.
        let left_out = left_out.take_while(|it| it.sent_at < asked_at);
        let first_answered_at = left_out.map(|it| it.answered_at).min();
        let Some(age) = first_answered_at.and_then(|at| asked_at.checked_duration_since(at)) else {
            return Ok(true);
        };
        let is_deposing = self.episodes.iter().any(|it| it.deposes() && it.includes(asked_at));
        ensure(is_deposing && age <= KNOWN_LIMIT, || {
            format!(
                "fresh: a checkpoint lacks a write that was answered {age:?} before it was asked for"
            )
        })?;
        Ok(false)
    }
}
