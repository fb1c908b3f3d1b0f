"""Tables in each of the ways that a format deletes rows."""

import pyarrow as pa

from harness import readers
from lakes.tables import PathTable, fresh
from testbed.stores import Disk

STYLES = {
    "iceberg-v1": ("iceberg", {"format-version": "1"}),
    "iceberg-positions": ("iceberg", {}),
    "iceberg-copy": ("iceberg", {"write.merge.mode": "copy-on-write"}),
    "iceberg-vectors": ("iceberg", {"format-version": "3"}),
    "iceberg-v3-copy": ("iceberg", {"format-version": "3", "write.merge.mode": "copy-on-write"}),
    "delta-copy": ("delta", {}),
    "delta-vectors": ("delta", {"delta.enableDeletionVectors": "true"}),
    "delta-mapped": ("delta", {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": "name"}),
}
ALL_STYLES = STYLES | {
    "delta-widening": ("delta", {"delta.enableTypeWidening": "true", "delta.columnMapping.mode": "name"})
}
MAIN_STYLES = ["iceberg-positions", "iceberg-vectors", "delta-copy", "delta-vectors"]


class Target(PathTable):
    """A table in a server's warehouse."""

    def __init__(self, server, style="iceberg-positions", name=None):
        self.server, self.name = server, name or f"db.{fresh()}"
        fmt, self.properties = ALL_STYLES[style]
        super().__init__(Disk(server.warehouse), fmt, self.name.replace(".", "/"))

    def read(self):
        # deltalake refuses a table with type widening.
        read = readers.read_chdb if "delta.enableTypeWidening" in self.properties else readers.read
        return read(self.fmt, self.location)

    def append(self, rows, **options):
        return self.server.client.write(self.ref, as_table(rows), table_properties=self.properties, **options)

    def begin(self, run=None, **merge):
        options = {"merge": {"keys": ["id"]} | merge, "table_properties": self.properties} | (run or {})
        return self.server.client.begin(self.ref, "merge", **options)

    def stage(self, *streams, **merge):
        run_id = self.begin(**merge)
        for number, rows in enumerate(streams):
            self.server.client.put(run_id, f"s{number}", as_table(rows))
        return run_id

    def merge(self, *streams, **merge):
        """Returns the numbers of rows inserted, updated and deleted."""
        merged = self.server.client.commit(self.stage(*streams, **merge))["merged"]
        return tuple(int(merged[key]) for key in ("inserted", "updated", "deleted"))

    def check(self, expected):
        """An outside reader and lakerun's own both find these rows, and no change is left waiting."""
        readers.assert_same_rows(self.read(), expected)
        readers.assert_same_rows(self.server.client.read(self.ref), expected)
        assert not [key for key in self.files() if "/_staging/" in key]


def as_table(rows):
    return pa.table(rows) if isinstance(rows, dict | pa.Table) else pa.Table.from_pylist(rows)
