//! The routes that read feeds. Each exists once for tenants, and once for the provider on a
//! tenant's behalf.
//!
//! This file has the main route, `GET /feed/{collection}`. A request passes through these modules:
//!
//! 1. [`request`] parses the parameters and headers.
//! 2. [`read_path`] authorises the read.
//! 3. [`reader`] scans the view into a [`page`].
//! 4. For a stream, [`stream`] repeats step 3 whenever the feed changes.
//!
//! Most requests for this route do not pass axum's router, and start in [`direct`].
//!
//! The other routes are in [`list`] (`GET /feed`), [`compare`] (`digests` and `objects`) and [`report`].

mod compare;
mod direct;
mod document;
mod inline_read;
mod list;
mod page;
mod read_path;
mod reader;
mod report;
mod request;
mod schema;
mod stream;
mod tenants;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{
        HeaderMap, HeaderValue,
        header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use scrollgate_protocol::{ACCOUNT, Tenant, limits};
use scrollgate_web::{Code, PREFERENCE_APPLIED, Path, Problem, ProblemBody, Query, next_link};
use tokio::time::Instant;
use tower::util::{AndThenLayer, option_layer};
use tower_http::set_header::SetResponseHeaderLayer;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::{
    direct::{DIRECT_ROUTE, is_direct_read, read_directly},
    stream::NO_BUFFERING,
};
use self::{
    page::{Page, PageLimit},
    read_path::{AuthorizedRead, Requested},
    reader::FeedReader,
    request::{FeedParameters, FeedRequest, ReadMode},
    stream::FeedStream,
};
use crate::{
    Gateway,
    access::{Access, Admin, TenantHeader, vary_by_tenant},
    memory::compression,
};

pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    with_response_layers(
        OpenApiRouter::new()
            .routes(routes!(list::list_feeds))
            .routes(routes!(read_feed))
            .routes(routes!(report::report_copy))
            .routes(routes!(tenants::list_own_tenants))
            .routes(routes!(schema::read_schema))
            .routes(routes!(compare::read_digests))
            .routes(routes!(compare::read_objects)),
        Some(vary_by_tenant()),
    )
}

pub fn routes_on_behalf() -> OpenApiRouter<Arc<Gateway>> {
    with_response_layers(
        OpenApiRouter::new()
            .routes(routes!(list::list_feeds_on_behalf))
            .routes(routes!(read_feed_on_behalf))
            .routes(routes!(compare::read_digests_on_behalf))
            .routes(routes!(compare::read_objects_on_behalf)),
        None,
    )
}

/// Adds `Cache-Control: no-store` and the header of `vary` to every response, and compresses pages.
fn with_response_layers(
    routes: OpenApiRouter<Arc<Gateway>>,
    vary: Option<SetResponseHeaderLayer<HeaderValue>>,
) -> OpenApiRouter<Arc<Gateway>> {
    // Each separate call of `layer` would cost every request several allocations.
    routes.layer((
        option_layer(vary),
        no_store(),
        AndThenLayer::new(|response| async {
            Ok::<_, Infallible>(compression::finish(response).await.into_response())
        }),
        compression::layer(),
    ))
}

fn no_store() -> SetResponseHeaderLayer<HeaderValue> {
    SetResponseHeaderLayer::overriding(CACHE_CONTROL, HeaderValue::from_static("no-store"))
}

/// Read a feed
///
/// Each line is a change or a checkpoint, and has a `cursor`. Apply each change to your copy and
/// save its cursor, so that you can continue from there. A page that reaches the end of the feed
/// ends with a checkpoint. Any other page has a `Link` header that points to the next page.
///
/// To read all of your collections as one feed, use `_all` as the collection.
#[utoipa::path(
    get, path = "/feed/{collection}", tag = "feed", security(("key" = [])),
    params(
        (
            "collection" = String, Path,
            description = "The collection's name, or `_all` for the whole account.",
        ),
        FeedParameters, request::FeedHeaders, TenantHeader,
    ),
    responses(
        (
            status = 200,
            description = "Changes and checkpoints, one on each line. With `format=json`, one \
                           document.",
            content(
                (document::FeedPage = "application/json"),
                (String = "application/x-ndjson"),
                (String = "text/event-stream"),
            ),
            headers((
                "Link" = String,
                description = "The link to the next page. It is absent if this page ends with a \
                               checkpoint."
            )),
        ),
        (
            status = 410, body = ProblemBody, content_type = "application/problem+json",
            description = "The cursor has expired. Read the feed again without a cursor, into an \
                           empty table.",
        ),
    ),
)]
async fn read_feed(
    State(gateway): State<Arc<Gateway>>,
    Path(collection): Path<String>,
    Query(parameters): Query<FeedParameters>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    authenticate_and_serve(gateway, &collection, parameters, &headers).await
}

