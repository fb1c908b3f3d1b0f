"""dlt's merge of a root table and its nested tables, as one run on each.

The rows go straight into the runs. SQL sees only their keys: it finds the duplicates within the load, and the stored
rows that must go though the load does not have their key.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from dlt.common.destination.exceptions import DestinationTerminalException
from dlt.common.destination.typing import PreparedTableSchema
from dlt.common.schema.utils import get_dedup_sort_tuple

from lakerun import errors
from lakerun.client import Lake
from lakerun.dlt.tables import LoadTable, quoted, row_count
from lakerun.dlt.writes import Batches, Query, Write, file_streams

OPERATION = "_lakerun_operation"
POSITION = "_lakerun_position"
UNSUPPORTED_OPTIONS = {
    "x-merge-source-filter": "source_filter",
    "x-merge-destination-scope": "destination_scope",
    "x-merge-skip-unchanged-rows": "skip_unchanged_rows",
}


def check_options(hints: PreparedTableSchema) -> None:
    for hint, option in UNSUPPORTED_OPTIONS.items():
        if hints.get(hint):
            raise DestinationTerminalException(f"table {hints['name']}: lakerun has no merge option `{option}`")


def _equal(left: str, right: str, columns: Sequence[str]) -> str:
    return " AND ".join(f"{left}.{quoted(it)} = {right}.{quoted(it)}" for it in columns)


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(quoted, columns))


def _is_loaded(columns: Sequence[str], view: str = "loaded") -> str:
    """Whether a row of the load has the values that the row `stored` has in these columns."""
    return f"EXISTS (SELECT 1 FROM {view} l WHERE {_equal('l', 'stored', columns)})"


class Merge:
    def __init__(self, lake: Lake, root: LoadTable, strategy: str):
        self._lake = lake
        self._root = root
        self._only_inserts = strategy == "insert-only"
        self._primary_key = root.columns_with("primary_key")
        self._merge_key = root.columns_with("merge_key") if strategy == "delete-insert" else []
        self._hard_delete = next(iter(root.columns_with("hard_delete")), None)
        self._dedup_sort = get_dedup_sort_tuple(root.hints)
        counts = itertools.accumulate(map(row_count, root.files), initial=0)
        self._first_positions = dict(zip(root.files, counts, strict=False))

    def write(self, table: LoadTable) -> Write:
        return self._root_write() if table is self._root else self._nested_write(table)

    def _root_write(self) -> Write:
        root = self._root
        streams = file_streams(root, self._root_rows)
        if root.is_truncated:
            return Write(root, "overwrite", streams)
        if self._only_inserts:
            return Write(root, "merge", streams, {"keys": self._primary_key, "when_matched": "ignore"})

        loaded = {"loaded": partial(root.select, self._primary_key + self._merge_key)}
        has_old_rows = self._is_stored(root, self._merge_key)
        if self._primary_key:
            keys = self._primary_key
            if has_old_rows and self._deletes_too_many(keys):
                return self._rewrite(streams, [self._merge_key, keys])
        elif not has_old_rows:
            return Write(root, "append", streams)
        elif (keys := root.columns_with("row_key")[:1]) and not self._has_nulls(root, keys[0]):
            loaded = {"loaded": partial(root.select, keys + self._merge_key)}
        else:
            return self._rewrite(streams, [self._merge_key])

        streams = file_streams(root, self._root_changes)
        if has_old_rows:
            # The load's own streams replace or delete the keys that they have.
            streams["deleted"] = Query(
                f"SELECT {_listed(keys)}, 'delete' AS {OPERATION} FROM {root.name.sql} stored "
                f"WHERE {_is_loaded(self._merge_key)} AND NOT {_is_loaded(keys)}",
                loaded,
            )
        return Write(root, "merge", streams, {"keys": keys, "operation_column": OPERATION})

    def _deletes_too_many(self, keys: Sequence[str]) -> bool:
        """Whether a row that the merge key replaces shares `keys` with a row that must stay, as after appends."""
        if set(self._merge_key) <= set(keys) or not self._is_stored(self._root, keys):
            return False
        stored = f"SELECT {_listed(keys)} FROM {self._root.name.sql} stored"
        is_replaced = _is_loaded(self._merge_key)
        shared = f"{stored} WHERE {is_replaced} AND NOT {_is_loaded(keys)} INTERSECT {stored} WHERE NOT {is_replaced}"
        loaded = self._root.select([*keys, *self._merge_key])
        return bool(self._lake.sql(f"SELECT 1 FROM ({shared}) LIMIT 1", {"loaded": loaded}).num_rows)

    def _rewrite(self, streams: dict[str, Batches | Query], keys: Sequence[Sequence[str]]) -> Write:
        """Where no key tells one row from another, the rows that have none of the load's `keys` are written again."""
        stays = " AND ".join(f"NOT {_is_loaded(key)}" for key in keys)
        loaded = {"loaded": partial(self._root.select, list(itertools.chain(*keys)))}
        kept = Query(f"SELECT * FROM {self._root.name.sql} stored WHERE {stays}", loaded)
        return Write(self._root, "overwrite", streams | {"kept": kept})

    def _nested_write(self, table: LoadTable) -> Write:
        key = self._row_key(table)
        link = self._link(table)
        dropped = self._dropped_roots

        def rows(file: Path) -> Iterator[pa.RecordBatch]:
            for batch in table.batches(file):
                yield batch.filter(pc.invert(pc.is_in(batch[link], dropped)))

        def changes(file: Path) -> Iterator[pa.RecordBatch]:
            for batch in rows(file):
                yield batch.append_column(OPERATION, pa.repeat("upsert", batch.num_rows))

        def loaded_keys() -> Iterator[pa.RecordBatch]:
            for batch in table.select([key, link]):
                yield batch.filter(pc.invert(pc.is_in(batch[link], dropped)))

        if table.is_truncated:
            return Write(table, "overwrite", file_streams(table, rows))
        if self._only_inserts:
            return Write(table, "merge", file_streams(table, rows), {"keys": [key], "when_matched": "ignore"})
        root_key = self._row_key(self._root)
        matches = [it for it in (self._primary_key, self._merge_key) if it and self._is_stored(self._root, it)]
        if not (matches and self._is_stored(self._root, [root_key]) and self._is_stored(table, [key])):
            return Write(table, "append", file_streams(table, rows))
        if self._has_nulls(table, link):
            raise DestinationTerminalException(
                f"{table.name} cannot be merged: it has rows with no `{link}`, which were loaded before it was a merge "
                'table. Load the resource again with refresh="drop_resources"'
            )

        replaced_roots = " UNION ALL ".join(
            f"SELECT {quoted(root_key)} FROM {self._root.name.sql} stored WHERE {_is_loaded(it)}" for it in matches
        )
        deleted = Query(
            f"SELECT {quoted(key)}, 'delete' AS {OPERATION} FROM {table.name.sql} stored "
            f"WHERE {quoted(link)} IN ({replaced_roots}) AND NOT {_is_loaded([key], 'loaded_nested')}",
            {"loaded": partial(self._root.select, self._primary_key + self._merge_key), "loaded_nested": loaded_keys},
        )
        streams = file_streams(table, changes) | {"deleted": deleted}
        return Write(table, "merge", streams, {"keys": [key], "operation_column": OPERATION})

    def _distinct_rows(self, file: Path) -> Iterator[pa.RecordBatch]:
        position = self._first_positions[file]
        for batch in self._root.batches(file):
            yield batch.filter(pc.invert(self._is_duplicate(position, batch.num_rows)))
            position += batch.num_rows

    def _root_rows(self, file: Path) -> Iterator[pa.RecordBatch]:
        for batch in self._distinct_rows(file):
            yield batch.filter(pc.invert(self._is_deleted(batch)))

    def _root_changes(self, file: Path) -> Iterator[pa.RecordBatch]:
        for batch in self._distinct_rows(file):
            yield batch.append_column(OPERATION, pc.if_else(self._is_deleted(batch), "delete", "upsert"))

    def _is_deleted(self, batch: pa.RecordBatch) -> pa.Array:
        if self._hard_delete is None:
            return pa.repeat(False, batch.num_rows)
        marks = batch[self._hard_delete]
        return marks.fill_null(False) if pa.types.is_boolean(marks.type) else marks.is_valid()

    def _is_duplicate(self, first: int, count: int) -> pa.Array:
        found = self._duplicates
        near = found.filter(pc.and_(pc.greater_equal(found, first), pc.less(found, first + count)))
        return pc.is_in(_positions(first, count), near) if len(near) else pa.repeat(False, count)

    @cached_property
    def _duplicates(self) -> pa.Array:
        """The positions of the root rows that give way to another with their primary key."""
        if not self._primary_key:
            return pa.array([], pa.int64())
        columns = list(self._primary_key)
        order = f"{POSITION} DESC"
        if self._dedup_sort:
            column, direction = self._dedup_sort
            columns.append(column)
            order = f"{quoted(column)} {'DESC' if direction == 'desc' else 'ASC'} NULLS LAST, {order}"
        rank = f"row_number() OVER (PARTITION BY {_listed(self._primary_key)} ORDER BY {order})"
        sql = f"SELECT {POSITION} FROM (SELECT {POSITION}, {rank} AS n FROM loaded) WHERE n > 1"
        return self._lake.sql(sql, {"loaded": _numbered(self._root.select(columns))})[POSITION].combine_chunks()

    @cached_property
    def _dropped_roots(self) -> pa.Array:
        """The row keys of the root rows that are not written, and whose nested rows are not either."""
        key = self._row_key(self._root)
        if len(self._duplicates):
            self._check_unique(key)
        dropped = []
        position = 0
        for batch in self._root.select([key, self._hard_delete or key]):
            is_dropped = pc.or_(self._is_duplicate(position, batch.num_rows), self._is_deleted(batch))
            dropped.append(batch[key].filter(is_dropped))
            position += batch.num_rows
        return pa.concat_arrays(dropped)

    def _check_unique(self, key: str) -> None:
        sql = f"SELECT 1 FROM loaded GROUP BY {quoted(key)} HAVING count(*) > 1 LIMIT 1"
        if self._lake.sql(sql, {"loaded": self._root.select([key])}).num_rows:
            raise DestinationTerminalException(
                f"{self._root.name} cannot be merged: rows of this load share a primary key and a `{key}`, so their "
                "nested rows cannot be told apart. Send each key once, or use the strategy `delete-insert`"
            )

    def _row_key(self, table: LoadTable) -> str:
        if keys := table.columns_with("row_key") or table.columns_with("unique"):
            return keys[0]
        raise DestinationTerminalException(f"{table.name} cannot be merged: no column has the hint `row_key`")

    def _link(self, table: LoadTable) -> str:
        """The column of a nested table that holds the row key of its root row."""
        is_child = table.hints["parent"] == self._root.hints["name"]
        if links := (is_child and table.columns_with("parent_key")) or table.columns_with("root_key"):
            return links[0]
        raise DestinationTerminalException(f"{table.name} cannot be merged unless its source has `root_key=True`")

    def _is_stored(self, table: LoadTable, columns: Sequence[str]) -> bool:
        """Whether the lake has the table, with these columns."""
        try:
            names = {name.lower() for name in self._lake.plan(str(table.name), filter="false").schema.names}
        except errors.TableNotFound:
            return False
        return bool(columns) and all(column.lower() in names for column in columns)

    def _has_nulls(self, table: LoadTable, column: str) -> bool:
        """Whether a stored row has no value in the column."""
        condition = f"{quoted(column)} IS NULL" if self._is_stored(table, [column]) else "true"
        return bool(self._lake.sql(f"SELECT 1 FROM {table.name.sql} WHERE {condition} LIMIT 1").num_rows)


def _positions(first: int, count: int) -> pa.Array:
    return pc.cumulative_sum(pa.repeat(1, count), start=first - 1)


def _numbered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    position = 0
    for batch in batches:
        yield batch.append_column(POSITION, _positions(position, batch.num_rows))
        position += batch.num_rows
