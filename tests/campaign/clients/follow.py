"""Follows an account with the Python library, and writes the copy to a file at each checkpoint.

    SCROLLGATE_KEY=KEY follow.py URL FILE

The replica is stored in SQLite, so it continues from its cursor after a kill.
"""

import json
import os
import sys

from scrollgate import Client, SQLiteStore

url, path = sys.argv[1:]
replica = Client(url, os.environ["SCROLLGATE_KEY"]).replica("_all", SQLiteStore(f"{path}.db"))
for _ in replica.follow():
    copy = {name: dict(objects) for name, objects in replica.collections.items()}
    with open(f"{path}.new", "w") as file:
        file.write(json.dumps(copy))
    os.replace(f"{path}.new", path)
