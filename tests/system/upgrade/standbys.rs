//! Workers store every lane at level 1, as the first release expects, and only their share at level 2.

use scrollgate_harness::{Call, Kafka, Release, wait_until};
use serde_json::json;

use super::{TENANTS, assert_read_every_record, start_node, upgrade};
use crate::standby::wait_for_share;

#[test]
#[ignore = "needs Kafka and the first release; use tests/run"]
fn workers_delete_their_surplus_copies_only_when_the_level_is_raised() {
    let kafka = Kafka::shared();
    let old = start_node(&kafka, Release::First, "ingest,gateway");
    old.put_collection("users", json!({}));
    let workers = [(); 3].map(|()| start_node(&kafka, Release::Current, "ingest"));
    let write = |version: u32| {
        TENANTS.map(|tenant| {
            let change = json!({ "version": version, "object": { "id": 1, "n": version } });
            let query = format!("tenant={tenant}&collection=users");
            workers[0].ingest(&query, change.to_string()).retry_on(&[202, 503]).expect(200).json()
        })
    };
    workers.iter().for_each(|worker| wait_for_share(worker, 4, 1));
    write(2);
    assert_eq!(kafka.partitions("workers"), 0);
    assert_read_every_record(&old.log());

    upgrade(&start_node(&kafka, Release::Current, "gateway"));
    let total = |name| workers.iter().map(|worker| worker.metric(name)).sum::<f64>();
    wait_until("two copies of each lane", || {
        ["scrollgate_view_settled", "scrollgate_writer_lanes", "scrollgate_standby_warm"].map(total)
            == [8.0, 4.0, 4.0]
    });
    for outcomes in write(1) {
        assert_eq!(outcomes["stale"], 1);
    }
}
