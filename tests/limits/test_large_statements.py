"""Statements that change more rows than fit in memory."""

import duckdb
import pytest

from harness.memory import BUDGET_MIB, MIB, as_in_a_container
from harness.tables import MergeTarget

pytestmark = pytest.mark.long

ROWS = 300_000
WIDTH = 1000
assert ROWS * WIDTH > BUDGET_MIB * MIB


def wide_rows(first: int, n: int) -> str:
    text = f"lpad(CAST(id + {n} AS STRING), {WIDTH}, 'x')"
    return f"SELECT id, {n} AS n, {text} AS text FROM range({first}, {first + ROWS})"


def summary(table: MergeTarget) -> list[tuple]:
    """For each `n`, its count of rows, of ids, and of texts that belong to their row, and its range of ids."""
    intact = f"count(*) FILTER (text = lpad((id + n % 10)::varchar, {WIDTH}, 'x'))"
    found = duckdb.from_arrow(table.read()).aggregate(f"n, count(*), count(DISTINCT id), {intact}, min(id), max(id)")
    return sorted(found.fetchall())


def ids(n: int, start: int, end: int) -> tuple:
    return (n, *[end - start] * 3, start, end - 1)


@pytest.fixture(params=["iceberg-positions", "delta-copy"])
def table(request, server):
    table = MergeTarget(server, request.param)
    server.client.sql(f"CREATE TABLE {table.name} USING {table.fmt} AS {wide_rows(0, 0)}")
    return table


def test_a_merge_whose_source_and_table_are_both_larger_than_memory(server, table):
    with as_in_a_container(server):
        server.client.sql(
            f"""MERGE INTO {table.name} t USING ({wide_rows(1000, 1)}) s ON t.id = s.id AND t.id + s.n <= {ROWS - 10}
            WHEN MATCHED AND t.id < 2000 THEN DELETE
            WHEN MATCHED THEN UPDATE SET n = t.n + s.n, text = s.text
            WHEN NOT MATCHED AND s.id >= {ROWS} THEN INSERT VALUES (id, 11, text)
            WHEN NOT MATCHED BY SOURCE AND t.id < 1000 THEN UPDATE SET n = 10"""
        )
    assert summary(table) == [
        ids(0, ROWS - 10, ROWS),
        ids(1, 2000, ROWS - 10),
        ids(10, 0, 1000),
        ids(11, ROWS, ROWS + 1000),
    ]


def test_an_update_and_a_delete_of_a_table_that_is_larger_than_memory(server, table):
    with as_in_a_container(server):
        server.client.sql(f"UPDATE {table.name} SET n = 10 WHERE id NOT IN (SELECT id FROM range(5))")
        server.client.sql(f"DELETE FROM {table.name} WHERE text IN (SELECT text FROM ({wide_rows(100, 0)}))")
    assert summary(table) == [ids(0, 0, 5), ids(10, 5, 100)]


def test_a_merge_on_a_range_whose_source_is_larger_than_memory(server):
    table = MergeTarget(server)
    server.client.sql(f"CREATE TABLE {table.name} AS {wide_rows(-3, 0)} WHERE id < 1 OR id = {ROWS - 4}")
    with as_in_a_container(server):
        server.client.sql(
            f"""MERGE INTO {table.name} t USING ({wide_rows(0, 1)}) s ON t.id >= s.id AND t.id < s.id + 1
            WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *
            WHEN NOT MATCHED BY SOURCE THEN UPDATE SET n = 10"""
        )
    assert summary(table) == [ids(1, 0, ROWS), ids(10, -3, 0)]
