"""The network, the clock and locks, once for blocking code and once for asyncio.

The rest of the package is written once, as coroutines that reach the outside only through a `Transport` and a store.
The methods of `BlockingTransport` block instead of suspending, so `run_blocking` can complete those coroutines
without an event loop.
"""

import asyncio
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import httpx

from ._errors import ConnectionFailedError

T = TypeVar("T")

_HTTP_OPTIONS: dict[str, Any] = {
    # Each stream keeps a connection, so a limit would make further streams wait for ever.
    "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
    # A proxy from the environment might not be able to reach this machine's loopback address.
    "mounts": {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")},
}
_FAILURES_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)


class Response(Protocol):
    status: int
    headers: httpx.Headers

    async def read_chunk(self) -> bytes | None:
        """Returns the next part of the decompressed body, or `None` at its end."""

    async def close(self) -> None: ...


class Transport(Protocol):
    owns_http: bool
    """False if the caller supplied the HTTP client."""

    async def send(self, method: str, url: str, **options: Any) -> Response:
        """Sends a request with the options of httpx's `build_request`, and returns once the headers have arrived."""

    async def sleep(self, seconds: float) -> None: ...

    def new_lock(self) -> AbstractAsyncContextManager[Any]: ...

    def start_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine on a thread or as a task that does not keep the program from exiting."""

    async def close(self) -> None: ...


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("an async callback needs AsyncClient or AsyncProducer")


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        message = f"the connection to the server failed: {str(error) or type(error).__name__}"
        raise ConnectionFailedError(message, request_sent=not isinstance(error, _FAILURES_BEFORE_SENDING)) from error


class BlockingTransport:
    def __init__(self, http: httpx.Client | None = None) -> None:
        self.owns_http = http is None
        self._http = http or httpx.Client(**_HTTP_OPTIONS)

    async def send(self, method: str, url: str, **options: Any) -> Response:
        request = self._http.build_request(method, url, **options)
        with _translated_errors():
            return _BlockingResponse(self._http.send(request, stream=True, follow_redirects=False))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 - this transport must block

    def new_lock(self) -> AbstractAsyncContextManager[Any]:
        return _ThreadLock()

    def start_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=run_blocking, args=[coroutine], name="scrollgate", daemon=True).start()

    async def close(self) -> None:
        if self.owns_http:
            self._http.close()


class _BlockingResponse:
    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self._response = response
        self._chunks = response.iter_bytes()

    async def read_chunk(self) -> bytes | None:
        with _translated_errors():
            return next(self._chunks, None)

    async def close(self) -> None:
        self._response.close()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: int | None = None

    async def __aenter__(self) -> None:
        if self._owner == threading.get_ident():
            raise RuntimeError("a signal handler or callback cannot use the producer whose call it has interrupted")
        self._lock.acquire()
        self._owner = threading.get_ident()

    async def __aexit__(self, *_: object) -> None:
        self._owner = None
        self._lock.release()


class AsyncioTransport:
    def __init__(self, http: httpx.AsyncClient | None = None) -> None:
        self.owns_http = http is None
        self._http = http or httpx.AsyncClient(**_HTTP_OPTIONS)
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, method: str, url: str, **options: Any) -> Response:
        request = self._http.build_request(method, url, **options)
        with _translated_errors():
            return _AsyncioResponse(await self._http.send(request, stream=True, follow_redirects=False))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def new_lock(self) -> AbstractAsyncContextManager[Any]:
        return asyncio.Lock()

    def start_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.owns_http:
            await self._http.aclose()


class _AsyncioResponse:
    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self._response = response
        self._chunks = response.aiter_bytes()

    async def read_chunk(self) -> bytes | None:
        with _translated_errors():
            return await anext(self._chunks, None)

    async def close(self) -> None:
        await self._response.aclose()
