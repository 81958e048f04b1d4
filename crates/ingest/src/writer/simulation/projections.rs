//! The simulation's projections: their model, their events, and the tests that use them.
//!
//! Each collection can have a projection named [`NAME`]. It hides an object's `v`, shows its `k` under the
//! name `v`, and keeps only the objects with certain values of `k`.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use scrollgate_log::Topic;
use serde_json::json;

use super::{
    COLLECTIONS, Sabotage, assert_detects,
    client::Delivery,
    model::LiveObjects,
    reader::SimulatedReader,
    run_with, seeds,
    world::{ChangeKind, World},
};
use crate::writer::wait;

pub const NAME: &str = "basic";
/// The values of `k` that a definition keeps. The empty list stands for having no projection.
pub const DEFINITIONS: [&[u64]; 3] = [&[], &[0, 1], &[1, 2]];
const SEEDS: u64 = 40;

/// Returns the `k` of the object whose `v` is `value`.
pub fn k_of(value: u64) -> u64 {
    value % 3
}

/// Returns what a definition leaves of one collection's objects.
pub fn project(objects: &LiveObjects, collection: &str, kept: &[u64]) -> LiveObjects {
    let objects = objects.iter().map(|(key, &value)| (key.clone(), k_of(value)));
    objects.filter(|((name, _), k)| name == collection && kept.contains(k)).collect()
}

/// The settings that decide what a reader with the projection sees.
#[derive(Default)]
pub struct ProjectionModel {
    definitions: BTreeMap<String, &'static [u64]>,
    private: BTreeSet<String>,
}

impl ProjectionModel {
    /// Returns the values of `k` that are visible in the collection. It is hidden if there are none.
    pub fn kept(&self, collection: &str) -> &'static [u64] {
        let definition = self.definitions.get(collection).copied();
        definition.filter(|_| !self.private.contains(collection)).unwrap_or_default()
    }

    pub fn forget(&mut self, collection: &str) {
        self.definitions.remove(collection);
        self.private.remove(collection);
    }
}

impl World {
    /// Defines, redefines or removes a projection. The writer does not learn of that yet.
    pub fn define_projection(&mut self, collection: &str, kept: &'static [u64]) {
        let old = self.model.projections.definitions.insert(collection.into(), kept);
        // Neither a first definition nor a repeated one may expire a cursor.
        self.model.resets += u64::from(old.is_some_and(|old| !old.is_empty() && old != kept));
        let definition =
            json!({ "exclude": ["/v"], "rename": { "/k": "/v" }, "where": { "/k": kept } });
        let definition = (!kept.is_empty()).then_some(definition);
        self.configure(collection, &json!({ "projections": { NAME: definition } }).to_string());
    }

    fn toggle_private(&mut self, collection: &str) {
        let private = &mut self.model.projections.private;
        let is_private = !private.remove(collection) && private.insert(collection.into());
        self.model.resets += 1;
        self.configure(collection, &json!({ "private": is_private }).to_string());
    }

    /// Lets the writer catch up with the control topic, and start the new projections.
    pub fn start_projections(&mut self) {
        self.with_writer(|writer| {
            let control = &writer.services.control;
            wait(writer.tasks, async { Ok(control.catch_up().await?) })?;
            writer.adopt_projections()
        });
    }

    /// Runs one step of a fill, which reads up to `max_records`. Returns `false` if no projection is
    /// being filled.
    pub fn fill_step(&mut self, max_records: usize) -> bool {
        if self.last_commit().projections.iter().all(|entry| entry.fill.is_none()) {
            return false;
        }
        if self.sabotage == Sabotage::NoFill {
            self.with_writer(|writer| {
                writer.last_commit.projections.iter_mut().for_each(|entry| entry.fill = None);
                let (transaction, ()) = writer.build_transaction(|_| Ok(()))?;
                writer.commit(transaction)
            });
            return true;
        }
        let client = self.workers[self.owner].node().process.client.clone();
        let usual = client.set_delivery(Delivery::Random(max_records));
        self.with_writer(|writer| writer.advance_fill());
        client.set_delivery(usual);
        true
    }

