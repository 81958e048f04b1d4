//! Reads a lane's inbox partition, in groups of records that fit in one transaction, and puts
//! [direct writes](crate::direct) in the place of their placeholders.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_log::{
    Lane, Offset, Reader, Topic,
    format::{
        Batch, BatchId, CommandAction, ImportRecord, ImportStep, InboxPosition, InboxRecord,
        Incarnation,
    },
};
use scrollgate_protocol::{CollectionName, limits::MIB};
use scrollgate_runtime::trace;
use tracing::Span;

use super::error::WriterError;
use crate::direct::{self, Claim, DirectQueue, OfferedBatch, PlaceholderReceipt};

/// How long one poll waits for a record. An idle writer runs its loop at this interval.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// How long [`InboxReader::resume`] waits for the last decided record.
const RESUME_TIMEOUT: Duration = Duration::from_secs(10);
/// The size limits of a transaction. A batch is never split, so a transaction ends with the batch that
/// reaches either limit.
const TRANSACTION_BYTES: usize = 4 * MIB;
const TRANSACTION_CHANGES: usize = 10_000;
/// The most placeholders that can be waiting behind the lane's backlog.
const MAX_PLACEHOLDERS: usize = 8;

/// A record that was read from the inbox.
pub struct InboxEntry {
    pub position: InboxPosition,
    /// The batch or command, or the reason why the record could not be decoded.
    pub record: Result<InboxRecord, String>,
    /// Set for a direct write that has not been claimed yet. Its position is that of its placeholder.
    pub claim: Option<Claim>,
}

/// The direct writes that share a placeholder.
struct DirectGroup {
    placeholder: BatchId,
    receipt: PlaceholderReceipt,
    batches: Vec<OfferedBatch>,
}

impl InboxEntry {
    /// Returns the collections of a batch's changes, possibly with repeats, or the one that a command names.
    pub fn collections(&self) -> Vec<(&CollectionName, Incarnation)> {
        match &self.record {
            Ok(InboxRecord::Batch(batch)) => batch
                .changes
                .chunk_by(|a, b| {
                    a.incarnation == b.incarnation
                        && a.change.feed.collection == b.change.feed.collection
                })
                .map(|run| (&run[0].change.feed.collection, run[0].incarnation))
                .collect(),
            Ok(InboxRecord::Command(command)) => match &command.action {
                CommandAction::Empty(name, incarnation)
                | CommandAction::SetLoading(name, incarnation, _) => {
                    vec![(name, *incarnation)]
                }
                CommandAction::Erase => Vec::new(),
            },
            Ok(InboxRecord::Import(ImportRecord { step: ImportStep::Feeds(feeds), .. })) => {
                feeds.iter().map(|it| (&it.feed.collection, it.incarnation)).collect()
            }
            Ok(InboxRecord::Import(_)) | Err(_) => Vec::new(),
        }
    }

    pub fn finishes_import(&self) -> bool {
        let Ok(InboxRecord::Import(record)) = &self.record else { return false };
        matches!(record.step, ImportStep::Finish { .. })
    }

    /// Starts a `decide` span if this is a batch that belongs to a trace. Also replaces the batch's
    /// `traceparent`, so that its feed records continue the trace from the new span.
    pub fn start_span(&mut self, lane: Lane) -> Option<Span> {
        let Ok(InboxRecord::Batch(Batch { traceparent, changes, .. })) = &mut self.record else {
            return None;
        };
        let parent = traceparent.take()?;
        let span = tracing::info_span!("decide", lane, changes = changes.len());
        let span = trace::with_parent(span, &parent);
        *traceparent = trace::propagate(&span, Some(&parent));
        Some(span)
    }
}

/// Reads the undecided records of one lane's inbox, in order.
pub struct InboxReader {
    reader: Box<dyn Reader>,
    /// Entries that have been polled but not yet returned.
    buffered: VecDeque<InboxEntry>,
    /// The size of the records that have been polled since `buffered` was last empty.
    polled_bytes: usize,
    pub direct: Arc<DirectQueue>,
    /// The groups whose placeholder has not been returned yet.
    groups: Vec<DirectGroup>,
}

