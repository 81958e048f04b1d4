//! A local copy of the shard's partitions of the consumers topic. It is on disk, so that its size does
//! not matter for the gateway's memory, and it is rebuilt in the background at every start.

use std::sync::Arc;

use scrollgate_log::{
    Entry, Error, Lane, Log, NotCaughtUp, Partition, RecordSink, Topic, TopicTailer,
    format::from_json_record,
};
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_runtime::TaskGroup;
use scrollgate_store::{self as store, Rows, Store, Table};
use tokio_util::sync::CancellationToken;

use super::records::{ConsumerRecord, Reader, RecordKey, State, Verdict};

/// Maps each record's key to its JSON value.
const RECORDS: Table = Table::number(0);
/// Has the keys of the verdicts that say "wrong", so that they can be found without a full scan.
const WRONG: Table = Table::number(1);
/// A longer key would not fit in the store. Only a key id from a handwritten import can lead to one.
pub const MAX_KEY_BYTES: usize = 480;

/// Which readers a scan visits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    All,
    WithWrongCopy,
}

/// The index, together with the thread that keeps it up to date. Dropping it stops the thread.
pub struct ConsumerIndex {
    store: Arc<Store>,
    tailer: TopicTailer,
    tasks: TaskGroup,
    /// Cancelled when a partition has lost records, which the index would otherwise keep for ever.
    lost_records: CancellationToken,
}

impl ConsumerIndex {
    /// Empties `store`, and starts to read the partitions of `lanes` into it.
    pub async fn start(
        log: &Arc<dyn Log>,
        lanes: &[Lane],
        store: &Arc<Store>,
    ) -> scrollgate_log::Result<Self> {
        let (log, store) = (Arc::clone(log), Arc::clone(store));
        let from: Vec<_> =
            lanes.iter().map(|&lane| (Topic::Consumers.partition(lane), 0)).collect();
        let start = move || {
            // Keys are UTF-8, so all of them are in this range.
            let clear = |txn: &mut store::Transaction| {
                [RECORDS, WRONG]
                    .into_iter()
                    .try_for_each(|table| txn.delete_range(table, b"\0", b"\xff"))
            };
            store.write(clear)?;
            let (tasks, lost_records) = (TaskGroup::new(), CancellationToken::new());
            let sink = Indexer { store: Arc::clone(&store), lost_records: lost_records.clone() };
            let tailer = TopicTailer::start("consumers", &log, from, sink, &tasks)?;
            Ok(Self { store, tailer, tasks, lost_records })
        };
        let started = tokio::task::spawn_blocking(start).await;
        started.map_err(|error| Error::unavailable("start the index of consumers", error))?
    }

    /// Waits until the index has to be built again, and returns the reason.
    pub async fn failure(&self) -> String {
        tokio::select! {
            cause = self.tasks.first_failure() => cause,
            () = self.lost_records.cancelled() => "the consumers topic has lost records".into(),
        }
    }

    pub fn stop(&self) {
        self.tasks.stop();
    }

    pub async fn catch_up(&self) -> Result<(), NotCaughtUp> {
        self.tailer.catch_up().await
    }

    /// Runs `read` on a snapshot of the index.
    pub fn read<T, E: From<store::Error>>(
        &self,
        read: impl FnOnce(IndexSnapshot) -> Result<T, E>,
    ) -> Result<T, E> {
        self.store.read(|rows| read(IndexSnapshot(rows)))
    }
}

impl Drop for ConsumerIndex {
    fn drop(&mut self) {
        self.stop();
    }
}

#[derive(Clone, Copy)]
pub struct IndexSnapshot<'a>(Rows<'a>);

impl IndexSnapshot<'_> {
    pub fn get(self, key: &RecordKey) -> store::Result<Option<ConsumerRecord>> {
        self.0.get(RECORDS, key.encode().as_bytes())?.map(parse).transpose()
    }

    pub fn records_of(self, reader: &Reader) -> store::Result<Vec<(RecordKey, ConsumerRecord)>> {
        let prefix = reader.key_prefix();
        let rows = self.0.ascending(RECORDS, prefix.as_bytes(), prefix.as_bytes())?;
        rows.map(|row| row.and_then(|(key, value)| Ok((parse_key(key)?, parse(value)?)))).collect()
    }

    /// Returns when the tenant was last erased, if that was recently.
    pub fn erased_at(self, tenant: &Tenant) -> store::Result<Option<Timestamp>> {
        Ok(self.get(&RecordKey::erasure(tenant))?.map(|erasure| erasure.time))
    }

    /// Returns the first reader at or after the key `from` whose keys start with `prefix`, and moves `from`
    /// past that reader's records.
    pub fn next_reader(
        self,
        readers: Readers,
        prefix: &str,
        from: &mut String,
    ) -> store::Result<Option<Reader>> {
        let table = if readers == Readers::All { RECORDS } else { WRONG };
        let first = prefix.max(from.as_str()).as_bytes();
        let Some(row) = self.0.ascending(table, prefix.as_bytes(), first)?.next() else {
            return Ok(None);
        };
        let reader = parse_key(row?.0)?.reader;
        *from = format!("{}\0{}\x01", reader.tenant, reader.key_id);
        Ok(Some(reader))
    }
}

fn parse(json: &[u8]) -> store::Result<ConsumerRecord> {
    Ok(serde_json::from_slice(json).map_err(std::io::Error::from)?)
}

fn parse_key(key: &[u8]) -> store::Result<RecordKey> {
    RecordKey::decode(key).ok_or(store::Error::Corrupt)
}

/// Writes the topic's records into the index. The last record of a key applies, as in compaction, so a
/// gateway that starts later arrives at the same index.
struct Indexer {
    store: Arc<Store>,
    lost_records: CancellationToken,
}

impl RecordSink for Indexer {
    fn apply(&mut self, entries: Vec<Entry>) -> scrollgate_log::Result<()> {
        Ok(self.store.write(|txn| {
            for entry in &entries {
                let key = &entry.record.key;
                if key.len() > MAX_KEY_BYTES || RecordKey::decode(key).is_none() {
                    continue;
                }
                txn.delete(WRONG, key)?;
                let Some(json) = &entry.record.value else {
                    txn.delete(RECORDS, key)?;
                    continue;
                };
                match entry.decode_or_skip(from_json_record::<ConsumerRecord>) {
                    Some(record) => {
                        txn.put(RECORDS, key, json)?;
                        if matches!(record.state, State::Verdict(Verdict { is_correct: false, .. }))
                        {
                            txn.put(WRONG, key, b"")?;
                        }
                    }
                    None => txn.delete(RECORDS, key)?,
                }
            }
            Ok::<_, store::Error>(())
        })?)
    }

    fn restart(&mut self, _: &Partition) {
        self.lost_records.cancel();
    }
}
