"""The producer with Python's own types, `with` blocks, and cancellation."""

import asyncio
import enum
import gc
import gzip
import json
import queue
import socket
import subprocess
import sys
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import httpx
from server import INGEST_TOKEN, PRIVATE_URL, PUBLIC_URL, new_tenant

from scrollgate import (
    AsyncProducer,
    Client,
    ConnectionFailedError,
    Delete,
    InvalidChangeError,
    OutcomeUnknownError,
    Producer,
    RejectedError,
    ScrollgateError,
    Upsert,
)


class Plan(enum.Enum):
    PRO = "pro"


def nested(levels: int) -> dict[str, Any]:
    return {"id": 1} if levels == 1 else {"id": 1, "inner": nested(levels - 1)}


class ProducerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.tenant, key = new_tenant()
        self.client = Client(PUBLIC_URL, key)
        self.addCleanup(self.client.close)
        self.producer = Producer(PRIVATE_URL, INGEST_TOKEN, batch_size=2, flush_after=None)
        self.addCleanup(self.producer.close)

    def upsert(self, object: Any, **options: Any) -> None:
        self.producer.upsert(self.tenant, "customers", object, **options)

    def ids(self) -> list[str]:
        replica = self.client.replica("customers")
        replica.sync()
        return sorted(replica.objects)

    def test_common_types_are_serialised_exactly_and_at_once(self) -> None:
        noon = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)
        object = {"id": UUID(int=1), "total": Decimal("10.50"), "at": noon, "on": date(2026, 3, 1), "plan": Plan.PRO}
        object |= {"pair": (2**64, 0.1)}
        self.upsert(object, version=noon, revision=1, meta={"event": "paid"})
        object["total"] = 0
        self.producer.delete(self.tenant, "customers", 7, erase=True)
        self.producer.flush()

        lines = self.client.follow("customers")
        upsert, delete = next(lines), next(lines)
        assert isinstance(upsert, Upsert) and isinstance(delete, Delete)
        self.assertEqual(
            upsert.text,
            '{"id":"00000000-0000-0000-0000-000000000001","total":10.50,"at":"2026-03-01T12:00:00+00:00",'
            '"on":"2026-03-01","plan":"pro","pair":[18446744073709551616,0.1]}',
        )
        self.assertEqual((upsert.version, upsert.meta), ("2026-03-01T12:00:00+00:00", {"event": "paid"}))
        self.assertEqual((delete.object_id, delete.erase), ("7", True))

    def test_a_value_that_json_cannot_hold_is_refused_and_named(self) -> None:
        circular: list[Any] = []
        circular.append(circular)
        numbers = [float("nan"), float("-inf"), Decimal("NaN"), Decimal("sNaN"), Decimal("1e999"), 10**400]
        for value in [*numbers, datetime(2026, 3, 1), b"bytes", {1, 2}, {1: 2}, circular]:
            with self.subTest(value), self.assertRaisesRegex(InvalidChangeError, r"^object\['bad'\]"):
                self.upsert({"id": 1, "bad": value})
        for object in [None, [1], {"id": "\ud800"}, nested(101)]:
            self.assertRaises(InvalidChangeError, self.upsert, object)
        self.assertRaises(InvalidChangeError, self.upsert, {"id": 1}, meta={"text": "x" * 4096})
        self.assertEqual(self.producer.pending, ())

    def test_the_local_limits_are_the_servers(self) -> None:
        self.upsert(nested(100))
        self.upsert({"id": 2, "s": "x" * (2**20 - len('{"id":2,"s":""}'))})
        self.upsert({"id": "x" * 513})
        with self.assertRaises(RejectedError) as caught:
            self.producer.flush()
        self.assertEqual([each.change.object_id for each in caught.exception.rejected], ["x" * 513])
        self.assertEqual(self.ids(), ["1", "2"])

    def test_an_error_about_earlier_changes_does_not_lose_the_calls_own_change(self) -> None:
        self.upsert({"id": 1})
        self.upsert({"no id": 2})
        self.assertRaises(RejectedError, self.upsert, {"id": 3})
        self.producer.close()
        self.assertEqual(self.ids(), ["1", "3"])
        self.assertRaisesRegex(ScrollgateError, "closed", self.upsert, {"id": 4})

    def test_an_exception_in_the_block_flushes_and_is_not_hidden(self) -> None:
        with self.assertLogs("scrollgate", "ERROR") as logs, self.assertRaises(ZeroDivisionError), self.producer:
            self.upsert({"id": 1})
            self.upsert({"no id": 2})
            raise ZeroDivisionError
        self.assertEqual(self.ids(), ["1"])
        self.assertIn("rejected 1 of the changes", logs.output[0])

    def test_threads_can_share_a_producer(self) -> None:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda id: self.upsert({"id": id}), range(20)))
        self.assertEqual(self.producer.flush().applied, 20)

    def test_unsent_changes_stay_queued_and_discarding_them_is_logged(self) -> None:
        # A socket that is bound but does not listen refuses connections.
        with socket.socket() as refusing:
            refusing.bind(("127.0.0.1", 0))
            producer = Producer(f"http://127.0.0.1:{refusing.getsockname()[1]}", "token", retry_for=0, flush_after=None)
            producer.upsert(self.tenant, "customers", {"id": 1})
            self.assertRaises(ConnectionFailedError, producer.close)
        self.assertEqual(len(producer.pending), 1)
        with self.assertLogs("scrollgate", "ERROR"):
            del producer
            gc.collect()


def changes_in(request: httpx.Request) -> list[Any]:
    return [json.loads(line) for line in gzip.decompress(request.content).splitlines()]


