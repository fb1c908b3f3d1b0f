"""The oldest releases that the package allows are the ones that are tested."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from connectors.engines import run_job
from harness import REPO
from harness.tables import ServedTable

PROJECT = tomllib.loads((REPO / "client/python/pyproject.toml").read_text())["project"]


def versions(requirements: list[str]) -> dict[str, Version]:
    parsed = (Requirement(line) for line in requirements if not line.startswith("#"))
    return {it.name: Version(bound.version) for it in parsed for bound in it.specifier if bound.operator != "<"}


def pins(file: str) -> dict[str, Version]:
    return versions((REPO / "tests" / file).read_text().splitlines())


def test_each_floor_environment_pins_the_declared_floors():
    # The extra `server` is this project's own wheel.
    for name in PROJECT["optional-dependencies"].keys() - {"server"}:
        floors = versions(PROJECT["optional-dependencies"][name])
        if name == "dlt":
            assert floors.items() <= pins("requirements.txt").items()
        else:
            environment = "pyarrow" if name in ("polars", "duckdb") else name
            floors |= versions(PROJECT["dependencies"])
            assert floors.items() <= pins(f"connectors/{environment}-floor/requirements.txt").items()


def test_the_package_works_on_the_oldest_pyarrow(start_server, tmp_path):
    server = start_server()

    report = run_job("pyarrow", "floor", server, tmp_path, REPO)

    assert Version(report["pyarrow"]) == versions(PROJECT["dependencies"])["pyarrow"]
    people = ServedTable(server, "iceberg", "db.people")
    expected = [(1, "a", "Oslo"), (2, "B", None), (3, "c", None), (4, "d", None)]
    people.assert_rows([{"id": id, "name": name, "city": city} for id, name, city in expected])
    ServedTable(server, "iceberg", "db.visits").assert_rows([{"page": "/"}])
