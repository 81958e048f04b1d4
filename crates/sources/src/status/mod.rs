//! The status of each part of a source.
//!
//! A part's owner publishes the status in its metrics and in the state topic (see [`reporter`]).
//! Gateways read it from that topic to serve `GET /admin/sources` (see [`route`]).

mod postgres;
mod reporter;
mod route;

use std::collections::BTreeMap;

use scrollgate_protocol::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use postgres::{PostgresStatus, SnapshotStatus, WaitReason};
pub use reporter::StatusReporter;
pub use route::{SourceStatuses, admin_routes};

/// A [`SourceStatus`] is stored in the state topic as JSON, under the key `source-status/NAME/PART`.
/// The key and the value are a stored format.
const STATUS_KEY_PREFIX: &str = "source-status/";

/// An error that needs an operator's decision, such as a malformed record.
///
/// The part is retried as after any other error, but is reported as `stopped` instead of `failing`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NeedsOperator(pub String);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SourceState {
    Running,
    /// An error occurred, and the part is retrying.
    Failing,
    /// The part cannot continue until an operator acts.
    Stopped,
    /// No worker has reported the part's status for 3 minutes.
    Unowned,
}

/// The status of one part of a source.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
struct SourceStatus {
    name: String,
    /// The partition of the source's input topic, or 0 if it has none.
    part: u32,
    state: SourceState,
    /// The collection that a `debezium` source fills. `scrollgate reconcile` uses it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    debezium_collection: Option<String>,
    /// The `fields` setting for each collection that a `changes` source or a shim names, if it has one.
    /// `scrollgate reconcile` uses it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fields: BTreeMap<String, Vec<String>>,
    /// The number of offsets that have not been read yet. For a shim, the number of webhooks whose
    /// objects have not been fetched yet. For a PostgreSQL source, its lag in seconds.
    lag: u64,
    /// The number of changes that a sweep found and no webhook reported, since the part started on
    /// its current worker.
    drift: u64,
    last_error: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    last_error_at: Option<Timestamp>,
    #[schema(value_type = String, format = DateTime)]
    updated_at: Timestamp,
    /// Up to 100 of the feeds whose changes a shim has stopped. It is left out if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    holds: Vec<HoldStatus>,
    /// Only a PostgreSQL source has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    postgres: Option<PostgresStatus>,
}

/// A feed whose changes a shim has stopped, until the cause goes away or an operator confirms them.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HoldStatus {
    pub id: String,
    pub tenant: String,
    pub collection: String,
    pub cause: HoldCause,
    pub detail: String,
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
}

/// Why a shim holds a feed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldCause {
    /// The service no longer knows the feed's objects. Nothing is added, and nothing is deleted.
    UnknownObjects,
    /// The feed would lose more objects than `max_deletes` allows. Nothing more is deleted.
    MassDelete,
}
