//! Checks the events that a relay of the ledger sent, by the rules in docs/relay.md.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{Finding, model::Model};
use crate::history::{LEDGER, TenantHistory};

/// The events must be the model's first ones, in order. The run has waited for the relay to catch up,
/// so only the changes after that may be missing. Each restart may repeat the event that was in flight.
pub fn check_events(tenant: &TenantHistory, model: &Model) -> Result<(), Finding> {
    let mut events = Vec::from_iter(&tenant.relay_events);
    events.dedup();
    let repeats = tenant.relay_events.len() - events.len();
    if repeats > tenant.relay_restarts {
        return Err(format!("relay: {repeats} events were sent again, which no restart explains"));
    }

    // The object that the handler has for each id.
    let mut delivered: HashMap<&str, Value> = HashMap::new();
    let mut expected = model.feeds[LEDGER].iter().filter_map(|applied| {
        let id = applied.change.id.as_str();
        let previous = delivered.remove(id);
        let Some(text) = &applied.change.object else {
            return previous.map(|object| json!([id, "ledger.deleted", object, object]));
        };
        let object: Value = text.parse().unwrap();
        delivered.insert(id, object.clone());
        let kind = if previous.is_some() { "ledger.updated" } else { "ledger.created" };
        Some(json!([id, kind, object, previous]))
    });
    let mut ids = HashSet::new();
    for event in events {
        let body = &event.body;
        let found = json!([event.object_id, body["type"], body["data"], body["previous"]]);
        let expected = expected.next().unwrap_or_default();
        if found != expected {
            return Err(format!("relay: the handler got {found}, not {expected}"));
        }
        if !ids.insert(&event.id) {
            return Err(format!("relay: two events have the id {}", event.id));
        }
    }
    Ok(())
}
