"""Calls a client that openapi-python-client has generated, and checks what it makes of each response.

The client is the package `generated`, which exists only while the test runs.
"""

import importlib
import io
import keyword
import typing
from typing import Any

import attrs
import httpx
import jsonschema

PRIVATE_TAGS = {"admin", "ingest", "operations"}


def assert_fully_typed(value: object) -> None:
    """Asserts that no model in `value` has received a field that it does not declare."""
    if isinstance(value, list):
        for item in value:
            assert_fully_typed(item)
    elif attrs.has(type(value)):
        fields = attrs.asdict(typing.cast(attrs.AttrsInstance, value), recurse=False)
        undeclared = fields.pop("additional_properties", {})
        # A model without fields of its own stands for any JSON object.
        assert not (fields and undeclared), f"{type(value).__name__} lacks {list(undeclared)}"
        assert_fully_typed(list(fields.values()))


def to_model(annotation: Any, body: Any) -> Any:
    """Converts a request's body, which is JSON or bytes, to the generated type in `annotation`."""
    model = next(iter(typing.get_args(annotation)), annotation)
    if isinstance(body, bytes):
        return model(payload=io.BytesIO(body))
    return [model.from_dict(item) for item in body] if isinstance(body, list) else model.from_dict(body)


class CheckedClient:
    def __init__(self, public_url: str, private_url: str) -> None:
        self.public_url = public_url
        self.private_url = private_url
        self.document = httpx.get(f"{public_url}/openapi.json").json()
        operations = [operation for path in self.document["paths"].values() for operation in path.values()]
        self.operations = {operation["operationId"]: operation for operation in operations}
        assert len(self.operations) == len(operations), "two operations have the same id"
        self.uncalled = set(self.operations)
        self.clients: dict[tuple[str, str], Any] = {}

    def call(self, token: str, name: str, status: int, *path: object, **arguments: Any) -> Any:
        """Calls the operation `name`, expects `status`, and returns the parsed response.

        The first call of each operation is preceded by one that fails, to check its errors too.
        """
        if name in self.uncalled:
            self.uncalled.remove(name)
            problem = self.send(token, name, 400, path, arguments, {"surprise": "1"})
            assert problem.code == "invalid_request", problem
        return self.send(token, name, status, path, arguments, {})

    def send(
        self,
        token: str,
        name: str,
        status: int,
        path: tuple[object, ...],
        arguments: dict[str, Any],
        query: dict[str, str],
    ) -> Any:
        operation = self.operations[name]
        tag = operation["tags"][0]
        module = f"{name}_" if keyword.iskeyword(name) else name
        function = importlib.import_module(f"generated.api.{tag}.{module}").sync_detailed
        if "body" in arguments:
            arguments = arguments | {"body": to_model(typing.get_type_hints(function)["body"], arguments["body"])}
        client = self.client(self.private_url if tag in PRIVATE_TAGS else self.public_url, token)
        client.get_httpx_client().params = query
        response = function(*path, client=client, **arguments)
        assert response.status_code == status, f"{name}: {response}"
        assert status >= 400 or str(status) in operation["responses"], f"{name} does not describe {status}"
        if response.content:
            assert response.parsed is not None, f"{name} drops the body of {status}"
            self.validate(operation["responses"].get(str(status), operation["responses"]["default"]), response)
            assert_fully_typed(response.parsed)
        return response.parsed

    def client(self, url: str, token: str) -> Any:
        if (url, token) not in self.clients:
            self.clients[url, token] = importlib.import_module("generated").AuthenticatedClient(url, token)
        return self.clients[url, token]

    def validate(self, described: Any, response: Any) -> None:
        """Checks the body against its schema, because the generated client does not check most types."""
        content_type = response.headers["content-type"].split(";")[0]
        schema = described["content"][content_type]["schema"] | {"components": self.document["components"]}
        body = httpx.Response(200, content=response.content)
        is_json = content_type.endswith(("/json", "+json"))
        jsonschema.Draft202012Validator(schema).validate(body.json() if is_json else body.text)
