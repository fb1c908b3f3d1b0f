"""A scan as a Polars `LazyFrame`."""

import contextlib
import decimal
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from lakerun import conditions
from lakerun.conditions import UNKNOWN, Condition

if TYPE_CHECKING:
    from lakerun.scan import Scan

_OPERATORS = {"Eq": "=", "NotEq": "<>", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_BOUNDS = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}
_TYPES = {"Boolean": pa.bool_(), "String": pa.string(), "Date": pa.date32()}
_TYPES |= dict.fromkeys(("Int8", "Int16", "Int32", "Int64"), pa.int64())


def lazy_frame(scan: "Scan") -> pl.LazyFrame:
    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = scan.schema.names if columns is None else columns
        needed = wanted if predicate is None else wanted + predicate.meta.root_names()
        # Polars counts the limit before the predicate, so with one the server must not drop any row.
        pushed = UNKNOWN if predicate is None or limit is not None else condition(predicate, scan.schema)
        for batch in scan.batches(needed, pushed, limit):
            frame = pl.DataFrame(batch)
            kept = frame if predicate is None else frame.filter(predicate)
            # `select` would read a name such as `^a$` as a pattern.
            yield pl.DataFrame([kept.get_column(name) for name in wanted]) if wanted else kept

    return register_io_source(frames, schema=pl.DataFrame(scan.schema.empty_table()).schema)


def condition(predicate: pl.Expr, schema: pa.Schema) -> Condition:
    """Polars does not promise the form of its JSON, so whatever is not recognised is left to Polars."""
    with contextlib.suppress(pl.exceptions.PolarsError, pa.ArrowException, ValueError, RecursionError):
        return _condition(json.loads(predicate.meta.serialize(format="json")), schema)
    return UNKNOWN


def _condition(node: Any, schema: pa.Schema) -> Condition:
    match node:
        case {"Column": _}:
            return conditions.compare(_column(node, schema), "=", pa.scalar(True))
        case {"BinaryExpr": {"left": left, "op": "And" | "LogicalAnd", "right": right}}:
            return _condition(left, schema) & _condition(right, schema)
        case {"BinaryExpr": {"left": left, "op": "Or" | "LogicalOr", "right": right}}:
            return _condition(left, schema) | _condition(right, schema)
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}} if name in _OPERATORS:
            if "Literal" in left:
                return conditions.compare(_column(right, schema), conditions.MIRRORED[_OPERATORS[name]], _value(left))
            return conditions.compare(_column(left, schema), _OPERATORS[name], _value(right))
        case {"Function": {"input": inputs, "function": {"Boolean": function}}}:
            return _function(function, inputs, schema)
    return UNKNOWN


def _function(function: Any, inputs: list[Any], schema: pa.Schema) -> Condition:
    match function, inputs:
        case "Not", [inner]:
            return ~_condition(inner, schema)
        case "IsNull", [column]:
            return conditions.is_null(_column(column, schema))
        case "IsNotNull", [column]:
            return ~conditions.is_null(_column(column, schema))
        case {"IsBetween": {"closed": str(closed)}}, [column, low, high] if closed in _BOUNDS:
            field = _column(column, schema)
            above, below = _BOUNDS[closed]
            return conditions.compare(field, above, _value(low)) & conditions.compare(field, below, _value(high))
        case {"IsIn": _}, [column, {"Literal": {"Scalar": {"List": list(stream)}}}]:
            return conditions.is_in(_column(column, schema), pa.ipc.open_stream(bytes(stream)).read_all().column(0))
    return UNKNOWN


def _column(node: Any, schema: pa.Schema) -> pa.Field | None:
    match node:
        case {"Column": str(name)} if name in schema.names:
            return schema.field(name)
    return None


def _value(node: Any) -> pa.Scalar | None:
    match node:
        case {"Literal": {"Scalar": {"Datetime": [int(microseconds), "Microseconds", zone]}}}:
            return pa.scalar(microseconds, pa.timestamp("us", "UTC" if zone else None))
        case {"Literal": {"Scalar": {"Decimal": [int(digits), int(), int(scale)]}}}:
            return pa.scalar(decimal.Decimal(f"{digits}e{-scale}"))
        case {"Literal": {"Scalar": dict(scalar)}} if len(scalar) == 1:
            ((kind, value),) = scalar.items()
            return pa.scalar(value, _TYPES[kind]) if kind in _TYPES else None
    return None
