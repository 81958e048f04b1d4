"""What the conformance suite cannot express: Python's own types, threads, tasks and cancellation."""

import asyncio
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import threading
import traceback
import unittest
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from server import PUBLIC_URL, new_tenant, write

from scrollgate import (
    AsyncClient,
    Checkpoint,
    ChecksumMismatchError,
    Client,
    MemoryStore,
    Producer,
    Row,
    ScrollgateError,
    SQLiteStore,
    Transaction,
    UnauthorizedError,
    Upsert,
)


class WithTenant(unittest.TestCase):
    def setUp(self) -> None:
        self.tenant, self.key = new_tenant()
        write(self.tenant, range(3), tags=["a"])
        self.client = Client(PUBLIC_URL + "/", self.key)
        self.addCleanup(self.client.close)
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.file = Path(directory.name, "copy.db")

    def sql(self, statement: str) -> list[Any]:
        with closing(sqlite3.connect(self.file, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


class ClientTest(WithTenant):
    def test_changing_an_object_does_not_change_the_copy(self) -> None:
        for store in [None, SQLiteStore(self.file)]:
            replica = self.client.replica("customers", store)
            self.assertEqual(len(replica.objects), 0)
            replica.sync()
            replica.objects["1"]["tags"].append("b")
            self.assertEqual(replica.objects, {str(id): {"id": id, "tags": ["a"]} for id in range(3)})
            self.assertEqual(sorted(replica.objects), ["0", "1", "2"])
            self.assertNotIn("3", replica.objects)

        lines = self.client.follow("customers")
        while isinstance(line := next(lines), Upsert):
            line.object.clear()
        assert isinstance(line, Checkpoint)
        self.assertEqual((line.verified, line.count), (True, 3))

    def test_a_checkpoint_says_whether_it_was_verified(self) -> None:
        tomorrow = datetime.now(timezone(timedelta(hours=2))) + timedelta(days=1)
        (feed,) = [feed for feed in self.client.feeds() if feed.collection == "customers"]
        for lines in [self.client.follow("customers", "now"), self.client.follow("customers", since=tomorrow)]:
            line = next(lines)
            assert isinstance(line, Checkpoint)
            self.assertEqual((line.verified, line.count, line.checksum), (False, 3, feed.checksum))

    def test_mistakes_in_arguments_raise_at_once(self) -> None:
        for mistake in [
            lambda: Client("feeds.example.com", "key"),
            lambda: Client(PUBLIC_URL, ""),
            lambda: self.client.replica("customers/objects"),
            lambda: self.client.replica("customers", collections=["a"]),
            lambda: self.client.replica("_all", collections=[]),
            lambda: self.client.follow("customers", "now", since="2026-01-01T00:00:00Z"),
            lambda: self.client.follow("customers", since=datetime(2026, 1, 1)),
            lambda: SQLiteStore(":memory:"),
        ]:
            self.assertRaises(ValueError, mistake)
        self.assertRaises(TypeError, lambda: self.client.replica("_all").objects)

    def test_no_text_shows_a_credential(self) -> None:
        secret = "sgk_" + "hidden"
        client = Client(PUBLIC_URL, secret)
        texts = [repr(vars(each)) + repr(each) for each in [client, client.replica("a"), Producer(PUBLIC_URL, secret)]]
        attempts: list[Callable[[], object]] = [
            client.feeds,
            lambda: Client(PUBLIC_URL, secret + "\nx"),
            lambda: Client(f"http://a:{secret}@b", "k"),
        ]
        for attempt in attempts:
            with self.assertRaises((UnauthorizedError, ValueError)) as caught:
                attempt()
            texts += [*traceback.format_exception(caught.exception), repr(vars(caught.exception))]
        self.assertNotIn(secret, "".join(texts))

    def test_an_error_survives_pickling(self) -> None:
        with self.assertRaises(UnauthorizedError) as caught:
            Client(PUBLIC_URL, "sgk_wrong").feeds()
        copy = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((type(copy), str(copy), copy.status), (UnauthorizedError, str(caught.exception), 401))

    def test_threads_and_replicas_can_share_a_file(self) -> None:
        feeds = ["customers", "customers", "_all"]
        replicas = [self.client.replica(feed, SQLiteStore(self.file)) for feed in feeds]

        def write_and_sync(id: int) -> None:
            write(self.tenant, range(id, id + 1))
            replica = replicas[id % 3]
            replica.sync()
            self.assertIn(str(id), replica.collections["customers"])

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(write_and_sync, range(3, 21)))
        for replica in replicas:
            self.assertEqual(replica.sync().count, 21)
        self.assertEqual(self.sql("SELECT count(*) FROM scrollgate_objects"), [(42,)])

    def test_a_follower_continues_after_another_update_has_moved_the_store(self) -> None:
        replica = self.client.replica("customers")
        checkpoints = replica.follow()
        next(checkpoints)
        for id in (3, 4):
            write(self.tenant, range(id, id + 1))
            replica.sync()
        # The stream's next checkpoint is older than the copy, and must not take the copy back.
        self.assertEqual((next(checkpoints).count, len(replica.objects)), (5, 5))

    def test_a_row_that_is_not_json_is_a_mismatch_until_the_feed_replaces_it(self) -> None:
        running = self.client.replica("customers", SQLiteStore(self.file))
        running.sync()
        self.sql("UPDATE scrollgate_objects SET object = 'oops' WHERE id = '0'")
        with self.assertRaises(ChecksumMismatchError) as caught:
            self.client.replica("customers", SQLiteStore(self.file)).sync()
        self.assertEqual((caught.exception.collection, caught.exception.expected.count), ("customers", 3))
        write(self.tenant, range(1))
        running.sync()
        self.assertEqual(running.objects["0"], {"id": 0})

    def run_asyncio_program(self, body: str) -> str:
        program = f"import asyncio, httpx\nfrom scrollgate import *\nasync def main():{body}\nasyncio.run(main())"
        command = [sys.executable, "-c", f"url, key, file = {(PUBLIC_URL, self.key, str(self.file))!r}\n{program}"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=30, check=True).stdout

    def test_an_asyncio_program_exits_while_its_store_is_locked(self) -> None:
        with SQLiteStore(self.file) as store:
            transaction = store.begin("customers")
            self.addCleanup(transaction.rollback)
            self.run_asyncio_program("""
                sync = AsyncClient(url, key).replica("customers", SQLiteStore(file)).sync()
                await asyncio.wait([asyncio.create_task(sync)], timeout=0.2)""")

    def test_the_report_at_exit_does_not_bypass_the_callers_http_client(self) -> None:
        output = self.run_asyncio_program("""
            httpx.Client.send = lambda *_, **__: print("bypassed")
            replica = AsyncClient(url, key, http_client=httpx.AsyncClient(trust_env=False)).replica("customers")
            await replica.sync()
            await replica.sync()""")
        self.assertEqual(output, "")

    def test_ctrl_c_does_not_leave_half_of_a_commit_in_memory(self) -> None:
        interrupts: list[BaseException] = []

        class InterruptingId(str):
            def __hash__(self) -> int:
                if interrupts:
                    raise interrupts.pop()
                return super().__hash__()

        store = MemoryStore()
        first = store.begin("a")
        first.write("a", {"1": "{}"})
        first.commit("first")
        second = store.begin("a")
        second.write("a", {InterruptingId("1"): None, "2": "{}"})
        interrupts.append(KeyboardInterrupt())
        self.assertRaises(KeyboardInterrupt, second.commit, "second")
        second.rollback()
        self.assertEqual((list(store.rows("a", "a")), store.begin("a").cursor), ([("2", "{}")], "second"))

    def test_a_store_that_fails_is_rolled_back(self) -> None:
        replica = self.client.replica("customers", SQLiteStore(self.file, timeout=0))
        self.sql("CREATE TRIGGER fail BEFORE INSERT ON scrollgate_cursors BEGIN SELECT raise(ABORT, 'no'); END")
        self.assertRaises(sqlite3.IntegrityError, replica.sync)
        self.assertEqual((len(replica.objects), replica.cursor), (0, None))
        self.sql("DROP TRIGGER fail")
        self.assertEqual(replica.sync().count, 3)

    def test_the_sqlite_layout_is_that_of_format_1(self) -> None:
        cursor = self.client.replica("customers", SQLiteStore(self.file)).sync().cursor
        columns = "SELECT group_concat(name || ' ' || type || ' ' || pk, ', ') FROM pragma_table_info('scrollgate_{}')"
        self.assertEqual(
            self.sql(columns.format("objects")) + self.sql(columns.format("cursors")),
            [
                ("replica TEXT 1, collection TEXT 2, id TEXT 3, object TEXT 0",),
                ("replica TEXT 1, cursor TEXT 0, format INTEGER 0",),
            ],
        )
        self.assertEqual(self.sql("SELECT * FROM scrollgate_cursors"), [("customers", cursor, 1)])
        self.assertIn(
            ("customers", "customers", "0", '{"id":0,"tags":["a"]}'), self.sql("SELECT * FROM scrollgate_objects")
        )
        self.sql("UPDATE scrollgate_cursors SET format = 2")
        self.assertRaisesRegex(
            ScrollgateError, "format 2", self.client.replica("customers", SQLiteStore(self.file)).sync
        )


class DictStore:
    """An `AsyncStore` for one replica, which is its own transaction."""

    cursor = ""

    def __init__(self) -> None:
        self.committed: dict[tuple[str, str], str] = {}

    async def begin(self, name: str) -> "DictStore":
        self.rows = await asyncio.sleep(0, dict(self.committed))
        return self

    async def scan(self) -> AsyncIterator[Row]:
        for (collection, id), text in self.rows.items():
            yield collection, id, text

    async def get(self, collection: str, ids: Sequence[str]) -> Mapping[str, str]:
        return {id: self.rows[collection, id] for id in ids if (collection, id) in self.rows}

    async def write(self, collection: str, rows: Mapping[str, str | None]) -> None:
        merged = self.rows | {(collection, id): text for id, text in rows.items()}
        self.rows = {key: text for key, text in merged.items() if text is not None}

    async def clear(self, collection: str | None) -> None:
        self.rows = {key: text for key, text in self.rows.items() if collection not in (None, key[0])}

    async def commit(self, cursor: str) -> None:
        self.committed, self.cursor = self.rows, cursor

    async def rollback(self) -> None:
        pass


class AnnouncingStore(MemoryStore):
    def __init__(self) -> None:
        super().__init__()
        self.is_beginning = threading.Event()

    def begin(self, name: str) -> Transaction:
        self.is_beginning.set()
        return super().begin(name)


class AsyncClientTest(WithTenant, unittest.IsolatedAsyncioTestCase):
    async def test_an_async_store_is_filled_and_resumed(self) -> None:
        store = DictStore()
        async with AsyncClient(PUBLIC_URL, self.key) as client:
            await client.replica("customers", store).sync()
            write(self.tenant, range(2, 4))
            await client.replica("customers", store).sync()
        self.assertEqual((len(store.committed), store.committed["customers", "2"]), (4, '{"id":2}'))

    async def test_tasks_can_share_a_file(self) -> None:
        store = SQLiteStore(self.file)
        async with AsyncClient(PUBLIC_URL, self.key) as client:
            syncs = [client.replica(feed, store).sync() for feed in ["customers", "_all"] * 3]
            self.assertEqual([checkpoint.count for checkpoint in await asyncio.gather(*syncs)], [3] * 6)

    async def test_cancelling_while_waiting_for_the_store_leaves_it_unlocked(self) -> None:
        store = AnnouncingStore()
        held = store.begin("customers")
        store.is_beginning.clear()
        async with AsyncClient(PUBLIC_URL, self.key) as client:
            replica = client.replica("customers", store)
            waiting = asyncio.create_task(replica.sync())
            await asyncio.to_thread(store.is_beginning.wait)
            waiting.cancel()
            await asyncio.wait([waiting])
            held.rollback()
            self.assertEqual((await asyncio.wait_for(replica.sync(), 60)).count, 3)
