//! Requests for partitions' offsets and for the cluster's metadata.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rdkafka::{
    Offset as KafkaOffset,
    consumer::{BaseConsumer, Consumer},
    error::RDKafkaErrorCode,
};
use scrollgate_runtime::BoxError;

use super::{
    client::{DropInBackground, LoggingContext, REQUEST_TIMEOUT, failed_to, not_allowed},
    oauth::TokenError,
    settings::Settings,
};
use crate::{Error, Offset, Partition, Result};

/// The most partitions in one request for offsets. librdkafka's work for a request grows with the square
/// of their number.
const PARTITIONS_PER_REQUEST: usize = 128;

/// Fetches offsets and metadata from Kafka. Its requests block.
///
/// It has a consumer of its own, which reads no records. On a reader's consumer, its requests would
/// queue behind long fetches.
pub struct OffsetClient {
    settings: Arc<Settings>,
    consumer: DropInBackground<BaseConsumer<LoggingContext>>,
}

impl OffsetClient {
    /// Creates a client for which the end of a partition is its high watermark.
    pub fn read_uncommitted(settings: &Arc<Settings>) -> Result<Self> {
        Self::with_isolation(settings, "read_uncommitted")
    }

    /// Creates a client for which the end of a partition is its last stable offset. That offset
    /// passes a transaction only some time after the commit has returned.
    pub fn read_committed(settings: &Arc<Settings>) -> Result<Self> {
        Self::with_isolation(settings, "read_committed")
    }

    fn with_isolation(settings: &Arc<Settings>, level: &str) -> Result<Self> {
        let consumer = settings
            .create_client(settings.consumer_config("reader").set("isolation.level", level))?;
        Ok(Self { settings: Arc::clone(settings), consumer })
    }

    /// Fetches the cluster's id.
    ///
    /// This is the first request that a process makes. It reports a rejected password, token or
    /// certificate as [`Error::Misconfigured`], because a retry would not help.
    pub fn cluster_id(&self) -> Result<String> {
        if let Some(tokens) = self.settings.properties.tokens() {
            tokens.wait_for_first_fetch();
            match tokens.problem() {
                Some(TokenError::Refused(reason)) => {
                    return Err(Error::Misconfigured(format!("cannot sign in to Kafka: {reason}")));
                }
                Some(problem) => return Err(Error::unavailable("get a token for Kafka", problem)),
                None => {}
            }
        }
        self.consumer.client().fetch_cluster_id(REQUEST_TIMEOUT).ok_or_else(|| {
            let fallback = format!("{} does not answer", self.settings.brokers);
            // This also polls the consumer, which delivers any authentication error to the context.
            let error = self.request_error("reach Kafka", fallback);
            match self.consumer.context().take_auth_error() {
                Some(reason) => Error::Misconfigured(format!("cannot sign in to Kafka: {reason}")),
                None => error,
            }
        })
    }

    /// Returns the number of partitions in the topic with this full name, or `None` if the topic
    /// does not exist. The request also refreshes the client's metadata for the topic.
    pub fn partition_count(&self, name: &str) -> Result<Option<usize>> {
        let metadata = self.consumer.fetch_metadata(Some(name), REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| self.request_error("reach Kafka", error))?;
        let Some(topic) = metadata.topics().first() else { return Ok(None) };
        match topic.error().map(RDKafkaErrorCode::from) {
            None => Ok(Some(topic.partitions().len())),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(None),
            Some(RDKafkaErrorCode::TopicAuthorizationFailed) => Err(not_allowed("describe", name)),
            Some(code) => Err(Error::unavailable("look up a topic", format!("{name}: {code}"))),
        }
    }

    /// Returns the id of the topic with this full name, or `None` if the cluster has no topic ids.
    pub fn topic_id(&self, name: &str) -> Result<Option<u128>> {
        super::topic_id::fetch(self.consumer.client(), name)
    }

