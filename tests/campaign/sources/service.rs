//! A service with webhooks and a list API in Stripe's style, which a `shim` or a `stripe` source reads.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use data_encoding::HEXLOWER;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use rand::{rngs::StdRng, seq::IndexedRandom};
use scrollgate_harness::{Call, Mock, MockRequest, MockResponse, client};
use serde_json::{Value, json};
use sha2::Sha256;

use super::{
    Upstream,
    table::{Ownership, Rows, TENANTS, Table},
};
use crate::deployment::Deployment;

/// The variable that holds [`SECRET`], which is both the API key and the webhook secret.
pub const SECRET_VARIABLE: &str = "SERVICE_SECRET";
pub const SECRET: &str = "campaign-secret";

const PAGE_SIZE: usize = 100;

#[derive(Clone, Copy)]
pub enum SourceKind {
    /// `kind = "shim"`, with GitHub's signatures.
    Shim,
    Stripe,
}

pub struct Service {
    /// The name of both the source and its collection.
    name: &'static str,
    kind: SourceKind,
    table: Arc<Mutex<Table>>,
    /// The ids whose webhooks have not been answered with 200. The newest is sent first.
    unannounced: Vec<String>,
    _api: Mock,
}

impl Service {
    /// Starts the API, and returns the service with the configuration of its source.
    pub fn start(name: &'static str, kind: SourceKind, tenant: usize) -> (Self, String) {
        let table = Arc::new(Mutex::new(Table::new(Ownership::OneTenant(tenant))));
        let shared = Arc::clone(&table);
        let api = Mock::start(move |request| respond(&shared.lock().rows, request));
        let settings = match kind {
            SourceKind::Stripe => format!("kind = 'stripe'\ncollections.customer = '{name}'"),
            SourceKind::Shim => format!(
                "kind = 'shim'\nsignature = 'github'\nevent_type = '/data/object/object'\n\
                 paging = 'starting_after'\n[sources.{name}.types.customer]\ncollection = '{name}'\n\
                 event_id = '/data/object/id'\nfetch = '/v1/customers/{{id}}'\n\
                 list = ['/v1/customers?limit=100']\nitems = '/data'\ngone_if = '/deleted'"
            ),
        };
        // `sweep_every` keeps its default of hours, because a sweep would repair a lost webhook.
        let config = format!(
            "[collections.{name}]\n[sources.{name}]\ntenant = '{}'\napi_url = '{}'\n\
             api_key_env = '{SECRET_VARIABLE}'\nwebhook_secret_env = '{SECRET_VARIABLE}'\n\
             requests_per_second = 200\nmax_deletes = 1000000\n{settings}\n",
            TENANTS[tenant],
            api.url("")
        );
        (Self { name, kind, table, unannounced: Vec::new(), _api: api }, config)
    }

    /// Returns the name and the value of the header that signs `body`.
    fn signature(&self, body: &str) -> (&'static str, String) {
        let sign = |text: &str| {
            let mac = Hmac::<Sha256>::new_from_slice(SECRET.as_bytes()).unwrap();
            HEXLOWER.encode(&mac.chain_update(text).finalize().into_bytes())
        };
        match self.kind {
            SourceKind::Shim => ("x-hub-signature-256", format!("sha256={}", sign(body))),
            SourceKind::Stripe => {
                let time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
                ("stripe-signature", format!("t={time},v1={}", sign(&format!("{time}.{body}"))))
            }
        }
    }
}

/// Serves a request for one object, or for a page of the list.
fn respond(rows: &Rows, request: &MockRequest) -> MockResponse {
    if let Some(id) = request.uri.path().strip_prefix("/v1/customers/") {
        let deleted = json!({ "id": id, "deleted": true });
        return MockResponse::ok(rows.get(id).unwrap_or(&deleted));
    }
    let mut parameters = request.uri.query().unwrap_or_default().split('&');
    let after = parameters.find_map(|pair| pair.strip_prefix("starting_after=")).unwrap_or("");
    let mut rest = rows.iter().filter(|(id, _)| id.as_str() > after).map(|(_, row)| row);
    let page: Vec<&Value> = rest.by_ref().take(PAGE_SIZE).collect();
    let has_more = rest.next().is_some();
    MockResponse::ok(json!({ "data": page, "has_more": has_more }))
}

impl Upstream for Service {
    fn change(&mut self, random: &mut StdRng) -> usize {
        let changes = self.table.lock().change(2, random);
        self.unannounced.extend(changes.iter().map(|change| change.id.clone()));
        changes.len()
    }

    fn deliver(&mut self, deployment: &Deployment) -> Result<bool, String> {
        while let Some(id) = self.unannounced.last() {
            let object = json!({ "id": id, "object": "customer" });
            let body = json!({ "type": "customer.updated", "data": { "object": object } });
            let body = body.to_string();
            let (header, signature) = self.signature(&body);
            let worker = deployment.workers.choose(&mut rand::rng()).unwrap();
            let request = client().post(worker.public_url(&format!("/sources/{}", self.name)));
            let request = request.header(header, signature).body(body);
            let Ok(reply) = request.timeout(Duration::from_secs(5)).try_reply() else {
                return Ok(false);
            };
            match reply.status {
                200 => _ = self.unannounced.pop(),
                429 | 503 => return Ok(false),
                // A worker whose clock has jumped refuses Stripe's signed timestamp.
                401 if reply.text().contains("timestamp") => return Ok(false),
                _ => return Err(format!("answers: a webhook got {}", reply.text())),
            }
        }
        Ok(true)
    }

    fn rows(&self) -> Option<Rows> {
        Some(self.table.lock().rows.clone())
    }
}
