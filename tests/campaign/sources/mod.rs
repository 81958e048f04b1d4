//! The workloads whose oracle is the provider's own data: each kind of source, and a collection with a
//! projection and erasures.
//!
//! Each [`Upstream`] is changed throughout the run, while [`Follower`]s check the lines of its feeds.
//! After each episode the changes pause, and every follower's copy must become equal to the upstream's
//! rows.

mod follower;
mod people;
mod postgres;
mod service;
mod table;
mod topic;

use std::{
    fs,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, Scope, sleep},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;
use scrollgate_harness::{Call, Kafka, PostgresServer, TEST_TIMEOUT, wait_until};
use serde_json::json;
use tempfile::NamedTempFile;

use self::{
    follower::{Expectations, Follower, Subscription},
    people::People,
    postgres::PostgresTable,
    service::{Service, SourceKind},
    table::{Rows, TENANTS},
    topic::{RecordFormat, TopicTable},
};
use crate::deployment::Deployment;

/// A provider's system that holds the true rows of one collection.
trait Upstream: Send {
    /// Changes some rows, and returns how many. It is called only when everything has been delivered.
    fn change(&mut self, random: &mut StdRng) -> usize;

    /// Makes one attempt to hand the changes over. Returns whether none is left, or a finding.
    fn deliver(&mut self, _: &Deployment) -> Result<bool, String> {
        Ok(true)
    }

    /// Returns `None` if the system is down.
    fn rows(&self) -> Option<Rows>;

    /// Drops any client that would not survive a restore of Kafka.
    fn disconnect(&mut self) {}
}

/// One upstream, and the followers of its collection.
struct Source {
    collection: &'static str,
    /// Holding this lock pauses the changes.
    upstream: Mutex<Box<dyn Upstream>>,
    followers: Mutex<Vec<Follower>>,
    expectations: Expectations,
    /// The first finding of the threads that write and follow. They do nothing more after it.
    finding: Mutex<Option<String>>,
}

/// All sources of one run.
pub struct Sources {
    sources: Vec<Source>,
    pub postgres: PostgresServer,
    config_file: NamedTempFile,
    /// The number of rows that have been changed in the upstreams.
    pub changes: AtomicUsize,
}

impl Sources {
    /// Starts the upstreams. Those that write to a topic need `kafka`.
    pub fn start(kafka: Option<&Kafka>) -> Self {
        let server = PostgresServer::start();
        let (table, mut config) = PostgresTable::create(server.database());
        let mut sources = vec![Source::new(postgres::COLLECTION, table, Expectations::default())];

        let services = [("issues", SourceKind::Shim), ("customers", SourceKind::Stripe)];
        for (tenant, (collection, kind)) in services.into_iter().enumerate() {
            let (service, settings) = Service::start(collection, kind, tenant);
            sources.push(Source::new(collection, service, Expectations::default()));
            config += &settings;
        }
        if let Some(kafka) = kafka {
            for (collection, format) in
                [("orders", RecordFormat::Changes), ("payments", RecordFormat::Debezium)]
            {
                let (table, settings) = TopicTable::create(kafka, collection, format);
                sources.push(Source::new(collection, table, Expectations::default()));
                config += &settings;
            }
        }
        let expectations = Expectations::default();
        let table = People::new(Arc::clone(&expectations.erasures));
        sources.push(Source::new(people::COLLECTION, table, expectations));
        config += people::CONFIG;

        let config_file = NamedTempFile::with_suffix(".toml").unwrap();
        fs::write(&config_file, config).unwrap();
        Self { sources, postgres: server, config_file, changes: 0.into() }
    }

    pub fn configure(&self, serve: &mut Command) {
        serve.arg("--config").arg(self.config_file.path()).env("no_proxy", "*");
        serve.env("DATABASE_URL", self.postgres.database().target());
        serve.env(service::SECRET_VARIABLE, service::SECRET);
    }

