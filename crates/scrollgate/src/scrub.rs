//! `scrollgate scrub`, which gets the bytes of erased objects off the log's disks.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use scrollgate_log::{
    embedded::{self, ReadOnlyEmbeddedLog},
    erased::{self, Remains},
    format::{Event, EventRecord},
    kafka::Scrubber,
};
use scrollgate_mirror::MismatchError;
use scrollgate_protocol::{Period, Timestamp};
use serde_json::json;

use crate::{
    config::{COMMAND_LINE_ACTOR, Flags},
    output::{Output, run_blocking},
    serve::{DataDir, embedded_log_in},
};

/// The flags that `scrub --help` shows. The command accepts every flag of `serve`, as `audit` does.
const VISIBLE_FLAGS: [&str; 8] = [
    "config",
    "data_dir",
    "json",
    "kafka",
    "kafka_properties",
    "max_age",
    "rewrite",
    "topic_prefix",
];

/// The arguments of `scrollgate scrub`.
#[derive(Args)]
#[command(mut_args = |flag| { let is_visible = VISIBLE_FLAGS.contains(&flag.get_id().as_str()); flag.hide(!is_visible) })]
pub struct Scrub {
    /// Remove the erased records now, and keep all other history. Every node must be stopped
    #[arg(long)]
    rewrite: bool,
    /// Exit with 1 if the log still has records that were erased longer ago than this
    #[arg(long, value_name = "DURATION", default_value = "25d", conflicts_with = "rewrite")]
    max_age: Period,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    output: Output,
}

impl Scrub {
    pub async fn run(self) -> Result<()> {
        let Self { rewrite, max_age, flags, output } = self;
        let config = flags.resolve()?;
        run_blocking(move || {
            let found = match (config.kafka_settings()?, rewrite) {
                (Some(settings), true) => Scrubber::open(settings)?.rewrite(&rewrite_event())?,
                (Some(settings), false) => Scrubber::open(settings)?.close_idle_segments()?,
                (None, true) => rewrite_data_dir(&config.data_dir)?,
                (None, false) => {
                    erased::find(&ReadOnlyEmbeddedLog::open(&embedded_log_in(&config.data_dir))?)?
                }
            };
            let total: u64 = found.iter().map(|remains| remains.records).sum();
            let (field, summary) = if rewrite {
                ("removed", format!("removed {total} erased records"))
            } else {
                ("remaining", format!("the log still has {total} erased records"))
            };
            let lines = found.iter().map(|Remains { collection, records, oldest_erasure }| {
                format!("{collection}  records={records}  oldest_erasure={oldest_erasure}")
            });
            output.report(&json!({ field: total, "topics": found }), lines.chain([summary]))?;
            let cutoff = Timestamp::now().less(max_age.duration());
            ensure!(
                rewrite || found.iter().all(|remains| remains.oldest_erasure >= cutoff),
                MismatchError(format!(
                    "some records were erased more than {max_age} ago; \
                     stop the nodes, and run `scrollgate scrub --rewrite`"
                ))
            );
            Ok(())
        })
        .await
    }
}

fn rewrite_event() -> EventRecord {
    Event::now(COMMAND_LINE_ACTOR, "log.rewrite").into()
}

/// Rewrites the embedded log, and deletes the caches, whose free pages may hold erased objects too.
fn rewrite_data_dir(path: &Path) -> Result<Vec<Remains>> {
    ensure!(
        embedded_log_in(path).exists(),
        "there is no log in {}; give --data-dir or --kafka",
        path.display()
    );
    let data_dir = DataDir::lock(path)?;
    for name in ["view", "rejects", "events", "consumers", "sources"] {
        let cache = data_dir.empty_cache(name)?;
        ensure!(!cache.exists(), "cannot delete {}", cache.display());
    }
    Ok(embedded::rewrite(&data_dir.embedded_log(), &rewrite_event())?)
}
