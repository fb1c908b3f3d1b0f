import pytest

from engines.served import Served


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served")) as server:
        yield server
        assert "panicked" not in server.log(), server.log()
