//! Measures scrollgate beside its peers. It checks every answer, so that an error never counts as
//! speed. Arguments choose among the parts.

mod copies;
mod crowd;
mod delays;
mod deployment;
mod figures;
mod hop;
mod peers;
mod reads;
mod scale;
mod wire;
mod writes;

use std::env;

use scrollgate_harness::Broker;

type Part = fn(&Broker);

const PARTS: [(&str, Part); 9] = [
    ("reads", reads::measure),
    ("accounts", reads::accounts),
    ("writes", writes::measure),
    ("delays", delays::measure),
    ("streams", scale::streams),
    ("growth", scale::growth),
    ("crowd", crowd::measure),
    ("replicated", delays::replicated),
    ("large", scale::large),
];

fn main() {
    let names: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let known = PARTS.map(|(name, _)| name);
    assert!(names.iter().all(|name| known.contains(&&**name)), "the parts are {known:?}");
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let broker = Broker::start();
    for (name, measure) in PARTS {
        if names.is_empty() || names.iter().any(|it| it == name) {
            measure(&broker);
        }
    }
}
