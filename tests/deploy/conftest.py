import pytest

from testbed.postgres import Postgres


@pytest.fixture(scope="package")
def postgres():
    """It holds ledgers, and databases to mirror."""
    with Postgres(logical=True) as server:
        yield server
