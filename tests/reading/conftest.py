"""Tables in the shared server's warehouse."""

import pytest

from lakes.tables import PathTable, fresh
from testbed.stores import Disk


@pytest.fixture
def new_table(server):
    """Makes a table that does not exist yet, with its `name` too."""

    def make(fmt="iceberg", namespace="db"):
        name = fresh()
        table = PathTable(Disk(server.warehouse), fmt, f"{namespace}/{name}")
        table.name, table.short_name = f"{namespace}.{name}", name
        return table

    return make


@pytest.fixture
def table(new_table, fmt):
    return new_table(fmt)
