"""The retry policy: which failures are temporary, how long to wait, and when to give up. It does no I/O."""

import random
import time
from datetime import timezone
from email.utils import parsedate_to_datetime

from . import _limits
from ._errors import ApiError, ConnectionFailedError, ScrollgateError


def is_temporary(error: ScrollgateError) -> bool:
    if isinstance(error, ApiError):
        return error.status in (408, 429) or error.status >= 500
    return isinstance(error, ConnectionFailedError)


def may_have_written(error: ScrollgateError) -> bool:
    """Returns whether the server may apply the changes of a request that failed with this error."""
    if isinstance(error, ApiError):
        return error.status >= 500
    return error.request_sent if isinstance(error, ConnectionFailedError) else True


def parse_retry_after(value: str, date: str) -> float | None:
    """Parses `Retry-After` into seconds. A date is compared with the response's `Date`, because clocks differ."""
    if value.isascii() and value.isdigit():
        return min(float(value), _limits.MAX_RETRY_AFTER)
    until = _parse_http_date(value)
    if until is None:
        return None
    return min(max(until - (_parse_http_date(date) or time.time()), 0), _limits.MAX_RETRY_AFTER)


def _parse_http_date(text: str) -> float | None:
    try:
        parsed = parsedate_to_datetime(text)
        return parsed.replace(tzinfo=parsed.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError):
        return None


class Backoff:
    """Tracks one series of consecutive failures. Create a new one after each success."""

    def __init__(self, retry_for: float) -> None:
        self._retry_for = retry_for
        self._ceiling = _limits.FIRST_DELAY
        self._first_failure: float | None = None

    def delay(self, error: ScrollgateError, now: float) -> float | None:
        """Returns how long to wait before the next attempt, or `None` to give up."""
        if not is_temporary(error):
            return None
        # The jitter keeps the clients of a failed gateway from all reconnecting at the same moment.
        delay = random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(2 * self._ceiling, _limits.MAX_DELAY)
        if isinstance(error, ApiError):
            delay = max(delay, error.retry_after or 0)
        if self._first_failure is None:
            self._first_failure = now
        return delay if now + delay <= self._first_failure + self._retry_for else None
