//! The handlers of `POST /ingest` and `POST /admin/ingest`, and their query parameters.
//!
//! The doc comments on the handlers and the parameters are published in the OpenAPI document.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Extension,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Response},
};
use scrollgate_control::SharedCatalog;
use scrollgate_log::{
    Lane,
    format::{QueuedChange, WriteMode},
};
use scrollgate_protocol::{
    Change, CollectionName, Cursor, Feed, FeedTag, Tenant,
    body::{self, BadChange, Defaults},
    limits::KIB,
};
use scrollgate_runtime::trace;
use scrollgate_services::{BatchOptions, EncodedBatch, SchemaWarnings};
use scrollgate_view::FeedId;
use scrollgate_web::{
    BodyReader, Code, EventSubject, Operator, PREFERENCE_APPLIED, Prefer, Problem, ProblemBody,
    Query,
};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Intake, erasure_events,
    memory::{self, MemoryPermit},
    response::{self, IngestError},
    schema,
    upload::{ReceivedBody, Upload},
};

/// A body up to this size is parsed on the request's own task, which costs less than moving the work
/// to the blocking pool.
const INLINE_PARSE_BYTES: usize = 16 * KIB;

/// Returns the router for `POST /ingest`, which workers serve.
pub fn routes() -> OpenApiRouter<Arc<Intake>> {
    OpenApiRouter::new().routes(routes!(ingest))
}

/// Returns the router for `POST /admin/ingest`, which gateways serve.
pub fn admin_routes() -> OpenApiRouter<Arc<Intake>> {
    OpenApiRouter::new().routes(routes!(ingest_as_admin))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct IngestParameters {
    /// The default for changes that omit `tenant`.
    #[param(value_type = Option<String>)]
    tenant: Option<Tenant>,
    /// The default for changes that omit `collection`.
    #[param(value_type = Option<String>)]
    collection: Option<CollectionName>,
    /// The default for changes that omit `revision`.
    revision: Option<u32>,
    /// With `objects`, each value in the body is a bare object to upsert, not a change.
    #[param(inline)]
    format: Option<BodyFormat>,
    /// `backfill` applies a change only if nothing is stored for its id. `repair` applies it
    /// regardless of what is stored, and requires the admin token.
    #[param(inline)]
    mode: Option<ModeName>,
    /// A cursor that keeps a repair from overwriting newer data: a change to an id that has changed
    /// after the cursor counts as stale. Requires `mode=repair`, and all changes must be for the
    /// cursor's feed.
    since: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Format)]
enum BodyFormat {
    Objects,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ModeName {
    Backfill,
    Repair,
}

/// Write changes
///
/// The body is a single JSON array, or a sequence of JSON values such as NDJSON, whatever its
/// `Content-Type`. It may be compressed with `Content-Encoding` gzip or zstd. Each tenant's changes are
/// applied in the order of the body.
#[utoipa::path(
    post, path = "/ingest", tag = "ingest", security(("ingest_token" = [])),
    params(IngestParameters, schema::IngestHeaders),
    request_body = Vec<schema::ChangeSchema>,
    responses(
        (status = 200, body = response::Outcomes, description = "The changes are committed, and can be read on every gateway."),
        (status = 202, body = response::Accepted, description = "The changes are stored durably, and will be decided in order."),
        (status = 400, body = schema::IngestProblem, content_type = "application/problem+json",
            description = "The request is invalid. If changes are malformed or do not match an enforced schema, the problem lists them in `errors`. Nothing was written."),
        (status = 409, body = schema::IngestProblem, content_type = "application/problem+json",
            description = "With the code `rejected`, some changes were rejected, and the others are committed. With `upgrade_required`, nothing was written."),
        (status = 413, body = schema::IngestProblem, content_type = "application/problem+json",
            description = "The request, or a change that `errors` lists, exceeds a limit. Nothing was written."),
        (status = 429, body = ProblemBody, content_type = "application/problem+json",
            description = "Too many accepted changes are waiting to be decided, too many large requests are in progress, or a gateway cannot keep up with bulk writes. Nothing was written."),
        (status = "default", body = ProblemBody, content_type = "application/problem+json",
            description = "After a 503, some of the changes may still be applied. A retry is safe if the changes have versions and the request does not use `mode=repair`."),
    ),
)]
async fn ingest(
    State(intake): State<Arc<Intake>>,
    Extension(operator): Extension<Operator>,
    headers: HeaderMap,
    query: Result<Query<IngestParameters>, Problem>,
    body: BodyReader,
) -> Result<Response, IngestError> {
    // Create the upload first, so that an early return drops it and it discards the unread body.
    let upload = Upload::new(&headers, body);
    let Query(parameters) = query?;
    let since = parameters.since()?;
    let defaults = parameters.defaults();
    let options = parameters.batch_options(since, &headers);
    let wants_receipt = options.wants_receipt;

    // Catch up with the control topic while the body arrives. This is needed even if the collection is
    // already known, because its `id_field` or its schema may have just changed.
    let control = &intake.services.control;
    let caught_up = async { control.catch_up().await.map_err(Problem::from) };
    let (received, ()) =
        tokio::try_join!(upload.receive(&headers, &intake.body_memory), caught_up)?;

    let mut permit = MemoryPermit::default();
    intake.change_memory.reserve(&mut permit, memory::estimate_for_changes(&received.text)).await?;
    let parse_inline = received.text.len() <= INLINE_PARSE_BYTES;
    let prepare = {
        let intake = Arc::clone(&intake);
        move || intake.prepare(received, permit, &defaults, &options, since)
    };
    let PreparedRequest {
        warnings,
        batches,
        is_repeatable,
        repaired_feed,
        erased_feeds,
        subject,
        permit,
    } = if parse_inline {
        prepare()?
    } else {
        tokio::task::spawn_blocking(prepare).await.map_err(Problem::retry_later)??
    };
    let has_erasures = !erased_feeds.is_empty();
    if has_erasures {
        control.require_level(2).await.map_err(Problem::from)?;
    }
    if let Some((since, feed)) = since.zip(repaired_feed) {
        intake.check_cursor_not_expired(since, &feed).await?;
    }
    erasure_events::record(&intake.services.events, &operator, erased_feeds)
        .await
        .map_err(Problem::from)?;

    let accepted = intake.accept(batches, wants_receipt && is_repeatable).await?;
    drop(permit);
    intake.report_warnings(warnings).await;
    let change_count = accepted.change_count;
    let response = if !wants_receipt {
        ([(PREFERENCE_APPLIED, "respond-async")], response::accepted(change_count)).into_response()
    } else if let Some(outcomes) = accepted.outcomes().await {
        if has_erasures {
            tokio::time::sleep(crate::erasure::RESPONSE_DELAY).await;
        }
        response::decided(outcomes)
    } else {
        response::accepted(change_count)
    };
    Ok((Extension(subject), response).into_response())
}

