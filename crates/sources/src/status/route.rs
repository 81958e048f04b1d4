//! `GET /admin/sources`, which lists the statuses that the parts' owners wrote to the state topic,
//! and the routes with which an operator confirms a shim's hold or asks for a resync.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::{Json, extract::State, http::StatusCode};
use parking_lot::RwLock;
use scrollgate_log::{Entry, Log, RecordSink, Topic, TopicTailer, format};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;
use scrollgate_web::{Code, NoParameters, Path, Problem, Query};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{STATUS_KEY_PREFIX, SourceState, SourceStatus};
use crate::{
    Source, SourceName,
    context::state_record_key,
    lane_of_part,
    postgres::{POSTGRES_PART, RESYNC_KEY, ResyncRequest},
    shim::{
        SHIM_PART,
        state::{Confirmation, confirmation_key},
    },
};

/// A part whose last report is older than this is listed as `unowned`.
const UNOWNED_AFTER: Duration = Duration::from_mins(3);
/// A part whose last report is this old is not listed. This is how a source disappears after it has
/// been removed from the configuration.
const HIDDEN_AFTER: Duration = Duration::from_hours(24);

/// The latest status of each part, by source name and part number.
#[derive(Clone, Default)]
struct StatusCache(Arc<RwLock<BTreeMap<(String, u32), SourceStatus>>>);

impl RecordSink for StatusCache {
    fn apply(&mut self, entries: Vec<Entry>) -> scrollgate_log::Result<()> {
        let statuses = entries
            .iter()
            .filter(|entry| entry.record.key.starts_with(STATUS_KEY_PREFIX.as_bytes()))
            .filter_map(|entry| entry.decode_or_skip::<SourceStatus>(format::from_json_record));
        self.0.write().extend(statuses.map(|status| ((status.name.clone(), status.part), status)));
        Ok(())
    }
}

/// The state of [`admin_routes`]: a gateway's copy of the sources' statuses.
pub struct SourceStatuses {
    log: Arc<dyn Log>,
    tasks: TaskGroup,
    /// The PostgreSQL sources in this node's configuration, which may not have reported a status yet.
    postgres_sources: BTreeSet<SourceName>,
    cache: StatusCache,
    /// Fills `cache` from the state topic. It is started by the first request.
    tailer: OnceCell<TopicTailer>,
}

impl SourceStatuses {
    pub fn new(
        log: Arc<dyn Log>,
        sources: &BTreeMap<SourceName, Source>,
        tasks: &TaskGroup,
    ) -> Arc<Self> {
        let postgres_sources =
            sources.iter().filter(|(_, source)| matches!(source, Source::Postgres(_)));
        Arc::new(Self {
            log,
            tasks: tasks.clone(),
            postgres_sources: postgres_sources.map(|(name, _)| name.clone()).collect(),
            cache: StatusCache::default(),
            tailer: OnceCell::new(),
        })
    }

    /// Waits until `cache` has every status that has been written so far.
    async fn catch_up(&self) -> Result<(), Problem> {
        let Self { log, tasks, cache, tailer, .. } = self;
        let from = Topic::State.partitions(log.lanes()).into_iter().map(|partition| (partition, 0));
        let tailer = tailer
            .get_or_try_init(async || {
                TopicTailer::start("sources", log, from, cache.clone(), tasks)
            })
            .await?;
        tailer.catch_up().await?;
        Ok(())
    }
}

#[derive(Serialize, ToSchema)]
struct Sources {
    sources: Vec<SourceStatus>,
}

/// Returns the routes under `/admin/sources`, for a gateway's private listener.
pub fn admin_routes() -> OpenApiRouter<Arc<SourceStatuses>> {
    OpenApiRouter::new()
        .routes(routes!(list_sources))
        .routes(routes!(confirm_hold))
        .routes(routes!(resync_source))
}

