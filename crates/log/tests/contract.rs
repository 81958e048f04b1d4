//! The behaviour that every implementation of the log must have. Each test runs on both the
//! embedded log and Kafka.

mod common;

use std::{sync::Arc, time::Duration};

use common::{TestLog, read_to_end, record, users};
use scrollgate_log::{Error, FreshnessTracker, Log, ReadBarrier, Topic, TransactionalProducer};
use scrollgate_runtime::Classify;
use tokio::task::block_in_place;

/// Defines the tests `embedded::NAME` and `kafka::NAME` for each listed function.
macro_rules! on_both_logs {
    ($($test:ident),* $(,)?) => {
        mod embedded {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test(&super::TestLog::embedded().await).await;
            }
        )*}

        mod kafka {$(
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs Kafka; use tests/run"]
            async fn $test() {
                super::$test(&super::TestLog::kafka().await).await;
            }
        )*}
    };
}

on_both_logs!(
    records_are_read_in_order_from_any_offset,
    a_commit_spans_topics_and_stays_in_its_lane,
    a_commit_keeps_each_partitions_order_and_reports_each_offset,
    lingering_appends_return_their_own_offsets,
    taking_over_fences_the_previous_writer,
    a_write_below_the_expected_offset_is_never_committed,
    trimming_puts_older_offsets_out_of_range,
    the_largest_record_fits,
    a_newer_format_stops_the_reader,
    freshness_waits_for_what_was_acknowledged,
    a_single_worker_is_assigned_every_lane,
);

fn take_over(log: &Arc<dyn Log>, lane: u32) -> Box<dyn TransactionalProducer> {
    block_in_place(|| log.take_over_lane(lane)).unwrap()
}

fn commit(writer: &mut dyn TransactionalProducer, values: &[(Topic, &str)]) -> Result<u64, Error> {
    let records = values.iter().map(|(topic, value)| (topic.clone(), record(value)));
    block_in_place(|| writer.commit(records.collect()))
}

async fn records_are_read_in_order_from_any_offset(TestLog { log, .. }: &TestLog) {
    let inbox = Topic::Inbox.partition(1);
    log.append(&inbox, record("a")).await.unwrap();
    let second = log.append(&inbox, record("b")).await.unwrap();
    assert!(log.probe(&inbox).await.unwrap() > second);
    log.append(&inbox, record("c")).await.unwrap();
    assert_eq!(read_to_end(log, &inbox, 0).await, ["a", "b", "c"].map(record));
    assert_eq!(read_to_end(log, &inbox, second).await, ["b", "c"].map(record));
}

async fn a_commit_spans_topics_and_stays_in_its_lane(TestLog { log, .. }: &TestLog) {
    let values = [(users(), "a"), (users(), "b"), (Topic::Positions, "c")];
    let last = commit(&mut *take_over(log, 1), &values).unwrap();
    assert_eq!(read_to_end(log, &users().partition(1), 0).await, ["a", "b"].map(record));
    assert_eq!(read_to_end(log, &Topic::Positions.partition(1), last).await, [record("c")]);
    assert_eq!(read_to_end(log, &users().partition(0), 0).await, []);
}

async fn a_commit_keeps_each_partitions_order_and_reports_each_offset(
    TestLog { log, .. }: &TestLog,
) {
    let [feed, inbox] = [users().partition(0), Topic::Inbox.partition(1)];
    let values = [(&feed, "a"), (&feed, "b"), (&inbox, "c"), (&feed, "d"), (&inbox, "e")];
    let records = values.map(|(partition, value)| (partition.clone(), record(value)));
    let offsets = block_in_place(|| log.take_over_lane(0)?.commit_to_partitions(records.into()));
    assert_eq!(offsets.unwrap(), [0, 1, 0, 2, 1]);
    assert_eq!(read_to_end(log, &feed, 0).await, ["a", "b", "d"].map(record));
    assert_eq!(read_to_end(log, &inbox, 0).await, ["c", "e"].map(record));
}

