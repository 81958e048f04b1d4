"""What `Client` and `AsyncClient` have in common."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from ._reader import Feed
from ._replica import ReplicaState
from ._reports import Reporter, send_last_reports
from ._session import Session
from ._store import AsyncStore, ReadableStore

ClientT = TypeVar("ClientT", bound="ClientBase")


class ClientBase:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._owns_transport = True
        # Replicas of the same tenant and feed share a reporter, so creating many does not raise the rate of reports.
        self._reporters: dict[tuple[str | None, Feed], Reporter] = {}

    def for_tenant(self: ClientT, tenant: str) -> ClientT:
        """Returns a client for one of a partner key's tenants. It shares this client's connections and credential."""
        client = copy.copy(self)
        client._session = replace(self._session, tenant=tenant)
        client._owns_transport = False
        return client

    def __repr__(self) -> str:
        tenant = "" if self._session.tenant is None else f", tenant={self._session.tenant!r}"
        return f"{type(self).__name__}({self._session.url!r}{tenant})"

    def _new_replica(
        self, name: str, collections: Iterable[str] | None, store: object, adapted: AsyncStore
    ) -> ReplicaState:
        feed = Feed.checked(name, collections)
        if not hasattr(store, "begin"):
            raise TypeError("store must have a begin method; for a file, pass SQLiteStore(path)")
        reporter = self._reporters.setdefault((self._session.tenant, feed), Reporter(self._session, feed))
        return ReplicaState(self._session, feed, adapted, store if isinstance(store, ReadableStore) else None, reporter)

    async def _close(self) -> None:
        reporters = list(self._reporters.values())
        if not self._owns_transport:
            await send_last_reports(each for each in reporters if each.session.tenant == self._session.tenant)
            return
        try:
            await send_last_reports(reporters)
        finally:
            await self._session.transport.close()
