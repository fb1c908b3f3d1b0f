"""A dlt pipeline on a dataset of its own, whose tables PyIceberg and deltalake read back."""

import shutil
import uuid
from pathlib import Path

import dlt

import lakerun.dlt
from harness import Server, readers


class Scene:
    """`kind` is a format, for tables in the server's warehouse, or `ledger`, for those of its catalog `main`."""

    def __init__(self, server: Server, folder: Path, kind: str):
        self.server = server
        self.folder = folder
        self.kind = kind
        self.format = "delta" if kind == "delta" else "iceberg"
        self.dataset = f"shop_{uuid.uuid4().hex[:8]}"
        self.options = {"catalog": "main"} if kind == "ledger" else {"table_format": kind}

    def pipeline(self, **options) -> dlt.Pipeline:
        destination = lakerun.dlt.destination(self.server.url, **self.options | options)
        working = str(self.folder / "working")
        return dlt.pipeline("shop", pipelines_dir=working, destination=destination, dataset_name=self.dataset)

    def run(self, data, table: str | None = "items", **hints):
        return self.pipeline().run(data, table_name=table, **hints)

    def empty_working_folder(self) -> None:
        shutil.rmtree(self.folder / "working")

    def name(self, table: str) -> str:
        return f"{'main.' if self.kind == 'ledger' else ''}{self.dataset}.{table}"

    def tables(self) -> set[str]:
        names = lakerun.connect(self.server.url).tables(self.dataset, self.options.get("catalog", ""))
        return {name.rpartition(".")[2] for name in names}

    def location(self, table: str) -> Path:
        if self.kind != "ledger":
            return self.server.warehouse / self.dataset / table
        described = self.server.client.call("DescribeTable", table={"name": self.name(table)})
        files = readers.local(described["location"]).glob("metadata/*.metadata.json")
        return max(files, key=lambda file: int(file.name.partition("-")[0]))

    def read(self, table: str = "items"):
        return readers.read(self.format, self.location(table))

    def rows(self, *columns: str, table: str = "items") -> list:
        """In order: tuples, or the values of a single column."""
        rows = [tuple(row.values()) for row in self.read(table).select(columns).to_pylist()]
        return sorted((row if len(columns) > 1 else row[0] for row in rows), key=repr)

    def load_ids(self, table: str = "items") -> list[str]:
        """That of each commit, oldest first."""
        if self.format == "delta":
            return [commit["dlt.load-id"] for commit in readers.commits("delta", self.location(table))]
        snapshots = readers.iceberg_table(self.location(table)).snapshots()
        return [it.summary["dlt.load-id"] for it in sorted(snapshots, key=lambda it: it.sequence_number)]
