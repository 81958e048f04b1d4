//! The `consumers` part: what the tracking of consumers costs pages and polls.

use std::{
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::Broker;

use crate::{
    deployment::{BATCH_SIZE, Deployment, in_parallel, start_node, wait_until_caught_up},
    measure::{print_comparison, print_result},
    reads::{self, Exchange, PAGES_PER_TENANT, Recording, TENANTS},
};

/// A difference of 3% is within the noise of one run, so this part makes more runs than the others.
const RUNS: usize = 9;
/// The number of consumers in the last workload. Each polls about once between two saves, so that few polls
/// share an observation. That is also so for a million tenants that poll once a minute.
const MANY_CONSUMERS: u32 = 20_000;

pub fn run(broker: &Broker) {
    let deployment = Deployment::start(broker);
    deployment
        .write_batches(0..TENANTS * PAGES_PER_TENANT, |id| (id / BATCH_SIZE % TENANTS).to_string());
    // A view that was built in a cold start has larger rows, so both sides get a new gateway.
    let Deployment { kafka, gateway, .. } = deployment;
    drop(gateway);
    let [tracked, untracked] = &["30d", "0s"].map(|retention| {
        let gateway = start_node(|serve| {
            kafka.configure(serve.args(["--consumer-retention", retention]), "gateway")
        });
        wait_until_caught_up(&gateway);
        gateway
    });
    let urls = [tracked.public_url(), untracked.public_url()];

    let keys: Vec<_> = (0..TENANTS).map(|tenant| tracked.new_key(&tenant.to_string())).collect();
    let Recording { pages, polls } = reads::record(tracked, &keys, "things");
    compare("pages/s", &urls, 16, &pages);
    compare("empty polls/s", &urls, 256, &polls);

    let many = parking_lot::Mutex::new(Vec::new());
    in_parallel(16, 0..MANY_CONSUMERS, |number| {
        let key = tracked.new_key(&format!("idle-{number}"));
        let poll = reads::record_empty_poll(tracked, &key, "things");
        many.lock().push(poll);
    });
    let (started, written) = (Instant::now(), tracked.metric("scrollgate_consumer_records_total"));
    compare("empty polls/s of 20,000 tenants", &urls, 256, &many.into_inner());
    let written = tracked.metric("scrollgate_consumer_records_total") - written;
    print_result("records/s for those polls", written / started.elapsed().as_secs_f64());
}

/// Prints the run that has the median ratio of the tracking gateway's rate to the other's.
fn compare(label: &str, urls: &[String; 2], connections: usize, exchanges: &[Exchange]) {
    let measure = |run: usize| {
        let mut rates = [0.0; 2];
        // The order alternates, so that a drift in the host's speed favours neither.
        for side in [run % 2, 1 - run % 2] {
            rates[side] = reads::replay(&urls[side], connections, exchanges);
            // Let the last save finish, or it would slow the other gateway down.
            thread::sleep(Duration::from_secs(1));
        }
        rates
    };
    // The first run is a warm-up.
    let mut runs: Vec<_> = (0..=RUNS).map(measure).collect::<Vec<_>>().split_off(1);
    runs.sort_by(|[a, a_baseline], [b, b_baseline]| (a / a_baseline).total_cmp(&(b / b_baseline)));
    let [rate, baseline] = runs[RUNS / 2];
    print_comparison(label, rate, "without tracking", baseline).target_at_least(0.97);
}
