"""A table of a test's own, and small rows to put in it."""

import re
import uuid
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness import Client, Server, readers, wait_until

SCHEMA = pa.schema({"id": pa.int64(), "note": pa.string()})


def rows(*ids: int) -> pa.Table:
    return pa.table([list(ids), [f"row {i}" for i in ids]], schema=SCHEMA)


def numbered(values: pa.Array | pa.ChunkedArray, name: str = "v") -> pa.Table:
    """The values as one column, beside `id`, their positions."""
    return pa.table({"id": pa.array(range(len(values)), pa.int64()), name: values})


def attempts(client: Client, run_id: str, stream: str) -> list[str]:
    """The state of each of a stream's attempts."""
    streams = client.get(run_id)["streams"]
    return [attempt["state"] for found in streams if found["name"] == stream for attempt in found["attempts"]]


def await_attempts(client: Client, run_id: str, stream: str, *states: str) -> None:
    wait_until(lambda: attempts(client, run_id, stream) == list(states), f"the attempts of {stream} to be {states}")


def await_state(client: Client, run_id: str, state: str) -> dict:
    wait_until(lambda: client.get(run_id)["state"] == state, f"the run to be {state}")
    return client.get(run_id)


class Table:
    """A name in a server's warehouse. The table itself does not exist until a run makes it."""

    def __init__(self, server: Server, fmt: str, path: Path | None = None):
        self.server = server
        self.fmt = fmt
        self.path = path or server.warehouse / "db" / f"t{uuid.uuid4().hex[:12]}"
        self.name = f"db.{self.path.name}"
        self.ref = {"name": self.name, "format": fmt}
        self.log_dir = self.path / ("metadata" if fmt == "iceberg" else "_delta_log")

    def via(self, server: Server) -> "Table":
        """The same table, through another server on the same warehouse."""
        return Table(server, self.fmt, self.path)

    def begin(self, mode="append", **options) -> str:
        return self.server.client.begin(self.ref, mode, **options)

    def stage(self, data, mode="append", **options) -> str:
        return self.server.client.stage(self.ref, data, mode, **options)

    def write(self, data, mode="append", **options) -> dict:
        return self.server.client.write(self.ref, data, mode, **options)

    def create(self, schema: pa.Schema, **options) -> dict:
        return self.server.client.commit(self.begin("error_if_exists", schema=schema, **options), expected_streams=0)

    def exists(self) -> bool:
        return readers.exists(self.fmt, self.path)

    def read(self, where: str | None = None) -> pa.Table:
        return readers.read(self.fmt, self.path, where)

    def read_nested(self) -> pa.Table:
        """PyIceberg turns a null list of structs into an empty one, so pyarrow reads the files that it lists."""
        found = self.read()
        if self.fmt == "iceberg" and re.search(r"list<\w+: struct<", str([field.type for field in found.schema])):
            return pa.concat_tables(pq.ParquetFile(file).read() for file in self.live_files())
        return found

    def chdb(self, select: str = "*", where: str | None = None) -> pa.Table:
        return readers.read_chdb(self.fmt, self.path, select, where)

    def values(self, column: str = "v") -> list:
        """A column, in the order of `id`."""
        found = self.read()
        return [value for _, value in sorted(zip(found["id"].to_pylist(), found[column].to_pylist(), strict=True))]

    def commits(self) -> list[dict]:
        return readers.commits(self.fmt, self.path)

    def commit_files(self) -> dict[int, Path]:
        """`v<N>.metadata.json` or `<N>.json`, by N."""
        if self.fmt == "iceberg":
            return readers.iceberg_versions(self.path)
        return {int(file.stem): file for file in sorted(self.log_dir.glob("[0-9]" * 20 + ".json"))}

    def properties(self) -> dict[str, str]:
        if self.fmt == "iceberg":
            return readers.iceberg_table(self.path).properties
        return readers.DeltaTable(self.path).metadata().configuration

    def files(self) -> set[Path]:
        return readers.data_files(self.path)

    def live_files(self) -> set[Path]:
        return readers.live_files(self.fmt, self.path)

    def assert_rows(self, expected: pa.Table | Iterable[dict]) -> None:
        """Both the format's own library and chdb read exactly these rows."""
        found = self.read()
        readers.assert_same_rows(found, expected)
        # ClickHouse has one type for text and bytes, and gives every timestamp a zone.
        readers.assert_same_rows(self.chdb().select(found.column_names).cast(found.schema), found)

    def assert_ids(self, *ids: int) -> None:
        self.assert_rows(rows(*ids))

    def await_no_strays(self) -> None:
        """Waits until the folder holds exactly the live files. For tables that were never overwritten."""
        live = self.live_files() if self.exists() else set()
        wait_until(lambda: self.files() == live, "files outside the table to be deleted")
