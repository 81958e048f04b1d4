//! For each route: which role it needs, and which event it records.
//!
//! A route that is not listed here is safe by default. Under `/admin` it needs the role `admin`, and a
//! request that could change something, or that names a tenant, is recorded under its method and route.

use axum::http::Method;
use scrollgate_services::{KEY_REVOKE_ACTION, PARTNER_KEY_REVOKE_ACTION, UPGRADE_ACTION};
use scrollgate_web::{Operator, TokenRole, Tokens};

/// The admin routes that `support` may `GET`. They change nothing, and show it no secret.
const SUPPORT_ROUTES: &[&str] = &[
    "/admin/collections",
    "/admin/collections/{name}",
    "/admin/collections/{name}/projections",
    "/admin/collections/{name}/projections/{projection}",
    "/admin/consumers",
    "/admin/damage",
    "/admin/events",
    "/admin/keys",
    "/admin/lanes",
    "/admin/rejects",
    "/admin/sources",
    "/admin/tenants",
    "/admin/tenants/{tenant}/feed",
    "/admin/tenants/{tenant}/feed/{collection}",
    "/admin/tenants/{tenant}/feed/{collection}/digests",
    "/admin/tenants/{tenant}/feed/{collection}/objects",
    "/admin/tenants/{tenant}/hints",
    "/admin/tenants/{tenant}/keys",
    "/admin/topics",
    "/admin/upgrade",
    "/admin/whoami",
];

/// The start of the routes with which an operator acts on one tenant. Most of them continue like a
/// public route, and then record the same action.
const ON_BEHALF: &str = "/admin/tenants/{tenant}";

/// The action of each method and route. A route under [`ON_BEHALF`] is listed without that prefix.
const ACTIONS: &[(&str, &str, &str)] = &[
    ("PUT", "/admin/collections/{name}", "collection.put"),
    ("DELETE", "/admin/collections/{name}", "collection.remove"),
    ("PUT", "/admin/collections/{name}/projections/{projection}", "projection.put"),
    ("DELETE", "/admin/collections/{name}/projections/{projection}", "projection.remove"),
    ("POST", "/admin/keys", "partner_key.create"),
    ("PATCH", "/admin/keys/{id}", "partner_key.change"),
    ("DELETE", "/admin/keys/{id}", PARTNER_KEY_REVOKE_ACTION),
    ("GET", "/admin/export", "deployment.export"),
    ("POST", "/admin/import", "deployment.import"),
    ("POST", "/admin/backup", "deployment.export"),
    ("POST", "/admin/backup/saved", "deployment.backup"),
    ("POST", "/admin/restore", "deployment.import"),
    ("POST", "/admin/upgrade", UPGRADE_ACTION),
    ("POST", "/admin/topics/{topic}/recover", "topic.recover"),
    ("POST", "/admin/sources/{name}/resync", "source.resync"),
    ("POST", "/admin/sources/{name}/holds/{id}/confirm", "source.confirm_deletes"),
    ("GET", "/admin/rejects", "reject.list"),
    ("POST", "/admin/ingest", "feed.write"),
    ("POST", "/ingest", "feed.write"),
    ("DELETE", "", "tenant.erase"),
    ("POST", "/portal", "portal.create"),
    ("GET", "/portal/session", "portal.open"),
    ("GET", "/feed", "feed.list"),
    ("GET", "/feed/{collection}", "feed.read"),
    ("DELETE", "/feed/{collection}", "feed.empty"),
    ("PUT", "/feed/{collection}/state", "feed.set_state"),
    ("GET", "/feed/{collection}/digests", "digest.read"),
    ("GET", "/feed/{collection}/objects", "object.read"),
    ("GET", "/feed/{collection}/schema", "schema.read"),
    ("GET", "/keys", "key.list"),
    ("POST", "/keys", "key.create"),
    ("DELETE", "/keys/{id}", KEY_REVOKE_ACTION),
    ("GET", "/hints", "hint.list"),
    ("POST", "/hints", "hint.add"),
    ("DELETE", "/hints/{id}", "hint.remove"),
    ("GET", "/consumers", "consumer.list"),
    ("GET", "/tenants", "tenant.list"),
];

