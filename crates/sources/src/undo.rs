//! The *undo log* of a part, with which a takeover rolls back the state entries of the last transaction
//! after a [failed repair](crate::repair).
//!
//! A transaction that has changes also writes the previous values of its state entries, as the entries
//! `undo/N`. A part commits only after its previous changes have been decided, so only the last transaction
//! can be lost, and each transaction replaces the undo log.
//!
//! Restoring the input offset alone would not be enough. For example, a Debezium source that had recorded
//! a row's new tenant would no longer delete the row from its previous feed.

use std::collections::BTreeMap;

use anyhow::Result;
use scrollgate_protocol::limits::MIB;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::context::{SourceContext, SourceTransaction};

const PAGE_PREFIX: &str = "undo/";
/// The size of keys and values from which a new page begins, to stay below the limit on a record's size.
const PAGE_BYTES: usize = MIB / 2;

/// The values of state entries, by key. `None` means that the entry does not exist.
type StateValues = BTreeMap<String, Option<Box<RawValue>>>;

/// One entry of the undo log. This is a stored format.
#[derive(Serialize, Deserialize)]
struct UndoPage {
    /// A random number that identifies the transaction.
    transaction: u64,
    previous: StateValues,
}

fn page_key(index: usize) -> String {
    format!("{PAGE_PREFIX}{index}")
}

/// Divides the values into pages. There is always at least one, because it identifies the transaction.
fn paginate(transaction: u64, values: StateValues) -> Vec<UndoPage> {
    let mut pages = Vec::new();
    let (mut previous, mut bytes) = (StateValues::new(), 0);
    for (key, value) in values {
        if bytes >= PAGE_BYTES {
            pages.push(UndoPage { transaction, previous: std::mem::take(&mut previous) });
            bytes = 0;
        }
        bytes += key.len() + value.as_ref().map_or(0, |value| value.get().len());
        previous.insert(key, value);
    }
    pages.push(UndoPage { transaction, previous });
    pages
}

/// Makes the transaction replace the undo log with its own, and returns the id that it is stored under.
/// A transaction that has only state entries cannot be partly lost, so it deletes the log and gets no id.
pub fn record(context: &SourceContext, transaction: &mut SourceTransaction) -> Result<Option<u64>> {
    let id = transaction.has_output().then(rand::random::<u64>);
    let mut pages = Vec::new();
    if let Some(id) = id {
        let mut previous = StateValues::new();
        for key in transaction.state_keys() {
            previous.insert(key.to_owned(), context.get_state(key)?);
        }
        pages = paginate(id, previous);
    }
    let stored_count = context.list_state::<IgnoredAny>(PAGE_PREFIX, usize::MAX)?.len();
    for index in pages.len()..stored_count {
        transaction.delete_state(page_key(index));
    }
    for (index, page) in pages.iter().enumerate() {
        transaction.put_state_json(page_key(index), serde_json::to_vec(page)?);
    }
    Ok(id)
}

/// Returns the id of the transaction that the undo log belongs to, if there is an undo log.
pub fn transaction_id(context: &SourceContext) -> Result<Option<u64>> {
    Ok(context.get_state::<UndoPage>(&page_key(0))?.map(|page| page.transaction))
}

/// Returns the transaction that restores the previous state entries, and deletes the undo log. Returns
/// `None` if there is no undo log.
pub fn roll_back(context: &SourceContext) -> Result<Option<SourceTransaction>> {
    let pages = context.list_state::<UndoPage>(PAGE_PREFIX, usize::MAX)?;
    if pages.is_empty() {
        return Ok(None);
    }
    let mut transaction = SourceTransaction::default();
    for (key_of_page, page) in pages {
        for (key, value) in page.previous {
            match value {
                Some(value) => transaction.put_state_json(key, value.get().as_bytes().to_vec()),
                None => transaction.delete_state(key),
            }
        }
        transaction.delete_state(key_of_page);
    }
    Ok(Some(transaction))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raw(json: &str) -> Option<Box<RawValue>> {
        Some(RawValue::from_string(json.to_owned()).unwrap())
    }

    #[test]
    fn stored_format() {
        let stored = r#"{"transaction":7,"previous":{"owner/1":null,"progress":{"next":3}}}"#;
        let values = [("progress".to_owned(), raw(r#"{"next":3}"#)), ("owner/1".into(), None)];
        assert_eq!(serde_json::to_string(&paginate(7, values.into())[0]).unwrap(), stored);
        assert_eq!(page_key(0), "undo/0");

        let page: UndoPage = serde_json::from_slice(stored.as_bytes()).unwrap();
        assert!(page.previous["owner/1"].is_none());
        assert_eq!(page.previous["progress"].as_ref().unwrap().get(), r#"{"next":3}"#);
    }

    #[test]
    fn a_large_undo_log_is_split_into_bounded_pages_that_have_every_entry() {
        let keys: Vec<_> = (0..2_000).map(|n| format!("{n:01000}")).collect();
        let pages = paginate(7, keys.iter().map(|key| (key.clone(), raw("1"))).collect());
        assert!(pages.iter().all(|page| serde_json::to_vec(page).unwrap().len() < MIB));
        assert!(pages.iter().flat_map(|page| page.previous.keys()).eq(&keys));
        assert_eq!(paginate(7, StateValues::new()).len(), 1);
    }
}
