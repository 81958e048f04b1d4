//! The model of erasure, and scripted tests of it. The reader checks every line against the model.

use std::collections::{BTreeMap, BTreeSet};

use scrollgate_protocol::Cursor;
use serde_json::Value;

use super::{
    Sabotage,
    reader::{ReadMode, SimulatedReader},
    worker::Tombstones,
    world::{ChangeKind, World},
};

/// Which of one tenant's changes have been erased. A change is identified by its value, which an upsert
/// has in its object, and an erasure in its `meta`.
#[derive(Default)]
pub struct ErasureModel {
    /// By collection and id, the value and the sequence of each change since the last erasure.
    readable: BTreeMap<(String, String), Vec<(u64, usize)>>,
    erased_values: BTreeSet<u64>,
    erased_sequences: BTreeSet<(String, usize)>,
    /// By collection and id, where the lane ended before the last erasure. Projected lines have no value
    /// of their own, so only their cursors show whether they are from before it.
    pub erased_to: BTreeMap<(String, String), u64>,
}

impl ErasureModel {
    pub fn record(&mut self, change: (&str, &str, ChangeKind), value: u64, sequence: usize) {
        let (collection, id, kind) = change;
        let readable = self.readable.entry((collection.into(), id.into())).or_default();
        if matches!(kind, ChangeKind::Erase) {
            for (value, sequence) in readable.drain(..) {
                self.erased_values.insert(value);
                self.erased_sequences.insert((collection.into(), sequence));
            }
        }
        readable.push((value, sequence));
    }

    /// Forgets the sequences of a removed collection, because a new one uses them again.
    pub fn remove_collection(&mut self, name: &str) {
        self.readable.retain(|(collection, _), _| collection != name);
        self.erased_sequences.retain(|(collection, _)| collection != name);
    }

    pub fn is_erased(&self, collection: &str, sequence: usize) -> bool {
        self.erased_sequences.contains(&(collection.into(), sequence))
    }

    pub fn assert_not_erased(&self, name: &str, cursor: &str, line: &Value, is_projected: bool) {
        let erased_to =
            self.erased_to.get(&(name.into(), line["object_id"].as_str().unwrap().into()));
        let is_earlier =
            erased_to.is_some_and(|&end| cursor.parse::<Cursor>().unwrap().after <= end);
        let value = line["object"]["v"].as_u64().or(line["meta"]["v"].as_u64());
        let is_erased = value.is_some_and(|value| self.erased_values.contains(&value));
        // A repeated erasure leaves the first one's line in a projection, where it has no `meta`.
        let is_earlier = is_earlier && !(is_projected && line["erase"] == true);
        assert!(!is_earlier && (is_projected || !is_erased), "an erased change was served: {line}");
    }
}

/// Returns a world whose only gateway has two versions of `a`, and a reader that has read neither.
fn reader_before_two_versions() -> (World, SimulatedReader) {
    let mut world = World::new(1, Sabotage::None);
    for id in ["b", "a", "a"] {
        world.write("acme", &[("users", id, ChangeKind::Upsert)]);
    }
    let mut reader = SimulatedReader::new("acme", "users");
    reader.read(&mut world, 0, 1, ReadMode::Stream);
    (world, reader)
}

#[test]
fn a_stream_on_a_lagging_gateway_does_not_continue_with_erased_lines() {
    let (mut world, mut reader) = reader_before_two_versions();
    world.write("acme", &[("users", "a", ChangeKind::Erase)]);
    reader.read(&mut world, 0, 1, ReadMode::Stream);
    assert_eq!(reader.read_to_checkpoint(&mut world), ["b"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn a_view_learns_of_an_erasure_that_compaction_has_removed() {
    let (mut world, mut reader) = reader_before_two_versions();
    world.write("acme", &[("users", "a", ChangeKind::Erase)]);
    // The next writer has to find the erasure in its view.
    world.take_over();
    world.write("acme", &[("users", "a", ChangeKind::Upsert)]);
    world.advance_clock(11);
    world.compact(1.0);
    assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b"]);
    assert_eq!(reader.expiries, 0);
}

#[test]
fn a_view_that_missed_a_purged_erasure_serves_no_earlier_version() {
    let (mut world, mut reader) = reader_before_two_versions();
    world.write("acme", &[("users", "a", ChangeKind::Erase)]);
    world.advance_clock(61);
    world.run_retention_pass(Tombstones::Written);
    world.write("acme", &[("users", "a", ChangeKind::Upsert)]);
    world.advance_clock(11);
    world.compact(1.0);
    assert_eq!(reader.read_to_checkpoint(&mut world), ["a", "b"]);
}