/// Whether the inbox partition still contains the offset that is being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OffsetStatus {
    InRange,
    OutOfRange,
}

impl InboxReader {
    /// `reader` begins at `read_from`, in a partition that begins at `start`.
    fn new(mut reader: Box<dyn Reader>, start: Offset, read_from: Offset) -> Self {
        let direct = DirectQueue::new(reader.waker(), start, read_from);
        Self { reader, buffered: VecDeque::new(), polled_bytes: 0, direct, groups: Vec::new() }
    }

    /// Creates a reader that continues after `last_decided`, or from the start if that is `None`.
    ///
    /// The last decided record is read again, and must match in offset and key. Kafka would otherwise
    /// follow a recreated inbox from the old offset without an error, and skip undecided records.
    /// `available` is the range of offsets that the partition has.
    pub fn resume(
        mut reader: Box<dyn Reader>,
        lane: Lane,
        last_decided: Option<InboxPosition>,
        available: Range<Offset>,
    ) -> Result<Self, WriterError> {
        let partition = Topic::Inbox.partition(lane);
        match last_decided {
            // Exactly the decided records have been deleted, so nothing is lost.
            Some(last) if last.offset + 1 == available.start => {
                reader.assign(&partition, available.start)?;
                return Ok(Self::new(reader, available.start, available.start));
            }
            // In an inbox that has not reached the offset, the reader would wait and report nothing.
            Some(last) if !available.contains(&last.offset) => {
                return Err(WriterError::InboxRecreated);
            }
            _ => {}
        }
        let read_from = last_decided.map_or(0, |last| last.offset);
        reader.assign(&partition, read_from)?;
        let mut inbox = Self::new(reader, available.start, read_from);
        let Some(last_decided) = last_decided else { return Ok(inbox) };
        let started = Instant::now();
        while started.elapsed() < RESUME_TIMEOUT {
            let offset_status = inbox.poll(POLL_TIMEOUT, TRANSACTION_BYTES)?;
            match inbox.buffered.pop_front() {
                Some(first) if first.position == last_decided => return Ok(inbox),
                None if offset_status == OffsetStatus::InRange => {}
                _ => return Err(WriterError::InboxRecreated),
            }
        }
        Err(WriterError::Behind)
    }

    /// Waits up to [`POLL_TIMEOUT`] for an undecided record or a direct write, and returns whether there
    /// is one.
    ///
    /// `copies` is the most feeds that one change can be written to. It divides the size limits.
    pub fn wait_for_entries(&mut self, copies: usize) -> Result<bool, WriterError> {
        for group in &mut self.groups {
            group.batches.retain(|batch| !batch.request.is_closed());
        }
        self.groups.retain(|group| !group.batches.is_empty());
        if self.buffered.is_empty() && self.direct.is_empty() {
            self.read_more(POLL_TIMEOUT, copies)?;
        }
        Ok(!self.buffered.is_empty() || !self.direct.is_empty())
    }

    /// Reads further records, unless enough for a transaction are buffered. Returns whether there was room.
    fn read_more(&mut self, timeout: Duration, copies: usize) -> Result<bool, WriterError> {
        if self.buffered.is_empty() {
            self.polled_bytes = 0;
        }
        let room = (TRANSACTION_BYTES / copies).saturating_sub(self.polled_bytes);
        if room > 0 && self.poll(timeout, room)? == OffsetStatus::OutOfRange {
            return Err(WriterError::LogChanged);
        }
        Ok(room > 0)
    }

    /// Reads the records that have arrived since [`Self::wait_for_entries`]. Returns the number of
    /// buffered records, and the direct writes that need a placeholder.
    pub fn collect(&mut self, copies: usize) -> Result<(usize, Vec<OfferedBatch>), WriterError> {
        self.read_more(Duration::ZERO, copies)?;
        let mut offered =
            self.direct.take(TRANSACTION_BYTES / copies, TRANSACTION_CHANGES / copies);
        if self.groups.len() >= MAX_PLACEHOLDERS {
            offered.clear();
        }
        Ok((self.buffered.len(), offered))
    }

