//! Starts the components of one node and connects them: the log, the control topic's in-memory
//! copy, the view, and the components of each role.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use backon::{ConstantBuilder, Retryable};
use scrollgate_bucket::Bucket;
use scrollgate_control::{
    Catalog, CollectionSettings, Control, Error, SchemaMode, ShorteningPolicy,
};
use scrollgate_gateway::{Gateway, PublicUrl, ShardSettings};
use scrollgate_ingest::{IngestWorker, Intake};
use scrollgate_log::{
    DEFAULT_EVENT_RETENTION, Error::BadTopic, Log, embedded::EmbeddedLog, format::Event,
    kafka::KafkaLog,
};
use scrollgate_runtime::{Classify, TaskGroup};
use scrollgate_services::{EventLog, Services, TopicMonitor};
use scrollgate_snapshots::{Schedule, Snapshots};
use scrollgate_sources::{Source, SourceName, SourceStatuses, Webhooks};
use scrollgate_view::{View, ViewContents};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    DataDir,
    startup::{Connection, Startup},
};
use crate::config::{CONFIGURATION_ACTOR, Config, Role};

/// How long each start-up step that needs Kafka is retried, because Kafka may still be starting.
const STARTUP_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The running components of a `serve` process, which its routes use.
pub struct Node {
    pub control: Arc<Control>,
    view: Arc<View>,
    /// Every node has an intake, because the gateway's admin API also writes to the inbox.
    pub intake: Arc<Intake>,
    /// The status reports of the sources.
    pub statuses: Arc<SourceStatuses>,
    /// The worker, and the receiver of its shims' webhooks. Set if the node has the `ingest` role.
    pub ingest: Option<(IngestWorker, Arc<Webhooks>)>,
    /// Set if the node has the `gateway` role.
    pub gateway: Option<Arc<Gateway>>,
}

