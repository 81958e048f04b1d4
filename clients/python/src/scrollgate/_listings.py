"""The lists of feeds and of tenants."""

import re
from dataclasses import dataclass
from typing import TypeVar

from . import _limits
from ._errors import ProtocolError, ScrollgateError
from ._session import Session, read_document

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class FeedInfo:
    """A feed and its current checkpoint. A feed that is loading or damaged has no checkpoint."""

    collection: str
    cursor: str | None = None
    count: int | None = None
    checksum: str | None = None
    loading: bool = False
    damaged: bool = False


@dataclass(frozen=True, slots=True)
class TenantInfo:
    """One of a partner key's tenants. `cursor` changes when something that the key may read has changed."""

    tenant: str
    cursor: str
    loading: bool = False
    damaged: bool = False


@dataclass
class _Feeds:
    feeds: list[FeedInfo]


@dataclass
class _Tenants:
    tenants: list[TenantInfo]


async def list_feeds(session: Session) -> list[FeedInfo]:
    page, _ = await _get_page(session, "/feed", _Feeds)
    return page.feeds


async def list_tenants(session: Session) -> list[TenantInfo]:
    tenants: list[TenantInfo] = []
    query: str | None = f"?limit={_limits.PAGE_ITEMS}"
    while query:
        page, next_query = await _get_page(session, "/tenants" + query, _Tenants)
        if next_query == query:
            raise ProtocolError("the list of tenants has no end")
        tenants += page.tenants
        query = next_query
    return tenants


async def _get_page(session: Session, path: str, shape: type[T]) -> tuple[T, str | None]:
    """Returns a document, and the query of the next page if there is one."""
    backoff = session.new_backoff()
    while True:
        try:
            response = await session.send("GET", path)
            # The server's link has no path. A proxy may add other links.
            link = re.search(r"<(\?[^>]*)>", response.headers.get("link", ""))
            return await read_document(response, shape), link[1] if link else None
        except ScrollgateError as error:
            await session.wait_to_retry(backoff, error)
