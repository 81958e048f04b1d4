//! Error responses in the format of RFC 9457 (`application/problem+json`).

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use scrollgate_protocol::Tenant;
use scrollgate_runtime::{Classify, ErrorClass};
use serde::Serialize;
use utoipa::ToSchema;

/// Identifies the kind of error. The codes are stable, so a client can act on them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidCursor,
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Timeout,
    Rejected,
    NotEmpty,
    UpgradeRequired,
    CursorExpired,
    TooLarge,
    RateLimited,
    FeedLoading,
    Unavailable,
}

impl Code {
    /// Creates a problem with this code. `detail` should state the cause, and what to do next.
    pub fn because(self, detail: impl ToString) -> Problem {
        Problem { code: self, detail: detail.to_string(), shard: None }
    }

    fn status(self) -> StatusCode {
        match self {
            Self::InvalidCursor | Self::InvalidRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::Timeout => StatusCode::REQUEST_TIMEOUT,
            Self::Rejected | Self::NotEmpty | Self::UpgradeRequired => StatusCode::CONFLICT,
            Self::CursorExpired => StatusCode::GONE,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::FeedLoading | Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// An error that a handler returns to its client. Create one with [`Code::because`].
#[derive(Debug)]
pub struct Problem {
    code: Code,
    detail: String,
    shard: Option<ForShard>,
}

/// A response extension which asks the gateway's forwarding middleware to discard the response, and
/// to forward the request to another shard.
#[derive(Debug, Clone)]
pub struct ForShard {
    pub shard: u32,
    /// The tenant against whose memory limit the relayed response counts.
    pub tenant: Tenant,
}

/// The body of every error response, in the format of RFC 9457.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub struct ProblemBody {
    /// The reason phrase of the HTTP status, such as `Not Found`.
    title: &'static str,
    /// The HTTP status code.
    status: u16,
    code: Code,
    /// What went wrong, and what to do next.
    detail: String,
}

impl Problem {
    pub fn code(&self) -> Code {
        self.code
    }

    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Marks the request for forwarding to another shard. See [`ForShard`].
    pub fn for_shard(self, shard: u32, tenant: Tenant) -> Self {
        Self { shard: Some(ForShard { shard, tenant }), ..self }
    }

    /// Creates a 503 problem whose detail is `cause`, followed by the advice to try again.
    pub fn retry_later(cause: impl std::fmt::Display) -> Self {
        Code::Unavailable.because(format_args!("{cause}; try again"))
    }

    /// Converts the problem into a response, and adds the fields of `extra_fields` to its body.
    pub fn into_response_with(self, extra_fields: impl Serialize) -> Response {
        #[derive(Serialize)]
        struct Extended<T> {
            #[serde(flatten)]
            problem: ProblemBody,
            #[serde(flatten)]
            extra_fields: T,
        }

        let Self { code, detail, shard } = self;
        let status = code.status();
        let title = status.canonical_reason().unwrap_or_default();
        let problem = ProblemBody { title, status: status.as_u16(), code, detail };
        let body = axum::Json(Extended { problem, extra_fields });
        let mut response =
            (status, [(CONTENT_TYPE, "application/problem+json")], body).into_response();
        response.headers_mut().extend(match code {
            Code::Unauthorized => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            Code::RateLimited | Code::FeedLoading | Code::Unavailable => {
                Some((RETRY_AFTER, HeaderValue::from_static("1")))
            }
            _ => None,
        });
        if let Some(shard) = shard {
            response.extensions_mut().insert(shard);
        }
        response
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        self.into_response_with(())
    }
}

/// The one place where the other crates' errors become HTTP responses.
///
/// The text of a `Transient` or `NeedsOperator` error may name topics and brokers. A route for
/// tenants must replace such an error with a general one.
impl<E: Classify> From<E> for Problem {
    fn from(error: E) -> Self {
        match error.class() {
            ErrorClass::InvalidInput => Code::InvalidRequest.because(error),
            ErrorClass::UpgradeRequired => Code::UpgradeRequired.because(error),
            ErrorClass::Lagging => Self::retry_later(error),
            ErrorClass::Transient => {
                crate::in_request_span(|| tracing::warn!(%error, "a request failed"));
                Self::retry_later(error)
            }
            ErrorClass::NeedsOperator => {
                crate::in_request_span(|| tracing::warn!(%error, "a request failed"));
                Code::Unavailable.because(error)
            }
            ErrorClass::DamagedFeed => Code::Unavailable
                .because(format_args!("{error}; keep your copy, and report this to the provider")),
            ErrorClass::LocalStore => {
                crate::in_request_span(
                    || tracing::error!(%error, "could not read the local store"),
                );
                Self::retry_later("this node could not read its local store")
            }
        }
    }
}
