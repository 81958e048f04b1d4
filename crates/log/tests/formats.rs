//! Snapshots of the stored form of every record. If a snapshot changes, the records that users have
//! already stored may no longer be readable.

use std::fmt::Debug;

use data_encoding::HEXLOWER;
use scrollgate_log::{Record, format::*};
use scrollgate_protocol::{
    Digest, Epoch, Tally, Timestamp, Version,
    body::{self, Defaults},
};

const TIME: Timestamp = Timestamp(1_772_357_400_120);

/// Checks that `record` decodes to `value`, and formats the record for a snapshot. Printable parts
/// are shown as text, and the others as hex.
fn round_trip<T: PartialEq + Debug>(
    value: &T,
    record: Record,
    decode: fn(&Record) -> Result<T, MalformedRecord>,
) -> String {
    assert_eq!(&decode(&record).unwrap(), value);
    let display = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) if !text.contains(char::is_control) => text.to_owned(),
        _ => HEXLOWER.encode(bytes),
    };
    let Record { key, value, header } = record;
    let [key, header, value] =
        [key, header, value.unwrap_or_default()].map(|bytes| display(&bytes));
    format!("key: {key}\nheader: {header}\nvalue: {value}")
}

#[test]
fn inbox_batch() {
    let changes = br#"
        {"tenant":"acme","collection":"users","version":7,"meta":{"a":1},"object":{"id":"u1"}}
        {"tenant":"acme","collection":"users","version":"2026-03-01T09:30:00Z","revision":2,
         "operation":"delete","object_id":"u2"}"#;
    let changes = body::read(changes, &Defaults::default(), |_| Some("id")).unwrap();
    let batch = Batch {
        id: BatchId(9),
        mode: WriteMode::Repair { since: Some((Epoch::of("log", 1, 2), 3)) },
        wants_receipt: true,
        traceparent: Some("00-ab".into()),
        changes: changes
            .into_iter()
            .map(|change| QueuedChange { incarnation: 1, change, erase: false })
            .collect(),
    };
    insta::assert_snapshot!(round_trip(
        &InboxRecord::Batch(batch.clone()),
        batch.to_record(),
        InboxRecord::from_record
    ));
}

#[test]
fn inbox_commands() {
    let users = || "users".parse().unwrap();
    let all = [
        CommandAction::Empty(users(), 2),
        CommandAction::SetLoading(users(), 2, true),
        CommandAction::Erase,
    ]
    .map(|action| {
        let command = Command { id: BatchId(9), tenant: "acme".parse().unwrap(), action };
        round_trip(
            &InboxRecord::Command(command.clone()),
            command.to_record(),
            InboxRecord::from_record,
        )
    });
    insta::assert_snapshot!(all.join("\n\n"));
}

#[test]
fn feed_record() {
    let tally = Tally { count: 5, checksum: Digest(6) };
    let metadata = RecordMetadata {
        generation: 1,
        number: 2,
        lane_sequence: 3,
        sequence: 4,
        time: TIME,
        tally,
    };
    let state = ObjectState {
        content: Some(ContentHashes { digest: Digest(7), fingerprint: Digest(8) }),
        version: Some(Version::Integer(9)),
        revision: 10,
        erasure: None,
    };
    let id = || "u\"1".parse().unwrap();
    let line = r#"{"operation":"upsert","object":{}}"#.into();
    let events = [
        FeedEvent::Change { id: id(), state, traceparent: None, line },
        FeedEvent::Horizon(Horizon { emptied_at: 1, purged_to: 2, loading: true }),
        FeedEvent::Tombstone { id: id() },
    ];
    let all = events.map(|event| {
        let tenant = "acme".parse().unwrap();
        let record =
            FeedRecord { tenant, incarnation: 1, metadata, event, imported_position: None };
        round_trip(&record, record.clone().into_record(), FeedRecord::from_record)
    });
    insta::assert_snapshot!(all.join("\n\n"));
}

/// The test is named after the positions topic, which holds commit records.
#[test]
fn position() {
    let last_record = PartitionSequence { generation: 5, number: 6 };
    let commit = CommitRecord {
        generation: 1,
        sequence: 2,
        time: TIME,
        inbox: Some(InboxPosition::of(3, &json_record("key", &0))),
        last_records: [("users".parse().unwrap(), last_record)].into(),
        lost_at: [("plans".parse().unwrap(), 1)].into(),
        ..CommitRecord::default()
    };
    insta::assert_snapshot!(round_trip(&commit, commit.to_record(), CommitRecord::from_record));
}

