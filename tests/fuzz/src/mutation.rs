//! Runs every target on its examples, and on seeded random changes to them.

use std::{env, fs, panic::catch_unwind, path::Path};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{TARGETS, Target};

const ROUNDS: usize = 5_000;
/// Text that means something to one of the parsers, separated by spaces.
const TOKENS: &str = "\" \\ { } [ ] ( ) , : / * ~ - . 0 1 9 e E \n \t \0 é \u{2028} \\u0000 \\ud800 \
                      null NULL true {} [] \"\" 1e999 e-1 -0 18446744073709551616";

/// Returns the target's examples, in the order of their file names.
fn examples(target: &str) -> Vec<Vec<u8>> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

/// Replaces a short range of `input` with nothing, a random byte, a token or a part of an example.
fn mutate(input: &mut Vec<u8>, examples: &[Vec<u8>], tokens: &[&str], random: &mut StdRng) {
    let start = random.random_range(0..=input.len());
    let end = input.len().min(start + *[0, 1, 1, 2, 8, 32].choose(random).unwrap());
    let replacement = match random.random_range(0..4) {
        0 => Vec::new(),
        1 => vec![random.random::<u8>()],
        2 => tokens.choose(random).unwrap().as_bytes().to_vec(),
        _ => {
            let example = examples.choose(random).unwrap();
            let rest = &example[random.random_range(0..=example.len())..];
            rest[..rest.len().min(random.random_range(1..40))].to_vec()
        }
    };
    input.splice(start..end, replacement);
}

/// Returns the first input on which the target panics.
fn find_failure(target: Target, examples: &[Vec<u8>], seed: u64) -> Option<Vec<u8>> {
    let random = &mut StdRng::seed_from_u64(seed);
    let tokens = Vec::from_iter(TOKENS.split(' '));
    let mutants = (0..ROUNDS).map(|_| {
        let mut input = examples.choose(random).unwrap().clone();
        for _ in 0..*[1, 1, 2, 4].choose(random).unwrap() {
            mutate(&mut input, examples, &tokens, random);
        }
        input
    });
    examples.iter().cloned().chain(mutants).find(|input| catch_unwind(|| target(input)).is_err())
}

#[test]
fn no_fuzz_target_fails_on_its_examples_or_on_changes_to_them() {
    let seed = env::var("FUZZ_SEED").map_or(0, |seed| seed.parse().unwrap());
    for (name, target) in TARGETS {
        if let Some(input) = find_failure(target, &examples(name), seed) {
            panic!("with FUZZ_SEED={seed}, {name} fails on b\"{}\"", input.escape_ascii());
        }
    }
}

#[test]
fn the_fuzzer_finds_a_slice_that_splits_a_character() {
    let first_two_bytes: Target = |input| {
        if let Ok(text) = str::from_utf8(input) {
            std::hint::black_box(&text[..text.len().min(2)]);
        }
    };
    assert!(find_failure(first_two_bytes, &[b"abc".to_vec()], 0).is_some());
}
