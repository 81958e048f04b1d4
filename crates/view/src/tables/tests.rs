//! Tests of the search by time, on a feed whose records are applied directly.

use scrollgate_log::format::{FeedEvent, FeedRecord, RecordMetadata};
use scrollgate_store::Store;

use super::*;

fn delete_at(lane_sequence: u64, time: u64) -> FeedRecord {
    FeedRecord {
        tenant: "acme".parse().unwrap(),
        incarnation: 1,
        metadata: RecordMetadata {
            generation: 1,
            number: 1,
            lane_sequence,
            sequence: 1,
            time: Timestamp(time),
            tally: Tally::default(),
        },
        event: FeedEvent::Change {
            id: lane_sequence.to_string().parse().unwrap(),
            state: ObjectState { content: None, version: None, revision: 0, erasure: None },
            traceparent: None,
            line: "{}".into(),
        },
    }
}

#[test]
fn the_first_line_since_a_time_is_found_even_if_the_times_go_back() {
    let times = [10, 10, 20, 50, 15, 16, 17, 18, 19, 30, 60, 60, 5, 70, 1];
    // The sequences are far apart, as they are after a gap.
    let lines = Vec::from_iter((1..).map(|index: u64| index.pow(10)).zip(times));
    let directory = tempfile::tempdir().unwrap();
    let test = |txn: &mut store::Transaction| -> store::Result<()> {
        let mut feed = FeedState { number: 1, ..FeedState::default() };
        for transaction in lines.chunks(2) {
            let records = Vec::from_iter(transaction.iter().map(|&(at, time)| delete_at(at, time)));
            feed.apply(txn, &Vec::from_iter(&records), true, "log", &mut 0)?;
        }
        for since in 0..80 {
            let expected = lines.iter().find(|(_, time)| *time >= since).map(|(at, _)| *at);
            let found = Snapshot::new(txn.rows(), 1).first_line_since(&feed, Timestamp(since))?;
            assert_eq!(found, expected, "since {since}");
        }
        Ok(())
    };
    Store::cache(directory.path(), "").unwrap().write(test).unwrap();
}
