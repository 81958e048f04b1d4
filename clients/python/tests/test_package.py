"""The installed package, and the examples in its README."""

import ast
import contextlib
import io
import os
import re
import sys
import tempfile
import unittest
from importlib import metadata
from pathlib import Path

from server import INGEST_TOKEN, PRIVATE_URL, PUBLIC_URL, admin

import scrollgate

README = metadata.metadata("scrollgate").json["description"]


class PackageTest(unittest.TestCase):
    def test_the_wheel_is_typed_and_declares_its_dependencies(self) -> None:
        self.assertTrue(Path(scrollgate.__file__).with_name("py.typed").exists())
        requirements = [re.split("[<>=]", each)[0] for each in metadata.requires("scrollgate") or []]
        self.assertEqual(requirements, ["httpx", "msgspec"])
        imported = set()
        for file in Path(scrollgate.__file__).parent.glob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and node.level == 0:
                    imported.add(node.module)
        self.assertEqual({name.split(".")[0] for name in imported} - sys.stdlib_module_names, set(requirements))

    def test_the_readmes_examples_run(self) -> None:
        key = admin.post("/tenants/acme/keys", json={}).raise_for_status().json()["key"]
        variables = {"key": key, "ingest_token": INGEST_TOKEN}
        # A block that cannot run here has a comment on the line before it.
        examples = re.findall(r"(?<!-->\n)```python\n(.*?)```", str(README), re.DOTALL)
        self.assertGreater(len(examples), 4)
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()) as output:
            for example in examples:
                example = example.replace("https://feeds.example.com", PUBLIC_URL)
                example = example.replace("http://127.0.0.1:8081", PRIVATE_URL)
                exec(example.replace("copy.db", os.path.join(directory, "copy.db")), variables)  # noqa: S102
        self.assertEqual(output.getvalue().count("{'id': 'cus_123', 'plan': 'pro'}"), 5)
