"""Times a verified bootstrap against only parsing the same lines. `cargo bench -- python` runs it.

Usage: SCROLLGATE_KEY=… benchmark.py URL COLLECTION. It prints the seconds of each measurement as a JSON object.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable

import httpx
import msgspec

from scrollgate import AsyncClient, Client, SQLiteStore

url, collection = sys.argv[1:]
key = os.environ["SCROLLGATE_KEY"]


def download() -> list[bytes]:
    lines: list[bytes] = []
    with httpx.Client(headers={"authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as http:
        link = "?limit=10000"
        while link:
            page = http.get(f"{url}/feed/{collection}{link}").raise_for_status()
            lines += page.content.splitlines()
            link = page.links.get("next", {}).get("url", "")
    return lines


def parse(loads: Callable[[bytes], object]) -> None:
    for line in lines:
        loads(line)


def bootstrap(store: SQLiteStore | None = None) -> None:
    with Client(url, key) as client:
        assert client.replica(collection, store).sync().count == len(lines) - 1


def bootstrap_into_sqlite() -> None:
    with tempfile.TemporaryDirectory() as directory, SQLiteStore(f"{directory}/copy.db") as store:
        bootstrap(store)


async def bootstrap_with_asyncio() -> None:
    async with AsyncClient(url, key) as client:
        assert (await client.replica(collection).sync()).count == len(lines) - 1


def measure(job: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job()
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


lines = download()
results = {
    "json": measure(lambda: parse(json.loads)),
    "msgspec": measure(lambda: parse(msgspec.json.decode)),
    "blocking": measure(bootstrap),
    "asyncio": measure(lambda: asyncio.run(bootstrap_with_asyncio())),
    "sqlite": measure(bootstrap_into_sqlite),
}
print(json.dumps(results))
