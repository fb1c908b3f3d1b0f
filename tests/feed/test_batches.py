"""Commits whose rows span many batches, where the reader skips rows and the feed walks two versions in step."""

import collections

import pyarrow as pa
import pytest

from feed.styles import new_table
from harness.feed import changes

COUNT = 100_000


def row(n: int, mark: str) -> dict:
    return {"id": n, "tags": None if n % 7 == 0 else [n] * (n % 3), "text": f"{mark}{n:040}"}


@pytest.mark.parametrize("style", ["iceberg-vectors", "delta-copy"])
def test_a_few_changes_among_many_rows_are_all_that_the_feed_gives(server, style):
    table, client = new_table(server, style), server.client
    rows = pa.Table.from_pylist([row(n, "a") for n in range(COUNT)])
    start = int(client.write(table.ref, rows, table_properties=table.properties)["version"])
    updated = [0, *range(17, COUNT - 1, 211), COUNT - 1]
    inserted = range(COUNT, COUNT + 30_000)
    source = pa.Table.from_pylist([row(n, "b") for n in [*updated, *inserted]], rows.schema)
    clauses = "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    client.sql(f"MERGE INTO {table.name} t USING s ON t.id = s.id {clauses}", {"s": source})

    found = collections.defaultdict(list)
    for change in changes(client, table.ref, start, ["id"]).sort_by("id").to_pylist():
        found[change["_change_type"]].append({name: change[name] for name in rows.column_names})

    assert found == {
        "update_preimage": [row(n, "a") for n in updated],
        "update_postimage": [row(n, "b") for n in updated],
        "insert": [row(n, "b") for n in inserted],
    }
