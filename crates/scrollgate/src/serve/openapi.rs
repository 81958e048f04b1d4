//! Builds the OpenAPI document from the annotations on every crate's routes, and serves it.

mod generators;

use std::sync::LazyLock;

use axum::Json;
use scrollgate_web::{NoParameters, Query};
use serde_json::{Value, json};
use utoipa::openapi::{
    Content, Info, OpenApi, Paths, Ref, ResponseBuilder,
    security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::operations::{node_routes, process_routes};

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(openapi))
}

/// Get this OpenAPI document
#[utoipa::path(get, path = "/openapi.json", tag = "public", responses((status = 200, body = Object, description = "The document, in OpenAPI 3.1 format.")))]
async fn openapi(_: Query<NoParameters>) -> Json<&'static Value> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
        let mut document = json!(build_document());
        generators::adapt(&mut document);
        document
    });
    Json(&DOCUMENT)
}

/// Describes the routes of both listeners and both roles, whichever roles this node has.
fn build_document() -> OpenApi {
    let mut info = Info::new("scrollgate", env!("CARGO_PKG_VERSION"));
    let listeners = "Routes tagged `admin`, `ingest` or `operations` are on the private listener.";
    info.description = Some(listeners.into());
    let mut document = OpenApi::new(info, Paths::new());
    document.merge(scrollgate_gateway::tenant_routes().into_openapi());
    document.merge(scrollgate_ingest::routes().into_openapi());
    document.merge(scrollgate_gateway::admin_routes().into_openapi());
    document.merge(scrollgate_gateway::console_routes().into_openapi());
    document.merge(scrollgate_gateway::portal_page_routes(&Default::default()).into_openapi());
    document.merge(scrollgate_ingest::admin_routes().into_openapi());
    document.merge(scrollgate_sources::routes().into_openapi());
    document.merge(scrollgate_sources::admin_routes().into_openapi());
    document.merge(super::deployment::routes().into_openapi());
    document.merge(process_routes().into_openapi());
    document.merge(node_routes().into_openapi());
    document.merge(routes().into_openapi());
    for name in ["key", "portal_token", "ingest_token", "admin_token"] {
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme(name, bearer);
    }
    add_default_error_responses(&mut document);
    document
}

/// Adds a `default` response to each operation, because any route can return an error in the
/// `application/problem+json` format.
fn add_default_error_responses(document: &mut OpenApi) {
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem =
        ResponseBuilder::new().description("An error, described by a problem details object.");
    let problem = problem.content("application/problem+json", content).build();
    for path in document.paths.paths.values_mut() {
        let operations =
            [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.entry("default".into()).or_insert(problem.clone().into());
        }
    }
}
