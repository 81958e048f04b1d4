//! Hints: webhooks without content that say "read your feed".
//!
//! Gateways share the lanes, and each sends the hints of its own. No progress is stored. Instead, a
//! lane's new sender hints each of its endpoints once.

mod addresses;
mod courier;
mod dispatcher;
mod metrics;
mod outcomes;
mod request;

use std::sync::{Arc, LazyLock};

use ipnet::IpNet;
use scrollgate_control::EndpointId;
use scrollgate_log::{Background, NotFresh};
use scrollgate_view::Services;

use addresses::Guard;
use outcomes::Outcomes;
pub use outcomes::{Attempt, Outcome};
use request::Dialler;
pub use request::new_secret;

pub struct Hints {
    services: Services,
    /// This gateway's, of so many.
    shard: u32,
    shards: u32,
    dialler: Dialler,
    outcomes: Outcomes,
}

impl Hints {
    /// `networks` may be dialled beside the public addresses.
    pub fn start(
        services: &Services,
        networks: &[IpNet],
        (shard, shards): (u32, u32),
        background: &Background,
    ) -> scrollgate_log::Result<Arc<Self>> {
        LazyLock::force(&metrics::METRICS);
        let hints = Arc::new(Self {
            services: services.clone(),
            shard,
            shards,
            dialler: Dialler::new(Guard::new(networks))?,
            outcomes: Outcomes::start(&services.log, background)?,
        });
        dispatcher::start(Arc::clone(&hints), background);
        Ok(hints)
    }

    /// Gives the URL in the form to store, or says what is wrong with it.
    pub async fn check_url(&self, url: &str) -> Result<String, String> {
        Ok(self.dialler.guard.admit(url).await?.into())
    }

    /// Waits until [`Self::outcome`] has all that any gateway has recorded.
    pub async fn catch_up(&self) -> Result<(), NotFresh> {
        self.outcomes.catch_up().await
    }

    pub fn outcome(&self, endpoint: &EndpointId) -> Option<Outcome> {
        self.outcomes.of(endpoint)
    }
}
