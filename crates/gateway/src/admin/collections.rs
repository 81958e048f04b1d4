//! The admin routes that create, change, show and remove collections.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
};
use scrollgate_control::{
    self as control, CollectionSettings, MAX_SCHEMA_BYTES, SchemaMode, ShorteningPolicy,
};
use scrollgate_protocol::{CollectionName, Tenant};
use scrollgate_view::{FeedId, Snapshot};
use scrollgate_web::{
    Code, LargeJson, ListParameters, NoParameters, Path, Problem, ProblemBody, Query,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::{Gateway, access::Admin, shards::RequestOrigin};

/// A collection and its settings, which apply to every tenant.
#[derive(Serialize, ToSchema)]
#[schema(as = Collection)]
pub struct CollectionInfo {
    name: String,
    /// The name of the field that contains an object's id.
    id_field: String,
    /// How long every change stays readable, for example `90s`, `30d` or `forever`. After that,
    /// only the latest change to each object is guaranteed to remain.
    history: String,
    /// How long deletes stay readable, in the same format as `history`.
    tombstone_retention: String,
    /// Whether the provider is still filling the collection. While this is `true`, tenants get 503
    /// for its feeds.
    loading: bool,
    /// Whether only a credential that names the collection in its `collections` can see it.
    /// It is absent unless it is `true`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    private: bool,
    /// The definitions of the collection's projections, by name. It is absent if there are none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(required = false)]
    projections: BTreeMap<String, control::Projection>,
    /// The JSON Schema of the collection's objects, if it has one. A list of collections omits it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    schema: Option<Box<RawValue>>,
    /// What happens to an object that does not match the schema. It is present if there is a schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_mode: Option<SchemaMode>,
}

impl From<&control::Collection> for CollectionInfo {
    fn from(collection: &control::Collection) -> Self {
        Self {
            name: collection.name.to_string(),
            id_field: collection.id_field.clone(),
            history: collection.history.to_string(),
            tombstone_retention: collection.tombstone_retention.to_string(),
            loading: collection.loading,
            private: collection.private,
            projections: (collection.projections.iter())
                .map(|(name, stored)| (name.to_string(), stored.definition.clone()))
                .collect(),
            schema: None,
            schema_mode: Some(collection.schema_mode)
                .filter(|mode| collection.schema.is_some() || !mode.is_default()),
        }
    }
}

impl CollectionInfo {
    fn with_schema(collection: &control::Collection) -> Self {
        let text = collection.schema.as_ref().map(|schema| schema.text().to_string());
        Self { schema: text.and_then(|text| RawValue::from_string(text).ok()), ..collection.into() }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Collections)]
struct CollectionList {
    collections: Vec<CollectionInfo>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PutCollectionParameters {
    /// Must be `true` to shorten `history` or `tombstone_retention`, because that deletes data.
    confirm: Option<bool>,
}

/// Create or update a collection
///
/// If the collection already exists, only the settings in the body are changed.
#[utoipa::path(
    put, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(
        ("name" = String, Path, description = "The collection's name."),
        PutCollectionParameters,
    ),
    request_body = CollectionSettings,
    responses((
        status = 200, body = CollectionInfo,
        description = "The collection's settings, which are already in effect on every node.",
    )),
)]
pub async fn put_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<CollectionName>,
    Query(PutCollectionParameters { confirm }): Query<PutCollectionParameters>,
    LargeJson(settings): LargeJson<CollectionSettings>,
) -> Result<axum::Json<CollectionInfo>, Problem> {
    if settings.new_schema().is_some_and(|schema| schema.text().len() > MAX_SCHEMA_BYTES) {
        return Err(Code::TooLarge.because("the schema is larger than the limit of 1 MiB"));
    }
    let shortening =
        if confirm == Some(true) { ShorteningPolicy::Confirmed } else { ShorteningPolicy::Refuse };
    match gateway.control.put_collection(&name, settings, shortening).await {
        Ok(collection) => Ok(axum::Json(CollectionInfo::with_schema(&collection))),
        Err(error @ control::Error::NeedsConfirmation { .. }) => Err(Code::InvalidRequest
            .because(format_args!("{error}; repeat the call with ?confirm=true"))),
        Err(error) => Err(error.into()),
    }
}

