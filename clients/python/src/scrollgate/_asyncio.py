"""The asyncio interface. It has no logic of its own."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

import httpx

from . import _limits
from ._changes import Id, Outcomes, Version, make_change
from ._client import ClientBase
from ._follower import Follower
from ._lines import Checkpoint, Line
from ._listings import FeedInfo, TenantInfo, list_feeds, list_tenants
from ._memory_store import MemoryStore
from ._producer import ProducerBase
from ._reader import Feed
from ._replica import ReplicaBase, Update
from ._session import Credential, CredentialSource, Session
from ._store import AsyncStore, Store
from ._store_adapter import AdaptedStore
from ._transport import AsyncioTransport

T = TypeVar("T")


class AsyncClient(ClientBase):
    """`Client` for asyncio. `key` may also be an async function."""

    def __init__(
        self,
        url: str,
        key: CredentialSource,
        *,
        tenant: str | None = None,
        retry_for: float | None = None,
        idle_timeout: float = _limits.IDLE_TIMEOUT,
        http_client: httpx.AsyncClient | None = None,
    ) -> None:
        super().__init__(Session(AsyncioTransport(http_client), url, Credential(key), tenant, retry_for, idle_timeout))

    def replica(
        self, feed: str, store: Store | AsyncStore | None = None, *, collections: Iterable[str] | None = None
    ) -> "AsyncReplica":
        """Returns a copy of a collection, or of the account if `feed` is `"_all"`. Call its `sync` to fill it."""
        store = MemoryStore() if store is None else store
        is_async = iscoroutinefunction(getattr(store, "begin", None))
        adapted = cast(AsyncStore, store) if is_async else AdaptedStore(cast(Store, store), threaded=True)
        return AsyncReplica(self._new_replica(feed, collections, store, adapted))

    def follow(
        self,
        feed: str,
        cursor: str | None = None,
        *,
        since: datetime | str | None = None,
        collections: Iterable[str] | None = None,
        verify: bool = True,
    ) -> AsyncGenerator[Line, None]:
        """Yields the lines after `cursor`, or from the time `since`, as `Client.follow` does."""
        follower = Follower(self._session, Feed.checked(feed, collections), cursor, since, verify)
        return _repeat(follower.next_line, follower.close)

    async def feeds(self) -> list[FeedInfo]:
        """Returns the feeds that the key may read."""
        return await list_feeds(self._session)

    async def tenants(self) -> list[TenantInfo]:
        """Returns all the tenants that the key may read, sorted by name."""
        return await list_tenants(self._session)

    async def close(self) -> None:
        """Sends the replicas' last reports, and closes the connections."""
        await self._close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncReplica(ReplicaBase):
    """`Replica` for asyncio. Cancelling a call leaves the copy at a verified checkpoint."""

    async def sync(self) -> Checkpoint:
        """Reads to the feed's current checkpoint, as `Replica.sync` does."""
        return await Update(self._state).run_once()

    async def rebuild(self) -> Checkpoint:
        """Reads the feed from its beginning, and replaces all rows once the new ones are verified."""
        return await Update(self._state, rebuild=True).run_once()

    def follow(self) -> AsyncGenerator[Checkpoint, None]:
        """Keeps the copy up to date while you iterate. Yields each checkpoint once it is verified and committed."""
        update = Update(self._state, stream=True)
        return _repeat(update.next_checkpoint, update.close)


class AsyncProducer(ProducerBase):
    """`Producer` for asyncio. `token` may also be an async function. Tasks may share a producer."""

    def __init__(
        self,
        url: str,
        token: CredentialSource,
        *,
        batch_size: int = _limits.BATCH_CHANGES,
        flush_after: float | None = _limits.FLUSH_AFTER,
        retry_for: float = _limits.RETRY_FOR,
        idle_timeout: float = _limits.IDLE_TIMEOUT,
        http_client: httpx.AsyncClient | None = None,
    ) -> None:
        session = Session(AsyncioTransport(http_client), url, Credential(token), None, retry_for, idle_timeout)
        super().__init__(session, batch_size, flush_after)

    async def upsert(
        self,
        tenant: Id,
        collection: str,
        object: Mapping[str, Any],
        *,
        version: Version | None = None,
        object_id: Id | None = None,
        revision: int | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        """Queues an object's new state. If the batch is full, it is sent first, which can raise as `flush` does."""
        change = make_change(
            "upsert",
            tenant,
            collection,
            object=object,
            object_id=object_id,
            version=version,
            revision=revision,
            meta=meta,
        )
        await self._add(change)

    async def delete(
        self,
        tenant: Id,
        collection: str,
        object_id: Id,
        *,
        version: Version | None = None,
        revision: int | None = None,
        meta: Mapping[str, Any] | None = None,
        erase: bool = False,
    ) -> None:
        """Queues a delete, as `upsert` does. With `erase`, the object's history is removed too."""
        change = make_change(
            "delete",
            tenant,
            collection,
            object_id=object_id,
            version=version,
            revision=revision,
            meta=meta,
            erase=erase,
        )
        await self._add(change)

    async def flush(self) -> Outcomes:
        """Sends the queued changes, and returns `outcomes` once they are durable, as `Producer.flush` does."""
        return await self._flush()

    async def close(self) -> None:
        """Flushes, and closes the connection unless changes are still queued."""
        await self._close()

    async def __aenter__(self) -> "AsyncProducer":
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        await self._close(error)


async def _repeat(step: Callable[[], Awaitable[T]], close: Callable[[], Awaitable[None]]) -> AsyncGenerator[T, None]:
    try:
        while True:
            yield await step()
    finally:
        await close()
