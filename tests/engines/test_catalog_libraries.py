"""The engines that are Python libraries open a table by name, as docs/engines.md says."""

import subprocess
import sys

import pytest

from engines.served import ORDERS
from harness import clean_env

CLICKHOUSE = "import sys; from chdb.session import Session; print(Session().query(sys.argv[1], 'TSV'))"


def printed(served, *arguments: str) -> list[str]:
    # ClickHouse reads only below the working folder.
    command = [sys.executable, "-c", *arguments]
    done = subprocess.run(command, cwd=served.root, env=clean_env(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip().splitlines()


@pytest.mark.parametrize("engine", ["PyIceberg", "Polars"])
def test_a_python_example_counts_the_orders(served, engine):
    (example,) = served.examples(engine)
    assert printed(served, example) == [str(ORDERS.num_rows)]


def test_clickhouse_lists_and_reads_by_name(served):
    (example,) = served.examples("ClickHouse")
    script = example + "SHOW TABLES FROM lakerun; SELECT order_id FROM lakerun.`db.orders` ORDER BY 1;"
    ids = sorted(ORDERS["order_id"].to_pylist())
    assert printed(served, CLICKHOUSE, script) == [str(ORDERS.num_rows), "db.orders", *map(str, ids)]