/// Names the tenant and the collection of a write's event, each if all of the changes have the same.
fn event_subject(changes: &[QueuedChange]) -> EventSubject {
    let feeds = || changes.iter().map(|queued| &queued.change.feed);
    let Some(Feed { tenant, collection }) = feeds().next() else { return EventSubject::default() };
    EventSubject {
        tenant: feeds().all(|feed| feed.tenant == *tenant).then(|| tenant.clone()),
        target: feeds().all(|feed| feed.collection == *collection).then(|| collection.to_string()),
    }
}

/// Write changes through a gateway
///
/// Behaves like `/ingest`, but requires the admin token. Gateways serve this route so that the
/// `reconcile` and `import` commands need only one address.
#[utoipa::path(
    post, path = "/admin/ingest", tag = "admin", security(("admin_token" = [])),
    params(IngestParameters, schema::IngestHeaders),
    request_body = Vec<schema::ChangeSchema>,
    responses(
        (status = 200, body = response::Outcomes, description = "The changes are committed, and can be read on every gateway."),
        (status = 202, body = response::Accepted, description = "The changes are stored durably, and will be decided in order."),
        (status = "default", body = schema::IngestProblem, content_type = "application/problem+json",
            description = "The errors are the same as those of `/ingest`."),
    ),
)]
async fn ingest_as_admin(
    State(intake): State<Arc<Intake>>,
    operator: Extension<Operator>,
    headers: HeaderMap,
    query: Result<Query<IngestParameters>, Problem>,
    body: BodyReader,
) -> Result<Response, IngestError> {
    ingest(State(intake), operator, headers, query, body).await
}

/// A validated request that is ready to be appended to the inbox.
struct PreparedRequest {
    warnings: SchemaWarnings,
    batches: BTreeMap<Lane, Vec<EncodedBatch>>,
    /// The result of [`crate::direct::is_repeatable`].
    is_repeatable: bool,
    /// The feed that `since` belongs to. `None` if the request has no `since` or no changes.
    repaired_feed: Option<FeedId>,
    /// The result of [`erasure_events::affected_feeds`].
    erased_feeds: Vec<Feed>,
    subject: EventSubject,
    /// Reserves the memory of `batches`.
    permit: MemoryPermit,
}

