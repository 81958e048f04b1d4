//! The portal's settings. Some of them end up in a response header or a style sheet, so each is
//! validated when the configuration is read.

use std::{fmt, str::FromStr};

use scrollgate_protocol::limits::KIB;
use serde::Deserialize;
use url::Url;

use super::Branding;

const MAX_NAME_CHARS: usize = 100;
const MAX_LOGO_BYTES: usize = 64 * KIB;

/// The `[portal]` table of the configuration file.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PortalSettings {
    name: Option<Name>,
    logo: Option<Logo>,
    #[serde(alias = "colour")]
    color: Option<Color>,
    frame_origins: Vec<FrameOrigin>,
}

impl PortalSettings {
    pub(super) fn branding(&self) -> Branding {
        Branding {
            name: self.name.clone().map(|name| name.0),
            logo: self.logo.as_ref().map(|logo| logo.url.to_string()),
            color: self.color.clone().map(|color| color.0),
        }
    }

    /// Returns the value of the `frame-ancestors` directive in the page's Content Security Policy.
    pub(crate) fn frame_ancestors(&self) -> String {
        let origins: Vec<_> = self.frame_origins.iter().map(|origin| &*origin.0).collect();
        if origins.is_empty() { "'none'".into() } else { origins.join(" ") }
    }

    /// Returns the value of the `img-src` directive, which must allow the logo.
    pub(crate) fn image_sources(&self) -> String {
        self.logo.as_ref().map_or("'self'".into(), |logo| format!("'self' {}", logo.source))
    }
}

/// Returns whether the URL has the scheme `http` or `https`, and no user name or password.
fn is_plain_http(url: &Url) -> bool {
    ["http", "https"].contains(&url.scheme())
        && url.username().is_empty()
        && url.password().is_none()
}

/// Returns a URL's origin as a source in a Content Security Policy. A URL's host may contain `;`, `,`
/// and `'`, which mean something in a policy, so only the characters of host names are accepted.
fn policy_source(url: &Url) -> Option<String> {
    let host = url.host_str()?;
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    let is_valid = host.strip_prefix("*.").unwrap_or(host).bytes().all(is_safe);
    (is_valid && is_plain_http(url)).then(|| url.origin().ascii_serialization())
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_valid = (1..=MAX_NAME_CHARS).contains(&name.chars().count())
            && !name.contains(char::is_control);
        is_valid.then_some(Self(name)).ok_or_else(|| {
            format!("portal.name must be one line of 1 to {MAX_NAME_CHARS} characters")
        })
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Logo {
    url: Url,
    /// What a Content Security Policy must allow for the image to load.
    source: String,
}

impl TryFrom<String> for Logo {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let invalid = "portal.logo must be an https://, http:// or data:image/ URL of up to 64 KiB";
        let url = Url::parse(&text).ok().filter(|_| text.len() <= MAX_LOGO_BYTES).ok_or(invalid)?;
        let is_inline = url.as_str().starts_with("data:image/");
        let source = if is_inline { "data:".into() } else { policy_source(&url).ok_or(invalid)? };
        Ok(Self { url, source })
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Color(String);

impl TryFrom<String> for Color {
    type Error = &'static str;

    fn try_from(color: String) -> Result<Self, Self::Error> {
        let is_valid = color.strip_prefix('#').is_some_and(|digits| {
            matches!(digits.len(), 3 | 6) && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
        });
        is_valid.then_some(Self(color)).ok_or("portal.color must be written as #rgb or #rrggbb")
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct FrameOrigin(String);

impl TryFrom<String> for FrameOrigin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_origin =
            |url: &Url| url.path() == "/" && url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(&text).ok().filter(is_origin);
        url.as_ref().and_then(policy_source).map(Self).ok_or(
            "portal.frame_origins must list origins, such as https://app.example.com or \
             https://*.example.com",
        )
    }
}

/// The URL at which tenants reach the public listener. Its text has no slash at the end.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicUrl(String);

impl PublicUrl {
    /// Returns the URL of a listener that is not behind a proxy.
    pub fn of_listener(address: std::net::SocketAddr) -> Self {
        Self(format!("http://{address}"))
    }
}

impl FromStr for PublicUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_base =
            |url: &Url| is_plain_http(url) && url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(text).ok().filter(is_base).ok_or(
            "expected a URL such as https://example.com/feeds, without a password, query or fragment",
        )?;
        Ok(Self(url.as_str().trim_end_matches('/').into()))
    }
}

impl TryFrom<String> for PublicUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for PublicUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(settings: Value) -> serde_json::Result<PortalSettings> {
        serde_json::from_value(settings)
    }

    #[test]
    fn portal_settings_become_sources_of_a_security_policy() {
        let unset = PortalSettings::default();
        assert_eq!([unset.frame_ancestors(), unset.image_sources()], ["'none'", "'self'"]);
        let origins = ["https://App.example.com:443/", "http://*.example.com:3000"];
        let logo = "https://cdn.example.com/a;b,c'.png";
        let settings = parse(json!({ "logo": logo, "frame_origins": origins })).unwrap();
        assert_eq!(settings.frame_ancestors(), "https://app.example.com http://*.example.com:3000");
        assert_eq!(settings.image_sources(), "'self' https://cdn.example.com");
        let inline = parse(json!({ "logo": "data:image/png;base64,AAAA" })).unwrap();
        assert_eq!(inline.image_sources(), "'self' data:");
    }

    #[test]
    fn portal_settings_that_are_more_than_a_value_are_refused() {
        for (setting, value) in [
            ("name", json!("")),
            ("name", json!("two\nlines")),
            ("name", json!("x".repeat(101))),
            ("logo", json!("javascript:alert(1)")),
            ("logo", json!("data:text/html,x")),
            ("logo", json!("https://user:password@example.com/logo.png")),
            ("logo", json!("https://example.com;sandbox/logo.png")),
            ("color", json!("red")),
            ("color", json!("#fff;}")),
            ("frame_origins", json!(["*"])),
            ("frame_origins", json!(["https://*"])),
            ("frame_origins", json!(["https://example.com/app"])),
            ("frame_origins", json!(["https://example.com;sandbox"])),
            ("frame_origins", json!(["https://a.example https://b.example"])),
        ] {
            let error = parse(json!({ setting: value })).err().map(|error| error.to_string());
            assert!(error.is_some_and(|error| error.contains(setting)), "{setting} = {value}");
        }
    }
}
