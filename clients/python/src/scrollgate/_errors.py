"""The errors of this package."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._changes import Change, Rejection
    from ._checksum import Tally


class ScrollgateError(Exception):
    """The base class of this package's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues pickle errors. The default would pass the message to each subclass's own constructor.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ApiError(ScrollgateError):
    """The server, or a proxy in front of it, answered with an error status.

    `code` and `detail` are empty if the answer came from a proxy. `problem` is the whole error document, and
    `retry_after` is in seconds.
    """

    def __init__(self, status: int, problem: Mapping[str, Any], retry_after: float | None = None) -> None:
        self.status = status
        self.problem = problem
        self.code = str(problem.get("code", ""))
        self.detail = str(problem.get("detail", ""))
        self.retry_after = retry_after
        super().__init__(
            f"{self.detail} ({status} {self.code})" if self.code else f"the server answered with status {status}"
        )


class InvalidRequestError(ApiError):
    """The request is invalid or too large (400 or 413)."""


class UnauthorizedError(ApiError):
    """The credential is unknown, expired or revoked (401)."""


class NotFoundError(ApiError):
    """The collection or tenant does not exist, or the credential may not read it (404)."""


class CursorExpiredError(ApiError):
    """The feed cannot be continued from this cursor (410). Read it again from the beginning, into an empty copy."""


class RateLimitedError(ApiError):
    """A quota is exhausted, or the server is overloaded (429)."""


class UnavailableError(ApiError):
    """The server cannot answer at the moment (5xx)."""


class FeedLoadingError(UnavailableError):
    """The provider is still filling the feed (503). Keep your copy, and try again later."""


class ConnectionFailedError(ScrollgateError):
    """The connection failed, or the response was cut or silent.

    `request_sent` is false only if the server cannot have received the request.
    """

    def __init__(self, message: str, *, request_sent: bool = True) -> None:
        super().__init__(message)
        self.request_sent = request_sent


class ProtocolError(ScrollgateError):
    """The response is not in scrollgate's format."""


class ChecksumMismatchError(ScrollgateError):
    """The copy differs from the checkpoint at `cursor`. `Replica.rebuild` repairs it."""

    def __init__(self, collection: str, cursor: str, expected: "Tally", actual: "Tally") -> None:
        super().__init__(
            f"the copy of {collection} is wrong: it has {actual}, but the feed has {expected}; "
            "read the feed again from the beginning, for example with replica.rebuild()"
        )
        self.collection = collection
        self.cursor = cursor
        self.expected = expected
        self.actual = actual


class InvalidHintError(ScrollgateError):
    """The request is not a recent hint that was signed with the endpoint's secret."""


class InvalidChangeError(ScrollgateError, ValueError):
    """The change cannot be sent, and was not queued."""


class RejectedError(ScrollgateError):
    """The server refused the changes in `rejected`. It took the other changes of their batch."""

    def __init__(self, rejected: Sequence["Rejection"]) -> None:
        first = rejected[0]
        super().__init__(
            f"the server rejected {len(rejected)} of the changes, starting with {first.change}: "
            f"{first.detail} ({first.code})"
        )
        self.rejected = rejected


class OutcomeUnknownError(ScrollgateError):
    """The server may or may not apply `changes`. Sending them again could overwrite newer changes."""

    def __init__(self, changes: Sequence["Change"], cause: str) -> None:
        super().__init__(
            f"{len(changes)} changes may or may not be applied: {cause}; "
            "give every change a version, so that the producer can retry safely"
        )
        self.changes = changes


_ERRORS_BY_STATUS = {
    400: InvalidRequestError,
    401: UnauthorizedError,
    404: NotFoundError,
    413: InvalidRequestError,
    429: RateLimitedError,
}
# These errors go by the server's code. A proxy's 410 must not make a reader discard its copy.
_ERRORS_BY_CODE = {"cursor_expired": CursorExpiredError, "feed_loading": FeedLoadingError}


def api_error(status: int, problem: Mapping[str, Any], retry_after: float | None) -> ApiError:
    """Returns the most specific error for a response."""
    by_status = _ERRORS_BY_STATUS.get(status, UnavailableError if status >= 500 else ApiError)
    return _ERRORS_BY_CODE.get(str(problem.get("code")), by_status)(status, problem, retry_after)