#[test]
fn position_with_projections() {
    use scrollgate_log::format::{Coverage, FillProgress};
    let fill = Some(FillProgress { done_to: 3, offset: 4, ends_at: 5 });
    let collection = "users".parse().unwrap();
    let projections = vec![Coverage { collection, incarnation: 0x8001_0001, token: 7, fill }];
    let commit = CommitRecord { lanes: Some(4), projections, ..CommitRecord::default() };
    insta::assert_snapshot!(round_trip(&commit, commit.to_record(), CommitRecord::from_record));
}

#[test]
fn records_of_level_2() {
    let commit =
        CommitRecord { sequence: 9, lanes: Some(4), skipped: 5, ..CommitRecord::default() };
    let gap = SequenceGap { after: 2, up_to: 8, survivors: [("users".parse().unwrap(), 3)].into() };
    let deployment = Deployment { level: 2, lanes: 4 };
    let marker = StateMarker { complete_from: 7 };
    insta::assert_snapshot!(
        [
            round_trip(&commit, commit.to_record(), CommitRecord::from_record),
            round_trip(&gap, gap.to_record(), SequenceGap::from_record),
            round_trip(&deployment, deployment.to_record(), Deployment::from_record),
            round_trip(&marker, marker.to_record(), StateMarker::from_record),
        ]
        .join("\n")
    );
}

#[test]
fn receipt() {
    use RejectReason::*;
    let mut outcomes = vec![ChangeOutcome::Applied, ChangeOutcome::Unchanged, ChangeOutcome::Stale];
    let rejections = [VersionMismatch, VersionConflict, CollectionRemoved, FeedDamaged];
    outcomes.extend(rejections.map(ChangeOutcome::Rejected));
    let receipt = Receipt { batch: BatchId(9), inbox_offset: 41, outcomes };
    insta::assert_snapshot!(round_trip(&receipt, receipt.to_record(), Receipt::from_record));
}

#[test]
fn reject() {
    let reject = RejectRecord {
        time: TIME,
        tenant: "acme".parse().ok(),
        collection: "users".parse().ok(),
        object_id: "u1".parse().ok(),
        operation: Some("upsert".into()),
        version: Some("7".into()),
        code: "version_conflict".into(),
        detail: "why".into(),
    };
    insta::assert_snapshot!(round_trip(&reject, reject.to_record(), RejectRecord::from_record));
}

#[test]
fn event_and_its_corrections() {
    let event = Event {
        time: TIME,
        actor: "ada".into(),
        action: "key.create".into(),
        tenant: "acme".parse().ok(),
        target: None,
    };
    let corrections = [None, Some(Correction::Replaces(7)), Some(Correction::Withdraws(7))];
    let stored = corrections.map(|correction| {
        let record = EventRecord { event: event.clone(), correction };
        round_trip(&record, record.to_record(), EventRecord::from_record)
    });
    insta::assert_snapshot!(stored.join("\n"));
}

#[test]
fn the_write_mode_of_level_2() {
    assert_eq!(borsh::to_vec(&WriteMode::Replace).unwrap(), [3]);
}

#[test]
fn records_of_an_erasure() {
    let text = br#"
        {"tenant":"acme","collection":"users","operation":"delete","object_id":"u1"}
        {"tenant":"acme","collection":"users","operation":"delete","object_id":"u2","erase":true}"#;
    assert!(body::read(text, &Defaults::default(), |_| Some("id")).is_err());
    let (changes, erasures) =
        body::read_with_erasures(text, &Defaults::default(), |_| Some("id")).unwrap();
    assert_eq!(erasures, [1]);
    let queue = |(change, erase)| QueuedChange { incarnation: 1, change, erase };
    let batch = Batch {
        id: BatchId(9),
        mode: WriteMode::Versioned,
        wants_receipt: true,
        traceparent: None,
        changes: changes.into_iter().zip([false, true]).map(queue).collect(),
    };
    let version = Some(Version::Integer(9));
    let erasure = Some(Erasure { lane_sequence: 3, version, meta_hash: 7 });
    let delete = FeedRecord {
        tenant: "acme".parse().unwrap(),
        incarnation: 1,
        metadata: RecordMetadata {
            generation: 1,
            number: 2,
            lane_sequence: 3,
            sequence: 4,
            time: TIME,
            tally: Tally::default(),
        },
        event: FeedEvent::Change {
            id: "u2".parse().unwrap(),
            state: ObjectState { content: None, version, revision: 0, erasure },
            traceparent: None,
            line: r#"{"operation":"delete","erase":true}"#.into(),
        },
        imported_position: None,
    };
    let outcomes = vec![ChangeOutcome::Rejected(RejectReason::StaleErasure)];
    let receipt = Receipt { batch: BatchId(9), inbox_offset: 41, outcomes };
    let in_inbox = InboxRecord::Batch(batch.clone());
    insta::assert_snapshot!(
        [
            round_trip(&in_inbox, batch.to_record(), InboxRecord::from_record),
            round_trip(&delete, delete.clone().into_record(), FeedRecord::from_record),
            round_trip(&receipt, receipt.to_record(), Receipt::from_record),
        ]
        .join("\n\n")
    );
}