async fn lingering_appends_return_their_own_offsets(TestLog { log, .. }: &TestLog) {
    let inbox = Topic::Inbox.partition(0);
    let records = Vec::from_iter((0..20).map(|number| record(&number.to_string())));
    let appends = records.iter().map(|record| log.append_lingering(&inbox, record.clone()));
    let offsets = futures_util::future::try_join_all(appends).await.unwrap();
    let stored = read_to_end(log, &inbox, 0).await;
    assert_eq!(Vec::from_iter(offsets.iter().map(|&at| stored[at as usize].clone())), records);
}

async fn taking_over_fences_the_previous_writer(TestLog { log, .. }: &TestLog) {
    let mut old = take_over(log, 0);
    commit(&mut *old, &[(users(), "before")]).unwrap();
    let mut new = take_over(log, 0);
    assert!(commit(&mut *old, &[(users(), "fenced")]).unwrap_err().is_transient());
    commit(&mut *new, &[(users(), "after")]).unwrap();
    assert_eq!(read_to_end(log, &users().partition(0), 0).await, ["before", "after"].map(record));
}

async fn a_write_below_the_expected_offset_is_never_committed(TestLog { log, .. }: &TestLog) {
    let mut writer = take_over(log, 0);
    writer.set_min_offset(users(), 50);
    assert!(matches!(commit(&mut *writer, &[(users(), "lost")]), Err(Error::Truncated(_))));
    commit(&mut *take_over(log, 0), &[(users(), "kept")]).unwrap();
    assert_eq!(read_to_end(log, &users().partition(0), 0).await, [record("kept")]);
}

async fn trimming_puts_older_offsets_out_of_range(TestLog { log, .. }: &TestLog) {
    let inbox = Topic::Inbox.partition(0);
    let mut offsets = Vec::new();
    for value in ["a", "b", "c"] {
        offsets.push(log.append(&inbox, record(value)).await.unwrap());
    }
    log.trim_inbox(0, offsets[2]).await.unwrap();
    assert_eq!(read_to_end(log, &inbox, 0).await, [record("c")]);

    for offset in [offsets[1], offsets[2] + 50] {
        let mut reader = log.reader().unwrap();
        reader.assign(&inbox, offset).unwrap();
        let mut polls = (0..300).map(|_| reader.poll(Duration::from_millis(100), 1000).unwrap());
        let polled = block_in_place(|| polls.find(|polled| !polled.out_of_range.is_empty()));
        assert_eq!(polled.unwrap().out_of_range, std::slice::from_ref(&inbox));
    }
}

async fn the_largest_record_fits(TestLog { log, .. }: &TestLog) {
    // 7 MiB, which is close to the limit of 8 MiB for a whole record.
    let value = "x".repeat(7 << 20);
    commit(&mut *take_over(log, 0), &[(users(), &value)]).unwrap();
    assert!(read_to_end(log, &users().partition(0), 0).await == [record(&value)]);
}

async fn a_newer_format_stops_the_reader(TestLog { log, .. }: &TestLog) {
    let control = Topic::Control.partition(0);
    let newer = scrollgate_log::Record {
        header: vec![scrollgate_log::format::VERSION + 1].into(),
        ..record("a")
    };
    log.append(&control, newer).await.unwrap();
    let mut reader = log.reader().unwrap();
    reader.assign(&control, 0).unwrap();
    let mut polls = (0..300).map(|_| reader.poll(Duration::from_millis(100), 1000));
    assert!(matches!(block_in_place(|| polls.find_map(Result::err)), Some(Error::NewerFormat(_))));
}

async fn freshness_waits_for_what_was_acknowledged(TestLog { log, .. }: &TestLog) {
    let positions = Topic::Positions.partition(0);
    let written = log.append(&positions, record("a")).await.unwrap();
    let freshness = FreshnessTracker::new(Arc::clone(log), positions);
    freshness.advance(written);
    let mut caught_up = std::pin::pin!(freshness.catch_up(ReadBarrier::Watermark));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut caught_up).await.is_err());
    freshness.advance(written + 1);
    caught_up.await.unwrap();
}

async fn a_single_worker_is_assigned_every_lane(TestLog { log, tasks, .. }: &TestLog) {
    let mut assignment = log.join_group(scrollgate_log::ConsumerGroup::Writers, tasks).unwrap();
    let all_assigned = assignment.wait_for(|lanes| *lanes == Some([0, 1].into()));
    tokio::time::timeout(Duration::from_secs(60), all_assigned).await.unwrap().unwrap();
}
