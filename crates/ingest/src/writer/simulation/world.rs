//! A simulated deployment with one lane. Each event is applied to the deployment and, if it changes
//! what readers should see, to the model.

use parking_lot::MutexGuard;
use scrollgate_control::{CollectionSettings, SharedCatalog, ShorteningPolicy};
use scrollgate_log::{
    ReadBarrier, Record, Topic,
    format::{
        Batch, BatchId, Command, CommandAction, CommitRecord, Incarnation, QueuedChange,
        SequenceGap, WriteMode,
    },
};
use scrollgate_protocol::{CollectionName, Timestamp, body};

use super::{
    COLLECTIONS, IDS, Sabotage,
    client::Delivery,
    log::SimulatedLog,
    model::{Model, object_text},
    node::{PRUNE_INTERVAL, Role, SimulatedNode},
    process::{Environment, Process, TICK},
    worker::SimulatedWorker,
};

/// The bounds on every collection's `history`.
pub const MIN_HISTORY_SECONDS: u64 = 10;
pub const MAX_HISTORY_SECONDS: u64 = 20;
/// Every collection's `tombstone_retention`.
pub const TOMBSTONE_RETENTION_SECONDS: u64 = 60;

#[derive(Clone, Copy)]
pub enum ChangeKind {
    Upsert,
    Delete,
    Erase,
}

pub fn feed_topic(collection: &str) -> Topic {
    Topic::Feed(collection.parse().unwrap())
}

/// The log, the nodes and the clock, together with the model that they should match.
pub struct World {
    /// The current collections. A node's copy may be older.
    pub collections: SharedCatalog,
    pub gateways: Vec<SimulatedNode>,
    pub workers: Vec<SimulatedWorker>,
    /// The index of the worker that the lane is assigned to.
    pub owner: usize,
    pub model: Model,
    pub now: Timestamp,
    /// The highest value that `now` has had. The clock can go back.
    pub max_time: Timestamp,
    pub sabotage: Sabotage,
    /// The process that changes the collections.
    admin: Process,
    /// This is the last field, so that the runtime outlives the processes.
    pub environment: Environment,
}

impl World {
    /// Creates a deployment that has all the [`COLLECTIONS`], and gateways that are up to date.
    pub fn new(gateways: usize, sabotage: Sabotage) -> Self {
        Self::seeded(0, gateways, sabotage)
    }

    /// Does the same as [`Self::new`]. `seed` decides in which pieces the nodes receive their records.
    pub fn seeded(seed: u64, gateways: usize, sabotage: Sabotage) -> Self {
        let now = Timestamp(1_000_000_000);
        let mut environment = Environment::new(seed, now, sabotage);
        let admin = Process::start(&mut environment);
        let mut start = |role| SimulatedNode::start(&mut environment, role);
        let nodes = (0..gateways).map(|_| start(Role::Gateway)).collect();
        let workers = (0..2).map(|_| SimulatedWorker::new(start(Role::Worker))).collect();
        let mut world = Self {
            collections: SharedCatalog::default(),
            gateways: nodes,
            workers,
            owner: 0,
            model: Model::default(),
            now,
            max_time: now,
            sabotage,
            admin,
            environment,
        };
        for name in COLLECTIONS {
            world.create_collection(name);
        }
        world.with_writer(|_| Ok(()));
        for gateway in 0..gateways {
            world.catch_up(gateway);
        }
        world
    }

