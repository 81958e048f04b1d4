//! `POST /admin/restore`, which begins and finishes an import that keeps cursors valid. [`lines`] loads the
//! file in between.
//!
//! The import's status is in the control topic, so any gateway can take any request, and every request can
//! be repeated. Each lane's writer applies and verifies its own feeds.

mod lines;

use std::{sync::Arc, time::Duration};

use axum::extract::State;
use futures_util::future::try_join_all;
use scrollgate_control::{ImportPhase, ImportStatus};
use scrollgate_log::{
    Lane, Offset, Topic,
    format::{BatchId, CommitRecord, Coverage, ExportId, ImportRecord, ImportStep},
    inspect,
};
use scrollgate_web::{Code, LargeJson, NoParameters, Problem, ProblemBody, Query};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::lines::{ImportPart, MAX_BODY_BYTES, lane_of_record};
use crate::{Gateway, access::Admin};

/// How long a request waits for the lanes' writers.
const WRITER_TIMEOUT: Duration = Duration::from_mins(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const HAS_DATA: &str = "this deployment already has data, so nothing was imported; use a new one, and \
                        start it with --await-import";

pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new().routes(routes!(restore)).routes(routes!(lines::restore_lines))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreRequest {
    #[schema(inline)]
    step: Step,
    /// The `id` of the file's first line. Every step but `release` needs it.
    id: Option<u64>,
    /// For `begin`: the `since` of the file's first line.
    since: Option<u64>,
    /// For `finish`: the `projections` of the file's last line.
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    projections: Vec<Coverage>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Step {
    Begin,
    Verify,
    Finish,
    Release,
}

#[derive(Serialize, ToSchema)]
pub struct Restored {
    /// Whether the import is complete, so that the deployment serves tenants and accepts changes.
    complete: bool,
}

/// Begin or finish an import that keeps cursors valid
///
/// `scrollgate import` calls this route with the step `begin`, and then sends the file to
/// `/admin/restore/lines`. It ends with `finish`, or with `verify` if another file is to follow. After a
/// file without cursors, it calls only `release`, which ends `--await-import`.
#[utoipa::path(
    post, path = "/admin/restore", tag = "admin", security(("admin_token" = [])),
    request_body = RestoreRequest,
    responses(
        (status = 200, body = Restored, description = "The step has been carried out."),
        (
            status = 409, body = ProblemBody, content_type = "application/problem+json",
            description = "`not_empty`: the deployment has data. `rejected`: a feed has not arrived as \
                           it was exported. `upgrade_required`: the deployment is at format level 1.",
        ),
    ),
)]
pub async fn restore(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    LargeJson(request): LargeJson<RestoreRequest>,
) -> Result<axum::Json<Restored>, Problem> {
    let RestoreRequest { step, id, since, projections } = request;
    let control = &gateway.control;
    control.require_level(2).await?;
    control.catch_up().await?;
    let status = control.catalog().import;
    match (step, id) {
        (Step::Release, _) if status.phase == ImportPhase::NotStarted => {
            control.set_import_status(None, ImportPhase::Complete).await?;
        }
        (Step::Release, _) => {}
        (_, None) => return Err(Code::InvalidRequest.because("this step needs `id`")),
        _ if status.export == id && status.phase == ImportPhase::Complete => {}
        (Step::Begin, Some(export)) => gateway.begin_import(export, since, status).await?,
        (_, Some(export)) => {
            check_is_current(export, status)?;
            gateway.verify_import(export).await?;
            if step == Step::Finish {
                gateway.finish_import(export, &projections).await?;
            } else {
                control.set_import_status(id, ImportPhase::Waiting).await?;
            }
        }
    }
    Ok(axum::Json(Restored { complete: control.catalog().import.phase == ImportPhase::Complete }))
}

fn check_is_current(export: ExportId, status: ImportStatus) -> Result<(), Problem> {
    if status.export == Some(export) && status.phase != ImportPhase::Complete {
        return Ok(());
    }
    Err(Code::InvalidRequest.because("no import of this file is in progress"))
}

