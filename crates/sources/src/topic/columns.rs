//! Turning Debezium's encodings of columns into what a person expects.

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, TimeDelta};
use data_encoding::BASE64;
use num_bigint::{BigInt, Sign};
use scrollgate_protocol::json::{Value, quote};
use serde::Deserialize;

use crate::json;

const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The same in a `uuid[]`.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
/// PostgreSQL's own limit on a scale.
const LARGEST_SCALE: i32 = 16_383;

/// Whether a column holds Debezium's marker in place of its value.
pub fn is_unavailable(value: &str) -> bool {
    let is_marker = |value: &str| {
        let as_map = || json::object([(UNAVAILABLE, quote(UNAVAILABLE))]);
        let text = json::string(value).unwrap_or_else(|| value.into());
        text == UNAVAILABLE
            || text == BASE64.encode(UNAVAILABLE.as_bytes())
            || (text.starts_with('{') && text == as_map())
    };
    match json::items(value).as_deref() {
        Some([only]) => {
            is_marker(only) || json::string(only).is_some_and(|it| it == UNAVAILABLE_UUID)
        }
        Some(items) => items.iter().map(|item| item.parse().ok()).eq(UNAVAILABLE.bytes().map(Some)),
        None => is_marker(value),
    }
}

/// A Kafka Connect schema. The default one changes nothing.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Schema {
    name: Option<String>,
    field: Option<String>,
    fields: Vec<Schema>,
    items: Option<Box<Schema>>,
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    scale: Option<String>,
}

impl Schema {
    pub fn field(&self, name: &str) -> &Self {
        static UNKNOWN: Schema = Schema {
            name: None,
            field: None,
            fields: Vec::new(),
            items: None,
            parameters: Parameters { scale: None },
        };
        self.fields.iter().find(|it| it.field.as_deref() == Some(name)).unwrap_or(&UNKNOWN)
    }

    /// From JSON text to JSON text.
    pub fn convert(&self, value: &str) -> Result<String> {
        if let Some((schema, items)) =
            self.items.as_ref().and_then(|schema| Some((schema, json::items(value)?)))
        {
            let items: Result<Vec<_>> =
                items.into_iter().map(|item| schema.convert(item)).collect();
            return Ok(format!("[{}]", items?.join(",")));
        }
        let name = self.name.as_deref().unwrap_or_default();
        let name = ["io.debezium.", "org.apache.kafka.connect."]
            .iter()
            .find_map(|maker| name.strip_prefix(maker));
        let name = name.and_then(|name| name.rsplit('.').next()).unwrap_or_default();
        let in_nanos =
            |unit: i128| value.parse::<i128>().ok().and_then(|count| count.checked_mul(unit));
        let converted = match name {
            "Decimal" if value.starts_with('"') => {
                Some(decimal(value, self.parameters.scale.as_deref().unwrap_or("0"))?)
            }
            "VariableScaleDecimal" => match json::members(value)
                .as_ref()
                .and_then(|it| it.get("value").zip(it.get("scale")))
            {
                Some((digits, scale)) => Some(decimal(digits, scale)?),
                None => None,
            },
            // What the gateway would refuse, such as repeated keys, stays a string.
            "Json" => json::string(value).filter(|text| Value::parse(text).is_ok()),
            "Date" => in_nanos(86_400_000_000_000).map(|nanos| instant(nanos, "%F")),
            "Timestamp" => in_nanos(1_000_000).map(date_time),
            "MicroTimestamp" => in_nanos(1_000).map(date_time),
            "NanoTimestamp" => in_nanos(1).map(date_time),
            "Time" => in_nanos(1_000_000).map(time_of_day),
            "MicroTime" => in_nanos(1_000).map(time_of_day),
            "NanoTime" => in_nanos(1).map(time_of_day),
            _ => None,
        };
        Ok(converted.unwrap_or_else(|| value.into()))
    }
}

/// `base64` is a JSON string with a big-endian two's complement.
fn decimal(base64: &str, scale: &str) -> Result<String> {
    let bytes = BASE64
        .decode(json::string(base64).unwrap_or_default().as_bytes())
        .context("a decimal is not base64")?;
    let scale: i32 = scale.parse().context("a decimal has no scale")?;
    ensure!(
        bytes.len() <= 4096 && (-LARGEST_SCALE..=LARGEST_SCALE).contains(&scale),
        "a decimal is too long"
    );
    let (sign, digits) = BigInt::from_signed_bytes_be(&bytes).into_parts();
    let (sign, places) =
        (if sign == Sign::Minus { "-" } else { "" }, scale.unsigned_abs() as usize);
    if scale <= 0 {
        return Ok(format!(
            "{sign}{}",
            digits * num_bigint::BigUint::from(10_u8).pow(places as u32)
        ));
    }
    let digits = format!("{digits:0width$}", width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    Ok(format!("{sign}{whole}.{fraction}"))
}

fn fraction(nanos: i128) -> String {
    format!(".{:09}", nanos.rem_euclid(1_000_000_000))
        .trim_end_matches('0')
        .trim_end_matches('.')
        .into()
}

/// Debezium sends PostgreSQL's infinities as times far out of any range.
fn instant(nanos: i128, pattern: &str) -> String {
    let seconds =
        i64::try_from(nanos.div_euclid(1_000_000_000)).ok().and_then(TimeDelta::try_seconds);
    match seconds.and_then(|seconds| DateTime::UNIX_EPOCH.checked_add_signed(seconds)) {
        Some(time) => format!("\"{}\"", time.format(pattern)),
        None => format!("\"{}infinity\"", if nanos < 0 { "-" } else { "" }),
    }
}

fn date_time(nanos: i128) -> String {
    instant(nanos, &format!("%FT%T{}", fraction(nanos)))
}

/// MySQL's can be negative, and longer than a day.
fn time_of_day(nanos: i128) -> String {
    let (sign, nanos) = (if nanos < 0 { "-" } else { "" }, nanos.saturating_abs());
    let seconds = nanos / 1_000_000_000;
    format!(
        "\"{sign}{:02}:{:02}:{:02}{}\"",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        fraction(nanos)
    )
}
