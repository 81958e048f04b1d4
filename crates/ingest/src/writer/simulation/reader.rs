//! A tenant's reader, which checks every response against the model and the protocol's guarantees.
//!
//! The tests that call `assert_detects` match parts of the assertion messages in this file.

use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{CollectionName, Cursor, Timestamp, line::Checkpoint};
use scrollgate_view::{
    Error,
    scan::{Audience, FeedScan, LineSink, ReadRefusal, ScanStop, Selection},
};
use serde_json::Value;

use super::{
    COLLECTIONS, Sabotage,
    model::{LiveObjects, TenantModel, tally},
    projections::{self, DEFINITIONS, project},
    world::{MAX_HISTORY_SECONDS, MIN_HISTORY_SECONDS, TOMBSTONE_RETENTION_SECONDS, World},
};

/// A reader that needs more pages than this to reach a checkpoint is assumed to be stuck.
const MAX_PAGES: usize = 2_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadMode {
    /// Read one page with a new request.
    Page,
    /// Read one chunk of the reader's stream, and open a stream first if it has none.
    Stream,
}

struct ReceivedLine {
    cursor: String,
    /// Only an account's lines name their collection.
    collection: Option<String>,
    json: Value,
}

/// Collects the lines of one page, or of one chunk of a stream.
struct CollectedLines {
    limit: usize,
    lines: Vec<ReceivedLine>,
}

impl LineSink for CollectedLines {
    fn has_capacity(&mut self, _: usize) -> bool {
        self.lines.len() < self.limit
    }

    fn push(&mut self, cursor: &Cursor, collection: Option<&CollectionName>, line: &[u8]) {
        self.lines.push(ReceivedLine {
            cursor: cursor.to_string(),
            collection: collection.map(ToString::to_string),
            json: serde_json::from_slice(line).unwrap(),
        });
    }
}

/// The state of the world when the reader began, or last received a fresh checkpoint. Whether a 410 is
/// justified depends on what has happened since.
#[derive(Clone, Copy)]
struct SyncPoint {
    time: Timestamp,
    /// The model's `resets`.
    resets: u64,
    /// The model's `change_count`, if the reader had seen every change.
    change_count: Option<u64>,
}

struct SimulatedStream {
    gateway: usize,
    /// The gateway's `restarts` when the stream was last read. The stream has ended if that differs.
    gateway_restarts: u64,
    scan: FeedScan,
}

/// Keeps a copy of one feed or account, as a tenant's consumer would.
#[derive(Default)]
pub struct SimulatedReader {
    tenant: &'static str,
    /// A collection's name, or `_all` for the account.
    feed: &'static str,
    /// Whether the reader's key has the projection.
    is_projected: bool,
    /// Whether the reader has missed a line of its feed since it started.
    has_skipped: bool,
    pub history_from: Timestamp,
    /// The reader's copy.
    pub objects: LiveObjects,
    /// How often the reader has received 410 and restarted.
    pub expiries: u32,
    /// Empty until the first successful read.
    cursor: String,
    /// The `sequence` of the last line.
    sequence: u64,
    sync_point: Option<SyncPoint>,
    stream: Option<SimulatedStream>,
}

impl SimulatedReader {
    pub fn new(tenant: &'static str, feed: &'static str) -> Self {
        Self { tenant, feed, ..Self::default() }
    }

    pub fn projected(tenant: &'static str, feed: &'static str) -> Self {
        Self { is_projected: true, ..Self::new(tenant, feed) }
    }

    /// Discards the copy and the cursor, so that the next read is a bootstrap.
    pub fn restart(&mut self) {
        *self = Self {
            history_from: self.history_from,
            expiries: self.expiries,
            is_projected: self.is_projected,
            ..Self::new(self.tenant, self.feed)
        };
    }

    fn covers(&self, collection: &str) -> bool {
        [collection, "_all"].contains(&self.feed)
    }

    /// Reads pages of one line, from each gateway in rotation, until it receives a checkpoint. Returns
    /// the ids in the reader's copy. The cursor may expire at most once on the way.
    pub fn read_to_checkpoint(&mut self, world: &mut World) -> Vec<&str> {
        let expiries = self.expiries;
        let gateways = world.gateways.len();
        let is_done =
            (0..MAX_PAGES).any(|page| self.read(world, page % gateways, 1, ReadMode::Page));
        assert!(is_done && self.expiries <= expiries + 1, "a reader is refused for ever");
        self.objects.keys().map(|(_, id)| id.as_str()).collect()
    }

