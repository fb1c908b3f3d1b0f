from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fixtures import postgres as postgres
from joint.scene import CatalogServer


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    other = {"type": "ledger", "warehouse": tmp_path_factory.mktemp("other").resolve()}
    with CatalogServer(tmp_path_factory.mktemp("joint"), {"catalogs": {"other": other}}) as shared:
        yield shared
        assert shared.alive() and "panicked" not in shared.log(), shared.log()


@pytest.fixture
def serve(tmp_path):
    """Starts servers of the test's own, and kills them afterwards."""
    servers = []

    def start(settings=None, **options):
        servers.append(CatalogServer(tmp_path / f"server-{len(servers)}", settings, **options))
        return servers[-1].start()

    yield start
    for own in servers:
        own.kill()
        assert "panicked" not in own.log(), own.log()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def ledger(request):
    """Settings for an empty ledger."""
    if request.param == "sqlite":
        return {}
    database = request.getfixturevalue("postgres")
    return {"ledger": database.url(database.create_database())}


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
