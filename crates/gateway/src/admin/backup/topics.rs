//! Exports the topics that do not hold feeds. An export of recent changes reads each partition from where
//! the earlier export ended.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::Duration,
};

use scrollgate_control::{
    LoadingMark,
    backup::with_cursors::{Line, RecordTopic, ResumePoint},
    is_exported_change,
};
use scrollgate_log::{
    Entry, Offset, Partition, ReadOnlyLog, Record, Topic,
    format::{Correction, EventRecord},
    inspect,
};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::BoxError;
use tokio::runtime::Handle;

use super::BackupWriter;
use crate::admin::restore::lane_of_record;

const TOO_OLD: &str = "the earlier export is older than half of the control topic's \
                       delete.retention.ms, so removals could be missed; make a full export";

pub(super) type Ranges = BTreeMap<Partition, Range<Offset>>;

/// Adds the offsets that have to be exported from each of the topic's partitions to `ranges`, and returns
/// where the partitions end.
pub(super) fn plan(
    log: &dyn ReadOnlyLog,
    topic: &Topic,
    since: Option<&[Offset]>,
    ranges: &mut Ranges,
) -> Result<Vec<Offset>, BoxError> {
    let mut ends = Vec::new();
    for (partition, mut range) in inspect::readable_ranges(log, topic.partitions(log.lanes()))? {
        ends.push(range.end);
        if let Some(&from) = since.and_then(|offsets| offsets.get(partition.lane as usize)) {
            if (range.start..=range.end).contains(&from) {
                range.start = from;
            } else if matches!(topic, Topic::Control | Topic::State) {
                return Err(format!(
                    "{partition} has lost records since the earlier export; make a full export"
                )
                .into());
            }
        }
        ranges.insert(partition, range);
    }
    Ok(ends)
}

impl BackupWriter {
    pub(super) fn write_record(
        &mut self,
        topic: RecordTopic,
        record: &Record,
    ) -> Result<(), BoxError> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec());
        let value = record.value.as_deref().map(text).transpose()?;
        self.write(&Line::Record { topic, key: text(&record.key[..])?, value })
    }

    /// Calls `visit` with each record in `ranges`.
    fn read_ranges(
        &mut self,
        log: &dyn ReadOnlyLog,
        ranges: &Ranges,
        mut visit: impl FnMut(&mut Self, Entry) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let failure = inspect::scan(log, ranges.clone(), |entry| {
            let is_wanted = ranges[&entry.partition].contains(&entry.offset);
            match if is_wanted { visit(self, entry) } else { Ok(()) } {
                Ok(()) => ControlFlow::Continue(()),
                Err(error) => ControlFlow::Break(error),
            }
        })?;
        failure.map_or(Ok(()), Err)
    }

    /// Returns whether the topic still has every tombstone since the earlier export, with time to spare.
    pub(super) fn has_tombstones_since(
        &self,
        topic: &Topic,
        since: &ResumePoint,
    ) -> Result<bool, BoxError> {
        let lifetime = self.gateway.services.log.tombstone_lifetime(topic, Duration::ZERO);
        Ok(Timestamp::now().since(since.time) < Handle::current().block_on(lifetime)? / 2)
    }

    pub(super) fn write_events_and_consumers(
        &mut self,
        since: Option<&ResumePoint>,
        next: &mut ResumePoint,
    ) -> Result<(), BoxError> {
        let log = self.gateway.services.log.read_only();
        let mut ranges = Ranges::new();
        next.events = plan(&*log, &Topic::Events, since.map(|it| &it.events[..]), &mut ranges)?;
        if self.gateway.consumers.is_some() {
            let since = since.map(|it| &it.consumers[..]);
            next.consumers = plan(&*log, &Topic::Consumers, since, &mut ranges)?;
        }
        self.read_ranges(&*log, &ranges, |writer, Entry { partition, offset, record }| {
            match partition.topic {
                Topic::Events => writer.write_event(offset, &record),
                _ => writer.write_if_importable(RecordTopic::Consumers, &record),
            }
        })
    }

    pub(super) fn write_if_importable(
        &mut self,
        topic: RecordTopic,
        record: &Record,
    ) -> Result<(), BoxError> {
        let key = str::from_utf8(&record.key).unwrap_or_default();
        match lane_of_record(topic, key, self.gateway.view.lanes()) {
            Some(_) => self.write_record(topic, record),
            None => Ok(()),
        }
    }

    /// Writes an event as a correction of its own offset. The index lists an event under its time and that
    /// offset, so later corrections still apply after an import, and a repeated import adds nothing.
    fn write_event(&mut self, offset: Offset, record: &Record) -> Result<(), BoxError> {
        let Ok(EventRecord { event, correction }) = EventRecord::from_record(record) else {
            return Ok(());
        };
        let correction = correction.unwrap_or(Correction::Replaces(offset));
        let (Correction::Replaces(original) | Correction::Withdraws(original)) = correction;
        let key = format!("{}/{original}", event.time.0).into();
        let record = EventRecord { event, correction: Some(correction) }.to_record();
        self.write_record(RecordTopic::Events, &Record { key, ..record })
    }

    /// Writes the collections, and the keys and hint endpoints or the changes to them.
    pub(super) fn write_control(
        &mut self,
        since: Option<&ResumePoint>,
        mark: &LoadingMark,
        next: &mut ResumePoint,
    ) -> Result<(), BoxError> {
        if let Some(since) = since
            && !self.has_tombstones_since(&Topic::Control, since)?
        {
            return Err(TOO_OLD.into());
        }
        let gateway = Arc::clone(&self.gateway);
        let log = gateway.services.log.read_only();
        let mut ranges = Ranges::new();
        next.control = plan(&*log, &Topic::Control, since.map(|it| &it.control[..]), &mut ranges)?;
        Handle::current().block_on(gateway.control.catch_up())?;
        for record in gateway.control.export_records(since.is_none(), mark)? {
            self.write_record(RecordTopic::Control, &record)?;
        }
        if since.is_none() {
            return Ok(());
        }
        self.read_ranges(&*log, &ranges, |writer, Entry { record, .. }| {
            match is_exported_change(&record) {
                true => writer.write_record(RecordTopic::Control, &record),
                false => Ok(()),
            }
        })
    }
}
