//! Two ingest workers and two gateways on Kafka. The fault campaign breaks such a deployment.

use reqwest::Method;
use scrollgate_harness::{Call, Kafka, Node, Replica};
use serde_json::json;

use crate::acme::upserts;

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn what_one_node_answers_holds_at_once_on_the_others() {
    let kafka = Kafka::shared();
    // All at once, as a first deployment starts them.
    let [workers, gateways] = ["ingest", "gateway"]
        .map(|role| [(); 2].map(|()| Node::start(|serve| kafka.configure(serve, role))));
    workers.iter().chain(&gateways).for_each(Node::wait_until_ready);
    for round in 0..6 {
        let (name, here, there) = (format!("c{round}"), round % 2, 1 - round % 2);
        gateways[here].put_collection(&name, json!({}));
        let query = format!("tenant=acme&collection={name}");
        workers[here].ingest(&query, upserts(0..3, 0).to_string()).expect(200);
        let key = gateways[here].new_key("acme");
        assert_eq!(Replica::of(&gateways[there], &key, &name).objects.len(), 3);
    }
    workers[0].admin(Method::GET, "/collections").expect(404);
    gateways[0].ingest("", "").expect(404);
}
