//! Prints numbers as PostgreSQL's `numeric` type does, which is how `jsonb` stores every number.

use anyhow::{Context, Result, ensure};

/// `numeric` has at most this many digits after the point.
const MAX_EXPONENT: isize = 16_383;

/// Appends a number without an exponent, and a zero without a sign. Trailing zeros are kept, so
/// `1.50e1` becomes `15.0`.
pub fn write_plain(number: &str, out: &mut String) -> Result<()> {
    if !number.starts_with("-0") && !number.contains(['e', 'E']) {
        out.push_str(number);
        return Ok(());
    }
    ensure!(number.is_ascii(), "a number has a character that is not a digit");
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let exponent =
        exponent.parse().ok().filter(|value| (-MAX_EXPONENT..=MAX_EXPONENT).contains(value));
    let exponent = exponent.context("a number's exponent is too large")?;
    let unsigned = mantissa.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));

    // Pad the digits with zeros until the point's new position is among them.
    let point = whole.len().cast_signed() + exponent;
    let leading = "0".repeat((-point).max(0).cast_unsigned());
    let trailing = "0".repeat((exponent - fraction.len().cast_signed()).max(0).cast_unsigned());
    let digits = [&leading, whole, fraction, &trailing].concat();
    let (whole, fraction) = digits.split_at(point.max(0).cast_unsigned());

    if mantissa.starts_with('-') && digits.bytes().any(|digit| digit != b'0') {
        out.push('-');
    }
    let whole = whole.trim_start_matches('0');
    out.push_str(if whole.is_empty() { "0" } else { whole });
    if !fraction.is_empty() {
        out.extend([".", fraction]);
    }
    Ok(())
}

/// Removes the trailing zeros after the point of a number that has no exponent, so that equal numbers
/// have the same text.
pub fn trim_fraction(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}
