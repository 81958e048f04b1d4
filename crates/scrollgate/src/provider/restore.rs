//! The part of `scrollgate import` that loads a file which keeps cursors.

use std::path::Path;

use anyhow::Result;
use reqwest::{Method, StatusCode};
use scrollgate_mirror::MismatchError;
use scrollgate_protocol::limits::MIB;
use serde_json::{Value, json};

use super::{
    ApiClient,
    api::{ApiResponse, OnNoResponse},
    backup_file::BackupFile,
    export_file::read_lines,
};

/// A request is sent before it would exceed this size, unless it has only one line.
const PART_BYTES: usize = MIB;
// The file has passed its checksum, so its lines start exactly as the gateway wrote them.
const CONTROL_PREFIX: &[u8] = br#"{"kind":"record","topic":"control""#;
const RECORD_PREFIX: &[u8] = br#"{"kind":"record""#;
const FEED_PREFIX: &[u8] = br#"{"kind":"feed""#;
const END_PREFIX: &[u8] = br#"{"kind":"end""#;

/// Loads a validated file, and completes the import unless `keeps_waiting`. Every request can be repeated,
/// so an interrupted import can be run again. Returns `false` if the file had already been imported.
pub async fn restore(
    api: &ApiClient,
    path: &Path,
    file: &BackupFile,
    keeps_waiting: bool,
) -> Result<bool> {
    let id = file.start.id;
    let begin = json!({ "step": "begin", "id": id, "since": file.start.since });
    if send_step(api, &begin, OnNoResponse::Fail).await?.into_body()?["complete"] == true {
        return Ok(false);
    }
    // The feeds need their collections, which are near the end of the file.
    send_lines(api, id, path, |line| line.starts_with(CONTROL_PREFIX)).await?;
    send_lines(api, id, path, |line| !line.starts_with(CONTROL_PREFIX)).await?;

    let step = if keeps_waiting { "verify" } else { "finish" };
    let last = json!({ "step": step, "id": id, "projections": file.end.projections });
    let response = send_step(api, &last, OnNoResponse::Retry).await?;
    if response.body["code"] == "rejected" {
        return Err(MismatchError(response.to_error().to_string()).into());
    }
    response.into_body().map(|_| true)
}

/// Ends `--await-import` after a file without cursors.
pub async fn release(api: &ApiClient) -> Result<()> {
    let response = send_step(api, &json!({ "step": "release" }), OnNoResponse::Retry).await?;
    if is_unsupported(&response) { Ok(()) } else { response.into_body().map(drop) }
}

/// Returns whether the gateway is of the first release, or its deployment is at format level 1.
pub fn is_unsupported(response: &ApiResponse) -> bool {
    response.status == StatusCode::NOT_FOUND || response.body["code"] == "upgrade_required"
}

async fn send_step(
    api: &ApiClient,
    step: &Value,
    on_no_response: OnNoResponse,
) -> Result<ApiResponse> {
    let request = || api.request(Method::POST, &["admin", "restore"]).json(step);
    api.send_with_retries(request, on_no_response, |error| tracing::warn!("{error:#}")).await
}

/// Sends the wanted lines between the first and the last, in order.
async fn send_lines(
    api: &ApiClient,
    id: u64,
    path: &Path,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Result<()> {
    let mut part = Vec::new();
    let mut last_feed_line = Vec::new();
    for line in read_lines(path)?.skip(1) {
        let mut line = line?;
        if !is_wanted(&line) || line.starts_with(END_PREFIX) {
            continue;
        }
        line.push(b'\n');
        let starts_feed = line.starts_with(FEED_PREFIX);
        if !part.is_empty() && part.len() + line.len() > PART_BYTES {
            send_part(api, id, &part).await?;
            part.clear();
            if !starts_feed && !line.starts_with(RECORD_PREFIX) {
                part.extend_from_slice(&last_feed_line);
            }
        }
        part.extend_from_slice(&line);
        if starts_feed {
            last_feed_line = line;
        }
    }
    if part.is_empty() { Ok(()) } else { send_part(api, id, &part).await }
}

async fn send_part(api: &ApiClient, id: u64, part: &[u8]) -> Result<()> {
    let request = || {
        let request = api.request(Method::POST, &["admin", "restore", "lines"]);
        request.query(&[("id", id)]).body(part.to_vec())
    };
    api.call_with_retries(request).await.map(drop)
}
