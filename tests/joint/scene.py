"""A server with a `ledger` catalog called `main`, and that catalog's tables as PyIceberg sees them."""

from pathlib import Path

from pyiceberg.catalog import load_catalog

from harness import Client, readers, wait_until
from harness.replica import HTTP, Replica
from harness.rows import rows
from harness.tables import fresh

BY_ID = {"merge": {"keys": ["id"]}}


class CatalogServer(Replica):
    def __init__(self, root: Path, settings: dict | None = None, **options):
        self.catalog_folder = root.resolve() / "main"
        settings = dict(settings or {})
        catalogs = {"main": {"type": "ledger", "warehouse": self.catalog_folder}} | settings.pop("catalogs", {})
        super().__init__(root, HTTP | {"catalogs": catalogs} | settings, **options)

    def table(self, ids: list[int] | None = None) -> "Table":
        """A fresh name. With `ids` the table is created."""
        table = Table(self, f"db.{fresh()}")
        if ids is not None:
            self.client.write(table.name, rows(ids))
        return table


class Table:
    def __init__(self, server: CatalogServer, identifier: str):
        self.server = server
        self.identifier = identifier
        self.name = f"main.{identifier}"

    def _catalog(self):
        return load_catalog("main", uri=f"{self.server.http_url}/iceberg", warehouse="main")

    def exists(self) -> bool:
        return self._catalog().table_exists(self.identifier)

    def load(self):
        return self._catalog().load_table(self.identifier)

    def rows(self) -> list[tuple]:
        return sorted(tuple(row.values()) for row in self.load().scan().to_arrow().to_pylist())

    def ids(self) -> list[int]:
        return [row[0] for row in self.rows()]

    def versions(self) -> list[int]:
        return [snapshot.snapshot_id for snapshot in self.load().snapshots()]

    def await_no_orphans(self) -> None:
        """For a table whose newest version has all its data files."""
        tasks = self.load().scan().plan_files() if self.exists() else []
        live = {readers.local(task.file.file_path) for task in tasks}
        pattern = f"{self.identifier.replace('.', '/')}-*/**/*.parquet"
        wait_until(lambda: set(self.server.catalog_folder.glob(pattern)) == live, "dead files to go", timeout=20)


def commit_runs(client: Client, *runs: str | dict, **options) -> dict:
    """Each run is an id, or a `CommitRunRequest`."""
    return client.call("CommitRuns", runs=[{"run_id": it} if isinstance(it, str) else it for it in runs], **options)


def states(client: Client, *run_ids: str) -> list[str]:
    return [client.get(run_id)["state"] for run_id in run_ids]
