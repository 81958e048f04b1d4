//! `GET /admin/consumers`, and the portal's `GET /consumers`.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{HeaderMap, HeaderValue, Uri, header::CACHE_CONTROL},
    response::IntoResponse,
};
use scrollgate_control::{Grant, KeyOptions, PrivateAccess, is_partner_id};
use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{Period, Tenant, Timestamp};
use scrollgate_view::Error;
use scrollgate_web::{Code, Problem, ProblemBody, Query, next_link, page_size};
use serde::{Deserialize, Serialize};
use tower_http::set_header::SetResponseHeaderLayer;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    index::{MAX_KEY_BYTES, Readers},
    lag::{Assessor, CopyState, Progress},
    records::Reader,
};
use crate::{
    Gateway,
    access::{Admin, PortalAccess},
    shards::{RequestOrigin, request_target},
};

/// Bounds the work for one page when a filter leaves out most consumers.
const MAX_EXAMINED_PER_PAGE: usize = 50_000;
/// Separates the tenant, the key id and the collection in a page's cursor. It sorts before every character
/// of a name, so cursors compare like the entries that they point to.
const SEPARATOR: char = '\n';
/// Sorts after the name of every collection.
const AFTER_ALL_COLLECTIONS: &str = "~";

pub fn admin_routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new().routes(routes!(list_consumers))
}

pub fn portal_routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new().routes(routes!(list_own_consumers)).layer(
        SetResponseHeaderLayer::overriding(CACHE_CONTROL, HeaderValue::from_static("no-store")),
    )
}

#[derive(Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ConsumerParameters {
    /// Lists only this tenant's consumers. A portal token may name only its own tenant.
    #[param(value_type = Option<String>)]
    tenant: Option<Tenant>,
    /// Lists only consumers that have an unread change of at least this age, such as `90s` or `1h`.
    #[param(value_type = Option<String>)]
    behind: Option<Period>,
    /// Lists only consumers whose copy is in this state.
    #[param(inline)]
    copy: Option<CopyState>,
    /// Where to continue. Take it from the `Link` header of the previous page.
    cursor: Option<String>,
    /// The maximum number of consumers in a page. The default is 1,000, and a value above 10,000 is
    /// treated as 10,000.
    #[param(minimum = 1)]
    limit: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Consumers)]
struct ConsumerPage {
    consumers: Vec<Consumer>,
    /// The cursor of the next page, if there is one. Only another shard receives this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    next: Option<String>,
}

/// One credential's progress in one of a tenant's collections.
#[derive(Serialize, Deserialize, ToSchema)]
struct Consumer {
    tenant: String,
    /// The id of the key. Other credentials are called `jwt`, `jwt:NAME`, `forward` or `forward:NAME`.
    key_id: String,
    collection: String,
    /// When the consumer last read the feed or sent a report.
    #[schema(value_type = String, format = DateTime)]
    last_read: Timestamp,
    /// The number of changes after the last cursor that the consumer sent, or that its stream was sent.
    changes_behind: u64,
    /// The age of the oldest of those changes, or 0 if there is none.
    seconds_behind: u64,
    copy: CopyState,
}

impl Consumer {
    fn new(reader: &Reader, collection: &str, progress: &Progress) -> Self {
        Self {
            tenant: reader.tenant.to_string(),
            key_id: reader.key_id.clone(),
            collection: collection.into(),
            last_read: progress.last_read,
            changes_behind: progress.changes_behind,
            seconds_behind: progress.time_behind.as_secs(),
            copy: progress.copy,
        }
    }

    fn cursor(&self) -> String {
        cursor_at(&self.tenant, &self.key_id, &self.collection)
    }
}

fn cursor_at(tenant: &str, key_id: &str, collection: &str) -> String {
    format!("{tenant}{SEPARATOR}{key_id}{SEPARATOR}{collection}")
}

/// List the consumers
///
/// A consumer is one credential that reads one of a tenant's collections. A new position or report is
/// shown within 15 s.
#[utoipa::path(
    get, path = "/admin/consumers", tag = "admin", security(("admin_token" = [])),
    params(ConsumerParameters),
    responses((
        status = 200, body = ConsumerPage,
        description = "The consumers, sorted by tenant, key and collection. If there may be more, the \
                       `Link` header points to the next page. With a filter, even an empty page can \
                       have one.",
    )),
)]
async fn list_consumers(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    origin: RequestOrigin,
    uri: Uri,
    headers: HeaderMap,
    Query(parameters): Query<ConsumerParameters>,
) -> Result<impl IntoResponse, Problem> {
    let listing = Listing::new(parameters.clone(), None)?;
    let size = listing.size;
    let mut page = listing.read_own_page(&gateway).await?;
    if parameters.tenant.is_some() {
        return Ok(respond(parameters, page, false));
    }
    for other in gateway.shards.get_json_from_others(origin, request_target(&uri), &headers).await {
        page.merge(other?.body, size);
    }
    Ok(respond(parameters, page, origin == RequestOrigin::OtherShard))
}

