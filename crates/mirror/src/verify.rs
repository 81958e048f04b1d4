//! Verifying a table against its feed, and repairing it. A mirror may be running meanwhile.

use anyhow::{Context, Result, ensure};
use scrollgate_client::Feed;
use scrollgate_protocol::Tally;

use crate::{
    Target, check_owner,
    compare::{Index, Report},
    database::Intent,
    table::{Changes, Slot, Tables, digest},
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
    let index = Index::new()?;
    let cursor = tables.transaction(Intent::Read, |tables| {
        let missing = format!("this database has no mirror of {}", tables.collection);
        let cursor = tables.cursor(Slot::Live)?.context(missing)?;
        tables.scan(Slot::Live, &mut |id, object| index.set(id, Some(digest(id, object))))?;
        Ok(cursor)
    })?;
    ensure!(!check_owner(feed, &cursor)?, "the table's cursor has expired; `mirror` rebuilds it");
    let suspects = index.compare(feed, &cursor)?;
    suspects.excuse_changes(feed, &cursor)?;
    suspects.report()
}

/// Gives the rows the state that they should have at the table's cursor.
fn mend(feed: &Feed, tables: &mut Tables, ids: &[&str]) -> Result<()> {
    // Held before asking, so that the feed's answer is at least as new.
    let cursor = tables.hold_cursor(Slot::Live)?.context("the table is gone")?;
    let mut changes: Changes = ids.iter().map(|&id| (id.into(), None)).collect();
    for line in wait(feed.objects(ids))? {
        let Some((id, object)) = line.change() else { continue };
        match line.cursor <= cursor {
            true => changes.insert(id.into(), object.map(Into::into)),
            // The mirror has yet to apply it, and will overwrite the row.
            false => changes.remove(id),
        };
    }
    tables.apply(Slot::Live, &changes, &mut Tally::default())
}
