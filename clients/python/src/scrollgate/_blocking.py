"""The blocking interface. It has no logic of its own."""

from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any, TypeVar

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
from ._session import Credential, Session
from ._store import Store
from ._store_adapter import AdaptedStore
from ._transport import BlockingTransport, run_blocking

T = TypeVar("T")


class Client(ClientBase):
    """Reads the feeds of the server at `url`. Threads may share a client and its replicas.

    `key` is a credential, or a function that returns one. The function is called before the first request, and again
    after a 401. `tenant` chooses one of a partner key's tenants.

    Temporary failures are retried for `retry_for` seconds: by default for 30, and without limit in `follow`. A response
    that is silent for `idle_timeout` seconds counts as failed. Pass `http_client` to configure TLS or a proxy.
    """

    def __init__(
        self,
        url: str,
        key: str | Callable[[], str],
        *,
        tenant: str | None = None,
        retry_for: float | None = None,
        idle_timeout: float = _limits.IDLE_TIMEOUT,
        http_client: httpx.Client | None = None,
    ) -> None:
        super().__init__(Session(BlockingTransport(http_client), url, Credential(key), tenant, retry_for, idle_timeout))

    def replica(self, feed: str, store: Store | None = None, *, collections: Iterable[str] | None = None) -> "Replica":
        """Returns a copy of a collection, or of the account if `feed` is `"_all"`. Call its `sync` to fill it."""
        store = MemoryStore() if store is None else store
        if iscoroutinefunction(getattr(store, "begin", None)):
            raise TypeError("an async store needs AsyncClient")
        return Replica(self._new_replica(feed, collections, store, AdaptedStore(store, threaded=False)))

    def follow(
        self,
        feed: str,
        cursor: str | None = None,
        *,
        since: datetime | str | None = None,
        collections: Iterable[str] | None = None,
        verify: bool = True,
    ) -> Generator[Line, None, None]:
        """Yields the lines after `cursor`, or from the time `since`, and then each new one as it is committed.

        Without either, it starts at the beginning and verifies each checkpoint. That takes memory for every object's id
        and digest, which `verify=False` saves. An expired cursor raises `CursorExpiredError`.
        """
        follower = Follower(self._session, Feed.checked(feed, collections), cursor, since, verify)
        return _repeat(follower.next_line, follower.close)

    def feeds(self) -> list[FeedInfo]:
        """Returns the feeds that the key may read."""
        return run_blocking(list_feeds(self._session))

    def tenants(self) -> list[TenantInfo]:
        """Returns all the tenants that the key may read, sorted by name."""
        return run_blocking(list_tenants(self._session))

    def close(self) -> None:
        """Sends the replicas' last reports, and closes the connections."""
        run_blocking(self._close())

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Replica(ReplicaBase):
    """A copy of a feed that changes only from one verified checkpoint to the next. `Client.replica` creates it."""

    def sync(self) -> Checkpoint:
        """Reads to the feed's current checkpoint, and rebuilds the copy if its cursor has expired.

        If the checkpoint does not match, the copy stays as it was, and `ChecksumMismatchError` is raised.
        """
        return run_blocking(Update(self._state).run_once())

    def rebuild(self) -> Checkpoint:
        """Reads the feed from its beginning, and replaces all rows once the new ones are verified."""
        return run_blocking(Update(self._state, rebuild=True).run_once())

    def follow(self) -> Generator[Checkpoint, None, None]:
        """Keeps the copy up to date while you iterate. Yields each checkpoint once it is verified and committed."""
        update = Update(self._state, stream=True)
        return _repeat(update.next_checkpoint, update.close)


class Producer(ProducerBase):
    """Sends a provider's changes in batches to the private listener at `url`. Threads may share a producer.

    A batch is sent when it is full, on `flush`, and on `close` or at the end of a `with` block. Otherwise it is sent in
    the background, `flush_after` seconds after its first change, unless that is `None`. The next call raises the error
    if such a batch was rejected or its outcome is unknown. The other options are those of `Client`.
    """

    def __init__(
        self,
        url: str,
        token: str | Callable[[], str],
        *,
        batch_size: int = _limits.BATCH_CHANGES,
        flush_after: float | None = _limits.FLUSH_AFTER,
        retry_for: float = _limits.RETRY_FOR,
        idle_timeout: float = _limits.IDLE_TIMEOUT,
        http_client: httpx.Client | None = None,
    ) -> None:
        session = Session(BlockingTransport(http_client), url, Credential(token), None, retry_for, idle_timeout)
        super().__init__(session, batch_size, flush_after)

    def upsert(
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
        run_blocking(self._add(change))

    def delete(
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
        run_blocking(self._add(change))

    def flush(self) -> Outcomes:
        """Sends the queued changes, and returns `outcomes` once they are durable.

        After `RejectedError` or `OutcomeUnknownError`, the batch has left the producer. After any other error, it stays
        queued for the next call.
        """
        return run_blocking(self._flush())

    def close(self) -> None:
        """Flushes, and closes the connection unless changes are still queued."""
        run_blocking(self._close())

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        run_blocking(self._close(error))


def _repeat(
    step: Callable[[], Coroutine[Any, Any, T]], close: Callable[[], Coroutine[Any, Any, None]]
) -> Generator[T, None, None]:
    try:
        while True:
            yield run_blocking(step())
    finally:
        run_blocking(close())
