import pytest

from harness import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One for each engine, since their jobs use the same table names."""
    with Server(tmp_path_factory.mktemp("server")) as own:
        yield own
