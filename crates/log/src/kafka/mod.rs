//! The log on Kafka, implemented with librdkafka.
//!
//! Every librdkafka call that contacts a broker can block, so none of them is made on tokio's
//! worker threads. The `async` methods use librdkafka's asynchronous calls or `spawn_blocking`.
//! Readers and transactional producers block, and their callers run them on dedicated threads.

mod admin_requests;
mod appender;
mod client;
mod deliveries;
mod group;
mod oauth;
mod properties;
mod read_only;
mod reader;
mod reader_pool;
mod scrub;
mod settings;
mod topic_config;
mod topic_id;
mod topics;
mod transactional;
mod watermark_batcher;
mod watermarks;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use rdkafka::Offset as KafkaOffset;
use scrollgate_protocol::CollectionName;
use scrollgate_runtime::TaskGroup;
use tokio::sync::OnceCell;

use crate::{
    Assignment, ConsumerGroup, Lane, Log, Offset, Partition, ReadOnlyLog, Reader, Record, Result,
    Topic, TopicFault, TransactionalProducer, format, inspect,
};
use appender::Appender;
use client::failed_to;
pub use oauth::{Token, TokenError, TokenSource, register_metrics};
pub use properties::Properties;
pub use read_only::{ExternalTopic, ReadOnlyKafkaLog};
pub use scrub::Scrubber;
pub use settings::Settings;
use topic_config::RequiredHistory;
use topics::TopicAdmin;
use transactional::KafkaTransactionalProducer;
use watermark_batcher::WatermarkBatcher;
use watermarks::OffsetClient;

/// The key of probe records. Readers skip records with this key, except in external topics.
const PROBE_KEY: &[u8] = b"probe";
/// How long [`Log::append_lingering`] waits for more records.
const LINGER: Duration = Duration::from_millis(15);

/// A [`Log`] whose topics are in a Kafka cluster.
pub struct KafkaLog {
    id: String,
    revision: u64,
    settings: Arc<Settings>,
    appender: Appender,
    /// Created on first use, because only a busy worker needs it.
    lingering_appender: OnceCell<Appender>,
    /// Fetches high watermarks.
    watermarks: Arc<OffsetClient>,
    /// Fetches last stable offsets.
    stable_watermarks: Arc<OffsetClient>,
    watermark_batcher: WatermarkBatcher,
    topics: TopicAdmin,
}

impl KafkaLog {
    /// Connects to the cluster, checks `settings.lanes` against the log, and creates the missing
    /// topics.
    ///
    /// Feed topics are set up separately for each collection, by [`Log::ensure_history`].
    pub async fn connect(settings: Settings) -> Result<Self> {
        let read_only = ReadOnlyKafkaLog::new(settings)?;
        let ReadOnlyKafkaLog { settings, watermarks, stable_watermarks, lanes } = read_only.clone();
        let (cluster, revision, stored_lanes) = blocking(move || {
            let cluster = read_only.watermarks.cluster_id()?;
            let partitions = read_only.commit_partitions()?.unwrap_or(0);
            let revision = scrub::journal::revision(&read_only)?;
            Ok((cluster, revision, inspect::stored_lanes(&read_only, partitions, lanes)?))
        })
        .await?;
        let topics = TopicAdmin::new(&settings, &watermarks)?;
        topics.ensure_fixed(stored_lanes).await?;
        let appender = Appender::new(&settings)?;
        let id = format!("{cluster}/{}", settings.prefix);

        let watermark_batcher = WatermarkBatcher::start(Arc::clone(&watermarks));
        Ok(Self {
            id,
            revision,
            settings,
            appender,
            lingering_appender: OnceCell::new(),
            watermarks,
            stable_watermarks,
            watermark_batcher,
            topics,
        })
    }

    /// Takes over the transactional id `<prefix>.<name>`.
    fn transactional_producer(
        &self,
        name: &str,
        lane: Lane,
    ) -> Result<Box<dyn TransactionalProducer>> {
        let Self { settings, stable_watermarks, .. } = self;
        Ok(Box::new(KafkaTransactionalProducer::take_over(
            settings,
            stable_watermarks,
            name,
            lane,
        )?))
    }
}

/// Creates a record that carries no data, and that readers skip.
fn probe_record() -> Record {
    format::json_record(PROBE_KEY, &serde_json::Map::new())
}

/// Runs a blocking librdkafka call on tokio's pool of blocking threads.
async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call).await.map_err(failed_to("call Kafka"))?
}

/// Fetches the offset at one end of each partition. `KafkaOffset::End` is the high watermark or the last
/// stable offset, depending on the isolation level of `offset_client`.
async fn fetch_offsets(
    offset_client: &Arc<OffsetClient>,
    partitions: &[Partition],
    boundary: KafkaOffset,
) -> Result<Vec<Result<Offset>>> {
    let offset_client = Arc::clone(offset_client);
    let partitions = partitions.to_vec();
    blocking(move || offset_client.fetch(&partitions, boundary)).await
}

