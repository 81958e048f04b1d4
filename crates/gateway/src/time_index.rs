//! A local index that lists a topic's items newest first, for all tenants or for one. The rejects and
//! the events each have one. An index is on disk, and is rebuilt from its topic at every start.

use std::{path::Path, sync::Arc, time::Duration};

use axum::response::IntoResponseParts;
use bytes::Bytes;
use scrollgate_log::{Entry, Lane, Log, Offset, RecordSink, Result, Topic, TopicTailer};
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_runtime::TaskGroup;
use scrollgate_store::{self as store, Store, Table, Transaction};
use scrollgate_web::{Code, Problem, next_link, page_size};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::IntoParams;

/// Maps a [`key_prefix`] followed by an [`ItemId`] to the item's JSON. Each item is stored in the
/// list of all items and, if it has a tenant, again in that tenant's list.
const ITEMS: Table = Table::number(0);
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// Identifies an item, and orders items by time. From the most significant bit, it consists of the
/// time in milliseconds (48 bits), the lane (16 bits) and the offset (64 bits).
type ItemId = u128;

/// What one record of the topic does to the index.
pub struct IndexUpdate {
    pub time: Timestamp,
    /// The offset of the item's first record.
    pub offset: Offset,
    pub tenant: Option<Tenant>,
    /// The item, which must have the field `tenant`. `None` removes it.
    pub json: Option<Bytes>,
}

/// The query parameters of a list that is ordered by time.
#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TimeListParameters {
    /// Lists only this tenant's items.
    #[param(value_type = Option<String>)]
    tenant: Option<Tenant>,
    /// Where to continue. Take it from the `Link` header of the previous page.
    cursor: Option<String>,
    /// The maximum number of items in a page. The default is 1,000, and a value above 10,000 is
    /// treated as 10,000.
    #[param(minimum = 1)]
    limit: Option<u64>,
}

/// Returns the prefix of the keys in a tenant's list, or for `None` in the list of all items. A
/// tenant's name is never empty and never contains a zero byte, so the lists do not overlap.
fn key_prefix(tenant: Option<&Tenant>) -> Vec<u8> {
    [tenant.map_or(&[][..], |tenant| tenant.as_bytes()), b"\0"].concat()
}

fn key(tenant: Option<&Tenant>, id: ItemId) -> Vec<u8> {
    [&key_prefix(tenant)[..], &id.to_be_bytes()].concat()
}

fn id_from_key(key: &[u8]) -> ItemId {
    key.last_chunk().copied().map_or(0, ItemId::from_be_bytes)
}

fn item_id(time: Timestamp, lane: Lane, offset: Offset) -> ItemId {
    ItemId::from(time.0) << 80 | ItemId::from(lane) << 64 | ItemId::from(offset)
}

