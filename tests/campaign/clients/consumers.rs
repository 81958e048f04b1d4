//! The programs that tenants run: `scrollgate mirror`, `scrollgate relay`, and the Python and TypeScript
//! libraries. What they have stored or sent goes into their tenants' histories.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use scrollgate_harness::{Database, Mock, PostgresServer, repository, scrollgate};
use serde_json::Value;
use tempfile::TempDir;

use super::{BUSY_TENANTS, Tenant};
use crate::{
    deployment::{Deployment, SupervisedProcess},
    history::{ACCOUNT, COLLECTIONS, LEDGER, MARKER_ID, MirrorSnapshot, RelayEvent},
};

// The names of the processes.
pub const MIRROR: &str = "mirror";
pub const POSTGRES_MIRROR: &str = "postgres-mirror";
pub const RELAY: &str = "relay";
pub const PYTHON_CLIENT: &str = "python-client";
pub const TYPESCRIPT_CLIENT: &str = "typescript-client";

const RELAY_SECRET: &str = "whsec_Y2FtcGFpZ24tY2FtcGFpZ24tY2FtcGFpZ24tY2FtcGE=";

/// Where a consumer's results can be read.
enum Output {
    /// A mirror's database.
    Tables(Database),
    /// The JSON file that `follow.py` or `follow.mjs` replaces at each checkpoint.
    File(PathBuf),
    /// A relay's webhook handler.
    Handler(Mock),
}

struct Consumer<'a> {
    process: SupervisedProcess,
    tenant: &'a Tenant,
    output: Output,
}

pub struct Consumers<'a> {
    consumers: Vec<Consumer<'a>>,
    /// Holds the consumers' files.
    _directory: TempDir,
}

impl<'a> Consumers<'a> {
    /// Starts a mirror of the first busy tenant. With `postgres`, it also starts one of the other
    /// consumers for each quiet tenant. Those could not keep up with a busy one on a small machine.
    pub fn start(
        tenants: &'a [Tenant],
        deployment: &Deployment,
        postgres: Option<&PostgresServer>,
    ) -> Self {
        let directory = TempDir::new().unwrap();
        let [first_gateway, last_gateway] =
            [deployment.gateways.first(), deployment.gateways.last()].map(Option::unwrap);
        let mirror = |name: &str, tenant: &'a Tenant, database: Database| {
            let url = last_gateway.public_url(&format!("/feed/{ACCOUNT}"));
            let mut command = scrollgate();
            command.args(["mirror", &url, "--follow", "--into", &database.target()]);
            Consumer::start(name, tenant, command, Output::Tables(database))
        };
        let library = |name: &str, tenant: &'a Tenant, program: &str, script: &str| {
            let file = directory.path().join(format!("{name}.json"));
            let mut command = Command::new(program);
            command.arg(repository().join("tests/campaign/clients").join(script));
            command.arg(first_gateway.public_url("")).arg(&file);
            command.env("PYTHONPATH", repository().join("clients/python/src"));
            Consumer::start(name, tenant, command, Output::File(file))
        };

        let mut consumers = vec![mirror(MIRROR, &tenants[0], Database::sqlite())];
        if let Some(server) = postgres {
            let quiet = &tenants[BUSY_TENANTS.len()..];
            server.database().query("CREATE DATABASE mirror");
            let url = format!("postgres://postgres@127.0.0.1:{}/mirror", server.port);
            consumers.push(mirror(POSTGRES_MIRROR, &quiet[0], Database::Postgres(url)));
            consumers.push(library(PYTHON_CLIENT, &quiet[1], "python3", "follow.py"));
            consumers.push(library(TYPESCRIPT_CLIENT, &quiet[2], "node", "follow.mjs"));

            let handler = Mock::always(204);
            let url = last_gateway.public_url(&format!("/feed/{}", COLLECTIONS[LEDGER]));
            let mut relay = scrollgate();
            relay.args(["relay", &url, "--to", &handler.url("/"), "--state"]);
            relay.arg(directory.path().join("relay.db"));
            relay.env("SCROLLGATE_RELAY_SECRET", RELAY_SECRET);
            consumers.push(Consumer::start(RELAY, &quiet[3], relay, Output::Handler(handler)));
        }
        Self { consumers, _directory: directory }
    }

    pub fn processes(&self) -> impl Iterator<Item = &SupervisedProcess> {
        self.consumers.iter().map(|consumer| &consumer.process)
    }

    pub fn process(&self, name: &str) -> &SupervisedProcess {
        let process = self.processes().find(|process| process.name == name);
        process.expect("this fault needs CAMPAIGN_WORKLOADS=all")
    }

    /// Adds the current contents of each copy to its tenant's history.
    pub fn record_snapshots(&self) {
        for consumer in &self.consumers {
            consumer.record_progress();
        }
    }

    /// Returns a function that describes a consumer which has not yet reached a request that is sent
    /// after this call. The function returns `None` once all of them have.
    pub fn lagging(&self) -> impl Fn() -> Option<String> {
        let consumers = self.consumers.iter();
        let targets = Vec::from_iter(consumers.map(|it| it.tenant.next_request_number()));
        move || {
            let mut pairs = self.consumers.iter().zip(&targets);
            let (consumer, _) = pairs.find(|(it, target)| it.record_progress() < Some(**target))?;
            Some(format!("the {} to catch up", consumer.process.name))
        }
    }

    /// Adds the relay's events to its tenant's history.
    pub fn record_events(&self) {
        for Consumer { process, tenant, output } in &self.consumers {
            let Output::Handler(handler) = output else { continue };
            let events = handler.received().into_iter().map(|request| RelayEvent {
                id: request.header("webhook-id").into(),
                object_id: request.header("scrollgate-object-id").into(),
                body: serde_json::from_slice(&request.body).unwrap_or_default(),
            });
            let mut history = tenant.history.lock();
            history.relay_events = events.collect();
            history.relay_restarts = process.restarts();
        }
    }
}

