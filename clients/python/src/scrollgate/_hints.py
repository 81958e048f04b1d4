"""Verifies hints, which are signed according to the Standard Webhooks specification."""

import base64
import hmac
import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Protocol
from urllib.parse import unquote

from ._errors import InvalidHintError


class Headers(Protocol):
    """The headers of a request, as any web framework holds them."""

    def items(self) -> Iterable[tuple[str, str]]: ...


@dataclass(frozen=True, slots=True)
class Hint:
    """A verified hint."""

    id: str
    timestamp: datetime
    collections: tuple[str, ...]
    """The feeds that have changed. The signature does not cover this list."""
    tenant: str | None
    """The tenant, if a partner key added the endpoint. The signature covers it only if the hint has a body."""


def verify_hint(body: bytes | str, headers: Headers, secret: str | Iterable[str], *, tolerance: float = 300) -> Hint:
    """Returns the hint in a request, or raises `InvalidHintError`.

    `body` is the request's body before any parsing, and is usually empty. `secret` is the endpoint's secret, or a list
    of secrets of which any may match. The hint's timestamp must be within `tolerance` seconds of the clock.
    """
    keys = [_decode_secret(each) for each in ([secret] if isinstance(secret, str) else secret)]
    if not keys:
        raise ValueError("pass at least one secret")
    if not isinstance(body, str | bytes | bytearray):
        raise TypeError("pass the request's body as it was received, not its parsed JSON")
    body = body.encode() if isinstance(body, str) else body
    fields = {name.lower(): value for name, value in headers.items()}
    for name in ("webhook-id", "webhook-timestamp", "webhook-signature"):
        if not fields.get(name) or not fields[name].isascii():
            raise InvalidHintError(f"the header {name} is missing or invalid")
    hint_id, timestamp = fields["webhook-id"], fields["webhook-timestamp"]

    signed = f"{hint_id}.{timestamp}.".encode() + body
    expected = ["v1," + base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys]
    if not any(
        hmac.compare_digest(ours, theirs) for ours in expected for theirs in fields["webhook-signature"].split()
    ):
        raise InvalidHintError("the signature does not match; check the secret, and pass the body unchanged")
    if not re.fullmatch(r"[0-9]{1,11}", timestamp) or abs(time.time() - int(timestamp)) > tolerance:
        raise InvalidHintError(f"the timestamp is more than {tolerance:g} s away from this machine's clock")

    collections = (name.strip() for name in fields.get("scrollgate-collections", "").split(","))
    return Hint(
        id=hint_id,
        timestamp=datetime.fromtimestamp(int(timestamp), timezone.utc),
        collections=tuple(filter(None, collections)),
        tenant=_signed_tenant(body) or unquote(fields.get("scrollgate-tenant", "")) or None,
    )


def _decode_secret(secret: str) -> bytes:
    encoded = secret.strip().removeprefix("whsec_")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise ValueError("a hint secret is whsec_ followed by base64")
    return key


def _signed_tenant(body: bytes) -> str | None:
    try:
        tenant = json.loads(body)["tenant"]
    except (ValueError, LookupError, TypeError):
        return None
    return tenant if isinstance(tenant, str) else None
