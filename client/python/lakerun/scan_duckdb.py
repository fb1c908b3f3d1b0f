"""A scan as a DuckDB relation. DuckDB pushes columns and filters only into a pyarrow dataset."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from lakerun import conditions
from lakerun.conditions import UNKNOWN, Condition

if TYPE_CHECKING:
    from lakerun.scan import Scan

_OPERATORS = {"equal": "=", "not_equal": "<>", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_STEP = re.compile(r"^(call|end|field_ref|literal|options): '(.*)'$", re.MULTILINE)


def relation(scan: "Scan", connection: duckdb.DuckDBPyConnection | None) -> duckdb.DuckDBPyRelation:
    return (connection or duckdb).from_arrow(_Dataset(scan))


class _Dataset(ds.Dataset):
    """It has only what DuckDB calls, and so is never handed to anyone else."""

    def __init__(self, scan: "Scan"):
        self._scan = scan

    @property
    def schema(self) -> pa.Schema:
        return self._scan.schema

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None) -> "_Scanner":
        return _Scanner(self._scan, columns or self.schema.names, filter)


@dataclass(frozen=True)
class _Scanner:
    """pyarrow's own scanner would read ahead on its threads, and go on after DuckDB has had enough."""

    scan: "Scan"
    columns: list[str]
    filter: ds.Expression | None

    def to_reader(self) -> pa.RecordBatchReader:
        schema = pa.schema(map(self.scan.schema.field, self.columns))
        return pa.RecordBatchReader.from_batches(schema, self._batches())

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if self.filter is None:
            yield from self.scan.batches(self.columns)
            return
        tree = _tree(self.filter, self.scan.schema)
        needed = self.scan.schema.names if tree is None else self.columns + list(_columns(tree))
        for batch in self.scan.batches(needed, _condition(tree)):
            # gRPC's buffers are not aligned, and pyarrow's filter would print a warning for each.
            aligned = batch.copy_to(pa.default_cpu_memory_manager())
            # DuckDB does not apply a filter that it has pushed.
            yield from pa.table(aligned).filter(self.filter).select(self.columns).to_batches()


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: list[Any]
    """Each is a call, a field or a scalar. The last may be a struct of options."""


def _tree(expression: ds.Expression, schema: pa.Schema) -> Any:
    """None for an expression that cannot be taken apart.

    pyarrow shows the parts only in a pickle. That is an Arrow file with a column for each value, and with the steps in
    its schema's metadata. The keys there repeat, so only the schema's text has them all.
    """
    if not all(name.isprintable() for name in schema.names):
        return None
    with contextlib.suppress(pa.ArrowException, LookupError, TypeError, ValueError):
        values = pa.ipc.open_file(expression.__reduce__()[1][0]).read_all()
        steps = values.schema.to_string(truncate_metadata=False).rpartition("-- schema metadata --")[2]
        calls = [_Call("", [])]
        for line in steps.strip().splitlines():
            ((step, text),) = _STEP.findall(line)
            if step == "call":
                calls.append(_Call(text, []))
            elif step == "end":
                finished = calls.pop()
                calls[-1].arguments.append(finished)
            elif step == "field_ref":
                calls[-1].arguments.append(schema.field(text))
            else:
                calls[-1].arguments.append(values.column(int(text))[0])
        (outermost,) = calls
        (tree,) = outermost.arguments
        return tree
    return None


def _columns(node: Any) -> Iterator[str]:
    if isinstance(node, pa.Field):
        yield node.name
    elif isinstance(node, _Call):
        for argument in node.arguments:
            yield from _columns(argument)


def _condition(node: Any) -> Condition:
    match node:
        case _Call("and_kleene", [left, right]):
            return _condition(left) & _condition(right)
        case _Call("or_kleene", [left, right]):
            return _condition(left) | _condition(right)
        case _Call("invert", [inner]):
            return ~_condition(inner)
        case _Call("if_else", [_, inner, pa.Scalar(is_valid=False)]):
            return _condition(inner)
        case _Call("is_valid", [pa.Field() as column]):
            return ~conditions.is_null(column)
        case _Call("is_null", [pa.Field() as column, options]) if not options["nan_is_null"].as_py():
            return conditions.is_null(column)
        case _Call("is_in", [pa.Field() as column, options]):
            return conditions.is_in(column, options["value_set"].values)
        case _Call(name, [pa.Field() as column, pa.Scalar() as value]) if name in _OPERATORS:
            return conditions.compare(column, _OPERATORS[name], value)
    return UNKNOWN
