//! `/admin/tenant/…`, which is `/admin/tenants/{tenant}/…` with the tenant's name in a header.
//!
//! Some names cannot travel in a path. Browsers and HTTP libraries resolve `.` and `..` even if they
//! are percent-encoded, and nginx decodes `%2F` when it removes a path prefix.

use std::fmt::Write;

use axum::{Router, extract::Request, middleware::map_request};
use scrollgate_protocol::tenant_header;
use scrollgate_web::{Code, Problem};

use crate::shards::request_target;

/// Makes `router` also serve the alias. The path is rewritten before `router` sees it, so roles,
/// events and forwarding apply as they do to the original route.
pub fn with_tenant_alias(router: Router) -> Router {
    Router::new().fallback_service(router).layer(map_request(rewrite))
}

async fn rewrite(mut request: Request) -> Result<Request, Problem> {
    let rest = request_target(request.uri()).strip_prefix("/admin/tenant");
    let Some(rest) = rest.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) else {
        return Ok(request);
    };
    let header = request.headers().get(tenant_header::NAME);
    let tenant =
        header.and_then(|value| tenant_header::decode(value.as_bytes())).ok_or_else(|| {
            Code::InvalidRequest.because(
                "/admin/tenant needs the tenant's percent-encoded name in `Scrollgate-Tenant`",
            )
        })?;
    let mut target = String::from("/admin/tenants/");
    for byte in tenant.bytes() {
        write!(target, "%{byte:02X}").expect("writing to a string cannot fail");
    }
    *request.uri_mut() = format!("{target}{rest}")
        .parse()
        .map_err(|_| Code::InvalidRequest.because("the URL is too long"))?;
    Ok(request)
}
