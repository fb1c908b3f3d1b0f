"""Posts of rows to a server's HTTP port."""

import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlencode

import pyarrow as pa

from harness import wait_until
from harness.replica import Replica
from harness.tables import NamedTable
from testbed import web
from testbed.stores import Disk

JSON = "application/json"
LINES = "application/x-ndjson"
CSV = "text/csv"
ARROW = "application/vnd.apache.arrow.stream"


def lines(rows: list[dict]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def arrow_stream(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows, max_chunksize=1)
    return sink.getvalue().to_pybytes()


class PostedTable(NamedTable):
    """In a server's warehouse. It does not exist until something is written to it."""

    def __init__(self, server: Replica, fmt: str = "iceberg", name: str | None = None, warehouse: Path | None = None):
        super().__init__(Disk(warehouse or server.warehouse), fmt, name)
        self.server = server

    def assert_holds(self, ids: Iterable[int]) -> None:
        """Exactly these rows, and no data file of a run that has not landed. A policy may be compacting the table."""
        assert self.ids() == sorted(ids)
        wait_until(lambda: self.data_files() == self.files_of(self.run_ids()), "only files of landed runs")

    def files_of(self, run_ids: Iterable[str | None]) -> set[str]:
        own = set(filter(None, run_ids))
        return {file for file in self.data_files() if any(run_id in file for run_id in own)}

    def send(self, body, media: str = LINES, headers: dict[str, str] | None = None, **query: str) -> web.Reply:
        """`body` is bytes, text, or a list of rows."""
        body = lines(body) if isinstance(body, list) else body
        target = f"/api/tables/{self.name}/rows?{urlencode({'format': self.fmt} | query)}"
        headers = {"content-type": media} | (headers or {})
        return web.send(self.server.http_url, "POST", target, headers, body.encode() if isinstance(body, str) else body)

    def post(self, *args, **options) -> dict:
        reply = self.send(*args, **options)
        assert reply.status == 200, reply.body
        return reply.json()

    def refusal(self, status: int, *args, **options) -> dict:
        reply = self.send(*args, **options)
        assert reply.status == status, reply.body
        return reply.json()
