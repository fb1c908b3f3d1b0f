"""Servers whose HTTP port serves a folder catalog and a ledger catalog."""

import contextlib

import pytest

from catalog.protocol import FOLDER, LEDGER, Catalog, two_catalogs
from harness.replica import Replica
from harness.tokens import tokens


def in_both(*patterns: str) -> list[str]:
    return [*patterns, *(f"{LEDGER}.{pattern}" for pattern in patterns)]


@contextlib.contextmanager
def _serving(root, settings):
    with Replica(root, two_catalogs(root) | settings) as replica:
        yield replica
        assert replica.alive(), replica.log()
        assert "panicked" not in replica.log(), replica.log()


@pytest.fixture(scope="package")
def unguarded(tmp_path_factory):
    with _serving(tmp_path_factory.mktemp("unguarded").resolve(), {}) as replica:
        yield replica


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """Most principals have grants only on the tables named `mine`. Paths under `files` are allowed."""
    root = tmp_path_factory.mktemp("guarded").resolve()
    (root / "files").mkdir()
    mine = in_both("*.mine")
    principals = {
        "root": {"admin": ["*"]},
        "reader": {"read": mine},
        "committer": {"read": mine, "commit": mine},
        "blind": {"write": mine, "commit": mine},
        "writer": {"read": mine, "write": mine, "commit": mine},
        "owner": {"admin": mine},
        "landlord": {"admin": [*mine, f"{root}/files/let/*"]},
        "outsider": {"admin": in_both("elsewhere.*")},
    }
    with _serving(root, tokens(root, principals) | {"allow": [f"{root}/files"]}) as replica:
        yield replica


@pytest.fixture(params=[FOLDER, LEDGER], ids=["folder", "ledger"])
def kind(request):
    """The name of a catalog of each kind."""
    return request.param


@pytest.fixture
def catalog(unguarded, kind):
    return Catalog(unguarded, kind).with_new_namespace()


@pytest.fixture
def ledger_catalog(unguarded):
    return Catalog(unguarded, LEDGER).with_new_namespace()


@pytest.fixture
def root(guarded, kind):
    """The guarded server's catalog, as an admin of everything."""
    return Catalog(guarded, kind, "root").with_new_namespace()


@pytest.fixture
def serve(tmp_path):
    """Starts one server of the test's own, with these settings added."""
    with contextlib.ExitStack() as stack:
        root = tmp_path.resolve() / "server"

        def start(settings=None, **options):
            return stack.enter_context(Replica(root, two_catalogs(root) | (settings or {}), **options))

        yield start
