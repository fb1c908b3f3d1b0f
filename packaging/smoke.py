"""Tries the installed wheels: a table that PyIceberg reads, and a server that ends when its owner is killed."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyiceberg.table import StaticTable

import lakerun

KILLED_OWNER = "import lakerun, os, sys; print(lakerun.start(sys.argv[1]).pid, flush=True); os.kill(os.getpid(), 9)"


def write_and_read(folder: str) -> None:
    with lakerun.start(folder) as lake:
        lake.write("db.orders", {"id": [1, 2, 3]})
        assert lake.sql("SELECT sum(id) AS total FROM db.orders").to_pylist() == [{"total": 6}]
    table = StaticTable.from_metadata(f"{folder}/warehouse/db/orders")
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == [1, 2, 3]


def is_running(pid: int) -> bool:
    """In a container, nothing may collect an ended orphan, which then stays as a zombie."""
    try:
        if sys.platform == "linux":
            return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
        os.kill(pid, 0)
    except (FileNotFoundError, ProcessLookupError):
        return False
    return True


def kill_the_owner(folder: str) -> None:
    pid = int(subprocess.run([sys.executable, "-c", KILLED_OWNER, folder], stdout=subprocess.PIPE).stdout)
    deadline = time.monotonic() + 60
    while is_running(pid):
        assert time.monotonic() < deadline, "the server has outlived its owner"
        time.sleep(0.1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_and_read(scratch)
        kill_the_owner(scratch)
    print("the wheels work")
