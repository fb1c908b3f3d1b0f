"""Commits whose rows do not fit in the server's memory."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from feed.styles import new_table
from harness import refused
from harness.feed import changes

pytestmark = pytest.mark.long
COUNT = 100_000


def wide_rows(ids: range, mark) -> pa.Table:
    """Each takes a kilobyte in memory, and little on disk."""
    return pa.table({"id": ids, "text": [f"{mark(n)}{n:01000}" for n in ids]})


@pytest.fixture
def small(start_server):
    return start_server(["--memory", "128MiB"])


def summary(feed: pa.Table) -> dict:
    found = feed.combine_chunks().group_by("_change_type").aggregate([("id", "count"), ("id", "sum")]).to_pylist()
    return {row["_change_type"]: (row["id_count"], row["id_sum"]) for row in found}


@pytest.mark.parametrize("style", ["iceberg-vectors", "delta-copy"])
def test_several_readers_match_the_rows_of_a_large_overwrite(small, style):
    table, client = new_table(small, style), small.client
    old = wide_rows(range(COUNT), lambda n: "a")
    start = int(client.write(table.ref, old, table_properties=table.properties)["version"])
    client.write(table.ref, wide_rows(range(10, COUNT + 20), lambda n: "ab"[n % 2]), "overwrite")

    def read(_):
        return summary(changes(client, table.ref, start, ["id"], columns=["id", "_change_type"]))

    updated = range(11, COUNT, 2)
    ids = {"delete": range(10), "insert": range(COUNT, COUNT + 20)}
    ids |= {"update_preimage": updated, "update_postimage": updated}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [{kind: (len(own), sum(own)) for kind, own in ids.items()}] * 4


def test_more_equal_rows_than_fit_in_memory_are_refused(small):
    table, client = new_table(small, "delta-copy"), small.client
    start = int(client.write(table.ref, pa.table({"id": pa.repeat(0, 10 * COUNT)}))["version"])
    client.sql(f"UPDATE {table.name} SET id = 1")

    with refused("LIMIT_EXCEEDED", "--memory"):
        changes(client, table.ref, start)


def test_equal_rows_that_were_copied_cancel_out_whatever_their_number(small):
    table, client = new_table(small, "delta-copy"), small.client
    ids = pc.if_else(pc.equal(pa.array(range(10 * COUNT)), 5), 1, 0)
    start = int(client.write(table.ref, pa.table({"id": ids}))["version"])
    client.sql(f"DELETE FROM {table.name} WHERE id = 1")

    assert summary(changes(client, table.ref, start)) == {"delete": (1, 1)}
