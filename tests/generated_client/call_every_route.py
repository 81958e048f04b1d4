"""Calls every operation of the OpenAPI document through a generated client.

tests/system/generated_client.rs starts the node, and runs this script. A new route needs a call here.
"""

import hashlib
import hmac
import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from checked_client import CheckedClient

public_url, private_url, admin_token, hint_url = sys.argv[1:]
client = CheckedClient(public_url, private_url)
admin = partial(client.call, admin_token)
models = importlib.import_module("generated.models")
USERS = {"tenant": "acme", "collection": "users"}
LARGE = 2**63 + 1


def eventually(find: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def define_collections() -> None:
    settings = {"history": "2h", "schema": {"type": "object", "required": ["id"]}}
    assert admin("put_collection", 200, "users", body=settings).history == "2h"
    projection = {"include": ["/id"], "rename": {"/id": "/key"}, "where": {"/id": [1]}}
    assert admin("put_projection", 200, "users", "ids", body=projection).name == "ids"
    admin("get_projection", 200, "users", "ids")
    admin("list_projections", 200, "users")
    admin("get_collection", 200, "users")
    admin("list_collections", 200)
    admin("remove_projection", 204, "users", "ids")


def write_changes(operation: str, id: int) -> None:
    write = partial(admin, operation, **USERS)
    change = {"version": 2, "meta": {"why": "test"}, "object": {"id": id, "large": LARGE}}
    assert write(200, body=[change]).applied == 1
    assert write(202, body=[change], prefer="respond-async").accepted == 1
    conflict = write(409, body=[{"version": 2, "object": {"id": id}}])
    assert (conflict.code, conflict.rejected[0].code) == ("rejected", "version_conflict")
    assert write(400, body=[{"object_id": 9, "object": {}}]).errors[0].index == 0
    assert write(413, body=[{"object": {"id": 9, "text": "x" * 2**20}}]).errors[0].line == 1
    assert client.call("wrong", operation, 401, body=[change], **USERS).code == "unauthorized"


def write_every_kind_of_change() -> None:
    write_changes("ingest", 1)
    write_changes("ingest_as_admin", 2)
    admin("ingest", 200, body=[{"operation": "delete", "object_id": 3, "erase": True}], **USERS)
    admin("ingest", 200, body=[{"object": {"id": 3}}], mode=models.IngestMode.REPAIR, **USERS)
    assert admin("list_rejects", 200).rejects[0].code == "version_conflict"


def read_feeds(call: Callable[..., Any]) -> None:
    page = call("read_feed", 200, "users", limit=1)
    assert isinstance(page, models.FeedPage) and page.has_more and page.checkpoint is None
    first = page.changes[0]
    assert (first.operation, first.object_["large"], first.meta["why"]) == ("upsert", LARGE, "test")
    rest = call("read_feed", 200, "users", cursor=page.cursor, format_=models.ReadFeedFormat.JSON)
    assert [change.object_id for change in rest.changes] == ["2", "3", "3"]
    assert rest.checkpoint.count == 3
    account = call("read_feed", 200, "_all", since=first.time, collections="users")
    assert (len(account.changes), account.checkpoint.feeds[0].count) == (4, 3)
    assert call("read_feed", 400, "users", cursor="wrong").code == "invalid_cursor"
    assert call("read_feed", 410, "_all", cursor=account.cursor).code == "cursor_expired"
    assert call("list_feeds", 200).feeds[-1].checksum == rest.checkpoint.checksum
    assert len(call("read_digests", 200, "users").splitlines()) == 4
    objects = call("read_objects", 200, "users", id=["1", "2"]).splitlines()
    assert json.loads(objects[1])["object_id"] == "2"


def manage_hints(call: Callable[..., Any]) -> None:
    secret = "whsec_" + "A" * 32
    endpoint = call("add_hint", 201, body={"url": hint_url, "body": "json", "secret": secret})
    assert endpoint.secret == secret
    assert eventually(lambda: call("list_hints", 200).hints[0].last_outcome).status == 200
    call("remove_hint", 204, endpoint.id)


def on_behalf(operation: str, status: int, *path: str, **arguments: Any) -> Any:
    return admin(f"{operation}_on_behalf", status, "acme", *path, **arguments)


def use_a_key() -> None:
    key = admin("create_key", 201, "acme", body={"label": "test", "expires_at": "2100-01-01T00:00:00Z"})
    tenant = partial(client.call, key.key)
    for call in (tenant, on_behalf):
        read_feeds(call)
        manage_hints(call)
    assert tenant("read_schema", 200, "users")["type"] == "object"
    assert tenant("read_schema", 404, "issues").code == "not_found"
    lines = [json.loads(line) for line in admin("export", 200).splitlines()]
    admin("import", 204, body=next(line for line in lines if line.get("kind") == "key"))
    start = json.loads(admin("create_backup", 200, body={}).splitlines()[0])
    admin("report_saved_backup", 204, body={"time": start["time"]})
    assert admin("restore", 200, body={"step": "release"}).complete
    assert "in progress" in admin("restore_lines", 400, id=start["id"], body=b"{}\n").detail
    assert admin("list_keys", 200, "acme").keys[0].expires_at.year == 2100
    admin("revoke_key", 204, "acme", key.id)


def use_a_partner_key() -> None:
    key = admin("create_partner_key", 201, body={"tenants": ["globex"]})
    assert admin("change_partner_key", 200, key.id, body={"tenants": ["acme"]}).tenants == ["acme"]
    admin("list_partner_keys", 200)
    assert client.call(key.key, "list_own_tenants", 200).tenants[0].tenant == "acme"
    assert client.call(key.key, "read_feed", 200, "users", scrollgate_tenant="acme").changes
    admin("revoke_partner_key", 204, key.id)


def use_the_portal() -> None:
    link = admin("create_portal_link", 201, "acme", body={"collections": ["users"]})
    portal = partial(client.call, link.token)
    assert portal("get_portal_session", 200).tenant == "acme"
    key = portal("create_own_key", 201, body={"label": "own"})
    assert portal("list_own_keys", 200).keys[0].id == key.id
    tenant = partial(client.call, key.key)
    assert tenant("list_own_keys", 403).code == "forbidden"

    checkpoint = tenant("read_feed", 200, "users").checkpoint
    report = {"cursor": checkpoint.cursor, "count": checkpoint.count, "checksum": checkpoint.checksum}
    tenant("report_copy", 204, "users", body=report)
    eventually(lambda: [one for one in portal("list_own_consumers", 200).consumers if one.copy == "verified"])
    assert admin("list_consumers", 200, tenant="acme").consumers
    portal("revoke_own_key", 204, key.id)


def use_a_source() -> None:
    eventually(lambda: admin("list_sources", 200).sources)
    signature = hmac.new(b"secret", b"{}", hashlib.sha256).hexdigest()
    client.client(public_url, "none").get_httpx_client().headers["x-hub-signature-256"] = f"sha256={signature}"
    client.call("none", "receive_webhook", 200, "github", body={})
    # These two have no body when they succeed, which takes a held feed or a PostgreSQL source.
    admin("confirm_hold", 404, "github", "0")
    admin("resync_source", 404, "github")


def operate() -> None:
    for operation in ["get_level", "upgrade", "list_damage", "list_lanes", "list_tenants", "list_topic_faults"]:
        admin(operation, 200)
    assert admin("whoami", 200).role == "admin"
    assert admin("list_events", 200, tenant="acme").events[0].tenant == "acme"
    admin("recover", 200, "control")
    assert admin("healthz", 200) == admin("readyz", 200) == "ok\n"
    assert "scrollgate_" in admin("metrics", 200)
    assert admin("openapi", 200)["openapi"].startswith("3.1")


def load_pages() -> None:
    for page, directory in [("console", "admin"), ("portal", "portal")]:
        assert "<html" in admin(page, 200)
        assert "<svg" in admin(f"{page}_file", 200, directory, "icon.svg")
        assert "import" in admin(f"{page}_file", 200, directory, "main.js")


def remove_everything() -> None:
    assert admin("remove_collection", 409, "users").code == "not_empty"
    admin("put_feed_state", 202, "acme", "users", body={"loading": True})
    admin("empty_feed", 202, "acme", "users")
    admin("erase_tenant", 202, "acme")
    admin("put_collection", 200, "unused", body={})
    admin("remove_collection", 204, "unused")


define_collections()
write_every_kind_of_change()
use_a_source()
use_a_key()
use_a_partner_key()
use_the_portal()
operate()
load_pages()
remove_everything()
assert not client.uncalled, f"add calls for these operations: {sorted(client.uncalled)}"