#[test]
fn worker_messages() {
    let lanes = WorkerLanes { holds: [0, 1].into(), owns: [1].into() };
    let states = [CopyState::Loading, CopyState::Stored, CopyState::Behind, CopyState::Warm];
    let report = WorkerReport {
        worker: "a".into(),
        started: TIME,
        time: TIME,
        is_new: true,
        revision: 6,
        copies: (0..).zip(states).collect(),
        writing: [1].into(),
        plan: Some(Plan { revision: 7, workers: [("a".into(), lanes)].into() }),
    };
    let query = CursorQuery {
        id: 9,
        tenant: "acme".parse().unwrap(),
        collection: "users".parse().unwrap(),
        incarnation: 1,
        cursor: "c".into(),
    };
    let answers = [CursorVerdict::Valid, CursorVerdict::Expired, CursorVerdict::Damaged]
        .map(|verdict| WorkerMessage::CursorAnswer { query: 9, verdict });
    let others = [
        WorkerMessage::Report(report),
        WorkerMessage::Leave("a".into()),
        WorkerMessage::CursorQuery(query),
    ];
    let show = |message: &WorkerMessage| {
        round_trip(message, message.to_record(), WorkerMessage::from_record)
    };
    insta::assert_snapshot!(Vec::from_iter(others.iter().chain(&answers).map(show)).join("\n\n"));
}

#[test]
fn import() {
    let (tenant, id) = (|| "acme".parse().unwrap(), || "u2".parse().unwrap());
    let (time, tally, epoch) = (Timestamp(5), Tally::default(), Epoch::START);
    let metadata =
        RecordMetadata { generation: 1, number: 2, lane_sequence: 3, sequence: 4, time, tally };
    let state = ObjectState { content: None, version: None, revision: 0, erasure: None };
    let line = || r#"{"operation":"delete",}"#.into();
    let change = FeedEvent::Change { id: id(), state, traceparent: None, line: line() };
    let mut stored = Vec::new();
    for (event, imported_position) in [(change, Some(9)), (FeedEvent::Epoch(epoch), None)] {
        let record =
            FeedRecord { tenant: tenant(), incarnation: 1, metadata, event, imported_position };
        stored.push(round_trip(&record, record.clone().into_record(), FeedRecord::from_record));
    }

    let change = ImportedChange {
        id: id(),
        position: 9,
        sequence: 4,
        time,
        state,
        erasure: None,
        line: line(),
    };
    let feed = ImportedFeed {
        feed: scrollgate_protocol::Feed { tenant: tenant(), collection: "users".parse().unwrap() },
        incarnation: 1,
        epoch,
        horizon: Horizon::default(),
        changes: vec![change],
        checkpoint: Some((4, tally)),
    };
    let finish = ImportStep::Finish { lane: 7, highest_position: 9, projections: Vec::new() };
    for step in [ImportStep::Open, ImportStep::Cancel, ImportStep::Feeds(vec![feed]), finish] {
        let record = ImportRecord { id: BatchId(1), export: 6, step };
        let in_inbox = InboxRecord::Import(record.clone());
        stored.push(round_trip(&in_inbox, record.to_record(), InboxRecord::from_record));
    }
    let progress =
        ImportProgress { export: Some(6), is_open: true, finished_at: Some(3), failure: None };
    stored.push(serde_json::to_string(&progress).unwrap());
    insta::assert_snapshot!(stored.join("\n"), @r#"
    key: ["acme",1,"u2"]
    header: 020401000000000000000200000000000000030000000000000004000000000000000500000000000000000000000000000000000000000000000000000000000000000000000000000900000000000000
    value: {"operation":"delete",}
    key: ["acme",1,null]
    header: 0205010000000000000002000000000000000300000000000000040000000000000005000000000000000000000000000000000000000000000000000000000000000000000000000000
    value: 0
    key: 01000000000000000000000000000000
    header: 0203
    value: 01000000000000000000000000000000060000000000000000
    key: 01000000000000000000000000000000
    header: 0203
    value: 01000000000000000000000000000000060000000000000001
    key: 01000000000000000000000000000000
    header: 0203
    value: 01000000000000000000000000000000060000000000000002010000000400000061636d6505000000757365727301000000000000000000000000000000000000000000000000000000000100000002000000753209000000000000000400000000000000050000000000000000000000000000170000007b226f7065726174696f6e223a2264656c657465222c7d010400000000000000000000000000000000000000000000000000000000000000
    key: 01000000000000000000000000000000
    header: 0203
    value: 0100000000000000000000000000000006000000000000000307000000090000000000000000000000
    {"export":6,"is_open":true,"finished_at":3,"failure":null}
    "#);
}