    /// Fetches the first offset or the end offset of each partition, depending on whether
    /// `boundary` is `Beginning` or `End`.
    ///
    /// If the request fails for any partition, this method refreshes the metadata and retries once.
    /// The result for a partition that does not exist is [`Error::MissingTopic`].
    pub fn fetch(
        &self,
        partitions: &[Partition],
        boundary: KafkaOffset,
    ) -> Result<Vec<Result<Offset>>> {
        self.drain_events();
        if let Ok(offsets) = self.fetch_once(partitions, boundary, REQUEST_TIMEOUT)
            && offsets.iter().all(Result::is_ok)
        {
            return Ok(offsets);
        }
        // Refresh each topic's metadata, or the client would keep sending requests to a dead
        // leader.
        let mut counts = BTreeMap::new();
        for topic in partitions.iter().map(|partition| &partition.topic).collect::<BTreeSet<_>>() {
            counts.insert(
                topic,
                self.partition_count(&self.settings.topic_name(topic))?.unwrap_or(0),
            );
        }
        let exists = |partition: &Partition| (partition.lane as usize) < counts[&partition.topic];
        let present: Vec<_> =
            partitions.iter().filter(|partition| exists(partition)).cloned().collect();
        let mut offsets = self.fetch_once(&present, boundary, REQUEST_TIMEOUT)?.into_iter();
        let result_for = |partition: &Partition| {
            let offset = if exists(partition) { offsets.next() } else { None };
            offset.unwrap_or_else(|| {
                Err(Error::MissingTopic(self.settings.topic_name(&partition.topic)))
            })
        };
        Ok(partitions.iter().map(result_for).collect())
    }

    /// Makes a single attempt at [`Self::fetch`]. `timeout` applies to each request.
    pub fn fetch_once(
        &self,
        partitions: &[Partition],
        boundary: KafkaOffset,
        timeout: Duration,
    ) -> Result<Vec<Result<Offset>>> {
        let mut offsets = Vec::with_capacity(partitions.len());
        for chunk in partitions.chunks(PARTITIONS_PER_REQUEST) {
            offsets.extend(self.request_offsets(chunk, boundary, timeout)?);
        }
        Ok(offsets)
    }

    /// Sends one request to each leader of these partitions.
    fn request_offsets(
        &self,
        partitions: &[Partition],
        boundary: KafkaOffset,
        timeout: Duration,
    ) -> Result<Vec<Result<Offset>>> {
        const ACTION: &str = "ask Kafka for a watermark";
        let list = self
            .settings
            .partition_list(partitions.iter().map(|partition| (partition.clone(), boundary)))?;
        let list = self.consumer.offsets_for_times(list, timeout);
        let list = list.map_err(|error| self.request_error(ACTION, error))?;
        let offsets = list.elements().into_iter().map(|element| {
            element.error().map_err(failed_to(ACTION))?;
            match element.offset() {
                KafkaOffset::Offset(offset) => Ok(offset.cast_unsigned()),
                _ => Err(Error::unavailable(ACTION, "the partition has no leader")),
            }
        });
        Ok(offsets.collect())
    }

    /// Delivers the queued log and error events to the context. librdkafka keeps them until the
    /// consumer is polled.
    fn drain_events(&self) {
        while self.consumer.poll(Duration::ZERO).is_some() {}
    }

    /// Creates the error for a failed request. The cause is the most specific one that is known: the
    /// lack of a token, the last error that librdkafka reported to the context, or `error`.
    fn request_error(&self, action: &'static str, error: impl Into<BoxError>) -> Error {
        while self.consumer.poll(Duration::from_millis(1)).is_some() {}
        let reason = self.consumer.context().take_last_error();
        if let Some(problem) = self.settings.properties.tokens().and_then(|tokens| tokens.problem())
        {
            return Error::unavailable("get a token for Kafka", problem);
        }
        Error::unavailable(action, reason.map_or_else(|| error.into(), Into::into))
    }
}
