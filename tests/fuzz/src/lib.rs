//! Fuzz targets for the parsers that scrollgate has of its own.
//!
//! A target is a function that takes any bytes, and panics if the parser breaks one of its rules. Its
//! example inputs are in `seeds/NAME`. There are two ways to run the targets:
//!
//! - This crate's test changes the examples at random, for a fixed number of seeded rounds. It needs no
//!   build of its own, so `tests/run` includes it.
//! - The script `run` uses libFuzzer, which is guided by coverage and therefore finds more.
//!
//! Add an input that has found a bug to the examples. The test then runs it every time.

#[cfg(test)]
mod mutation;
mod targets {
    pub mod canonical;
    pub mod change;
    pub mod cursor;
    pub mod debezium;
    pub mod import;
    pub mod postgres_value;
    pub mod prefer;
    pub mod projection;
    pub mod record;
    pub mod signature;
}

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 10] = [
    ("canonical", targets::canonical::check),
    ("change", targets::change::check),
    ("cursor", targets::cursor::check),
    ("debezium", targets::debezium::check),
    ("import", targets::import::check),
    ("postgres_value", targets::postgres_value::check),
    ("prefer", targets::prefer::check),
    ("projection", targets::projection::check),
    ("record", targets::record::check),
    ("signature", targets::signature::check),
];
