//! `GET /admin/rejects`, which lists recent rejects from the local [`crate::time_index`].

use std::sync::Arc;

use axum::{Json, extract::State, response::IntoResponse};
use scrollgate_log::{Entry, format::RejectRecord};
use scrollgate_web::{Problem, Query};
use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{
    Gateway,
    access::Admin,
    time_index::{IndexUpdate, TimeListParameters},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Rejects)]
struct RejectList {
    #[schema(value_type = Vec<Reject>)]
    rejects: Vec<Box<RawValue>>,
}

/// A rejected change or command, or a warning. A field is `null` if it does not apply.
#[derive(ToSchema)]
#[expect(dead_code, reason = "the type exists only for the OpenAPI document")]
struct Reject {
    #[schema(format = DateTime)]
    time: String,
    tenant: Option<String>,
    collection: Option<String>,
    object_id: Option<String>,
    operation: Option<String>,
    version: Option<String>,
    /// A stable name for the reason, such as `version_conflict`.
    code: String,
    detail: String,
}

/// List the rejected changes
#[utoipa::path(
    get, path = "/admin/rejects", tag = "admin", security(("admin_token" = [])),
    params(TimeListParameters),
    responses((
        status = 200, body = RejectList,
        description = "The rejects of the last 30 days, newest first. If there are more, the \
                       `Link` header points to the next page.",
    )),
)]
pub async fn list_rejects(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(parameters): Query<TimeListParameters>,
) -> Result<impl IntoResponse, Problem> {
    let (link, rejects) = gateway.rejects.page(parameters).await?;
    Ok((link, Json(RejectList { rejects })))
}

/// Decodes a record of the rejects topic for the index.
pub fn index_reject(entry: &Entry) -> Option<IndexUpdate> {
    let RejectRecord { time, tenant, .. } = entry.decode_or_skip(RejectRecord::from_record)?;
    Some(IndexUpdate { time, offset: entry.offset, tenant, json: entry.record.value.clone() })
}
