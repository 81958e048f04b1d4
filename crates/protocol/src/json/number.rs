//! The canonical form of numbers: RFC 8785, and the rule for large integers.

use super::{Error, excerpt};

/// Every integer of this many digits is a double, and is printed as it is written.
const SAFE_DIGITS: usize = 15;

pub(super) fn is_integer(number: &str) -> bool {
    number.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
}

/// Appends the canonical form of a valid JSON number.
pub(super) fn write_canonical(number: &str, out: &mut String) -> Result<(), Error> {
    let is_integer = is_integer(number);
    if is_integer && number.len() <= SAFE_DIGITS {
        out.push_str(if number == "-0" { "0" } else { number });
        return Ok(());
    }
    let double = (number.parse::<f64>().ok())
        .filter(|double| double.is_finite())
        .ok_or_else(|| Error::NumberOutOfRange(excerpt(number)))?;
    let mut buffer = ryu_js::Buffer::new();
    let printed = buffer.format_finite(double);
    if is_integer && !has_same_value(number, printed) {
        out.extend(["\"", number, "\""]);
    } else {
        out.push_str(printed);
    }
    Ok(())
}

/// `printed` is plain digits below 10^21, and like `1.25e+30` from there on.
fn has_same_value(integer: &str, printed: &str) -> bool {
    let Some((mantissa, exponent)) = printed.split_once("e+") else {
        return integer == printed;
    };
    mantissa.replace('.', "") == integer.trim_end_matches('0')
        && exponent.parse() == Ok(integer.trim_start_matches('-').len() - 1)
}
