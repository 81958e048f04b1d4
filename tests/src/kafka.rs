//! One deployment's share of the test broker, and what an operator could do to its topics.

use std::{collections::BTreeMap, env, process::Command, time::Duration};

use futures_executor::block_on;
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{
        AdminClient, AdminOptions, AlterConfig, ConfigSource, NewTopic, ResourceSpecifier,
        TopicReplication,
    },
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
    message::{BorrowedMessage, Header, Headers, OwnedHeaders},
    metadata::Metadata,
    producer::{BaseProducer, BaseRecord, Producer},
};

use crate::{Node, PATIENCE, wait_until};

/// Topics are named without the prefix.
pub struct Kafka {
    pub brokers: String,
    pub prefix: String,
    admin: AdminClient<DefaultClientContext>,
}

#[derive(Default)]
pub struct RawRecord {
    pub partition: i32,
    pub key: String,
    pub value: Option<String>,
    pub headers: Vec<(String, Vec<u8>)>,
}

impl RawRecord {
    fn of(message: &BorrowedMessage) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into();
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Self {
            partition: message.partition(),
            key: text(message.key().unwrap_or_default()),
            value: message.payload().map(text),
            headers: headers.map(|it| (it.key.into(), it.value.unwrap().into())).collect(),
        }
    }
}

impl Kafka {
    /// A prefix of its own on the broker that `tests/run` started.
    pub fn shared() -> Self {
        Self::at(env::var("TEST_KAFKA").expect("TEST_KAFKA names a broker; use tests/run"))
    }

    pub fn at(brokers: String) -> Self {
        let admin = ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
        Self { brokers, prefix: format!("test-{:x}", rand::random::<u64>()), admin }
    }

    pub fn configure(&self, serve: &mut Command, roles: &str) {
        serve.args(["--kafka", &self.brokers, "--topic-prefix", &self.prefix, "--roles", roles]);
    }

    /// It is ready on return.
    pub fn node(&self, roles: &str) -> Node {
        Node::start(|serve| self.configure(serve, roles)).ready()
    }

    pub fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    pub fn name(&self, topic: &str) -> String {
        format!("{}.{topic}", self.prefix)
    }

    /// 0 if the topic does not exist.
    pub fn partitions(&self, topic: &str) -> i32 {
        let metadata = self.admin.inner().fetch_metadata(None, PATIENCE).unwrap();
        let found = metadata.topics().iter().find(|found| found.name() == self.name(topic));
        found.map_or(0, |topic| topic.partitions().len() as i32)
    }

    /// A client that has met a frozen broker keeps asking it, so this takes a new one.
    fn glance(&self, topic: Option<&str>) -> Option<Metadata> {
        let asker: BaseProducer = self.client().create().unwrap();
        asker.client().fetch_metadata(topic, Duration::from_millis(500)).ok()
    }

    /// Takes a topic's whole name. `None` while no broker tells.
    pub fn leader(&self, name: &str, partition: usize) -> Option<u16> {
        let metadata = self.glance(Some(name))?;
        let mut partitions = metadata.topics().first()?.partitions().iter();
        partitions.find(|it| it.id() == partition as i32)?.leader().try_into().ok()
    }

    /// Whether every replica of every topic is.
    pub fn is_in_sync(&self) -> bool {
        self.glance(None).is_some_and(|metadata| {
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            partitions.all(|it| it.isr().len() == it.replicas().len())
        })
    }

    pub fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let name = self.name(topic);
        let new = NewTopic::new(&name, partitions, TopicReplication::Fixed(-1));
        let new = settings.iter().fold(new, |new, (setting, value)| new.set(setting, value));
        let created = block_on(self.admin.create_topics([&new], &AdminOptions::new()));
        created.unwrap().remove(0).unwrap();
        wait_until("a new topic", || self.partitions(topic) == partitions);
    }

    pub fn delete(&self, topic: &str) {
        let deleted =
            block_on(self.admin.delete_topics(&[&self.name(topic)], &AdminOptions::new()));
        deleted.unwrap().remove(0).unwrap();
    }

    /// Does to all of its records what retention would.
    pub fn expire(&self, topic: &str) {
        let mut ends = rdkafka::TopicPartitionList::new();
        ends.add_partition_range(&self.name(topic), 0, self.partitions(topic) - 1);
        ends.set_all_offsets(rdkafka::Offset::End).unwrap();
        let starts = block_on(self.admin.delete_records(&ends, &AdminOptions::new())).unwrap();
        starts.elements().iter().for_each(|start| start.error().unwrap());
    }

    /// Those that were set on the topic itself.
    pub fn settings(&self, topic: &str) -> BTreeMap<String, String> {
        let name = self.name(topic);
        let topics = [ResourceSpecifier::Topic(&name)];
        let described = block_on(self.admin.describe_configs(&topics, &AdminOptions::new()));
        let entries = described.unwrap().remove(0).unwrap().entries.into_iter();
        let own = entries.filter(|entry| entry.source == ConfigSource::DynamicTopic);
        own.map(|entry| (entry.name, entry.value.unwrap())).collect()
    }

    /// Has the cleaner compact the topic soon after each write. Its `history` must be short too.
    pub fn compact_eagerly(&self, topic: &str, more: &[(&str, &str)]) {
        let (name, kept) = (self.name(topic), self.settings(topic));
        let alter = AlterConfig::new(ResourceSpecifier::Topic(&name));
        let alter = kept.iter().fold(alter, |alter, (setting, value)| alter.set(setting, value));
        let alter = alter.set("segment.ms", "100").set("min.cleanable.dirty.ratio", "0");
        let alter = more.iter().fold(alter, |alter, (setting, value)| alter.set(setting, value));
        block_on(self.admin.alter_configs([&alter], &AdminOptions::new())).unwrap();
        wait_until("the new settings", || self.settings(topic).contains_key("segment.ms"));
    }

    /// Writes as another program would.
    pub fn produce(&self, topic: &str, RawRecord { partition, key, value, headers }: &RawRecord) {
        let (name, producer): (_, BaseProducer) =
            (self.name(topic), self.client().create().unwrap());
        let headers = headers.iter().map(|(key, value)| Header { key, value: Some(value) });
        let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
        let mut record = BaseRecord::to(&name).partition(*partition).key(key).headers(headers);
        record.payload = value.as_ref();
        producer.send(record).unwrap();
        producer.flush(PATIENCE).unwrap();
    }

    /// The committed records, as a plain consumer sees them.
    pub fn records(&self, topic: &str) -> Vec<RawRecord> {
        let mut config = self.client();
        config.set("group.id", self.name("test")).set("enable.partition.eof", "true");
        let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
        let (mut all, mut unfinished) = (TopicPartitionList::new(), Vec::new());
        for partition in 0..self.partitions(topic) {
            all.add_partition_offset(&self.name(topic), partition, Offset::Beginning).unwrap();
            unfinished.push(partition);
        }
        consumer.assign(&all).unwrap();
        let mut records = Vec::new();
        wait_until("the topic's end", || {
            while let Some(polled) = consumer.poll(Duration::ZERO) {
                match polled {
                    Err(KafkaError::PartitionEOF(done)) => unfinished.retain(|&left| left != done),
                    polled => records.push(RawRecord::of(&polled.unwrap())),
                }
            }
            unfinished.is_empty()
        });
        records
    }
}
