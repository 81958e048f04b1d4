//! `POST /admin/backup`, which streams an export that keeps cursors valid. Its format is described in
//! [`scrollgate_control::backup::with_cursors`].
//!
//! Writes continue meanwhile, so the order of the parts matters:
//!
//! 1. The progress of the sources ([`state`]). It is not newer than the feeds, so a source may repeat
//!    changes after an import, but cannot miss any.
//! 2. Each lane's feeds, at one position ([`lane`]).
//! 3. The control topic. It is not older than the feeds, so it has every collection that they need.

mod lane;
mod state;
mod topics;

use std::sync::Arc;

use axum::{
    Extension,
    body::Bytes,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::IntoResponse,
};
use data_encoding::HEXLOWER;
use futures_util::{StreamExt, stream};
use scrollgate_control::backup::{
    JsonLine,
    with_cursors::{End, FORMAT, LanePoint, Line, MAX_LINE_BYTES, RecordTopic, ResumePoint, Start},
};
use scrollgate_log::{Lane, format::Coverage};
use scrollgate_protocol::{Timestamp, limits::KIB, line::Framing};
use scrollgate_runtime::BoxError;
use scrollgate_web::{
    Code, EventSubject, Json, LargeJson, NoParameters, Problem, ProblemBody, Query,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::{runtime::Handle, sync::mpsc};
use utoipa::ToSchema;

use self::lane::LaneSummary;
use crate::{Gateway, access::Admin, memory::one_chunk_at_a_time, shards::RequestOrigin};

/// The buffer is sent to the client when it has reached this size.
const CHUNK_BYTES: usize = 256 * KIB;
/// The start of the line with which another shard ends a lane.
const SUMMARY_PREFIX: &[u8] = br#"{"summary":"#;
const FAILURE_PREFIX: &[u8] = br#"{"kind":"failure""#;
/// An export of such a deployment would look like a good backup, although it lacks data.
pub(super) const AWAITS_IMPORT: &str =
    "this deployment is waiting for an import to be completed, so it cannot be exported yet";

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackupRequest {
    /// The `next` field of an earlier export's last line. The result then has only what has changed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    since: Option<ResumePoint>,
    /// The lane that another shard asks for, and where the earlier export ended in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore, value_type = Option<Object>)]
    lane: Option<(Lane, Option<LanePoint>)>,
}

#[derive(Serialize, Deserialize)]
struct SummaryLine {
    summary: LaneSummary,
}

/// Export the deployment, and keep its cursors valid
///
/// Returns the file that `scrollgate export` saves at format level 2. It contains the hint endpoints'
/// secrets, and the keys that sign portal tokens.
///
/// The export is complete only if the `kind` of its last line is `end`.
#[utoipa::path(
    post, path = "/admin/backup", tag = "admin", security(("admin_token" = [])),
    request_body = BackupRequest,
    responses(
        (
            status = 200, body = String, content_type = "application/x-ndjson",
            description = "The export, as one JSON object on each line.",
        ),
        (
            status = 409, body = ProblemBody, content_type = "application/problem+json",
            description = "`upgrade_required`: the deployment is at format level 1.",
        ),
        (
            status = 429, body = ProblemBody, content_type = "application/problem+json",
            description = "This gateway is already sending four exports.",
        ),
    ),
)]
pub async fn create_backup(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    origin: RequestOrigin,
    headers: HeaderMap,
    LargeJson(request): LargeJson<BackupRequest>,
) -> Result<impl IntoResponse, Problem> {
    gateway.control.require_level(2).await?;
    let lanes = gateway.view.lanes();
    if request.lane.is_some_and(|(lane, _)| {
        origin == RequestOrigin::Client || lane >= lanes || !gateway.shards.settings.holds(lane)
    }) {
        return Err(Code::InvalidRequest.because("`lane` is only for the lane's own shard"));
    }
    if request.since.as_ref().is_some_and(|since| since.lanes.len() != lanes as usize) {
        return Err(Code::InvalidRequest.because(lane::OTHER_DEPLOYMENT));
    }
    let permit = Arc::new(gateway.quotas.memory.acquire_for_export().await?);
    let subject =
        request.lane.map(|(lane, _)| Extension(EventSubject::target(format!("lane/{lane}"))));
    // The small channel makes the export wait for a slow client.
    let (sender, mut receiver) = mpsc::channel(1);
    let writer_permit = Arc::clone(&permit);
    tokio::task::spawn_blocking(move || {
        let _permit = writer_permit;
        let mut writer = BackupWriter { gateway, sender, buffer: Vec::new(), hash: Sha256::new() };
        let result = match request.lane {
            Some((lane, since)) => writer.write_for_other_shard(lane, since),
            None => writer.write_all(request.since.as_ref(), &headers),
        };
        // The status has already been sent, so a failure can only be reported in the body.
        if let Err(error) = result {
            Line::Failure { detail: error.to_string() }.write_to(&mut writer.buffer);
        }
        // This fails only if the client has gone.
        let _ = writer.flush();
    });
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
    Ok((
        [(CONTENT_TYPE, Framing::Ndjson.content_type()), (CACHE_CONTROL, "no-store")],
        subject,
        one_chunk_at_a_time(chunks.map(Ok::<Bytes, BoxError>), permit),
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SavedBackup {
    /// The `time` of the export's first line.
    #[schema(value_type = String, format = DateTime)]
    time: Timestamp,
}

/// Report that a full export has been saved
///
/// `scrollgate export` calls this route. It sets the metric `scrollgate_backup_timestamp_seconds`.
#[utoipa::path(
    post, path = "/admin/backup/saved", tag = "admin", security(("admin_token" = [])),
    request_body = SavedBackup,
    responses((status = 204, description = "The time has been stored.")),
)]
pub async fn report_saved_backup(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    Json(SavedBackup { time }): Json<SavedBackup>,
) -> Result<StatusCode, Problem> {
    // A time in the future would silence the alert.
    gateway.control.record_backup(time.min(Timestamp::now())).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Produces one export. It runs on a blocking thread, and sends its output to the response body.
struct BackupWriter {
    gateway: Arc<Gateway>,
    sender: mpsc::Sender<Bytes>,
    /// Holds only whole lines, so that a `failure` line can follow at any time.
    buffer: Vec<u8>,
    /// The hash of everything that has been sent.
    hash: Sha256,
}

impl BackupWriter {
    fn flush(&mut self) -> Result<(), BoxError> {
        if !self.buffer.is_empty() {
            self.hash.update(&self.buffer);
            self.sender.blocking_send(std::mem::take(&mut self.buffer).into())?;
        }
        Ok(())
    }

    fn flush_if_full(&mut self) -> Result<(), BoxError> {
        if self.buffer.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    fn write(&mut self, line: &Line) -> Result<(), BoxError> {
        line.write_to(&mut self.buffer);
        self.flush_if_full()
    }

    fn write_all(
        &mut self,
        since: Option<&ResumePoint>,
        headers: &HeaderMap,
    ) -> Result<(), BoxError> {
        let gateway = Arc::clone(&self.gateway);
        // Any JSON parser keeps an id of 53 bits exact.
        let (id, time) = (rand::random::<u64>() >> 11, Timestamp::now());
        let mut next = ResumePoint { id, time, ..ResumePoint::default() };
        let since_id = since.map(|since| since.id);
        self.write(&Line::Start(Start { format: FORMAT, time, id, since: since_id }))?;
        self.flush()?;
        next.state = self.write_state(since)?;
        self.write_events_and_consumers(since, &mut next)?;

        let mut projections: Option<Vec<Coverage>> = None;
        let mark = Handle::current().block_on(gateway.control.mark_loading())?;
        for lane in 0..gateway.view.lanes() {
            let since = since.map(|since| since.lanes[lane as usize]);
            let shard = lane % gateway.shards.settings.count();
            let summary = if gateway.shards.settings.holds(lane) {
                self.write_lane(lane, since)?
            } else {
                let copied = self.copy_lane(shard, (lane, since), headers);
                copied.map_err(|error| format!("shard {shard}: {error}"))?
            };
            next.lanes.push(summary.point);
            projections = Some(match projections {
                Some(earlier) => in_both(earlier, &summary.projections),
                None => summary.projections,
            });
            self.write_record(RecordTopic::Control, &summary.ancestor.into_record())?;
        }

        self.write_control(since, &mark, &mut next)?;
        self.flush()?;
        let sha256 = HEXLOWER.encode(&self.hash.clone().finalize());
        self.write(&Line::End(End { projections: projections.unwrap_or_default(), next, sha256 }))
    }

    fn write_for_other_shard(
        &mut self,
        lane: Lane,
        since: Option<LanePoint>,
    ) -> Result<(), BoxError> {
        let summary = self.write_lane(lane, since)?;
        serde_json::to_writer(&mut self.buffer, &SummaryLine { summary })?;
        self.buffer.push(b'\n');
        Ok(())
    }

    /// Copies a lane from the shard that holds it.
    fn copy_lane(
        &mut self,
        shard: u32,
        lane: (Lane, Option<LanePoint>),
        headers: &HeaderMap,
    ) -> Result<LaneSummary, BoxError> {
        let runtime = Handle::current();
        let request = serde_json::to_vec(&BackupRequest { since: None, lane: Some(lane) })?;
        let response =
            self.gateway.shards.send(shard, "/admin/backup", headers, Some(request.into()));
        let response = runtime.block_on(response).or(Err("it is unreachable"))?;
        if response.status() != 200 {
            return Err(format!("it answered {}", response.status()).into());
        }
        let mut body = response.into_body();
        let cut_short = "its response was cut short";
        let mut line = Vec::new();
        while let Some(chunk) = runtime.block_on(body.chunk()).or(Err(cut_short))? {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_LINE_BYTES {
                    return Err("it sent a line that is too long".into());
                } else if !line.ends_with(b"\n") {
                    continue;
                } else if line.starts_with(SUMMARY_PREFIX) {
                    return Ok(serde_json::from_slice::<SummaryLine>(&line)?.summary);
                } else if line.starts_with(FAILURE_PREFIX)
                    && let Some(Line::Failure { detail }) = Line::read(&line)?
                {
                    return Err(detail.into());
                }
                self.buffer.append(&mut line);
                self.flush_if_full()?;
            }
        }
        Err(cut_short.into())
    }
}

/// Returns the projections that are in both lists. One is still being filled if it is in either.
fn in_both(first: Vec<Coverage>, second: &[Coverage]) -> Vec<Coverage> {
    let combine = |entry: Coverage| {
        let other = second.iter().find(|other| {
            (&other.collection, other.incarnation, other.token)
                == (&entry.collection, entry.incarnation, entry.token)
        })?;
        Some(Coverage { fill: entry.fill.or(other.fill), ..entry })
    };
    first.into_iter().filter_map(combine).collect()
}