/// Show a collection
#[utoipa::path(
    get, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path, description = "The collection's name.")),
    responses((status = 200, body = CollectionInfo, description = "The collection's settings.")),
)]
pub async fn get_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<String>,
    _: Query<NoParameters>,
) -> Result<axum::Json<CollectionInfo>, Problem> {
    let collection = current_collection(&gateway, &name).await?;
    Ok(axum::Json(CollectionInfo::with_schema(&collection)))
}

/// Catches up with the control topic, and returns the collection with its latest settings.
pub async fn current_collection(
    gateway: &Gateway,
    name: &str,
) -> Result<Arc<control::Collection>, Problem> {
    gateway.control.catch_up().await?;
    let found = gateway.control.catalog().get(name).cloned();
    found.ok_or_else(|| {
        Code::NotFound
            .because("there is no such collection; create it with PUT /admin/collections/{name}")
    })
}

/// Remove a collection
///
/// The collection must have no live objects, so empty its feeds first. A collection that is later
/// created with the same name inherits nothing from this one.
#[utoipa::path(
    delete, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path, description = "The collection's name.")),
    responses(
        (status = 204, description = "The collection has been removed."),
        (
            status = 409, body = ProblemBody, content_type = "application/problem+json",
            description = "The collection still has live objects.",
        ),
    ),
)]
pub async fn remove_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<String>,
    _: Query<NoParameters>,
    headers: HeaderMap,
) -> Result<StatusCode, Problem> {
    let collection = current_collection(&gateway, &name).await?;
    let target = format!("/occupant/{}", collection.name);
    let mut tenant_by_shard = vec![find_tenant_with_objects(&gateway, &collection).await?];
    for response in
        gateway.shards.get_json_from_others(RequestOrigin::Client, &target, &headers).await
    {
        tenant_by_shard.push(response?.body);
    }
    if let Some(tenant) = tenant_by_shard.iter().flatten().next() {
        return Err(Code::NotEmpty.because(format_args!(
            "the collection has live objects, for example in the feed of {:?}; \
             empty its feeds first",
            &**tenant
        )));
    }
    gateway.control.remove_collection(&collection).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns a tenant of this shard that has live objects in the collection, if there is one.
async fn find_tenant_with_objects(
    gateway: &Arc<Gateway>,
    collection: &Arc<control::Collection>,
) -> Result<Option<Tenant>, Problem> {
    // A request to empty a feed gets its 202 before the feed is emptied. Wait for the inbox, so
    // that such a feed counts as empty.
    gateway.services.inbox.flush().await?;
    let view = Arc::clone(&gateway.view);
    let gateway = Arc::clone(gateway);
    let collection = Arc::clone(collection);
    let find = move |snapshot: Snapshot| {
        // Fail if a lane is not settled, because some of its feeds could be missing.
        for lane in gateway.own_lanes() {
            snapshot.lane(lane)?;
        }
        for feed in snapshot.feeds(b"")? {
            let (FeedId { feed, incarnation }, state) = feed?;
            if state.tally.count > 0
                && feed.collection == collection.name
                && incarnation == collection.incarnation
                // A node that is also a worker can have an incomplete copy of another shard's lane.
                && gateway.ensure_tenant_is_local(&feed.tenant).is_ok()
            {
                return Ok(Some(feed.tenant));
            }
        }
        Ok(None)
    };
    Ok(tokio::task::spawn_blocking(move || view.read(find))
        .await
        .map_err(Problem::retry_later)??)
}

/// Serves [`find_tenant_with_objects`] to another shard that is about to remove the collection.
pub async fn get_tenant_with_objects(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<String>,
) -> Result<axum::Json<Option<Tenant>>, Problem> {
    find_tenant_with_objects(&gateway, &current_collection(&gateway, &name).await?)
        .await
        .map(axum::Json)
}

/// List the collections
#[utoipa::path(
    get, path = "/admin/collections", tag = "admin", security(("admin_token" = [])),
    params(ListParameters),
    responses((
        status = 200, body = CollectionList,
        description = "The collections, sorted by name. If there are more, the `Link` header \
                       points to the next page.",
    )),
)]
pub async fn list_collections(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(list): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    gateway.control.catch_up().await?;
    let all = gateway.control.catalog();
    let all = all.values().map(|collection| CollectionInfo::from(collection.as_ref()));
    let (link, collections) = list.page(all, |collection| &collection.name)?;
    Ok((link, axum::Json(CollectionList { collections })))
}
