//! HTTP building blocks that the gateway's routes, the ingest routes and the sources share. The
//! crate defines no routes, and knows nothing about the log or the view.
//!
//! - [`Problem`] is the error type of every handler, and becomes an RFC 9457 response. Errors of
//!   other crates convert into it through [`scrollgate_runtime::Classify`].
//! - [`Query`], [`Path`] and [`Json`] replace axum's extractors of the same names, so that invalid
//!   input also gets a [`Problem`].
//! - [`BodyReader`] reads a request body, and times out a client that sends it too slowly.
//! - [`Tokens`] finds the [`Operator`] whose token a request has, and checks its role.
//! - [`EventSubject`] lets a handler add to its request's event.
//! - [`Prefer`] parses the `Prefer` header.
//! - [`ListParameters`] and [`next_link`] paginate a response. [`find_next_link`] is for code that
//!   reads a paginated response.
//! - [`middleware()`] turns a function into a layer that is cheap to clone.
//! - [`observe()`] is the middleware for request ids, tracing and the latency metric.
//!
//! The crate starts no threads or tasks. It never puts a request's URL into a log, a span or a
//! metric, because a URL can contain a credential.

mod body;
mod event;
mod extract;
mod link;
mod list;
mod middleware;
mod observe;
mod prefer;
mod problem;
mod tokens;

pub use body::{BodyReader, ClientTimeout, discard_body};
pub use event::EventSubject;
pub use extract::{Json, LargeJson, NoParameters, Path, Query};
pub use link::{MalformedLink, find_next_link};
pub use list::{ListParameters, next_link, page_size};
pub use middleware::{Next, RouteService, middleware};
pub use observe::{Caller, in_request_span, observe, observe_without_span};
pub use prefer::{PREFERENCE_APPLIED, Prefer};
pub use problem::{Code, ForShard, Problem, ProblemBody};
pub use tokens::{Operator, TokenRole, Tokens, bearer};
