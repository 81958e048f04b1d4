//! Answers tenants and writers with 503 while the deployment waits for an import, or one is in progress.

use std::sync::Arc;

use axum::{Router, extract::Request, http::Method, response::IntoResponse};
use futures_util::FutureExt;
use scrollgate_control::Control;
use scrollgate_web::{Caller, Problem, discard_body, middleware};

/// The reason that the responses and `/readyz` give.
pub const AWAITING_IMPORT: &str = "this deployment is waiting for an import to be completed";

/// Adds the check to the routes of the listener that serves `caller`.
pub fn with_import_gate(router: Router, caller: Caller, control: &Arc<Control>) -> Router {
    let control = Arc::clone(control);
    router.route_layer(middleware(move |request: Request, next| {
        if !control.awaits_import() || is_allowed(&request, caller, &control) {
            return next.run(request).left_future();
        }
        let refuse = async move {
            discard_body(request).await;
            Problem::retry_later(AWAITING_IMPORT).into_response()
        };
        Box::pin(refuse).right_future()
    }))
}

fn is_allowed(request: &Request, caller: Caller, control: &Control) -> bool {
    let path = request.uri().path();
    if matches!(caller, Caller::Tenant) || path == "/ingest" {
        return false;
    }
    // A file without cursors is imported through the ordinary admin routes.
    matches!(*request.method(), Method::GET | Method::HEAD)
        || path.starts_with("/admin/restore")
        || !control.catalog().is_importing()
}
