"""The real server that these tests use. `tests/run python_package` starts it, and passes its addresses."""

import os
import uuid

import httpx

from scrollgate import Producer

PUBLIC_URL = os.environ["TEST_PUBLIC_URL"]
PRIVATE_URL = os.environ["TEST_PRIVATE_URL"]
INGEST_TOKEN = os.environ["TEST_INGEST_TOKEN"]

admin = httpx.Client(
    base_url=PRIVATE_URL + "/admin",
    headers={"authorization": f"Bearer {os.environ['TEST_ADMIN_TOKEN']}"},
    timeout=90,
    trust_env=False,
)


def new_tenant() -> tuple[str, str]:
    """Returns a new tenant's name and its key."""
    tenant = uuid.uuid4().hex
    return tenant, admin.post(f"/tenants/{tenant}/keys", json={}).raise_for_status().json()["key"]


def write(tenant: str, ids: range, collection: str = "customers", **members: object) -> None:
    with Producer(PRIVATE_URL, INGEST_TOKEN) as producer:
        for id in ids:
            producer.upsert(tenant, collection, {"id": id, **members})
