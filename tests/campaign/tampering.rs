//! Proof that the checker can fail: a history that passed, with one thing changed.

use std::time::Duration;

use crate::{
    check::check,
    history::{Answer, History, Request, Response, Story},
};

/// The promise that it breaks, and how.
type Tampering = (&'static str, fn(&mut Story));

const TAMPERINGS: [Tampering; 11] = [
    ("once: request 0 was acknowledged, and is lost", |story| {
        let copy = decided(story).next().unwrap().clone();
        story.requests.insert(0, copy);
    }),
    ("took effect twice", |story| story.ledger = story.ledger.repeat(2)),
    ("was refused", |story| decided(story).next().unwrap().answer = Answer::Refused),
    ("took effect after a later one", |story| {
        let first = decided(story).next().unwrap().sent_at;
        decided(story).last().unwrap().answered_at = first;
    }),
    ("outcomes: ", |story| {
        let Answer::Decided(body) = &mut decided(story).next().unwrap().answer else { return };
        body["stale"] = 1_000.into();
    }),
    ("another change has this sequence", |story| edit(story, |it| it.replace("busy-0", "busy-1"))),
    ("aborted: ", |story| edit(story, |it| it.replace(r#""time":"2"#, r#""time":"1"#))),
    ("gaps: ", |story| edit(story, |it| it.split_once('\n').unwrap().1.into())),
    ("cursors: ", |story| edit(story, |it| it.repeat(2))),
    ("fresh: ", |story| responses(story).for_each(|it| it.asked_at += Duration::from_secs(3))),
    ("mirror: ", |story| _ = story.mirrored.last_mut().unwrap()[1].pop_first()),
];

fn decided(story: &mut Story) -> impl Iterator<Item = &mut Request> {
    story.requests.values_mut().filter(|it| matches!(it.answer, Answer::Decided(_)))
}

fn responses(story: &mut Story) -> impl Iterator<Item = &mut Response> {
    story.readings.iter_mut().find(|it| it.reader == "pager").unwrap().responses.iter_mut()
}

/// Changes the pager's first page that has changes.
fn edit(story: &mut Story, change: impl Fn(&str) -> String) {
    let page = responses(story).find(|it| it.lines.contains("upsert")).unwrap();
    page.lines = change(&page.lines);
}

pub fn each_is_found(history: &History) {
    for (finding, tamper) in TAMPERINGS {
        let mut story = history.stories[0].clone();
        tamper(&mut story);
        let findings = check(&History { stories: vec![story], ..History::default() }).findings;
        scrollgate_harness::assert_mentions(&findings.join("\n"), finding);
    }
}
