//! `scrollgate reconcile`, which compares a feed with an export from the provider's own database.
//! That is the only way to find a change that the provider never sent.

mod debezium;
mod export;
mod source_limits;

use std::{path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use reqwest::Method;

use scrollgate_client::{Event, Feed};
use scrollgate_mirror::{
    MismatchError,
    compare::{CandidateDifferences, Difference, Report},
};
use scrollgate_protocol::{CollectionName, Cursor, Tenant, json};
use tokio::runtime::Handle;

use super::{ApiClient, CommonArgs, split::CHUNK_BYTES};
use crate::{config::ADMIN_TOKEN, output::run_blocking, tenant::RETRY_FOR};
use export::{Export, ExportedObjects};
use source_limits::{PublishedFields, refuse_postgres_source};

/// The arguments of `scrollgate reconcile`.
#[derive(Args)]
pub struct Reconcile {
    /// The export from your database: a sequence of JSON objects (not changes), or one JSON array
    /// of them. Pass `-` to read standard input
    file: PathBuf,
    /// The tenant whose feed to compare
    #[arg(long)]
    tenant: Tenant,
    /// The collection that the export contains
    #[arg(long)]
    collection: CollectionName,
    /// A cursor that you took from the end of the feed before you started the export. Objects that
    /// have changed after it are not compared
    #[arg(long, value_name = "CURSOR")]
    since: Cursor,
    /// The longest time that a change takes to get from your database into the feed. The command
    /// waits this long before it reports a difference
    #[arg(long, default_value = "3s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// Correct the feed so that it matches the export
    #[arg(long)]
    repair: bool,
    /// Allow --repair to delete more than half of the feed's objects
    #[arg(long, requires = "repair")]
    confirm: bool,
    /// Allow --repair to publish fields that a `postgres`, `changes` or shim source leaves out
    #[arg(long, requires = "repair")]
    all_fields: bool,
    /// Compare rows with a feed that Debezium has filled. This is the default while a `debezium` source
    /// writes to the collection
    #[arg(long)]
    debezium: bool,
    /// The table's primary key, for a feed from Debezium [default: found from the feed's ids]
    #[arg(long, value_delimiter = ',', value_name = "COLUMN,...")]
    key: Option<Vec<String>>,
    #[command(flatten)]
    common: CommonArgs,
}

impl Reconcile {
    pub async fn run(mut self) -> Result<()> {
        let api = self.common.client(&[ADMIN_TOKEN])?;
        let settings =
            api.call(api.request(Method::GET, &["admin", "collections", &self.collection]));
        let id_field = settings.await?["id_field"]
            .as_str()
            .context("the server's response has no `id_field`")?
            .to_owned();
        let sources = api.list(&["admin", "sources"]).await?;
        self.debezium |= self.key.is_some()
            || sources.iter().any(|source| source["debezium_collection"] == *self.collection);
        let mut published = PublishedFields::default();
        if self.repair && !self.all_fields {
            refuse_postgres_source(&sources, &self.collection)?;
            published = PublishedFields::new(&sources, &self.collection);
        }
        let feed = api.feed(&self.tenant, &self.collection)?.retry_for(RETRY_FOR);
        // Try the cursor now, so that a wrong one is reported before a large file has been read.
        let since = self.since.to_string();
        feed.catch_up(&since).next().await.transpose().context("--since")?;
        run_blocking(move || self.compare(&api, &feed, &id_field, &since, &published)).await
    }

    /// Finds and reports the differences, and repairs them if `--repair` was given.
    fn compare(
        &self,
        api: &ApiClient,
        feed: &Feed,
        id_field: &str,
        since: &str,
        published: &PublishedFields,
    ) -> Result<()> {
        let export = match self.debezium {
            true => debezium::read_rows(&self.file, feed, self.key.as_deref(), id_field),
            false => Export::read_objects(&self.file, &self.tenant, &self.collection, id_field),
        };
        let Export { objects: export, index } =
            export.with_context(|| self.file.display().to_string())?;
        let candidates = CandidateDifferences::new()?;
        index.compare(feed, None, since, &candidates)?;
        // A difference may be a change that is in the export but has not reached the feed yet. Give
        // such changes time to arrive, and then ignore every id that has changed.
        if !candidates.is_empty()? {
            thread::sleep(self.settle);
        }
        candidates.remove_changed_since(feed, since)?;
        // The comparison treats the export as a copy of the feed. Here the export is the original
        // and the feed is the copy, so `missing` and `extra` are swapped.
        let Report { missing: extra, extra: missing, different, count, .. } =
            candidates.report()?;
        let mut report = Report { missing, extra, different, count, repaired: false };
        if self.repair && !report.agrees() {
            let result = self
                .check_delete_limit(feed, &candidates)
                .and_then(|()| self.repair(api, &export, &candidates, published));
            if let Err(error) = result {
                // Print the differences even though they could not be repaired.
                let _ = self.common.output.report(&report, report.lines());
                return Err(error);
            }
            report.repaired = true;
        }
        self.common.output.report_differences(&report, "the feed", "the export")
    }

    /// Fails if the repair would delete more than half of the feed's objects and `--confirm` was
    /// not given, because a truncated export would have that effect.
    fn check_delete_limit(&self, feed: &Feed, candidates: &CandidateDifferences) -> Result<()> {
        let line = Handle::current().block_on(feed.catch_up("now").next()).transpose()?;
        let feed_size = match line.map(|line| line.event) {
            Some(Event::Checkpoint(tally)) => tally.count,
            _ => bail!("the feed returned no checkpoint, so its size is unknown; try again"),
        };
        // `Missing` counts the ids that are in the feed but not in the export.
        let deletes = candidates.count(Difference::Missing)?;
        ensure!(
            self.confirm || 2 * deletes <= feed_size,
            MismatchError(format!(
                "the repair would delete {deletes} of the feed's {feed_size} objects, so nothing \
                 was sent; if the export is complete, add --confirm"
            ))
        );
        Ok(())
    }

    /// Sends an upsert for each differing id that is in the export, and a delete for each that is
    /// not.
    fn repair(
        &self,
        api: &ApiClient,
        export: &ExportedObjects,
        candidates: &CandidateDifferences,
        published: &PublishedFields,
    ) -> Result<()> {
        candidates.for_each_id(|id| {
            export.check_repairable(id)?;
            export.object(id)?.map_or(Ok(()), |object| published.check(id, &object))
        })?;
        let mut body = String::new();
        candidates.for_each_id(|id| {
            let id_json = json::quote(id);
            body += &match export.object(id)? {
                Some(object) => {
                    // With its line separators escaped, an object may exceed the server's limit.
                    let object = json::unescape_line_separators(&object);
                    format!("{{\"object_id\":{id_json},\"object\":{object}}}\n")
                }
                None => format!("{{\"object_id\":{id_json},\"operation\":\"delete\"}}\n"),
            };
            if body.len() >= CHUNK_BYTES {
                self.send_repairs(api, std::mem::take(&mut body))?;
            }
            Ok(())
        })?;
        self.send_repairs(api, body)
    }

    /// Sends one chunk of repairs. Retrying is safe, because the server skips the repair of an id
    /// that has changed after `since`, and that includes the ids that an earlier attempt repaired.
    fn send_repairs(&self, api: &ApiClient, body: String) -> Result<()> {
        let since = self.since.to_string();
        let query = [
            ("tenant", &*self.tenant),
            ("collection", &self.collection),
            ("mode", "repair"),
            ("since", &since),
        ];
        let request =
            || api.request(Method::POST, &["admin", "ingest"]).query(&query).body(body.clone());
        Handle::current().block_on(api.call_with_retries(request))?;
        Ok(())
    }
}
