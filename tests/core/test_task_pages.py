"""The examples of docs/tasks work as written, and leave the tables as their pages say."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from datetime import date
from pathlib import Path

import pyarrow.csv
import pytest
import yaml

from harness import REPO, binary, clean_env, readers
from testbed.kubernetes import helm
from testbed.postgres import Postgres
from testbed.stores import Minio

DEFAULT_ADDRESS = "127.0.0.1:50051"
ORDERS = pyarrow.csv.read_csv(REPO / "examples/orders.csv").to_pylist()


def examples(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (REPO / "docs/tasks" / page).read_text(), re.DOTALL)


class Terminal:
    """A folder with the examples, in which `lakerun` is the binary under test."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.warehouse = folder / "lakerun-data/warehouse"
        self.address = None
        shutil.copytree(REPO / "examples", folder / "examples")
        (folder / "lakerun").symlink_to(binary())
        self.env = clean_env({"PYTHONPATH": str(REPO / "client/python")}) | {"PATH": f"{folder}:{os.environ['PATH']}"}

    def use(self, server) -> None:
        self.env["LAKERUN_SERVER"] = server.url
        self.warehouse = server.warehouse
        self.address = server.address

    def sh(self, example: str) -> str:
        return self._run("bash", "-ec", example)

    def python(self, example: str) -> str:
        return self._run(sys.executable, "-c", example.replace(DEFAULT_ADDRESS, self.address))

    def _run(self, *command: str) -> str:
        done = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def column(self, table: str, name: str, fmt: str = "iceberg") -> list:
        return sorted(readers.read(fmt, self.warehouse / table)[name].to_pylist())


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path)


def order_ids(*more: int) -> list[int]:
    return [order["order_id"] for order in ORDERS] + list(more)


def test_a_nightly_load_lands_once_and_only_if_it_passes(terminal):
    load, repeat, mend, policy = examples("nightly-load.md", "sh")

    terminal.sh(load + repeat)
    assert terminal.column("shop/orders", "order_id") == order_ids()

    output = terminal.sh(mend + policy)
    assert "CHECK_FAILED" in output and "refused with status 1" in output
    assert terminal.column("shop/orders", "order_id") == order_ids(2001)
    assert min(terminal.column("shop/orders", "quantity")) > 0

    assert "CHECK_FAILED" in terminal.sh("! sh load.sh 2026-01-10 night.csv")


def test_a_backfill_replaces_just_its_days(terminal, start_server):
    terminal.use(start_server())
    setup, by_day = examples("backfill.md", "sh")
    (at_once,) = examples("backfill.md", "python")
    path = terminal.warehouse / "shop/revenue"

    def assert_mended_up_to(last: date):
        found = {row["order_id"]: row["revenue"] for row in readers.read_iceberg(path).to_pylist()}
        for order in ORDERS:
            factor = order["quantity"] if order["ordered_at"].date() <= last else 1
            assert found[order["order_id"]] == factor * order["unit_price"]
        assert terminal.column("shop/revenue", "order_id") == order_ids()

    terminal.sh(setup + by_day + by_day)
    assert_mended_up_to(date(2026, 1, 6))

    before = len(readers.commits("iceberg", path))
    terminal.python(at_once)
    assert_mended_up_to(date(2026, 1, 8))
    assert len(readers.commits("iceberg", path)) == before + 1


def test_a_bad_load_is_found_and_undone(terminal):
    setup, find, restore, delete = examples("undo.md", "sh")
    terminal.sh(setup)
    assert re.search(r"2001 .* 1990", terminal.sh(find))

    terminal.sh(restore)
    assert terminal.column("shop/orders", "order_id", "delta") == order_ids()

    terminal.sh(delete)
    assert terminal.column("shop/orders", "order_id", "delta") == order_ids(2002)


def test_an_incremental_job_counts_each_change_once(terminal, start_server):
    terminal.use(start_server())
    setup, change = examples("incremental.md", "sh")
    (job,) = examples("incremental.md", "python")
    terminal.sh(setup)

    for commands in ("", change, ""):
        terminal.sh(commands)
        terminal.python(job)

        expected = Counter()
        for order in readers.read_iceberg(terminal.warehouse / "shop/orders").to_pylist():
            expected[order["region"]] += order["quantity"]
        summary = readers.read_iceberg(terminal.warehouse / "shop/units").to_pylist()
        assert sorted((row["region"], row["units"]) for row in summary) == sorted(expected.items())
    assert expected["overseas"] == 7


@pytest.mark.long
def test_a_database_is_mirrored_by_the_command_and_by_the_server(terminal, start_server):
    once, forget, watch, recopy = examples("mirror-postgres.md", "sh")
    (config,) = examples("mirror-postgres.md", "toml")
    with Postgres(logical=True) as postgres:
        terminal.env["DATABASE_URL"] = postgres.url()
        postgres.sql("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1), (2)")
        terminal.sh(once)
        postgres.sql("UPDATE orders SET id = 3 WHERE id = 1")
        terminal.sh(once + forget)
        assert terminal.column("trial/orders", "id") == [2, 3]
        assert postgres.sql("SELECT count(*) FROM pg_replication_slots") == ["0"]

        terminal.use(start_server(config=config, env={"DATABASE_URL": postgres.url()}))
        for example, new_id in ((watch, 4), (recopy, 5)):
            postgres.sql(f"INSERT INTO orders VALUES ({new_id})")
            terminal.sh(example)
            assert terminal.column("shop/orders", "id") == list(range(2, new_id + 1))


@pytest.mark.long
def test_a_bucket_is_tried_before_production(terminal, tmp_path_factory):
    (example,) = examples("production.md", "sh")
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        terminal.env |= {"AWS_ENDPOINT_URL": minio.url, "AWS_ALLOW_HTTP": "true", "AWS_REGION": minio.region}
        terminal.env |= {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}

        output = terminal.sh(example)

        assert re.search(r"^ok\b", output, re.MULTILINE), output
        properties = {"s3.endpoint": minio.url, "s3.region": minio.region}
        properties |= {"s3.access-key-id": minio.access_key, "s3.secret-access-key": minio.secret_key}
        rows = readers.read_iceberg("s3://lake/warehouse/trial/orders", properties=properties)
        readers.assert_same_rows(rows, ORDERS)


@pytest.mark.long
def test_the_values_for_production_render(tmp_path):
    (values,) = map(yaml.safe_load, examples("production.md", "yaml"))

    rendered = helm(tmp_path, "template", "lakerun", REPO / "deploy/helm/lakerun", values=values).stdout

    by_kind = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(rendered) if manifest}
    assert by_kind["Deployment"]["spec"]["replicas"] == 3
    assert by_kind["ServiceAccount"]["metadata"]["annotations"] == values["serviceAccount"]["annotations"]
