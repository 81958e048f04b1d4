//! Durable state and transactions for one part of a source. The state is kept in Kafka, so another
//! worker can continue from it.
//!
//! A *state entry* is a record in the state topic with the key `source/NAME/PART/KEY` and a JSON
//! value. This is a stored format. [`SourceContext`] copies its part's entries into a temporary store
//! on disk, and looks them up there by `KEY`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use scrollgate_log::{
    Entry, Lane, Offset, Partition, Reader, Record, Topic, TransactionalProducer,
    format::{self, CommandAction, QueuedChange, RejectRecord, StateMarker, WriteMode},
};
use scrollgate_protocol::{Digest, Tenant, Timestamp, limits::MIB};
use scrollgate_runtime::TaskGroup;
use scrollgate_services::{BatchOptions, BulkPacer, Services, enforce_schema};
use scrollgate_store::{self as store, Store, Table};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    SourceName, WorkerResources, lane_of_part,
    metrics::METRICS,
    repair::{self, Recovery},
    status::NeedsOperator,
    undo,
};

/// The local copy of the part's state entries.
pub const STATE_TABLE: Table = Table::number(0);
/// A table for the connector's temporary data. It is not written to the log, so the part's next
/// owner starts with an empty one.
pub const SCRATCH_TABLE: Table = Table::number(1);
/// How long to wait for the state topic to deliver a record, or for a writer to decide a commit.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
/// An idle part deletes its undo log after this long, so that the ids of deleted rows do not stay in it.
const UNDO_LIFETIME: Duration = Duration::from_mins(1);
/// LMDB limits the length of a key, so the bytes of a key beyond this length are hashed.
const MAX_UNHASHED_KEY_BYTES: usize = 400;

/// Returns the key under which a part's state entry is stored in the state topic.
pub fn state_record_key(name: &SourceName, part: u32, key: &str) -> String {
    format!("source/{name}/{part}/{key}")
}

/// Returns the key under which a state entry is stored in [`STATE_TABLE`].
fn state_table_key(key: &[u8]) -> Vec<u8> {
    let (start, rest) = key.split_at(key.len().min(MAX_UNHASHED_KEY_BYTES));
    if rest.is_empty() {
        return start.to_vec();
    }
    [start, &Digest::of(&[rest]).0.to_be_bytes()].concat()
}

/// Returns the lane and the [cost](BulkPacer::cost) of each inbox record, assuming that they have equal
/// shares of the changes.
fn inbox_costs(records: &[(Partition, Record)], change_count: usize) -> Vec<(Lane, usize)> {
    let batches = || records.iter().filter(|(partition, _)| partition.topic == Topic::Inbox);
    let changes = change_count / batches().count().max(1);
    batches().map(|(to, record)| (to.lane, BulkPacer::cost(changes, record.size()))).collect()
}

/// The contents of one transaction of a part. [`SourceContext::commit`] writes them atomically.
#[derive(Default)]
pub struct SourceTransaction {
    /// The commands are written to the inbox before the changes, so they are decided first.
    pub commands: Vec<(Tenant, CommandAction)>,
    pub changes: Vec<QueuedChange>,
    /// Changes that replace whatever is stored. Each group is for one tenant, and no checkpoint splits
    /// it unless it is too large for a batch.
    pub groups: Vec<Vec<QueuedChange>>,
    /// Commands that are decided after the changes.
    pub final_commands: Vec<(Tenant, CommandAction)>,
    /// Reports of the records and objects that the source skipped.
    pub rejects: Vec<RejectRecord>,
    /// State entries to write, by key. `None` deletes the entry.
    state_updates: Vec<(String, Option<Vec<u8>>)>,
}

impl SourceTransaction {
    pub fn put_state(&mut self, key: String, value: impl Serialize) {
        self.put_state_json(key, serde_json::json!(value).to_string().into());
    }

    /// Does the same as [`Self::put_state`] for a value that is already encoded.
    pub fn put_state_json(&mut self, key: String, json: Vec<u8>) {
        self.state_updates.push((key, Some(json)));
    }

