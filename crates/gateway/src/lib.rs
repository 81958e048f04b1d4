//! The gateway role: the HTTP routes through which tenants read their feeds and manage their hint
//! endpoints, and through which the provider administers the deployment.
//!
//! [`Gateway`] is the state that all routes share. [`tenant_routes`] returns the routes for the
//! public listener, and [`admin_routes`] those for the private listener.
//!
//! To follow a read through the code, start at `read_feed` in `feed/mod.rs`. The `access` module
//! authenticates the request, `feed/read_path.rs` authorises it, and `feed/reader.rs` builds pages
//! from the view. If another shard holds the tenant, the `forwarding` module sends the request
//! there instead.
//!
//! # Tasks
//!
//! Handlers run on tokio's async workers, and move slow reads of the view to blocking threads.
//! [`Gateway::start`] also starts the hint senders, the indexers of rejects and events and, if they
//! are configured, the periodic JWKS refresh and the clean-up of the rate limiter. A stream or long
//! poll whose credential the forward endpoint accepted has a task that revalidates it.
//!
//! # Invariants
//!
//! - No read depends on a reader's stored progress, so any gateway can continue from any cursor. The
//!   `consumers` module records positions only to list them. A gateway's data directory holds only
//!   caches, and can be deleted at any time.
//! - Every route that returns a tenant's feed goes through `feed/read_path.rs`, except
//!   `/admin/export` and `/admin/backup`, which read all tenants.
//! - A gateway never responds with 401, 404 or 410 merely because it lags behind the log. It
//!   catches up first, or responds with 503.
//! - A request is forwarded between shards at most once.

mod access;
mod admin;
mod console;
mod consumers;
mod feed;
mod forwarding;
mod hints;
mod memory;
mod metrics;
mod portal;
mod quotas;
mod shards;
mod time_index;

