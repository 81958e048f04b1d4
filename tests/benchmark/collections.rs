//! The `collections` part: the CPU time of one write, in a deployment with few collections and with many.

use scrollgate_harness::{Broker, Call, Node, wait_until};
use serde_json::json;

use crate::{
    deployment::{Deployment, in_parallel, object, wait_until_caught_up},
    measure::{cpu_percent, elapsed_seconds, median_of_runs, print_comparison},
};

const WRITES_PER_RUN: u32 = 300;

fn write(node: &Node, collection: &str, id: u32) {
    let query = format!("collection={collection}&tenant=acme&format=objects");
    assert_eq!(node.ingest(&query, object(id)).expect(200).json()["applied"], 1);
}

/// Writes to one collection, one request after another. Returns the milliseconds of CPU time that the
/// node and the broker used for each, including what they do in the background meanwhile.
fn cpu_per_write(node: &Node, broker: &Broker, first_id: u32) -> [f64; 2] {
    median_of_runs(|run| {
        let first_id = first_id + run as u32 * WRITES_PER_RUN;
        let write_all = || (0..WRITES_PER_RUN).for_each(|id| write(node, "things", first_id + id));
        let (mut seconds, mut broker_percent) = (0.0, 0.0);
        let node_percent = cpu_percent(node.id(), || {
            broker_percent = cpu_percent(broker.id(0), || seconds = elapsed_seconds(write_all));
        });
        [node_percent, broker_percent]
            .map(|percent| percent * 10.0 * seconds / f64::from(WRITES_PER_RUN))
    })
}

/// The part has a broker of its own, because its 6,000 partitions would slow down later parts.
pub fn run(_: &Broker) {
    let broker = Broker::start();
    let node = Deployment::in_one_process(&broker).gateway;
    // Without this, the broker's compiler would add to the first figure.
    cpu_per_write(&node, &broker, 1);
    let [few, many] = [1..50, 50..500].map(|added| {
        let first_id = added.end * 10_000;
        for number in added.clone() {
            node.put_collection(&format!("c{number}"), json!({}));
        }
        // The lane's commit record lists only the collections that have records in the lane.
        in_parallel(16, added, |number| {
            let query = format!("collection=c{number}&tenant=acme&format=objects");
            assert!(matches!(node.ingest(&query, object(0)).reply().status, 200 | 202));
        });
        wait_until("the writes to be decided", || {
            let query = "collection=things&tenant=acme&format=objects";
            node.ingest(query, object(0)).reply().status == 200
        });
        wait_until_caught_up(&node);
        cpu_per_write(&node, &broker, first_id)
    });
    for (index, process) in ["the node", "the broker"].into_iter().enumerate() {
        let label = format!("ms of CPU/write, 500 collections, {process}");
        print_comparison(&label, many[index], "with 50", few[index]);
    }
}
