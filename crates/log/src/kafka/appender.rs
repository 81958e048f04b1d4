//! Appends single records outside any transaction.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

use super::{
    client::{self, DropInBackground, LoggingContext, REQUEST_TIMEOUT},
    settings::Settings,
};
use crate::{Error, Offset, Partition, Record, Result};

type AppendProducer = DropInBackground<FutureProducer<LoggingContext>>;

/// The producer that a node's appends and probes share.
pub struct Appender {
    settings: Arc<Settings>,
    linger: Duration,
    producer: RwLock<Arc<AppendProducer>>,
}

fn create_producer(settings: &Settings, linger: Duration) -> Result<Arc<AppendProducer>> {
    let mut config = settings.producer_config();
    config.set("linger.ms", linger.as_millis().to_string());
    // A write request waits 10 s for its outcome. This timeout is shorter, so that the append
    // has either succeeded or failed by the time the response is sent.
    settings.create_client(config.set("message.timeout.ms", "8000")).map(Arc::new)
}

impl Appender {
    pub fn new(settings: &Arc<Settings>) -> Result<Self> {
        Self::lingering(settings, Duration::ZERO)
    }

    /// Creates an appender whose records wait up to `linger` for others of the same partition.
    pub fn lingering(settings: &Arc<Settings>, linger: Duration) -> Result<Self> {
        let producer = create_producer(settings, linger)?.into();
        Ok(Self { settings: Arc::clone(settings), linger, producer })
    }

    pub async fn append(&self, partition: &Partition, record: Record) -> Result<Offset> {
        let topic = self.settings.topic_name(&partition.topic);
        let mut message = FutureRecord::to(&topic)
            .partition(partition.lane.cast_signed())
            .key(&record.key[..])
            .headers(client::headers(&record));
        message.payload = record.value.as_deref();
        let producer = Arc::clone(&self.producer.read());
        match producer.send(message, REQUEST_TIMEOUT).await {
            Ok(delivery) => client::delivered_offset(delivery.offset),
            Err((error, _)) => {
                self.replace_failed_producer()?;
                Err(Error::unavailable("write to Kafka", error))
            }
        }
    }

    /// An idempotent producer fails for good if the broker has lost records that it acknowledged, as
    /// after a restore or an unclean leader election.
    fn replace_failed_producer(&self) -> Result<()> {
        let mut producer = self.producer.write();
        if let Some((_, reason)) = producer.client().fatal_error() {
            tracing::warn!("replacing a Kafka producer that has failed: {reason}");
            *producer = create_producer(&self.settings, self.linger)?;
        }
        Ok(())
    }
}
