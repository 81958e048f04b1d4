//! A simulated deployment with one lane. Each event is applied to the deployment and, if it changes
//! what readers should see, to the model.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use scrollgate_control::{CollectionSettings, SharedCatalog, ShorteningPolicy};
use scrollgate_log::{
    Topic,
    format::{
        Batch, BatchId, ChangeOutcome, Command, CommandAction, CommitRecord, InboxPosition,
        InboxRecord, Incarnation, QueuedChange, SequenceGap, WriteMode,
    },
};
use scrollgate_protocol::{CollectionName, Timestamp, body};

use super::{
    COLLECTIONS, IDS, Sabotage,
    model::{Model, object_text},
    node::{SimulatedLog, SimulatedNode},
};
use crate::writer::{
    builder::{ReadContext, TransactionBuilder},
    inbox::InboxEntry,
    overlay::Overlay,
    retention::{PassProgress, RetentionPass},
};

/// The bounds on every collection's `history`.
pub const MIN_HISTORY_SECONDS: u64 = 10;
pub const MAX_HISTORY_SECONDS: u64 = 20;
/// Every collection's `tombstone_retention`.
pub const TOMBSTONE_RETENTION_SECONDS: u64 = 60;
/// The writer's view catches up once it is more than this many transactions behind.
const MAX_WRITER_LAG: usize = 3;

#[derive(Clone, Copy)]
pub enum ChangeKind {
    Upsert,
    Delete,
    Erase,
}

/// Whether a transaction's tombstones reach the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tombstones {
    Written,
    /// Simulates a retention pass that has not written its tombstones yet.
    Omitted,
}

/// The log, the writer, the gateways and the clock, together with the model that they should match.
pub struct World {
    pub log: SimulatedLog,
    /// The current collections. A gateway's copy may be older.
    pub collections: SharedCatalog,
    pub gateways: Vec<SimulatedNode>,
    pub model: Model,
    pub now: Timestamp,
    /// The highest value that `now` has had. The clock can go back.
    pub max_time: Timestamp,
    pub sabotage: Sabotage,
    /// The node whose view the writer decides against.
    writer: SimulatedNode,
    /// The writer's copy of the collections, while that lags behind a change to a projection.
    pub lagging_writer_collections: Option<SharedCatalog>,
    pub last_commit: CommitRecord,
    overlays: VecDeque<Overlay>,
    /// Whether the writer has assigned no lane sequence since it took over.
    needs_gap: bool,
}

impl World {
    /// Creates a deployment that has all the [`COLLECTIONS`], and gateways that are up to date.
    pub fn new(gateways: usize, sabotage: Sabotage) -> Self {
        let collections = SharedCatalog::default();
        let now = Timestamp(1_000_000_000);
        let mut world = Self {
            log: SimulatedLog::new(),
            gateways: (0..gateways).map(|_| SimulatedNode::new(&collections)).collect(),
            model: Model::default(),
            now,
            max_time: now,
            sabotage,
            writer: SimulatedNode::new(&collections),
            lagging_writer_collections: None,
            last_commit: CommitRecord { generation: 7, ..CommitRecord::default() },
            overlays: VecDeque::new(),
            needs_gap: true,
            collections,
        };
        for name in COLLECTIONS {
            world.create_collection(name);
        }
        world.take_over();
        for gateway in 0..gateways {
            world.catch_up(gateway);
        }
        world
    }

    pub fn time_after(&self, seconds: i64) -> Timestamp {
        Timestamp(self.now.0.strict_add_signed(seconds * 1_000))
    }

    /// Moves the clock forwards, or backwards if `seconds` is negative.
    pub fn advance_clock(&mut self, seconds: i64) {
        self.now = self.time_after(seconds);
        self.max_time = self.max_time.max(self.now);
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
        let collection =
            settings.apply(&name.parse().unwrap(), &self.collections, ShorteningPolicy::Confirmed);
        Arc::make_mut(&mut self.collections).put(collection.unwrap());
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
        let (name, incarnation) = self.current_incarnation(name);
        Arc::make_mut(&mut self.collections).remove(&name, incarnation);
        self.model.loading_collections.remove(&*name);
        self.model.projections.forget(&name);
        self.lagging_writer_collections = None;
        self.model.resets += 1;
        self.create_collection(&name);
    }

    fn current_incarnation(&self, name: &str) -> (CollectionName, Incarnation) {
        (name.parse().unwrap(), self.collections[name].incarnation)
    }

