"""The store that a replica has by default."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from ._store import ReadableStore, Row, Transaction


@dataclass
class _Copy:
    """One replica's committed state."""

    cursor: str = ""
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    # A transaction holds the first lock throughout. Readers wait only for the second, which covers a commit.
    transaction_lock: threading.Lock = field(default_factory=threading.Lock)
    commit_lock: threading.Lock = field(default_factory=threading.Lock)


class MemoryStore(ReadableStore):
    """Keeps each object as JSON text, which is smaller than a dict and which no reader can change."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}

    def begin(self, name: str) -> Transaction:
        return _MemoryTransaction(self._copy(name))

    def collections(self, name: str) -> Iterable[str]:
        copy = self._copy(name)
        with copy.commit_lock:
            return [collection for collection, table in copy.tables.items() if table]

    def lookup(self, name: str, collection: str, object_id: str) -> str | None:
        copy = self._copy(name)
        with copy.commit_lock:
            return copy.tables.get(collection, {}).get(object_id)

    def rows(self, name: str, collection: str) -> Iterable[tuple[str, str]]:
        copy = self._copy(name)
        with copy.commit_lock:
            return copy.tables.get(collection, {}).copy().items()

    def count(self, name: str, collection: str) -> int:
        copy = self._copy(name)
        with copy.commit_lock:
            return len(copy.tables.get(collection, {}))

    def _copy(self, name: str) -> _Copy:
        return self._copies.get(name) or self._copies.setdefault(name, _Copy())


class _MemoryTransaction:
    def __init__(self, copy: _Copy) -> None:
        copy.transaction_lock.acquire()
        self.cursor = copy.cursor
        self._copy = copy
        self._is_open = True
        # The committed tables that have not been cleared, and the writes on top of them.
        self._kept = dict(copy.tables)
        self._writes: dict[str, dict[str, str | None]] = {}

    def scan(self) -> Iterator[Row]:
        for collection in self._kept.keys() | self._writes.keys():
            for object_id, text in (self._kept.get(collection, {}) | self._writes.get(collection, {})).items():
                if text is not None:
                    yield collection, object_id, text

    def get(self, collection: str, ids: Sequence[str]) -> Mapping[str, str]:
        kept, writes = self._kept.get(collection, {}), self._writes.get(collection, {})
        return {id: text for id in ids if (text := writes[id] if id in writes else kept.get(id)) is not None}

    def write(self, collection: str, rows: Mapping[str, str | None]) -> None:
        self._writes.setdefault(collection, {}).update(rows)

    def clear(self, collection: str | None) -> None:
        if collection is None:
            self._kept, self._writes = {}, {}
        else:
            self._kept.pop(collection, None)
            self._writes.pop(collection, None)

    def commit(self, cursor: str) -> None:
        with self._copy.commit_lock:
            try:
                self._apply(cursor)
            except BaseException:
                # The tables are changed in place, so after Ctrl-C the commit can only be completed.
                self._apply(cursor)
                raise
        self._end()

    def _apply(self, cursor: str) -> None:
        for collection, writes in self._writes.items():
            table = self._kept.setdefault(collection, {})
            table.update(cast(dict[str, str], writes))
            for deleted in [object_id for object_id, text in writes.items() if text is None]:
                del table[deleted]
        self._copy.tables, self._copy.cursor = self._kept, cursor

    def rollback(self) -> None:
        self._end()

    def _end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._copy.transaction_lock.release()
