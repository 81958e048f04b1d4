//! A worker with hundreds of concurrent requests, whose appends linger and whose lanes wait for each
//! other's transactions.

use std::{sync::Barrier, thread};

use scrollgate_harness::{Call, Kafka, Replica, wait_until};
use serde_json::json;

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn concurrent_requests_get_their_own_outcomes_and_keep_their_order() {
    const CLIENTS: usize = 256;
    const TENANTS: usize = 8;
    const ROUNDS: usize = 3;
    let node = Kafka::shared().node("ingest,gateway");
    node.put_collection("users", json!({}));
    let start = Barrier::new(CLIENTS);
    let run_client = |client: usize| {
        let query = format!("collection=users&tenant=t{}", client % TENANTS);
        let change = |id: String, round| json!({ "object": { "id": id, "round": round } });
        start.wait();
        for round in 0..ROUNDS {
            // The changes have no versions, so only their order decides which of them stays.
            let first = change(client.to_string(), "overwritten".to_owned());
            node.ingest(&query, first.to_string()).header("prefer", "respond-async").expect(202);
            let repeats = client % 4;
            let second = vec![change(client.to_string(), round.to_string()); 1 + repeats];
            let reply = node.ingest(&query, json!(second).to_string()).reply();
            // A loaded machine may not decide a request in time.
            if reply.status != 202 {
                let outcomes = reply.json();
                assert_eq!([&outcomes["applied"], &outcomes["unchanged"]], [1, repeats]);
            }
        }
    };
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || run_client(client));
        }
    });

    for tenant in 0..TENANTS {
        // Once this has been decided, so has everything before it in the lane.
        let query = format!("collection=users&tenant=t{tenant}");
        let last = json!({ "operation": "delete", "object_id": "none" }).to_string();
        wait_until("a write", || node.ingest(&query, last.clone()).reply().status == 200);
        let replica = Replica::bootstrap(&node, &node.new_key(&format!("t{tenant}")), "users");
        assert_eq!(replica.objects.len(), CLIENTS / TENANTS);
        for object in replica.objects.values() {
            assert_eq!(object["round"], (ROUNDS - 1).to_string());
        }
    }
}
