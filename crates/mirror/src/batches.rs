//! Groups a feed's lines into batches, in a task that stays one batch ahead of the database.
//!
//! Downloading and parsing take about as long as writing the rows, so a bootstrap does both at
//! once. Nothing is committed here, so a batch that is read and never applied is
//! simply read again by the next run.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use scrollgate_client::{Error, Event, Line, Lines};
use scrollgate_protocol::limits::MIB;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tracing::Instrument;

use crate::{
    block_on,
    erasures::Erasures,
    replica::POLL_INTERVAL,
    rows::{Changes, Tallies},
};

// A batch ends at a checkpoint, or with the line that reaches either of these limits.
const MAX_BATCH_LINES: usize = 10_000;
const MAX_BATCH_BYTES: usize = 8 * MIB;

/// Consecutive lines of a feed, reduced to the last change for each id.
#[derive(Default)]
pub struct Batch {
    /// The changes, by collection.
    pub changes: BTreeMap<String, Changes>,
    pub erasures: Erasures,
    /// All the lines, if a relay needs them.
    pub lines: Vec<Line>,
    /// The cursor of the last line.
    pub cursor: String,
    /// The expected tallies, if the last line is a checkpoint.
    pub checkpoint: Option<Tallies>,
}

impl Batch {
    /// Reads the next batch, or returns `None` if the stream has ended.
    async fn read(
        lines: &mut Lines,
        feed_name: &str,
        keeps_lines: bool,
    ) -> Result<Option<Self>, Error> {
        let mut batch = Self::default();
        let mut count = 0;
        let mut bytes = 0;
        while batch.checkpoint.is_none() && count < MAX_BATCH_LINES && bytes < MAX_BATCH_BYTES {
            let Some(line) = lines.next().await.transpose()? else { return Ok(None) };
            count += 1;
            bytes += line.text.len();
            batch.erasures.note(&line, feed_name);
            batch.lines.extend(keeps_lines.then(|| line.clone()));
            batch.add(line, feed_name);
        }
        Ok(Some(batch))
    }

    fn add(&mut self, line: Line, feed_name: &str) {
        self.cursor = line.cursor;
        let (change, object) = match line.event {
            Event::Upsert { change, object } => (change, Some(Box::<str>::from(object).into())),
            Event::Delete { change } => (change, None),
            Event::Checkpoint(tally) => {
                return self.checkpoint = Some([(feed_name.into(), tally)].into());
            }
            Event::AccountCheckpoint(tallies) => return self.checkpoint = Some(tallies),
            _ => return,
        };
        let collection = change.collection.unwrap_or_else(|| feed_name.into());
        self.changes.entry(collection).or_default().insert(change.object_id, object);
    }
}

/// The batches of one stream of lines. Dropping this ends the stream's request.
pub struct Batches {
    receiver: mpsc::Receiver<Result<Option<Batch>, Error>>,
    reader: JoinHandle<()>,
}

impl Batches {
    /// Starts to read. Lines that do not name a collection belong to `feed_name`. `keeps_lines` says
    /// whether to fill [`Batch::lines`].
    pub fn start(mut lines: Lines, feed_name: String, keeps_lines: bool) -> Self {
        let (sender, receiver) = mpsc::channel(1);
        let read_all = async move {
            // Reserving first limits the memory to this batch and the one that is being applied.
            while let Ok(slot) = sender.reserve().await {
                let batch = Batch::read(&mut lines, &feed_name, keeps_lines).await;
                let is_last = !matches!(batch, Ok(Some(_)));
                slot.send(batch);
                if is_last {
                    break;
                }
            }
        };
        Self { receiver, reader: tokio::spawn(read_all.in_current_span()) }
    }

    /// Waits for the next batch, or returns `None` if the stream has ended. Calls `on_poll` first, and
    /// regularly while it waits.
    pub fn next(&mut self, mut on_poll: impl FnMut() -> Result<()>) -> Result<Option<Batch>> {
        loop {
            on_poll()?;
            if let Ok(batch) =
                block_on(async { timeout(POLL_INTERVAL, self.receiver.recv()).await })
            {
                return Ok(batch.context("the task that reads the feed has stopped")??);
            }
        }
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
