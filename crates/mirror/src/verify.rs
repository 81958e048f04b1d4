//! Verifying a table against its feed, and repairing it. A mirror may be running meanwhile.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use scrollgate_client::{Event, Feed};
use scrollgate_protocol::Tally;

use crate::{
    Target, check_owner,
    compare::{Index, Report, Suspects},
    database::Intent,
    next_line,
    rows::{Changes, digest},
    table::{Slot, Tables},
    wait,
};

/// Ids for each transaction, during which a running mirror waits.
const REPAIR_BATCH: usize = 100;

pub fn verify(feed: &Feed, target: &Target, repair: bool) -> Result<Report> {
    let mut tables = Tables::open(target, feed.collection(), false)?;
    let mut report = compare(feed, &mut tables)?;
    if repair && !report.agrees() {
        let mut remaining = report.clone();
        // A report holds only so many ids.
        loop {
            for ids in remaining.ids().collect::<Vec<_>>().chunks(REPAIR_BATCH) {
                tables.transaction(Intent::Write, |tables| mend(feed, tables, ids))?;
            }
            let before = std::mem::replace(&mut remaining, compare(feed, &mut tables)?).count;
            if remaining.agrees() {
                break;
            }
            ensure!(
                remaining.count < before,
                "{before} rows differ again; is something else writing?"
            );
        }
        report.repaired = true;
    }
    Ok(report)
}

fn compare(feed: &Feed, tables: &mut Tables) -> Result<Report> {
    let suspects = Suspects::new()?;
    // One snapshot for all tables, which are indexed one after another so that memory stays bounded.
    let cursor = tables.transaction(Intent::Read, |tables| {
        let missing = format!("this database has no mirror of {}", tables.feed);
        let cursor = tables.cursor(Slot::Live)?.context(missing)?;
        ensure!(
            !check_owner(feed, &cursor)?,
            "the table's cursor has expired; `mirror` rebuilds it"
        );
        let present = tables.collections(Slot::Live)?;
        let collections = match next_line(&mut feed.catch_up("now"))?.map(|line| line.event) {
            Some(Event::AccountCheckpoint(listed)) => listed.into_keys().collect(),
            _ => present.clone(),
        };
        for collection in collections {
            let index = Index::new()?;
            if present.contains(&collection) {
                tables.scan(Slot::Live, &collection, &mut |id, object| {
                    index.set(id, Some(digest(id, object)))
                })?;
            }
            index.compare(feed, tables.is_account().then_some(&*collection), &cursor, &suspects)?;
        }
        Ok(cursor)
    })?;
    suspects.excuse_changes(feed, &cursor)?;
    suspects.report()
}

/// Gives the rows the state that they should have at the tables' cursor.
fn mend(feed: &Feed, tables: &mut Tables, labels: &[&str]) -> Result<()> {
    // Held before asking, so that the feed's answer is at least as new.
    let cursor = tables.hold_cursor(Slot::Live)?.context("the table is gone")?;
    let mut all = BTreeMap::<&str, Changes>::new();
    for label in labels {
        let parts = label.split_once('/').filter(|_| tables.is_account());
        let (collection, id) = parts.unwrap_or((feed.collection(), label));
        all.entry(collection).or_default().insert(id.into(), None);
    }
    for (collection, changes) in &mut all {
        let lines = wait(feed.sibling(collection).objects(&Vec::from_iter(changes.keys())))?;
        for (id, object) in lines.iter().filter_map(|line| line.change()) {
            changes.insert(id.into(), object.map(Into::into));
        }
    }
    // What the mirror has yet to apply will overwrite its row anyway.
    let mut later = feed.catch_up(&cursor);
    while let Some(line) = next_line(&mut later)? {
        let changes = all.get_mut(line.collection().unwrap_or(feed.collection()));
        changes.zip(line.change()).map(|(changes, (id, _))| changes.remove(id));
    }
    let present = tables.collections(Slot::Live)?;
    all.into_iter().try_for_each(|(collection, changes)| {
        if !present.iter().any(|name| name == collection) {
            tables.add(Slot::Live, collection)?;
        }
        tables.apply(Slot::Live, collection, &changes, &mut Tally::default())
    })
}
