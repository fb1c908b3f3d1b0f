"""Reading rows, and SQL."""

from collections.abc import Mapping
from typing import Any, Never

import pyarrow as pa

from lakerun import reads
from lakerun.calls import Calls
from lakerun.connection import Table, table_ref
from lakerun.options import Columns, Format, Moment, Texts, given
from lakerun.rows import Data
from lakerun.scan import Scan


class Reading(Calls):
    def read(
        self,
        table: Table,
        *,
        limit: int | None = None,
        splits: int = 4,
        columns: Columns | None = None,
        filter: str | None = None,
        version: int | None = None,
        timestamp: Moment | None = None,
        branch: str | None = None,
        time_zone: str | None = None,
        after_version: int | None = None,
        after_timestamp: Moment | None = None,
        keys: Texts | None = None,
        format: Format | None = None,
        **unlisted: Never,
    ) -> pa.Table:
        """Reads a table into memory.

        Args:
            limit: Stops after this many rows.
            splits: How many parts to fetch side by side. With `limit`, they are fetched in turn.
            columns: The columns to read, in this order. All by default.
            filter: A SQL condition that each row must meet.
            version: An Iceberg snapshot id or a Delta version. Give at most one of this, `timestamp` and `branch`.
            timestamp: Reads the version that was the newest at this time.
            branch: An Iceberg branch or tag.
            time_zone: The zone of times that have none. By default, the server's for `timestamp` and UTC in `filter`.
            after_version: Reads what has changed since this version, in place of the rows. -1 gives all changes.
            after_timestamp: The same, since a time.
            keys: In changes, a deleted row and an inserted one are an update if they are equal in these columns.
            format: Insists that the table has this format.
        """
        options = given(locals(), without=("limit",))
        return self.plan(**options).to_table(limit)

    def plan(
        self,
        table: Table,
        *,
        splits: int = 1,
        columns: Columns | None = None,
        filter: str | None = None,
        version: int | None = None,
        timestamp: Moment | None = None,
        branch: str | None = None,
        time_zone: str | None = None,
        after_version: int | None = None,
        after_timestamp: Moment | None = None,
        keys: Texts | None = None,
        format: Format | None = None,
        **unlisted: Never,
    ) -> reads.ReadPlan:
        """Cuts a read into at most `splits` parts, to stream or to hand to workers. The keywords are as in `read`."""
        request = given(locals(), without=("format",)) | {"table": table_ref(table, format)}
        return reads.plan(self.connection, request)

    def scan(
        self,
        table: Table,
        *,
        columns: Texts | None = None,
        filter: str | None = None,
        version: int | None = None,
        timestamp: Moment | None = None,
        branch: str | None = None,
        time_zone: str | None = None,
        format: Format | None = None,
    ) -> Scan:
        """A table for Polars or DuckDB to query. Each query fetches only the columns and rows that it needs.

        The keywords are as in `read`, but `columns` are only names. Without `version` or `timestamp`, the newest
        version is read each time a query refers to the scan.
        """
        request = given(locals(), without=("format",)) | {"table": table_ref(table, format)}
        if not all(isinstance(name, str) for name in request.get("columns", ())):
            raise TypeError("the columns of a scan are names: convert them in the query")
        return Scan(self.connection, request, reads.plan(self.connection, request).schema)

    def sql(
        self,
        sql: str,
        inputs: Mapping[str, Data] | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        time_zone: str | None = None,
        variables: Mapping[str, str] | None = None,
        fields: Columns | None = None,
        run_id: str | None = None,
        into: Mapping[str, str] | None = None,
        **unlisted: Never,
    ) -> pa.Table:
        """Runs one statement on the server.

        Args:
            inputs: Rows to send along. The statement sees each as a view of that name.
            parameters: The value of each `$name`.
            idempotency_key: With it, a statement that writes rows takes effect once, however often it is sent.
            time_zone: The zone of literals, casts and date functions. UTC by default.
            variables: Text to put in place of each `${NAME}`. Use `parameters` for values that you do not trust.
            fields: Selects, orders and casts the result's columns.
            run_id: An open run. The view `run` then shows its rows, and `current` its table.
            into: `{"run_id": ..., "stream": ...}` writes the query's result into that stream of an open run.
        """
        request = given(locals(), without=("inputs", "parameters"))
        request["parameters"] = {name: reads.parameter(value) for name, value in (parameters or {}).items()}
        return reads.sql(self.connection, request, inputs or {})
