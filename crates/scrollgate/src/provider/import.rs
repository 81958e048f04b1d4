//! `scrollgate import`, which loads an export file into a deployment and verifies every feed. A file
//! that keeps cursors is loaded by [`super::restore`], and any other through the ordinary admin routes.

use std::{
    mem,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use reqwest::Method;
use scrollgate_control::{
    Collection,
    backup::{ExportLine, JsonLine},
};
use scrollgate_mirror::MismatchError;
use serde_json::{Value, json};

use super::{
    ApiClient, CommonArgs,
    backup_file::BackupFile,
    export_file::{ExportSummary, read_lines},
    export_location::ExportLocation,
    restore::{release, restore},
    split::CHUNK_BYTES,
};
use crate::config::ADMIN_TOKEN;

/// The number of `feed` lines at which a chunk is sent, even if it has few changes.
const MAX_FEEDS_PER_CHUNK: usize = 1_000;

/// The arguments of `scrollgate import`.
#[derive(Args)]
pub struct Import {
    /// A file written by `scrollgate export`, or its URL in an object store
    file: PathBuf,
    /// Do not complete the import, because a file from `export --since` is to follow. Tenants and writers
    /// get 503 until then
    #[arg(long)]
    keep_waiting: bool,
    #[command(flatten)]
    common: CommonArgs,
}

impl Import {
    /// Validates the whole file, and then imports it.
    pub async fn run(self) -> Result<()> {
        let api = self.common.client(&[ADMIN_TOKEN])?;
        let file = ExportLocation::parse(&self.file, None)?;
        let file_name = || file.to_string();
        let (path, _download) = file.fetch().await.with_context(file_name)?;
        if let Some(backup) = BackupFile::validate(&path).with_context(file_name)? {
            let is_new = restore(&api, &path, &backup, self.keep_waiting).await?;
            let verb = if is_new { "imported and verified" } else { "had already imported" };
            if self.keep_waiting && is_new {
                eprintln!(
                    "tenants and writers get 503 until an import without --keep-waiting is complete"
                );
            }
            return backup.summary.report(self.common.output, verb);
        }
        let summary = ExportSummary::from_file(&path).with_context(file_name)?;
        ensure!(!self.keep_waiting, "--keep-waiting needs an export that keeps cursors");
        Self::import_without_cursors(&api, &path, &summary).await?;
        release(&api).await?;
        summary.report(self.common.output, "imported and verified")
    }

    /// The collections stay in the loading state until every feed has been verified. An interrupted
    /// import therefore never shows a tenant an incomplete feed, and can be run again.
    async fn import_without_cursors(
        api: &ApiClient,
        path: &Path,
        summary: &ExportSummary,
    ) -> Result<()> {
        // The collections directly follow the `start` line.
        let mut collections = Vec::new();
        for line in read_lines(path)?.skip(1).take(summary.collections as usize) {
            if let Some(ExportLine::Collection(collection)) = ExportLine::read(&line?)? {
                collections.push(collection);
            }
        }
        ensure_no_served_data(api, &collections).await?;
        for collection in &collections {
            let Collection { name, id_field, history, tombstone_retention, .. } = collection;
            let mut settings = json!({
                "id_field": id_field,
                "history": history,
                "tombstone_retention": tombstone_retention,
                "loading": true,
            });
            // These are sent only if they are needed, because an older server refuses them.
            if collection.private {
                settings["private"] = true.into();
            }
            for (name, stored) in &collection.projections {
                settings["projections"][&**name] = json!(stored.definition);
            }
            put_collection(api, name, &settings).await?;
        }

        // A schema only warns until the end, because some objects may be older than it.
        for Collection { name, schema, .. } in &collections {
            if schema.is_some() {
                put_collection(api, name, &json!({ "schema": schema, "schema_mode": "warn" }))
                    .await?;
            }
        }

        let mut chunk = ImportChunk::default();
        for line in read_lines(path)? {
            let line = line?;
            match ExportLine::read(&line)? {
                // The line is a change.
                None => chunk.changes.extend(line.iter().chain(b"\n")),
                Some(feed @ ExportLine::Feed { .. }) => chunk.feeds.push(feed),
                Some(ExportLine::Key(_) | ExportLine::PartnerKey(_) | ExportLine::Endpoint(_)) => {
                    send(api, Method::POST, &["admin", "import"], line).await?;
                }
                Some(_) => {}
            }
            if chunk.changes.len() >= CHUNK_BYTES || chunk.feeds.len() >= MAX_FEEDS_PER_CHUNK {
                mem::take(&mut chunk).send_and_verify(api).await?;
            }
        }
        chunk.send_and_verify(api).await?;

        // Restore the loading state and the schema mode that each collection had when it was exported.
        for Collection { name, loading, schema, schema_mode, .. } in &collections {
            let mut settings = json!({ "loading": loading });
            if schema.is_some() {
                settings["schema_mode"] = json!(schema_mode);
            }
            put_collection(api, name, &settings).await?;
        }
        Ok(())
    }
}

/// Lines that have been read from the file, but not sent yet.
#[derive(Default)]
struct ImportChunk {
    /// The changes, as a request body.
    changes: Vec<u8>,
    /// The `feed` lines. Each follows the last change of its feed, so that feed is complete once
    /// this chunk has been sent.
    feeds: Vec<ExportLine>,
}

impl ImportChunk {
    /// Sends the changes, and then compares the count and checksum of each completed feed with
    /// those in the export.
    async fn send_and_verify(self, api: &ApiClient) -> Result<()> {
        for feed in &self.feeds {
            if let ExportLine::Feed { tenant, collection, loading: true, .. } = feed {
                let path = ["admin", "tenants", tenant, "feed", collection, "state"];
                send(api, Method::PUT, &path, br#"{"loading":true}"#.into()).await?;
            }
        }
        // A 202 response has no `applied` count, and means that the changes are not decided yet.
        // Sending them again has no further effect, so repeat until the outcomes are known.
        loop {
            let outcomes =
                send(api, Method::POST, &["admin", "ingest"], self.changes.clone()).await?;
            if !outcomes["applied"].is_null() {
                break;
            }
        }
        for feed in self.feeds {
            let ExportLine::Feed { tenant, collection, count, checksum, .. } = feed else {
                continue;
            };
            // A read from `now` returns only the feed's checkpoint.
            let path = ["admin", "tenants", &tenant, "feed", &collection];
            let request = || api.request(Method::GET, &path).query(&[("cursor", "now")]);
            let checkpoint = api.call_with_retries(request).await?;
            ensure!(
                checkpoint["count"] == count && checkpoint["checksum"] == checksum,
                MismatchError(format!(
                    "{collection} of {tenant} has arrived with {} objects and checksum {}, but was \
                     exported with {count} and \"{checksum}\"; the collections stay in the loading \
                     state",
                    checkpoint["count"], checkpoint["checksum"]
                ))
            );
        }
        Ok(())
    }
}

async fn send(api: &ApiClient, method: Method, path: &[&str], body: Vec<u8>) -> Result<Value> {
    api.call_with_retries(|| api.request(method.clone(), path).body(body.clone())).await
}

/// Creates or updates a collection, even if that shortens one of its durations.
async fn put_collection(api: &ApiClient, name: &str, settings: &Value) -> Result<()> {
    let request = api.request(Method::PUT, &["admin", "collections", name]);
    api.call(request.query(&[("confirm", true)]).json(settings)).await?;
    Ok(())
}

/// Fails if one of the `imported` collections already has a feed in this deployment. A collection
/// that is loading is allowed, so that an interrupted import can be run again.
async fn ensure_no_served_data(api: &ApiClient, imported: &[Collection]) -> Result<()> {
    let existing = api.list(&["admin", "collections"]).await?;
    let tenants = api.list(&["admin", "tenants"]).await?;
    let feeds = tenants.iter().filter_map(|tenant| tenant["feeds"].as_array()).flatten();
    for name in feeds.filter_map(|feed| feed["collection"].as_str()) {
        let is_served = existing
            .iter()
            .any(|collection| collection["name"] == name && collection["loading"] == false);
        ensure!(
            !is_served || imported.iter().all(|collection| *collection.name != *name),
            "the collection {name} already has data here, so nothing was imported; use an empty deployment"
        );
    }
    Ok(())
}