/// List the sources
#[utoipa::path(
    get, path = "/admin/sources", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = Sources, description = "The status of each part of each source, as last reported by the worker that runs the part.")),
)]
async fn list_sources(
    State(statuses): State<Arc<SourceStatuses>>,
    _: Query<NoParameters>,
) -> Result<Json<Sources>, Problem> {
    let SourceStatuses { cache, .. } = &*statuses;
    statuses.catch_up().await?;

    let age = |status: &SourceStatus| Timestamp::now().since(status.updated_at);
    let mut sources: Vec<_> =
        cache.0.read().values().filter(|status| age(status) < HIDDEN_AFTER).cloned().collect();
    for status in &mut sources {
        if age(status) > UNOWNED_AFTER {
            status.state = SourceState::Unowned;
        }
    }
    Ok(Json(Sources { sources }))
}

/// Confirm the deletes that a shim is holding
#[utoipa::path(
    post, path = "/admin/sources/{name}/holds/{id}/confirm", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path), ("id" = String, Path, description = "The id of a hold in the source's status.")),
    responses((status = 202, description = "The confirmation is stored. The shim sweeps the feed, makes it match the service, and ends the hold.")),
)]
async fn confirm_hold(
    State(statuses): State<Arc<SourceStatuses>>,
    _: Query<NoParameters>,
    Path((name, id)): Path<(String, String)>,
) -> Result<StatusCode, Problem> {
    let SourceStatuses { log, cache, .. } = &*statuses;
    statuses.catch_up().await?;

    let has_hold = |status: &SourceStatus| status.holds.iter().any(|hold| hold.id == id);
    let is_held = cache.0.read().get(&(name.clone(), SHIM_PART)).is_some_and(has_hold);
    let name = name.parse::<SourceName>().ok().filter(|_| is_held).ok_or_else(|| {
        Code::NotFound
            .because("this source has no such hold; GET /admin/sources lists the current ones")
    })?;
    let key = state_record_key(&name, SHIM_PART, &confirmation_key(&id));
    let record = format::json_record(key, &Confirmation { confirmed_at: Timestamp::now() });
    log.append(&Topic::State.partition(lane_of_part(&name, SHIM_PART, log.lanes())), record)
        .await?;
    tracing::info!(source = &*name, hold = id, "an operator has confirmed the deletes of a hold");
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ResyncParameters {
    /// Must be `true` to replace the feeds with the rows of a database that looks like the wrong one.
    confirm: Option<bool>,
}

/// Resync a PostgreSQL source
#[utoipa::path(
    post, path = "/admin/sources/{name}/resync", tag = "admin", security(("admin_token" = [])),
    params(("name" = String, Path), ResyncParameters),
    responses((status = 202, description = "The request is stored. The source takes a new snapshot, and writes only what differs from its feeds.")),
)]
async fn resync_source(
    State(statuses): State<Arc<SourceStatuses>>,
    Query(ResyncParameters { confirm }): Query<ResyncParameters>,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    let SourceStatuses { log, cache, postgres_sources, .. } = &*statuses;
    statuses.catch_up().await?;

    let is_postgres = postgres_sources.contains(&*name)
        || cache
            .0
            .read()
            .get(&(name.clone(), POSTGRES_PART))
            .is_some_and(|status| status.postgres.is_some());
    let name = name.parse::<SourceName>().ok().filter(|_| is_postgres).ok_or_else(|| {
        Code::NotFound.because(
            "there is no PostgreSQL source with this name; GET /admin/sources lists the sources",
        )
    })?;
    let request = ResyncRequest { id: rand::random(), is_confirmed: confirm == Some(true) };
    let record = format::json_record(state_record_key(&name, POSTGRES_PART, RESYNC_KEY), &request);
    log.append(&Topic::State.partition(lane_of_part(&name, POSTGRES_PART, log.lanes())), record)
        .await?;
    tracing::info!(source = &*name, confirm, "an operator has asked for a resync");
    Ok(StatusCode::ACCEPTED)
}
