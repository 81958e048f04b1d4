//! Measures one ingest worker and one gateway on a broker of their own. It checks every answer, so
//! that an error never counts as speed.

mod copies;
mod crowd;
mod hop;
mod rates;

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{Broker, Call, Kafka, Node, Signal, wait_until};
use serde_json::json;

const LANES: u32 = 12;

fn main() {
    let broker = Broker::start();
    let kafka = Kafka::at(broker.address());
    let start = |role| {
        let node = Node::start(|serve| {
            serve.env_remove("SCROLLGATE_RETENTION_INTERVAL");
            serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
            kafka.configure(serve.env("SCROLLGATE_LANES", LANES.to_string()), role);
        });
        node.ready()
    };
    let (worker, gateway) = (start("ingest"), start("gateway"));
    gateway.put_collection("things", json!({}));

    println!("ingest           {:>9.0} changes/s", rates::ingest(&worker, &gateway));
    println!("pages            {:>9.0} changes/s", rates::pages(&gateway));
    println!("bare Kafka hop   {}", hop::measure(&kafka));
    println!("POST to stream   {}", write_to_stream(&worker, &gateway));
    println!("beside a backfill{}", crowd::neighbour(&worker, &gateway));
    copies::measure(&gateway);
    println!("change to hint   {}", crowd::hints(&worker, &gateway));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let seconds = takeover(&worker, &start("ingest"), signal).as_secs_f64();
        println!("takeover         {seconds:>9.1} s after {signal}");
    }
}

/// About 500 bytes, in the shape of a business object.
fn object(id: u32) -> String {
    let noise = u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!(
        concat!(
            r#"{{"id":"cus_{id:08}","object":"customer","name":"Customer number {id}","#,
            r#""email":"person.{noise:x}@example.com","created":{created},"balance":-{id}.25,"#,
            r#""currency":"eur","delinquent":false,"discount":null,"#,
            r#""address":{{"line1":"{id} Example Street","city":"Zürich","postal_code":"8001","country":"CH"}},"#,
            r#""tags":["enterprise","annual","emea"],"metadata":{{"crm":"{noise}","seats":42}},"#,
            r#""description":"Pays by invoice at the start of each quarter, and wants two reminders by email.","#,
            r#""default_source":"card_{noise:016x}"}}"#,
        ),
        id = id,
        noise = noise,
        created = 1_700_000_000 + id,
    )
}

/// Sorted.
struct Delays(Vec<Duration>);

impl Delays {
    const WARM_UP: u32 = 200;
    const ROUNDS: u32 = 300;
    const IDLE: Duration = Duration::from_millis(20);

    fn of(mut once: impl FnMut(u32) -> Duration) -> Self {
        let all = (0..Self::WARM_UP + Self::ROUNDS).map(|round| {
            thread::sleep(Self::IDLE);
            once(round)
        });
        Self::sorted(all.collect::<Vec<_>>().split_off(Self::WARM_UP as usize))
    }

    fn sorted(mut delays: Vec<Duration>) -> Self {
        delays.sort();
        Self(delays)
    }
}

impl fmt::Display for Delays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis =
            |percent: usize| self.0[(self.0.len() - 1) * percent / 100].as_secs_f64() * 1e3;
        let [median, p95, p99, most] = [50, 95, 99, 100].map(millis);
        write!(f, "{median:>9.1} ms median, p95 {p95:.1}, p99 {p99:.1}, at most {most:.1}")
    }
}

fn write_to_stream(worker: &Node, gateway: &Node) -> Delays {
    let key = gateway.new_key("live");
    let mut stream = gateway.feed(&key, "/things").header("prefer", "stream").open();
    Delays::of(|round| {
        let post = worker.ingest("tenant=live&collection=things&format=objects", object(round));
        let started = Instant::now();
        thread::scope(|scope| {
            scope.spawn(|| post.expect(200));
            assert_eq!(stream.next_changes()[0]["sequence"], round + 1);
            started.elapsed()
        })
    })
}

/// From the signal until the survivor has decided a change in every lane.
fn takeover(survivor: &Node, victim: &Node, signal: Signal) -> Duration {
    let has_half = |node: &Node| node.metric("scrollgate_writer_lanes") == f64::from(LANES / 2);
    wait_until("the lanes to be shared", || has_half(survivor) && has_half(victim));
    let every_lane = (0..200).map(|tenant| json!({ "tenant": tenant, "object": { "id": 1 } }));
    let body = json!(every_lane.collect::<Vec<_>>()).to_string();
    let started = Instant::now();
    victim.signal(signal);
    if signal != Signal::SIGSTOP {
        victim.wait();
    }
    wait_until("a decision", || {
        survivor.ingest("collection=things", body.clone()).reply().status == 200
    });
    started.elapsed()
}