impl<'a> Consumer<'a> {
    fn start(name: &str, tenant: &'a Tenant, mut command: Command, output: Output) -> Self {
        command.env("SCROLLGATE_KEY", &tenant.key).env("no_proxy", "*");
        Self { process: SupervisedProcess::start(name, command), tenant, output }
    }

    /// Adds the consumer's copy, if it has one, to the tenant's history.
    ///
    /// Returns the number of the last request that the consumer has completed, which the marker object
    /// holds. Returns `None` if the copy cannot be read, or has no completed request.
    fn record_progress(&self) -> Option<u64> {
        let mut snapshot = MirrorSnapshot::default();
        match &self.output {
            Output::Tables(database) => {
                // One query reads both tables, so that they come from the same transaction. The first
                // column is the index of the collection.
                let query = "SELECT '0', id, object FROM ledger UNION ALL SELECT '1', id, object FROM churn";
                for row in database.try_query(query).ok()? {
                    let collection: usize = row[0].parse().unwrap();
                    snapshot[collection].insert(row[1].clone(), row[2].clone());
                }
            }
            Output::File(path) => {
                let copy: BTreeMap<String, BTreeMap<String, Value>> =
                    serde_json::from_slice(&fs::read(path).ok()?).unwrap();
                for (table, name) in snapshot.iter_mut().zip(COLLECTIONS) {
                    let objects = copy.get(name).into_iter().flatten();
                    table.extend(objects.map(|(id, object)| (id.clone(), object.to_string())));
                }
            }
            Output::Handler(handler) => {
                return (0..handler.count()).rev().find_map(|index| {
                    let event: Value = serde_json::from_slice(&handler.request(index).body).ok()?;
                    event["data"]["done"].as_u64()
                });
            }
        }
        let marker = snapshot[LEDGER].get(MARKER_ID).map(|text| text.parse::<Value>().unwrap());
        self.tenant.history.lock().mirror_snapshots.push(snapshot);
        marker?["done"].as_u64()
    }
}
