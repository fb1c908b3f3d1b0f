"""Spark lists, reads, creates, appends and alters through the served catalog."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pytest

from engines.served import CATALOGS, ORDERS
from harness import reason, wait_until
from harness.readers import assert_same_rows


def configure(spark, properties: str) -> None:
    for line in properties.splitlines():
        key, _, value = line.partition("=")
        spark.sql(f"SET `{key}`={value}")


@pytest.fixture(params=CATALOGS)
def catalog(request, served, spark):
    """Spark knows it as `own_<catalog>`, where it is an admin."""
    properties, _ = served.examples("Spark", "owner")
    properties = properties.replace("catalog.lakerun", f"catalog.own_{request.param}")
    configure(spark, properties.replace("warehouse=lakerun", f"warehouse={request.param}"))
    spark.sql(f"CREATE NAMESPACE IF NOT EXISTS own_{request.param}.sparks")
    return request.param


def test_the_example_lists_and_reads_what_its_principal_may(served, spark):
    properties, query = served.examples("Spark")
    configure(spark, properties)

    assert spark.sql(query) == [{"orders": ORDERS.num_rows}]

    assert spark.sql("SHOW NAMESPACES IN lakerun") == [{"namespace": "db"}]
    assert [row["tableName"] for row in spark.sql("SHOW TABLES IN lakerun.db")] == ["orders"]
    with pytest.raises(RuntimeError, match="NOT_PERMITTED"):
        spark.sql("SELECT * FROM lakerun.private.orders")


def test_spark_creates_replaces_and_drops_a_table(served, spark, catalog):
    table = f"own_{catalog}.sparks.copy"

    spark.sql(f"CREATE TABLE {table} USING iceberg PARTITIONED BY (bucket(2, id)) AS SELECT id FROM range(5)")
    assert_same_rows(served.client.read(f"{catalog}.sparks.copy"), pa.table({"id": range(5)}))

    spark.sql(f"REPLACE TABLE {table} USING iceberg AS SELECT 'new' AS v")
    assert_same_rows(served.client.read(f"{catalog}.sparks.copy"), [{"v": "new"}])

    spark.sql(f"DROP TABLE {table}")
    assert "copy" not in [row["tableName"] for row in spark.sql(f"SHOW TABLES IN own_{catalog}.sparks")]


class Merger:
    """Merge number `n` adds the row `-n`, and sets the value of row 0 to `n`."""

    def __init__(self, client, table: str):
        self.client = client
        self.table = table
        self.landed = 0
        self.stop = threading.Event()

    def run(self) -> None:
        while not self.stop.wait(0.2):
            n = self.landed + 1
            try:
                self.client.write(self.table, pa.table({"id": [0, -n], "v": [n, n]}), "merge", merge={"keys": ["id"]})
            except pa.ArrowException as error:
                # An alteration may refuse a run that began before it.
                assert reason(error) == "CONFLICT", error
            else:
                self.landed = n


def alters(spark, statement: str) -> bool:
    """Iceberg's library gives up a change of schema if any commit lands while it is prepared, whatever the catalog."""
    try:
        spark.sql(statement)
    except RuntimeError as error:
        assert "Table metadata refresh is required" in str(error), error
        return False
    return True


def test_nothing_is_lost_while_spark_appends_and_alters_and_lakerun_merges(served, spark, catalog):
    table = f"own_{catalog}.sparks.shared"
    spark.sql(f"CREATE TABLE {table} (id bigint, v bigint) USING iceberg TBLPROPERTIES ('commit.retry.num-retries'=30)")
    alterations = [
        "ADD COLUMN note string",
        "SET TBLPROPERTIES ('team' = 'sales')",
        "ADD PARTITION FIELD bucket(2, id)",
        "RENAME COLUMN note TO remark",
        "WRITE ORDERED BY id",
    ]
    merger = Merger(served.client, f"{catalog}.sparks.shared")

    with ThreadPoolExecutor(1) as pool:
        merging = pool.submit(merger.run)
        try:
            for n, alteration in enumerate(alterations, 1):
                before = merger.landed
                spark.sql(f"INSERT INTO {table} VALUES ({n}, {n}{', NULL' if n > 1 else ''})")
                wait_until(partial(alters, spark, f"ALTER TABLE {table} {alteration}"), "an alteration between merges")
                wait_until(lambda before=before: merger.landed > before or merging.done(), "a merge")
        finally:
            merger.stop.set()
        merging.result()

    values = {0: merger.landed} | {n: abs(n) for n in range(-merger.landed, len(alterations) + 1) if n}
    expected = [{"id": key, "v": value, "remark": None} for key, value in values.items()]
    assert_same_rows(spark.sql(f"SELECT * FROM {table}"), expected)
    assert_same_rows(served.client.read(merger.table), expected)
    assert_same_rows(served.read(catalog, "sparks.shared"), expected)
    properties = {row["key"]: row["value"] for row in spark.sql(f"SHOW TBLPROPERTIES {table}")}
    assert (properties["team"], properties["sort-order"]) == ("sales", "id ASC NULLS FIRST")
