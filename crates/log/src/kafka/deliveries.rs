//! Collects a producer's delivery reports, and lets the producer's thread sleep until there are some.

use std::{ffi::c_void, time::Duration};

use parking_lot::{Condvar, Mutex};
use rdkafka::{
    ClientContext, Message, bindings,
    config::RDKafkaLogLevel,
    error::KafkaError,
    producer::{BaseProducer, DeliveryResult, Producer, ProducerContext},
    types::RDKafka,
};

use super::client::LoggingContext;

/// The longest wait for a notification. There is none for an event that is queued behind another.
const MAX_WAIT: Duration = Duration::from_millis(10);

/// A record's index in its transaction, and its offset or error.
pub type Report = (usize, Result<i64, KafkaError>);

#[derive(Default)]
pub struct DeliveryContext {
    reports: Mutex<Vec<Report>>,
    /// Whether the producer's event queue has stopped being empty since the last wait.
    has_events: Mutex<bool>,
    events_arrived: Condvar,
    context: LoggingContext,
}

impl ClientContext for DeliveryContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ProducerContext for DeliveryContext {
    type DeliveryOpaque = usize;

    fn delivery(&self, delivery: &DeliveryResult<'_>, index: usize) {
        let offset = delivery.as_ref().map(Message::offset).map_err(|(error, _)| error.clone());
        self.reports.lock().push((index, offset));
    }
}

/// Makes librdkafka notify [`next_reports`] whenever the producer's event queue stops being empty.
#[expect(unsafe_code, reason = "rdkafka offers this callback only for consumers")]
pub fn enable_notifications(producer: &BaseProducer<DeliveryContext>) {
    unsafe extern "C" fn notify(_: *mut RDKafka, context: *mut c_void) {
        // SAFETY: the pointer is the one that is registered below.
        let context = unsafe { &*context.cast::<DeliveryContext>() };
        *context.has_events.lock() = true;
        context.events_arrived.notify_one();
    }
    let context: &DeliveryContext = producer.context();
    // SAFETY: the context is in an `Arc` that the client drops only after librdkafka has shut down.
    // Destroying the queue's handle leaves the queue and its callback in place.
    unsafe {
        let queue = bindings::rd_kafka_queue_get_main(producer.client().native_ptr());
        let context = std::ptr::from_ref(context).cast_mut().cast();
        bindings::rd_kafka_queue_cb_event_enable(queue, Some(notify), context);
        bindings::rd_kafka_queue_destroy(queue);
    }
}

/// Returns the next delivery reports. If there are none, waits briefly for an event and returns nothing.
pub fn next_reports(producer: &BaseProducer<DeliveryContext>) -> Vec<Report> {
    // With a non-zero timeout, `poll` would wait for all of it, even after the last report.
    producer.poll(Duration::ZERO);
    let context: &DeliveryContext = producer.context();
    let reports = std::mem::take(&mut *context.reports.lock());
    if reports.is_empty() {
        let mut has_events = context.has_events.lock();
        if !*has_events {
            context.events_arrived.wait_for(&mut has_events, MAX_WAIT);
        }
        *has_events = false;
    }
    reports
}