    pub fn log(&self) -> MutexGuard<'_, SimulatedLog> {
        self.environment.log.lock()
    }

    pub fn last_commit(&self) -> CommitRecord {
        self.log().last_commit()
    }

    pub fn time_after(&self, seconds: i64) -> Timestamp {
        Timestamp(self.now.0.strict_add_signed(seconds * 1_000))
    }

    /// Moves the clock forwards, or backwards if `seconds` is negative.
    pub fn advance_clock(&mut self, seconds: i64) {
        self.now = self.time_after(seconds);
        self.max_time = self.max_time.max(self.now);
        *self.environment.wall_clock.lock() = self.now;
    }

    fn create_collection(&mut self, name: &str) {
        let history = if name == "teams" { MAX_HISTORY_SECONDS } else { MIN_HISTORY_SECONDS };
        let retention = TOMBSTONE_RETENTION_SECONDS;
        self.configure(
            name,
            &format!(r#"{{"history":"{history}s","tombstone_retention":"{retention}s"}}"#),
        );
    }

    /// Creates or updates a collection. `settings` is JSON, as for `PUT /admin/collections/{name}`.
    pub fn configure(&mut self, name: &str, settings: &str) {
        let settings: CollectionSettings = serde_json::from_str(settings).unwrap();
        if let Some(is_loading) = settings.loading {
            if is_loading {
                self.model.loading_collections.insert(name.into());
            } else {
                self.model.loading_collections.remove(name);
            }
        }
        let name: CollectionName = name.parse().unwrap();
        let put = self.admin.control.put_collection(&name, settings, ShorteningPolicy::Confirmed);
        self.admin.wait(put).unwrap();
        self.collections = self.admin.control.catalog();
    }

    /// Deletes the collection's objects, removes the collection, and creates it again.
    pub fn recreate_collection(&mut self, name: &'static str) {
        for tenant in Vec::from_iter(self.model.tenants.keys().cloned()) {
            self.write(&tenant, &IDS.map(|id| (name, id, ChangeKind::Delete)));
            let account = self.model.begin_request(&tenant);
            account.change_times.remove(name);
            account.erasures.remove_collection(name);
            account.loading.remove(name);
        }
        self.admin.wait(self.admin.control.remove_collection(&self.collections[name])).unwrap();
        self.model.loading_collections.remove(name);
        self.model.projections.forget(name);
        self.model.resets += 1;
        self.create_collection(name);
    }

    fn current_incarnation(&self, name: &str) -> (CollectionName, Incarnation) {
        (name.parse().unwrap(), self.collections[name].incarnation)
    }

    /// Returns an id that no record in the inbox has had.
    fn new_batch_id(&self) -> BatchId {
        BatchId(self.log().partition(&Topic::Inbox).end.into())
    }

    fn decide_command(&mut self, tenant: &str, action: CommandAction) {
        let command = Command { id: self.new_batch_id(), tenant: tenant.parse().unwrap(), action };
        self.decide(command.to_record());
    }

    /// Writes one request. Each change is given as its collection, id and kind. Deletes of objects that
    /// do not exist are skipped, so that every change has the outcome `Applied`.
    pub fn write(&mut self, tenant: &str, changes: &[(&str, &str, ChangeKind)]) {
        let mut value = self.model.change_count;
        let last_commit = self.last_commit();
        let time = last_commit.time.max(self.now).0;
        let mut text = String::new();
        let account = self.model.begin_request(tenant);
        for &(collection, id, kind) in changes {
            let key = (collection.into(), id.into());
            let field = match kind {
                ChangeKind::Upsert => {
                    account.objects.insert(key, value);
                    format!(r#""object":{}"#, object_text(value, false))
                }
                ChangeKind::Delete => {
                    if account.objects.remove(&key).is_none() {
                        continue;
                    }
                    r#""operation":"delete""#.into()
                }
                ChangeKind::Erase => {
                    account.objects.remove(&key);
                    account.erasures.erased_to.insert(key, last_commit.sequence);
                    // The response to an erasure waits until the read leases have expired.
                    for gateway in &mut self.gateways {
                        gateway.has_read_lease &= self.sabotage == Sabotage::EndlessReadLease;
                    }
                    format!(r#""operation":"delete","erase":true,"meta":{{"v":{value}}}"#)
                }
            };
            text += &format!(
                r#"{{"tenant":"{tenant}","collection":"{collection}","object_id":"{id}",{field}}}"#
            );
            account.change_times.entry(collection.into()).or_default().push(time);
            let sequence = account.change_times[collection].len();
            account.erasures.record((collection, id, kind), value, sequence);
            value += 1;
        }
        self.model.change_count = value;
        let (changes, erasures) =
            body::read_with_erasures(text.as_bytes(), &Default::default(), |_| Some("id")).unwrap();
        let changes = changes
            .into_iter()
            .enumerate()
            .map(|(index, change)| {
                let (_, incarnation) = self.current_incarnation(&change.feed.collection);
                QueuedChange { incarnation, change, erase: erasures.contains(&index) }
            })
            .collect();
        let batch = Batch {
            id: self.new_batch_id(),
            mode: WriteMode::Versioned,
            wants_receipt: true,
            traceparent: None,
            changes,
        };
        self.decide(batch.to_record());
    }

    /// Empties a feed, which leaves it loading.
    pub fn empty(&mut self, tenant: &str, collection: &str) {
        let account = self.model.begin_request(tenant);
        account.empty(collection);
        account.loading.insert(collection.into());
        self.model.resets += 1;
        let (name, incarnation) = self.current_incarnation(collection);
        self.decide_command(tenant, CommandAction::Empty(name, incarnation));
    }

    /// Empties all of the tenant's feeds, and leaves none of them loading.
    pub fn erase(&mut self, tenant: &str) {
        let account = self.model.begin_request(tenant);
        for collection in COLLECTIONS {
            account.empty(collection);
        }
        account.loading.clear();
        self.model.resets += 1;
        self.decide_command(tenant, CommandAction::Erase);
    }

    pub fn set_loading(&mut self, tenant: &str, collection: &str, is_loading: bool) {
        let loading = &mut self.model.begin_request(tenant).loading;
        if is_loading {
            loading.insert(collection.into());
        } else {
            loading.remove(collection);
        }
        let (name, incarnation) = self.current_incarnation(collection);
        self.decide_command(tenant, CommandAction::SetLoading(name, incarnation, is_loading));
    }

    /// Ends the loading state of every collection and feed.
    pub fn finish_loading(&mut self) {
        for name in self.model.loading_collections.clone() {
            self.configure(&name, r#"{"loading":false}"#);
        }
        let tenants = self.model.tenants.iter();
        let loading_by_tenant: Vec<_> =
            tenants.map(|(tenant, account)| (tenant.clone(), account.loading.clone())).collect();
        for (tenant, loading) in loading_by_tenant {
            for collection in &loading {
                self.set_loading(&tenant, collection, false);
            }
        }
    }

    /// Compacts the first `fraction` of each of the lane's compacted partitions, by removing the
    /// superseded records that are older than `history`. A fraction of 1 or more covers all of them.
    pub fn compact(&mut self, fraction: f64) {
        for (topic, partition) in &mut self.log().partitions {
            let history = match topic {
                Topic::Feed(name) => self.collections[name].history.duration(),
                Topic::Positions => Default::default(),
                _ => continue,
            };
            partition.compact(fraction, self.now, history);
        }
    }

    pub fn catch_up(&mut self, gateway: usize) {
        self.gateways[gateway].pass_barrier(ReadBarrier::Watermark);
    }

    /// Runs one step of the gateway, in which it receives up to `max_records` of one of four topics.
    pub fn deliver(&mut self, gateway: usize, topic_index: usize, max_records: usize) {
        let process = &self.gateways[gateway].process;
        if self.sabotage == Sabotage::PartialTransactions {
            // The view does not wait for any feed record if the commit records name none.
            process.client.network.lock().tampering = Some(Box::new(|record: &mut Record| {
                if !SequenceGap::is_gap(record)
                    && let Ok(mut commit) = CommitRecord::from_record(record)
                {
                    commit.last_records.clear();
                    *record = commit.to_record();
                }
            }));
            process.tick_with(TICK, Delivery::Only(Topic::Positions, usize::MAX));
            process.client.network.lock().tampering = None;
        }
        let [users, teams] = COLLECTIONS.map(feed_topic);
        let topic = [users, teams, Topic::Positions, Topic::Control][topic_index].clone();
        process.tick_with(TICK, Delivery::Only(topic, max_records));
    }

    /// Lets the gateway's view remove the superseded lines that are older than `history`.
    pub fn prune(&mut self, gateway: usize) {
        self.gateways[gateway].process.tick_with(PRUNE_INTERVAL, Delivery::Nothing);
    }
}
