//! The gateway role: tenants read their feeds here, and the provider administers them.
//!
//! A gateway knows nothing about readers, and its directory can be deleted at any time.

mod access;
mod admin;
mod feed;
mod metrics;
mod rejects;

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use scrollgate_control::Control;
use scrollgate_log::Background;
use scrollgate_view::{Services, View};
use scrollgate_web::Tokens;
use tokio_util::sync::CancellationToken;

pub use admin::routes as admin_routes;
pub use feed::routes as feed_routes;
use rejects::Rejects;

pub struct Gateway {
    control: Arc<Control>,
    view: Arc<View>,
    tokens: Arc<Tokens>,
    rejects: Rejects,
    draining: CancellationToken,
}

impl Gateway {
    /// `draining` ends streams between lines, and has long polls answered at once.
    pub fn start(
        services: &Services,
        tokens: Arc<Tokens>,
        rejects_directory: &Path,
        draining: CancellationToken,
        background: &Background,
    ) -> scrollgate_log::Result<Arc<Self>> {
        LazyLock::force(&metrics::METRICS);
        let Services { log, control, view } = services.clone();
        let rejects = Rejects::start(&log, rejects_directory, background)?;
        Ok(Arc::new(Self { control, view, tokens, rejects, draining }))
    }
}