impl Intake {
    /// Parses and validates the body, and encodes its changes as batches. This is CPU-bound.
    fn prepare(
        &self,
        received: ReceivedBody,
        mut permit: MemoryPermit,
        defaults: &Defaults,
        options: &BatchOptions,
        since: Option<Cursor>,
    ) -> Result<PreparedRequest, IngestError> {
        let changes = parse_body(&received.text, defaults, &self.services.control.catalog())?;
        let warnings =
            self.apply_schemas(&received.text, &changes, &self.services.control.catalog())?;
        drop(received);
        let erased_feeds = erasure_events::affected_feeds(&changes);
        let subject = event_subject(&changes);
        let is_repeatable = crate::direct::is_repeatable(options.mode, &changes);
        let repaired_feed =
            since.map(|since| repair_target(&changes, since)).transpose()?.flatten();
        let batches =
            self.services.inbox.encode_changes(changes, options).map_err(Problem::retry_later)?;
        // Keep only the memory that the batches use. The request may now wait for a slow writer, and
        // other requests should not have to wait for that memory meanwhile.
        permit.shrink_to(batches.values().flatten().map(|batch| batch.record.size()).sum());
        Ok(PreparedRequest {
            warnings,
            batches,
            is_repeatable,
            repaired_feed,
            erased_feeds,
            subject,
            permit,
        })
    }

    /// Fails with 410 if a repair's `since` cursor is no longer valid for the feed.
    async fn check_cursor_not_expired(&self, since: Cursor, id: &FeedId) -> Result<(), Problem> {
        let view = &self.services.view;
        let lane = view.lane_of(&id.feed.tenant);
        let is_valid = match self.cursor_checks.get() {
            Some(checks) => checks.is_valid(since, id).await?,
            None if view.is_fixed(lane) => {
                crate::placement::is_valid_in_view(view, &self.services.control, since, id).await?
            }
            // This gateway cannot check a lane of another shard. If the cursor has expired, the writer
            // counts the changes as stale.
            None => true,
        };
        if is_valid {
            return Ok(());
        }
        Err(Code::CursorExpired
            .because("`since` has expired; get a new cursor, and then export the data again"))
    }
}

impl IngestParameters {
    fn since(&self) -> Result<Option<Cursor>, Problem> {
        if self.since.is_some() && self.mode != Some(ModeName::Repair) {
            return Err(Code::InvalidRequest.because("`since` needs mode=repair"));
        }
        let since = self.since.as_deref().map(str::parse).transpose();
        since.map_err(|error| Code::InvalidCursor.because(error))
    }

    fn defaults(&self) -> Defaults {
        Defaults {
            tenant: self.tenant.clone(),
            collection: self.collection.clone(),
            revision: self.revision.unwrap_or(0),
            bare_objects: self.format.is_some(),
        }
    }

    fn batch_options(&self, since: Option<Cursor>, headers: &HeaderMap) -> BatchOptions {
        let traceparent = headers.get(trace::HEADER).and_then(|value| value.to_str().ok());
        BatchOptions {
            mode: match self.mode {
                None => WriteMode::Versioned,
                Some(ModeName::Backfill) => WriteMode::Backfill,
                Some(ModeName::Repair) => {
                    WriteMode::Repair { since: since.map(|cursor| (cursor.epoch, cursor.after)) }
                }
            },
            wants_receipt: !Prefer::from_headers(headers).respond_async,
            traceparent: trace::propagate(&tracing::Span::current(), traceparent),
        }
    }
}

/// Parses and validates the changes in a body, and pairs each with its collection's current
/// incarnation.
pub fn parse_body(
    text: &[u8],
    defaults: &Defaults,
    collections: &SharedCatalog,
) -> Result<Vec<QueuedChange>, Vec<BadChange>> {
    let id_field = |name: &CollectionName| Some(collections.get(name)?.id_field.as_str());
    let (changes, erasures) = body::read_with_erasures(text, defaults, id_field)?;
    let with_incarnation = |(index, change): (usize, Change)| QueuedChange {
        incarnation: collections[&change.feed.collection].incarnation,
        change,
        erase: erasures.binary_search(&index).is_ok(),
    };
    Ok(changes.into_iter().enumerate().map(with_incarnation).collect())
}

/// Checks that every change is for the feed that `since` belongs to, and returns that feed. Returns
/// `None` if there are no changes.
fn repair_target(changes: &[QueuedChange], since: Cursor) -> Result<Option<FeedId>, Problem> {
    let mut feeds = changes.iter().map(|queued| &queued.change.feed);
    let Some(feed) = feeds.next() else { return Ok(None) };
    if feeds.any(|other| other != feed) {
        return Err(Code::InvalidRequest.because("with `since`, all changes must be for one feed"));
    }
    if FeedTag::of(feed) != since.feed {
        return Err(Code::InvalidCursor.because(
            "`since` is a cursor of another feed, not of the feed that the changes are for",
        ));
    }
    Ok(Some(FeedId { feed: feed.clone(), incarnation: changes[0].incarnation }))
}
