"""Real DuckDB with its Iceberg extension, in a process of its own.

The extensions come from a third party's wheels, which exist only for an older DuckDB than the suites import. DuckDB
checks their signatures as it loads them.
"""

import json
import sys
from pathlib import Path

from testbed import fetch
from testbed.process import Conversation

VERSION = "1.5.5"
EXTENSIONS = ("httpfs", "avro", "iceberg")


def packages() -> Path:
    wanted = [f"duckdb=={VERSION}", *(f"duckdb-extension-{name}=={VERSION}" for name in EXTENSIONS)]

    def build(folder: Path) -> None:
        options = ("--no-deps", "--no-cache-dir", "--only-binary", ":all:", "--target", folder)
        fetch.download(f"DuckDB {VERSION}", sys.executable, "-m", "pip", "install", *options, *wanted)

    return fetch.cached(f"duckdb-{VERSION}-python-{sys.version_info.minor}", build)


class DuckDB(Conversation):
    def __init__(self, folder: Path):
        program = ["env", f"PYTHONPATH={packages()}", f"HOME={folder}", sys.executable]
        super().__init__([*program, Path(__file__).parent / "shell.py", *EXTENSIONS], folder)

    def sql(self, script: str) -> list[dict]:
        """The rows of the last statement. Raises RuntimeError with DuckDB's message."""
        return self.ask(json.dumps(script))
