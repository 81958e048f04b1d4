//! The tenant's commands. They take a feed's URL, and the key from `SCROLLGATE_KEY`.

use std::{
    env,
    io::{self, ErrorKind, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use scrollgate_client::Feed;
use scrollgate_mirror::{self as mirror, Tallies, compare::Report};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

use crate::{
    config::Interval,
    output::{Output, blocking},
};

/// For a command that is meant to end.
pub const RETRY_FOR: Duration = Duration::from_secs(20);

#[derive(Args)]
struct Source {
    /// Such as https://feeds.example.com/feed/customers, or …/feed/_all. The key comes from SCROLLGATE_KEY
    feed_url: Url,
    /// Give up after the feed has been out of reach for this long [default: 20s, or never when following]
    #[arg(long, value_name = "DURATION")]
    retry_for: Option<Interval>,
}

impl Source {
    fn feed(&self, follows: bool) -> Result<Feed> {
        let key = env::var("SCROLLGATE_KEY").ok().filter(|key| !key.trim().is_empty());
        let feed =
            Feed::new(self.feed_url.as_str(), &key.context("set SCROLLGATE_KEY to your key")?)?;
        let default = if follows { Duration::MAX } else { RETRY_FOR };
        Ok(feed.retry_for(self.retry_for.map_or(default, |interval| interval.0)))
    }
}

/// Being told to stop is how a command that follows is meant to end.
async fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = work => ended,
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

#[derive(Args)]
pub struct Tail {
    #[command(flatten)]
    source: Source,
    /// Start after this cursor, or at the end with `now` [default: the beginning]
    #[arg(long)]
    cursor: Option<String>,
}

impl Tail {
    pub async fn run(self) -> Result<()> {
        let in_url = self.source.feed_url.query_pairs().find(|(name, _)| name == "cursor");
        let cursor = self.cursor.or(in_url.map(|(_, cursor)| cursor.into())).unwrap_or_default();
        let mut lines = self.source.feed(true)?.follow(&cursor);
        until_stopped(async {
            while let Some(line) = lines.next().await {
                match writeln!(io::stdout(), "{}", line?.text) {
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                    written => written?,
                }
            }
            Ok(())
        })
        .await
    }
}

#[derive(Args)]
struct Copy {
    #[command(flatten)]
    source: Source,
    /// The database: sqlite:FILE or postgres://USER@HOST/DATABASE
    // As text, because clap would repeat a bad value, with its password.
    #[arg(long, value_name = "DATABASE")]
    into: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Mirror {
    #[command(flatten)]
    copy: Copy,
    /// Keep applying changes as they come
    #[arg(long)]
    follow: bool,
    /// Build the table again beside the old one, say how that differed, and switch
    #[arg(long)]
    rebuild: bool,
    /// Bring back the rows and the cursor from before the last rebuild
    #[arg(long, conflicts_with_all = ["follow", "rebuild"])]
    rollback: bool,
}

impl Mirror {
    pub async fn run(self) -> Result<()> {
        match self.follow {
            true => until_stopped(blocking(move || self.keep())).await,
            false => blocking(move || self.keep()).await,
        }
    }

    fn keep(self) -> Result<()> {
        let Copy { source, into, output } = self.copy;
        let feed = source.feed(self.follow)?;
        let table = feed.collection().to_owned();
        let mut mirror = mirror::Mirror::open(feed, &into.parse()?)?;
        if self.rollback {
            let count = mirror.roll_back()?;
            let line = format!("{table}: {count} rows are back, with their cursor");
            return output.report(&serde_json::json!({ "table": table, "count": count }), [line]);
        }
        let (tallies, rebuilt) = match self.rebuild {
            true => mirror.rebuild().map(|(tallies, report)| (tallies, Some(report)))?,
            false => mirror.catch_up()?,
        };
        announce(output, &table, &tallies, rebuilt)?;
        if self.follow {
            loop {
                let (tallies, report) = mirror.follow()?;
                announce(output, &table, &tallies, Some(report))?;
            }
        }
        Ok(())
    }
}

fn announce(output: Output, table: &str, tallies: &Tallies, rebuilt: Option<Report>) -> Result<()> {
    #[derive(Serialize)]
    struct Verified<'a> {
        table: &'a str,
        count: u64,
        checksum: String,
        rebuilt: bool,
        #[serde(flatten)]
        old: &'a Report,
    }
    let summary = rebuilt.as_ref().map(|old| format!("rebuilt; {} ids had differed", old.count));
    let verified = tallies.iter().map(|(table, tally)| format!("{table}: verified {tally}"));
    let (is_rebuilt, old) = (rebuilt.is_some(), rebuilt.unwrap_or_default());
    let old = &Report { repaired: !old.agrees(), ..old };
    let count = tallies.values().map(|tally| tally.count).sum();
    let checksum = tallies.values().map(|tally| tally.checksum.0).fold(0, u128::wrapping_add);
    let json =
        Verified { table, count, checksum: format!("{checksum:032x}"), rebuilt: is_rebuilt, old };
    output.report(&json, old.lines().chain(summary).chain(verified))
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    copy: Copy,
    /// Mend the rows that differ
    #[arg(long)]
    repair: bool,
}

impl Verify {
    pub async fn run(self) -> Result<()> {
        let Self { copy: Copy { source, into, output }, repair } = self;
        blocking(move || {
            let report = mirror::verify(&source.feed(false)?, &into.parse()?, repair)?;
            output.differences(&report, "the table", "the feed")
        })
        .await
    }
}
