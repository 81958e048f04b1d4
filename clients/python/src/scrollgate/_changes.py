"""Validates a producer's changes, and serialises them as `/ingest` expects. It does no I/O."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from . import _limits
from ._errors import InvalidChangeError

Id: TypeAlias = str | int | UUID
Version: TypeAlias = int | datetime | str


@dataclass(frozen=True, slots=True)
class Change:
    """A change as the producer queued it."""

    operation: str
    tenant: str
    collection: str
    object_id: str | None
    """The id that you passed, or else the object's member `id`, if it has one."""
    version: Version | None
    erase: bool
    line: bytes = field(repr=False)
    """The change as a line of JSON, which `POST /ingest` and `scrollgate push` accept."""

    def __str__(self) -> str:
        return f"the {self.operation} of {self.object_id or 'an object'} in {self.tenant}'s {self.collection}"


@dataclass(frozen=True, slots=True)
class Rejection:
    """A change that the server refused, and the reason."""

    change: Change
    code: str
    detail: str


@dataclass(frozen=True, slots=True)
class Outcomes:
    """The number of changes with each outcome. `accepted` changes are durable, but were not yet decided."""

    applied: int = 0
    unchanged: int = 0
    stale: int = 0
    accepted: int = 0


def make_change(
    operation: str,
    tenant: Id,
    collection: str,
    *,
    object: Mapping[str, Any] | None = None,
    object_id: Id | None,
    version: Version | None,
    revision: int | None,
    meta: Mapping[str, Any] | None,
    erase: bool = False,
) -> Change:
    envelope = {"tenant": tenant, "collection": collection, "object_id": object_id, "version": version}
    envelope |= {"operation": operation, "revision": revision, "erase": erase or None}
    fields = {
        name: msgspec.Raw(_encode(value, name, _limits.KIB)) for name, value in envelope.items() if value is not None
    }
    if operation == "upsert":
        fields["object"] = _encode_object(object, "object", _limits.OBJECT_BYTES)
    if meta is not None:
        fields["meta"] = _encode_object(meta, "meta", _limits.META_BYTES)
    shown_id = object.get("id") if object and object_id is None else object_id
    line = msgspec.json.encode(fields) + b"\n"
    return Change(operation, str(tenant), collection, None if shown_id is None else str(shown_id), version, erase, line)


def _encode_object(value: Any, name: str, max_bytes: int) -> msgspec.Raw:
    if not isinstance(value, Mapping):
        raise InvalidChangeError(f"{name} must be a dict, not {type(value).__name__}")
    return msgspec.Raw(_encode(value, name, max_bytes))


def _encode(value: Any, name: str, max_bytes: int) -> bytes:
    try:
        text = msgspec.json.encode(_to_json(value, (name,)))
    except UnicodeEncodeError:
        raise InvalidChangeError(f"{name} contains a lone surrogate, which UTF-8 cannot hold") from None
    if len(text) > max_bytes:
        raise InvalidChangeError(f"{name} has {len(text)} bytes, and the limit is {max_bytes}")
    return text


def _to_json(value: Any, path: tuple[str | int, ...]) -> Any:
    """Converts a value to one that msgspec encodes faithfully. By itself, msgspec would turn NaN into null."""
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, Enum):
        return _to_json(value.value, path)
    if isinstance(value, int | float | Decimal):
        return _to_number(value, path)
    if isinstance(value, Mapping | list | tuple) and len(path) > _limits.NESTING:
        raise _invalid(path[:2], f"is nested more than {_limits.NESTING} levels deep, or contains itself")
    if isinstance(value, Mapping):
        return {_to_key(key, path): _to_json(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise _invalid(path, "is a datetime without a time zone")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise _invalid(path, f"has the type {type(value).__name__}, which JSON cannot hold")


def _to_number(value: float | Decimal, path: tuple[str | int, ...]) -> Any:
    is_nan = value.is_nan() if isinstance(value, Decimal) else isinstance(value, float) and math.isnan(value)
    if is_nan or not -_LARGEST_DOUBLE <= value <= _LARGEST_DOUBLE:
        raise _invalid(path, "is NaN, infinite, or too large for a double")
    if isinstance(value, Decimal):
        return msgspec.Raw(str(value))
    return int(value) if isinstance(value, int) else float(value)


_LARGEST_DOUBLE = int(sys.float_info.max)


def _to_key(key: Any, path: tuple[str | int, ...]) -> str:
    if not isinstance(key, str):
        raise _invalid(path, f"has a key of the type {type(key).__name__}; keys must be strings")
    return str.__str__(key)


def _invalid(path: tuple[str | int, ...], reason: str) -> InvalidChangeError:
    return InvalidChangeError(f"{path[0]}{''.join(f'[{step!r}]' for step in path[1:])} {reason}")
