"""A store in a SQLite file."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from ._errors import ScrollgateError
from ._store import ReadableStore, Row, Transaction

# The version of the layout below. It is saved with each cursor.
_FORMAT = 1
_TABLES = (
    """CREATE TABLE IF NOT EXISTS scrollgate_objects (
    replica TEXT NOT NULL, collection TEXT NOT NULL, id TEXT NOT NULL, object TEXT NOT NULL,
    PRIMARY KEY (replica, collection, id))""",
    """CREATE TABLE IF NOT EXISTS scrollgate_cursors (
    replica TEXT NOT NULL PRIMARY KEY, cursor TEXT NOT NULL, format INTEGER NOT NULL)""",
)
_OF_COLLECTION = "FROM scrollgate_objects WHERE replica = ? AND collection = ?"


class SQLiteStore(ReadableStore):
    """Keeps rows in the table `scrollgate_objects`, and cursors in `scrollgate_cursors`.

    The file may hold other tables, and any number of replicas. It is switched to WAL mode, so that readers never wait.
    SQLite has one writer at a time, and a transaction waits up to `timeout` seconds for its turn.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 600) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLiteStore needs a file; without a store, a replica is kept in memory")
        self._path = os.path.abspath(path)
        self._timeout = timeout
        self._reader_lock = threading.Lock()
        self._reader = self._connect()
        self._close_reader = weakref.finalize(self, self._reader.close)
        for statement in ("PRAGMA journal_mode = WAL", *_TABLES):
            self._execute_when_free(self._reader, statement)

    def close(self) -> None:
        self._close_reader()

    def __enter__(self) -> "SQLiteStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, name: str) -> Transaction:
        connection = self._connect()
        try:
            self._execute_when_free(connection, "BEGIN IMMEDIATE")
            return _SQLiteTransaction(connection, name)
        except BaseException:
            connection.close()
            raise

    def collections(self, name: str) -> Iterable[str]:
        return [
            row[0] for row in self._query("SELECT DISTINCT collection FROM scrollgate_objects WHERE replica = ?", name)
        ]

    def lookup(self, name: str, collection: str, object_id: str) -> str | None:
        found = self._query(f"SELECT object {_OF_COLLECTION} AND id = ?", name, collection, object_id)
        return found[0][0] if found else None

    def rows(self, name: str, collection: str) -> Iterator[tuple[str, str]]:
        # An unfinished query pins its connection to one commit, so this one cannot use the shared connection.
        with closing(self._connect()) as connection:
            yield from connection.execute(f"SELECT id, object {_OF_COLLECTION}", (name, collection))

    def count(self, name: str, collection: str) -> int:
        return int(self._query(f"SELECT count(*) {_OF_COLLECTION}", name, collection)[0][0])

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)

    def _query(self, statement: str, *parameters: str) -> list[Any]:
        with self._reader_lock:
            return self._reader.execute(statement, parameters).fetchall()

    def _execute_when_free(self, connection: sqlite3.Connection, statement: str) -> None:
        """Waits for the write lock in short steps, because Ctrl-C cannot interrupt SQLite's own wait."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute(statement).fetchall()
                return
            except sqlite3.OperationalError as error:
                if "database is locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


class _SQLiteTransaction:
    cursor: str

    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._connection = connection
        self._name = name
        saved = connection.execute("SELECT cursor, format FROM scrollgate_cursors WHERE replica = ?", (name,))
        self.cursor, layout = saved.fetchone() or ("", _FORMAT)
        if layout != _FORMAT:
            raise ScrollgateError(f"the replica {name} is stored in format {layout}; upgrade the scrollgate package")

    def scan(self) -> Iterable[Row]:
        statement = "SELECT collection, id, object FROM scrollgate_objects WHERE replica = ?"
        return self._connection.execute(statement, (self._name,))

    def get(self, collection: str, ids: Sequence[str]) -> Mapping[str, str]:
        statement = f"SELECT id, object {_OF_COLLECTION} AND id IN (SELECT value FROM json_each(?))"
        return dict(self._connection.execute(statement, (self._name, collection, json.dumps(ids, ensure_ascii=False))))

    def write(self, collection: str, rows: Mapping[str, str | None]) -> None:
        self._connection.executemany(
            f"DELETE {_OF_COLLECTION} AND id = ?",
            [(self._name, collection, id) for id, text in rows.items() if text is None],
        )
        self._connection.executemany(
            "INSERT INTO scrollgate_objects (replica, collection, id, object) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (replica, collection, id) DO UPDATE SET object = excluded.object",
            [(self._name, collection, id, text) for id, text in rows.items() if text is not None],
        )

    def clear(self, collection: str | None) -> None:
        if collection is None:
            self._connection.execute("DELETE FROM scrollgate_objects WHERE replica = ?", (self._name,))
        else:
            self._connection.execute(f"DELETE {_OF_COLLECTION}", (self._name, collection))

    def commit(self, cursor: str) -> None:
        statement = "INSERT OR REPLACE INTO scrollgate_cursors (replica, cursor, format) VALUES (?, ?, ?)"
        self._connection.execute(statement, (self._name, cursor, _FORMAT))
        self._connection.commit()
        self._connection.close()

    def rollback(self) -> None:
        # Closing alone would keep the lock for as long as an unfinished scan is referenced.
        with closing(self._connection):
            self._connection.rollback()