    /// Attaches direct writes to the placeholder that has been appended for them, and waits up to
    /// [`POLL_TIMEOUT`] until it has been read.
    pub fn attach(
        &mut self,
        (placeholder, receipt): (BatchId, PlaceholderReceipt),
        offset: Offset,
        batches: Vec<OfferedBatch>,
        copies: usize,
    ) -> Result<(), WriterError> {
        self.groups.push(DirectGroup { placeholder, receipt, batches });
        let started = Instant::now();
        while self.buffered.back().is_none_or(|last| last.position.offset < offset)
            && let Some(timeout) = POLL_TIMEOUT.checked_sub(started.elapsed())
            && self.read_more(timeout, copies)?
        {}
        Ok(())
    }

    /// If `entry` is one of this writer's placeholders, returns the direct writes to decide after it, and
    /// adds their size to `bytes`.
    fn resolve_placeholder(
        &mut self,
        entry: &mut InboxEntry,
        bytes: &mut usize,
    ) -> Vec<InboxEntry> {
        let Ok(InboxRecord::Batch(batch)) = &mut entry.record else { return Vec::new() };
        let found = self.groups.iter().position(|group| group.placeholder == batch.id);
        let group = found.map(|index| self.groups.swap_remove(index));
        let Some(group) = group.filter(|_| self.direct.is_open()) else { return Vec::new() };
        // The placeholder's receipt would tell the requests that their batches were not applied.
        batch.wants_receipt = false;
        *bytes += group.batches.iter().map(|batch| batch.record.size()).sum::<usize>();
        let to_entry = |OfferedBatch { record, request, .. }| InboxEntry {
            position: entry.position,
            record: InboxRecord::from_record(&record).map_err(|error| error.to_string()),
            claim: Some(Claim { request, placeholder_receipt: group.receipt.clone() }),
        };
        group.batches.into_iter().map(to_entry).collect()
    }

    /// Returns the entries for the next transaction. A placeholder's direct writes are never split.
    pub fn take_entries(&mut self, copies: usize) -> Vec<InboxEntry> {
        let mut entries = Vec::new();
        let (mut changes, mut direct_bytes) = (0, 0);
        while changes < TRANSACTION_CHANGES / copies
            && direct_bytes < TRANSACTION_BYTES / copies
            && let Some(mut entry) = self.buffered.pop_front()
        {
            let direct = self.resolve_placeholder(&mut entry, &mut direct_bytes);
            for entry in std::iter::once(entry).chain(direct) {
                changes += match &entry.record {
                    Ok(InboxRecord::Batch(batch)) => batch.changes.len().max(1),
                    // Assume the most expensive command: erasing a tenant writes a record for each of
                    // its feeds.
                    _ => scrollgate_protocol::limits::COLLECTIONS,
                };
                entries.push(entry);
            }
        }
        entries
    }

    /// Polls the log once, and buffers the records that it returns.
    fn poll(&mut self, timeout: Duration, max_bytes: usize) -> Result<OffsetStatus, WriterError> {
        let polled = self.reader.poll(timeout, max_bytes)?;
        for entry in polled.entries {
            self.polled_bytes += entry.record.size();
            let record = InboxRecord::from_record(&entry.record).map_err(|error| error.to_string());
            let is_repeatable = match &record {
                Ok(InboxRecord::Batch(batch)) => direct::is_repeatable(batch.mode, &batch.changes),
                Ok(InboxRecord::Command(_) | InboxRecord::Import(_)) => false,
                Err(_) => true,
            };
            if !is_repeatable {
                self.direct.note_unrepeatable(entry.offset);
            }
            let position = InboxPosition::of(entry.offset, &entry.record);
            self.buffered.push_back(InboxEntry { position, record, claim: None });
        }
        if polled.out_of_range.is_empty() {
            Ok(OffsetStatus::InRange)
        } else {
            Ok(OffsetStatus::OutOfRange)
        }
    }
}
