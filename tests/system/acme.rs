//! The usual setting: a node with the collection `users`, and a key of the tenant `acme`.

use std::ops::{Deref, Range};

use reqwest::{
    Method,
    blocking::{Body, RequestBuilder},
};
use scrollgate_harness::{Call, Node, Replica};
use serde_json::{Value, json};

pub struct Acme {
    pub node: Node,
    pub key: String,
}

impl Acme {
    pub fn embedded() -> Self {
        Self::on(Node::embedded())
    }

    pub fn on(node: Node) -> Self {
        node.put_collection("users", json!({}));
        Self { key: node.new_key("acme"), node }
    }

    /// The id and the secret of another key of acme's.
    pub fn key_with(&self, terms: Value) -> (String, String) {
        let key = self.admin(Method::POST, "/tenants/acme/keys").json(&terms).expect(201).json();
        ["id", "key"].map(|member| key[member].as_str().unwrap().to_owned()).into()
    }

    /// `query` may add parameters, each starting with `&`.
    pub fn post(&self, query: &str, body: impl Into<Body>) -> RequestBuilder {
        self.ingest(&format!("tenant=acme&collection=users{query}"), body)
    }

    /// Gives the counts of the outcomes.
    #[track_caller]
    pub fn write(&self, changes: Value) -> Value {
        self.post("", changes.to_string()).expect(200).json()
    }

    pub fn users(&self, query: &str) -> RequestBuilder {
        self.feed(&self.key, &format!("/users{query}"))
    }

    pub fn stream(&self, query: &str) -> RequestBuilder {
        self.users(query).header("prefer", "stream")
    }

    #[track_caller]
    pub fn replica(&self) -> Replica {
        Replica::of(self, &self.key, "users")
    }
}

impl Deref for Acme {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

/// Upserts of objects with about `bytes` bytes.
pub fn upserts(ids: Range<u32>, bytes: usize) -> Value {
    ids.map(|id| json!({ "object": { "id": id, "padding": "x".repeat(bytes) } })).collect()
}

/// One member of each item.
pub fn each(items: &[Value], member: &str) -> Value {
    items.iter().map(|item| item[member].clone()).collect()
}
