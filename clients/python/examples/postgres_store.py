from collections.abc import Iterator, Mapping, Sequence

import psycopg

from scrollgate import Row

TABLES = """
CREATE TABLE IF NOT EXISTS scrollgate_cursors (replica text PRIMARY KEY, cursor text NOT NULL);
CREATE TABLE IF NOT EXISTS scrollgate_objects (
    replica text, collection text, id text, object text NOT NULL, PRIMARY KEY (replica, collection, id));
"""


class PostgresStore:
    def __init__(self, url: str) -> None:
        self.url = url
        with psycopg.connect(url) as db:
            db.execute(TABLES)

    def begin(self, name: str) -> "PostgresTransaction":
        # In a service, take the connection from your pool.
        return PostgresTransaction(psycopg.connect(self.url), name)


class PostgresTransaction:
    def __init__(self, db: psycopg.Connection, name: str) -> None:
        self.db, self.name = db, name
        # The lock makes a second process wait for this transaction.
        db.execute("SELECT pg_advisory_xact_lock(hashtext('scrollgate'), hashtext(%s))", [name])
        saved = db.execute("SELECT cursor FROM scrollgate_cursors WHERE replica = %s", [name]).fetchone()
        self.cursor: str = saved[0] if saved else ""

    def scan(self) -> Iterator[Row]:
        with self.db.cursor("scan") as rows:
            rows.execute("SELECT collection, id, object FROM scrollgate_objects WHERE replica = %s", [self.name])
            yield from rows

    def get(self, collection: str, ids: Sequence[str]) -> Mapping[str, str]:
        # LATERAL with LIMIT makes each id an index lookup, even while a bootstrap outgrows the table's statistics.
        found = self.db.execute(
            "SELECT wanted, object FROM unnest(%s::text[]) wanted, LATERAL (SELECT object FROM scrollgate_objects"
            " WHERE replica = %s AND collection = %s AND id = wanted LIMIT 1) found",
            [list(ids), self.name, collection],
        )
        return dict(found.fetchall())

    def write(self, collection: str, rows: Mapping[str, str | None]) -> None:
        # Update your own tables here too. They then commit together with the cursor.
        self.db.cursor().executemany(
            "DELETE FROM scrollgate_objects WHERE replica = %s AND collection = %s AND id = %s",
            [(self.name, collection, id) for id, text in rows.items() if text is None],
        )
        self.db.cursor().executemany(
            "INSERT INTO scrollgate_objects VALUES (%s, %s, %s, %s)"
            " ON CONFLICT (replica, collection, id) DO UPDATE SET object = excluded.object",
            [(self.name, collection, id, text) for id, text in rows.items() if text is not None],
        )

    def clear(self, collection: str | None) -> None:
        self.db.execute(
            "DELETE FROM scrollgate_objects WHERE replica = %s AND collection = coalesce(%s, collection)",
            [self.name, collection],
        )

    def commit(self, cursor: str) -> None:
        self.db.execute(
            "INSERT INTO scrollgate_cursors VALUES (%s, %s) ON CONFLICT (replica) DO UPDATE SET cursor = %s",
            [self.name, cursor, cursor],
        )
        self.db.commit()
        self.db.close()

    def rollback(self) -> None:
        self.db.close()
