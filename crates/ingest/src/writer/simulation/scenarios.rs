//! Scripted sequences of events that simpler rules for cursors and retention would get wrong. The
//! reader's own assertions also apply to every read.

use super::{
    Sabotage,
    node::Cache,
    reader::{ReadMode, SimulatedReader},
    worker::Tombstones,
    world::{ChangeKind, World},
};

const GATEWAY_A: usize = 0;
const GATEWAY_B: usize = 1;

fn new_world() -> World {
    World::new(2, Sabotage::None)
}

fn upsert(world: &mut World, id: &str) {
    world.write("acme", &[("users", id, ChangeKind::Upsert)]);
}

fn upsert_each(world: &mut World, ids: &[&str]) {
    for id in ids {
        upsert(world, id);
    }
}

fn delete(world: &mut World, id: &str) {
    world.write("acme", &[("users", id, ChangeKind::Delete)]);
}

/// Advances the clock past the 60 s of `tombstone_retention`, and purges the expired deletes.
fn purge(world: &mut World) {
    world.advance_clock(61);
    world.run_retention_pass(Tombstones::Written);
}

/// Returns a new reader that has read `feed` up to a checkpoint.
fn synced_reader(world: &mut World, feed: &'static str) -> SimulatedReader {
    let mut reader = SimulatedReader::new("acme", feed);
    reader.read_to_checkpoint(world);
    reader
}

/// The delete of `a` is below the floor, so purging it does not expire the bootstrap. If the lagging
/// gateway served `a`, the reader would keep that object for ever.
#[test]
fn a_gateway_behind_the_floor_does_not_serve_an_object_deleted_below_it() {
    let world = &mut new_world();
    let mut reader = SimulatedReader::new("acme", "users");
    upsert_each(world, &["c", "a", "d"]);
    world.catch_up(GATEWAY_B);
    delete(world, "a");
    world.advance_clock(11);
    reader.read(world, GATEWAY_A, 1, ReadMode::Page);
    reader.read(world, GATEWAY_B, 1, ReadMode::Page);
    purge(world);
    assert_eq!(reader.read_to_checkpoint(world), ["c", "d"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn a_missed_purged_delete_expires_the_cursor_despite_history_from() {
    let world = &mut new_world();
    upsert(world, "c");
    let mut reader = synced_reader(world, "users");
    delete(world, "c");
    upsert(world, "a");
    purge(world);
    reader.history_from = world.now;
    assert_eq!(reader.read_to_checkpoint(world), ["a"]);
    assert_eq!(reader.expiries, 1);
}

#[test]
fn a_view_that_missed_a_purged_delete_drops_the_object() {
    let world = &mut new_world();
    upsert(world, "c");
    world.catch_up(GATEWAY_A);
    delete(world, "c");
    purge(world);
    world.compact(1.0);
    assert!(synced_reader(world, "users").objects.is_empty());
}

#[test]
fn emptied_objects_do_not_reappear_before_their_tombstones_are_written() {
    let world = &mut new_world();
    upsert(world, "a");
    world.empty("acme", "users");
    world.finish_loading();
    upsert_each(world, &["b", "c"]);
    delete(world, "c");
    world.advance_clock(61);
    world.run_retention_pass(Tombstones::Omitted);
    world.compact(1.0);
    world.take_over();
    world.restart_gateway(GATEWAY_A, Cache::Wiped);
    upsert(world, "d");
    assert_eq!(SimulatedReader::new("acme", "users").read_to_checkpoint(world), ["b", "d"]);
}

#[test]
fn raising_history_after_a_compaction_is_not_reported_as_damage() {
    let world = &mut new_world();
    upsert_each(world, &["a", "b", "a"]);
    world.advance_clock(11);
    world.compact(1.0);
    world.configure("users", r#"{"history":"20s"}"#);
    world.restart_gateway(GATEWAY_A, Cache::Wiped);
    assert_eq!(SimulatedReader::new("acme", "users").read_to_checkpoint(world), ["a", "b"]);
}

#[test]
fn the_horizon_does_not_decrease_when_the_clock_goes_back() {
    let world = &mut new_world();
    upsert_each(world, &["a", "b"]);
    delete(world, "a");
    let mut reader = synced_reader(world, "users");
    world.advance_clock(-30);
    delete(world, "b");
    purge(world);
    purge(world);
    assert!(reader.read_to_checkpoint(world).is_empty());
    assert_eq!(reader.expiries, 1);
}

#[test]
fn an_account_reader_drops_the_old_objects_of_a_recreated_collection() {
    let world = &mut new_world();
    upsert(world, "a");
    let mut reader = synced_reader(world, "_all");
    world.recreate_collection("users");
    upsert(world, "b");
    assert_eq!(reader.read_to_checkpoint(world), ["b"]);
}

#[test]
fn an_account_bootstrap_does_not_expire_because_another_feed_was_emptied() {
    let world = &mut new_world();
    let mut reader = SimulatedReader::new("acme", "_all");
    upsert_each(world, &["a", "b", "c"]);
    world.empty("acme", "teams");
    world.finish_loading();
    assert_eq!(reader.read_to_checkpoint(world), ["a", "b", "c"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn a_slow_bootstrap_does_not_expire_during_repeated_purges() {
    let world = &mut new_world();
    let mut reader = SimulatedReader::new("acme", "users");
    for id in 0..20 {
        upsert(world, &id.to_string());
    }
    for page in 0..80 {
        upsert(world, "churn");
        delete(world, &format!("gone {}", page - 1));
        upsert(world, &format!("gone {page}"));
        world.advance_clock(1);
        world.run_retention_pass(Tombstones::Written);
        if page > 60 {
            reader.read(world, page as usize % 2, 1, ReadMode::Page);
        }
    }
    assert_eq!(reader.read_to_checkpoint(world).len(), 22);
    assert_eq!(reader.expiries, 0);
}
