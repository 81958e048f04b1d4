//! Snapshots that must be ignored with a warning. The node then serves what the log has.

use std::{fs, path::Path, process::Command};

use scrollgate_harness::{Call, Kafka, Process, Signal, assert_mentions, wait_until};

use super::{
    APPLIED, IGNORED, LOADED, Store, account, now_millis, start_cold, time_of, write_two_parts,
};
use crate::acme::{Acme, upserts};

#[track_caller]
fn assert_ignored(acme: &Acme, reason: &str, loaded: f64) {
    let log = acme.log();
    let warning = log.lines().find(|line| line.contains("WARN") && line.contains("ignoring"));
    assert_mentions(warning.unwrap_or_default(), reason);
    assert_eq!([IGNORED, LOADED].map(|name| acme.metric(name)), [1.0, loaded]);
}

#[test]
fn a_damaged_snapshot_gives_way_to_the_previous_one_and_is_replaced() {
    let store = Store::new();
    let acme = store.embedded_node();
    acme.write(upserts(0..2, 0));
    let older = store.save(&acme);
    acme.resume();
    write_two_parts(&acme);
    let expected = account(&acme, &acme.key);
    let newer = store.save(&acme);
    let manifest = newer.with_extension("manifest");

    // The view has already stored the first part when the second turns out to be damaged.
    type Damage = fn(&Path, &Path);
    let flip_a_bit: Damage = |file, _| {
        let mut bytes = fs::read(file).unwrap();
        bytes[20] ^= 1;
        fs::write(file, bytes).unwrap();
    };
    let remove: Damage = |file, _| fs::remove_file(file).unwrap();
    let replace: Damage = |file, older| {
        fs::copy(older.with_extension("manifest"), file).unwrap();
    };
    for (file, damage, reason) in [
        (&newer.join("000001"), flip_a_bit, "damaged"),
        (&newer.join("000001"), remove, "does not exist"),
        (&manifest, flip_a_bit, "damaged"),
        (&manifest, replace, "belongs to another snapshot"),
    ] {
        let intact = fs::read(file).unwrap();
        damage(file, &older);
        start_cold(&acme);
        assert_ignored(&acme, reason, 1.0);
        assert_eq!(acme.metric(APPLIED), 60.0);
        assert!(account(&acme, &acme.key) == expected);
        acme.stop(Signal::SIGKILL);
        fs::write(file, intact).unwrap();
    }

    // The older upload has lost its manifest, and so counts as unfinished.
    fs::remove_file(older.with_extension("manifest")).unwrap();
    flip_a_bit(&newer.join("000001"), &older);
    acme.reconfigure(|serve| _ = serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", "1m"));
    start_cold(&acme);
    assert_ignored(&acme, "damaged", 0.0);
    assert!(account(&acme, &acme.key) == expected);
    wait_until("a replacement", || store.snapshots().len() > 1);
}

#[test]
fn a_snapshot_of_another_log_is_ignored() {
    let store = Store::new();
    let first = store.embedded_node();
    first.write(upserts(0..2, 0));
    store.save(&first);

    let second = store.embedded_node();
    assert_ignored(&second, "another log", 0.0);
    assert!(second.replica().objects.is_empty());
}

#[test]
fn a_snapshot_from_before_a_restore_is_ignored_however_the_log_has_grown() {
    let store = Store::new();
    let acme = store.embedded_node();
    let (log, backup) = (acme.data_dir().join("log"), acme.data_dir().join("backup"));
    acme.write(upserts(0..2, 0));
    acme.signal(Signal::SIGSTOP);
    Process::run(Command::new("cp").arg("-a").args([&log, &backup])).success();
    acme.signal(Signal::SIGCONT);
    acme.write(upserts(2..4, 0));
    store.save(&acme);
    fs::remove_dir_all(&log).unwrap();
    fs::rename(backup, log).unwrap();

    // The first new transaction has the size of the lost one, so the offsets line up again.
    let mut ids = vec![0, 1];
    for new in [10..12, 12..20, 20..22] {
        start_cold(&acme);
        assert_ignored(&acme, "restore", 0.0);
        let served = acme.replica().objects.into_keys().map(|id| id.parse::<u32>().unwrap());
        assert_eq!(Vec::from_iter(served), ids);
        acme.write(upserts(new.clone(), 0));
        ids.extend(new);
        acme.stop(Signal::SIGKILL);
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_snapshot_is_ignored_if_kafka_may_have_removed_tombstones_since() {
    let (store, kafka) = (Store::new(), Kafka::shared());
    let worker = store.kafka_node(&kafka, "ingest");
    let acme = Acme::on(store.kafka_node(&kafka, "gateway"));
    let query = "tenant=acme&collection=users";
    worker.ingest(query, upserts(0..2, 0).to_string()).retry_on(&[202, 503]).expect(200);
    let snapshot = store.save(&acme);

    kafka.set("feed.users", &[("delete.retention.ms", "1000")]);
    let time = time_of(snapshot.file_name().unwrap().to_str().unwrap()).unwrap();
    wait_until("the snapshot to age", || now_millis() > time + 1_000);
    start_cold(&acme);
    assert_ignored(&acme, "too old to catch up from", 0.0);
    assert_eq!(acme.replica().objects.len(), 2);
}
