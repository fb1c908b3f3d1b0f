"""Another engine's filter as a SQL condition for the server.

The condition may keep more rows than the filter, and never fewer. The filter itself is then applied to the rows that
arrive, so its engine alone decides what it means. Any part that the two could read differently is left out.
"""

import decimal
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

# With more, the server would hand the filter to a SQL worker, which has limits that a plain read has not.
MAX_COMPARISONS = 32
_OPPOSITES = {"=": "<>", "<>": "=", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
MIRRORED = {"=": "=", "<>": "<>", "<": ">", ">": "<", "<=": ">=", ">=": "<="}
"""Each operator with its two sides swapped."""


@dataclass(frozen=True)
class Sql:
    text: str
    comparisons: int = 1


@dataclass(frozen=True)
class Condition:
    """SQL that holds wherever a filter is true, and SQL that holds wherever it is false. None holds everywhere."""

    if_true: Sql | None = None
    if_false: Sql | None = None

    def __invert__(self) -> "Condition":
        return Condition(self.if_false, self.if_true)

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(_both(self.if_true, other.if_true), _either(self.if_false, other.if_false))

    def __or__(self, other: "Condition") -> "Condition":
        return ~(~self & ~other)


UNKNOWN = Condition()


def _joined(left: Sql, word: str, right: Sql) -> Sql | None:
    comparisons = left.comparisons + right.comparisons
    return Sql(f"({left.text} {word} {right.text})", comparisons) if comparisons <= MAX_COMPARISONS else None


def _both(left: Sql | None, right: Sql | None) -> Sql | None:
    return (left and right and _joined(left, "AND", right)) or left or right


def _either(left: Sql | None, right: Sql | None) -> Sql | None:
    return left and right and _joined(left, "OR", right)


def is_null(column: pa.Field | None) -> Condition:
    """A library may give a nested or extension type nulls of its own."""
    name = _name(column)
    if column is None or not name or column.type.num_fields or isinstance(column.type, pa.BaseExtensionType):
        return UNKNOWN
    return Condition(Sql(f"{name} IS NULL"), Sql(f"{name} IS NOT NULL"))


def compare(column: pa.Field | None, operator: str, value: pa.Scalar | None) -> Condition:
    name = _name(column)
    literal = _literal(column, value)
    if not (name and literal):
        return UNKNOWN
    return Condition(Sql(f"{name} {operator} {literal}"), Sql(f"{name} {_OPPOSITES[operator]} {literal}"))


def is_in(column: pa.Field | None, values: Sequence[pa.Scalar]) -> Condition:
    """Engines differ on whether a null is outside a list, so nothing is said of where this is false."""
    name = _name(column)
    if not name or not 0 < len(values) <= MAX_COMPARISONS:
        return UNKNOWN
    literals = [literal for value in values if (literal := _literal(column, value))]
    if len(literals) < len(values):
        return UNKNOWN
    return Condition(Sql(f"{name} IN ({', '.join(literals)})", len(literals)))


def _is_plain(text: str) -> bool:
    """The server would take `${` for the start of a variable."""
    return text.isprintable() and "${" not in text


def _name(column: pa.Field | None) -> str | None:
    if column is None or not _is_plain(column.name) or "`" in column.name or "\\" in column.name:
        return None
    return f"`{column.name}`"


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _literal(column: pa.Field | None, scalar: pa.Scalar | None) -> str | None:
    """Only for a value of the column's own kind. Floats are left out, since engines differ on NaN and on -0.0."""
    if column is None or scalar is None or not scalar.is_valid:
        return None
    kinds = (column.type, scalar.type)
    try:
        if all(map(pa.types.is_boolean, kinds)) or all(map(pa.types.is_integer, kinds)):
            return str(scalar.cast(column.type).as_py())
        if all(map(_is_text, kinds)) and _is_plain(text := scalar.as_py()):
            return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
        if all(map(pa.types.is_date32, kinds)):
            return f"DATE '{scalar.as_py()}'"
        if all(map(pa.types.is_decimal, kinds)):
            return _decimal(scalar.cast(column.type).as_py())
        if all(map(pa.types.is_timestamp, kinds)):
            return _timestamp(column.type, scalar)
    except (pa.ArrowException, OverflowError, ValueError):
        # The column's type, or Python's, cannot hold the value exactly.
        return None
    return None


def _decimal(value: decimal.Decimal) -> str | None:
    """With more digits, the server might have to round to compare."""
    return f"{value:f}" if len(value.as_tuple().digits) <= 18 and len(f"{value:f}") <= 21 else None


def _timestamp(kind: pa.TimestampType, scalar: pa.Scalar) -> str | None:
    if kind.unit != "us" or scalar.type.unit != "us" or bool(kind.tz) != bool(scalar.type.tz):
        return None
    text = pa.scalar(scalar.value, pa.timestamp("us")).as_py().isoformat(" ")
    return f"TIMESTAMP '{text}+00:00'" if kind.tz else f"TIMESTAMP_NTZ '{text}'"
