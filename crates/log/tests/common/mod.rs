#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_log::{
    Background, Log, Offset, Partition, Record, Topic,
    embedded::EmbeddedLog,
    format::json_record,
    kafka::{KafkaLog, Settings},
};
use tempfile::TempDir;

/// A new log with two lanes and the collection `users`.
pub struct Subject {
    pub log: Arc<dyn Log>,
    pub background: Background,
    _directory: TempDir,
}

impl Subject {
    pub async fn embedded() -> Self {
        let (background, directory) = (Background::start(), TempDir::new().unwrap());
        let log = EmbeddedLog::open(directory.path(), 2, &background).unwrap();
        Self::around(Arc::new(log), background, directory).await
    }

    pub async fn kafka() -> Self {
        let log = KafkaLog::connect(kafka_settings()).await.unwrap();
        Self::around(Arc::new(log), Background::start(), TempDir::new().unwrap()).await
    }

    async fn around(log: Arc<dyn Log>, background: Background, directory: TempDir) -> Self {
        log.keep_history(&"users".parse().unwrap(), Duration::from_hours(1)).await.unwrap();
        Self { log, background, _directory: directory }
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.background.stop();
    }
}

pub fn kafka_settings() -> Settings {
    let brokers = std::env::var("TEST_KAFKA").expect("TEST_KAFKA names a broker; use tests/run");
    Settings {
        brokers,
        prefix: format!("test-{:x}", rand::random::<u64>()),
        lanes: 2,
        ..Settings::default()
    }
}

pub fn users() -> Topic {
    Topic::Feed("users".parse().unwrap())
}

pub fn record(value: &str) -> Record {
    json_record(format!("key {}", value.len()), &value)
}

pub async fn read_to_end(log: &Arc<dyn Log>, partition: &Partition, from: Offset) -> Vec<Record> {
    let end = log.ends(std::slice::from_ref(partition)).await.unwrap().remove(0).unwrap();
    let mut reader = log.reader().unwrap();
    reader.assign(partition, from).unwrap();
    let (mut records, started) = (Vec::new(), Instant::now());
    while reader.read_to(partition) < end {
        assert!(started.elapsed() < Duration::from_secs(60), "{partition} was not read to {end}");
        let polled = tokio::task::block_in_place(|| reader.poll(Duration::from_millis(100), 1000));
        records.extend(polled.unwrap().entries.into_iter().map(|entry| entry.record));
    }
    records
}
