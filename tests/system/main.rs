//! The `scrollgate` binary, driven from outside.

/// Runs each test on one node with both roles: once on the embedded log, and once on Kafka.
macro_rules! on_both_logs {
    ($($test:ident),* $(,)?) => {
        mod embedded {$(
            #[test]
            fn $test() {
                super::$test(&$crate::acme::Acme::embedded());
            }
        )*}

        mod kafka {$(
            #[test]
            #[ignore = "needs Kafka; use tests/run"]
            fn $test() {
                let node = scrollgate_harness::Kafka::shared().node("ingest,gateway");
                super::$test(&$crate::acme::Acme::on(node));
            }
        )*}
    };
}

mod access;
mod account;
mod acme;
mod admin;
mod backup;
mod bodies;
mod chart;
mod client;
mod cluster;
mod commands;
mod configuration;
mod console;
mod consumers;
mod copy;
mod credentials;
mod damage;
mod emptying;
mod hanging;
mod hints;
mod lifecycle;
mod limits;
mod mirror;
mod openapi;
mod outage;
mod provider;
mod proxy;
mod quotas;
mod reading;
mod reconcile;
mod references;
mod retention;
mod secured;
mod shards;
mod sources;
mod streams;
mod telemetry;
mod verify;
mod versions;
