"""What has been committed installs outside the checkout, and does the main job."""

import shutil
import subprocess
import sys

import pytest

from harness import REPO, Server, clean_env, readers

GIT = f"file://{REPO}"


def run(*command, cwd, **env):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=clean_env(env), check=True)


def run_the_example(python, server, folder):
    shutil.copy(REPO / "examples/many_workers.py", folder)
    run(python, "many_workers.py", cwd=folder, LAKERUN_SERVER=server.url)
    path = server.warehouse / "db/numbers"
    expected = [{"part": f"part-{part}", "n": n} for part in range(8) for n in range(1000)]
    readers.assert_same_rows(readers.read_iceberg(path), expected)
    assert len(readers.commits("iceberg", path)) == 1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(start_server, tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, package = tmp_path / "venv/bin/pip", f"git+{GIT}#subdirectory=client/python"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", REPO / "client/python", cwd=tmp_path)
        (package,) = tmp_path.glob("lakerun-*.whl")
    run(pip, "install", package, cwd=tmp_path)

    run_the_example(tmp_path / "venv/bin/python", start_server(), tmp_path)


@pytest.mark.timeout(3600)
def test_cargo(tmp_path, monkeypatch):
    # A debug build can share its dependencies with the tests' own.
    run("cargo", "install", "--locked", "--debug", "--git", GIT, "--root", tmp_path, "lakerun", cwd=tmp_path)
    monkeypatch.setenv("LAKERUN_BIN", str(tmp_path / "bin/lakerun"))
    monkeypatch.setenv("PYTHONPATH", str(REPO / "client/python"))

    with Server(tmp_path / "server") as server:
        run_the_example(sys.executable, server, tmp_path)
