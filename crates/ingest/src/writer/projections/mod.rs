//! Keeps projected feeds equal to the projection of their originals.
//!
//! The lane's commit record has a [`Coverage`] entry for each projection that the writer maintains. A
//! projection goes through these stages:
//!
//! 1. **No entry.** Nothing is written to its feeds, and gateways report them as loading. So it does no
//!    harm that the writer's copy of the control topic can lag.
//! 2. **Filling.** Every applied change is projected in the same transaction ([`changes`]). Between those
//!    transactions, the writer reads the collection's partition, and projects the objects that have not
//!    changed since the entry was added ([`fill`]). A worker's view has no objects to take them from.
//! 3. **Complete.** The entry has no `fill`, and gateways serve the feeds.
//!
//! The first transaction whose catalog lacks the projection removes the entry, and the retention pass then
//! empties the feeds. This file has the writer's loop for these steps. The others do no I/O.

mod changes;
pub mod fill;
mod holes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_control::SharedCatalog;
use scrollgate_log::{
    Offset, Partition, Reader, Topic,
    format::{Coverage, FeedRecord, FillProgress},
};
use scrollgate_protocol::limits::MIB;

use super::{Writer, WriterError};
pub use changes::OriginalChange;
use holes::Holes;

/// The approximate limit on the records that one step of a fill reads.
const STEP_BYTES: usize = 2 * MIB;
/// How long a step waits for records. Inbox records wait meanwhile.
const POLL_TIMEOUT: Duration = Duration::from_millis(5);

/// What a writer remembers about projections between its transactions.
#[derive(Default)]
pub struct ProjectionWork {
    /// A catalog whose projections are exactly those in the lane's commit record.
    adopted_catalog: Option<SharedCatalog>,
    fill_reader: Option<FillReader>,
}

/// Reads a collection's partition for the fill of one projection.
struct FillReader {
    token: u32,
    partition: Partition,
    reader: Box<dyn Reader>,
    /// Whether the reader is known to have started at or before the first record that is still needed.
    is_start_confirmed: bool,
    holes: Holes,
}

impl FillReader {
    /// Returns the next records with their offsets. Starts again from the beginning if it turns out that
    /// the stored offset is too high, as it can be in a copy of the log.
    fn next_records(
        &mut self,
        progress: FillProgress,
    ) -> Result<Vec<(Offset, FeedRecord)>, WriterError> {
        let polled = self.reader.poll(POLL_TIMEOUT, STEP_BYTES)?;
        let records = Vec::from_iter(polled.entries.iter().filter_map(|entry| {
            Some((entry.offset, FeedRecord::from_record(&entry.record).ok()?))
        }));
        let may_have_skipped = !self.is_start_confirmed
            && records
                .first()
                .is_some_and(|(_, first)| first.metadata.lane_sequence > progress.done_to);
        if may_have_skipped || !polled.out_of_range.is_empty() {
            self.reader.assign(&self.partition, 0)?;
            self.is_start_confirmed = true;
            return Ok(Vec::new());
        }
        self.is_start_confirmed |= !records.is_empty();
        Ok(records)
    }
}

impl Writer<'_> {
    /// Makes the lane's commit record name the projections in the catalog, if it does not already.
    pub(super) fn adopt_projections(&mut self) -> Result<(), WriterError> {
        let Ok(catalog) = self.services.control.complete_catalog() else { return Ok(()) };
        let adopted = &mut self.projections.adopted_catalog;
        if adopted.as_ref().is_some_and(|adopted| Arc::ptr_eq(adopted, &catalog)) {
            return Ok(());
        }
        let entries = &self.last_commit.projections;
        let has_outdated = entries.iter().any(|entry| !fill::is_current(entry, &catalog));
        let missing = fill::missing_entries(entries, &catalog);
        if !has_outdated && missing.iter().all(|entry| self.unwritable.contains(&entry.collection))
        {
            *adopted = missing.is_empty().then_some(catalog);
            return Ok(());
        }
        // The step finds the lane's feeds in the view, without consulting the overlays.
        self.wait_for_view(self.last_commit.sequence)?;
        let lane = self.lane;
        let (transaction, ()) =
            self.build_transaction(|builder| builder.start_projections(lane))?;
        self.projections.fill_reader = None;
        // The feeds of a definition that has been replaced need emptying.
        self.next_retention_pass_at = Instant::now();
        self.commit(transaction)
    }

    /// Runs one step of a fill, if a projection is being filled.
    pub(super) fn advance_fill(&mut self) -> Result<(), WriterError> {
        let entries = self.last_commit.projections.iter();
        let mut writable = entries.filter(|entry| !self.unwritable.contains(&entry.collection));
        let Some((entry, progress)) = writable.find_map(|entry| Some((entry, entry.fill?))) else {
            self.projections.fill_reader = None;
            return Ok(());
        };
        let entry = Coverage::clone(entry);
        let partition = Topic::Feed(entry.collection.clone()).partition(self.lane);
        let reader = match &mut self.projections.fill_reader {
            Some(reader) if reader.token == entry.token && reader.partition == partition => reader,
            slot => {
                let mut reader = self.services.log.reader()?;
                reader.assign(&partition, progress.offset)?;
                let is_start_confirmed = progress.offset == 0;
                slot.insert(FillReader {
                    token: entry.token,
                    partition,
                    reader,
                    is_start_confirmed,
                    holes: Holes::after(progress.done_to, entry.incarnation),
                })
            }
        };
        let mut records = reader.next_records(progress)?;
        records.retain(|(_, record)| record.metadata.lane_sequence > progress.done_to);
        if records.is_empty() {
            return Ok(());
        }
        records.iter().for_each(|(_, record)| reader.holes.note(record));
        let (lane, missing) = (self.lane, reader.holes.take_due(progress.ends_at));
        let (transaction, ()) = self.build_transaction(|builder| {
            builder.fill(&entry, &records)?;
            builder.check_holes(lane, &entry, &missing)
        })?;
        self.commit(transaction)
    }
}
