//! The tenant's commands: `tail`, `mirror`, `verify` and `relay`. Each takes a feed's URL as an
//! argument, and reads the tenant's key from `SCROLLGATE_KEY`.

mod relay;

use std::{
    env,
    io::{self, ErrorKind, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use scrollgate_client::Feed;
use scrollgate_mirror::{
    self as mirror, PartnerMirror, Reports, Tallies, TenantUpdate, compare::Report,
};
use scrollgate_protocol::Tenant;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

pub use self::relay::Relay;
use crate::{
    config::Interval,
    output::{Output, run_blocking},
};

/// How long a command that runs once retries an unreachable feed by default.
pub const RETRY_FOR: Duration = Duration::from_secs(20);
/// The default for a command that follows a feed, which never gives up.
const RETRY_FOREVER: Duration = Duration::MAX;

/// The arguments that select the feed to read.
#[derive(Args)]
struct FeedArgs {
    /// The feed's URL, such as https://feeds.example.com/feed/customers, or …/feed/_all for all
    /// collections. Set SCROLLGATE_KEY to your key
    feed_url: Url,
    /// Give up after the feed, or a mirror's database, has been unreachable for this long [default:
    /// 20s, but `tail`, `relay` and `mirror --follow` never give up]
    #[arg(long, value_name = "DURATION")]
    retry_for: Option<Interval>,
    /// With a partner key: the tenant to read
    #[arg(long)]
    tenant: Option<Tenant>,
}

impl FeedArgs {
    /// Creates a client for the feed. `default_retry_for` applies unless `--retry-for` was given.
    fn client(&self, default_retry_for: Duration) -> Result<Feed> {
        let mut feed = Feed::new(self.feed_url.as_str(), &read_key()?)?;
        if let Some(tenant) = &self.tenant {
            feed = feed.for_tenant(tenant);
        }
        Ok(feed.retry_for(self.retry_for_or(default_retry_for)))
    }

    fn retry_for_or(&self, default: Duration) -> Duration {
        self.retry_for.map_or(default, |interval| interval.0)
    }
}

fn read_key() -> Result<String> {
    let key = env::var("SCROLLGATE_KEY").ok().filter(|key| !key.trim().is_empty());
    key.context("set SCROLLGATE_KEY to your key")
}

/// Returns a future that completes when SIGTERM or SIGINT arrives.
fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}

/// Runs `work` until it returns, or until SIGTERM or SIGINT arrives. A signal counts as success,
/// because it is the normal way to end a command that follows a feed.
async fn run_until_signal(work: impl Future<Output = Result<()>>) -> Result<()> {
    let shutdown = shutdown_signal()?;
    tokio::select! {
        result = work => result,
        () = shutdown => Ok(()),
    }
}

/// The arguments of `scrollgate tail`.
#[derive(Args)]
pub struct Tail {
    #[command(flatten)]
    feed_args: FeedArgs,
    /// Start after this cursor, or pass `now` to start at the end of the feed [default: the
    /// beginning]
    #[arg(long)]
    cursor: Option<String>,
    /// Start at the first retained change at or after this RFC 3339 time, such as
    /// 2026-03-01T09:30:00Z
    #[arg(long, value_name = "TIME", conflicts_with = "cursor")]
    since: Option<String>,
}

/// Removes the query parameter `name` from `url`, and returns its value.
fn take_parameter(url: &mut Url, name: &str) -> Option<String> {
    let (taken, kept): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().partition(|(found, _)| found == name);
    url.query_pairs_mut().clear().extend_pairs(kept);
    taken.into_iter().next().map(|(_, value)| value)
}

impl Tail {
    pub async fn run(mut self) -> Result<()> {
        let url = &mut self.feed_args.feed_url;
        let cursor = self.cursor.or(take_parameter(url, "cursor")).unwrap_or_default();
        let since = self.since.or(take_parameter(url, "since"));
        let feed = self.feed_args.client(RETRY_FOREVER)?;
        let mut lines = match since {
            None => feed.follow(&cursor),
            Some(time) if cursor.is_empty() => feed.follow_since(&time),
            Some(_) => {
                anyhow::bail!("`since` cannot be combined with `cursor`; remove one of them")
            }
        };
        run_until_signal(async {
            while let Some(line) = lines.next().await {
                match writeln!(io::stdout(), "{}", line?.text) {
                    // The program that reads the output, such as `head`, has exited.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                    written => written?,
                }
            }
            Ok(())
        })
        .await
    }
}

/// The arguments that `mirror` and `verify` share.
#[derive(Args)]
struct TableArgs {
    #[command(flatten)]
    feed_args: FeedArgs,
    /// The database that holds the copy: sqlite:FILE or postgres://USER@HOST/DATABASE
    // Parsed later, because clap's error for an invalid value would print the password in it.
    #[arg(long, value_name = "DATABASE")]
    into: String,
    #[command(flatten)]
    output: Output,
}

/// The arguments of `scrollgate mirror`.
#[derive(Args)]
pub struct Mirror {
    #[command(flatten)]
    table_args: TableArgs,
    /// Keep running after the table has caught up, and apply changes as they arrive
    #[arg(long)]
    follow: bool,
    /// Download the feed into a new table, report the ids that differed in the old one, and switch
    /// to the new rows
    #[arg(long)]
    rebuild: bool,
    /// Restore the rows and the cursor that the table had before the last rebuild
    #[arg(long, conflicts_with_all = ["follow", "rebuild"])]
    rollback: bool,
    /// Delete the rows that a rebuild has saved for --rollback after this long, such as `14d`. Set
    /// it if you must remove erased objects by a deadline, because not every erasure can reach them
    #[arg(long, value_name = "DURATION", default_value = "forever")]
    keep_old: scrollgate_protocol::Period,
    /// With a partner key: mirror all of its tenants, into tables that have a `tenant` column. The
    /// rows of a tenant that the key no longer has are deleted
    #[arg(long, conflicts_with_all = ["tenant", "rollback"])]
    all_tenants: bool,
    /// Also keep a view named COLLECTION_columns, with a typed column for each top-level member
    #[arg(long)]
    columns: bool,
}

impl Mirror {
    pub async fn run(self) -> Result<()> {
        let (follows, feed_args) = (self.follow, &self.table_args.feed_args);
        let retry_for = feed_args.retry_for_or(if follows { RETRY_FOREVER } else { RETRY_FOR });
        let feed = feed_args.client(retry_for)?;
        let reports = Reports::new(&feed);
        let updating = run_blocking({
            let reports = reports.clone();
            move || self.update_tables(feed, retry_for, reports)
        });
        let result = if follows { run_until_signal(updating).await } else { updating.await };
        reports.close().await;
        result
    }

    /// Rolls back, rebuilds or catches up the mirror. With `--follow`, it then applies new changes,
    /// and returns only with an error.
    fn update_tables(self, feed: Feed, retry_for: Duration, reports: Reports) -> Result<()> {
        let TableArgs { into, output, .. } = self.table_args;
        let table = feed.collection().to_owned();
        if self.all_tenants {
            let mirror = PartnerMirror::open(feed, &into.parse()?, retry_for)?;
            let mut mirror = mirror.keep_old(self.keep_old.duration()).reporting_to(reports);
            if self.columns {
                mirror.keep_views()?;
            }
            let mirror = if self.follow { mirror.following() } else { mirror };
            return mirror.run(self.rebuild, &mut |tenant, update| match update {
                TenantUpdate::Verified(tallies, report) => {
                    report_verified(output, Some(tenant), &table, tallies, report)
                }
                TenantUpdate::Removed => output.report(
                    &serde_json::json!({ "tenant": tenant, "table": table, "removed": true }),
                    [format!("{tenant}: removed, because the key no longer has this tenant")],
                ),
            });
        }
        let mut mirror = mirror::Mirror::open(feed, &into.parse()?)?.retry_for(retry_for);
        mirror = mirror.keep_old(self.keep_old.duration()).reporting_to(reports);
        if self.columns {
            mirror.keep_views()?;
        }
        if self.rollback {
            let count = mirror.roll_back()?;
            let line = format!("{table}: {count} rows are back, with their cursor");
            return output.report(&serde_json::json!({ "table": table, "count": count }), [line]);
        }
        mirror.run(self.rebuild, self.follow, |tallies, rebuild_report| {
            report_verified(output, None, &table, tallies, rebuild_report)
        })
    }
}

/// Prints the verified count and checksum of each table. In JSON, they are summed over the tables.
///
/// `rebuild_report` is set if the tables were rebuilt, and lists how the old rows differed.
fn report_verified(
    output: Output,
    tenant: Option<&str>,
    table: &str,
    tallies: &Tallies,
    rebuild_report: Option<Report>,
) -> Result<()> {
    #[derive(Serialize)]
    struct MirrorReport<'a> {
        #[serde(skip_serializing_if = "Option::is_none")]
        tenant: Option<&'a str>,
        table: &'a str,
        count: u64,
        checksum: String,
        rebuilt: bool,
        #[serde(flatten)]
        differences: &'a Report,
    }
    let rebuild_line =
        rebuild_report.as_ref().map(|report| format!("rebuilt; {} ids had differed", report.count));
    let verified_lines = tallies.iter().map(|(table, tally)| format!("{table}: verified {tally}"));
    let rebuilt = rebuild_report.is_some();
    let mut differences = rebuild_report.unwrap_or_default();
    // A rebuild corrects every difference that it finds.
    differences.repaired = !differences.agrees();
    let count = tallies.values().map(|tally| tally.count).sum();
    let checksum = tallies.values().map(|tally| tally.checksum.0).fold(0, u128::wrapping_add);
    let checksum = format!("{checksum:032x}");
    let json = MirrorReport { tenant, table, count, checksum, rebuilt, differences: &differences };
    let prefix = tenant.map(|tenant| format!("{tenant}: ")).unwrap_or_default();
    let lines = differences.lines().chain(rebuild_line).chain(verified_lines);
    output.report(&json, lines.map(|line| format!("{prefix}{line}")))
}

/// The arguments of `scrollgate verify`.
#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    table_args: TableArgs,
    /// Correct the rows that differ from the feed
    #[arg(long)]
    repair: bool,
}

impl Verify {
    pub async fn run(self) -> Result<()> {
        let Self { table_args: TableArgs { feed_args, into, output }, repair } = self;
        run_blocking(move || {
            let report = mirror::verify(&feed_args.client(RETRY_FOR)?, &into.parse()?, repair)?;
            output.report_differences(&report, "the table", "the feed")
        })
        .await
    }
}