class MockServerTest(unittest.TestCase):
    def producer(self, refuse: Callable[[list[Any]], httpx.Response | None], **options: Any) -> Producer:
        """Returns a producer whose server puts the ids of each request that it does not refuse into `written`."""
        self.written: queue.Queue[list[int]] = queue.Queue()

        def answer(request: httpx.Request) -> httpx.Response:
            changes = changes_in(request)
            if refusal := refuse(changes):
                return refusal
            self.written.put([change["object_id"] for change in changes])
            return httpx.Response(200, json={"applied": len(changes)})

        http = httpx.Client(transport=httpx.MockTransport(answer))
        return Producer("http://127.0.0.1", "token", http_client=http, **options)

    def test_the_timer_sends_each_batch_and_outlasts_an_outage(self) -> None:
        outage = iter([httpx.Response(429), httpx.Response(503)])
        with self.assertLogs("scrollgate"), self.producer(lambda _: next(outage, None), flush_after=0.01) as producer:
            for id in range(3):
                producer.delete("acme", "customers", id, version=1)
                self.assertEqual(self.written.get(timeout=30), [id])

    def test_the_next_call_raises_the_timers_failure_and_nothing_is_repeated(self) -> None:
        attempts: queue.Queue[object] = queue.Queue()
        outage = iter([httpx.Response(503)])

        def refuse(changes: list[Any]) -> httpx.Response | None:
            attempts.put(changes)
            return next(outage, None)

        with self.assertLogs("scrollgate", "ERROR"), self.producer(refuse, flush_after=0.01) as producer:
            producer.delete("acme", "customers", 1)
            attempts.get(timeout=30)
            self.assertRaises(OutcomeUnknownError, producer.delete, "acme", "customers", 2)
        self.assertEqual(list(self.written.queue), [[2]])

    def test_a_413_splits_the_batch_and_rejects_only_what_cannot_fit(self) -> None:
        for body in ["<html>Request Entity Too Large</html>", '{"code":"too_large","detail":"too large"}']:

            def refuse(changes: list[Any], body: str = body) -> httpx.Response | None:
                is_too_large = len(changes) > 3 or any("meta" in change for change in changes)
                return httpx.Response(413, text=body) if is_too_large else None

            producer = self.producer(refuse, flush_after=None)
            for id in range(9):
                producer.delete("acme", "customers", id, meta={"large": True} if id == 5 else None)
            with self.assertLogs("scrollgate"), self.assertRaises(RejectedError) as caught:
                producer.close()
            rejected = [(each.change.object_id, each.code) for each in caught.exception.rejected]
            self.assertEqual(rejected, [("5", "too_large")])
            self.assertEqual([id for ids in self.written.queue for id in ids], [0, 1, 2, 3, 4, 6, 7, 8])

    def test_an_erasure_that_needs_an_upgrade_does_not_hold_up_its_batch(self) -> None:
        def refuse(changes: list[Any]) -> httpx.Response | None:
            erases = any("erase" in change for change in changes)
            return httpx.Response(409, json={"code": "upgrade_required", "detail": "upgrade"}) if erases else None

        with self.assertRaises(RejectedError) as caught, self.producer(refuse, flush_after=None) as producer:
            for id in range(3):
                producer.delete("acme", "customers", id, erase=id == 1)
        rejected = [(each.change.object_id, each.code) for each in caught.exception.rejected]
        self.assertEqual((rejected, list(self.written.queue)), ([("1", "upgrade_required")], [[0, 2]]))

    def test_a_call_from_within_a_call_raises_instead_of_deadlocking(self) -> None:
        producer: Producer = self.producer(lambda _: producer.close(), flush_after=None)
        producer.delete("acme", "customers", 1)
        self.assertRaisesRegex(RuntimeError, "signal handler", producer.flush)

    def test_a_program_exits_despite_the_timer_and_logs_its_unsent_changes(self) -> None:
        program = f"import scrollgate; scrollgate.Producer({PRIVATE_URL!r}, 't', flush_after=600).delete('a', 'b', 1)"
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60, check=True)
        self.assertEqual(result.stderr.count(b"1 unsent changes"), 1)


class AsyncProducerTest(unittest.IsolatedAsyncioTestCase):
    async def test_the_timer_sends_a_change_and_close_leaves_no_task(self) -> None:
        sent = asyncio.Event()

        def answer(_: httpx.Request) -> httpx.Response:
            sent.set()
            return httpx.Response(200, json={"applied": 1})

        http = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        tasks = asyncio.all_tasks()
        async with AsyncProducer("http://127.0.0.1", "token", http_client=http) as producer:
            await producer.delete("acme", "customers", 1)
            await asyncio.wait_for(sent.wait(), 30)
            await producer.delete("acme", "customers", 2)
        self.assertEqual((producer.outcomes.applied, asyncio.all_tasks()), (2, tasks))

    async def test_a_cancelled_request_without_versions_is_not_sent_again(self) -> None:
        connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        async with await asyncio.start_server(lambda *ends: connections.put_nowait(ends), "127.0.0.1", 0) as silent:
            producer = AsyncProducer(
                f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}", "token", flush_after=None
            )
            await producer.upsert("acme", "customers", {"id": 1})
            flush = asyncio.create_task(producer.flush())
            request, response = await connections.get()
            await request.readline()
            flush.cancel()
            with self.assertRaises(OutcomeUnknownError) as caught:
                await producer.close()
            response.close()
        self.assertEqual(([change.object_id for change in caught.exception.changes], connections.qsize()), (["1"], 0))
