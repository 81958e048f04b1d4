//! `scrollgate relay`, which sends a feed's changes to the tenant's webhook handler.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use scrollgate_mirror::{self as mirror, Handler, Reports};
use scrollgate_protocol::{Digest, limits::MIB};

use super::{FeedArgs, RETRY_FOREVER, read_key, report_verified, shutdown_signal};
use crate::{config::Interval, output::Output};

/// The arguments of `scrollgate relay`.
#[derive(Args)]
pub struct Relay {
    #[command(flatten)]
    feed_args: FeedArgs,
    /// The URL of your webhook handler. Set SCROLLGATE_RELAY_SECRET to its whsec_… secret
    // Parsed later, because clap's error for an invalid value would print any password in it.
    #[arg(long, value_name = "URL")]
    to: String,
    /// The file that keeps the cursor, the objects and the queue of events. It is created if necessary
    #[arg(long, value_name = "FILE")]
    state: PathBuf,
    /// Send up to this many events at a time. Each object's events stay in order
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// With a new state file: send no events for the objects that already exist
    #[arg(long)]
    skip_existing: bool,
    /// Drop the queued event that has this webhook-id. May be repeated
    #[arg(long, value_name = "ID")]
    skip_event: Vec<String>,
    /// Read the whole feed again, and send the differences from what the handler has got
    #[arg(long)]
    rebuild: bool,
    /// Retry a request that has had no response for this long
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: Interval,
    /// Stop reading the feed while the queued events take more than this many MiB
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    max_queue_mib: u32,
    #[command(flatten)]
    output: Output,
}

impl Relay {
    pub async fn run(self) -> Result<()> {
        let feed = self.feed_args.client(RETRY_FOREVER)?;
        let secret = env::var("SCROLLGATE_RELAY_SECRET").ok().filter(|it| !it.trim().is_empty());
        let secret =
            secret.context("set SCROLLGATE_RELAY_SECRET to your handler's whsec_… secret")?;
        let tenant = feed.tenant().unwrap_or_default();
        let reader = format!("{}\n{tenant}\n{}", self.feed_args.feed_url, read_key()?.trim());
        let reports = Reports::new(&feed);
        let name = feed.collection().to_owned();
        let relay = mirror::Relay {
            handler: Handler::new(&self.to, &secret, self.timeout.0, feed.tenant())?,
            feed,
            fingerprint: Digest::of(&[reader.as_bytes()]).to_string(),
            state_path: self.state,
            concurrency: self.concurrency.into(),
            max_queue_bytes: u64::from(self.max_queue_mib) * MIB as u64,
            skip_existing: self.skip_existing,
            skipped_events: self.skip_event,
            rebuild: self.rebuild,
            reports: reports.clone(),
        };
        let output = self.output;
        let running = relay.run(shutdown_signal()?, move |tallies, report| {
            report_verified(output, None, &name, tallies, report)
        });
        let result = running.await;
        reports.close().await;
        result
    }
}
