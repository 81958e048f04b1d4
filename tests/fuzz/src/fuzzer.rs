//! Runs the target that `FUZZ_TARGET` names under libFuzzer.
#![no_main]

use std::{env, sync::LazyLock};

use scrollgate_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.into_iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET must name a directory in tests/fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| (*TARGET)(input));
