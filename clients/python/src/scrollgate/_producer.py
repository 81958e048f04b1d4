"""Batches a provider's changes, and sends each batch until its outcome is known or a retry would be unsafe."""

import atexit
import gzip
import math
import time
import weakref
from dataclasses import dataclass

import msgspec

from . import _limits
from ._changes import Change, Outcomes, Rejection
from ._errors import ApiError, ConnectionFailedError, OutcomeUnknownError, ProtocolError, RejectedError, ScrollgateError
from ._retry import Backoff, may_have_written
from ._session import Session, logger, read_document


class _Refusal(msgspec.Struct):
    index: int
    detail: str
    code: str = ""


class _Answer(msgspec.Struct):
    """The body of any answer of `/ingest`."""

    applied: int = 0
    unchanged: int = 0
    stale: int = 0
    accepted: int = 0
    rejected: list[_Refusal] = []
    errors: list[_Refusal] = []


@dataclass
class _Result:
    """What one answer means for a batch."""

    counts: _Answer
    rejected: list[Rejection]
    unwritten: list[Change]


def _result_of_answer(batch: list[Change], answer: _Answer) -> _Result:
    if answer.applied + answer.unchanged + answer.stale + answer.accepted + len(answer.rejected) != len(batch):
        raise ProtocolError("the response does not account for every change; check the URL")
    return _Result(answer, [Rejection(batch[each.index], each.code, each.detail) for each in answer.rejected], [])


def _result_of_error(batch: list[Change], error: ApiError) -> _Result | None:
    """Returns `None` unless the error blames particular changes."""
    if error.code == "rejected":
        return _result_of_answer(batch, msgspec.convert(error.problem, _Answer))
    if error.status == 413 and not error.problem.get("errors") and len(batch) == 1:
        return _Result(_Answer(), [Rejection(batch[0], "too_large", str(error))], [])
    if error.code == "upgrade_required":
        details = {index: error.detail for index, change in enumerate(batch) if change.erase}
    elif error.code in ("invalid_request", "too_large"):
        details = {each.index: each.detail for each in msgspec.convert(error.problem, _Answer).errors}
    else:
        return None
    # Nothing was written. The caller did not choose the batch, so one invalid change must not take the others with it.
    rejected = [Rejection(batch[index], error.code, detail) for index, detail in details.items()]
    unwritten = [change for index, change in enumerate(batch) if index not in details]
    return _Result(_Answer(), rejected, unwritten) if rejected else None


