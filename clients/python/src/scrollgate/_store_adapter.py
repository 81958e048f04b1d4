"""Gives a blocking store the interface of an `AsyncStore`, which is the only one that a replica calls."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from . import _limits
from ._store import AsyncTransaction, Row, Store, Transaction

T = TypeVar("T")


class AdaptedStore:
    """With `threaded`, each transaction runs on its own thread, so that it does not block the event loop."""

    def __init__(self, store: Store, *, threaded: bool) -> None:
        self._store = store
        self._threaded = threaded

    async def begin(self, name: str) -> AsyncTransaction:
        transaction = _AdaptedTransaction(_StoreThread() if self._threaded else None)
        await transaction.begin(self._store, name)
        return transaction


class _StoreThread:
    """Runs one transaction's calls in order.

    Python joins a `ThreadPoolExecutor` at exit, so one that waited for a locked store would outlast Ctrl-C.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._run, name="scrollgate-store", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self._calls.put((function, result))
        return result

    def stop(self) -> None:
        """Ends the thread after the calls that have been submitted."""
        self._calls.put(None)

    def _run(self) -> None:
        for function, result in iter(self._calls.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except BaseException as error:  # noqa: BLE001 - the caller raises it
                    result.set_exception(error)


class _AdaptedTransaction:
    cursor = ""
    _inner: Transaction
    _is_open = False

    def __init__(self, thread: _StoreThread | None) -> None:
        self._thread = thread

    async def begin(self, store: Store, name: str) -> None:
        def begin() -> None:
            self._inner = store.begin(name)
            self._is_open = True
            self.cursor = self._inner.cursor or ""

        try:
            await self._call(begin)
        except BaseException:
            # After a cancellation, the thread may still be waiting for the store's lock, and must then release it.
            if self._thread:
                self._thread.submit(self._roll_back_if_open)
                self._thread.stop()
            else:
                self._roll_back_if_open()
            raise

    async def scan(self) -> AsyncIterator[Row]:
        rows = await self._call(lambda: iter(self._inner.scan()))
        while batch := await self._call(lambda: list(islice(rows, _limits.STORE_BATCH_ROWS))):
            for row in batch:
                yield row

    async def get(self, collection: str, ids: Sequence[str]) -> Mapping[str, str]:
        return await self._call(lambda: self._inner.get(collection, ids))

    async def write(self, collection: str, rows: Mapping[str, str | None]) -> None:
        await self._call(lambda: self._inner.write(collection, rows))

    async def clear(self, collection: str | None) -> None:
        await self._call(lambda: self._inner.clear(collection))

    async def commit(self, cursor: str) -> None:
        def commit() -> None:
            self._inner.commit(cursor)
            self._is_open = False

        await self._call(commit)
        self._end_thread()

    async def rollback(self) -> None:
        try:
            # The shield keeps a cancellation from withdrawing the call, which would leave the store locked.
            await self._call(self._roll_back_if_open, shielded=True)
        finally:
            self._end_thread()

    def _roll_back_if_open(self) -> None:
        if self._is_open:
            self._is_open = False
            self._inner.rollback()

    def _end_thread(self) -> None:
        if self._thread:
            self._thread.stop()
            self._thread = None

    async def _call(self, function: Callable[[], T], *, shielded: bool = False) -> T:
        if self._thread is None:
            return function()
        result = asyncio.wrap_future(self._thread.submit(function))
        return await (asyncio.shield(result) if shielded else result)
