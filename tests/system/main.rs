//! System tests, which run the `scrollgate` binary and use only its external interfaces.
//!
//! The overview in `tests/src/lib.rs` explains how to write and run a test. Three modules hold
//! shared fixtures instead of tests:
//!
//! - `acme`: a node with one collection and one tenant, which most tests start from.
//! - `auth_fixture`: an `acme` node that also accepts JWTs and forward authentication.
//! - `mirror_fixture`: an `acme` node with objects in its feed, and a database to mirror them into.

/// Turns each listed `fn(&Acme)` into two tests, `embedded::NAME` and `kafka::NAME`. Both use one
/// node with both roles, on the embedded log and on Kafka respectively.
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

mod access_matrix;
mod account;
mod acme;
mod admin;
mod auth_fixture;
mod busy_worker;
mod client;
mod cluster;
mod commands;
mod configuration;
mod conformance;
mod console;
mod consumer_tracking;
mod consumers;
mod control_topic;
mod credentials;
mod damage;
mod direct_reads;
mod direct_writes;
mod docs;
mod erasure;
mod export_across_shards;
mod export_import;
mod failed_repairs;
mod full_disk;
mod generated_client;
mod hanging_transactions;
mod helm_chart;
mod hidden_changes;
mod hint_secrets;
mod hints;
mod ingest_bodies;
mod jwt_claims;
mod kafka_outage;
mod kafka_security;
mod kafka_tokens;
mod largest_objects;
mod lifecycle;
mod limits;
mod loading_and_deletion;
mod managed_kafka;
mod mirror;
mod mirror_bootstrap;
mod mirror_columns;
mod mirror_connections;
mod mirror_fixture;
mod mirror_foreign_writes;
mod mirror_names;
mod mirror_reports;
mod mirror_tls;
mod moves;
mod openapi;
mod operators;
mod partners;
mod postgres;
mod projections;
mod python_package;
mod quotas;
mod reading;
mod reconcile_and_audit;
mod referential_integrity;
mod relay;
mod restore;
mod retention;
mod reverse_proxy;
mod schemas;
mod shards;
mod since;
mod slow_gateway;
mod snapshots;
mod sources;
mod stalled_readers;
mod standby;
mod streams;
mod telemetry;
mod topic_mistakes;
mod typescript;
mod upgrade;
mod verify;
mod versions;
mod walkthroughs;
