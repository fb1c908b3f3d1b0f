"""Whatever holds rows, as Arrow batches that each fit in a message."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

Data = Any
"""A pandas, Polars or DuckDB frame, anything with `__arrow_c_stream__`, a dict of columns, a list of dicts, or an
iterable of any of those."""

MESSAGE_BYTES = 8 << 20
# Of a source that can be read only once, this much is kept for a second attempt.
KEPT_BYTES = 64 << 20


def _library(data: Data) -> str:
    return next(
        (name for kind in type(data).__mro__ if (name := kind.__module__.split(".")[0]) in ("pandas", "polars")), ""
    )


def _whole(data: Data) -> pa.Table | None:
    """The rows, if they are all in memory."""
    if _library(data) == "pandas":
        # An index with a name is data.
        return pa.Table.from_pandas(data, preserve_index=any(name is not None for name in data.index.names))
    if isinstance(data, pa.Table | pa.RecordBatch | Mapping) or _library(data) == "polars":
        return pa.table(data.collect() if hasattr(data, "collect") else data)
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        # `from_pylist` would drop the keys that the first row lacks.
        names = dict.fromkeys(itertools.chain.from_iterable(data))
        return pa.table({name: [row.get(name) for row in data] for name in names})
    return None


def _opened(data: Data) -> tuple[pa.Schema | None, Iterator[pa.RecordBatch]]:
    if (table := _whole(data)) is not None:
        return table.schema, iter(table.to_batches())
    if hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        return reader.schema, iter(reader)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(f"a {type(data).__name__} holds no rows that Arrow can read")
    parts = map(_opened, data)
    schema, first = next((part for part in parts if part[0] is not None), (None, iter(())))
    return schema, itertools.chain(first, itertools.chain.from_iterable(batches for _, batches in parts))


def _sliceable(kind: pa.DataType) -> pa.DataType:
    """A slice of a view would still carry all of its buffers."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_sliceable(field.type)) for field in kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_sliceable(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return kind


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if batch.num_rows > 1 and pa.ipc.get_record_batch_size(batch) > MESSAGE_BYTES:
        yield from _pieces(batch.slice(0, batch.num_rows // 2))
        yield from _pieces(batch.slice(batch.num_rows // 2))
    else:
        yield batch


def _fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Arrow's casts may round, so a part may differ from the first only in what holds no value."""
    if batch.schema.names != schema.names:
        raise ValueError(f"some rows have the columns {batch.schema.names}, and the first had {schema.names}")
    for field, values in zip(schema, batch.columns, strict=True):
        if _sliceable(values.type) != field.type and values.null_count < len(values):
            raise ValueError(f"column {field.name!r} is {values.type} in some rows, and was {field.type} in the first")
    columns = [
        pa.nulls(len(values), field.type) if values.null_count == len(values) else values.cast(field.type)
        for field, values in zip(schema, batch.columns, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class Source:
    """Rows that can be gone through again, if they are in memory or not many have been read."""

    def __init__(self, data: Data, schema: pa.Schema | None = None):
        self._table = _whole(data)
        found, self._rest = _opened(data if self._table is None else self._table)
        if (schema := schema if found is None else found) is None:
            raise ValueError("there are no rows, and so no schema: pass an empty table")
        self.schema = pa.schema(field.with_type(_sliceable(field.type)) for field in schema)
        self._kept: list[pa.RecordBatch] | None = []

    def can_repeat(self) -> bool:
        return self._kept is not None

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if self._table is not None:
            yield from self._table.to_batches()
            return
        if self._kept is None:
            raise ValueError("these rows cannot be read again")
        kept, size = self._kept, sum(batch.nbytes for batch in self._kept)
        yield from kept
        while True:
            # A source that has failed may seem to be at its end next time.
            self._kept = None
            batch = next(self._rest, None)
            if batch is not None and (size := size + batch.nbytes) <= KEPT_BYTES:
                kept.append(batch)
            self._kept = kept if size <= KEPT_BYTES else None
            if batch is None:
                return
            yield batch

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for batch in self._batches():
            yield from _pieces(batch if batch.schema == self.schema else _fitted(batch, self.schema))

    def ipc(self) -> Iterator[tuple[bytes, int]]:
        """An IPC stream in pieces of whole messages, each with its number of rows."""
        sink = io.BytesIO()
        with pa.ipc.new_stream(sink, self.schema) as stream:
            for batch in self:
                stream.write(batch)
                yield sink.getvalue(), batch.num_rows
                sink.seek(0)
                sink.truncate()
        yield sink.getvalue(), 0
