//! The gateway role: tenants read their feeds here, and the provider administers them.
//!
//! A gateway knows nothing about readers, and its directory can be deleted at any time.

mod access;
mod admin;
mod console;
mod feed;
mod hints;
mod metrics;
mod quotas;
mod rejects;
mod shards;

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;
use scrollgate_control::{Collection, Collections, Control};
use scrollgate_hints::Hints;
use scrollgate_log::{Background, Error, NotFresh, Proof};
use scrollgate_protocol::Tenant;
use scrollgate_view::{Services, View};
use scrollgate_web::{Code, Problem, Tokens};
use tokio_util::sync::CancellationToken;
use utoipa_axum::router::OpenApiRouter;

pub use access::AuthSettings;
use access::{Access, Doorman};
pub use admin::routes as admin_routes;
use quotas::Quotas;
use rejects::Rejects;
pub use shards::ShardSettings;
use shards::Shards;

pub struct Settings {
    pub tokens: Arc<Tokens>,
    pub auth: AuthSettings,
    /// Each tenant's quotas. 0 lifts one.
    pub requests_per_second: u32,
    pub streams: u32,
    pub hint_networks: Vec<IpNet>,
    pub shards: ShardSettings,
    pub rejects_directory: PathBuf,
}

pub struct Gateway {
    services: Services,
    control: Arc<Control>,
    view: Arc<View>,
    tokens: Arc<Tokens>,
    doorman: Doorman,
    quotas: Quotas,
    hints: Arc<Hints>,
    rejects: Rejects,
    shards: Shards,
    draining: CancellationToken,
}

pub fn tenant_routes() -> OpenApiRouter<Arc<Gateway>> {
    feed::routes().merge(hints::routes())
}

impl Gateway {
    /// `draining` ends streams between lines, and has long polls answered at once.
    pub fn start(
        services: &Services,
        settings: Settings,
        draining: CancellationToken,
        background: &Background,
    ) -> scrollgate_log::Result<Arc<Self>> {
        LazyLock::force(&metrics::METRICS);
        let Services { log, control, view, .. } = services.clone();
        Ok(Arc::new(Self {
            quotas: Quotas::start(&settings, background),
            hints: Hints::start(
                services,
                &settings.hint_networks,
                (settings.shards.own, settings.shards.count()),
                background,
            )?,
            rejects: Rejects::start(&log, &settings.rejects_directory, background)?,
            doorman: Doorman::start(&control, settings.auth, background)
                .map_err(|error| Error::unavailable("set up TLS", error))?,
            shards: Shards::new(settings.shards)
                .map_err(|error| Error::unavailable("set up TLS", error))?,
            tokens: settings.tokens,
            services: services.clone(),
            control,
            view,
            draining,
        }))
    }

    /// One that is out of scope looks like one that does not exist.
    async fn collection_for(
        &self,
        access: &Access,
        name: &str,
    ) -> Result<Arc<Collection>, Problem> {
        let found = if access.may_read(name) { self.control.collection(name).await? } else { None };
        found.ok_or_else(no_collection)
    }

    /// With control too, because a collection may have been removed or set loading a moment ago.
    async fn catch_up(&self, tenant: &Tenant, proof: Proof) -> Result<(), NotFresh> {
        let lane = self.view.catch_up(self.view.lane_of(tenant), proof);
        tokio::try_join!(self.control.catch_up(), lane).map(drop)
    }

    async fn catch_up_with_own_lanes(&self) -> Result<(), NotFresh> {
        let lanes = self.own_lanes().map(|lane| self.view.catch_up(lane, Proof::Watermark));
        tokio::try_join!(self.control.catch_up(), futures_util::future::try_join_all(lanes))
            .map(drop)
    }

    /// Gives collections that stood the same before and after catching up, so that one which is not
    /// loading has all of its changes in the view.
    async fn fresh_collections(&self, tenant: &Tenant) -> Result<Collections, NotFresh> {
        loop {
            let before = self.control.collections();
            self.catch_up(tenant, Proof::Watermark).await?;
            if Arc::ptr_eq(&before, &self.control.collections()) {
                return Ok(before);
            }
        }
    }
}

fn no_collection() -> Problem {
    Code::NotFound.because("there is no such collection for you; `GET /feed` lists them")
}