    pub fn finish_fills(&mut self) {
        self.start_projections();
        assert!((0..1_000).any(|_| !self.fill_step(8)), "a fill does not end");
    }

    /// Returns whether the writer has yet to start or to fill the collection's projection.
    pub fn is_filling(&self, collection: &str) -> bool {
        self.collections[collection].projections.get(NAME).is_some_and(|projection| {
            let mut entries = self.last_commit().projections.into_iter();
            !entries.any(|entry| entry.token == projection.token && entry.fill.is_none())
        })
    }

    /// Sometimes applies one of the events that concern projections.
    pub fn random_projection_event(&mut self, random: &mut StdRng) {
        let collection = *COLLECTIONS.choose(random).unwrap();
        // The width of each range is the event's probability, in per cent.
        match random.random_range(0..100) {
            0..3 => self.define_projection(collection, DEFINITIONS[random.random_range(1..3)]),
            3 if random.random_bool(0.5) => self.define_projection(collection, &[]),
            3 => self.toggle_private(collection),
            4..14 => self.start_projections(),
            14..50 => _ = self.fill_step(random.random_range(1..12)),
            _ => {}
        }
    }

    /// Makes every collection readable with the projection, and changes no definition that exists.
    pub fn publish_all_projections(&mut self) {
        for collection in COLLECTIONS {
            if self.model.projections.private.contains(collection) {
                self.toggle_private(collection);
            }
            if self.model.projections.kept(collection).is_empty() {
                self.define_projection(collection, DEFINITIONS[1]);
            }
        }
        self.finish_fills();
    }
}

#[test]
fn every_reader_of_a_projection_ends_equal_to_the_model() {
    seeds(SEEDS).for_each(|seed| run_with(seed, Sabotage::None, true));
}

#[test]
fn simulation_fails_when_a_fill_skips_records() {
    assert_detects(Sabotage::NoFill, "a checkpoint");
}

/// Returns a world in which acme has the `users` named `a`, `b` and `c`, whose `k` are 0, 1 and 2.
fn world_with_users() -> World {
    let mut world = World::new(2, Sabotage::None);
    world.write("acme", &["a", "b", "c"].map(|id| ("users", id, ChangeKind::Upsert)));
    world
}

#[test]
fn a_fill_survives_writes_a_compaction_and_a_takeover() {
    let world = &mut world_with_users();
    world.define_projection("users", DEFINITIONS[1]);
    // The writer still lags, so only the fill can project this change.
    world.write("acme", &[("users", "d", ChangeKind::Upsert)]);
    world.start_projections();
    world.fill_step(1);
    world.write("acme", &[("users", "b", ChangeKind::Delete)]);
    world.advance_clock(11);
    world.compact(1.0);
    world.take_over();
    assert!(world.is_filling("users"));
    world.finish_fills();
    assert_eq!(SimulatedReader::projected("acme", "users").read_to_checkpoint(world), ["a", "d"]);
}

#[test]
fn an_account_cursor_survives_a_new_projection_but_not_a_new_definition() {
    let world = &mut world_with_users();
    let mut reader = SimulatedReader::projected("acme", "_all");
    assert!(reader.read_to_checkpoint(world).is_empty());
    for (definition, ids, expiries) in [(1, ["a", "b"], 0), (1, ["a", "b"], 0), (2, ["b", "c"], 1)]
    {
        world.define_projection("users", DEFINITIONS[definition]);
        world.finish_fills();
        assert_eq!(reader.read_to_checkpoint(world), ids);
        assert_eq!(reader.expiries, expiries);
    }
}

#[test]
fn a_projection_that_missed_changes_is_emptied_and_filled_again() {
    let world = &mut world_with_users();
    world.define_projection("users", DEFINITIONS[1]);
    world.finish_fills();
    world.delete_topic(&Topic::Positions);
    world.write("acme", &[("users", "a", ChangeKind::Delete)]);
    world.finish_fills();
    assert_eq!(SimulatedReader::projected("acme", "users").read_to_checkpoint(world), ["b"]);
}
