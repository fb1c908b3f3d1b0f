"""Whatever holds rows, as Arrow batches that each fit in a message."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from lakerun import extensions, shapes
from lakerun.errors import warn
from lakerun.shapes import Data

__all__ = ["Data", "Source"]

MESSAGE_BYTES = 8 << 20
# Of a source that can be read only once, this much is kept for a second attempt.
KEPT_BYTES = 64 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_ADVICE = "A stream has one schema: pass all rows as one list, or as Arrow tables of that schema"


def _without(part: shapes.Part, excluded: Sequence[str]) -> shapes.Part:
    schema, batches = part
    kept = [index for index, name in enumerate(schema.names) if name not in excluded]
    if len(kept) == len(schema):
        return part
    return pa.schema(map(schema.field, kept)), (batch.select(kept) for batch in batches)


def _opened(data: Data, excluded: Sequence[str]) -> tuple[pa.Schema | None, Iterator[pa.RecordBatch]]:
    parts = shapes.parts(data)
    if (first := next(parts, None)) is None:
        return None, iter(())
    if missing := [name for name in excluded if name not in first[0].names]:
        raise ValueError(f"`exclude_columns` names {missing[0]!r}, and the rows have only {first[0].names}")
    schema, batches = _without(first, excluded)
    extensions.check(schema)

    def later() -> Iterator[pa.RecordBatch]:
        for other, batches in (_without(part, excluded) for part in parts):
            if not other.equals(schema, check_metadata=True):
                extensions.check(pa.schema(it for it in other if not _has(schema, it)))
            yield from batches

    return schema, itertools.chain(batches, later())


def _has(schema: pa.Schema, field: pa.Field) -> bool:
    return any(field.equals(it, check_metadata=True) for it in schema)


def _sliceable(kind: pa.DataType) -> pa.DataType:
    """A slice of a view would still carry all of its buffers."""
    # Ray describes a tensor by a pickle, and the server takes only text there.
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name.startswith("ray."):
        return kind.storage_type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_sliceable(field.type)) for field in kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_sliceable(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return kind


def _columns(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name}: {field.type}" for field in schema)


def _size(batch: pa.RecordBatch) -> int:
    try:
        return batch.nbytes
    except pa.ArrowTypeError:
        # pyarrow 18 cannot measure views, in which Polars keeps its text.
        return batch.get_total_buffer_size()


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if batch.num_rows > 1 and pa.ipc.get_record_batch_size(batch) > MESSAGE_BYTES:
        yield from _pieces(batch.slice(0, batch.num_rows // 2))
        yield from _pieces(batch.slice(batch.num_rows // 2))
    else:
        yield batch


def _fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Arrow's casts may round, so a part may differ from the first only in what holds no value."""
    if batch.schema.names != schema.names:
        raise ValueError(
            f"some rows have the columns {batch.schema.names}, and the first had {schema.names}. {_ADVICE}"
        )
    for field, values in zip(schema, batch.columns, strict=True):
        if _sliceable(values.type) != field.type and values.null_count < len(values):
            raise ValueError(
                f"column {field.name!r} is {values.type} in some rows, and was {field.type} in the first. {_ADVICE}"
            )
    columns = [
        pa.nulls(len(values), field.type) if values.null_count == len(values) else values.cast(field.type)
        for field, values in zip(schema, batch.columns, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class Source:
    """Rows that can be gone through again, if they are in memory or not many have been read."""

    def __init__(self, data: Data, schema: pa.Schema | None = None, excluded: Sequence[str] = ()):
        self._table = shapes.in_memory(data)
        found, self._rest = _opened(data if self._table is None else self._table, excluded)
        if self._table is not None and excluded:
            self._table = self._table.drop_columns(list(set(excluded)))
        self.total_rows: int | None = None if self._table is None else self._table.num_rows
        if found is not None and schema is not None and _columns(found) != _columns(schema):
            warn([f"`schema` has no effect on a stream that has rows. They are sent as {_columns(found)}"])
        if (schema := schema if found is None else found) is None:
            raise ValueError("there are no rows, and so no schema: pass an empty table")
        self.schema = pa.schema(field.with_type(_sliceable(field.type)) for field in schema)
        self._kept: list[pa.RecordBatch] | None = []

    def index_warnings(self) -> list[str]:
        """Arrow and Parquet data that came from pandas has a column for an index with no name."""
        return [
            f"column {name!r} is a pandas index, and is written as a column: exclude_columns={name!r} leaves it out"
            for name in filter(_PANDAS_INDEX.fullmatch, self.schema.names)
        ]

    def can_repeat(self) -> bool:
        return self._kept is not None

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if self._table is not None:
            yield from self._table.to_batches()
            return
        if self._kept is None:
            raise ValueError("these rows cannot be read again")
        kept, size = self._kept, sum(map(_size, self._kept))
        yield from kept
        while True:
            # A source that has failed may seem to be at its end next time.
            self._kept = None
            batch = next(self._rest, None)
            if batch is not None and (size := size + _size(batch)) <= KEPT_BYTES:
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
