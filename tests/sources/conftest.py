import pytest

from harness.database import LAKES, Database, Mirror
from sources.topics import Stream
from testbed.postgres import Postgres


@pytest.fixture(scope="package")
def postgres():
    with Postgres(logical=True) as server:
        yield server


@pytest.fixture
def database(postgres):
    own = Database(postgres)
    yield own
    own.drop()


@pytest.fixture(params=LAKES)
def lake(request):
    """Runs the test on each format, and in a ledger catalog."""
    return request.param


@pytest.fixture
def new_mirror(database, tmp_path):
    """Makes mirrors that are not yet started, and kills their servers afterwards."""
    mirrors = []

    def new(lake="iceberg", of=database, **options):
        mirrors.append(Mirror(tmp_path / f"mirror-{len(mirrors)}", of, lake, **options))
        return mirrors[-1]

    yield new
    for own in mirrors:
        own.server.kill()
        assert not own.server.log_path.exists() or "panicked" not in own.server.log(), own.server.log()


@pytest.fixture
def mirror(new_mirror, lake):
    """It is not yet started."""
    return new_mirror(lake)


@pytest.fixture
def stream(request, tmp_path):
    """On each format if the test also asks for `fmt`, and otherwise on Iceberg."""
    with Stream(tmp_path, request.getfixturevalue("fmt") if "fmt" in request.fixturenames else "iceberg") as own:
        yield own
