//! Exports the state topic, which has the progress of sources and the delivery state of hint endpoints.
//!
//! Reading up to a fixed offset is not enough. The transactions of two sources can interleave, so that the
//! offset cuts one in half, and compaction can remove an entry whose successor is beyond it. So each
//! partition is read until the reader is at its high watermark. No transaction is open at that moment, and
//! the reader has the latest record of every key.

use std::time::{Duration, Instant};

use scrollgate_control::backup::with_cursors::{Line, RecordTopic, ResumePoint};
use scrollgate_log::{Entry, Offset, ReadOnlyLog, Topic, format::StateMarker};
use scrollgate_protocol::limits::MIB;
use scrollgate_runtime::BoxError;

use super::{
    BackupWriter,
    topics::{Ranges, plan},
};

const POLL_TIMEOUT: Duration = Duration::from_millis(1);
/// How long the export may wait for a moment at which a partition has no open transaction.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

impl BackupWriter {
    /// Returns the offset that each partition has been read to.
    pub(super) fn write_state(
        &mut self,
        mut since: Option<&ResumePoint>,
    ) -> Result<Vec<Offset>, BoxError> {
        if let Some(earlier) = since
            && !self.has_tombstones_since(&Topic::State, earlier)?
        {
            // The importer would otherwise keep the entries whose tombstones are gone.
            self.write(&Line::ResetSources)?;
            since = None;
        }
        let log = self.gateway.services.log.read_only();
        let mut ranges = Ranges::new();
        let mut ends = plan(&*log, &Topic::State, since.map(|it| &it.state[..]), &mut ranges)?;
        // The partitions whose first records are gone, unless an operator has accepted that.
        let mut incomplete = ranges.clone();
        incomplete.retain(|_, range| since.is_none() && range.start > 0);
        read_until_idle(&*log, ranges, &mut ends, |Entry { partition, record, .. }| {
            if record.key == StateMarker::KEY {
                let complete_from = StateMarker::from_record(record)?.complete_from;
                incomplete.retain(|other, range| other != partition || range.start > complete_from);
            }
            self.write_if_importable(RecordTopic::State, record)
        })?;
        match incomplete.keys().next() {
            None => Ok(ends),
            Some(partition) => Err(format!(
                "{partition} has lost records, which may include a source's progress; to continue \
                 without them, run `scrollgate recover state --confirm`"
            )
            .into()),
        }
    }
}

/// Passes the records in `ranges` to `visit`, and continues with each partition until it has read all of it.
/// Stores the offset at which that happened in `ends`.
fn read_until_idle(
    log: &dyn ReadOnlyLog,
    mut ranges: Ranges,
    ends: &mut [Offset],
    mut visit: impl FnMut(&Entry) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    ranges.retain(|_, range| !range.is_empty());
    if ranges.is_empty() {
        // A Kafka reader costs threads and connections.
        return Ok(());
    }
    let mut reader = log.reader()?;
    for (partition, range) in &ranges {
        reader.assign(partition, range.start)?;
    }
    let mut progressed_at = Instant::now();
    while let Some(unfinished) = ranges.keys().next() {
        if progressed_at.elapsed() > IDLE_TIMEOUT {
            return Err(format!(
                "{unfinished} could not be read to its end, because Kafka is unavailable or sources \
                 have kept a transaction open there for {IDLE_TIMEOUT:?}; try again"
            )
            .into());
        }
        let polled = reader.poll(POLL_TIMEOUT, MIB)?;
        if let Some(partition) = polled.out_of_range.first() {
            return Err(format!("{partition} has lost records during the export").into());
        }
        for entry in &polled.entries {
            let Some(range) = ranges.get(&entry.partition) else { continue };
            visit(entry)?;
            if range.contains(&entry.offset) {
                progressed_at = Instant::now();
            }
        }
        for (partition, range) in ranges.clone() {
            let read_to = reader.next_offset(&partition);
            let is_quiet = polled.entries.iter().all(|entry| entry.partition != partition);
            if is_quiet && read_to >= range.end && log.end(&partition)? == read_to {
                reader.unassign(&partition)?;
                ranges.remove(&partition);
                ends[partition.lane as usize] = read_to;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use scrollgate_log::{Lane, Partition, PollResult, Reader, Record, Result};

    use super::*;

    /// A partition with the records `A B A commit-of-A B commit-of-B`, which a reader gets in steps, because
    /// B is still open at first. This is the number of polls so far.
    struct Interleaved(usize);

    impl ReadOnlyLog for Interleaved {
        fn lanes(&self) -> Lane {
            1
        }

        fn end(&self, _: &Partition) -> Result<Offset> {
            Ok(6)
        }

        fn readable_range(&self, _: &Partition) -> Result<Range<Offset>> {
            Ok(0..1)
        }

        fn reader(&self) -> Result<Box<dyn Reader>> {
            Ok(Box::new(Self(0)))
        }
    }

    impl Reader for Interleaved {
        fn assign(&mut self, _: &Partition, _: Offset) -> Result<()> {
            Ok(())
        }

        fn unassign(&mut self, _: &Partition) -> Result<()> {
            Ok(())
        }

        fn poll(&mut self, _: Duration, _: usize) -> Result<PollResult> {
            self.0 += 1;
            let offsets = match self.0 {
                1 => vec![0],
                4 => vec![1, 2, 4],
                _ => Vec::new(),
            };
            let entry = |offset| Entry {
                partition: Topic::State.partition(0),
                offset,
                record: Record::tombstone("key"),
            };
            Ok(PollResult {
                entries: offsets.into_iter().map(entry).collect(),
                ..PollResult::default()
            })
        }

        fn next_offset(&self, _: &Partition) -> Offset {
            if self.0 < 4 { 1 } else { 6 }
        }
    }

    #[test]
    fn transactions_that_interleave_at_the_last_stable_offset_are_exported_whole() {
        let (log, mut ranges, mut exported) = (Interleaved(0), Ranges::new(), Vec::new());
        let mut ends = plan(&log, &Topic::State, None, &mut ranges).unwrap();
        let visit = |entry: &Entry| -> Result<(), BoxError> {
            exported.push(entry.offset);
            Ok(())
        };
        read_until_idle(&log, ranges, &mut ends, visit).unwrap();
        assert_eq!((exported, ends), (vec![0, 1, 2, 4], vec![6]));
    }
}
