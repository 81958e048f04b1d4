"""An object's digest and a feed's checksum, as docs/protocol.md defines them.

This is most of the work of a bootstrap, so msgspec does it in C. Its sorted output already is RFC 8785's canonical
text, except for some floats, long integers, and the order of some keys. Each of those is corrected only if it occurs.
"""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from hashlib import sha256
from typing import Any

import msgspec


@dataclass(frozen=True, slots=True)
class Tally:
    """The number of live objects in a feed or a copy, and their checksum in hexadecimal."""

    count: int = 0
    checksum: str = "0" * 32

    def plus(self, count: int, digests: int) -> "Tally":
        """Returns the tally with `count` more objects, whose digests add up to `digests`. Both may be negative."""
        return Tally(self.count + count, f"{(int(self.checksum, 16) + digests) % 2**128:032x}")

    def __str__(self) -> str:
        return f"{self.count} objects with checksum {self.checksum}"


def digest(object_id: str, text: str | bytes | msgspec.Raw) -> int:
    """Returns what an object adds to its feed's checksum. Raises `ValueError` if `text` is not JSON."""
    try:
        pair = (object_id, _decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the object {object_id!r} is not valid JSON: {error}") from None
    canonical = _encode_sorted(pair)
    classes = canonical.translate(_BYTE_CLASSES)
    if _ABOVE_FFFF in classes and _E000_TO_FFFF in classes:
        canonical = msgspec.json.encode(_sorted_by_utf16(pair))
    # For this pattern, `rfind` is about twice as fast as `find` or a regular expression.
    if classes.rfind(_LONG_NUMBER) >= 0:
        canonical = _apply_integer_rule(canonical)
    return int.from_bytes(sha256(canonical).digest()[:16], "big")


def _canonical_float(token: str) -> float | msgspec.Raw:
    """Parses a number that has a fraction or an exponent into a value that msgspec prints as RFC 8785 does."""
    number = float(token)
    if 1e-4 <= abs(number) < 1e16 and not number.is_integer():
        return number
    return msgspec.Raw(_ecmascript_text(number))


def _ecmascript_text(number: float) -> str:
    """Prints a double as ECMAScript's `String` does. `repr` chooses the same digits, but not the same notation."""
    if not math.isfinite(number):
        raise ValueError("a number is too large for a double")
    if number == 0:
        return "0"
    if 1e-6 <= abs(number) < 1e21:
        return format(Decimal(repr(number)), "f").removesuffix(".0")
    digits, exponent = repr(number).split("e")
    return f"{digits}e{int(exponent):+}"


_decode = msgspec.json.Decoder(float_hook=_canonical_float).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

# One translation of the text makes the rare cases quick to find. Digits become `0`, whatever can precede a number's
# digits becomes `:`, and the first bytes of two ranges of UTF-8 characters become one byte each.
_E000_TO_FFFF, _ABOVE_FFFF = 0xEF, 0xF0
_BYTE_CLASSES = bytes.maketrans(b"123456789,[-\xee\xf1\xf2\xf3\xf4", b"000000000:::\xef\xf0\xf0\xf0\xf0")
# The integer rule changes no integer of up to 15 digits.
_LONG_NUMBER = b":" + b"0" * 16
_LONG_INTEGER = re.compile(_LONG_NUMBER + rb"0*(?![0.])")


def _sorted_by_utf16(value: Any) -> Any:
    """Sorts keys by UTF-16 code units. Unlike code points, these put U+E000 to U+FFFF after all higher characters."""
    if isinstance(value, dict):
        return {key: _sorted_by_utf16(value[key]) for key in sorted(value, key=lambda key: key.encode("utf-16-be"))}
    if isinstance(value, list | tuple):
        return [_sorted_by_utf16(item) for item in value]
    return value


def _apply_integer_rule(canonical: bytes) -> bytes:
    """Replaces each long integer with RFC 8785's text for it, or with a string if that text has another value."""
    # With the escapes blanked out, a position is inside a string if an odd number of quotes precedes it.
    classes = canonical.replace(b"\\\\", b"__").replace(b'\\"', b"__").translate(_BYTE_CLASSES)
    parts, copied, counted, quotes = [], 0, 0, 0
    for match in _LONG_INTEGER.finditer(classes):
        start, end = match.span()
        quotes += classes.count(b'"', counted, start)
        counted = start
        if quotes % 2:
            continue
        if not canonical.startswith(b"-", start):
            start += 1
        token = canonical[start:end].decode()
        printed = _ecmascript_text(float(token))
        parts += [canonical[copied:start], (printed if Decimal(printed) == Decimal(token) else f'"{token}"').encode()]
        copied = end
    return b"".join([*parts, canonical[copied:]])
