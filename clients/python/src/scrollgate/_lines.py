"""The lines of a feed: how they are cut from a response, parsed, and given to the caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec

from . import _limits
from ._checksum import Tally
from ._errors import ChecksumMismatchError, ProtocolError


@dataclass(frozen=True, slots=True, kw_only=True)
class _Change:
    cursor: str
    collection: str
    object_id: str
    sequence: int
    """The change's number in its feed, counted from 1."""
    time: str
    """When the change was written to the log, in RFC 3339."""
    version: str | None = None
    meta: dict[str, Any] | None = None
    origin: str | None = None
    """`backfill` or `repair`, if the change was written in that mode."""
    previously_erased: bool = False
    """Whether an earlier change, which you may not have received, erased the object."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Upsert(_Change):
    """An object was created or updated."""

    object: dict[str, Any]
    text: str = field(repr=False)
    """The object's JSON, with the provider's key order and digits."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Delete(_Change):
    """An object was deleted."""

    erase: bool = False
    """Whether you should also remove every earlier version of the object."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """The count and checksum of each collection's live objects at a cursor."""

    cursor: str
    feeds: Mapping[str, Tally]
    verified: bool = False
    """Whether the library has compared the checkpoint with all the objects that it has read."""

    @property
    def count(self) -> int:
        return sum(tally.count for tally in self.feeds.values())

    @property
    def checksum(self) -> str:
        return Tally().plus(0, sum(int(tally.checksum, 16) for tally in self.feeds.values())).checksum


Line: TypeAlias = Upsert | Delete | Checkpoint


class _WireTally(msgspec.Struct):
    collection: str
    count: int
    checksum: str


class WireLine(msgspec.Struct, gc=False):
    """Any line, with its object still unparsed. A replica reads these, because they are much cheaper than a `Line`."""

    cursor: str
    operation: str
    collection: str = ""
    object_id: str = ""
    object: msgspec.Raw = msgspec.Raw()
    sequence: int = 0
    time: str = ""
    version: str | None = None
    meta: dict[str, Any] | None = None
    origin: str | None = None
    erase: bool = False
    previously_erased: bool = False
    count: int = 0
    checksum: str = ""
    feeds: list[_WireTally] | None = None


class _UnknownLine(msgspec.Struct):
    cursor: str
    operation: str


_decoder = msgspec.json.Decoder(WireLine)


class LineParser:
    """Parses the chunks of one response. A line counts only once its newline has arrived."""

    def __init__(self) -> None:
        self._incomplete = bytearray()

    def parse(self, chunk: bytes) -> list[WireLine]:
        """Returns the lines that this chunk completes."""
        end = chunk.rfind(b"\n") + 1
        if not end:
            self._incomplete += chunk
            if len(self._incomplete) > _limits.LINE_BYTES:
                raise ProtocolError("the response is not a feed: a line is longer than 8 MiB")
            return []
        complete = b"".join([self._incomplete, chunk[:end]])
        self._incomplete = bytearray(chunk[end:])
        try:
            return _decoder.decode_lines(complete)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return [_parse_one(text) for text in complete.splitlines()]


def _parse_one(text: bytes) -> WireLine:
    try:
        head = msgspec.json.decode(text, type=_UnknownLine)
        if head.operation in ("upsert", "delete", "checkpoint"):
            return _decoder.decode(text)
        # A future operation may give a known field another type.
        return WireLine(head.cursor, head.operation)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"the response is not a feed: {error}") from None


def to_checkpoint(line: WireLine, feed: str, *, verified: bool) -> Checkpoint:
    feeds = [_WireTally(feed, line.count, line.checksum)] if line.feeds is None else line.feeds
    tallies = {entry.collection: Tally(entry.count, entry.checksum) for entry in feeds}
    return Checkpoint(cursor=line.cursor, feeds=tallies, verified=verified)


def to_change(line: WireLine, feed: str) -> Upsert | Delete:
    common: dict[str, Any] = {
        "cursor": line.cursor,
        "collection": line.collection or feed,
        "object_id": line.object_id,
        "sequence": line.sequence,
        "time": line.time,
        "version": line.version,
        "meta": line.meta,
        "origin": line.origin,
        "previously_erased": line.previously_erased,
    }
    if line.operation == "delete":
        return Delete(erase=line.erase, **common)
    try:
        return Upsert(object=msgspec.json.decode(line.object), text=str(line.object, "utf-8"), **common)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"the object {line.object_id!r} is not valid JSON: {error}") from None


def find_mismatch(checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> ChecksumMismatchError | None:
    """Compares a copy's tallies with those of the collections that a checkpoint lists."""
    for collection, expected in checkpoint.feeds.items():
        actual = tallies.get(collection, Tally())
        if actual != expected:
            return ChecksumMismatchError(collection, checkpoint.cursor, expected, actual)
    return None
