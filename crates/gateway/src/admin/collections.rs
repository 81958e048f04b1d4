use std::sync::Arc;

use axum::{extract::State, http::StatusCode, response::IntoResponse};
use scrollgate_control::{self as control, Settings, Shortening};
use scrollgate_protocol::CollectionName;
use scrollgate_view::{FeedId, FeedState};
use scrollgate_web::{Code, Json, ListParameters, NoParameters, Path, Problem, ProblemBody, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Gateway, access::Admin};

#[derive(Serialize, ToSchema)]
pub struct Collection {
    name: String,
    /// The member that holds an object's id.
    id_field: String,
    /// How long every change stays readable, such as `90s`, `30d` or `forever`.
    history: String,
    /// How long deletes stay.
    tombstone_retention: String,
    loading: bool,
}

impl From<&control::Collection> for Collection {
    fn from(collection: &control::Collection) -> Self {
        Self {
            name: collection.name.to_string(),
            id_field: collection.id_field.clone(),
            history: collection.history.to_string(),
            tombstone_retention: collection.tombstone_retention.to_string(),
            loading: collection.loading,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Collections {
    collections: Vec<Collection>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PutParameters {
    /// Allows a shorter duration, which destroys data.
    confirm: Option<bool>,
}

/// Make or change a collection
#[utoipa::path(
    put, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path), PutParameters),
    request_body = Settings,
    responses((status = 200, body = Collection, description = "It works on every node now.")),
)]
pub async fn put_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<CollectionName>,
    Query(PutParameters { confirm }): Query<PutParameters>,
    Json(settings): Json<Settings>,
) -> Result<axum::Json<Collection>, Problem> {
    let shortening = if confirm == Some(true) { Shortening::Confirmed } else { Shortening::Refuse };
    let collection = gateway.control.put_collection(&name, settings, shortening).await?;
    Ok(axum::Json((&collection).into()))
}

/// Show a collection
#[utoipa::path(
    get, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path)),
    responses((status = 200, body = Collection, description = "Its settings.")),
)]
pub async fn get_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<String>,
    _: Query<NoParameters>,
) -> Result<axum::Json<Collection>, Problem> {
    Ok(axum::Json(current(&gateway, &name).await?.as_ref().into()))
}

pub async fn current(gateway: &Gateway, name: &str) -> Result<Arc<control::Collection>, Problem> {
    gateway.control.catch_up().await?;
    let found = gateway.control.collections().get(name).cloned();
    found.ok_or_else(|| Code::NotFound.because("there is no such collection; PUT makes one"))
}

/// Remove a collection
#[utoipa::path(
    delete, path = "/admin/collections/{name}", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path)),
    responses(
        (status = 204, description = "It is gone. Made again, it inherits nothing."),
        (status = 409, body = ProblemBody, content_type = "application/problem+json", description = "It has live objects."),
    ),
)]
pub async fn remove_collection(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(name): Path<String>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    let collection = current(&gateway, &name).await?;
    // Feeds that were emptied a moment ago got only a 202, and should count as empty.
    gateway.services.await_inbox().await?;

    let (view, incarnation) = (Arc::clone(&gateway.view), collection.incarnation);
    let owner = tokio::task::spawn_blocking(move || {
        view.read(|snapshot| {
            (0..view.lanes()).try_for_each(|lane| snapshot.lane(lane).map(drop))?;
            let has_objects = |(id, state): &(FeedId, FeedState)| {
                (&*id.feed.collection, id.incarnation) == (&name, incarnation)
                    && state.tally.count > 0
            };
            Ok(snapshot
                .feeds(b"")?
                .find(|feed| feed.as_ref().map_or(true, has_objects))
                .transpose()?)
        })
    });
    if let Some((id, _)) = owner.await.map_err(Problem::retry_later)?? {
        let tenant = &*id.feed.tenant;
        return Err(Code::NotEmpty.because(format_args!(
            "it has live objects, such as those of {tenant:?}; empty its feeds first"
        )));
    }
    gateway.control.remove_collection(&collection).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the collections
#[utoipa::path(
    get, path = "/admin/collections", tag = "admin", security(("admin_token" = [])),
    params(ListParameters),
    responses((status = 200, body = Collections, description = "By name. It continues through `Link`.")),
)]
pub async fn list_collections(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(list): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    gateway.control.catch_up().await?;
    let all = gateway.control.collections();
    let all = all.values().map(|collection| Collection::from(collection.as_ref()));
    let (link, collections) = list.page(all, |collection| &collection.name)?;
    Ok((link, axum::Json(Collections { collections })))
}
