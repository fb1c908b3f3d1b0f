"""The wheels install where there is no Rust, and do the main job.

LAKERUN_WHEEL names a ready lakerun-server wheel. Without it, `packaging/wheels` makes one from a debug build.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness import REPO, clean_env, readers
from testbed import fetch

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

PIP = (sys.executable, "-m", "pip")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    if ready := os.environ.get("LAKERUN_WHEEL"):
        shutil.copy(ready, folder)
        fetch.download("hatchling", *PIP, "wheel", "--no-deps", "--wheel-dir", folder, REPO / "client/python")
    else:
        # With the features of the binary under test, cargo only has to link again.
        env = os.environ | {"LAKERUN_DIST": str(folder), "LAKERUN_FEATURES": "kafka", "PYTHON": sys.executable}
        fetch.run(REPO / "packaging/wheels", "--profile", "dev", "--strip", "--auditwheel", "skip", env=env)
    return folder


@pytest.fixture(scope="module")
def python(dist, tmp_path_factory):
    """That of a new environment, with the package and its extra, which come only from `dist`."""
    venv = tmp_path_factory.mktemp("venv")
    fetch.run(sys.executable, "-m", "venv", "--without-pip", venv)
    install = (*PIP, "--python", venv / "bin/python", "install", "--no-compile")
    pins = ("--constraint", REPO / "tests/requirements.txt")
    fetch.download("pyarrow, tqdm and pyiceberg", *install, *pins, "pyarrow", "tqdm", "pyiceberg")
    fetch.run(*install, "--no-index", "--find-links", dist, "lakerun[server]")
    return venv / "bin/python"


def run_bare(*command, cwd: Path) -> str:
    """With nothing on PATH: no Rust, no other lakerun, and not even the environment's own folder."""
    env = clean_env({"PATH": str(cwd / "empty"), "PYTHONPATH": ""})
    return subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_five_lines_give_a_table_that_pyiceberg_reads(python, tmp_path):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/install.md").read_text(), re.DOTALL)[1]
    assert len([line for line in example.splitlines() if line]) <= 5

    printed = run_bare(python, "-c", example, cwd=tmp_path)

    rows = [{"id": 1, "city": "Oslo"}, {"id": 2, "city": "Lima"}]
    assert printed == f"{rows}\n"
    readers.assert_same_rows(readers.read_iceberg(tmp_path / "lake/warehouse/db/orders"), rows)


def test_the_release_workflows_trial_of_the_wheels(python, tmp_path):
    assert run_bare(python, REPO / "packaging/smoke.py", cwd=tmp_path) == "the wheels work\n"


def test_the_archive_has_the_command(dist, tmp_path):
    (wheel,) = dist.glob("lakerun_server-*.whl")
    archive = subprocess.check_output([REPO / "packaging/archive", shutil.copy(wheel, tmp_path)], text=True).strip()
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    folder = Path(archive.removesuffix(".tar.gz"))

    run_bare(folder / "lakerun", "write", "db.orders", REPO / "examples/orders.csv", cwd=tmp_path)

    assert readers.read_iceberg(tmp_path / "lakerun-data/warehouse/db/orders").num_rows == 20
    assert sorted(file.name for file in folder.iterdir()) == ["LICENSE", "lakerun"]