/// List your consumers
///
/// This needs a portal token. It lists the credentials whose access is within the token's, and only for
/// the collections that the token can read.
#[utoipa::path(
    get, path = "/consumers", tag = "portal", security(("portal_token" = [])),
    params(ConsumerParameters),
    responses(
        (
            status = 200, body = ConsumerPage,
            description = "The consumers, sorted by key and collection. If there are more, the `Link` \
                           header points to the next page.",
        ),
        (
            status = 403, body = ProblemBody, content_type = "application/problem+json",
            description = "The credential is not a portal token.",
        ),
    ),
)]
async fn list_own_consumers(
    State(gateway): State<Arc<Gateway>>,
    portal: PortalAccess,
    Query(parameters): Query<ConsumerParameters>,
) -> Result<impl IntoResponse, Problem> {
    let own_tenant = portal.0.tenant.clone();
    if parameters.tenant.as_ref().is_some_and(|tenant| *tenant != own_tenant) {
        return Err(Code::NotFound.because("there is no such tenant, or your token is for another"));
    }
    let own = ConsumerParameters { tenant: Some(own_tenant), ..parameters.clone() };
    let page = Listing::new(own, Some(portal))?.read_own_page(&gateway).await?;
    Ok(respond(parameters, page, false))
}

fn respond(
    parameters: ConsumerParameters,
    mut page: ConsumerPage,
    is_for_merging: bool,
) -> impl IntoResponse + use<> {
    let cursor = page.next.take_if(|_| !is_for_merging);
    let next = cursor.map(|cursor| ConsumerParameters { cursor: Some(cursor), ..parameters });
    (next_link(next), Json(page))
}

impl ConsumerPage {
    /// Adds another shard's page. The result ends where the first of the two ends, or the next page would
    /// skip the consumers that its shard has not returned yet.
    fn merge(&mut self, other: Self, size: usize) {
        self.next = self.next.take().into_iter().chain(other.next).min();
        self.consumers.extend(other.consumers);
        self.consumers.retain(|entry| self.next.as_ref().is_none_or(|end| entry.cursor() <= *end));
        self.consumers.sort_by_cached_key(Consumer::cursor);
        self.truncate(size);
    }

    fn truncate(&mut self, size: usize) {
        if self.consumers.len() > size {
            self.consumers.truncate(size);
            self.next = self.consumers.last().map(Consumer::cursor);
        }
    }
}

/// A validated request for one page.
struct Listing {
    parameters: ConsumerParameters,
    size: usize,
    /// The key in the index at which the page starts.
    from: String,
    /// The token that limits what is shown, or `None` for an operator.
    portal: Option<PortalAccess>,
}

impl Listing {
    fn new(parameters: ConsumerParameters, portal: Option<PortalAccess>) -> Result<Self, Problem> {
        let from = match &parameters.cursor {
            None => String::new(),
            Some(cursor) => {
                parse_cursor(cursor).map(|reader| reader.key_prefix()).ok_or_else(|| {
                    Code::InvalidCursor.because(
                        "the cursor is invalid; take it from the previous page's Link header",
                    )
                })?
            }
        };
        Ok(Self { size: page_size(parameters.limit)?, parameters, from, portal })
    }

    /// Reads this shard's page, or asks for forwarding if another shard holds the requested tenant.
    async fn read_own_page(self, gateway: &Arc<Gateway>) -> Result<ConsumerPage, Problem> {
        let tenant = self.parameters.tenant.as_ref();
        tenant.map_or(Ok(()), |tenant| gateway.ensure_tenant_is_local(tenant))?;
        let tracker = Arc::clone(gateway.tracker()?);
        // The cause can name brokers and topics, so tenants do not get it.
        let index = tracker.fresh_index().await.map_err(|problem| match self.portal {
            Some(_) => Problem::retry_later("the list of consumers is unavailable"),
            None => problem,
        })?;
        // The view is caught up last, so that it has every change that a position refers to.
        match tenant {
            Some(tenant) => gateway.catch_up(tenant, ReadBarrier::Watermark).await?,
            None => gateway.catch_up_with_own_lanes().await?,
        }
        let gateway = Arc::clone(gateway);
        let page = tokio::task::spawn_blocking(move || {
            tracker.with_assessor(&index, |assessor| self.scan(&gateway, assessor))
        });
        Ok(page.await.map_err(Problem::retry_later)??)
    }