/// Returns the lowest id of an item that is no older than `age`.
fn first_id_within(age: Duration) -> ItemId {
    item_id(Timestamp::now().less(age), 0, 0)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> store::Result<T> {
    Ok(serde_json::from_slice(json).map_err(std::io::Error::from)?)
}

/// The index, together with the tailer that keeps it up to date.
pub struct TimeIndex {
    store: Arc<Store>,
    retention: Duration,
    tailer: TopicTailer,
}

impl TimeIndex {
    /// Starts to index `topic`. `decode` returns `None` for a record that it skips.
    pub fn start(
        log: &Arc<dyn Log>,
        topic: &Topic,
        retention: Duration,
        decode: fn(&Entry) -> Option<IndexUpdate>,
        directory: &Path,
        tasks: &TaskGroup,
    ) -> Result<Self> {
        // A cache with a different identity is discarded, so a random one always starts empty.
        let store = Arc::new(Store::cache(directory, &rand::random::<u128>().to_string())?);
        let from = topic.partitions(log.lanes()).into_iter().map(|partition| (partition, 0));
        let indexer =
            Indexer { store: Arc::clone(&store), retention, decode, tasks: tasks.clone() };
        let tailer = TopicTailer::start(&topic.to_string(), log, from, indexer, tasks)?;
        Ok(Self { store, retention, tailer })
    }

    /// Catches up with the topic, and returns the `Link` header and the items of the requested page.
    pub async fn page<T: DeserializeOwned>(
        &self,
        parameters: TimeListParameters,
    ) -> Result<(impl IntoResponseParts + use<T>, Vec<T>), Problem> {
        let size = page_size(parameters.limit)?;
        let before = parameters.cursor.as_deref().map_or(Ok(ItemId::MAX), str::parse);
        let before = before.map_err(|_| {
            Code::InvalidCursor
                .because("the cursor is invalid; take it from the previous page's Link header")
        })?;
        self.tailer.catch_up().await?;
        // Fetching one more than the page holds shows whether there is a next page.
        let found = self.newest(parameters.tenant.as_ref(), before, size + 1)?;
        let next = (found.len() > size).then(|| TimeListParameters {
            cursor: Some(found[size - 1].0.to_string()),
            ..parameters
        });
        Ok((next_link(next), found.into_iter().take(size).map(|(_, item)| item).collect()))
    }

    /// Returns up to `count` unexpired items whose ids are below `before`, newest first.
    fn newest<T: DeserializeOwned>(
        &self,
        tenant: Option<&Tenant>,
        before: ItemId,
        count: usize,
    ) -> Result<Vec<(ItemId, T)>, scrollgate_view::Error> {
        let (prefix, first) = (key_prefix(tenant), first_id_within(self.retention));
        self.store.read(|rows| {
            let mut found = Vec::new();
            for row in rows.descending(ITEMS, &prefix, &key(tenant, before))?.take(count) {
                let (key, json) = row?;
                if id_from_key(key) < first {
                    break;
                }
                found.push((id_from_key(key), parse(json)?));
            }
            Ok(found)
        })
    }
}

/// Writes the records of a topic into the index.
struct Indexer {
    store: Arc<Store>,
    retention: Duration,
    decode: fn(&Entry) -> Option<IndexUpdate>,
    tasks: TaskGroup,
}

impl RecordSink for Indexer {
    /// Waits while the disk is full, because reads cause events, and a read must not stop the process.
    /// Meanwhile the index cannot catch up, so its list gets 503.
    fn apply(&mut self, entries: Vec<Entry>) -> Result<()> {
        loop {
            match self.write(&entries) {
                Err(store::Error::DiskFull(error)) if !self.tasks.is_stopping() => {
                    tracing::warn!(%error, "the list of events or rejects is waiting for disk space");
                    self.tasks.sleep(FULL_DISK_RETRY_INTERVAL);
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Indexer {
    fn write(&self, entries: &[Entry]) -> store::Result<()> {
        self.store.write(|txn| {
            for entry in entries {
                let Some(update) = (self.decode)(entry) else { continue };
                let id = item_id(update.time, entry.partition.lane, update.offset);
                for key in [key(None, id), key(update.tenant.as_ref(), id)] {
                    match &update.json {
                        Some(json) => txn.put(ITEMS, &key, json)?,
                        None => txn.delete(ITEMS, &key)?,
                    }
                }
            }
            // Removing up to twice as many items as were added clears expired ones faster than new
            // ones arrive, and still keeps each transaction small.
            remove_before(txn, first_id_within(self.retention), 2 * entries.len())
        })
    }
}

/// Removes up to `limit` items whose ids are below `first_retained`, oldest first.
fn remove_before(txn: &mut Transaction, first_retained: ItemId, limit: usize) -> store::Result<()> {
    #[derive(Deserialize)]
    struct Item {
        tenant: Option<Tenant>,
    }

    let all_tenants = key_prefix(None);
    let mut expired = Vec::new();
    for row in txn.rows().ascending(ITEMS, &all_tenants, &all_tenants)?.take(limit) {
        let (row_key, json) = row?;
        if id_from_key(row_key) >= first_retained {
            break;
        }
        let Item { tenant } = parse(json)?;
        expired.extend([row_key.to_vec(), key(tenant.as_ref(), id_from_key(row_key))]);
    }
    expired.iter().try_for_each(|key| txn.delete(ITEMS, key))
}