use std::{
    path::PathBuf,
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::FutureExt;
use ipnet::IpNet;
use scrollgate_control::{Catalog, Collection, Control};
use scrollgate_hints::Hints;
use scrollgate_log::{Error, NotCaughtUp, REJECTS_RETENTION, ReadBarrier, Topic};
use scrollgate_protocol::Tenant;
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;
use scrollgate_snapshots::Snapshots;
use scrollgate_view::View;
use scrollgate_web::{Code, Problem};
use tokio_util::sync::CancellationToken;
use utoipa_axum::router::OpenApiRouter;

pub use crate::admin::ImportPart;
pub use crate::{
    access::AuthSettings,
    admin::{routes as admin_routes, with_tenant_alias},
    console::{console_routes, portal_page_routes},
    feed::{DIRECT_ROUTE, NO_BUFFERING, is_direct_read, read_directly},
    forwarding::Relayed,
    portal::{PortalSettings, PublicUrl},
    shards::{FORWARDED_PATH_PREFIX, ShardSettings},
};
use crate::{
    access::{Access, Authenticator},
    consumers::ConsumerTracker,
    quotas::Quotas,
    shards::Shards,
    time_index::TimeIndex,
};

/// The configuration of a [`Gateway`].
pub struct GatewaySettings {
    pub auth: AuthSettings,
    /// The number of requests that each tenant may send per second, or 0 for no limit.
    pub requests_per_second: u32,
    /// The number of streams and long polls that each tenant may have open, or 0 for no limit.
    pub streams: u32,
    /// The non-public networks to which hints may be sent.
    pub hint_networks: Vec<IpNet>,
    pub shards: ShardSettings,
    /// Where the local index of the rejects topic is stored. It is rebuilt at every start.
    pub rejects_directory: PathBuf,
    /// The same for the events topic.
    pub events_directory: PathBuf,
    /// For how long events are listed.
    pub event_retention: Duration,
    /// Where the local index of the consumers topic is stored.
    pub consumers_directory: PathBuf,
    /// For how long a consumer is listed after its last read. Zero turns the tracking off.
    pub consumer_retention: Duration,
    pub public_url: PublicUrl,
    pub portal: PortalSettings,
    /// `None` if snapshots are turned off.
    pub snapshots: Option<Arc<Snapshots>>,
}

/// The state that all of a gateway's routes share.
pub struct Gateway {
    services: Services,
    control: Arc<Control>,
    view: Arc<View>,
    authenticator: Authenticator,
    quotas: Quotas,
    hints: Arc<Hints>,
    /// `None` if consumers are not tracked.
    consumers: Option<Arc<ConsumerTracker>>,
    rejects: TimeIndex,
    events: TimeIndex,
    lane_copies: admin::LaneCopies,
    public_url: PublicUrl,
    portal: PortalSettings,
    snapshots: Option<Arc<Snapshots>>,
    shards: Shards,
    /// Cancelled when the node begins to shut down.
    draining: CancellationToken,
}

/// Returns the routes that tenants call on the public listener.
pub fn tenant_routes() -> OpenApiRouter<Arc<Gateway>> {
    feed::routes().merge(hints::routes()).merge(portal::routes()).merge(consumers::portal_routes())
}

impl Gateway {
    /// Creates the gateway, and starts its background tasks in `tasks`.
    ///
    /// When `draining` is cancelled, streams end at the next line boundary, and long polls respond
    /// immediately.
    pub fn start(
        services: &Services,
        settings: GatewaySettings,
        draining: CancellationToken,
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<Arc<Self>> {
        LazyLock::force(&metrics::METRICS);
        let Services { log, control, view, .. } = services.clone();
        Ok(Arc::new(Self {
            quotas: Quotas::start(&settings, tasks),
            hints: Hints::start(
                services,
                &settings.hint_networks,
                (settings.shards.own, settings.shards.count()),
                tasks,
            )?,
            consumers: ConsumerTracker::start(
                services,
                &settings.shards,
                settings.consumer_retention,
                &settings.consumers_directory,
                tasks,
            )?,
            rejects: TimeIndex::start(
                &log,
                &Topic::Rejects,
                REJECTS_RETENTION,
                admin::index_reject,
                &settings.rejects_directory,
                tasks,
            )?,
            events: TimeIndex::start(
                &log,
                &Topic::Events,
                settings.event_retention,
                admin::index_event,
                &settings.events_directory,
                tasks,
            )?,
            lane_copies: admin::LaneCopies::new(&log, tasks),
            authenticator: Authenticator::start(&control, settings.auth, tasks)
                .map_err(|error| Error::unavailable("set up TLS", error))?,
            shards: Shards::new(settings.shards)
                .map_err(|error| Error::unavailable("set up TLS", error))?,
            public_url: settings.public_url,
            portal: settings.portal,
            snapshots: settings.snapshots,
            services: services.clone(),
            control,
            view,
            draining,
        }))
    }

    /// Looks up a collection that the credential may read. A collection that is hidden from the
    /// credential gets the same 404 as one that does not exist, so that its existence is not revealed.
    async fn readable_collection(
        &self,
        access: &Access,
        name: &str,
    ) -> Result<Arc<Collection>, Problem> {
        let find =
            |catalog: &Catalog| catalog.get(name).filter(|found| access.sees(found)).cloned();
        if !access.may_read(name) {
            return Err(collection_not_found());
        }
        if let Some(found) = find(&*self.control.complete_catalog()?) {
            return Ok(found);
        }
        // The collection, or its projection, may just have been created on another node.
        Box::pin(self.control.catch_up()).await?;
        find(&*self.control.complete_catalog()?).ok_or_else(collection_not_found)
    }

    /// Waits until this node has caught up with the tenant's lane and with the control topic. The
    /// control topic is needed because a collection may just have been removed or set to loading.
    async fn catch_up(&self, tenant: &Tenant, barrier: ReadBarrier) -> Result<(), NotCaughtUp> {
        // One request to Kafka usually answers both barriers, and a join would wake the task for each. So
        // this only queues the query for the control topic, and takes its answer after the lane's.
        let mut control = pin!(self.control.catch_up());
        let immediate_result = control.as_mut().now_or_never();
        self.view.catch_up(self.view.lane_of(tenant), barrier).await?;
        match immediate_result {
            Some(result) => result,
            None => control.await,
        }
    }

    /// Waits until this node has caught up with every lane of its shard and with the control topic.
    async fn catch_up_with_own_lanes(&self) -> Result<(), NotCaughtUp> {
        let lanes = self.own_lanes().map(|lane| self.view.catch_up(lane, ReadBarrier::Watermark));
        tokio::try_join!(self.control.catch_up(), futures_util::future::try_join_all(lanes))?;
        Ok(())
    }
}

fn collection_not_found() -> Problem {
    Code::NotFound.because(
        "there is no such collection, or your credential may not read it; \
         `GET /feed` lists the collections that you can read",
    )
}
