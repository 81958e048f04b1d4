//! How a handler adds to the event that is recorded for its request.

use scrollgate_protocol::Tenant;

/// A response extension that names what a change has acted on, if the request's path does not.
#[derive(Clone)]
pub struct EventSubject {
    /// `None` keeps the tenant that the path or the credential names.
    pub tenant: Option<Tenant>,
    /// A name or an id, and never a secret or a URL.
    pub target: String,
}

impl EventSubject {
    pub fn target(target: impl Into<String>) -> Self {
        Self { tenant: None, target: target.into() }
    }
}
