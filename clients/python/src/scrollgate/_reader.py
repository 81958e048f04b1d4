"""Reads a feed across as many requests and retries as it takes."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from . import _limits
from ._errors import ConnectionFailedError, ProtocolError, ScrollgateError
from ._lines import LineParser, WireLine
from ._session import Session
from ._transport import Response

ACCOUNT = "_all"


@dataclass(frozen=True)
class Feed:
    """What is read: one collection, or the account with an optional selection of collections."""

    name: str
    collections: tuple[str, ...] = ()

    @classmethod
    def checked(cls, name: str, collections: Iterable[str] | None) -> "Feed":
        selection = tuple(sorted({collections} if isinstance(collections, str) else set(collections or ())))
        if collections is not None and (name != ACCOUNT or not selection):
            raise ValueError(f"collections must name at least one collection, and needs the feed {ACCOUNT!r}")
        for collection in selection if name == ACCOUNT else [name]:
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", collection):
                raise ValueError(f"{collection!r} is not a collection's name")
        return cls(name, selection)

    @property
    def path(self) -> str:
        return f"/feed/{self.name}"

    @property
    def query(self) -> dict[str, str]:
        return {"collections": ",".join(self.collections)} if self.collections else {}


class Reader:
    """Reads pages or a stream. `start` holds the query parameters that say where the first request starts."""

    def __init__(self, session: Session, feed: Feed, start: dict[str, str], *, stream: bool) -> None:
        self._session = session
        self._feed = feed
        self._position = start
        self._stream = stream
        self._response: Response | None = None
        self._parser = LineParser()
        self._response_had_lines = False

    async def next_lines(self) -> list[WireLine]:
        """Returns at least one line. Every later request continues after the last of them."""
        backoff = self._session.new_backoff(math.inf) if self._stream else self._session.new_backoff()
        while True:
            try:
                lines = await self._try_next_lines()
                self._position = {"cursor": lines[-1].cursor}
                return lines
            except ScrollgateError as error:
                await self.close()
                await self._session.wait_to_retry(backoff, error)

    async def close(self) -> None:
        response, self._response = self._response, None
        if response:
            await response.close()

    async def _try_next_lines(self) -> list[WireLine]:
        while True:
            response = self._response or await self._request()
            chunk = await response.read_chunk()
            if chunk is None:
                if self._stream or not self._response_had_lines:
                    raise ConnectionFailedError("the server ended its response")
                await self.close()
            elif lines := self._parser.parse(chunk):
                self._response_had_lines = True
                if not self._stream and lines[-1].operation == "checkpoint":
                    # The connection can be used again only if the page has been read to its end.
                    with suppress(ConnectionFailedError):
                        await response.read_chunk()
                return lines

    async def _request(self) -> Response:
        params = self._feed.query | self._position
        if not self._stream:
            params["limit"] = str(_limits.PAGE_ITEMS)
        headers = {"prefer": "stream"} if self._stream else {}
        response = self._response = await self._session.send("GET", self._feed.path, params=params, headers=headers)
        self._parser, self._response_had_lines = LineParser(), False
        content_type = response.headers.get("content-type", "")
        if not content_type.startswith("application/x-ndjson"):
            raise ProtocolError(f"the response is not a feed: its content type is {content_type!r}; check the URL")
        return response
