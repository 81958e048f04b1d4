"""The driver for the conformance suite. tests/system/conformance/README.md describes its commands.

With `--asyncio` it drives the asyncio interface, and otherwise the blocking one. Both run in an event loop, as the
blocking one also does in a notebook.
"""

import asyncio
import inspect
import itertools
import json
import sys
from dataclasses import asdict
from typing import Any

import scrollgate

ASYNCIO = "--asyncio" in sys.argv


async def result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def take(iterator: Any) -> Any:
    return await anext(iterator) if ASYNCIO else next(iterator)


def open_store(target: str) -> scrollgate.Store:
    if target.startswith("sqlite:"):
        return scrollgate.SQLiteStore(target.removeprefix("sqlite:"))
    from postgres_store import PostgresStore

    return PostgresStore(target)


class Driver:
    _client: Any
    _replica: Any
    _producer: Any
    _lines: Any = None
    _checkpoints: Any = None

    async def client(self, url: str, key: Any = None, keys: list[str] | None = None, **options: Any) -> None:
        if keys:
            remaining = itertools.chain(keys, itertools.repeat(keys[-1]))

            async def fetch_key() -> str:
                return await asyncio.sleep(0, next(remaining))

            key = fetch_key if ASYNCIO else lambda: next(remaining)
        self._client = (scrollgate.AsyncClient if ASYNCIO else scrollgate.Client)(url, key, **options)

    async def follow(self, **options: Any) -> None:
        self._lines = self._client.follow(**options)

    async def read(self) -> list[dict[str, Any]]:
        lines = []
        while not isinstance(line := await take(self._lines), scrollgate.Checkpoint):
            change = {"cursor": line.cursor, "collection": line.collection, "object_id": line.object_id}
            if isinstance(line, scrollgate.Upsert):
                lines.append({"operation": "upsert", "object": json.dumps(line.object), **change})
            else:
                lines.append({"operation": "delete", **change})
        return [*lines, {"operation": "checkpoint", "cursor": line.cursor}]

    async def tenants(self) -> list[str]:
        return [entry.tenant for entry in await result(self._client.tenants())]

    async def replica(self, store: str | None = None, **options: Any) -> None:
        self._replica = self._client.replica(store=open_store(store) if store else None, **options)
        self._checkpoints = self._replica.follow()

    async def sync(self) -> Any:
        await result(self._replica.sync())
        return self._replica.cursor

    async def rebuild(self) -> Any:
        await result(self._replica.rebuild())
        return self._replica.cursor

    async def watch(self) -> Any:
        await take(self._checkpoints)
        return self._replica.cursor

    async def objects(self) -> dict[str, dict[str, str]]:
        collections = self._replica.collections.items()
        return {name: {id: json.dumps(value) for id, value in objects.items()} for name, objects in collections}

    async def close(self) -> None:
        for iterator in filter(None, [self._lines, self._checkpoints]):
            await result(iterator.aclose() if ASYNCIO else iterator.close())
        await result(self._client.close())

    async def digest(self, object_id: str, object: str) -> str:
        return f"{scrollgate.digest(object_id, object):032x}"

    async def verify_hint(self, body: str, headers: dict[str, str], secrets: list[str]) -> dict[str, Any]:
        hint = scrollgate.verify_hint(body, headers, secrets)
        return {"collections": hint.collections, "tenant": hint.tenant}

    async def producer(self, **options: Any) -> None:
        # The suite counts requests, and a timer would add some on a slow machine.
        self._producer = (scrollgate.AsyncProducer if ASYNCIO else scrollgate.Producer)(**options, flush_after=None)

    async def upsert(self, objects: list[str], **options: Any) -> None:
        for text in objects:
            await result(self._producer.upsert(object=json.loads(text), **options))

    async def delete(self, **options: Any) -> None:
        await result(self._producer.delete(**options))

    async def flush(self) -> dict[str, int]:
        return asdict(await result(self._producer.flush()))

    async def close_producer(self) -> dict[str, int]:
        await result(self._producer.close())
        return asdict(self._producer.outcomes)


def describe(error: scrollgate.ScrollgateError) -> dict[str, Any]:
    described: dict[str, Any] = {"type": type(error).__name__, "message": str(error)}
    if isinstance(error, scrollgate.RejectedError):
        described["rejected"] = [{"code": each.code, "tenant": each.change.tenant} for each in error.rejected]
    if isinstance(error, scrollgate.OutcomeUnknownError):
        described["changes"] = len(error.changes)
    return described


async def main() -> None:
    driver = Driver()
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        members = json.loads(line)
        try:
            answer = {"ok": await getattr(driver, members.pop("command"))(**members)}
        except scrollgate.ScrollgateError as error:
            answer = {"error": describe(error)}
        print(json.dumps(answer), flush=True)


asyncio.run(main())
