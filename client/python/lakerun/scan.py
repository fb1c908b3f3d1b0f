"""A table that is read only when a query runs, and only as far as the query needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from lakerun import reads
from lakerun.conditions import UNKNOWN, Condition
from lakerun.connection import Connection, Json
from lakerun.errors import SchemaMismatch

if TYPE_CHECKING:
    import duckdb
    import polars


@dataclass(frozen=True)
class Scan:
    """What `Lake.scan` returns. It can be queried any number of times, and it pickles."""

    connection: Connection
    request: Json
    schema: pa.Schema = field(repr=False)

    def to_polars(self) -> "polars.LazyFrame":
        """A frame whose queries fetch only the columns and rows that they need."""
        from lakerun import scan_polars

        return scan_polars.lazy_frame(self)

    def to_duckdb(self, connection: "duckdb.DuckDBPyConnection | None" = None) -> "duckdb.DuckDBPyRelation":
        """A relation whose queries fetch only the columns and rows that they need.

        Args:
            connection: The connection that will query it. DuckDB's default one if None.
        """
        from lakerun import scan_duckdb

        return scan_duckdb.relation(self, connection)

    def to_reader(self) -> pa.RecordBatchReader:
        """All the rows, as they arrive."""
        return pa.RecordBatchReader.from_batches(self.schema, self.batches(self.schema.names))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def batches(
        self, columns: Sequence[str], condition: Condition = UNKNOWN, limit: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows for which `condition` may be true. With no columns, they have the first one."""
        names = list(dict.fromkeys(columns)) or self.schema.names[:1]
        filters = [it for it in (self.request.get("filter"), condition.if_true and condition.if_true.text) if it]
        # The line break ends a comment in the caller's filter.
        sql = " AND ".join(f"({it}\n)" for it in filters)
        plan = reads.plan(self.connection, self.request | {"columns": names, "filter": sql})
        if not plan.schema.equals(pa.schema(map(self.schema.field, names))):
            raise SchemaMismatch("SCHEMA_MISMATCH: the table's columns have changed since `scan`. Call it again")
        yield from plan.batches(limit)