    /// Builds a transaction with `fill`, and appends its records to the log.
    pub fn commit(&mut self, tombstones: Tombstones, fill: impl FnOnce(&mut TransactionBuilder)) {
        let transaction = self.writer.view.read(|snapshot| {
            let unwritable = BTreeSet::new();
            let context = ReadContext {
                log_id: "log",
                collections: (self.lagging_writer_collections.as_ref())
                    .unwrap_or(&self.collections)
                    .clone(),
                snapshot,
                overlays: &self.overlays,
                unwritable: &unwritable,
            };
            // The time takes the place of a random number, so that a seed always gives the same run.
            let new_gap =
                || SequenceGap::new(self.last_commit.sequence, BTreeMap::new(), self.now.0);
            let mut builder = TransactionBuilder::new(
                context,
                &self.last_commit,
                self.needs_gap.then(new_gap),
                self.now,
            );
            fill(&mut builder);
            Ok(builder.finish())
        });
        let transaction = transaction.unwrap();
        assert!(transaction.outcomes.iter().all(|outcome| *outcome == ChangeOutcome::Applied));
        for (topic, record) in transaction.records {
            if tombstones == Tombstones::Written || record.value.is_some() {
                let partition = self.log.entry(topic).or_default();
                partition.records.push((partition.end, transaction.commit_record.time, record));
                partition.end += 1;
            }
        }
        self.needs_gap &= transaction.overlay.gap.is_none();
        self.last_commit = transaction.commit_record;
        self.overlays.push_back(transaction.overlay);
        if self.overlays.len() > MAX_WRITER_LAG {
            self.catch_up_writer();
        }
    }

    pub fn catch_up_writer(&mut self) {
        self.writer.catch_up(&self.log, &self.collections);
        self.overlays.clear();
    }

    /// Decides an inbox record in a transaction of its own. The inbox topic is not simulated.
    fn decide(&mut self, record: InboxRecord) {
        let position = InboxPosition { offset: 0, key_hash: 0 };
        let entry = InboxEntry { position, record: Ok(record), claim: None };
        self.commit(Tombstones::Written, |builder| builder.decide(&entry).unwrap());
    }

    fn decide_command(&mut self, tenant: &str, action: CommandAction) {
        self.decide(InboxRecord::Command(Command {
            id: BatchId(0),
            tenant: tenant.parse().unwrap(),
            action,
        }));
    }

    /// Writes one request. Each change is given as its collection, id and kind. Deletes of objects that
    /// do not exist are skipped, so that every change has the outcome `Applied`.
    pub fn write(&mut self, tenant: &str, changes: &[(&str, &str, ChangeKind)]) {
        let mut value = self.model.change_count;
        let time = self.last_commit.time.max(self.now).0;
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
                    account.erasures.erased_to.insert(key, self.last_commit.sequence);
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
        self.decide(InboxRecord::Batch(Batch {
            id: BatchId(0),
            mode: WriteMode::Versioned,
            wants_receipt: false,
            traceparent: None,
            changes,
        }));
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

    /// Runs a whole retention pass. The simulated feeds are small enough for a single step.
    pub fn run_retention_pass(&mut self, tombstones: Tombstones) {
        self.lagging_writer_collections = None;
        self.catch_up_writer();
        let mut pass = RetentionPass::default();
        self.commit(tombstones, |builder| {
            assert!(pass.step(builder, 0).unwrap() == PassProgress::Finished)
        });
        // `must_repeat` means that the pass emptied a feed of a removed collection.
        self.model.resets += u64::from(pass.must_repeat);
    }

    /// Compacts the first `fraction` of each partition, by removing the superseded records that are
    /// older than the collection's `history`. A fraction of 1 or more covers the whole partition.
    pub fn compact(&mut self, fraction: f64) {
        for (topic, partition) in &mut self.log {
            let history = if let Topic::Feed(name) = topic {
                self.collections[name].history.duration()
            } else {
                Default::default()
            };
            let all = partition.records.clone();
            let end = (partition.end as f64 * fraction) as u64;
            partition.records.retain(|(offset, time, record)| {
                let is_superseded = || {
                    all.iter().any(|(later, _, other)| later > offset && other.key == record.key)
                };
                *offset >= end || *time > self.now.less(history) || !is_superseded()
            });
        }
    }

    /// Moves the writer to a new node, which builds its view from the log and writes a commit record.
    pub fn take_over(&mut self) {
        self.writer = SimulatedNode::new(&self.collections);
        self.lagging_writer_collections = None;
        self.needs_gap = true;
        self.catch_up_writer();
        self.commit(Tombstones::Written, |_| {});
    }

    /// Replaces the gateway's view with an empty one, so that it must read the log from the start.
    pub fn rebuild(&mut self, gateway: usize) {
        let rebuilds = self.gateways[gateway].rebuilds + 1;
        self.gateways[gateway] = SimulatedNode::new(&self.collections);
        self.gateways[gateway].rebuilds = rebuilds;
    }

    pub fn catch_up(&mut self, gateway: usize) {
        self.gateways[gateway].catch_up(&self.log, &self.collections);
    }

    /// Delivers up to `max_records` of one topic to the gateway. An index beyond the log's last topic
    /// stands for the control topic, and updates the gateway's collections.
    pub fn deliver(&mut self, gateway: usize, topic_index: usize, max_records: usize) {
        let node = &mut self.gateways[gateway];
        node.applies_partial_transactions = self.sabotage == Sabotage::PartialTransactions;
        match self.log.keys().nth(topic_index) {
            Some(selected) => node.read(&self.log, |topic| topic == selected, max_records),
            None => node.collections = self.collections.clone(),
        }
    }

    /// Removes the superseded lines that are older than `history` from the gateway's view.
    pub fn prune(&mut self, gateway: usize) {
        let SimulatedNode { view, collections, .. } = &mut self.gateways[gateway];
        view.prune(collections, self.now).unwrap();
    }
}
