//! Tests for the encoding, parsing and ordering of cursors.

use proptest::{prelude::*, test_runner::RngSeed};
use scrollgate_protocol::{Cursor, Epoch, Feed, FeedTag, MalformedCursor};

fn cursor(after: u64, floor: u64) -> Cursor {
    let feed = Feed { tenant: "acme".parse().unwrap(), collection: "customers".parse().unwrap() };
    Cursor { feed: FeedTag::of(&feed), epoch: Epoch::of("cluster", 1, 7), after, floor }
}

/// Readers store cursors, so this encoding must never change. The expected values were computed
/// independently, in Python.
#[test]
fn format_1_encoding_is_stable() {
    assert_eq!(Cursor::start(cursor(0, 0).feed).to_string(), "1FL2D6A3VK0000000000000000000");
    assert_eq!(cursor(41, 0).to_string(), "1FL2D6A3VK45JBCIF500000000019");
    assert_eq!(cursor(41, 1024).to_string(), "1FL2D6A3VK45JBCIF50000000001900000000100");
}

#[test]
fn text_that_was_never_issued_is_malformed() {
    let good = cursor(41, 0).to_string();
    let start = Cursor::start(cursor(0, 0).feed).to_string();
    for bad in [
        String::new(),
        good[..good.len() - 1].into(),
        format!("{good}0"),
        format!("{good}00000000001"),
        format!("{}é", &good[..good.len() - 1]),
        format!("{}1", &start[..start.len() - 1]),
        good.to_lowercase(),
        good.replacen('1', "2", 1),
    ] {
        assert_eq!(bad.parse::<Cursor>(), Err(MalformedCursor), "{bad}");
    }
}

#[test]
fn a_cursor_is_valid_only_up_to_the_head_of_its_own_epoch() {
    let head = cursor(10, 0);
    assert!(cursor(10, 0).is_within(&head));
    assert!(Cursor::start(head.feed).is_within(&head));
    assert!(!cursor(11, 0).is_within(&head));
    assert!(!cursor(3, 11).is_within(&head));
    for epoch in [Epoch::of("other", 1, 7), Epoch::of("cluster", 2, 7), Epoch::of("cluster", 1, 8)]
    {
        assert!(!Cursor { epoch, ..cursor(3, 0) }.is_within(&head));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_cursor_is_written_as_it_was_parsed(text in "1F[0-9A-V]{8}[1-9A-V][0-9A-V]{18}") {
        prop_assert_eq!(text.parse::<Cursor>().unwrap().to_string(), text);
    }

    #[test]
    fn byte_order_is_feed_order(after in 0..1u64 << 54, step in 1..100u64, floor in 0..1u64 << 54) {
        let (earlier, later) = (cursor(after, floor).to_string(), cursor(after + step, floor).to_string());
        prop_assert!(Cursor::start(cursor(0, 0).feed).to_string() < earlier && earlier < later);
        prop_assert_eq!(earlier.parse(), Ok(cursor(after, if floor > after { floor } else { 0 })));
    }
}
