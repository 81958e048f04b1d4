//! Serves the static files of the web console and of the tenant portal. They are compiled into the
//! binary.
//!
//! These routes need no authentication and no started node, because the files contain no data. A
//! page loads its data from the other routes with its user's token, and retries until they answer.

use axum::{
    http::{
        HeaderValue,
        header::{
            CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
            X_CONTENT_TYPE_OPTIONS,
        },
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use scrollgate_web::{Code, NoParameters, Path, Problem, Query};
use tower_http::set_header::SetResponseHeaderLayer;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::portal::PortalSettings;

/// Files by their names.
type Directory = &'static [(&'static str, &'static str)];

macro_rules! directory {
    ($directory:literal: $($file:literal)*) => {
        &[$(($file, include_str!(concat!("../console/", $directory, "/", $file)))),*]
    };
}

const COMMON: Directory = directory!("common":
    "actions.js" "api.js" "changes.js" "components.css" "components.js" "consumers.js" "dom.js"
    "feeds.js" "hints.js" "json.js" "keys.js" "layout.css" "lists.js" "page.js" "resource.js"
    "scope.js" "secrets.js" "shell.js"
);
const ADMIN: Directory = directory!("admin":
    "faults.js" "health.js" "icon.svg" "index.html" "lists.js" "main.js" "operator.js"
    "overview.js" "partners.js" "tenant.js" "throughput.js"
);
const PORTAL: Directory = directory!("portal":
    "brand.js" "collections.js" "connect.js" "icon.svg" "index.html" "lists.js" "main.js"
    "session.js" "snippets.js"
);

/// Returns the console's routes, for the private listener. The redirects are relative, so that they
/// work behind a proxy that adds a path prefix.
pub fn console_routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(console))
        .routes(routes!(console_file))
        .route("/", get(async || Redirect::temporary("console")))
        .route("/console/", get(async || Redirect::temporary("../console")))
        .route_layer(security_policy("'self'", "'none'"))
}

/// Returns the routes of the portal's page, for the public listener.
pub fn portal_page_routes(settings: &PortalSettings) -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(portal))
        .routes(routes!(portal_file))
        .route("/portal/", get(async || Redirect::temporary("../portal")))
        .route_layer(security_policy(&settings.image_sources(), &settings.frame_ancestors()))
}

/// Sets the Content Security Policy. A page may load code and data only from its own origin, and
/// cannot assign strings as HTML, so data that it displays cannot run as a script.
fn security_policy(images: &str, frame_ancestors: &str) -> SetResponseHeaderLayer<HeaderValue> {
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src {images}; base-uri 'none'; form-action 'none'; \
         frame-ancestors {frame_ancestors}; require-trusted-types-for 'script'"
    );
    let policy = policy.try_into().expect("the settings have been validated");
    SetResponseHeaderLayer::overriding(CONTENT_SECURITY_POLICY, policy)
}

fn static_file(directory: Directory, name: &str) -> Result<Response, Problem> {
    let found = directory.iter().find(|(candidate, _)| *candidate == name);
    let (_, text) = found.ok_or_else(|| Code::NotFound.because("there is no such file"))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, content_type),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, *text).into_response())
}

/// Open the web console
#[utoipa::path(
    get, path = "/console", tag = "operations",
    responses((
        status = 200, body = String, content_type = "text/html",
        description = "The console's page, which asks for an operator's token.",
    )),
)]
async fn console(_: Query<NoParameters>) -> Result<Response, Problem> {
    static_file(ADMIN, "index.html")
}

/// Get a file of the web console
#[utoipa::path(
    get, path = "/console/{directory}/{file}", tag = "operations",
    params(
        ("directory" = String, Path, description = "`admin` or `common`."),
        ("file" = String, Path, description = "The file's name, such as `dom.js`."),
    ),
    responses((
        status = 200, description = "A script, a style sheet or an image.",
        content((String = "text/javascript"), (String = "text/css"), (String = "image/svg+xml")),
    )),
)]
async fn console_file(
    Path((directory, file)): Path<(String, String)>,
    _: Query<NoParameters>,
) -> Result<Response, Problem> {
    match directory.as_str() {
        "admin" => static_file(ADMIN, &file),
        "common" => static_file(COMMON, &file),
        _ => static_file(&[], &file),
    }
}

/// Open the tenant portal
#[utoipa::path(
    get, path = "/portal", tag = "portal",
    responses((
        status = 200, body = String, content_type = "text/html",
        description = "The portal's page, which takes its token from the URL's fragment.",
    )),
)]
async fn portal(_: Query<NoParameters>) -> Result<Response, Problem> {
    static_file(PORTAL, "index.html")
}

/// Get a file of the tenant portal
#[utoipa::path(
    get, path = "/portal/{directory}/{file}", tag = "portal",
    params(
        ("directory" = String, Path, description = "`portal` or `common`."),
        ("file" = String, Path, description = "The file's name, such as `dom.js`."),
    ),
    responses((
        status = 200, description = "A script, a style sheet or an image.",
        content((String = "text/javascript"), (String = "text/css"), (String = "image/svg+xml")),
    )),
)]
async fn portal_file(
    Path((directory, file)): Path<(String, String)>,
    _: Query<NoParameters>,
) -> Result<Response, Problem> {
    match directory.as_str() {
        "portal" => static_file(PORTAL, &file),
        "common" => static_file(COMMON, &file),
        _ => static_file(&[], &file),
    }
}
