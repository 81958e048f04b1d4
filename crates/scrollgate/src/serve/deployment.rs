//! The admin routes for the deployment as a whole: its format level and its topics. They work even
//! while a node waits at its start, because they are how an operator ends that wait.

use std::sync::Arc;

use axum::{Json, extract::FromRequestParts, http::request::Parts};
use scrollgate_control::{Control, Error, LossPolicy};
use scrollgate_log::format::VERSION;
use scrollgate_services::TopicMonitor;
use scrollgate_web::{Code, NoParameters, Path, Problem, ProblemBody, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::startup::{Connection, Startup};

pub fn routes() -> OpenApiRouter<Arc<Startup>> {
    OpenApiRouter::new()
        .routes(routes!(get_level, upgrade))
        .routes(routes!(list_topic_faults))
        .routes(routes!(recover))
}

/// Requires a connection to the log.
struct Deployment {
    control: Arc<Control>,
    topics: Arc<TopicMonitor>,
}

impl FromRequestParts<Arc<Startup>> for Deployment {
    type Rejection = Problem;

    async fn from_request_parts(_: &mut Parts, startup: &Arc<Startup>) -> Result<Self, Problem> {
        let Connection { control, topics, .. } = startup.connection()?.clone();
        Ok(Self { control, topics })
    }
}

#[derive(Serialize, ToSchema)]
struct FormatLevel {
    /// The deployment's format level.
    level: u8,
    /// The highest level that this gateway supports.
    latest: u8,
}

/// Show the format level
#[utoipa::path(
    get, path = "/admin/upgrade", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = FormatLevel, description = "The current level, and the latest one.")),
)]
async fn get_level(
    deployment: Deployment,
    _: Query<NoParameters>,
) -> Result<Json<FormatLevel>, Problem> {
    Ok(Json(FormatLevel { level: deployment.control.current_level().await?, latest: VERSION }))
}

/// Raise the format level
///
/// Raises the level to the latest one. This cannot be undone, and every node of an older release exits.
/// Cursors, keys and versions stay valid. The call can be repeated.
#[utoipa::path(
    post, path = "/admin/upgrade", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = FormatLevel, description = "The deployment is at the latest level.")),
)]
async fn upgrade(
    deployment: Deployment,
    _: Query<NoParameters>,
) -> Result<Json<FormatLevel>, Problem> {
    deployment.control.upgrade().await?;
    Ok(Json(FormatLevel { level: deployment.control.level(), latest: VERSION }))
}

#[derive(Serialize, ToSchema)]
struct TopicFaults {
    faults: Vec<TopicFault>,
}

/// A mistake with a topic, which an operator has to correct.
#[derive(Serialize, ToSchema)]
struct TopicFault {
    /// The topic's full name.
    topic: String,
    /// One of `missing`, `too_few_partitions`, `extra_partitions`, `wrong_setting` and `records_deleted`.
    fault: &'static str,
    /// The problem and its fix, in words.
    detail: String,
}

/// List the mistakes with topics
///
/// The list is the result of this gateway's last check. It checks at least once a minute.
#[utoipa::path(
    get, path = "/admin/topics", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = TopicFaults, description = "The faults. The list is empty if all topics are correct.")),
)]
async fn list_topic_faults(deployment: Deployment, _: Query<NoParameters>) -> Json<TopicFaults> {
    let faults = deployment.topics.faults().into_iter().map(|fault| TopicFault {
        detail: fault.to_string(),
        fault: fault.kind.code(),
        topic: fault.name,
    });
    Json(TopicFaults { faults: faults.collect() })
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum RecoverableTopic {
    Control,
    State,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct RecoverParameters {
    /// Must be `true` to continue without records that this gateway cannot restore.
    confirm: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Recovered {
    /// The number of records that were written.
    records: usize,
}

/// Recover a topic that has lost records
///
/// For `control`, this gateway writes its copy of the collections, keys and hint endpoints to the topic
/// again. For `state`, the sources start again without the progress that was lost.
#[utoipa::path(
    post, path = "/admin/topics/{topic}/recover", tag = "admin", security(("admin_token" = [])),
    params(("topic" = inline(RecoverableTopic), Path, description = "The topic's name, without the prefix."), RecoverParameters),
    responses(
        (status = 200, body = Recovered, description = "The topic is in use again."),
        (status = 409, body = ProblemBody, content_type = "application/problem+json", description = "`upgrade_required`: the deployment is at format level 1."),
    ),
)]
async fn recover(
    Deployment { control, topics }: Deployment,
    Query(RecoverParameters { confirm }): Query<RecoverParameters>,
    Path(topic): Path<RecoverableTopic>,
) -> Result<Json<Recovered>, Problem> {
    let loss = if confirm == Some(true) { LossPolicy::Accept } else { LossPolicy::Refuse };
    let result = match topic {
        RecoverableTopic::Control => control.recover_control(loss).await,
        RecoverableTopic::State => control.recover_state(loss).await,
    };
    let records = result.map_err(|error| match error {
        Error::WouldLoseRecords(_) => Code::InvalidRequest.because(format_args!(
            "{error}; to continue anyway, add --confirm to the command, or ?confirm=true to the call"
        )),
        error => error.into(),
    })?;
    topics.check().await;
    Ok(Json(Recovered { records }))
}
