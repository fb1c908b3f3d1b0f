import os

import pytest

import lakerun
from harness import REPO, binary, clean_env


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Gives this process and its children a clean environment, with the binary on PATH and the package importable."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/lakerun").symlink_to(binary())
    wanted = clean_env({"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(REPO / "client/python")})
    for name in set(os.environ) - set(wanted):
        monkeypatch.delenv(name)
    for name, value in wanted.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(on_path):
    """`lakerun.start`, whose lakes are stopped after the test."""
    lakes = []

    def start(*args, **options):
        lakes.append(lakerun.start(*args, **options))
        return lakes[-1]

    yield start
    for lake in lakes:
        lake.stop()