    /// Creates the scan that a gateway would run for a new request with the reader's cursor.
    fn new_scan(&self, world: &World) -> FeedScan {
        // `_all` does not parse as a collection's name, and an empty cursor does not parse either.
        let account = Selection::Account { named: None, allowed: None };
        let mut scan = FeedScan::new(
            self.tenant.parse().unwrap(),
            self.feed.parse().map_or(account, Selection::One),
        );
        scan.cursor = self.cursor.parse().unwrap_or(scan.cursor);
        if world.sabotage == Sabotage::NoFloor {
            scan.cursor.floor = 0;
        }
        scan.history_from = self.history_from;
        if self.is_projected {
            let projection = projections::NAME.parse().ok();
            let private = scrollgate_control::PrivateAccess::IfNamed;
            scan.audience = Audience { collections: None, projection, private };
        }
        scan
    }

    /// Reads up to `limit` lines, checks them, and applies them to the copy. Returns whether the read
    /// ended with a checkpoint. An open stream stays on its own gateway, and ignores `gateway`.
    pub fn read(
        &mut self,
        world: &mut World,
        gateway: usize,
        limit: usize,
        mode: ReadMode,
    ) -> bool {
        let stream = self.stream.take().filter(|stream| {
            mode == ReadMode::Stream
                && world.gateways[stream.gateway].restarts == stream.gateway_restarts
        });
        let is_new_request = stream.is_none();
        let (gateway, mut scan) = match stream {
            Some(stream) => (stream.gateway, stream.scan),
            None => (gateway, self.new_scan(world)),
        };
        let mut page = CollectedLines { limit, lines: Vec::new() };
        // These lines stand in for the gateway's read path.
        scan.begin_page(world.gateways[gateway].has_read_lease);
        let stop = loop {
            let node = &world.gateways[gateway];
            let collections = node.services.control.catalog();
            let view = &node.services.view;
            let step =
                view.read(|snapshot| scan.step(snapshot, &collections, world.now, &mut page));
            match step {
                Ok(ScanStop::NeedsBarrier(barrier)) => {
                    if world.sabotage != Sabotage::NoFreshnessWait || barrier == ReadBarrier::Probe
                    {
                        world.gateways[gateway].pass_barrier(barrier);
                    }
                    scan.barrier_passed(barrier, collections);
                }
                Err(Error::Unsettled) => return false,
                Err(Error::Damaged) if world.sabotage == Sabotage::PartialTransactions => {
                    return false;
                }
                Err(Error::Damaged) if world.gateways[gateway].may_be_damaged => {
                    world.gateways[gateway].process.tick();
                    return false;
                }
                // Nothing else damages a feed that is read, so any other error is wrong.
                stop => break stop.expect("a false alarm"),
            }
        };
        let empty_account = TenantModel::default();
        let account = world.model.tenants.get(self.tenant).unwrap_or(&empty_account);
        let kept = |collection: &str| world.model.projections.kept(collection);
        let is_visible = |collection: &str| !self.is_projected || !kept(collection).is_empty();
        let is_loading = COLLECTIONS.into_iter().any(|collection| {
            let is_loading = account.loading.contains(collection)
                || world.model.loading_collections.contains(collection)
                || (self.is_projected && world.is_filling(collection));
            is_loading && self.covers(collection) && is_visible(collection)
        });
        let is_hidden = self.feed != "_all" && !is_visible(self.feed);
        let sync_point =
            SyncPoint { time: world.now, resets: world.model.resets, change_count: None };
        if let ScanStop::Refused(refusal) = stop {
            // An open stream just ends, so only a new request learns the reason for a refusal.
            if is_new_request {
                assert_eq!(refusal == ReadRefusal::Loading, is_loading, "{refusal:?} is not fresh");
                assert_eq!(refusal == ReadRefusal::NoCollection, is_hidden, "a 404 is not fresh");
                self.handle_refusal(world, refusal);
            }
            return false;
        }
        self.sync_point.get_or_insert(sync_point);
        for line in page.lines {
            self.apply(world, account, line);
        }
        let cursor = scan.cursor.to_string();
        assert!(cursor >= self.cursor, "a cursor went back");
        self.cursor = cursor;
        if mode == ReadMode::Stream {
            let gateway_restarts = world.gateways[gateway].restarts;
            self.stream = Some(SimulatedStream { gateway, gateway_restarts, scan });
        }
        let ScanStop::End(checkpoint) = stop else { return false };
        self.verify_checkpoint(account, checkpoint);
        // Only a new request is guaranteed to include everything that was committed before this read.
        if is_new_request {
            let is_current =
                self.copy_equals(&account.objects, |collection| vec![kept(collection)]);
            assert!(!is_loading && !is_hidden && is_current, "a checkpoint is not fresh");
            self.sync_point =
                Some(SyncPoint { change_count: Some(world.model.change_count), ..sync_point });
        }
        true
    }

