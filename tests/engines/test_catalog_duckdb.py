"""DuckDB lists, reads and writes through the served catalog."""

import pyarrow as pa
import pytest

from engines.served import CATALOGS, ORDERS
from harness.readers import assert_same_rows
from testbed.duck import DuckDB

pytestmark = pytest.mark.long


@pytest.fixture
def duckdb(tmp_path):
    with DuckDB(tmp_path) as engine:
        yield engine


def test_the_example_lists_and_reads_what_its_principal_may(served, duckdb):
    (example,) = served.examples("DuckDB")

    assert duckdb.sql(example) == [{"orders": ORDERS.num_rows}]

    assert duckdb.sql("SELECT schema, name FROM (SHOW ALL TABLES)") == [{"schema": "db", "name": "orders"}]
    columns = ["order_id", "product", "express"]
    assert_same_rows(duckdb.sql(f"SELECT {', '.join(columns)} FROM lakerun.db.orders"), ORDERS.select(columns))
    with pytest.raises(RuntimeError, match="NOT_PERMITTED|403"):
        duckdb.sql("DELETE FROM lakerun.db.orders WHERE express")
    assert served.read("lakerun", "db.orders").num_rows == ORDERS.num_rows


@pytest.fixture(params=CATALOGS)
def catalog(request, served, duckdb):
    """DuckDB knows it as `lakerun`, where it is an admin."""
    (example,) = served.examples("DuckDB", "owner")
    duckdb.sql(example.partition("SELECT")[0].replace("ATTACH 'lakerun'", f"ATTACH '{request.param}'"))
    duckdb.sql("CREATE SCHEMA IF NOT EXISTS lakerun.ducks")
    return request.param


def test_duckdb_creates_a_table_with_rows(served, duckdb, catalog):
    duckdb.sql("CREATE TABLE lakerun.ducks.copy AS SELECT range AS id FROM range(4)")
    assert_same_rows(served.client.read(f"{catalog}.ducks.copy"), pa.table({"id": range(4)}))


def test_duckdb_creates_an_empty_table(served, duckdb, catalog):
    duckdb.sql("CREATE TABLE lakerun.ducks.empty (id bigint, v varchar)")
    assert served.client.read(f"{catalog}.ducks.empty").column_names == ["id", "v"]


def test_duckdb_and_lakerun_write_one_table_in_turn(served, duckdb, catalog):
    served.client.write(f"{catalog}.ducks.t", pa.table({"id": range(4), "v": ["created"] * 4}))

    duckdb.sql("INSERT INTO lakerun.ducks.t VALUES (4, 'inserted')")
    served.client.write(
        f"{catalog}.ducks.t", pa.table({"id": [0, 5], "v": ["merged"] * 2}), "merge", merge={"keys": ["id"]}
    )
    duckdb.sql("DELETE FROM lakerun.ducks.t WHERE id = 1")
    duckdb.sql("UPDATE lakerun.ducks.t SET v = 'updated' WHERE id = 2")

    expected = pa.table({"id": [0, 2, 3, 4, 5], "v": ["merged", "updated", "created", "inserted", "merged"]})
    assert_same_rows(duckdb.sql("FROM lakerun.ducks.t"), expected)
    assert_same_rows(served.client.read(f"{catalog}.ducks.t"), expected)
    assert_same_rows(served.read(catalog, "ducks.t"), expected)
