import os

import pytest

from harness import Server

# dlt reports its use to its makers unless it is told not to, before it is imported.
os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"

from dlt_destination.scene import Scene  # noqa: E402


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("dlt").resolve()
    with Server(root, config=f"[catalogs.main]\ntype = 'ledger'\nwarehouse = '{root}/main'") as own:
        yield own
        assert "panicked" not in own.log(), own.log()


@pytest.fixture(autouse=True)
def dlt_settings(monkeypatch, tmp_path):
    """dlt keeps to the test's folder, and cuts a load into many files."""
    monkeypatch.setenv("DLT_DATA_DIR", str(tmp_path / "dlt"))
    monkeypatch.setenv("DATA_WRITER__FILE_MAX_ITEMS", "2")
    monkeypatch.setenv("DATA_WRITER__BUFFER_MAX_ITEMS", "2")


@pytest.fixture(params=["iceberg", "delta", "ledger"])
def kind(request):
    return request.param


@pytest.fixture
def scene(server, tmp_path, kind):
    return Scene(server, tmp_path, kind)


@pytest.fixture
def iceberg(server, tmp_path):
    return Scene(server, tmp_path, "iceberg")
