"""A load of ten times the server's memory budget."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dlt_destination.scene import Scene
from harness import readers
from harness.memory import MIB, as_in_a_container

BUDGET_MIB = 64
ROW_BYTES = 1024
PART_ROWS = 8 * MIB // ROW_BYTES
ROWS = 10 * BUDGET_MIB * MIB // ROW_BYTES


def parts(seen):
    """Random bytes, which do not compress."""
    dice = random.Random(seen)
    for first in range(0, ROWS, PART_ROWS):
        bodies = [dice.randbytes(ROW_BYTES) for _ in range(PART_ROWS)]
        yield pa.table({"id": range(first, first + PART_ROWS), "seen": [seen] * PART_ROWS, "body": bodies})


@pytest.mark.long
def test_an_append_and_a_merge_of_ten_times_the_budget(start_server, tmp_path, monkeypatch):
    monkeypatch.delenv("DATA_WRITER__FILE_MAX_ITEMS")
    scene = Scene(start_server(["--memory", f"{BUDGET_MIB}MiB"]), tmp_path, "iceberg")

    with as_in_a_container(scene.server, container_mib=5 * BUDGET_MIB):
        first = scene.run(parts(1))
        assert sum(file.stat().st_size for file in readers.live_files("iceberg", scene.location("items"))) > 640 * MIB
        second = scene.run(parts(2), write_disposition="merge", primary_key="id")

    assert scene.load_ids() == first.loads_ids + second.loads_ids
    table = readers.iceberg_table(scene.location("items"))
    keys = table.scan(selected_fields=("id", "seen")).to_arrow().sort_by("id")
    assert keys["id"].to_pylist() == list(range(ROWS))
    assert pc.unique(keys["seen"]).to_pylist() == [2]
    sample = table.scan(row_filter="id < 100").to_arrow().sort_by("id")
    assert sample["body"].to_pylist() == next(parts(2))["body"][:100].to_pylist()
