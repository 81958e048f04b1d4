//! The shim, which builds feeds from an *upstream service* that offers only webhooks and a list API.
//!
//! The data in a webhook is never published, because webhooks can arrive late or out of order.
//! Instead, [`webhook`] stores a marker that says which object is *dirty*, and [`worker`] fetches the
//! object's current state. In addition, [`scheduler`] starts a periodic [`sweep`] of each feed, which
//! lists all objects to find the changes that no webhook reported. The [`guard`] stops a feed's changes
//! if they look like lost access or a mass delete.
//!
//! A shim has a single part. Its thread sends one request at a time and commits the results in the
//! same order, so an older response never overwrites a newer one.

mod api;
mod event;
mod github;
mod guard;
mod heartbeat;
mod holds;
mod paging;
mod recognition;
mod reply;
mod scheduler;
mod scratch;
mod settings;
pub mod signature;
pub mod state;
pub mod stripe;
mod sweep;
mod tenants;
mod volatile;
pub mod webhook;
mod worker;

use std::{collections::BTreeMap, env, time::Duration};

use anyhow::{Context, Result, anyhow};
use secrecy::SecretString;

use crate::{WorkerResources, context::SourceContext, runner::Connector, status::StatusReporter};
use api::UpstreamApi;
use heartbeat::HeartbeatWriter;
use holds::Holds;
use scheduler::SweepScheduler;
pub use settings::ShimSettings;
use worker::ShimWorker;

/// The number of a shim's only part.
pub const SHIM_PART: u32 = 0;
/// How long an idle shim waits for new dirty markers before it checks for other work.
const IDLE_POLL_TIMEOUT: Duration = Duration::from_millis(200);

/// A `shim` or `stripe` source. The webhook route and the thread of the source's part share it.
pub struct Shim {
    settings: ShimSettings,
    api: UpstreamApi,
    /// A webhook is accepted if it is signed with any of these, so that a secret can be rotated.
    webhook_secrets: Vec<SecretString>,
}

impl Shim {
    /// Reads and validates the secrets in the environment variables that the settings name.
    pub fn new(settings: &ShimSettings) -> Result<Self> {
        let read_secret = |setting: &str, variable: &str| {
            let value = env::var(variable).ok().filter(|value| !value.trim().is_empty());
            value.with_context(|| {
                format!("{setting}: the environment variable that this setting names is not set")
            })
        };
        let webhook_secrets: Vec<SecretString> =
            read_secret("webhook_secret_env", &settings.webhook_secret_env)?
                .split(',')
                .map(str::trim)
                .filter(|secret| !secret.is_empty())
                .map(Into::into)
                .collect();
        for secret in &webhook_secrets {
            settings.signature.hmac_key(secret).context("webhook_secret_env")?;
        }
        let api_key = read_secret("api_key_env", &settings.api_key_env)?;
        let api = UpstreamApi::new(settings, api_key.trim().into())?;
        Ok(Self { settings: settings.clone(), api, webhook_secrets })
    }
}

impl Connector for Shim {
    fn check_collections(&self, resources: &WorkerResources) -> Result<()> {
        let mut types = self.settings.types.values();
        types
            .try_for_each(|object_type| resources.ensure_collection_exists(&object_type.collection))
    }

    fn selected_fields(&self) -> BTreeMap<String, Vec<String>> {
        let types = self.settings.types.values();
        types.filter_map(|it| Some((it.collection.to_string(), it.fields.names()?))).collect()
    }

    fn part_count(&self) -> Result<u32> {
        Ok(1)
    }

    /// Alternates between fetching dirty objects and advancing a sweep, so that neither starves the
    /// other.
    fn run_part(
        &self,
        _part: u32,
        context: &mut SourceContext,
        reporter: &mut StatusReporter,
    ) -> Result<()> {
        let Some(mut heartbeat) = HeartbeatWriter::start(context)? else { return Ok(()) };
        let mut worker = ShimWorker::new(&self.settings, &self.api, context, reporter)?;
        let mut scheduler = SweepScheduler::default();
        let mut is_busy = true;
        let mut had_lasting_error = false;
        while !worker.context.tasks.is_stopping() {
            // A commit that succeeded but was slow only requires a new producer. Take over here
            // instead of returning, which would drop the sweep that is in progress.
            if worker.context.needs_takeover() {
                worker.context.take_over()?;
                // A sweep must not continue after a page whose changes may have been lost.
                if worker.context.is_last_commit_superseded()? {
                    return Ok(());
                }
                worker.holds = Holds::load(worker.context)?;
            }
            heartbeat.write_if_due(worker.context);
            worker.context.poll_state(if is_busy { Duration::ZERO } else { IDLE_POLL_TIMEOUT })?;
            is_busy = worker.fetch_dirty_objects()?;
            if !worker.context.needs_takeover() {
                is_busy |= scheduler.step(&mut worker)?;
            }
            worker.reporter.set_holds(worker.holds.count(), worker.holds.statuses());
            let sweep_error = worker.sweep_errors.values().next().map(|error| anyhow!("{error}"));
            let has_lasting_error = worker.holds.count() > 0 || sweep_error.is_some();
            let request_error = worker.request_error.take();
            if worker.holds.count() > 0 {
                if let Some(error) = request_error {
                    tracing::warn!(source = &*worker.context.name, "{error:#}");
                }
                worker.reporter.report_holds();
            } else if let Some(error) = request_error.or(sweep_error) {
                worker.reporter.report_error(&error);
            } else if is_busy || had_lasting_error {
                worker.reporter.report_running();
            } else {
                worker.reporter.publish_if_due();
            }
            had_lasting_error = has_lasting_error;
        }
        Ok(())
    }
}
