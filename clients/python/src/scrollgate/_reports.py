"""Tells the provider whether a replica's copy is right. No failure here ever reaches the caller."""

import atexit
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from . import _limits
from ._checksum import Tally
from ._lines import Checkpoint
from ._reader import ACCOUNT, Feed
from ._session import Credential, Session, logger
from ._transport import BlockingTransport, run_blocking

# The reports that were held back by the rate limit. They outlive their replicas, so that they can be sent at exit.
_unsent: dict["Reporter", dict[str, Any]] = {}


class Reporter:
    """Sends the reports of one feed: the first, each one whose verdict differs, and otherwise one every 10 s."""

    def __init__(self, session: Session, feed: Feed) -> None:
        self.session = session
        self._feed = feed
        self._last_verdict: bool | None = None
        self._last_sent = -math.inf

    async def record(self, checkpoint: Checkpoint, tallies: Mapping[str, Tally], *, matches: bool) -> None:
        report = _report(self._feed, checkpoint, tallies)
        now = time.monotonic()
        _unsent.pop(self, None)
        if matches != self._last_verdict or now >= self._last_sent + _limits.REPORT_INTERVAL:
            self._last_verdict, self._last_sent = matches, now
            await self.send(report)
        elif len(_unsent) < _limits.UNSENT_REPORTS:
            _unsent[self] = report

    async def send(self, report: dict[str, Any]) -> None:
        try:
            response = await self.session.send(
                "POST",
                self._feed.path + "/report",
                params=self._feed.query,
                json=report,
                timeout=_limits.REPORT_TIMEOUT,
            )
            try:
                # The connection can be used again only if the empty body has been read.
                await response.read_chunk()
            finally:
                await response.close()
        except Exception as error:  # noqa: BLE001 - a credential callback can raise anything
            logger.debug("the report for %s failed: %s", self._feed.name, error)


def _report(feed: Feed, checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> dict[str, Any]:
    entries = {
        collection: {**asdict(tallies.get(collection, Tally())), "expected": asdict(expected)}
        for collection, expected in checkpoint.feeds.items()
    }
    if feed.name != ACCOUNT:
        return {"cursor": checkpoint.cursor, **entries[feed.name]}
    return {"cursor": checkpoint.cursor, "feeds": [{"collection": name, **entry} for name, entry in entries.items()]}


async def send_last_reports(reporters: Iterable[Reporter]) -> None:
    deadline = time.monotonic() + _limits.LAST_REPORTS_TIMEOUT
    for reporter in list(reporters):
        report = _unsent.pop(reporter, None)
        if report and time.monotonic() < deadline:
            await reporter.send(report)


@atexit.register
def _send_reports_of_unclosed_clients() -> None:
    if not _unsent:
        return
    # No event loop runs at exit, so an asyncio client's reports need a blocking transport, and cannot use its callback.
    blocking = BlockingTransport()
    for reporter in list(_unsent):
        session = reporter.session
        if isinstance(session.transport, BlockingTransport):
            continue
        if session.transport.owns_http:
            reporter.session = replace(session, transport=blocking, credential=Credential(session.credential.current))
        else:
            # Another HTTP client would send the credential without the caller's proxy and TLS settings.
            del _unsent[reporter]
    run_blocking(send_last_reports(_unsent))
    run_blocking(blocking.close())