impl Gateway {
    async fn begin_import(
        &self,
        export: ExportId,
        since: Option<ExportId>,
        status: ImportStatus,
    ) -> Result<(), Problem> {
        let is_retry = status.export == Some(export);
        let follows_last_file = since == status.export && status.phase != ImportPhase::Loading;
        if !is_retry && !follows_last_file {
            return Err(match since {
                None => Code::NotEmpty.because(HAS_DATA),
                Some(_) => Code::InvalidRequest.because(
                    "this file has only the changes since another one, which is not the last file that \
                     was fully imported here; import the files in the order of their exports",
                ),
            });
        }
        // Check first, so that a mistaken import does not interrupt a deployment that is in use.
        let commits = self.send_to_lanes(export, |_| ImportStep::Feeds(Vec::new())).await?;
        if !commits.iter().all(CommitRecord::accepts_import) {
            return Err(Code::NotEmpty.because(HAS_DATA));
        }
        self.control.set_import_status(Some(export), ImportPhase::Loading).await?;
        let commits = self.send_to_lanes(export, |_| ImportStep::Open).await?;
        if commits.iter().all(|commit| has_opened(commit, export)) {
            return Ok(());
        }
        // A change has arrived in between.
        self.send_to_lanes(export, |_| ImportStep::Cancel).await?;
        let (last, phase) = match (is_retry, since) {
            (false, _) => (status.export, status.phase),
            (true, None) => (None, ImportPhase::NotStarted),
            (true, Some(_)) => (since, ImportPhase::Complete),
        };
        self.control.set_import_status(last, phase).await?;
        Err(Code::NotEmpty.because(HAS_DATA))
    }

    /// Waits until the writers have applied every line, and fails if any feed is wrong.
    async fn verify_import(&self, export: ExportId) -> Result<(), Problem> {
        let commits = self.send_to_lanes(export, |_| ImportStep::Feeds(Vec::new())).await?;
        if let Some(failure) = commits.iter().find_map(|it| it.import.as_ref()?.failure.as_ref()) {
            return Err(Code::Rejected.because(format_args!(
                "{failure}; this deployment will not serve it, so import into a new one"
            )));
        }
        let is_whole = self.control.catalog().lineage.is_complete()
            && commits.iter().all(|commit| has_opened(commit, export));
        if is_whole {
            return Ok(());
        }
        Err(Code::InvalidRequest.because("a part of the file is missing; import it again"))
    }

    async fn finish_import(
        &self,
        export: ExportId,
        projections: &[Coverage],
    ) -> Result<(), Problem> {
        let highest_position = self.control.catalog().lineage.highest_position();
        let finish =
            |lane| ImportStep::Finish { lane, highest_position, projections: projections.to_vec() };
        self.send_to_lanes(export, finish).await?;
        Ok(self.control.set_import_status(Some(export), ImportPhase::Complete).await?)
    }

    async fn append_step(
        &self,
        lane: Lane,
        export: ExportId,
        step: ImportStep,
    ) -> Result<Offset, Problem> {
        let record = ImportRecord { id: BatchId(rand::random()), export, step }.to_record();
        Ok(self.services.log.append(&Topic::Inbox.partition(lane), record).await?)
    }

    /// Appends a step to every lane's inbox, and returns each lane's commit record once it is decided.
    async fn send_to_lanes(
        &self,
        export: ExportId,
        step: impl Fn(Lane) -> ImportStep,
    ) -> Result<Vec<CommitRecord>, Problem> {
        let mut appends = Vec::new();
        for lane in 0..self.view.lanes() {
            appends.push(self.append_step(lane, export, step(lane)));
        }
        let offsets = try_join_all(appends).await?;
        let deadline = Instant::now() + WRITER_TIMEOUT;
        loop {
            let commits = self.last_commits().await?;
            let is_decided = |lane: usize| {
                let position = commits[lane].as_ref().and_then(|commit| commit.inbox);
                position.is_some_and(|position| position.offset >= offsets[lane])
            };
            let Some(lane) = (0..offsets.len()).find(|&lane| !is_decided(lane)) else {
                return Ok(commits.into_iter().flatten().collect());
            };
            if Instant::now() > deadline {
                return Err(Problem::retry_later(format_args!(
                    "lane {lane} has not caught up with the import; check that a worker is running"
                )));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns each lane's last commit record. A shard reads them from the log, because its view lacks the
    /// other shards' lanes.
    async fn last_commits(&self) -> Result<Vec<Option<CommitRecord>>, Problem> {
        let lanes = self.view.lanes();
        if self.view.followed().len() == lanes as usize {
            let in_view = |lane| self.view.status(lane).borrow().last_commit.as_deref().cloned();
            return Ok((0..lanes).map(in_view).collect());
        }
        let log = self.services.log.read_only();
        let commits = tokio::task::spawn_blocking(move || inspect::last_commits(&*log, lanes));
        let mut commits = commits.await.expect("reading the log does not panic")?;
        Ok((0..lanes).map(|lane| commits.remove(&lane)).collect())
    }
}

/// Returns whether the lane is open for the export, or has already finished importing it.
fn has_opened(commit: &CommitRecord, export: ExportId) -> bool {
    commit.import.as_ref().is_some_and(|import| import.export == Some(export))
}