impl Node {
    /// Starts the components in dependency order, with their threads and tasks in `tasks`. Does not
    /// wait for the view to catch up: [`Node::check_ready`] reports that.
    pub async fn start(
        config: &Config,
        public_url: PublicUrl,
        data_dir: &DataDir,
        startup: &Startup,
        draining: &CancellationToken,
        tasks: &TaskGroup,
    ) -> Result<Self> {
        let retention_interval = config.retention_interval.0;
        let sources = config.parse_sources()?;
        let log = open_log(config, data_dir, startup, tasks).await?;
        let control = Control::start(&log, tasks)?;
        if config.await_import == Some(true) {
            control.expect_import();
        }
        let backup_max_age = config.backup_max_age.as_ref().map(|age| age.duration());
        scrollgate_control::register_backup_metrics(backup_max_age);
        let topics = TopicMonitor::start(&log, &control, retention_interval, tasks);
        let events = Arc::new(EventLog::new(&log, &control, &topics));
        if config.has_role(Role::Gateway) {
            events.start_retention(config.event_retention(), tasks).await;
        }
        startup.connected.get_or_init(|| Connection {
            control: Arc::clone(&control),
            topics: Arc::clone(&topics),
            events: Arc::clone(&events),
        });
        wait_for_control(&control, &topics, startup).await?;
        let earlier_catalog = control.catalog();
        retry_transient(startup, || set_up_collections(config, &sources, &*log, &control)).await?;
        let catalog = control.catalog();
        topics.check().await;
        record_configured_changes(config, &earlier_catalog, &catalog, &events, startup).await?;

        let shards = ShardSettings { urls: config.shards.to_vec(), own: config.shard.unwrap_or(0) };
        let is_worker = config.has_role(Role::Ingest);
        let placement = super::placement::settings(config, &sources, data_dir)?;
        let needs_all = is_worker && placement.as_ref().is_none_or(|it| it.reads_every_lane);
        // A gateway always copies the lanes of its shard. A worker on Kafka is given its lanes later.
        let is_served = |lane| config.has_role(Role::Gateway) && shards.holds(lane);
        let fixed = (0..log.lanes()).filter(|&lane| needs_all || is_served(lane)).collect();
        let snapshots = open_snapshots(config, &control)?;
        let copy_source = snapshots.as_ref().map(|it| it.loader(&log, &control, tasks));
        let followed_lanes = scrollgate_view::LaneSelection { fixed, is_worker, copy_source };
        // A gateway needs the lines that it serves. A writer needs only each id's latest state,
        // but some sources read the stored objects.
        let read_back: BTreeSet<_> =
            sources.values().flat_map(Source::collections_read_back).cloned().collect();
        let contents = if config.has_role(Role::Gateway) {
            ViewContents::Lines
        } else if read_back.is_empty() {
            ViewContents::LatestStates
        } else {
            ViewContents::LinesOf(read_back)
        };
        let cache = data_dir.reusable_cache("view").await?;
        let view = View::start(
            &log,
            &control,
            &cache,
            (contents, followed_lanes),
            retention_interval,
            tasks,
        )?;
        if let Some(snapshots) = &snapshots {
            snapshots.start(&view, cache, tasks);
        }
        let services = Services::new(
            log,
            Arc::clone(&control),
            Arc::clone(&view),
            topics,
            events,
            retention_interval,
        );
        let intake = Intake::new(services.clone(), tasks);
        let statuses = SourceStatuses::new(Arc::clone(&services.log), &sources, tasks);
        let mut node = Self { control, view, intake, statuses, ingest: None, gateway: None };
        if config.has_role(Role::Gateway) {
            let served = (0..services.log.lanes()).filter(|&lane| shards.holds(lane)).collect();
            let limit = scrollgate_services::limit_writes_while_lagging(services.clone(), served);
            tasks.spawn("write limit", limit);
            let settings = scrollgate_gateway::GatewaySettings {
                shards,
                snapshots,
                auth: config.auth.clone(),
                requests_per_second: config.tenant_requests_per_second,
                streams: config.tenant_streams,
                hint_networks: config.hints_allow_networks.iter().map(|range| range.0).collect(),
                consumers_directory: data_dir.empty_cache("consumers")?,
                consumer_retention: config.consumer_retention.duration(),
                rejects_directory: data_dir.empty_cache("rejects")?,
                events_directory: data_dir.empty_cache("events")?,
                event_retention: config.event_retention().unwrap_or(DEFAULT_EVENT_RETENTION),
                public_url,
                portal: config.portal.clone(),
            };
            node.gateway = Some(Gateway::start(&services, settings, draining.clone(), tasks)?);
        }
        if config.has_role(Role::Ingest) {
            let start = || async {
                let placement = placement.clone();
                Ok(IngestWorker::start(services.clone(), &node.intake, placement, tasks).await?)
            };
            let ingest = retry_transient(startup, start).await?;
            let directory = data_dir.empty_cache("sources")?;
            let webhooks = scrollgate_sources::start(
                &sources,
                &services,
                (&ingest, &node.intake),
                &directory,
                tasks,
            )?;
            node.ingest = Some((ingest, webhooks));
        }
        Ok(node)
    }

    /// Checks whether the node is ready for requests. The error is the reason that `/readyz`
    /// reports.
    pub fn check_ready(&self) -> Result<(), String> {
        self.check_ready_for_import()?;
        // Without --await-import the node stays ready, so that the import can pass a load balancer.
        if self.control.expects_import() && self.control.awaits_import() {
            return Err(super::import_gate::AWAITING_IMPORT.into());
        }
        Ok(())
    }

    /// Does the same as [`Self::check_ready`], except that the node may be waiting for an import.
    pub fn check_ready_for_import(&self) -> Result<(), String> {
        self.control.check_complete().map_err(|reason| reason.to_string())?;
        self.view.check_ready()?;
        self.ingest.as_ref().map_or(Ok(()), |(ingest, _)| ingest.check_ready())
    }
}

/// Connects to Kafka if it is configured, and otherwise opens the embedded log.
async fn open_log(
    config: &Config,
    data_dir: &DataDir,
    startup: &Startup,
    tasks: &TaskGroup,
) -> Result<Arc<dyn Log>> {
    // A source can read from Kafka even if the log is embedded.
    scrollgate_log::kafka::register_metrics();
    let Some(settings) = config.kafka_settings()? else {
        let directory = data_dir.embedded_log();
        tracing::info!(
            "--kafka is not set, so data is stored in the embedded log in {}",
            directory.display()
        );
        return Ok(Arc::new(EmbeddedLog::open(&directory, config.lanes, tasks)?));
    };
    tracing::info!(brokers = settings.brokers, "connecting to Kafka");
    Ok(Arc::new(
        retry_transient(startup, || async { Ok(KafkaLog::connect(settings.clone()).await?) })
            .await?,
    ))
}

