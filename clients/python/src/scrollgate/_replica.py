"""Keeps a store equal to a feed. Everything between two checkpoints is one transaction, which commits only if the
second checkpoint matches.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from . import _limits
from ._checksum import Tally, digest
from ._errors import ChecksumMismatchError, CursorExpiredError, ProtocolError
from ._lines import Checkpoint, WireLine, find_mismatch, to_checkpoint
from ._objects import Object, Objects
from ._reader import ACCOUNT, Feed, Reader
from ._reports import Reporter
from ._session import Session, logger
from ._store import AsyncStore, AsyncTransaction, ReadableStore

# The latest object of each id, or `None` if the id was deleted.
_Changes: TypeAlias = dict[str, msgspec.Raw | None]


@dataclass
class ReplicaState:
    """What a replica keeps between its updates."""

    session: Session
    feed: Feed
    store: AsyncStore
    readable_store: ReadableStore | None
    reporter: Reporter
    # The last checkpoint that was committed. While the store has its cursor, its tallies are those of the rows.
    checkpoint: Checkpoint | None = None

    @property
    def name(self) -> str:
        selection = "?collections=" + ",".join(self.feed.collections) if self.feed.collections else ""
        return self.feed.name + selection + (f"@{self.session.tenant}" if self.session.tenant else "")


class ReplicaBase:
    """The members of `Replica` and `AsyncReplica` that send no request."""

    def __init__(self, state: ReplicaState) -> None:
        self._state = state

    @property
    def cursor(self) -> str | None:
        """The cursor of the last checkpoint that this replica has verified."""
        return self._state.checkpoint.cursor if self._state.checkpoint else None

    @property
    def objects(self) -> Mapping[str, Object]:
        """The objects at the last verified checkpoint, by id. Each lookup returns a new dict."""
        if self._state.feed.name == ACCOUNT:
            raise TypeError("an account has several collections; use replica.collections[name]")
        return self.collections[self._state.feed.name]

    @property
    def collections(self) -> Mapping[str, Mapping[str, Object]]:
        """The objects of each collection at the last verified checkpoint."""
        state, store = self._state, self._state.readable_store
        if store is None:
            raise TypeError("this replica has a store of your own; query your database instead")
        if state.feed.name != ACCOUNT:
            names = [state.feed.name]
        else:
            names = sorted(state.checkpoint.feeds if state.checkpoint else store.collections(state.name))
        return {collection: Objects(store, state.name, collection) for collection in names}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._state.name} at cursor {self.cursor}>"


class _StoreMoved(Exception):
    """Another update has committed to the store since this one chose its cursor."""


class Update:
    """One call of `sync`, `rebuild` or `follow`. Several may run at once, because the store lets only one write."""

    def __init__(self, replica: ReplicaState, *, stream: bool = False, rebuild: bool = False) -> None:
        self._replica = replica
        self._stream = stream
        self._rebuild_requested = rebuild
        self._transaction: AsyncTransaction | None = None
        # The cursor that the store must have when the next transaction begins.
        self._stored_cursor = ""
        self._must_clear = False
        self._has_written = False
        # The tallies of the rows, including those that the open transaction has written.
        self._tallies: dict[str, Tally] = {}
        self._reader: Reader | None = None
        self._received: Iterator[WireLine] = iter(())

    async def run_once(self) -> Checkpoint:
        try:
            return await self.next_checkpoint()
        finally:
            await self.close()

    async def next_checkpoint(self) -> Checkpoint:
        """Reads to the next checkpoint, and commits it. After an error, the update can only be closed."""
        try:
            checkpoint = await self._read_with_restarts()
            mismatch = await self._commit_if_matching(checkpoint)
        finally:
            await self._roll_back()
        await self._replica.reporter.record(checkpoint, self._tallies, matches=mismatch is None)
        if mismatch:
            raise mismatch
        return checkpoint

    async def close(self) -> None:
        if self._reader:
            await self._reader.close()

    async def _read_with_restarts(self) -> Checkpoint:
        if self._reader is None:
            self._transaction = await self._replica.store.begin(self._replica.name)
            await self._start_from_store(self._transaction)
            # The store stays unlocked until there is something to write, because the server may be down.
            await self._roll_back()
        rebuilds = 0
        while True:
            try:
                return await self._read_to_checkpoint()
            except _StoreMoved:
                # The transaction stays open, so that the other update cannot overtake this one again.
                await self._start_from_store(await self._begin())
            except CursorExpiredError as error:
                rebuilds += 1
                if rebuilds > _limits.REBUILDS:
                    raise
                logger.warning("rebuilding the replica of %s: %s", self._replica.name, error)
                await self._roll_back()
                await self._start_at("", {})

    async def _start_from_store(self, transaction: AsyncTransaction) -> None:
        cursor = self._stored_cursor = transaction.cursor
        known = self._replica.checkpoint
        if self._rebuild_requested or not cursor:
            await self._start_at("", {})
        elif known and known.cursor == cursor:
            await self._start_at(cursor, known.feeds)
        else:
            await self._start_at(cursor, await _tally_rows(transaction))

    async def _start_at(self, cursor: str, tallies: Mapping[str, Tally]) -> None:
        await self.close()
        self._reader = Reader(self._replica.session, self._replica.feed, {"cursor": cursor}, stream=self._stream)
        self._received = iter(())
        self._tallies = dict(tallies)
        self._must_clear = not cursor

    async def _read_to_checkpoint(self) -> Checkpoint:
        """Writes the changes before the next checkpoint, and returns it with the transaction still open."""
        assert self._reader
        feed = self._replica.feed.name
        batch: defaultdict[str, _Changes] = defaultdict(dict)
        rows = size = 0
        while True:
            for line in self._received:
                if line.operation == "upsert":
                    batch[line.collection or feed][line.object_id] = line.object
                elif line.operation == "delete":
                    batch[line.collection or feed][line.object_id] = None
                elif line.operation == "checkpoint":
                    await self._write(batch)
                    return to_checkpoint(line, feed, verified=True)
                rows += 1
                size += len(line.object)
                if rows >= _limits.STORE_BATCH_ROWS or size >= _limits.STORE_BATCH_BYTES:
                    await self._write(batch)
                    batch.clear()
                    rows = size = 0
            self._received = iter(await self._reader.next_lines())

    async def _write(self, batch: Mapping[str, _Changes]) -> None:
        transaction = await self._begin()
        if self._must_clear:
            await transaction.clear(None)
            self._must_clear, self._has_written = False, True
        for collection, changes in batch.items():
            replaced = await transaction.get(collection, list(changes))
            self._tallies[collection] = _tally_after(self._tallies.get(collection, Tally()), replaced, changes)
            await transaction.write(
                collection, {id: None if text is None else str(text, "utf-8") for id, text in changes.items()}
            )
            self._has_written = True

    async def _commit_if_matching(self, checkpoint: Checkpoint) -> ChecksumMismatchError | None:
        transaction = await self._begin()
        if find_mismatch(checkpoint, self._tallies):
            # If another program changed a row and the feed then replaced it, only the running tally is wrong.
            self._tallies = await _tally_rows(transaction)
        if mismatch := find_mismatch(checkpoint, self._tallies):
            return mismatch
        for unlisted in self._tallies.keys() - checkpoint.feeds.keys():
            await transaction.clear(unlisted)
            del self._tallies[unlisted]
            self._has_written = True
        if self._has_written or checkpoint.cursor != self._stored_cursor:
            await transaction.commit(checkpoint.cursor)
            self._transaction = None
        self._stored_cursor = checkpoint.cursor
        self._replica.checkpoint = checkpoint
        return None

    async def _begin(self) -> AsyncTransaction:
        """Returns the open transaction, and starts one if there is none."""
        if self._transaction is None:
            self._transaction = await self._replica.store.begin(self._replica.name)
            if self._transaction.cursor != self._stored_cursor:
                raise _StoreMoved
        return self._transaction

    async def _roll_back(self) -> None:
        transaction, self._transaction, self._has_written = self._transaction, None, False
        if transaction is not None:
            await transaction.rollback()


def _tally_after(tally: Tally, replaced: Mapping[str, str], changes: _Changes) -> Tally:
    try:
        added = [digest(id, text) for id, text in changes.items() if text is not None]
    except ValueError as error:
        raise ProtocolError(f"the response is not a feed: {error}") from None
    removed = sum(_digest_of_row(id, text) for id, text in replaced.items())
    return tally.plus(len(added) - len(replaced), sum(added) - removed)


async def _tally_rows(transaction: AsyncTransaction) -> dict[str, Tally]:
    counts: defaultdict[str, int] = defaultdict(int)
    sums: defaultdict[str, int] = defaultdict(int)
    async for collection, object_id, text in transaction.scan():
        counts[collection] += 1
        sums[collection] += _digest_of_row(object_id, text)
    return {collection: Tally().plus(count, sums[collection]) for collection, count in counts.items()}


def _digest_of_row(object_id: str, text: str) -> int:
    """A row that is no longer JSON adds nothing to the checksum, and so fails a checkpoint like any other wrong row."""
    try:
        return digest(object_id, text)
    except ValueError:
        return 0
