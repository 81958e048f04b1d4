//! Enqueues hints when a feed changes, when an endpoint is added, and when this gateway is assigned
//! a lane.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use scrollgate_control::Endpoint;
use scrollgate_log::{Assignment, ConsumerGroup, Lane};
use scrollgate_protocol::{Feed, Tenant};
use scrollgate_runtime::TaskGroup;
use scrollgate_services::Services;
use scrollgate_view::ChangedFeed;
use tokio::time::sleep;

use crate::{Hints, cleanup, metrics::METRICS, sender::HintSender};

/// The hints for the endpoints of newly assigned lanes are spread out to about this many a second.
const INITIAL_HINTS_PER_SECOND: f64 = 200.0;

/// Spawns the dispatcher thread, which joins the consumer group and starts the cleanup task.
pub fn start(hints: Arc<Hints>, tasks: &TaskGroup) {
    tasks.spawn_thread("hints", move |tasks| {
        let Services { log, view, .. } = &hints.services;
        // Join only when the view has caught up. A gateway that is still rebuilding its view does
        // not see new changes, and must not take lanes away from gateways that do.
        for &lane in view.followed() {
            tasks.block_on(view.wait_for(lane, |status| status.settled));
        }
        let group =
            ConsumerGroup::HintSenders { shard: hints.shard, shard_count: hints.shard_count };
        let assignment = log.join_group(group, tasks)?;
        tasks.spawn("hint cleanup", cleanup::run(Arc::clone(&hints), assignment.clone()));
        let dispatcher = Dispatcher { hints, senders: BTreeMap::new() };
        tasks.block_on(dispatcher.run(assignment, tasks));
        scrollgate_log::Result::<()>::Ok(())
    });
}

struct Dispatcher {
    hints: Arc<Hints>,
    /// One sender for each lane that is assigned to this gateway.
    senders: BTreeMap<Lane, HintSender>,
}

impl Dispatcher {
    async fn run(mut self, mut assignment: Assignment, tasks: &TaskGroup) {
        let Services { control, view, .. } = self.hints.services.clone();
        view.changed_feeds().subscribe();
        control.new_endpoints().subscribe();
        // Make the loop apply the initial assignment too.
        assignment.mark_changed();
        loop {
            tokio::select! {
                Ok(()) = assignment.changed() => self.apply_assignment(&assignment, tasks).await,
                changed_feeds = view.changed_feeds().recv() => {
                    for (feed, trace) in &changed_feeds {
                        self.wait_for_settings(feed).await;
                        self.enqueue_for_feed(feed, trace.as_deref());
                    }
                }
                new_endpoints = control.new_endpoints().recv() => {
                    for endpoint in new_endpoints.keys().filter_map(|id| control.endpoint(id)) {
                        self.enqueue_all_collections(&endpoint, Duration::ZERO);
                        self.enqueue_all_tenants(&endpoint, |lane| self.senders.contains_key(&lane));
                    }
                }
            }
        }
    }

    /// Stops the senders of the lanes that this gateway has lost, and starts senders for new lanes.
    async fn apply_assignment(&mut self, assignment: &Assignment, tasks: &TaskGroup) {
        let Services { control, view, .. } = &self.hints.services;
        // A lane's previous sender may have disabled endpoints, which must not get another hint.
        while self.hints.delivery_states.catch_up().await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
        let mut new_lanes = self.hints.assigned_lanes(assignment);
        for (_, sender) in self.senders.extract_if(.., |lane, _| !new_lanes.contains(lane)) {
            sender.stop();
        }
        new_lanes.retain(|lane| !self.senders.contains_key(lane));
        for &lane in &new_lanes {
            self.senders.insert(lane, HintSender::new(Arc::clone(&self.hints), tasks));
        }
        METRICS.lanes.set(self.senders.len() as i64);

        // The previous sender's pending hints were not stored, so hint every endpoint once.
        let endpoints = control.all_endpoints(|tenant| new_lanes.contains(&view.lane_of(tenant)));
        for (endpoint, index) in endpoints.iter().zip(0_u32..) {
            let delay = Duration::from_secs_f64(f64::from(index) / INITIAL_HINTS_PER_SECOND);
            self.enqueue_all_collections(endpoint, delay);
        }
        for endpoint in control.all_endpoints(|_| true) {
            self.enqueue_all_tenants(&endpoint, |lane| new_lanes.contains(&lane));
        }
    }

    /// If the endpoint covers all of a partner's tenants, hints each of them that is in a selected lane.
    fn enqueue_all_tenants(&self, endpoint: &Endpoint, is_selected: impl Fn(Lane) -> bool) {
        if !endpoint.covers_all_tenants() {
            return;
        }
        let Services { control, view, .. } = &self.hints.services;
        let tenants = control.tenants_of_partner(endpoint).into_iter();
        for (tenant, index) in tenants.filter(|it| is_selected(view.lane_of(it))).zip(0_u32..) {
            let delay = Duration::from_secs_f64(f64::from(index) / INITIAL_HINTS_PER_SECOND);
            self.enqueue_all_collections(&Endpoint { tenant, ..endpoint.clone() }, delay);
        }
    }

    /// Returns `None` if the tenant's lane is not assigned to this gateway.
    fn sender_for(&self, tenant: &Tenant) -> Option<&HintSender> {
        self.senders.get(&self.hints.services.view.lane_of(tenant))
    }

    /// Catches up with the control topic if the view is ahead of it. Without the feed's settings, a hint
    /// could name a private collection, or be lost.
    async fn wait_for_settings(&self, ChangedFeed { feed, incarnation }: &ChangedFeed) {
        let control = &self.hints.services.control;
        if incarnation.is_some_and(|number| !control.catalog().knows(&feed.collection, number)) {
            while control.catch_up().await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Enqueues a hint for each of the tenant's endpoints that covers the changed feed.
    fn enqueue_for_feed(&self, changed: &ChangedFeed, trace: Option<&str>) {
        let Feed { tenant, collection } = &changed.feed;
        let Some(sender) = self.sender_for(tenant) else { return };
        let endpoints = self.hints.services.control.hint_recipients(tenant);
        let catalog = self.hints.services.control.catalog();
        let is_affected = |endpoint: &Endpoint| match changed.incarnation {
            Some(incarnation) => endpoint.options.watches(&catalog, collection, incarnation),
            None => catalog.get(collection).is_some_and(|settings| endpoint.covers(settings)),
        };
        for endpoint in endpoints.iter().filter(|endpoint| is_affected(endpoint)) {
            sender.enqueue(endpoint.endpoint_id(), [collection.clone()].into(), trace);
        }
    }

    /// Enqueues a hint that names every collection that the endpoint covers.
    fn enqueue_all_collections(&self, endpoint: &Endpoint, delay: Duration) {
        if let Some(sender) = self.sender_for(&endpoint.tenant)
            && !endpoint.covers_all_tenants()
        {
            let collections = self.hints.services.control.catalog();
            let covered = collections.values().filter(|collection| endpoint.covers(collection));
            let covered = covered.map(|collection| collection.name.clone());
            sender.enqueue_after(endpoint.endpoint_id(), covered.collect(), delay);
        }
    }
}
