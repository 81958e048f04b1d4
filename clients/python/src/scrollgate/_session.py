"""Sends authenticated requests to one server, and turns error statuses into errors."""

import inspect
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from . import _limits
from ._errors import ApiError, ConnectionFailedError, ProtocolError, ScrollgateError, UnauthorizedError, api_error
from ._retry import Backoff, is_temporary, parse_retry_after
from ._transport import Response, Transport
from ._version import __version__

T = TypeVar("T")
CredentialSource: TypeAlias = str | Callable[[], str | Awaitable[str]]

logger = logging.getLogger("scrollgate")


class Credential:
    """A bearer credential, and the callback that replaces it, if there is one."""

    def __init__(self, source: CredentialSource) -> None:
        self._callback = source if callable(source) else None
        self.current = "" if callable(source) else _checked_credential(source)

    async def get(self, *, refused: str = "") -> str:
        """Returns the credential. Calls the callback if there is none yet, or only the `refused` one."""
        if self._callback and self.current == refused:
            fresh = self._callback()
            self.current = _checked_credential(await fresh if inspect.isawaitable(fresh) else fresh)
        return self.current


def _checked_credential(credential: object) -> str:
    # The HTTP library would refuse an invalid header too, but would put its value into the error.
    if not isinstance(credential, str) or not re.fullmatch(r"[ -~]+", credential.strip()):
        raise ValueError("the credential must be a string of printable ASCII characters, and must not be empty")
    return credential.strip()


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("the URL must start with https:// or http://, and name a host")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError("the URL must not have a query, a fragment, a user name or a password")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


@dataclass(repr=False)
class Session:
    """A server, a credential and a tenant, with the settings for their requests."""

    transport: Transport
    url: str
    credential: Credential
    tenant: str | None
    retry_for: float | None
    idle_timeout: float

    def __post_init__(self) -> None:
        self.url = _checked_url(self.url)
        if self.tenant == "":
            raise ValueError("the tenant's name must not be empty")

    def new_backoff(self, default_retry_for: float = _limits.RETRY_FOR) -> Backoff:
        return Backoff(default_retry_for if self.retry_for is None else self.retry_for)

    async def wait_to_retry(self, backoff: Backoff, error: ScrollgateError) -> None:
        """Sleeps until the next attempt, or raises `error` if there should be none."""
        delay = backoff.delay(error, time.monotonic())
        if delay is None:
            raise error
        logger.warning("%s; retrying in %.1f s", error, delay)
        await self.transport.sleep(delay)

    async def send(
        self, method: str, path: str, *, headers: Mapping[str, str] | None = None, **options: Any
    ) -> Response:
        """Makes one attempt, and a second one with a new credential after a 401. The caller closes the response."""
        headers = {"user-agent": f"scrollgate-python/{__version__}", "accept-encoding": "gzip", **(headers or {})}
        if self.tenant is not None:
            headers["scrollgate-tenant"] = quote(self.tenant, safe="")
        options.setdefault("timeout", self.idle_timeout)

        async def attempt(credential: str) -> Response:
            authorized = {**headers, "authorization": f"Bearer {credential}"}
            response = await self.transport.send(method, self.url + path, headers=authorized, **options)
            if response.status >= 300:
                raise await _refusal(response)
            return response

        credential = await self.credential.get()
        try:
            return await attempt(credential)
        except UnauthorizedError:
            fresh = await self.credential.get(refused=credential)
            if fresh == credential:
                raise
        return await attempt(fresh)


async def read_document(response: Response, shape: type[T]) -> T:
    """Reads a JSON body, and closes the response."""
    body = bytearray()
    try:
        while (chunk := await response.read_chunk()) is not None:
            body += chunk
            if len(body) > _limits.DOCUMENT_BYTES:
                raise ProtocolError("the response is larger than 32 MiB; check the URL")
    finally:
        await response.close()
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        # A proxy can end a body by closing the connection, and then only the JSON shows that it was cut.
        if "json" in response.headers.get("content-type", "") and not isinstance(error, msgspec.ValidationError):
            raise ConnectionFailedError("the response was incomplete") from None
        raise ProtocolError(f"the response is not scrollgate's: {error}; check the URL") from None


async def _refusal(response: Response) -> ApiError:
    retry_after = parse_retry_after(response.headers.get("retry-after", ""), response.headers.get("date", ""))
    without_problem = api_error(response.status, {}, retry_after)
    try:
        return api_error(response.status, await read_document(response, dict[str, Any]), retry_after)
    except ProtocolError:
        return without_problem
    except ConnectionFailedError:
        # The meaning of a 409 or a 410 is in its body, so a response whose body was cut counts as lost.
        if is_temporary(without_problem):
            return without_problem
        raise
