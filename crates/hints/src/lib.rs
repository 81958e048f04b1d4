//! Sends hints: webhooks without data, which tell a tenant that one of its feeds has changed.
//!
//! [`Hints`] starts the sending on a gateway. It also validates the URLs of new endpoints, and
//! returns each endpoint's [`DeliveryState`], which includes its last [`Attempt`]. The endpoints
//! themselves are stored by the `control` crate, and their routes are in the `gateway` crate.
//!
//! # Threads and tasks
//!
//! The gateways of a shard divide its lanes among them through a consumer group. On each gateway:
//!
//! - The dispatcher thread watches the view for changed feeds, and enqueues hints with the
//!   `HintSender` of each feed's lane.
//! - A sender runs one task for each endpoint that has a hint to send or to retry.
//! - A cleanup task removes the records of endpoints that have ended.
//! - A tailer keeps a copy of all delivery states from the state topic.
//!
//! # Invariants
//!
//! - A hint follows every change to a feed, even across restarts. Pending hints are not stored.
//!   Instead, a gateway that is assigned a lane sends one hint to each of the lane's endpoints.
//! - A sender has at most one request in progress for each endpoint. An endpoint for all of a
//!   partner's tenants counts as one for each tenant (see `shared.rs`).
//! - Hints are sent only to public addresses, and to networks that the operator has allowed.

mod addresses;
mod cleanup;
mod dispatcher;
mod dns;
mod metrics;
mod outcomes;
mod request;
mod secret;
mod sender;
mod shared;

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;
use scrollgate_control::EndpointId;
use scrollgate_log::{Assignment, Lane, NotCaughtUp};
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;

use addresses::AddressFilter;
use outcomes::DeliveryStates;
pub use outcomes::{Attempt, DeliveryState};
use request::HintClient;
pub use secret::{check_secret, new_secret};

/// The hint service of one gateway.
pub struct Hints {
    services: Services,
    /// The number of the shard that this gateway belongs to.
    shard: u32,
    shard_count: u32,
    client: HintClient,
    delivery_states: DeliveryStates,
    shared_endpoints: shared::SharedEndpoints,
}

impl Hints {
    /// Starts sending hints. They may go to public addresses and to `allowed_networks`.
    pub fn start(
        services: &Services,
        allowed_networks: &[IpNet],
        (shard, shard_count): (u32, u32),
        tasks: &TaskGroup,
    ) -> scrollgate_log::Result<Arc<Self>> {
        LazyLock::force(&metrics::METRICS);
        let hints = Arc::new(Self {
            services: services.clone(),
            shard,
            shard_count,
            client: HintClient::new(AddressFilter::new(allowed_networks))?,
            delivery_states: DeliveryStates::start(&services.log, tasks)?,
            shared_endpoints: Default::default(),
        });
        dispatcher::start(Arc::clone(&hints), tasks);
        Ok(hints)
    }

    /// Validates the URL of a new endpoint, and returns it in the normalised form to store. The
    /// error is the reason to send to the client.
    pub async fn check_url(&self, url: &str) -> Result<String, String> {
        Ok(self.client.filter.validate_url(url).await?.into())
    }

    /// Waits until [`Self::delivery_state`] reflects everything that any gateway recorded before this call.
    pub async fn catch_up(&self) -> Result<(), NotCaughtUp> {
        self.delivery_states.catch_up().await
    }

    /// Returns an endpoint's delivery state, or `None` if no attempt has been recorded yet.
    pub fn delivery_state(&self, endpoint: &EndpointId) -> Option<DeliveryState> {
        self.delivery_states.get(endpoint)
    }

    /// Returns the lanes whose hints this gateway sends.
    ///
    /// The shard's consumer group assigns all partition numbers, although the shard holds only some
    /// of the lanes. Partition *n* therefore stands for the shard's *n*th lane, and partitions beyond
    /// the shard's last lane are ignored.
    fn assigned_lanes(&self, assignment: &Assignment) -> BTreeSet<Lane> {
        let partitions = assignment.borrow().clone().unwrap_or_default();
        let lanes = partitions.into_iter().map(|index| index * self.shard_count + self.shard);
        lanes.filter(|&lane| lane < self.services.log.lanes()).collect()
    }
}
