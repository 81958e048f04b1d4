//! Tests of the assembler, which supply records and watermark polls by hand.

use scrollgate_log::format::{FeedEvent, Horizon, RecordMetadata};
use scrollgate_protocol::{Tally, Timestamp};

use super::*;

const GENERATION: u64 = 7;

/// An assembler that follows the collections `orders` and `users`.
struct TestLane {
    assembler: TransactionAssembler,
    /// The offset of the next commit record.
    commits_read_to: Offset,
}

impl TestLane {
    /// Creates an empty lane that is settled.
    fn settled() -> Self {
        let mut lane = Self {
            assembler: TransactionAssembler::new(BTreeMap::new(), BTreeMap::new()),
            commits_read_to: 0,
        };
        for name in ["orders", "users"] {
            lane.assembler.follow(&name.parse().unwrap());
        }
        lane.assembler.take_rewinds();
        lane.poll_watermarks();
        assert!(lane.status().settled);
        lane
    }

    /// Delivers the record with this `number` in the collection's partition.
    fn receive_record(&mut self, collection: &str, number: u64, lane_sequence: u64) {
        let record = FeedRecord {
            tenant: "acme".parse().unwrap(),
            incarnation: 1,
            metadata: RecordMetadata {
                generation: GENERATION,
                number,
                lane_sequence,
                sequence: 1,
                time: Timestamp(0),
                tally: Tally::default(),
            },
            event: FeedEvent::Horizon(Horizon::default()),
            imported_position: None,
        };
        self.assembler.receive_feed_record(
            &collection.parse().unwrap(),
            BufferedRecord { offset: number, record },
        );
    }

    /// Delivers a commit record that covers the lane sequences up to `sequence`. `last_records` has
    /// the number of the last record in each collection's partition.
    fn receive_commit(&mut self, sequence: u64, last_records: &[(&str, u64)]) {
        let last_records = last_records.iter().map(|&(name, number)| {
            (name.parse().unwrap(), PartitionSequence { generation: GENERATION, number })
        });
        let commit = CommitRecord {
            sequence,
            last_records: last_records.collect(),
            ..CommitRecord::default()
        };
        self.assembler.receive_commit(self.commits_read_to, commit);
        self.commits_read_to += 1;
    }

    /// Returns the collections of a poll that has room for one, and begins with `orders`.
    fn polled_collections(&self) -> Vec<&str> {
        self.assembler.collections_to_poll(0, 1).into_iter().map(|name| &**name).collect()
    }

    /// Simulates a watermark poll which finds that every partition has been read to its end.
    fn poll_watermarks(&mut self) {
        self.assembler.assemble(self.commits_read_to);
        let highest_lane_sequence = self.assembler.highest_lane_sequence();
        let progress = ReadProgress {
            time: Instant::now(),
            commits_read_to: self.commits_read_to,
            highest_lane_sequence,
        };
        self.assembler.target_reached(progress, self.commits_read_to);
        self.assembler.assemble(self.commits_read_to);
    }

    /// Returns the lane sequences of the records that were released since the last call.
    fn released(&mut self) -> BTreeSet<u64> {
        self.assembler.assemble(self.commits_read_to);
        let records =
            self.assembler.take_update().apply.into_iter().flat_map(|(_, records)| records);
        records.map(|buffered| buffered.record.metadata.lane_sequence).collect()
    }

    fn status(&self) -> LaneStatus {
        self.assembler.status(|_| 0)
    }
}

#[test]
fn a_transaction_is_released_whole_in_any_order_of_arrival() {
    let arrivals: [fn(&mut TestLane); 3] = [
        |lane| lane.receive_record("users", 1, 1),
        |lane| lane.receive_record("orders", 1, 2),
        |lane| lane.receive_commit(2, &[("users", 1), ("orders", 1)]),
    ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut lane = TestLane::settled();
        let releases = order.map(|index| {
            arrivals[index](&mut lane);
            lane.released()
        });
        assert_eq!(releases, [[].into(), [].into(), [1, 2].into()], "{order:?}");
        assert_eq!((lane.status().settled, lane.status().applied_to), (true, 1));
    }
}

#[test]
fn records_of_the_next_transaction_stay_buffered() {
    let mut lane = TestLane::settled();
    lane.receive_record("users", 1, 1);
    lane.receive_record("users", 2, 2);
    lane.receive_commit(1, &[("users", 1)]);
    lane.receive_commit(3, &[("users", 2), ("orders", 1)]);
    assert_eq!(lane.released(), [1].into());
    assert_eq!(lane.status().applied_to, 1);
}

#[test]
fn after_compaction_the_lane_is_unsettled_until_it_is_read_to_its_end() {
    let mut lane = TestLane::settled();
    lane.receive_record("users", 2, 2);
    lane.receive_commit(2, &[("users", 2)]);
    assert_eq!(lane.released(), [2].into());
    assert!(!lane.status().settled);
    lane.poll_watermarks();
    assert!(lane.status().settled);
}

#[test]
fn after_a_forced_release_the_lane_is_unsettled_until_a_commit_record_covers_it() {
    let mut lane = TestLane::settled();
    lane.receive_record("users", 1, 1);
    lane.receive_record("users", 2, 2);
    lane.receive_commit(1, &[("users", 1)]);
    lane.assembler.force_release();
    lane.poll_watermarks();
    assert!(!lane.status().settled);
    lane.receive_commit(2, &[("users", 2)]);
    lane.poll_watermarks();
    assert!(lane.status().settled);
}

#[test]
fn a_partition_is_truncated_only_after_a_reread() {
    let mut lane = TestLane::settled();
    let users = "users".parse::<CollectionName>().unwrap();
    lane.receive_record("users", 1, 1);
    lane.receive_commit(2, &[("users", 2)]);
    lane.poll_watermarks();
    assert_eq!(lane.assembler.take_rewinds(), [Topic::Feed(users.clone())].into());
    assert!(!lane.status().settled && lane.status().truncated.is_empty());

    lane.receive_record("users", 1, 1);
    lane.poll_watermarks();
    lane.poll_watermarks();
    assert!(lane.status().settled);
    assert!(lane.status().truncated.keys().eq([&users]));
}

#[test]
fn a_partial_poll_includes_every_partition_that_could_be_taken_for_lost() {
    let mut lane = TestLane::settled();
    assert_eq!(lane.polled_collections(), ["orders"]);
    lane.receive_commit(1, &[("users", 1)]);
    assert_eq!(lane.polled_collections(), ["orders", "users"]);
    lane.receive_record("users", 1, 1);
    assert_eq!(lane.polled_collections(), ["orders"]);
    lane.assembler.unsettle();
    assert_eq!(lane.polled_collections(), ["orders", "users"]);
}
