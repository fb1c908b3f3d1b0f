"""A table of a load: its name in the lake, its columns, and the rows of its Parquet files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from dlt.common.destination.exceptions import DestinationTerminalException
from dlt.common.schema.typing import TTableSchema
from dlt.common.schema.utils import get_columns_names_with_prop

BATCH_BYTES = 4 << 20
BATCH_ROWS = 65_536


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


@dataclass(frozen=True)
class Name:
    """The catalog if there is one, the namespace and the table."""

    parts: tuple[str, ...]

    def __post_init__(self) -> None:
        for part in self.parts:
            # A slash would make the name a path, and a dot would put the table in another namespace.
            if set(part) & set("/.`"):
                raise DestinationTerminalException(f"the name {part!r} cannot hold a slash, a dot or a backtick")

    def __str__(self) -> str:
        return ".".join(self.parts)

    @property
    def sql(self) -> str:
        return ".".join(map(quoted, self.parts))


@dataclass(frozen=True)
class LoadTable:
    name: Name
    hints: TTableSchema
    schema: pa.Schema
    """Every column that dlt knows of. A file may have fewer."""
    files: Sequence[Path]
    """Those that have rows, in the same order whenever the load is tried."""
    is_truncated: bool
    """The load replaces all rows."""

    def columns_with(self, hint: str) -> list[str]:
        return get_columns_names_with_prop(self.hints, hint)

    def batches(self, file: Path) -> Iterator[pa.RecordBatch]:
        """A column that the file lacks is null. Otherwise a merge would keep its old value."""
        for batch in _read(file):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            missing = {it.name: pa.nulls(batch.num_rows, it.type) for it in self.schema if it.name not in columns}
            yield pa.record_batch(columns | missing)

    def select(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Some columns of all the files, in dlt's types."""
        schema = pa.schema(self.schema.field(name) for name in dict.fromkeys(names))
        yield pa.RecordBatch.from_pylist([], schema)
        for file in self.files:
            for batch in _read(file, schema.names):
                columns = [
                    batch[it.name].cast(it.type) if it.name in batch.schema.names else pa.nulls(batch.num_rows, it.type)
                    for it in schema
                ]
                yield pa.record_batch(columns, schema=schema)


def row_count(file: Path) -> int:
    return int(pq.read_metadata(file).num_rows)


def _read(file: Path, names: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            rows = min(BATCH_ROWS, max(1, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            yield from parquet.iter_batches(rows, row_groups=[index], columns=names, use_threads=False)
