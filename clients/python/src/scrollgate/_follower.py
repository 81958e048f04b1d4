"""The state behind `Client.follow`."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from ._checksum import Tally, digest
from ._lines import Checkpoint, Line, Upsert, WireLine, find_mismatch, to_change, to_checkpoint
from ._reader import Feed, Reader
from ._session import Session


class Verifier:
    """Checks the lines of a feed that is read from its beginning. It keeps each object's digest, and does no I/O."""

    def __init__(self) -> None:
        self._digests: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._sums: defaultdict[str, int] = defaultdict(int)

    def check(self, line: Line) -> None:
        if isinstance(line, Checkpoint):
            self._check_checkpoint(line)
            return
        digests = self._digests[line.collection]
        self._sums[line.collection] -= digests.pop(line.object_id, 0)
        if isinstance(line, Upsert):
            new = digests[line.object_id] = digest(line.object_id, line.text)
            self._sums[line.collection] += new

    def _check_checkpoint(self, checkpoint: Checkpoint) -> None:
        for unlisted in self._digests.keys() - checkpoint.feeds.keys():
            del self._digests[unlisted], self._sums[unlisted]
        tallies = {name: Tally().plus(len(digests), self._sums[name]) for name, digests in self._digests.items()}
        if mismatch := find_mismatch(checkpoint, tallies):
            raise mismatch


class Follower:
    def __init__(
        self, session: Session, feed: Feed, cursor: str | None, since: datetime | str | None, verify: bool
    ) -> None:
        start = _start_parameters(cursor, since)
        self._feed = feed.name
        self._reader = Reader(session, feed, start, stream=True)
        self._verifier = Verifier() if verify and not start else None
        self._received: Iterator[WireLine] = iter(())

    async def next_line(self) -> Line:
        while True:
            for received in self._received:
                line: Line
                if received.operation in ("upsert", "delete"):
                    line = to_change(received, self._feed)
                elif received.operation == "checkpoint":
                    line = to_checkpoint(received, self._feed, verified=self._verifier is not None)
                else:
                    continue
                if self._verifier:
                    self._verifier.check(line)
                return line
            self._received = iter(await self._reader.next_lines())

    async def close(self) -> None:
        await self._reader.close()


def _start_parameters(cursor: str | None, since: datetime | str | None) -> dict[str, str]:
    if since is None:
        return {"cursor": cursor} if cursor else {}
    if cursor:
        raise ValueError("pass either cursor or since, not both")
    if isinstance(since, str):
        return {"since": since}
    if since.utcoffset() is None:
        raise ValueError("since needs a time zone")
    return {"since": since.isoformat()}
