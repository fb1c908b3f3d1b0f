"""A small server that the tests try to end."""

import pytest

from harness import Server
from harness.memory import BUDGET_MIB


@pytest.fixture(scope="package")
def small_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("limits"), ["--memory", f"{BUDGET_MIB}MiB"]) as server:
        yield server


@pytest.fixture
def server(small_server):
    """It must outlive each test. One that did not is started again, so that the others still tell something."""
    if not small_server.alive():
        small_server.restart()
    yield small_server
    assert small_server.alive(), small_server.log()[-2000:]
    assert small_server.client.sql("SELECT 1 AS n")["n"].to_pylist() == [1]