    fn scan(&self, gateway: &Gateway, assessor: &Assessor) -> Result<ConsumerPage, Error> {
        let ConsumerParameters { tenant, copy, cursor, .. } = &self.parameters;
        let readers =
            if *copy == Some(CopyState::Wrong) { Readers::WithWrongCopy } else { Readers::All };
        let prefix = tenant.as_ref().map_or_else(String::new, |tenant| format!("{tenant}\0"));
        let mut from = self.from.clone();
        let mut page = ConsumerPage::default();
        let mut examined = 0;
        while page.consumers.len() <= self.size
            && let Some(reader) = assessor.index.next_reader(readers, &prefix, &mut from)?
        {
            let collections = assessor.assess(&reader)?.collections;
            let shown = collections.iter().filter(|(name, progress)| {
                self.matches(progress)
                    && self.portal.as_ref().is_none_or(|portal| {
                        portal.0.sees(&assessor.catalog[*name])
                            && is_within(gateway, portal, &reader, &progress.grant)
                    })
            });
            let entries = shown.map(|(name, progress)| Consumer::new(&reader, name, progress));
            page.consumers.extend(entries.filter(|entry| Some(entry.cursor()) > *cursor));
            examined += collections.len().max(1);
            // A portal's page never ends here, because its cursor could name a key that is hidden.
            if examined >= MAX_EXAMINED_PER_PAGE && self.portal.is_none() {
                page.next = Some(cursor_at(&reader.tenant, &reader.key_id, AFTER_ALL_COLLECTIONS));
                break;
            }
        }
        page.truncate(self.size);
        Ok(page)
    }

    fn matches(&self, progress: &Progress) -> bool {
        let ConsumerParameters { behind, copy, .. } = &self.parameters;
        behind.as_ref().is_none_or(|age| progress.is_behind_by(age.duration()))
            && copy.is_none_or(|copy| copy == progress.copy)
    }
}

/// Returns whether the portal token could have made a key with the reader's access.
fn is_within(gateway: &Gateway, portal: &PortalAccess, reader: &Reader, grant: &Grant) -> bool {
    let options = KeyOptions {
        collections: grant.collections.clone(),
        projection: grant.projection.clone(),
        omits_private: grant.private == PrivateAccess::Never,
        ..KeyOptions::default()
    };
    !is_partner_id(&reader.key_id) && gateway.could_have_made(portal, &options)
}

/// Returns the reader that a page's cursor points into.
fn parse_cursor(cursor: &str) -> Option<Reader> {
    let mut parts = cursor.splitn(3, SEPARATOR);
    let (tenant, key_id, _collection) = (parts.next()?, parts.next()?, parts.next()?);
    let reader = Reader { tenant: tenant.parse().ok()?, key_id: key_id.into() };
    (reader.key_prefix().len() <= MAX_KEY_BYTES).then_some(reader)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(tenants: &[&str], ends_at: Option<&str>) -> ConsumerPage {
        let consumer = |tenant: &&str| Consumer {
            tenant: tenant.to_string(),
            key_id: "k".into(),
            collection: "c".into(),
            last_read: Timestamp(0),
            changes_behind: 0,
            seconds_behind: 0,
            copy: CopyState::Unknown,
        };
        let next = ends_at.map(|tenant| cursor_at(tenant, "k", AFTER_ALL_COLLECTIONS));
        ConsumerPage { consumers: tenants.iter().map(consumer).collect(), next }
    }

    #[test]
    fn a_merged_page_of_consumers_ends_where_a_shard_stopped_examining() {
        let mut merged = page(&["a", "a b", "d"], None);
        merged.merge(page(&[], Some("c")), 10);
        let tenants: Vec<_> = merged.consumers.iter().map(|entry| &entry.tenant).collect();
        assert_eq!(tenants, ["a", "a b"]);
        assert_eq!(merged.next.as_deref(), Some("c\nk\n~"));
    }
}
