"""The shapes in which rows may come, each read as Arrow."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from lakerun import values
from lakerun.errors import UnsupportedType

Data = Any
"""A pandas, Polars or DuckDB frame, anything with `__arrow_c_stream__`, a dict of columns, a dict that is one row, a
list of rows, or an iterable of any of those."""

Part = tuple[pa.Schema, Iterator[pa.RecordBatch]]
Row = Mapping[str, Any]

# Rows that come one by one are converted in batches of at most this size. The first decides the columns and types.
BATCH_ROWS = 20_000
BATCH_BYTES = 64 << 20


def in_memory(data: Data) -> pa.Table | None:
    """The rows, if they are all in memory."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    if values.library(data) == "pandas":
        return _from_pandas(data)
    if values.library(data) == "polars":
        return _from_polars(data.collect() if hasattr(data, "collect") else data)
    if isinstance(data, Mapping):
        return _from_dict(data)
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return _from_rows(data)
    return None


def parts(data: Data) -> Iterator[Part]:
    """Reads no further than it is asked to."""
    if (table := in_memory(data)) is not None:
        yield table.schema, iter(table.to_batches())
    elif hasattr(data, "__arrow_c_stream__"):
        if type(data).__name__ == "DuckDBPyRelation":
            _refuse_lossy("DuckDB", zip(data.columns, map(_lossy_in_duckdb, data.types), strict=True))
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        yield reader.schema, iter(reader)
    elif isinstance(data, str | bytes | bytearray | memoryview) or not isinstance(data, Iterable):
        raise TypeError(f"a {type(data).__name__} holds no rows that Arrow can read")
    else:
        yield from _from_iterable(data)


def _from_iterable(items: Iterable[Data]) -> Iterator[Part]:
    """The first dict decides whether dicts are rows or hold columns, since a later row may have only lists."""
    dicts_are_rows = None
    for are_dicts, group in itertools.groupby(items, lambda item: isinstance(item, Mapping)):
        if not are_dicts:
            yield from itertools.chain.from_iterable(map(parts, group))
            continue
        first = next(group)
        if dicts_are_rows is None:
            dicts_are_rows = not (first and all(map(values.is_column, first.values())))
        dicts = itertools.chain([first], group)  # noqa: B031
        for table in _row_batches(dicts) if dicts_are_rows else map(_from_columns, dicts):
            yield table.schema, iter(table.to_batches())


def _row_batches(rows: Iterator[Row]) -> Iterator[pa.Table]:
    schema = None
    batch: list[Row] = []
    size = 0
    for row in rows:
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            if schema is None:
                schema = pa.schema(map(_with_room, _from_rows(batch).schema))
            yield _from_rows(batch, schema)
            batch = []
            size = 0
        # A generator may fill the same dict again.
        batch.append(dict(row))
        size += sum(map(sys.getsizeof, row.values()))
    yield _from_rows(batch, schema)


def _with_room(field: pa.Field) -> pa.Field:
    """Later rows may have larger decimals than the first."""
    return field.with_type(pa.decimal128(38, field.type.scale)) if pa.types.is_decimal128(field.type) else field


def _from_rows(rows: Sequence[Row], like: pa.Schema | None = None) -> pa.Table:
    types = {} if like is None else dict(zip(like.names, like.types, strict=True))
    names = _names(dict.fromkeys(itertools.chain(types, *rows)))
    if not names:
        raise ValueError("the rows have no columns")
    return pa.table({name: values.column(name, [row.get(name) for row in rows], types.get(name)) for name in names})


def _from_dict(data: Row) -> pa.Table:
    if not data or any(map(values.is_column, data.values())):
        return _from_columns(data)
    if all(isinstance(value, Mapping) for value in data.values()):
        raise TypeError("a dict of dicts could be one row or several: pass a list of rows, or a dict of lists")
    return _from_rows([data])


def _from_columns(columns: Row) -> pa.Table:
    for name, column in columns.items():
        if not values.is_column(column):
            raise TypeError(
                f"column {name!r} is one {type(column).__name__}, where a dict of columns needs a value for each row. "
                "Repeat the value, or pass rows as a list of dicts"
            )
        if values.library(column) == "polars" and hasattr(column, "dtype"):
            _refuse_lossy("Polars", [(name, _lossy_in_polars(column.dtype))])
        if isinstance(column, set | frozenset) and len(columns) > 1:
            raise TypeError(f"column {name!r} is a set, which has no order to match the other columns by")
    return pa.table({name: values.column(name, columns[name]) for name in _names(columns)})


def _names(names: Iterable[Any]) -> list[str]:
    for name in names:
        if not isinstance(name, str | bytes):
            cause = ", as `csv.DictReader` gives for a line with too many fields" if name is None else ""
            raise TypeError(f"a column's name must be text, and one is {name!r}{cause}")
    return list(names)


def _one_column(library: str, column: Any) -> TypeError:
    name = "" if getattr(column, "name", None) in (None, "") else f" {column.name!r}"
    return TypeError(f"the {library} {type(column).__name__}{name} is one column, and not rows: use `.to_frame()`")


def _from_pandas(frame: Any) -> pa.Table:
    if getattr(frame, "ndim", None) != 2:
        raise _one_column("pandas", frame)
    columns = [column for _, column in frame.items()]
    # An index with a name is data.
    has_index = any(name is not None for name in frame.index.names)
    if has_index:
        columns += map(frame.index.get_level_values, range(frame.index.nlevels))
    # With no values, pyarrow only spells the names.
    names = pa.Schema.from_pandas(frame.iloc[:0].astype(object), preserve_index=has_index).names
    return pa.table([values.column(*named) for named in zip(names, columns, strict=True)], names)


def _from_polars(frame: Any) -> pa.Table:
    if hasattr(frame, "to_frame"):
        # A Series of structs does hold rows.
        if not hasattr(frame.dtype, "fields"):
            raise _one_column("Polars", frame)
        _refuse_lossy("Polars", ((field.name, _lossy_in_polars(field.dtype)) for field in frame.dtype.fields))
    _refuse_lossy("Polars", ((name, _lossy_in_polars(kind)) for name, kind in getattr(frame, "schema", {}).items()))
    return pa.table(frame)


def _refuse_lossy(library: str, columns: Iterable[tuple[str, str | None]]) -> None:
    """Each column comes with the type in it, if any, whose values its library changes on the way to Arrow."""
    for name, kind in columns:
        if kind:
            raise UnsupportedType(
                f"UNSUPPORTED_TYPE: column {name!r} has the {library} type {kind}, which Arrow lacks. Cast it first"
            )


def _lossy_in_polars(kind: Any) -> str | None:
    """An `Object` is exported as its address in memory."""
    if str(kind) in ("Object", "Int128", "UInt128"):
        return str(kind)
    inner = [kind.inner] if hasattr(kind, "inner") else [field.dtype for field in getattr(kind, "fields", ())]
    return next(filter(None, map(_lossy_in_polars, inner)), None)


def _lossy_in_duckdb(kind: Any) -> str | None:
    """A time loses its zone, a large `UHUGEINT` turns negative, and a `BIT` is exported as DuckDB's own bytes."""
    if kind.id in ("time with time zone", "uhugeint", "bit"):
        return str(kind)
    children = kind.children if kind.id in ("list", "array", "struct", "map") else ()
    # Among an array's children is its size.
    return next(filter(None, (_lossy_in_duckdb(child) for _, child in children if hasattr(child, "id"))), None)
