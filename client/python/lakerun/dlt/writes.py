"""What a load does to one table, as the mode and the streams of a run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from lakerun.dlt.tables import LoadTable

Batches = Callable[[], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class Query:
    """A stream that the server computes, so that its rows never come to the client."""

    sql: str
    inputs: Mapping[str, Batches]


@dataclass(frozen=True)
class Write:
    table: LoadTable
    mode: Literal["append", "overwrite", "merge"]
    streams: Mapping[str, Batches | Query]
    merge: Mapping[str, Any] = field(default_factory=dict)


def file_streams(table: LoadTable, read: Callable[[Path], Iterator[pa.RecordBatch]]) -> dict[str, Batches | Query]:
    return {f"file-{number}": partial(read, file) for number, file in enumerate(table.files)}


def plain_write(table: LoadTable) -> Write:
    """An append or a replacement."""
    return Write(table, "overwrite" if table.is_truncated else "append", file_streams(table, table.batches))
