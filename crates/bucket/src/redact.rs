//! Removes credentials from the text of errors.

use std::{env, error::Error};

use url::Url;

/// A shorter value is a switch such as `true`, and replacing it would garble the message.
const MIN_SECRET_BYTES: usize = 6;

/// Describes `error` and its causes, without the credentials in URLs or in the environment.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()) {
        // Most of the library's errors already repeat their cause.
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text += if text.is_empty() { "" } else { ": " };
            text += &cause;
        }
    }
    let secrets = env::vars_os().filter_map(|(name, value)| {
        let value = value.into_string().ok()?;
        is_secret_variable(name.to_str()?, &value).then_some(value)
    });
    redact(text, secrets)
}

fn is_secret_variable(name: &str, value: &str) -> bool {
    let has_any = |words: [&str; 3]| words.iter().any(|word| name.contains(word));
    let prefixes = ["AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT"];
    let is_key = has_any(["KEY", "SECRET", "TOKEN"]) && !name.ends_with("_FILE");
    // A variable that should name a file may have been given the file's contents. The library then
    // repeats them as the path that it could not open.
    let may_be_contents =
        has_any(["_FILE", "CREDENTIALS", "SERVICE_ACCOUNT"]) && !value.starts_with('/');
    prefixes.iter().any(|prefix| name.starts_with(prefix)) && (is_key || may_be_contents)
}

fn redact(mut text: String, secrets: impl Iterator<Item = String>) -> String {
    for secret in secrets.filter(|secret| secret.trim().len() >= MIN_SECRET_BYTES) {
        text = text.replace(secret.trim(), "[redacted]");
    }
    let words = text.split_whitespace().map(|word| match Url::parse(word) {
        Ok(url) if url.has_host() => {
            format!("{}{}", url.origin().ascii_serialization(), url.path())
        }
        _ => word.into(),
    });
    Vec::from_iter(words).join(" ")
}

/// Returns the code in the XML body of an error response, such as `AccessDenied`. The rest of the body
/// can repeat the request's headers, which include the session token.
pub fn error_code(body: &[u8]) -> Option<String> {
    let body = String::from_utf8_lossy(body);
    let code = body.split_once("<Code>")?.1.split_once("</Code>")?.0;
    (code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_alphabetic())).then(|| code.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_and_the_credentials_in_urls_are_removed() {
        let text = "GET https://me:password@example.com:8/a?sig=signature failed: bad key hunter22";
        assert_eq!(
            redact(text.into(), ["hunter22\n", "a"].into_iter().map(String::from)),
            "GET https://example.com:8/a failed: bad key [redacted]"
        );
    }
}
