//! `scrollgate push`: a file of any size, as one request after another.

use std::{io::BufReader, path::PathBuf, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use indicatif::ProgressBar;
use reqwest::Method;
use scrollgate_protocol::{CollectionName, Tenant, limits::REPORTED_ERRORS};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{
    Api, Common,
    api::Answer,
    split::{PART_BYTES, Part, Splitter, open},
};
use crate::config::{ADMIN_TOKEN, INGEST_TOKEN};

#[derive(Args)]
pub struct Push {
    /// JSON values one after another, or one JSON array. `-` is standard input
    file: PathBuf,
    /// For changes that name no tenant
    #[arg(long)]
    tenant: Option<Tenant>,
    /// For changes that name no collection
    #[arg(long)]
    collection: Option<CollectionName>,
    /// Each value is a bare object to upsert, as an export has them
    #[arg(long)]
    objects: bool,
    /// Apply a change only if nothing is stored for its id
    #[arg(long)]
    backfill: bool,
    /// For changes that have no revision
    #[arg(long)]
    revision: Option<u32>,
    #[command(flatten)]
    common: Common,
}

/// The members of the server's answers, and their sum.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Report {
    applied: usize,
    unchanged: usize,
    stale: usize,
    /// Durable, but not decided in time.
    accepted: usize,
    rejected_count: usize,
    /// The sum keeps the first 100.
    rejected: Vec<Rejected>,
}

#[derive(Serialize, Deserialize)]
struct Rejected {
    index: usize,
    code: String,
    detail: String,
}

#[derive(Deserialize)]
struct Malformed {
    line: usize,
    detail: String,
}

impl Push {
    pub async fn run(self) -> Result<()> {
        let api = self.common.api(&[INGEST_TOKEN, ADMIN_TOKEN])?;
        let (input, progress) =
            open(&self.file).with_context(|| self.file.display().to_string())?;
        let (sender, mut parts) = mpsc::channel(1);
        thread::spawn(move || {
            Splitter::new(BufReader::new(input), PART_BYTES)
                .try_for_each(|part| sender.blocking_send(part).ok())
        });

        let mut report = Report::default();
        let sent = async {
            while let Some(part) = parts.recv().await {
                let part = part.with_context(|| self.file.display().to_string())?;
                let answer = self.send(&api, &part, report.changes() > 0, &progress).await?;
                report.add(self.outcome(answer, &part)?);
                progress.inc(part.body.len() as u64);
            }
            anyhow::Ok(())
        };
        let sent = sent.await;
        progress.finish_and_clear();
        sent.map_err(|error| match report.changes() {
            0 => error,
            changes => {
                anyhow!("{error:#}\nThe file's first {changes} changes were written before this.")
            }
        })?;
        self.common.output.report(&report, report.lines())?;
        ensure!(
            report.rejected_count == 0,
            "some changes were rejected; /admin/rejects lists them all"
        );
        Ok(())
    }

    async fn send(
        &self,
        api: &Api,
        part: &Part,
        has_answered: bool,
        progress: &ProgressBar,
    ) -> Result<Answer> {
        let request = || {
            api.request(Method::POST, &["ingest"])
                .query(&[
                    ("tenant", self.tenant.as_deref()),
                    ("collection", self.collection.as_deref()),
                ])
                .query(&[
                    ("format", self.objects.then_some("objects")),
                    ("mode", self.backfill.then_some("backfill")),
                ])
                .query(&[("revision", self.revision)])
                .body(part.body.clone())
        };
        let warn = |error: &anyhow::Error| {
            progress.suspend(|| eprintln!("sending a part again: {error:#}"))
        };
        api.insist(request, has_answered, warn).await
    }

    fn outcome(&self, answer: Answer, part: &Part) -> Result<Report> {
        if let Ok(errors) = Vec::<Malformed>::deserialize(&answer.body["errors"]) {
            let lines = errors.iter().map(|Malformed { line, detail }| {
                format!("\n{}:{}: {detail}", self.file.display(), part.lines_before + line)
            });
            return Err(anyhow!("some changes are malformed:{}", lines.collect::<String>()));
        }
        let body =
            if answer.body["code"] == "rejected" { answer.body } else { answer.success()? };
        Ok(serde_json::from_value(body)?)
    }
}

impl Report {
    fn changes(&self) -> usize {
        self.applied + self.unchanged + self.stale + self.accepted + self.rejected_count
    }

    fn add(&mut self, part: Self) {
        let before = self.changes();
        self.applied += part.applied;
        self.unchanged += part.unchanged;
        self.stale += part.stale;
        self.accepted += part.accepted;
        self.rejected_count += part.rejected.len();
        let rejected =
            part.rejected.into_iter().map(|one| Rejected { index: before + one.index, ..one });
        self.rejected.extend(rejected.take(REPORTED_ERRORS - self.rejected.len()));
    }

    fn lines(&self) -> Vec<String> {
        let Self { applied, unchanged, stale, accepted, rejected_count, rejected } = self;
        let mut lines = vec![format!(
            "{applied} applied, {unchanged} unchanged, {stale} stale, {rejected_count} rejected"
        )];
        if *accepted > 0 {
            lines.push(format!("{accepted} more are durable, and will be decided in order"));
        }
        let rejected = rejected.iter();
        lines.extend(rejected.map(|Rejected { index, code, detail }| {
            format!("change {}: {code}: {detail}", index + 1)
        }));
        lines
    }
}
