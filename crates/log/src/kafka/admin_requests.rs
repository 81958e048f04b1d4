//! The admin requests that create a topic, read and change its settings, and describe a consumer
//! group. They block.
//!
//! They call librdkafka directly, because rdkafka's wrappers discard the broker's reason for a
//! refusal, and cannot change one setting without sending all the others again.

#![expect(unsafe_code, reason = "rdkafka's admin calls discard the broker's reason for a refusal")]

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_char, c_int},
    slice,
    time::Duration,
};

use rdkafka::{
    admin::AdminClient,
    bindings::{self as sys, rd_kafka_admin_op_t as Operation},
    error::RDKafkaErrorCode,
    types::{RDKafka, RDKafkaRespErr},
};

use super::client::LoggingContext;

pub const ADMIN_TIMEOUT: Duration = Duration::from_secs(10);

pub type Admin = AdminClient<LoggingContext>;

/// The current values of a topic's settings, by name.
pub type CurrentConfig = BTreeMap<String, String>;

/// A failed request. `reason` is the broker's own text, if it sent any.
#[derive(Debug, thiserror::Error)]
#[error("{reason} ({code:?})")]
pub struct AdminError {
    pub code: RDKafkaErrorCode,
    reason: String,
}

impl AdminError {
    fn invalid(reason: impl Into<String>) -> Self {
        Self { code: RDKafkaErrorCode::InvalidArgument, reason: reason.into() }
    }
}

/// A librdkafka object, and the function that frees it when this is dropped.
struct Owned<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// Takes ownership of an object. Returns `None` for a null pointer.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        (!pointer.is_null()).then(|| Self { pointer, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is owned, and `destroy` is its destructor.
        unsafe { (self.destroy)(self.pointer) }
    }
}

/// Creates a topic. If `replicas` is -1, the brokers' default applies.
pub fn create_topic(
    admin: &Admin,
    name: &str,
    partitions: i32,
    replicas: i32,
    config: &BTreeMap<String, String>,
) -> Result<(), AdminError> {
    let mut message = [0 as c_char; 256];
    // SAFETY: librdkafka copies its arguments. The result is read while its event is alive.
    unsafe {
        let topic = sys::rd_kafka_NewTopic_new(
            c_string(name)?.as_ptr(),
            partitions,
            replicas,
            message.as_mut_ptr(),
            message.len(),
        );
        let topic = Owned::new(topic, sys::rd_kafka_NewTopic_destroy)
            .ok_or_else(|| AdminError::invalid(text(message.as_ptr())))?;
        for (setting, value) in config {
            let (setting, value) = (c_string(setting)?, c_string(value)?);
            let code =
                sys::rd_kafka_NewTopic_set_config(topic.pointer, setting.as_ptr(), value.as_ptr());
            check(code, std::ptr::null())?;
        }
        let operation = Operation::RD_KAFKA_ADMIN_OP_CREATETOPICS;
        let event = send(admin, operation, sys::rd_kafka_CreateTopics, topic.pointer)?;
        let result = only_result(&event, sys::rd_kafka_CreateTopics_result_topics)?;
        check(
            sys::rd_kafka_topic_result_error(result),
            sys::rd_kafka_topic_result_error_string(result),
        )
    }
}

/// Returns all settings of a topic, including those that have the brokers' default.
pub fn describe_config(admin: &Admin, name: &str) -> Result<CurrentConfig, AdminError> {
    let topic = topic_resource(name)?;
    // SAFETY: librdkafka copies its arguments. The result is read while its event is alive.
    unsafe {
        let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS;
        let event = send(admin, operation, sys::rd_kafka_DescribeConfigs, topic.pointer)?;
        let result = only_result(&event, sys::rd_kafka_DescribeConfigs_result_resources)?;
        check_resource(result)?;
        let entries = list(result, sys::rd_kafka_ConfigResource_configs).into_iter();
        let entries = entries.filter_map(|entry| {
            let value = sys::rd_kafka_ConfigEntry_value(entry);
            (!value.is_null()).then(|| (text(sys::rd_kafka_ConfigEntry_name(entry)), text(value)))
        });
        Ok(entries.collect())
    }
}

/// Changes some settings of a topic. The request does not mention the others, because managed
/// services refuse one that names a read-only setting, even with its current value.
pub fn alter_config(
    admin: &Admin,
    name: &str,
    changes: &BTreeMap<&str, String>,
) -> Result<(), AdminError> {
    let topic = topic_resource(name)?;
    // SAFETY: librdkafka copies its arguments. The result is read while its event is alive.
    unsafe {
        for (setting, value) in changes {
            let error = sys::rd_kafka_ConfigResource_add_incremental_config(
                topic.pointer,
                c_string(setting)?.as_ptr(),
                sys::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET,
                c_string(value)?.as_ptr(),
            );
            if let Some(error) = Owned::new(error, sys::rd_kafka_error_destroy) {
                return Err(AdminError::invalid(text(sys::rd_kafka_error_string(error.pointer))));
            }
        }
        let operation = Operation::RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS;
        let event = send(admin, operation, sys::rd_kafka_IncrementalAlterConfigs, topic.pointer)?;
        check_resource(only_result(&event, sys::rd_kafka_IncrementalAlterConfigs_result_resources)?)
    }
}

