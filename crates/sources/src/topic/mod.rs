//! Sources that read an external Kafka topic, with one part for each of its partitions.
//!
//! This file has the loop of a part, which keeps its `position` and passes each record to the
//! `converter`. A Debezium record then goes through these files:
//!
//! 1. `debezium` and `key` decode its value and its key, with `columns` and `temporal`.
//! 2. `key_shape` checks that the key gives ids of the same form as earlier keys did.
//! 3. `row_locator` finds the feeds that hold the row.
//! 4. `table` turns the result into deletes and an upsert.

mod columns;
mod converter;
pub mod debezium;
mod errors;
mod key;
mod key_shape;
mod position;
mod row_locator;
mod settings;
mod table;
pub mod temporal;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use scrollgate_log::{Topic, kafka::ExternalTopic};
use scrollgate_protocol::limits::MIB;

use crate::{
    Source, SourceName, WorkerResources,
    context::SourceContext,
    runner::Connector,
    status::{NeedsOperator, StatusReporter},
};
use converter::RecordConverter;
use position::Position;
pub use settings::{OnError, TopicFormat, TopicSettings};

const POLL_TIMEOUT: Duration = Duration::from_millis(200);
/// How often to ask Kafka for the partition's end offset, from which the lag is calculated.
const END_OFFSET_INTERVAL: Duration = Duration::from_secs(1);

/// Runs a `changes` or `debezium` source.
pub struct TopicConnector {
    settings: TopicSettings,
    /// Created on first use, so that a failure to create it is reported and retried.
    topic: OnceLock<ExternalTopic>,
    /// The parts that have warned of a removed beginning. A stopped part starts again every second.
    warned_parts: Mutex<BTreeSet<u32>>,
}

impl TopicConnector {
    /// `sources` are all configured sources, including this one.
    pub fn new(settings: &TopicSettings, sources: &BTreeMap<SourceName, Source>) -> Self {
        let writes_rows_to_collection = |source: &&Source| {
            matches!(source, Source::Topic(other) if other.format == TopicFormat::Debezium
                && other.options.collection == settings.options.collection)
        };
        let table_count = sources.values().filter(writes_rows_to_collection).count();
        let mut settings = settings.clone();
        settings.options.shared_ids.get_or_insert(table_count > 1);
        Self { settings, topic: OnceLock::new(), warned_parts: Mutex::default() }
    }

    fn topic(&self) -> Result<&ExternalTopic> {
        if let Some(topic) = self.topic.get() {
            return Ok(topic);
        }
        let topic = ExternalTopic::open(self.settings.kafka.clone(), &self.settings.options.topic)
            .context("cannot create the Kafka client for the source's topic")?;
        Ok(self.topic.get_or_init(|| topic))
    }
}

impl Connector for TopicConnector {
    fn check_collections(&self, resources: &WorkerResources) -> Result<()> {
        let collection = self.settings.options.collection.as_ref();
        collection.map_or(Ok(()), |collection| resources.ensure_collection_exists(collection))
    }

    fn debezium_collection(&self) -> Option<String> {
        let is_debezium = matches!(self.settings.format, TopicFormat::Debezium);
        self.settings.options.collection.as_ref().filter(|_| is_debezium).map(ToString::to_string)
    }

    fn selected_fields(&self) -> BTreeMap<String, Vec<String>> {
        let options = &self.settings.options;
        let collection =
            options.collection.as_ref().filter(|_| self.debezium_collection().is_none());
        collection.map(ToString::to_string).zip(options.fields.names()).into_iter().collect()
    }

    fn part_count(&self) -> Result<u32> {
        Ok(self.topic()?.partitions()?)
    }

    fn run_part(
        &self,
        part: u32,
        context: &mut SourceContext,
        reporter: &mut StatusReporter,
    ) -> Result<()> {
        let topic_name = &self.settings.options.topic;
        let partition = Topic::External(topic_name.clone()).partition(part);
        let topic = self.topic()?;
        let mut end_offset = topic.end(&partition)?;
        let mut end_offset_read_at = Instant::now();
        let mut position = Position::load(topic, topic_name, context)?;
        if position.next_offset == 0
            && let start @ 1.. = topic.start(&partition)?
            && self.warned_parts.lock().insert(part)
        {
            tracing::warn!(
                source = %context.name,
                part,
                "the beginning of {topic_name}, partition {part}, has been removed, so the source \
                 starts at offset {start} and its feeds may be incomplete; send the data again, \
                 for example with a new Debezium snapshot, or reconcile"
            );
        }
        let mut reader = topic.reader()?;
        reader.assign(&partition, position.next_offset)?;

        while !context.needs_takeover() && !context.tasks.is_stopping() {
            self.check_collections(&context.resources)?;
            let polled = reader.poll(POLL_TIMEOUT, MIB)?;
            let is_end_offset_due = end_offset_read_at.elapsed() > END_OFFSET_INTERVAL;
            if is_end_offset_due {
                end_offset = topic.end(&partition)?;
                end_offset_read_at = Instant::now();
            }
            let is_idle = polled.entries.is_empty() && polled.out_of_range.is_empty();
            if (is_end_offset_due || !is_idle) && !position.is_current()? {
                return Ok(());
            }
            let start_offset = position.next_offset;
            if !polled.out_of_range.is_empty() {
                bail!(NeedsOperator(format!(
                    "{topic_name}, partition {part}, no longer has offset {start_offset}, so \
                     changes may be lost; give the source a new name to start at the topic's \
                     beginning, and reconcile"
                )));
            }

            if !is_idle {
                context.catch_up_with_settings()?;
            }
            // If a record cannot be converted, the records before it are still committed, and the
            // error is returned afterwards.
            let mut converter = RecordConverter::new(&self.settings, context)?;
            let conversion = polled.entries.iter().try_for_each(|entry| {
                converter.add(entry).map(|()| position.next_offset = entry.offset + 1)
            });
            let (mut transaction, read_again_from) = converter.finish();
            let next_offset = read_again_from.unwrap_or(position.next_offset);
            let has_advanced = next_offset != start_offset;
            position.next_offset = next_offset;
            position.save(&mut transaction);
            context.commit(transaction)?;
            if read_again_from.is_some() {
                return Ok(());
            }

            // The reader's offset also passes transaction markers and aborted records, so the lag
            // can reach 0. After an error it is beyond records that have not been processed.
            let processed_until =
                if conversion.is_ok() { reader.next_offset(&partition) } else { next_offset };
            reporter.set_lag(end_offset.saturating_sub(processed_until));
            conversion?;
            // A stopped part is retried every second, and its first poll may be empty. Wait for
            // progress or for the end of the partition, or it would appear to be running again.
            if has_advanced || reader.next_offset(&partition) >= end_offset {
                reporter.report_running();
            }
            reporter.publish_if_due();
        }
        Ok(())
    }
}