/// Responds to a tenant's request for the feed `name`.
async fn authenticate_and_serve(
    gateway: Arc<Gateway>,
    name: &str,
    mut parameters: FeedParameters,
    headers: &HeaderMap,
) -> Result<Response, Problem> {
    let authorization = headers.get(AUTHORIZATION);
    // If the request has both credentials, the token stays in `parameters`, and
    // `FeedRequest::new` rejects the request.
    let access = match parameters.access_token.take_if(|_| authorization.is_none()) {
        Some(token) if request::accepts_events(headers) => {
            Box::pin(Access::from_url_token(&gateway, &token, headers)).await
        }
        Some(_) => {
            Err(Code::Unauthorized.because("access_token needs `Accept: text/event-stream`"))
        }
        None => Access::from_header(&gateway, headers).await,
    }?;
    serve_feed(gateway, access, name, FeedRequest::new(parameters, headers)?).await
}

/// Read a feed on a tenant's behalf
///
/// Unlike the tenant, the provider can also read a feed that is still loading.
#[utoipa::path(
    get, path = "/admin/tenants/{tenant}/feed/{collection}", tag = "admin",
    security(("admin_token" = [])),
    params(
        ("tenant" = String, Path),
        (
            "collection" = String, Path,
            description = "The collection's name, or `_all` for the whole account.",
        ),
        FeedParameters, request::FeedHeaders,
    ),
    responses((
        status = 200,
        description = "The same response as for `GET /feed/{collection}`.",
        content(
            (document::FeedPage = "application/json"),
            (String = "application/x-ndjson"),
            (String = "text/event-stream"),
        ),
    )),
)]
async fn read_feed_on_behalf(
    State(gateway): State<Arc<Gateway>>,
    admin: Admin,
    Path((tenant, collection)): Path<(Tenant, String)>,
    Query(parameters): Query<FeedParameters>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let access = Access::on_behalf_of(tenant, admin);
    serve_feed(gateway, access, &collection, FeedRequest::new(parameters, &headers)?).await
}

/// Responds to an authenticated request with a page, a long poll or a stream.
async fn serve_feed(
    gateway: Arc<Gateway>,
    access: Access,
    name: &str,
    request: FeedRequest,
) -> Result<Response, Problem> {
    let requested = requested_feeds(name, request.parameters.collections.as_deref())?;
    let read = AuthorizedRead::new(gateway, access, requested).await?;
    let (gateway, access) = (read.gateway(), read.access());
    let permit = match request.mode {
        ReadMode::Page => None,
        ReadMode::LongPoll(_) | ReadMode::Stream => {
            let permit = gateway.quotas.acquire_stream_permit(access)?;
            access.start_revalidation();
            permit
        }
    };
    let mut reader = FeedReader::open(&read, request.start, request.framing)?;

    let limit = PageLimit { changes: request.page_size, bytes: limits::PAGE_BYTES };
    let (mut page, preference_applied) = match request.mode {
        ReadMode::Stream => {
            return Box::pin(FeedStream::respond(read.into_access(), reader, permit)).await;
        }
        ReadMode::Page => (reader.first_page(limit).await?, None),
        ReadMode::LongPoll(wait) => {
            let page = Box::pin(long_poll(&mut reader, access, limit, wait)).await?;
            (page, Some([(PREFERENCE_APPLIED, format!("wait={}", wait.as_secs()))]))
        }
    };
    let mut content_type = request.framing.content_type();
    if request.parameters.format.is_some() {
        page.convert_to_document(&reader.cursor());
        content_type = "application/json";
    }
    let next_page = if page.has_checkpoint() {
        None
    } else {
        let cursor = Some(reader.cursor().to_string());
        Some(FeedParameters { cursor, since: None, ..request.parameters })
    };
    let (content_type, link) = (HeaderValue::from_static(content_type), next_link(next_page));
    Ok(([(CONTENT_TYPE, content_type)], link, preference_applied, page.buffer).into_response())
}

/// Returns the first page that has a change, or an empty page after `wait`.
async fn long_poll(
    reader: &mut FeedReader,
    access: &Access,
    limit: PageLimit,
    wait: Duration,
) -> Result<Page, Problem> {
    let deadline = Instant::now() + wait;
    let draining = reader.gateway.draining.clone();
    let mut watch = reader.watch();
    let mut page = reader.first_page(limit).await?;
    while page.changes == 0 {
        tokio::select! {
            () = watch.changed() => page = reader.next_page(limit).await?,
            () = tokio::time::sleep_until(deadline) => break,
            () = draining.cancelled() => break,
            () = access.invalidated() => break,
        }
    }
    access.ensure_still_valid().await?;
    Ok(page)
}

/// Interprets the path's last segment together with the `collections` parameter.
fn requested_feeds<'a>(
    name: &'a str,
    collections: Option<&'a str>,
) -> Result<Requested<'a>, Problem> {
    match collections {
        None if name != ACCOUNT => Ok(Requested::Feed(name)),
        Some(_) if name != ACCOUNT => {
            Err(Code::InvalidRequest.because("`collections` is only for /feed/_all"))
        }
        Some("") => {
            Err(Code::InvalidRequest
                .because("collections is empty; omit it to select all collections"))
        }
        _ => Ok(Requested::Account(collections)),
    }
}