/// Returns the number of members in a consumer group, which is 0 if the group does not exist.
pub fn count_group_members(admin: &Admin, group: &str) -> Result<usize, AdminError> {
    let group = c_string(group)?;
    // SAFETY: librdkafka copies its arguments. The result is read while its event is alive.
    unsafe {
        let operation = Operation::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS;
        let event = send(admin, operation, sys::rd_kafka_DescribeConsumerGroups, group.as_ptr())?;
        let result = only_result(&event, sys::rd_kafka_DescribeConsumerGroups_result_groups)?;
        let error = sys::rd_kafka_ConsumerGroupDescription_error(result);
        if !error.is_null() {
            check(sys::rd_kafka_error_code(error), sys::rd_kafka_error_string(error))?;
        }
        Ok(sys::rd_kafka_ConsumerGroupDescription_member_count(result))
    }
}

fn topic_resource(name: &str) -> Result<Owned<sys::rd_kafka_ConfigResource_t>, AdminError> {
    let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
    // SAFETY: librdkafka copies the name, and returns a new object or null.
    let resource = unsafe {
        let resource = sys::rd_kafka_ConfigResource_new(kind, c_string(name)?.as_ptr());
        Owned::new(resource, sys::rd_kafka_ConfigResource_destroy)
    };
    resource.ok_or_else(|| AdminError::invalid("the topic's name is empty"))
}

/// The signature of librdkafka's admin requests for a list of `T`.
type Request<T> = unsafe extern "C" fn(
    *mut RDKafka,
    *mut T,
    usize,
    *const sys::rd_kafka_AdminOptions_t,
    *mut sys::rd_kafka_queue_t,
);

/// Sends a request for one item, and waits for the event that holds its result. `operation` must be
/// the one that `request` performs, and `item` must be a valid pointer.
unsafe fn send<T>(
    admin: &Admin,
    operation: Operation,
    request: Request<T>,
    item: T,
) -> Result<Owned<sys::rd_kafka_event_t>, AdminError> {
    let client = admin.inner().native_ptr();
    let timeout = ADMIN_TIMEOUT.as_millis() as c_int;
    let mut message = [0 as c_char; 256];
    let (message, length) = (message.as_mut_ptr(), message.len());
    // SAFETY: `admin` keeps the client alive, and all other objects are owned here.
    unsafe {
        let options = sys::rd_kafka_AdminOptions_new(client, operation);
        let options = Owned::new(options, sys::rd_kafka_AdminOptions_destroy)
            .expect("the operation is a known one");
        sys::rd_kafka_AdminOptions_set_request_timeout(options.pointer, timeout, message, length);
        // This fails harmlessly for the operations that have no timeout on the broker.
        sys::rd_kafka_AdminOptions_set_operation_timeout(options.pointer, timeout, message, length);
        let queue = Owned::new(sys::rd_kafka_queue_new(client), sys::rd_kafka_queue_destroy)
            .expect("librdkafka aborts if it is out of memory");
        request(client, [item].as_mut_ptr(), 1, options.pointer, queue.pointer);
        // librdkafka reports the request's timeout as an event, so this longer one is a safeguard.
        let event = sys::rd_kafka_queue_poll(queue.pointer, 2 * timeout);
        let event = Owned::new(event, sys::rd_kafka_event_destroy).ok_or_else(no_answer)?;
        let code = sys::rd_kafka_event_error(event.pointer);
        check(code, sys::rd_kafka_event_error_string(event.pointer))?;
        Ok(event)
    }
}

/// The signature of librdkafka's functions that return the list of `T` inside a `P`.
type Getter<P, T> = unsafe extern "C" fn(*const P, *mut usize) -> *mut *const T;

/// Returns the items of a list. They are valid for as long as `parent` is.
unsafe fn list<P, T>(parent: *const P, getter: Getter<P, T>) -> Vec<*const T> {
    let mut count = 0;
    // SAFETY: the getter returns an array of `count` pointers, which may be null if it is empty.
    unsafe {
        let items = getter(parent, &raw mut count);
        if count == 0 { Vec::new() } else { slice::from_raw_parts(items, count).to_vec() }
    }
}

/// Returns the result for a request's only item. `getter` must match the request.
unsafe fn only_result<T>(
    event: &Owned<sys::rd_kafka_event_t>,
    getter: Getter<sys::rd_kafka_event_t, T>,
) -> Result<*const T, AdminError> {
    // SAFETY: librdkafka's result types are aliases of its event type.
    unsafe { list(event.pointer.cast_const(), getter) }.pop().ok_or_else(no_answer)
}

unsafe fn check_resource(result: *const sys::rd_kafka_ConfigResource_t) -> Result<(), AdminError> {
    // SAFETY: the caller keeps the result alive.
    unsafe {
        check(
            sys::rd_kafka_ConfigResource_error(result),
            sys::rd_kafka_ConfigResource_error_string(result),
        )
    }
}

/// Converts an error code and its text, which may be null.
unsafe fn check(code: RDKafkaRespErr, reason: *const c_char) -> Result<(), AdminError> {
    match code.into() {
        RDKafkaErrorCode::NoError => Ok(()),
        // SAFETY: the caller keeps the text alive.
        code => Err(AdminError { code, reason: unsafe { text(reason) } }),
    }
}

/// Copies a C string. A null pointer becomes an empty string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller keeps the text alive.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn c_string(text: &str) -> Result<CString, AdminError> {
    CString::new(text).map_err(|_| AdminError::invalid("a topic setting contains a NUL character"))
}

fn no_answer() -> AdminError {
    AdminError { code: RDKafkaErrorCode::OperationTimedOut, reason: "Kafka did not answer".into() }
}
