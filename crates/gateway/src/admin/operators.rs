//! The admin routes that say who the caller is, and list what operators have done.

use std::sync::Arc;

use axum::{Json, extract::State, response::IntoResponse};
use scrollgate_log::{
    Entry,
    format::{Correction, EventRecord},
};
use scrollgate_web::{NoParameters, Problem, Query, TokenRole};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Gateway,
    access::Admin,
    time_index::{IndexUpdate, TimeListParameters},
};

/// The operator whose token a request has.
#[derive(Serialize, ToSchema)]
#[schema(as = Operator)]
pub struct OperatorInfo {
    /// The name under which the operator's actions are recorded.
    name: String,
    /// `admin` or `support`.
    #[schema(value_type = String)]
    role: TokenRole,
}

/// Show who you are
#[utoipa::path(
    get, path = "/admin/whoami", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = OperatorInfo, description = "The token's operator and role.")),
)]
pub async fn whoami(Admin(operator): Admin, _: Query<NoParameters>) -> Json<OperatorInfo> {
    Json(OperatorInfo { name: operator.name.to_string(), role: operator.role })
}

/// One action of an operator, or of a tenant in the portal.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Event)]
struct EventInfo {
    #[schema(format = DateTime)]
    time: String,
    /// The operator's name, or `portal:` followed by the id of a portal token.
    actor: String,
    /// What was done, such as `key.create`.
    action: String,
    /// The tenant, or `null` if the action does not concern exactly one.
    tenant: Option<String>,
    /// The name or id of what was acted on, if the action and the tenant do not say it all.
    target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Events)]
struct EventList {
    events: Vec<EventInfo>,
}

/// List the events
///
/// The list includes the event of every request that was answered before this one arrived.
#[utoipa::path(
    get, path = "/admin/events", tag = "admin", security(("admin_token" = [])),
    params(TimeListParameters),
    responses((
        status = 200, body = EventList,
        description = "The events, newest first. If there are more, the `Link` header points to the \
                       next page.",
    )),
)]
pub async fn list_events(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(parameters): Query<TimeListParameters>,
) -> Result<impl IntoResponse, Problem> {
    gateway.services.events.check_topic()?;
    let (link, events) = gateway.events.page(parameters).await?;
    Ok((link, Json(EventList { events })))
}

/// Decodes a record of the events topic for the index.
pub fn index_event(entry: &Entry) -> Option<IndexUpdate> {
    let EventRecord { event, correction } = entry.decode_or_skip(EventRecord::from_record)?;
    let json = serde_json::to_vec(&event).expect("an event has only string keys").into();
    let (offset, json) = match correction {
        None => (entry.offset, Some(json)),
        Some(Correction::Replaces(offset)) => (offset, Some(json)),
        Some(Correction::Withdraws(offset)) => (offset, None),
    };
    Some(IndexUpdate { time: event.time, offset, tenant: event.tenant, json })
}
