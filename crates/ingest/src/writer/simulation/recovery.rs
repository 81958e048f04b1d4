//! Crashes, failed commits and damage, as events and as scripted tests of the takeover, the follower and
//! the rebuilder.

use std::time::Duration;

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use scrollgate_log::{
    Record, Topic,
    format::{FeedEvent, FeedRecord},
    hanging::TransactionResult::{Abort, Commit},
};

use super::{
    COLLECTIONS, Sabotage, TENANTS, assert_detects,
    client::Delivery,
    log::CommitFault,
    node::Cache,
    process::TICK,
    reader::SimulatedReader,
    worker::Tombstones,
    world::{ChangeKind, World, feed_topic},
};

/// Returns the topics that a lane's transactions write to.
fn transactional_topics() -> Vec<Topic> {
    [Topic::Positions, Topic::Receipts].into_iter().chain(COLLECTIONS.map(feed_topic)).collect()
}

impl World {
    /// Sometimes injects a fault, or lets a worker's view make progress.
    pub fn random_fault(&mut self, random: &mut StdRng) {
        let cache = *[Cache::Kept, Cache::Wiped].choose(random).unwrap();
        let gateway = random.random_range(0..self.gateways.len());
        let worker = random.random_range(0..self.workers.len());
        // The width of each range is the event's probability, in per cent.
        match random.random_range(0..100) {
            0 => self.take_over(),
            1 => self.fence_owner(),
            2 => self.restart_worker(worker, cache),
            3 => self.restart_gateway(gateway, Cache::Kept),
            4 if random.random_bool(0.5) => self.delete_copy_of_standby(),
            4 => self.misread_next_change(gateway),
            5..7 => {
                let faults = [CommitFault::Aborted, CommitFault::LostResponse, CommitFault::Slow];
                self.fail_next_commit(faults.choose(random).unwrap().clone());
            }
            7..9 => {
                let result = if random.random_bool(0.8) { Commit } else { Abort };
                let mut topics = transactional_topics();
                topics.retain(|_| random.random_bool(0.5));
                self.fail_next_commit(CommitFault::Hanging(result, topics));
            }
            9..20 => self.workers[worker].node().process.tick(),
            _ => {}
        }
    }

    fn fail_next_commit(&mut self, fault: CommitFault) {
        self.log().next_commit_fault = Some(fault);
    }

    pub fn restart_gateway(&mut self, gateway: usize, cache: Cache) {
        let restarted = self.gateways.remove(gateway).restart(&mut self.environment, cache);
        self.gateways.insert(gateway, restarted);
    }

    fn restart_worker(&mut self, worker: usize, cache: Cache) {
        let restarted = self.workers.remove(worker).restart(&mut self.environment, cache);
        self.workers.insert(worker, restarted);
    }

    /// Tells the standby to delete its copy of the lane, and then to load it again.
    fn delete_copy_of_standby(&mut self) {
        let standby = self.standby();
        self.workers[standby].stop_writer();
        let node = self.workers[standby].node();
        node.services.view.follow([].into());
        node.process.tick();
        node.services.view.follow([0].into());
    }

    /// Writes a change that the gateway stores with a wrong digest, so that it has to rebuild the feed.
    fn misread_next_change(&mut self, gateway: usize) {
        self.finish_rebuilds();
        self.catch_up(gateway);
        let mut is_done = false;
        let flip_digest_once = move |record: &mut Record| {
            if !is_done
                && let Ok(mut decoded) = FeedRecord::from_record(record)
                && let FeedEvent::Change { state, .. } = &mut decoded.event
                && let Some(content) = &mut state.content
            {
                content.digest.0 ^= 1;
                *record = decoded.into_record();
                is_done = true;
            }
        };
        let network = self.gateways[gateway].process.client.network.clone();
        network.lock().tampering = Some(Box::new(flip_digest_once));
        self.write(TENANTS[0], &[("users", "a", ChangeKind::Upsert)]);
        self.catch_up(gateway);
        network.lock().tampering = None;
        self.gateways[gateway].may_be_damaged = true;
    }

    /// Runs the gateways that have misread a record until they have rebuilt the feed.
    pub fn finish_rebuilds(&mut self) {
        for gateway in 0..self.gateways.len() {
            if self.gateways[gateway].may_be_damaged {
                let quarantined = self.gateways[gateway].quarantined_feeds();
                assert_eq!(quarantined, 0, "a feed whose log is sound was quarantined");
                self.catch_up(gateway);
                let node = &mut self.gateways[gateway];
                node.run_until("a feed was not rebuilt", |node| node.mismatched_feeds() == 0);
                // If a later change has ended the mismatch, the rebuild may still be reading, or
                // waiting for a watermark poll. Those polls begin once a second.
                for _ in 0..4 {
                    node.process.tick_with(Duration::from_secs(1), Delivery::Everything);
                }
                node.may_be_damaged = false;
            }
        }
    }

    /// Deletes a topic while no node is running. All nodes then start with their caches.
    pub fn delete_topic(&mut self, topic: &Topic) {
        {
            let mut log = self.log();
            log.partitions.remove(topic);
            // Without commit records, the writer would decide the whole inbox again.
            let inbox = log.partition(&Topic::Inbox);
            inbox.trim(inbox.end);
        }
        self.model.resets += 1;
        for gateway in 0..self.gateways.len() {
            self.restart_gateway(gateway, Cache::Kept);
        }
        for worker in 0..self.workers.len() {
            self.restart_worker(worker, Cache::Kept);
        }
        self.with_writer(|_| Ok(()));
    }
}

