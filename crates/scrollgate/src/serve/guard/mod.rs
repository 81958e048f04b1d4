//! The middleware that every route passes. It enforces the operators' roles, and records the events of
//! operators and of portal tokens. [`policy`] says what each route needs, and [`recorder`] writes the
//! events.
//!
//! Tenants' other credentials pass through untouched. The gateway's handlers check those.

mod policy;
mod recorder;

use std::sync::Arc;

use axum::{
    RequestExt,
    extract::{MatchedPath, RawPathParams, Request},
    http::{self, HeaderMap, header::AUTHORIZATION},
    response::{IntoResponse, Response},
    routing,
};
use futures_util::FutureExt;
use scrollgate_control::{Key, PortalSession};
use scrollgate_log::format::Event;
use scrollgate_protocol::Tenant;
use scrollgate_web::{Caller, Next, Problem, RouteService, bearer, discard_body, middleware};
use tower::Layer;

use self::{
    policy::{Recording, Route},
    recorder::{RecordedRequest, Recorder},
};
use super::startup::Startup;

/// A longer path parameter cannot be a name or an id.
const MAX_TARGET_PART_BYTES: usize = 64;

/// The state of the middleware.
pub struct Guard {
    startup: Arc<Startup>,
    recorder: Recorder,
}

impl Guard {
    pub fn layer(
        startup: &Arc<Startup>,
    ) -> impl Layer<routing::Route, Service: RouteService> + Clone + Send + Sync + 'static + use<>
    {
        let state = Arc::new(Self { startup: Arc::clone(startup), recorder: Recorder::new() });
        middleware(move |request, next| match is_tenants_own(&request) {
            true => next.run(request).left_future(),
            // The box keeps this large future out of the requests of tenants.
            false => Box::pin(guard(Arc::clone(&state), request, next)).right_future(),
        })
    }

    /// Checks an operator's token, and adds the operator to the request's extensions for the handler.
    /// Returns what to record, if anything.
    async fn admit(&self, request: &mut Request) -> Result<Option<RecordedRequest>, Problem> {
        let Some(pattern) = request.extensions().get::<MatchedPath>().cloned() else {
            return Ok(None);
        };
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let query = |wanted| query_parameter(uri.query().unwrap_or_default(), wanted);
        let is_repair = query("mode").is_some_and(|mode| mode == "repair");
        let route = Route::new(&method, pattern.as_str(), is_repair);

        let (caller, recording, actor, tenant) = if let Some(needed) = route.needed_role() {
            let operator = self.startup.tokens.require(needed, request.headers())?;
            request.extensions_mut().insert(operator.clone());
            let Some(recording) = route.recording_for(operator) else { return Ok(None) };
            // A write's parameter is only a default for its changes, so its handler names the tenant.
            let tenant = query("tenant").filter(|_| !route.is_ingest());
            let tenant = tenant.and_then(|tenant| tenant.parse().ok());
            (Caller::Provider, recording, operator.name.to_string(), tenant)
        } else {
            let Some(token) = portal_token(request.headers(), || query("access_token")) else {
                return Ok(None);
            };
            let session = self.startup.connection()?.control.authenticate_portal(&token).await?;
            // The handler refuses an invalid token.
            let Some((session, recording)) = session.zip(route.recording_for_portal()) else {
                return Ok(None);
            };
            if recording == Recording::Change {
                self.recorder.count_portal_change(&session.grant.tenant).await?;
            }
            let actor = format!("portal:{}", session.id);
            (Caller::Tenant, recording, actor, Some(session.grant.tenant))
        };

        let (path_tenant, target) = subject_in_path(request).await;
        let tenant = path_tenant.or(tenant);
        Ok(Some(RecordedRequest {
            events: Arc::clone(&self.startup.connection()?.events),
            event: Event { tenant, target, ..Event::now(&actor, &route.action()) },
            recording,
            caller,
            is_ingest: route.is_ingest(),
        }))
    }
}

/// Returns whether the route is not for operators, and the credential is not a portal token. Such a request
/// has nothing to check or to record.
fn is_tenants_own(request: &Request) -> bool {
    let Some(pattern) = request.extensions().get::<MatchedPath>() else { return false };
    // `mode=repair` changes which role a route needs, but never whether it needs one.
    Route::new(request.method(), pattern.as_str(), true).needed_role().is_none()
        && !has_portal_token(request)
}

/// Returns whether the request's credential has the form of a portal token.
pub fn has_portal_token<B>(request: &http::Request<B>) -> bool {
    let in_query = || query_parameter(request.uri().query()?, "access_token");
    portal_token(request.headers(), in_query).is_some()
}

/// Runs a request that may need an operator's role or an event.
async fn guard(guard: Arc<Guard>, mut request: Request, next: Next) -> Response {
    match guard.admit(&mut request).await {
        Ok(None) => next.run(request).await,
        Ok(Some(recorded)) => guard.recorder.run(recorded, request, next).await.into_response(),
        Err(problem) => {
            discard_body(request).await;
            problem.into_response()
        }
    }
}

/// Returns the parameter's first value. The handlers refuse a query that repeats a parameter.
fn query_parameter(query: &str, wanted: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(query.as_bytes());
    pairs.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
}

/// Returns the request's credential if it has the form of a portal token.
fn portal_token(headers: &HeaderMap, in_query: impl Fn() -> Option<String>) -> Option<String> {
    let credential = match headers.get(AUTHORIZATION) {
        Some(header) => bearer(header)?,
        None => &in_query()?,
    };
    // The handlers ignore spaces around a credential too.
    Some(credential.trim()).filter(|token| PortalSession::has_token_prefix(token)).map(Into::into)
}

/// Returns the tenant in the request's path, and its other parameters joined by slashes.
async fn subject_in_path(request: &mut Request) -> (Option<Tenant>, Option<String>) {
    let Ok(parameters) = request.extract_parts::<RawPathParams>().await else {
        return (None, None);
    };
    let (mut tenant, mut parts) = (None, Vec::new());
    for (name, value) in &parameters {
        if name == "tenant" {
            tenant = value.parse().ok();
        } else if is_name_or_id(value) {
            parts.push(value);
        }
    }
    (tenant, (!parts.is_empty()).then(|| parts.join("/")))
}

/// An event is stored before the handler has validated the request. So anything else is left out of
/// it, such as a key's secret that was sent in the place of the key's id.
fn is_name_or_id(text: &str) -> bool {
    let is_valid = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    text.len() <= MAX_TARGET_PART_BYTES && text.bytes().all(is_valid) && !Key::has_key_prefix(text)
}
