//! Helpers that all librdkafka clients share: logging, error conversion and non-blocking drops.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    admin::AdminClient,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    message::{Header, OwnedHeaders},
    producer::{BaseProducer, FutureProducer, Producer, ProducerContext},
    types::RDKafka,
};
use scrollgate_protocol::limits::MIB;
use scrollgate_runtime::BoxError;

use super::oauth::{Registration, TokenRefresher};
use crate::{Error, Offset, Record, Result};

/// The name of the Kafka header that holds [`Record::header`].
pub const HEADER: &str = "scrollgate";
/// The size limit for a record, in both clients and topics. It is enough for the largest inbox
/// batch, and for the largest object after escaping.
pub const MAX_RECORD_BYTES: usize = 8 * MIB;
/// The timeout for metadata and offset requests, and for space in the producer's queue.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns a function for `map_err` that wraps its argument in an [`Error::Unavailable`].
pub fn failed_to<E: Into<BoxError>>(action: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::unavailable(action, cause)
}

/// Creates the error for an operation that Kafka's ACLs deny.
pub fn not_allowed(operation: &str, resource: &str) -> Error {
    Error::Misconfigured(format!(
        "this Kafka user may not {operation} {resource}; grant the ACLs in docs/kafka.md"
    ))
}

/// Returns the Kafka headers to send with `record`.
pub fn headers(record: &Record) -> OwnedHeaders {
    OwnedHeaders::new_with_capacity(1)
        .insert(Header { key: HEADER, value: Some(&record.header[..]) })
}

/// Converts the offset in a delivery report. Fails if the offset is negative, which can happen when
/// Kafka recognises a write as a retry and acknowledges it without an offset.
pub fn delivered_offset(offset: i64) -> Result<Offset> {
    Offset::try_from(offset).map_err(failed_to("determine a record's offset"))
}

/// Logs librdkafka's messages, and keeps its most recent errors.
///
/// When a connection fails, the call that needed it returns only a generic transport error. The
/// real cause, such as a wrong password, is reported only to this context.
#[derive(Default)]
pub struct LoggingContext {
    last_error: Mutex<Option<String>>,
    /// The most recent authentication or TLS error.
    auth_error: Mutex<Option<String>>,
}

impl LoggingContext {
    /// Returns and clears the text of the most recent error.
    pub fn take_last_error(&self) -> Option<String> {
        self.last_error.lock().take()
    }

    /// Returns and clears the text of the most recent authentication or TLS error.
    pub fn take_auth_error(&self) -> Option<String> {
        self.auth_error.lock().take()
    }
}

impl ClientContext for LoggingContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, "{reason}");
        // Remove the suffix that says how long the connection was in one of librdkafka's states.
        let short_reason = || Some(reason.split(" (after ").next().unwrap_or(reason).to_owned());
        match error.rdkafka_error_code() {
            // This error has no detail, and would replace the one that names the cause.
            Some(RDKafkaErrorCode::AllBrokersDown) => return,
            Some(RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL) => {
                *self.auth_error.lock() = short_reason();
            }
            _ => {}
        }
        *self.last_error.lock() = short_reason();
    }
}

impl ConsumerContext for LoggingContext {}

/// Any of rdkafka's kinds of client.
pub trait KafkaClient: Send + 'static {
    /// Returns librdkafka's handle, which is valid until the client is dropped.
    fn native(&self) -> *mut RDKafka;
}

impl<C: ConsumerContext + 'static> KafkaClient for BaseConsumer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ProducerContext + 'static> KafkaClient for BaseProducer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ClientContext + 'static> KafkaClient for FutureProducer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ClientContext + 'static> KafkaClient for AdminClient<C> {
    fn native(&self) -> *mut RDKafka {
        self.inner().native_ptr()
    }
}

/// Wraps a client so that it is dropped on a new thread, because dropping a librdkafka client can
/// block indefinitely.
///
/// The client's registration for tokens comes first in the tuple, so that it is dropped first.
pub struct DropInBackground<T: Send + 'static>(Option<(Option<Registration>, T)>);

impl<T: KafkaClient> DropInBackground<T> {
    /// Wraps `client`. If there is a `refresher`, it supplies the client with tokens.
    #[expect(unsafe_code, reason = "rdkafka has no shared handle to a client")]
    pub fn new(client: T, refresher: Option<&Arc<TokenRefresher>>) -> Self {
        // SAFETY: the registration is always dropped before the client.
        let registration =
            refresher.map(|refresher| unsafe { refresher.register(client.native()) });
        Self(Some((registration, client)))
    }

    /// Drops the client on this thread, and so waits until it has shut down.
    pub fn close(mut self) {
        self.0 = None;
    }
}

impl<T: Send> Deref for DropInBackground<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.as_ref().expect("only dropping takes the client").1
    }
}

impl<T: Send> DerefMut for DropInBackground<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.as_mut().expect("only dropping takes the client").1
    }
}

impl<T: Send> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        if let Some(client) = self.0.take() {
            thread::spawn(move || drop(client));
        }
    }
}
