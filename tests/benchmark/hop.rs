//! What Kafka costs with nothing on top: the inbox, a transaction over three topics, a reader.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    producer::{BaseProducer, BaseRecord, Producer},
};
use scrollgate_harness::{Kafka, PATIENCE};

use crate::{deployment::object, figures::Delays};

const INBOX: &str = "bare-inbox";
const OUTPUTS: [&str; 3] = ["bare-feed", "bare-receipts", "bare-positions"];

fn consumer(kafka: &Kafka, topic: &str) -> BaseConsumer {
    let mut config = kafka.client();
    config.set("group.id", kafka.name("bare")).set("fetch.wait.max.ms", "100");
    // The report of an automatic commit would end a poll early.
    config.set("enable.auto.commit", "false");
    let consumer: BaseConsumer = config.set("socket.nagle.disable", "true").create().unwrap();
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&kafka.name(topic), 0, Offset::Beginning).unwrap();
    consumer.assign(&list).unwrap();
    consumer
}

fn producer(kafka: &Kafka, setting: (&str, &str)) -> BaseProducer {
    let mut config = kafka.client();
    config.set("linger.ms", "0").set("socket.nagle.disable", "true");
    config.set(setting.0, setting.1).create().unwrap()
}

fn send(kafka: &Kafka, producer: &BaseProducer, topics: &[&str], value: &[u8]) {
    for topic in topics {
        producer.send(BaseRecord::to(&kafka.name(topic)).key("k").payload(value)).unwrap();
    }
    // `flush` would wait in steps of 100 ms.
    while producer.in_flight_count() > 0 {
        thread::sleep(Duration::from_micros(100));
        producer.poll(Duration::ZERO);
    }
}

pub fn measure(kafka: &Kafka) -> Delays {
    [INBOX].iter().chain(&OUTPUTS).for_each(|topic| kafka.create(topic, 1, &[]));
    let (inbox, reader) = (consumer(kafka, INBOX), consumer(kafka, OUTPUTS[0]));
    let intake = producer(kafka, ("enable.idempotence", "true"));
    let writer = producer(kafka, ("transactional.id", &kafka.name("bare")));
    writer.init_transactions(PATIENCE).unwrap();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                if let Some(message) = inbox.poll(Duration::from_millis(100)) {
                    writer.begin_transaction().unwrap();
                    send(kafka, &writer, &OUTPUTS, message.unwrap().payload().unwrap());
                    writer.commit_transaction(PATIENCE).unwrap();
                }
            }
        });
        let delays = Delays::of(|round| {
            let value = object(round);
            let started = Instant::now();
            send(kafka, &intake, &[INBOX], value.as_bytes());
            assert_eq!(reader.poll(PATIENCE).unwrap().unwrap().payload(), Some(value.as_bytes()));
            started.elapsed()
        });
        done.store(true, Relaxed);
        delays
    })
}
