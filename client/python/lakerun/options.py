"""The types of keyword arguments, and their way into a request."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import pyarrow as pa

from lakerun.connection import Json

Mode = Literal["error_if_exists", "append", "overwrite", "overwrite_partitions", "ignore", "merge"]
Format = Literal["iceberg", "delta"]
DeleteMode = Literal["copy_on_write", "merge_on_read"]
RunState = Literal["open", "committing", "committed", "aborted"]
Texts = str | Sequence[str]
"""One text counts as a list of one."""
Duration = datetime.timedelta | float
"""A number is seconds."""
Moment = datetime.datetime | datetime.date | str | int
"""Text is `2026-01-15 10:30:00` or ISO 8601 with an offset. A number is milliseconds since 1970."""
Columns = str | Sequence[str | Mapping[str, Any]]
"""Each is a name, or a conversion such as `{"name": "id", "type": "string"}`."""

_LISTS = {"checks", "columns", "fields", "keys", "partition_by", "sort_by", "z_order_by"}


class MergeOptions(TypedDict, total=False):
    """The keywords of `Lake.merge`, which explains them."""

    operation_column: str
    order_column: str
    ignore_late_rows: bool
    unsent_column: str
    previous_key_column: str
    when_matched: Literal["update", "delete", "ignore"]
    when_not_matched: Literal["insert", "ignore"]
    when_not_matched_by_source: Literal["ignore", "delete"]
    staging_location: str


class Merge(MergeOptions, total=False):
    keys: Sequence[str]


class TableOptions(TypedDict, total=False):
    """Keywords of `Lake.write`, which explains them."""

    partition_by: Texts
    replace_where: str
    merge: Merge | Json
    branch: str
    pipeline: str
    properties: Mapping[str, str]
    table_properties: Mapping[str, str]
    create_table: bool
    schema_evolution: bool
    overwrite_schema: bool
    strict_schema: bool
    time_zone: str
    truncate_timestamps: bool
    codec: str
    row_group_bytes: int
    target_file_bytes: int
    delta_encodings: bool
    coalesce: int
    sort_rows: bool
    delete_mode: DeleteMode
    share_commit: bool
    lease_seconds: int


class RunOptions(TableOptions, total=False):
    """The keywords of `Lake.run`, but for `checks`."""

    format: Format
    schema: pa.Schema
    idempotency_key: str
    sequence: tuple[str, int]


class PolicyOptions(TypedDict, total=False):
    """The keywords of `Lake.set_policy`, which explains them."""

    compact: bool
    target_file_bytes: int
    sort_by: Texts
    min_files: int
    retain: Duration
    keep_versions: int
    override_table_retention: bool
    interval: Duration
    retain_seconds: int
    interval_seconds: int


class _Keep:
    def __repr__(self) -> str:
        return "KEEP"


KEEP: Any = _Keep()
"""The default of an option that stays as it is unless it is given."""


def as_list(texts: Texts) -> list[str]:
    """One text is a list of one, and not of its letters."""
    return [texts] if isinstance(texts, str) else list(texts)


def given(arguments: Mapping[str, Any], *, without: Sequence[str] = (), unset: object = None) -> Json:
    """The arguments that a method was given, from the `locals()` of its first line.

    Those that are `unset` are left out, so that a server needs to know only the options that are used. Those that the
    method does not list go along, and the server refuses any that it does not know either.
    """
    listed = {name: value for name, value in arguments.items() if name not in ("self", "unlisted", *without)}
    found = {name: _plain(name, value) for name, value in listed.items() if value is not unset}
    return found | arguments.get("unlisted", {})


def _plain(name: str, value: Any) -> Any:
    if name in _LISTS and value is not None:
        return as_list(value)
    if isinstance(value, Mapping):
        return dict(value)
    return str(value) if isinstance(value, datetime.date) else value
