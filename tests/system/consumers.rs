//! The example in `docs/consumers.md`. The test that runs it is in `account.rs`.

use std::fs;

use scrollgate_harness::{assert_mentions, repository};

#[test]
fn the_docs_contain_the_exact_loader_that_is_tested() {
    let read = |path: &str| fs::read_to_string(repository().join("docs").join(path)).unwrap();
    assert_mentions(&read("consumers.md"), &read("consumers/load.py"));
}