/// When a request's event is recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recording {
    /// Before the handler runs, and for every request.
    Change,
    /// Before a successful response is sent, unless the same read was recorded recently.
    Read,
}

/// What the policy needs to know about a request.
pub struct Route<'a> {
    method: &'a Method,
    /// The route's pattern, without the prefix of forwarded requests.
    pattern: &'a str,
    /// Whether the query has `mode=repair`.
    is_repair: bool,
}

impl<'a> Route<'a> {
    pub fn new(method: &'a Method, pattern: &'a str, is_repair: bool) -> Self {
        let forwarded = pattern.strip_prefix(scrollgate_gateway::FORWARDED_PATH_PREFIX);
        Self {
            // The handler of `GET` also serves `HEAD`.
            method: if method == Method::HEAD { &Method::GET } else { method },
            pattern: forwarded.unwrap_or(pattern),
            is_repair,
        }
    }

    /// Returns whether the route writes changes to feeds.
    pub fn is_ingest(&self) -> bool {
        matches!(self.pattern, "/ingest" | "/admin/ingest")
    }

    /// Returns the role that the route needs, or `None` if it is not for operators.
    pub fn needed_role(&self) -> Option<TokenRole> {
        match self.pattern {
            "/ingest" if !self.is_repair => Some(TokenRole::Ingest),
            "/ingest" | "/occupant/{name}" => Some(TokenRole::Admin),
            pattern if self.method == Method::GET && SUPPORT_ROUTES.contains(&pattern) => {
                Some(TokenRole::Support)
            }
            pattern => pattern.starts_with("/admin/").then_some(TokenRole::Admin),
        }
    }

    /// Returns how an operator's request is recorded, if it is.
    pub fn recording_for(&self, operator: &Operator) -> Option<Recording> {
        match self.pattern {
            // Ordinary writes with the shared tokens are the provider's data, and far too many.
            "/ingest" if !self.is_repair && Tokens::is_shared(operator) => None,
            // These requests work only between two of `/admin/restore`, which are recorded.
            "/admin/restore/lines" => None,
            "/admin/export" => Some(Recording::Change),
            _ if self.method != Method::GET => Some(Recording::Change),
            "/admin/rejects" => Some(Recording::Read),
            pattern => pattern.starts_with(ON_BEHALF).then_some(Recording::Read),
        }
    }

    /// Returns how a request with a portal token is recorded, if it is.
    pub fn recording_for_portal(&self) -> Option<Recording> {
        match self.pattern {
            // A consumer sends its reports by itself, and they change nothing that a tenant owns.
            "/feed/{collection}/report" => None,
            _ if self.method == Method::GET => Some(Recording::Read),
            _ => Some(Recording::Change),
        }
    }

    pub fn action(&self) -> String {
        if self.is_ingest() && self.is_repair {
            return "feed.repair".into();
        }
        let short = self.pattern.strip_prefix(ON_BEHALF).unwrap_or(self.pattern);
        let listed = ACTIONS
            .iter()
            .find(|&&(method, route, _)| method == self.method.as_str() && route == short);
        listed.map_or_else(|| format!("{} {}", self.method, self.pattern), |row| row.2.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unlisted_admin_route_is_denied_to_support_and_is_recorded() {
        let operator = Operator { name: "ada".into(), role: TokenRole::Admin };
        for (method, pattern, recording) in [
            (Method::GET, "/admin/new", None),
            (Method::POST, "/admin/new", Some(Recording::Change)),
            (Method::GET, "/forwarded/admin/tenants/{tenant}/new", Some(Recording::Read)),
        ] {
            let route = Route::new(&method, pattern, false);
            assert_eq!(route.needed_role(), Some(TokenRole::Admin));
            assert_eq!(route.recording_for(&operator), recording);
        }
        assert_eq!(Route::new(&Method::POST, "/admin/new", false).action(), "POST /admin/new");
    }
}