/// Returns `None` unless `--snapshots` is set. This does not contact the object store.
fn open_snapshots(config: &Config, control: &Control) -> Result<Option<Arc<Snapshots>>> {
    scrollgate_snapshots::register_metrics();
    let Some(location) = config.snapshot_location()? else { return Ok(None) };
    let bucket = Bucket::open(&location).map_err(|error| anyhow::anyhow!("snapshots: {error}"))?;
    tracing::info!("snapshots are kept in {location}");
    if control.level() < 2 {
        tracing::warn!("no snapshots are saved at format level 1; run `scrollgate upgrade`");
    }
    let (interval, retention) = (config.snapshot_interval.0, config.snapshot_retention.0);
    Ok(Some(Snapshots::new(bucket, Schedule { interval, retention })))
}

/// Waits until the node has a complete copy of the control topic.
///
/// If records are missing, this waits for an operator without a timeout. Exiting would take away the
/// route that repairs the topic.
async fn wait_for_control(
    control: &Control,
    topics: &TopicMonitor,
    startup: &Startup,
) -> Result<()> {
    retry_transient(startup, || control.check_copy()).await?;
    if control.check_complete().is_err() {
        topics.check().await;
    }
    while let Err(reason) = control.check_complete() {
        startup.report_delay(reason);
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(())
}

/// Sets up the topic of every existing collection, and then creates or updates the collections that the
/// configuration file declares.
///
/// A fault in an existing collection's topic affects only that collection, and [`TopicMonitor`] reports it.
async fn set_up_collections(
    config: &Config,
    sources: &BTreeMap<SourceName, Source>,
    log: &dyn Log,
    control: &Control,
) -> Result<(), Error> {
    control.catch_up().await?;
    let catalog = control.catalog();
    for (name, collection) in catalog.iter() {
        match log.ensure_history(name, collection.history.duration()).await {
            Err(BadTopic(_)) => {}
            result => result?,
        }
    }
    // Claim a PostgreSQL source's collections now, so that no node is ready while their empty feeds could
    // be certified. A claim needs format level 2, but a new collection can start as loading without one.
    let mut collections = config.collections.clone();
    for (source, settings) in sources {
        for name in settings.claimed_collections() {
            if catalog.contains_key(name) || collections.contains_key(name) {
                let settings: &mut CollectionSettings =
                    collections.entry(name.clone()).or_default();
                settings.loading = Some(true);
                settings.source = (control.level() >= 2).then(|| source.clone());
            }
        }
    }
    for (name, mut settings) in collections {
        // Such a schema restricts nothing, and the upgrade that it needs takes a running node.
        if settings.schema_mode == Some(SchemaMode::Warn) && control.level() < 2 {
            tracing::warn!(collection = %name, "the configured schema was not applied; run `scrollgate upgrade`, and restart this node");
            (settings.schema, settings.schema_mode) = (None, None);
        }
        match control.put_collection(&name, settings, ShorteningPolicy::Skip).await {
            Err(Error::Log(BadTopic(fault))) if catalog.contains_key(&name) => {
                tracing::warn!(collection = %name, "the configured settings were not applied: {fault}");
            }
            result => drop(result?),
        }
    }
    Ok(())
}

/// Records an event for each of the configuration file's collections that this start has changed.
async fn record_configured_changes(
    config: &Config,
    before: &Catalog,
    after: &Catalog,
    events: &EventLog,
    startup: &Startup,
) -> Result<(), Error> {
    for name in config.collections.keys().filter(|&name| before.get(name) != after.get(name)) {
        let target = Some(name.to_string());
        let event = Event { target, ..Event::now(CONFIGURATION_ACTOR, "collection.put") };
        retry_transient(startup, || async { Ok(events.record(event.clone()).await?) }).await?;
    }
    Ok(())
}

/// Runs a start-up step, and retries transient errors for up to [`STARTUP_RETRY_TIMEOUT`].
async fn retry_transient<T, F: Future<Output = Result<T, Error>>>(
    startup: &Startup,
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let deadline = Instant::now() + STARTUP_RETRY_TIMEOUT;
    attempt
        .retry(ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times())
        .when(|error| error.is_transient() && Instant::now() < deadline)
        .notify(|error, _| startup.report_delay(error))
        .await
}
