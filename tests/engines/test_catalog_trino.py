"""Trino lists and reads through the served catalog."""

import pyarrow as pa
import pytest

from engines.served import ORDERS
from harness.readers import assert_same_rows
from testbed.trino import Trino


@pytest.fixture(scope="module")
def trino(served, tmp_path_factory):
    properties, _ = served.examples("Trino")
    with Trino(tmp_path_factory.mktemp("trino"), iceberg=properties) as engine:
        yield engine


def test_the_example_counts_the_orders(served, trino):
    _, query = served.examples("Trino")
    assert trino.sql(query) == [{"orders": ORDERS.num_rows}]


def test_trino_lists_what_its_principal_may_and_follows_a_merge(served, trino):
    served.client.write("db.merged", pa.table({"id": [1, 2], "v": ["a", "b"]}))
    served.client.write({"name": "db.delta", "format": "delta"}, ORDERS)

    assert {row["Schema"] for row in trino.sql("SHOW SCHEMAS FROM lakerun")} == {"db", "information_schema"}
    assert [row["Table"] for row in trino.sql("SHOW TABLES FROM lakerun.db")] == ["merged", "orders"]
    assert_same_rows(trino.sql("SELECT * FROM lakerun.db.merged"), pa.table({"id": [1, 2], "v": ["a", "b"]}))

    served.client.write("db.merged", pa.table({"id": [2, 3], "v": ["c", "d"]}), "merge", merge={"keys": ["id"]})

    assert_same_rows(trino.sql("SELECT * FROM lakerun.db.merged"), pa.table({"id": [1, 2, 3], "v": ["a", "c", "d"]}))
