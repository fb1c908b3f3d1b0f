"""The examples in the README and the docs work as written, and their links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path

import pyarrow.csv
import pytest

from harness import REPO, binary, clean_env, cli, configs, readers

DEFAULT_ADDRESS = "127.0.0.1:50051"
PAGES = ["reading.md", "sql.md", "flight-sql.md", "merge.md", "pipes.md", "maintenance.md", "python.md"]
PAGES += ["altering.md", "changing-rows.md", "change-feed.md", "transactions.md", "catalogs.md"]


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page.name, file.name, anchor)
        for page in (REPO / "README.md", REPO / "CONTRIBUTING.md", *REPO.glob("docs/**/*.md"))
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(REPO.glob("docs/**/*.md")) - {file for file, _ in links(REPO / "README.md")} == set()


def test_the_python_example_of_the_protocol(start_server):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/protocol.md").read_text(), re.DOTALL)[1]
    assert DEFAULT_ADDRESS in example
    try:
        server = start_server(listen=None)
        assert server.address == DEFAULT_ADDRESS
    except RuntimeError:
        # The default port belongs to another program, which the example must not reach.
        server = start_server()
        example = example.replace(DEFAULT_ADDRESS, server.address)

    done = subprocess.run([sys.executable, "-c", example], env=clean_env(), capture_output=True, text=True, timeout=120)

    assert "'state': 'committed'" in done.stdout, done.stderr
    path = server.warehouse / "db/orders"
    expected = [{"id": i, "at": datetime(2026, 1, day)} for i, day in [(1, 1), (2, 1), (3, 2)]]
    readers.assert_same_rows(readers.read_iceberg(path), expected)
    assert {file.parent.name for file in readers.data_files(path)} == {"at_day=2026-01-01", "at_day=2026-01-02"}


def test_the_first_command_of_the_readme_lands_the_example_each_time(tmp_path):
    arguments = "write db.orders examples/orders.csv --mode append"
    assert arguments in (REPO / "README.md").read_text()
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    path = tmp_path / "lakerun-data/warehouse/db/orders"

    for _ in range(2):
        assert str(path) in cli(*shlex.split(arguments), cwd=tmp_path).stdout

    expected = pyarrow.csv.read_csv(REPO / "examples/orders.csv").to_pylist()
    readers.assert_same_rows(readers.read_iceberg(path), expected * 2)
    assert readers.read_chdb("iceberg", path).num_rows == 40


def test_the_query_of_the_readme(tmp_path):
    write, query = re.findall(r"cargo run --bin lakerun -- ((?:write|sql) .*)", (REPO / "README.md").read_text())
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    cli(*shlex.split(write), cwd=tmp_path)

    lines = cli(*shlex.split(query), "--json", cwd=tmp_path).stdout.splitlines()

    regions = pyarrow.csv.read_csv(REPO / "examples/orders.csv")["region"].to_pylist()
    assert dict(json.loads(line).values() for line in lines) == Counter(regions)


def test_the_readme_changes_a_table_and_reads_its_changes(tmp_path):
    (example,) = re.findall(r"```sh\n(lakerun .*?)```", (REPO / "README.md").read_text(), re.DOTALL)
    *statements, feed = (shlex.split(line)[1:] for line in example.splitlines())
    cli("write", "db.orders", str(REPO / "examples/orders.csv"), cwd=tmp_path)
    for statement in statements:
        cli(*statement, cwd=tmp_path)

    changes = [json.loads(line) for line in cli(*feed, "--json", cwd=tmp_path).stdout.splitlines()]

    orders = pyarrow.csv.read_csv(REPO / "examples/orders.csv").to_pylist()
    due = [(row["order_id"], True) for row in orders if row["region"] == "north" and not row["express"]]
    found = [(row["order_id"], row["urgent"]) for row in changes if row["_change_type"] == "update_postimage"]
    assert due and sorted(found) == due


def test_the_python_example_of_the_readme(start_server):
    server = start_server()
    (example,) = re.findall(r"```python\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)
    env = clean_env({"PYTHONPATH": str(REPO / "client/python")})

    subprocess.run([sys.executable, "-c", example.replace(DEFAULT_ADDRESS, server.address)], env=env, check=True)

    expected = [{"part": f"part-{i}", "value": value} for i in range(4) for value in (1.5, 2.5, 3.5)]
    readers.assert_same_rows(readers.read_delta(server.warehouse / "db/events"), expected)


def test_the_example_of_an_import_lands_the_files_where_they_are(tmp_path):
    (example,) = re.findall(r"```sh\n(.*?)```", (REPO / "docs/import.md").read_text(), re.DOTALL)
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    (tmp_path / "lakerun").symlink_to(binary())
    env = clean_env() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    subprocess.run(["bash", "-ec", example], env=env, cwd=tmp_path, check=True, timeout=120)

    path = tmp_path / "lakerun-data/warehouse/db/landed"
    orders = pyarrow.csv.read_csv(REPO / "examples/orders.csv").select(["order_id", "product", "region"]).to_pylist()
    readers.assert_same_rows(readers.read_iceberg(path), [row for row in orders if row["region"] in ("north", "south")])
    assert not list(path.rglob("*.parquet"))


@pytest.mark.long
def test_the_examples_of_the_command_line_need_no_server(tmp_path):
    examples = re.findall(r"```sh\n(.*?)```", (REPO / "docs/cli.md").read_text(), re.DOTALL)
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    (tmp_path / "lakerun").symlink_to(binary())
    env = clean_env() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    subprocess.run(["bash", "-ec", "".join(examples)], env=env, cwd=tmp_path, check=True, timeout=120)

    tables = tmp_path / "lakerun-data/warehouse/db"
    orders = pyarrow.csv.read_csv(REPO / "examples/orders.csv").to_pylist()
    readers.assert_same_rows(readers.read_delta(tmp_path / "orders-delta"), orders)
    readers.assert_same_rows(readers.read_iceberg(tables / "sales"), orders * 2)
    parcels = [{"id": 1, "weight": 2.5}, {"id": 2, "weight": None}, {"id": 3, "weight": 4.0}]
    readers.assert_same_rows(readers.read_iceberg(tables / "parcels"), parcels)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(start_server, tmp_path, page):
    catalogs = {"main": {"type": "ledger", "warehouse": tmp_path / "main"}}
    server = start_server(config=configs.toml({"catalogs": catalogs}))
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    cli("write", "db.orders", "examples/orders.csv", "--server", server.url, cwd=tmp_path)
    (tmp_path / "lakerun").symlink_to(binary())
    env = clean_env() | {"LAKERUN_SERVER": server.url, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env["PYTHONPATH"] = str(REPO / "client/python")
    examples = re.findall(r"```(python|sh)\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)
    assert examples

    for language, example in examples:
        program = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
        command = [*program, example.replace(DEFAULT_ADDRESS, server.address)]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr
