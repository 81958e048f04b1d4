//! Verifying webhooks. Every scheme is an HMAC-SHA256.

use anyhow::{Context, Result};
use axum::http::HeaderMap;
use data_encoding::{BASE64, Encoding, HEXLOWER_PERMISSIVE};
use hmac::{Hmac, KeyInit, Mac};
use scrollgate_protocol::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use sha2::Sha256;

const TOLERANCE_SECONDS: u64 = 300;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    StandardWebhooks,
    Stripe,
    Github,
    Shopify,
}

/// What a request says about its signature.
struct Claim<'a> {
    /// What is signed before the body.
    prefix: String,
    time: Option<&'a str>,
    signatures: Vec<&'a str>,
    encoding: Encoding,
}

impl Scheme {
    /// Standard Webhooks decodes its secret. Stripe's looks the same, and is taken whole.
    pub fn key(self, secret: &SecretString) -> Result<Vec<u8>> {
        let secret = secret.expose_secret();
        match self {
            Self::StandardWebhooks => BASE64
                .decode(secret.trim_start_matches("whsec_").as_bytes())
                .ok()
                .context("the secret is not base64"),
            _ => Ok(secret.into()),
        }
    }

    fn claim(self, headers: &HeaderMap) -> Option<Claim<'_>> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let of_body = |signature, encoding| Claim {
            prefix: String::new(),
            time: None,
            signatures: vec![signature],
            encoding,
        };
        Some(match self {
            Self::StandardWebhooks => {
                let (id, time) = (header("webhook-id")?, header("webhook-timestamp")?);
                let signatures = header("webhook-signature")?
                    .split(' ')
                    .filter_map(|it| it.strip_prefix("v1,"))
                    .collect();
                Claim {
                    prefix: format!("{id}.{time}."),
                    time: Some(time),
                    signatures,
                    encoding: BASE64,
                }
            }
            Self::Stripe => {
                let parts = header("stripe-signature")?.split(',').map(str::trim);
                let time = parts.clone().find_map(|part| part.strip_prefix("t="))?;
                let signatures = parts.filter_map(|part| part.strip_prefix("v1=")).collect();
                Claim {
                    prefix: format!("{time}."),
                    time: Some(time),
                    signatures,
                    encoding: HEXLOWER_PERMISSIVE,
                }
            }
            Self::Github => of_body(
                header("x-hub-signature-256")?.strip_prefix("sha256=")?,
                HEXLOWER_PERMISSIVE,
            ),
            Self::Shopify => of_body(header("x-shopify-hmac-sha256")?, BASE64),
        })
    }

    pub fn verify(
        self,
        secrets: &[SecretString],
        headers: &HeaderMap,
        body: &[u8],
        now: Timestamp,
    ) -> Result<(), &'static str> {
        let Claim { prefix, time, signatures, encoding } =
            self.claim(headers).ok_or("the signature's headers are missing")?;
        let is_timely = |time: &str| {
            time.parse()
                .is_ok_and(|seconds: u64| seconds.abs_diff(now.0 / 1000) <= TOLERANCE_SECONDS)
        };
        if !time.is_none_or(is_timely) {
            return Err("the signature's time is over 5 minutes off");
        }
        let signatures: Vec<_> =
            signatures.iter().filter_map(|text| encoding.decode(text.as_bytes()).ok()).collect();
        let mut macs = secrets
            .iter()
            .filter_map(|secret| Hmac::<Sha256>::new_from_slice(&self.key(secret).ok()?).ok());
        let has_signed = |mac: Hmac<Sha256>| {
            let mac = mac.chain_update(&prefix).chain_update(body);
            signatures.iter().any(|signature| mac.clone().verify_slice(signature).is_ok())
        };
        macs.any(has_signed).then_some(()).ok_or("the signature does not fit the source's secret")
    }
}
