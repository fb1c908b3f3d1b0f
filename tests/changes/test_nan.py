"""Every NaN is one value, above every number, as in Spark and DuckDB. `0.0 / 0.0` on x86 has its sign set."""

import math

import duckdb
import pyarrow as pa
import pytest

from harness import refused

pytestmark = pytest.mark.in_turn("target")

SIGNED = math.copysign(math.nan, -1)
ROWS = pa.table({"id": [1, 2, 3, 4], "x": [SIGNED, -1.0, math.inf, math.nan]})


@pytest.fixture
def floats(target):
    target.append(ROWS)
    return target


@pytest.mark.parametrize("condition", ["x < 0", "x > 0", "x = CAST('NaN' AS DOUBLE)", "x - x <= 0", "-x < 0"])
def test_a_delete_keeps_the_rows_that_duckdb_keeps(server, floats, condition):
    server.client.sql(f"DELETE FROM {floats.name} WHERE {condition}")

    kept = duckdb.from_arrow(ROWS).query("t", f"SELECT id FROM t WHERE NOT ({condition}) ORDER BY id").fetchall()
    assert floats.ids() == [id for (id,) in kept]


def test_replace_where_neither_takes_nor_accepts_a_nan_as_below_zero(server, floats):
    with refused("BAD_VALUE"):
        server.client.write(floats.ref, pa.table({"id": [6], "x": [SIGNED]}), "overwrite", replace_where="x < 0")
    server.client.write(floats.ref, pa.table({"id": [5], "x": [-2.0]}), "overwrite", replace_where="x < 0")

    assert floats.ids() == [1, 3, 4, 5]


@pytest.mark.parametrize("by", ["statement", "run"])
def test_a_nan_key_matches_any_nan(server, floats, by):
    server.client.sql(f"DELETE FROM {floats.name} WHERE id = 4")
    source = pa.table({"id": [5], "x": [math.nan]})

    if by == "run":
        server.client.write(floats.ref, source, "merge", merge={"keys": ["x"]})
    else:
        clauses = "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        server.client.sql(f"MERGE INTO {floats.name} t USING s ON t.x = s.x {clauses}", {"s": source})

    assert floats.ids() == [2, 3, 5]
