//! A table whose changes go to a Kafka topic, which a `changes` or a `debezium` source reads.

use std::collections::VecDeque;

use futures_util::FutureExt;
use rand::rngs::StdRng;
use rdkafka::{
    ClientConfig,
    producer::{DeliveryFuture, FutureProducer, FutureRecord},
};
use scrollgate_harness::Kafka;
use serde_json::json;

use super::{
    Upstream,
    table::{Ownership, RowChange, Rows, Table},
};
use crate::deployment::Deployment;

#[derive(Clone, Copy)]
pub enum RecordFormat {
    /// The format of `POST /ingest`. The changes have no versions, so nothing hides a replay.
    Changes,
    /// Debezium's envelope, without a schema.
    Debezium,
}

pub struct TopicTable {
    table: Table,
    format: RecordFormat,
    topic: String,
    producer_config: ClientConfig,
    producer: Option<FutureProducer>,
    deliveries: VecDeque<DeliveryFuture>,
}

impl TopicTable {
    /// Creates the topic, and returns the table with the configuration of its source.
    pub fn create(kafka: &Kafka, collection: &str, format: RecordFormat) -> (Self, String) {
        let name = format!("input-{collection}");
        kafka.create(&name, 2, &[]);
        let topic = kafka.name(&name);
        let (settings, ownership) = match format {
            RecordFormat::Changes => ("kind = 'changes'", Ownership::ById),
            RecordFormat::Debezium => {
                ("kind = 'debezium'\ntenant = '/tenant'", Ownership::Changing)
            }
        };
        let config = format!(
            "[collections.{collection}]\n[sources.{collection}]\n{settings}\n\
             topic = '{topic}'\ncollection = '{collection}'\n"
        );
        // The producer retries through any outage, and neither repeats nor reorders a record.
        let mut producer_config = kafka.client();
        producer_config.set("enable.idempotence", "true").set("message.timeout.ms", "0");
        producer_config.set("request.timeout.ms", "5000").set("socket.timeout.ms", "5000");
        producer_config.set("reconnect.backoff.max.ms", "1000");
        let (table, deliveries) = (Table::new(ownership), VecDeque::new());
        (Self { table, format, topic, producer_config, producer: None, deliveries }, config)
    }
}

fn record_value(format: RecordFormat, change: &RowChange) -> String {
    let RowChange { id, tenant, before, after, .. } = change;
    let envelope = |op: &str| json!({ "op": op, "before": before, "after": after });
    let value = match (format, before, after) {
        (RecordFormat::Changes, _, Some(row)) => json!({ "tenant": tenant, "object": row }),
        (RecordFormat::Changes, _, None) => {
            json!({ "tenant": tenant, "operation": "delete", "object_id": id })
        }
        (RecordFormat::Debezium, None, _) => envelope("c"),
        (RecordFormat::Debezium, _, Some(_)) => envelope("u"),
        (RecordFormat::Debezium, _, None) => envelope("d"),
    };
    value.to_string()
}

impl Upstream for TopicTable {
    fn change(&mut self, random: &mut StdRng) -> usize {
        let producer = self.producer.get_or_insert_with(|| self.producer_config.create().unwrap());
        let changes = self.table.change(10, random);
        for change in &changes {
            let key = json!({ "id": change.id }).to_string();
            let value = record_value(self.format, change);
            let record = FutureRecord::to(&self.topic).key(&key).payload(&value);
            let delivery = producer.send_result(record).map_err(|(error, _)| error);
            self.deliveries.push_back(delivery.unwrap());
        }
        changes.len()
    }

    fn deliver(&mut self, _: &Deployment) -> Result<bool, String> {
        while let Some(result) = self.deliveries.front_mut().and_then(|next| next.now_or_never()) {
            self.deliveries.pop_front();
            if let Err((error, _)) = result.unwrap() {
                return Err(format!("sources: the campaign could not write to its topic: {error}"));
            }
        }
        Ok(self.deliveries.is_empty())
    }

    fn rows(&self) -> Option<Rows> {
        Some(self.table.rows.clone())
    }

    fn disconnect(&mut self) {
        self.producer = None;
    }
}
