//! Histories on which simpler rules fail. The reader's own checks hold throughout.

use super::{
    reader::{Reader, Sabotage},
    world::World,
};

const A: usize = 0;
const B: usize = 1;

fn world() -> World {
    World::new(2, Sabotage::None)
}

fn upsert(world: &mut World, id: &str) {
    world.write("acme", &[("users", id, true)]);
}

fn delete(world: &mut World, id: &str) {
    world.write("acme", &[("users", id, false)]);
}

fn purge(world: &mut World) {
    world.pass(61);
    world.sweep(true);
}

fn synced(world: &mut World, feed: &'static str) -> Reader {
    let mut reader = Reader::new("acme", feed);
    reader.finish(world);
    reader
}

#[test]
fn a_gateway_below_the_floor_does_not_show_what_the_floor_would_excuse() {
    let (world, mut reader) = (&mut world(), Reader::new("acme", "users"));
    ["c", "a", "d"].iter().for_each(|id| upsert(world, id));
    world.catch_up(B);
    delete(world, "a");
    world.pass(11);
    reader.read(world, A, 1, false);
    reader.read(world, B, 1, false);
    purge(world);
    assert_eq!(reader.finish(world), ["c", "d"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn history_from_excuses_no_purged_delete() {
    let world = &mut world();
    upsert(world, "c");
    let mut reader = synced(world, "users");
    delete(world, "c");
    upsert(world, "a");
    purge(world);
    reader.history_from = world.now;
    assert_eq!(reader.finish(world), ["a"]);
    assert_eq!(reader.expiries, 1);
}

#[test]
fn a_view_that_missed_a_purged_delete_drops_the_object() {
    let world = &mut world();
    upsert(world, "c");
    world.catch_up(A);
    delete(world, "c");
    purge(world);
    world.compact(1.0);
    assert!(synced(world, "users").rows.is_empty());
}

#[test]
fn emptied_objects_stay_gone_although_their_tombstones_are_unfinished() {
    let world = &mut world();
    upsert(world, "a");
    world.empty("acme", "users");
    world.finish_loading();
    ["b", "c"].iter().for_each(|id| upsert(world, id));
    delete(world, "c");
    world.pass(61);
    world.sweep(false);
    world.compact(1.0);
    world.take_over();
    world.rebuild(A);
    upsert(world, "d");
    assert_eq!(Reader::new("acme", "users").finish(world), ["b", "d"]);
}

#[test]
fn raising_history_after_a_compaction_is_no_damage() {
    let world = &mut world();
    ["a", "b", "a"].iter().for_each(|id| upsert(world, id));
    world.pass(11);
    world.compact(1.0);
    world.configure("users", r#"{"history":"20s"}"#);
    world.rebuild(A);
    assert_eq!(Reader::new("acme", "users").finish(world), ["a", "b"]);
}

#[test]
fn the_horizon_does_not_fall_when_the_clock_steps_back() {
    let world = &mut world();
    ["a", "b"].iter().for_each(|id| upsert(world, id));
    delete(world, "a");
    let mut reader = synced(world, "users");
    world.pass(-30);
    delete(world, "b");
    purge(world);
    purge(world);
    assert!(reader.finish(world).is_empty());
    assert_eq!(reader.expiries, 1);
}

#[test]
fn an_account_loses_no_delete_with_a_collection_that_is_made_again() {
    let world = &mut world();
    upsert(world, "a");
    let mut reader = synced(world, "_all");
    world.remake("users");
    upsert(world, "b");
    assert_eq!(reader.finish(world), ["b"]);
}

#[test]
fn an_accounts_bootstrap_passes_another_collections_reset() {
    let (world, mut reader) = (&mut world(), Reader::new("acme", "_all"));
    ["a", "b", "c"].iter().for_each(|id| upsert(world, id));
    world.empty("acme", "teams");
    world.finish_loading();
    assert_eq!(reader.finish(world), ["a", "b", "c"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn a_slow_bootstrap_outlasts_many_purges() {
    let (world, mut reader) = (&mut world(), Reader::new("acme", "users"));
    (0..20).for_each(|id| upsert(world, &id.to_string()));
    for page in 0..80 {
        upsert(world, "churn");
        delete(world, &format!("gone {}", page - 1));
        upsert(world, &format!("gone {page}"));
        world.pass(1);
        world.sweep(true);
        if page > 60 {
            reader.read(world, page as usize % 2, 1, false);
        }
    }
    assert_eq!(reader.finish(world).len(), 22);
    assert_eq!(reader.expiries, 0);
}