    /// Creates the followers, and spawns the threads that write and follow while `is_running` is set.
    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        deployment: &'scope Deployment,
        is_running: &'scope AtomicBool,
        seed: u64,
    ) {
        let mut seeds = StdRng::seed_from_u64(seed);
        for source in &self.sources {
            source.subscribe(deployment);
            let mut random = StdRng::seed_from_u64(seeds.random());
            scope.spawn(move || {
                source.repeat(is_running, || {
                    let mut upstream = source.upstream.lock();
                    if upstream.deliver(deployment)? {
                        self.changes.fetch_add(upstream.change(&mut random), SeqCst);
                        upstream.deliver(deployment)?;
                    }
                    Ok(())
                });
            });
            scope.spawn(move || {
                source.repeat(is_running, || {
                    for follower in source.followers.lock().iter_mut() {
                        follower.catch_up(deployment, &source.expectations)?;
                    }
                    Ok(())
                });
            });
        }
    }

    /// Waits until every feed equals its upstream, and then withdraws what the episode's faults allowed.
    pub fn verify(&self, deployment: &Deployment) -> Result<(), String> {
        thread::scope(|scope| {
            let spawn = |source| scope.spawn(move || Source::verify(source, deployment));
            let checks = Vec::from_iter(self.sources.iter().map(spawn));
            checks.into_iter().try_for_each(|check| check.join().unwrap())
        })
    }

    /// Does the same as [`Self::verify`] with new followers, which read each feed from its beginning.
    pub fn verify_history(&self, deployment: &Deployment) -> Result<(), String> {
        for source in &self.sources {
            for follower in source.followers.lock().iter_mut() {
                *follower = Follower::new(follower.subscription.clone());
            }
        }
        self.expect_lost_commits();
        self.expect_replays();
        self.verify(deployment)
    }

    /// Returns the findings of the threads that write and follow.
    pub fn findings(&self) -> Vec<String> {
        self.sources.iter().filter_map(|source| source.finding.lock().clone()).collect()
    }

    /// Accepts earlier revisions of PostgreSQL's rows in this episode, because a failover loses commits.
    pub fn expect_lost_commits(&self) {
        for source in self.sources.iter().filter(|source| source.is_postgres()) {
            source.expectations.may_go_back.store(true, SeqCst);
        }
    }

    /// Accepts that a source reads part of its topic again in this episode, as it does after a hanging
    /// transaction.
    pub fn expect_replays(&self) {
        let has_topic = |source: &&Source| ["orders", "payments"].contains(&source.collection);
        for source in self.sources.iter().filter(has_topic) {
            source.expectations.may_go_back.store(true, SeqCst);
        }
    }

    /// Runs `restore`, which backs the log up and then restores it. Only PostgreSQL is changed meanwhile,
    /// because only its source can find out which changes the log has lost.
    pub fn during_restore(&self, deployment: &Deployment, restore: impl FnOnce()) {
        let mut paused = Vec::new();
        for source in &self.sources {
            source.expectations.may_expire.store(true, SeqCst);
            if !source.is_postgres() {
                let mut upstream = source.upstream.lock();
                wait_until("an upstream's changes", || upstream.deliver(deployment).unwrap());
                upstream.disconnect();
                paused.push(upstream);
            }
        }
        // A follower whose cursor expires reads the history again, including any earlier step back.
        self.expect_lost_commits();
        self.expect_replays();
        restore();
    }
}

impl Source {
    fn new(
        collection: &'static str,
        upstream: impl Upstream + 'static,
        expectations: Expectations,
    ) -> Self {
        let upstream: Box<dyn Upstream> = Box::new(upstream);
        let (followers, finding) = Default::default();
        Self { collection, upstream: Mutex::new(upstream), followers, expectations, finding }
    }

    fn is_postgres(&self) -> bool {
        self.collection == postgres::COLLECTION
    }

    /// Creates a follower for each tenant, and another if the collection has a projection.
    fn subscribe(&self, deployment: &Deployment) {
        let collection = self.collection;
        let mut bodies = vec![(false, json!({}))];
        if collection == people::COLLECTION {
            bodies.push((true, json!({ "projection": people::PROJECTION })));
        }
        for tenant in TENANTS {
            for (is_projected, body) in bodies.clone() {
                let path = format!("/admin/tenants/{tenant}/keys");
                let request = deployment.gateways[0].private_request(Method::POST, &path);
                let key = request.json(&body).expect(201).json()["key"].as_str().unwrap().into();
                let subscription = Subscription { collection, tenant, key, is_projected };
                self.followers.lock().push(Follower::new(subscription));
            }
        }
    }

    /// Calls `step` at random intervals, until `is_running` is cleared or the source has a finding.
    fn repeat(&self, is_running: &AtomicBool, mut step: impl FnMut() -> Result<(), String>) {
        while is_running.load(SeqCst) && self.finding.lock().is_none() {
            if let Err(finding) = step() {
                self.finding.lock().get_or_insert(format!("{finding} ({})", self.collection));
            }
            sleep(Duration::from_millis(rand::random_range(0..400)));
        }
    }

    fn verify(&self, deployment: &Deployment) -> Result<(), String> {
        let mut upstream = self.upstream.lock();
        let mut followers = self.followers.lock();
        // Erased lines are in the part of the feed that the long-lived followers have passed.
        let mut newcomers = Vec::new();
        if self.collection == people::COLLECTION {
            let subscriptions = followers.iter().map(|follower| follower.subscription.clone());
            newcomers.extend(subscriptions.map(Follower::new));
        }
        let mut find_difference = || -> Result<Option<String>, String> {
            if !upstream.deliver(deployment)? {
                return Ok(Some("the upstream's changes are not accepted".into()));
            }
            let Some(rows) = upstream.rows() else {
                return Ok(Some("the upstream is down".into()));
            };
            for follower in followers.iter_mut().chain(&mut newcomers) {
                if !follower.catch_up(deployment, &self.expectations)? {
                    return Ok(Some(format!(
                        "{} gets no checkpoint",
                        follower.subscription.tenant
                    )));
                }
                if let Some(difference) = follower.difference(&rows) {
                    return Ok(Some(difference));
                }
            }
            Ok(None)
        };
        let started = Instant::now();
        let with_collection = |finding: String| format!("{finding} ({})", self.collection);
        loop {
            if let Some(finding) = self.finding.lock().clone() {
                return Err(finding);
            }
            match find_difference().map_err(with_collection)? {
                None => break,
                Some(difference) if started.elapsed() > TEST_TIMEOUT => {
                    return Err(with_collection(format!("sources: {difference}")));
                }
                Some(_) => sleep(Duration::from_millis(100)),
            }
        }
        self.expectations.may_go_back.store(false, SeqCst);
        self.expectations.may_expire.store(false, SeqCst);
        Ok(())
    }
}
