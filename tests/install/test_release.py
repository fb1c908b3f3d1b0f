"""The release workflow and its scripts, as far as they run without GitHub."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml

from harness import REPO
from testbed import fetch, kubernetes

ACTIONLINT = "actionlint=1.7.12"
SHELLCHECK = "shellcheck=0.11.0"
WORKFLOW = REPO / ".github/workflows/release.yml"
PACKAGE = tomllib.loads((REPO / "Cargo.toml").read_text())["workspace"]["package"]
# Stands in for maturin, which would compile the server: it prints its arguments, and leaves a wheel of BYTES zeros.
MATURIN = """#!/bin/sh
echo "maturin: $*"
while [ "$1" != --out ]; do shift; done
dd if=/dev/null of="$2/lakerun_server-0-py3-none-any.whl" bs=1 seek="$BYTES" 2>/dev/null
"""


def run(*command, **options) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_step(job: str, name: str, cwd, **env: str) -> None:
    (step,) = [step for step in yaml.safe_load(WORKFLOW.read_text())["jobs"][job]["steps"] if step.get("name") == name]
    fetch.run("bash", "-e", "-o", "pipefail", "-c", step["run"], cwd=cwd, env=os.environ | env)


@pytest.mark.long
def test_the_workflow_and_the_scripts_pass_their_linters():
    shellcheck = fetch.conda(SHELLCHECK) / "shellcheck"

    fetch.run(fetch.conda(ACTIONLINT) / "actionlint", f"-shellcheck={shellcheck}", WORKFLOW, cwd=REPO)
    fetch.run(shellcheck, REPO / "packaging/wheels", REPO / "packaging/archive")


def test_the_workflow_uses_the_workspaces_version_of_rust():
    assert yaml.safe_load(WORKFLOW.read_text())["env"]["RUST_VERSION"] == PACKAGE["rust-version"]


def test_every_file_has_one_version_and_a_tag_must_have_it_too(tmp_path):
    step = "Check that every file and the tag have one version"

    for tag in ("", f"v{PACKAGE['version']}"):
        run_step("version", step, REPO, TAG=tag, GITHUB_OUTPUT=str(tmp_path / "output"))
    with pytest.raises(RuntimeError, match="the tag has 0.0.0"):
        run_step("version", step, REPO, TAG="v0.0.0", GITHUB_OUTPUT=str(tmp_path / "output"))

    assert (tmp_path / "output").read_text() == f"version={PACKAGE['version']}\n" * 2


def test_the_chart_is_packaged_and_gets_a_checksum(tmp_path):
    shutil.copytree(REPO / "deploy", tmp_path / "deploy")
    path = f"{kubernetes.helm_program().parent}{os.pathsep}{os.environ['PATH']}"

    run_step("chart", "Package the chart", tmp_path, PATH=path, HOME=str(tmp_path))
    run_step("release", "Write the checksums", tmp_path)

    checked = run("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path / "dist")
    assert checked.stdout == f"lakerun-{PACKAGE['version']}.tgz: OK\n"


@pytest.mark.long
@pytest.mark.parametrize(("size", "wheels"), [(99_999_999, 2), (100_000_000, 0)])
def test_only_wheels_that_pypi_would_take_are_kept(tmp_path, size, wheels):
    (tmp_path / "maturin").write_text(MATURIN)
    (tmp_path / "maturin").chmod(0o755)
    env = {"MATURIN": tmp_path / "maturin", "BYTES": str(size), "LAKERUN_DIST": "out", "PYTHON": sys.executable}

    done = run(REPO / "packaging/wheels", cwd=tmp_path, env=os.environ | env)

    assert " --features kafka-static" in done.stdout
    assert len(list(tmp_path.glob("out/*.whl"))) == wheels
    assert (done.returncode, "PyPI takes fewer" in done.stderr) == ((0, False) if wheels else (1, True))
