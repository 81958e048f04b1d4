//! `scrollgate export`, which downloads a deployment's data into a file.

use std::{
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use reqwest::Method;
use serde_json::json;

use super::{
    ApiClient, CommonArgs,
    backup_file::{BackupFile, resume_point},
    export_file::ExportSummary,
    export_location::ExportLocation,
    progress::byte_progress_bar,
    restore::is_unsupported,
};
use crate::config::ADMIN_TOKEN;

/// The arguments of `scrollgate export`.
#[derive(Args)]
pub struct Export {
    /// The file to write, or its URL: s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///PATH.
    /// A URL that ends with a slash gets a name with the time. The file appears only once it is complete
    file: PathBuf,
    /// Write only what has changed since this earlier export, which is a file or a URL
    #[arg(long, value_name = "PREVIOUS_FILE")]
    since: Option<PathBuf>,
    /// Write a file that does not keep cursors, but that can be imported at format level 1, or beside
    /// other collections
    #[arg(long, conflicts_with = "since")]
    without_cursors: bool,
    #[command(flatten)]
    common: CommonArgs,
}

impl Export {
    /// Downloads the export into a temporary file, validates it, and then renames or uploads it.
    pub async fn run(self) -> Result<()> {
        ensure!(
            self.since.as_ref() != Some(&self.file),
            "the new file would replace the one that it continues; give it another name"
        );
        let api = self.common.client(&[ADMIN_TOKEN])?;
        let name = chrono::Utc::now().format("scrollgate-%Y%m%dT%H%M%SZ.ndjson").to_string();
        let file = ExportLocation::parse(&self.file, Some(name))?;
        let file_name = || file.to_string();
        let temporary = file.create_temporary().with_context(file_name)?;
        let mut response = self.request(&api).await?;
        let progress = byte_progress_bar(None);
        let mut writer = BufWriter::new(progress.wrap_write(&temporary));
        while let Some(bytes) = response.chunk().await.context("the download was interrupted")? {
            writer.write_all(&bytes).with_context(file_name)?;
        }
        writer.flush().with_context(file_name)?;
        // Clear this progress bar before validation shows its own.
        drop(writer);
        drop(progress);
        let (summary, start) = match BackupFile::validate(temporary.path())? {
            Some(backup) => (backup.summary, Some(backup.start)),
            None => (ExportSummary::from_file(temporary.path())?, None),
        };
        file.save(temporary).await.with_context(file_name)?;
        if matches!(file, ExportLocation::Remote { .. }) {
            tracing::info!("saved {file}");
        }
        if let Some(start) = start.filter(|start| start.since.is_none()) {
            let saved = json!({ "time": start.time });
            let report = || api.request(Method::POST, &["admin", "backup", "saved"]).json(&saved);
            // The file is good, so the command must not fail. The alert on old backups shows the problem.
            if let Err(error) = api.call_with_retries(report).await {
                tracing::warn!("could not record the time of this backup: {error:#}");
            }
        }
        summary.report(self.common.output, "exported")
    }

    /// Asks for the newest format that the deployment supports.
    async fn request(&self, api: &ApiClient) -> Result<reqwest::Response> {
        if !self.without_cursors {
            let mut body = json!({});
            if let Some(previous) = &self.since {
                let previous = ExportLocation::parse(previous, None)?;
                let point = resume_point(&previous).await.with_context(|| previous.to_string())?;
                body["since"] = json!(point);
            }
            match api.open(api.request(Method::POST, &["admin", "backup"]).json(&body)).await? {
                Ok(response) => return Ok(response),
                Err(refusal) if self.since.is_none() && is_unsupported(&refusal) => {
                    tracing::info!(
                        "this export keeps no cursors, because that needs format level 2"
                    );
                }
                Err(refusal) => return Err(refusal.to_error()),
            }
        }
        api.download(&["admin", "export"]).await
    }
}