fn upsert(world: &mut World, id: &str) {
    world.write("acme", &[("users", id, ChangeKind::Upsert)]);
}

/// Returns a world in which acme has the `users` named `a` and `b`, and a reader that has read both.
fn world_with_reader(feed: &'static str) -> (World, SimulatedReader) {
    let mut world = World::new(1, Sabotage::None);
    upsert(&mut world, "a");
    upsert(&mut world, "b");
    let mut reader = SimulatedReader::new("acme", feed);
    assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b"]);
    (world, reader)
}

#[test]
fn simulation_fails_without_fencing() {
    assert_detects(Sabotage::NoFencing, "a batch was decided twice");
}

#[test]
fn simulation_fails_when_a_committed_hanging_transaction_is_aborted() {
    assert_detects(Sabotage::HangingAborted, "a batch was decided twice");
}

#[test]
fn a_request_takes_effect_once_wherever_its_transaction_hangs() {
    let (mut world, mut reader) = world_with_reader("_all");
    let topics = transactional_topics();
    for result in [Commit, Abort] {
        for subset in 1_u32..1 << topics.len() {
            let hanging = (0..topics.len()).filter(|index| subset & (1_u32 << index) != 0);
            let hanging = hanging.map(|index| topics[index].clone()).collect();
            world.fail_next_commit(CommitFault::Hanging(result, hanging));
            world.write("acme", &COLLECTIONS.map(|name| (name, "a", ChangeKind::Upsert)));
            assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "a", "b"]);
        }
    }
    assert_eq!(reader.expiries, 0);
}

/// The pass moves the horizon of `teams`, and then writes only tombstones to `users`.
#[test]
fn a_hanging_transaction_is_committed_if_only_its_tombstones_are_readable() {
    let (mut world, _) = world_with_reader("users");
    world.write("acme", &[("teams", "a", ChangeKind::Upsert), ("teams", "a", ChangeKind::Delete)]);
    world.empty("acme", "users");
    world.finish_loading();
    world.advance_clock(61);
    let hanging = vec![Topic::Positions, feed_topic("teams")];
    world.fail_next_commit(CommitFault::Hanging(Commit, hanging));
    world.run_retention_pass(Tombstones::Written);
    assert!(world.log().next_commit_fault.is_none(), "the pass committed nothing");
    upsert(&mut world, "c");
    assert_eq!(SimulatedReader::new("acme", "_all").read_to_checkpoint(&mut world), ["c"]);
}

#[test]
fn a_damaged_cache_is_rebuilt_across_a_restart_and_later_writes() {
    let (mut world, mut reader) = world_with_reader("users");
    world.misread_next_change(0);
    assert_eq!(world.gateways[0].mismatched_feeds(), 1);
    world.restart_gateway(0, Cache::Kept);
    upsert(&mut world, "c");
    assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b", "c"]);
    assert_eq!(world.gateways[0].mismatched_feeds(), 0);
    assert_eq!(reader.expiries, 0);
}

/// Compaction removes either the last record that the gateway has applied, or an earlier one.
#[test]
fn a_rebuild_on_a_lagging_gateway_waits_for_the_changes_that_superseded_compacted_records() {
    for superseded in ["a", "b"] {
        let (mut world, mut reader) = world_with_reader("users");
        world.misread_next_change(0);
        assert_eq!(world.gateways[0].mismatched_feeds(), 1);
        upsert(&mut world, superseded);
        world.advance_clock(21);
        world.compact(1.0);
        // Without the commit record, the view cannot apply the change. The rebuild reads to the end.
        let only_users = Delivery::Only(feed_topic("users"), usize::MAX);
        for _ in 0..3 {
            world.gateways[0].process.tick_with(TICK, only_users.clone());
        }
        assert_eq!(world.gateways[0].quarantined_feeds(), 0);
        world.finish_rebuilds();
        assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b"]);
        assert_eq!(reader.expiries, 0);
    }
}

#[test]
fn a_feed_that_the_log_has_damaged_is_quarantined_and_others_are_served() {
    let (mut world, _) = world_with_reader("users");
    world.write("other", &[("users", "c", ChangeKind::Upsert)]);
    world.log().partition(&feed_topic("users")).records.remove(0);
    world.restart_gateway(0, Cache::Wiped);
    world.gateways[0]
        .run_until("the feed was not quarantined", |node| node.quarantined_feeds() == 1);
    assert_eq!(SimulatedReader::new("other", "users").read_to_checkpoint(&mut world), ["c"]);
}

#[test]
fn losing_the_commit_records_expires_only_account_cursors() {
    for (feed, expiries) in [("users", 0), ("_all", 1)] {
        let (mut world, mut reader) = world_with_reader(feed);
        world.delete_topic(&Topic::Positions);
        upsert(&mut world, "c");
        assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b", "c"]);
        assert_eq!(reader.expiries, expiries);
    }
}

#[test]
fn the_feeds_of_a_deleted_topic_start_again_empty() {
    for feed in ["users", "_all"] {
        let (mut world, mut reader) = world_with_reader(feed);
        let account = world.model.begin_request("acme");
        account.objects.clear();
        account.change_times.clear();
        world.delete_topic(&feed_topic("users"));
        upsert(&mut world, "c");
        assert_eq!(reader.read_to_checkpoint(&mut world), ["c"]);
        assert_eq!(reader.expiries, 1);
    }
}