class ProducerBase:
    """What `Producer` and `AsyncProducer` have in common."""

    def __init__(self, session: Session, batch_size: int, flush_after: float | None) -> None:
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        if flush_after is not None and not 0 <= flush_after < math.inf:
            raise ValueError("flush_after must be a number of seconds, or None")
        self._session = session
        self._flush_after = flush_after
        self._timer_is_running = False
        # When the timer may send the batch, by the monotonic clock.
        self._due = 0.0
        self._batch_size = batch_size
        self._lock = session.transport.new_lock()
        self._batch: list[Change] = []
        self._batch_bytes = 0
        self._outcomes = Outcomes()
        # Failures that the caller has not been told of yet.
        self._rejected: list[Rejection] = []
        self._unknown: OutcomeUnknownError | None = None
        self._is_closed = False
        _producers.add(self)

    @property
    def outcomes(self) -> Outcomes:
        """The outcomes of all the changes that have been sent so far."""
        return self._outcomes

    @property
    def pending(self) -> tuple[Change, ...]:
        """The changes that are waiting to be sent."""
        return tuple(self._batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._session.url!r})"

    def __del__(self) -> None:
        self._log_unsent()

    def _log_unsent(self) -> None:
        # `_batch` is missing if the constructor has raised.
        if getattr(self, "_batch", None):
            logger.error("%r was discarded with %d unsent changes; call flush() or close()", self, len(self._batch))
            self._set_batch([])

    async def _add(self, change: Change) -> None:
        async with self._lock:
            if self._is_closed:
                raise ScrollgateError("the producer is closed")
            if len(self._batch) >= self._batch_size or self._batch_bytes + len(change.line) > _limits.BATCH_BYTES:
                await self._send_batch(self._session.new_backoff())
            self._batch.append(change)
            self._batch_bytes += len(change.line)
            self._start_timer()
            # These failures are about earlier changes. A caller who logs them and goes on must not lose this one.
            self._raise_failures()

    def _start_timer(self) -> None:
        if self._flush_after is None:
            return
        if len(self._batch) == 1:
            self._due = time.monotonic() + self._flush_after
        if not self._timer_is_running:
            self._session.transport.start_in_background(self._run_timer())
            self._timer_is_running = True

    async def _run_timer(self) -> None:
        """Sends each batch that becomes due, and ends when there is none."""
        backoff = Backoff(math.inf)
        while True:
            await self._session.transport.sleep(min(max(self._due - time.monotonic(), 0), _limits.MAX_DELAY))
            async with self._lock:
                if not self._batch or self._flush_after is None:
                    self._timer_is_running = False
                    return
                if time.monotonic() >= self._due:
                    await self._send_in_background(backoff)
                if not self._batch:
                    backoff = Backoff(math.inf)

    async def _send_in_background(self, backoff: Backoff) -> None:
        try:
            # The timer waits between attempts without the lock, so that callers can go on queueing during an outage.
            await self._send_batch(Backoff(retry_for=0))
        except Exception as error:  # noqa: BLE001 - a credential callback can raise anything
            delay = backoff.delay(error, time.monotonic()) if isinstance(error, ScrollgateError) else None
            delay = delay or _limits.MAX_DELAY
            self._due = time.monotonic() + delay
            logger.warning("%r could not send its changes: %s; retrying in %.1f s", self, error, delay)
        # The next call raises these, but there may never be one.
        self._log_failures()

    async def _flush(self) -> Outcomes:
        async with self._lock:
            await self._send_batch(self._session.new_backoff())
            self._raise_failures()
            return self._outcomes

    async def _close(self, error_in_block: BaseException | None = None) -> None:
        async with self._lock:
            # If this flush fails, the caller may save `pending`, and the timer must not send those changes too.
            self._flush_after = None
            try:
                await self._send_batch(self._session.new_backoff())
                self._raise_failures()
            except ScrollgateError as error:
                if error_in_block is None:
                    raise
                # Raising would hide the block's own error from the caller's handlers.
                logger.error("the producer could not flush after an error in its block: %s", error)
            finally:
                # A call raises only one error, and this may be the last call.
                self._log_failures()
                # With changes left, the producer stays open, so that the caller can try again.
                if not self._batch:
                    self._is_closed = True
                    await self._session.transport.close()

    async def _send_batch(self, backoff: Backoff) -> None:
        """Empties the batch, or raises. Rejections and unknown outcomes are kept for `_raise_failures`."""
        request_size = len(self._batch)
        while self._batch:
            await self._session.credential.get()
            sent, rest = self._batch[:request_size], self._batch[request_size:]
            is_repeatable = all(change.version is not None for change in sent)
            try:
                result = await self._post(sent)
            except ScrollgateError as error:
                if isinstance(error, ApiError) and error.status == 413 and len(sent) > 1:
                    # A proxy's limit is below the batch's size, so the same request would be refused for ever.
                    request_size = len(sent) // 2
                    logger.warning("%s; sending %d changes at a time", error, request_size)
                elif may_have_written(error) and not is_repeatable:
                    self._record_unknown(sent, rest, error)
                else:
                    if isinstance(error, ApiError):
                        self._due = max(self._due, time.monotonic() + (error.retry_after or 0))
                    await self._session.wait_to_retry(backoff, error)
            except BaseException:
                # A cancellation or Ctrl-C leaves the outcome as unknown as a lost response does.
                if not is_repeatable:
                    self._record_unknown(sent, rest, ConnectionFailedError("their request was interrupted"))
                raise
            else:
                self._record(result, rest)

    async def _post(self, batch: list[Change]) -> _Result:
        body = gzip.compress(b"".join(change.line for change in batch), compresslevel=1)
        headers = {"content-type": "application/x-ndjson", "content-encoding": "gzip"}
        try:
            response = await self._session.send("POST", "/ingest", headers=headers, content=body)
        except ApiError as error:
            if result := _result_of_error(batch, error):
                return result
            raise
        return _result_of_answer(batch, await read_document(response, _Answer))

    def _record(self, result: _Result, rest: list[Change]) -> None:
        before, counts = self._outcomes, result.counts
        self._outcomes = Outcomes(
            before.applied + counts.applied,
            before.unchanged + counts.unchanged,
            before.stale + counts.stale,
            before.accepted + counts.accepted,
        )
        self._rejected += result.rejected
        self._set_batch(result.unwritten + rest)

    def _record_unknown(self, sent: list[Change], rest: list[Change], cause: ScrollgateError) -> None:
        earlier = self._unknown.changes if self._unknown else ()
        self._unknown = OutcomeUnknownError([*earlier, *sent], str(cause))
        self._unknown.__cause__ = cause
        self._set_batch(rest)

    def _raise_failures(self) -> None:
        if self._unknown:
            unknown, self._unknown = self._unknown, None
            raise unknown
        if self._rejected:
            rejected, self._rejected = self._rejected, []
            raise RejectedError(rejected)

    def _log_failures(self) -> None:
        if self._unknown:
            logger.error("%s", self._unknown)
        if self._rejected:
            logger.error("%s", RejectedError(self._rejected))

    def _set_batch(self, batch: list[Change]) -> None:
        self._batch, self._batch_bytes = batch, sum(len(change.line) for change in batch)


_producers: weakref.WeakSet[ProducerBase] = weakref.WeakSet()


@atexit.register
def _log_unsent_changes() -> None:
    # A running timer refers to its producer, whose `__del__` is then not called.
    for producer in list(_producers):
        producer._log_unsent()