    pub fn delete_state(&mut self, key: String) {
        self.state_updates.push((key, None));
    }

    /// Returns the keys of the state entries that the transaction writes or deletes.
    pub fn state_keys(&self) -> impl Iterator<Item = &str> {
        self.state_updates.iter().map(|(key, _)| key.as_str())
    }

    /// Returns whether the transaction has anything besides state entries.
    pub fn has_output(&self) -> bool {
        !(self.commands.is_empty()
            && self.changes.is_empty()
            && self.groups.is_empty()
            && self.final_commands.is_empty()
            && self.rejects.is_empty())
    }
}

/// A running part's access to its state entries and to its transactional producer.
pub struct SourceContext {
    pub resources: WorkerResources,
    pub name: SourceName,
    pub part: u32,
    pub recovery: Recovery,
    /// Stops when this worker loses the part's lane, or shuts down.
    pub tasks: TaskGroup,
    /// The temporary store that holds [`STATE_TABLE`] and [`SCRATCH_TABLE`].
    pub store: Arc<Store>,
    state_partition: Partition,
    state_reader: Box<dyn Reader>,
    /// The last marker that `state_reader` has read.
    marker: Option<StateMarker>,
    /// `None` while the part [needs a takeover](Self::needs_takeover).
    producer: Option<Box<dyn TransactionalProducer>>,
    /// The id in the undo log that this context's last commit wrote, if it wrote one.
    undo_id: Option<u64>,
    committed_at: Instant,
    /// Deletes the store's files when the context is dropped.
    _directory: tempfile::TempDir,
}

impl SourceContext {
    /// Creates a context with an empty store. Call [`Self::take_over`] before using it.
    pub fn open(
        resources: &WorkerResources,
        name: &SourceName,
        part: u32,
        recovery: Recovery,
        tasks: &TaskGroup,
    ) -> Result<Self> {
        std::fs::create_dir_all(&resources.cache_directory)?;
        let directory = tempfile::tempdir_in(&resources.cache_directory)?;
        let log = &resources.services.log;
        let state_partition = Topic::State.partition(lane_of_part(name, part, log.lanes()));
        let mut state_reader = log.reader()?;
        state_reader.assign(&state_partition, 0)?;
        Ok(Self {
            resources: resources.clone(),
            name: name.clone(),
            part,
            recovery,
            tasks: tasks.clone(),
            store: Store::cache(&directory.path().join("state"), "")?.into(),
            state_partition,
            state_reader,
            marker: None,
            producer: None,
            undo_id: None,
            committed_at: Instant::now(),
            _directory: directory,
        })
    }

