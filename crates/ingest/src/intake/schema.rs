//! The OpenAPI description of the requests and errors of `/ingest`. These types are only
//! documentation: request bodies are parsed by [`scrollgate_protocol::body`].
#![expect(dead_code, reason = "these types exist only to generate the schema")]

use scrollgate_web::ProblemBody;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::response::{Errors, Outcomes};

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct IngestHeaders {
    /// With `respond-async`, the request is answered with 202 without waiting for the outcomes.
    #[param(rename = "Prefer")]
    prefer: Option<String>,
}

/// An error of `/ingest`. It has `errors` if particular changes are invalid, and the outcomes if its
/// code is `rejected`.
#[derive(Serialize, ToSchema)]
pub struct IngestProblem {
    #[serde(flatten)]
    problem: ProblemBody,
    #[serde(flatten)]
    errors: Option<Errors>,
    #[serde(flatten)]
    outcomes: Option<Outcomes>,
}

/// An upsert or a delete of one object.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Change, examples(json!({"tenant": "globex", "collection": "customers", "version": 7, "object": {"id": "cus_123"}})))]
pub struct ChangeSchema {
    /// Required unless the `tenant` query parameter is given.
    tenant: Option<TextOrInteger>,
    /// Required unless the `collection` query parameter is given.
    collection: Option<String>,
    /// Defaults to `upsert` if the change has an `object`.
    #[schema(inline)]
    operation: Option<Operation>,
    /// The complete new state of the object.
    #[schema(value_type = Option<Object>)]
    object: Option<()>,
    /// Defaults to the field of `object` that the collection's `id_field` setting names.
    object_id: Option<TextOrInteger>,
    /// An integer or an RFC 3339 time. A change with a lower version than the stored one is stale.
    version: Option<TextOrInteger>,
    /// Orders changes that have the same version.
    revision: Option<u32>,
    /// The reason for the change. Readers receive it on the change's line.
    #[schema(value_type = Option<Object>)]
    meta: Option<()>,
    /// With `true`, a delete also removes all of the object's earlier changes, even if the object
    /// was already deleted. It needs format level 2.
    erase: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Upsert,
    Delete,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum TextOrInteger {
    Text(String),
    Integer(u64),
}
