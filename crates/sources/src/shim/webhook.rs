//! `POST /sources/{name}`, which verifies a webhook and marks the objects that it names as dirty.
//!
//! Any worker can handle the request. It appends the markers to the state topic, from which the
//! shim's owner reads them.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
};
use scrollgate_log::{Log, Topic, format};
use scrollgate_protocol::{
    Timestamp,
    limits::{KIB, MIB},
};
use scrollgate_web::{BodyReader, Code, NoParameters, Path, Problem, Query};
use tokio::sync::Semaphore;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{SHIM_PART, Shim, event, state::new_dirty_key};
use crate::{SourceName, context::state_record_key, lane_of_part, metrics::METRICS};

const MAX_BODY_BYTES: usize = 4 * MIB;
/// A body that is larger than this needs one of the [`MAX_LARGE_BODIES`] permits.
const SMALL_BODY_BYTES: usize = 32 * KIB;
/// The number of large bodies that may be in memory at once. A body must be read before its signature
/// can be verified, so anyone can send one.
const MAX_LARGE_BODIES: usize = 64;

/// The state of the webhook [`routes`].
pub struct Webhooks {
    shims: BTreeMap<SourceName, Arc<Shim>>,
    log: Arc<dyn Log>,
    large_body_permits: Semaphore,
}

impl Webhooks {
    pub(crate) fn new(shims: BTreeMap<SourceName, Arc<Shim>>, log: Arc<dyn Log>) -> Self {
        // Create the counters, so that they are exported as 0 before their first increment.
        for name in shims.keys() {
            for outcome in ["marked", "ignored", "refused"] {
                METRICS.webhooks.with_label_values(&[&**name, outcome]);
            }
        }
        Self { shims, log, large_body_permits: Semaphore::new(MAX_LARGE_BODIES) }
    }
}

/// Returns the route `POST /sources/{name}`, for a worker's public listener.
pub fn routes() -> OpenApiRouter<Arc<Webhooks>> {
    OpenApiRouter::new().routes(routes!(receive_webhook))
}

/// Receive a webhook for a shim
#[utoipa::path(
    post, path = "/sources/{name}", tag = "sources", params(("name" = String, Path)),
    request_body(content = Object, description = "An event, signed with the scheme and a secret that the source's settings name. It may also be sent as the field `payload` of a form."),
    responses((status = 200, description = "The event was accepted. If it names an object of a configured type, that object is durably marked dirty, and will be fetched.")),
)]
async fn receive_webhook(
    State(webhooks): State<Arc<Webhooks>>,
    Path(name): Path<String>,
    _: Query<NoParameters>,
    headers: HeaderMap,
    mut chunks: BodyReader,
) -> Result<StatusCode, Problem> {
    let (name, shim) = webhooks
        .shims
        .get_key_value(name.as_str())
        .ok_or_else(|| Code::NotFound.because("no source with this name accepts webhooks"))?;
    let count_outcome = |outcome| METRICS.webhooks.with_label_values(&[&**name, outcome]).inc();

    let mut body = Vec::new();
    let mut large_body_permit = None;
    while let Some(chunk) = chunks.next().await? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 + chunks.min_remaining() > MAX_BODY_BYTES as u64 {
            return Err(Code::TooLarge.because("the body is over the limit of 4 MiB"));
        }
        if body.len() > SMALL_BODY_BYTES && large_body_permit.is_none() {
            let permit = webhooks.large_body_permits.try_acquire().map_err(|_| {
                Problem::retry_later("too many large webhooks are being received at once")
            })?;
            large_body_permit = Some(permit);
        }
    }

    let scheme = shim.settings.signature;
    if let Err(reason) = scheme.verify(&shim.webhook_secrets, &headers, &body, Timestamp::now()) {
        count_outcome("refused");
        return Err(Code::Unauthorized.because(reason));
    }
    let event = event::decode(&body).ok_or_else(|| {
        Code::InvalidRequest
            .because("the body must be a JSON object, or a form with one in the field `payload`")
    })?;

    let markers = event::markers(&shim.settings, &headers, &event);
    let partition = Topic::State.partition(lane_of_part(name, SHIM_PART, webhooks.log.lanes()));
    let outcome = if markers.is_empty() { "ignored" } else { "marked" };
    for marker in markers {
        let key = state_record_key(name, SHIM_PART, &new_dirty_key(Timestamp::now()));
        let record = format::json_record(key, &marker);
        if let Err(error) = webhooks.log.append(&partition, record).await {
            tracing::warn!(%error, "a request failed");
            return Err(Problem::retry_later("the event could not be stored"));
        }
    }
    count_outcome(outcome);
    Ok(StatusCode::OK)
}