    /// Blocks the thread until `future` completes. Fails if the part is stopped first.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.tasks.block_on(future).context("this worker has stopped running the part")
    }

    /// Waits until this node has every setting that was changed before the call. Call this between
    /// receiving objects and validating them, so that a schema applies as soon as it has been set.
    pub fn catch_up_with_settings(&self) -> Result<()> {
        Ok(self.block_on(self.resources.services.control.catch_up())??)
    }

    /// Fails if the change's object does not match a schema that its collection enforces.
    pub fn enforce_schema(&self, queued: &QueuedChange) -> Result<()> {
        Ok(enforce_schema(&self.resources.services.control.catalog(), &queued.change)?)
    }

    /// Returns whether [`Self::take_over`] must be called before the next commit.
    ///
    /// This is true at the start, and after a commit that failed or was slow. Another worker may
    /// have written for the part since then, so changes that were prepared before the takeover must
    /// be dropped.
    pub fn needs_takeover(&self) -> bool {
        self.producer.is_none()
    }

    /// Fences the part's previous producer, and loads all state entries that it committed. If a failed
    /// [`repair`] may have lost its last changes, this also applies [`Recovery::RollBack`].
    pub fn take_over(&mut self) -> Result<()> {
        self.producer = None;
        let producer = loop {
            let producer = repair::fence(self)?;
            self.load_state()?;
            if self.recovery == Recovery::Resync || !repair::has_markers(self)? {
                break producer;
            }
            // The rollback is a transaction that can hang too, so another takeover follows it.
            self.roll_back(producer)?;
        };
        // The shim compares fetched objects with the view, so the view must first contain all
        // changes that the previous producer committed.
        self.block_on(self.resources.services.inbox.flush())??;
        self.producer = Some(producer);
        Ok(())
    }

    /// Restores the state entries from before the last transaction, and deletes the repair markers.
    fn roll_back(&self, mut producer: Box<dyn TransactionalProducer>) -> Result<()> {
        let rollback = undo::roll_back(self)?;
        let has_undo_log = rollback.is_some();
        let mut transaction = rollback.unwrap_or_default();
        repair::delete_markers(self, &mut transaction)?;
        producer.commit_to_partitions(self.encode(transaction)?)?;
        let (source, part) = (&*self.name, self.part);
        if has_undo_log {
            tracing::warn!(source, part, "a repair did not finish; repeating the last transaction");
            METRICS.rollbacks.with_label_values(&[source]).inc();
        } else if self.resources.services.control.level() < 2 {
            tracing::error!(
                source,
                part,
                "a repair did not finish; if a worker of the first release made this source's last \
                 commit, its changes may be lost, so reconcile the source's feeds"
            );
        }
        Ok(())
    }

    /// Returns whether the changes of this context's last commit may have been lost or superseded. Call
    /// this after a takeover, before relying on anything that was kept in memory.
    pub fn is_last_commit_superseded(&self) -> Result<bool> {
        Ok(undo::transaction_id(self)? != self.undo_id)
    }

    /// Brings the store up to date with the state partition. Fails if that has lost records, because the
    /// source would take the missing progress for a first start, and silently miss deletes.
    fn load_state(&mut self) -> Result<()> {
        let Services { log, control, .. } = self.resources.services.clone();
        // Read the level first, because an upgrade writes the marker before it raises the level.
        let needs_marker = control.level() >= 2;
        let end = self.block_on(log.probe(&self.state_partition))??;
        if end < self.state_reader.next_offset(&self.state_partition) {
            self.discard_state()?;
        }
        self.read_state_until(end)?;
        let partition = [self.state_partition.clone()];
        let start = self.block_on(log.low_watermarks(&partition))??.remove(0)?;
        let marker = self.marker.or((!needs_marker).then(StateMarker::default));
        if marker.is_none_or(|marker| start > marker.complete_from) {
            self.discard_state()?;
            bail!(NeedsOperator(format!(
                "the topic {} has lost records, which may include this source's progress; to start \
                 without it, run `scrollgate recover state --confirm`",
                log.topic_name(&Topic::State)
            )));
        }
        Ok(())
    }

    /// Empties the store, and starts to read the state partition from its start.
    fn discard_state(&mut self) -> Result<()> {
        self.producer = None;
        self.marker = None;
        self.state_reader.assign(&self.state_partition, 0)?;
        // Every key starts with UTF-8 text, which never contains this byte.
        Ok(self.store.write(|txn| txn.delete_range(STATE_TABLE, &[0], &[0xff]))?)
    }

    /// Copies all state entries below the offset `end` into the store.
    fn read_state_until(&mut self, end: Offset) -> Result<()> {
        let mut last_progress = Instant::now();
        while self.state_reader.next_offset(&self.state_partition) < end {
            if self.poll_state(Duration::from_millis(20))? {
                last_progress = Instant::now();
            }
            ensure!(
                last_progress.elapsed() < WAIT_TIMEOUT && !self.tasks.is_stopping(),
                "cannot read {}",
                self.state_partition
            );
        }
        Ok(())
    }

    /// Polls the state partition for up to `timeout`, and copies this part's new entries into the
    /// store. Returns whether any record arrived, including those that belong to others.
    pub fn poll_state(&mut self, timeout: Duration) -> Result<bool> {
        let polled = self.state_reader.poll(timeout, 4 * MIB)?;
        let prefix = state_record_key(&self.name, self.part, "");
        if !polled.out_of_range.is_empty() {
            self.discard_state()?;
            bail!("{} has lost records; reading it again", self.state_partition);
        }
        if let Some(entry) =
            polled.entries.iter().rfind(|entry| entry.record.key == StateMarker::KEY)
        {
            self.marker = entry.decode_or_skip(StateMarker::from_record);
        }
        self.store.write(|txn| {
            polled.entries.iter().try_for_each(|Entry { record, .. }| {
                match (record.key.strip_prefix(prefix.as_bytes()), &record.value) {
                    (None | Some([]), _) => Ok(()),
                    (Some(key), Some(value)) => txn.put(STATE_TABLE, &state_table_key(key), value),
                    (Some(key), None) => txn.delete(STATE_TABLE, &state_table_key(key)),
                }
            })
        })?;
        Ok(!polled.entries.is_empty())
    }

    /// Returns the value of a committed state entry, from the local copy.
    pub fn get_state<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.store.read(|rows| {
            let value = rows.get(STATE_TABLE, &state_table_key(key.as_bytes()))?;
            Ok(value.map(serde_json::from_slice).transpose()?)
        })
    }

    /// Returns the first `limit` state entries whose keys start with `prefix`, in key order.
    ///
    /// Those keys must not be longer than [`MAX_UNHASHED_KEY_BYTES`], because a hashed key cannot be
    /// recovered.
    pub fn list_state<T: DeserializeOwned>(
        &self,
        prefix: &str,
        limit: usize,
    ) -> Result<Vec<(String, T)>> {
        self.store.read(|rows| {
            let entries = rows.ascending(STATE_TABLE, prefix.as_bytes(), prefix.as_bytes())?;
            let parse = |row: store::Result<store::Row>| {
                let (key, value) = row?;
                Ok((str::from_utf8(key)?.into(), serde_json::from_slice(value)?))
            };
            entries.take(limit).map(parse).collect()
        })
    }

    /// Returns the state entry with this key of every part of every source, including sources that
    /// are no longer configured. This reads the whole state topic, so it is only for rare use.
    pub fn get_state_of_all_parts<T: DeserializeOwned>(
        &self,
        key: &str,
    ) -> Result<Vec<(SourceName, T)>> {
        let log = &self.resources.services.log;
        let mut reader = log.reader()?;
        let mut ends = Vec::new();
        for partition in Topic::State.partitions(log.lanes()) {
            reader.assign(&partition, 0)?;
            ends.push((self.block_on(log.probe(&partition))??, partition));
        }
        let mut values = BTreeMap::new();
        let mut last_progress = Instant::now();
        while ends.iter().any(|(end, partition)| reader.next_offset(partition) < *end) {
            for Entry { record, .. } in reader.poll(Duration::from_millis(20), 4 * MIB)?.entries {
                last_progress = Instant::now();
                let mut segments = str::from_utf8(&record.key).unwrap_or_default().splitn(4, '/');
                if let [Some("source"), Some(name), Some(part), Some(entry_key)] =
                    [(); 4].map(|()| segments.next())
                    && entry_key == key
                {
                    values.insert((name.parse::<SourceName>()?, part.to_owned()), record.value);
                }
            }
            ensure!(
                last_progress.elapsed() < WAIT_TIMEOUT && !self.tasks.is_stopping(),
                "cannot read {}",
                log.topic_name(&Topic::State)
            );
        }
        let present = values.into_iter().filter_map(|((name, _), value)| Some((name, value?)));
        present.map(|(name, value)| Ok((name, serde_json::from_slice(&value)?))).collect()
    }

    /// Commits the transaction, and waits until its changes have been decided and its state entries
    /// are in the local copy.
    ///
    /// The wait limits a part to one transaction in the inbox, so that a source with a large backlog
    /// cannot delay the other tenants of its lanes. After a slow commit this returns `Ok` without
    /// waiting, and the part [needs a takeover](Self::needs_takeover), which does the waiting.
    pub fn commit(&mut self, mut transaction: SourceTransaction) -> Result<()> {
        let change_count =
            transaction.changes.len() + transaction.groups.iter().map(Vec::len).sum::<usize>();
        let reject_count = transaction.rejects.len();
        let Services { control, schema_warner, .. } = &self.resources.services;
        let changes = transaction.changes.iter().chain(transaction.groups.iter().flatten());
        let mut warnings = schema_warner.inspect(&control.catalog(), changes);
        transaction.rejects.append(&mut warnings.listed);
        let is_idle = !transaction.has_output() && transaction.state_updates.is_empty();
        if self.recovery == Recovery::RollBack
            && self.resources.services.log.can_leave_transactions_hanging()
            && (!is_idle || self.committed_at.elapsed() > UNDO_LIFETIME)
        {
            self.undo_id = undo::record(self, &mut transaction)?;
        }
        let records = self.encode(transaction)?;
        if records.is_empty() {
            return Ok(());
        }
        self.committed_at = Instant::now();
        // A source cannot be refused, so it goes ahead even if the wait times out.
        let costs = inbox_costs(&records, change_count);
        self.block_on(self.resources.services.pacer.admit(&costs, None))?;

        // The producer is put back only if every step succeeds. After an error the outcome of the
        // transaction is unknown, and only a takeover can find it out.
        let mut producer =
            self.producer.take().context("the part must be taken over before it can commit")?;
        let partitions: Vec<_> = records.iter().map(|(partition, _)| partition.clone()).collect();
        let offsets = producer.commit_to_partitions(records)?;
        METRICS.changes.with_label_values(&[&*self.name]).inc_by(change_count as u64);
        METRICS.skipped.with_label_values(&[&*self.name]).inc_by(reject_count as u64);
        warnings.count();
        // The transaction may be hanging. It would then block the inbox until the takeover ends it,
        // so waiting for it here could only time out.
        if producer.needs_reinit() {
            return Ok(());
        }

        let inbox = self.resources.services.inbox.clone();
        let last_offsets: BTreeMap<_, _> = partitions.into_iter().zip(offsets).collect();
        for (Partition { topic, lane }, offset) in last_offsets {
            match topic {
                Topic::State => self.read_state_until(offset + 1)?,
                Topic::Inbox => {
                    self.block_on(inbox.wait_until_decided(lane, offset, WAIT_TIMEOUT))??
                }
                _ => {}
            }
        }
        self.producer = Some(producer);
        Ok(())
    }

    /// Returns the transaction's records with their partitions, in the order in which to write them.
    fn encode(&self, transaction: SourceTransaction) -> Result<Vec<(Partition, Record)>> {
        let SourceTransaction { commands, changes, groups, final_commands, rejects, state_updates } =
            transaction;
        let inbox = &self.resources.services.inbox;
        let encode_command = |(tenant, action)| inbox.encode_command(tenant, action).into_parts();
        let mut records: Vec<_> = commands.into_iter().map(encode_command).collect();
        let batches = inbox.encode_changes(changes, &BatchOptions::default())?;
        records.extend(batches.into_values().flatten().map(|batch| batch.record.into_parts()));
        let replace = BatchOptions { mode: WriteMode::Replace, ..BatchOptions::default() };
        let batches = inbox.encode_groups(groups, &replace)?;
        records.extend(batches.into_iter().map(|batch| batch.into_parts()));
        records.extend(final_commands.into_iter().map(encode_command));
        let rejects_partition = Topic::Rejects.partition(self.state_partition.lane);
        for reject in rejects {
            let record = RejectRecord { time: Timestamp::now(), ..reject }.to_record();
            records.push((rejects_partition.clone(), record));
        }
        for (key, value) in state_updates {
            let key = state_record_key(&self.name, self.part, &key);
            let record = match value {
                Some(value) => format::encoded_json_record(key, value),
                None => Record::tombstone(key),
            };
            records.push((self.state_partition.clone(), record));
        }
        Ok(records)
    }
}
