//! The console's files. They hold no data: the page asks the admin routes, with the user's token.

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::{IntoResponse, Response},
};
use scrollgate_web::{Code, NoParameters, Path, Problem, Query};

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

fn respond(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

/// The console
#[utoipa::path(get, path = "/console", tag = "operations", responses((status = 200, description = "A page that asks for the admin token.")))]
pub async fn console(_: Query<NoParameters>) -> Response {
    respond("text/html; charset=utf-8", include_str!("../console/index.html"))
}

/// A part of the console
#[utoipa::path(
    get, path = "/console/{file}", tag = "operations", params(("file" = String, Path)),
    responses((status = 200, description = "A script, a style sheet or an image.")),
)]
pub async fn console_file(
    Path(file): Path<String>,
    _: Query<NoParameters>,
) -> Result<Response, Problem> {
    Ok(match file.as_str() {
        "api.js" => respond(SCRIPT, include_str!("../console/api.js")),
        "dom.js" => respond(SCRIPT, include_str!("../console/dom.js")),
        "lists.js" => respond(SCRIPT, include_str!("../console/lists.js")),
        "main.js" => respond(SCRIPT, include_str!("../console/main.js")),
        "overview.js" => respond(SCRIPT, include_str!("../console/overview.js")),
        "tenant.js" => respond(SCRIPT, include_str!("../console/tenant.js")),
        "icon.svg" => respond("image/svg+xml", include_str!("../console/icon.svg")),
        "style.css" => respond("text/css; charset=utf-8", include_str!("../console/style.css")),
        _ => return Err(Code::NotFound.because("the console is at /console")),
    })
}
