use std::sync::Arc;

use axum::{Json, extract::State, response::IntoResponse};
use scrollgate_protocol::Tenant;
use scrollgate_web::{Code, Problem, Query, next_link, page_size};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::{Gateway, access::Admin, rejects::Place};

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Parameters {
    #[param(value_type = Option<String>)]
    tenant: Option<Tenant>,
    /// From the last page's `Link`.
    cursor: Option<String>,
    #[param(minimum = 1)]
    limit: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Rejects {
    /// Each has `time`, `tenant`, `collection`, `object_id`, `operation`, `version`, `code` and `detail`.
    #[schema(value_type = Vec<Object>)]
    rejects: Vec<Box<RawValue>>,
}

/// List the rejected changes
#[utoipa::path(
    get, path = "/admin/rejects", tag = "admin", security(("admin_token" = [])),
    params(Parameters),
    responses((status = 200, body = Rejects, description = "Those of the last 30 days, newest first. It continues through `Link`.")),
)]
pub async fn list_rejects(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(parameters): Query<Parameters>,
) -> Result<impl IntoResponse, Problem> {
    let size = page_size(parameters.limit)?;
    let below = parameters.cursor.as_deref().map_or(Ok(Place::MAX), str::parse);
    let below = below
        .map_err(|_| Code::InvalidCursor.because("take the cursor from the last page's Link"))?;
    let mut found = gateway.rejects.below(parameters.tenant.as_ref(), below, size + 1).await?;
    let next = (found.len() > size)
        .then(|| Parameters { cursor: Some(found[size - 1].0.to_string()), ..parameters });
    found.truncate(size);
    let rejects = found.into_iter().map(|(_, reject)| reject).collect();
    Ok((next_link(next), Json(Rejects { rejects })))
}
