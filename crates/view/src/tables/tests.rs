//! Tests of the search by time and of bootstraps, on a feed whose records are applied directly.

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
        imported_position: None,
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

/// Stores a line for each of `ids`, at the lane sequences 3, 6, 9 and so on, and checks what a read from
/// each of `starts` sends below `floor`. Returns the most lines that one of the reads has examined.
fn check_bootstraps(ids: &[u64], floor: u64, starts: &[u64]) -> usize {
    let lines = Vec::from_iter((1..).map(|index: u64| 3 * index).zip(ids));
    let latest: BTreeMap<_, _> = lines.iter().map(|&(at, id)| (id, at)).collect();
    let directory = tempfile::tempdir().unwrap();
    let test = |txn: &mut store::Transaction| -> store::Result<usize> {
        let mut feed = FeedState { number: 1, ..FeedState::default() };
        for transaction in lines.chunks(70) {
            let records = Vec::from_iter(transaction.iter().map(|&(at, number)| {
                let mut record = delete_at(at, 1);
                if let FeedEvent::Change { id, .. } = &mut record.event {
                    *id = number.to_string().parse().unwrap();
                }
                record
            }));
            feed.apply(txn, &Vec::from_iter(&records), true, "log", &mut 0)?;
        }
        let filter = SupersededFilter { floor, deleted_floor: 0, history_from: Timestamp(0) };
        let mut most_examined = 0;
        for &after in starts {
            let examined = Snapshot::new(txn.rows(), 1).lines(&feed, after, filter)?;
            let examined = examined.collect::<store::Result<Vec<_>>>()?;
            let sent = examined.iter().filter_map(|(at, text)| text.map(|_| *at));
            let is_due = |&&(at, id): &&(u64, &u64)| at > after && (at > floor || latest[id] == at);
            itertools::assert_equal(sent, lines.iter().filter(is_due).map(|(at, _)| *at));
            most_examined = most_examined.max(examined.len());
        }
        Ok(most_examined)
    };
    Store::cache(directory.path(), "").unwrap().write(test).unwrap()
}

#[test]
fn a_bootstrap_of_one_object_examines_as_many_lines_however_often_it_was_updated() {
    let examined = |updates: u64| check_bootstraps(&vec![7; updates as usize], 3 * updates, &[0]);
    assert_eq!(examined(5_000), examined(50));
}

#[test]
fn a_bootstrap_that_jumps_sends_the_latest_lines_up_to_its_floor_and_all_later_ones() {
    // Ids that are written once stand at growing distances among those that are updated all the time.
    let id_at = |index: u64| if index.isqrt().pow(2) == index { 10 + index } else { index % 3 };
    let ids = Vec::from_iter((0..2_000).map(id_at));
    for floor in [0, 100, 3_074, 3_075, 3_076, 3_200, 5_997, 6_000] {
        check_bootstraps(&ids, floor, &[0, 1, 2_883, 3_074, 3_075, 5_990]);
    }
    assert!(check_bootstraps(&ids, 6_000, &[0]) < ids.len() / 2);
}