#[async_trait]
impl Log for KafkaLog {
    fn id(&self) -> &str {
        &self.id
    }

    fn revision(&self) -> u64 {
        self.revision
    }

    fn lanes(&self) -> Lane {
        self.settings.lanes
    }

    async fn append(&self, partition: &Partition, record: Record) -> Result<Offset> {
        self.appender.append(partition, record).await
    }

    async fn append_lingering(&self, partition: &Partition, record: Record) -> Result<Offset> {
        let create = || std::future::ready(Appender::lingering(&self.settings, LINGER));
        self.lingering_appender.get_or_try_init(create).await?.append(partition, record).await
    }

    fn can_leave_transactions_hanging(&self) -> bool {
        true
    }

    async fn high_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        fetch_offsets(&self.watermarks, partitions, KafkaOffset::End).await
    }

    async fn high_watermark(&self, partition: &Partition) -> Result<(Offset, Instant)> {
        match self.watermark_batcher.high_watermark(partition).await {
            Some(watermark) => Ok(watermark),
            None => crate::unbatched_high_watermark(self, partition).await,
        }
    }

    async fn last_stable_offsets(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        fetch_offsets(&self.stable_watermarks, partitions, KafkaOffset::End).await
    }

    async fn low_watermarks(&self, partitions: &[Partition]) -> Result<Vec<Result<Offset>>> {
        fetch_offsets(&self.watermarks, partitions, KafkaOffset::Beginning).await
    }

    async fn check_topics(&self, collections: &[CollectionName]) -> Result<Vec<TopicFault>> {
        let feeds = collections.iter().cloned().map(Topic::Feed);
        let required = Topic::FIXED.into_iter().chain([Topic::Events]).chain(feeds);
        let mut faults = self.topics.check(required).await?;
        faults.extend(self.topics.check_optional().await);
        Ok(faults)
    }

    fn topic_name(&self, topic: &Topic) -> String {
        self.settings.topic_name(topic)
    }

    async fn probe(&self, partition: &Partition) -> Result<Offset> {
        self.append(partition, probe_record()).await
    }

    async fn ensure_topic(&self, topic: &Topic) -> Result<()> {
        self.topics.ensure_optional(topic).await
    }

    async fn ensure_history(&self, collection: &CollectionName, history: Duration) -> Result<()> {
        self.topics
            .ensure(&Topic::Feed(collection.clone()), Some(RequiredHistory::AtLeast(history)))
            .await
    }

    async fn set_history(&self, collection: &CollectionName, history: Duration) -> Result<()> {
        self.topics
            .ensure(&Topic::Feed(collection.clone()), Some(RequiredHistory::Exactly(history)))
            .await
    }

    async fn tombstone_lifetime(&self, topic: &Topic, _history: Duration) -> Result<Duration> {
        self.topics.tombstone_lifetime(topic).await
    }

    async fn retain_events(&self, retention: Option<Duration>) -> Result<()> {
        let default = RequiredHistory::AtLeast(crate::DEFAULT_EVENT_RETENTION);
        let history = retention.map_or(default, RequiredHistory::Exactly);
        self.topics.ensure(&Topic::Events, Some(history)).await
    }

    async fn trim_inbox(&self, lane: Lane, offset: Offset) -> Result<()> {
        self.topics.trim(&Topic::Inbox.partition(lane), offset).await
    }

    fn reader(&self) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader_pool::ReaderPool::new(&self.settings, &self.watermarks)?))
    }

    fn read_only(&self) -> Box<dyn ReadOnlyLog> {
        Box::new(ReadOnlyKafkaLog {
            settings: Arc::clone(&self.settings),
            watermarks: Arc::clone(&self.watermarks),
            stable_watermarks: Arc::clone(&self.stable_watermarks),
            lanes: self.lanes(),
        })
    }

    fn take_over_lane(&self, lane: Lane) -> Result<Box<dyn TransactionalProducer>> {
        self.transactional_producer(&format!("lane.{lane}"), lane)
    }

    fn take_over_source(&self, name: &str) -> Result<Box<dyn TransactionalProducer>> {
        self.transactional_producer(&format!("source.{name}"), 0)
    }

    fn join_group(&self, group: ConsumerGroup, tasks: &TaskGroup) -> Result<Assignment> {
        group::join(&self.settings, group, tasks)
    }

    async fn count_members(&self, group: ConsumerGroup) -> Result<usize> {
        let id = self.settings.group_id(&group::name_and_topic(group).0);
        let count = self.topics.request(&id, admin_requests::count_group_members).await?;
        count.map_err(failed_to("describe the consumer group"))
    }
}
