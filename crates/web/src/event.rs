//! How a handler adds to the event that is recorded for its request.

use scrollgate_protocol::Tenant;

/// A response extension that names what a change has acted on, if the request's path does not.
#[derive(Clone, Default)]
pub struct EventSubject {
    /// `None` keeps the tenant that the path or the credential names.
    pub tenant: Option<Tenant>,
    /// A name or an id, and never a secret or a URL. `None` keeps the target that the path names.
    pub target: Option<String>,
}

impl EventSubject {
    pub fn target(target: impl Into<String>) -> Self {
        Self { tenant: None, target: Some(target.into()) }
    }
}