    /// Treats every refusal except `Loading` and `NoCollection` as a 410: checks that it is justified, and restarts.
    ///
    /// A 410 is justified after a reset. It is also justified if the reader may have missed a change,
    /// and its sync point is at least `tombstone_retention` minus `history` old.
    fn handle_refusal(&mut self, world: &World, refusal: ReadRefusal) {
        if matches!(refusal, ReadRefusal::Loading | ReadRefusal::NoCollection) {
            return;
        }
        let sync_point = self.sync_point.expect("410 although it has no cursor");
        let is_late = world.max_time.since(sync_point.time).as_secs()
            >= TOMBSTONE_RETENTION_SECONDS - MAX_HISTORY_SECONDS;
        let is_behind = sync_point.change_count != Some(world.model.change_count);
        assert!(
            sync_point.resets != world.model.resets || (is_late && is_behind),
            "410 although it was in time"
        );
        self.expiries += 1;
        self.restart();
    }

    /// Checks one change, and applies it to the copy.
    fn apply(&mut self, world: &World, account: &TenantModel, line: ReceivedLine) {
        let ReceivedLine { cursor, collection, json } = line;
        // A gateway that does not catch up has to fail the test for freshness, not this one.
        if world.sabotage != Sabotage::NoFreshnessWait {
            let collection = collection.as_deref().unwrap_or(self.feed);
            account.erasures.assert_not_erased(collection, &cursor, &json, self.is_projected);
        }
        assert!(cursor > self.cursor, "a cursor did not rise");
        self.cursor = cursor;
        let no_reset_since_sync =
            self.sync_point.is_some_and(|sync_point| sync_point.resets == world.model.resets);
        let sequence = json["sequence"].as_u64().unwrap();
        // A single feed that is read without `history_from` may skip only changes older than `history`,
        // and erased ones.
        let mut skipped = self.sequence as usize + 1..sequence as usize;
        if collection.is_none()
            && !self.is_projected
            && self.history_from == Timestamp(0)
            && no_reset_since_sync
            && let Some(newest) = skipped.rfind(|&it| !account.erasures.is_erased(self.feed, it))
        {
            // Sequences start at 1.
            let skipped = Timestamp(account.change_times[self.feed][newest - 1]);
            assert!(
                world.max_time.since(skipped).as_secs() >= MIN_HISTORY_SECONDS,
                "a change within history was left out"
            );
        }
        self.has_skipped |= collection.is_some() || sequence != self.sequence + 1;
        self.sequence = sequence;
        let key =
            (collection.unwrap_or(self.feed.into()), json["object_id"].as_str().unwrap().into());
        if self.is_projected {
            let is_news = self.objects.get(&key).copied() != json["object"]["v"].as_u64();
            assert!(is_news || self.has_skipped || json["erase"] == true, "a line changes nothing");
            assert!(json["object"]["k"].is_null() && json["object"]["v"].as_u64() < Some(3));
        }
        match json["object"]["v"].as_u64() {
            Some(value) => self.objects.insert(key, value),
            None => self.objects.remove(&key),
        };
    }

    /// Returns whether the copy equals the part of `objects` that is in the reader's collections. For
    /// a reader of the projection, `definitions` lists those that each collection may have been read with.
    fn copy_equals(
        &self,
        objects: &LiveObjects,
        definitions: impl Fn(&str) -> Vec<&'static [u64]>,
    ) -> bool {
        if self.is_projected {
            return COLLECTIONS.into_iter().filter(|name| self.covers(name)).all(|name| {
                let copy = || self.objects.iter().filter(|((collection, _), _)| collection == name);
                definitions(name).iter().any(|kept| {
                    project(objects, name, kept)
                        .into_iter()
                        .eq(copy().map(|(key, value)| (key.clone(), *value)))
                })
            });
        }
        objects.iter().filter(|((collection, _), _)| self.covers(collection)).eq(&self.objects)
    }

    /// Checks that the checkpoint matches the copy, and that the copy is a state which the tenant had
    /// between two requests.
    fn verify_checkpoint(&self, account: &TenantModel, checkpoint: Checkpoint) {
        let feeds = match checkpoint {
            Checkpoint::Feed(tally) => vec![(self.feed.parse().unwrap(), tally)],
            Checkpoint::Account(feeds) => feeds,
        };
        for collection in COLLECTIONS {
            let listed = feeds
                .iter()
                .find(|(name, _)| **name == *collection)
                .map(|(_, tally)| *tally)
                .unwrap_or_default();
            assert_eq!(
                tally(&self.objects, collection, self.is_projected),
                (listed.count, listed.checksum.0),
                "a checkpoint accuses a correct reader"
            );
        }
        let mut states = account.past_states.iter().chain([&account.objects]);
        // A stream on a lagging gateway can still be reading an earlier definition.
        assert!(
            states.any(|objects| self.copy_equals(objects, |_| DEFINITIONS.into())),
            "a checkpoint splits a request"
        );
    }
}
