//! `POST /admin/import`, which restores a key or a hint endpoint from an export.

use std::sync::Arc;

use axum::{Extension, extract::State, http::StatusCode};
use scrollgate_control::backup::ExportLine;
use scrollgate_protocol::limits::PARTNER_BODY_BYTES;
use scrollgate_web::{Code, EventSubject, LargeJson, NoParameters, Problem, Query};

use crate::{Gateway, access::Admin};

/// Import a key or a hint endpoint
///
/// `scrollgate import` calls this route for each key and hint endpoint in an export. It restores
/// the collections and the feeds through the ordinary admin and ingest routes.
#[utoipa::path(
    post, path = "/admin/import", tag = "admin", security(("admin_token" = [])),
    request_body(
        content = Object,
        description = "A line of an export whose `kind` is `key`, `partner_key` or `endpoint`.",
    ),
    responses((
        status = 204,
        description = "The key or endpoint works as it did in the exported deployment, unless it \
                       has been revoked in this one.",
    )),
)]
pub async fn import(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    LargeJson(line): LargeJson<ExportLine, PARTNER_BODY_BYTES>,
) -> Result<(StatusCode, Extension<EventSubject>), Problem> {
    let subject = match line {
        ExportLine::Key(key) => {
            gateway.control.import_key(key.clone()).await?;
            EventSubject { tenant: Some(key.tenant), target: Some(key.id) }
        }
        ExportLine::PartnerKey(key) => {
            let subject = EventSubject::target(&*key.id);
            gateway.control.import_partner_key(key).await?;
            subject
        }
        ExportLine::Endpoint(endpoint) => {
            gateway.control.import_endpoint(endpoint.clone()).await?;
            EventSubject { tenant: Some(endpoint.tenant), target: Some(endpoint.id) }
        }
        _ => {
            return Err(
                Code::InvalidRequest.because("`kind` must be key or endpoint, or partner_key")
            );
        }
    };
    Ok((StatusCode::NO_CONTENT, Extension(subject)))
}
