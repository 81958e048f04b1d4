//! The settings of a Kafka log, and the client configurations and topic names that follow from
//! them.

use std::collections::BTreeMap;

use rdkafka::{
    ClientConfig, ClientContext, Offset as KafkaOffset, TopicPartitionList,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
};

use super::{
    client::{DropInBackground, KafkaClient, MAX_RECORD_BYTES, failed_to},
    properties::{Properties, client_creation_error},
};
use crate::{Lane, Partition, Result, Topic};

/// How to connect to a Kafka cluster, and how to name and create the log's topics.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The bootstrap servers, as a comma-separated list of `host:port`.
    pub brokers: String,
    /// The prefix of every topic name, consumer group id and transactional id.
    pub prefix: String,
    /// The number of lanes, which must be the number that the log was created with.
    pub lanes: Lane,
    /// The operator's librdkafka properties, which apply to every client.
    pub properties: Properties,
    /// Overrides for the settings of the topics that scrollgate creates. A setting with an empty
    /// value is never sent to Kafka, neither for a new topic nor later.
    pub topic_settings: BTreeMap<String, String>,
}

impl Settings {
    /// Returns the topic's full name in Kafka.
    pub(super) fn topic_name(&self, topic: &Topic) -> String {
        match topic {
            Topic::External(name) => name.clone(),
            _ => format!("{}.{topic}", self.prefix),
        }
    }

    /// Converts partitions and their offsets to librdkafka's list type.
    pub(super) fn partition_list(
        &self,
        offsets: impl IntoIterator<Item = (Partition, KafkaOffset)>,
    ) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (Partition { topic, lane }, offset) in offsets {
            let mut element = list.add_partition(&self.topic_name(&topic), lane.cast_signed());
            element.set_offset(offset).map_err(failed_to("build a partition list"))?;
        }
        Ok(list)
    }

    /// Creates a client from `config`, overridden by the operator's properties.
    pub(super) fn create_client<C, T>(&self, config: &ClientConfig) -> Result<DropInBackground<T>>
    where
        C: ClientContext + Default,
        T: FromClientConfigAndContext<C> + KafkaClient,
    {
        self.create_client_with_context(config, C::default())
    }

    /// Does the same as [`Self::create_client`], with the given context. Every client must be created
    /// here, or it would get no OAUTHBEARER tokens.
    pub(super) fn create_client_with_context<C, T>(
        &self,
        config: &ClientConfig,
        context: C,
    ) -> Result<DropInBackground<T>>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C> + KafkaClient,
    {
        let client = self.properties.apply_to(config).create_with_context(context);
        Ok(DropInBackground::new(client.map_err(client_creation_error)?, self.properties.tokens()))
    }

    /// Returns the configuration that all kinds of client start from.
    pub(super) fn base_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.brokers)
            .set("client.id", "scrollgate")
            .set("message.max.bytes", MAX_RECORD_BYTES.to_string())
            .set("allow.auto.create.topics", "false")
            .set("socket.nagle.disable", "true")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "1000")
            // With the default, a recreated topic would go unnoticed for five minutes.
            .set("topic.metadata.refresh.interval.ms", "5000")
            .set("enable.metrics.push", "false")
            .set_log_level(RDKafkaLogLevel::Warning);
        config
    }

    pub(super) fn producer_config(&self) -> ClientConfig {
        let mut config = self.base_config();
        config
            .set("enable.idempotence", "true")
            .set("acks", "all")
            .set("compression.type", "lz4")
            .set("linger.ms", "0")
            .set("queue.buffering.max.kbytes", "131072");
        config
    }

    /// Returns the id that Kafka knows a consumer group by.
    pub(super) fn group_id(&self, group: &str) -> String {
        format!("{}.{group}", self.prefix)
    }

    /// Returns the configuration for a consumer with the group id `<prefix>.<group>`.
    pub(super) fn consumer_config(&self, group: &str) -> ClientConfig {
        let mut config = self.base_config();
        config
            // librdkafka requires a group id even for a consumer that never joins its group.
            .set("group.id", self.group_id(group))
            .set("enable.auto.commit", "false")
            // This is librdkafka's default. Setting it lets `Properties` raise it to a longer session
            // timeout.
            .set("max.poll.interval.ms", "300000")
            // With the default, a frozen leader would block readers for a minute.
            .set("socket.timeout.ms", "4000");
        config
    }
}
